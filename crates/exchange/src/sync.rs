//! One run: pack, archive, upload, download, apply.

use std::ops::AddAssign;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hubcap_engine::{Address, DbError, ErrorKind, Open, Transaction};
use hubcap_model::{Millis, SessionId};
use itertools::Itertools;

use crate::apply::Applied;
use crate::caps::{Allowance, Caps};
use crate::heartbeat::{self, CONTACT_INTERVAL};
use crate::hub::{Hub, Roster};
use crate::mail::Call;
use crate::node::{Node, SQL};
use crate::store::{self, Columns};
use crate::transfer::Damaged;
use crate::{Observer, conflicts};

/// Clocks that differ by less than this are left alone: the link's delay is in the measurement too.
const CLOCK_TOLERANCE: Millis = 2000;

const VAIN_VISITS: u64 = 4;

#[derive(Clone, Default)]
pub struct SyncOptions {
    /// Another address of the network's hub.
    pub hub: Option<Address>,
    pub offline: bool,
    pub caps: Caps,
    /// How often to compare with every peer.
    pub verify_every: Option<Millis>,
    /// How long another node's query may take, if not as long as usual.
    pub query_limit: Option<Duration>,
    /// The process goes on after this sync, and so can be asked to stop.
    pub is_resident: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub sessions: usize,
    pub rows: usize,
    pub bytes: usize,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        *self = Self {
            sessions: self.sessions + other.sessions,
            rows: self.rows + other.rows,
            bytes: self.bytes + other.bytes,
        };
    }
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        let mut sum = Self::default();
        tallies.for_each(|tally| sum += tally);
        sum
    }
}

/// What waits on a node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub held: usize,
    /// Rows that wait only for the application to finish with them.
    pub busy: usize,
    pub conflicts: usize,
    pub(crate) unsent_notes: usize,
}

#[derive(Debug, Default)]
pub struct SyncReport {
    pub packed: Tally,
    pub uploaded: Tally,
    pub downloaded: Tally,
    pub applied: Tally,
    pub new_conflicts: usize,
    pub counts: Counts,
    /// What a person should look at, besides held rows.
    pub problems: Vec<String>,
    /// The sessions that others wait for, for people.
    pub missing: Vec<String>,
    /// What else was done or noticed, and what waits for a peer, for people.
    pub news: Vec<String>,
    pub waiting: Vec<String>,
    /// Another node has asked this process to stop.
    pub is_to_stop: bool,
    /// What went wrong with the hub or the archive. The rest of the run was done all the same.
    pub failure: Option<anyhow::Error>,
}

/// Opens a node and syncs it. Whatever fails is kept, for `status` to show.
pub fn sync(address: &Address, options: &SyncOptions, observer: Rc<dyn Observer>) -> Result<SyncReport> {
    let result = Node::open(address, observer).and_then(|mut node| node.sync(options));
    let noted = match &result {
        Ok(report) => report.failure.as_ref(),
        // Otherwise the node's own database is out of reach.
        Err(error) => {
            Some(error).filter(|error| !matches!(ErrorKind::of(error), ErrorKind::Busy | ErrorKind::Unreachable))
        }
    };
    if let Some(error) = noted {
        let is_hub_away = options.offline || matches!(ErrorKind::of(error), ErrorKind::Busy | ErrorKind::Unreachable);
        // The run's own error is the one to report.
        let _ = heartbeat::note_failure(address, options.hub.as_ref(), error, is_hub_away);
    }
    result
}

impl Node {
    pub fn sync(&mut self, options: &SyncOptions) -> Result<SyncReport> {
        let (mut report, began) = (SyncReport::default(), Instant::now());
        self.allowance = Allowance::of(options.caps.clone());
        self.scan_files()?;
        self.arrange_ids(&[], false)?;
        self.finish_slices(&mut report)?;
        self.follow_scopes()?;
        report.packed += self.pack(&mut report.problems)?;
        let mut archived = self.archive();
        let mut uploaded = None;
        if !options.offline {
            let origin = self.identity.origin;
            uploaded = self.visit_hub(options, began, &mut report)?;
            if origin != self.identity.origin {
                archived = archived.map(|_| None);
            }
        }
        if report.packed.sessions > 0 {
            archived = archived.and_then(|_| self.archive());
        }
        self.mark_delivered(
            archived.as_ref().ok().copied().flatten(),
            uploaded.filter(|_| report.uploaded.sessions > 0 || report.packed.sessions > 0),
        )?;
        report.failure = archived.err().or(report.failure);
        self.sum_up(&mut report).map(|()| report)
    }

