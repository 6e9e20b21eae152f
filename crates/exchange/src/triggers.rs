//! Keeps the triggers in a database equal to those that its plans and its schema call for.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use hubcap_capture::log::Log;
use hubcap_capture::sql::quote_table;
use hubcap_capture::{Replicated, Routine};
use hubcap_engine::{Catalogue, Database, Transaction};

use crate::node::Node;
use crate::schema::Schema;

/// Statements that leave exactly `tables` captured. With none, they remove every trigger and log.
pub fn statements(db: &dyn Database, tables: &[Replicated], catalogue: &Catalogue) -> Vec<String> {
    let (mut statements, mut wanted) = (Vec::new(), Vec::new());
    for table in tables {
        let log = Log::of(table, catalogue.schema.as_deref());
        statements.extend(db.log_statements(&log, catalogue.own_table(&log.table.name)));
        wanted.extend(db.triggers(table, &log, catalogue));
    }
    // A trigger follows its table through a rename, so the name alone does not say that it is in its place.
    let places: HashSet<_> = wanted.iter().map(|routine| (routine.name.clone(), routine.table.clone())).collect();
    let (kept, old): (Vec<_>, Vec<_>) =
        catalogue.own_triggers.iter().partition(|own| places.contains(&(own.name.clone(), own.table.clone())));
    let kept: HashSet<_> = kept.into_iter().map(|own| &own.name).collect();
    wanted.retain(|routine| !kept.contains(&routine.name));
    statements.extend(db.replace_triggers(&old, &wanted, tables, catalogue));
    let is_outdated = |name: &str| {
        let id = name.rsplit_once('_').and_then(|(_, id)| id.parse::<u32>().ok());
        id.is_some_and(|id| tables.iter().all(|table| table.id != id))
    };
    let outdated = catalogue.own_tables.iter().filter(|table| is_outdated(&table.name));
    statements.extend(outdated.map(|table| format!("DROP TABLE {}", quote_table(db.dialect(), table))));
    statements
}

/// Fails if a program is connected that might go on without the triggers that are there now.
pub fn ensure_alone(db: &mut dyn Database) -> Result<()> {
    let programs = db.deaf_connections()?;
    ensure!(
        programs.is_empty(),
        "statements that a program has already prepared keep their old triggers, so none may be connected; \
         close these, and run this again:\n  {}",
        programs.join("\n  ")
    );
    Ok(())
}

pub fn run_all(db: &mut dyn Database, statements: &[String]) -> Result<()> {
    statements.iter().try_for_each(|sql| {
        db.run(sql).with_context(|| sql.lines().next().unwrap_or_default().chars().take(100).collect::<String>())
    })
}

impl Node {
    /// The tables whose changes go unlogged, because a trigger is gone.
    fn uncaptured(&self) -> Vec<&Replicated> {
        let Schema { catalogue, tables, logs, .. } = &*self.schema;
        let installed: HashSet<_> =
            catalogue.own_triggers.iter().map(|own| (Routine::stem(&own.name), &own.table)).collect();
        let is_lost = |routine: &Routine| {
            routine.is_vital && !installed.contains(&(Routine::stem(&routine.name), &routine.table))
        };
        tables
            .iter()
            .zip(logs)
            .filter(|(table, log)| self.db.triggers(table, log, catalogue).iter().any(is_lost))
            .map(|(table, _)| table)
            .collect()
    }

    /// What changes to the tables' definitions have left for a person to do.
    pub(crate) fn drift(&self) -> Vec<String> {
        [self.lost_triggers(), self.new_columns()].concat()
    }

    fn lost_triggers(&self) -> Vec<String> {
        self.uncaptured()
            .iter()
            .map(|table| self.advise(table, "has lost triggers, so changes to it go unlogged"))
            .collect()
    }

    fn new_columns(&self) -> Vec<String> {
        let grown = self.schema.tables.iter().filter(|table| table.plan.all_fields).filter_map(|table| {
            let column = &table.table.columns[table.local_columns().next()?];
            Some(self.advise(table, &format!("has a new column {}, which is not replicated yet", column.name)))
        });
        grown.collect()
    }

    fn advise(&self, table: &Replicated, what: &str) -> String {
        format!("table {} {what}; run `hubcap install {}`", table.name(), self.address)
    }

    /// Follows the application's new indexes, foreign keys, partitions and triggers. Lost triggers are not put back
    /// here, which would hide that changes went unlogged. Returns the [`Node::drift`].
    pub(crate) fn refresh_triggers(&mut self) -> Result<Vec<String>> {
        let statements = statements(&*self.db, &self.schema.tables, &self.schema.catalogue);
        let lost = if statements.is_empty() { Vec::new() } else { self.lost_triggers() };
        if !statements.is_empty() && lost.is_empty() {
            self.db.transact(Transaction::Define, |db| run_all(db, &statements))?;
        }
        Ok([lost, self.new_columns()].concat())
    }
}
