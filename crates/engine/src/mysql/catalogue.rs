//! Reads the current database's tables from `information_schema`.

use std::collections::HashMap;

use anyhow::Result;
use hubcap_capture::mysql::{has_too_many_cascades, quote};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::{Routine, sql_file};
use hubcap_model::*;
use itertools::Itertools;

use super::connection::Connection;
use crate::catalogue::{flag, text};
use crate::{Catalogue, OwnTrigger, Row};

const SQL: SqlFile = sql_file!("mysql/catalogue.sql");

pub const GEOMETRIES: [&str; 9] = [
    "geometry",
    "point",
    "linestring",
    "polygon",
    "multipoint",
    "multilinestring",
    "multipolygon",
    "geometrycollection",
    "geomcollection",
];

pub fn read(connection: &mut Connection) -> Result<Catalogue> {
    let is_mariadb = connection.is_mariadb;
    let listed = connection.query(SQL.get("tables"), &[])?;
    let routines = connection.query(SQL.get("routines"), &[])?;
    let mut by_table = |name: &str| {
        anyhow::Ok(connection.query(SQL.get(name), &[])?.into_iter().into_group_map_by(|row| text(&row[0]).to_owned()))
    };
    let (columns, indexes, keys) = (by_table("columns")?, by_table("indexes")?, by_table("foreign_keys")?);
    let (rules, checks, triggers) = (by_table("foreign_key_rules")?, by_table("checks")?, by_table("triggers")?);

    let mut catalogue = Catalogue::default();
    for row in &listed {
        let name = text(&row[0]);
        let rows_of = |rows: &'_ HashMap<String, Vec<Row>>| rows.get(name).cloned().unwrap_or_default();
        if !["BASE TABLE", "SYSTEM VERSIONED"].contains(&text(&row[1])) {
            catalogue.pass_over(name.to_owned(), if text(&row[1]) == "VIEW" { "a view" } else { "not a plain table" });
            continue;
        }
        let mut table = Table { name: name.to_owned(), ..Table::default() };
        rows_of(&columns).iter().for_each(|row| add_column(&mut table, row, is_mariadb));
        table.indexes = rows_of(&indexes).chunk_by(|a, b| a[1] == b[1]).map(|rows| index(&table, rows)).collect();
        table.primary_key = table.indexes.iter().filter(|index| index.primary).flat_map(Index::columns).collect();
        let rules = rows_of(&rules);
        table.foreign_keys =
            rows_of(&keys).chunk_by(|a, b| a[1] == b[1]).filter_map(|rows| foreign_key(&table, rows, &rules)).collect();
        for row in rows_of(&triggers) {
            if Routine::stem(text(&row[1])).is_some() {
                catalogue.own_triggers.push(OwnTrigger { name: text(&row[1]).to_owned(), table: Some(quote(name)) });
                continue;
            }
            let event = [("INSERT", Event::Insert), ("UPDATE", Event::Update), ("DELETE", Event::Delete)].into_iter();
            let events = event.filter(|(word, _)| *word == text(&row[2])).map(|(_, event)| event).collect();
            let (name, body) = (text(&row[1]).to_owned(), text(&row[4]).to_owned());
            let trigger = Trigger { name, events, is_before: text(&row[3]) == "BEFORE", body, calls_routine: false };
            let calls_routine =
                trigger.mentions("call") || routines.iter().any(|routine| trigger.mentions(text(&routine[0])));
            table.add_trigger(Trigger { calls_routine, ..trigger });
        }
        table.untranslated.extend(checks.contains_key(name).then(|| "its CHECK constraints".to_owned()));
        table.untranslated.extend(text(&row[3]).contains("partitioned").then(|| "its partitioning".to_owned()));
        let cascades_from_afar = rules.iter().any(|rule| {
            flag(&rule[4]) && rule[2..4].iter().any(|action| ["CASCADE", "SET NULL"].contains(&text(action)))
        });
        table.obstacle = match text(&row[2]) {
            "InnoDB" => cascades_from_afar.then(|| {
                "a table of another database cascades into it unseen; make that foreign key RESTRICT".to_owned()
            }),
            engine => Some(format!(
                "it is a {engine} table, which has no transactions; run ALTER TABLE {} ENGINE=InnoDB",
                quote(name)
            )),
        };
        catalogue.add(table);
    }
    for at in 0..catalogue.tables.len() {
        if has_too_many_cascades(&catalogue.tables[at], &catalogue.tables) {
            catalogue.tables[at].obstacle.get_or_insert(
                "too many chains of cascades lead to it for triggers to follow; make some RESTRICT".to_owned(),
            );
        }
    }
    Ok(catalogue)
}

fn add_column(table: &mut Table, row: &Row, is_mariadb: bool) {
    let (name, extra, kind) = (text(&row[1]).to_owned(), text(&row[6]).to_lowercase(), kind_of(row));
    let default =
        (!row[5].is_null()).then(|| default_of(text(&row[5]), &kind, is_mariadb, extra.contains("default_generated")));
    table.untranslated.extend((default == Some(None)).then(|| format!("the default of {name}")));
    table.columns.push(Column {
        native: text(&row[3]).to_owned(),
        collation: row[7].as_str().map(str::to_owned),
        nullable: text(&row[4]) == "YES",
        default: default.flatten().filter(|default| *default != ColumnDefault::Literal(Value::Null)),
        auto_numbered: extra.contains("auto_increment"),
        generated: extra.contains(" generated"),
        restamped: extra.contains("on update"),
        name,
        kind,
        ..Column::default()
    });
}

