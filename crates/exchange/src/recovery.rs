//! A database that cannot go on under its origin takes a new one, and the old one is then another node to it.
//!
//! After a restore or a copy, its logs start with entries that the old origin's next session has carried. Those are
//! taken out, and nothing is packed until that session has been applied: what was entered since builds on it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;
use std::rc::Rc;

use anyhow::{Context, Result};
use hubcap_capture::log::{Entry, Logged};
use hubcap_engine::{Address, Database, Row, Transaction};
use hubcap_model::{Key, Millis, SessionId, Value, counter};
use hubcap_session::merge::Edit;
use hubcap_session::{Header, Op, Receipts, Trail, codec};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::entries::{self, Spool};
use crate::heartbeat::Report;
use crate::held::{Action, Step};
use crate::hub::{Hub, Member, Roster};
use crate::mail;
use crate::node::{Head, Identity, Node, SQL, State};
use crate::rows::Rows;
use crate::schema::Schema;
use crate::shelf::{self, Sealed, Shelf, Span};
use crate::timeline::{Reader, Timeline};
use crate::{Existing, SyncReport, archive, logs, numbering, standing, store, truncation};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    Restored,
    /// Its unsent sessions have not seen all that is pruned.
    Stale,
    /// At this time by the hub's clock. The original lives on.
    Cloned(Millis),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recovery {
    cause: Cause,
    /// The old origin's first session that this database lacks. It may be yet to come.
    pub lost: SessionId,
    /// The old origin's sessions from that number on that were packed here. Only their entries are left.
    withdrawn: u32,
    /// Once the logs have been sifted: for each capture id, steps that allow for what the rows have of `lost` already.
    allowances: Option<Vec<(u32, Key, Step)>>,
}

impl Recovery {
    pub fn succeeds(&self) -> bool {
        !matches!(self.cause, Cause::Cloned(_))
    }

    pub fn steps(self, schema: &Schema) -> Vec<(usize, Key, Step)> {
        let steps = self.allowances.into_iter().flatten();
        steps.filter_map(|(id, key, step)| Some((schema.table_with_id(id)?, key, step))).collect()
    }

    pub fn is_sifted(&self) -> bool {
        self.allowances.is_some()
    }
}

/// Which entries another session has carried.
enum Carried {
    Nothing,
    Listed(Rc<Header>, Receipts),
    /// The session is pruned, so all that is older than its node's last contact counts.
    Before(Millis),
}

impl Node {
    /// `common` is the last session of the old origin's that stands. `clone` is a new node's name and lane.
    pub(crate) fn reincarnate(
        &mut self,
        common: u32,
        cause: Cause,
        clone: Option<(String, Option<u32>)>,
    ) -> Result<()> {
        let (old, packed) = (self.identity.origin, self.heads.last_of(self.identity.origin));
        let withdrawn = Shelf::Retained.sealed(&mut *self.db, &[Span::headers(old, common + 1..=packed)])?;
        let (folder, mut heads) = (self.archive_folder()?, self.heads.clone());
        if let Some(first) = withdrawn.first() {
            heads.set(old, Head { name: self.identity.name.clone(), number: common, hash: first.header.predecessor });
        }

        let mut identity =
            Identity { origin: Identity::draw_origin(), slot: Identity::NO_SLOT, ..self.identity.clone() };

        match clone {
            Some((name, lane)) => (identity.name, identity.lane) = (name, lane),
            None if self.address.file().is_none() => identity.archive = Some(folder.clone()),
            None => {}
        }

        let (live, has_no_log) = (self.tables_in(State::Live), self.distrusts_log(cause));
        let unlogged =
            live.into_iter().filter(|table| has_no_log || self.memo.is_unlogged(&self.schema.tables[*table]));
        let (doubted, unlogged): (Vec<_>, Vec<_>) =
            unlogged.partition(|table| has_no_log && self.schema.tables[*table].only_sends());
        self.memo.amend(&mut *self.db, Transaction::Write, |db, memo| {
            let published = withdrawn
                .iter()
                .flat_map(|sealed| &sealed.header.tables)
                .filter(|changes| changes.definition.is_some());
            for changes in published {
                if let Some(table) =
                    self.schema.table_named(&changes.layout.table).map(|table| &self.schema.tables[table])
                {
                    memo.care_for(table).announce =
                        changes.definition.as_ref().map(|definition| definition.occasion.clone());
                    // What such a session had of the table did not come from its log.
                    if changes.is_whole() { State::Publish.store(db, table)? } else { _ = memo.doubt(table) }
                }
            }
            // Nothing tells whether what these had unlogged has travelled since, so the network's rows count.
            let existing = if cause == Cause::Restored { Existing::Merge } else { Existing::Replace };
            standing::adopt_again(db, &self.schema, memo, &unlogged, existing)?;
            doubted.iter().for_each(|table| _ = memo.doubt(&self.schema.tables[*table]));
            Shelf::Retained.remove(db, &[Span::whole(old, common + 1..=packed)])?;
            Shelf::Entries.remove(db, &[Span::whole(old, 0..=common)])?;
            heads.save(db, &self.heads)?;
            if matches!(cause, Cause::Cloned(_)) {
                db.query(mail::COMMANDS.get("disown"), &[])?;
            }
            db.query(SQL.get("hand_over_sessions"), &[common.into()])?;
            db.query(SQL.get("prune_sessions"), &[packed.into()])?;
            // Letters are on the hub under the old origin.
            (memo.inquiries, memo.answers, memo.verification, memo.standing_image) = Default::default();
            let lost = SessionId { origin: old, number: common + 1 };
            memo.recovery = Some(Recovery { cause, lost, withdrawn: packed.saturating_sub(common), allowances: None });
            identity.restate(db)?;
            self.observer.reached("recovery.before_commit")
        })?;
        self.observer.reached("recovery.after_commit")?;
        for sealed in withdrawn {
            // One that stays is refused by name wherever it is replayed.
            let _ = std::fs::remove_file(folder.join(archive::file_name(&sealed.header, sealed.hash)));
        }
        self.reload()
    }

