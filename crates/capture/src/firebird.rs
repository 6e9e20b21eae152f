//! Firebird's triggers. `sql/firebird/capture.sql` has the templates.

use hubcap_model::{Column, Dialect, Event, ForeignKey, Kind, Referential, Table};
use itertools::Itertools;

use crate::Role;
use crate::log::Log;
use crate::side_effects::{self, Noted};
use crate::sql::{self, SqlFile, column_list};
use crate::{Replicated, Routine, sql_file};

const SQL: SqlFile = sql_file!("firebird/capture.sql");
pub const TYPES: SqlFile = sql_file!("firebird/types.sql");

pub fn quote(name: &str) -> String {
    sql::quote(Dialect::Firebird, name)
}

/// The column's type, with its character set.
pub fn declare(column: &Column) -> String {
    let charset = column.charset.iter().map(|name| format!(" CHARACTER SET {}", quote(&name.to_lowercase())));
    std::iter::once(column.native.clone()).chain(charset).collect()
}

/// Conditions under which two values of `column` differ though they compare equal: by a collation, or by the blanks or
/// zeros at their ends.
fn hidden_differences(column: &Column, a: &str, b: &str) -> Vec<String> {
    let (Kind::Text { padded, .. } | Kind::Blob { padded, .. }) = column.kind else { return Vec::new() };
    let bytewise = column.charset.iter().filter(|_| column.collation.is_some()).map(|name| quote(&name.to_lowercase()));
    let by_bytes = bytewise.map(|collation| format!("{a} COLLATE {collation} <> {b} COLLATE {collation}"));
    by_bytes.chain((!padded).then(|| format!("OCTET_LENGTH({a}) <> OCTET_LENGTH({b})"))).collect()
}

/// A condition that an index serves, and that matches byte for byte.
pub fn exactly(column: &Column, name: &str, value: &str) -> String {
    let others = hidden_differences(column, name, value).into_iter().map(|differs| format!(" AND NOT ({differs})"));
    format!("{name} = {value}{}", others.format(""))
}

fn changed(column: &Column) -> String {
    let [old, new] = ["OLD", "NEW"].map(|side| format!("{side}.{}", quote(&column.name)));
    std::iter::once(format!("{old} IS DISTINCT FROM {new}")).chain(hidden_differences(column, &old, &new)).join(" OR ")
}

/// `all` are the database's tables.
pub fn triggers(replicated: &Replicated, log: &Log, all: &[Table]) -> Vec<Routine> {
    let (table, on) = (&replicated.table, quote(replicated.name()));
    let key_of = |side| column_list(Dialect::Firebird, table, replicated.key.iter().copied(), side);
    let sides = |field| format!("OLD.{0}, NEW.{0}", quote(&replicated.field(field).name));
    let values = [
        ("table", &*on),
        ("log", &log.table.name),
        ("now", TYPES.get("now")),
        ("key_columns", &log.key_columns()),
        ("new_key", &key_of("NEW.")),
        ("old_key", &key_of("OLD.")),
        ("key_changed", &replicated.key.iter().map(|at| changed(&table.columns[*at])).join(" OR ")),
        ("previous_key_columns", &log.previous_key_columns()),
        ("edit_columns", &log.edit_columns()),
        ("edit_values", &log.edit_values(log.masks(|field| changed(replicated.field(field))), sides)),
    ];
    let sql = |name: &str| SQL.fill("capture", &[&values[..], &[("name", &quote(name))]].concat());
    let capture = Routine::new(&format!("rpl_{}_capture", replicated.id), Some(&on), Role::Vital, sql);
    std::iter::once(capture)
        .chain(Routine::refusals(replicated, Dialect::Firebird, SQL, &["WRITE"]))
        .chain(Guards::of(replicated, all).into_iter().flat_map(|guards| guards.triggers()))
        .collect()
}

/// Without these the application's own statements would be refused, whether or not a trigger has anything to do.
pub fn grants(replicated: &Replicated, routine: &Routine) -> Vec<String> {
    let mut rights = vec![format!("INSERT ON rpl_log_{}", replicated.id)];
    if is_refusal(&routine.name) {
        rights = vec!["USAGE ON EXCEPTION rpl_read_only".to_owned()];
    } else if routine.role == Role::Guard {
        rights = vec![format!("ALL ON rpl_undo_{}", replicated.id)];
        rights.extend(cascading_keys(&replicated.table).map(|key| format!("SELECT ON {}", quote(&key.parent))));
        rights.extend(numbered(replicated).map(|(generator, _)| format!("USAGE ON SEQUENCE {generator}")));
    }
    rights.iter().unique().map(|right| format!("GRANT {right} TO TRIGGER {}", quote(&routine.name))).collect()
}

pub fn is_refusal(trigger: &str) -> bool {
    Routine::stem(trigger).is_some_and(|stem| stem.ends_with("_no_write"))
}

fn cascading_keys(table: &Table) -> impl Iterator<Item = &ForeignKey> {
    table
        .foreign_keys
        .iter()
        .filter(|key| [key.on_update, key.on_delete].iter().any(|action| *action != Referential::NoAction))
}

/// The generators that the table's own triggers might raise, each with its column.
fn numbered(replicated: &Replicated) -> impl Iterator<Item = (&str, &Column)> {
    let columns = replicated.columns().map(|at| &replicated.table.columns[at]);
    columns.filter_map(|column| Some((column.counter.as_deref().filter(|name| !name.starts_with("\"RDB$"))?, column)))
}

