//! Tables that go only one way, or of which a node has only part: what it downloads of them, what it can vouch for, and
//! when they must be loaded anew.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use anyhow::Result;
use hubcap_capture::{Direction, Replicated, Scope};
use hubcap_engine::Transaction;
use hubcap_model::{Origin, Seen, SessionId};
use hubcap_session::{Header, Occasion, SessionKind, TableChanges};
use itertools::Itertools;

use crate::heartbeat::{Details, HOUR, Report};
use crate::hub::{Hub, Member, Roster};
use crate::memo::Memo;
use crate::node::{Identity, Node, State};
use crate::published::Published;
use crate::schema::Schema;
use crate::shelf::{self, Shelf, Span};
use crate::subset::Crossings;
use crate::timeline::Timeline;
use crate::{Existing, SyncReport, rows, standing};

/// The parts of other nodes' sessions that a node has a use for.
pub struct Wants {
    schema: Rc<Schema>,
    /// By table: it is live, and only sends.
    is_deaf: Vec<bool>,
    kin: Kin,
}

/// A node that was restored must get its own sessions back, whichever way its tables go.
pub struct Kin {
    name: String,
    lost: Option<Origin>,
}

impl Kin {
    pub fn of(identity: &Identity, memo: &Memo) -> Self {
        Self { name: identity.name.clone(), lost: memo.recovery.as_ref().map(|recovery| recovery.lost.origin) }
    }

    pub fn wrote(&self, session: &Header) -> bool {
        session.kind == SessionKind::Letter || session.node == self.name || Some(session.id.origin) == self.lost
    }
}

impl Wants {
    pub fn of(schema: &Rc<Schema>, states: &[State], identity: &Identity, memo: &Memo) -> Self {
        let is_deaf =
            schema.tables.iter().zip(states).map(|(table, state)| table.only_sends() && *state != State::Adopt);
        Self { schema: Rc::clone(schema), is_deaf: is_deaf.collect(), kin: Kin::of(identity, memo) }
    }

    /// The numbers of the parts of `session` that need not be downloaded.
    pub fn spared(&self, session: &Header) -> HashSet<u32> {
        let is_spared = |changes: &&TableChanges| match self.schema.table_named(&changes.layout.table) {
            Some(table) => self.is_deaf[table],
            // The node is about to create a table that is added for all.
            None => changes.definition.as_ref().is_none_or(|definition| definition.occasion != Occasion::Added),
        };
        let spared = session.tables.iter().filter(|_| !self.kin.wrote(session)).filter(is_spared);
        spared.flat_map(|changes| &changes.blobs).flat_map(|blob| blob.parts.clone()).collect()
    }
}

/// The tables whose rows are no longer the right ones, given the scopes that they had `before`, by capture id.
pub fn outdated(
    schema: &Schema,
    before: &HashMap<u32, Scope>,
    memo: &Memo,
    existing: Option<Existing>,
) -> Vec<(usize, Existing)> {
    let old = |table: &Replicated| before.get(&table.id).cloned().unwrap_or_default();
    let refiltered = schema.depths_below(|table| old(table).filter != table.plan.scope.filter);
    let outdated = schema.tables.iter().enumerate().filter_map(|(at, table)| {
        let care = memo.care_of(table);
        if care.has_strayed && !table.only_receives() {
            // Nobody else has what was done here, so the user chooses.
            Some((at, existing.unwrap_or_default()))
        } else {
            let hears_again = old(table).direction == Direction::Send && !table.only_sends() && care.is_incomplete;
            let is_mended = care.has_strayed && existing == Some(Existing::Replace);
            (refiltered[at].is_some() || hears_again || is_mended).then_some((at, Existing::Replace))
        }
    });
    outdated.collect()
}

impl Memo {
    /// Whether this node is meant to lack rows of `table` that others have.
    pub fn is_partial(&self, schema: &Schema, table: usize) -> bool {
        schema.is_subset(table) || self.has_passed_over(&schema.tables[table])
    }

    /// Whether it does lack them, perhaps by a filter that no longer reaches the table.
    pub fn has_passed_over(&self, table: &Replicated) -> bool {
        self.care.get(&table.id).is_some_and(|care| care.is_incomplete || care.is_sifted)
    }
}

impl Node {
    /// Comes before the download.
    pub(crate) fn follow_scopes(&mut self) -> Result<()> {
        let schema = Rc::clone(&self.schema);
        for (at, table) in schema.tables.iter().enumerate() {
            let care = self.memo.care_of(table);
            if self.states[at] == State::Adopt
                && table.only_sends()
                && care.is_incomplete
                && rows::is_empty(&mut *self.db, &table.table)?
            {
                State::Live.store(&mut *self.db, table)?;
                self.states[at] = State::Live;
            } else if self.states[at] == State::Live && table.plan.paused_until.is_none() {
                let why = match care.doubt {
                    // Whatever got past a replica's triggers is wrong.
                    Some(_) if self.identity.is_replica => "may have been changed here",
                    None if care.is_sifted && !schema.is_subset(at) && !table.only_sends() => {
                        "is under no filter any more"
                    }
                    _ => continue,
                };
                self.memo.amend(&mut *self.db, Transaction::Write, |db, memo| {
                    standing::adopt_again(db, &schema, memo, &[at], Existing::Replace)
                })?;
                self.news.push(format!("{} {why}, so it is loaded anew", table.name()));
                return self.reload().and_then(|()| self.follow_scopes());
            }
        }
        Ok(())
    }

