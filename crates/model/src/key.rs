//! A row's key, in the one spelling and order that all engines share.

use std::cmp::Ordering;
use std::fmt;
use std::ops::Deref;

use bigdecimal::ToPrimitive;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::Value;

/// Keys match exactly, whatever the column's collation. They sort by class (NULL, integer, float, decimal, text,
/// blob) and then by number or by bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key(SmallVec<[Value; 1]>);

impl Key {
    /// Moves the values out of `values`.
    #[inline]
    pub fn take(values: &mut [Value]) -> Self {
        match values {
            [Value::Int(number)] => Self::from(*number),
            _ => values.iter_mut().map(std::mem::take).collect(),
        }
    }

    pub fn has_null(&self) -> bool {
        self.iter().any(Value::is_null)
    }

    /// The number, if the key is a single integer.
    pub fn as_int(&self) -> Option<i64> {
        match self.0.as_slice() {
            [Value::Int(number)] => Some(*number),
            _ => None,
        }
    }
}

impl From<i64> for Key {
    fn from(number: i64) -> Self {
        Self(SmallVec::from_buf([Value::Int(number)]))
    }
}

impl FromIterator<Value> for Key {
    fn from_iter<I: IntoIterator<Item = Value>>(values: I) -> Self {
        Self(values.into_iter().map(canonical).collect())
    }
}

/// A decimal takes the class that SQLite would store it in, so that both name the same row.
#[inline]
fn canonical(value: Value) -> Value {
    if matches!(value, Value::Decimal(_)) { canonical_decimal(value) } else { value }
}

fn canonical_decimal(value: Value) -> Value {
    let Some(number) = value.to_decimal().map(|number| number.normalized()) else { return value };
    let digits = number.to_plain_string();
    match (number.to_i64(), digits.parse()) {
        (Some(whole), _) if number.is_integer() => Value::Int(whole),
        (_, Ok(float)) if number.digits() <= 15 && !number.is_integer() => Value::Real(float),
        _ => Value::Decimal(digits.into()),
    }
}

impl Deref for Key {
    type Target = [Value];

    fn deref(&self) -> &[Value] {
        &self.0
    }
}

fn compare(a: &Value, b: &Value) -> Ordering {
    let class = |value: &Value| match value {
        Value::Null => 0,
        Value::Int(_) => 1,
        Value::Real(_) => 2,
        Value::Decimal(_) => 3,
        Value::Text(_) => 4,
        Value::Blob(_) => 5,
    };
    match (a, b) {
        (Value::Int(a), Value::Int(b)) => a.cmp(b),
        (Value::Real(a), Value::Real(b)) => a.total_cmp(b),
        (Value::Decimal(a), Value::Decimal(b)) => a.cmp(b),
        (Value::Text(a), Value::Text(b)) | (Value::Blob(a), Value::Blob(b)) => a.cmp(b),
        _ => class(a).cmp(&class(b)),
    }
}

impl Ord for Key {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        if let (Some(a), Some(b)) = (self.as_int(), other.as_int()) {
            return a.cmp(&b);
        }
        let mut orders = self.iter().zip(other.iter()).map(|(a, b)| compare(a, b));
        orders.find(|order| order.is_ne()).unwrap_or_else(|| self.len().cmp(&other.len()))
    }
}

impl PartialOrd for Key {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_slice() {
            [only] => only.fmt(out),
            values => write!(out, "({})", values.iter().format(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimal_keys_match_what_sqlite_stores() {
        let key = |digits: &str| Key::from_iter([Value::Decimal(digits.into())])[0].clone();
        assert_eq!(key("500.00"), Value::Int(500));
        assert_eq!(key("1.50"), Value::Real(1.5));
        assert_eq!(key("18446744073709551615"), Value::Decimal("18446744073709551615".into()));
        assert_eq!(key("0.12345678901234567890"), Value::Decimal("0.1234567890123456789".into()));
    }
}
