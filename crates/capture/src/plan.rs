//! A table's configuration as it was resolved, and how that follows the application's changes to the table.

use hubcap_model::{Column, Kind, Millis, Table, Value, find_name};
use hubcap_session::{Field, Layout, codec};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::Scope;

/// The name that a column travels under, and the name that it has in a table.
pub type Rename = (String, String);

/// The triggers in the database were generated from this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// A column keeps its first name here for good, so that nodes need not rename it at the same time.
    pub layout: Layout,
    pub renamed: Vec<Rename>,
    pub all_fields: bool,
    pub natural_keys: bool,
    pub document: Option<(String, Value)>,
    pub generator: Option<String>,
    pub scope: Scope,
    /// The highest id that the table's first key column could hold when it was published. All nodes share ids out by it.
    pub highest_id: Option<i64>,
    /// The user says that every node's column has been widened since.
    pub has_wide_ids: bool,
    /// The field that each bit of the log stands for. It only grows, so entries stay readable across `install`s.
    pub logged: Vec<String>,
    /// Until then, by the database's clock, nothing is captured.
    pub paused_until: Option<Millis>,
    /// The [`Column::serial`] of the key's columns and the fields.
    pub serials: Vec<Option<i64>>,
    pub key_kinds: Vec<Kind>,
    /// Parts of a SQLite table through which changes slip past triggers that were made without them.
    pub hazards: Vec<String>,
}

impl Plan {
    /// Those of other nodes' `renames` that `table` has been through.
    pub fn applicable(renames: &[Rename], table: &Table) -> Vec<Rename> {
        let has = |name: &str| table.column_named(name).is_some();
        // A name may have passed from one column to another.
        let is_pending = |name: &str| renames.iter().any(|(old, new)| old == name && !has(new));
        renames.iter().filter(|(_, new)| has(new) && !is_pending(new)).cloned().collect()
    }

    /// The table's name for what travels as `name`.
    pub fn column_of<'a>(&'a self, name: &'a str) -> &'a str {
        find_name(self.renamed.iter().map(|rename| rename.0.as_str()), name).map_or(name, |at| &self.renamed[at].1)
    }

    /// The reverse of [`Plan::column_of`].
    pub fn name_for(&self, column: &str) -> String {
        let found = find_name(self.renamed.iter().map(|rename| rename.1.as_str()), column);
        found.map_or(column, |at| &self.renamed[at].0).to_owned()
    }

    /// The key's columns and the fields, by the names that they travel under.
    pub fn names(&self) -> impl Iterator<Item = &String> + Clone {
        self.layout.key.iter().chain(self.layout.fields.iter().map(|field| &field.name))
    }

    /// This plan for `table` as it is now. A column counts as renamed only if the engine, another node or the user says
    /// so, since one of the same type in its place may hold anything.
    pub fn follow(&self, table: &Table, renames: &[Rename]) -> Self {
        let mut plan = self.clone();
        let by_name = self.names().map(|name| table.column_named(self.column_of(name))).collect_vec();
        let serials =
            || by_name.iter().zip(&self.serials).filter_map(|(at, old)| Some((table.columns[(*at)?].serial, *old)));
        // A dump and restore closes the gaps between PostgreSQL's serials, and keeps their order.
        let is_in_order = serials().sorted_by_key(|(_, old)| *old).map(|(new, _)| new).is_sorted();
        let is_as_named = by_name.iter().all(Option::is_some)
            && is_in_order
            && serials().all(|(new, old)| new.is_some() == old.is_some() && new <= old);
        let key = table.usable_key().filter(|key| key.len() == self.layout.key.len()).unwrap_or_default();
        let mut moved =
            self.names()
                .enumerate()
                .map(|(nth, name)| {
                    let serial = self.serials.get(nth).copied().flatten().filter(|_| !is_as_named);
                    let told = renames.iter().filter(|(old, _)| {
                        [name, self.column_of(name)].iter().any(|ours| ours.eq_ignore_ascii_case(old))
                    });
                    let same_key = key.get(nth).copied().filter(|at| {
                        by_name[nth].is_none() && self.key_kinds.get(nth) == Some(&table.columns[*at].kind)
                    });
                    let mut guesses = told
                        .filter_map(|(_, new)| table.column_named(new))
                        .chain(same_key)
                        .filter(|at| !by_name.contains(&Some(*at)));
                    table
                        .columns
                        .iter()
                        .position(|column| serial.is_some() && column.serial == serial)
                        .or_else(|| guesses.next())
                })
                .collect_vec();
        let claimed = moved.clone();
        moved
            .iter_mut()
            .zip(&by_name)
            .for_each(|(place, named)| *place = place.or(named.filter(|at| !claimed.contains(&Some(*at)))));
        let places =
            self.names().zip(&moved).filter_map(|(name, at)| Some((name.clone(), table.columns[(*at)?].name.clone())));
        plan.renamed = places.filter(|(old, new)| old.to_lowercase() != new.to_lowercase()).collect();
        // A new column may have a name that a renamed one still travels under.
        for column in
            (0..table.columns.len()).filter(|at| !moved.contains(&Some(*at))).map(|at| &table.columns[at].name)
        {
            if plan.column_of(column) != column {
                plan.renamed.push((format!("{column}+"), column.clone()));
            }
        }
        plan.choose_fields(table, |at, name| match self.field(name) {
            Some(field) => Some(field.counter),
            None => (self.all_fields && table.columns[at].obstacle.is_none()).then_some(false),
        });
        plan
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        find_name(self.layout.fields.iter().map(|field| field.name.as_str()), name).map(|at| &self.layout.fields[at])
    }

