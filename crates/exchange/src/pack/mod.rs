//! Pack: in one snapshot, fold the logs to one change per row, join the rows' values, store the session, and delete
//! exactly the log entries that were read.

mod builder;
mod dangling;
mod new_fields;
mod overrule;

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, ensure};
use hubcap_capture::Replicated;
use hubcap_capture::log::{Entry, Logged};
use hubcap_engine::{Database, DbError, ErrorKind, Transaction};
use hubcap_model::{Key, Millis, SessionId};
use hubcap_session::{Change, Header, Occasion, Op, SessionKind, Sorter, TableChanges, Trail, codec};
use itertools::Itertools;

use crate::conflicts::{self, Found};
use crate::entries::Spool;
use crate::held::Waiting;
use crate::memo::Memo;
use crate::node::{Head, Heads, Identity, Node, SQL, State};
use crate::rows::{self, Pace};
use crate::schema::Schema;
use crate::shelf::{Shelf, Span};
use crate::store::{self, Columns};
use crate::subset::{self, Crossings};
use crate::timeline::{Reader, Timeline, WholeHistory};
use crate::truncation::{self, Moment};
use crate::{Observer, SyncReport, Tally, logs};

pub use builder::SessionBuilder;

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
    crossings: Crossings,
    found: Vec<Found>,
    reader: Reader,
    whole_history: WholeHistory,
    /// The retained sessions with stamps at or after some time, and that time.
    recent: (Vec<Timeline>, Millis),
    memo: &'a mut Memo,
    spool: Spool,
    problems: &'a mut Vec<String>,
}

/// A transaction in which the live tables are exactly what the sessions in `heads` make them, and held rows aside.
pub struct AtRest<'a> {
    pub db: &'a mut dyn Database,
    pub schema: &'a Schema,
    pub identity: &'a Identity,
    pub heads: &'a Heads,
    pub memo: &'a mut Memo,
    pub observer: &'a dyn Observer,
    pub now: Millis,
}

impl Node {
    /// Packs a session, unless there is nothing to say. Rows that cannot be packed are named in `problems`.
    pub(crate) fn pack(&mut self, problems: &mut Vec<String>) -> Result<Tally> {
        // The logs have entries that a lost session may have carried, or the rows are between two states.
        if self.memo.recovery.is_some() || self.memo.slice.is_some() {
            return Ok(Tally::default());
        }
        self.scan_files()?;
        let due = due_tables(&mut *self.db, &self.schema, &self.states, &self.memo)?;
        if self.db.capabilities().truncates_unlogged {
            let idle = self.tables_in(State::Live).into_iter().filter(|table| !due[*table]);
            self.memo.amend(&mut *self.db, Transaction::Snapshot, |db, memo| {
                truncation::watch(db, &self.schema, memo, idle, Moment::Look)
            })?;
        }
        if !due.contains(&true) && self.counts()?.unsent_notes == 0 {
            return Ok(Tally::default());
        }
        self.pack_due(Some(due), problems, |_| Ok(())).map(|(tally, ())| tally)
    }

