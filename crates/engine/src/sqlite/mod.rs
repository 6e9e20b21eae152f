//! SQLite, through the bundled library.

mod apply;
mod catalogue;
mod counters;
mod create;
mod errors;
mod tokens;
mod values;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hubcap_capture::log::Log;
use hubcap_capture::sql::SqlFile;
use hubcap_capture::sqlite::quote;
use hubcap_capture::{Replicated, Routine, sql_file};
use hubcap_model::Column;
use hubcap_model::{Dialect, Table, Value};
use hubcap_session::Definition;
use rusqlite::{Connection, OpenFlags};

use crate::{
    Capabilities, Catalogue, Creation, Database, DbError, ErrorKind, Open, OwnTrigger, ReadOnly, Row, RowSink, Select,
    Transaction, Write, ddl,
};
use errors::Classify;

pub use create::{column_definition, declare};

/// How long to wait for the application's lock before leaving the work to the next run.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Sqlite {
    connection: Connection,
    /// None for a database that is only pretended.
    path: Option<PathBuf>,
    run_lock: Option<File>,
    applying: apply::Applying,
}

/// A file beside the database, whatever links lead to that.
pub fn companion(database: &Path, suffix: &str) -> std::io::Result<PathBuf> {
    let mut path = database.canonicalize()?.into_os_string();
    path.push(suffix);
    Ok(path.into())
}

/// The database's own file cannot be locked: closing any handle on it would drop SQLite's locks.
pub fn lock_path(database: &Path) -> std::io::Result<PathBuf> {
    companion(database, "-hubcap.lock")
}

impl Sqlite {
    pub fn open(path: &Path, open: Open) -> Result<Self> {
        let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let file = match (path.exists(), open) {
            (true, _) => Some(path),
            (false, Open::Existing) => bail!(DbError::new(ErrorKind::Missing, "there is no such file; check the path")),
            (false, _) if !path.parent().is_some_and(Path::is_dir) => {
                bail!(DbError::new(
                    ErrorKind::Missing,
                    "its folder does not exist; check the path or create the folder"
                ))
            }
            (false, Open::OrPretend) => None,
            (false, Open::OrCreate) => {
                flags |= OpenFlags::SQLITE_OPEN_CREATE;
                Some(path)
            }
        };
        let connection = file.map_or_else(Connection::open_in_memory, |file| Connection::open_with_flags(file, flags));
        let connection = connection.classify()?;
        connection.busy_timeout(BUSY_TIMEOUT).classify()?;
        connection.set_prepared_statement_cache_capacity(64);
        connection.execute_batch("PRAGMA foreign_keys = OFF; PRAGMA cache_size = -10000").classify()?;
        let applying = apply::Applying::register(&connection)?;
        Ok(Self { connection, path: file.map(Path::to_owned), run_lock: None, applying })
    }
}

