//! Logs what cascades do, since MySQL fires no triggers for them.
//!
//! Each chain of foreign keys along which a change can reach the replicated table becomes one statement, in a trigger
//! on the table at the chain's top.

use hubcap_model::Dialect;
use hubcap_model::{ForeignKey, Referential, Table, find_table};
use itertools::Itertools;

use super::guards::{may_be_written, stored_columns};
use super::{SQL, changed, quote};
use crate::Role;
use crate::log::{Entry, Log};
use crate::side_effects::Noted;
use crate::sql::column_list;
use crate::{Replicated, Routine};

/// InnoDB refuses deeper cascades.
const MAX_DEPTH: usize = 15;
const MAX_CHAINS: usize = 300;

#[derive(Clone)]
struct Hop<'a> {
    child: &'a Table,
    key: &'a ForeignKey,
    parent: &'a Table,
    /// The parent's row is deleted; otherwise its referred columns change.
    is_delete: bool,
}

impl Hop<'_> {
    fn action(&self) -> Referential {
        if self.is_delete { self.key.on_delete } else { self.key.on_update }
    }

    fn deletes_child(&self) -> bool {
        self.is_delete && self.action() == Referential::Cascade
    }

    fn referred(&self) -> impl Iterator<Item = usize> {
        self.key.parent_columns.iter().filter_map(|name| self.parent.column_named(name))
    }
}

/// The chains that end at `table`, each from that table upwards. Stops once there are too many.
fn chains<'a>(table: &'a Table, all: &'a [Table]) -> Vec<Vec<Hop<'a>>> {
    let hops = |child: &'a Table| {
        let keys = child.foreign_keys.iter().filter_map(move |key| Some((key, find_table(all, &key.parent)?)));
        let hops =
            keys.flat_map(move |(key, parent)| [true, false].map(|is_delete| Hop { child, key, parent, is_delete }));
        hops.filter(|hop| matches!(hop.action(), Referential::Cascade | Referential::SetNull))
    };
    let mut chains = hops(table).map(|hop| vec![hop]).collect_vec();
    let mut next = 0;
    while next < chains.len() && chains.len() <= MAX_CHAINS {
        let chain = chains[next].clone();
        let top = &chain[chain.len() - 1];
        let causes = hops(top.parent).filter(|above| match top.is_delete {
            true => above.deletes_child(),
            false => !above.deletes_child() && top.referred().any(|column| above.key.columns.contains(&column)),
        });
        chains.extend(causes.filter(|_| chain.len() < MAX_DEPTH).map(|above| [&chain[..], &[above]].concat()));
        next += 1;
    }
    chains
}

pub fn has_too_many_cascades(table: &Table, all: &[Table]) -> bool {
    chains(table, all).len() > MAX_CHAINS
}

pub fn triggers(replicated: &Replicated, log: &Log, all: &[Table]) -> Vec<Routine> {
    let chains = chains(&replicated.table, all);
    let statements = chains.iter().filter_map(|chain| {
        let top = chain.last()?;
        Some((
            (quote(&top.parent.name), if top.is_delete { "DELETE" } else { "UPDATE" }),
            statement(replicated, log, chain)?,
        ))
    });
    let by_trigger = statements.into_group_map().into_iter().sorted();
    let triggers = by_trigger.map(|((ancestor, event), statements)| {
        let values = [
            ("event", event),
            ("on_gap", &super::on_gap(log)),
            ("ancestor", &ancestor),
            ("statements", &statements.join(";\n  ")),
        ];
        let sql = |name: &str| SQL.fill("cascade", &[&values[..], &[("name", name)]].concat());
        Routine::new(&format!("rpl_{}_cascade", replicated.id), Some(&ancestor), Role::Vital, sql)
    });
    triggers.chain(guards(replicated, &chains, all)).collect()
}