    /// An old mirror has logged whatever its files have gained since, and other sessions may have carried that.
    fn distrusts_log(&self, cause: Cause) -> bool {
        self.db.capabilities().is_mirror && cause != Cause::Stale
    }

    /// Makes a copy of a node's database a node of its own.
    pub(crate) fn become_clone(&mut self, name: &str, hub: Option<&Address>) -> Result<()> {
        let (name, mut hub) = (Identity::checked_name(name)?, self.connect_hub(hub)?);
        let roster = hub.roster(self.identity.origin).with_context(|| hub.context())?;
        roster.check_network(&self.identity).and_then(|()| roster.vacancy(&name)).with_context(|| hub.context())?;
        let slot = roster.find(self.identity.origin).map(|member| member.slot);
        // A copy that has been syncing has an origin of its own already.
        if self.memo.recovery.is_some()
            || roster.peers(self.identity.origin).any(|peer| peer.is_called(self.name()) && Some(peer.slot) < slot)
        {
            self.identity.name = name;
            return self.identity.restate(&mut *self.db);
        }
        let lane = numbering::choose_lane(&mut *self.db, &self.schema, Some(&roster))?;
        let fork = self.find_fork(&mut hub, &roster)?;
        let has_entries = logs::with_entries(&mut *self.db, &self.schema.logs)?.contains(&true);
        let cause = Cause::Cloned(if has_entries || fork.is_some() { roster.now } else { Millis::MIN });
        self.reincarnate(fork.unwrap_or(self.heads.last_of(self.identity.origin)), cause, Some((name, lane)))
    }

    /// Follows the download.
    pub(crate) fn recover(&mut self, hub: &mut Hub, roster: &Roster, report: &mut SyncReport) -> Result<()> {
        let Some(recovery) = self.memo.recovery.clone() else { return Ok(()) };
        if !recovery.is_sifted() {
            let Some(carried) = self.find_carried(hub, roster, &recovery)? else { return Ok(()) };
            self.sift(&recovery, &carried)?;
            self.observer.reached("recovery.after_sifting")?;
        }
        let incoming =
            shelf::unapplied(&mut *self.db, &self.heads.seen())?.into_iter().map(|sealed| sealed.header).collect_vec();
        self.avoid_lost_ids(&incoming, &self.tables_in(State::Live), &mut report.problems)?;
        let is_over = |recovery: &mut Recovery| {
            recovery.allowances.as_ref().is_some_and(Vec::is_empty) || self.heads.seen().includes(recovery.lost)
        };
        self.memo.change(&mut *self.db, |memo| _ = memo.recovery.take_if(is_over))?;
        report.packed += self.pack(&mut report.problems)?;
        Ok(())
    }

