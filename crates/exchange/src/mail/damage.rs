//! A session that is damaged on the hub is called for by the node that needs it, and uploaded again by one that has it.
//!
//! So is one under a key that the caller lacks. Either side may have the wrong key file, so it is replaced only by a node
//! that cannot open it either.

use anyhow::Result;
use hubcap_model::{Origin, SessionId};
use hubcap_session::{Keys, WrongKey};
use itertools::Itertools;

use super::{ANYONE, Envelope, TAKEN_FOR};
use crate::SyncReport;
use crate::hub::{Hub, Roster};
use crate::mail::Letter;
use crate::node::{Identity, Node};
use crate::shelf::{Shelf, Span, sound_header};

/// The body of a call for a session that is only locked.
const LOCKED: &[u8] = b"locked";

#[derive(Clone, Copy, PartialEq)]
pub struct Call {
    pub session: SessionId,
    pub is_only_locked: bool,
}

impl Envelope {
    fn call(&self) -> Option<Call> {
        Some(Call { session: self.wanted?, is_only_locked: self.body.as_deref() == Some(LOCKED) })
    }
}

impl Hub {
    fn call_for(&mut self, sender: Origin, call: Call) -> Result<()> {
        self.post(&Envelope {
            id: Letter::draw_id(),
            sender,
            recipient: ANYONE,
            wanted: Some(call.session),
            body: call.is_only_locked.then(|| LOCKED.to_vec()),
            ..Envelope::default()
        })
    }

    fn is_locked(&mut self, session: SessionId, reader: &Identity) -> Result<bool> {
        let copies = Shelf::Hub(reader.origin).read(&mut *self.db, &[Span::header(session)])?.into_values().concat();
        Ok(sound_header(copies, &reader.keys).is_err_and(|error| error.is::<WrongKey>()))
    }

    /// For a node that cannot join without the headers in `spans`. Returns whether it called for any that are damaged.
    pub(crate) fn call_for_unread(&mut self, sender: Origin, spans: &[Span], keys: &Keys) -> Result<bool> {
        let headers = Shelf::Hub(sender).read(&mut *self.db, spans)?;
        let count = headers.len();
        let unread = headers.into_iter().filter_map(|((session, _), copies)| {
            Some(Call { session, is_only_locked: sound_header(copies, keys).err()?.is::<WrongKey>() })
        });
        let mut calls = unread.collect_vec();
        // If nothing opens, it is the joiner that has the wrong key.
        if calls.len() == count && !self.published(keys).is_ok_and(|tables| tables.names().next().is_some()) {
            calls.retain(|call| !call.is_only_locked);
        }
        calls.iter().try_for_each(|call| self.call_for(sender, *call))?;
        Ok(calls.iter().any(|call| !call.is_only_locked))
    }
}

impl Node {
    pub(super) fn mend_damage(
        &mut self,
        hub: &mut Hub,
        roster: &Roster,
        calls: &[Envelope],
        report: &mut SyncReport,
    ) -> Result<()> {
        let sender = self.identity.origin;
        let (ours, theirs): (Vec<_>, Vec<_>) = calls.iter().partition(|call| call.sender == sender);
        let is_needed = |posted: &Envelope| posted.call().is_some_and(|call| self.calls.contains(&call));
        hub.withdraw(ours.iter().filter(|posted| !is_needed(posted)).map(|posted| posted.id))?;
        for call in self.calls.iter().filter(|call| ours.iter().all(|posted| posted.call() != Some(**call))) {
            hub.call_for(sender, *call)?;
        }
        for (call, Call { session, is_only_locked }) in theirs.into_iter().filter_map(|call| Some((call, call.call()?)))
        {
            let is_here = self.heads.seen().includes(session) && !self.memo.floor.includes(session);
            if is_here && is_only_locked && !hub.is_locked(session, &self.identity)? {
                // A joiner that has failed cannot withdraw its own calls.
                hub.withdraw(roster.find(call.sender).is_none().then_some(call.id).into_iter())?;
            } else if is_here
                && call.taker.is_none_or(|(_, until)| until < roster.now)
                && hub.take(call.id, sender, roster.now + TAKEN_FOR)?
            {
                self.memo.change(&mut *self.db, |memo| _ = memo.forwarded.insert(session.origin))?;
                let (name, damaged) =
                    (self.name_of(session.origin), self.transfer(hub, true, &mut report.uploaded).replace(session)?);
                report.problems.extend(
                    damaged
                        .iter()
                        .filter(|damaged| !damaged.is_skipped_by(&self.identity))
                        .map(|damaged| damaged.describe(&name, false)),
                );
                if damaged.is_empty() {
                    self.news.push(format!("replaced session {} of {name} on the hub", session.number));
                    hub.withdraw(std::iter::once(call.id))?;
                } else {
                    // Another node's copy may be sound.
                    hub.take(call.id, sender, 0)?;
                }
            }
        }
        Ok(())
    }
}
