//! Settles two different rows with one key: keep this node's, keep the other, or keep both.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::log::Entry;
use hubcap_engine::{Database, Lock, Transaction, Verb};
use hubcap_model::{Key, Value};
use hubcap_session::Loss;
use hubcap_session::merge::KeyHistory;
use itertools::Itertools;

use crate::conflicts::{self, Found};
use crate::held::{Action, Held, Step, WaitKind, Waiting};
use crate::node::Node;
use crate::review::{pick, write_row};
use crate::rows::{self, Rows};
use crate::schema::{Link, Schema};
use crate::shelf::{Shelf, Span};
use crate::timeline::{Reader, WholeHistory};
use crate::{SyncReport, logs, renumbering, store, subset};

/// Dependants are followed this far, which also ends a walk round rows that refer to each other.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug)]
pub enum Keep {
    /// The held row is deleted everywhere, with the rows that depend on it.
    Mine,
    /// This node's row is deleted everywhere, with the rows that depend on it.
    Theirs,
    /// This node's row and its dependants move to this key, or else to a free number.
    Both(Option<String>),
}

impl Node {
    /// Returns what was done, for people. Rows that are deleted are kept as settled conflicts.
    pub fn keep(&mut self, id: &str, keep: &Keep) -> Result<String> {
        self.finish_slices(&mut crate::SyncReport::default())?;
        self.pack(&mut Vec::new())?;
        let held = pick(self.held_rows()?, Held::id, id, "held row")?;
        let table = self.schema.table_named(&held.table).context("its table is no longer replicated")?;
        let is_taken = Rows::keys_only(&mut *self.db, &self.schema.tables[table], &[&held.key])?.has(0);
        ensure!(
            held.step.action == Action::Insert && is_taken,
            "no row here has the key {} of {}; this row is held because {}",
            held.key,
            held.table,
            held.reason()
        );
        let done = match keep {
            Keep::Mine => format!("deleted {} row(s) of the other side", self.reject(table, &held)?),
            Keep::Theirs => format!("deleted {} row(s) of this side", self.give_way(table, &held)?),
            Keep::Both(key) => {
                format!("moved this node's row {} to {}", held.key, self.renumber(table, &held.key, key.as_deref())?)
            }
        };
        self.pack(&mut Vec::new())?;
        self.catch_up(&mut SyncReport::default())?;
        Ok(done)
    }

    /// Marks the held row and its held dependants, which the next pack turns into deletes.
    fn reject(&mut self, table: usize, held: &Held) -> Result<usize> {
        let (schema, ours, heads) = (Rc::clone(&self.schema), self.identity.origin, &self.heads);
        self.db.transact(Transaction::Write, |db| {
            let (mut waiting, now) = (Waiting::load(db, &schema)?, store::now(db)?);
            let (mut reader, mut whole) = (Reader::new(Shelf::Retained), WholeHistory::of(heads.seen()));
            let (mut queue, mut found) = (vec![(table, held.key.clone(), held.step.birth)], Vec::new());
            while let Some((table, key, birth)) = queue.pop() {
                let is_it = |step: &&mut Step| {
                    step.action == Action::Insert && step.birth == birth && !step.waits_for(WaitKind::Rejected)
                };
                let Some(step) = waiting.tables[table].get_mut(&key).into_iter().flatten().find(is_it) else {
                    continue;
                };
                *step = step.clone().waiting(WaitKind::Rejected, "it is about to be deleted everywhere");
                let cells = step.edits.iter().map(|(field, edit)| (*field, edit.applied_to(&Value::Null))).collect();
                found.push(Found {
                    settled: true,
                    ..Found::new(&schema.tables[table], &key, Loss::Row(cells), birth, ours, true)
                });
                logs::append(db, &schema.logs[table], &[schema.logs[table].entry(Entry::Update, now, &key, &[])])?;

                let recorded = whole.find(&mut reader, db, &schema, table, &[&key])?.concat();
                let history = KeyHistory::new(recorded.iter().map(|recorded| recorded.version(false)).collect(), false);
                for link in schema.children_of(table).filter(|link| link.refers_to_key) {
                    let steps = waiting.tables[link.child]
                        .iter()
                        .flat_map(|(child, steps)| steps.iter().map(move |step| (child, step)));
                    for (child, step) in
                        steps.filter(|(child, step)| step.action == Action::Insert && refers(link, child, step) == key)
                    {
                        let source = Shelf::Retained.headers(db, &[Span::header(step.source)])?;
                        if source.iter().all(|source| history.row_meant_by(source) == history.row_written_by(birth)) {
                            queue.push((link.child, child.clone(), step.birth));
                        }
                    }
                }
            }
            let count = found.len();
            conflicts::record(db, heads, now, found)?;
            waiting.save(db, &schema, heads, now).map(|()| count)
        })
    }

