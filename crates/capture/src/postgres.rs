//! PostgreSQL's triggers. `sql/postgres/capture.sql` has the templates.

use hubcap_model::{Column, Dialect, ForeignKey, Kind, Referential, Table, Trait, find_table};
use itertools::Itertools;

use crate::Role;
use crate::log::Log;
use crate::sql::{self, SqlFile};
use crate::{Replicated, Routine, sql_file};

const SQL: SqlFile = sql_file!("postgres/capture.sql");
pub const TYPES: SqlFile = sql_file!("postgres/types.sql");

pub fn quote(name: &str) -> String {
    sql::quote(Dialect::Postgres, name)
}

pub fn quote_table(table: &Table) -> String {
    sql::quote_table(Dialect::Postgres, table)
}

/// Each table of an `INHERITS` hierarchy is replicated by itself.
pub fn only(table: &Table) -> &'static str {
    if table.has(Trait::Inherits) { "ONLY " } else { "" }
}

/// Comparing the stored bytes tells `1.0` from `1.00` and `a` from `A`, and works for types that have no `=`.
fn changed(column: &Column) -> String {
    let name = quote(&column.name);
    match column.kind {
        Kind::Bool | Kind::Int { .. } | Kind::Date | Kind::Timestamp(_) | Kind::Instant(_) | Kind::Uuid => {
            format!("OLD.{name} IS DISTINCT FROM NEW.{name}")
        }
        _ => format!("NOT record_image_eq(ROW(OLD.{name}), ROW(NEW.{name}))"),
    }
}

/// A function's body between dollar quotes that no name in it can close.
fn dollar_quoted(body: &str) -> String {
    let tag = (0..).map(|nth| format!("$rpl{}$", "_".repeat(nth))).find(|tag| !body.contains(tag)).unwrap_or_default();
    format!("{tag}\n{body}\n{tag}")
}

/// `all` are the database's tables.
pub fn triggers(replicated: &Replicated, log: &Log, all: &[Table]) -> Vec<Routine> {
    let (table, id) = (&replicated.table, replicated.id);
    let key_of = |side| sql::column_list(Dialect::Postgres, table, replicated.key.iter().copied(), side);

    let (log_name, key_columns) = (quote_table(&log.table), log.key_columns());
    let common = [("log", &*log_name), ("key_columns", &key_columns), ("now", TYPES.get("now"))];
    let truncated = SQL.fill("truncated", &[&common[..], &[("key", &key_of("")), ("only", only(table))]].concat());
    let variables = log.table.columns[2..].iter().map(|column| format!("v_{}", column.name)).collect_vec();
    let (keys, edits) = variables.split_at(2 * log.key_width);
    let (new_key, old_key) = keys.split_at(log.key_width);
    let assign = |variables: &[String], values: Vec<String>| {
        variables.iter().zip(values).map(|(name, value)| format!("{name} := {value};")).join(" ")
    };
    let key = |side: &str| {
        replicated.key.iter().map(|at| format!("{side}.{}", quote(&table.columns[*at].name))).collect_vec()
    };
    let sides = log
        .counters
        .iter()
        .flat_map(|field| ["OLD", "NEW"].map(|side| format!("{side}.{}", quote(&replicated.field(*field).name))));
    let edit_values = log.masks(|field| changed(replicated.field(field))).into_iter().chain(sides).collect();
    let declarations = variables.iter().map(|name| format!("\n  {name} {log_name}.{}%TYPE;", &name[2..]));
    // Connections keep their plans of a function, so a retyped column must bring a new one.
    let types =
        hubcap_session::codec::short_id(&replicated.columns().map(|at| &table.columns[at].native).collect_vec());
    let values = [
        ("declarations", &*declarations.format("").to_string()),
        ("types", &types),
        ("take_new_key", &assign(new_key, key("NEW"))),
        ("take_old_key", &assign(new_key, key("OLD"))),
        ("take_previous_key", &assign(old_key, key("OLD"))),
        ("take_edits", &assign(edits, edit_values)),
        ("key", &new_key.join(", ")),
        ("previous_key", &old_key.join(", ")),
        ("edits", &edits.iter().map(|name| format!(", {name}")).join("")),
        ("key_changed", &replicated.key.iter().map(|at| changed(&table.columns[*at])).join(" OR ")),
        ("previous_key_columns", &log.previous_key_columns()),
        ("edit_columns", &log.edit_columns()),
        ("truncated", &sql::literal(Dialect::Postgres, &truncated.into())),
    ];
    let qualified = |name: &str| log.table.schema.iter().map(|schema| quote(schema)).chain([quote(name)]).join(".");
    let function = |stem: &str, template: &str, body: &str| {
        let body = dollar_quoted(body);
        Routine::new(&format!("rpl_{id}_{stem}"), None, role(template), |name| {
            SQL.fill(template, &[("name", &qualified(name)), ("body", &body)])
        })
    };
    let trigger = |stem: &str, template: &str, on: &Table, function: &Routine, place: &str| {
        let (on, function) = (quote_table(on), qualified(&function.name));
        let sql = |name: &str| {
            SQL.fill(template, &[("name", &quote(name)), ("table", &on), ("function", &function), ("place", place)])
        };
        Routine::new(stem, Some(&on), role(template), sql)
    };

    let capture = function("capture", "function", &SQL.fill("capture", &[&common[..], &values].concat()));
    let mut routines = vec![capture.clone(), trigger(&format!("rpl_{id}_rows"), "rows", table, &capture, "")];
    // A row trigger reaches every partition by itself, but a TRUNCATE trigger does not.
    let truncatable = std::iter::once(table).chain(&table.partitions);
    routines.extend(truncatable.map(|on| trigger(&format!("rpl_{id}_truncate"), "truncate", on, &capture, "")));
    if replicated.plan.scope.is_read_only {
        let refuse =
            function("refuse", "function", &SQL.fill("refuse", &[("message", &replicated.refusal(Dialect::Postgres))]));
        let tables = std::iter::once(table).chain(&table.partitions);
        let triggers = tables.map(|on| trigger(&format!("rpl_{id}_no_write"), "refuse_trigger", on, &refuse, ""));
        routines.extend([refuse.clone()].into_iter().chain(triggers));
    }
    if all.iter().any(|table| !table.triggers.is_empty()) {
        // The prefix is in the function too, so that a new one replaces the function and with it the triggers.
        let last = after_all_names(table);
        let guard =
            function("guard", "guard_function", &format!("-- {}\n{}", hex::encode(&last), guard_body(replicated, all)));
        let places = [("!".to_owned(), "first"), (last, "last")];
        let triggers = places
            .map(|(sign, place)| trigger(&format!("{sign}rpl_{id}_{place}"), "guard_trigger", table, &guard, place));
        routines.extend([guard].into_iter().chain(triggers));
    }
    routines
}

