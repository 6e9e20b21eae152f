//! Before anything is exchanged: whether the hub and this node agree about the past, and what to do if they do not.
//!
//! | what is found | means | is answered by |
//! |---|---|---|
//! | the hub lacks nodes, or sessions | it was lost or restored | listing and uploading them again |
//! | it has sessions of ours that we lack | we were restored or copied | a new incarnation; see `recovery` |
//! | it has other sessions of a node than we | it was restored along with that node | keeping the earlier line; see `lines` |
//! | it has pruned what we have not seen | we were away too long | loading every table again; see `adoption` |

use anyhow::{Result, ensure};
use hubcap_engine::{Database, DbError, ErrorKind, Transaction};
use hubcap_model::{Seen, SessionId};
use hubcap_session::codec::Hash;
use itertools::Itertools;

use crate::held::Waiting;
use crate::hub::{self, Hub, Member, Roster, Standing};
use crate::memo::{Care, Memo};
use crate::node::{Head, Heads, Identity, Node, SQL, State};
use crate::published::Published;
use crate::recovery::Cause;
use crate::schema::Schema;
use crate::shelf::{Shelf, Span};
use crate::store::{self, Columns};
use crate::{Existing, SyncReport, pruning, truncation};

impl Node {
    pub(crate) fn take_stand(&mut self, hub: &mut Hub, report: &mut SyncReport) -> Result<Roster> {
        let mut roster = self.read_roster(hub)?;
        roster.check_network(&self.identity)?;
        ensure!(
            roster.find(self.identity.origin).is_none_or(|member| member.standing != Standing::Retired),
            "node {} has been retired; to bring it back, run `hubcap uninstall --copy`, then install it with --existing merge",
            self.name()
        );
        self.settle_lines(hub, &mut roster)?;
        if let Some(common) = self.find_fork(hub, &roster)?.or(self.find_old_mirror(hub, &roster)?) {
            self.reincarnate(common, Cause::Restored, None)?;
            report.problems.push(format!("this database is a backup or a copy of {}; it gets back the sessions that it lacks, and keeps what was entered since", self.name()));
        } else if let Some(common) = self.find_stale(&roster)? {
            self.reincarnate(common, Cause::Stale, None)?;
        }
        if self.mend_hub(hub, &roster)? {
            roster = hub.roster(self.identity.origin)?;
        }
        let members = roster.members.iter().filter(|member| !member.is_unfinished()).map(Member::listing).collect_vec();
        if !self.heads.seen().covers(&roster.floor()) {
            self.start_over(&roster.floor(), &members, Some(hub.published(&self.identity.keys)?))?;
        }
        self.memo.change(&mut *self.db, |memo| (memo.members, memo.retention) = (members, roster.retention))?;
        if let Some(twin) = roster.peers(self.identity.origin).find(|peer| peer.is_called(self.name())) {
            let which = if twin.slot < self.identity.slot { "this one" } else { "the other" };
            report.problems.push(format!("two databases run as {}; both replicate, but rename {which} with `hubcap install DB --node NEWNAME --clone`", twin.name));
        }
        Ok(roster)
    }

    pub(crate) fn last_uploaded(&mut self) -> Result<u32> {
        let first = store::one_row(&mut *self.db, SQL.get("first_not_uploaded"), &[])?.int::<u32>(0).ok();
        Ok(first.map_or(self.heads.last_of(self.identity.origin), |first| first - 1))
    }

    /// The last session that this database shares with the hub, if the hub has others after it.
    pub(crate) fn find_fork(&mut self, hub: &mut Hub, roster: &Roster) -> Result<Option<u32>> {
        let (origin, packed) = (self.identity.origin, self.heads.last_of(self.identity.origin));
        let Some(member) = roster.find(origin) else { return Ok(None) };
        if member.last_session <= packed && !self.differs_from(member)? {
            return Ok(None);
        }
        let uploaded = self.last_uploaded()?;
        let (shared, parted) = self.compare_lines(hub, origin)?;
        Ok(Some(parted.map_or(shared.max(uploaded), |(ours, _)| ours.id.number - 1)))
    }

