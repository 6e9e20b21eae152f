//! Reading and spelling the application's values.
//!
//! | MySQL | travels as | note |
//! |---|---|---|
//! | integers, BIT, YEAR | `Int` | a `Decimal` above the signed range |
//! | FLOAT, DOUBLE | `Real` | NaN and the infinities are refused |
//! | DECIMAL | `Decimal` | |
//! | binary strings, geometry | `Blob` | geometry in MySQL's own form |
//! | TIMESTAMP | `Text` | in UTC, with `+00:00` |
//! | everything else | `Text` | in UTF-8, whatever the column's character set; a `Blob` if that would lose bytes |

use anyhow::{Result, bail};
use hubcap_capture::mysql::quote;
use hubcap_model::{Column, Kind, Table, Value};
use itertools::Itertools;

use super::connection::{Connection, Statement};
use crate::{DbError, ErrorKind, Filter, Lock, RowSink, Select};

const LARGE_BYTES: usize = 64 << 10;

/// More ranges than this can make the optimizer give up on the index, and a scan would lock the whole table.
pub const TUPLES_PER_STATEMENT: usize = 500;

/// Refuses what MySQL would change even in strict mode.
pub fn push(statement: &mut Statement, column: &Column, value: &Value) -> Result<()> {
    let is_temporal = matches!(column.kind, Kind::Date | Kind::Time(_) | Kind::Timestamp(_) | Kind::Instant(_));
    let refuse = || {
        bail!(DbError::new(
            ErrorKind::Refused,
            format!("{value} does not fit column {} ({})", column.name, column.native)
        ))
    };
    match (value, &column.kind) {
        (Value::Real(number), _) if !number.is_finite() => return refuse(),
        (Value::Int(1..=99), _) if column.native.starts_with("year") => return refuse(),
        (Value::Real(number), Kind::Float { single: true }) => {
            statement.push(&Value::Real(Value::as_single(*number).into()), LARGE_BYTES)
        }
        (Value::Text(text), _) if is_temporal => match text.strip_suffix(b"+00:00") {
            _ if text.iter().any(u8::is_ascii_alphabetic)
                || text.iter().take_while(|byte| byte.is_ascii_digit()).count() > 4 =>
            {
                return refuse();
            }
            Some(in_utc) => statement.push(&Value::Text(in_utc.into()), LARGE_BYTES),
            None => statement.push(value, LARGE_BYTES),
        },
        _ => statement.push(value, LARGE_BYTES),
    }
    Ok(())
}

/// `columns` equal `values`. With `exactly`, text must also match byte for byte.
pub fn push_match(
    statement: &mut Statement,
    table: &Table,
    columns: &[usize],
    values: &[&Value],
    exactly: bool,
) -> Result<()> {
    for (nth, (column, value)) in columns.iter().map(|at| &table.columns[*at]).zip(values).enumerate() {
        let name = quote(&column.name);
        statement.sql.extend([if nth == 0 { "" } else { " AND " }, &name, " = "]);
        push(statement, column, value)?;
        if let (true, Kind::Text { .. }, Value::Text(bytes)) = (exactly, &column.kind, value) {
            statement.sql += &format!(" AND CAST(CONVERT({name} USING utf8mb4) AS BINARY) = x'{}'", hex::encode(bytes));
        }
    }
    Ok(())
}

/// `columns` equal one of `tuples`.
pub fn push_any(
    statement: &mut Statement,
    table: &Table,
    columns: &[usize],
    tuples: &[&[&Value]],
    exactly: bool,
) -> Result<()> {
    let is_next = |pair: &[&[&Value]]| {
        pair[0][0].as_int().and_then(|id| id.checked_add(1)).is_some_and(|id| pair[1][0].as_int() == Some(id))
    };
    if let ([at], [first, _, .., last]) = (columns, tuples)
        && table.columns[*at].kind.int_range().is_some()
        && tuples.windows(2).all(is_next)
    {
        statement.sql += &format!("({} BETWEEN {} AND {}", quote(&table.columns[*at].name), first[0], last[0]);
    } else if let [at] = *columns
        && !(exactly && matches!(table.columns[at].kind, Kind::Text { .. }))
    {
        statement.sql += &format!("{} IN (", quote(&table.columns[at].name));
        for tuple in tuples {
            push(statement, &table.columns[at], tuple[0])?;
            statement.sql.push(',');
        }
        statement.sql.pop();
    } else {
        for (nth, tuple) in tuples.iter().enumerate() {
            statement.sql += if nth == 0 { "(" } else { ") OR (" };
            push_match(statement, table, columns, tuple, exactly)?;
        }
    }
    statement.sql.push(')');
    Ok(())
}