fn role(template: &str) -> Role {
    match template {
        "rows" => Role::Vital,
        "function" | "truncate" | "refuse_trigger" => Role::Capture,
        _ => Role::Guard,
    }
}

/// A prefix that sorts after the name of each of the table's triggers. Letters beyond ASCII sort after `~`.
fn after_all_names(table: &Table) -> String {
    const ROOM: usize = 36;
    let last = table.triggers.iter().map(|trigger| trigger.name.as_str()).max().unwrap_or_default();
    let beyond = last.split(|letter| letter < '~').next().unwrap_or_default();
    match beyond.chars().next().filter(|_| beyond.len() > ROOM) {
        Some(first) => format!("{}~", (first..=char::MAX).nth(1).unwrap_or(first)),
        None => format!("{beyond}~"),
    }
}

fn guard_body(replicated: &Replicated, all: &[Table]) -> String {
    let table = &replicated.table;
    let name = |at: usize| quote(&table.columns[at].name);
    let parent_is_gone = |key: &ForeignKey| {
        let pairs = || key.columns.iter().zip(&key.parent_columns);
        let is_set = pairs().map(|(ours, _)| format!("OLD.{} IS NOT NULL", name(*ours))).join(" AND ");
        let refers = pairs().map(|(ours, theirs)| format!("p.{} = OLD.{}", quote(theirs), name(*ours))).join(" AND ");
        Some(format!(
            "({is_set} AND NOT EXISTS (SELECT FROM {} p WHERE {refers}))",
            quote_table(find_table(all, &key.parent)?)
        ))
    };
    let acts = |action: Referential| !matches!(action, Referential::NoAction | Referential::Restrict);
    let any_gone = |test: &dyn Fn(&ForeignKey) -> bool| {
        table
            .foreign_keys
            .iter()
            .filter(|key| test(key))
            .filter_map(parent_is_gone)
            .reduce(|a, b| format!("{a} OR {b}"))
    };
    let keep_old = replicated.columns().map(|at| {
        let keep = format!("NEW.{0} := OLD.{0};", name(at));
        let cascade = any_gone(&|key| key.columns.contains(&at) && (acts(key.on_update) || acts(key.on_delete)));
        cascade.map_or(keep.clone(), |cascade| format!("IF NOT ({cascade}) THEN {keep} END IF;"))
    });
    let restore = replicated.columns().zip(1..).map(|(at, nth)| format!("NEW.{} := saved[{nth}];", name(at)));
    let values = [
        ("is_cascade", &*any_gone(&|key| key.on_delete == Referential::Cascade).unwrap_or("false".to_owned())),
        ("keep_old", &keep_old.format("\n    ").to_string()),
        ("save", &replicated.columns().map(|at| format!("NEW.{}::text", name(at))).join(", ")),
        ("restore", &restore.format("\n    ").to_string()),
    ];
    SQL.fill("guard", &values)
}
