//! The side that asks.

use std::rc::Rc;

use anyhow::Result;
use hubcap_engine::Transaction;
use hubcap_model::{Millis, Origin};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Envelope, Refusal, TAKEN_FOR};
use crate::hub::{Hub, Roster};
use crate::mail::{Letter, Purpose, Request};
use crate::memo::{Care, Memo, Stall};
use crate::node::{Node, State};
use crate::pack::{AtRest, SessionBuilder};
use crate::subset::Crossings;
use crate::{SyncReport, compare, snapshot, store, verify};

/// A request that nobody has taken is made anew after this long, perhaps for another peer.
const PATIENCE: Millis = 24 * 60 * 60 * 1000;

const FETCHED_AT_ONCE: usize = 20_000;

/// A request that this node has out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inquiry {
    pub letter: Origin,
    pub purpose: Purpose,
    /// By capture id.
    pub tables: Vec<u32>,
    /// `None` for whoever can answer.
    pub peer: Option<Origin>,
    pub insists: bool,
    pub takes_part: bool,
    pub asked_at: Millis,
    /// No other node has these tables. One that gets them will answer.
    pub is_vain: bool,
}

impl Inquiry {
    /// Writes the request, for the caller's sync to post.
    pub fn open(rest: &mut AtRest<'_>, request: Request, peers: &[Option<Origin>]) -> Result<()> {
        let tables = request.tables.iter().filter_map(|survey| rest.schema.table_named(&survey.table));
        let tables = tables.map(|table| rest.schema.tables[table].id).collect_vec();
        let Request { purpose, insists, takes_part, .. } = request;
        let body = Letter::Request(request);
        for &peer in peers {
            let letter = body.finish(rest, SessionBuilder::new(Letter::start(rest.identity, rest.heads)))?;
            rest.memo.inquiries.push(Self {
                letter,
                purpose,
                tables: tables.clone(),
                peer,
                insists,
                takes_part,
                asked_at: rest.now,
                is_vain: false,
            });
        }
        Ok(())
    }
}

fn close(memo: &mut Memo, letter: Origin) {
    memo.inquiries.retain(|inquiry| inquiry.letter != letter);
}

impl Node {
    /// Opens an inquiry for whatever needs a peer and has none.
    pub(super) fn ask(&mut self, roster: &Roster, report: &mut SyncReport) -> Result<()> {
        let stall = match self.memo.care.values().any(|care| care.stalled.is_some()) {
            true => Some(Stall {
                at: store::now(&mut *self.db)?,
                sessions: self.heads.seen().count(),
                held: self.counts()?.held,
            }),
            false => None,
        };
        let is_stalled = |care: &Care| {
            care.stalled.as_ref().zip(stall.as_ref()).is_some_and(|(then, now)| {
                (then.sessions, then.held) == (now.sessions, now.held) && (now.at - then.at).abs() < TAKEN_FOR
            })
        };
        let schema = Rc::clone(&self.schema);
        let cared = |test: &dyn Fn(&Care) -> bool| {
            let live = self
                .tables_in(State::Live)
                .into_iter()
                .filter(|table| schema.tables[*table].plan.paused_until.is_none());
            live.filter(|table| {
                self.memo.care.get(&schema.tables[*table].id).is_some_and(|care| test(care) && !is_stalled(care))
            })
            .collect_vec()
        };
        let doubted =
            cared(&|care| care.doubt.as_ref().is_some_and(|doubt| doubt.deaf.as_ref().is_some_and(Vec::is_empty)));
        let mut needs =
            vec![(Purpose::Unlogged, None, doubted), (Purpose::Fill, None, cared(&|care| !care.gaps.is_empty()))];
        needs.push((Purpose::Gather, None, cared(&|care| care.may_lack)));
        if self.memo.images.is_empty() {
            needs.push((Purpose::Load, None, self.awaiting_images()?));
        }
        for finding in self.memo.verification.iter().flat_map(|verification| &verification.findings) {
            needs.push((
                Purpose::Verify,
                Some(finding.peer),
                finding.pending.iter().filter_map(|id| schema.table_with_id(*id)).collect(),
            ));
        }
        for (purpose, peer, tables) in &mut needs {
            let open = self
                .memo
                .inquiries
                .iter()
                .filter(|inquiry| inquiry.purpose == *purpose && (peer.is_none() || inquiry.peer == *peer));
            let asked = open.flat_map(|inquiry| &inquiry.tables).collect_vec();
            tables.retain(|table| !asked.contains(&&schema.tables[*table].id));
        }
        let needs = needs.into_iter().filter(|(.., tables)| !tables.is_empty());
        for ((purpose, tables), needs) in &needs.chunk_by(|(purpose, _, tables)| (*purpose, tables.clone())) {
            let peers = needs.map(|(_, peer, _)| peer).collect_vec();
            let is_alone = roster.peers(self.identity.origin).next().is_none();
            self.at_rest(report, |rest| {
                let request = compare::first_request(rest, purpose, &tables)?;
                Inquiry::open(rest, request, &peers)?;
                rest.memo.inquiries.iter_mut().for_each(|inquiry| inquiry.is_vain |= is_alone);
                Ok(())
            })?;
            let what = if purpose == Purpose::Load { "a snapshot" } else { "a comparison" };
            self.news.push(format!("asked for {what} of {} table(s)", tables.len()));
        }
        self.ask_for_wanted_rows(report)
    }

