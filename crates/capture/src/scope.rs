//! Which of a table's rows a node has, and which way its changes go. Each node decides this for itself.

use anyhow::{Result, bail};
use hubcap_model::{Column, Kind, Value};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    #[default]
    Both,
    Send,
    Receive,
}

impl Direction {
    pub fn parse(typed: &str) -> Option<Self> {
        [Self::Both, Self::Send, Self::Receive]
            .into_iter()
            .find(|known| known.name().eq_ignore_ascii_case(typed.trim()))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Both => "both",
            Self::Send => "send",
            Self::Receive => "receive",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub direction: Direction,
    /// A row must meet all of these.
    pub filter: Vec<Condition>,
    /// The application's writes are refused.
    pub is_read_only: bool,
}

/// A column, by the name that it travels under, and the values that it may have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub name: String,
    pub values: Vec<Value>,
}

impl Condition {
    /// The value that a user means by `typed`.
    pub fn value_for(column: &Column, typed: &str) -> Result<Value> {
        let value = match typed.trim().to_lowercase().as_str() {
            "null" => return Ok(Value::Null),
            word @ ("true" | "false") if !matches!(column.kind, Kind::Text { .. } | Kind::Enum(_)) => {
                (word == "true").into()
            }
            digit @ ("0" | "1") if column.kind == Kind::Bool => (digit == "1").into(),
            _ => Value::from(typed.trim()),
        };
        match column.fit(&value) {
            Ok(None) if column.kind.is_number() && value.to_decimal().is_none() => {
                bail!("{value} is not a number for column {}", column.name)
            }
            Ok(fitted) => Ok(fitted.unwrap_or(value)),
            Err(misfit) => bail!("{misfit}"),
        }
    }

    /// Text matches regardless of letter case and of blanks around it.
    pub fn admits(&self, column: &Column, value: &Value) -> bool {
        let folded =
            |value: &Value| value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase());
        self.values.iter().any(|wanted| match (wanted, value) {
            (Value::Int(wanted), Value::Int(value)) => wanted == value,
            _ => wanted.means_same(value) || column.already_holds(wanted, value) || folded(wanted) == folded(value),
        })
    }
}