    /// A database that is restored applies again what it has lost. A mirror's files may have that already.
    fn find_old_mirror(&mut self, hub: &mut Hub, roster: &Roster) -> Result<Option<u32>> {
        let origin = self.identity.origin;
        let report = if self.db.capabilities().is_mirror { hub.report_of(origin)? } else { None };
        Ok(report.filter(|(_, report)| !self.heads.seen().covers(&report.seen)).map(|_| roster.heads().last_of(origin)))
    }

    /// The last session before one that has not seen all that is pruned, and which therefore nobody could merge.
    pub(crate) fn find_stale(&mut self, roster: &Roster) -> Result<Option<u32>> {
        let (origin, floor) = (self.identity.origin, roster.floor());
        if floor.count() == 0 || roster.heads().last_of(origin) >= self.heads.last_of(origin) {
            return Ok(None);
        }
        let common = self.last_uploaded()?.max(roster.heads().last_of(origin));
        let first = Shelf::Retained.header(&mut *self.db, SessionId { origin, number: common + 1 })?;
        Ok(first.is_some_and(|first| !first.header.seen.covers(&floor)).then_some(common))
    }

    /// Gives the hub what this node knows and it lacks. Says whether there was anything.
    fn mend_hub(&mut self, hub: &mut Hub, roster: &Roster) -> Result<bool> {
        let ours = self.identity.member(&*self.db);
        let listed = roster.find(ours.origin);
        let is_replaced = listed.is_none()
            && self.identity.last_contact.is_none()
            && self.memo.members.is_empty()
            && roster.members.iter().any(|member| member.is_called(&ours.name));
        ensure!(
            !is_replaced,
            "another database has been installed as {}; run `hubcap uninstall --copy` and install again",
            ours.name
        );
        let is_heir = listed.is_none() && self.memo.recovery.as_ref().is_some_and(|recovery| recovery.succeeds());
        let superseded = roster
            .members
            .iter()
            .filter(|member| is_heir && member.is_called(&ours.name))
            .map(|member| member.origin)
            .collect_vec();
        let known = self.memo.members.iter().filter(|member| member.origin != ours.origin);
        let unlisted = known.clone().chain([&ours]).filter(|member| roster.find(member.origin).is_none()).collect_vec();
        let retired = known
            .filter(|member| {
                member.standing == Standing::Retired && roster.find(member.origin).is_some_and(Member::is_active)
            })
            .collect_vec();
        let is_misdescribed = listed.is_some_and(|member| {
            !member.is_active() || (&member.name, member.counters_climb) != (&ours.name, ours.counters_climb)
        });
        let mut place = listed.map(|member| (member.slot, member.lane));
        let has_listed = !unlisted.is_empty() || !retired.is_empty() || is_misdescribed;
        if has_listed {
            let mut taken = roster
                .members
                .iter()
                .map(|member| (member.slot, member.lane.filter(|_| !superseded.contains(&member.origin))))
                .collect_vec();
            let mut spare = unlisted
                .iter()
                .filter(|member| member.slot != Identity::NO_SLOT)
                .map(|member| member.slot + 1)
                .fold(roster.next_slot(), u32::max);
            let listing = hub.db.transact(Transaction::Write, |db| {
                superseded.iter().try_for_each(|origin| hub::run(db, "supersede", &[(*origin).into()]).map(|_| ()))?;
                for member in &unlisted {
                    let is_free =
                        member.slot != Identity::NO_SLOT && taken.iter().all(|(slot, _)| *slot != member.slot);
                    let slot = if is_free { member.slot } else { spare };
                    spare = spare.max(slot + 1);
                    let lane = member.lane.filter(|lane| taken.iter().all(|(_, taken)| *taken != Some(*lane)));
                    hub::list(db, &Member { slot, lane, last_contact: Some(roster.now), ..(*member).clone() })?;
                    taken.push((slot, lane));
                    place = if member.origin == ours.origin { Some((slot, lane)) } else { place };
                }
                if listed.is_some_and(|member| member.name != ours.name) {
                    hub::run(db, "rename", &[ours.name.as_str().into(), ours.origin.into()])?;
                }
                hub::run(db, "describe", &[ours.counters_climb.into(), ours.origin.into()]).map(|_| ())
            });
            listing.map_err(|error| match ErrorKind::of(&error) {
                ErrorKind::Unique => DbError::new(ErrorKind::Busy, "another node is being listed just now").into(),
                _ => error,
            })?;
            retired.iter().try_for_each(|member| hub.set_standing(member.origin, Standing::Retired))?;
        }
        if let Some((slot, _)) = place.filter(|(slot, _)| *slot != self.identity.slot) {
            self.identity.slot = slot;
            self.identity.restate(&mut *self.db)?;
            self.arrange_ids(&[], true)?;
        }
        let is_below = !roster.floor().covers(&self.memo.floor);
        if is_below {
            hub.raise_floor(&self.memo.floor, roster, &Published::read(&mut *self.db)?, &self.identity.keys)?;
        }
        Ok(has_listed || is_below)
    }

