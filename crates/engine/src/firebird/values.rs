//! Reading the application's values, and passing them as parameters.
//!
//! | Firebird | travels as | note |
//! |---|---|---|
//! | integers, BOOLEAN, NUMERIC without decimals | `Int` | |
//! | NUMERIC, DECIMAL | `Decimal` | every digit that its storage holds, which is more than its declared precision |
//! | FLOAT, DOUBLE PRECISION | `Real` | |
//! | OCTETS, binary blobs | `Blob` | |
//! | CHAR | `Text` | without its padding |
//! | dates and times | `Text` | to a ten-thousandth of a second |
//! | VARCHAR, text blobs | `Text` | in UTF-8, whatever the column's character set |
//! | arrays | | refused |

use std::borrow::Cow;
use std::rc::Rc;

use anyhow::Result;
use hubcap_capture::firebird::{declare, quote};
use hubcap_model::{Column, Key, Kind, Table, Value};
use itertools::Itertools;

use super::Firebird;
use super::charsets::Charset;
use crate::{ErrorKind, Filter, Lock, Row, RowSink, Select};

/// Few sizes of list mean few statements to prepare.
const LIST_SIZES: [usize; 3] = [1, 16, 128];

/// How a column's values cross the link.
pub struct Carrier<'a> {
    pub column: &'a Column,
    raw: Option<Rc<Charset>>,
}

impl Carrier<'_> {
    /// The type of a parameter for the column. Nothing is cut to fit it.
    pub fn parameter_type(&self) -> String {
        match (&self.column.kind, &self.raw) {
            (Kind::Text { max_chars: Some(max), .. }, Some(_)) => format!("VARCHAR({max}) CHARACTER SET OCTETS"),
            (Kind::Text { .. }, Some(_)) | (Kind::Blob { max_bytes: None, .. }, _) => "BLOB SUB_TYPE 0".to_owned(),
            (Kind::Bool, _) => "SMALLINT".to_owned(),
            (Kind::Decimal(None), _) => "VARCHAR(24)".to_owned(),
            _ => declare(self.column),
        }
    }

    /// `parameter`, of that type, as a value for the column.
    pub fn value_of(&self, parameter: &str) -> String {
        match (&self.column.kind, &self.raw) {
            (Kind::Bool, _) => format!("({parameter} <> 0)"),
            (_, Some(_)) => format!("CAST({parameter} AS {})", declare(self.column)),
            _ => parameter.to_owned(),
        }
    }

    pub fn encode<'v>(&self, value: &'v Value) -> Result<Cow<'v, Value>> {
        Ok(match (value, &self.raw, &self.column.kind) {
            (Value::Text(_), Some(charset), _) => {
                Cow::Owned(charset.encode(value.as_str().unwrap_or_default(), self.column)?)
            }
            (Value::Real(number), _, Kind::Float { single: true }) => {
                Cow::Owned(Value::Real(Value::as_single(*number).into()))
            }
            _ => Cow::Borrowed(value),
        })
    }

    fn selected(&self) -> String {
        let name = quote(&self.column.name);
        if self.raw.is_some() { format!("CAST({name} AS {})", self.parameter_type()) } else { name }
    }

    fn decode(&self, value: &mut Value) {
        if let (Value::Blob(bytes), Some(charset)) = (&*value, &self.raw) {
            let is_padded = matches!(self.column.kind, Kind::Text { padded: true, .. });
            let padding = bytes.iter().rev().take_while(|byte| is_padded && **byte == b' ').count();
            *value = charset.decode(&bytes[..bytes.len() - padding]);
        }
    }
}

