//! Reads the `RDB$` tables.

use std::collections::HashMap;

use anyhow::Result;
use hubcap_capture::firebird::quote;
use hubcap_capture::sql::{SqlFile, swap_case};
use hubcap_capture::{Routine, sql_file};
use hubcap_model::*;
use itertools::Itertools;

use super::wire::Connection;
use crate::catalogue::{flag, text};
use crate::{Catalogue, OwnTrigger, Row, is_own_table};

const SQL: SqlFile = sql_file!("firebird/catalogue.sql");

fn name(value: &Value) -> String {
    swap_case(text(value))
}

/// Sources come as bytes, since old databases have some that are not UTF-8.
fn source(value: &Value) -> String {
    if let Value::Blob(bytes) = value { String::from_utf8_lossy(bytes).into_owned() } else { String::new() }
}

/// `knows_encoding` says that the user has named what columns declared as NONE hold.
pub fn read(connection: &mut Connection, knows_encoding: bool) -> Result<Catalogue> {
    let listed = connection.query(SQL.get("tables"), &[])?;
    let generators = connection.query(SQL.get("generators"), &[])?.iter().map(|row| name(&row[0])).collect();
    let mut by_owner = |statement: &str| {
        anyhow::Ok(connection.query(SQL.get(statement), &[])?.into_iter().into_group_map_by(|row| name(&row[0])))
    };
    let (columns, indexes, keys) = (by_owner("columns")?, by_owner("indexes")?, by_owner("foreign_keys")?);
    let (triggers, dependencies) = (by_owner("triggers")?, by_owner("dependencies")?);
    let mut catalogue = Catalogue { generators, ..Catalogue::default() };
    for row in &listed {
        let mut table = Table { name: name(&row[0]), ..Table::default() };
        let rows_of = |rows: &'_ HashMap<String, Vec<Row>>| rows.get(&name(&row[0])).cloned().unwrap_or_default();
        let passed_over = match row[1].as_int() {
            _ if is_own_table(&table.name) => None,
            Some(1) => Some("a view"),
            Some(2) => Some("an external file"),
            Some(4 | 5) => Some("a temporary table"),
            _ => None,
        };
        if let Some(what) = passed_over {
            catalogue.pass_over(table.name, what);
            continue;
        }
        rows_of(&columns).iter().for_each(|row| add_column(&mut table, row, knows_encoding));
        table.indexes = rows_of(&indexes).chunk_by(|a, b| a[1] == b[1]).map(|rows| index(&table, rows)).collect();
        table.primary_key = table.indexes.iter().filter(|index| index.primary).flat_map(Index::columns).collect();
        table.foreign_keys =
            rows_of(&keys).chunk_by(|a, b| a[1] == b[1]).filter_map(|rows| foreign_key(&table, rows)).collect();
        table.untranslated.extend(flag(&row[2]).then(|| "its CHECK constraints".to_owned()));
        for row in rows_of(&triggers) {
            if Routine::stem(&name(&row[1])).is_some() {
                // One that is switched off is not in its place.
                let on = if flag(&row[3]) { String::new() } else { quote(&table.name) };
                catalogue.own_triggers.push(OwnTrigger { name: name(&row[1]), table: Some(on) });
            } else if !flag(&row[3]) {
                let used = dependencies.get(&name(&row[1])).map_or(&[][..], Vec::as_slice);
                let trigger = trigger(&row, used);
                find_generators(&mut table, &trigger, used);
                table.add_trigger(trigger);
            }
        }
        catalogue.add(table);
    }
    leave_out_autonomous_writes(&mut catalogue.tables);
    Ok(catalogue)
}

/// Such a write is committed before any guard could take it back, so every node would add it once more.
fn leave_out_autonomous_writes(tables: &mut [Table]) {
    let triggers = tables.iter().flat_map(|table| &table.triggers).filter_map(|trigger| {
        let code = trigger.code().to_lowercase();
        Some(Trigger { body: code.split_once("autonomous")?.1.to_owned(), ..trigger.clone() })
    });
    for (trigger, at) in triggers.collect_vec().iter().cartesian_product(0..tables.len()) {
        let name = tables[at].name.as_str();
        if [&["into", name][..], &["update", name], &["delete", "from", name]].iter().any(|words| trigger.says(words)) {
            let why = format!(
                "trigger {} writes it in an autonomous transaction; leave it out, and each node fills its own",
                trigger.name
            );
            tables[at].obstacle = Some(why);
        }
    }
}

