mod concerns;
mod metrics;
mod page;

use std::path::PathBuf;

use anyhow::{Context, Result};
use hubcap_engine::Address;
use hubcap_exchange::{NodeStatus, StatusOptions};
use hubcap_model::Millis;
use itertools::Itertools;
use serde_json::json;

use crate::arguments;
use crate::exit::Exit;
use crate::output::{count, print_json, print_table, say, span, tame, time};

/// Show how each node stands: last contact, backlog, held rows, conflicts, errors
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hubcap status shop1.db
  hubcap status hub.db --max-lag 1h --html chain.html
  hubcap status reports.db --local --max-lag 2m")]
pub struct Status {
    /// A node, or the hub
    db: String,
    /// Exit with 3 if a node has been silent for longer, or this one has not caught up for longer
    #[arg(long, value_name = "DURATION", default_value = "1d", value_parser = arguments::duration)]
    max_lag: Millis,
    /// Ask only this node, and not the hub
    #[arg(long)]
    local: bool,
    /// For a hub whose network has a key: shows the nodes' errors
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Write a page with each node's health, lag and traffic
    #[arg(long, value_name = "FILE", conflicts_with = "local")]
    html: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Print metrics for Prometheus
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

impl Status {
    pub fn run(self) -> Result<Exit> {
        let options = StatusOptions {
            max_lag: self.max_lag,
            key_file: self.key_file,
            is_local: self.local,
            with_history: self.html.is_some(),
        };
        let status = hubcap_exchange::status(&Address::parse(&self.db)?, &options)?;
        let of_node = |node: &NodeStatus| {
            concerns::of(node, status.now).into_iter().map(|concern| format!("{} {concern}", node.name)).collect_vec()
        };
        let problems = status.nodes.iter().flat_map(of_node).collect_vec();
        if let Some(path) = &self.html {
            page::write(&status, path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        if self.json {
            print_json(&json!({
                "node": status.node,
                "hub": status.hub,
                "hub_reachable": (!self.local).then_some(status.failure.is_none()),
                "unpacked_changes": status.unpacked,
                "sessions_to_upload": status.not_uploaded,
                "nodes": status.nodes.iter().map(node_json).collect_vec(),
                "problems": problems,
                "notes": status.notes,
            }))?;
        } else if self.prometheus {
            metrics::print(&status)?;
        } else if self.html.is_none() {
            print(&status)?;
        }
        let exit = Exit::of_problems(&problems.iter().map(|problem| tame(problem)).collect_vec());
        let failure = status.failure.as_ref().map_or(Exit::Done, Exit::of_error);
        // An application that asks whether its copy is stale gets its answer, whatever has become of the hub.
        let is_stale = status.nodes.iter().any(|node| node.is_this && node.is_stale);
        Ok(if is_stale { exit } else { exit.or(failure) })
    }
}

fn print(status: &hubcap_exchange::Status) -> Result<()> {
    match &status.node {
        Some(node) => say!(
            "Node {node}, hub {}\nWaiting here: {} to pack, {} to upload",
            status.hub,
            count(status.unpacked, "change"),
            count(status.not_uploaded, "session")
        ),
        None => say!("Hub {}", status.hub),
    }
    let heading =
        ["NODE", "LAST CONTACT", "SESSIONS", "BACKLOG", "HELD", "CONFLICTS", "CLOCK SKEW", "VERSION", "LAST ERROR"];
    let rows = status.nodes.iter().map(|node| cells(node, status.now).map(|cell| tame(&cell)));
    print_table(&std::iter::once(heading.map(str::to_owned)).chain(rows).collect_vec())?;
    for node in status.nodes.iter().filter(|node| node.holds_pruning_back) {
        say!("Pruning waits for {}.", tame(&node.name));
    }
    status.notes.iter().try_for_each(|note| anyhow::Ok(say!("Note: {}", tame(note))))
}

fn node_json(node: &NodeStatus) -> serde_json::Value {
    let seconds = |millis: Millis| millis / 1000;
    json!({
        "name": node.name,
        "this_node": node.is_this,
        "departed": node.departed,
        "replica": node.is_replica,
        "last_contact": node.last_contact.map(time),
        "silent": node.is_silent,
        "lag_seconds": node.lag.map(seconds),
        "stale": node.is_stale,
        "holds_pruning_back": node.holds_pruning_back,
        "sessions": node.sessions,
        "backlog": node.backlog,
        "held": node.held,
        "conflicts": node.conflicts,
        "last_error": node.last_error.as_ref().map(|(_, text)| text),
        "last_error_at": node.last_error.as_ref().map(|(at, _)| time(*at)),
        "failing": node.is_failing(),
        "clock_skew_seconds": node.clock_skew.map(seconds),
        "version": node.version,
    })
}

fn cells(node: &NodeStatus, now: Millis) -> [String; 9] {
    let ago = |last: Millis| format!("{} ago", span(now - last));
    let marks = [(node.is_this, " (this)"), (node.departed, " (left)"), (node.is_replica, " (replica)")];
    let skew = |skew: Millis| match skew {
        0 => "none".to_owned(),
        _ => format!("{} {}", span(skew.saturating_abs()), if skew > 0 { "ahead" } else { "behind" }),
    };
    let cells = [
        Some(format!("{}{}", node.name, marks.iter().filter(|mark| mark.0).map(|mark| mark.1).format(""))),
        node.last_contact.map(ago),
        Some(node.sessions.to_string()),
        node.backlog.map(|backlog| backlog.to_string()),
        node.held.map(|held| held.to_string()),
        node.conflicts.map(|conflicts| conflicts.to_string()),
        node.clock_skew.map(skew),
        node.version.clone(),
        node.last_error.as_ref().map(|(time, text)| format!("{}: {text}", ago(*time))),
    ];
    cells.map(|cell| cell.unwrap_or("-".to_owned()))
}