impl Firebird {
    pub(super) fn carriers<'a>(&mut self, table: &'a Table, columns: &[usize]) -> Result<Vec<Carrier<'a>>> {
        let carrier = |at: &usize| {
            let column = &table.columns[*at];
            Ok(Carrier { column, raw: self.charsets.of(&mut self.connection, column)? })
        };
        columns.iter().map(carrier).collect()
    }

    pub(super) fn read(&mut self, select: &Select<'_>, sink: RowSink<'_>) -> Result<()> {
        let (table, carriers) = (select.table, self.carriers(select.table, select.columns)?);
        let head =
            format!("SELECT {} FROM {}", carriers.iter().map(Carrier::selected).format(", "), quote(&table.name));
        let mut sink = |row: &mut [Value]| {
            carriers.iter().zip(&mut *row).for_each(|(carrier, value)| carrier.decode(value));
            sink(row)
        };
        match select.filter {
            Filter::All => self.connection.select(&head, &[], &mut sink),
            Filter::First => self.connection.select(&format!("{head} ROWS 1"), &[], &mut sink),
            Filter::Between(at, low, high) if select.lock == Lock::None => {
                let sql = format!(
                    "{head} WHERE {} BETWEEN CAST(? AS BIGINT) AND CAST(? AS BIGINT)",
                    quote(&table.columns[at].name)
                );
                self.connection.select(&sql, &[&low.into(), &high.into()], &mut sink)
            }
            Filter::Between(at, low, high) => {
                let keys = (low..=high).map(Key::from).collect_vec();
                self.read_listed(&head, select, &[at], &keys.iter().collect_vec(), &mut sink)
            }
            Filter::In(by, tuples) => self.read_listed(&head, select, by, tuples, &mut sink),
        }
    }

    fn read_listed(
        &mut self,
        head: &str,
        select: &Select<'_>,
        by: &[usize],
        tuples: &[&Key],
        sink: RowSink<'_>,
    ) -> Result<()> {
        let carriers = self.carriers(select.table, by)?;
        let equal = |carrier: &Carrier<'_>| {
            format!(
                "{} = {}",
                quote(&carrier.column.name),
                carrier.value_of(&format!("CAST(? AS {})", carrier.parameter_type()))
            )
        };
        let one = format!("({})", carriers.iter().map(equal).format(" AND "));
        // A statement's parameters take at most 64 KB, at four bytes a character.
        let bytes = carriers.iter().map(|carrier| declared_bytes(carrier.column)).sum::<usize>();
        let most = LIST_SIZES.into_iter().rfind(|size| size * bytes <= MESSAGE_BYTES).unwrap_or(1);
        let mut lists = tuples.chunks(most).rev().collect_vec();
        while let Some(list) = lists.pop() {
            let size = LIST_SIZES.into_iter().find(|size| *size >= list.len()).unwrap_or(most);
            let padded = list.iter().cycle().take(size).flat_map(|tuple| carriers.iter().zip(tuple.iter()));
            let values: Vec<_> = padded.map(|(carrier, value)| carrier.encode(value)).try_collect()?;
            let values = values.iter().map(|value| &**value).collect_vec();
            let sql = format!("{head} WHERE {}", vec![one.as_str(); size].join(" OR "));
            if select.lock == Lock::None {
                self.connection.select(&sql, &values, sink)?;
                continue;
            }
            // There is no SKIP LOCKED, so a list that meets a lock is tried row by row.
            let mut rows = Vec::<Row>::new();
            let mut keep = |row: &mut [Value]| {
                rows.push(row.iter_mut().map(std::mem::take).collect());
                Ok(())
            };
            match self.connection.select(&format!("{sql} WITH LOCK"), &values, &mut keep) {
                Ok(()) => rows.iter_mut().try_for_each(|row| sink(row))?,
                Err(error) if ErrorKind::of(&error) != ErrorKind::Busy => return Err(error),
                Err(_) => lists.extend(list.chunks(1).filter(|_| list.len() > 1)),
            }
        }
        Ok(())
    }
}

pub const MESSAGE_BYTES: usize = 60_000;

/// What a parameter for `column` takes in a statement's message.
pub fn declared_bytes(column: &Column) -> usize {
    match column.kind {
        Kind::Text { max_chars: Some(max), .. } => 4 * max as usize + 8,
        Kind::Blob { max_bytes: Some(max), .. } => max as usize + 8,
        _ => 16,
    }
}
