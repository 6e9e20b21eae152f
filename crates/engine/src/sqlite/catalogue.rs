//! Reads SQLite's schema.

use std::collections::HashMap;

use anyhow::Result;
use hubcap_capture::sql::SqlFile;
use hubcap_capture::sqlite::{quote, rowid_alias};
use hubcap_capture::{Routine, sql_file};
use hubcap_model::*;
use itertools::Itertools;
use rusqlite::Connection;

use super::create::{affinity_of, kind_of};
use super::tokens::{self, Token};
use super::values::query;
use crate::catalogue::{flag, text};
use crate::{Catalogue, OwnTrigger, is_own_table};

pub const SQL: SqlFile = sql_file!("sqlite/catalogue.sql");

const BUILT_IN_COLLATIONS: [&str; 3] = ["BINARY", "NOCASE", "RTRIM"];

pub fn read(connection: &Connection) -> Result<Catalogue> {
    let objects = query(connection, SQL.get("objects"), &[])?;
    let (triggers, others): (Vec<_>, Vec<_>) = objects.iter().partition(|object| text(&object[0]) == "trigger");
    let sources: HashMap<_, _> = others.iter().map(|object| (text(&object[1]), text(&object[3]))).collect();
    let listed = query(connection, SQL.get("tables"), &[])?;
    let named = |kind: &str| listed.iter().filter(|row| text(&row[1]) == kind).map(|row| text(&row[0])).collect_vec();
    let owns = |owner: &str, name: &str| name.strip_prefix(owner).is_some_and(|rest| rest.starts_with('_'));
    // SQLite knows the shadow tables only of the modules that it has loaded.
    let (mut unknown_modules, shadows) = (named("virtual"), named("shadow"));
    unknown_modules.retain(|owner| !shadows.iter().any(|shadow| owns(owner, shadow)));

    let mut catalogue = Catalogue::default();
    for row in &listed {
        let name = text(&row[0]);
        let passed_over = match text(&row[1]) {
            "view" => "a view",
            "virtual" => "a virtual table",
            kind if kind == "shadow" || unknown_modules.iter().any(|owner| owns(owner, name)) => {
                "part of a virtual table"
            }
            _ => {
                let traits = [(Trait::WithoutRowid, flag(&row[2])), (Trait::Strict, flag(&row[3]))];
                let traits = traits.into_iter().filter_map(|(found, is_set)| is_set.then_some(found)).collect();
                catalogue.add(read_table(
                    connection,
                    Table { name: name.to_owned(), traits, ..Table::default() },
                    &sources,
                )?);
                continue;
            }
        };
        catalogue.pass_over(name.to_owned(), passed_over);
    }
    name_implied_parent_columns(&mut catalogue.tables);
    for trigger in triggers {
        let (name, on, sql) = (text(&trigger[1]), text(&trigger[2]), text(&trigger[3]));
        if Routine::stem(name).is_some() {
            catalogue.own_triggers.push(OwnTrigger { name: name.to_owned(), table: Some(quote(on)) });
            // It renames a column in our triggers too, and refuses to drop one that they name.
            let table = catalogue.tables.iter_mut().find(|table| table.name.eq_ignore_ascii_case(on));
            let columns = table
                .filter(|_| Routine::stem(name).is_some_and(|stem| stem.ends_with("_update")))
                .into_iter()
                .flat_map(|table| &mut table.columns);
            let named = columns.filter(|column| sql.contains(&format!("OLD.{} IS NOT", quote(&column.name))));
            named.zip(0..).for_each(|(column, serial)| column.serial = Some(serial));
        } else if let Some(table) = catalogue.tables.iter_mut().find(|table| table.name.eq_ignore_ascii_case(on)) {
            let events = [("INSERT", Event::Insert), ("UPDATE", Event::Update), ("DELETE", Event::Delete)];
            let event = tokens::split(sql).iter().find_map(|token| events.into_iter().find(|(word, _)| token.is(word)));
            let events = event.into_iter().map(|(_, event)| event).collect();
            let is_before = tokens::find(&tokens::split(sql), &["AFTER"]).is_none();
            table.add_trigger(Trigger {
                name: name.to_owned(),
                events,
                is_before,
                body: sql.to_owned(),
                calls_routine: false,
            });
        }
    }
    Ok(catalogue)
}