    /// `is_counter` is given each column outside the key with the name that it would travel under, and says `None` if it
    /// stays local.
    pub(crate) fn choose_fields(&mut self, table: &Table, is_counter: impl Fn(usize, &str) -> Option<bool>) {
        let place = |plan: &Self, name: &String| table.column_named(plan.column_of(name));
        let key = self.layout.key.iter().filter_map(|name| place(self, name)).collect_vec();
        let columns = table.columns.iter().enumerate().filter(|(at, column)| !key.contains(at) && !column.generated);
        let fields = columns.filter_map(|(at, column)| {
            let name = self.name_for(&column.name);
            Some(Field { counter: is_counter(at, &name)?, name })
        });
        (self.layout.table, self.layout.fields) = (table.name.clone(), fields.collect());
        let names = self.logged.iter().chain(self.layout.fields.iter().map(|field| &field.name));
        self.logged = names.unique().cloned().collect();
        let places = self.names().filter_map(|name| place(self, name)).collect_vec();
        // SQLite's serials are read from our triggers, which are about to be made from this plan.
        let serial = |at: &usize| match table.columns[*at] {
            Column { affinity: Some(_), .. } => places.iter().filter(|other| *other < at).count().try_into().ok(),
            Column { serial, .. } => serial,
        };
        self.serials = places.iter().map(serial).collect();
        self.key_kinds = key.iter().map(|at| table.columns[*at].kind.clone()).collect();
        self.hazards =
            if table.columns.iter().any(|column| column.affinity.is_some()) { hazards(table) } else { Vec::new() };
    }

    /// The fields whose columns are newer than all that `older` knew, though it had them too.
    pub fn recreated_since(&self, older: &Self) -> Vec<String> {
        // SQLite's serials are ranks from 0, and say nothing of age.
        let newest = older.serials.iter().max().copied().flatten().filter(|_| !self.serials.contains(&Some(0)));
        let is_recreated =
            |name: &String, serial: Option<i64>| newest.is_some() && serial > newest && older.field(name).is_some();
        self.names()
            .zip(&self.serials)
            .filter(|(name, serial)| is_recreated(name, **serial))
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Whether the log that was made for `older` can hold this plan's keys.
    pub fn fits_log_of(&self, older: &Self) -> bool {
        self.key_kinds.iter().zip(&older.key_kinds).all(|kinds| match kinds {
            (Kind::Int { .. }, Kind::Int { .. }) => true,
            (Kind::Text { padded, .. }, Kind::Text { padded: was_padded, .. }) => padded == was_padded,
            (new, old) => new == old,
        })
    }
}

/// REPLACE displaces rows through a unique index, and a trigger's `RAISE(IGNORE)` skips the older triggers.
fn hazards(table: &Table) -> Vec<String> {
    let indexes = table.indexes.iter().filter(|index| index.unique).map(|index| &index.name);
    let triggers =
        table.triggers.iter().filter(|trigger| trigger.says(&["raise", "ignore"])).map(|trigger| &trigger.name);
    indexes.chain(triggers).map(codec::short_id).collect()
}
