//! Row filters. A row is *inside* if it meets its table's filter. In a table that has none but depends on one that has,
//! it is inside if the rows that it refers to are here.
//!
//! A node applies changes only to rows that are inside. It notes those that cross the border: `apply/sifting` takes
//! out the ones that have left, and a peer provides the ones that have come in, since a change has only some columns.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_engine::{Database, Lock};
use hubcap_model::{Key, Value};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::disputes;
use crate::held::{Action, Step, Waiting};
use crate::memo::Slot;
use crate::rows::{self, Rows};
use crate::schema::{Link, Schema};

/// A table, and a key in it.
pub type Place = (usize, Key);

/// Keys, each with its table's capture id.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Crossings {
    /// Rows that are here and may be outside.
    pub leaving: BTreeSet<(u32, Key)>,
    /// Rows that may be inside, and that are lacking or lack their dependants.
    pub wanted: BTreeSet<(u32, Key)>,
    /// Those that the last request was for.
    pub asked: BTreeSet<(u32, Key)>,
}

impl Crossings {
    pub fn load(db: &mut dyn Database, schema: &Schema) -> Result<Self> {
        if schema.subsets().is_empty() { Ok(Self::default()) } else { Slot::Crossings.read(db) }
    }

    pub fn save(&self, db: &mut dyn Database, schema: &Schema) -> Result<()> {
        if *self == Self::load(db, schema)? { Ok(()) } else { Slot::Crossings.write(db, self) }
    }
}

/// The value at `position` in the row with `key`, once `step` is written over `row`.
pub fn value_at(key: &Key, row: Option<&[Value]>, step: Option<&Step>, position: usize) -> Option<Value> {
    let Some(field) = position.checked_sub(key.len()) else { return Some(key[position].clone()) };
    let edited = step.and_then(|step| step.edit(field)).map(|edit| edit.applied_to(&Value::Null));
    edited.or_else(|| Some(row?[field].clone()))
}

/// Whether a row fails its table's own filter. What is not known of it counts for it.
pub fn fails_filter(table: &Replicated, value: impl Fn(usize) -> Option<Value>) -> bool {
    table.plan.scope.filter.iter().any(|condition| {
        let position = table.position_named(&condition.name);
        position.is_some_and(|at| value(at).is_some_and(|value| !condition.admits(table.column_at(at), &value)))
    })
}

/// Whether `step` sets a column that has a say in where its row belongs.
pub fn may_move(schema: &Schema, table: usize, step: &Step) -> bool {
    let replicated = &schema.tables[table];
    let filtered =
        replicated.plan.scope.filter.iter().filter_map(|condition| replicated.position_named(&condition.name));
    let referring =
        schema.parents_of(table).filter(|link| link.governs).flat_map(|link| link.positions.iter().copied());
    filtered
        .chain(referring)
        .filter_map(|at| at.checked_sub(replicated.key.len()))
        .any(|field| step.edit(field).is_some())
}

/// Some rows of one table, to be placed inside or outside.
pub struct Candidates<'a> {
    pub table: usize,
    pub count: usize,
    /// Takes a row's index and a position.
    pub value: &'a dyn Fn(usize, usize) -> Option<Value>,
    /// Tables from this one on may have rows still to come, and so rule nothing out.
    pub unwritten: usize,
}

impl Candidates<'_> {
    /// A parent that is waiting counts as here.
    pub fn outside(&self, db: &mut dyn Database, schema: &Schema, waiting: &Waiting) -> Result<Vec<bool>> {
        let mut outside = (0..self.count)
            .map(|at| fails_filter(&schema.tables[self.table], |position| (self.value)(at, position)))
            .collect_vec();
        for link in schema.parents_of(self.table).filter(|link| link.governs) {
            let Some((parent, positions)) = link.parent.as_ref().filter(|(parent, _)| *parent < self.unwritten) else {
                continue;
            };
            let tuple = |at: usize| {
                link.positions
                    .iter()
                    .map(|position| (self.value)(at, *position).filter(|value| !value.is_null()))
                    .collect::<Option<Key>>()
            };
            let undecided = (0..self.count).filter(|at| !outside[*at]);
            let mut referrers: BTreeMap<_, _> =
                undecided.filter_map(|at| Some((tuple(at)?, at))).into_group_map().into_iter().collect();
            for (key, steps) in &waiting.tables[*parent] {
                let coming = steps.iter().filter(|step| matches!(step.action, Action::Insert | Action::Rewrite));
                coming.for_each(|step| _ = referrers.remove(&disputes::tuple_of(positions, key, step)));
            }
            let found = rows::matching(
                db,
                schema.parent_definition(link),
                &link.parent_columns,
                &referrers.keys().collect_vec(),
                &[],
            )?;
            let orphans = referrers.values().zip(found).filter(|(_, parents)| parents.is_empty());
            orphans.flat_map(|(children, _)| children).for_each(|at| outside[*at] = true);
        }
        Ok(outside)
    }
}

