//! Rows on the wire. Each goes with a description of its fields in BLR, and starts with a bit for each NULL.

use anyhow::{Context, Result, bail};
use chrono::{Days, NaiveDate};
use hubcap_model::Value;

use super::link::{self, Link};

const VARYING: u8 = 38;
const OCTETS: u8 = 1;
const UTF8: u8 = 4;
/// What is asked of a prepared statement: the columns, and each one's type, subtype, scale and length.
pub const DESCRIBE: [u8; 7] = [4, 7, 11, 12, 13, 14, 8];
/// Day 0.
const EPOCH: NaiveDate = NaiveDate::from_ymd_opt(1858, 11, 17).expect("it is a date");

#[derive(Clone, Copy)]
pub enum Field {
    /// With its scale, which is the negated number of decimals.
    Integer(i8),
    Float,
    Double,
    Bool,
    Date,
    Time,
    Timestamp,
    Text {
        charset: u8,
        bytes: u16,
        is_padded: bool,
    },
    Blob {
        is_text: bool,
    },
}

/// Reads the answer to [`DESCRIBE`].
pub fn fields(description: &[u8]) -> Result<Vec<Field>> {
    let numbers = link::items(description, &[4, 8]).filter(|(tag, _)| (11..=14).contains(tag));
    let numbers: Vec<_> = numbers.map(|(_, bytes)| link::number(bytes)).collect();
    let field = |described: &[i32]| {
        let (kind, charset) = (described[0] & !1, described[1].to_le_bytes()[0]);
        Ok(match kind {
            496 | 500 | 580 => Field::Integer(described[2].try_into()?),
            482 => Field::Float,
            480 => Field::Double,
            32764 => Field::Bool,
            570 => Field::Date,
            560 => Field::Time,
            510 => Field::Timestamp,
            448 | 452 => Field::Text { charset, bytes: described[3].try_into()?, is_padded: kind == 452 },
            520 => Field::Blob { is_text: described[1] == 1 },
            _ => bail!("a column has the type {kind}, which hubcap cannot read"),
        })
    };
    numbers.chunks_exact(4).map(field).collect()
}

/// What is asked of a user's statement: its kind, the number of its parameters, and each column's name.
pub const OUTLINE: [u8; 8] = [21, 5, 7, 8, 4, 7, 19, 8];

pub struct Outline {
    pub is_query: bool,
    pub parameters: usize,
    pub columns: Vec<String>,
}

pub fn outline(description: &[u8]) -> Outline {
    let first = |wanted| {
        link::items(description, &[4, 5, 8]).find(|(tag, _)| *tag == wanted).map_or(0, |(_, bytes)| link::number(bytes))
    };
    let names = link::items(description, &[4, 5, 8]).filter(|(tag, _)| *tag == 19);
    let columns = names.map(|(_, name)| hubcap_capture::sql::swap_case(&String::from_utf8_lossy(name))).collect();
    Outline { is_query: first(21) == 1, parameters: first(7).try_into().unwrap_or(0), columns }
}

fn describe(types: impl ExactSizeIterator<Item = Field>) -> Vec<u8> {
    let mut blr = [&[5, 2, 4, 0], &(types.len() * 2).to_le_bytes()[..2]].concat();
    for field in types {
        match field {
            Field::Integer(scale) => blr.extend([16, scale.cast_unsigned()]),
            Field::Float => blr.push(10),
            Field::Double => blr.push(27),
            Field::Bool => blr.push(23),
            Field::Date => blr.push(12),
            Field::Time => blr.push(13),
            Field::Timestamp => blr.push(35),
            Field::Text { charset, bytes, .. } => {
                blr.extend([VARYING, charset, 0].into_iter().chain(bytes.to_le_bytes()))
            }
            Field::Blob { .. } => blr.extend([9, 0]),
        }
        // Each field is followed by its NULL flag.
        blr.extend([7, 0]);
    }
    blr.extend([255, 76]);
    blr
}

pub fn put_description(link: &mut Link, fields: &[Field]) {
    link.put_sized(&describe(fields.iter().copied()));
}

