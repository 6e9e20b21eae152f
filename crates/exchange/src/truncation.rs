//! Notices a TRUNCATE on an engine that fires no trigger for it.
//!
//! Each table has a *witness*: the key of one row that was there at the last pack. If the log cannot account for that
//! row being gone, or being born again, the table was emptied behind our back.

use anyhow::Result;
use hubcap_engine::{Database, Filter, Lock, Select};
use hubcap_model::{Key, Value};
use hubcap_session::{Op, codec};
use serde::{Deserialize, Serialize};

use crate::logs;
use crate::node::SQL;
use crate::rows::Rows;
use crate::schema::Schema;
use crate::store::Columns;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum Witness {
    Row(Key),
    /// It stays so until `install` is run.
    Truncated,
}

/// What the caller's transaction does to the tables whose witnesses are looked at.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Look,
    /// It is about to clear their logs.
    Pack,
    /// It has written other nodes' rows, which the log knows nothing of.
    Apply,
}

/// Checks and renews the witnesses of `tables`. Returns those that were truncated.
pub fn watch(
    db: &mut dyn Database,
    schema: &Schema,
    tables: impl Iterator<Item = usize>,
    occasion: Occasion,
) -> Result<Vec<usize>> {
    if !db.capabilities().truncates_unlogged {
        return Ok(Vec::new());
    }
    let (stored, mut truncated) = (db.query(SQL.get("witnesses"), &[])?, Vec::new());
    for table in tables {
        let id = Value::from(schema.tables[table].id);
        let stored = stored.iter().find(|row| row[0] == id).map(|row| codec::from_bytes(row.bytes(1)?)).transpose()?;
        let witness = renew(db, schema, table, stored.clone(), occasion)?;
        truncated.extend((witness == Some(Witness::Truncated)).then_some(table));
        if witness != stored {
            db.query(SQL.get("witness"), &[witness.as_ref().map(codec::to_bytes).into(), id])?;
        }
    }
    Ok(truncated)
}

pub fn describe(schema: &Schema, table: usize) -> String {
    format!(
        "table {} was truncated, which fires no triggers, so the other nodes still have its old rows; \
         delete them there or put them back here, then run `hubcap install` on this node",
        schema.tables[table].name()
    )
}

pub fn is_reported(db: &mut dyn Database) -> Result<bool> {
    Ok(unanswered(db)?.len() < db.query(SQL.get("witnesses"), &[])?.len())
}

/// The witnesses, as parameters for putting them back once `install` has rewritten `rpl_captures`. Those that have been
/// reported are left out, since running `install` is the answer to the report.
pub fn unanswered(db: &mut dyn Database) -> Result<Vec<[Value; 2]>> {
    let (stored, truncated) = (db.query(SQL.get("witnesses"), &[])?, Value::from(codec::to_bytes(&Witness::Truncated)));
    Ok(stored.into_iter().filter(|row| row[1] != truncated).map(|row| [row[1].clone(), row[0].clone()]).collect())
}

fn renew(
    db: &mut dyn Database,
    schema: &Schema,
    table: usize,
    witness: Option<Witness>,
    occasion: Occasion,
) -> Result<Option<Witness>> {
    let (replicated, log) = (&schema.tables[table], &schema.logs[table]);
    match &witness {
        Some(Witness::Truncated) => return Ok(witness),
        Some(Witness::Row(key)) => {
            let exists = Rows::keys_only(db, replicated, &[key])?.has(0);
            let op = logs::trail_of(db, log, key)?.net_op(exists);
            if occasion != Occasion::Apply && (op == Some(Op::Insert) || (!exists && op != Some(Op::Delete))) {
                return Ok(Some(Witness::Truncated));
            }
            if exists || (op == Some(Op::Delete) && occasion != Occasion::Pack) {
                return Ok(witness);
            }
        }
        None => {}
    }
    let mut first = None;
    let select = Select { table: &replicated.table, columns: &replicated.key, filter: Filter::First, lock: Lock::None };
    db.select(&select, &mut |row| {
        first = Some(Key::take(row));
        Ok(())
    })?;
    let Some(key) = first else { return Ok(None) };
    Ok((occasion == Occasion::Pack || !logs::trail_of(db, log, &key)?.touches_presence()).then_some(Witness::Row(key)))
}
