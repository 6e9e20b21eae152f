//! Reads PostgreSQL's schemas.

use std::collections::HashMap;

use anyhow::Result;
use hubcap_capture::postgres::quote_table;
use hubcap_capture::sql::SqlFile;
use hubcap_capture::{Routine, sql_file};
use hubcap_model::*;
use itertools::Itertools;

use super::connection::Connection;
use super::values::query_binary;
use crate::catalogue::{flag, text};
use crate::{Catalogue, OwnTrigger, Row, is_own_table};

const SQL: SqlFile = sql_file!("postgres/catalogue.sql");

/// `modifier` is `atttypmod`.
pub fn kind_of(name: &str, modifier: i64) -> Kind {
    let digits = u8::try_from(modifier).unwrap_or(6);
    let size = u32::try_from(modifier - 4).ok();
    match name {
        "bool" => Kind::Bool,
        "int2" => Kind::Int { bits: 16, unsigned: false },
        "int4" => Kind::Int { bits: 32, unsigned: false },
        "int8" => Kind::BIGINT,
        "float4" | "float8" => Kind::Float { single: name == "float4" },
        // The scale is the low 11 bits, with a sign.
        "numeric" => Kind::Decimal(size.and_then(|size| {
            Some(((size >> 16).try_into().ok()?, i16::try_from((size & 0x7ff) ^ 0x400).ok()? - 0x400))
        })),
        "text" | "citext" | "varchar" | "bpchar" => Kind::Text { max_chars: size, padded: name == "bpchar" },
        "name" => Kind::Text { max_chars: Some(63), padded: false },
        "bytea" => Kind::BLOB,
        "date" => Kind::Date,
        "time" => Kind::Time(digits),
        "timestamp" => Kind::Timestamp(digits),
        "timestamptz" => Kind::Instant(digits),
        "uuid" => Kind::Uuid,
        "json" | "jsonb" => Kind::Json,
        _ => Kind::Other,
    }
}

pub fn read(connection: &Connection) -> Result<Catalogue> {
    let query = |name: &str| query_binary(connection, &SQL.fill(name, &[("relations", SQL.get("relations"))]), &[]);
    let by_table = |name: &str| anyhow::Ok(query(name)?.into_iter().into_group_map_by(|row| row[0].as_int()));
    let home = query("schema")?.first().map(|row| text(&row[0]).to_owned());
    let (listed, columns, indexes) = (query("tables")?, by_table("columns")?, by_table("indexes")?);
    let (keys, triggers) = (by_table("foreign_keys")?, by_table("triggers")?);
    let named = |row: &Row| {
        let (schema, bare) = (text(&row[1]), text(&row[2]));
        let name = if home.as_deref() == Some(schema) { bare.to_owned() } else { format!("{schema}.{bare}") };
        Table { name, schema: Some(schema.to_owned()), ..Table::default() }
    };
    let names: HashMap<_, _> = listed.iter().map(|row| (row[0].as_int(), named(row).name)).collect();
    let partitions = listed.iter().into_group_map_by(|row| row[4].as_int());

    let mut catalogue = Catalogue { schema: home.clone(), ..Catalogue::default() };
    catalogue.own_triggers =
        query("functions")?.iter().map(|row| OwnTrigger { name: text(&row[0]).to_owned(), table: None }).collect();
    catalogue.own_triggers.retain(|function| Routine::stem(&function.name).is_some());
    for row in &listed {
        let (oid, mut table) = (row[0].as_int(), named(row));
        let rows_of = |rows: &'_ HashMap<Option<i64>, Vec<Row>>| rows.get(&oid).cloned().unwrap_or_default();
        let ours = rows_of(&triggers).into_iter().filter(|row| Routine::stem(text(&row[1])).is_some());
        catalogue
            .own_triggers
            .extend(ours.map(|row| OwnTrigger { name: text(&row[1]).to_owned(), table: Some(quote_table(&table)) }));
        let passed_over = match text(&row[3]) {
            "v" | "m" => Some("a view"),
            "f" => Some("a foreign table"),
            _ if !row[4].is_null() => Some("a partition"),
            _ if is_own_table(table.bare_name()) && table.schema != home => Some("one of hubcap's own"),
            _ => None,
        };
        if let Some(what) = passed_over {
            catalogue.pass_over(table.name, what);
            continue;
        }
        rows_of(&columns).iter().for_each(|row| add_column(&mut table, row));
        table.indexes = rows_of(&indexes).chunk_by(|a, b| a[1] == b[1]).map(|rows| index(&table, rows)).collect();
        table.primary_key = table.indexes.iter().filter(|index| index.primary).flat_map(Index::columns).collect();
        table.foreign_keys =
            rows_of(&keys).chunk_by(|a, b| a[1] == b[1]).filter_map(|rows| foreign_key(&table, rows, &names)).collect();
        let parts = partitions.get(&oid).into_iter().flatten().filter(|row| text(&row[3]) != "f").collect_vec();
        table.partitions = parts.iter().map(|row| named(row)).collect();
        let theirs =
            parts.iter().map(|row| row[0].as_int()).chain([oid]).filter_map(|oid| triggers.get(&oid)).flatten();
        theirs.filter(|row| Routine::stem(text(&row[1])).is_none()).for_each(|row| table.add_trigger(trigger(row)));
        if text(&row[3]) == "p" {
            table.traits.push(Trait::Partitioned);
            table.untranslated.push("its partitioning".to_owned());
        } else if flag(&row[5]) {
            table.traits.push(Trait::Inherits);
            table.untranslated.push("its inheritance".to_owned());
        }
        table.untranslated.extend(flag(&row[6]).then(|| "its CHECK constraints".to_owned()));
        table.obstacle = flag(&row[7]).then(|| {
            format!("it is unlogged, so a crash empties it unseen; run ALTER TABLE {} SET LOGGED", quote_table(&table))
        });
        catalogue.add(table);
    }
    Ok(catalogue)
}

