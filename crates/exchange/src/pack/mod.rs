//! Pack: in one snapshot, fold the logs to one change per row, join the rows' values, store the session, and delete
//! exactly the log entries that were read.

mod builder;
mod dangling;
mod overrule;

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_capture::log::{Entry, Logged};
use hubcap_engine::{Database, Lock, Transaction};
use hubcap_model::{Key, Millis, SessionId};
use hubcap_session::merge::KeyHistory;
use hubcap_session::{Change, Op, Trail, TrailSorter, blob};
use itertools::Itertools;

use crate::conflicts::{self, Found};
use crate::held::Waiting;
use crate::history::{Reader, Timeline, WholeHistory};
use crate::node::{Heads, Node, SQL, State};
use crate::rows::{self, Rows};
use crate::schema::Schema;
use crate::shelf::{Shelf, Span};
use crate::store::{self, Columns};
use crate::truncation::{self, Occasion};
use crate::{Observer, Tally, logs};
pub use builder::SessionBuilder;

/// Rows are read in chunks that grow to this many cells, and shrink to stay below this many bytes.
const CHUNK_CELLS: usize = 1 << 15;
const CHUNK_BYTES: usize = 8 << 20;
const PROGRESS_STEP: usize = 4096;
const LONG_LOG: usize = 20_000;

struct Packing<'a> {
    db: &'a mut dyn Database,
    schema: &'a Schema,
    heads: &'a Heads,
    observer: &'a dyn Observer,
    id: SessionId,
    now: Millis,
    clock_offset: Millis,
    builder: SessionBuilder,
    waiting: Waiting,
    found: Vec<Found>,
    reader: Reader,
    whole_history: WholeHistory,
    /// The retained sessions with stamps at or after some time, and that time.
    recent: (Vec<Timeline>, Millis),
    truncated: Vec<usize>,
    problems: &'a mut Vec<String>,
}

impl Node {
    /// Packs a session, unless there is nothing to say. Rows that cannot be packed are named in `problems`.
    pub(crate) fn pack(&mut self, problems: &mut Vec<String>) -> Result<Tally> {
        let schema = Rc::clone(&self.schema);
        let due = logs::with_entries(&mut *self.db, &schema.logs)?.into_iter().zip(&self.states);
        let due = due
            .map(|(has_entries, state)| *state == State::Publish || (has_entries && *state == State::Live))
            .collect_vec();
        if self.db.capabilities().truncates_unlogged {
            let idle = (0..due.len()).filter(|table| !due[*table] && self.states[*table] == State::Live);
            let truncated =
                self.db.transact(Transaction::Snapshot, |db| truncation::watch(db, &schema, idle, Occasion::Look))?;
            problems.extend(truncated.into_iter().map(|table| truncation::describe(&schema, table)));
        }
        if !due.contains(&true) && self.counts()?.unsent_notes == 0 {
            return Ok(Tally::default());
        }
        let (id, builder, mut long_logs) = (self.next_session(), SessionBuilder::new(self), Vec::new());
        let (heads, tally) = self.db.transact(Transaction::Snapshot, |db| {
            let due_tables = || due.iter().positions(|is_due| *is_due);
            db.keep_definitions(&due_tables().map(|table| &schema.tables[table].table).collect_vec())?;
            let truncated = truncation::watch(db, &schema, due_tables(), Occasion::Pack)?;
            problems.extend(truncated.iter().map(|table| truncation::describe(&schema, *table)));
            let mut packing = Packing {
                schema: &schema,
                heads: &self.heads,
                observer: &*self.observer,
                id,
                now: store::now(db)?,
                clock_offset: self.identity.clock_offset,
                builder,
                waiting: Waiting::load(db, &schema)?,
                found: Vec::new(),
                reader: Reader::new(Shelf::Retained),
                whole_history: WholeHistory::of(self.heads.seen()),
                recent: (Vec::new(), Millis::MAX),
                truncated,
                problems,
                db,
            };
            for table in 0..schema.tables.len() {
                let has_due_children = schema.children_of(table).any(|link| due[link.child]);
                let touched = if has_due_children { packing.disputed_keys(table) } else { Vec::new() };
                if due[table] || !touched.is_empty() {
                    let entries = packing.table(table, self.states[table] == State::Publish, touched)?;
                    long_logs.extend((entries >= LONG_LOG).then_some(&schema.logs[table].table));
                }
            }
            packing.finish()
        })?;
        self.heads = heads;
        self.states.iter_mut().filter(|state| **state == State::Publish).for_each(|state| *state = State::Live);
        self.observer.reached("pack.after_commit")?;
        long_logs.into_iter().try_for_each(|log| self.db.reclaim_log(log)).map(|()| tally)
    }
}

