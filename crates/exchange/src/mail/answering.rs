//! The side that is asked.

use std::collections::BTreeSet;

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_model::Origin;
use hubcap_session::Header;
use itertools::Itertools;

use super::{Envelope, Refusal, TAKEN_FOR};
use crate::compare::digests::{self, Bounds, Hashed};
use crate::held::{Action, Held, Step, Waiting};
use crate::hub::{Hub, Roster};
use crate::mail::{Answered, Letter, Purpose, Reply, Request, Survey};
use crate::node::{Node, State};
use crate::pack::{AtRest, SessionBuilder};
use crate::{SyncReport, rows, snapshot, subset};

/// The rows of ranges that differ are listed at once up to this many bytes. Beyond it the ranges are narrowed first.
const LISTED_BYTES: usize = 2 << 20;

/// What this node can say to one survey.
struct Offer<'a> {
    survey: &'a Survey,
    table: usize,
    fields: Vec<usize>,
    is_unsure: bool,
}

impl Node {
    pub(super) fn answer_requests(
        &mut self,
        hub: &mut Hub,
        roster: &Roster,
        mail: &[Envelope],
        report: &mut SyncReport,
    ) -> Result<()> {
        let ours = self.identity.origin;
        for envelope in mail.iter().filter(|envelope| envelope.request.is_none() && envelope.sender != ours) {
            let is_taken = envelope.taker.is_some_and(|(taker, until)| taker != ours && until > roster.now);
            if is_taken || self.memo.answers.iter().any(|answer| answer.request == envelope.id) {
                continue;
            }
            let Some((header, Letter::Request(request))) = self.fetch(hub, envelope.id)? else { continue };
            if !self.heads.seen().covers(&header.seen) {
                continue;
            }
            let (mut offers, refusals): (Vec<_>, Vec<_>) =
                request.tables.iter().map(|survey| self.offer(&request, survey)).partition_result();
            if request.purpose == Purpose::Load && refusals.contains(&Refusal::Unsure) {
                // A filtered node cannot load a table before its parents, and would ask for the same again.
                let is_asked = |table: &Replicated| {
                    request.tables.iter().any(|survey| survey.table.eq_ignore_ascii_case(table.name()))
                };
                let is_offered =
                    |table: &Replicated| offers.iter().any(|offer| self.schema.tables[offer.table].id == table.id);
                let below = self.schema.depths_below(|table| is_asked(table) && !is_offered(table));
                offers.retain(|offer| below[offer.table].is_none());
            }
            // Rows are fetched with all their dependants, or not at all.
            if offers.is_empty() || (request.purpose == Purpose::Fetch && !refusals.is_empty()) {
                let refusal = refusals.into_iter().max().or(Some(Refusal::Lacks));
                let earlier = mail.iter().find(|reply| reply.sender == ours && reply.request == Some(envelope.id));
                if earlier.is_none_or(|earlier| earlier.refusal != refusal) {
                    hub.withdraw(earlier.map(|earlier| earlier.id).into_iter())?;
                    hub.post(&Envelope {
                        id: Letter::draw_id(),
                        sender: ours,
                        recipient: envelope.sender,
                        request: Some(envelope.id),
                        refusal,
                        ..Envelope::default()
                    })?;
                    self.news.push(format!("could not answer {}", header.node));
                }
            } else if hub.take(envelope.id, ours, roster.now + TAKEN_FOR)? {
                if request.purpose == Purpose::Load {
                    // The asker has the sessions above the hub's floor. What matters of the others is in the residues.
                    self.drop_history(&roster.floor())?;
                }
                self.at_rest(report, |rest| {
                    let letter = answer(rest, envelope.id, &request, &offers)?;
                    rest.memo.answers.push(Answered { letter, request: envelope.id, asker: envelope.sender });
                    Ok(())
                })?;
                let what = if request.purpose == Purpose::Load { "made a snapshot for" } else { "answered" };
                self.news.push(format!("{what} {}", header.node));
            }
        }
        Ok(())
    }

    /// For a node that has this one's database open too.
    pub(crate) fn answer_at_once(&mut self, request: &Request) -> Result<Origin> {
        let offers = request.tables.iter().filter_map(|survey| self.offer(request, survey).ok()).collect_vec();
        self.at_rest(&mut SyncReport::default(), |rest| answer(rest, Origin(0), request, &offers))
    }

