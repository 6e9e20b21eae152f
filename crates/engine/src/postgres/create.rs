//! Tables created from other nodes' definitions. docs/types.md has the mapping.

use anyhow::Result;
use hubcap_capture::postgres::{quote, quote_table};
use hubcap_capture::sql::{column_list, literal};
use hubcap_model::*;
use hubcap_session::Definition;
use itertools::Itertools;

use crate::{Catalogue, Creation, ddl};

const MAX_NAME_BYTES: usize = 63;

/// The nearest kind that PostgreSQL has and that loses nothing, with its name.
fn declare(kind: &Kind) -> (Kind, String) {
    let int = |bits, name: &str| (Kind::Int { bits, unsigned: false }, name.to_owned());
    let same = |name: &str| (kind.clone(), name.to_owned());
    match *kind {
        Kind::Bool => same("boolean"),
        Kind::Int { bits, unsigned } => match bits.saturating_add(unsigned.into()) {
            ..=16 => int(16, "smallint"),
            17..=32 => int(32, "integer"),
            33..=64 => int(64, "bigint"),
            _ => (Kind::Decimal(Some((20, 0))), "numeric(20,0)".to_owned()),
        },
        Kind::Float { single } => same(if single { "real" } else { "double precision" }),
        Kind::Decimal(Some((precision @ 1..=1000, scale))) => same(&format!("numeric({precision},{scale})")),
        Kind::Decimal(_) => (Kind::Decimal(None), "numeric".to_owned()),
        Kind::Text { max_chars: Some(max @ 1..=10_485_760), .. } => {
            (Kind::Text { max_chars: Some(max), padded: false }, format!("varchar({max})"))
        }
        Kind::Blob { .. } => (Kind::BLOB, "bytea".to_owned()),
        Kind::Date => same("date"),
        Kind::Time(digits) => same(&format!("time({})", digits.min(6))),
        Kind::Timestamp(digits) => same(&format!("timestamp({})", digits.min(6))),
        Kind::Instant(digits) => same(&format!("timestamptz({})", digits.min(6))),
        Kind::Uuid => same("uuid"),
        Kind::Json => same("json"),
        _ => (Kind::TEXT, "text".to_owned()),
    }
}

/// `type_exists` is asked only about text that can be nothing but a type's name.
pub fn creation(
    definitions: &[&Definition],
    catalogue: &Catalogue,
    mut type_exists: impl FnMut(&str) -> Result<bool>,
) -> Result<Creation> {
    let mut prerequisites = Vec::new();
    let mut creation = Creation::of(definitions, catalogue, Dialect::Postgres, |table, from, lacks| {
        if table.name == table.bare_name() {
            table.schema.clone_from(&catalogue.schema);
        } else {
            prerequisites
                .extend(table.schema.iter().map(|schema| format!("CREATE SCHEMA IF NOT EXISTS {}", quote(schema))));
        }
        table.traits.clear();
        if from != Dialect::Postgres {
            ddl::fold_names(table);
        }
        let names = table.columns.iter().map(|column| column.name.as_str()).chain([table.bare_name()]);
        if let Some(name) = names.max_by_key(|name| name.len()).filter(|name| name.len() > MAX_NAME_BYTES) {
            anyhow::bail!(
                "the name {name} is longer than the {MAX_NAME_BYTES} bytes that PostgreSQL keeps; leave its table out with --exclude"
            );
        }
        for column in &mut table.columns {
            let is_name = from == Dialect::Postgres
                && column.native.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_ (),[].\"".contains(&byte));
            let is_plain = is_name
                && column.native.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_');
            match &column.kind {
                _ if is_name && type_exists(&column.native)? => {}
                Kind::Enum(labels) if is_plain => {
                    let labels =
                        labels.iter().map(|label| literal(Dialect::Postgres, &label.as_str().into())).join(", ");
                    column.native = quote(&column.native);
                    prerequisites.push(format!("CREATE TYPE {} AS ENUM ({labels})", column.native));
                }
                kind => {
                    let is_lost = matches!(kind, Kind::Other | Kind::Enum(_) | Kind::Set(_));
                    lacks.extend(is_lost.then(|| format!("the type of {}, which is text here", column.name)));
                    // An identity is at most a bigint.
                    (column.kind, column.native) =
                        declare(if column.auto_numbered && *kind == (Kind::Int { bits: 64, unsigned: true }) {
                            &Kind::BIGINT
                        } else {
                            kind
                        });
                }
            }
            let collation =
                column.collation.take().filter(|name| from == Dialect::Postgres || name.eq_ignore_ascii_case("nocase"));
            lacks.extend(collation.map(|name| format!("the collation {name} of {}", column.name)));
            column.affinity = None;
        }
        Ok(())
    })?;
    let (mut tables, mut rest) = (prerequisites.into_iter().unique().collect_vec(), Vec::new());
    for table in &creation.tables {
        let mut parts = table.columns.iter().filter(|column| !column.generated).map(column_definition).collect_vec();
        let key = column_list(Dialect::Postgres, table, table.primary_key.iter().copied(), "");
        parts.extend((!key.is_empty()).then(|| format!("PRIMARY KEY ({key})")));
        tables.push(ddl::create_table(Dialect::Postgres, table, &parts, ""));
        for index in table.indexes.iter().filter(|index| !index.primary) {
            let (name, parts) = (
                creation.index_name(table, index, catalogue),
                ddl::index_parts(Dialect::Postgres, table, index, |_| String::new()),
            );
            tables.push(ddl::create_index(Dialect::Postgres, table, &name, index.unique, &parts));
        }
        let keys =
            table.foreign_keys.iter().filter_map(|key| creation.foreign_key(Dialect::Postgres, table, key, catalogue));
        rest.extend(keys.map(|key| format!("ALTER TABLE {} ADD {key}", quote_table(table))));
    }
    creation.statements = [tables, rest].concat();
    Ok(creation)
}

pub fn column_definition(column: &Column) -> String {
    let default = match (&column.default, &column.kind) {
        (_, Kind::Int { .. }) if column.auto_numbered => " GENERATED BY DEFAULT AS IDENTITY".to_owned(),
        (None, _) => String::new(),
        (Some(ColumnDefault::Literal(value)), Kind::Bool) => format!(" DEFAULT {}", value.as_int() == Some(1)),
        (Some(ColumnDefault::Literal(value)), _) => format!(" DEFAULT {}", literal(Dialect::Postgres, value)),
        (Some(ColumnDefault::Now), Kind::Date) => " DEFAULT CURRENT_DATE".to_owned(),
        (Some(ColumnDefault::Now), Kind::Time(_)) => " DEFAULT LOCALTIME".to_owned(),
        (Some(ColumnDefault::Now), _) => " DEFAULT CURRENT_TIMESTAMP".to_owned(),
    };
    format!("{} {}{default}{}", quote(&column.name), column.native, if column.nullable { "" } else { " NOT NULL" })
}
