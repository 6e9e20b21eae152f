//! Pruning. The hub keeps one *floor* for the network: sessions that every node has, and that every session which some
//! node has yet to apply has seen. Any node may raise it. Each removes what lies below it at its next turn.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::Result;
use hubcap_engine::{Database, Transaction};
use hubcap_model::{Key, Millis, Origin, Seen, SessionId, Value};
use hubcap_session::{Header, Keys};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::heartbeat::Report;
use crate::held::{WaitKind, Waiting};
use crate::hub::{Hub, Member, Roster};
use crate::node::{Node, SQL, State};
use crate::pack::SessionBuilder;
use crate::published::Published;
use crate::schema::Schema;
use crate::shelf::{self, Sealed, Shelf, Span};
use crate::store::{self, Columns};
use crate::timeline::{Reader, Recorded, Timeline, WholeHistory};
use crate::{conflicts, disputes, mail};

const DAY: Millis = 24 * 60 * 60 * 1000;
/// A node prunes four times in the time that sessions are kept, and at least this often.
const INTERVAL: Millis = DAY / 24;

/// The same for the whole network, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub sessions: Millis,
    /// Archive files and settled conflicts.
    pub files: Millis,
    /// How long an absent node holds sessions back.
    pub absent: Millis,
}

impl Default for Retention {
    fn default() -> Self {
        Self { sessions: 14 * DAY, files: 90 * DAY, absent: 90 * DAY }
    }
}

impl Retention {
    pub fn values(self) -> [Value; 3] {
        [self.sessions, self.files, self.absent].map(Value::Int)
    }
}

/// Removes the retained sessions in `floor`, and every trace of them.
pub fn forget(db: &mut dyn Database, floor: &Seen, ours: Origin) -> Result<()> {
    Shelf::Retained.remove(db, &floor.iter().map(|last| Span::whole(last.origin, 1..=last.number)).collect_vec())?;
    Shelf::Entries.remove(db, &[Span::whole(ours, 1..=floor.last_of(ours))])?;
    floor.iter().try_for_each(|last| {
        db.query(SQL.get("prune_received"), &[last.origin.into(), last.number.into()]).map(|_| ())
    })?;
    db.query(SQL.get("prune_sessions"), &[floor.last_of(ours).into()]).map(|_| ())
}

impl Node {
    /// Follows the upload, if it is this node's turn.
    pub(crate) fn prune(&mut self, hub: &mut Hub, roster: &Roster) -> Result<()> {
        let retention = roster.retention;
        if (roster.now - self.memo.pruned_at).abs() < (retention.sessions / 4).min(INTERVAL)
            || self.memo.recovery.is_some()
        {
            return Ok(());
        }
        let ours = self.identity.origin;
        let is_ours = |member: &&Member| member.origin == ours || self.memo.forwarded.contains(&member.origin);
        for member in roster.members.iter().filter(|member| member.pruned > 0).filter(is_ours) {
            hub.prune(SessionId { origin: member.origin, number: member.pruned }, ours)?;
        }
        if !roster.members.iter().all(Member::is_active) {
            hub.clear_up_after_the_departed(roster)?;
        }
        self.drop_history(&roster.floor())?;

        // A node reports after it uploads, so this roster has every session that was packed before these reports.
        let (reports, roster) = (hub.reports()?, hub.roster(ours)?);
        let now = store::now(&mut *self.db)?;
        let progress: Vec<_> = roster
            .members
            .iter()
            .filter(|member| member.is_active())
            .map(|member| self.progress(member, reports.get(&member.origin), &roster))
            .try_collect()?;
        let mut floor = roster.floor();
        for wait in [retention.sessions, retention.absent.max(retention.sessions)] {
            let counts = |(_, contact): &&(Seen, Millis)| {
                wait < retention.absent.max(retention.sessions) || roster.now - contact <= retention.absent
            };
            let mut cut = self.had_by(now.saturating_sub(wait))?;
            if !floor.covers(&cut) {
                cut.intersect(&stable(
                    hub,
                    &roster,
                    &self.identity.keys,
                    progress.iter().filter(counts).map(|(seen, _)| seen),
                )?);
                floor.join(&cut);
            }
        }
        if floor != roster.floor() || hub.has_outdated_seal(&self.identity.keys)? {
            hub.raise_floor(&floor, &roster, &Published::read(&mut *self.db)?, &self.identity.keys)?;
        }

        let mut everywhere = roster.heads();
        progress.iter().for_each(|(seen, _)| everywhere.intersect(seen));
        self.prune_archive(&everywhere, retention.files)?;
        self.memo.amend(&mut *self.db, Transaction::Write, |db, memo| {
            memo.pruned_at = roster.now;
            db.query(mail::COMMANDS.get("prune"), &[roster.now.saturating_sub(retention.files.max(DAY)).into()])?;
            conflicts::prune(db, now.saturating_sub(retention.files))
        })
    }

