//! Reading and binding values. Each storage class is one kind of [`Value`], byte for byte:
//!
//! | SQLite | travels as | note |
//! |---|---|---|
//! | INTEGER, REAL | `Int`, `Real` | NaN from another engine is held: SQLite would store NULL |
//! | TEXT | `Text` | also with NULs, or bytes that are not UTF-8 |
//! | BLOB | `Blob` | |

use std::sync::mpsc::{self, RecvTimeoutError};

use anyhow::Result;
use hubcap_capture::sql::column_list;
use hubcap_capture::sqlite::{quote, rowid_alias};
use hubcap_model::{Dialect, Table, Value};
use itertools::Itertools;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Statement};

use super::errors::Classify;
use crate::{Filter, ReadOnly, Row, RowSink, Select};

/// SQLite takes 32,766 parameters in a statement.
const MAX_PARAMETERS: usize = 32_000;

#[inline]
pub fn bind<'a>(statement: &mut Statement<'_>, values: impl IntoIterator<Item = &'a Value>) -> rusqlite::Result<()> {
    for (at, value) in values.into_iter().enumerate() {
        let borrowed = match value {
            Value::Null => ValueRef::Null,
            Value::Int(number) => ValueRef::Integer(*number),
            Value::Real(number) => ValueRef::Real(*number),
            Value::Decimal(digits) => ValueRef::Text(digits.as_bytes()),
            Value::Text(bytes) => ValueRef::Text(bytes),
            Value::Blob(bytes) => ValueRef::Blob(bytes),
        };
        statement.raw_bind_parameter(at + 1, borrowed)?;
    }
    Ok(())
}

fn stream<'a>(
    statement: &mut Statement<'_>,
    parameters: impl IntoIterator<Item = &'a Value>,
    sink: RowSink<'_>,
) -> Result<()> {
    bind(statement, parameters).classify()?;
    let mut values = vec![Value::Null; statement.column_count()];
    let mut rows = statement.raw_query();
    while let Some(row) = rows.next().classify()? {
        for (at, value) in values.iter_mut().enumerate() {
            *value = match row.get_ref(at).classify()? {
                ValueRef::Null => Value::Null,
                ValueRef::Integer(number) => Value::Int(number),
                ValueRef::Real(number) => Value::Real(number),
                ValueRef::Text(bytes) => Value::Text(bytes.into()),
                ValueRef::Blob(bytes) => Value::Blob(bytes.into()),
            };
        }
        sink(&mut values)?;
    }
    Ok(())
}

pub fn query(connection: &Connection, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    stream(&mut *connection.prepare_cached(sql).classify()?, parameters, &mut |row| {
        rows.push(row.iter_mut().map(std::mem::take).collect());
        Ok(())
    })?;
    Ok(rows)
}

pub fn read_only(connection: &Connection, query: &ReadOnly<'_>, sink: RowSink<'_>) -> Result<Vec<String>> {
    connection.execute_batch("PRAGMA query_only = ON").classify()?;
    let mut statement = connection.prepare(query.sql).classify()?;
    query.check(statement.parameter_count(), statement.readonly() && statement.column_count() > 0)?;
    let names = statement.column_names().map(str::to_owned).collect();
    // Only a column converts text that it is compared with, so what spells a number exactly is bound as one.
    let typed = |(text, parameter): (&String, i64)| {
        let mut numbers = [text.parse().map(Value::Int).ok(), text.parse().map(Value::Real).ok()].into_iter().flatten();
        let exact = numbers.find(|number| number.to_string() == *text && number.to_decimal().is_some());
        let is_ambiguous = exact.is_none() && text.contains('.') && text.parse::<f64>().is_ok();
        anyhow::ensure!(
            !(is_ambiguous && compared_unconverted(connection, query.sql)?.contains(&parameter)),
            "{text} could be a number or text there; write CAST(? AS REAL) or CAST(? AS TEXT) in the query"
        );
        Ok(exact.unwrap_or_else(|| text.as_str().into()))
    };
    let arguments: Vec<_> = query.arguments.iter().zip(1..).map(typed).try_collect()?;
    let ((_alive, ended), interrupt, limit) = (mpsc::channel::<()>(), connection.get_interrupt_handle(), query.limit);
    std::thread::spawn(move || {
        (ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout)).then(|| interrupt.interrupt())
    });
    stream(&mut statement, &arguments, sink).map(|()| names)
}

