//! Tables created from other nodes' definitions. docs/types.md has the mapping.

use anyhow::Result;
use hubcap_capture::mysql::quote;
use hubcap_capture::sql::{column_list, literal};
use hubcap_model::*;
use hubcap_session::Definition;
use itertools::Itertools;

use super::catalogue::GEOMETRIES;
use crate::{Catalogue, Creation, ddl};

/// An index holds 3,072 bytes and a row 65,535, at four bytes a character.
const INDEX_CHARS: u32 = 750;
const ROW_CHARS: u32 = 15_000;

/// The type that loses nothing of `kind`. Long text is `VARCHAR` only up to `room`.
fn declare(kind: &Kind, room: u32, is_key: bool) -> (Kind, String) {
    let same = |name: &str| (kind.clone(), name.to_owned());
    let labels =
        |labels: &[String]| labels.iter().map(|label| literal(Dialect::Mysql, &label.as_str().into())).join(",");
    let varchar = |max| (Kind::Text { max_chars: Some(max), padded: false }, format!("varchar({max})"));
    match *kind {
        Kind::Bool => (Kind::Int { bits: 8, unsigned: false }, "tinyint(1)".to_owned()),
        Kind::Int { bits, unsigned } => {
            let sizes = [(8, "tinyint"), (16, "smallint"), (24, "mediumint"), (32, "int")];
            let (bits, name) = sizes.into_iter().find(|(most, _)| bits <= *most).unwrap_or((64, "bigint"));
            (Kind::Int { bits, unsigned }, format!("{name}{}", if unsigned { " unsigned" } else { "" }))
        }
        Kind::Float { single } => same(if single { "float" } else { "double" }),
        Kind::Decimal(Some((precision @ 1..=65, scale @ 0..=30))) if scale.unsigned_abs() <= precision => {
            same(&format!("decimal({precision},{scale})"))
        }
        Kind::Decimal(_) => (Kind::Decimal(Some((65, 30))), "decimal(65,30)".to_owned()),
        Kind::Text { max_chars: Some(max), .. } if max <= room => varchar(max),
        Kind::Blob { .. } if is_key => {
            (Kind::Blob { max_bytes: Some(room), padded: false }, format!("varbinary({room})"))
        }
        Kind::Blob { .. } => (Kind::BLOB, "longblob".to_owned()),
        Kind::Date => same("date"),
        Kind::Time(digits) => same(&format!("time({})", digits.min(6))),
        Kind::Timestamp(digits) => same(&format!("datetime({})", digits.min(6))),
        Kind::Instant(digits) => same(&format!("timestamp({})", digits.min(6))),
        Kind::Uuid => varchar(36),
        Kind::Enum(ref all) if !all.is_empty() && all.iter().all(|label| !label.ends_with(' ')) => {
            same(&format!("enum({})", labels(all)))
        }
        Kind::Set(ref all) => same(&format!("set({})", labels(all))),
        _ if is_key => varchar(room),
        _ => (Kind::TEXT, "longtext".to_owned()),
    }
}

/// Whether `native` is a type's name with at most a size and its attributes, and nothing else.
fn is_plain_type(native: &str, is_mariadb: bool) -> bool {
    const NAMES: [&str; 27] = [
        "bigint",
        "binary",
        "bit",
        "blob",
        "char",
        "date",
        "datetime",
        "decimal",
        "double",
        "float",
        "int",
        "json",
        "longblob",
        "longtext",
        "mediumblob",
        "mediumint",
        "mediumtext",
        "smallint",
        "text",
        "time",
        "timestamp",
        "tinyblob",
        "tinyint",
        "tinytext",
        "varbinary",
        "varchar",
        "year",
    ];
    let (name, size) = ddl::split_size(native.trim_end_matches(" zerofill").trim_end_matches(" unsigned"));
    size && (NAMES.contains(&name)
        || GEOMETRIES[..8].contains(&name)
        || (is_mariadb && ["uuid", "inet4", "inet6"].contains(&name)))
}