fn kind_of(row: &Row) -> Kind {
    let number = |at: usize| row[at].as_int().unwrap_or(0);
    let (name, native, length) = (text(&row[2]), text(&row[3]), u32::try_from(number(8)).ok());
    let int = |bits| Kind::Int { bits, unsigned: native.contains("unsigned") };
    let digits = number(11).try_into().unwrap_or(6);
    match name {
        "tinyint" => int(8),
        "smallint" | "year" => int(16),
        "mediumint" => int(24),
        "int" => int(32),
        "bigint" => int(64),
        "bit" => Kind::Int { bits: number(9).try_into().unwrap_or(64), unsigned: true },
        "float" | "double" => Kind::Float { single: name == "float" },
        "decimal" => Kind::Decimal(number(9).try_into().ok().zip(number(10).try_into().ok())),
        "char" | "varchar" => Kind::Text { max_chars: length, padded: name == "char" },
        "tinytext" | "text" | "mediumtext" | "longtext" => Kind::TEXT,
        "binary" | "varbinary" => Kind::Blob { max_bytes: length, padded: name == "binary" },
        "date" => Kind::Date,
        "time" => Kind::Time(digits),
        "datetime" => Kind::Timestamp(digits),
        "timestamp" => Kind::Instant(digits),
        "uuid" => Kind::Uuid,
        "json" => Kind::Json,
        "enum" => Kind::Enum(strings(native)),
        "set" => Kind::Set(strings(native)),
        _ if name.ends_with("blob") || name == "vector" || GEOMETRIES.contains(&name) => Kind::BLOB,
        _ => Kind::Other,
    }
}

/// The quoted strings in `sql`.
fn strings(sql: &str) -> Vec<String> {
    let (mut strings, mut letters) = (Vec::new(), sql.chars().peekable());
    while letters.any(|letter| letter == '\'') {
        let string = std::iter::from_fn(|| match letters.next()? {
            '\'' => letters.next_if_eq(&'\''),
            '\\' => letters.next().map(|mark| {
                ['n', 'r', '0']
                    .iter()
                    .zip(['\n', '\r', '\0'])
                    .find(|(known, _)| **known == mark)
                    .map_or(mark, |(_, letter)| letter)
            }),
            letter => Some(letter),
        });
        strings.push(string.collect());
    }
    strings
}

/// A default that is a literal or the current time. MariaDB shows it as SQL, and MySQL as the bare value.
fn default_of(shown: &str, kind: &Kind, is_mariadb: bool, is_expression: bool) -> Option<ColumnDefault> {
    let is_sql = is_mariadb || is_expression;
    if is_sql
        && ["current_timestamp", "curdate(", "curtime(", "now("].iter().any(|now| shown.to_lowercase().starts_with(now))
        && !shown.contains(' ')
    {
        return Some(ColumnDefault::Now);
    }
    let value = match shown.strip_prefix("b'").and_then(|bits| bits.strip_suffix('\'')) {
        _ if is_mariadb && shown == "NULL" => Value::Null,
        Some(bits) if kind.is_number() => Value::Int(i64::from_str_radix(bits, 2).ok()?),
        _ if kind.is_number() => shown.parse().map(Value::Int).ok().or_else(|| Value::decimal(shown))?,
        _ if matches!(kind, Kind::Blob { .. }) => return None,
        _ if is_sql => strings(shown)
            .into_iter()
            .exactly_one()
            .ok()
            .filter(|_| shown.starts_with('\'') && shown.ends_with('\''))?
            .into(),
        _ => shown.into(),
    };
    Some(ColumnDefault::Literal(value))
}

fn index(table: &Table, rows: &[Row]) -> Index {
    let part = |row: &Row| IndexPart {
        column: row[3].as_str().and_then(|name| table.column_named(name)),
        descending: text(&row[5]) == "D",
        ..IndexPart::default()
    };
    let (name, parts) = (text(&rows[0][1]).to_owned(), rows.iter().map(part).collect_vec());
    let computed = rows.iter().any(|row| flag(&row[4]) || row[3].is_null());
    Index { unique: !flag(&rows[0][2]), primary: name == "PRIMARY", name, parts, computed, predicate: None }
}

fn foreign_key(table: &Table, rows: &[Row], rules: &[Row]) -> Option<ForeignKey> {
    let rule = rules.iter().find(|rule| rule[1] == rows[0][1])?;
    Some(ForeignKey {
        columns: rows.iter().map(|row| table.column_named(text(&row[2]))).collect::<Option<_>>()?,
        parent: text(&rows[0][3]).to_owned(),
        parent_columns: rows.iter().map(|row| text(&row[4]).to_owned()).collect(),
        on_delete: Referential::from_sql(text(&rule[2])),
        on_update: Referential::from_sql(text(&rule[3])),
        deferred: false,
    })
}
