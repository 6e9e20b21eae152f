//! Between a field's bytes and its value. For a memo, the bytes are its content.
//!
//! | field | travels as | blank is |
//! |---|---|---|
//! | Character | text, less the blanks that pad it | `''` |
//! | Varchar, Memo | text, whole | `''` |
//! | those three when binary; Varbinary, Blob | bytes, whole | |
//! | Numeric, Float, Currency | an integer or an exact decimal | NULL, but Currency is 0 |
//! | Integer, Double | an integer, a float | 0 |
//! | Date, DateTime, Logical | ISO 8601 text to the millisecond; 0 or 1 | NULL |

use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bigdecimal::{BigDecimal, ToPrimitive};
use chrono::{Datelike, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};
use hubcap_model::Value;

use crate::disk::array;
use crate::{CodePage, Field, FieldType};

/// The Julian day before 1 January of the year 1.
const JULIAN_OFFSET: i32 = 1_721_425;

fn unpadded(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|byte| !matches!(byte, b' ' | 0)).map_or(0, |last| last + 1)]
}

pub fn julian_day(date: NaiveDate) -> i32 {
    date.num_days_from_ce() + JULIAN_OFFSET
}

pub fn date(bytes: &[u8]) -> Result<Option<NaiveDate>> {
    if bytes.iter().all(|byte| matches!(byte, b' ' | b'0' | 0)) {
        return Ok(None);
    }
    let part = |range: std::ops::Range<usize>| str::from_utf8(&bytes[range]).ok()?.trim().parse::<u16>().ok();
    let date = || NaiveDate::from_ymd_opt(part(0..4)?.into(), part(4..6)?.into(), part(6..8)?.into());
    date().with_context(|| format!("'{}' is no date", bytes.escape_ascii())).map(Some)
}

fn number(bytes: &[u8]) -> Result<Value> {
    let text = String::from_utf8_lossy(bytes);
    let text = text.trim_matches([' ', '\0']);
    if matches!(text, "" | ".") {
        return Ok(Value::Null);
    }
    // What overflows its field is stored as asterisks, or with an exponent.
    let spelled = || {
        let number = BigDecimal::from_str(text).ok().filter(|number| number.fractional_digit_count().abs() < 400)?;
        Value::decimal(&number.to_plain_string())
    };
    let value = text.parse().map(Value::Int).ok().or_else(spelled);
    value.with_context(|| format!("'{}' is no number", text.escape_default()))
}

impl Field {
    pub fn decode(&self, bytes: Option<&[u8]>, page: CodePage) -> Result<Value> {
        let Some(bytes) = bytes else { return Ok(Value::Null) };
        Ok(match self.field_type {
            FieldType::General => Value::Null,
            _ if self.is_binary => bytes.to_vec().into(),
            FieldType::Character => page.decode(unpadded(bytes))?.as_ref().into(),
            FieldType::Varchar | FieldType::Memo => page.decode(bytes)?.as_ref().into(),
            FieldType::Numeric => number(bytes)?,
            FieldType::Integer => Value::Int(i32::from_le_bytes(array(bytes, 0)).into()),
            FieldType::Double => {
                let number = f64::from_le_bytes(array(bytes, 0));
                ensure!(!number.is_nan(), "it is not a number");
                Value::Real(number)
            }
            FieldType::Currency => {
                Value::Decimal(BigDecimal::new(i64::from_le_bytes(array(bytes, 0)).into(), 4).to_plain_string().into())
            }
            FieldType::Date => date(bytes)?.map(|date| date.to_string()).into(),
            FieldType::DateTime if unpadded(&bytes[..4]).is_empty() => Value::Null,
            FieldType::DateTime => {
                let [day, millis] = [0, 4].map(|at| i32::from_le_bytes(array(bytes, at)));
                let date = NaiveDate::from_num_days_from_ce_opt(day.saturating_sub(JULIAN_OFFSET));
                let date = date.filter(|date| (1..=9999).contains(&date.year()) && (0..=86_400_000).contains(&millis));
                let moment =
                    NaiveDateTime::from(date.context("it is no time")?) + TimeDelta::milliseconds(millis.into());
                moment.format("%F %T%.3f").to_string().trim_end_matches('0').trim_end_matches('.').into()
            }
            FieldType::Logical => match bytes[0].to_ascii_uppercase() {
                b'T' | b'Y' | b'1' => true.into(),
                b'F' | b'N' | b'0' => false.into(),
                b' ' | b'?' | 0 => Value::Null,
                other => bail!("'{}' is neither true nor false", other.escape_ascii()),
            },
        })
    }

