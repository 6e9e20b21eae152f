//! Writing other nodes' rows: one reused statement for each shape of row.
//!
//! SQLite switches all triggers off or none. So they are off if the application has none. Otherwise ours run too, and
//! what they log meanwhile is deleted before the commit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use hubcap_capture::log::Log;
use hubcap_capture::sql::{SqlFile, column_list, literal};
use hubcap_capture::sqlite::{any, changed, clashes, quote, rowid_alias};
use hubcap_capture::{Replicated, sql_file};
use hubcap_model::{ColumnDefault, Dialect, ForeignKey, Referential, Table, Trait, Value};
use itertools::Itertools;
use rusqlite::Connection;
use rusqlite::config::DbConfig;
use rusqlite::functions::FunctionFlags;

use super::errors::{self, Classify};
use super::values;
use crate::{Catalogue, DbError, Verb, Write};

const SQL: SqlFile = sql_file!("sqlite/apply.sql");

const VALUES_PER_INSERT: usize = 1000;

pub struct Applying {
    has_no_triggers: bool,
    /// A replica's triggers have been told to let us through.
    is_marked: bool,
    is_own_write: Arc<AtomicBool>,
    /// Each log, with its last entry from before the apply.
    log_ends: Vec<(String, Value)>,
}

impl Applying {
    pub fn register(connection: &Connection) -> Result<Self> {
        let is_own_write = Arc::new(AtomicBool::new(false));
        let token = Arc::clone(&is_own_write);
        let take_token = move |_: &mut rusqlite::functions::Context<'_>| Ok(token.swap(false, Ordering::Relaxed));
        connection.create_scalar_function("rpl_own_write", 0, FunctionFlags::SQLITE_UTF8, take_token).classify()?;
        Ok(Self { has_no_triggers: false, is_marked: false, is_own_write, log_ends: Vec::new() })
    }

    pub fn begin(&mut self, connection: &Connection, tables: &[Replicated], catalogue: &Catalogue) -> Result<()> {
        let mut statements = local_foreign_keys(tables, catalogue);
        if catalogue.has_application_triggers() {
            statements.extend(tables.iter().flat_map(guards));
            self.is_marked = tables.iter().any(|table| table.plan.scope.is_read_only);
            statements.extend(self.is_marked.then(|| SQL.fill("mark_applying", &[("mark", "1")])));
            for log in tables.iter().map(|table| Log::of(table, None).table.name) {
                let end = values::query(connection, &format!("SELECT coalesce(max(rowid), 0) FROM {log}"), &[])?;
                self.log_ends.push((log, end[0][0].clone()));
            }
        } else {
            self.has_no_triggers = true;
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false).classify()?;
        }
        statements.iter().try_for_each(|sql| connection.execute_batch(sql).classify())
    }

    pub fn end(&mut self, connection: &Connection) -> Result<()> {
        if self.is_marked {
            connection.execute_batch(&SQL.fill("mark_applying", &[("mark", "0")])).classify()?;
        }
        for (log, end) in self.log_ends.drain(..) {
            values::query(connection, &format!("DELETE FROM {log} WHERE rowid > ?"), &[end])?;
        }
        for trigger in values::query(connection, SQL.get("temporary_triggers"), &[])? {
            let name = quote(trigger[0].as_str().unwrap_or_default());
            connection.execute_batch(&format!("DROP TRIGGER temp.{name}")).classify()?;
        }
        self.abandon(connection)
    }

    /// Undoes what a rollback does not.
    pub fn abandon(&mut self, connection: &Connection) -> Result<()> {
        self.log_ends.clear();
        (self.has_no_triggers, self.is_marked) = (false, false);
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, true).classify().map(|_| ())
    }

    pub fn write(&self, connection: &Connection, write: &Write<'_>) -> Result<usize> {
        let failure = |error, row| DbError { row, rolled_back: connection.is_autocommit(), ..errors::of_write(&error) };
        let mut written = 0;
        let width = write.key.len() + write.columns.len();
        // A statement that sets several rowids copies each index page that it touches, even under OR FAIL.
        let gains_by_batches =
            self.has_no_triggers && (rowid_alias(write.table).is_none() || write.table.indexes.is_empty());
        if write.verb == Verb::Insert && gains_by_batches && write.values.len() >= VALUES_PER_INSERT.max(width) {
            let rows = (VALUES_PER_INSERT / width).max(1);
            let mut statement =
                connection.prepare_cached(&statement(write, rows)).map_err(|error| failure(error, None))?;
            for batch in write.values.chunks_exact(rows * width) {
                let done = values::bind(&mut statement, batch.iter().copied()).and_then(|()| statement.raw_execute());
                written += done.map_err(|error| failure(error, None))?;
            }
        }
        let mut statement = connection.prepare_cached(&statement(write, 1)).map_err(|error| failure(error, None))?;
        for (at, row) in write.rows().enumerate().skip(written) {
            self.is_own_write.store(true, Ordering::Relaxed);
            let done = values::bind(&mut statement, row.iter().copied()).and_then(|()| statement.raw_execute());
            written += done.map_err(|error| failure(error, Some(at)))?;
        }
        Ok(written)
    }
}

