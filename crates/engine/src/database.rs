//! The contract that every engine keeps.

use anyhow::Result;
use hubcap_capture::log::Log;
use hubcap_capture::sql::SqlFile;
use hubcap_capture::{Replicated, Routine};
use hubcap_model::Column;
use hubcap_model::{Dialect, Key, Table, Value};
use hubcap_session::Definition;

use crate::{Catalogue, Creation, Files, OwnTrigger};

/// The step of a server that counts in strides, and so the number of lanes.
pub const STRIDE: u32 = 32;

pub type Row = Vec<Value>;

/// Takes each row that is read, and may move its values out.
pub type RowSink<'a> = &'a mut dyn FnMut(&mut [Value]) -> Result<()>;

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// While a transaction of ours writes, nobody else does.
    pub single_writer: bool,
    /// No committed row can lack its parent.
    pub enforces_foreign_keys: bool,
    /// The writes of a cycle are checked only when all are made.
    pub writes_cycles_at_once: bool,
    /// A table can be emptied without any trigger firing.
    pub truncates_unlogged: bool,
    /// What the application's triggers insert or delete during an apply cannot be called off, only undone.
    pub undoes_side_effects: bool,
    /// A new id is above every id in its table, wherever the counter was put.
    pub counters_climb: bool,
    /// Our own tables can hold every character, whatever the application's can.
    pub stores_any_text: bool,
    /// hubcap can create the application's tables, and add columns and guards to them.
    pub defines_tables: bool,
    /// Our tables are stored apart from the application's rows, so one can be restored without the other.
    pub is_mirror: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transaction {
    /// Every read sees one snapshot.
    Read,
    /// Every read sees one snapshot, and our own tables can be written.
    Snapshot,
    /// Every read sees all that is committed by then.
    Write,
    /// As `Write`, under the rules that the application's own edits meet.
    Edit,
    /// As `Write`, for DDL.
    Define,
}

#[derive(Clone, Copy, Debug)]
pub enum Filter<'a> {
    All,
    /// Any one row.
    First,
    /// An integer column, and both bounds.
    Between(usize, i64, i64),
    /// Columns and the tuples that they may equal, by the engine's own comparison.
    In(&'a [usize], &'a [&'a Key]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    None,
    /// Locks the rows until the transaction ends, and leaves out those that someone else has locked.
    Update,
    Delete,
}

#[derive(Clone, Copy, Debug)]
pub struct Select<'a> {
    pub table: &'a Table,
    pub columns: &'a [usize],
    pub filter: Filter<'a>,
    pub lock: Lock,
}

impl<'a> Select<'a> {
    pub fn all(table: &'a Table, columns: &'a [usize]) -> Self {
        Self { table, columns, filter: Filter::All, lock: Lock::None }
    }

    /// Whether the filter has values that a server might refuse to compare, such as an emoji with Latin-1 text.
    pub fn may_be_refused(&self) -> bool {
        let Filter::In(columns, tuples) = self.filter else { return false };
        columns.iter().any(|at| self.table.columns[*at].kind.int_range().is_none())
            || tuples.iter().flat_map(|tuple| tuple.iter()).any(|value| value.as_int().is_none())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verb {
    Delete,
    Update,
    Insert,
}

/// Rows that are written alike. An update or delete finds its row by exactly the key, whatever the collation.
#[derive(Clone, Copy, Debug)]
pub struct Write<'a> {
    pub table: &'a Table,
    pub verb: Verb,
    pub key: &'a [usize],
    /// The columns to set. In an update they may be the key's own.
    pub columns: &'a [usize],
    /// Row after row: the key's values, then the columns'.
    pub values: &'a [&'a Value],
    /// The rows refer to each other, or to those of the writes that go with this one.
    pub is_cycle: bool,
}