    fn offer<'a>(&self, request: &Request, survey: &'a Survey) -> Result<Offer<'a>, Refusal> {
        let table = self.schema.table_named(&survey.table).ok_or(Refusal::Lacks)?;
        let replicated = &self.schema.tables[table];
        let (care, is_paused) = (self.memo.care_of(replicated), replicated.plan.paused_until.is_some());
        let is_gap = |field: &usize| care.gaps.iter().chain(&care.new_fields).contains(replicated.field_name(*field));
        let (gaps, mut fields): (Vec<_>, Vec<_>) =
            survey.fields.iter().filter_map(|name| replicated.field_named(name)).partition(is_gap);
        let is_enough = match request.purpose {
            Purpose::Verify => true,
            // A founder has all the rows until its filter has been at them.
            Purpose::Load => !self.memo.has_passed_over(replicated),
            _ if request.takes_part => self.schema.is_subset(table) && !care.is_incomplete,
            _ => !self.memo.is_partial(&self.schema, table),
        };
        if !is_enough {
            return Err(Refusal::Partial);
        }
        if care.has_strayed && !request.insists && !matches!(request.purpose, Purpose::Verify | Purpose::Fetch) {
            return Err(Refusal::Unsure);
        }
        let is_unsure = match (request.purpose, self.states[table] == State::Adopt) {
            (Purpose::Load | Purpose::Fetch, is_adopting) if is_adopting || is_paused || !care.gaps.is_empty() => {
                return Err(Refusal::Unsure);
            }
            (_, true) => return Err(Refusal::Lacks),
            (Purpose::Load | Purpose::Fetch | Purpose::Verify, _) => false,
            (Purpose::Fill, _) if fields.is_empty() && gaps.is_empty() => return Err(Refusal::Lacks),
            _ if is_paused => return Err(Refusal::Unsure),
            (Purpose::Unlogged, _) => care.doubt.is_some(),
            (Purpose::Gather, _) => false,
            (Purpose::Fill, _) => fields.is_empty(),
        };
        if is_unsure && request.purpose == Purpose::Fill {
            fields = gaps;
        }
        if is_unsure && !request.insists {
            Err(Refusal::Unsure)
        } else {
            Ok(Offer { survey, table, fields, is_unsure })
        }
    }
}

fn answer(rest: &mut AtRest<'_>, id: Origin, request: &Request, offers: &[Offer<'_>]) -> Result<Origin> {
    let header = Header { predecessor: Letter::mark_of(id), ..Letter::start(rest.identity, rest.heads) };
    if request.purpose == Purpose::Load {
        let floor = rest.memo.floor.clone();
        return snapshot::write_image(
            rest,
            header,
            &offers.iter().map(|offer| offer.table).collect_vec(),
            &floor,
            None,
        );
    }
    if request.purpose == Purpose::Fetch {
        return provide(rest, header, offers);
    }
    let (mut builder, mut replies) = (SessionBuilder::new(header), Vec::new());
    let waiting = Waiting::load(rest.db, rest.schema)?;
    for Offer { survey, table, fields, is_unsure } in offers {
        let replicated = &rest.schema.tables[*table];
        rest.memo.care_for(replicated).may_lack |= request.takes_part;
        let hashed = Hashed { table: replicated, fields, hides_drafts: request.purpose != Purpose::Fill };
        let mut differing =
            hashed.narrow(rest, &survey.digests, fields.len() == survey.fields.len(), digests::PIECES)?;
        let mut listed = Vec::new();
        if request.is_final || request.purpose == Purpose::Fill || differing.bytes <= LISTED_BYTES {
            listed = digests::join(std::mem::take(&mut differing.pieces));
        }
        if !listed.is_empty() {
            let keys = rows::sorted_keys(rest.db, replicated, &|key| Bounds::any_has(&listed, key))?;
            builder.add_rows(
                rest.db,
                replicated,
                None,
                &fields.iter().copied().sorted().collect_vec(),
                keys,
                rest.observer,
            )?;
        }
        let columns = replicated
            .key
            .iter()
            .map(|at| &replicated.table.columns[*at])
            .chain(fields.iter().map(|field| replicated.field(*field)));

        replies.push(Reply {
            survey: hashed.survey(differing.pieces),
            columns: columns.cloned().collect(),
            listed,
            is_unsure: *is_unsure,
            is_partial: rest.memo.is_partial(rest.schema, *table),
            held: waiting.tables[*table]
                .iter()
                .filter_map(|(key, steps)| Some((key.clone(), Step::wait_of(steps)?)))
                .collect(),
        });
    }
    Letter::Answer(replies).finish(rest, builder)
}

/// The rows that are asked for, with those of the offered tables that depend on them.
fn provide(rest: &mut AtRest<'_>, header: Header, offers: &[Offer<'_>]) -> Result<Origin> {
    let is_offered = |table: usize| offers.iter().any(|offer| offer.table == table);
    let roots =
        offers.iter().flat_map(|offer| offer.survey.keys.iter().map(|key| (offer.table, key.clone()))).collect_vec();
    let ties = subset::ties_below(rest.db, rest.schema, &roots, &|link| is_offered(link.child))?;
    let places: BTreeSet<_> =
        ties.into_iter().filter(|tie| tie.is_followed).map(|tie| tie.child).chain(roots).collect();
    let mut builder = SessionBuilder::new(header);
    for Offer { table, fields, .. } in offers {
        let keys = places.iter().filter(|place| place.0 == *table).map(|place| Ok(place.1.clone()));
        builder.add_rows(
            rest.db,
            &rest.schema.tables[*table],
            None,
            &fields.iter().copied().sorted().collect_vec(),
            keys,
            rest.observer,
        )?;
    }
    // A row that is not in its table may depend on any of them. The asker's filter takes out the rest.
    let is_of_use = |held: &Held| {
        let table = rest.schema.table_named(&held.table).filter(|table| is_offered(*table));
        table.is_some_and(|table| held.step.action == Action::Insert || places.contains(&(table, held.key.clone())))
    };
    let held = Held::read_all(rest.db)?.into_iter().filter(is_of_use).collect();
    Letter::Fetched(held).finish(rest, builder)
}
