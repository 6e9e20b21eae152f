//! Tables created from other nodes' definitions. docs/types.md has the mapping.

use anyhow::{Result, bail};
use hubcap_capture::firebird::{declare, quote};
use hubcap_capture::sql::{column_list, literal};
use hubcap_model::*;
use hubcap_session::Definition;
use itertools::Itertools;

use crate::{Catalogue, Creation, ddl};

const MAX_NAME_BYTES: usize = 31;
/// At four bytes a character: what an index holds on the smallest pages, the longest VARCHAR, and a row.
const INDEX_CHARS: u32 = 200;
const VARCHAR_CHARS: u32 = 8191;
const ROW_CHARS: u32 = 14_000;
const MAX_DIGITS: i16 = 18;

/// The nearest kind that Firebird has, with its name. Text is `VARCHAR` only up to `room`.
fn nearest(kind: &Kind, room: u32, is_key: bool) -> (Kind, String) {
    let int = |bits, name: &str| (Kind::Int { bits, unsigned: false }, name.to_owned());
    let varchar = |max| (Kind::Text { max_chars: Some(max), padded: false }, format!("VARCHAR({max})"));
    let numeric = |precision: i16, scale| {
        (Kind::Decimal(Some((precision.unsigned_abs(), scale))), format!("NUMERIC({precision},{scale})"))
    };
    match *kind {
        Kind::Bool => (Kind::Bool, "BOOLEAN".to_owned()),
        Kind::Int { bits, unsigned } => match bits.saturating_add(unsigned.into()) {
            ..=16 => int(16, "SMALLINT"),
            17..=32 => int(32, "INTEGER"),
            _ => int(64, "BIGINT"),
        },
        Kind::Float { single } => (kind.clone(), if single { "FLOAT" } else { "DOUBLE PRECISION" }.to_owned()),
        Kind::Decimal(Some((precision, scale))) => match i16::try_from(precision).unwrap_or(i16::MAX) {
            precision @ 1..=MAX_DIGITS if (0..=precision).contains(&scale) => numeric(precision, scale),
            _ => numeric(MAX_DIGITS, scale.clamp(0, 8)),
        },
        Kind::Decimal(None) => numeric(MAX_DIGITS, 4),
        Kind::Date => (Kind::Date, "DATE".to_owned()),
        Kind::Time(_) => (Kind::Time(4), "TIME".to_owned()),
        Kind::Timestamp(_) | Kind::Instant(_) => (Kind::Timestamp(4), "TIMESTAMP".to_owned()),
        Kind::Uuid => varchar(36),
        Kind::Text { max_chars: Some(max @ 1..), .. } if max <= room => varchar(max),
        Kind::Enum(_) => varchar(room.clamp(1, 255)),
        Kind::Blob { .. } if is_key => {
            (Kind::Blob { max_bytes: Some(room), padded: false }, format!("VARCHAR({room})"))
        }
        Kind::Blob { .. } => (Kind::BLOB, "BLOB SUB_TYPE 0".to_owned()),
        _ if is_key => varchar(room),
        _ => (Kind::TEXT, "BLOB SUB_TYPE 1".to_owned()),
    }
}

/// What a column of `kind` can hold that its nearest kind cannot.
fn shortfall(kind: &Kind) -> Option<&'static str> {
    match *kind {
        Kind::Int { bits: 64, unsigned: true } | Kind::Decimal(None | Some((19.., _))) => Some("the digits beyond 18"),
        Kind::Time(5..) | Kind::Timestamp(5..) | Kind::Instant(5..) => Some("the digits of a second beyond 4"),
        Kind::Other | Kind::Json | Kind::Enum(_) | Kind::Set(_) => Some("the type"),
        _ => None,
    }
}

/// Whether `native` is a type's name with at most a size or a subtype, and nothing else.
fn is_plain_type(native: &str) -> bool {
    const NAMES: [&str; 13] = [
        "BIGINT",
        "BOOLEAN",
        "CHAR",
        "DATE",
        "DECIMAL",
        "DOUBLE PRECISION",
        "FLOAT",
        "INTEGER",
        "NUMERIC",
        "SMALLINT",
        "TIME",
        "TIMESTAMP",
        "VARCHAR",
    ];
    let (name, is_sized) = ddl::split_size(native);
    (is_sized && NAMES.contains(&name))
        || native.strip_prefix("BLOB SUB_TYPE ").is_some_and(|subtype| subtype.parse::<i16>().is_ok())
}

