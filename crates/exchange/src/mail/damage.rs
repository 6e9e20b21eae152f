//! A session that is damaged on the hub is called for by the node that needs it, and uploaded again by one that has it.

use anyhow::Result;
use hubcap_model::{Origin, SessionId};
use hubcap_session::{Keys, WrongKey};

use super::{ANYONE, Envelope, TAKEN_FOR};
use crate::SyncReport;
use crate::hub::{Hub, Roster};
use crate::mail::Letter;
use crate::node::Node;
use crate::shelf::{Shelf, Span, sound_header};

impl Hub {
    fn call_for(&mut self, sender: Origin, session: SessionId) -> Result<()> {
        self.post(&Envelope {
            id: Letter::draw_id(),
            sender,
            recipient: ANYONE,
            wanted: Some(session),
            ..Envelope::default()
        })
    }

    /// For a node that cannot join without the headers in `spans`. Returns whether it called for any.
    pub(crate) fn call_for_damaged(&mut self, sender: Origin, spans: &[Span], keys: &Keys) -> Result<bool> {
        let mut damaged = Shelf::Hub(sender).read(&mut *self.db, spans)?;
        damaged
            .retain(|_, copies| sound_header(std::mem::take(copies), keys).is_err_and(|error| !error.is::<WrongKey>()));
        damaged.keys().try_for_each(|(session, _)| self.call_for(sender, *session))?;
        Ok(!damaged.is_empty())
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
        hub.withdraw(
            ours.iter()
                .filter(|call| !self.damaged.iter().any(|session| call.wanted == Some(*session)))
                .map(|call| call.id),
        )?;
        for session in self.damaged.iter().filter(|session| ours.iter().all(|call| call.wanted != Some(**session))) {
            hub.call_for(sender, *session)?;
        }
        for (call, session) in theirs.into_iter().filter_map(|call| Some((call, call.wanted?))) {
            let is_here = self.heads.seen().includes(session) && !self.memo.floor.includes(session);
            if is_here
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
