//! One cell's content, as it travels between engines.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use bigdecimal::BigDecimal;
use serde::{Deserialize, Serialize};

/// Booleans are 0 and 1. Dates, times, UUIDs, JSON and engine-specific types are text in one fixed spelling.
///
/// Equality is exact: `1` is not `1.0`, and `0.0` is not `-0.0`. [`Value::means_same`] is the looser test.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Value {
    #[default]
    Null,
    Int(i64),
    Real(f64),
    /// Digits as the engine printed them, trailing zeros included.
    Decimal(Box<str>),
    /// UTF-8, except that SQLite also stores text that is not.
    Text(Box<[u8]>),
    Blob(Box<[u8]>),
}

impl Value {
    /// A decimal, if `digits` are plain digits or one of the words that engines have for what is not a number.
    pub fn decimal(digits: &str) -> Option<Self> {
        (is_plain_number(digits) || matches!(digits, "NaN" | "Infinity" | "-Infinity"))
            .then(|| Self::Decimal(digits.into()))
    }

    /// A single-precision float travels as the double with the same shortest digits, so `0.1` is `0.1` everywhere.
    pub fn single(number: f32) -> Self {
        Self::Real(format!("{number:e}").parse().unwrap_or_default())
    }

    /// The reverse of [`Value::single`].
    pub fn as_single(number: f64) -> f32 {
        format!("{number:e}").parse().unwrap_or_default()
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub fn as_int(&self) -> Option<i64> {
        match self {
            Self::Int(number) => Some(*number),
            _ => None,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(bytes) => str::from_utf8(bytes).ok(),
            Self::Decimal(digits) => Some(digits),
            _ => None,
        }
    }

    /// The bytes that the value occupies, near enough to size a batch.
    pub fn size(&self) -> usize {
        match self {
            Self::Text(bytes) | Self::Blob(bytes) => bytes.len() + 2,
            Self::Decimal(digits) => digits.len() + 2,
            _ => 8,
        }
    }

    /// The number that this value stands for. A float counts for the 15 digits that it is sure to hold.
    pub fn to_decimal(&self) -> Option<BigDecimal> {
        match self {
            Self::Int(number) => Some(BigDecimal::from(*number)),
            Self::Real(number) => BigDecimal::from_str(&format!("{number:.14e}")).ok().map(|d| d.normalized()),
            Self::Decimal(digits) => parse_decimal(digits),
            Self::Text(_) => parse_decimal(self.as_str()?),
            Self::Null | Self::Blob(_) => None,
        }
    }

    /// Whether two engines' spellings are one value: `1.50` and `1.5` are.
    pub fn means_same(&self, other: &Self) -> bool {
        match (self, other) {
            _ if self == other => true,
            (Self::Decimal(_), Self::Int(_) | Self::Real(_) | Self::Decimal(_) | Self::Text(_))
            | (Self::Int(_) | Self::Real(_) | Self::Text(_), Self::Decimal(_)) => {
                self.to_decimal().is_some_and(|number| Some(number) == other.to_decimal())
            }
            _ => false,
        }
    }
}

/// Plain digits only: an exponent in a user's text could ask for a number of any size.
fn is_plain_number(text: &str) -> bool {
    let digits = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, "0"));
    [whole, fraction].iter().all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
}

fn parse_decimal(text: &str) -> Option<BigDecimal> {
    BigDecimal::from_str(is_plain_number(text).then_some(text)?).ok()
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) => true,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Real(a), Self::Real(b)) => a.to_bits() == b.to_bits(),
            (Self::Decimal(a), Self::Decimal(b)) => a == b,
            (Self::Text(a), Self::Text(b)) | (Self::Blob(a), Self::Blob(b)) => a == b,
            _ => false,
        }
    }
}

impl Eq for Value {}

impl Hash for Value {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Null => {}
            Self::Int(number) => number.hash(state),
            Self::Real(number) => number.to_bits().hash(state),
            Self::Decimal(digits) => digits.hash(state),
            Self::Text(bytes) | Self::Blob(bytes) => bytes.hash(state),
        }
    }
}

/// For people: like a SQL literal, on one line, and cut after 200 bytes.
impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 200;
        match self {
            Self::Null => out.write_str("NULL"),
            Self::Int(number) => write!(out, "{number}"),
            Self::Real(number) => write!(out, "{number:?}"),
            Self::Decimal(digits) => out.write_str(digits),
            Self::Text(bytes) | Self::Blob(bytes) => {
                let shown = &bytes[..bytes.len().min(SHOWN)];
                if matches!(self, Self::Blob(_)) {
                    write!(out, "x'{}'", hex::encode(shown))?;
                } else {
                    out.write_str("'")?;
                    for letter in String::from_utf8_lossy(shown).chars() {
                        match letter {
                            '\'' => out.write_str("''")?,
                            _ if letter.is_control() => write!(out, "{}", letter.escape_default())?,
                            _ => write!(out, "{letter}")?,
                        }
                    }
                    out.write_str("'")?;
                }
                if bytes.len() > SHOWN {
                    write!(out, "... ({} bytes)", bytes.len())?;
                }
                Ok(())
            }
        }
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Int(number)
    }
}

impl From<u32> for Value {
    fn from(number: u32) -> Self {
        Self::Int(number.into())
    }
}

impl From<usize> for Value {
    fn from(count: usize) -> Self {
        Self::Int(count.try_into().unwrap_or(i64::MAX))
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Int(flag.into())
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.as_bytes().into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text.into_bytes().into())
    }
}

impl From<Vec<u8>> for Value {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Blob(bytes.into())
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}