    /// Goes on from `floor` without the sessions below it. Every table must then be loaded anew, and the logs keep what
    /// this node has not sent.
    pub(crate) fn start_over(&mut self, floor: &Seen, members: &[Member], published: Option<Published>) -> Result<()> {
        let mut heads = self.heads.clone();
        for last in floor.iter().filter(|last| !self.heads.seen().includes(*last)) {
            let name = members
                .iter()
                .find(|member| member.origin == last.origin)
                .map_or_else(|| last.origin.to_string(), |member| member.name.clone());
            heads.set(last.origin, Head { name, number: last.number, hash: Hash::default() });
        }
        if heads.seen() == self.heads.seen() {
            return Ok(());
        }
        let live = self.tables_in(State::Live);
        self.memo.amend(&mut *self.db, Transaction::Write, |db, memo| {
            heads.save(db, &self.heads)?;
            memo.floor.join(floor);
            pruning::forget(db, &memo.floor, self.identity.origin)?;
            if let Some(mut published) = published {
                let later = Shelf::Retained.headers(db, &Span::headers_between(&memo.floor, &heads.seen()))?;
                later.iter().for_each(|session| _ = published.absorb(session));
                Published::read(db)?.fill_in(published).write(db)?;
            }
            memo.inquiries.clear();
            adopt_again(db, &self.schema, memo, &live, Existing::Replace)
        })?;
        self.news.extend(
            (!live.is_empty())
                .then(|| "the history that this node missed is gone, so it loads its tables anew".to_owned()),
        );
        self.reload()
    }
}

/// Has `tables` loaded anew, which also brings what is held of them.
pub fn adopt_again(
    db: &mut dyn Database,
    schema: &Schema,
    memo: &mut Memo,
    tables: &[usize],
    existing: Existing,
) -> Result<()> {
    let mut waiting = Waiting::load(db, schema)?;
    let governed =
        schema.depths_below(|table| tables.iter().any(|at| schema.tables[*at].id == table.id && schema.is_subset(*at)));
    for table in (0..schema.tables.len()).filter(|table| tables.contains(table) || governed[*table].is_some()) {
        let replicated = &schema.tables[table];
        let care = memo.care_for(replicated);
        *care = Care { existing, is_incomplete: care.is_incomplete && replicated.only_sends(), ..Care::default() };

        waiting.tables[table].clear();
        State::Adopt.store(db, replicated)?;
        truncation::forget(db, replicated)?;
    }
    waiting.save(db, schema, &Heads::default(), 0)
}