    /// Goes again as long as a link that breaks lets something through, and a few times if the hub asks for that or has
    /// other hosts. Returns this node's last session that the hub is known to have.
    fn visit_hub(&mut self, options: &SyncOptions, began: Instant, report: &mut SyncReport) -> Result<Option<u32>> {
        let (mut uploaded, mut vain) = (None, 0);
        loop {
            let moved =
                |node: &Self, report: &SyncReport| report.uploaded.bytes + report.downloaded.bytes + node.mailed.bytes;
            let (before, mut is_cluster) = (moved(self, report), false);
            let exchanged = self.connect_hub(options.hub.as_ref()).and_then(|mut hub| {
                is_cluster = hub.address.is_cluster();
                let (roster, began_at) = self.exchange(&mut hub, began, report).with_context(|| hub.context())?;
                Ok((hub, roster, began_at))
            });
            if self.memo.recovery.is_none() || exchanged.is_ok() {
                self.catch_up(report)?;
                self.take_offers(report)?;
            }
            let visited = exchanged.and_then(|(mut hub, mut roster, began_at)| {
                let reported =
                    self.report_back(&mut hub, &mut roster, options, began_at, report).with_context(|| hub.context());
                uploaded = Some(roster.heads().last_of(self.identity.origin));
                reported
            });
            report.failure = visited.err();
            let has_moved = moved(self, report) > before;
            vain = if has_moved { 0 } else { vain + 1 };
            let is_worth_it = |error: &DbError| match error.kind {
                ErrorKind::Unreachable => has_moved || is_cluster,
                kind => kind == ErrorKind::Busy && error.rolled_back,
            };
            if vain > VAIN_VISITS
                || !report.failure.as_ref().and_then(|error| error.downcast_ref()).is_some_and(is_worth_it)
            {
                return Ok(uploaded);
            }
            std::thread::sleep(Duration::from_millis(vain * rand::random_range(50..250)));
        }
    }

    /// All that needs the hub once this node has caught up.
    fn report_back(
        &mut self,
        hub: &mut Hub,
        roster: &mut Roster,
        options: &SyncOptions,
        began_at: Millis,
        report: &mut SyncReport,
    ) -> Result<()> {
        self.backfill(hub, roster, report)?;
        self.verify_if_due(roster, options.verify_every)?;
        self.correspond(hub, roster, options, report)?;
        self.upload(hub, roster, report)?;
        self.heartbeat(hub, roster, began_at, report)?;
        self.prune(hub, roster)
    }

    /// Adds what is left to do.
    pub(crate) fn sum_up(&mut self, report: &mut SyncReport) -> Result<()> {
        report.counts = self.counts()?;
        report.problems =
            std::mem::take(&mut report.problems).into_iter().chain(self.standing_problems()?).unique().collect();
        report.waiting = self.waiting()?;
        self.news.extend(self.allowance.is_spent.then(|| "left the rest of the backlog to later runs".to_owned()));
        report.news = std::mem::take(&mut self.news).into_iter().unique().collect();
        Ok(())
    }

    /// Applies what is stored. Local edits that got in the way are packed, and the rows that waited for that applied.
    pub(crate) fn catch_up(&mut self, report: &mut SyncReport) -> Result<()> {
        for _ in 0..2 {
            let was_recovering = self.memo.recovery.is_some();
            let Applied { tally, packed, new_conflicts, missing, names } = self.apply(&mut report.problems)?;
            report.applied += tally;
            report.packed += packed;
            report.new_conflicts += new_conflicts;
            let describe = |(first, last): (SessionId, u32)| {
                let name = names.get(&first.origin).cloned().unwrap_or_else(|| self.name_of(first.origin));
                if first.number == last {
                    format!("session {last} of {name}")
                } else {
                    format!("sessions {} to {last} of {name}", first.number)
                }
            };
            report.missing = missing.into_iter().map(describe).collect();
            let counts = self.counts()?;
            if counts.busy + counts.unsent_notes > 0 || (was_recovering && self.memo.recovery.is_none()) {
                report.packed += self.pack(&mut report.problems)?;
            }
            if counts.busy == 0 {
                break;
            }
        }
        Ok(())
    }

    pub(crate) fn counts(&mut self) -> Result<Counts> {
        let sql = store::in_dialect(&*self.db, conflicts::SQL.get("counts"));
        let row = store::one_row(&mut *self.db, &sql, &[])?;
        Ok(Counts { held: row.int(0)?, busy: row.int(1)?, conflicts: row.int(2)?, unsent_notes: row.int(3)? })
    }

