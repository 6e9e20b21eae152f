use anyhow::Result;
use hubcap_engine::Address;
use hubcap_exchange::NodeStatus;
use indicatif::HumanDuration;
use itertools::Itertools;
use serde_json::json;

use crate::exit::Exit;
use crate::output::{count, print_json, print_table, say, time};

/// Show this node and every other: last contact, backlog, held rows, conflicts
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hubcap status shop1.db\n  hubcap status hub.db --json")]
pub struct Status {
    /// A node, or the hub
    db: String,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

impl Status {
    pub fn run(self) -> Result<Exit> {
        let mut status = hubcap_exchange::status(&Address::parse(&self.db)?)?;
        for node in &status.nodes {
            let held = node.held.filter(|held| *held > 0);
            status.problems.extend(
                held.map(|held| {
                    format!("{} holds {}; `hubcap conflicts` there says why", node.name, count(held, "row"))
                }),
            );
            status.problems.extend(node.is_silent.then(|| format!("{} has not synced for more than a day", node.name)));
        }
        if self.json {
            print_json(&json!({
                "node": status.node, "hub": status.hub, "hub_reachable": status.failure.is_none(),
                "unpacked_changes": status.unpacked, "sessions_to_upload": status.not_uploaded,
                "nodes": status.nodes.iter().map(node_json).collect_vec(), "problems": status.problems, "notes": status.notes,
            }))?;
        } else {
            match &status.node {
                Some(node) => say!(
                    "Node {node}, hub {}\nWaiting here: {} to pack, {} to upload",
                    status.hub,
                    count(status.unpacked, "change"),
                    count(status.not_uploaded, "session")
                ),
                None => say!("Hub {}", status.hub),
            }
            let heading = ["NODE", "LAST CONTACT", "SESSIONS", "BACKLOG", "HELD", "CONFLICTS"].map(str::to_owned);
            print_table(
                &[heading].into_iter().chain(status.nodes.iter().map(|node| node_row(node, status.now))).collect_vec(),
            )?;
            for node in status.nodes.iter().filter(|node| node.holds_pruning_back) {
                say!("Pruning waits for {}.", node.name);
            }
            for note in &status.notes {
                say!("Note: {note}");
            }
        }
        Ok(Exit::of_problems(&status.problems).or(status.failure.as_ref().map_or(Exit::Done, Exit::of_error)))
    }
}

fn node_json(node: &NodeStatus) -> serde_json::Value {
    json!({
        "name": node.name, "this_node": node.is_this, "departed": node.departed, "last_contact": node.last_contact.map(time),
        "silent": node.is_silent, "holds_pruning_back": node.holds_pruning_back, "sessions": node.sessions, "backlog": node.backlog, "held": node.held,
        "conflicts": node.conflicts,
    })
}

fn node_row(node: &NodeStatus, now: i64) -> [String; 6] {
    let ago = |last: i64| {
        format!("{} ago", HumanDuration(std::time::Duration::from_millis((now - last).try_into().unwrap_or(0))))
    };
    let mark = if node.is_this {
        " (this)"
    } else if node.departed {
        " (left)"
    } else {
        ""
    };
    let cells = [
        Some(format!("{}{mark}", node.name)),
        node.last_contact.map(ago),
        Some(node.sessions.to_string()),
        node.backlog.map(|backlog| backlog.to_string()),
        node.held.map(|held| held.to_string()),
        node.conflicts.map(|conflicts| conflicts.to_string()),
    ];
    cells.map(|cell| cell.unwrap_or("-".to_owned()))
}
