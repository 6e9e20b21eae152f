//! Writing rows, many to a statement. Never by REPLACE or an upsert: one cascades, and both hit rows by any unique key.

use std::collections::HashMap;

use anyhow::{Result, bail};
use hubcap_capture::Replicated;
use hubcap_capture::mysql::{quote, stored_columns};
use hubcap_capture::side_effects::Noted;
use hubcap_capture::sql::column_list;
use hubcap_model::{Dialect, Kind, Value};
use itertools::Itertools;

use super::connection::{Connection, Statement};
use super::values::{TUPLES_PER_STATEMENT, push, push_any, push_match};
use crate::{Catalogue, DbError, ErrorKind, Verb, Write};

const STATEMENT_BYTES: usize = 256 << 10;

const VALUES_PER_INSERT: usize = 2048;
/// Each row of an update goes through a CASE with a branch for every row.
const ROWS_PER_UPDATE: usize = 100;

/// Undoing a trigger's write fires triggers too.
const UNDO_ROUNDS: usize = 8;

pub struct Applying {
    tables: HashMap<String, Replicated>,
    has_guards: bool,
}

impl Applying {
    pub fn new(tables: &[Replicated], catalogue: &Catalogue) -> Self {
        let tables = tables.iter().map(|table| (table.name().to_owned(), table.clone())).collect();
        Self { tables, has_guards: catalogue.has_application_triggers() }
    }

    /// Takes back the inserts and deletes that the application's triggers made in replicated tables, latest first.
    fn undo(&self, connection: &mut Connection) -> Result<()> {
        for _ in 0..UNDO_ROUNDS {
            let noted = connection.query("SELECT CAST(@rpl_undo AS CHAR); SET @rpl_undo = NULL", &[])?;
            let Some(ids) = noted[0][0].as_str() else { return Ok(()) };
            let ids = ids.split(',').filter_map(|id| id.parse().ok()).unique();
            let mut due = ids.filter_map(|id: u32| self.tables.values().find(|table| table.id == id)).collect_vec();
            // A table whose rows need their parents back waits for the others.
            while !due.is_empty() {
                let (before, mut refusal) = (due.len(), None);
                for replicated in std::mem::take(&mut due) {
                    match undo_table(connection, replicated) {
                        Err(error) if ErrorKind::of(&error) == ErrorKind::Refused => {
                            due.push(replicated);
                            refusal = Some(error);
                        }
                        undone => undone?,
                    }
                }
                refusal.filter(|_| due.len() == before).map_or(Ok(()), Err)?;
            }
        }
        bail!(DbError::new(ErrorKind::Refused, "the application's triggers keep writing to replicated tables"))
    }
}

fn undo_table(connection: &mut Connection, replicated: &Replicated) -> Result<()> {
    let (table, name, undo) = (&replicated.table, quote(replicated.name()), format!("rpl_undo_{}", replicated.id));
    let columns = column_list(Dialect::Mysql, table, stored_columns(table), "");
    let equal = |at: &usize| format!("t.{0} = u.{0}", quote(&table.columns[*at].name));
    let same = replicated.key.iter().map(equal).join(" AND ");
    let references = table.foreign_keys.iter().flat_map(|key| &key.columns).unique().map(equal).join(", ");
    connection.run(&format!("SET @rpl_applying = {}", replicated.id))?;
    let entries = connection.query(&format!("SELECT rpl_noted, rpl_order FROM {undo} ORDER BY rpl_order DESC"), &[])?;
    for run in entries.chunk_by(|a, b| a[0] == b[0]) {
        let within = format!("rpl_order BETWEEN {} AND {}", run[run.len() - 1][1], run[0][1]);
        connection.run(&match Noted::of(&run[0][0]) {
            // Several cascades may reach one row. A row of a tree is noted after those below it.
            Noted::Deleted => format!(
                "INSERT INTO {name} ({columns}) SELECT {columns} FROM {undo} u WHERE {within} AND NOT EXISTS \
 (SELECT 1 FROM {undo} t WHERE {same} AND t.{within} AND t.rpl_order > u.rpl_order) ORDER BY rpl_order DESC"
            ),
            Noted::Inserted => format!("DELETE t FROM {undo} u STRAIGHT_JOIN {name} t ON {same} WHERE u.{within}"),
            Noted::Detached => {
                format!("UPDATE {undo} u STRAIGHT_JOIN {name} t ON {same} SET {references} WHERE u.{within}")
            }
        })?;
        connection.run(&format!("DELETE FROM {undo} WHERE {within}"))?;
    }
    Ok(())
}

