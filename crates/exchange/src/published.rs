//! The tables that the network replicates. This outlives the sessions that defined them.

use anyhow::Result;
use hubcap_capture::{Plan, Rename};
use hubcap_engine::{Database, is_own_table};
use hubcap_model::{Column, Dialect, SessionId, Table, find_name};
use hubcap_session::{Definition, Header, Layout, Occasion, TableChanges};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::memo::Slot;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Published(Vec<Publication>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Publication {
    /// The session that first had the table's rows.
    pub first: SessionId,
    pub highest_id: Option<i64>,
    /// Every field that some node has announced and none has dropped.
    pub layout: Layout,
    /// The column behind each of those fields, as it was first announced.
    pub columns: Vec<(Dialect, Column)>,
    /// Fields that some node has dropped, and others may still have.
    pub dropped: Vec<String>,
    /// The first configuration, with the latest table.
    pub definition: Definition,
}

pub fn highest_id(table: &Table) -> Option<i64> {
    table.columns[*table.usable_key()?.first()?].highest_id()
}

impl Published {
    pub fn read(db: &mut dyn Database) -> Result<Self> {
        Slot::Published.read(db)
    }

    /// Returns the tables that are new, and that every node is to create.
    pub fn absorb(&mut self, session: &Header) -> Vec<String> {
        let mut offered = Vec::new();
        for TableChanges { layout, definition, .. } in &session.tables {
            let is_proper =
                |definition: &&Definition| definition.table.name == layout.table && !is_own_table(&layout.table);
            let Some(definition) = definition.as_ref().filter(is_proper) else { continue };
            // Two tables of one session are two tables, even if their names differ only in case.
            let is_another = |at: &usize| {
                let name = &self.0[*at].layout.table;
                *name != layout.table && session.tables.iter().any(|other| other.layout.table == *name)
            };
            let at = find_name(self.names(), &layout.table).filter(|at| !is_another(at)).unwrap_or_else(|| {
                offered.extend((definition.occasion == Occasion::Added).then(|| layout.table.clone()));
                self.0.push(Publication {
                    first: session.id,
                    highest_id: highest_id(&definition.table),
                    layout: Layout { fields: Vec::new(), ..layout.clone() },
                    columns: Vec::new(),
                    dropped: Vec::new(),
                    definition: definition.clone(),
                });
                self.0.len() - 1
            });
            self.0[at].absorb(layout, definition);
        }
        offered
    }

    pub fn write(&self, db: &mut dyn Database) -> Result<()> {
        Slot::Published.write(db, self)
    }

    /// `newer`, with the tables that only this has.
    pub fn fill_in(self, mut newer: Self) -> Self {
        let rest = self.0.into_iter().filter(|known| newer.get(&known.layout.table).is_none()).collect_vec();
        newer.0.extend(rest);
        newer
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|known| known.layout.table.as_str())
    }

    pub fn get(&self, name: &str) -> Option<&Publication> {
        find_name(self.names(), name).map(|at| &self.0[at])
    }

    pub fn renames(&self, name: &str) -> &[Rename] {
        self.get(name).map_or(&[], |known| &known.definition.renamed)
    }
}

impl Publication {
    pub fn position(&self, field: &str) -> Option<usize> {
        find_name(self.layout.fields.iter().map(|field| field.name.as_str()), field)
    }

    fn absorb(&mut self, layout: &Layout, definition: &Definition) {
        if let Occasion::Altered(dropped) = &definition.occasion {
            for name in dropped {
                if let Some(at) = self.position(name) {
                    self.dropped.push(self.layout.fields.remove(at).name.to_lowercase());
                    self.columns.remove(at);
                }
            }
            let name = self.layout.table.clone();
            let known = &mut self.definition;
            (known.dialect, known.table) = (definition.dialect, Table { name, ..definition.table.clone() });
            known.renamed = known.renamed.iter().chain(&definition.renamed).unique().cloned().collect();
        }
        let names = Plan { renamed: definition.renamed.clone(), ..Plan::default() };
        for field in &layout.fields {
            match (self.position(&field.name), definition.table.column_named(names.column_of(&field.name))) {
                (Some(at), _) => self.layout.fields[at].counter = field.counter,
                (None, Some(column)) => {
                    self.layout.fields.push(field.clone());
                    self.columns.push((definition.dialect, definition.table.columns[column].clone()));
                }
                (None, None) => {}
            }
        }
    }
}
