//! Notices a TRUNCATE on an engine that fires no trigger for it.
//!
//! Each table has a *witness*: the key of one row that was there at the last pack. If the log cannot account for that
//! row being gone, or being born again, the table was emptied behind our back.

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_capture::log::Log;
use hubcap_engine::{Database, Filter, Select};
use hubcap_model::{Key, Value};
use hubcap_session::{Op, codec};

use crate::logs;
use crate::memo::Memo;
use crate::node::SQL;
use crate::rows::Rows;
use crate::schema::Schema;
use crate::store::Columns;

/// What the caller's transaction does to the tables whose witnesses are looked at.
#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    Look,
    /// It is about to clear their logs.
    Pack,
    /// It has written other nodes' rows, which the log knows nothing of.
    Apply,
}

/// Checks and renews the witnesses of `tables`, and doubts those that were truncated.
pub fn watch(
    db: &mut dyn Database,
    schema: &Schema,
    memo: &mut Memo,
    tables: impl Iterator<Item = usize>,
    moment: Moment,
) -> Result<()> {
    if !db.capabilities().truncates_unlogged {
        return Ok(());
    }
    let stored = db.query(SQL.get("witnesses"), &[])?;
    for table in tables.filter(|table| schema.tables[*table].plan.paused_until.is_none()) {
        let (replicated, log) = (&schema.tables[table], &schema.logs[table]);
        let id = Value::from(replicated.id);
        let stored: Option<Key> =
            stored.iter().find(|row| row[0] == id).map(|row| codec::from_bytes(row.bytes(1)?)).transpose()?;
        if let Some(key) = &stored {
            let exists = Rows::keys_only(db, replicated, &[key])?.has(0);
            let op = logs::trail_of(db, log, key)?.net_op(exists);
            if moment != Moment::Apply && (op == Some(Op::Insert) || (!exists && op != Some(Op::Delete))) {
                memo.doubt(replicated).is_truncated = true;
            } else if exists || (op == Some(Op::Delete) && moment != Moment::Pack) {
                continue;
            }
        }
        let witness = choose(db, replicated, log, moment)?;
        if witness != stored {
            db.query(SQL.get("witness"), &[witness.as_ref().map(codec::to_bytes).into(), id])?;
        }
    }
    Ok(())
}

/// For when the log no longer tells what became of the witness.
pub fn forget(db: &mut dyn Database, table: &Replicated) -> Result<()> {
    db.query(SQL.get("witness"), &[Value::Null, table.id.into()]).map(|_| ())
}

fn choose(db: &mut dyn Database, table: &Replicated, log: &Log, moment: Moment) -> Result<Option<Key>> {
    let mut first = None;
    db.select(&Select { filter: Filter::First, ..Select::all(&table.table, &table.key) }, &mut |row| {
        first = Some(Key::take(row));
        Ok(())
    })?;
    let Some(key) = first else { return Ok(None) };
    Ok((moment == Moment::Pack || !logs::trail_of(db, log, &key)?.touches_presence()).then_some(key))
}
