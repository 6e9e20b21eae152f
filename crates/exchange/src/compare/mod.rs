//! Comparing tables with a peer's, while both trade.
//!
//! The asker sends hashes over key ranges. The peer answers with its rows in the ranges that differ, or, if those are
//! many, with hashes over narrower ranges, which takes one more request. The asker then judges each row by the sessions
//! that lie between the two nodes, and acts as its purpose calls for. What it publishes goes through its own logs.

pub mod digests;
mod judge;

use std::rc::Rc;

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_capture::log::{Entry, Log};
use hubcap_engine::{Lock, Row};
use hubcap_model::{Key, Millis, Origin, SessionId, Value, counter};
use hubcap_session::{Cell, Change, Header, Loss, Op};
use itertools::Itertools;

use crate::baseline;
use crate::compare::digests::{Digest, Hashed};
use crate::conflicts::{self, Found};
use crate::held::{WaitKind, Waiting};
use crate::mail::{Inquiry, Letter, Purpose, Reply, Request};
use crate::memo::Stall;
use crate::pack::{AtRest, SessionBuilder};
use crate::rows::{self, Rows};
use crate::subset::Crossings;
use crate::timeline::Timeline;
use crate::{logs, truncation, verify};
use judge::Judge;

pub use judge::Verdict;

/// A first request has about this many ranges, and at least a few for each table.
const FIRST_RANGES: usize = 256;
const BATCH: usize = 10_000;

pub fn first_request(rest: &mut AtRest<'_>, purpose: Purpose, tables: &[usize]) -> Result<Request> {
    let pieces = (FIRST_RANGES / tables.len().max(1)).clamp(2, digests::PIECES);
    let survey = |table: &usize| {
        let table = &rest.schema.tables[*table];
        let care = rest.memo.care_of(table);
        let fields = (0..table.fields.len())
            .filter(|field| care.gaps.contains(table.field_name(*field)) == (purpose == Purpose::Fill))
            .collect_vec();
        let hashed = Hashed { table, fields: &fields, hides_drafts: purpose != Purpose::Fill };
        let digests = if matches!(purpose, Purpose::Load | Purpose::Fetch) {
            Vec::new()
        } else {
            hashed.narrow(rest, &[Digest::default()], false, pieces)?.pieces
        };
        Ok(hashed.survey(digests))
    };
    Ok(Request {
        purpose,
        insists: false,
        takes_part: false,
        is_final: false,
        tables: tables.iter().map(survey).collect::<Result<_>>()?,
    })
}

