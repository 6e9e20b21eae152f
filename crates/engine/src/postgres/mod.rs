//! PostgreSQL 14 and later.

mod apply;
mod catalogue;
mod connection;
mod create;
mod errors;
mod tls;
mod values;

use std::time::Duration;

use anyhow::{Result, bail};
use hubcap_capture::log::Log;
use hubcap_capture::postgres::{TYPES, only, quote, quote_table};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::{Replicated, Routine, sql_file, sql_text};
use hubcap_model::{Column, Dialect, Table, Value};
use hubcap_session::Definition;
use itertools::Itertools;

use crate::server::Server;
use crate::{
    Capabilities, Catalogue, Creation, Database, DbError, ErrorKind, OwnTrigger, ReadOnly, Row, RowSink, Select,
    Transaction, Write, ddl,
};
use connection::Connection;

const SQL: SqlFile = sql_file!("postgres/session.sql");

pub struct Postgres {
    connection: Connection,
    stores_any_text: bool,
    in_transaction: bool,
    /// The application's deferred triggers refused an apply as a whole, so they now run after each statement.
    defers_nothing: bool,
}

impl Postgres {
    pub fn open(server: &Server, password: Option<String>, timeout: Duration, is_hub: bool) -> Result<Self> {
        let connection = Connection::open(server, password, timeout)?;
        let encoding = connection.encoding.clone();
        // Such a database holds any bytes, and would refuse to send those that are not UTF-8.
        let raw = if encoding == "SQL_ASCII" { "; SET client_encoding = 'SQL_ASCII'" } else { "" };
        let role = SQL.get(if is_hub { "hub_settings" } else { "node_settings" });
        connection.run(&format!("{}; {role}{raw}", SQL.get("settings")))?;
        Ok(Self {
            stores_any_text: ["UTF8", "SQL_ASCII"].contains(&encoding.as_str()),
            connection,
            in_transaction: false,
            defers_nothing: false,
        })
    }

    fn texts(&mut self, statement: &str, parameters: &[Value]) -> Result<Vec<String>> {
        Ok(self
            .query(SQL.get(statement), parameters)?
            .iter()
            .filter_map(|row| Some(row[0].as_str()?.to_owned()))
            .collect())
    }
}

