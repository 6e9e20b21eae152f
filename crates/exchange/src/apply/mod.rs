//! Apply: merges downloaded sessions with the retained ones and writes each row once.
//!
//! A batch of sessions is one transaction, which also moves `rpl_databases`; that is what makes apply exactly-once.
//! On SQLite a large one goes in `slices`.
//! Within it:
//!
//! 1. `rekeys` moves the rows whose key changed.
//! 2. Table by table, parents first, `merging` turns a chunk of changes into steps, `planning` turns steps into rows
//!    to write, and `writing` writes them in the order that `parents` finds. Steps that cannot be written yet wait.
//! 3. `deletes` removes rows, children first, or revives them. `purges` does that in chunks where they are many.
//! 4. The waiting steps are tried again, `swaps` unties unique values, and `documents` are posted.
//!
//! Whatever still waits is held. `adoption` loads a table that is new to this node in the same way, and `sifting`
//! keeps a table to its filter.

mod adoption;
mod batch;
mod deletes;
mod documents;
mod merging;
mod parents;
mod planning;
mod purges;
mod rekeys;
mod sifting;
mod slices;
mod swaps;
mod writing;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use hubcap_engine::{Database, Lock, Row};
use hubcap_model::{Key, Millis, SessionId};
use hubcap_session::{Header, Loss, Op, Trail};
use itertools::Itertools;
use sifting::Arrival;

use crate::conflicts::{self, Found};
use crate::held::{Action, Step, Waiting};
use crate::node::Heads;
use crate::rows::Rows;
use crate::schema::Schema;
use crate::store::Savepoint;
use crate::subset::{Crossings, Place};
use crate::timeline::{Reader, Recorded, Timeline, WholeHistory};
use crate::{Observer, logs};
use planning::{Current, Planned};

pub use adoption::Existing;
pub use batch::Applied;
pub use slices::{Slice, Turn};
pub use swaps::placeholders;

/// Waiting steps are tried again at most this often. What needs more rounds is a chain of unique values, for `swaps`.
const ROUNDS: usize = 4;

struct Applying<'a> {
    db: &'a mut dyn Database,
    schema: &'a Schema,
    observer: &'a dyn Observer,
    /// The session that will carry what the application has done since the last pack.
    next_session: SessionId,
    now: Millis,
    reader: Reader,
    /// By table, as are the other lists here.
    incoming: &'a [Timeline],
    /// The retained sessions that an incoming one has not seen, and those that they have not seen.
    nearby: &'a [Timeline],
    whole_history: WholeHistory,
    /// The incoming sessions, and those that held steps came from.
    sessions: HashMap<SessionId, Rc<Header>>,
    older_sessions: HashMap<SessionId, Rc<Header>>,
    /// The table's rows are earlier versions of the incoming ones, because it is being adopted.
    is_copy: Vec<bool>,
    /// Not all of the table's rows belong here.
    is_sifted: Vec<bool>,
    /// If rows may leave: this node's changes that no keeper has yet.
    unkept: Option<&'a [Timeline]>,
    evicted: usize,
    /// The tables follow sessions, and are not being loaded.
    is_following: bool,
    /// The rows that have come from a peer, if that is what is being written.
    fetched: Option<&'a mut HashSet<Place>>,
    /// What the application has done since the last pack.
    pending: Vec<HashMap<Key, Trail>>,
    /// The keys that rows were moved to, and the rows as they were under the keys that they left.
    moved: Vec<HashSet<Key>>,
    vacated: Vec<HashMap<Key, Row>>,
    /// Rows whose write makes the engine roll back the whole transaction, with its message.
    poisoned: &'a HashMap<(usize, Key), String>,
    is_posting: bool,
    /// `None` once it is being made.
    purge: Option<purges::Purge>,
    is_entangled: bool,
    deletes_put_off: usize,
    /// For the names in conflicts.
    heads: &'a Heads,
    new_conflicts: usize,
    /// How many of the ledger's conflicts are not to be stored before the end.
    kept_losses: usize,
    ledger: Ledger,
    slicing: Option<slices::Slicing<'a>>,
}

