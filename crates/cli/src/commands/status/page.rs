//! The status as one page, without scripts or outside files. `maud` escapes every value.

use std::f64::consts::TAU;
use std::path::Path;

use anyhow::Result;
use hubcap_exchange::{NodeStatus, Pulse, Status};
use hubcap_model::Millis;
use indicatif::HumanBytes;
use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{cells, concerns};
use crate::output::{count, span};

/// Up to this many nodes stand in one ring, each with its name.
const ONE_RING: usize = 20;
const LEAST_HOURS: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Down,
    Troubled,
    Well,
    Unknown,
}

impl Health {
    fn of(node: &NodeStatus, concerns: &[String]) -> Self {
        match () {
            () if node.is_silent || node.is_failing() => Self::Down,
            () if !concerns.is_empty() => Self::Troubled,
            () if node.last_contact.is_none() => Self::Unknown,
            () => Self::Well,
        }
    }

    /// Its class, its sign for those who do not see the colour, and its words.
    fn looks(self) -> [&'static str; 3] {
        match self {
            Self::Down => ["down", "×", "silent or failing"],
            Self::Troubled => ["troubled", "!", "in need of a look"],
            Self::Well => ["well", "", "in step"],
            Self::Unknown => ["unknown", "?", "not heard from"],
        }
    }

    fn badge(self) -> Markup {
        let [class, sign, words] = self.looks();
        html! { span class={ "badge " (class) } title=(words) { (sign) } }
    }
}

struct Entry<'a> {
    anchor: String,
    node: &'a NodeStatus,
    concerns: Vec<String>,
    health: Health,
}

/// A reader never sees half a page.
pub fn write(status: &Status, path: &Path) -> Result<()> {
    let mut partial = path.as_os_str().to_owned();
    partial.push(".partial");
    std::fs::write(&partial, page(status).into_string())?;
    Ok(std::fs::rename(&partial, path).inspect_err(|_| _ = std::fs::remove_file(&partial))?)
}

fn page(status: &Status) -> Markup {
    let entries = status.nodes.iter().filter(|node| !node.departed).enumerate().map(|(nth, node)| {
        let concerns = concerns::of(node, status.now);
        Entry { anchor: format!("node-{nth}"), node, health: Health::of(node, &concerns), concerns }
    });
    let entries = entries.collect_vec();
    let worst_first = entries.iter().sorted_by_key(|entry| entry.health).collect_vec();
    let hours = entries.iter().map(|entry| entry.node.history.len()).fold(LEAST_HOURS, usize::max);
    let when = chrono::DateTime::from_timestamp_millis(status.now).unwrap_or_default().format("%Y-%m-%d %H:%M UTC");
    let conflicts = entries
        .iter()
        .filter_map(|entry| Some((entry, entry.node.conflicts.filter(|open| *open > 0)?)))
        .max_by_key(|(_, open)| *open);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "hubcap status" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { (count(entries.len(), "node")) }
                p.quiet { "Hub " (status.hub) ", " (when) }
                div.top {
                    figure {
                        (star(&entries))
                        figcaption {
                            @for (number, health) in worst_first.iter().map(|entry| entry.health).dedup_with_count() {
                                span { (health.badge()) (number) " " (health.looks()[2]) }
                            }
                        }
                    }
                    section {
                        h2 { "What needs a person" }
                        ul {
                            @if let Some(error) = &status.failure {
                                li { (Health::Down.badge()) (format!("{error:#}")) }
                            } @else if entries.iter().all(|entry| entry.concerns.is_empty()) {
                                li { "Nothing." }
                            }
                            @for entry in &worst_first {
                                @for concern in &entry.concerns {
                                    li { (entry.health.badge()) a href={ "#" (entry.anchor) } { (entry.node.name) } " " (concern) }
                                }
                            }
                        }
                        @if conflicts.is_some() || !status.notes.is_empty() {
                            h2 { "Worth knowing" }
                            ul {
                                @if let Some((entry, open)) = conflicts {
                                    li {
                                        (entry.node.name) " has " (count(open, "open conflict"))
                                        @if let Some(example) = &entry.node.conflict_example { ", such as " (example) }
                                    }
                                }
                                @for note in &status.notes { li { (note) } }
                            }
                        }
                    }
                }
                div.wide { (table(&worst_first, hours, status.now)) }
            }
        }
    }
}

