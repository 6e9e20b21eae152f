//! Whether a joiner's table is a copy of the network's.
//!
//! It is if each of its rows, and each absence, is something that the key has been at some time since the table was
//! published. Such a copy can be brought up to date without losing anything that the network does not know.

use std::collections::HashMap;
use std::fmt;

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_engine::{Database, Lock, Row};
use hubcap_model::{Key, Origin, Value};
use hubcap_session::merge::{Edit, Effect, KeyHistory};
use hubcap_session::{Loss, Op, SessionKind, Trail};
use itertools::Itertools;

use crate::Observer;
use crate::rows::{self, Rows};
use crate::shelf::Shelf;
use crate::timeline::{Reader, Recorded, Timeline};

const EXAMPLES: usize = 3;

#[derive(Default)]
pub struct Differences {
    table: String,
    /// How many rows differ, are only here, and are only there; each with a few of them.
    kinds: [(usize, Vec<String>); 3],
}

const DIFFERENT: usize = 0;
const EXTRA: usize = 1;
const MISSING: usize = 2;

impl Differences {
    pub fn is_empty(&self) -> bool {
        self.kinds.iter().all(|(count, _)| *count == 0)
    }

    fn add(&mut self, kind: usize, example: impl FnOnce() -> String) {
        let (count, examples) = &mut self.kinds[kind];
        *count += 1;
        examples.extend((*count <= EXAMPLES).then(example));
    }
}

impl fmt::Display for Differences {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels = ["with other values", "only here", "missing here"];
        for ((count, examples), label) in self.kinds.iter().zip(labels).filter(|((count, _), _)| *count > 0) {
            let more = if *count > EXAMPLES { "; ..." } else { "" };
            write!(out, "\n  {}: {count} row(s) {label}: {}{more}", self.table, examples.join("; "))?;
        }
        Ok(())
    }
}

/// The node's database, and the hub if the sessions are read from there.
pub struct Comparison<'a> {
    pub db: &'a mut dyn Database,
    pub hub: Option<&'a mut dyn Database>,
    /// Keys that the application has changed under our triggers, and which may therefore differ.
    pub logged: &'a HashMap<Key, Trail>,
    /// An update or a delete in the log does not excuse a row that the network has never heard of, or has forgotten.
    pub is_replaced: bool,
    /// The node is not meant to have all of the table's rows.
    pub is_partial: bool,
    pub observer: &'a dyn Observer,
}

/// How a row here differs.
pub enum Difference {
    Extra,
    /// The network has deleted this row.
    Deleted(Row),
    Values(Vec<Loss<usize>>),
}

