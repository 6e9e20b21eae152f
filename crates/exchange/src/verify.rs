//! Verify: comparing with every peer through the hub, or with one whose database can be opened too.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::Replicated;
use hubcap_engine::Address;
use hubcap_model::{Key, Millis, Origin};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::caps::Caps;
use crate::compare::{self, Verdict};
use crate::hub::{Member, Roster};
use crate::mail::{self, Inquiry, Letter, Purpose};
use crate::memo::Memo;
use crate::node::{Node, State};
use crate::scoping::Wants;
use crate::shelf::{Shelf, Span};
use crate::transfer::Transfer;
use crate::{SyncOptions, SyncReport};

/// At most this many rows are named for a peer. All are counted.
const NAMED_ROWS: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    /// What differs is published, so that the others match this node.
    pub repairs: bool,
    /// By the hub's clock.
    pub began_at: Millis,
    pub findings: Vec<Finding>,
    /// Nobody is waiting for it, so it is kept only if it finds a difference.
    pub is_unattended: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub peer: Origin,
    pub name: String,
    /// The capture ids of the tables that are yet to be compared, and the names of those that have been.
    pub pending: Vec<u32>,
    pub tables: Vec<String>,
    pub different: usize,
    pub lagging: usize,
    pub held: usize,
    pub rows: Vec<DifferentRow>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DifferentRow {
    pub table: String,
    pub key: Key,
    /// For people.
    pub how: String,
}

pub fn finding_of(memo: &mut Memo, peer: Option<Origin>) -> Option<&mut Finding> {
    memo.verification.as_mut()?.findings.iter_mut().find(|finding| Some(finding.peer) == peer)
}

/// Counts a verdict, and says whether differences are to be repaired.
pub fn note(memo: &mut Memo, peer: Origin, table: &Replicated, key: &Key, verdict: &Verdict) -> bool {
    let Some(finding) = finding_of(memo, Some(peer)) else { return false };
    let (count, how) = match verdict {
        Verdict::Lag | Verdict::Busy => (&mut finding.lagging, None),
        Verdict::Held | Verdict::Abandoned => (&mut finding.held, None),
        Verdict::OnlyHere => (&mut finding.different, Some("only here".to_owned())),
        Verdict::OnlyThere(_) => (&mut finding.different, Some("only there".to_owned())),
        Verdict::Cells(cells) => {
            let mut cells = cells
                .iter()
                .map(|(field, ours, theirs)| format!("{} is {ours} here and {theirs} there", table.field(*field).name));
            (&mut finding.different, Some(cells.join("; ")))
        }
    };
    *count += 1;
    let how = how.filter(|_| finding.rows.len() < NAMED_ROWS);
    finding.rows.extend(how.map(|how| DifferentRow { table: table.name().to_owned(), key: key.clone(), how }));
    memo.verification.as_ref().is_some_and(|verification| verification.repairs)
}

impl Finding {
    pub(crate) fn problem(&self) -> String {
        format!("{} row(s) differ from {}; `hubcap verify` names them", self.different, self.name)
    }
}

impl Verification {
    pub fn is_complete(&self) -> bool {
        self.findings.iter().all(|finding| finding.pending.is_empty())
    }
}

impl Node {
    fn live_ids(&self) -> Vec<u32> {
        self.tables_in(State::Live).into_iter().map(|table| self.schema.tables[table].id).collect()
    }

    /// Has the next sync ask every peer, in place of any verification that is under way.
    pub(crate) fn begin_verification(&mut self, roster: &Roster, repairs: bool, is_unattended: bool) -> Result<()> {
        let finding = |peer: &Member| Finding {
            peer: peer.origin,
            name: peer.name.clone(),
            pending: self.live_ids(),
            ..Finding::default()
        };
        let verification = Verification {
            repairs,
            began_at: roster.now,
            is_unattended,
            findings: roster.peers(self.identity.origin).map(finding).collect(),
        };
        self.memo.change(&mut *self.db, |memo| {
            memo.inquiries.retain(|inquiry| inquiry.purpose != Purpose::Verify);
            (memo.verification, memo.verified_at) = (Some(verification), roster.now);
        })
    }

    /// A repair that is under way is not cut short.
    pub(crate) fn verify_if_due(&mut self, roster: &Roster, every: Option<Millis>) -> Result<()> {
        let is_repairing = self.memo.verification.as_ref().is_some_and(|open| open.repairs && !open.is_complete());
        if every.is_some_and(|every| (roster.now - self.memo.verified_at).abs() >= every)
            && !is_repairing
            && self.memo.recovery.is_none()
        {
            self.begin_verification(roster, false, true)?;
        }
        Ok(())
    }

    pub(crate) fn forget_clean_verification(&mut self) -> Result<()> {
        let is_clean = |open: &mut Verification| {
            open.is_unattended && open.is_complete() && open.findings.iter().all(|finding| finding.different == 0)
        };
        self.memo.change(&mut *self.db, |memo| _ = memo.verification.take_if(is_clean))
    }

