//! SQLite's triggers. They are plain SQL that any program's SQLite runs; `sql/sqlite/capture.sql` has the templates.

use hubcap_model::{Affinity, Column, ColumnDefault, Dialect, Index, Table, Trait};
use itertools::Itertools;

use crate::Role;
use crate::log::Log;
use crate::sql::{self, SqlFile};
use crate::{Replicated, Routine, sql_file};

const SQL: SqlFile = sql_file!("sqlite/capture.sql");

pub fn quote(name: &str) -> String {
    sql::quote(Dialect::Sqlite, name)
}

/// Whether an update changed `column`. A plain comparison misses `a` to `A` under NOCASE, and `1` to `1.0` where no
/// affinity makes them one.
pub fn changed(column: &Column) -> String {
    let name = quote(&column.name);
    let differs = format!("OLD.{name} IS NOT NEW.{name} COLLATE BINARY");
    match column.affinity {
        Some(Affinity::None) => format!("{differs} OR typeof(OLD.{name}) <> typeof(NEW.{name})"),
        _ => differs,
    }
}

/// Joins conditions as a balanced tree, since SQLite limits an expression's depth to 1,000.
pub fn any(conditions: &[String]) -> String {
    match conditions {
        [] => "0".to_owned(),
        [only] => only.clone(),
        _ => {
            let (left, right) = conditions.split_at(conditions.len() / 2);
            format!("({} OR {})", any(left), any(right))
        }
    }
}

/// The column that is the rowid under another name, if there is one.
pub fn rowid_alias(table: &Table) -> Option<usize> {
    table.primary_key.first().copied().filter(|_| !table.indexes.iter().any(|index| index.primary))
}

pub fn triggers(replicated: &Replicated, log: &Log) -> Vec<Routine> {
    let table = &replicated.table;
    let key_of = |side| sql::column_list(Dialect::Sqlite, table, replicated.key.iter().copied(), side);
    let key_columns = || replicated.key.iter().map(|at| &table.columns[*at]);
    let key_changed = any(&key_columns().map(changed).collect_vec());
    let previous = key_columns().map(|column| format!("CASE WHEN {key_changed} THEN OLD.{} END", quote(&column.name)));
    let sides = |field| format!("OLD.{0}, NEW.{0}", quote(&replicated.field(field).name));
    let unique = || table.indexes.iter().filter(|index| index.unique);
    let indexed = unique().flat_map(Index::columns).chain(rowid_alias(table)).unique().collect_vec();
    let is_computed = unique().any(|index| index.computed) || indexed.iter().any(|at| table.columns[*at].generated);

    let common = [
        ("table", quote(&table.name)),
        ("log", log.table.name.clone()),
        ("now", SQL.get("now").to_owned()),
        ("key_columns", log.key_columns()),
        ("key", key_of("")),
    ];
    let fill = |template: &str, more: &[(&str, &str)]| {
        let common = common.iter().map(|(name, value)| (*name, value.as_str()));
        SQL.fill(template, &common.chain(more.iter().copied()).collect_vec())
    };
    let probes =
        |is_update| clashes(replicated, is_update).iter().map(|clash| fill("probe", &[("clash", clash)])).join(";\n  ");
    let trigger = |template: &str, more: &[(&str, &str)]| {
        let sql = |name: &str| format!("{}{}", newer_than(table), fill(template, &[more, &[("name", name)]].concat()));
        Routine::new(&format!("rpl_{}_{template}", replicated.id), Some(&quote(&table.name)), Role::Vital, sql)
    };
    let has_local_columns = replicated.local_columns().next().is_some();
    let capture = [
        trigger("insert", &[("new_key", &key_of("NEW."))]),
        trigger("delete", &[("old_key", &key_of("OLD."))]),
        trigger(
            "update",
            &[
                ("of", &if has_local_columns { update_of(table, replicated.columns()) } else { String::new() }),
                ("key_changed", &key_changed),
                ("new_key", &key_of("NEW.")),
                ("previous_key_columns", &log.previous_key_columns()),
                ("previous_key", &previous.format(", ").to_string()),
                ("edit_columns", &log.edit_columns()),
                ("edit_values", &log.edit_values(log.masks(|field| changed(replicated.field(field))), sides)),
            ],
        ),
        trigger("insert_replaces", &[("probes", &probes(false))]),
        trigger(
            "update_replaces",
            &[
                ("of", &if is_computed { String::new() } else { update_of(table, indexed.iter().copied()) }),
                ("probes", &probes(true)),
            ],
        ),
    ];
    capture
        .into_iter()
        .chain(Routine::refusals(replicated, Dialect::Sqlite, SQL, &["INSERT", "UPDATE", "DELETE"]))
        .collect()
}

