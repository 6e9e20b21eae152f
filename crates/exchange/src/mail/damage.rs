//! A session that is damaged on the hub is called for by the node that needs it, and uploaded again by one that has it.

use anyhow::Result;

use super::{ANYONE, Envelope, TAKEN_FOR};
use crate::SyncReport;
use crate::hub::{Hub, Roster};
use crate::mail::Letter;
use crate::node::Node;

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
            hub.post(&Envelope {
                id: Letter::draw_id(),
                sender,
                recipient: ANYONE,
                wanted: Some(*session),
                ..Envelope::default()
            })?;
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
                report.problems.extend(damaged.iter().map(|damaged| damaged.describe(&name, false)));
                self.news.push(format!("replaced session {} of {name} on the hub", session.number));
            }
        }
        Ok(())
    }
}