fn read_table(connection: &Connection, mut table: Table, sources: &HashMap<&str, &str>) -> Result<Table> {
    let name = [Value::from(table.name.as_str())];
    let words = tokens::split(sources.get(table.name.as_str()).unwrap_or(&""));
    let (items, _) = tokens::list(&words);
    let mut key = Vec::new();
    for (at, row) in query(connection, SQL.get("columns"), &name)?.iter().enumerate() {
        let (name, native) = (text(&row[0]).to_owned(), text(&row[1]).to_owned());
        let outermost =
            items.get(at).into_iter().copied().flatten().filter(|token| token.depth == 1).copied().collect_vec();
        let default = row[3].as_str().map(|sql| default_of(sql, &kind_of(&native)));
        if default == Some(None) {
            table.untranslated.push(format!("the default of {name}"));
        }
        key.extend(flag(&row[4]).then(|| (row[4].as_int(), at)));
        table.columns.push(Column {
            kind: kind_of(&native),
            affinity: Some(affinity_of(&native, table.has(Trait::Strict))),
            collation: tokens::find(&outermost, &["COLLATE"]).and_then(|at| outermost.get(at + 1)).map(Token::unquoted),
            nullable: !flag(&row[2]),
            default: default.flatten().filter(|default| *default != ColumnDefault::Literal(Value::Null)),
            generated: flag(&row[5]),
            name,
            native,
            ..Column::default()
        });
    }
    table.primary_key = key.into_iter().sorted().map(|(_, at)| at).collect();
    if is_own_table(&table.name) {
        return Ok(table);
    }
    table.indexes = read_indexes(connection, &name, sources)?;
    table.foreign_keys = read_foreign_keys(connection, &table, &items)?;
    if let Some(at) = rowid_alias(&table) {
        table.columns[at] = Column { auto_numbered: true, nullable: false, ..table.columns[at].clone() };
    }
    let says = |keywords: &[&str]| tokens::find(&words, keywords).is_some();
    table.traits.extend(says(&["ON", "CONFLICT"]).then_some(Trait::ResolvesConflicts));
    table.traits.extend(says(&["AUTOINCREMENT"]).then_some(Trait::Autoincrement));
    table.untranslated.extend(says(&["ON", "CONFLICT"]).then(|| "its ON CONFLICT clauses".to_owned()));
    table.untranslated.extend(says(&["CHECK", "("]).then(|| "its CHECK constraints".to_owned()));
    let mut collations = table.indexes.iter().flat_map(|index| &index.parts).flat_map(|part| &part.collation);
    table.obstacle = collations.find(|name| !is_built_in_collation(name)).map(|name| {
        format!("an index of it uses the collation {name}, which only the application has; leave the table out")
    });
    Ok(table)
}

pub fn is_built_in_collation(name: &str) -> bool {
    BUILT_IN_COLLATIONS.iter().any(|known| known.eq_ignore_ascii_case(name))
}

