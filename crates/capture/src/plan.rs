//! A table's configuration as it was resolved, and how that follows the application's changes to the table.

use hubcap_model::{Column, Kind, Millis, Table, Value, find_name};
use hubcap_session::{Field, Layout, codec};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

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
        let is_done = |(old, new): &&Rename| table.column_named(old).is_none() && table.column_named(new).is_some();
        renames.iter().filter(is_done).cloned().collect()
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

    fn names(&self) -> impl Iterator<Item = &String> {
        self.layout.key.iter().chain(self.layout.fields.iter().map(|field| &field.name))
    }

    /// This plan for `table` as it is now. A column counts as renamed only if the engine, another node or the user says
    /// so, since one of the same type in its place may hold anything.
    pub fn follow(&self, table: &Table, renames: &[Rename]) -> Self {
        let mut plan = self.clone();
        let known = self.names().filter_map(|name| table.column_named(self.column_of(name))).collect_vec();
        let unknown = || (0..table.columns.len()).filter(|at| !known.contains(at));
        plan.renamed.retain(|rename| table.column_named(&rename.1).is_some());
        for (nth, name) in
            self.names().enumerate().filter(|(_, name)| table.column_named(self.column_of(name)).is_none())
        {
            let told = renames
                .iter()
                .filter(|(old, _)| [name, self.column_of(name)].iter().any(|ours| ours.eq_ignore_ascii_case(old)));
            let told = told.filter_map(|(_, new)| table.column_named(new)).collect_vec();
            let serial = self.serials.get(nth).copied().flatten();
            let key = table.usable_key().filter(|key| key.len() == self.layout.key.len()).unwrap_or_default();
            let is_it = |at: &usize| {
                let column = &table.columns[*at];
                let is_same_key = key.get(nth) == Some(at) && self.key_kinds.get(nth) == Some(&column.kind);
                told.contains(at) || (serial.is_some() && column.serial == serial) || is_same_key
            };
            plan.renamed.extend(unknown().find(is_it).map(|at| (name.clone(), table.columns[at].name.clone())));
        }
        plan.renamed.retain(|(old, new)| old != new);
        // A new column may have a name that a renamed one still travels under.
        for column in unknown().map(|at| &table.columns[at].name) {
            if plan.column_of(column) != column && plan.name_for(column) == *column {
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