/// Acts on an answer. Returns the request that must follow it, and what a person should look at.
pub fn conclude(
    rest: &mut AtRest<'_>,
    inquiry: &Inquiry,
    peer: Origin,
    letter: &Rc<Header>,
    replies: &[Reply],
) -> Result<(Option<Request>, Vec<String>)> {
    let (schema, heads, purpose) = (rest.schema, rest.heads.seen(), inquiry.purpose);
    let theirs = Timeline::of_each(schema, std::slice::from_ref(letter))?;
    let behind = Timeline::between(rest.db, schema, &letter.seen, &heads)?;
    let ahead = Timeline::between(rest.db, schema, &heads, &letter.seen)?;
    let waiting = Waiting::load(rest.db, schema)?;
    let mut corrections = SessionBuilder::new(Letter::start(rest.identity, rest.heads));
    let (mut finer, differed) =
        (Vec::new(), verify::finding_of(rest.memo, Some(peer)).map_or(0, |finding| finding.different));
    for reply in replies {
        let is_asked = |table: &usize| inquiry.tables.contains(&schema.tables[*table].id);
        let Some(table) = schema.table_named(&reply.survey.table).filter(is_asked) else { continue };
        let replicated = &schema.tables[table];
        let places = reply.survey.fields.iter().zip(replicated.key.len()..reply.columns.len());
        let fields = places.filter_map(|(name, place)| Some((replicated.field_named(name)?, place))).collect_vec();
        let compared = fields.iter().map(|field| field.0).collect_vec();
        let hides_drafts = purpose != Purpose::Fill;
        let stood = if purpose == Purpose::Unlogged { baseline::rows_that_stood(rest, table)? } else { None };
        let judge = Judge {
            table,
            reply,
            fields,
            hides_drafts,
            theirs: &theirs[table],
            behind: &behind[table],
            ahead: &ahead[table],
            waiting: &waiting,
            stood,
        };
        corrections.open_table(replicated, None);
        let peer = SessionId { origin: peer, number: letter.seen.last_of(peer) };
        let mut remedy = Remedy {
            judge: &judge,
            peer,
            corrections: &mut corrections,
            entries: Vec::new(),
            found: Vec::new(),
            is_unsettled: false,
            is_stalled: false,
            published: Vec::new(),
            wanted: Vec::new(),
        };
        judge.run(rest, &mut |rest, key, verdict| remedy.take(rest, purpose, key, verdict))?;
        remedy.flush(rest)?;
        let is_unsettled = remedy.is_unsettled;
        if purpose != Purpose::Verify {
            let held = waiting.tables.iter().flat_map(|steps| steps.values().flatten());
            let held =
                held.filter(|step| !step.waits_for(WaitKind::Busy) && !step.waits_for(WaitKind::Discarded)).count();
            rest.memo.care_for(replicated).stalled =
                remedy.is_stalled.then(|| Stall { at: rest.now, sessions: heads.count(), held });
        }
        corrections.close_table(rest.db)?;

        let hashed = Hashed { table: replicated, fields: &compared, hides_drafts };
        let is_comparable = compared.len() == reply.survey.fields.len();
        let digests = match &reply.survey.digests[..] {
            [] => Vec::new(),
            digests => hashed.narrow(rest, digests, is_comparable, digests::PIECES)?.pieces,
        };
        if !digests.is_empty() {
            finer.push(hashed.survey(digests));
        } else if inquiry.takes_part {
            // The doubt stays for a peer with all the rows to lift. Until there is one, the filtered ones are asked again.
            let of_table = rest.memo.inquiries.iter_mut().filter(|open| open.tables.contains(&replicated.id));
            of_table.for_each(|open| open.is_vain &= !is_unsettled);
        } else if purpose == Purpose::Verify || !is_unsettled {
            settle(rest, purpose, peer.origin, replicated, &compared)?;
        }
    }
    if corrections.header.rows() > 0 {
        rest.memo.corrections = Some(corrections.seal(rest.db)?.0.id.origin);
    }
    let mut problems = Vec::new();
    if let Some(finding) = verify::finding_of(rest.memo, Some(peer)).filter(|_| purpose == Purpose::Verify) {
        // What the peer has passed over, it lacks.
        let is_answered =
            |id: &u32| replies.iter().any(|reply| schema.table_named(&reply.survey.table) == schema.table_with_id(*id));
        finding.pending.retain(|id| is_answered(id) || !inquiry.tables.contains(id));
        problems.extend((finding.different > differed).then(|| finding.problem()));
    }
    Ok((
        (!finer.is_empty()).then_some(Request {
            purpose,
            insists: inquiry.insists,
            takes_part: inquiry.takes_part,
            is_final: true,
            tables: finer,
        }),
        problems,
    ))
}

/// The comparison of `fields` of `table` is complete.
fn settle(rest: &mut AtRest<'_>, purpose: Purpose, peer: Origin, table: &Replicated, fields: &[usize]) -> Result<()> {
    if purpose == Purpose::Verify {
        for finding in verify::finding_of(rest.memo, Some(peer)).into_iter() {
            finding.pending.retain(|id| *id != table.id);
            finding.tables.push(table.name().to_owned());
        }
        return Ok(());
    }
    let (care, names) = (rest.memo.care_for(table), |wanted| {
        (0..table.fields.len())
            .filter(move |field| fields.contains(field) == wanted)
            .map(|field| table.field_name(field))
    });
    if purpose == Purpose::Gather {
        care.may_lack = false;
        return Ok(());
    }
    if purpose == Purpose::Fill {
        care.gaps.retain(|name| !names(true).contains(name));
        return Ok(());
    }
    // Columns that this peer lacks may have gone unlogged too.
    care.gaps = care.gaps.iter().chain(names(false)).unique().cloned().collect();
    care.doubt = None;
    care.baseline.take_if(|_| std::mem::take(&mut care.is_counted));
    truncation::forget(rest.db, table)
}

/// Publishes this node's values of the fields that it had hoped to get from a peer.
pub fn publish_gaps(rest: &mut AtRest<'_>, table: usize) -> Result<()> {
    let (replicated, log) = (&rest.schema.tables[table], &rest.schema.logs[table]);
    let gaps = std::mem::take(&mut rest.memo.care_for(replicated).gaps);
    let mut entries = Vec::new();
    rows::for_each_filled(
        rest.db,
        replicated,
        &gaps.iter().filter_map(|name| replicated.field_named(name)).collect_vec(),
        |key, fields| {
            entries.push(restatement(replicated, log, rest.now, &key, fields));
            Ok(())
        },
    )?;
    logs::append(rest.db, log, &entries)
}