    /// Packs, and does `work` in the same transaction.
    pub(crate) fn at_rest<T>(
        &mut self,
        report: &mut SyncReport,
        work: impl FnOnce(&mut AtRest<'_>) -> Result<T>,
    ) -> Result<T> {
        ensure!(
            self.memo.recovery.is_none() && self.memo.slice.is_none(),
            DbError::new(ErrorKind::Busy, "it has a sync to finish first")
        );
        self.scan_files()?;
        let (tally, result) = self.pack_due(None, &mut report.problems, work)?;
        report.packed += tally;
        Ok(result)
    }

    pub(crate) fn scan_files(&mut self) -> Result<()> {
        self.db.files().map_or(Ok(()), |files| files.scan(&self.schema.tables))
    }

    /// Without `due`, every live table is kept as it is, and every entry that the transaction sees is packed.
    fn pack_due<T>(
        &mut self,
        due: Option<Vec<bool>>,
        problems: &mut Vec<String>,
        work: impl FnOnce(&mut AtRest<'_>) -> Result<T>,
    ) -> Result<(Tally, T)> {
        let (schema, id, mut long_logs) = (Rc::clone(&self.schema), self.next_session(), Vec::new());
        let header = Header {
            network: self.identity.network,
            id,
            node: self.identity.name.clone(),
            predecessor: self.heads.hash_of(id.origin),
            seen: self.heads.seen(),
            takes_blocks: self.takes_blocks(),
            secret: self.identity.keys.draw_secret(),
            ..Header::default()
        };
        let (heads, tally, result) = self.memo.amend(&mut *self.db, Transaction::Snapshot, |db, memo| {
            let read = (0..schema.tables.len()).filter(|table| due.as_ref().is_none_or(|due| due[*table]));
            db.keep_definitions(&read.map(|table| &schema.tables[table].table).collect_vec())?;
            let due = due.map_or_else(|| due_tables(db, &schema, &self.states, memo), Ok)?;
            truncation::watch(db, &schema, memo, due.iter().positions(|is_due| *is_due), Moment::Pack)?;
            let now = store::now(db)?;
            let mut packing = Packing {
                schema: &schema,
                heads: &self.heads,
                observer: &*self.observer,
                id,
                now,
                clock_offset: self.identity.clock_offset,
                builder: SessionBuilder::new(header),
                waiting: Waiting::load(db, &schema)?,
                crossings: Crossings::load(db, &schema)?,
                found: Vec::new(),
                reader: Reader::new(Shelf::Retained),
                whole_history: WholeHistory::of(self.heads.seen()),
                recent: (Vec::new(), Millis::MAX),
                spool: Spool::new()?,
                memo,
                problems,
                db,
            };
            for table in (0..schema.tables.len()).filter(|table| self.states[*table] != State::Adopt) {
                let has_due_children = schema.children_of(table).any(|link| due[link.child]);
                let touched = if has_due_children { packing.disputed_keys(table) } else { Vec::new() };
                if due[table] || !touched.is_empty() {
                    let entries = packing.table(table, self.states[table] == State::Publish, touched)?;
                    long_logs.extend((entries >= LONG_LOG).then_some(&schema.logs[table].table));
                }
            }
            let (heads, tally) = packing.finish()?;
            let (identity, observer) = (&self.identity, &*self.observer);
            let result = work(&mut AtRest { db, schema: &schema, identity, heads: &heads, memo, observer, now })?;
            observer.reached("pack.before_commit").map(|()| (heads, tally, result))
        })?;
        self.heads = heads;
        self.states.iter_mut().filter(|state| **state == State::Publish).for_each(|state| *state = State::Live);
        self.observer.reached("pack.after_commit")?;
        long_logs.into_iter().try_for_each(|log| self.db.reclaim_log(log)).map(|()| (tally, result))
    }
}

fn due_tables(db: &mut dyn Database, schema: &Schema, states: &[State], memo: &Memo) -> Result<Vec<bool>> {
    let is_due = |(table, has_entries): (usize, bool)| match (states[table], memo.care.get(&schema.tables[table].id)) {
        (State::Live, care) => {
            has_entries || care.is_some_and(|care| care.announce.is_some() || !care.new_fields.is_empty())
        }
        (state, _) => state == State::Publish,
    };
    Ok(logs::with_entries(db, &schema.logs)?.into_iter().enumerate().map(is_due).collect())
}

impl Packing<'_> {
    /// `touched` keys get a change even if nothing happened to them. Returns how many entries there were.
    fn table(&mut self, table: usize, publish: bool, touched: Vec<Key>) -> Result<usize> {
        let (replicated, log) = (&self.schema.tables[table], &self.schema.logs[table]);
        let (mut sorter, mut old_keys, mut entries, mut has_null_key) = (Sorter::default(), HashMap::new(), 0, false);
        let (mut occasion, mut has_gap) = (self.memo.care_for(replicated).announce.take(), false);
        self.observer.start("reading", 0);
        let (keeps_local, mut has_strayed) = (replicated.only_receives() && !publish, false);
        let mut push = |key: Key, mut trail: Trail| {
            // Revivals travel all the same, since every node must agree on which rows there are.
            if keeps_local && trail.is_a_change() {
                // A replica logs only what hubcap itself has done there, and every node does that.
                (trail, has_strayed) = (Trail::default(), !replicated.plan.scope.is_read_only);
            }
            entries += 1;
            if entries % PROGRESS_STEP == 0 {
                self.observer.advance(PROGRESS_STEP);
            }
            has_null_key |= key.has_null();
            if key.has_null() { Ok(()) } else { sorter.push(key, trail) }
        };
        if publish {
            rows::for_each_key(self.db, replicated, |key| push(key, Trail::inserted(self.now)))?;
            self.db.drain_log(&log.table, &mut |_| Ok(()))?;
            State::Live.store(self.db, replicated)?;
            occasion.get_or_insert(Occasion::Published);
        } else {
            self.spool.drain(self.db, replicated.id, log, |logged| match logged {
                Logged::Gap => {
                    has_gap = true;
                    Ok(())
                }
                Logged::Row(key, trail) => push(key, trail),
                Logged::Moved { from, to } => {
                    let first = old_keys.remove(&from).unwrap_or(from);
                    old_keys.extend((first != to && !first.has_null()).then_some((to, first)));
                    Ok(())
                }
            })?;
        }
        new_fields::publish(self.db, replicated, self.memo.care_for(replicated), self.now, &mut push)?;
        if has_gap {
            self.memo.doubt(replicated);
        }
        touched.iter().try_for_each(|key| push(key.clone(), Trail::default()))?;
        if has_strayed {
            self.memo.care_for(replicated).has_strayed = true;
        }
        if has_null_key && !keeps_local {
            self.report_null_keys(table)?;
        }

        self.observer.start("packing", sorter.most_keys());
        self.builder
            .open_table(replicated, occasion.map(|occasion| replicated.definition(self.db.dialect(), occasion)));
        let (mut sorted, mut chunk) = (sorter.finish(), Vec::new());
        let mut pace = Pace::of(replicated);
        loop {
            sorted
                .by_ref()
                .take(pace.rows.saturating_sub(chunk.len()))
                .try_for_each(|entry| entry.map(|entry| chunk.push(entry)))?;
            let count = pace.rows.min(chunk.len());
            if count == 0 {
                return self.builder.close_table(self.db).map(|()| entries);
            }
            let keys = chunk[..count].iter().map(|(key, _)| key).collect_vec();
            let fields = self.fields_to_read(table, &chunk[..count]);
            if let Some(mut rows) = pace.fetch(self.db, replicated, &keys, &fields)? {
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
                self.note_leavers(table, &changes);
                self.replace_truncated(table, &mut changes);
                self.overrule_held(table, &mut changes)?;
                self.stamp(table, &mut changes)?;
                changes.into_iter().try_for_each(|change| self.builder.push(self.db, change))?;
                self.observer.advance(count);
            }
        }
    }

    fn note_leavers(&mut self, table: usize, changes: &[Change]) {
        let replicated = &self.schema.tables[table];
        let has_left = |change: &&Change| {
            let value = |position: usize| match position.checked_sub(change.key.len()) {
                Some(field) => change.cell(field).map(|cell| cell.value.clone()),
                None => Some(change.key[position].clone()),
            };
            change.op != Op::Delete && subset::fails_filter(replicated, value)
        };
        self.crossings
            .leaving
            .extend(changes.iter().filter(has_left).map(|change| (replicated.id, change.key.clone())));
    }

    /// After a TRUNCATE that the log missed, the others may still have a row under an inserted key.
    fn replace_truncated(&self, table: usize, changes: &mut [Change]) {
        if self.memo.care_of(&self.schema.tables[table]).doubt.is_some_and(|doubt| doubt.is_truncated) {
            let inserts = changes.iter_mut().filter(|change| change.op == Op::Insert);
            inserts
                .filter(|change| self.waiting.at(table, &change.key).is_empty())
                .for_each(|change| change.op = Op::Replace);
        }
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

    /// Seals the session, unless it is empty. Returns the heads as they are once this transaction commits.
    fn finish(self) -> Result<(Heads, Tally)> {
        let (db, mut builder) = (self.db, self.builder);
        conflicts::record(db, self.heads, self.now, self.found)?;
        self.waiting.save(db, self.schema, self.heads, self.now)?;
        self.crossings.save(db, self.schema)?;
        let notes = conflicts::take_notes(db)?;
        if !notes.is_empty() {
            builder.header.notes = builder.attach(db, &codec::pack(&notes)?)?;
        } else if builder.header.tables.is_empty() {
            return Ok((self.heads.clone(), Tally::default()));
        }
        let (entries, receipts) = self.spool.finish()?;
        Shelf::Entries.write_plain(db, self.id, entries)?;
        builder.attach_receipts(db, receipts)?;
        builder.header.packed_at = self.now + self.clock_offset;
        builder.header.kind = match &builder.header.tables[..] {
            [] => SessionKind::Control,
            tables if tables.iter().any(TableChanges::is_whole) => SessionKind::Snapshot,
            _ => SessionKind::Changes,
        };
        let (header, encoded) = builder.seal(db)?;
        self.memo.take_in(db, [&header].into_iter())?;
        let tally = Tally { sessions: 1, rows: header.rows(), bytes: header.bytes() + encoded.len() };
        let row = [
            self.id.number.into(),
            self.now.into(),
            header.highest_stamp.into(),
            tally.rows.into(),
            tally.bytes.into(),
        ];
        db.query(SQL.get("add_session"), &row)?;
        let mut heads = self.heads.clone();
        heads.set(self.id.origin, Head { name: header.node, number: self.id.number, hash: Header::hash_of(&encoded) });
        heads.save(db, self.heads).map(|()| (heads, tally))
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