pub fn creation(
    definitions: &[&Definition],
    catalogue: &Catalogue,
    is_mariadb: bool,
    mut has_collation: impl FnMut(&str) -> Result<bool>,
) -> Result<Creation> {
    // Other engines tell `a` from `A` and from `a `, so two of their keys must not be one here.
    let exact = if is_mariadb { "utf8mb4_nopad_bin" } else { "utf8mb4_0900_bin" };
    let mut creation = Creation::of(definitions, catalogue, Dialect::Mysql, |table, from, lacks| {
        (table.schema, table.traits) = (None, Vec::new());
        let (keys, key_rooms) = (ddl::keys(table), ddl::key_rooms(table, INDEX_CHARS));
        let mut row_room = ROW_CHARS;
        for (at, column) in table.columns.iter_mut().enumerate() {
            if from != Dialect::Mysql || !is_plain_type(&column.native, is_mariadb) {
                let key_room = key_rooms[at];
                let is_lost = column.kind == Kind::Other || (from != Dialect::Mysql && column.kind == Kind::Json);
                lacks.extend(is_lost.then(|| format!("the type of {}, which is text here", column.name)));
                (column.kind, column.native) = declare(&column.kind, key_room.unwrap_or(row_room), key_room.is_some());
            }
            if let Kind::Text { max_chars: Some(max), .. } = column.kind {
                row_room = row_room.saturating_sub(max);
            }
            let is_text = matches!(column.kind, Kind::Text { .. } | Kind::Enum(_) | Kind::Set(_));
            column.collation = match column.collation.take() {
                _ if !is_text => None,
                Some(name) if from == Dialect::Mysql && has_collation(&name)? => Some(name),
                Some(name) if from == Dialect::Mysql || name.eq_ignore_ascii_case("nocase") => {
                    lacks.push(format!("the collation {name} of {}", column.name));
                    Some(exact.to_owned())
                }
                _ => Some(exact.to_owned()),
            };
            let is_first_of_key = keys.iter().any(|key| key.first() == Some(&at));
            lacks.extend(
                (column.auto_numbered && !is_first_of_key && from != Dialect::Mysql)
                    .then(|| format!("the numbering of {}", column.name)),
            );
            column.auto_numbered &= is_first_of_key || from == Dialect::Mysql;
            column.nullable &= !table.primary_key.contains(&at);
            column.affinity = None;
        }
        for key in &mut table.foreign_keys {
            let is_nullable = key.columns.iter().all(|at| table.columns[*at].nullable);
            for action in [&mut key.on_delete, &mut key.on_update] {
                if *action == Referential::SetDefault || (*action == Referential::SetNull && !is_nullable) {
                    lacks.push(format!("{} in the foreign key to {}", action.sql(), key.parent));
                    *action = Referential::NoAction;
                }
            }
        }
        Ok(())
    })?;
    // With the checks off, each table comes whole in one statement, whatever the order and whenever the run is killed.
    let tables = creation.tables.iter().map(|table| create_table(&creation, table, catalogue)).collect_vec();
    if !tables.is_empty() {
        creation.statements =
            [vec!["SET foreign_key_checks = 0".to_owned()], tables, vec!["SET foreign_key_checks = 1".to_owned()]]
                .concat();
    }
    Ok(creation)
}

fn create_table(creation: &Creation, table: &Table, catalogue: &Catalogue) -> String {
    let mut parts = table.columns.iter().filter(|column| !column.generated).map(column_definition).collect_vec();
    let key = column_list(Dialect::Mysql, table, table.primary_key.iter().copied(), "");
    parts.extend((!key.is_empty()).then(|| format!("PRIMARY KEY ({key})")));
    for index in table.indexes.iter().filter(|index| !index.primary) {
        let room = INDEX_CHARS / u32::try_from(index.parts.len()).unwrap_or(1).max(1);
        let prefix = |column: &Column| match column.kind {
            Kind::Text { max_chars: size, .. } | Kind::Blob { max_bytes: size, .. }
                if !index.unique && size.is_none_or(|size| size > room) =>
            {
                format!("({room})")
            }
            _ => String::new(),
        };
        let (unique, name) =
            (if index.unique { "UNIQUE " } else { "" }, quote(&creation.index_name(table, index, catalogue)));
        parts.push(format!("{unique}KEY {name} ({})", ddl::index_parts(Dialect::Mysql, table, index, prefix)));
    }
    parts.extend(
        table.foreign_keys.iter().filter_map(|key| creation.foreign_key(Dialect::Mysql, table, key, catalogue)),
    );
    ddl::create_table(Dialect::Mysql, table, &parts, " ENGINE = InnoDB DEFAULT CHARSET = utf8mb4")
}

pub fn column_definition(column: &Column) -> String {
    let now = match column.kind {
        Kind::Timestamp(digits) | Kind::Instant(digits) => format!("CURRENT_TIMESTAMP({})", digits.min(6)),
        Kind::Date => "(CURRENT_DATE)".to_owned(),
        Kind::Time(_) => "(CURRENT_TIME)".to_owned(),
        _ => "(CURRENT_TIMESTAMP)".to_owned(),
    };
    let mut words = vec![quote(&column.name), column.native.clone()];
    words.extend(column.collation.iter().map(|name| format!("COLLATE {}", quote(name))));
    words.push(if column.nullable { "NULL" } else { "NOT NULL" }.to_owned());
    words.extend(column.default.iter().map(|default| match (default, &column.kind) {
        (ColumnDefault::Now, _) => format!("DEFAULT {now}"),
        (ColumnDefault::Literal(value), Kind::Instant(_)) => {
            format!("DEFAULT {}", literal(Dialect::Mysql, value).replace("+00:00", ""))
        }
        // MySQL takes a default for a long type only as an expression.
        (
            ColumnDefault::Literal(value),
            Kind::Text { max_chars: None, .. } | Kind::Blob { max_bytes: None, .. } | Kind::Json,
        ) => {
            format!("DEFAULT ({})", literal(Dialect::Mysql, value))
        }
        (ColumnDefault::Literal(value), _) => format!("DEFAULT {}", literal(Dialect::Mysql, value)),
    }));
    words.extend(column.restamped.then(|| format!("ON UPDATE {now}")));
    words.extend(column.auto_numbered.then(|| "AUTO_INCREMENT".to_owned()));
    words.join(" ")
}