    /// What the last verification has found, until `verify` has shown it or another has begun.
    pub(crate) fn differences(&self) -> Vec<String> {
        self.memo
            .verification
            .iter()
            .flat_map(|open| &open.findings)
            .filter(|finding| finding.different > 0)
            .map(Finding::problem)
            .collect()
    }

    /// Syncs, and returns what is known so far. A verification is begun if none is under way, and forgotten once it has
    /// been returned complete.
    pub fn verify(&mut self, repairs: bool, afresh: bool) -> Result<(SyncReport, Verification)> {
        if afresh || self.memo.verification.as_ref().is_none_or(|open| repairs && !open.repairs) {
            let mut hub = self.connect_hub(None)?;
            let roster = hub.roster(self.identity.origin).with_context(|| hub.context())?;
            self.begin_verification(&roster, repairs, false)?;
        }
        self.memo
            .change(&mut *self.db, |memo| memo.verification.iter_mut().for_each(|open| open.is_unattended = false))?;
        let report = self.sync(&SyncOptions::default())?;
        let verification = self.memo.verification.clone().unwrap_or_default();
        self.memo.change(&mut *self.db, |memo| _ = memo.verification.take_if(|open| open.is_complete()))?;
        Ok((report, verification))
    }

    /// Both nodes pack, and this one stores the other's sessions as a replay would.
    pub fn verify_against(&mut self, other: &Address, repairs: bool) -> Result<(SyncReport, Verification)> {
        ensure!(*other != self.address, "--against names this node itself; name another");
        let mut peer = Self::open(other, Rc::clone(&self.observer))?;
        ensure!(peer.identity.network == self.identity.network, "{other} is a node of another network");
        ensure!(
            peer.identity.origin != self.identity.origin,
            "{other} is a copy of this node; make it one of its own with `install --clone`"
        );
        let (mut report, tables) = (SyncReport::default(), self.tables_in(State::Live));
        [&mut *self, &mut peer].into_iter().try_for_each(|node| node.finish_slices(&mut report))?;
        let (purpose, origin) = (Purpose::Verify, peer.identity.origin);
        let inquiry = Inquiry {
            letter: Origin(0),
            purpose,
            tables: self.live_ids(),
            peer: Some(origin),
            insists: false,
            takes_part: false,
            asked_at: 0,
            is_vain: false,
        };
        let finding =
            Finding { peer: origin, name: peer.name().to_owned(), pending: self.live_ids(), ..Finding::default() };
        let mut verification = Some(Verification { repairs, findings: vec![finding], ..Verification::default() });
        let mut next = Some(self.at_rest(&mut report, |rest| compare::first_request(rest, purpose, &tables))?);
        while let Some(request) = next {
            let letter = peer.answer_at_once(&request)?;
            let is_in_reach = peer.heads.seen().covers(&self.memo.floor) && self.heads.seen().covers(&peer.memo.floor);
            ensure!(is_in_reach, "one of the two has missed history that the other has pruned; sync both first");
            let mut wanted = peer.heads.seen();
            wanted.advance(mail::place(letter));
            let wants = Some(Wants::of(&self.schema, &self.states, &self.identity, &self.memo));
            let (from, to) = ((&mut *peer.db as _, Shelf::Retained), (&mut *self.db as _, Shelf::Retained));
            let mut transfer = Transfer {
                from,
                to,
                identity: &self.identity,
                wants,
                caps: &Caps::default(),
                observer: &*self.observer,
                tally: &mut report.downloaded,
            };
            ensure!(
                transfer.run(&mut self.heads.seen(), &wanted)?.is_empty(),
                "{other} lacks sessions that this node needs first; sync this one, and run this again"
            );
            let (header, Letter::Answer(replies)) = Letter::read(&mut *self.db, letter)? else {
                bail!("rpl_blob has been edited")
            };
            next = self.at_rest(&mut report, |rest| {
                // One that goes through the hub is left as it is.
                std::mem::swap(&mut rest.memo.verification, &mut verification);
                let (follow_up, _) = compare::conclude(rest, &inquiry, origin, &header, &replies)?;
                std::mem::swap(&mut rest.memo.verification, &mut verification);
                Ok(follow_up)
            })?;
            [&mut self.db, &mut peer.db]
                .into_iter()
                .try_for_each(|db| Shelf::Retained.remove(&mut **db, &[Span::of(header.id)]))?;
        }
        self.pack(&mut report.problems)?;
        // A mirror that is equal says nothing of the files that could not be read.
        let [ours, theirs] = [self.remarks()?, peer.remarks()?];
        let (problems, waiting) = ([ours.problems, theirs.problems].concat(), [ours.waiting, theirs.waiting].concat());
        Ok((SyncReport { problems, waiting, ..SyncReport::default() }, verification.unwrap_or_default()))
    }
}
