//! Firebird 3, in dialect 3.

mod apply;
mod catalogue;
mod charsets;
mod create;
mod cycles;
mod errors;
mod values;
mod wire;

use std::time::Duration;

use anyhow::{Result, bail};
use hubcap_capture::Role;
use hubcap_capture::firebird::{Guards, TYPES, declare, grants, is_refusal, quote};
use hubcap_capture::log::Log;
use hubcap_capture::sql::{SqlFile, swap_case};
use hubcap_capture::{Replicated, Routine, sql_file, sql_text};
use hubcap_model::{Column, Dialect, Kind, Table, Value};
use hubcap_session::Definition;
use itertools::Itertools;

use crate::catalogue::text;
use crate::server::Server;
use crate::{
    Capabilities, Catalogue, Creation, Database, DbError, ErrorKind, OwnTrigger, ReadOnly, Row, RowSink, Select,
    Transaction, Write, ddl,
};
use wire::{Connection, tpb};

const SQL: SqlFile = sql_file!("firebird/session.sql");

/// A log takes text keys of at least this length.
const KEY_CHARS: u32 = 255;

pub struct Firebird {
    connection: Connection,
    charsets: charsets::Charsets,
    applying: apply::Applying,
    /// The transaction that holds it.
    run_lock: Option<u32>,
}

fn starts_with_any(sql: &str, verbs: &[&str]) -> bool {
    sql.split_whitespace().next().is_some_and(|first| verbs.iter().any(|verb| verb.eq_ignore_ascii_case(first)))
}

impl Firebird {
    pub fn open(server: &Server, password: Option<String>, timeout: Duration) -> Result<Self> {
        // An account that has not been granted the role gets none.
        let connection = Connection::open(server, password, server.role.as_deref().unwrap_or("RDB$ADMIN"), timeout);
        let connection = connection.map_err(|error| errors::of_login(error, server))?;
        Ok(Self { connection, charsets: Default::default(), applying: Default::default(), run_lock: None })
    }
}

/// Statements that create one of our tables, or make `existing` like it.
fn maintain(table: &Table, existing: Option<&Table>, create: &str) -> Vec<String> {
    let declare = |column: &Column| format!("{} {}", quote(&column.name), declare(column));
    let create = |columns: Vec<String>| {
        vec![SQL.fill(create, &[("table", &quote(&table.name)), ("columns", &columns.join(", "))])]
    };
    let is_narrower = |column: &&Column| {
        let old = existing.and_then(|existing| Some(&existing.columns[existing.column_named(&column.name)?]));
        old.is_some_and(|old| old.native != column.native)
    };
    let widened = table.columns.iter().filter(is_narrower).map(|column| {
        format!(
            "ALTER TABLE {} ALTER {} TYPE {}",
            quote(&table.name),
            quote(&column.name),
            hubcap_capture::firebird::declare(column)
        )
    });
    ddl::log_statements(Dialect::Firebird, table, existing, declare, create).into_iter().chain(widened).collect()
}

