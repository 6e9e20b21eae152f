//! SQL text: the named statements in `sql/`, and the one quoting routine of each engine.

use hubcap_model::{Dialect, Table, Value};
use itertools::Itertools;

/// A file of statements, each under a line `-- name: NAME`.
#[derive(Clone, Copy)]
pub struct SqlFile(pub fn() -> &'static [Statement]);

/// A name, and its text.
pub type Statement = (&'static str, &'static str);

/// Embeds a file of `sql/`.
#[macro_export]
macro_rules! sql_text {
    ($path:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../sql/", $path))
    };
}

/// Embeds a file of named statements, which is parsed at its first use.
#[macro_export]
macro_rules! sql_file {
    ($path:literal) => {
        $crate::sql::SqlFile(|| {
            static PARSED: std::sync::OnceLock<Vec<$crate::sql::Statement>> = std::sync::OnceLock::new();
            PARSED.get_or_init(|| $crate::sql::SqlFile::parse($crate::sql_text!($path)))
        })
    };
}

impl SqlFile {
    pub fn parse(text: &'static str) -> Vec<Statement> {
        let statement = |section: &'static str| {
            let (name, mut body) = section.split_once('\n')?;
            while body.starts_with("--") {
                body = body.split_once('\n')?.1;
            }
            Some((name.trim_end(), body.trim().trim_end_matches(';')))
        };
        text.split("-- name: ").skip(1).filter_map(statement).collect()
    }

    pub fn statements(self) -> &'static [Statement] {
        self.0()
    }

    pub fn get(self, name: &str) -> &'static str {
        let found = self.statements().iter().find(|(found, _)| *found == name);
        found.unwrap_or_else(|| panic!("no statement {name} in sql/")).1
    }

    pub fn fill(self, name: &str, values: &[(&str, &str)]) -> String {
        fill(self.get(name), values)
    }
}

/// Replaces each `{placeholder}` in one pass, so braces in a user's names stay as they are.
pub fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let mut pieces = template.split('{');
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (placeholder, rest) = piece.split_once('}').expect("a placeholder is closed");
        let value = values.iter().find(|(name, _)| *name == placeholder);
        filled += value.unwrap_or_else(|| panic!("no value for {{{placeholder}}}")).1;
        filled += rest;
    }
    filled
}

pub fn quote(dialect: Dialect, name: &str) -> String {
    match dialect {
        Dialect::Mysql => format!("`{}`", name.replace('`', "``")),
        Dialect::Firebird => format!("\"{}\"", swap_case(name).replace('"', "\"\"")),
        _ => format!("\"{}\"", name.replace('"', "\"\"")),
    }
}

/// Turns Firebird's spelling of a name into hubcap's, and back. A name that needs no quotes is stored in capitals there,
/// and is in lower case here as on other engines. One in lower case there takes the capitals, so that no two meet.
pub fn swap_case(name: &str) -> String {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_$".contains(&byte));
    match (name.bytes().any(|byte| byte.is_ascii_uppercase()), name.bytes().any(|byte| byte.is_ascii_lowercase())) {
        (true, false) if is_plain => name.to_ascii_lowercase(),
        (false, true) if is_plain => name.to_ascii_uppercase(),
        _ => name.to_owned(),
    }
}

pub fn quote_table(dialect: Dialect, table: &Table) -> String {
    table.schema.as_deref().into_iter().chain([table.bare_name()]).map(|name| quote(dialect, name)).join(".")
}

/// The quoted names of `columns`, each after `prefix`, with commas between.
pub fn column_list(dialect: Dialect, table: &Table, columns: impl IntoIterator<Item = usize>, prefix: &str) -> String {
    columns.into_iter().map(|at| format!("{prefix}{}", quote(dialect, &table.columns[at].name))).join(", ")
}

/// A value in a definition, where no parameter can stand. Its meaning does not depend on any setting of the server.
pub fn literal(dialect: Dialect, value: &Value) -> String {
    match (value, dialect) {
        (Value::Null, _) => "NULL".to_owned(),
        (Value::Int(number), _) => number.to_string(),
        (Value::Real(number), _) if number.is_finite() => format!("{number:?}"),
        (Value::Decimal(digits), _) if value.to_decimal().is_some() => digits.to_string(),
        (Value::Real(_) | Value::Decimal(_), _) => literal(dialect, &value.to_string().into()),
        (Value::Blob(bytes), Dialect::Postgres) => format!("E'\\\\x{}'", hex::encode(bytes)),
        (Value::Blob(bytes), _) => format!("x'{}'", hex::encode(bytes)),
        (Value::Text(bytes), _) => {
            let text = String::from_utf8_lossy(bytes).replace('\'', "''");
            match dialect {
                Dialect::Postgres if text.contains('\\') => format!("E'{}'", text.replace('\\', "\\\\")),
                // Our MySQL connections always run without NO_BACKSLASH_ESCAPES.
                Dialect::Mysql => format!("'{}'", text.replace('\\', "\\\\")),
                _ => format!("'{text}'"),
            }
        }
    }
}