/// An entry that has `fields` travel as they are here. A counter can be set only with its whole row.
fn restatement(table: &Replicated, log: &Log, now: Millis, key: &Key, fields: &[usize]) -> Row {
    let is_whole = fields.is_empty() || fields.iter().any(|field| table.counters[*field]);
    log.entry(if is_whole { Entry::Restate } else { Entry::Update }, now, key, fields)
}

/// Has other nodes post again the documents that `rows` of `table` are headers or lines of. Their registers would not follow
/// a change to a posted document.
fn repost(rest: &mut AtRest<'_>, table: usize, rows: &[(Key, Vec<(usize, Value)>)]) -> Result<()> {
    let (schema, replicated) = (rest.schema, &rest.schema.tables[table]);
    let mut headers =
        rows.iter().filter(|_| replicated.document.is_some()).map(|(key, _)| (table, key.clone())).collect_vec();
    for link in schema.parents_of(table).filter(|link| link.refers_to_key) {
        let Some(parent) =
            link.parent.as_ref().map(|parent| parent.0).filter(|parent| schema.tables[*parent].document.is_some())
        else {
            continue;
        };
        let rows = rows.iter().sorted_by_key(|(key, _)| key).collect_vec();
        let here = Rows::whole(rest.db, replicated, &rows.iter().map(|(key, _)| key).collect_vec(), Lock::None)?;
        for (at, (key, gone)) in rows.into_iter().enumerate() {
            let value = |position: &usize| match position.checked_sub(key.len()) {
                Some(field) => {
                    here.get(at).map(|row| &row[field]).or(gone.iter().find(|cell| cell.0 == field).map(|cell| &cell.1))
                }
                None => key.get(*position),
            };
            let header: Option<Key> = link
                .positions
                .iter()
                .map(|position| value(position).filter(|value| !value.is_null()).cloned())
                .collect();
            headers.extend(header.map(|header| (parent, header)));
        }
    }
    for (table, keys) in headers.into_iter().unique().into_group_map() {
        let (log, fields) =
            (&schema.logs[table], schema.tables[table].document.iter().map(|document| document.field).collect_vec());
        logs::append(
            rest.db,
            log,
            &keys.iter().map(|key| log.entry(Entry::Update, rest.now, key, &fields)).collect_vec(),
        )?;
    }
    Ok(())
}

/// What is done about the verdicts on one table.
struct Remedy<'a> {
    judge: &'a Judge<'a>,
    /// The peer's last session.
    peer: SessionId,
    corrections: &'a mut SessionBuilder,
    entries: Vec<Row>,
    found: Vec<Found>,
    /// A row could not be judged yet.
    is_unsettled: bool,
    is_stalled: bool,
    wanted: Vec<(u32, Key)>,
    /// The rows that are published, each with what the peer has of it if it is gone here.
    published: Vec<(Key, Vec<(usize, Value)>)>,
}

