//! A folder of DBF files. The real node is a SQLite mirror beside it, whose triggers log what a scan of the files
//! changes in it, and whose other changes are written to the files before they commit.

mod carrying;
mod hold;
mod journal;
mod rollback;
mod scan;
mod source;
mod state;
mod structure;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::log::Log;
use hubcap_capture::sql::SqlFile;
use hubcap_capture::{Replicated, Routine, sql_file};
use hubcap_dbf::{Access, InUse, Patience};
use hubcap_model::{Column, Dialect, Kind, Table, Value};
use hubcap_session::Definition;

use crate::sqlite::Sqlite;
use crate::{
    Capabilities, Catalogue, Creation, Database, DbError, ErrorKind, Files, Open, OwnTrigger, ReadOnly, Row, RowSink,
    Select, Transaction, Write, is_own_table,
};
use hold::Hold;
use state::State;

const SQL: SqlFile = sql_file!("dbf/mirror.sql");

/// How long a run waits for the program's locks, in all, before it leaves the tables that are taken to the next.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Mirrored {
    path: PathBuf,
    mirror: Sqlite,
    patience: Patience,
    has_run_lock: bool,
    /// The tables of the last scan.
    scanned: Option<Vec<String>>,
    /// For this transaction: each table's lock, or the error that its writes get.
    held: BTreeMap<String, Result<Hold, (ErrorKind, String)>>,
    is_applying: bool,
    has_journal: bool,
}

/// The mirror is `db`. Nothing of hubcap's is in the folder itself.
pub fn beside(folder: &Path, extension: &str) -> PathBuf {
    let mut path = folder.as_os_str().to_owned();
    path.push(format!("-hubcap.{extension}"));
    path.into()
}

/// The mirror and the journal have the folder's data, and are outside whatever protects the folder.
fn create_private(path: &Path) -> Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(path).with_context(|| format!("cannot create {}", path.display()))
}

fn classify(error: anyhow::Error) -> anyhow::Error {
    if error.is::<InUse>() { DbError::new(ErrorKind::Busy, format!("{error:#}")).into() } else { error }
}

impl Mirrored {
    pub fn open(path: &Path, open: Open) -> Result<Self> {
        ensure!(
            path.is_dir(),
            DbError::new(ErrorKind::Missing, "there is no such folder; give the one that has the .dbf files")
        );
        let file = beside(path, "db");
        if open == Open::OrCreate && !file.exists() {
            create_private(&file)?;
        }
        let mut mirror = Sqlite::open(&file, Open::OrPretend).with_context(|| file.display().to_string())?;
        mirror.run(SQL.get("create_temporary"))?;
        Ok(Self {
            path: path.to_owned(),
            mirror,
            patience: Patience::new(PATIENCE),
            has_run_lock: false,
            scanned: None,
            held: BTreeMap::new(),
            is_applying: false,
            has_journal: false,
        })
    }

    /// Follows the end of a transaction, however it has ended.
    fn release(&mut self) -> Result<()> {
        self.held.clear();
        self.is_applying = false;
        if std::mem::take(&mut self.has_journal) { self.recover() } else { Ok(()) }
    }
}

impl Database for Mirrored {
    fn dialect(&self) -> Dialect {
        self.mirror.dialect()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { counters_climb: false, defines_tables: false, is_mirror: true, ..self.mirror.capabilities() }
    }

    fn files(&mut self) -> Option<&mut dyn Files> {
        Some(self)
    }

    fn types(&self) -> SqlFile {
        self.mirror.types()
    }

    fn lock_run(&mut self) -> Result<()> {
        self.mirror.lock_run()?;
        if std::mem::replace(&mut self.has_run_lock, true) {
            return Ok(());
        }
        self.recover()
    }

    fn begin(&mut self, transaction: Transaction) -> Result<()> {
        self.mirror.begin(transaction)
    }

    fn commit(&mut self) -> Result<()> {
        self.flush()?;
        self.mirror.commit()?;
        self.release()
    }

    fn rollback(&mut self) -> Result<()> {
        self.mirror.rollback()?;
        self.release()
    }

    fn run(&mut self, sql: &str) -> Result<()> {
        self.mirror.run(sql)
    }

    fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
        self.mirror.query(sql, parameters)
    }

    fn read_only(&mut self, query: &ReadOnly<'_>, sink: RowSink<'_>) -> Result<Vec<String>> {
        self.mirror.read_only(query, sink)
    }

    /// The mirror has it from [`Files::configure`].
    fn set_encoding(&mut self, _: &str) -> Result<()> {
        Ok(())
    }

    fn has_table(&mut self, name: &str) -> Result<bool> {
        self.mirror.has_table(name)
    }

    fn catalogue(&mut self) -> Result<Catalogue> {
        let mut catalogue = self.mirror.catalogue()?;
        for column in catalogue.tables.iter_mut().flat_map(|table| &mut table.columns) {
            // The mirror's tables are rebuilt under their triggers, which therefore say nothing of renames.
            column.serial = None;
            if matches!(column.native.as_str(), "INT" | "INTEGER") {
                column.kind = Kind::Int { bits: 32, unsigned: false };
            }
        }
        for (name, known) in State::read(&mut self.mirror)?.tables.into_iter().filter(|(_, known)| !known.is_replicated)
        {
            match catalogue.tables.iter_mut().find(|table| table.name == name) {
                Some(table) => table.obstacle = known.obstacle,
                None => catalogue.tables.push(Table { name, obstacle: known.obstacle, ..Table::default() }),
            }
        }
        catalogue.tables.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(catalogue)
    }

    fn select(&mut self, select: &Select<'_>, sink: RowSink<'_>) -> Result<()> {
        self.mirror.select(select, sink)
    }

    fn write(&mut self, writes: &[Write<'_>]) -> Result<usize> {
        let mut written = 0;
        for write in writes {
            if is_own_table(&write.table.name) {
                written += self.mirror.write(&[*write])?;
                continue;
            } else if !self.is_applying {
                self.take_hold(write.table, &[])?;
            }
            written += match self.held.get_mut(&write.table.name) {
                Some(Ok(hold)) => hold.write(&mut self.mirror, write)?,
                Some(Err((kind, why))) => bail!(DbError { row: Some(0), ..DbError::new(*kind, why.as_str()) }),
                None => bail!(DbError { row: Some(0), ..DbError::new(ErrorKind::Busy, "its file is not locked") }),
            };
        }
        Ok(written)
    }

    fn drain_log(&mut self, log: &Table, sink: RowSink<'_>) -> Result<()> {
        self.mirror.drain_log(log, sink)
    }

    fn begin_apply(&mut self, tables: &[Replicated], catalogue: &Catalogue) -> Result<()> {
        self.is_applying = true;
        self.mirror.begin_apply(tables, catalogue)
    }

    fn end_apply(&mut self) -> Result<()> {
        self.is_applying = false;
        self.mirror.end_apply()
    }

    fn sets_counter(&mut self, table: &Table) -> bool {
        self.check_counter(table).is_ok()
    }

    fn next_ids(&mut self, columns: &[(&Table, usize)]) -> Result<Vec<i64>> {
        let next = |(table, column): &(&Table, usize)| {
            let source = self.open_source(table, Access::Look)?;
            Ok(source.file.fields()[source.fields[*column]].next_number().unwrap_or(1).into())
        };
        columns.iter().map(next).collect()
    }

    fn set_next_id(&mut self, table: &Table, column: usize, next: i64) -> Result<()> {
        let source = self.open_source(table, Access::Write)?;
        source.file.set_next_number(source.fields[column], next.try_into()?)
    }

    fn log_statements(&self, log: &Log, existing: Option<&Table>) -> Vec<String> {
        self.mirror.log_statements(log, existing)
    }

    fn triggers(&self, table: &Replicated, log: &Log, catalogue: &Catalogue) -> Vec<Routine> {
        self.mirror.triggers(table, log, catalogue)
    }

    fn replace_triggers(
        &self,
        old: &[&OwnTrigger],
        new: &[Routine],
        tables: &[Replicated],
        catalogue: &Catalogue,
    ) -> Vec<String> {
        self.mirror.replace_triggers(old, new, tables, catalogue)
    }

    fn column_definition(&self, column: &Column) -> String {
        self.mirror.column_definition(column)
    }

    fn creation(&mut self, definitions: &[&Definition], catalogue: &Catalogue) -> Result<Creation> {
        if let Some(Definition { table, .. }) = definitions.first() {
            bail!("hubcap creates no .dbf file; create {} with FoxPro, or leave it out", table.name);
        }
        self.mirror.creation(&[], catalogue)
    }
}
