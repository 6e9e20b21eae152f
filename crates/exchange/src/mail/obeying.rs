//! Remote requests, on the side that is asked. A request is on record before it runs, so it never runs twice.

use anyhow::{Result, ensure};
use hubcap_engine::Transaction;
use hubcap_model::{Millis, Origin};
use hubcap_session::codec;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Envelope;
use super::ordering::{Errand, LIFETIME, Order, Outcome};
use crate::heartbeat::HOUR;
use crate::hub::{Hub, Roster};
use crate::mail::Letter;
use crate::memo::Slot;
use crate::node::Node;
use crate::pack::SessionBuilder;
use crate::verify::{Finding, Verification};
use crate::{SyncOptions, SyncReport, queries, store};

const DAY: Millis = 24 * HOUR;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    ticket: Origin,
    /// By this database's clock.
    taken_at: Millis,
    /// A query only reads, so nothing need be known of it once its request has gone.
    is_query: bool,
    outcome: Option<Outcome>,
}

impl Node {
    pub(super) fn obey(
        &mut self,
        hub: &mut Hub,
        roster: &Roster,
        mail: &[Envelope],
        options: &SyncOptions,
        report: &mut SyncReport,
    ) -> Result<()> {
        let (ours, now) = (self.identity.origin, store::now(&mut *self.db)?);
        let is_listed = |ticket: Origin| mail.iter().any(|envelope| envelope.id == ticket);
        let mut records: Vec<Record> = Slot::Orders.read(&mut *self.db)?;
        let known = records.len();
        records.retain(|record| is_listed(record.ticket) || (!record.is_query && now - record.taken_at < 2 * LIFETIME));
        if records.len() < known {
            self.keep_records(&records)?;
        }
        let is_answered = |ticket: Origin| mail.iter().any(|reply| reply.request == Some(ticket));
        let mut orders = Vec::new();
        for envelope in mail
            .iter()
            .filter(|envelope| envelope.recipient == ours && envelope.request.is_none() && !is_answered(envelope.id))
        {
            match envelope.open::<Order>(&self.identity.keys) {
                Ok(order) if (order.ticket, order.recipient) == (envelope.id, ours) => {
                    orders.push((order, envelope.sender))
                }
                Ok(_) => {}
                Err(error) => report
                    .problems
                    .push(format!("a request from {} cannot be read: {error:#}", roster.name_of(envelope.sender))),
            }
        }
        for (order, asker) in orders.into_iter().sorted_by_key(|(order, _)| (order.asked_at, order.id)) {
            let (ticket, is_query) = (order.ticket, matches!(order.errand, Errand::Query(..)));
            let earlier = records.iter().position(|record| record.ticket == ticket);
            let at = earlier.unwrap_or(records.len());
            if earlier.is_none() {
                records.push(Record { ticket, taken_at: now, is_query, outcome: None });
                self.keep_records(&records)?;
                self.observer.reached("request.after_taking")?;
            }
            if records[at].outcome.is_none() {
                let done = match order.errand {
                    _ if earlier.is_none() && now + self.identity.clock_offset - order.asked_at > LIFETIME => {
                        Err(anyhow::anyhow!("it came too late"))
                    }
                    Errand::Verify => {
                        match self.verify_for(roster, earlier.is_none(), now - records[at].taken_at > DAY)? {
                            Some(answer) => Ok((answer, None)),
                            None => continue,
                        }
                    }
                    _ if earlier.is_some() && !is_query => Err(anyhow::anyhow!(
                        "hubcap was stopped while at it; see whether it took effect, and ask again"
                    )),
                    ref errand => self.run_errand(errand, roster, options, report),
                };
                let rows = done.as_ref().ok().and_then(|(_, rows)| *rows);
                records[at].outcome = Some(Outcome {
                    ticket,
                    rows,
                    answer: done.map(|(answer, _)| answer).map_err(|error| format!("{error:#}")),
                });
                self.keep_records(&records)?;
                self.observer.reached("request.after_running")?;
            }
            let Some(outcome) = &records[at].outcome else { continue };
            for letter in
                outcome.rows.into_iter().chain(self.memo.standing_image.filter(|_| order.errand == Errand::Snapshot))
            {
                ensure!(self.carry(hub, true, letter)?, "a letter is damaged in this node's rpl_blob");
            }
            let body = Some(self.identity.keys.seal(&codec::pack(outcome)?));
            hub.post(&Envelope {
                id: Letter::draw_id(),
                sender: ours,
                recipient: asker,
                request: Some(ticket),
                body,
                ..Envelope::default()
            })?;
            self.news.push(format!("answered a request from {}", roster.name_of(asker)));
        }
        Ok(())
    }

