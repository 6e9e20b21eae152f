//! Verify: comparing with every peer through the hub, or with one whose database can be opened too.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::Replicated;
use hubcap_engine::Address;
use hubcap_model::{Key, Millis, Origin};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::compare::{self, Verdict};
use crate::hub::{Member, Roster};
use crate::mail::{self, Inquiry, Letter, Purpose};
use crate::memo::Memo;
use crate::node::{Node, State};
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
    pub(crate) fn begin_verification(&mut self, roster: &Roster, repairs: bool) -> Result<()> {
        let finding = |peer: &Member| Finding {
            peer: peer.origin,
            name: peer.name.clone(),
            pending: self.live_ids(),
            ..Finding::default()
        };
        let verification = Verification {
            repairs,
            began_at: roster.now,
            findings: roster.peers(self.identity.origin).map(finding).collect(),
        };
        self.memo.change(&mut *self.db, |memo| {
            memo.inquiries.retain(|inquiry| inquiry.purpose != Purpose::Verify);
            memo.verification = Some(verification);
        })
    }

    /// Syncs, and returns what is known so far. A verification is begun if none is under way, and forgotten once it has
    /// been returned complete.
    pub fn verify(&mut self, repairs: bool, afresh: bool) -> Result<(SyncReport, Verification)> {
        if afresh || self.memo.verification.as_ref().is_none_or(|open| repairs && !open.repairs) {
            let mut hub = self.connect_hub(None)?;
            let roster = hub.roster(self.identity.origin).with_context(|| hub.context())?;
            self.begin_verification(&roster, repairs)?;
        }
        let report = self.sync(&SyncOptions::default())?;
        let verification = self.memo.verification.clone().unwrap_or_default();
        self.memo.change(&mut *self.db, |memo| _ = memo.verification.take_if(|open| open.is_complete()))?;
        Ok((report, verification))
    }

    /// Both nodes pack, and this one stores the other's sessions as a replay would.
    pub fn verify_against(&mut self, other: &Address, repairs: bool) -> Result<Verification> {
        ensure!(*other != self.address, "--against names this node itself; name another");
        let mut peer = Self::open(other, Rc::clone(&self.observer))?;
        ensure!(peer.identity.network == self.identity.network, "{other} is a node of another network");
        ensure!(
            peer.identity.origin != self.identity.origin,
            "{other} is a copy of this node; make it one of its own with `install --clone`"
        );
        let (mut report, tables) = (SyncReport::default(), self.tables_in(State::Live));
        let (purpose, origin) = (Purpose::Verify, peer.identity.origin);
        let inquiry = Inquiry {
            letter: Origin(0),
            purpose,
            tables: self.live_ids(),
            peer: Some(origin),
            insists: false,
            asked_at: 0,
            is_vain: false,
        };
        let finding =
            Finding { peer: origin, name: peer.name().to_owned(), pending: self.live_ids(), ..Finding::default() };
        let mut verification = Some(Verification { repairs, began_at: 0, findings: vec![finding] });
        let mut next = Some(self.at_rest(&mut report, |rest| compare::first_request(rest, purpose, &tables))?);
        while let Some(request) = next {
            let letter = peer.answer_at_once(&request)?;
            let is_in_reach = peer.heads.seen().covers(&self.memo.floor) && self.heads.seen().covers(&peer.memo.floor);
            ensure!(is_in_reach, "one of the two has missed history that the other has pruned; sync both first");
            let mut wanted = peer.heads.seen();
            wanted.advance(mail::place(letter));
            let (from, to) = ((&mut *peer.db as _, Shelf::Retained), (&mut *self.db as _, Shelf::Retained));
            let mut transfer = Transfer {
                from,
                to,
                identity: &self.identity,
                observer: &*self.observer,
                tally: &mut report.downloaded,
            };
            transfer.run(&mut self.heads.seen(), &wanted)?;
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
        Ok(verification.unwrap_or_default())
    }
}
