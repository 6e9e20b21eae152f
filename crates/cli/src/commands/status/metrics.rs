//! The status in Prometheus's text format.

use std::io::{BufWriter, Write};

use anyhow::Result;
use hubcap_exchange::{NodeStatus, Status};
use hubcap_model::Millis;
use itertools::Itertools;

use super::concerns;

type Gauge<'a> = (&'a str, &'a str, &'a dyn Fn(&NodeStatus) -> Option<String>);

fn label(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

pub fn print(status: &Status) -> Result<()> {
    let (seconds, flag) =
        (|millis: Millis| (millis as f64 / 1000.0).to_string(), |is_set: bool| Some(u8::from(is_set).to_string()));
    let gauges: [Gauge<'_>; 10] = [
        ("last_contact_timestamp_seconds", "When the node last synced with the hub.", &|node| {
            node.last_contact.map(seconds)
        }),
        ("lag_seconds", "Time since the node last had all that the hub had.", &|node| node.lag.map(seconds)),
        ("silent", "1 if the node has not synced within --max-lag.", &|node| flag(node.is_silent)),
        ("failing", "1 if the node's last run failed.", &|node| flag(node.is_failing())),
        ("problems", "Things about the node that need a person.", &|node| {
            Some(concerns::of(node, status.now).len().to_string())
        }),
        ("sessions", "Sessions that the node has sent.", &|node| Some(node.sessions.to_string())),
        ("backlog_sessions", "Sessions on the hub that the node has not applied.", &|node| {
            Some(node.backlog?.to_string())
        }),
        ("held_rows", "Rows that the node cannot write yet.", &|node| Some(node.held?.to_string())),
        ("conflicts", "Open conflicts on the node.", &|node| Some(node.conflicts?.to_string())),
        ("clock_skew_seconds", "The node's clock less the hub's.", &|node| node.clock_skew.map(seconds)),
    ];
    let mut out = BufWriter::new(std::io::stdout().lock());
    let mut family = |name: &str, help: &str, samples: Vec<String>| {
        writeln!(out, "# HELP hubcap_{name} {help}\n# TYPE hubcap_{name} gauge")?;
        samples.iter().try_for_each(|sample| writeln!(out, "hubcap_{name}{sample}"))
    };
    family(
        "hub_reachable",
        "0 if the hub could not be asked.",
        vec![format!(" {}", u8::from(status.failure.is_none()))],
    )?;
    if status.node.is_some() {
        family("unpacked_changes", "Entries in this node's logs.", vec![format!(" {}", status.unpacked)])?;
        family(
            "sessions_to_upload",
            "Sessions of this node that the hub lacks.",
            vec![format!(" {}", status.not_uploaded)],
        )?;
    }
    // A series may stand only once, and two copies of a node have one name.
    let nodes = status
        .nodes
        .iter()
        .rev()
        .filter(|node| !node.departed)
        .unique_by(|node| &node.name)
        .sorted_by_key(|node| &node.name)
        .collect_vec();
    let info = |node: &&NodeStatus| {
        Some(format!("{{node=\"{}\",version=\"{}\"}} 1", label(&node.name), label(node.version.as_ref()?)))
    };
    family("node_info", "The version of hubcap that the node runs.", nodes.iter().filter_map(info).collect())?;
    for (name, help, value) in gauges {
        let sample = |node: &&NodeStatus| Some(format!("{{node=\"{}\"}} {}", label(&node.name), value(node)?));
        family(&format!("node_{name}"), help, nodes.iter().filter_map(sample).collect())?;
    }
    Ok(out.flush()?)
}