    fn ask_for_wanted_rows(&mut self, report: &mut SyncReport) -> Result<()> {
        let (tables, crossings) = (self.schema.subsets(), Crossings::load(&mut *self.db, &self.schema)?);
        let is_under_way =
            self.memo.fetched.is_some() || self.memo.inquiries.iter().any(|inquiry| inquiry.purpose == Purpose::Fetch);
        let is_loading = tables.iter().any(|table| self.states[*table] != State::Live);
        if is_under_way || is_loading || (crossings.wanted.is_empty() && crossings.asked.is_empty()) {
            return Ok(());
        }
        let count = self.at_rest(report, |rest| {
            let Crossings { leaving, mut wanted, mut asked } = Crossings::load(rest.db, rest.schema)?;
            asked.extend(std::iter::from_fn(|| wanted.pop_first()).take(FETCHED_AT_ONCE.saturating_sub(asked.len())));
            let mut request = compare::first_request(rest, Purpose::Fetch, &tables)?;
            for (survey, table) in request.tables.iter_mut().zip(&tables) {
                survey.keys = asked
                    .iter()
                    .filter(|(id, _)| *id == rest.schema.tables[*table].id)
                    .map(|(_, key)| key.clone())
                    .collect();
            }
            Inquiry::open(rest, request, &[None])?;
            let count = asked.len();
            Crossings { leaving, wanted, asked }.save(rest.db, rest.schema).map(|()| count)
        })?;
        self.news.push(format!("asked for {count} row(s) that have moved into its filter"));
        Ok(())
    }

    /// A comparison settles nothing while a program is connected that may not fire the triggers.
    pub(super) fn listen_for_deaf(&mut self) -> Result<()> {
        let is_open = |care: &Care| care.doubt.as_ref().is_some_and(|doubt| doubt.deaf != Some(Vec::new()));
        if !self.memo.care.values().any(is_open) {
            return Ok(());
        }
        let connected = self.db.deaf_connections()?;
        self.memo.change(&mut *self.db, |memo| {
            for doubt in memo.care.values_mut().filter_map(|care| care.doubt.as_mut()) {
                doubt.deaf.get_or_insert_with(|| connected.clone()).retain(|program| connected.contains(program));
            }
        })
    }

    pub(super) fn read_replies(
        &mut self,
        hub: &mut Hub,
        roster: &Roster,
        mail: &[Envelope],
        report: &mut SyncReport,
    ) -> Result<()> {
        for inquiry in self.memo.inquiries.clone() {
            let replies = mail.iter().filter(|envelope| envelope.request == Some(inquiry.letter)).collect_vec();
            if let Some(answer) = replies.iter().find(|reply| reply.refusal.is_none()) {
                self.read_answer(hub, &inquiry, answer, report)?;
                continue;
            }
            let asked =
                roster.peers(self.identity.origin).filter(|peer| inquiry.peer.is_none_or(|asked| asked == peer.origin));
            let refusals: Option<Vec<_>> =
                asked.map(|peer| replies.iter().find(|reply| reply.sender == peer.origin)?.refusal).collect();
            let refusal = refusals.map(|refusals| refusals.into_iter().max().unwrap_or(Refusal::Lacks));
            let is_taken = mail.iter().any(|envelope| {
                envelope.id == inquiry.letter
                    && envelope.taker.is_some_and(|(_, until)| until > roster.now && until < Millis::MAX)
            });
            let is_stale =
                !is_taken && !inquiry.is_vain && (store::now(&mut *self.db)? - inquiry.asked_at).abs() > PATIENCE;
            let peers = roster.peers(self.identity.origin).map(|peer| Some(peer.origin)).collect_vec();
            self.hear_nothing(&inquiry, refusal, is_stale, &peers, report)?;
        }
        Ok(())
    }

