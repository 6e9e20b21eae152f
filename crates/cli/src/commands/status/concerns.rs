//! What about a node needs a person.

use hubcap_exchange::NodeStatus;
use hubcap_model::Millis;

use crate::output::{count, span};

/// Each follows the node's name.
pub fn of(node: &NodeStatus, now: Millis) -> Vec<String> {
    let silence =
        node.last_contact.filter(|_| node.is_silent).map(|last| format!("has not synced for {}", span(now - last)));
    let lag = (node.is_stale && !node.is_silent).then(|| {
        node.lag.map_or("has never caught up".to_owned(), |lag| format!("has not caught up for {}", span(lag)))
    });
    let failure = node
        .last_error
        .as_ref()
        .filter(|_| node.is_failing())
        .map(|(_, error)| format!("failed at its last run: {error}"));
    let held = node.held.filter(|held| *held > 0).map(|held| match &node.held_example {
        Some(example) => {
            format!("holds {}, such as {example}; `hubcap conflicts` there lists them", count(held, "row"))
        }
        None => format!("holds {}; `hubcap conflicts` there says why", count(held, "row")),
    });
    [silence, lag, failure, held]
        .into_iter()
        .flatten()
        .chain(node.problems.iter().map(|problem| format!("reports: {problem}")))
        .collect()
}