/// A row that refers to another.
pub struct Tie {
    pub parent: Place,
    pub child: Place,
    pub is_followed: bool,
}

/// The rows that refer to `roots`, and so on down every link that `follows`.
pub fn ties_below(
    db: &mut dyn Database,
    schema: &Schema,
    roots: &[Place],
    follows: &dyn Fn(&Link) -> bool,
) -> Result<Vec<Tie>> {
    let (mut ties, mut met, mut level) = (Vec::new(), roots.iter().cloned().collect::<HashSet<_>>(), roots.to_vec());
    while !level.is_empty() {
        let mut next = Vec::new();
        let by_table = level.into_iter().sorted().dedup().into_group_map();
        for (table, keys) in by_table.iter().flat_map(|(table, keys)| keys.chunks(5000).map(|keys| (*table, keys))) {
            for link in schema.children_of(table) {
                let positions = link.parent.iter().flat_map(|(_, positions)| positions);
                let fields = positions.clone().filter_map(|at| at.checked_sub(keys[0].len())).collect_vec();
                let rows = Rows::fetch(
                    db,
                    &schema.tables[table],
                    &keys.iter().collect_vec(),
                    &fields,
                    Lock::None,
                    usize::MAX,
                )?;
                let tuple = |at: usize, key| {
                    positions
                        .clone()
                        .map(|position| value_at(key, rows.get(at), None, *position))
                        .collect::<Option<Key>>()
                };
                let parents = keys.iter().enumerate().filter_map(|(at, key)| Some((tuple(at, key)?, key)));
                let parents =
                    parents.filter(|(tuple, _)| !tuple.has_null()).unique_by(|(tuple, _)| tuple.clone()).collect_vec();
                let (child, tuples) =
                    (&schema.tables[link.child], parents.iter().map(|(tuple, _)| tuple).collect_vec());
                let found = rows::matching(db, &child.table, &link.columns, &tuples, &child.key)?;
                for (parent, key) in parents
                    .iter()
                    .zip(found)
                    .flat_map(|((_, parent), keys)| keys.into_iter().map(move |key| (*parent, key)))
                {
                    let tie =
                        Tie { parent: (table, parent.clone()), child: (link.child, key), is_followed: follows(link) };
                    next.extend((tie.is_followed && met.insert(tie.child.clone())).then(|| tie.child.clone()));
                    ties.push(tie);
                }
            }
        }
        level = next;
    }
    Ok(ties)
}

/// Those of `keys` that a table which is not replicated refers to. Its rows are nowhere else, and a delete might cascade.
pub fn locally_referred(db: &mut dyn Database, schema: &Schema, table: usize, keys: &[&Key]) -> Result<Vec<Key>> {
    let (parent, mut referred) = (&schema.tables[table], Vec::new());
    for child in schema.catalogue.tables.iter().filter(|child| schema.table_named(&child.name).is_none()) {
        for foreign in child.foreign_keys.iter().filter(|foreign| schema.table_named(&foreign.parent) == Some(table)) {
            let columns =
                foreign.parent_columns.iter().filter_map(|name| parent.table.column_named(name)).collect_vec();
            let rows = rows::matching(db, &parent.table, &parent.key, keys, &columns)?;
            let tuples = keys.iter().zip(&rows).flat_map(|(key, rows)| rows.iter().map(move |tuple| (*key, tuple)));
            let (keys, tuples): (Vec<_>, Vec<_>) = tuples.filter(|(_, tuple)| !tuple.has_null()).unzip();
            let found = rows::matching(db, child, &foreign.columns, &tuples, &[])?;
            referred
                .extend(keys.into_iter().zip(found).filter(|(_, found)| !found.is_empty()).map(|(key, _)| key.clone()));
        }
    }
    Ok(referred)
}

/// `start`, and all that `edges` lead to from there.
pub fn reachable<'a>(
    start: impl IntoIterator<Item = &'a Place>,
    edges: impl Iterator<Item = (&'a Place, &'a Place)>,
) -> HashSet<&'a Place> {
    let (edges, mut queue, mut reached) = (edges.into_group_map(), start.into_iter().collect_vec(), HashSet::new());
    while let Some(place) = queue.pop() {
        if reached.insert(place) {
            queue.extend(edges.get(place).into_iter().flatten());
        }
    }
    reached
}