    /// Fails, saying why, unless the field holds `value` without loss.
    pub fn encode(&self, value: &Value, page: CodePage) -> Result<Option<Vec<u8>>> {
        let fitted = self.column.fit(value).map_err(|misfit| anyhow!("{misfit}"))?;
        let value = fitted.as_ref().unwrap_or(value);
        let misfit = |why: &str| anyhow!("{value} {why} for field {} {}", self.name(), self.column.native);
        let out_of_range = || misfit("is out of range");
        let bytes = match (self.field_type, value) {
            (_, Value::Null) if self.null_bit.is_some() => return Ok(None),
            (FieldType::DateTime, Value::Null) => vec![0; self.length],
            (_, Value::Null) => vec![b' '; self.length],
            (FieldType::Character, Value::Blob(bytes)) if (1..self.length).contains(&bytes.len()) => {
                return Err(misfit("would be padded"));
            }
            (_, Value::Blob(bytes)) => bytes.to_vec(),
            (FieldType::Character, Value::Text(bytes)) if bytes.trim_ascii_end().ends_with(&[0]) => {
                return Err(misfit("ends in a NUL, which is padding"));
            }
            (FieldType::Character | FieldType::Varchar | FieldType::Memo, _) => {
                let encoded = value.as_str().and_then(|text| page.encode(text));
                encoded.ok_or_else(|| misfit("has a character that is not in the code page"))?
            }
            (FieldType::Integer, Value::Int(number)) => i32::try_from(*number)?.to_le_bytes().into(),
            (FieldType::Double, Value::Real(number)) => number.to_le_bytes().into(),
            (FieldType::Logical, _) => vec![if *value == Value::Int(1) { b'T' } else { b'F' }],
            (FieldType::Numeric, _) => {
                let digits = value.to_decimal().ok_or_else(out_of_range)?.with_scale(self.decimals.into());
                format!(
                    "{:>1$}",
                    squeezed(digits.to_plain_string(), self.length).ok_or_else(out_of_range)?,
                    self.length
                )
                .into()
            }
            (FieldType::Currency, _) => {
                let units = value.to_decimal().and_then(|amount| (amount * BigDecimal::from(10_000)).to_i64());
                units.ok_or_else(out_of_range)?.to_le_bytes().into()
            }
            _ => {
                let parsed = NaiveDate::parse_and_remainder(value.as_str().unwrap_or_default(), "%F").ok();
                let (date, time) =
                    parsed.filter(|(date, _)| (1..=9999).contains(&date.year())).ok_or_else(out_of_range)?;
                if self.field_type == FieldType::Date {
                    ensure!(time.is_empty(), out_of_range());
                    date.format("%Y%m%d").to_string().into()
                } else {
                    let time = NaiveTime::parse_from_str(time, " %T%.f").map_err(|_| out_of_range())?;
                    [julian_day(date), (time - NaiveTime::MIN).num_milliseconds().try_into()?]
                        .map(i32::to_le_bytes)
                        .concat()
                }
            }
        };
        ensure!(self.field_type == FieldType::Memo || bytes.len() <= self.length, misfit("is too long"));
        Ok(Some(bytes))
    }

    /// Whether writing `value` would leave the field reading as `current`.
    pub fn already_holds(&self, current: &Value, value: &Value, page: CodePage) -> bool {
        let again = |value| self.decode(self.encode(value, page)?.as_deref(), page);
        current == value || again(value).is_ok_and(|value| again(current).is_ok_and(|current| current == value))
    }
}

/// Drops zeros that say nothing, until `digits` fit.
fn squeezed(mut digits: String, width: usize) -> Option<String> {
    if let (true, Some(at)) = (digits.len() > width, ["0.", "-0."].iter().position(|start| digits.starts_with(start))) {
        digits.remove(at);
    }
    while digits.len() > width && digits.contains('.') && digits.ends_with(['0', '.']) {
        digits.pop();
    }
    (digits.len() <= width).then_some(digits)
}
