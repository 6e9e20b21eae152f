//! Triggers that keep the application's own from changing replicated columns during an apply.
//!
//! A MySQL trigger cannot write the table whose statement fired it. So a write to another table than the one that
//! hubcap is writing is the application's doing.

use hubcap_model::{Dialect, Event, Table};
use itertools::Itertools;

use super::{SQL, declare_like, quote};
use crate::Role;
use crate::side_effects::{self, Noted};
use crate::sql::column_list;
use crate::{Replicated, Routine};

pub fn stored_columns(table: &Table) -> impl Iterator<Item = usize> {
    (0..table.columns.len()).filter(|at| !table.columns[*at].generated)
}

pub(super) fn may_be_written(table: &Table, all: &[Table]) -> bool {
    let mut others = all.iter().filter(|other| other.name != table.name).flat_map(|other| &other.triggers);
    others.any(|trigger| side_effects::may_write(trigger, table))
}

/// The statement that creates the table in which `guard_undo` notes rows, if `replicated` needs one.
pub fn undo_table(replicated: &Replicated, all: &[Table]) -> Option<String> {
    let table = &replicated.table;
    let columns = stored_columns(table).map(|at| declare_like(&table.columns[at])).join(", ");
    side_effects::may_reach(table, all)
        .then(|| SQL.fill("undo_table", &[("id", &replicated.id.to_string()), ("columns", &columns)]))
}

pub fn triggers(replicated: &Replicated, all: &[Table]) -> Vec<Routine> {
    let (table, id, on) = (&replicated.table, replicated.id.to_string(), quote(replicated.name()));
    // The application's triggers are in every guard's text, so that a new one of theirs puts ours around it again.
    let theirs = hubcap_session::codec::short_id(&table.triggers.iter().map(|trigger| &trigger.name).collect_vec());
    let guard = |template: &str, event: &str, more: &[(&str, &str)]| {
        let values = [("event", event), ("table", &on), ("id", &id)];
        let sql =
            |name: &str| format!("/* {theirs} */ {}", SQL.fill(template, &[&values, more, &[("name", name)]].concat()));
        Routine::new(&format!("rpl_{id}_{template}"), Some(&on), Role::Guard, sql)
    };
    let assign = |form: &dyn Fn(usize, String) -> String| {
        replicated.columns().enumerate().map(|(nth, at)| form(nth, quote(&table.columns[at].name))).join(", ")
    };
    let mut guards = Vec::new();
    for (event, word) in [(Event::Insert, "INSERT"), (Event::Update, "UPDATE")] {
        if let Some(first) = table.triggers.iter().find(|trigger| trigger.is_before && trigger.events.contains(&event))
        {
            let (save, restore) = (
                assign(&|nth, name| format!("@rpl_{nth} = NEW.{name}")),
                assign(&|nth, name| format!("NEW.{name} = @rpl_{nth}")),
            );
            guards.push(guard("guard_first", word, &[("first", &quote(&first.name)), ("save", &save)]));
            guards.push(guard(
                "guard_last",
                word,
                &[("condition", &format!("@rpl_applying = {id}")), ("restore", &restore)],
            ));
        }
    }
    if may_be_written(table, all) {
        let keep_old = assign(&|_, name| format!("NEW.{name} = OLD.{name}"));
        guards.push(guard(
            "guard_last",
            "UPDATE",
            &[("condition", &format!("@rpl_applying <> {id}")), ("restore", &keep_old)],
        ));
        let columns = |prefix| column_list(Dialect::Mysql, table, stored_columns(table), prefix);
        for (event, noted, side) in [("INSERT", Noted::Inserted, "NEW."), ("DELETE", Noted::Deleted, "OLD.")] {
            guards.push(guard(
                "guard_undo",
                event,
                &[("columns", &columns("")), ("noted", &(noted as i64).to_string()), ("values", &columns(side))],
            ));
        }
    }
    guards
}