/// `UPDATE OF` goes by the name in the statement, and a rowid has three more.
fn update_of(table: &Table, columns: impl Iterator<Item = usize>) -> String {
    let aliases = if table.has(Trait::WithoutRowid) { "" } else { ", rowid, oid, _rowid_" };
    format!(" OF {}{aliases}", sql::column_list(Dialect::Sqlite, table, columns, ""))
}

/// The newest trigger fires first, and its `RAISE(IGNORE)` skips the older ones. This comment changes with the
/// application's triggers, and so has ours made anew.
fn newer_than(table: &Table) -> String {
    let theirs = table.triggers.iter().map(|trigger| &trigger.body).collect_vec();
    if theirs.is_empty() { String::new() } else { format!("/* {} */ ", hubcap_session::codec::short_id(&theirs)) }
}

/// For each thing that is unique in the table, the condition under which another row stands in `NEW`'s way.
pub fn clashes(replicated: &Replicated, is_update: bool) -> Vec<String> {
    let table = &replicated.table;
    let hidden = ["rowid", "oid", "_rowid_"]
        .into_iter()
        .find(|name| table.column_named(name).is_none() && !table.has(Trait::WithoutRowid));
    let rowid = rowid_alias(table).map(|at| quote(&table.columns[at].name)).or(hidden.map(str::to_owned));
    let indexes = table.indexes.iter().filter(|index| index.unique).map(|index| clash(table, index));
    let is_same_row =
        replicated.key.iter().map(|at| format!("{0} IS OLD.{0}", quote(&table.columns[*at].name))).join(" AND ");
    let besides = if is_update { format!(" AND NOT ({is_same_row})") } else { String::new() };
    rowid.map(|name| format!("{name} = NEW.{name}")).into_iter().chain(indexes).map(|clash| clash + &besides).collect()
}

/// The condition under which a stored row stands in `NEW`'s way in a unique index.
fn clash(table: &Table, index: &Index) -> String {
    let parts = index.parts.iter().map(|part| {
        let collate = part.collation.iter().map(|name| format!(" COLLATE {}", quote(name))).join("");
        match (part.column, &part.expression) {
            (Some(at), _) => match (&table.columns[at], quote(&table.columns[at].name)) {
                // REPLACE puts the default in place of a NULL only after the trigger has run.
                (Column { nullable: false, default: Some(ColumnDefault::Literal(default)), .. }, name) => {
                    format!("{name} = coalesce(NEW.{name}, {}){collate}", sql::literal(Dialect::Sqlite, default))
                }
                (_, name) => format!("{name} = NEW.{name}{collate}"),
            },
            (None, expression) => {
                let expression = expression.as_deref().unwrap_or("NULL");
                let lower = expression.to_lowercase();
                let used = table
                    .columns
                    .iter()
                    .filter(|column| lower.contains(&column.name.to_lowercase()) || column.name.contains('"'));
                let new = used.map(|column| format!(", NEW.{0} AS {0}", quote(&column.name))).join("");
                format!("({expression}) = (SELECT {expression} FROM (SELECT NULL{new})){collate}")
            }
        }
    });
    parts.chain(index.predicate.iter().map(|predicate| format!("({predicate})"))).join(" AND ")
}
