//! Whether a column holds a value without loss. Servers round, cut and pad in silence, so this is decided here.

use std::fmt;

use bigdecimal::{BigDecimal, ToPrimitive};

use crate::ColumnDefault;
use crate::{Affinity, Column, Kind, Value, temporal};

#[derive(Clone, Debug, PartialEq)]
pub struct Misfit(String);

impl fmt::Display for Misfit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// `None` leaves the value as it is.
type Fitted = Result<Option<Value>, &'static str>;

const NOT_A_NUMBER: &str = "is not a number";
const TOO_PRECISE: &str = "has more digits than the column keeps";
const TOO_LONG: &str = "is too long";

impl Column {
    /// The value as this column takes it, or `None` if it takes it as it is.
    pub fn fit(&self, value: &Value) -> Result<Option<Value>, Misfit> {
        let fitted = match (value, self.affinity) {
            (Value::Null, _) if self.nullable => Ok(None),
            // An auto-numbered or timestamp column would put a value of its own in NULL's place.
            (Value::Null, _) => Err("is not allowed"),
            (_, Some(affinity)) => by_affinity(value, affinity),
            (_, None) => by_kind(value, &self.kind),
        };
        fitted.map_err(|why| {
            Misfit(format!("{value} {why} for column {}", format!("{} {}", self.name, self.native).trim_end()))
        })
    }

    /// Whether `value` is what a row has in this column when nobody has filled it.
    pub fn is_blank(&self, value: &Value) -> bool {
        value.is_null()
            || matches!(&self.default, Some(ColumnDefault::Literal(default)) if self.already_holds(value, default) || value.means_same(default))
    }

    /// Whether writing `value` would leave the column as `current` has it.
    pub fn already_holds(&self, current: &Value, value: &Value) -> bool {
        current == value || self.fit(value).is_ok_and(|fitted| fitted.is_some_and(|fitted| fitted == *current))
    }
}

fn by_affinity(value: &Value, affinity: Affinity) -> Fitted {
    match (value, affinity) {
        (Value::Real(number), _) if number.is_nan() => Err("would become NULL"),
        (Value::Decimal(digits), Affinity::Text) => Ok(Some(digits.as_ref().into())),
        (Value::Int(_) | Value::Real(_), Affinity::Text) => as_text(value),
        (Value::Int(_), Affinity::Real) => float(value, false),
        (Value::Decimal(_), _) => match value.to_decimal() {
            Some(number) if number.is_integer() && affinity != Affinity::Real && number.to_i64().is_some() => {
                Ok(number.to_i64().map(Value::Int))
            }
            _ => float(value, false)
                .and_then(|float| by_affinity(float.as_ref().unwrap_or(value), affinity).map(|_| float)),
        },
        (Value::Text(_), Affinity::Integer | Affinity::Real | Affinity::Numeric) => {
            // SQLite turns text that reads as a number into one.
            let text = value.as_str().unwrap_or_default();
            let digits = text.trim_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
            let is_spelled = digits.bytes().all(|byte| byte.is_ascii_digit() || b"+-.eE".contains(&byte));
            if !is_spelled || digits.parse::<f64>().is_err() {
                return Ok(None);
            }
            exact_number(value)?;
            by_affinity(&Value::Decimal(text.into()), affinity)
        }
        _ => Ok(None),
    }
}