impl Database for Postgres {
    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            single_writer: false,
            enforces_foreign_keys: true,
            writes_cycles_at_once: true,
            truncates_unlogged: false,
            undoes_side_effects: false,
            counters_climb: false,
            stores_any_text: self.stores_any_text,
            defines_tables: true,
            is_mirror: false,
        }
    }

    fn types(&self) -> SqlFile {
        TYPES
    }

    fn lock_run(&mut self) -> Result<()> {
        if self.query(SQL.get("lock"), &[])? != [[Value::Int(1)]] {
            bail!(DbError::locked());
        }
        Ok(())
    }

    fn begin(&mut self, transaction: Transaction) -> Result<()> {
        self.in_transaction = true;
        self.run(match transaction {
            Transaction::Read => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
            Transaction::Snapshot => "BEGIN ISOLATION LEVEL REPEATABLE READ",
            Transaction::Write | Transaction::Define => "BEGIN ISOLATION LEVEL READ COMMITTED",
            Transaction::Edit => "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL TimeZone TO DEFAULT",
        })
    }

    /// A table that is truncated or rewritten after a snapshot was taken reads as empty in it.
    fn keep_definitions(&mut self, tables: &[&Table]) -> Result<()> {
        let names = tables.iter().map(|table| format!("{}{}", only(table), quote_table(table))).join(", ");
        if tables.is_empty() { Ok(()) } else { self.run(&format!("LOCK TABLE {names} IN ACCESS SHARE MODE")) }
    }

    fn commit(&mut self) -> Result<()> {
        self.in_transaction = false;
        self.run("COMMIT")
    }

    fn rollback(&mut self) -> Result<()> {
        self.in_transaction = false;
        self.run("ROLLBACK")
    }

    fn run(&mut self, sql: &str) -> Result<()> {
        self.connection.run(sql)
    }

    fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
        values::query(&self.connection, sql, parameters)
    }

    fn read_only(&mut self, query: &ReadOnly<'_>, sink: RowSink<'_>) -> Result<Vec<String>> {
        values::read_only(&self.connection, query, sink)
    }

    fn has_table(&mut self, name: &str) -> Result<bool> {
        Ok(!self.query(SQL.get("has_table"), &[name.into()])?.is_empty())
    }

    fn catalogue(&mut self) -> Result<Catalogue> {
        catalogue::read(&self.connection)
    }

    fn missing_rights(&mut self, tables: &[&Table]) -> Result<Vec<String>> {
        let mut statements = self.texts("missing_rights", &[])?;
        for table in tables.iter().copied().flat_map(|table| std::iter::once(table).chain(&table.partitions)) {
            statements.extend(
                self.texts("missing_table_rights", &[table.schema.as_deref().into(), table.bare_name().into()])?,
            );
            for sequence in table.columns.iter().filter_map(|column| column.counter.as_deref()) {
                statements.extend(self.texts("missing_sequence_rights", &[sequence.into()])?);
            }
        }
        Ok(statements.into_iter().unique().collect())
    }

    fn hub_account(&self) -> Option<&'static str> {
        Some(sql_text!("postgres/hub_account.sql"))
    }

    fn select(&mut self, select: &Select<'_>, sink: RowSink<'_>) -> Result<()> {
        // An error spoils the whole transaction, and the caller may want to go on after a value is refused.
        let is_guarded = self.in_transaction && select.may_be_refused();
        if is_guarded {
            self.run("SAVEPOINT rpl_select")?;
        }
        let selected = values::select(&self.connection, select, sink);
        if is_guarded && selected.as_ref().err().is_none_or(|error| ErrorKind::of(error) == ErrorKind::Refused) {
            self.run(if selected.is_ok() {
                "RELEASE rpl_select"
            } else {
                "ROLLBACK TO rpl_select; RELEASE rpl_select"
            })?;
        }
        selected
    }

    fn write(&mut self, writes: &[Write<'_>]) -> Result<usize> {
        apply::write(&self.connection, writes)
    }

    fn drain_log(&mut self, log: &Table, sink: RowSink<'_>) -> Result<()> {
        let statement = |columns: String| format!("DELETE FROM {} RETURNING {columns}", quote_table(log));
        values::copy_out(&self.connection, log, &log.all_columns(), statement, sink)
    }

    /// Dead entries would be read again by every look at the log, until autovacuum came by.
    fn reclaim_log(&mut self, log: &Table) -> Result<()> {
        self.run(&format!("VACUUM (SKIP_LOCKED) {}", quote_table(log)))
    }

    /// Keys are checked after each statement, so that a refusal can be traced to its row.
    fn begin_apply(&mut self, _: &[Replicated], _: &Catalogue) -> Result<()> {
        let immediate =
            if self.defers_nothing { "ALL".to_owned() } else { self.texts("deferred_constraints", &[])?.join(", ") };
        self.run(SQL.get("begin_apply"))?;
        if immediate.is_empty() { Ok(()) } else { self.run(&format!("SET CONSTRAINTS {immediate} IMMEDIATE")) }
    }

    fn end_apply(&mut self) -> Result<()> {
        self.run(SQL.get("end_apply")).map_err(|error| {
            if ErrorKind::of(&error) != ErrorKind::Refused || std::mem::replace(&mut self.defers_nothing, true) {
                return error;
            }
            DbError { rolled_back: true, ..DbError::new(ErrorKind::Busy, error.to_string()) }.into()
        })
    }

    fn next_ids(&mut self, columns: &[(&Table, usize)]) -> Result<Vec<i64>> {
        let sequences =
            columns.iter().map(|(table, column)| table.columns[*column].counter.as_deref().unwrap_or_default());
        let sql = sequences
            .enumerate()
            .map(|(nth, name)| SQL.fill("next_id", &[("nth", &nth.to_string()), ("sequence", name)]))
            .join(" UNION ALL ");
        let rows = if columns.is_empty() { Vec::new() } else { self.query(&format!("{sql} ORDER BY 1"), &[])? };
        Ok(rows.iter().map(|row| row[1].as_int().unwrap_or(1)).collect())
    }

    fn set_next_id(&mut self, table: &Table, column: usize, next: i64) -> Result<()> {
        self.query(SQL.get("set_next_id"), &[table.columns[column].counter.as_deref().into(), next.into()]).map(|_| ())
    }

    fn log_statements(&self, log: &Log, existing: Option<&Table>) -> Vec<String> {
        // Without its size, so that the application can widen the column.
        let declare = |column: &Column| match column.kind.int_range() {
            Some(_) if column.name != "op" => format!("{} bigint", column.name),
            _ => format!("{} {}", column.name, values::cast_type(column)),
        };
        let name = quote_table(&log.table);
        // Under a publication of all tables, one without a key would refuse our DELETE.
        let create = |columns: Vec<String>| {
            vec![
                format!("CREATE TABLE {name} ({})", columns.join(", ")),
                format!("ALTER TABLE {name} REPLICA IDENTITY FULL"),
            ]
        };
        ddl::log_statements(Dialect::Postgres, &log.table, existing, declare, create)
    }

    fn triggers(&self, table: &Replicated, log: &Log, catalogue: &Catalogue) -> Vec<Routine> {
        hubcap_capture::postgres::triggers(table, log, &catalogue.tables)
    }

    /// A trigger goes with its function. Dropping it by itself would take owning its table.
    fn replace_triggers(&self, old: &[&OwnTrigger], new: &[Routine], _: &[Replicated], _: &Catalogue) -> Vec<String> {
        let functions = old.iter().filter(|routine| routine.table.is_none());
        let drops = functions.map(|function| format!("DROP FUNCTION {}() CASCADE", quote(&function.name)));
        drops.chain(new.iter().map(|routine| routine.sql.clone())).collect()
    }

    fn column_definition(&self, column: &Column) -> String {
        create::column_definition(column)
    }

    fn creation(&mut self, definitions: &[&Definition], catalogue: &Catalogue) -> Result<Creation> {
        create::creation(definitions, catalogue, |name| {
            Ok(!self.query(SQL.get("type_exists"), &[name.into()])?.is_empty())
        })
    }
}