/// Only an insert takes several `rows`.
fn statement(write: &Write<'_>, rows: usize) -> String {
    let (table, name) = (write.table, quote(&write.table.name));
    // Where the table has triggers, its guard refuses a clash instead.
    let or_abort = if table.has(Trait::ResolvesConflicts) && table.triggers.is_empty() { " OR ABORT" } else { "" };
    // To be able to take back several rows, SQLite would copy every page that they touch. The caller's savepoint does that.
    let or_abort = if rows > 1 { " OR FAIL" } else { or_abort };
    let exactly_key = || {
        let exact = write.key.iter().enumerate().filter(|(_, at)| rowid_alias(table) != Some(**at));
        let exact = exact.map(|(nth, at)| format!("{} = ?{} COLLATE BINARY", quote(&table.columns[*at].name), nth + 1));
        values::indexed_match(table, write.key).into_iter().chain(exact).join(" AND ")
    };
    match write.verb {
        Verb::Insert => {
            let columns = || write.key.iter().chain(write.columns).copied();
            let (names, marks) =
                (column_list(Dialect::Sqlite, table, columns(), ""), columns().map(|_| "?").join(", "));
            format!("INSERT{or_abort} INTO {name} ({names}) VALUES {}", vec![format!("({marks})"); rows].join(", "))
        }
        Verb::Update => {
            let numbered = write.columns.iter().zip(write.key.len() + 1..);
            let set = numbered.map(|(at, nth)| format!("{} = ?{nth}", quote(&table.columns[*at].name))).join(", ");
            format!("UPDATE{or_abort} {name} SET {set} WHERE {}", exactly_key())
        }
        Verb::Delete => format!("DELETE FROM {name} WHERE {}", exactly_key()),
    }
}

