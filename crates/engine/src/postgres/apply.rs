//! Writing rows in bulk: COPY for inserts, and a join with arrays for the rest.

use std::pin::pin;

use anyhow::Result;
use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};
use hubcap_capture::postgres::{only, quote, quote_table};
use hubcap_capture::sql::column_list;
use hubcap_model::{Dialect, Kind, Value};
use itertools::Itertools;
use tokio_postgres::types::Type;

use super::connection::Connection;
use super::errors::Classify;
use super::values::{Parameter, cast_type, print, unnest};
use crate::{Verb, Write};

/// The server takes in one piece while the next is made.
const PIECE_BYTES: usize = 64 << 10;
const BULK_ROWS: usize = 4000;

pub fn write(connection: &Connection, writes: &[Write<'_>]) -> Result<usize> {
    if let [write @ Write { verb: Verb::Insert, .. }] = writes {
        return copy(connection, write);
    }
    let mut arrays = Vec::new();
    let mut statements = writes.iter().map(|write| statement(write, &mut arrays)).collect_vec();
    // Foreign keys are checked at the end of a statement, so rows that refer to each other go in one.
    let last = statements.pop().unwrap_or_default();
    let earlier = statements.iter().enumerate().map(|(nth, sql)| format!("w{nth} AS ({sql})")).join(", ");
    let sql = if earlier.is_empty() { last } else { format!("WITH {earlier} {last}") };
    connection.wait(async {
        let mut rows = pin!(connection.client.query_typed_raw(&sql, arrays).await.classify()?);
        while rows.try_next().await.classify()?.is_some() {}
        Ok(rows.rows_affected().unwrap_or(0).try_into()?)
    })
}

fn copy(connection: &Connection, write: &Write<'_>) -> Result<usize> {
    let columns = column_list(Dialect::Postgres, write.table, write.key.iter().chain(write.columns).copied(), "");
    let sql = format!("COPY {} ({columns}) FROM STDIN", quote_table(write.table));
    connection.wait(async {
        let mut sink = pin!(connection.client.copy_in::<_, Bytes>(&sql).await.classify()?);
        let mut piece = Vec::with_capacity(PIECE_BYTES * 2);
        for row in write.rows() {
            for value in row {
                copy_field(value, &mut piece);
                piece.push(b'\t');
            }
            piece.pop();
            piece.push(b'\n');
            if piece.len() >= PIECE_BYTES {
                sink.send(std::mem::replace(&mut piece, Vec::with_capacity(PIECE_BYTES * 2)).into())
                    .await
                    .classify()?;
                tokio::task::yield_now().await;
            }
        }
        sink.send(piece.into()).await.classify()?;
        Ok(sink.finish().await.classify()?.try_into()?)
    })
}

fn copy_field(value: &Value, out: &mut Vec<u8>) {
    if value.is_null() {
        return out.extend(b"\\N");
    }
    let start = out.len();
    if matches!(value, Value::Blob(_)) {
        out.push(b'\\');
    }
    print(value, out);
    if matches!(value, Value::Text(text) if text.iter().fold(false, |found, byte| found | (*byte == b'\\') | (*byte < b' ')))
    {
        for byte in out.split_off(start) {
            match byte {
                b'\\' => out.extend(b"\\\\"),
                0..b' ' => out.extend(format!("\\{byte:03o}").bytes()),
                _ => out.push(byte),
            }
        }
    }
}

/// Adds an array for each of the write's columns to `arrays`.
fn statement<'a>(write: &Write<'a>, arrays: &mut Vec<(Vec<Parameter<'a>>, Type)>) -> String {
    let (table, first) = (write.table, arrays.len() + 1);
    let columns = write.key.iter().chain(write.columns).map(|at| &table.columns[*at]).collect_vec();
    let values_of = |nth: usize| write.values.iter().copied().skip(nth).step_by(columns.len());
    let mut values = Vec::new();
    for (nth, column) in columns.iter().enumerate() {
        let is_whole = column.kind.int_range().is_some()
            && values_of(nth).all(|value| matches!(value, Value::Int(_) | Value::Null));
        let (array, cast) = match column.kind {
            _ if is_whole => (Type::INT8_ARRAY, String::new()),
            Kind::Blob { .. } => (Type::BYTEA_ARRAY, String::new()),
            _ => (Type::TEXT_ARRAY, format!("::{}", cast_type(column))),
        };
        arrays.push((values_of(nth).map(Parameter).collect(), array));
        values.push(format!("v.c{nth}{cast}"));
    }
    let bounds = |nth: usize| match values_of(nth).map(Value::as_int).minmax().into_option() {
        Some((Some(low), Some(high))) if columns[nth].kind.int_range().is_some() => Some((low, high)),
        _ => None,
    };
    let count = write.rows().len();
    let dense = bounds(0).filter(|(low, high)| write.key.len() == 1 && high.abs_diff(*low) < 4 * count as u64);
    let is_seek = write.verb != Verb::Insert && dense.is_none() && table.is_indexed_by(write.key);
    let source = unnest((first..first + columns.len()).map(|nth| format!("${nth}")), is_seek);
    let names = columns.iter().map(|column| quote(&column.name)).collect_vec();
    let exactly_key = (0..write.key.len()).map(|nth| {
        let (name, equal) = (&names[nth], format!("t.{} = {}", names[nth], values[nth]));
        match (&columns[nth].kind, dense) {
            (Kind::Text { padded: false, .. }, _) => format!("{equal} AND t.{name}::text COLLATE \"C\" = v.c{nth}"),
            // The bounds keep a hash join from reading the whole table.
            (_, Some((low, high))) => format!("{equal} AND t.{name} BETWEEN {low} AND {high}"),
            _ => equal,
        }
    });
    let (target, exactly_key) = (format!("{}{} t", only(table), quote_table(table)), exactly_key.format(" AND "));
    match write.verb {
        Verb::Insert => {
            format!(
                "INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM {source}",
                quote_table(table),
                names.join(", "),
                values.join(", ")
            )
        }
        Verb::Update => {
            let set = names.iter().zip(&values).skip(write.key.len()).map(|(name, value)| format!("{name} = {value}"));
            let kept = restated(write).into_iter().map(|at| format!("{0} = t.{0}", quote(&table.columns[at].name)));
            format!("UPDATE {target} SET {} FROM {source} WHERE {exactly_key}", set.chain(kept).format(", "))
        }
        Verb::Delete => format!("DELETE FROM {target} USING {source} WHERE {exactly_key}"),
    }
}

/// Indexed columns to assign their own values. Before it splits a page of an index that an UPDATE does not name, the
/// server searches it for dead rows. In a bulk update it finds none, and that doubles the time. Naming a column would
/// fire the application's `UPDATE OF` triggers, so this is only for tables that have none.
fn restated(write: &Write<'_>) -> Vec<usize> {
    let table = write.table;
    if write.rows().len() < BULK_ROWS || !table.triggers.is_empty() {
        return Vec::new();
    }
    let is_assignable = |at: &usize| !(table.columns[*at].generated || table.columns[*at].auto_numbered);
    let unnamed =
        table.indexes.iter().filter(|index| !index.unique && index.columns().all(|at| !write.columns.contains(&at)));
    unnamed.filter_map(|index| index.columns().find(is_assignable)).unique().collect()
}