impl Remedy<'_> {
    fn take(&mut self, rest: &mut AtRest<'_>, purpose: Purpose, key: &Key, verdict: Verdict) -> Result<()> {
        let (table, log) = (&rest.schema.tables[self.judge.table], &rest.schema.logs[self.judge.table]);
        let (now, ours) = (rest.now, rest.identity.origin);
        // Where a table only sends, what differs may be another node's edit.
        let is_unsure = self.judge.reply.is_unsure
            || (table.only_sends() && rest.memo.has_passed_over(table) && self.judge.stood.is_none());
        let is_partial = rest.memo.is_partial(rest.schema, self.judge.table);
        let repairs = purpose == Purpose::Verify && verify::note(rest.memo, self.peer.origin, table, key, &verdict);
        let (entries, gone) =
            (self.entries.len(), if let Verdict::OnlyThere(cells) = &verdict { cells.clone() } else { Vec::new() });
        let mut repair = |fields: &[usize]| {
            self.entries.extend([restatement(table, log, now, key, fields), log.entry(Entry::Repair, now, key, &[])])
        };
        let fields_of = |cells: &[(usize, Value, Value)]| cells.iter().map(|cell| cell.0).collect_vec();
        match (purpose, verdict) {
            (_, Verdict::Lag | Verdict::Abandoned) => {}
            (_, Verdict::Busy) => self.is_unsettled = true,
            (_, Verdict::Held) => (self.is_unsettled, self.is_stalled) = (true, true),
            // A node that has only part of a table never takes a row from the others.
            (_, Verdict::OnlyThere(_)) if is_partial => self.wanted.extend(
                (repairs || matches!(purpose, Purpose::Unlogged | Purpose::Gather)).then(|| (table.id, key.clone())),
            ),
            (Purpose::Verify, _) if table.only_receives() => {}
            (Purpose::Verify, Verdict::Cells(cells)) if repairs => repair(&fields_of(&cells)),
            (Purpose::Verify, _) if repairs => repair(&[]),
            // Either side may have made the change, so no row is deleted, and what is overwritten is kept.
            (Purpose::Unlogged, Verdict::OnlyHere) if is_unsure => repair(&[]),
            (Purpose::Unlogged, Verdict::Cells(cells)) if is_unsure => repair(&fields_of(&cells)),
            (Purpose::Unlogged, _) if is_unsure => {}
            (Purpose::Unlogged, Verdict::OnlyHere) => self.entries.push(log.entry(Entry::Insert, now, key, &[])),
            (Purpose::Unlogged, Verdict::OnlyThere(cells)) => {
                self.entries.push(log.entry(Entry::Restate, now, key, &[]));
                self.found
                    .push(Found { settled: true, ..Found::new(table, key, Loss::Row(cells), self.peer, ours, false) });
            }
            (Purpose::Unlogged, Verdict::Cells(cells)) => {
                let mut entry = log.entry(Entry::Update, now, key, &fields_of(&cells));
                for (field, kept, lost) in cells {
                    log.set_sides(&mut entry, field, [Value::Int(0), counter::subtract(&kept, &lost)]);
                    // The column may have been dropped and added again.
                    if table.field(field).is_blank(&kept) && !table.counters[field] {
                        self.found.push(Found {
                            settled: true,
                            ..Found::new(table, key, Loss::Value { field, lost, kept }, self.peer, ours, false)
                        });
                    }
                }
                self.entries.push(entry);
            }
            (Purpose::Fill, Verdict::Cells(cells)) => self.fill(rest, key, cells)?,
            _ => {}
        }
        self.published.extend((self.entries.len() > entries && purpose != Purpose::Fill).then(|| (key.clone(), gone)));
        if self.entries.len() + self.found.len() >= BATCH { self.flush(rest) } else { Ok(()) }
    }

    /// A value beats a blank. Of two values the network's wins, unless the peer's has not reached the network either.
    fn fill(&mut self, rest: &mut AtRest<'_>, key: &Key, cells: Vec<(usize, Value, Value)>) -> Result<()> {
        let (table, log) = (&rest.schema.tables[self.judge.table], &rest.schema.logs[self.judge.table]);
        let next = SessionId { origin: rest.identity.origin, number: rest.heads.last_of(rest.identity.origin) + 1 };
        let (mut published, mut taken) = (Vec::new(), Change::new(key.clone(), Op::Update, rest.now));
        for (field, ours, theirs) in cells {
            let place = self.judge.fields.iter().find(|known| known.0 == field).map_or(0, |known| known.1);
            let (is_filled, is_filled_there) = (
                !table.field(field).is_blank(&ours) || (theirs.is_null() && !ours.is_null()),
                !self.judge.reply.columns[place].is_blank(&theirs),
            );
            if is_filled && (!is_filled_there || self.judge.reply.is_unsure) {
                published.push(field);
                self.entries.extend(is_filled_there.then(|| log.entry(Entry::Repair, rest.now, key, &[])));
            } else if is_filled_there || table.field(field).fit(&theirs).is_ok() {
                let loss = Loss::Value { field, lost: ours, kept: theirs.clone() };
                self.found.extend(is_filled.then(|| Found::new(table, key, loss, next, self.peer.origin, true)));
                taken.cells.push(Cell { field, time: rest.now, value: theirs, difference: None });
            }
        }
        self.entries.extend((!published.is_empty()).then(|| restatement(table, log, rest.now, key, &published)));
        if taken.cells.is_empty() { Ok(()) } else { self.corrections.push(rest.db, taken) }
    }

    fn flush(&mut self, rest: &mut AtRest<'_>) -> Result<()> {
        if !self.wanted.is_empty() {
            let mut crossings = Crossings::load(rest.db, rest.schema)?;
            crossings.wanted.extend(self.wanted.drain(..));
            crossings.save(rest.db, rest.schema)?;
        }
        repost(rest, self.judge.table, &std::mem::take(&mut self.published))?;
        logs::append(rest.db, &rest.schema.logs[self.judge.table], &std::mem::take(&mut self.entries))?;
        conflicts::record(rest.db, rest.heads, rest.now, std::mem::take(&mut self.found)).map(|_| ())
    }
}
