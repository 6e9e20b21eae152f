//! Status: how each node stands, from a node and its hub, or from the hub alone.

use anyhow::{Context, Result};
use hubcap_engine::{Address, Open};
use hubcap_model::{Millis, Origin, Seen};

use crate::hub::{Hub, Member, Standing};
use crate::node::{Identity, Node, SQL};
use crate::rows;
use crate::store::{self, Columns};

/// A node that has not synced for this long is silent.
const SILENCE: Millis = 24 * 60 * 60 * 1000;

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
    pub problems: Vec<String>,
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
    pub last_contact: Option<Millis>,
    pub is_silent: bool,
    /// No other node has lacked sessions for as long.
    pub holds_pruning_back: bool,
    pub sessions: u32,
    /// Sessions on the hub that the node has not applied.
    pub backlog: Option<u64>,
    pub held: Option<usize>,
    pub conflicts: Option<usize>,
}

pub fn status(address: &Address) -> Result<Status> {
    let mut db = address.open(Open::Existing).with_context(|| address.to_string())?;
    if Identity::read(&mut *db).with_context(|| address.to_string())?.is_some() {
        return Node::open_to_read(address)?.status();
    }
    let mut status = Status { hub: address.to_string(), ..Status::default() };
    let mut hub = Hub { db, address: address.clone() };
    anyhow::ensure!(
        hub.find_roster(Origin(0))?.is_some(),
        "{address} is neither a node nor a hub; run `hubcap install` on it first"
    );
    status.ask(&mut hub, None)?;
    Ok(status)
}

impl Status {
    /// `here` is the node that asks, with what it has applied.
    fn ask(&mut self, hub: &mut Hub, here: Option<(&Identity, &Seen)>) -> Result<()> {
        let (roster, reports) = (hub.roster(Origin(0))?, hub.reports()?);
        here.map_or(Ok(()), |(identity, _)| roster.check_network(identity))?;
        let heads = roster.heads();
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
            let (report, departed) = (reports.get(&member.origin), !member.is_active());
            let own = here.filter(|(identity, _)| identity.origin == member.origin);
            let seen = own.map(|(_, seen)| seen).or(report.map(|report| &report.seen)).filter(|_| !departed);
            let others = || heads.iter().filter(|last| last.origin != member.origin);
            NodeStatus {
                name: member.name.clone(),
                is_this: own.is_some(),
                departed,
                holds_pruning_back: slowest.is_some_and(|slowest| slowest.origin == member.origin),
                last_contact: member.last_contact,
                is_silent: !departed && member.last_contact.is_some_and(|last| roster.now - last > SILENCE),
                sessions: member.last_session,
                backlog: seen.map(|seen| {
                    others().map(|last| u64::from(last.number.saturating_sub(seen.last_of(last.origin)))).sum()
                }),
                held: report.map(|report| report.held).filter(|_| !departed),
                conflicts: report.map(|report| report.conflicts).filter(|_| !departed),
            }
        });
        self.nodes = nodes.collect();
        Ok(())
    }
}

impl Node {
    fn status(&mut self) -> Result<Status> {
        let mut status = Status {
            node: Some(self.identity.name.clone()),
            hub: self.identity.hub.clone(),
            now: store::now(&mut *self.db)? + self.identity.clock_offset,
            unpacked: self
                .schema
                .logs
                .iter()
                .filter(|log| self.schema.catalogue.own_table(&log.table.name).is_some())
                .map(|log| rows::count(&mut *self.db, &log.table))
                .sum::<Result<_>>()?,
            not_uploaded: store::one_row(&mut *self.db, SQL.get("not_uploaded"), &[])?.int(0)?,
            problems: [self.drift(), self.unverified(), self.id_warnings()?].concat(),
            notes: [self.waiting()?, self.notes()].concat(),
            ..Status::default()
        };
        let here = (&self.identity, &self.heads.seen());
        status.failure = self
            .connect_hub(None)
            .and_then(|mut hub| status.ask(&mut hub, Some(here)).with_context(|| hub.context()))
            .err();
        if status.failure.is_some() {
            let others = self.heads.iter().filter(|(origin, _)| *origin != self.identity.origin);
            let Identity { name, last_contact, .. } = self.identity.clone();
            status.nodes = vec![NodeStatus { name, is_this: true, last_contact, ..NodeStatus::default() }];
            status.nodes.extend(others.map(|(_, head)| NodeStatus {
                name: head.name.clone(),
                sessions: head.number,
                ..NodeStatus::default()
            }));
        }
        let (counts, packed) = (self.counts()?, self.heads.last_of(self.identity.origin));
        for this in status.nodes.iter_mut().filter(|node| node.is_this) {
            if status.failure.is_none() {
                status.not_uploaded = packed.saturating_sub(this.sessions) as usize;
            }
            (this.sessions, this.held, this.conflicts) = (packed, Some(counts.held), Some(counts.conflicts));
        }
        Ok(status)
    }
}