/// `stored` gives the id of each value that has been sent as a blob. The server converts to the statement's types.
pub fn put_parameters(link: &mut Link, values: &[&Value], stored: impl Fn(usize) -> Option<[u8; 8]>) {
    if values.is_empty() {
        link.put(&[0, 0, 0]);
        return;
    }
    let mut message = vec![0; values.len().div_ceil(32) * 4];
    let blr = describe(values.iter().enumerate().map(|(at, value)| {
        let mut text = |bytes: &[u8], charset| {
            if let Some(id) = stored(at) {
                message.extend(id);
                return Field::Blob { is_text: charset == UTF8 };
            }
            link::put_sized(&mut message, bytes);
            Field::Text { charset, bytes: bytes.len().max(1).try_into().unwrap_or(u16::MAX), is_padded: false }
        };
        let (bytes, field) = match value {
            Value::Text(bytes) => return text(bytes, UTF8),
            Value::Blob(bytes) => return text(bytes, OCTETS),
            Value::Decimal(digits) => match scaled(digits) {
                Some((number, scale)) => (number.to_be_bytes(), Field::Integer(scale)),
                None => return text(digits.as_bytes(), UTF8),
            },
            Value::Int(number) => (number.to_be_bytes(), Field::Integer(0)),
            Value::Real(number) => (number.to_be_bytes(), Field::Double),
            Value::Null => {
                message[at / 8] |= 1 << (at % 8);
                return Field::Text { charset: 0, bytes: 1, is_padded: false };
            }
        };
        message.extend(bytes);
        field
    }));
    link.put_sized(&blr).put(&[0, 1]).put_padded(&message);
}

fn scaled(digits: &str) -> Option<(i64, i8)> {
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    Some(([whole, fraction].concat().parse().ok()?, -i8::try_from(fraction.len()).ok()?))
}

/// Appends the row to `values`. A blob comes as its id.
pub fn read_row(link: &mut Link, fields: &[Field], values: &mut Vec<Value>) -> Result<()> {
    let nulls = link.padded(fields.len().div_ceil(8))?;
    for (at, field) in fields.iter().enumerate() {
        values.push(match *field {
            _ if nulls[at / 8] & (1 << (at % 8)) != 0 => Value::Null,
            Field::Integer(0) => Value::Int(i64::from_be_bytes(link.array()?)),
            Field::Integer(scale) => decimal(i64::from_be_bytes(link.array()?), scale.unsigned_abs().into()),
            Field::Float => Value::single(f32::from_be_bytes(link.array()?)),
            Field::Double => Value::Real(f64::from_be_bytes(link.array()?)),
            Field::Bool => (link.word()? != 0).into(),
            Field::Date => date(link.word()?)?.into(),
            Field::Time => time(link.word()?).into(),
            Field::Timestamp => format!("{} {}", date(link.word()?)?, time(link.word()?)).into(),
            Field::Text { charset: OCTETS, .. } => link.sized()?.into(),
            Field::Text { is_padded, .. } => {
                let mut bytes = link.sized()?;
                while bytes.pop_if(|last| is_padded && *last == b' ').is_some() {}
                Value::Text(bytes.into())
            }
            Field::Blob { .. } => Value::Int(i64::from_be_bytes(link.array()?)),
        });
    }
    Ok(())
}

fn decimal(number: i64, decimals: usize) -> Value {
    let digits = format!("{:01$}", number.unsigned_abs(), decimals + 1);
    let (whole, fraction) = digits.split_at(digits.len() - decimals);
    Value::Decimal([if number < 0 { "-" } else { "" }, whole, ".", fraction].concat().into())
}

fn date(word: u32) -> Result<String> {
    let days = Days::new(word.cast_signed().unsigned_abs().into());
    let date = if word.cast_signed() < 0 { EPOCH.checked_sub_days(days) } else { EPOCH.checked_add_days(days) };
    Ok(date.context("a stored date is damaged; run gfix")?.to_string())
}

/// From ten-thousandths of a second.
fn time(ticks: u32) -> String {
    let seconds = ticks / 10_000;
    let text = format!("{:02}:{:02}:{:02}.{:04}", seconds / 3600, seconds / 60 % 60, seconds % 60, ticks % 10_000);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}