    /// The hub that this node knows may be away, as on a share that is not mounted. Another that is not there is a mistake.
    pub(crate) fn connect_hub(&self, other: Option<&Address>) -> Result<Hub> {
        let known = Address::parse(&self.identity.hub)?;
        let address = other.unwrap_or(&known);
        Hub::open(address, Open::Existing).map_err(|error| match ErrorKind::of(&error) {
            ErrorKind::Missing if *address == known => {
                DbError::new(ErrorKind::Unreachable, format!("{error:#}")).into()
            }
            _ => error,
        })
    }

    /// Also returns the hub's time at `began`.
    fn exchange(&mut self, hub: &mut Hub, began: Instant, report: &mut SyncReport) -> Result<(Roster, Millis)> {
        let mut roster = self.take_stand(hub, report)?;
        let began_at = roster.now - Millis::try_from(began.elapsed().as_millis())?;
        self.note_contact(&roster)?;
        if roster.members.iter().any(|member| member.counters_climb && member.lane.is_none() && member.is_active()) {
            self.keep_to_blocks()?;
        }
        self.upload(hub, &mut roster, report)?;
        let (mut had, on_hub) = (self.heads.seen(), roster.heads());
        let damaged = self.transfer(hub, false, &mut report.downloaded).run(&mut had, &on_hub)?;
        self.note_damage(&damaged, &roster, report);
        self.consult_keeper(hub, &roster)?;
        if self.settle_longer_lines(hub, &mut roster)? {
            return self.exchange(hub, began, report);
        }
        self.recover(hub, &roster, report).map(|()| (roster, began_at))
    }

    /// Follows a download.
    pub(crate) fn note_damage(&mut self, damaged: &[Damaged], roster: &Roster, report: &mut SyncReport) {
        report
            .problems
            .extend(damaged.iter().map(|damaged| damaged.describe(&roster.name_of(damaged.session.origin), true)));
        let call = |damaged: &Damaged| Call { session: damaged.session, is_only_locked: damaged.is_only_locked() };
        self.calls = damaged.iter().map(call).collect();
    }

    fn note_contact(&mut self, roster: &Roster) -> Result<()> {
        let offset =
            Some(roster.now - store::now(&mut *self.db)?).filter(|offset| offset.abs() > CLOCK_TOLERANCE).unwrap_or(0);
        let has_drifted = (offset - self.identity.clock_offset).abs() > CLOCK_TOLERANCE;
        if has_drifted || self.identity.last_contact.is_none_or(|last| (roster.now - last).abs() > CONTACT_INTERVAL) {
            self.db.query(SQL.get("contacted"), &[offset.into(), roster.now.into()])?;
            (self.identity.clock_offset, self.identity.last_contact) = (offset, Some(roster.now));
        }
        Ok(())
    }

    /// Uploads what the hub lacks of the nodes that it lists. That includes others' sessions that came here as files, since
    /// ours have seen them and nobody could apply ours without them.
    pub(crate) fn upload(&mut self, hub: &mut Hub, roster: &mut Roster, report: &mut SyncReport) -> Result<()> {
        let mut on_hub = roster.heads();
        let here = roster
            .members
            .iter()
            .map(|member| SessionId { origin: member.origin, number: self.heads.last_of(member.origin) });
        let forwarded = here.clone().filter(|last| last.origin != self.identity.origin && !on_hub.includes(*last));
        self.memo.change(&mut *self.db, |memo| memo.forwarded.extend(forwarded.map(|last| last.origin)))?;
        let here = here.collect();
        let mut damaged = self.transfer(hub, true, &mut report.uploaded).run(&mut on_hub, &here)?;
        damaged.retain(|damaged| !damaged.is_skipped_by(&self.identity));

        report
            .problems
            .extend(damaged.iter().map(|damaged| damaged.describe(&self.name_of(damaged.session.origin), false)));
        roster.members.iter_mut().for_each(|member| member.last_session = on_hub.last_of(member.origin));
        Ok(())
    }

    /// Both marks only spare work: an archive file can be written again, and the hub says for itself what it has.
    pub(crate) fn mark_delivered(&mut self, archived: Option<u32>, uploaded: Option<u32>) -> Result<()> {
        if archived.or(uploaded).is_none() {
            return Ok(());
        }
        self.db.transact(Transaction::Write, |db| {
            db.query(SQL.get("archived"), &[archived.unwrap_or(0).into()])?;
            db.query(SQL.get("uploaded"), &[uploaded.unwrap_or(0).into()]).map(|_| ())
        })
    }
}
