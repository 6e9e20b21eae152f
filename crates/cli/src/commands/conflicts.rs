use std::io::{BufWriter, Write};

use anyhow::Result;
use hubcap_engine::Address;
use hubcap_exchange::{Held, Keep, NamedRow, Node, OpenConflict, WaitKind};
use hubcap_session::Loss;
use hubcap_session::merge::Edit;
use itertools::Itertools;
use serde_json::json;

use crate::exit::Exit;
use crate::output::{count, json_key, json_row, json_value, print_json, say, time};
use crate::progress::Progress;

/// List conflicts and held rows, and settle them
#[derive(clap::Args)]
#[command(after_help = "\
A conflict is a value that lost to another node's. A held row has arrived but cannot be written yet.
An ID may be cut short.

Examples:
  hubcap conflicts shop1.db
  hubcap conflicts shop1.db restore 3fa85f64
  hubcap conflicts shop1.db keep 9c1d04e7 both
  hubcap conflicts shop1.db retry")]
pub struct Conflicts {
    db: String,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    remedy: Option<Remedy>,
}

#[derive(clap::Subcommand)]
enum Remedy {
    /// Write a conflict's losing value back, on every node
    Restore { id: String },
    /// Accept a conflict as it stands, on every node
    Dismiss {
        #[arg(required_unless_present = "all")]
        id: Option<String>,
        /// Accept every conflict
        #[arg(long, conflicts_with = "id")]
        all: bool,
    },
    /// Try the held rows again now, as every sync does
    Retry { id: Option<String> },
    /// Give up a held change, on this node only
    Discard { id: String },
    /// Settle two different rows with one key, on every node
    Keep {
        id: String,
        which: Which,
        /// With `both`: the new key of this node's row [default: a free number]
        #[arg(long)]
        key: Option<String>,
    },
}

#[derive(Clone, clap::ValueEnum)]
enum Which {
    /// Delete the held row and what depends on it
    Mine,
    /// Delete this node's row and what depends on it
    Theirs,
    /// Renumber this node's row and what depends on it
    Both,
}

impl Conflicts {
    pub fn run(self) -> Result<Exit> {
        let address = Address::parse(&self.db)?;
        let Some(remedy) = self.remedy else { return list(&mut Node::open_to_read(&address)?, self.json) };
        let mut node = Node::open(&address, Progress::new(true))?;
        match remedy {
            Remedy::Restore { id } => {
                let conflict = node.settle(&id, true)?;
                let (lost, _) = OpenConflict::sides(&conflict);
                say!("restored {lost} in row {} of {}; the next sync carries it", conflict.key, conflict.table);
            }
            Remedy::Dismiss { id, .. } => {
                let dismissed = match id {
                    Some(id) => node.settle(&id, false).map(|_| 1)?,
                    None => node.dismiss_all()?,
                };
                say!("dismissed {}; the next sync tells the other nodes", count(dismissed, "conflict"));
            }
            Remedy::Retry { id } => {
                let before = node.held_rows()?.len();
                let report = node.retry(id.as_deref())?;
                say!("wrote {}", count(before.saturating_sub(node.held_rows()?.len()), "held row"));
                return super::sync::conclude(report, &self.db, true);
            }
            Remedy::Keep { id, which, key } => {
                let keep = match which {
                    Which::Mine => Keep::Mine,
                    Which::Theirs => Keep::Theirs,
                    Which::Both => Keep::Both(key),
                };
                say!("{}; the next sync carries it", node.keep(&id, &keep)?);
            }
            Remedy::Discard { id } => {
                let held = node.discard(&id)?;
                say!(
                    "discarded the {} of row {} of {}; the other nodes keep it",
                    held.step.action.name(),
                    held.key,
                    held.table
                );
            }
        }
        Ok(Exit::Done)
    }
}

pub fn list(node: &mut Node, as_json: bool) -> Result<Exit> {
    let (conflicts, held) = (node.open_conflicts()?, node.held_rows()?);
    let exit = if held.iter().all(|held| held.step.waits_for(WaitKind::Busy)) { Exit::Done } else { Exit::Attention };
    let here = node.rows_here(&held)?;
    if as_json {
        let conflicts = conflicts.iter().map(|open| conflict_json(node, open)).collect_vec();
        let held = held.iter().zip(here).map(|(held, here)| held_json(node, held, here)).collect_vec();
        return print_json(&json!({ "conflicts": conflicts, "held": held })).map(|()| exit);
    }
    let mut out = BufWriter::new(std::io::stdout().lock());
    writeln!(out, "{}, {}", count(conflicts.len(), "conflict"), count(held.len(), "held row"))?;
    for OpenConflict { conflict, .. } in &conflicts {
        let (lost, kept) = OpenConflict::sides(conflict);
        let column = conflict.field().map(|field| format!(", column {field}")).unwrap_or_default();
        writeln!(
            out,
            "\nconflict {}: {} row {}{column}: {}",
            conflict.id(),
            conflict.table,
            conflict.key,
            conflict.loss.kind()
        )?;
        writeln!(out, "  lost, from {}: {lost}", node.name_of(conflict.loser.origin))?;
        writeln!(out, "  kept, from {}: {kept}", node.name_of(conflict.winner))?;
    }
    for (held, here) in held.iter().zip(here) {
        writeln!(out, "\nheld {}: {} row {}: {}", held.id(), held.table, held.key, held.reason())?;
        writeln!(
            out,
            "  {} from {}: {}",
            held.step.action.name(),
            node.name_of(held.step.source.origin),
            held.values()
        )?;
        let here = here.map(|row| row.iter().map(|(name, value)| format!("{name}={value}")).join(", "));
        writeln!(out, "  here: {}", here.as_deref().unwrap_or("no such row"))?;
    }
    out.flush()?;
    Ok(exit)
}

fn conflict_json(node: &Node, OpenConflict { found_at, conflict }: &OpenConflict) -> serde_json::Value {
    let (lost, kept) = match &conflict.loss {
        Loss::Value { lost, kept, .. } => (json_value(lost), json_value(kept)),
        Loss::Row(cells) => (json_row(cells.iter().map(|(name, value)| (name, value))), json!(null)),
        Loss::Delete => (json!(null), json!(null)),
    };
    json!({
        "id": conflict.id(), "table": conflict.table, "key": json_key(&conflict.key), "column": conflict.field(),
        "kind": conflict.loss.kind(), "lost": lost, "kept": kept, "lost_node": node.name_of(conflict.loser.origin),
        "kept_node": node.name_of(conflict.winner), "found_at": time(*found_at),
    })
}

fn held_json(node: &Node, held: &Held, here: Option<NamedRow>) -> serde_json::Value {
    let values = held.edits().map(|(name, edit)| match edit {
        Edit::Set(value) => (name, json_value(value)),
        Edit::Add(sum) => (name, json!({ "add": json_value(&sum.0) })),
    });
    let here = here.map(|row| json_row(row.iter().map(|(name, value)| (name, value))));
    json!({
        "id": held.id(), "table": held.table, "key": json_key(&held.key), "operation": held.step.action.name(),
        "reason": held.reason(), "values": values.collect::<serde_json::Value>(), "here": here,
        "from_node": node.name_of(held.step.source.origin), "held_at": time(held.since),
    })
}
