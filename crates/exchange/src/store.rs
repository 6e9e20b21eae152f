//! Running the statements of `sql/common` on any engine.

use anyhow::{Context, Result, ensure};
use hubcap_capture::sql::{SqlFile, fill};
use hubcap_engine::{Database, Row};
use hubcap_model::{Millis, Origin, Value};
use itertools::Itertools;

use crate::STATE_VERSION;

/// Well below every engine's limits on parameters and packets.
const MAX_PARAMETERS: usize = 15_000;
const MAX_STATEMENT_BYTES: usize = 1 << 20;

/// Typed access to a row of one of our own tables.
pub trait Columns {
    fn int<T: TryFrom<i64>>(&self, at: usize) -> Result<T>;
    fn text(&self, at: usize) -> Result<&str>;
    fn bytes(&self, at: usize) -> Result<&[u8]>;

    fn origin(&self, at: usize) -> Result<Origin> {
        self.int(at).map(Origin)
    }
}

const DAMAGED: &str = "one of hubcap's own tables holds a value that hubcap did not write";

impl Columns for Row {
    fn int<T: TryFrom<i64>>(&self, at: usize) -> Result<T> {
        self[at].as_int().and_then(|number| number.try_into().ok()).context(DAMAGED)
    }

    fn text(&self, at: usize) -> Result<&str> {
        self[at].as_str().context(DAMAGED)
    }

    fn bytes(&self, at: usize) -> Result<&[u8]> {
        let (Value::Blob(bytes) | Value::Text(bytes)) = &self[at] else { anyhow::bail!(DAMAGED) };
        Ok(bytes)
    }
}

/// Fills in the engine's types and its clock.
pub fn in_dialect(db: &dyn Database, sql: &str) -> String {
    fill(sql, db.types().statements())
}

/// The statements of `file` that create the tables which are not there yet.
pub fn missing_tables(db: &mut dyn Database, file: SqlFile) -> Result<Vec<String>> {
    let mut statements = Vec::new();
    for &(table, sql) in file.statements() {
        if !db.has_table(table)? {
            statements.push(in_dialect(db, sql));
        }
    }
    Ok(statements)
}

pub fn one_row(db: &mut dyn Database, sql: &str, parameters: &[Value]) -> Result<Row> {
    db.query(sql, parameters)?.pop().context(DAMAGED)
}

/// The database's own clock, which is the one that its triggers read.
pub fn now(db: &mut dyn Database) -> Result<Millis> {
    let sql = in_dialect(db, crate::node::SQL.get("now"));
    one_row(db, &sql, &[])?.int(0)
}

/// Completes `insert`, which lacks its VALUES, in as few statements as fit.
pub fn insert_rows(db: &mut dyn Database, insert: &str, rows: impl IntoIterator<Item = Row>) -> Result<()> {
    let mut rows = rows.into_iter().peekable();
    while let Some(width) = rows.peek().map(Vec::len) {
        let (mut values, mut bytes) = (Vec::new(), 0);
        while let Some(row) = rows.next_if(|_| values.len() < MAX_PARAMETERS && bytes < MAX_STATEMENT_BYTES) {
            bytes += row.iter().map(Value::size).sum::<usize>();
            values.extend(row);
        }
        db.insert(insert, width, &values)?;
    }
    Ok(())
}

/// Runs `sql`, whose `{ids}` is a list, for all of `ids`.
pub fn for_ids(db: &mut dyn Database, sql: &str, ids: &[Value]) -> Result<Vec<Row>> {
    let rows = ids.chunks(1000).map(|ids| db.query(&fill(sql, &[("ids", &marks(ids.len()))]), ids));
    rows.flatten_ok().collect()
}

fn marks(count: usize) -> String {
    vec!["?"; count].join(", ")
}

pub fn check_version(found: u32) -> Result<()> {
    ensure!(found == STATE_VERSION, "its rpl_* tables have version {found}, from a newer hubcap; upgrade this one");
    Ok(())
}

/// A point in a transaction to go back to. Savepoints that are open at once need different names, for MySQL.
pub struct Savepoint(&'static str);

impl Savepoint {
    pub fn set(db: &mut dyn Database, name: &'static str) -> Result<Self> {
        db.run(&format!("SAVEPOINT {name}")).map(|()| Self(name))
    }

    pub fn end(self, db: &mut dyn Database, keep: bool) -> Result<()> {
        if !keep {
            db.run(&format!("ROLLBACK TO SAVEPOINT {}", self.0))?;
        }
        db.run(&format!("RELEASE SAVEPOINT {}", self.0))
    }
}