/// The kind, and the type without its character set.
fn type_of(row: &Row) -> (Kind, String) {
    let number = |at: usize| row[at].as_int().unwrap_or(0);
    let (subtype, decimals, is_octets) = (number(3), -number(4), text(&row[7]) == "OCTETS");
    let same = |kind, name: &str| (kind, name.to_owned());
    let integer = |bits, digits, precision, name: &str| {
        let kind = if decimals == 0 {
            Kind::Int { bits, unsigned: false }
        } else {
            Kind::Decimal(i16::try_from(decimals).ok().map(|scale| (digits, scale)))
        };
        let precision = if number(5) > 0 { number(5) } else { precision };
        match (subtype, decimals) {
            (0, 0) => same(kind, name),
            _ => (kind, format!("{}({precision},{decimals})", if subtype == 2 { "DECIMAL" } else { "NUMERIC" })),
        }
    };
    match number(2) {
        7 => integer(16, 5, 4, "SMALLINT"),
        8 => integer(32, 10, 9, "INTEGER"),
        16 => integer(64, 19, 18, "BIGINT"),
        10 => same(Kind::Float { single: true }, "FLOAT"),
        27 => same(Kind::Float { single: false }, "DOUBLE PRECISION"),
        12 => same(Kind::Date, "DATE"),
        13 => same(Kind::Time(4), "TIME"),
        35 => same(Kind::Timestamp(4), "TIMESTAMP"),
        23 => same(Kind::Bool, "BOOLEAN"),
        code @ (14 | 37) => {
            let (size, padded) = (u32::try_from(number(6)).ok(), code == 14);
            let kind =
                if is_octets { Kind::Blob { max_bytes: size, padded } } else { Kind::Text { max_chars: size, padded } };
            (kind, format!("{}({})", if padded { "CHAR" } else { "VARCHAR" }, number(6)))
        }
        261 => (if subtype == 1 && !is_octets { Kind::TEXT } else { Kind::BLOB }, format!("BLOB SUB_TYPE {subtype}")),
        code => (Kind::Other, format!("type {code}")),
    }
}

fn add_column(table: &mut Table, row: &Row, knows_encoding: bool) {
    let (column, (kind, native)) = (name(&row[1]), type_of(row));
    let has_charset = matches!(kind, Kind::Text { .. } | Kind::Blob { max_bytes: Some(_), .. });
    let charset = has_charset.then(|| row[7].as_str().unwrap_or("NONE").to_owned());
    let obstacle = match &kind {
        _ if flag(&row[12]) => Some(ColumnObstacle::Array),
        Kind::Other => Some(ColumnObstacle::UnknownType),
        _ => (charset.as_deref() == Some("NONE") && !knows_encoding).then_some(ColumnObstacle::UnknownEncoding),
    };
    let default = (!row[10].is_null()).then(|| default_of(&source(&row[10]), &kind));
    table.untranslated.extend((default == Some(None)).then(|| format!("the default of {column}")));
    table.untranslated.extend(flag(&row[14]).then(|| format!("the domain of {column}")));
    table.columns.push(Column {
        name: column,
        collation: row[8].as_str().filter(|_| has_charset).map(str::to_owned),
        nullable: !flag(&row[9]),
        default: default.flatten().filter(|default| *default != ColumnDefault::Literal(Value::Null)),
        generated: flag(&row[11]),
        auto_numbered: !row[13].is_null(),
        counter: row[13].as_str().map(|generator| quote(&swap_case(generator))),
        kind,
        native,
        charset,
        obstacle,
        ..Column::default()
    });
}