pub fn select(connection: &mut Connection, select: &Select<'_>, sink: RowSink<'_>) -> Result<()> {
    let table = select.table;
    let columns = select.columns.iter().map(|at| &table.columns[*at]).collect_vec();
    let names = columns.iter().map(|column| match column.kind {
        // As text, a FLOAT has only six digits.
        Kind::Float { .. } => format!("CAST({} AS DOUBLE)", quote(&column.name)),
        Kind::Int { .. } if column.native.starts_with("bit") => format!("CAST({} AS UNSIGNED)", quote(&column.name)),
        _ => quote(&column.name),
    });
    // With no time to wait, MariaDB's SKIP LOCKED rolls the whole transaction back when it meets a lock.
    let patience = if connection.is_mariadb && select.lock != Lock::None {
        "SET STATEMENT innodb_lock_wait_timeout = 1 FOR "
    } else {
        ""
    };
    // Bytes that a legacy character set cannot turn into characters would come as question marks, so they come raw.
    let legacy = columns.iter().enumerate().filter_map(|(at, column)| {
        let (set, name) =
            (column.collation.as_ref()?.split('_').next().filter(|set| !set.starts_with("utf"))?, quote(&column.name));
        let again = format!("CONVERT(CONVERT({name} USING utf8mb4) USING {})", quote(set));
        Some((at, format!(", NULLIF(CAST({name} AS BINARY), CAST({again} AS BINARY))")))
    });
    let (legacy, raw): (Vec<_>, String) = legacy.unzip();
    let head = format!("{patience}SELECT {}{raw} FROM {}", names.format(", "), quote(&table.name));
    let mut run = |mut statement: Statement| {
        statement.sql += if select.lock == Lock::None { "" } else { " FOR UPDATE SKIP LOCKED" };
        let mut finish = |row: &mut [Value]| {
            let (row, raw) = row.split_at_mut(columns.len());
            legacy
                .iter()
                .zip(raw)
                .filter(|(_, bytes)| !bytes.is_null())
                .for_each(|(at, bytes)| row[*at] = std::mem::take(bytes));
            for (value, column) in row.iter_mut().zip(&columns) {
                match (&*value, &column.kind) {
                    #[expect(clippy::cast_possible_truncation, reason = "the double was made from this float")]
                    (Value::Real(number), Kind::Float { single: true }) => *value = Value::single(*number as f32),
                    (Value::Text(text), Kind::Instant(_)) if !text.starts_with(b"0000") => {
                        *value = Value::Text([&text[..], b"+00:00"].concat().into())
                    }
                    (Value::Text(bytes), Kind::Blob { .. }) => *value = Value::Blob(bytes.clone()),
                    _ => {}
                }
            }
            sink(row)
        };
        connection.stream(statement, &mut finish).map(|_| ())
    };
    match select.filter {
        Filter::All => run(head.into()),
        Filter::First => run(format!("{head} LIMIT 1").into()),
        Filter::Between(at, low, high) => {
            run(format!("{head} WHERE {} BETWEEN {low} AND {high}", quote(&table.columns[at].name)).into())
        }
        Filter::In(by, tuples) => tuples.chunks(TUPLES_PER_STATEMENT).try_for_each(|tuples| {
            let mut statement = Statement::from(format!("{head} WHERE "));
            let values = tuples.iter().flat_map(|tuple| tuple.iter()).collect_vec();
            push_any(&mut statement, table, by, &values.chunks(by.len()).collect_vec(), false)?;
            run(statement)
        }),
    }
}