/// What must go back with the database to a savepoint.
#[derive(Clone, Default)]
struct Ledger {
    waiting: Waiting,
    found: Vec<Found>,
    /// Entries for the logs, which make revivals and moved children travel.
    entries: Vec<Vec<Row>>,
    crossings: Crossings,
    revived: HashSet<(usize, Key)>,
    /// Empty steps for the rows revived here, which tell the next pack which of its key's rows each one is.
    markers: Vec<(usize, Key, Step)>,
}

impl Applying<'_> {
    fn run(&mut self) -> Result<()> {
        let (schema, incoming) = (self.schema, self.incoming);
        (0..schema.tables.len()).try_for_each(|table| self.move_rows(table))?;
        for group in &schema.groups {
            for table in group.clone() {
                let left = incoming[table].only(|_, blob| !self.is_done(table, Some(&blob.last)));
                let mut stream = left.stream();
                while let Some(mut chunk) = stream.next_chunk(&self.reader, self.db)? {
                    chunk.drain(..chunk.partition_point(|recorded| self.is_done(table, Some(&recorded.change.key))));
                    self.keep_to_fetched(table, &mut chunk)?;
                    let Some(last) = chunk.last() else { continue };
                    self.apply_chunk(table, &chunk)?;
                    self.store_lost_values()?;
                    self.observer.advance(chunk.len());
                    self.reach(table, Some(&last.change.key));
                    self.end_slice_if_due()?;
                }
                if !self.is_done(table, None) {
                    self.reach(table, None);
                }
            }
            // Rows of this group that waited for each other must be there before their children come.
            if schema.children_of(group.start).next().is_some() {
                self.retry(group.clone())?;
            }
        }
        self.make_purge()?;
        self.settle()?;
        self.evict()?;
        self.untie_unique_values()?;
        self.post_documents()
    }

    /// An edit that lost to a delete stays in memory, since a revival may yet clear it.
    fn store_lost_values(&mut self) -> Result<()> {
        let found = &mut self.ledger.found;
        let lost =
            found.extract_if(self.kept_losses.., |found| matches!(found.conflict.loss, Loss::Value { .. })).collect();
        self.kept_losses = found.len();
        self.new_conflicts += conflicts::record(self.db, self.heads, self.now, lost)?;
        Ok(())
    }

    fn apply_chunk(&mut self, table: usize, chunk: &[Recorded]) -> Result<()> {
        let changes = chunk.chunk_by(|a, b| a.change.key == b.change.key).collect_vec();
        let keys = changes.iter().map(|changes| &changes[0].change.key).collect_vec();
        let mut nearby = self.reader.find(self.db, &self.nearby[table], &keys)?;
        for (retained, incoming) in nearby.iter_mut().zip(&changes) {
            // What every incoming change has seen cannot beat any of them.
            if retained.iter().all(|old| incoming.iter().all(|new| new.session.has_seen(old.session.id))) {
                retained.clear();
            }
        }
        if self.write_unread(table, &keys, &changes, &nearby)? {
            return Ok(());
        }
        let (mut rows, busy) = self.read_rows(table, &keys, Lock::Update)?;
        let known_losses = self.ledger.found.len();
        let mut merged = self.merge_with_rows(table, &keys, &changes, nearby, &rows)?;
        if self.is_sifted[table] {
            let arrival = |(at, steps)| Arrival {
                key: keys[at],
                row: rows.get(at),
                is_in_use: busy.contains(&at) || self.pending[table].contains_key(keys[at]),
                is_back: self.is_following
                    && changes[at].iter().any(|recorded| matches!(recorded.change.op, Op::Replace | Op::Revive)),
                steps,
            };
            let mut arrivals = merged.into_iter().enumerate().map(arrival).collect_vec();
            self.sift(table, &mut arrivals, table)?;
            // What others have lost in rows that are not here is none of this node's business.
            let is_here =
                |key: &Key| keys.binary_search(&key).is_ok_and(|at| rows.has(at) || !arrivals[at].steps.is_empty());
            let mut found = self.ledger.found.split_off(known_losses);
            found.retain(|Found { conflict, .. }| {
                is_here(&conflict.key) || conflict.loser.origin == self.next_session.origin
            });
            self.ledger.found.extend(found);
            merged = arrivals.into_iter().map(|arrival| arrival.steps).collect();
        }
        let mut planned = Vec::new();
        for (at, steps) in merged.into_iter().enumerate() {
            self.plan(table, keys[at], steps, Current::of(&mut rows, &busy, at), &mut planned);
        }
        self.write(planned).map(|_| ())
    }

    /// Writes a chunk without reading its rows first, if nothing is known that would need them. If the database then
    /// shows otherwise, by a refusal, a missing row or an edit in the log, everything is taken back.
    fn write_unread(
        &mut self,
        table: usize,
        keys: &[&Key],
        changes: &[&[Recorded]],
        nearby: &[Vec<Recorded>],
    ) -> Result<bool> {
        let Some((planned, deferred, found)) = self.plan_unread(table, keys, changes, nearby) else { return Ok(false) };
        let savepoint = Savepoint::set(self.db, "rpl_chunk")?;
        let fates = self.try_write(&planned)?;
        if fates.is_some() {
            self.refresh_pending(table)?;
        }
        let fates = fates.filter(|_| !self.has_pending(table, keys));
        savepoint.end(self.db, fates.is_some())?;
        let Some(fates) = fates else { return Ok(false) };
        self.ledger.found.extend(found);
        self.put_off_deletes(table, deferred)?;
        self.accept(planned, fates);
        Ok(true)
    }

    fn has_pending(&self, table: usize, keys: &[&Key]) -> bool {
        !self.pending[table].is_empty() && keys.iter().any(|key| self.pending[table].contains_key(key))
    }

    /// Called once the rows are locked: an edit that is not in the log by then comes after ours.
    fn refresh_pending(&mut self, table: usize) -> Result<()> {
        if !self.db.capabilities().single_writer {
            self.pending[table] = logs::pending(self.db, &self.schema.logs[table])?;
        }
        Ok(())
    }

    /// Locks and reads rows. Also says which of them the application has locked.
    fn read_rows(&mut self, table: usize, keys: &[&Key], lock: Lock) -> Result<(Rows, HashSet<usize>)> {
        let replicated = &self.schema.tables[table];
        let rows = Rows::whole(self.db, replicated, keys, lock)?;
        let mut busy = HashSet::new();
        if !self.db.capabilities().single_writer {
            let (ats, absent): (Vec<_>, Vec<_>) = keys.iter().enumerate().filter(|(at, _)| !rows.has(*at)).unzip();
            let unlocked = Rows::keys_only(self.db, replicated, &absent)?;
            busy.extend(ats.into_iter().enumerate().filter(|(nth, _)| unlocked.has(*nth)).map(|(_, at)| at));
        }
        self.refresh_pending(table).map(|()| (rows, busy))
    }

    /// Tries the waiting steps of `tables` together, so that rows can wait for each other across tables. Says whether
    /// any was written.
    fn retry(&mut self, tables: Range<usize>) -> Result<bool> {
        self.sift_waiting(tables.clone())?;
        let mut planned: Vec<Planned> = Vec::new();
        for table in tables {
            let is_due = |step: &Step| step.action != Action::Delete || self.schema.tables[table].document.is_some();
            let keys = self.ledger.waiting.keys_with(table, is_due);
            if !keys.is_empty() {
                let (mut rows, busy) = self.read_rows(table, &keys.iter().collect_vec(), Lock::Update)?;
                for (at, key) in keys.iter().enumerate() {
                    let steps = self.ledger.waiting.take(table, key);
                    self.plan(table, key, steps, Current::of(&mut rows, &busy, at), &mut planned);
                }
            }
        }
        self.write(planned)
    }

    fn settle(&mut self) -> Result<()> {
        for _ in 0..ROUNDS {
            // A parent must not seem to have children that are only about to leave it.
            let has_written = self.retry(0..self.schema.tables.len())?;
            if !(self.delete_rows()? || has_written) {
                break;
            }
        }
        Ok(())
    }
}
