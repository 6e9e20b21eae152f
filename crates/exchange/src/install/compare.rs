//! Whether a joiner's table is a copy of the network's.
//!
//! It is if each of its rows, and each absence, is something that the key has been at some time since the table was
//! published. Such a copy can be brought up to date without losing anything that the network does not know.

use std::collections::HashMap;
use std::fmt;

use anyhow::{Result, ensure};
use hubcap_capture::Replicated;
use hubcap_engine::{Database, Lock};
use hubcap_model::{Key, Value};
use hubcap_session::merge::{Edit, Effect, KeyHistory};
use hubcap_session::{Op, Trail, TrailSorter};
use itertools::Itertools;

use crate::Observer;
use crate::history::{Reader, Recorded, Timeline};
use crate::rows::{self, Rows};
use crate::shelf::Shelf;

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
    pub observer: &'a dyn Observer,
}

impl Comparison<'_> {
    fn source(&mut self) -> &mut dyn Database {
        match &mut self.hub {
            Some(hub) => &mut **hub,
            None => &mut *self.db,
        }
    }

    pub fn run(&mut self, table: &Replicated, timeline: &Timeline) -> Result<Differences> {
        let mut differences = Differences { table: table.name().to_owned(), ..Differences::default() };
        let mut reader = Reader::new(if self.hub.is_some() { Shelf::Hub } else { Shelf::Retained });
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
                    Some(row) => difference(table, history, row)
                        .into_iter()
                        .for_each(|what| differences.add(DIFFERENT, || format!("key {key} {what}"))),
                    None if was_ever_absent(table, history) => {}
                    None => missing.add(MISSING, || format!("key {key}")),
                }
            }
        }
        // A table that has none of the rows is not a copy but empty, and is filled.
        if unlogged > 0 || (count > matched && self.logged.is_empty()) {
            differences.kinds[MISSING] = std::mem::take(&mut missing.kinds[MISSING]);
        }
        if count > matched {
            let mut sorter = TrailSorter::default();
            rows::for_each_key(self.db, table, |key| sorter.push(key, Trail::default()))?;
            for keys in &sorter.finish().chunks(10_000) {
                let keys: Vec<_> = keys.map_ok(|(key, _)| key).try_collect()?;
                let known = reader.find(self.source(), timeline, &keys.iter().collect_vec())?;
                let extra =
                    keys.iter().zip(known).filter(|(key, known)| known.is_empty() && !self.logged.contains_key(key));
                extra.for_each(|(key, _)| differences.add(EXTRA, || format!("key {key}")));
            }
        }
        Ok(differences)
    }
}

/// `install` compared the table before its triggers were there. This shows that nothing slipped in between.
pub fn recheck_copy(
    db: &mut dyn Database,
    table: &Replicated,
    timeline: &Timeline,
    logged: &HashMap<Key, Trail>,
    observer: &dyn Observer,
) -> Result<()> {
    let mut differences = Comparison { db, hub: None, logged, observer }.run(table, timeline)?;
    if !differences.is_empty() && !db.capabilities().single_writer {
        // The application may have changed rows during the comparison, which its log then shows.
        let log = hubcap_capture::log::Log::of(table, db.catalogue()?.schema.as_deref());
        let logged = crate::logs::pending(db, &log)?;
        differences = Comparison { db, hub: None, logged: &logged, observer }.run(table, timeline)?;
    }
    ensure!(
        differences.is_empty(),
        "rows changed while this node was joining:{differences}\nrun `hubcap uninstall`, then install again"
    );
    Ok(())
}

fn was_ever_absent(table: &Replicated, history: &[Recorded]) -> bool {
    let is_published = |first: &Recorded| {
        let mut tables = first.session.tables.iter();
        tables.any(|changes| {
            changes.definition.is_some() && changes.layout.table.to_lowercase() == table.name().to_lowercase()
        })
    };
    !is_published(&history[0]) || history.iter().any(|recorded| recorded.change.op == Op::Delete)
}

/// How `row` differs from the network's, unless it equals that or an earlier version. `history` is in stamp order.
fn difference(table: &Replicated, history: &[Recorded], row: &[Value]) -> Option<String> {
    let holds = |field: usize, value: &Value| table.field(field).already_holds(&row[field], value);
    let mut version = row.to_vec();
    for Recorded { change, .. } in history {
        change.cells.iter().for_each(|cell| version[cell.field] = Edit::of(cell).applied_to(&version[cell.field]));
        if version.iter().enumerate().all(|(field, value)| holds(field, value)) {
            return None;
        }
    }
    let merged =
        KeyHistory::new(history.iter().map(|recorded| recorded.version(true)).collect(), table.plan.natural_keys);
    let mut described = "which the network has deleted".to_owned();
    for outcome in merged
        .outcomes(&table.counters)
        .into_iter()
        .filter(|outcome| matches!(outcome.effect, Effect::Create | Effect::Rewrite))
    {
        let mut values = outcome.edits.iter().map(|(field, edit)| (*field, edit.applied_to(&Value::Null)));
        let (field, value) = values.find(|(field, value)| !holds(*field, value))?;
        described = format!("has {} = {} here and {value} there", table.field(field).name, row[field]);
    }
    Some(described)
}