fn by_kind(value: &Value, kind: &Kind) -> Fitted {
    match kind {
        Kind::Bool => match value {
            Value::Int(0 | 1) => Ok(None),
            _ => Err("is neither 0 nor 1"),
        },
        Kind::Int { .. } => integer(value, kind),
        Kind::Float { single } => float(value, *single),
        Kind::Decimal(limits) => decimal(value, *limits),
        Kind::Text { max_chars, padded } => text(value, *max_chars, *padded),
        Kind::Blob { max_bytes, padded } => {
            let (Value::Blob(bytes) | Value::Text(bytes)) = value else { return Err("is not binary") };
            match max_bytes.map(|max| bytes.len().cmp(&(max as usize))) {
                Some(std::cmp::Ordering::Greater) => Err(TOO_LONG),
                Some(std::cmp::Ordering::Less) if *padded => Err("would be padded"),
                _ => Ok(matches!(value, Value::Text(_)).then(|| Value::Blob(bytes.clone()))),
            }
        }
        Kind::Timestamp(_) if matches!(value, Value::Text(text) if temporal::is_plain_timestamp(text)) => Ok(None),
        Kind::Date | Kind::Time(_) | Kind::Timestamp(_) | Kind::Instant(_) => {
            Ok(Some(temporal::respell(value.as_str().ok_or("is not a date or time")?, kind)?.into()))
        }
        Kind::Enum(labels) => match value.as_str() {
            Some(label) if labels.iter().any(|known| known == label) => Ok(None),
            _ => Err("is not one of the labels"),
        },
        Kind::Set(labels) => match value.as_str() {
            Some(set) if set.is_empty() || set.split(',').all(|label| labels.iter().any(|known| known == label)) => {
                Ok(None)
            }
            _ => Err("is not a set of the labels"),
        },
        Kind::Uuid => Ok(Some(value.as_str().ok_or("is not a UUID")?.to_ascii_lowercase().into())),
        Kind::Json | Kind::Other => text(value, None, false),
    }
}

/// Text counts as a number only if the number spells it again: `007` is a code, not 7.
fn exact_number(value: &Value) -> Result<BigDecimal, &'static str> {
    let number = value.to_decimal().ok_or(NOT_A_NUMBER)?;
    match value {
        Value::Text(text) if number.to_plain_string().as_bytes() != &**text => Err("would lose its spelling"),
        _ => Ok(number),
    }
}

fn integer(value: &Value, kind: &Kind) -> Fitted {
    let whole = match value {
        Value::Int(number) => Some(i128::from(*number)),
        Value::Real(number) if number.fract() == 0.0 => number.to_i128(),
        Value::Real(_) => return Err("is not a whole number"),
        _ => Some(exact_number(value)?).filter(BigDecimal::is_integer).ok_or("is not a whole number")?.to_i128(),
    };
    let whole = whole.filter(|whole| kind.int_range().is_some_and(|range| range.contains(whole)));
    match (value, whole.ok_or("is out of range")?) {
        (Value::Int(_), _) => Ok(None),
        (_, whole) => {
            Ok(Some(i64::try_from(whole).map_or_else(|_| Value::Decimal(whole.to_string().into()), Value::Int)))
        }
    }
}

fn float(value: &Value, single: bool) -> Fitted {
    let number = match value {
        Value::Real(number) => *number,
        Value::Decimal(word) if value.to_decimal().is_none() => word.parse().map_err(|_| NOT_A_NUMBER)?,
        _ => {
            let exact = exact_number(value)?;
            let number: f64 = exact.to_string().parse().map_err(|_| NOT_A_NUMBER)?;
            let again = format!("{number:e}").parse::<BigDecimal>();
            again.is_ok_and(|again| again == exact).then_some(number).ok_or(TOO_PRECISE)?
        }
    };
    if single && number.is_finite() && Value::single(Value::as_single(number)) != Value::Real(number) {
        return Err(TOO_PRECISE);
    }
    Ok((!matches!(value, Value::Real(_))).then_some(Value::Real(number)))
}

fn decimal(value: &Value, limits: Option<(u16, i16)>) -> Fitted {
    let Some((precision, scale)) = limits.map(|(precision, scale)| (i64::from(precision), i64::from(scale))) else {
        return match value {
            Value::Decimal(_) => Ok(None),
            _ => Ok(Some(Value::Decimal(exact_number(value)?.to_plain_string().into()))),
        };
    };
    if let Value::Decimal(digits) = value {
        let (whole, fraction) = digits.trim_start_matches('-').split_once('.').unwrap_or((digits, ""));
        let is_as_stored = i64::try_from(fraction.len()) == Ok(scale)
            && i64::try_from(whole.len()).is_ok_and(|length| length <= precision - scale);
        // NaN and the infinities are for the engine to take or refuse.
        if is_as_stored || value.to_decimal().is_none() {
            return Ok(None);
        }
    }
    let number = exact_number(value)?;
    let stored = number.with_scale(scale);
    if stored != number {
        return Err(TOO_PRECISE);
    }
    if stored.digits() > precision.unsigned_abs() {
        return Err("is out of range");
    }
    Ok(Some(Value::Decimal(stored.to_plain_string().into())))
}