/// What keeps the application's triggers from changing a table's replicated columns during an apply.
pub struct Guards<'a> {
    replicated: &'a Replicated,
    /// The temporary table that they work in: an order, a [`side_effects::Noted`], the row's old key, and its columns.
    pub undo: Table,
}

impl<'a> Guards<'a> {
    /// `None` if no trigger can change the table.
    pub fn of(replicated: &'a Replicated, all: &[Table]) -> Option<Self> {
        let table = &replicated.table;
        let changes_new = table.triggers.iter().any(|trigger| trigger.is_before && trigger.events != [Event::Delete]);
        if !changes_new && !side_effects::may_reach(table, all) {
            return None;
        }
        let number = |name: &str| Column {
            name: name.to_owned(),
            kind: Kind::BIGINT,
            native: "BIGINT".to_owned(),
            ..Column::default()
        };
        let old_key = replicated.key.iter().map(|at| undo_column("k", &table.columns[*at]));
        let columns = [number("rpl_order"), number("rpl_noted")]
            .into_iter()
            .chain(old_key)
            .chain(stored(table).map(|at| undo_column("c", &table.columns[at])));
        Some(Self {
            replicated,
            undo: Table { name: format!("rpl_undo_{}", replicated.id), columns: columns.collect(), ..Table::default() },
        })
    }

    fn triggers(&self) -> [Routine; 2] {
        let (replicated, table) = (self.replicated, &self.replicated.table);
        let (id, on, name) =
            (replicated.id.to_string(), quote(&table.name), |at: usize| quote(&table.columns[at].name));
        let slots = |prefix, columns: &mut dyn Iterator<Item = usize>| {
            columns.map(|at| quote(&undo_column(prefix, &table.columns[at]).name)).collect_vec()
        };
        let old_key = slots("k", &mut replicated.key.iter().copied());
        let note = |noted: Noted, side| {
            let (columns, values) =
                (slots("c", &mut stored(table)).join(", "), column_list(Dialect::Firebird, table, stored(table), side));
            SQL.fill(
                "note",
                &[
                    ("undo", &self.undo.name),
                    ("columns", &columns),
                    ("noted", &(noted as i64).to_string()),
                    ("values", &values),
                ],
            )
        };
        let keep = |test: &dyn Fn(usize) -> bool| {
            replicated.columns().filter(|at| test(*at)).map(|at| format!("NEW.{0} = OLD.{0};", name(at))).join(" ")
        };
        let parent_is_gone = |key: &ForeignKey| {
            let pairs = || key.columns.iter().zip(&key.parent_columns);
            let is_set = pairs().map(|(ours, _)| format!("OLD.{} IS NOT NULL", name(*ours))).join(" AND ");
            let refers =
                pairs().map(|(ours, theirs)| format!("p.{} = OLD.{}", quote(theirs), name(*ours))).join(" AND ");
            format!("({is_set} AND NOT EXISTS (SELECT 1 FROM {} p WHERE {refers}))", quote(&key.parent))
        };
        let generators = |template| {
            let each = numbered(replicated).enumerate().map(|(nth, (generator, column))| {
                SQL.fill(
                    template,
                    &[
                        ("nth", &nth.to_string()),
                        ("generator", generator),
                        ("id", &format!("NEW.{}", quote(&column.name))),
                    ],
                ) + ";"
            });
            each.format("\n    ").to_string()
        };
        let values = [
            ("table", &*on),
            ("id", &id),
            ("undo", &self.undo.name),
            ("columns", &slots("c", &mut replicated.columns()).join(", ")),
            ("new", &column_list(Dialect::Firebird, table, replicated.columns(), "NEW.")),
            ("old_key_columns", &old_key.join(", ")),
            ("old_key", &column_list(Dialect::Firebird, table, replicated.key.iter().copied(), "OLD.")),
            (
                "is_saved",
                &old_key
                    .iter()
                    .zip(&replicated.key)
                    .map(|(slot, at)| format!("{slot} = OLD.{}", name(*at)))
                    .join(" AND "),
            ),
            ("note_delete", &note(Noted::Deleted, "OLD.")),
            ("note_insert", &note(Noted::Inserted, "NEW.")),
            ("note_cascade", &note(Noted::Detached, "OLD.")),
            ("is_cascade", &cascading_keys(table).map(parent_is_gone).chain(["FALSE".to_owned()]).join(" OR ")),
            ("keep_all_but_references", &keep(&|at| cascading_keys(table).all(|key| !key.columns.contains(&at)))),
            ("keep_old", &keep(&|_| true)),
            ("save_generators", &generators("save_generator")),
            ("restore_generators", &generators("restore_generator")),
        ];
        [("!", "first"), ("~", "last")].map(|(sign, place)| {
            let sql = |name: &str| SQL.fill(place, &[&values[..], &[("name", &quote(name))]].concat());
            Routine::new(&format!("{sign}rpl_{id}_{place}"), Some(&on), Role::Guard, sql)
        })
    }
}

fn stored(table: &Table) -> impl Iterator<Item = usize> {
    (0..table.columns.len()).filter(|at| !table.columns[*at].generated && !table.columns[*at].is_unreadable())
}

/// Where the undo table keeps `column`. Few changes of type are allowed, so another type has another name.
pub fn undo_column(prefix: &str, column: &Column) -> Column {
    let id = hubcap_session::codec::short_id(&(&column.name, declare(column)));
    Column { name: format!("{prefix}{id}"), ..column.clone() }
}
