//! Where there is only one writer, a large apply commits now and then, and lets the application in.
//!
//! Tables come parents first and postings last, so what a reader sees in between has no orphans. Each slice commits its
//! position and whatever waits. Until the last one nothing is packed, so the application's edits stay in its logs and win.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use hubcap_engine::Transaction;
use hubcap_model::{Key, Origin, SessionId};
use hubcap_session::Header;
use serde::{Deserialize, Serialize};

use super::{Applying, Ledger};
use crate::memo::{Memo, Slot};
use crate::{Node, SyncReport, logs};

/// Work up to both of these is never cut.
const WHOLE_ROWS: usize = 20_000;
const WHOLE_BYTES: usize = 32 << 20;

/// With its commit, a slice takes well under a second.
const SLICE: Duration = Duration::from_millis(400);
/// SQLite's busy handler tries again at most 100 ms apart.
const BREAK: Duration = Duration::from_millis(110);

/// How far an unfinished apply has got.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub work: Sliced,
    /// The first session of the pass that it is in.
    pub pass: Option<SessionId>,
    /// The capture ids of the tables that are done, and the last key done of the next.
    pub done: Vec<u32>,
    pub reached: Option<(u32, Key)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sliced {
    Session(SessionId),
    /// By capture id, with the image if there is one.
    Adoption(Vec<u32>, Option<Origin>),
}

pub fn is_large(sessions: &[Rc<Header>]) -> bool {
    let blobs = || sessions.iter().flat_map(|session| session.blobs());
    blobs().map(|blob| blob.rows).sum::<usize>() > WHOLE_ROWS
        || blobs().map(|blob| blob.weight).sum::<usize>() > WHOLE_BYTES
}

/// Since when the application has been kept waiting.
pub struct Turn(Instant);

impl Turn {
    pub fn begin() -> Self {
        Self(Instant::now())
    }

    /// Outside a transaction.
    pub fn give_way_if_over(&mut self) {
        if self.0.elapsed() > SLICE {
            std::thread::sleep(BREAK);
            *self = Self::begin();
        }
    }
}

pub struct Slicing<'a> {
    pub position: Slice,
    /// As it is stored.
    pub memo: &'a Memo,
    pub turn: &'a mut Turn,
    pub has_committed: bool,
}

impl Node {
    /// Comes before whatever counts on the logs being packed.
    pub(crate) fn finish_slices(&mut self, report: &mut SyncReport) -> Result<()> {
        if self.memo.slice.is_some() { self.catch_up(report) } else { Ok(()) }
    }
}

impl Applying<'_> {
    /// Whether earlier slices have written the change to `key`, or with `None` all of the table's.
    pub(super) fn is_done(&self, table: usize, key: Option<&Key>) -> bool {
        let id = self.schema.tables[table].id;
        self.slicing.as_ref().is_some_and(|Slicing { position, .. }| {
            position.done.contains(&id)
                || position
                    .reached
                    .as_ref()
                    .is_some_and(|(table, last)| *table == id && key.is_some_and(|key| key <= last))
        })
    }

    /// Notes that `table` is written as far as `key`, or with `None` all of it.
    pub(super) fn reach(&mut self, table: usize, key: Option<&Key>) {
        let id = self.schema.tables[table].id;
        if let Some(Slicing { position, .. }) = &mut self.slicing {
            position.reached = key.map(|key| (id, key.clone()));
            position.done.extend((key.is_none() && !position.done.contains(&id)).then_some(id));
        }
    }

    pub(super) fn end_slice_if_due(&mut self) -> Result<()> {
        let Some(slicing) = self.slicing.as_mut().filter(|slicing| slicing.turn.0.elapsed() > SLICE) else {
            return Ok(());
        };
        let (db, schema, began) = (&mut *self.db, self.schema, Instant::now());
        db.end_apply()?;
        let (markers, revived) = (std::mem::take(&mut self.ledger.markers), self.ledger.revived.clone());
        self.new_conflicts += std::mem::take(&mut self.ledger).save(db, schema, self.heads, self.now)?.0;
        self.purge.iter_mut().try_for_each(|purge| purge.store(db, schema))?;
        Slot::Memo.write(db, &Memo { slice: Some(slicing.position.clone()), ..slicing.memo.clone() })?;
        self.observer.reached("slice.before_commit")?;
        let saving = began.elapsed();
        db.commit()?;
        slicing.has_committed = true;
        self.observer.reached("slice.after_commit")?;
        slicing.turn.give_way_if_over();
        // Where very many rows wait, saving them must not become most of the work.
        slicing.turn.0 += (saving * 4).saturating_sub(SLICE);
        db.begin(Transaction::Write)?;
        self.ledger = Ledger { markers, revived, ..Ledger::load(db, schema)? };
        (self.pending, self.kept_losses) = (logs::all_pending(db, &schema.logs)?, 0);
        db.begin_apply(&schema.tables, &schema.catalogue)
    }
}