fn guards(replicated: &Replicated) -> [String; 3] {
    let table = quote(replicated.name());
    let column = |at: usize| &replicated.table.columns[at];
    let name = |event: &str| format!("rpl_guard_{}_{event}", replicated.id);
    let local = replicated.local_columns().map(column).collect_vec();
    let mut keep_local = String::new();
    if !local.is_empty() {
        let assignments = local.iter().map(|column| format!("{0} = NEW.{0}", quote(&column.name))).join(", ");
        let same_row = replicated.key.iter().map(|at| format!("{0} = OLD.{0}", quote(&column(*at).name))).join(" AND ");
        let changed = any(&local.iter().copied().map(changed).collect_vec());
        let values =
            [("table", &*table), ("assignments", &assignments), ("same_row", &same_row), ("changed", &changed)];
        keep_local = SQL.fill("keep_local", &values) + ";\n  ";
    }
    let changed = any(&replicated.columns().map(column).map(changed).collect_vec());
    let own = |event: &str| {
        if event == "DELETE" || !replicated.table.has(Trait::ResolvesConflicts) {
            return "0".to_owned();
        }
        let is_taken = clashes(replicated, event == "UPDATE")
            .iter()
            .map(|clash| format!("EXISTS (SELECT 1 FROM {table} WHERE {clash})"))
            .collect_vec();
        SQL.fill("refuse_clash", &[("is_taken", &any(&is_taken))])
    };
    let block =
        |event| SQL.fill("guard", &[("name", &name(event)), ("event", event), ("table", &table), ("own", &own(event))]);
    let update = [
        ("name", &*name("UPDATE")),
        ("table", &table),
        ("changed", &changed),
        ("keep_local", &keep_local),
        ("own", &own("UPDATE")),
    ];
    [block("INSERT"), block("DELETE"), SQL.fill("guard_update", &update)]
}

/// Triggers that do for each unreplicated table what its foreign keys would.
fn local_foreign_keys(tables: &[Replicated], catalogue: &Catalogue) -> Vec<String> {
    let local = catalogue.tables.iter().filter(|table| tables.iter().all(|replicated| replicated.name() != table.name));
    let keys = local.flat_map(|child| child.foreign_keys.iter().map(move |key| (child, key)));
    let triggers = keys.enumerate().filter_map(|(nth, (child, key))| {
        let parent = catalogue.table(&key.parent)?;
        let referred: Vec<_> =
            key.parent_columns.iter().map(|name| parent.column_named(name)).collect::<Option<_>>()?;
        let pairs =
            key.columns.iter().zip(&referred).map(|(ours, theirs)| (&child.columns[*ours], &parent.columns[*theirs]));
        let refers =
            pairs.map(|(ours, theirs)| format!("OLD.{} = {}", quote(&theirs.name), quote(&ours.name))).join(" AND ");
        let moved = any(&referred.iter().map(|at| changed(&parent.columns[*at])).collect_vec());
        let events = [("DELETE", key.on_delete, "1"), ("UPDATE", key.on_update, moved.as_str())];
        (referred.len() == key.columns.len()).then(|| {
            events.map(|(event, action, condition)| {
                let (name, action) = (format!("rpl_reference_{nth}_{event}"), referential(child, key, event, action));
                let values = [("name", &*name), ("event", event), ("condition", condition), ("action", &action)];
                SQL.fill(
                    "foreign_key",
                    &[&values[..], &[("parent", &quote(&parent.name)), ("refers", &refers)]].concat(),
                )
            })
        })
    });
    triggers.flatten().collect()
}

fn referential(child: &Table, key: &ForeignKey, event: &str, action: Referential) -> String {
    let name = quote(&child.name);
    let set = |value: &dyn Fn(usize) -> String| {
        let columns = key.columns.iter().enumerate();
        let assignments = columns.map(|(nth, at)| format!("{} = {}", quote(&child.columns[*at].name), value(nth)));
        format!("UPDATE {name} SET {}", assignments.format(", "))
    };
    match action {
        Referential::Cascade if event == "DELETE" => format!("DELETE FROM {name}"),
        Referential::Cascade => set(&|nth| format!("NEW.{}", quote(&key.parent_columns[nth]))),
        Referential::SetNull => set(&|_| "NULL".to_owned()),
        Referential::SetDefault => set(&|nth| match &child.columns[key.columns[nth]].default {
            Some(ColumnDefault::Literal(value)) => literal(Dialect::Sqlite, value),
            _ => "NULL".to_owned(),
        }),
        Referential::NoAction | Referential::Restrict => {
            let reason = format!("rows of {}, which is not replicated, refer to it", child.name);
            format!("SELECT RAISE(ABORT, {}) FROM {name}", literal(Dialect::Sqlite, &reason.into()))
        }
    }
}