    fn read_answer(
        &mut self,
        hub: &mut Hub,
        inquiry: &Inquiry,
        envelope: &Envelope,
        report: &mut SyncReport,
    ) -> Result<()> {
        let fetched = self.fetch(hub, envelope.id)?.filter(|(header, _)| {
            header.seen.covers(&self.memo.floor) && header.predecessor == Letter::mark_of(inquiry.letter)
        });
        match fetched {
            Some((header, _)) if !self.heads.seen().covers(&header.seen) => return Ok(()),
            Some((header, Letter::Image(image))) if inquiry.purpose == Purpose::Load => {
                self.memo.amend(&mut *self.db, Transaction::Write, |db, memo| {
                    close(memo, inquiry.letter);
                    snapshot::take_image(db, memo, &header, &image)
                })?;
            }
            Some((header, Letter::Fetched(_))) if inquiry.purpose == Purpose::Fetch => {
                self.memo.change(&mut *self.db, |memo| {
                    close(memo, inquiry.letter);
                    memo.fetched = Some(envelope.id);
                })?;
                self.news.push(format!("fetched {} row(s) from {}", header.rows(), header.node));
            }
            Some((header, Letter::Answer(replies))) if !matches!(inquiry.purpose, Purpose::Load | Purpose::Fetch) => {
                let problems = self.at_rest(report, |rest| {
                    // The pack may just have found another gap.
                    if !rest.memo.inquiries.iter().any(|open| open.letter == inquiry.letter) {
                        return Ok(Vec::new());
                    }
                    close(rest.memo, inquiry.letter);
                    let (follow_up, problems) = compare::conclude(rest, inquiry, envelope.sender, &header, &replies)?;
                    follow_up.map_or(Ok(()), |request| Inquiry::open(rest, request, &[Some(envelope.sender)]))?;
                    Ok(problems)
                })?;
                report.problems.extend(problems);
                self.news.push(format!("compared {} table(s) with {}", replies.len(), header.node));
            }
            _ => self.memo.change(&mut *self.db, |memo| close(memo, inquiry.letter))?,
        }
        self.catch_up(report)
    }

    /// `refusal` is the best that was said, if every node that was asked has refused.
    fn hear_nothing(
        &mut self,
        inquiry: &Inquiry,
        refusal: Option<Refusal>,
        is_stale: bool,
        peers: &[Option<Origin>],
        report: &mut SyncReport,
    ) -> Result<()> {
        let schema = Rc::clone(&self.schema);
        let tables = inquiry.tables.iter().filter_map(|id| schema.table_with_id(*id)).collect_vec();
        let is_whole = |table: &usize| !self.memo.is_partial(&schema, *table);
        match (refusal, inquiry.purpose) {
            (Some(_), Purpose::Verify) => self.memo.change(&mut *self.db, |memo| {
                close(memo, inquiry.letter);
                verify::finding_of(memo, inquiry.peer)
                    .into_iter()
                    .for_each(|finding| finding.pending.retain(|id| !inquiry.tables.contains(id)));
            }),
            (Some(_), _) if inquiry.peer.is_some() => {
                self.memo.change(&mut *self.db, |memo| close(memo, inquiry.letter))
            }
            (Some(Refusal::Unsure), Purpose::Unlogged | Purpose::Fill | Purpose::Load) if !inquiry.insists => {
                self.news.push("asked again, since no other node is sure either".to_owned());
                self.at_rest(report, |rest| {
                    close(rest.memo, inquiry.letter);
                    let request = compare::first_request(rest, inquiry.purpose, &tables)?;
                    Inquiry::open(rest, Request { insists: true, ..request }, &[None])
                })
            }
            (Some(Refusal::Partial), Purpose::Unlogged) if !inquiry.is_vain && tables.iter().any(is_whole) => {
                self.news.push("asked each filtered node for a comparison".to_owned());
                let tables = tables.iter().copied().filter(is_whole).collect_vec();
                self.at_rest(report, |rest| {
                    rest.memo
                        .inquiries
                        .retain(|open| !open.takes_part || open.tables.iter().any(|id| !inquiry.tables.contains(id)));
                    rest.memo.inquiries.iter_mut().for_each(|open| open.is_vain |= open.letter == inquiry.letter);
                    let request = compare::first_request(rest, inquiry.purpose, &tables)?;
                    Inquiry::open(rest, Request { insists: true, takes_part: true, ..request }, peers)
                })
            }
            // Whatever this node has is all there is.
            (Some(Refusal::Lacks | Refusal::Partial), Purpose::Fill) => self.at_rest(report, |rest| {
                close(rest.memo, inquiry.letter);
                tables.iter().try_for_each(|table| compare::publish_gaps(rest, *table))
            }),
            (Some(refusal @ (Refusal::Lacks | Refusal::Partial)), Purpose::Load) => {
                let names = tables.iter().map(|table| schema.tables[*table].name()).join(", ");
                report.problems.push(format!(
                    "no other node has all of {names} any more, so this one goes on with the rows that it has"
                ));
                self.memo.amend(&mut *self.db, Transaction::Write, |db, memo| {
                    close(memo, inquiry.letter);
                    // It must not pass for the keeper of rows that it has never had.
                    tables.iter().for_each(|table| {
                        memo.care_for(&schema.tables[*table]).is_incomplete |= refusal == Refusal::Partial
                    });
                    tables.iter().try_for_each(|table| State::Live.store(db, &schema.tables[*table]))
                })?;
                self.reload()
            }
            _ => self.memo.change(&mut *self.db, |memo| {
                memo.inquiries.retain(|open| open.letter != inquiry.letter || !(is_stale || tables.is_empty()));
                memo.inquiries
                    .iter_mut()
                    .filter(|open| open.letter == inquiry.letter)
                    .for_each(|open| open.is_vain = matches!(refusal, Some(Refusal::Lacks | Refusal::Partial)));
            }),
        }
    }
}