impl<'a> Write<'a> {
    pub fn to(table: &'a Replicated, verb: Verb, columns: &'a [usize], values: &'a [&'a Value]) -> Self {
        Self { table: &table.table, verb, key: &table.key, columns, values, is_cycle: false }
    }

    pub fn rows(&self) -> std::slice::ChunksExact<'a, &'a Value> {
        self.values.chunks_exact(self.key.len() + self.columns.len())
    }
}

/// A user's query, with a `?` for each argument.
#[derive(Clone, Copy, Debug)]
pub struct ReadOnly<'a> {
    pub sql: &'a str,
    /// As they were typed. The engine converts each to the type that its place calls for.
    pub arguments: &'a [String],
    pub limit: std::time::Duration,
}

impl ReadOnly<'_> {
    pub(crate) fn check(&self, parameters: usize, is_query: bool) -> Result<()> {
        anyhow::ensure!(is_query, "it is not a query that only reads");
        anyhow::ensure!(
            parameters == self.arguments.len(),
            "it takes {parameters} argument(s), not {}",
            self.arguments.len()
        );
        Ok(())
    }
}

/// One connection. Errors hold a [`crate::DbError`]. Dropping it rolls back and gives up its locks.
pub trait Database {
    fn dialect(&self) -> Dialect;

    fn capabilities(&self) -> Capabilities;

    /// The files that the database mirrors, if it is a mirror. Their tables cannot be created or altered.
    fn files(&mut self) -> Option<&mut dyn Files> {
        None
    }

    /// What the placeholders in `sql/common` stand for.
    fn types(&self) -> SqlFile;

    /// Keeps other runs of hubcap off this node until the connection ends, however it ends. Does not wait.
    fn lock_run(&mut self) -> Result<()>;

    /// Gives up that lock, where it would keep our own tables from being dropped.
    fn prepare_to_drop_all(&mut self) -> Result<()> {
        Ok(())
    }

    fn begin(&mut self, transaction: Transaction) -> Result<()>;

    /// The first thing in a [`Transaction::Snapshot`] that reads `tables`: no DDL on them gets past it.
    fn keep_definitions(&mut self, _tables: &[&Table]) -> Result<()> {
        Ok(())
    }

    /// Commits and begins again, where DDL cannot share a transaction with what follows it.
    fn begin_if_ended(&mut self, _transaction: Transaction) -> Result<()> {
        Ok(())
    }

    /// On return the transaction is as durable as the database is set up to make it. After an error it may or may not
    /// have committed.
    fn commit(&mut self) -> Result<()>;

    /// Does nothing outside a transaction.
    fn rollback(&mut self) -> Result<()>;

    /// Runs a statement without parameters, in which `?` is nothing special.
    fn run(&mut self, sql: &str) -> Result<()>;

    /// Runs one statement on our own tables, with a `?` for each parameter, and returns its rows.
    fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Row>>;

    /// Streams the rows of one statement that can change nothing, and returns its columns' names. The engine stops it at
    /// the time limit. The connection is fit for nothing else afterwards.
    fn read_only(&mut self, query: &ReadOnly<'_>, sink: RowSink<'_>) -> Result<Vec<String>>;

    /// Completes `insert`, which lacks its VALUES, for rows of `width` values each.
    fn insert(&mut self, insert: &str, width: usize, values: &[Value]) -> Result<()> {
        let tuples = vec![format!("({})", vec!["?"; width].join(", ")); values.len() / width];
        self.query(&format!("{insert} VALUES {}", tuples.join(", ")), values).map(|_| ())
    }

    /// Says what text without a declared character set is in. It comes before the catalogue is read.
    fn set_encoding(&mut self, _name: &str) -> Result<()> {
        anyhow::bail!("this engine knows its own character sets; leave out --encoding")
    }