impl Database for Sqlite {
    fn dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            single_writer: true,
            enforces_foreign_keys: false,
            writes_cycles_at_once: true,
            truncates_unlogged: false,
            undoes_side_effects: false,
            counters_climb: true,
            stores_any_text: true,
            defines_tables: true,
            is_mirror: false,
        }
    }

    fn types(&self) -> SqlFile {
        sql_file!("sqlite/types.sql")
    }

    fn lock_run(&mut self) -> Result<()> {
        let (Some(path), None) = (&self.path, &self.run_lock) else { return Ok(()) };
        let path = lock_path(path)?;
        // Reading is enough for a lock, so it does not matter which user's run made the file.
        let file = if path.exists() { File::open(&path) } else { File::create(&path) };
        let file = file.with_context(|| format!("cannot open the lock file {}", path.display()))?;
        match file.try_lock() {
            Ok(()) => self.run_lock = Some(file),
            Err(TryLockError::WouldBlock) => {
                bail!(DbError::locked())
            }
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }
        Ok(())
    }

    fn begin(&mut self, transaction: Transaction) -> Result<()> {
        self.run(match transaction {
            Transaction::Read => "BEGIN",
            Transaction::Snapshot | Transaction::Write | Transaction::Define => {
                "PRAGMA foreign_keys = OFF; BEGIN IMMEDIATE"
            }
            Transaction::Edit => "PRAGMA foreign_keys = ON; BEGIN IMMEDIATE; PRAGMA defer_foreign_keys = ON",
        })
    }

    fn commit(&mut self) -> Result<()> {
        self.run("COMMIT")
    }

    fn rollback(&mut self) -> Result<()> {
        self.applying.abandon(&self.connection)?;
        if self.connection.is_autocommit() { Ok(()) } else { self.run("ROLLBACK") }
    }

    fn run(&mut self, sql: &str) -> Result<()> {
        self.connection.execute_batch(sql).classify()
    }

    fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
        values::query(&self.connection, sql, parameters)
    }

    fn read_only(&mut self, query: &ReadOnly<'_>, sink: RowSink<'_>) -> Result<Vec<String>> {
        values::read_only(&self.connection, query, sink)
    }

    fn has_table(&mut self, name: &str) -> Result<bool> {
        Ok(!self.query(catalogue::SQL.get("has_table"), &[name.into()])?.is_empty())
    }

    fn catalogue(&mut self) -> Result<Catalogue> {
        // One read transaction spares each small query its own file locks.
        self.run("SAVEPOINT rpl_catalogue")?;
        let catalogue = catalogue::read(&self.connection);
        self.run("RELEASE rpl_catalogue").and(catalogue)
    }

    fn missing_rights(&mut self, _: &[&Table]) -> Result<Vec<String>> {
        let is_read_only = self.connection.is_readonly(rusqlite::MAIN_DB).classify()?;
        Ok(self
            .path
            .iter()
            .filter(|_| is_read_only)
            .map(|path| format!("chmod u+w {}, as its owner", path.display()))
            .collect())
    }

    fn select(&mut self, select: &Select<'_>, sink: RowSink<'_>) -> Result<()> {
        values::select(&self.connection, select, sink)
    }

    fn write(&mut self, writes: &[Write<'_>]) -> Result<usize> {
        writes.iter().map(|write| self.applying.write(&self.connection, write)).sum()
    }

    fn drain_log(&mut self, log: &Table, sink: RowSink<'_>) -> Result<()> {
        self.select(&Select::all(log, &log.all_columns()), sink)?;
        self.run(&format!("DELETE FROM {}", quote(&log.name)))
    }

    fn begin_apply(&mut self, tables: &[Replicated], catalogue: &Catalogue) -> Result<()> {
        self.applying.begin(&self.connection, tables, catalogue)
    }

    fn end_apply(&mut self) -> Result<()> {
        self.applying.end(&self.connection)
    }

    fn next_ids(&mut self, columns: &[(&Table, usize)]) -> Result<Vec<i64>> {
        columns.iter().map(|(table, column)| self.next_id(table, *column)).collect()
    }

    fn set_next_id(&mut self, table: &Table, _: usize, next: i64) -> Result<()> {
        self.raise_counter(table, next)
    }

    fn make_counters(&mut self, columns: &[(&Table, usize)]) -> Result<Vec<String>> {
        self.convert_keys(columns)
    }

    fn log_statements(&self, log: &Log, existing: Option<&Table>) -> Vec<String> {
        // Columns without a type keep each value in its storage class.
        let create = |columns: Vec<String>| vec![format!("CREATE TABLE {} ({})", log.table.name, columns.join(", "))];
        ddl::log_statements(Dialect::Sqlite, &log.table, existing, |column| column.name.clone(), create)
    }

    fn triggers(&self, table: &Replicated, log: &Log, _: &Catalogue) -> Vec<Routine> {
        hubcap_capture::sqlite::triggers(table, log)
    }

    fn replace_triggers(&self, old: &[&OwnTrigger], new: &[Routine], _: &[Replicated], _: &Catalogue) -> Vec<String> {
        let drops = old.iter().map(|trigger| format!("DROP TRIGGER {}", quote(&trigger.name)));
        drops.chain(new.iter().map(|routine| routine.sql.clone())).collect()
    }

    fn column_definition(&self, column: &Column) -> String {
        create::column_definition(column, false)
    }

    fn creation(&mut self, definitions: &[&Definition], catalogue: &Catalogue) -> Result<Creation> {
        create::creation(definitions, catalogue)
    }
}