pub fn write(connection: &mut Connection, applying: Option<&Applying>, writes: &[Write<'_>]) -> Result<usize> {
    // Foreign keys are checked row by row. The caller has made sure that rows which it writes together need only each other.
    let is_cycle = writes.iter().any(|write| write.is_cycle);
    if is_cycle {
        connection.run("SET foreign_key_checks = 0")?;
    }
    let written = writes.iter().map(|write| write_rows(connection, applying, write)).sum();
    if is_cycle {
        connection.run("SET foreign_key_checks = 1")?;
    }
    written
}

fn write_rows(connection: &mut Connection, applying: Option<&Applying>, write: &Write<'_>) -> Result<usize> {
    let replicated = applying.and_then(|applying| applying.tables.get(&write.table.name));
    let guarded = applying.filter(|applying| applying.has_guards).zip(replicated);
    let most = match write.verb {
        Verb::Insert => (VALUES_PER_INSERT / (write.key.len() + write.columns.len())).max(1),
        Verb::Update if write.columns.iter().any(|at| write.key.contains(at)) => 1,
        Verb::Update => ROWS_PER_UPDATE,
        Verb::Delete => TUPLES_PER_STATEMENT,
    };
    let (all, mut written) = (write.rows().collect_vec(), 0);
    let mut rest = all.as_slice();
    while !rest.is_empty() {
        let mut bytes = 0;
        let fitting = rest.iter().take(most).take_while(|row| {
            bytes += row.iter().map(|value| value.size()).sum::<usize>();
            bytes <= STATEMENT_BYTES
        });
        let rows = rest.split_off(..fitting.count().max(1)).unwrap_or_default();
        if let Some((_, replicated)) = guarded {
            connection.run(&format!("SET @rpl_applying = {}", replicated.id))?;
        }
        // MySQL cannot be told not to wait in a write, and in a deadlock it would roll back the application.
        if applying.is_some() && !connection.is_mariadb && write.verb != Verb::Insert {
            let mut lock =
                Statement::from(format!("SELECT COUNT(*) FROM {}{} WHERE ", quote(&write.table.name), by_key(write)));
            push_any(&mut lock, write.table, write.key, rows, false)?;
            lock.sql += " FOR UPDATE NOWAIT";
            connection.execute(lock)?;
        }
        written += connection.execute(statement(write, rows, replicated, rows.len() == most)?)?;
        guarded.map_or(Ok(()), |(applying, _)| applying.undo(connection))?;
    }
    Ok(written)
}

/// The server would rather scan a small table, and so meet the application's locks on other rows.
fn by_key(write: &Write<'_>) -> String {
    let index = write.table.indexes.iter().find(|index| index.unique && index.columns().eq(write.key.iter().copied()));
    index.map(|index| format!(" FORCE INDEX ({})", quote(&index.name))).unwrap_or_default()
}

fn statement(
    write: &Write<'_>,
    rows: &[&[&Value]],
    replicated: Option<&Replicated>,
    is_full: bool,
) -> Result<Statement> {
    let (table, name) = (write.table, quote(&write.table.name));
    let all = || write.key.iter().chain(write.columns).copied();
    let mut statement = Statement::default();
    match write.verb {
        Verb::Insert => {
            statement.sql = format!("INSERT INTO {name} ({}) VALUES ", column_list(Dialect::Mysql, table, all(), ""));
            // NULL and a blob have different placeholders, so statements with blobs would not be alike.
            statement.is_reused = is_full && !all().any(|at| matches!(table.columns[at].kind, Kind::Blob { .. }));
            for row in rows {
                for (nth, (at, value)) in all().zip(*row).enumerate() {
                    statement.sql.push(if nth == 0 { '(' } else { ',' });
                    push(&mut statement, &table.columns[at], value)?;
                }
                statement.sql += "),";
            }
            statement.sql.pop();
            return Ok(statement);
        }
        Verb::Delete => statement.sql = format!("DELETE FROM {name}"),
        Verb::Update => {
            statement.sql = format!("UPDATE {name}{} SET ", by_key(write));
            for (nth, column) in all().map(|at| &table.columns[at]).enumerate().skip(write.key.len()) {
                statement.sql += &format!("{} = ", quote(&column.name));
                if rows.iter().all(|row| row[nth] == rows[0][nth]) {
                    push(&mut statement, column, rows[0][nth])?;
                } else {
                    let simple = write
                        .key
                        .iter()
                        .map(|at| &table.columns[*at])
                        .exactly_one()
                        .ok()
                        .filter(|key| key.kind.int_range().is_some());
                    statement.sql += &format!("CASE {}", simple.map(|key| quote(&key.name)).unwrap_or_default());
                    for row in rows {
                        statement.sql += " WHEN ";
                        match simple {
                            Some(key) => push(&mut statement, key, row[0])?,
                            None => push_match(&mut statement, table, write.key, row, true)?,
                        }
                        statement.sql += " THEN ";
                        push(&mut statement, column, row[nth])?;
                    }
                    statement.sql += " END";
                }
                statement.sql.push(',');
            }
            // ON UPDATE CURRENT_TIMESTAMP spares a column only if the statement assigns it.
            let kept = replicated
                .iter()
                .flat_map(|table| table.columns())
                .filter(|at| table.columns[*at].restamped && !write.columns.contains(at));
            statement.sql.extend(kept.map(|at| format!("{0} = {0},", quote(&table.columns[at].name))));
            statement.sql.pop();
        }
    }
    statement.sql += " WHERE ";
    push_any(&mut statement, table, write.key, rows, true)?;
    Ok(statement)
}