    /// What a node has applied at the least, and when it was last heard of. One without a link tells both by its sessions.
    fn progress(&mut self, member: &Member, report: Option<&Report>, roster: &Roster) -> Result<(Seen, Millis)> {
        let (mut seen, mut contact) = (
            report.map(|report| report.seen.clone()).unwrap_or_default(),
            member.last_contact.unwrap_or(member.changed_at),
        );
        let (last, mut is_loading) = (
            SessionId { origin: member.origin, number: self.heads.last_of(member.origin) },
            report.is_some_and(|report| report.is_loading),
        );
        if member.origin == self.identity.origin {
            (seen, contact, is_loading) = (self.heads.seen(), roster.now, self.states.contains(&State::Adopt));
        } else if !seen.includes(last)
            && let Some(Sealed { header, .. }) = Shelf::Retained.header(&mut *self.db, last)?
        {
            seen.join(&header.seen);
            seen.advance(last);
            contact = contact.max(header.packed_at);
        }
        if is_loading {
            seen.intersect(&roster.floor());
        }
        Ok((seen, contact))
    }

    /// The sessions that this node had at `time`, by its own clock, with all that they had seen.
    fn had_by(&mut self, time: Millis) -> Result<Seen> {
        let rows = self.db.query(SQL.get("had_by"), &[time.into(), time.into()])?;
        let mut had: Seen = rows
            .iter()
            .filter_map(|row| Some(SessionId { origin: row.origin(0).ok()?, number: row.int(1).ok()? }))
            .collect();
        let headers = Shelf::Retained.headers(&mut *self.db, &had.iter().map(Span::header).collect_vec())?;
        headers.iter().for_each(|header| had.join(&header.seen));
        Ok(had)
    }

    /// Removes the sessions in `floor`, but for their *residues*: what they say of keys that are held or disputed, which
    /// are judged on their whole history.
    pub(crate) fn drop_history(&mut self, floor: &Seen) -> Result<()> {
        let (schema, heads, ours) = (Rc::clone(&self.schema), self.heads.seen(), self.identity.origin);
        let unarchived = self.db.query(SQL.get("unarchived"), &[])?.first().map(|row| row.int(0)).transpose()?;
        let is_needed = unarchived.is_some_and(|number| floor.includes(SessionId { origin: ours, number }))
            || !self.memo.images.is_empty()
            || self.memo.fetched.is_some();
        if is_needed || !heads.covers(floor) || (self.memo.floor.covers(floor) && !self.memo.has_residues) {
            return Ok(());
        }
        self.memo.amend(&mut *self.db, Transaction::Write, |db, memo| {
            memo.floor.join(floor);
            memo.contested.retain(|session| !floor.includes(*session));
            let (mut reader, mut old) = (Reader::lenient(), WholeHistory::of(memo.floor.clone()));
            let mut residues = BTreeMap::<SessionId, Vec<(usize, Recorded)>>::new();
            for (table, keys) in keys_in_question(db, &schema, &memo.contested)?.iter().enumerate() {
                for recorded in
                    old.find(&mut reader, db, &schema, table, &keys.iter().collect_vec())?.into_iter().flatten()
                {
                    residues.entry(recorded.session.id).or_default().push((table, recorded));
                }
            }
            forget(db, &memo.floor, ours)?;
            memo.has_residues = !residues.is_empty();
            residues.into_values().try_for_each(|changes| write_residue(db, &schema, changes))?;
            self.observer.reached("prune.before_commit")
        })
    }
}