impl Packing<'_> {
    /// `touched` keys get a change even if nothing happened to them. Returns how many entries there were.
    fn table(&mut self, table: usize, publish: bool, touched: Vec<Key>) -> Result<usize> {
        let (replicated, log) = (&self.schema.tables[table], &self.schema.logs[table]);
        let (mut sorter, mut old_keys, mut entries, mut has_null_key) =
            (TrailSorter::default(), HashMap::new(), 0, false);
        self.observer.start("reading", 0);
        let mut push = |key: Key, trail| {
            entries += 1;
            if entries % PROGRESS_STEP == 0 {
                self.observer.advance(PROGRESS_STEP);
            }
            has_null_key |= key.has_null();
            if key.has_null() { Ok(()) } else { sorter.push(key, trail) }
        };
        if publish {
            rows::for_each_key(self.db, replicated, |key| push(key, Trail::inserted(self.now)))?;
            logs::drain(self.db, log, |_| Ok(()))?;
            self.db.query(SQL.get("capture_is_live"), &[replicated.id.into()])?;
        } else {
            logs::drain(self.db, log, |logged| match logged {
                Logged::Row(key, trail) => push(key, trail),
                Logged::Moved { from, to } => {
                    let first = old_keys.remove(&from).unwrap_or(from);
                    old_keys.extend((first != to && !first.has_null()).then_some((to, first)));
                    Ok(())
                }
            })?;
        }
        touched.iter().try_for_each(|key| push(key.clone(), Trail::default()))?;
        if has_null_key {
            self.report_null_keys(table)?;
        }

        self.observer.start("packing", sorter.most_keys());
        self.builder.open_table(replicated, publish.then(|| replicated.definition(self.db.dialect())));
        let (mut sorted, mut chunk) = (sorter.finish(), Vec::new());
        let (mut limit, most) = (64_usize, (CHUNK_CELLS / (replicated.fields.len() + 1)).clamp(1, blob::MAX_ROWS));
        loop {
            sorted
                .by_ref()
                .take(limit.saturating_sub(chunk.len()))
                .try_for_each(|entry| entry.map(|entry| chunk.push(entry)))?;
            let count = limit.min(chunk.len());
            if count == 0 {
                return self.builder.close_table(self.db).map(|()| entries);
            }
            let keys = chunk[..count].iter().map(|(key, _)| key).collect_vec();
            let fields = self.fields_to_read(table, &chunk[..count]);
            let max_bytes = if count == 1 { usize::MAX } else { CHUNK_BYTES };
            let mut rows = Rows::fetch(self.db, replicated, &keys, &fields, Lock::None, max_bytes)?;
            limit = (CHUNK_BYTES / 2 / (rows.bytes / count + 1)).clamp(1, most.min(count * 16));
            if rows.bytes <= max_bytes {
                let dangling = self.dangling(table, &chunk[..count], &rows)?;
                let mut changes = Vec::with_capacity(count);
                for (at, (key, mut trail)) in chunk.drain(..count).enumerate() {
                    rows.get(at).inspect(|row| apply_document_rule(replicated, &mut trail, row));
                    let touch =
                        touched.binary_search(&key).is_ok().then(|| Change::new(key.clone(), Op::Update, self.now));
                    let rejected = self.is_rejected(table, &key).then(|| key.clone());
                    let mut change = trail.into_change(key, rows.get_mut(at));
                    if let Some(key) = rejected {
                        change = self.delete_rejected(table, key, change)?;
                    }
                    let Some(mut change) = change.or(touch.filter(|_| rows.has(at))) else { continue };
                    change.dangling = dangling.contains(&at);
                    if !old_keys.is_empty() && change.op.creates() {
                        change.old_key = old_keys.remove(&change.key).map(Box::new);
                    }
                    changes.push(change);
                }
                self.replace_truncated(table, &mut changes)?;
                self.overrule_held(table, &mut changes)?;
                self.stamp(table, &mut changes)?;
                changes.into_iter().try_for_each(|change| self.builder.push(self.db, change))?;
                self.observer.advance(count);
            }
        }
    }

    /// After a TRUNCATE that the log missed, an insert under a key that the others still have replaces that row.
    fn replace_truncated(&mut self, table: usize, changes: &mut [Change]) -> Result<()> {
        let mut inserts = changes
            .iter_mut()
            .filter(|change| self.truncated.contains(&table) && change.op == Op::Insert)
            .collect_vec();
        let keys = inserts.iter().map(|change| &change.key).collect_vec();
        let histories = self.whole_history.find(&mut self.reader, self.db, self.schema, table, &keys)?;
        for (change, recorded) in inserts.iter_mut().zip(histories) {
            let history = KeyHistory::new(recorded.iter().map(|recorded| recorded.version(false)).collect(), false);
            if !history.living(false).is_empty() && self.waiting.at(table, &change.key).is_empty() {
                change.op = Op::Replace;
            }
        }
        Ok(())
    }

    /// The entry that stays in the log has every sync say so again, until the keys are mended.
    fn report_null_keys(&mut self, table: usize) -> Result<()> {
        let (replicated, log) = (&self.schema.tables[table], &self.schema.logs[table]);
        let count = rows::null_keys(self.db, &replicated.table, &replicated.key)?;
        if count > 0 {
            let name = replicated.name();
            self.problems
                .push(format!("{count} row(s) of table {name} have NULL in the key and stay here; give them a key"));
            logs::append(self.db, log, &[log.entry(Entry::Update, self.now, &Key::default(), &[])])?;
        }
        Ok(())
    }

    fn fields_to_read(&self, table: usize, trails: &[(Key, Trail)]) -> Vec<usize> {
        let replicated = &self.schema.tables[table];
        let everything = replicated.document.is_some() || trails.iter().any(|(_, trail)| trail.needs_whole_row());
        let mut wanted = vec![everything; replicated.fields.len()];
        trails.iter().flat_map(|(_, trail)| trail.edited_fields()).for_each(|field| wanted[field] = true);
        for link in self.schema.parents_of(table).filter(|link| link.positions.len() > 1) {
            link.positions
                .iter()
                .filter_map(|position| position.checked_sub(replicated.key.len()))
                .for_each(|field| wanted[field] = true);
        }
        wanted.into_iter().positions(|is_wanted| is_wanted).collect()
    }

    /// Corrects each time by the hub's clock, and raises it above every retained stamp of its key.
    fn stamp(&mut self, table: usize, changes: &mut [Change]) -> Result<()> {
        let Some(earliest) = changes.iter().map(|change| change.time.saturating_add(self.clock_offset)).min() else {
            return Ok(());
        };
        if earliest < self.recent.1 {
            let header = |row: &Vec<_>| Ok(Span::header(SessionId { origin: row.origin(0)?, number: row.int(1)? }));
            let rows = self.db.query(SQL.get("stamped_since"), &[earliest.into(), earliest.into()])?;
            let sessions = Shelf::Retained.headers(self.db, &rows.iter().map(header).collect::<Result<Vec<_>>>()?)?;
            self.recent = (Timeline::of_each(self.schema, &sessions)?, earliest);
        }
        let keys = changes.iter().map(|change| &change.key).collect_vec();
        let known = self.reader.find(self.db, &self.recent.0[table], &keys)?;
        for (change, known) in changes.iter_mut().zip(known) {
            let floor = known.iter().map(|recorded| recorded.change.latest_time().saturating_add(1)).max();
            change.restamp(self.clock_offset, floor.unwrap_or(Millis::MIN));
        }
        Ok(())
    }

    fn finish(self) -> Result<(Heads, Tally)> {
        conflicts::record(self.db, self.heads, self.now, self.found)?;
        self.waiting.save(self.db, self.schema, self.heads, self.now)?;
        let notes = conflicts::take_notes(self.db)?;
        let packed = self.builder.finish(self.db, self.heads, self.now + self.clock_offset, &notes)?;
        self.observer.reached("pack.before_commit").map(|()| packed)
    }
}

/// Edits to a draft header stay here. When `doc_field` changes, all the header's columns travel.
pub fn apply_document_rule(table: &Replicated, trail: &mut Trail, row: &[hubcap_model::Value]) {
    let Some(document) = &table.document else { return };
    match trail.edited_at(document.field) {
        Some(time) => {
            table.counters.iter().positions(|is_counter| !is_counter).for_each(|field| trail.edit(field, time))
        }
        None if table.is_draft(row) => trail.keep_counters_only(),
        None => {}
    }
}
