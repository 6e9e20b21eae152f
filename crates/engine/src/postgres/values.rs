//! Reading values. The application's rows come as COPY text, which is exact for every type:
//!
//! | PostgreSQL | travels as | note |
//! |---|---|---|
//! | boolean, smallint, integer, bigint | `Int` | |
//! | real, double precision | `Real` | |
//! | numeric | `Decimal` | with NaN and the infinities |
//! | bytea | `Blob` | |
//! | character(n) | `Text` | without its padding |
//! | timestamp with time zone | `Text` | in UTC, with `+00:00` |
//! | everything else | `Text` | as PostgreSQL prints it |

use std::borrow::Cow;
use std::io::Write as _;
use std::pin::pin;

use anyhow::{Context, Result};
use bytes::BytesMut;
use futures_util::TryStreamExt;
use hubcap_capture::postgres::{only, quote, quote_table};
use hubcap_capture::sql::literal;
use hubcap_model::{Column, Dialect, Kind, Table, Value};
use itertools::Itertools;
use tokio_postgres::types::{Format, FromSql, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{SimpleQueryMessage, Statement};

use super::SQL;
use super::catalogue::kind_of;
use super::connection::Connection;
use super::errors::Classify;
use crate::{Filter, Lock, ReadOnly, Row, RowSink, Select};

fn parse(text: &[u8], kind: &Kind) -> Option<Value> {
    let as_str = || str::from_utf8(text).ok();
    Some(match kind {
        Kind::Bool => (text == b"t").into(),
        Kind::Int { .. } => Value::Int(as_str()?.parse().ok()?),
        Kind::Float { .. } => Value::Real(as_str()?.parse().ok()?),
        Kind::Decimal(_) => Value::decimal(as_str()?)?,
        Kind::Blob { .. } => hex::decode(text.get(2..)?).ok()?.into(),
        Kind::Text { padded: true, .. } => {
            Value::Text(text[..text.iter().rposition(|byte| *byte != b' ').map_or(0, |last| last + 1)].into())
        }
        Kind::Instant(_) if !text.ends_with(b"infinity") => match as_str()?.strip_suffix(" BC") {
            Some(moment) => format!("{moment}+00:00 BC").into(),
            None => Value::Text([text, b"+00:00"].concat().into()),
        },
        _ => Value::Text(text.into()),
    })
}

/// Appends the text that PostgreSQL reads as `value`, which is not NULL.
pub fn print(value: &Value, out: &mut Vec<u8>) {
    // Writing to memory cannot fail.
    let _ = match value {
        Value::Text(text) => out.write_all(text),
        Value::Decimal(digits) => out.write_all(digits.as_bytes()),
        Value::Int(number) => out.write_all(itoa::Buffer::new().format(*number).as_bytes()),
        Value::Blob(bytes) => write!(out, "\\x{}", hex::encode(bytes)),
        Value::Real(_) | Value::Null => write!(out, "{value}"),
    };
}

/// The type to which a value for `column` is cast. A cast to a type with a size would cut the value to it.
pub fn cast_type(column: &Column) -> &str {
    column.unsized_type.as_ref().unwrap_or(&column.native)
}

/// A value in the binary form of `bigint`, `text` or `bytea`.
#[derive(Debug)]
pub struct Parameter<'a>(pub &'a Value);