    /// `None` while that is not known yet.
    fn find_carried(&mut self, hub: &mut Hub, roster: &Roster, recovery: &Recovery) -> Result<Option<Carried>> {
        if self.distrusts_log(recovery.cause) {
            return Ok(Some(Carried::Before(Millis::MAX)));
        }
        let (db, original) = (&mut *self.db, roster.find(recovery.lost.origin));
        if recovery.cause == Cause::Stale {
            return Ok(Some(Carried::Nothing));
        }
        if self.memo.floor.includes(recovery.lost) {
            let last_contact = original.and_then(|member| member.last_contact).unwrap_or(Millis::MIN);
            return Ok(Some(Carried::Before(last_contact.saturating_sub(self.identity.clock_offset))));
        }
        if let Some(Sealed { header, .. }) = Shelf::Retained.header(db, recovery.lost)? {
            let long = Shelf::Retained.blob(db, &header, &header.receipt_parts)?;
            let receipts =
                Receipts::decode(&if long.is_empty() { header.receipts.clone() } else { codec::decompress(&long)? })?;
            return Ok(Some(Carried::Listed(header, receipts)));
        }
        let Cause::Cloned(since) = recovery.cause else { return Ok(None) };
        let has_synced = |report: &Report| report.began_at > since && !report.seen.includes(recovery.lost);
        let has_nothing = since == Millis::MIN
            || !original.is_some_and(Member::is_active)
            || hub.reports()?.get(&recovery.lost.origin).is_some_and(has_synced);
        Ok(has_nothing.then_some(Carried::Nothing))
    }

    /// Leaves in the logs what nobody has carried, with the withdrawn sessions' entries first.
    fn sift(&mut self, recovery: &Recovery, carried: &Carried) -> Result<()> {
        let (schema, lost) = (&*self.schema, recovery.lost);
        self.memo.amend(&mut *self.db, Transaction::Snapshot, |db, memo| {
            let mut spool = Spool::new()?;
            schema
                .tables
                .iter()
                .zip(&schema.logs)
                .try_for_each(|(table, log)| spool.drain(db, table.id, log, |_| Ok(())))?;
            let mut spooled: Vec<_> = (lost.number..lost.number + recovery.withdrawn)
                .map(|number| Shelf::Entries.read_plain(db, SessionId { number, ..lost }))
                .try_collect()?;
            spooled.push(Vec::new());
            spool.finish()?.0.read_to_end(spooled.last_mut().expect("just pushed"))?;
            let is_covered = |table: usize, entry: &Row| match carried {
                Carried::Nothing => false,
                Carried::Listed(_, receipts) => {
                    entries::is_covered(receipts, schema.tables[table].id, &schema.logs[table], entry)
                }
                Carried::Before(time) => entry[1].as_int().is_some_and(|logged| logged <= *time),
            };
            // Two live copies can log the same entry in the same millisecond. What they share ends with the first that
            // is not covered, though one that a wrong clock has put before them all says nothing.
            let (mut first_covered, mut uncovered) = (Millis::MAX, BTreeSet::new());
            for bytes in &spooled {
                entries::put_back(db, schema, bytes.as_slice(), &mut |table, entry| {
                    let time = entry[1].as_int().unwrap_or(0);
                    if is_covered(table, entry) {
                        first_covered = first_covered.min(time);
                    } else if self.states[table] == State::Live {
                        uncovered.insert(time);
                    }
                    Ok(false)
                })?;
            }
            let parted_at = uncovered.range(first_covered..).next().copied().unwrap_or(Millis::MAX);
            let mut trails = vec![BTreeMap::<Key, Trail>::new(); schema.tables.len()];
            let mut is_ours = |table: usize, entry: &Row| {
                let (log, is_carried) =
                    (&schema.logs[table], entry[1].as_int() < Some(parted_at) && is_covered(table, entry));
                if is_carried {
                    log.read(&mut entry.clone(), |logged| {
                        if let Logged::Row(key, trail) = logged {
                            trails[table].entry(key).or_default().extend(trail);
                        }
                        Ok(())
                    })?;
                }
                Ok(!is_carried)
            };
            spooled.iter().try_for_each(|bytes| entries::put_back(db, schema, bytes.as_slice(), &mut is_ours))?;
            Shelf::Entries.remove(db, &[Span::whole(lost.origin, 0..=shelf::LAST)])?;
            let mut allowances = Vec::new();
            if let Carried::Listed(header, _) = carried {
                for (table, timeline) in Timeline::of_each(schema, std::slice::from_ref(header))?
                    .iter()
                    .enumerate()
                    .filter(|(table, _)| self.states[*table] == State::Live)
                {
                    allowances.extend(allow_for(
                        db,
                        schema,
                        table,
                        std::mem::take(&mut trails[table]),
                        timeline,
                        lost,
                    )?);
                }
            }
            schema.tables.iter().try_for_each(|table| truncation::forget(db, table))?;
            memo.recovery = Some(Recovery { allowances: Some(allowances), ..recovery.clone() });
            Ok(())
        })
    }