fn read_indexes(connection: &Connection, table: &[Value], sources: &HashMap<&str, &str>) -> Result<Vec<Index>> {
    let rows = query(connection, SQL.get("indexes"), table)?;
    let index = |rows: &[Vec<Value>]| {
        let (name, sql) = (text(&rows[0][0]), sources.get(text(&rows[0][0])).unwrap_or(&""));
        let words = tokens::split(sql);
        let (items, rest) = tokens::list(&words);
        let parts = rows.iter().enumerate().map(|(nth, row)| {
            let column = row[4].as_int().and_then(|at| at.try_into().ok());
            let expression = items.get(nth).filter(|_| column.is_none()).map(|item| match item {
                [expression @ .., order] if order.is("ASC") || order.is("DESC") => tokens::source(sql, expression),
                _ => tokens::source(sql, item),
            });
            let (descending, collation) = (flag(&row[5]), row[6].as_str().map(str::to_owned));
            IndexPart { column, descending, collation, expression: expression.map(str::to_owned) }
        });
        let parts = parts.collect_vec();
        Index {
            name: name.to_owned(),
            unique: flag(&rows[0][1]),
            primary: text(&rows[0][2]) == "pk",
            computed: flag(&rows[0][3]) || parts.iter().any(|part| part.column.is_none()),
            predicate: rest.split_first().map(|(_, predicate)| tokens::source(sql, predicate).to_owned()),
            parts,
        }
    };
    Ok(rows.chunk_by(|a, b| a[0] == b[0]).map(index).collect())
}

fn read_foreign_keys(connection: &Connection, table: &Table, items: &[&[Token<'_>]]) -> Result<Vec<ForeignKey>> {
    let rows = query(connection, SQL.get("foreign_keys"), &[table.name.as_str().into()])?;
    // The rows come in the order of declaration, as these clauses do.
    let mut clauses = items.iter().flat_map(|item| item.split(|token| token.is("REFERENCES")).skip(1));
    let keys = rows.chunk_by(|a, b| a[0] == b[0]).map(|rows| ForeignKey {
        columns: rows.iter().filter_map(|row| table.column_named(text(&row[2]))).collect(),
        parent: text(&rows[0][1]).to_owned(),
        parent_columns: rows.iter().filter_map(|row| row[3].as_str()).map(str::to_owned).collect(),
        on_delete: Referential::from_sql(text(&rows[0][4])),
        on_update: Referential::from_sql(text(&rows[0][5])),
        deferred: clauses.next().is_some_and(|clause| tokens::find(clause, &["INITIALLY", "DEFERRED"]).is_some()),
    });
    Ok(keys.collect())
}

/// `REFERENCES parent` without columns means the parent's primary key.
fn name_implied_parent_columns(tables: &mut [Table]) {
    let key_names = |table: &Table| table.primary_key.iter().map(|at| table.columns[*at].name.clone()).collect_vec();
    let keys: HashMap<_, _> = tables.iter().map(|table| (table.name.to_ascii_lowercase(), key_names(table))).collect();
    for key in tables.iter_mut().flat_map(|table| &mut table.foreign_keys).filter(|key| key.parent_columns.is_empty()) {
        key.parent_columns = keys.get(&key.parent.to_ascii_lowercase()).cloned().unwrap_or_default();
    }
}

/// A default that is a literal or the current time.
fn default_of(sql: &str, kind: &Kind) -> Option<ColumnDefault> {
    let clock = match kind {
        Kind::Date => ["CURRENT_DATE", "date"],
        Kind::Time(_) => ["CURRENT_TIME", "time"],
        _ => ["CURRENT_TIMESTAMP", "datetime"],
    };
    let value = match tokens::split(sql).as_slice() {
        [word] if word.is(clock[0]) => return Some(ColumnDefault::Now),
        [function, _, now, _] if function.is(clock[1]) && now.is("'now'") => return Some(ColumnDefault::Now),
        [word] if word.is("NULL") => Value::Null,
        [word] if word.is("TRUE") || word.is("FALSE") => word.is("TRUE").into(),
        [word] if word.text.starts_with(['\'', '"']) => word.unquoted().into(),
        [mark, digits] if mark.is("x") => hex::decode(digits.unquoted()).ok()?.into(),
        _ => sql.parse().map(Value::Int).or_else(|_| sql.parse().map(Value::Real)).ok()?,
    };
    Some(ColumnDefault::Literal(value))
}