    /// Those of `tables` of which blobs were skipped, while this node did not receive them.
    pub(crate) fn lacking_blobs(&mut self, mut tables: Vec<usize>) -> Result<Vec<usize>> {
        if tables.is_empty() {
            return Ok(tables);
        }
        let (db, heads) = (&mut *self.db, self.heads.seen());
        let mut sessions = Shelf::Retained.headers(db, &Span::headers_between(&self.memo.floor, &heads))?;
        sessions.extend(shelf::unapplied(db, &heads)?.into_iter().map(|sealed| sealed.header));
        let timelines = Timeline::of_each(&self.schema, &sessions)?;
        let is_retained: Vec<_> = tables.iter().map(|table| timelines[*table].is_retained(db)).try_collect()?;
        let mut is_retained = is_retained.into_iter();
        tables.retain(|_| is_retained.next() == Some(false));
        Ok(tables)
    }

    /// Downloads those blobs, for the tables that are to be loaded now.
    pub(crate) fn backfill(&mut self, hub: &mut Hub, roster: &Roster, report: &mut SyncReport) -> Result<()> {
        if self.lacking_blobs(self.tables_in(State::Adopt))?.is_empty() {
            return Ok(());
        }
        self.drop_history(&roster.floor())?;
        let damaged = self.transfer(hub, false, &mut report.downloaded).run(&mut roster.floor(), &roster.heads())?;
        self.note_damage(&damaged, roster, report);
        self.catch_up(report)
    }

    /// In lower case, the network's tables of which this node does not have every row.
    pub(crate) fn tables_lacked(&mut self) -> Result<Vec<String>> {
        let is_whole =
            |name: &&str| self.schema.table_named(name).is_some_and(|table| !self.memo.is_partial(&self.schema, table));
        Ok(Published::read(&mut *self.db)?.names().filter(|name| !is_whole(name)).map(str::to_lowercase).collect())
    }

    /// Rows may leave this node only for a *keeper*, a peer that has all of them. Follows the download.
    pub(crate) fn consult_keeper(&mut self, hub: &mut Hub, roster: &Roster) -> Result<()> {
        let (subsets, ours) = (self.schema.subsets(), self.identity.origin);
        let is_idle = self.heads.seen().covers(&roster.heads()) && !self.states.contains(&State::Adopt);
        if subsets.is_empty() || (is_idle && Crossings::load(&mut *self.db, &self.schema)? == Crossings::default()) {
            return Ok(());
        }
        let keeps = |(origin, report): &(Origin, Report)| {
            let lacks = |details: Details| {
                subsets.iter().any(|table| details.lacked.contains(&self.schema.tables[*table].name().to_lowercase()))
            };
            roster.peers(ours).any(|peer| peer.origin == *origin)
                && !report.is_loading
                && !report.details(&self.identity.keys).is_none_or(lacks)
        };
        // Reading every report is costly in a large network, so the last keeper serves as long as it keeps syncing.
        let known = self.memo.keeper.map(|keeper| hub.report_of(keeper)).transpose()?.flatten();
        let keeper = match known.filter(keeps).filter(|(_, report)| roster.now - report.began_at < HOUR) {
            None => hub.reports()?.into_iter().filter(keeps).max_by_key(|(_, report)| report.began_at),
            known => known,
        };
        self.memo.change(&mut *self.db, |memo| memo.keeper = keeper.as_ref().map(|(origin, _)| *origin))?;
        self.kept = keeper.map(|(_, report)| report.seen);
        Ok(())
    }

    /// If rows may leave once this node has `heads`: its sessions that the keeper has yet to apply. Their rows must stay
    /// until then, since a delete may yet meet them that only this node could take back.
    pub(crate) fn unkept_sessions(&mut self, heads: &Seen) -> Result<Option<Vec<Rc<Header>>>> {
        let is_sure = self.memo.recovery.is_none()
            && !self.schema.subsets().into_iter().any(|table| self.memo.is_unlogged(&self.schema.tables[table]));
        let Some(kept) = self.kept.as_ref().filter(|kept| is_sure && heads.covers(kept)) else {
            return Ok(None);
        };
        let kin = |member: &&Member| member.origin == self.identity.origin || member.name == self.identity.name;
        let ours = self.memo.members.iter().filter(kin).map(|member| member.origin).chain([self.identity.origin]);
        let ours = ours.map(|origin| SessionId { origin, number: heads.last_of(origin) }).collect();
        Shelf::Retained.headers(&mut *self.db, &Span::headers_between(kept, &ours)).map(Some)
    }
}