fn as_text(value: &Value) -> Fitted {
    match value {
        Value::Text(_) => Ok(None),
        Value::Blob(_) => Err("is binary, not text,"),
        _ => Ok(Some(value.to_string().into())),
    }
}

fn text(value: &Value, max_chars: Option<u32>, padded: bool) -> Fitted {
    let converted = as_text(value)?;
    let text = converted.as_ref().unwrap_or(value).as_str().ok_or("is not valid UTF-8")?;
    // A padded column does not tell trailing blanks from its padding.
    let kept = if padded { text.trim_end_matches(' ') } else { text };
    if max_chars.is_some_and(|max| kept.len() > max as usize && kept.chars().count() > max as usize) {
        return Err(TOO_LONG);
    }
    Ok(if kept.len() < text.len() { Some(kept.into()) } else { converted })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(column: &Column, value: Value) -> Option<Value> {
        column.fit(&value).ok().map(|fitted| fitted.unwrap_or(value))
    }

    fn digits(text: &str) -> Value {
        Value::Decimal(text.into())
    }

    #[test]
    fn typed_columns_take_only_what_they_keep() {
        let money = Kind::Decimal(Some((6, 2)));
        let short = Kind::Text { max_chars: Some(2), padded: false };
        let cases = [
            (money.clone(), Value::Real(0.1 + 0.2), Some(digits("0.30"))),
            (money.clone(), Value::Int(12), Some(digits("12.00"))),
            (money.clone(), digits("0.005"), None),
            (money.clone(), digits("10000.00"), None),
            (money, "12 euros".into(), None),
            (Kind::Int { bits: 8, unsigned: false }, Value::Int(128), None),
            (Kind::BIGINT, Value::Real(1.5), None),
            (Kind::BIGINT, "007".into(), None),
            (Kind::Float { single: true }, Value::Real(0.1), Some(Value::Real(0.1))),
            (Kind::Float { single: true }, Value::Real(0.123_456_789_012), None),
            (Kind::Float { single: false }, Value::Int((1 << 53) + 1), None),
            (short.clone(), "жж".into(), Some("жж".into())),
            (short, "ab ".into(), None),
            (Kind::Timestamp(0), "2024-01-31T10:00:00.000".into(), Some("2024-01-31 10:00:00".into())),
            (Kind::Timestamp(0), "2024-01-31 10:00:00.5".into(), None),
            (Kind::Timestamp(6), "01/02/2024".into(), None),
            (Kind::Timestamp(6), "now".into(), None),
            (Kind::Instant(6), "2024-01-31 12:00:00.50+02".into(), Some("2024-01-31 10:00:00.5+00:00".into())),
            (Kind::Instant(6), "2024-01-31T12:00:00Z".into(), Some("2024-01-31 12:00:00+00:00".into())),
            (Kind::Date, "2024-01-31 00:00:00".into(), Some("2024-01-31".into())),
            (Kind::Date, "2024-01-31 00:00:01".into(), None),
        ];
        for (kind, value, expected) in cases {
            let column = Column { kind, ..Column::default() };
            assert_eq!(stored(&column, value.clone()), expected, "{value} into {:?}", column.kind);
        }
    }

    #[test]
    fn affinities_never_change_a_value() {
        let cases = [
            (Affinity::Numeric, digits("12.50"), Some(Value::Real(12.5))),
            (Affinity::Numeric, digits("12.00"), Some(Value::Int(12))),
            (Affinity::Numeric, digits("0.12345678901234567890"), None),
            (Affinity::Numeric, digits("NaN"), None),
            (Affinity::Text, digits("0.12345678901234567890"), Some("0.12345678901234567890".into())),
            (Affinity::Integer, "007".into(), None),
            (Affinity::Integer, "seven".into(), Some("seven".into())),
            (Affinity::Numeric, "2024-01-31".into(), Some("2024-01-31".into())),
            (Affinity::None, Value::Real(1.0), Some(Value::Real(1.0))),
        ];
        for (affinity, value, expected) in cases {
            let column = Column { affinity: Some(affinity), ..Column::default() };
            assert_eq!(stored(&column, value.clone()), expected, "{value} into {affinity:?}");
        }
    }
}