impl ToSql for Parameter<'_> {
    fn to_sql(&self, wanted: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        match self.0 {
            Value::Null => return Ok(IsNull::Yes),
            Value::Int(number) if *wanted == Type::INT8 => out.extend_from_slice(&number.to_be_bytes()),
            Value::Text(bytes) => out.extend_from_slice(bytes),
            Value::Blob(bytes) if *wanted == Type::BYTEA => out.extend_from_slice(bytes),
            other => {
                let mut text = Vec::new();
                print(other, &mut text);
                out.extend_from_slice(&text);
            }
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// A value of one of the types that our own tables use.
struct Binary(Value);

impl FromSql<'_> for Binary {
    fn from_sql(found: &Type, raw: &[u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Self(match *found {
            Type::BOOL => bool::from_sql(found, raw)?.into(),
            Type::INT2 => Value::Int(i16::from_sql(found, raw)?.into()),
            Type::INT4 => Value::Int(i32::from_sql(found, raw)?.into()),
            Type::INT8 => Value::Int(i64::from_sql(found, raw)?),
            Type::BYTEA => Value::Blob(raw.into()),
            Type::TEXT | Type::VARCHAR | Type::NAME => Value::Text(raw.into()),
            _ => return Err(format!("a column has the unexpected type {found}").into()),
        }))
    }

    fn from_sql_null(_: &Type) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        Ok(Self(Value::Null))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// One round trip, with blobs in binary.
pub fn query_binary(connection: &Connection, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
    let numbered = sql
        .split('?')
        .enumerate()
        .map(|(nth, piece)| if nth == 0 { piece.to_owned() } else { format!("${nth}{piece}") });
    let typed = parameters.iter().map(|value| {
        let declared = match value {
            Value::Null => Type::UNKNOWN,
            Value::Int(_) => Type::INT8,
            Value::Blob(_) => Type::BYTEA,
            _ => Type::TEXT,
        };
        (Parameter(value), declared)
    });
    connection.wait(async {
        let rows = connection.client.query_typed_raw(&numbered.collect::<String>(), typed).await.classify()?;
        let rows: Vec<_> = rows.try_collect().await.classify()?;
        rows.iter().map(|row| (0..row.len()).map(|at| Ok(row.try_get::<_, Binary>(at)?.0)).collect()).collect()
    })
}

/// A statement without parameters may name the user's tables, in which `?` is nothing special, and return any type.
pub fn query(connection: &Connection, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
    if !parameters.is_empty() {
        return query_binary(connection, sql, parameters);
    }
    connection.wait(async {
        let client = &connection.client;
        let (described, messages) =
            futures_util::future::try_join(client.prepare(sql), client.simple_query(sql)).await.classify()?;
        let kinds = kinds_of(&described);
        messages.iter().filter_map(|message| parse_row(message, &kinds)).collect()
    })
}

fn kinds_of(described: &Statement) -> Vec<Kind> {
    let kinds = described.columns().iter().map(|column| kind_of(column.type_().name(), -1));
    kinds.map(|kind| if matches!(kind, Kind::Instant(_)) { Kind::Other } else { kind }).collect()
}

fn parse_row(message: &SimpleQueryMessage, kinds: &[Kind]) -> Option<Result<Row>> {
    let SimpleQueryMessage::Row(row) = message else { return None };
    let value = |(at, kind)| {
        row.get(at)
            .map_or(Some(Value::Null), |text: &str| parse(text.as_bytes(), kind))
            .context("a value is unreadable")
    };
    Some(kinds.iter().enumerate().map(value).collect())
}

/// Text that the server reads as whatever type it expects.
#[derive(Debug)]
struct Typed<'a>(&'a str);

impl ToSql for Typed<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        out.extend_from_slice(self.0.as_bytes());
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

/// Numbers each `?` outside quotes and comments.
fn numbered(sql: &str) -> String {
    const MARKS: [(&str, &str); 5] = [("'", "'"), ("\"", "\""), ("--", "\n"), ("/*", "*/"), ("?", "")];
    let (mut numbered, mut rest, mut count) = (String::new(), sql, 0);
    while let Some((at, (open, close))) = MARKS.iter().filter_map(|mark| Some((rest.find(mark.0)?, *mark))).min() {
        let end =
            rest[at + open.len()..].find(close).map_or(rest.len(), |length| at + open.len() + length + close.len());
        count += usize::from(open == "?");
        numbered += &if open == "?" { format!("{}${count}", &rest[..at]) } else { rest[..end].to_owned() };
        rest = &rest[end..];
    }
    numbered + rest
}

pub fn read_only(connection: &Connection, query: &ReadOnly<'_>, sink: RowSink<'_>) -> Result<Vec<String>> {
    connection.run(&SQL.fill("begin_read_only", &[("millis", &query.limit.as_millis().to_string())]))?;
    let client = &connection.client;
    connection.wait(async {
        // `?` is an operator too, so a query that stands as it is has no such placeholders.
        client.batch_execute("SAVEPOINT rpl_query").await.classify()?;
        let (sql, described) = match client.prepare(query.sql).await {
            Ok(described) => (query.sql.to_owned(), described),
            Err(_) => {
                client.batch_execute("ROLLBACK TO rpl_query").await.classify()?;
                (numbered(query.sql), client.prepare(&numbered(query.sql)).await.classify()?)
            }
        };
        query.check(described.params().len(), !described.columns().is_empty())?;
        let arguments = query.arguments.iter().map(|text| Typed(text));
        client.execute_raw(&SQL.fill("declare", &[("query", &sql)]), arguments).await.classify()?;
        let (kinds, mut messages) =
            (kinds_of(&described), pin!(client.simple_query_raw("FETCH ALL FROM rpl_result").await.classify()?));
        while let Some(message) = messages.try_next().await.classify()? {
            parse_row(&message, &kinds).map_or(Ok(()), |row| sink(&mut row?))?;
        }
        Ok(described.columns().iter().map(|column| column.name().to_owned()).collect())
    })
}

pub fn select(connection: &Connection, select: &Select<'_>, sink: RowSink<'_>) -> Result<()> {
    let lock = match select.lock {
        Lock::None => "",
        Lock::Update => " FOR NO KEY UPDATE SKIP LOCKED",
        Lock::Delete => " FOR UPDATE SKIP LOCKED",
    };
    let from = format!("{}{}{}{lock}", only(select.table), quote_table(select.table), condition(select));
    copy_out(connection, select.table, select.columns, |columns| format!("SELECT {columns} FROM {from}"), sink)
}

/// `statement` is given the list of columns that it must return.
pub fn copy_out(
    connection: &Connection,
    table: &Table,
    columns: &[usize],
    statement: impl FnOnce(String) -> String,
    sink: RowSink<'_>,
) -> Result<()> {
    let columns = columns.iter().map(|at| &table.columns[*at]).collect_vec();
    let mut names = columns.iter().map(|column| match column.kind {
        Kind::Instant(_) => format!("{} AT TIME ZONE 'UTC'", quote(&column.name)),
        _ => quote(&column.name),
    });
    let sql = format!("COPY ({}) TO STDOUT", statement(names.join(", ")));
    let mut row = vec![Value::Null; columns.len()];
    connection.wait(async {
        // The server sends one message for each row.
        let mut lines = pin!(connection.client.copy_out(&sql).await.classify()?);
        while let Some(line) = lines.try_next().await.classify()? {
            let fields = line[..line.len() - 1].split(|byte| *byte == b'\t');
            for ((value, column), field) in row.iter_mut().zip(&columns).zip(fields) {
                let parsed = if field == b"\\N" { Some(Value::Null) } else { parse(&unescape(field), &column.kind) };
                *value = parsed
                    .with_context(|| format!("{}.{} has changed its type; run this again", table.name, column.name))?;
            }
            sink(&mut row)?;
        }
        Ok(())
    })
}

/// `arrays` side by side, as the table `v (c0, c1, …)`.
///
/// The planner overrates the cost of many index lookups, and would read a whole table for each chunk. With `is_seek` it
/// is not shown how long the arrays are, and takes them for short.
pub fn unnest(arrays: impl ExactSizeIterator<Item = String>, is_seek: bool) -> String {
    let names = (0..arrays.len()).map(|nth| format!("c{nth}")).join(", ");
    let arrays = arrays.map(|array| if is_seek { format!("(SELECT {array})") } else { array });
    format!("unnest({}) v ({names})", arrays.format(", "))
}

/// COPY takes no parameters, so the tuples are one literal array for each column.
fn condition(select: &Select<'_>) -> String {
    let column = |at: usize| &select.table.columns[at];
    match select.filter {
        Filter::All => String::new(),
        Filter::First => " LIMIT 1".to_owned(),
        Filter::Between(at, low, high) => format!(" WHERE {} BETWEEN {low} AND {high}", quote(&column(at).name)),
        Filter::In([at], tuples) if !select.may_be_refused() => {
            format!(
                " WHERE {} = ANY ('{{{}}}'::bigint[])",
                quote(&column(*at).name),
                tuples.iter().map(|tuple| &tuple[0]).format(",")
            )
        }
        Filter::In(columns, tuples) => {
            let is_possible = |value: &Value| !matches!(value, Value::Text(text) if text.contains(&0));
            let tuples = tuples.iter().filter(|tuple| tuple.iter().all(is_possible)).collect_vec();
            let element = |value: &Value| {
                let mut text = Vec::new();
                print(value, &mut text);
                format!("\"{}\"", String::from_utf8_lossy(&text).replace('\\', "\\\\").replace('"', "\\\""))
            };
            let array = |nth: usize| format!("{{{}}}", tuples.iter().map(|tuple| element(&tuple[nth])).format(","));
            format!(
                " WHERE ({}) IN (SELECT {} FROM {})",
                columns.iter().map(|at| quote(&column(*at).name)).format(", "),
                columns
                    .iter()
                    .enumerate()
                    .map(|(nth, at)| format!("v.c{nth}::{}", cast_type(column(*at))))
                    .format(", "),
                unnest(
                    (0..columns.len()).map(|nth| format!("{}::text[]", literal(Dialect::Postgres, &array(nth).into()))),
                    select.table.is_indexed_by(columns)
                ),
            )
        }
    }
}

fn unescape(field: &[u8]) -> Cow<'_, [u8]> {
    if !field.contains(&b'\\') {
        return Cow::Borrowed(field);
    }
    let (mut unescaped, mut rest) = (Vec::with_capacity(field.len()), field);
    while let Some(at) = memchr::memchr(b'\\', rest).filter(|at| at + 1 < rest.len()) {
        let mark = rest[at + 1];
        unescaped.extend_from_slice(&rest[..at]);
        unescaped.push(b"btnvfr".iter().zip(8..).find(|(known, _)| **known == mark).map_or(mark, |(_, byte)| byte));
        rest = &rest[at + 2..];
    }
    unescaped.extend_from_slice(rest);
    Cow::Owned(unescaped)
}