fn table(entries: &[&Entry<'_>], hours: usize, now: Millis) -> Markup {
    let period = if hours < 48 { format!("{hours} hours") } else { format!("{} days", hours.div_ceil(24)) };
    html! {
        table {
            thead { tr {
                th { "Node" } th { "Last contact" } th.number { "Backlog" } th.number { "Held" } th.number { "Conflicts" }
                th { "Lag, last " (period) } th { "Traffic, last " (period) } th { "Clock skew" } th { "Version" } th { "Last error" }
            } }
            tbody {
                @for Entry { anchor, node, health, .. } in entries {
                    @let [name, contact, _, backlog, held, conflicts, skew, version, error] = cells(node, now);
                    @let lag = node.history.iter().map(|hour| hour.lag_minutes).max().unwrap_or(0);
                    @let bytes: usize = node.history.iter().map(|hour| hour.sent + hour.received).sum();
                    tr id=(anchor) {
                        th { (health.badge()) (name) } td { (contact) }
                        td.number { (backlog) } td.number { (held) } td.number { (conflicts) }
                        td {
                            (bars("lag", &node.history, hours, 120.0, |hour| hour.lag_minutes as f64))
                            span.quiet { @if lag == 0 { "under a minute" } @else { "up to " (span(lag.saturating_mul(60_000))) } }
                        }
                        td { (bars("traffic", &node.history, hours, 1.0, |hour| (hour.sent + hour.received) as f64)) span.quiet { (HumanBytes(bytes as u64)) } }
                        td { (skew) } td { (version) } td.error { (error) }
                    }
                }
            }
        }
    }
}

/// A bar for each hour, with this one at the right, scaled to the highest or to `least_scale`.
fn bars(class: &str, history: &[Pulse], hours: usize, least_scale: f64, height: impl Fn(&Pulse) -> f64) -> Markup {
    let highest = history.iter().map(&height).fold(least_scale, f64::max);
    let steps = history.iter().map(|hour| (20.0 - 20.0 * height(hour) / highest).floor()).dedup_with_count();
    let path =
        format!("M{} 20{}V20z", hours - history.len(), steps.map(|(width, top)| format!("V{top}h{width}")).format(""));
    html! { svg class={ "bars " (class) } viewBox={ "0 0 " (hours) " 20" } preserveAspectRatio="none" aria-hidden="true" { path d=(path) {} } }
}

/// A large network lies on a spiral, where only the nodes that need a person are named.
fn star(entries: &[Entry<'_>]) -> Markup {
    let (total, is_ring) = (entries.len() as f64, entries.len() <= ONE_RING);
    let radius = if is_ring { 13.0 } else { (115.0 / total.sqrt()).clamp(2.0, 12.0) };
    let place = |nth: usize| {
        let (distance, angle) = match is_ring {
            true => (165.0, TAU * (nth as f64 / total - 0.25)),
            // The golden angle spreads them evenly.
            false => (215.0 * (0.06 + 0.94 * nth as f64 / total).sqrt(), TAU * 0.381_966 * nth as f64),
        };
        ((distance * angle.cos()).round(), (distance * angle.sin()).round())
    };
    let names_the_unwell = entries.iter().filter(|entry| entry.health < Health::Well).count() <= ONE_RING;
    html! {
        svg.star viewBox="-270 -240 540 480" role="img" aria-label="The hub and its nodes" {
            @for (nth, entry) in entries.iter().enumerate() {
                line class=(entry.health.looks()[0]) x2=(place(nth).0) y2=(place(nth).1) {}
            }
            circle.hub r="28" {}
            text.sign y="5" { "hub" }
            @for (nth, Entry { anchor, node, health, .. }) in entries.iter().enumerate().sorted_by_key(|(_, entry)| std::cmp::Reverse(entry.health)) {
                @let ((x, y), [class, sign, words]) = (place(nth), health.looks());
                a href={ "#" (anchor) } {
                    title { (node.name) ": " (words) }
                    circle class=(class) cx=(x) cy=(y) r=(format!("{radius:.1}")) {}
                    text.sign x=(x) y=(y + 4.5) { (sign) }
                    @if is_ring || (names_the_unwell && *health < Health::Well) {
                        text.name x=(x) y=((if y < 0.0 { y - radius - 5.0 } else { y + radius + 14.0 }).round()) { (node.name.chars().take(18).collect::<String>()) }
                    }
                }
            }
        }
    }
}