/// `has_collation` is given a character set and one of its collations.
pub fn creation(
    definitions: &[&Definition],
    catalogue: &Catalogue,
    has_collation: impl Fn(&str, &str) -> bool,
) -> Result<Creation> {
    let mut creation = Creation::of(definitions, catalogue, Dialect::Firebird, |table, from, lacks| {
        (table.schema, table.traits) = (None, Vec::new());
        if from != Dialect::Firebird {
            ddl::fold_names(table);
        }
        let names = table.columns.iter().map(|column| &column.name).chain([&table.name]);
        if let Some(name) = names.max_by_key(|name| name.len()).filter(|name| name.len() > MAX_NAME_BYTES) {
            bail!(
                "the name {name} is longer than the {MAX_NAME_BYTES} bytes that Firebird keeps; leave its table out with --exclude"
            );
        }
        let (key_rooms, mut row_room) = (ddl::key_rooms(table, INDEX_CHARS), ROW_CHARS);
        for (at, (column, key_room)) in table.columns.iter_mut().zip(key_rooms).enumerate() {
            // The origin knows what its NONE columns hold. Here they are declared as what they become.
            let is_known =
                column.charset.as_ref().is_none_or(|charset| charset != "NONE" && has_collation(charset, charset));
            if from != Dialect::Firebird || !is_known || !is_plain_type(&column.native) {
                lacks.extend(shortfall(&column.kind).map(|what| format!("{what} of {}", column.name)));
                (column.kind, column.native) =
                    nearest(&column.kind, key_room.unwrap_or(row_room.min(VARCHAR_CHARS)), key_room.is_some());
                column.charset = match column.kind {
                    Kind::Text { .. } => Some("UTF8".to_owned()),
                    Kind::Blob { max_bytes: Some(_), .. } => Some("OCTETS".to_owned()),
                    _ => None,
                };
            }
            if let Kind::Text { max_chars: Some(max), .. } = column.kind {
                row_room = row_room.saturating_sub(max);
            }
            let charset = column.charset.as_deref().filter(|_| from == Dialect::Firebird);
            let lost = column.collation.take_if(|name| !charset.is_some_and(|charset| has_collation(charset, name)));
            let lost = lost.filter(|name| from == Dialect::Firebird || name.eq_ignore_ascii_case("nocase"));
            lacks.extend(lost.map(|name| format!("the collation {name} of {}", column.name)));
            column.nullable &= !table.primary_key.contains(&at);
            column.affinity = None;
        }
        let chars = |at: usize| match table.columns[at].kind {
            Kind::Text { max_chars: size, .. } | Kind::Blob { max_bytes: size, .. } => size.unwrap_or(u32::MAX),
            _ => 3,
        };
        let too_wide = |index: &mut Index| {
            from != Dialect::Firebird
                && !index.unique
                && index.columns().map(chars).fold(0, u32::saturating_add) > INDEX_CHARS
        };
        let dropped = table.indexes.extract_if(.., too_wide).collect_vec();
        lacks.extend(dropped.iter().map(|index| format!("the index {}, which would be too wide", index.name)));
        for key in &mut table.foreign_keys {
            lacks.extend(
                std::mem::take(&mut key.deferred).then(|| format!("the deferral of the foreign key to {}", key.parent)),
            );
            for action in
                [&mut key.on_delete, &mut key.on_update].into_iter().filter(|action| **action == Referential::Restrict)
            {
                *action = Referential::NoAction;
            }
        }
        Ok(())
    })?;
    let (mut tables, mut rest) = (Vec::new(), Vec::new());
    for table in &creation.tables {
        let list = |columns: Vec<usize>| column_list(Dialect::Firebird, table, columns, "");
        let mut parts = table.columns.iter().filter(|column| !column.generated).map(column_definition).collect_vec();
        parts.extend(
            (!table.primary_key.is_empty()).then(|| format!("PRIMARY KEY ({})", list(table.primary_key.clone()))),
        );
        // A foreign key can refer only to a constraint, and brings an index of its own.
        let (unique, plain): (Vec<_>, Vec<_>) =
            table.indexes.iter().filter(|index| !index.primary).partition(|index| index.unique);
        let unique =
            unique.iter().map(|index| index.columns().collect_vec()).filter(|columns| *columns != table.primary_key);
        parts.extend(unique.unique().map(|columns| format!("UNIQUE ({})", list(columns))));
        tables.push(ddl::create_table(Dialect::Firebird, table, &parts, ""));
        for index in plain
            .iter()
            .filter(|index| table.foreign_keys.iter().all(|key| !index.columns().eq(key.columns.iter().copied())))
        {
            let name = creation.index_name(table, index, catalogue);
            let name = if name.len() > MAX_NAME_BYTES {
                format!("ix_{}", hubcap_session::codec::short_id(&name))
            } else {
                name
            };
            let order = if index.parts.iter().all(|part| part.descending) { "DESCENDING " } else { "" };
            rest.push(format!(
                "CREATE {order}INDEX {} ON {} ({})",
                quote(&name),
                quote(&table.name),
                list(index.columns().collect())
            ));
        }
        let keys =
            table.foreign_keys.iter().filter_map(|key| creation.foreign_key(Dialect::Firebird, table, key, catalogue));
        rest.extend(keys.map(|key| format!("ALTER TABLE {} ADD {key}", quote(&table.name))));
    }
    creation.statements = [tables, rest].concat();
    Ok(creation)
}

pub fn column_definition(column: &Column) -> String {
    let mut words = vec![quote(&column.name), declare(column)];
    words.extend(match (&column.default, &column.kind) {
        (_, Kind::Int { .. }) if column.auto_numbered => Some("GENERATED BY DEFAULT AS IDENTITY".to_owned()),
        (None, _) => None,
        (Some(ColumnDefault::Literal(value)), Kind::Bool) => Some(format!("DEFAULT {}", value.as_int() == Some(1))),
        (Some(ColumnDefault::Literal(value)), _) => Some(format!("DEFAULT {}", literal(Dialect::Firebird, value))),
        (Some(ColumnDefault::Now), Kind::Date) => Some("DEFAULT CURRENT_DATE".to_owned()),
        (Some(ColumnDefault::Now), Kind::Time(_)) => Some("DEFAULT CURRENT_TIME".to_owned()),
        (Some(ColumnDefault::Now), _) => Some("DEFAULT CURRENT_TIMESTAMP".to_owned()),
    });
    words.extend((!column.nullable).then(|| "NOT NULL".to_owned()));
    // Without one, the database's default collation might take two of another node's keys for one.
    words.extend(
        column
            .collation
            .iter()
            .chain(&column.charset)
            .take(1)
            .map(|name| format!("COLLATE {}", quote(&name.to_lowercase()))),
    );
    words.join(" ")
}
