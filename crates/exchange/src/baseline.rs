//! Counters as they stood when capture was switched off. A comparison cannot tell two nodes' unlogged differences apart,
//! so each node works out its own from these. Of a table that only sends, whole rows are noted: it differs from its peers anyway.

use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_capture::log::Entry;
use hubcap_engine::Lock;
use hubcap_model::{Key, Value, counter};
use hubcap_session::{Op, codec};
use itertools::Itertools;

use crate::held::Waiting;
use crate::mail::Letter;
use crate::memo::Care;
use crate::node::{Node, State};
use crate::pack::{AtRest, SessionBuilder};
use crate::rows::{self, Rows};
use crate::scoping::Kin;
use crate::shelf::Shelf;
use crate::timeline::{Reader, Recorded, Timeline};
use crate::{SyncReport, logs};

impl Node {
    /// Packs, and notes the counters of `tables` in a letter to itself.
    pub(crate) fn note_baselines(&mut self, tables: &[usize]) -> Result<()> {
        let live = self.tables_in(State::Live);
        self.at_rest(&mut SyncReport::default(), |rest| {
            for table in tables.iter().filter(|table| live.contains(table)).map(|table| &rest.schema.tables[*table]) {
                let fields =
                    table.counters.iter().positions(|is_counter| *is_counter || table.only_sends()).collect_vec();
                let care = rest.memo.care_for(table);
                care.is_counted = false;
                if (fields.is_empty() && !table.only_sends())
                    || care.baseline.is_some()
                    || table.plan.paused_until.is_some()
                {
                    continue;
                }
                let (mut builder, keys) = (
                    SessionBuilder::new(Letter::start(rest.identity, rest.heads)),
                    rows::sorted_keys(rest.db, table, &|_| true)?,
                );
                builder.add_rows(rest.db, table, None, &fields, keys, rest.observer)?;
                let held = Waiting::load(rest.db, rest.schema)?
                    .tables
                    .swap_remove(rest.schema.table_with_id(table.id).unwrap_or_default());
                builder.header.notes = builder.attach(rest.db, &codec::pack(&held.into_keys().collect_vec())?)?;
                rest.memo.care_for(table).baseline = Some(builder.seal(rest.db)?.0.id.origin);
                rest.memo.has_letters = true;
            }
            Ok(())
        })
    }

    /// Logs what the counters have gained unlogged, in the tables that are captured again.
    pub(crate) fn count_from_baselines(&mut self, report: &mut SyncReport) -> Result<()> {
        let is_due = |table: &Replicated| {
            let Care { baseline, doubt, is_counted, .. } = self.memo.care_of(table);
            baseline.is_some()
                && !is_counted
                && table.plan.paused_until.is_none()
                && doubt.is_none_or(|doubt| doubt.deaf == Some(Vec::new()))
        };
        let tables = self.schema.tables.iter().positions(is_due).collect_vec();
        if tables.is_empty() {
            return Ok(());
        }
        self.at_rest(report, |rest| tables.iter().try_for_each(|table| count(rest, *table)))
    }
}

/// Rows that have come, gone or been held meanwhile are left to the comparison.
fn count(rest: &mut AtRest<'_>, table: usize) -> Result<()> {
    let (schema, db) = (rest.schema, &mut *rest.db);
    let (replicated, log, care) =
        (&schema.tables[table], &schema.logs[table], rest.memo.care_for(&schema.tables[table]));
    // Without a doubt, what was done is to stay local.
    let Some(letter) = care.baseline.take().filter(|_| care.doubt.is_some()) else { return Ok(()) };
    if replicated.only_sends() {
        (care.baseline, care.is_counted) = (Some(letter), true);
    }
    let header = Letter::header(db, letter)?;
    if !header.seen.covers(&rest.memo.floor) {
        return Ok(());
    }
    let (was_held, waiting): (BTreeSet<Key>, _) =
        (codec::unpack(&Shelf::Retained.blob(db, &header, &header.notes)?)?, Waiting::load(db, schema)?);
    let (stood, mut since) = (
        Timeline::of_each(schema, &[Rc::clone(&header)])?,
        Timeline::between(db, schema, &header.seen, &rest.heads.seen())?,
    );
    if replicated.only_sends() {
        let kin = Kin::of(rest.identity, rest.memo);
        since[table] = since[table].only(|session, _| kin.wrote(session));
    }
    let (mut stream, mut reader) = (stood[table].stream(), Reader::new(Shelf::Retained));
    while let Some(chunk) = stream.next_chunk(&reader, db)? {
        let keys = chunk.iter().map(|recorded| &recorded.change.key).collect_vec();
        let rows = Rows::fetch(db, replicated, &keys, &log.counters, Lock::None, usize::MAX)?;
        let mut entries = Vec::new();
        for (at, (Recorded { change, .. }, since)) in
            chunk.iter().zip(reader.find(db, &since[table], &keys)?).enumerate()
        {
            let is_plain = since.iter().all(|later| later.change.op == Op::Update)
                && !was_held.contains(&change.key)
                && waiting.at(table, &change.key).is_empty();
            let Some(row) = rows.get(at).filter(|_| is_plain) else { continue };
            for cell in change.cells.iter().filter(|cell| replicated.counters[cell.field]) {
                let mut logged = since.iter().filter_map(|later| later.change.cell(cell.field));
                let expected = logged
                    .try_fold(cell.value.clone(), |sum, later| Some(counter::add(&sum, later.difference.as_ref()?)));
                if let Some(gain) = expected
                    .map(|expected| counter::subtract(&row[cell.field], &expected))
                    .filter(|gain| *gain != Value::Int(0))
                {
                    let mut entry = log.entry(Entry::Update, rest.now, &change.key, &[cell.field]);
                    log.set_sides(&mut entry, cell.field, [Value::Int(0), gain]);
                    entries.push(entry);
                }
            }
        }
        logs::append(db, log, &entries)?;
    }
    Ok(())
}

pub fn rows_that_stood(rest: &mut AtRest<'_>, table: usize) -> Result<Option<Timeline>> {
    let care = rest.memo.care_of(&rest.schema.tables[table]);
    let Some(letter) = care.baseline.filter(|_| care.is_counted) else { return Ok(None) };
    Ok(Some(Timeline::of_each(rest.schema, &[Letter::header(rest.db, letter)?])?.swap_remove(table)))
}
