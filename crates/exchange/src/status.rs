//! Status: how each node stands, from a node and its hub, or from the hub alone.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hubcap_engine::{Address, Open};
use hubcap_model::{Millis, Origin, Seen};
use hubcap_session::Keys;

use crate::heartbeat::{Details, HOUR, Pulse, WEEK};
use crate::hub::{Hub, Member, Standing};
use crate::node::{Identity, Node, SQL};
use crate::rows;
use crate::store::{self, Columns};

#[derive(Clone, Debug)]
pub struct StatusOptions {
    /// A node that has not synced for this long is silent.
    pub max_lag: Millis,
    /// For a hub whose network has a key.
    pub key_file: Option<PathBuf>,
    /// Only the node itself is asked.
    pub is_local: bool,
    pub with_history: bool,
}

#[derive(Debug, Default)]
pub struct Status {
    /// The node that was asked, unless it was the hub.
    pub node: Option<String>,
    pub hub: String,
    pub now: Millis,
    /// Entries in this node's logs, and its sessions that the hub lacks.
    pub unpacked: usize,
    pub not_uploaded: usize,
    pub nodes: Vec<NodeStatus>,
    /// Pauses, and what waits for a peer or for a decision.
    pub notes: Vec<String>,
    /// Why the hub could not be asked. `nodes` then has only what this node knows.
    pub failure: Option<anyhow::Error>,
}

/// What is not known is `None`.
#[derive(Debug, Default)]
pub struct NodeStatus {
    pub name: String,
    pub is_this: bool,
    pub departed: bool,
    pub is_replica: bool,
    pub last_contact: Option<Millis>,
    pub is_silent: bool,
    /// The time since it last had all that the hub had, and whether that is too long.
    pub lag: Option<Millis>,
    pub is_stale: bool,
    /// No other node has lacked sessions for as long.
    pub holds_pruning_back: bool,
    pub sessions: u32,
    /// Sessions on the hub that the node has not applied.
    pub backlog: Option<u64>,
    pub held: Option<usize>,
    pub conflicts: Option<usize>,
    pub held_example: Option<String>,
    pub conflict_example: Option<String>,
    pub last_error: Option<(Millis, String)>,
    /// Its database's clock less the hub's.
    pub clock_skew: Option<Millis>,
    pub version: Option<String>,
    /// As the node itself words them.
    pub problems: Vec<String>,
    /// Each hour from its first of the past week until now.
    pub history: Vec<Pulse>,
}

impl NodeStatus {
    /// Whether its last run has failed.
    pub fn is_failing(&self) -> bool {
        !self.departed && self.last_error.as_ref().is_some_and(|(time, _)| Some(*time) >= self.last_contact)
    }
}

pub fn status(address: &Address, options: &StatusOptions) -> Result<Status> {
    let mut db = address.open(Open::Existing).with_context(|| address.to_string())?;
    let mut status = if Identity::read(&mut *db).with_context(|| address.to_string())?.is_some() {
        Node::open_to_read(address)?.status(options)?
    } else {
        let (mut status, mut hub) =
            (Status { hub: address.to_string(), ..Status::default() }, Hub { db, address: address.clone() });
        ensure!(
            hub.find_roster(Origin(0))?.is_some(),
            "{address} is neither a node nor a hub; run `hubcap install` on it first"
        );
        ensure!(!options.is_local, "{address} is a hub and no node; leave out --local");
        status.ask(&mut hub, None, &Keys::read(options.key_file.as_deref())?, options)?;
        status
    };
    for node in status.nodes.iter_mut().filter(|node| !node.departed) {
        node.is_silent = node.last_contact.is_some_and(|last| status.now - last > options.max_lag);
        node.is_stale = node.lag.map_or(node.is_this && options.is_local, |lag| lag > options.max_lag);
    }
    Ok(status)
}