/// The sessions that each of `nodes` has, and that every session on the hub which one of them lacks has seen.
fn stable<'a>(hub: &mut Hub, roster: &Roster, keys: &Keys, nodes: impl Iterator<Item = &'a Seen>) -> Result<Seen> {
    let (heads, mut common) = (roster.heads(), roster.heads());
    nodes.for_each(|seen| common.intersect(seen));
    common.join(&roster.floor());
    let next = heads
        .iter()
        .filter(|last| !common.includes(*last))
        .map(|last| Span::header(SessionId { number: common.last_of(last.origin) + 1, ..last }))
        .collect_vec();
    let headers = Shelf::Hub(Origin(0))
        .read(&mut *hub.db, &next)?
        .into_values()
        .filter_map(|copies| shelf::sound_header(copies, keys).ok())
        .collect_vec();
    headers.iter().for_each(|(header, _)| common.intersect(&header.seen));
    // Nobody knows what a damaged session has seen.
    Ok(if headers.len() == next.len() { common } else { Seen::default() })
}

/// By table: the keys with held steps, the parents that those dispute, and the keys for which a session names a birth.
fn keys_in_question(db: &mut dyn Database, schema: &Schema, contested: &[SessionId]) -> Result<Vec<BTreeSet<Key>>> {
    let waiting = Waiting::load(db, schema)?;
    let mut keys = waiting.tables.iter().map(|steps| steps.keys().cloned().collect::<BTreeSet<_>>()).collect_vec();
    for link in schema.links.iter().filter(|link| link.refers_to_key) {
        let steps =
            waiting.tables[link.child].iter().flat_map(|(key, steps)| steps.iter().map(move |step| (key, step)));
        let parents = steps
            .filter(|(_, step)| step.waits_for(WaitKind::Disputed))
            .map(|(key, step)| disputes::refers(link, key, step));
        if let Some((parent, _)) = &link.parent {
            keys[*parent].extend(parents);
        }
    }
    let sessions = Shelf::Retained.headers(db, &contested.iter().copied().map(Span::header).collect_vec())?;
    for (timeline, keys) in Timeline::of_each(schema, &sessions)?.iter().zip(&mut keys) {
        let naming = timeline.only(|_, blob| blob.births > 0);
        let mut stream = naming.stream();
        while let Some(chunk) = stream.next_chunk(&Reader::lenient(), db)? {
            keys.extend(
                chunk
                    .into_iter()
                    .filter(|recorded| recorded.change.birth.is_some())
                    .map(|recorded| recorded.change.key),
            );
        }
    }
    Ok(keys)
}

/// `changes` are one session's, by table and key.
fn write_residue(db: &mut dyn Database, schema: &Schema, changes: Vec<(usize, Recorded)>) -> Result<()> {
    let Header { network, id, node, kind, seen, packed_at, .. } = Header::clone(&changes[0].1.session);
    let mut builder = SessionBuilder::new(Header { network, id, node, kind, seen, packed_at, ..Header::default() });
    for (table, changes) in &changes.into_iter().chunk_by(|(table, _)| *table) {
        builder.open_table(&schema.tables[table], None);
        changes.into_iter().try_for_each(|(_, recorded)| builder.push(db, recorded.change))?;
        builder.close_table(db)?;
    }
    builder.seal(db).map(|_| ())
}