    fn give_way(&mut self, table: usize, held: &Held) -> Result<usize> {
        let (schema, loser) = (&*self.schema, self.next_session());
        self.db.transact(Transaction::Edit, |db| {
            let mut found = Vec::new();
            for (table, key) in with_dependants(db, schema, table, &held.key)?.into_iter().rev() {
                let replicated = &schema.tables[table];
                if let Some(row) = Rows::whole(db, replicated, &[&key], Lock::None)?.take(0) {
                    let loss = Loss::Row(row.into_iter().enumerate().collect());
                    found.push(Found {
                        settled: true,
                        ..Found::new(replicated, &key, loss, loser, held.step.source.origin, true)
                    });
                    write_row(db, replicated, Verb::Delete, &key, &[])?;
                }
            }
            let (count, now) = (found.len(), store::now(db)?);
            conflicts::record(db, &self.heads, now, found).map(|_| count)
        })
    }

    fn renumber(&mut self, table: usize, key: &Key, wanted: Option<&str>) -> Result<Value> {
        let (schema, replicated) = (&*self.schema, &self.schema.tables[table]);
        let [column] = replicated.key[..] else {
            bail!("the key of {} has several columns; change it in this node's row yourself", replicated.name())
        };
        let is_numbered = replicated.table.columns[column].auto_numbered;
        let new = match (wanted, key.as_int()) {
            (Some(text), Some(_)) => {
                Value::Int(text.trim().parse().with_context(|| format!("{text} is not a whole number"))?)
            }
            (Some(text), None) => text.into(),
            (None, None) => bail!("the key {key} is not a number; name a new one with --key"),
            (None, Some(_)) => {
                let held = Waiting::load(&mut *self.db, schema)?
                    .tables
                    .swap_remove(table)
                    .into_keys()
                    .filter_map(|key| key.as_int());
                let highest = held
                    .chain(rows::highest(&mut *self.db, &replicated.table, column, i64::MIN..i64::MAX)?)
                    .max()
                    .unwrap_or(0);
                let own = if is_numbered { self.db.next_ids(&[(&replicated.table, column)])?[0] } else { 0 };
                if is_numbered && own > highest {
                    self.db.set_next_id(&replicated.table, column, own + 1)?;
                }
                Value::Int(own.max(highest + 1))
            }
        };
        if let Err(misfit) = replicated.table.columns[column].fit(&new) {
            bail!("{misfit}; name another with --key");
        }
        let (tables, table) = (&schema.catalogue.tables, &replicated.table);
        self.db.transact(Transaction::Edit, |db| {
            renumbering::move_keys(db, tables, table, column, &[[key[0].clone(), new.clone()]])
        })?;
        Ok(new)
    }
}

pub fn refers(link: &Link, key: &Key, step: &Step) -> Key {
    tuple_of(&link.positions, key, step)
}

/// What `step` has at `positions`.
pub fn tuple_of(positions: &[usize], key: &Key, step: &Step) -> Key {
    positions.iter().map(|position| subset::value_at(key, None, Some(step), *position).unwrap_or_default()).collect()
}

/// A row and all that refer to it, each after its parents.
fn with_dependants(db: &mut dyn Database, schema: &Schema, table: usize, key: &Key) -> Result<Vec<(usize, Key)>> {
    let (mut depths, mut level) = (HashMap::new(), HashSet::from([(table, key.clone())]));
    for depth in 0..MAX_DEPTH {
        let mut next = HashSet::new();
        for (table, key) in level {
            for link in schema.children_of(table).filter(|link| link.refers_to_key) {
                let child = &schema.tables[link.child];
                let children = rows::matching(db, &child.table, &link.columns, &[&key], &child.key)?.concat();
                next.extend(children.into_iter().map(|key| (link.child, key)));
            }
            depths.insert((table, key), depth);
        }
        level = next;
    }
    Ok(depths.into_iter().sorted_by_key(|(row, depth)| (*depth, row.clone())).map(|(row, _)| row).collect())
}