    /// Until this sync, the application was given the ids that it had been given once before.
    pub(crate) fn avoid_lost_ids(
        &mut self,
        incoming: &[Rc<Header>],
        tables: &[usize],
        problems: &mut Vec<String>,
    ) -> Result<()> {
        let schema = Rc::clone(&self.schema);
        for (table, timeline) in
            Timeline::of_each(&schema, incoming)?.iter().enumerate().filter(|(table, _)| tables.contains(table))
        {
            let replicated = &schema.tables[table];
            let is_numbered = |at: usize| {
                replicated.table.columns[at].auto_numbered
                    && replicated.table.foreign_keys.iter().all(|key| !key.columns.contains(&at))
            };
            if replicated.plan.natural_keys || !matches!(replicated.key[..], [at] if is_numbered(at)) {
                continue;
            }
            let pending = logs::pending(&mut *self.db, &schema.logs[table])?;
            let new = pending
                .iter()
                .filter(|(_, trail)| trail.net_op(true) == Some(Op::Insert))
                .map(|(key, _)| key)
                .sorted()
                .collect_vec();
            let (found, rows) = (
                Reader::new(Shelf::Retained).find(&mut *self.db, timeline, &new)?,
                Rows::keys_only(&mut *self.db, replicated, &new)?,
            );
            let is_reused =
                |at: &usize| rows.has(*at) && found[*at].iter().any(|recorded| recorded.change.op == Op::Insert);
            let reused = (0..new.len()).filter(is_reused).filter_map(|at| new[at].as_int()).collect_vec();
            if !reused.is_empty() {
                let fresh =
                    self.move_aside(table, &reused, &incoming.iter().map(|session| &**session).collect_vec())?;
                let moves = reused.iter().zip(fresh).map(|(old, new)| format!("{old} is now {new}")).join(", ");
                problems.push(format!(
                    "new rows of {} had ids that were used before, and were renumbered: {moves}",
                    replicated.name()
                ));
            }
        }
        Ok(())
    }
}

/// Steps that turn what `trails` did to the rows here into a start for the session `lost`, which has done it too.
fn allow_for(
    db: &mut dyn Database,
    schema: &Schema,
    table: usize,
    trails: BTreeMap<Key, Trail>,
    timeline: &Timeline,
    lost: SessionId,
) -> Result<Vec<(u32, Key, Step)>> {
    let (log, mut steps) = (&schema.logs[table], Vec::new());
    let found = Reader::new(Shelf::Retained).find(db, timeline, &trails.keys().collect_vec())?;
    let pending = if trails.is_empty() { HashMap::new() } else { logs::pending(db, log)? };
    for ((key, trail), found) in trails.into_iter().zip(found) {
        let undo = |(field, sum): &(usize, Value)| {
            (*field, Edit::Add(Box::new((counter::subtract(&Value::Int(0), sum), None))))
        };
        let mut step = Step::new(
            Action::Update,
            trail.differences().iter().map(undo).sorted_by_key(|edit| edit.0).collect(),
            lost,
        );
        // The row was deleted again before it ever travelled.
        if found.is_empty() && trail.net_op(true) == Some(Op::Insert) {
            if pending.contains_key(&key) {
                let now = store::now(db)?;
                logs::append(db, log, &[log.entry(Entry::Restate, now, &key, &[])])?;
                continue;
            }
            step.action = Action::Delete;
        }
        steps.push((schema.tables[table].id, key, step));
    }
    Ok(steps)
}
