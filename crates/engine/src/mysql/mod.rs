//! MySQL 8 and MariaDB 10.6 and later, on InnoDB.

mod apply;
mod catalogue;
mod connection;
mod counters;
mod create;
mod errors;
mod rights;
mod values;

use std::time::Duration;

use anyhow::{Result, bail};
use hubcap_capture::log::Log;
use hubcap_capture::mysql::{declare_like, quote, undo_table};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::{Replicated, Routine, sql_file, sql_text};
use hubcap_model::{Column, Dialect, Kind, Table, Value};
use hubcap_session::Definition;
use itertools::Itertools;

use crate::server::Server;
use crate::{
    Capabilities, Catalogue, Creation, Database, DbError, OwnTrigger, ReadOnly, Row, RowSink, Select, Transaction,
    Write, ddl,
};
use connection::Connection;

const SQL: SqlFile = sql_file!("mysql/session.sql");

pub struct Mysql {
    connection: Connection,
    applying: Option<apply::Applying>,
}

impl Mysql {
    pub fn open(server: &Server, password: Option<String>, timeout: Duration) -> Result<Self> {
        Ok(Self { connection: Connection::open(server, password, timeout)?, applying: None })
    }
}

impl Database for Mysql {
    fn dialect(&self) -> Dialect {
        Dialect::Mysql
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            single_writer: false,
            enforces_foreign_keys: true,
            writes_cycles_at_once: true,
            truncates_unlogged: true,
            undoes_side_effects: true,
            counters_climb: true,
            stores_any_text: true,
            defines_tables: true,
            is_mirror: false,
        }
    }

    fn types(&self) -> SqlFile {
        sql_file!("mysql/types.sql")
    }

    fn lock_run(&mut self) -> Result<()> {
        if self.query(SQL.get("lock"), &[])? != [[Value::Int(1)]] {
            bail!(DbError::locked());
        }
        Ok(())
    }

    fn begin(&mut self, transaction: Transaction) -> Result<()> {
        let is_snapshot = matches!(transaction, Transaction::Read | Transaction::Snapshot);
        self.run(SQL.get(if is_snapshot { "begin_read" } else { "begin_write" }))
    }

    fn begin_if_ended(&mut self, transaction: Transaction) -> Result<()> {
        self.commit().and_then(|()| self.begin(transaction))
    }

    fn commit(&mut self) -> Result<()> {
        self.run(SQL.get("commit"))
    }

    fn rollback(&mut self) -> Result<()> {
        self.run(SQL.get("rollback"))?;
        if self.applying.is_some() { self.end_apply() } else { Ok(()) }
    }

    fn run(&mut self, sql: &str) -> Result<()> {
        self.connection.run(sql)
    }

    fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
        self.connection.query(sql, parameters)
    }

    fn read_only(&mut self, query: &ReadOnly<'_>, sink: RowSink<'_>) -> Result<Vec<String>> {
        let (seconds, millis) = (query.limit.as_secs_f64().to_string(), query.limit.as_millis().to_string());
        self.run(&SQL.fill("begin_read_only", &[("seconds", &seconds), ("millis", &millis)]))?;
        self.connection.read_only(query, sink)
    }

    fn has_table(&mut self, name: &str) -> Result<bool> {
        Ok(!self.query(SQL.get("has_table"), &[name.into()])?.is_empty())
    }

    fn catalogue(&mut self) -> Result<Catalogue> {
        catalogue::read(&mut self.connection)
    }

    fn missing_rights(&mut self, _: &[&Table]) -> Result<Vec<String>> {
        rights::missing(&mut self.connection)
    }

    fn hub_account(&self) -> Option<&'static str> {
        Some(sql_text!("mysql/hub_account.sql"))
    }

    fn select(&mut self, select: &Select<'_>, sink: RowSink<'_>) -> Result<()> {
        values::select(&mut self.connection, select, sink)
    }

    fn write(&mut self, writes: &[Write<'_>]) -> Result<usize> {
        apply::write(&mut self.connection, self.applying.as_ref(), writes)
    }

    /// A DELETE sees past the snapshot, and a range would also lock entries that an open transaction owns. So entries go
    /// by their exact numbers, and by range only where those leave no gap.
    fn drain_log(&mut self, log: &Table, sink: RowSink<'_>) -> Result<()> {
        let (mut numbered, mut runs) = (log.clone(), Vec::<(i64, i64)>::new());
        numbered.columns.push(Column { name: "seq".to_owned(), kind: Kind::BIGINT, ..Column::default() });
        self.select(&Select::all(&numbered, &numbered.all_columns()), &mut |row| {
            let (entry, seq) = row.split_at_mut(log.columns.len());
            match (runs.last_mut(), seq[0].as_int().unwrap_or_default()) {
                (Some((_, last)), seq) if *last + 1 == seq => *last = seq,
                (_, seq) => runs.push((seq, seq)),
            }
            sink(entry)
        })?;
        let (long, short): (Vec<_>, Vec<_>) = runs.into_iter().partition(|(first, last)| last - first > 100);
        for (first, last) in &long {
            self.run(&SQL.fill(
                "clear_range",
                &[("log", &log.name), ("first", &first.to_string()), ("last", &last.to_string())],
            ))?;
        }
        let exact = short.into_iter().flat_map(|(first, last)| first..=last).chain(long.iter().map(|run| run.1));
        let lists = exact.chunks(20_000);
        lists.into_iter().try_for_each(|mut list| {
            self.run(&SQL.fill("clear_exactly", &[("log", &log.name), ("list", &list.join(","))]))
        })
    }

    fn begin_apply(&mut self, tables: &[Replicated], catalogue: &Catalogue) -> Result<()> {
        self.applying = Some(apply::Applying::new(tables, catalogue));
        self.run(&SQL.fill("begin_apply", &[("wait", if self.connection.is_mariadb { "0" } else { "1" })]))
    }

    fn end_apply(&mut self) -> Result<()> {
        self.applying = None;
        self.run(SQL.get("end_apply"))
    }

    fn next_ids(&mut self, columns: &[(&Table, usize)]) -> Result<Vec<i64>> {
        counters::next_ids(&mut self.connection, columns)
    }

    fn set_next_id(&mut self, table: &Table, column: usize, next: i64) -> Result<()> {
        counters::set_next_id(&mut self.connection, table, column, next)
    }

    fn stride(&mut self) -> Result<Option<(u32, u32)>> {
        counters::stride(&mut self.connection)
    }

    fn check_stride(&mut self, lane: u32) -> Result<()> {
        counters::check_stride(&mut self.connection, lane)
    }

    fn set_stride(&mut self, lane: u32) -> Result<String> {
        counters::set_stride(&mut self.connection, lane)
    }

    fn log_statements(&self, log: &Log, existing: Option<&Table>) -> Vec<String> {
        // As wide as its kind gets, so that the application can widen its own column.
        let declare = |column: &Column| {
            let wide = match column.kind {
                Kind::Int { bits: 8 | 16 | 24 | 32, .. } if column.name != "op" => "bigint",
                Kind::Text { .. } | Kind::Enum(_) | Kind::Set(_) => "text",
                Kind::Decimal(None) => "decimal(65,30)",
                _ => &column.native,
            };
            declare_like(&Column { native: wide.to_owned(), ..column.clone() })
        };
        let create = |columns: Vec<String>| {
            vec![format!(
                "CREATE TABLE {} (seq BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY, {}) ENGINE = InnoDB",
                log.table.name,
                columns.join(", ")
            )]
        };
        ddl::log_statements(Dialect::Mysql, &log.table, existing, declare, create)
    }

    fn triggers(&self, table: &Replicated, log: &Log, catalogue: &Catalogue) -> Vec<Routine> {
        hubcap_capture::mysql::triggers(table, log, &catalogue.tables)
    }

    /// Each statement commits by itself, so the tables are locked while old and new triggers are both there.
    fn replace_triggers(
        &self,
        old: &[&OwnTrigger],
        new: &[Routine],
        tables: &[Replicated],
        catalogue: &Catalogue,
    ) -> Vec<String> {
        let is_new = |table: &&Replicated| {
            new.iter().any(|routine| routine.name.starts_with(&format!("rpl_{}_guard_undo", table.id)))
        };
        let undo = tables.iter().filter(is_new).filter_map(|table| {
            Some([format!("DROP TABLE IF EXISTS rpl_undo_{}", table.id), undo_table(table, &catalogue.tables)?])
        });
        let mut statements = new.iter().map(|routine| routine.sql.clone()).collect_vec();
        statements.extend(old.iter().map(|trigger| format!("DROP TRIGGER {}", quote(&trigger.name))));
        if !old.is_empty() && !new.is_empty() {
            let tables =
                old.iter().map(|trigger| &trigger.table).chain(new.iter().map(|routine| &routine.table)).flatten();
            statements.insert(
                0,
                format!("LOCK TABLES {}", tables.unique().map(|table| format!("{table} WRITE")).format(", ")),
            );
            statements.push("UNLOCK TABLES".to_owned());
        }
        undo.flatten().chain(statements).collect()
    }

    fn column_definition(&self, column: &Column) -> String {
        create::column_definition(column)
    }

    fn creation(&mut self, definitions: &[&Definition], catalogue: &Catalogue) -> Result<Creation> {
        let is_mariadb = self.connection.is_mariadb;
        create::creation(definitions, catalogue, is_mariadb, |name| {
            Ok(!self.query(SQL.get("collation_exists"), &[name.into()])?.is_empty())
        })
    }
}