impl Comparison<'_> {
    fn source(&mut self) -> &mut dyn Database {
        match &mut self.hub {
            Some(hub) => &mut **hub,
            None => &mut *self.db,
        }
    }

    pub fn run(
        &mut self,
        table: &Replicated,
        timeline: &Timeline,
        found: &mut dyn FnMut(&Key, Difference) -> Result<()>,
    ) -> Result<Differences> {
        let mut differences = Differences { table: table.name().to_owned(), ..Differences::default() };
        let mut reader = Reader::new(if self.hub.is_some() { Shelf::Hub(Origin(0)) } else { Shelf::Retained });
        let count = rows::count(self.db, &table.table)?;
        let (mut stream, mut matched, mut missing, mut unlogged) = (timeline.stream(), 0, Differences::default(), 0);
        self.observer.start("comparing", timeline.rows());
        while let Some(mut chunk) = stream.next_chunk(&reader, self.source())? {
            self.observer.advance(chunk.len());
            chunk.sort_by(|a, b| (&a.change.key, a.change.time).cmp(&(&b.change.key, b.change.time)));
            let histories = chunk.chunk_by(|a, b| a.change.key == b.change.key).collect_vec();
            let keys = histories.iter().map(|history| &history[0].change.key).collect_vec();
            let rows = Rows::whole(self.db, table, &keys, Lock::None)?;
            for (at, (key, history)) in keys.into_iter().zip(histories).enumerate() {
                matched += usize::from(rows.has(at));
                if self.logged.contains_key(key) {
                    continue;
                }
                unlogged += usize::from(rows.has(at));
                match rows.get(at) {
                    Some(row) => {
                        if let Some(difference) = difference(table, history, row) {
                            differences.add(DIFFERENT, || format!("key {key} {}", describe(table, &difference)));
                            found(key, difference)?;
                        }
                    }
                    None if self.is_partial || was_ever_absent(table, history) => {}
                    None => missing.add(MISSING, || format!("key {key}")),
                }
            }
        }
        // A table that has none of the rows is not a copy but empty, and is filled.
        if unlogged > 0 || (count > matched && self.logged.is_empty()) {
            differences.kinds[MISSING] = std::mem::take(&mut missing.kinds[MISSING]);
        }
        if count > matched {
            for keys in &rows::sorted_keys(self.db, table, &|_| true)?.chunks(10_000) {
                let keys: Vec<_> = keys.try_collect()?;
                let known = reader.find(self.source(), timeline, &keys.iter().collect_vec())?;
                let is_excused =
                    |key: &Key| self.logged.get(key).is_some_and(|trail| !self.is_replaced || trail.needs_whole_row());
                for (key, _) in keys.iter().zip(known).filter(|(key, known)| known.is_empty() && !is_excused(key)) {
                    // In a table that only sends, these are the very rows that are to go out.
                    if !table.only_sends() {
                        differences.add(EXTRA, || format!("key {key}"));
                    }
                    found(key, Difference::Extra)?;
                }
            }
        }
        Ok(differences)
    }
}

fn describe(table: &Replicated, difference: &Difference) -> String {
    if let Difference::Values(losses) = difference
        && let Some(Loss::Value { field, lost, kept }) = losses.first()
    {
        return format!("has {} = {lost} here and {kept} there", table.field(*field).name);
    }
    "which the network has deleted".to_owned()
}

fn was_ever_absent(table: &Replicated, history: &[Recorded]) -> bool {
    let is_published = |first: &Recorded| {
        let mut tables = first.session.tables.iter();
        tables.any(|changes| changes.is_whole() && changes.layout.table.to_lowercase() == table.name().to_lowercase())
    };
    !is_published(&history[0]) || history.iter().any(|recorded| recorded.change.op == Op::Delete)
}

/// How `row` differs from the network's, unless it equals that or an earlier version. `history` is in stamp order.
fn difference(table: &Replicated, history: &[Recorded], row: &[Value]) -> Option<Difference> {
    let holds = |field: usize, value: &Value| table.field(field).already_holds(&row[field], value);
    let mut version = row.to_vec();
    for Recorded { change, .. } in history {
        change.cells.iter().for_each(|cell| version[cell.field] = Edit::of(cell).applied_to(&version[cell.field]));
        if change.op != Op::Delete && version.iter().enumerate().all(|(field, value)| holds(field, value)) {
            return None;
        }
    }
    let merged = KeyHistory::new(
        history.iter().map(|recorded| recorded.version(true)).collect(),
        table.plan.natural_keys || history[0].session.kind == SessionKind::Letter,
    );
    let mut difference = Difference::Deleted(row.to_vec());
    for outcome in merged
        .outcomes(&table.counters)
        .into_iter()
        .filter(|outcome| matches!(outcome.effect, Effect::Create | Effect::Rewrite))
    {
        let values = outcome
            .edits
            .iter()
            .map(|(field, edit)| (*field, edit.applied_to(&Value::Null)))
            .filter(|(field, value)| !holds(*field, value));
        let losses = values.map(|(field, kept)| Loss::Value { field, lost: row[field].clone(), kept }).collect_vec();
        losses.first()?;
        difference = Difference::Values(losses);
    }
    Some(difference)
}
