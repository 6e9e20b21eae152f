//! Keeps the triggers in a database equal to those that its plans and its schema call for.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use hubcap_capture::log::Log;
use hubcap_capture::sql::quote_table;
use hubcap_capture::{Replicated, Role, Routine};
use hubcap_engine::{Catalogue, Database, OwnTrigger};

pub fn routines(db: &dyn Database, table: &Replicated, catalogue: &Catalogue) -> Vec<Routine> {
    let mut routines = db.triggers(table, &Log::of(table, catalogue.schema.as_deref()), catalogue);
    routines.retain(|routine| routine.role == Role::Guard || table.plan.paused_until.is_none());
    routines
}

/// Statements that leave exactly `tables` captured. With none, they remove every trigger and log.
pub fn statements(db: &dyn Database, tables: &[Replicated], catalogue: &Catalogue) -> Vec<String> {
    let (mut statements, mut wanted) = (Vec::new(), Vec::new());
    for table in tables {
        let log = Log::of(table, catalogue.schema.as_deref());
        statements.extend(db.log_statements(&log, catalogue.own_table(&log.table.name)));
        wanted.extend(routines(db, table, catalogue));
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

/// Whether changes to `table` have gone unlogged, or been logged twice, because a trigger is gone or has a twin.
pub fn have_failed(db: &dyn Database, table: &Replicated, catalogue: &Catalogue) -> bool {
    let is_single = |routine: &Routine| {
        let is_it =
            |own: &&OwnTrigger| own.table == routine.table && Routine::stem(&own.name) == Routine::stem(&routine.name);
        catalogue.own_triggers.iter().filter(is_it).count() == 1
    };
    catalogue.own_table(&format!("rpl_log_{}", table.id)).is_none()
        || !routines(db, table, catalogue).iter().filter(|routine| routine.role == Role::Vital).all(is_single)
}