/// A default that is a literal or the current time.
fn default_of(source: &str, kind: &Kind) -> Option<ColumnDefault> {
    let sql = source.trim().get("DEFAULT".len()..)?.trim();
    let (upper, is_temporal) = (sql.to_uppercase(), matches!(kind, Kind::Date | Kind::Time(_) | Kind::Timestamp(_)));
    let clocks = ["CURRENT_DATE", "CURRENT_TIME", "LOCALTIME"];
    if clocks.iter().any(|clock| upper.starts_with(clock))
        || (is_temporal && ["'NOW'", "'TODAY'"].contains(&upper.as_str()))
    {
        return Some(ColumnDefault::Now);
    }
    let quoted = sql.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')).map(|inner| inner.replace("''", "'"));
    Some(ColumnDefault::Literal(match (upper.as_str(), quoted) {
        ("NULL", _) => Value::Null,
        ("TRUE" | "FALSE", _) => (upper == "TRUE").into(),
        (_, Some(text)) => Some(text).filter(|text| !text.contains(char::REPLACEMENT_CHARACTER))?.into(),
        _ => sql.parse().map(Value::Int).ok().or_else(|| Value::decimal(sql))?,
    }))
}

fn index(table: &Table, rows: &[Row]) -> Index {
    let part = |row: &Row| IndexPart {
        column: table.column_named(&name(&row[5])),
        descending: flag(&row[4]),
        ..IndexPart::default()
    };
    let (unique, primary, computed) = (flag(&rows[0][2]), flag(&rows[0][3]), rows[0][5].is_null());
    Index {
        name: name(&rows[0][1]),
        unique,
        primary,
        computed,
        parts: rows.iter().map(part).collect(),
        predicate: None,
    }
}

fn foreign_key(table: &Table, rows: &[Row]) -> Option<ForeignKey> {
    // A key that names no action shows as RESTRICT.
    let action = |words: &Value| Referential::from_sql(&text(words).replace("RESTRICT", "NO ACTION"));
    Some(ForeignKey {
        columns: rows.iter().map(|row| table.column_named(&name(&row[2]))).collect::<Option<_>>()?,
        parent: name(&rows[0][3]),
        parent_columns: rows.iter().map(|row| name(&row[4])).collect(),
        on_delete: action(&rows[0][5]),
        on_update: action(&rows[0][6]),
        deferred: false,
    })
}

/// Its type plus one has a bit for AFTER, and then two bits for each of its events.
fn trigger(row: &Row, used: &[Row]) -> Trigger {
    let bits = row[2].as_int().unwrap_or(0) + 1;
    let events = [1, 3, 5].into_iter().filter_map(|shift| {
        [None, Some(Event::Insert), Some(Event::Update), Some(Event::Delete)]
            [usize::try_from((bits >> shift) & 3).ok()?]
    });
    let body = source(&row[4]);
    let trigger =
        Trigger { name: name(&row[1]), events: events.collect(), is_before: bits & 1 == 0, body, calls_routine: false };
    // Vendors strip the source, and then anything may be in it.
    let calls_routine = row[4].is_null() || trigger.mentions("execute") || used.iter().any(|row| flag(&row[3]));
    Trigger { calls_routine, ..trigger }
}

/// Finds the unique columns that `trigger` gives a generator's next value as it is. An id that is computed from one
/// has a scheme of the application's, which a moved generator would break.
fn find_generators(table: &mut Table, trigger: &Trigger, used: &[Row]) {
    let squeeze = |text: &str| text.to_uppercase().replace(|letter: char| letter.is_whitespace() || letter == '"', "");
    let body = squeeze(&trigger.code());
    let is_numbering = trigger.is_before && trigger.events.contains(&Event::Insert);
    let unique = table.indexes.iter().filter(|index| index.unique).flat_map(Index::columns).collect_vec();
    for (at, row) in unique.into_iter().cartesian_product(used.iter().filter(|row| is_numbering && flag(&row[2]))) {
        let (column, generator) = (format!("NEW.{}", squeeze(&table.columns[at].name)), squeeze(text(&row[1])));
        let is_assigned = [format!("GEN_ID({generator},1)"), format!("NEXTVALUEFOR{generator}")].iter().any(|next| {
            let forms = [
                format!("{column}={next};"),
                format!("{column}=COALESCE({column},{next});"),
                format!("SELECT{next}FROMRDB$DATABASEINTO{column};"),
            ];
            forms.iter().any(|form| body.contains(form))
        });
        if is_assigned && table.columns[at].kind.int_range().is_some() {
            (table.columns[at].auto_numbered, table.columns[at].counter) = (true, Some(quote(&name(&row[1]))));
        }
    }
}
