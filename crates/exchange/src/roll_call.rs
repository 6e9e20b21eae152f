//! In a large network the list of nodes is the bulk of an idle sync. So a node keeps a copy, and reads only what has changed.

use anyhow::Result;
use hubcap_engine::Transaction;
use hubcap_model::Millis;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::hub::{Hub, Member, Roster};
use crate::memo::Slot;
use crate::node::Node;

/// With fewer nodes, storing the copy costs more than it saves.
pub const MANY_NODES: usize = 32;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Known {
    members: Vec<Member>,
    /// By the hub's clock.
    as_of: Millis,
}

impl Node {
    pub(crate) fn read_roster(&mut self, hub: &mut Hub) -> Result<Roster> {
        let origin = self.identity.origin;
        if self.memo.members.len() < MANY_NODES || self.memo.recovery.is_some() {
            return hub.roster(origin);
        }
        let known: Known = Slot::Roster.read(&mut *self.db)?;
        let roster = match hub.refresh_roster(origin, known.members.clone(), known.as_of)? {
            Some(roster) => roster,
            // The hub may have been restored.
            None => hub.roster(origin)?,
        };
        let members = roster
            .members
            .iter()
            .map(|member| Member { last_contact: member.last_contact.map(|_| 0), ..member.clone() })
            .collect_vec();
        if members != known.members {
            self.db.transact(Transaction::Write, |db| Slot::Roster.write(db, &Known { members, as_of: roster.now }))?;
        }
        Ok(roster)
    }
}