    fn keep_records(&mut self, records: &[Record]) -> Result<()> {
        self.memo.amend(&mut *self.db, Transaction::Write, |db, memo| {
            memo.results = records.iter().filter_map(|record| record.outcome.as_ref()?.rows).collect();
            Slot::Orders.write(db, &records)
        })
    }

    /// Returns the answer, and the letter with a query's rows.
    fn run_errand(
        &mut self,
        errand: &Errand,
        roster: &Roster,
        options: &SyncOptions,
        report: &mut SyncReport,
    ) -> Result<(String, Option<Origin>)> {
        let answer = match errand {
            Errand::Sync | Errand::Verify => {
                format!("synced; sent {} row(s) and applied {}", report.uploaded.rows, report.applied.rows)
            }
            Errand::Snapshot => format!("published a snapshot of {} row(s)", self.publish_image(roster, report)?),
            Errand::Pause(tables) => {
                self.pause(tables, Some(DAY)).map(|()| format!("paused {} for a day", tables.join(", ")))?
            }
            Errand::Resume(tables) => self.resume(tables, false).map(|()| format!("resumed {}", tables.join(", ")))?,
            Errand::Stop => {
                ensure!(
                    options.is_resident,
                    "it is synced by a scheduler or by hand, so there is no `hubcap run` to stop"
                );
                report.is_to_stop = true;
                "stopped".to_owned()
            }
            Errand::Query(name, arguments) => {
                let mut result = self.run_query(name, arguments, options.query_limit.unwrap_or(queries::TIME_LIMIT))?;
                let letter = self.at_rest(report, |rest| {
                    let (mut builder, mut pieces) =
                        (SessionBuilder::new(Letter::start(rest.identity, rest.heads)), Vec::new());
                    while let Some(piece) = result.next_piece()? {
                        pieces.push(builder.attach(rest.db, &piece)?);
                    }
                    Letter::Result(result.columns.clone(), pieces).finish(rest, builder)
                })?;
                return Ok((format!("{} row(s)", result.rows), Some(letter)));
            }
        };
        Ok((answer, None))
    }

    /// The answer, once every peer has given its own or time is up.
    fn verify_for(&mut self, roster: &Roster, is_new: bool, is_overdue: bool) -> Result<Option<String>> {
        if self.memo.verification.as_ref().is_none_or(|open| is_new && (!open.repairs || open.is_complete())) {
            self.begin_verification(roster, false, true)?;
        }
        let verdict = |finding: &Finding| match (finding.different, finding.rows.first()) {
            (0, _) if finding.pending.is_empty() => None,
            (0, _) => Some(format!("{} did not answer", finding.name)),
            (count, row) => {
                let example = row.map(|row| format!(", such as {} {}: {}", row.table, row.key, row.how));
                Some(format!("differs from {} in {count} row(s){}", finding.name, example.unwrap_or_default()))
            }
        };
        let over = self.memo.verification.as_ref().filter(|open| open.is_complete() || is_overdue);
        Ok(over.map(|Verification { findings, .. }| {
            let verdicts = findings.iter().filter_map(verdict).collect_vec();
            let equal = (verdicts.len() < findings.len() || findings.is_empty())
                .then(|| format!("equal to {} peer(s)", findings.len() - verdicts.len()));
            equal.into_iter().chain(verdicts).join("; ")
        }))
    }
}
