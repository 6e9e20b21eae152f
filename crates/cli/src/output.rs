//! Shapes that several commands print: counts, times, tables and JSON.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use hubcap_model::{Key, Millis, Value};
use itertools::Itertools;
use serde_json::json;

/// As `println!`, but a closed pipe is an error to pass on and not a panic.
macro_rules! say {
    ($($part:tt)*) => {
        std::io::Write::write_fmt(&mut std::io::stdout(), format_args!("{}\n", format_args!($($part)*)))?
    };
}
pub(crate) use say;

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn time(millis: Millis) -> String {
    let time = chrono::DateTime::from_timestamp_millis(millis);
    time.map_or_else(|| millis.to_string(), |time| time.to_rfc3339_opts(chrono::SecondsFormat::Millis, true))
}

/// As users type it, and in days where it is a whole number of them.
pub fn period(period: Duration) -> String {
    const DAY: u128 = 24 * 60 * 60 * 1000;
    match period.as_millis() {
        millis if millis % DAY == 0 => format!("{}d", millis / DAY),
        _ => humantime::format_duration(period).to_string(),
    }
}

/// Roughly, as in `3 minutes`.
pub fn span(millis: Millis) -> String {
    indicatif::HumanDuration(Duration::from_millis(millis.max(0).unsigned_abs())).to_string()
}

/// Text from another node, which must not steer the terminal or break a line.
pub fn tame(text: &str) -> String {
    text.chars()
        .flat_map(|letter| if letter.is_control() { letter.escape_default().collect_vec() } else { vec![letter] })
        .collect()
}

pub fn print_table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    for row in rows {
        let line = row.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}", width.min(200))).join("  ");
        writeln!(out, "  {}", line.trim_end())?;
    }
    Ok(out.flush()?)
}

pub fn print_json(document: &serde_json::Value) -> Result<()> {
    say!("{}", serde_json::to_string_pretty(document)?);
    Ok(())
}

/// What JSON has no exact form for is an object with one member that names its class.
pub fn json_value(value: &Value) -> serde_json::Value {
    match value {
        Value::Null => json!(null),
        Value::Int(number) => json!(number),
        Value::Real(number) if number.is_finite() => json!(number),
        Value::Real(number) => json!({ "real": number.to_string() }),
        Value::Decimal(digits) => json!({ "decimal": digits }),
        Value::Text(bytes) => {
            value.as_str().map_or_else(|| json!({ "text_hex": hex::encode(bytes) }), |text| json!(text))
        }
        Value::Blob(bytes) => json!({ "blob_hex": hex::encode(bytes) }),
    }
}

pub fn json_row<'a>(cells: impl IntoIterator<Item = (&'a String, &'a Value)>) -> serde_json::Value {
    cells.into_iter().map(|(name, value)| (name.clone(), json_value(value))).collect()
}

pub fn json_key(key: &Key) -> serde_json::Value {
    key.iter().map(json_value).collect()
}