impl Database for Firebird {
    fn dialect(&self) -> Dialect {
        Dialect::Firebird
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            single_writer: false,
            enforces_foreign_keys: true,
            writes_cycles_at_once: false,
            truncates_unlogged: false,
            undoes_side_effects: true,
            counters_climb: false,
            stores_any_text: true,
            defines_tables: true,
            is_mirror: false,
        }
    }

    fn types(&self) -> SqlFile {
        TYPES
    }

    /// There are no advisory locks, and a transaction that may write would hold back garbage collection for the whole
    /// run. So a run reserves an empty table for reading. To see whether another has, it first tries to reserve it for
    /// writing, with a second table as the gate that makes those two steps one.
    fn lock_run(&mut self) -> Result<()> {
        const GATE: &str = "RPL_GATE";
        const MARK: &str = "RPL_LOCK";
        if self.run_lock.is_some() {
            return Ok(());
        }
        for table in [GATE, MARK] {
            if !self.has_table(&swap_case(table))? {
                self.run(&SQL.fill("create_lock", &[("table", table)]))?;
            }
        }
        let connection = &mut self.connection;
        let gate = connection.begin_aside(&[tpb::READ_COMMITTED, tpb::WAIT_TEN_SECONDS, &tpb::protect(GATE, true)])?;
        let marked = connection
            .begin_aside(&[tpb::READ_COMMITTED, tpb::NO_WAIT, &tpb::protect(MARK, true)])
            .and_then(|probe| connection.end_aside(probe))
            .and_then(|()| connection.begin_aside(&[tpb::READ_COMMITTED, tpb::READ_ONLY, &tpb::protect(MARK, false)]));
        connection.end_aside(gate)?;
        self.run_lock = marked.as_ref().ok().copied();
        match marked {
            Err(error) if ErrorKind::of(&error) == ErrorKind::Busy => bail!(DbError::locked()),
            marked => marked.map(|_| ()),
        }
    }

    fn prepare_to_drop_all(&mut self) -> Result<()> {
        self.run_lock.take().map_or(Ok(()), |lock| self.connection.end_aside(lock))
    }

    fn begin(&mut self, transaction: Transaction) -> Result<()> {
        self.connection.begin(match transaction {
            Transaction::Read => &[tpb::SNAPSHOT, tpb::READ_ONLY],
            Transaction::Snapshot => &[tpb::SNAPSHOT, tpb::WAIT_TEN_SECONDS],
            // How long a transaction waits is fixed when it begins, and an apply must not wait for the application.
            Transaction::Write => &[tpb::READ_COMMITTED, tpb::NO_WAIT],
            Transaction::Edit | Transaction::Define => &[tpb::READ_COMMITTED, tpb::WAIT_TEN_SECONDS],
        })
    }

    /// DDL takes effect only when it commits.
    fn begin_if_ended(&mut self, transaction: Transaction) -> Result<()> {
        self.commit().and_then(|()| self.begin(transaction))
    }

    fn commit(&mut self) -> Result<()> {
        self.connection.commit()
    }

    fn rollback(&mut self) -> Result<()> {
        self.applying = apply::Applying::default();
        self.connection.rollback()
    }

    fn run(&mut self, sql: &str) -> Result<()> {
        self.query(sql, &[]).map(|_| ())
    }

    fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
        let parameters = parameters.iter().collect_vec();
        if starts_with_any(sql, &["SELECT", "WITH"]) {
            return self.connection.query(sql, &parameters);
        }
        if starts_with_any(sql, &["CREATE", "ALTER", "DROP"]) {
            self.connection.forget_statements()?;
        }
        self.connection.execute(sql, &parameters).map(|()| Vec::new())
    }

    /// An INSERT takes one row.
    fn insert(&mut self, insert: &str, width: usize, values: &[Value]) -> Result<()> {
        let (sql, values) = (format!("{insert} VALUES ({})", vec!["?"; width].join(", ")), values.iter().collect_vec());
        self.connection.within_transaction(|connection| {
            connection
                .execute_each(&sql, &values.chunks_exact(width).collect_vec())?
                .into_iter()
                .try_for_each(|row| row.map(|_| ()))
        })
    }

    fn read_only(&mut self, query: &ReadOnly<'_>, sink: RowSink<'_>) -> Result<Vec<String>> {
        self.connection.read_only(query, sink)
    }

    fn has_table(&mut self, name: &str) -> Result<bool> {
        Ok(!self.query(SQL.get("has_table"), &[swap_case(name).into()])?.is_empty())
    }

    fn set_encoding(&mut self, name: &str) -> Result<()> {
        self.charsets.set_undeclared(&mut self.connection, name)
    }

    fn catalogue(&mut self) -> Result<Catalogue> {
        catalogue::read(&mut self.connection, self.charsets.knows_undeclared())
    }

    /// Only the owner and administrators see who else is connected, which `install` must know.
    fn missing_rights(&mut self, _: &[&Table]) -> Result<Vec<String>> {
        let lacking = self.query(SQL.get("is_no_administrator"), &[])?;
        Ok(lacking.iter().map(|row| format!("GRANT RDB$ADMIN TO {}", quote(&swap_case(text(&row[0]))))).collect())
    }

    fn deaf_connections(&mut self) -> Result<Vec<String>> {
        // A connection that has just said goodbye is listed a moment longer.
        let mut rows = Vec::new();
        for pause in [0, 10, 50, 200, 700] {
            std::thread::sleep(Duration::from_millis(pause));
            rows = self.connection.select_afresh(SQL.get("other_connections"), &[&wire::program().into()])?;
            if rows.is_empty() {
                break;
            }
        }
        Ok(rows
            .iter()
            .map(|row| format!("{} as {} from {} (connection {})", text(&row[0]), text(&row[1]), text(&row[2]), row[3]))
            .collect())
    }

    fn hub_account(&self) -> Option<&'static str> {
        Some(sql_text!("firebird/hub_account.sql"))
    }

    fn select(&mut self, select: &Select<'_>, sink: RowSink<'_>) -> Result<()> {
        self.read(select, sink)
    }

    fn write(&mut self, writes: &[Write<'_>]) -> Result<usize> {
        match writes {
            [write] if !write.is_cycle => self.write_rows(write),
            _ => self.write_cycle(writes).map(|()| 0),
        }
    }

    fn drain_log(&mut self, log: &Table, sink: RowSink<'_>) -> Result<()> {
        self.select(&Select::all(log, &log.all_columns()), sink)?;
        self.run(&format!("DELETE FROM {}", quote(&log.name)))
    }

    fn begin_apply(&mut self, tables: &[Replicated], catalogue: &Catalogue) -> Result<()> {
        self.applying = apply::Applying::new(tables, catalogue);
        self.run(SQL.get("begin_apply"))
    }

    fn end_apply(&mut self) -> Result<()> {
        self.applying = apply::Applying::default();
        self.run(SQL.get("end_apply"))
    }

    fn next_ids(&mut self, columns: &[(&Table, usize)]) -> Result<Vec<i64>> {
        let mut nexts = Vec::new();
        for columns in columns.chunks(500) {
            let generators =
                columns.iter().map(|(table, column)| table.columns[*column].counter.as_deref().unwrap_or_default());
            let sql = format!(
                "SELECT {} FROM RDB$DATABASE",
                generators.map(|name| format!("GEN_ID({name}, 0)")).format(", ")
            );
            nexts.extend(
                self.query(&sql, &[])?.concat().iter().map(|last| last.as_int().unwrap_or(0).saturating_add(1)),
            );
        }
        Ok(nexts)
    }

    fn set_next_id(&mut self, table: &Table, column: usize, next: i64) -> Result<()> {
        let generator = table.columns[column].counter.as_deref().unwrap_or_default();
        self.run(&SQL.fill("set_generator", &[("generator", generator), ("last", &(next - 1).to_string())]))
    }

    fn log_statements(&self, log: &Log, existing: Option<&Table>) -> Vec<String> {
        // As wide as its kind gets, so that the application can widen its own column.
        let mut table = log.table.clone();
        for column in table.columns.iter_mut().skip(1) {
            column.native = match column.kind {
                Kind::Int { .. } => "BIGINT".to_owned(),
                Kind::Decimal(Some((_, scale))) => format!("NUMERIC(18,{scale})"),
                // No number type takes every scale.
                Kind::Decimal(None) => "VARCHAR(24)".to_owned(),
                Kind::Text { max_chars: Some(..KEY_CHARS), padded: false } => format!("VARCHAR({KEY_CHARS})"),
                _ => column.native.clone(),
            };
        }
        table.columns[0].native.make_ascii_uppercase();
        maintain(&table, existing, "create_log")
    }

    fn triggers(&self, table: &Replicated, log: &Log, catalogue: &Catalogue) -> Vec<Routine> {
        hubcap_capture::firebird::triggers(table, log, &catalogue.tables)
    }

    fn replace_triggers(
        &self,
        old: &[&OwnTrigger],
        new: &[Routine],
        tables: &[Replicated],
        catalogue: &Catalogue,
    ) -> Vec<String> {
        let mut statements = old.iter().map(|trigger| format!("DROP TRIGGER {}", quote(&trigger.name))).collect_vec();
        let dropped = old.iter().filter(|trigger| is_refusal(&trigger.name)).count();
        if new.iter().any(|routine| is_refusal(&routine.name)) {
            statements.push(SQL.get("create_refusal").to_owned());
        } else if dropped > 0
            && dropped == catalogue.own_triggers.iter().filter(|trigger| is_refusal(&trigger.name)).count()
        {
            statements.push(SQL.get("drop_refusal").to_owned());
        }
        for table in tables {
            let on = Some(quote(table.name()));
            let routines = new.iter().filter(|routine| routine.table == on).collect_vec();
            let guards = routines
                .iter()
                .any(|routine| routine.role == Role::Guard)
                .then(|| Guards::of(table, &catalogue.tables));
            if let Some(Guards { undo, .. }) = guards.flatten() {
                let existing = catalogue.own_table(&undo.name);
                let unused =
                    existing.iter().flat_map(|old| &old.columns).filter(|old| undo.column_named(&old.name).is_none());
                statements.extend(unused.map(|old| format!("ALTER TABLE {} DROP {}", undo.name, quote(&old.name))));
                statements.extend(maintain(&undo, existing, "create_undo"));
            }
            statements.extend(
                routines.iter().flat_map(|routine| [vec![routine.sql.clone()], grants(table, routine)].concat()),
            );
        }
        statements
    }

    fn column_definition(&self, column: &Column) -> String {
        create::column_definition(column)
    }

    fn creation(&mut self, definitions: &[&Definition], catalogue: &Catalogue) -> Result<Creation> {
        let known = self.query(SQL.get("collations"), &[])?;
        create::creation(definitions, catalogue, |charset, name| {
            known.iter().any(|row| text(&row[0]) == charset && text(&row[1]) == name)
        })
    }
}