fn add_column(table: &mut Table, row: &Row) {
    let name = text(&row[1]).to_owned();
    let label = |digits| String::from_utf8(hex::decode(digits).ok()?).ok();
    let kind = match row[11].as_str() {
        Some(labels) => Kind::Enum(labels.split(',').filter_map(label).collect()),
        None => kind_of(text(&row[2]), row[3].as_int().unwrap_or(-1)),
    };
    let (generated, expression) = (flag(&row[7]), row[9].as_str());
    let is_plain = expression.is_none_or(|sql| sql.starts_with("nextval('") && sql.ends_with("'::regclass)"));
    let counter =
        row[8].as_str().filter(|_| is_plain && kind.int_range().is_some()).and_then(|found| found.split_once(' '));
    let auto_numbered = counter.is_some();
    let default = expression.filter(|_| !generated && !auto_numbered).map(|sql| default_of(sql, &kind));
    table.untranslated.extend((default == Some(None)).then(|| format!("the default of {name}")));
    table.untranslated.extend(flag(&row[10]).then(|| format!("the domain of {name}")));
    table.columns.push(Column {
        native: text(&row[4]).to_owned(),
        unsized_type: Some(text(&row[5]).to_owned()),
        collation: row[12].as_str().map(str::to_owned),
        nullable: !flag(&row[6]),
        serial: row[13].as_int(),
        default: default.flatten().filter(|default| *default != ColumnDefault::Literal(Value::Null)),
        name,
        kind,
        auto_numbered,
        counter: counter.map(|(_, name)| name.to_owned()),
        counter_limit: counter.and_then(|(limit, _)| limit.parse().ok()),
        generated,
        ..Column::default()
    });
}

/// A default that is a literal or the current time.
fn default_of(sql: &str, kind: &Kind) -> Option<ColumnDefault> {
    if ["now()", "CURRENT_TIMESTAMP", "CURRENT_DATE", "LOCALTIMESTAMP", "LOCALTIME", "('now'::text)::date"]
        .contains(&sql)
    {
        return Some(ColumnDefault::Now);
    }
    let quoted = sql.strip_prefix('\'').and_then(|rest| rest.rsplit_once("'::"));
    let quoted =
        quoted.filter(|(inner, cast)| !inner.replace("''", "").contains('\'') && !cast.contains(['(', '+', '|']));
    let value = match (quoted.map(|(inner, _)| inner.replace("''", "'")), kind) {
        (None, _) if sql.starts_with("NULL::") => Value::Null,
        (None, Kind::Bool) => sql.parse::<bool>().ok()?.into(),
        (Some(text), Kind::Blob { .. }) => hex::decode(text.get(2..)?).ok()?.into(),
        (Some(text), kind) if !kind.is_number() => text.into(),
        (text, _) => {
            let digits = text.as_deref().unwrap_or(sql);
            digits.parse().map(Value::Int).ok().or_else(|| Value::decimal(digits))?
        }
    };
    Some(ColumnDefault::Literal(value))
}

fn index(table: &Table, rows: &[Row]) -> Index {
    let part = |row: &Row| IndexPart {
        column: row[5].as_str().and_then(|name| table.column_named(name)),
        descending: flag(&row[6]),
        ..IndexPart::default()
    };
    Index {
        name: text(&rows[0][1]).to_owned(),
        unique: flag(&rows[0][2]),
        primary: flag(&rows[0][3]),
        computed: flag(&rows[0][4]),
        parts: rows.iter().map(part).collect(),
        predicate: None,
    }
}

fn foreign_key(table: &Table, rows: &[Row], names: &HashMap<Option<i64>, String>) -> Option<ForeignKey> {
    let action = |code: &Value| match text(code) {
        "r" => Referential::Restrict,
        "c" => Referential::Cascade,
        "n" => Referential::SetNull,
        "d" => Referential::SetDefault,
        _ => Referential::NoAction,
    };
    Some(ForeignKey {
        columns: rows.iter().map(|row| table.column_named(text(&row[3]))).collect::<Option<_>>()?,
        parent: names.get(&rows[0][2].as_int())?.clone(),
        parent_columns: rows.iter().map(|row| text(&row[4]).to_owned()).collect(),
        on_delete: action(&rows[0][5]),
        on_update: action(&rows[0][6]),
        deferred: flag(&rows[0][7]),
    })
}

/// The bits of `tgtype` are in `catalog/pg_trigger.h`.
fn trigger(row: &Row) -> Trigger {
    let has = |bit: i64| row[2].as_int().is_some_and(|bits| bits & bit != 0);
    let events = [(4, Event::Insert), (8, Event::Delete), (16, Event::Update)].into_iter().filter(|(bit, _)| has(*bit));
    let (name, body) = (text(&row[1]).to_owned(), text(&row[3]).to_owned());
    Trigger { name, events: events.map(|(_, event)| event).collect(), is_before: has(2), body, calls_routine: false }
}
