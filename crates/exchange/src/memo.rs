//! What a node has in hand from one run to the next, besides its sessions. It is one structure in `rpl_blob`, so it
//! changes in the same transaction as whatever it is about.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use hubcap_capture::Replicated;
use hubcap_engine::{Database, Transaction};
use hubcap_model::{Millis, Origin, Seen, SessionId};
use hubcap_session::{Header, Occasion, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Existing;
use crate::apply::Slice;
use crate::hub::Member;
use crate::mail::{Answered, Inquiry, Purpose};
use crate::pruning::Retention;
use crate::published::Published;
use crate::recovery::Recovery;
use crate::shelf::{Shelf, Span};
use crate::verify::Verification;

#[derive(Clone, Copy)]
pub enum Slot {
    Memo = 1,
    Published = 2,
    /// The deletes that a sliced apply has put by.
    Purge = 3,
    Roster = 4,
    /// See `subset`, `orders` and `watch`.
    Crossings = 5,
    Orders = 6,
    Rhythm = 7,
}

impl Slot {
    fn place(self) -> SessionId {
        SessionId { origin: Origin(0), number: self as u32 }
    }

    pub fn read<T: Default + DeserializeOwned>(self, db: &mut dyn Database) -> Result<T> {
        let bytes = Shelf::Memos.read_plain(db, self.place())?;
        if bytes.is_empty() { Ok(T::default()) } else { codec::from_bytes(&bytes).context("rpl_blob has been edited") }
    }

    pub fn clear(self, db: &mut dyn Database) -> Result<()> {
        Shelf::Memos.remove(db, &[Span::of(self.place())])
    }

    pub fn write(self, db: &mut dyn Database, value: &impl Serialize) -> Result<()> {
        self.clear(db)?;
        Shelf::Memos.write_plain(db, self.place(), codec::to_bytes(value).as_slice())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memo {
    /// These sessions are no longer retained, except for what they say of keys that are still in question.
    pub floor: Seen,
    pub has_residues: bool,
    /// By the hub's clock.
    pub pruned_at: Millis,
    /// The retained sessions that name a birth.
    pub contested: Vec<SessionId>,
    /// Other nodes whose sessions this one has uploaded.
    pub forwarded: BTreeSet<Origin>,
    /// With `members`, what it takes to rebuild the hub.
    pub retention: Retention,
    pub members: Vec<Member>,
    /// The triggers have been taken off for an upgrade of the application, until this time at the latest.
    pub upgrade_until: Option<Millis>,
    /// Tables that another node has added for all.
    pub offered: Vec<String>,
    /// By capture id.
    pub care: BTreeMap<u32, Care>,
    pub slice: Option<Slice>,
    pub recovery: Option<Recovery>,
    pub verification: Option<Verification>,
    pub inquiries: Vec<Inquiry>,
    pub answers: Vec<Answered>,
    /// Letters whose rows are yet to be written here: images of tables, and values for new columns.
    pub images: Vec<Origin>,
    pub corrections: Option<Origin>,
    /// The same for rows that have moved into a filter.
    pub fetched: Option<Origin>,
    /// A peer that has all the rows of the tables that are filtered here.
    pub keeper: Option<Origin>,
    /// An image that stays on the hub for whoever joins.
    pub standing_image: Option<Origin>,
    /// Letters with the results of queries, which stay until their requests go.
    pub results: Vec<Origin>,
    /// When the last regular verification began, by the hub's clock.
    pub verified_at: Millis,
    /// There may be letters to clear away, here or on the hub.
    pub has_letters: bool,
}

/// What one table needs besides packing and applying.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Care {
    /// Changes may have gone unlogged.
    pub doubt: Option<Doubt>,
    /// See `baseline`.
    pub baseline: Option<Origin>,
    pub is_counted: bool,
    /// A comparison has met held rows, and is repeated once there is a chance that they are written.
    pub stalled: Option<Stall>,
    /// Fields that have just begun to travel. The next pack publishes their values, or else they become `gaps`.
    pub new_fields: Vec<String>,
    /// Fields whose values are to come from a peer.
    pub gaps: Vec<String>,
    /// Why the next session is to have the table's definition.
    pub announce: Option<Occasion>,
    /// What becomes of its rows when it is adopted.
    pub existing: Existing,
    pub renumber: bool,
    /// Other nodes' changes to it have been passed over, since it only sends, or nobody could provide them.
    pub is_incomplete: bool,
    /// A filter has been at the table since it was last loaded.
    pub is_sifted: bool,
    /// A node that has the whole table may have gained rows of this node's part unlogged.
    pub may_lack: bool,
    /// The table only receives, and has been changed here.
    pub has_strayed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Doubt {
    pub is_truncated: bool,
    /// The programs that were connected when the triggers came back, and may not fire them. `None` until we look.
    pub deaf: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    pub at: Millis,
    /// How many sessions this node had then, and how many rows it held.
    pub sessions: u64,
    pub held: usize,
}

impl Memo {
    /// One transaction, which also stores what `work` makes of the memo.
    pub fn amend<T>(
        &mut self,
        db: &mut dyn Database,
        kind: Transaction,
        work: impl FnOnce(&mut dyn Database, &mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut amended = self.clone();
        let result = db.transact(kind, |db| {
            let result = work(db, &mut amended)?;
            amended.save(db, self).map(|()| result)
        })?;
        *self = amended;
        Ok(result)
    }

    /// Touches the database only if `edit` changes something.
    pub fn change(&mut self, db: &mut dyn Database, edit: impl FnOnce(&mut Self)) -> Result<()> {
        let mut changed = self.clone();
        edit(&mut changed);
        changed.tidy();
        if changed != *self {
            db.transact(Transaction::Write, |db| changed.save(db, self))?;
            *self = changed;
        }
        Ok(())
    }

    pub fn save(&mut self, db: &mut dyn Database, stored: &Self) -> Result<()> {
        self.tidy();
        if self == stored { Ok(()) } else { Slot::Memo.write(db, self) }
    }

    fn tidy(&mut self) {
        self.care.retain(|_, care| *care != Care::default());
    }

    pub fn care_of(&self, table: &Replicated) -> Care {
        self.care.get(&table.id).cloned().unwrap_or_default()
    }

    pub fn care_for(&mut self, table: &Replicated) -> &mut Care {
        self.care.entry(table.id).or_default()
    }

    /// Whether the table may have changes that are in no log and no session.
    pub fn is_unlogged(&self, table: &Replicated) -> bool {
        table.plan.paused_until.is_some() || self.care.get(&table.id).is_some_and(|care| care.doubt.is_some())
    }

    /// A comparison that is under way began too early to settle this.
    pub fn doubt(&mut self, table: &Replicated) -> &mut Doubt {
        self.inquiries.retain(|inquiry| inquiry.purpose != Purpose::Unlogged || !inquiry.tables.contains(&table.id));
        self.care_for(table).doubt.get_or_insert_default()
    }

    /// Notes what must be known of sessions without reading them again, as they are packed or applied.
    pub fn take_in<'a>(
        &mut self,
        db: &mut dyn Database,
        sessions: impl Iterator<Item = &'a Header> + Clone,
    ) -> Result<()> {
        let contested = sessions.clone().filter(|session| session.blobs().any(|blob| blob.births > 0));
        self.contested.extend(contested.map(|session| session.id));
        let mut defining =
            sessions.filter(|session| session.tables.iter().any(|table| table.definition.is_some())).peekable();
        if defining.peek().is_some() {
            let mut published = Published::read(db)?;
            self.offered.extend(defining.flat_map(|session| published.absorb(session)));
            published.write(db)?;
        }
        Ok(())
    }
}