    /// Other programs' connections, if statements that they have prepared would not fire a new trigger.
    fn deaf_connections(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn has_table(&mut self, name: &str) -> Result<bool>;

    fn catalogue(&mut self) -> Result<Catalogue>;

    /// The statements that an administrator must run before this account can replicate `tables`.
    fn missing_rights(&mut self, _tables: &[&Table]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The template of a script that makes one node's account on a hub, on engines that have accounts.
    fn hub_account(&self) -> Option<&'static str> {
        None
    }

    /// Streams rows in no particular order, except that a log that has an order is read in it. The transaction
    /// survives an error for a value in the filter.
    fn select(&mut self, select: &Select<'_>, sink: RowSink<'_>) -> Result<()>;

    /// Writes in bulk and returns how many rows it met. Several writes are a cycle, and their count means nothing.
    /// After an error, roll back to a savepoint: some rows may have been written.
    fn write(&mut self, writes: &[Write<'_>]) -> Result<usize>;

    /// Streams and deletes exactly the entries that this [`Transaction::Snapshot`] sees, in order if the log has one.
    fn drain_log(&mut self, log: &Table, sink: RowSink<'_>) -> Result<()>;

    /// Outside a transaction, after many entries were cleared.
    fn reclaim_log(&mut self, _log: &Table) -> Result<()> {
        Ok(())
    }

    /// Until [`Database::end_apply`], this connection's writes are not captured and wait only briefly for locks. The
    /// application's triggers run, but what they do to the replicated columns of `tables` does not last.
    fn begin_apply(&mut self, tables: &[Replicated], catalogue: &Catalogue) -> Result<()>;

    fn end_apply(&mut self) -> Result<()>;

    /// Whether the counter of `table` is hubcap's to move just now.
    fn sets_counter(&mut self, _table: &Table) -> bool {
        true
    }

    /// The id that each auto-numbered column would get next.
    fn next_ids(&mut self, columns: &[(&Table, usize)]) -> Result<Vec<i64>>;

    /// Outside a transaction. A counter that climbs is never lowered.
    fn set_next_id(&mut self, table: &Table, column: usize, next: i64) -> Result<()>;

    /// Gives a counter that can be set to those of `columns` that lack one, and says what that took.
    fn make_counters(&mut self, _columns: &[(&Table, usize)]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The step and the remainder of all the server's new ids, if it can count in strides.
    fn stride(&mut self) -> Result<Option<(u32, u32)>> {
        Ok(None)
    }

    /// Fails, with the statement for an administrator, if [`Database::set_stride`] is needed and not allowed.
    fn check_stride(&mut self, _lane: u32) -> Result<()> {
        Ok(())
    }

    /// Has the server count in steps of [`STRIDE`] from `lane`, and says what that means for its users.
    fn set_stride(&mut self, _lane: u32) -> Result<String> {
        anyhow::bail!("this engine cannot count in strides")
    }

    /// Statements that create a log, or give `existing` the columns that it lacks.
    fn log_statements(&self, log: &Log, existing: Option<&Table>) -> Vec<String>;

    /// The triggers that capture `table`, and those that guard it during an apply.
    fn triggers(&self, table: &Replicated, log: &Log, catalogue: &Catalogue) -> Vec<Routine>;

    /// Statements that drop `old` and create `new`, so that no write to `tables` slips between them.
    fn replace_triggers(
        &self,
        old: &[&OwnTrigger],
        new: &[Routine],
        tables: &[Replicated],
        catalogue: &Catalogue,
    ) -> Vec<String>;

    /// How a column of a [`Creation`] is declared.
    fn column_definition(&self, column: &Column) -> String;

    /// Statements that create other nodes' tables in this dialect. Nothing in a definition is taken as SQL.
    fn creation(&mut self, definitions: &[&Definition], catalogue: &Catalogue) -> Result<Creation>;
}

impl dyn Database + '_ {
    /// Commits if `work` succeeds, and rolls back if not.
    pub fn transact<T>(&mut self, kind: Transaction, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.begin(kind)?;
        let result = work(self).and_then(|value| self.commit().map(|()| value));
        if result.is_err() {
            // The first error is the one to report; a connection that cannot roll back is about to be dropped.
            let _ = self.rollback();
        }
        result
    }
}