impl Status {
    /// `here` is the node that asks, with what it has applied.
    fn ask(
        &mut self,
        hub: &mut Hub,
        here: Option<(&Identity, &Seen)>,
        keys: &Keys,
        options: &StatusOptions,
    ) -> Result<()> {
        let (roster, reports, mut errors) = (hub.roster(Origin(0))?, hub.reports()?, hub.last_errors(keys)?);
        here.map_or(Ok(()), |(identity, _)| roster.check_network(identity))?;
        let (heads, mut traffic) = (roster.heads(), if options.with_history { hub.traffic()? } else { HashMap::new() });
        self.now = roster.now;
        let is_behind = |member: &&Member| {
            reports.get(&member.origin).is_none_or(|report| report.is_loading || !report.seen.covers(&heads))
        };
        let slowest = roster
            .members
            .iter()
            .filter(|member| member.is_active())
            .filter(is_behind)
            .min_by_key(|member| member.last_contact);
        let nodes = roster.members.iter().filter(|member| member.standing != Standing::Superseded).map(|member| {
            let report = reports.get(&member.origin).filter(|_| member.is_active());
            let own = here.filter(|(identity, _)| identity.origin == member.origin);
            let seen = own.map(|(_, seen)| seen).or(report.map(|report| &report.seen)).filter(|_| member.is_active());
            let others = || heads.iter().filter(|last| last.origin != member.origin);
            let details = report.map(|report| report.details(keys)).unwrap_or(Some(Details::default()));
            self.notes.extend(details.is_none().then(|| {
                format!(
                    "what {} says of its tables is encrypted; pass --key-file with the key that it uses",
                    member.name
                )
            }));
            let details = details.unwrap_or_default();
            self.notes.extend(
                details.notes.iter().filter(|_| own.is_none()).map(|note| format!("on {}, {note}", member.name)),
            );
            let caught_up_at =
                report.map(|report| report.behind_since.unwrap_or(report.began_at)).filter(|time| *time > 0);
            let mut hours = traffic.remove(&member.origin).unwrap_or_default();
            hours.extend(report.filter(|_| options.with_history).map(|report| (report.pulse, caught_up_at)));
            NodeStatus {
                name: member.name.clone(),
                is_this: own.is_some(),
                departed: !member.is_active(),
                is_replica: report.is_some_and(|report| report.is_replica),
                holds_pruning_back: slowest.is_some_and(|slowest| slowest.origin == member.origin),
                last_contact: member.last_contact,
                lag: caught_up_at.map(|time| (roster.now - time).max(0)),
                sessions: member.last_session,
                backlog: seen.map(|seen| {
                    others().map(|last| u64::from(last.number.saturating_sub(seen.last_of(last.origin)))).sum()
                }),
                held: report.map(|report| report.held),
                conflicts: report.map(|report| report.conflicts),
                held_example: details.held_example,
                conflict_example: details.conflict_example,
                last_error: errors.remove(&member.origin).filter(|_| member.is_active()),
                clock_skew: report.map(|report| -report.clock_offset),
                version: report.map(|report| report.version.clone()),
                problems: details.problems,
                history: without_gaps(&hours, roster.now),
                ..NodeStatus::default()
            }
        });
        self.nodes = nodes.collect();
        Ok(())
    }
}

/// Adds the hours in which the node did not sync, and its lag grew.
fn without_gaps(hours: &[(Pulse, Option<Millis>)], now: Millis) -> Vec<Pulse> {
    let hours: BTreeMap<_, _> = hours.iter().map(|hour| (hour.0.began_at, hour)).collect();
    let this_hour = now - now.rem_euclid(HOUR);
    let starts = (1 - WEEK / HOUR..=0).map(|nth| this_hour + nth * HOUR);
    let hour = |began_at: Millis| {
        let (pulse, caught_up_at) = hours.range(..=began_at).next_back()?.1;
        let at_the_end = caught_up_at.map_or(0, |time| ((began_at + HOUR).min(now) - time) / 60_000);
        let pulse = if pulse.began_at == began_at { *pulse } else { Pulse { began_at, ..Pulse::default() } };
        Some(Pulse { lag_minutes: pulse.lag_minutes.max(at_the_end), ..pulse })
    };
    starts.filter_map(hour).collect()
}

impl Node {
    fn status(&mut self, options: &StatusOptions) -> Result<Status> {
        let logs = self.schema.logs.iter().filter(|log| self.schema.catalogue.own_table(&log.table.name).is_some());
        let mut status = Status {
            node: Some(self.identity.name.clone()),
            hub: self.identity.hub.clone(),
            now: store::now(&mut *self.db)? + self.identity.clock_offset,
            unpacked: logs.map(|log| rows::count(&mut *self.db, &log.table)).sum::<Result<_>>()?,
            not_uploaded: store::one_row(&mut *self.db, SQL.get("not_uploaded"), &[])?.int(0)?,
            notes: [self.waiting()?, self.notes()].concat(),
            ..Status::default()
        };
        if !options.is_local {
            let (here, keys) = (Some((&self.identity, &self.heads.seen())), &self.identity.keys);
            status.failure = self
                .connect_hub(None)
                .and_then(|mut hub| status.ask(&mut hub, here, keys, options).with_context(|| hub.context()))
                .err();
        }
        let knows_hub = !options.is_local && status.failure.is_none();
        if !knows_hub {
            let Identity { name, last_contact, is_replica, vitals, .. } = self.identity.clone();
            let (last_contact, lag) =
                (last_contact.max(vitals.caught_up_at), vitals.caught_up_at.map(|time| (status.now - time).max(0)));
            status.nodes =
                vec![NodeStatus { name, is_this: true, is_replica, last_contact, lag, ..NodeStatus::default() }];
            let others = self.heads.iter().filter(|(origin, _)| *origin != self.identity.origin && !options.is_local);
            status.nodes.extend(others.map(|(_, head)| NodeStatus {
                name: head.name.clone(),
                sessions: head.number,
                ..NodeStatus::default()
            }));
        }
        let (counts, packed) = (self.counts()?, self.heads.last_of(self.identity.origin));
        let problems = [self.drift(), self.standing_problems()?, self.differences(), self.id_warnings()?].concat();
        let last_error = self.db.query(SQL.get("last_error"), &[])?.pop();
        let last_error = last_error.and_then(|row| Some((row[1].as_int()?, row[0].as_str()?.to_owned())));
        for this in status.nodes.iter_mut().filter(|node| node.is_this) {
            if knows_hub {
                status.not_uploaded = packed.saturating_sub(this.sessions) as usize;
            }
            (this.sessions, this.held, this.conflicts) = (packed, Some(counts.held), Some(counts.conflicts));
            (this.problems, this.last_error) = (problems.clone(), last_error.clone());
        }
        Ok(status)
    }
}