/// During an apply, these note what a trigger's delete is about to cascade to, so that it is undone with that delete.
fn guards(replicated: &Replicated, chains: &[Vec<Hop<'_>>], all: &[Table]) -> Vec<Routine> {
    let (table, id) = (&replicated.table, replicated.id.to_string());
    let [columns, values] = ["", "t0."].map(|prefix| column_list(Dialect::Mysql, table, stored_columns(table), prefix));
    let statements = chains.iter().filter_map(|chain| {
        let top = chain.last().filter(|top| top.is_delete && may_be_written(top.parent, all))?;
        let noted = if chain[0].deletes_child() { Noted::Deleted } else { Noted::Detached };
        let values = [
            ("id", &*id),
            ("columns", &columns),
            ("noted", &(noted as i64).to_string()),
            ("values", &values),
            ("reached", &reached(chain)),
        ];
        Some((quote(&top.parent.name), SQL.fill("note_reached", &values)))
    });
    let guard = |(ancestor, statements): (String, Vec<String>)| {
        let values = [("id", &*id), ("ancestor", &ancestor), ("statements", &statements.join(";\n  "))];
        let sql = |name: &str| SQL.fill("guard_cascade", &[&values[..], &[("name", name)]].concat());
        Routine::new(&format!("rpl_{id}_guard_undo"), Some(&ancestor), Role::Guard, sql)
    };
    statements.into_group_map().into_iter().sorted().map(guard).collect()
}

/// The rows that the chain leads to from `OLD`, as `t0`.
fn reached(chain: &[Hop<'_>]) -> String {
    let joins = chain.iter().enumerate().map(|(level, hop)| format!("{} t{level}", quote(&hop.child.name)));
    let refers = chain.iter().enumerate().flat_map(|(level, hop)| {
        let parent = if level + 1 == chain.len() { "OLD".to_owned() } else { format!("t{}", level + 1) };
        let pairs = hop.key.columns.iter().zip(&hop.key.parent_columns);
        pairs.map(move |(ours, theirs)| {
            format!("t{level}.{} = {parent}.{}", quote(&hop.child.columns[*ours].name), quote(theirs))
        })
    });
    format!("{} WHERE {}", joins.format(", "), refers.format(" AND "))
}

/// The value that `column` of the chain's table at `level` will have.
fn new_value(chain: &[Hop<'_>], level: usize, column: usize) -> String {
    let Some(hop) = chain.get(level) else {
        return format!("NEW.{}", quote(&chain[level - 1].parent.columns[column].name));
    };
    match hop.key.columns.iter().zip(hop.referred()).find(|(ours, _)| **ours == column) {
        None => format!("t{level}.{}", quote(&hop.child.columns[column].name)),
        Some(_) if hop.action() == Referential::SetNull => "NULL".to_owned(),
        Some((_, referred)) => new_value(chain, level + 1, referred),
    }
}

fn statement(replicated: &Replicated, log: &Log, chain: &[Hop<'_>]) -> Option<String> {
    let (bottom, top) = (&chain[0], chain.last()?);
    let key = replicated.key.iter().map(|at| format!("t0.{}", quote(&replicated.table.columns[*at].name))).join(", ");
    let is_set = |field: usize| bottom.key.columns.contains(&replicated.fields[field]);
    let (op, columns, values) = if bottom.deletes_child() {
        (Entry::Present, log.key_columns(), key)
    } else if replicated.key.iter().any(|at| bottom.key.columns.contains(at)) {
        let new_key = replicated.key.iter().map(|at| new_value(chain, 0, *at)).join(", ");
        (Entry::Rekey, format!("{}, {}", log.key_columns(), log.previous_key_columns()), format!("{new_key}, {key}"))
    } else if (0..replicated.fields.len()).any(is_set) {
        let masks = log.edit_values(log.masks(|field| is_set(field).to_string()), |_| "NULL, NULL".to_owned());
        (Entry::Update, log.key_columns() + &log.edit_columns(), key + &masks)
    } else {
        return None;
    };
    let condition = if top.is_delete {
        "TRUE".to_owned()
    } else {
        top.referred().map(|at| changed(&top.parent.columns[at])).join(" OR ")
    };
    let values = [
        ("condition", &*condition),
        ("log", &log.table.name),
        ("columns", &columns),
        ("op", &(op as i64).to_string()),
        ("now", SQL.get("now")),
        ("values", &values),
        ("reached", &reached(chain)),
    ];
    Some(SQL.fill("reached", &values))
}
