//! MySQL's and MariaDB's triggers. `sql/mysql/capture.sql` has the templates.

mod cascades;
mod guards;

use hubcap_model::{Column, Dialect, Kind, Table};
use itertools::Itertools;

use crate::Role;
use crate::log::Log;
use crate::sql::{self, SqlFile};
use crate::{Replicated, Routine, sql_file};
pub use cascades::has_too_many_cascades;
pub use guards::{stored_columns, undo_table};

const SQL: SqlFile = sql_file!("mysql/capture.sql");

pub fn quote(name: &str) -> String {
    sql::quote(Dialect::Mysql, name)
}

/// A column of one of our tables that takes whatever `column` holds, and adds nothing of its own.
pub fn declare_like(column: &Column) -> String {
    let collate = column.collation.iter().map(|name| format!(" COLLATE {}", quote(name))).join("");
    format!("{} {}{collate} NULL", quote(&column.name), column.native)
}

/// `<=>` misses changes of case, accents and trailing blanks. A cast to bytes misses a FLOAT's last digits.
fn changed(column: &Column) -> String {
    let name = quote(&column.name);
    match column.kind {
        Kind::Text { .. } | Kind::Json | Kind::Other | Kind::Blob { .. } => {
            format!("NOT (CAST(OLD.{name} AS BINARY) <=> CAST(NEW.{name} AS BINARY))")
        }
        _ => format!("NOT (OLD.{name} <=> NEW.{name})"),
    }
}

fn on_gap(log: &Log) -> String {
    SQL.fill("on_gap", &[("log", &log.table.name), ("now", SQL.get("now"))])
}

/// `all` are the database's tables.
pub fn triggers(replicated: &Replicated, log: &Log, all: &[Table]) -> Vec<Routine> {
    let (table, on) = (&replicated.table, quote(replicated.name()));
    let key_of = |side| sql::column_list(Dialect::Mysql, table, replicated.key.iter().copied(), side);
    let sides = |field| format!("OLD.{0}, NEW.{0}", quote(&replicated.field(field).name));
    let values = [
        ("table", &*on),
        ("log", &log.table.name),
        ("now", SQL.get("now")),
        ("on_gap", &on_gap(log)),
        ("key_columns", &log.key_columns()),
        ("new_key", &key_of("NEW.")),
        ("old_key", &key_of("OLD.")),
        ("key_changed", &replicated.key.iter().map(|at| changed(&table.columns[*at])).join(" OR ")),
        ("previous_key_columns", &log.previous_key_columns()),
        ("edit_columns", &log.edit_columns()),
        ("edit_values", &log.edit_values(log.masks(|field| changed(replicated.field(field))), sides)),
    ];
    let own = ["insert", "update", "delete"].map(|template| {
        let sql = |name: &str| SQL.fill(template, &[&values[..], &[("name", name)]].concat());
        Routine::new(&format!("rpl_{}_{template}", replicated.id), Some(&on), Role::Vital, sql)
    });
    let refusals = Routine::refusals(replicated, Dialect::Mysql, SQL, &["INSERT", "UPDATE", "DELETE"]);
    own.into_iter()
        .chain(refusals)
        .chain(cascades::triggers(replicated, log, all))
        .chain(guards::triggers(replicated, all))
        .collect()
}
