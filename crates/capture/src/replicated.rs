//! A plan bound to its table as that is now.

use anyhow::{Context, Result, ensure};
use hubcap_model::{Column, Dialect, Key, Table, Value, find_name};
use hubcap_session::Occasion;
use hubcap_session::{Definition, Layout};

use crate::{Direction, Plan};

/// A *field* is an index into `fields`. A *position* counts the key's columns first and the fields after them.
#[derive(Clone, Debug)]
pub struct Replicated {
    /// Numbers the table's log and triggers.
    pub id: u32,
    pub table: Table,

    pub plan: Plan,
    /// Indexes into `table.columns`, as is `fields`.
    pub key: Vec<usize>,
    pub fields: Vec<usize>,
    pub counters: Vec<bool>,
    pub document: Option<Document>,
}

#[derive(Clone, Debug)]
pub struct Document {
    pub field: usize,
    pub draft: Value,
}

impl Replicated {
    pub fn bind(id: u32, plan: Plan, mut table: Table) -> Result<Self> {
        let key = plan.layout.key.iter().map(|name| {
            table
                .column_named(plan.column_of(name))
                .with_context(|| format!("table {} has lost its key column {name}", table.name))
        });
        let key: Vec<_> = key.collect::<Result<_>>()?;
        if let Some(generator) = &plan.generator {
            let column = &mut table.columns[key[0]];
            (column.auto_numbered, column.counter) = (true, Some(crate::firebird::quote(generator)));
        }
        let fields = plan.layout.fields.iter().map(|field| table.column_named(plan.column_of(&field.name)));
        let fields = fields
            .collect::<Option<_>>()
            .with_context(|| format!("table {} has just been altered; run this again", table.name))?;
        let counters = plan.layout.fields.iter().map(|field| field.counter).collect();
        let mut bound = Self { id, table, plan, key, fields, counters, document: None };
        let document = bound.plan.document.as_ref();
        bound.document =
            document.and_then(|(name, draft)| Some(Document { field: bound.field_named(name)?, draft: draft.clone() }));
        Ok(bound)
    }

    pub fn name(&self) -> &str {
        &self.table.name
    }

    pub fn field(&self, field: usize) -> &Column {
        &self.table.columns[self.fields[field]]
    }

    /// The name that it travels under.
    pub fn field_name(&self, field: usize) -> &String {
        &self.plan.layout.fields[field].name
    }

    pub fn field_named(&self, name: &str) -> Option<usize> {
        find_name(self.plan.layout.fields.iter().map(|field| field.name.as_str()), name)
    }

    /// The key's columns and then the fields'.
    pub fn columns(&self) -> impl Iterator<Item = usize> + Clone {
        self.key.iter().chain(&self.fields).copied()
    }

    pub fn position_of(&self, column: usize) -> Option<usize> {
        self.columns().position(|replicated| replicated == column)
    }

    pub fn column_at(&self, position: usize) -> &Column {
        position
            .checked_sub(self.key.len())
            .map_or_else(|| &self.table.columns[self.key[position]], |field| self.field(field))
    }

    /// The position of what travels as `name`.
    pub fn position_named(&self, name: &str) -> Option<usize> {
        self.position_of(self.table.column_named(self.plan.column_of(name))?)
    }

    pub fn only_sends(&self) -> bool {
        self.plan.scope.direction == Direction::Send && !self.plan.scope.is_read_only
    }

    pub fn only_receives(&self) -> bool {
        self.plan.scope.direction == Direction::Receive || self.plan.scope.is_read_only
    }

    /// What the application is told when it writes to a replica. MySQL takes 128 characters.
    pub fn refusal(&self, dialect: Dialect) -> String {
        let name: String = self.name().chars().take(50).collect();
        crate::sql::literal(
            dialect,
            &format!("hubcap: this database is a read-only replica; change {name} on another node").into(),
        )
    }

    /// The stored columns that stay on this node.
    pub fn local_columns(&self) -> impl Iterator<Item = usize> {
        (0..self.table.columns.len()).filter(|at| self.position_of(*at).is_none() && !self.table.columns[*at].generated)
    }

    /// Whether `row`, the fields of a document header, is a draft.
    pub fn is_draft(&self, row: &[Value]) -> bool {
        self.document.as_ref().is_some_and(|doc| self.field(doc.field).already_holds(&row[doc.field], &doc.draft))
    }

    /// Why this table cannot have a row under exactly `key`.
    pub fn key_misfit(&self, key: &Key) -> Option<String> {
        self.key.iter().zip(key.iter()).find_map(|(at, value)| {
            let column = &self.table.columns[*at];
            match column.fit(value) {
                Err(misfit) => Some(misfit.to_string()),
                Ok(fitted) => {
                    let respelled = Key::from_iter([fitted?]);
                    (respelled[0] != *value).then(|| format!("key {value} would become {respelled} in {}", column.name))
                }
            }
        })
    }

    /// Where each field of another node's `layout` is here.
    pub fn places_of(&self, layout: &Layout) -> Result<Vec<Option<usize>>> {
        let lower = |names: &[String]| names.iter().map(|name| name.to_lowercase()).collect::<Vec<_>>();
        ensure!(
            lower(&layout.key) == lower(&self.plan.layout.key),
            "table {} has the key ({}) here and ({}) on another node; give it the same key everywhere",
            self.name(),
            self.plan.layout.key.join(", "),
            layout.key.join(", ")
        );
        let theirs = || layout.fields.iter().map(|field| field.name.as_str());
        // A name must pick the same column from both sides, or `Total` and `total` would both land in one.
        let place =
            |(at, name)| self.field_named(name).filter(|ours| find_name(theirs(), self.field_name(*ours)) == Some(at));
        if layout.fields == self.plan.layout.fields {
            return Ok((0..self.fields.len()).map(Some).collect());
        }
        Ok(theirs().enumerate().map(place).collect())
    }

    pub fn definition(&self, dialect: Dialect, occasion: Occasion) -> Definition {
        let Plan { all_fields, natural_keys, document, generator, renamed, .. } = self.plan.clone();
        Definition {
            dialect,
            table: self.table.clone(),
            all_fields,
            natural_keys,
            document,
            generator,
            renamed,
            occasion,
        }
    }
}