/// The parameters that the statement's program compares without an affinity, as in `HAVING SUM(price) > ?`.
fn compared_unconverted(connection: &Connection, sql: &str) -> Result<Vec<i64>> {
    const AFFINITY: i64 = 0x47;
    const TEXT_AFFINITY: i64 = 0x42;
    let mut explained = connection.prepare(&format!("EXPLAIN {sql}")).classify()?;
    let step = |row: &rusqlite::Row<'_>| Ok((row.get(1)?, [row.get(2)?, row.get(3)?, row.get(4)?, row.get(6)?]));
    let program: Vec<(String, [i64; 4])> = explained.raw_query().mapped(step).try_collect().classify()?;
    let bare = program.iter().filter(|(opcode, [.., flags])| {
        ["Eq", "Ne", "Lt", "Le", "Gt", "Ge"].contains(&opcode.as_str()) && flags & AFFINITY < TEXT_AFFINITY
    });
    let registers = bare.flat_map(|(_, [left, _, right, _])| [left, right]).collect_vec();
    let loads =
        program.iter().filter(|(opcode, [_, register, ..])| opcode == "Variable" && registers.contains(&register));
    Ok(loads.map(|(_, [parameter, ..])| *parameter).collect())
}

/// Locks are ignored: whoever writes here holds the whole database.
pub fn select(connection: &Connection, select: &Select<'_>, sink: RowSink<'_>) -> Result<()> {
    let table = select.table;
    let names = |columns: &[usize]| column_list(Dialect::Sqlite, table, columns.iter().copied(), "t.");
    let prepare = |condition: &str| {
        let sql = format!("SELECT {} FROM {} t{condition}", names(select.columns), quote(&table.name));
        connection.prepare_cached(&sql).classify()
    };
    match select.filter {
        Filter::All => stream(&mut *prepare("")?, [], sink),
        Filter::First => stream(&mut *prepare(" LIMIT 1")?, [], sink),
        Filter::Between(column, low, high) => {
            let mut statement = prepare(&format!(" WHERE {} BETWEEN ? AND ?", names(&[column])))?;
            stream(&mut statement, &[low.into(), high.into()], sink)
        }
        Filter::In(columns, tuples) => match indexed_match(table, columns) {
            Some(condition) => {
                let mut statement = prepare(&format!(" WHERE {condition}"))?;
                tuples.iter().try_for_each(|tuple| stream(&mut statement, tuple.iter(), sink))
            }
            // Without an index every statement scans the table, so one asks for as many tuples as it can.
            None => tuples.chunks(MAX_PARAMETERS / columns.len()).try_for_each(|tuples| {
                let tuple = format!("({})", columns.iter().map(|_| "?").join(", "));
                let list = tuples.iter().map(|_| &tuple).join(", ");
                let mut statement = prepare(&format!(" WHERE ({}) IN (VALUES {list})", names(columns)))?;
                stream(&mut statement, tuples.iter().flat_map(|tuple| tuple.iter()), sink)
            }),
        },
    }
}

/// A condition on `columns`, with their values as the first parameters, that an index serves.
pub fn indexed_match(table: &Table, columns: &[usize]) -> Option<String> {
    let leads = |index: &&hubcap_model::Index| {
        let leading =
            index.parts.iter().take(columns.len()).filter(|part| part.column.is_some_and(|at| columns.contains(&at)));
        index.predicate.is_none() && leading.count() == columns.len()
    };
    let index = table.indexes.iter().filter(leads).max_by_key(|index| (index.primary, index.unique));
    if index.is_none() && !rowid_alias(table).is_some_and(|rowid| columns.contains(&rowid)) {
        return None;
    }
    let equal = columns.iter().enumerate().map(|(nth, at)| {
        let part = index.and_then(|index| index.parts.iter().find(|part| part.column == Some(*at)));
        let collate = part.and_then(|part| part.collation.as_ref()).map(|name| format!(" COLLATE {}", quote(name)));
        format!("{} = ?{}{}", quote(&table.columns[*at].name), nth + 1, collate.unwrap_or_default())
    });
    Some(equal.format(" AND ").to_string())
}
