//! Finds the parent of each row that is about to be written: in the table, among the other rows, or nowhere.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use anyhow::Result;
use hubcap_engine::Verb;
use hubcap_model::{Key, SessionId};
use hubcap_session::merge::KeyHistory;
use hubcap_session::{Header, Op};
use itertools::Itertools;

use super::Applying;
use super::planning::{BUSY, Planned};
use super::writing::{Dependencies, Fates};
use crate::held::{Action, Wait, WaitKind};
use crate::rows;
use crate::schema::Link;
use crate::shelf::{Shelf, Span};

/// The rows that refer to each tuple.
type Referrers = BTreeMap<Key, Vec<usize>>;

impl Applying<'_> {
    pub(super) fn find_parents(&mut self, planned: &[Planned]) -> Result<(Fates, Dependencies)> {
        let (mut fates, mut dependencies) = (Fates::new(), Dependencies::new());
        let schema = self.schema;
        if schema.links.is_empty() {
            return Ok((fates, dependencies));
        }
        let by_table = (0..planned.len())
            .filter(|at| planned[*at].verb != Verb::Delete)
            .into_group_map_by(|at| planned[*at].table);
        let tuples = |table: usize, positions: &'_ [usize]| {
            let writing = by_table.get(&table).into_iter().flatten().filter(|at| planned[**at].writes_any(positions));
            writing.filter_map(|at| Some((planned[*at].tuple(positions)?, *at))).collect_vec()
        };
        let carries_orphans = !self.db.capabilities().enforces_foreign_keys;
        for link in schema.links.iter().filter(|link| by_table.contains_key(&link.child)) {
            let mut referrers: Referrers =
                tuples(link.child, &link.positions).into_iter().into_group_map().into_iter().collect();
            self.hold_children_of_other_rows(link, planned, &referrers, &mut fates)?;
            if let Some((parent, positions)) = &link.parent {
                for (tuple, provider) in tuples(*parent, positions) {
                    let children = referrers.remove(&tuple).into_iter().flatten().filter(|child| *child != provider);
                    dependencies.extend(children.map(|child| (child, provider)));
                }
            }
            let parent = schema.parent_definition(link);
            let found = rows::matching(self.db, parent, &link.parent_columns, &referrers.keys().collect_vec(), &[])?;
            if let Some((parent, _)) = link.parent.as_ref().filter(|_| link.refers_to_key && !referrers.is_empty()) {
                self.refresh_pending(*parent)?;
                // A row that the application has inserted since the pack is not the one that these children mean.
                let is_new = |tuple: &Key| {
                    self.pending[*parent].get(tuple).is_some_and(|trail| trail.net_op(true) == Some(Op::Insert))
                };
                let children = referrers.iter().filter(|(tuple, _)| is_new(tuple)).flat_map(|(_, children)| children);
                fates.extend(children.map(|child| (*child, Wait { kind: WaitKind::Busy, reason: BUSY.to_owned() })));
            }
            for ((tuple, children), _) in referrers.iter().zip(found).filter(|(_, found)| found.is_empty()) {
                let steps = link
                    .parent
                    .as_ref()
                    .filter(|_| link.refers_to_key)
                    .map_or(&[][..], |(parent, _)| self.ledger.waiting.at(*parent, tuple));
                let kind = if steps.iter().any(|step| step.waits_for(WaitKind::Busy)) {
                    WaitKind::Busy
                } else {
                    WaitKind::Reference
                };
                let reason = format!("it refers to row {tuple} of {}, which is not here", parent.name);
                let waiting = children.iter().filter(|child| !(carries_orphans && planned[**child].step.dangling));
                waiting.for_each(|child| _ = fates.entry(*child).or_insert(Wait { kind, reason: reason.clone() }));
            }
        }
        Ok((fates, dependencies))
    }

    /// Where several rows have had a parent's key, a child may attach only to the one that its author had.
    fn hold_children_of_other_rows(
        &mut self,
        link: &Link,
        planned: &[Planned],
        referrers: &Referrers,
        fates: &mut Fates,
    ) -> Result<()> {
        let Some(&(parent, _)) = link.parent.as_ref().filter(|_| link.refers_to_key) else { return Ok(()) };
        let table = &self.schema.tables[parent];
        if table.plan.natural_keys || referrers.is_empty() {
            return Ok(());
        }
        let sources =
            referrers.values().flatten().map(|child| planned[*child].step.source).dedup().unique().collect_vec();
        let sources: HashMap<_, _> =
            sources.into_iter().map(|id| Ok((id, self.session(id)?))).collect::<Result<_>>()?;
        let mut common = sources.values().next().map(|session| session.seen.clone()).unwrap_or_default();
        sources.values().for_each(|session| common.intersect(&session.seen));
        let is_alone = |session: &Header| sources.len() == 1 && sources.contains_key(&session.id);
        let tuples = referrers.keys().collect_vec();
        let mut is_doubtful = referrers
            .iter()
            .map(|(tuple, children)| {
                let has_waited = children.iter().any(|child| planned[*child].step.wait.is_some());
                has_waited
                    || self
                        .ledger
                        .waiting
                        .at(parent, tuple)
                        .iter()
                        .any(|step| step.action == Action::Insert && step.has_rival)
            })
            .collect_vec();
        for timeline in [&self.nearby[parent], &self.incoming[parent]] {
            let unseen = timeline.only(|session, _| !common.includes(session.id) && !is_alone(session));
            for (at, recorded) in self.reader.find(self.db, &unseen, &tuples)?.iter().enumerate() {
                let is_news = |session: SessionId| {
                    referrers[tuples[at]]
                        .iter()
                        .map(|child| &sources[&planned[*child].step.source])
                        .any(|source| source.id != session && !source.has_seen(session))
                };
                is_doubtful[at] |= recorded.iter().any(|recorded| {
                    matches!(recorded.change.op, Op::Insert | Op::Delete) && is_news(recorded.session.id)
                });
            }
        }

        let doubtful = tuples
            .into_iter()
            .zip(is_doubtful)
            .filter_map(|(tuple, is_doubtful)| is_doubtful.then_some(tuple))
            .collect_vec();
        if !doubtful.is_empty() {
            self.recall_deletes(parent)?;
        }
        let retained = self.whole_history.find(&mut self.reader, self.db, self.schema, parent, &doubtful)?;
        let incoming = self.reader.find(self.db, &self.incoming[parent], &doubtful)?;
        for ((tuple, retained), incoming) in doubtful.into_iter().zip(retained).zip(incoming) {
            let recorded = retained.iter().chain(&incoming).unique_by(|recorded| recorded.session.id);
            let history = KeyHistory::new(recorded.map(|recorded| recorded.version(false)).collect(), false);
            let absent = self.ledger.waiting.at(parent, tuple).iter().filter(|step| step.action == Action::Insert);
            let absent = absent.map(|step| history.row_written_by(step.birth)).collect_vec();
            // The row in the table may be one that is only waiting for its turn to be deleted.
            let departing = self.ledger.waiting.at(parent, tuple).iter().find(|step| step.action == Action::Delete);
            let departing = departing.map(|step| history.row_written_by(step.birth));
            for &child in &referrers[tuple] {
                let source = &sources[&planned[child].step.source];
                let meant = history.row_meant_by(source);
                if absent.contains(&meant)
                    || departing.is_some_and(|row| row != meant)
                    || history.has_passed_to_another(meant, source.id)
                {
                    let reason = format!("it belongs to another row with the key {tuple} in {}", table.name());
                    fates.insert(child, Wait { kind: WaitKind::Disputed, reason });
                }
            }
        }
        Ok(())
    }

    fn session(&mut self, id: SessionId) -> Result<Rc<Header>> {
        if let Some(session) = self.sessions.get(&id).or(self.older_sessions.get(&id)) {
            return Ok(Rc::clone(session));
        }
        let session = Shelf::Retained.headers(self.db, &[Span::header(id)])?.pop();
        // A row that came in an image has no session, and means the oldest parent.
        let session = session.unwrap_or_else(|| Rc::new(Header { id, ..Header::default() }));
        Ok(Rc::clone(self.older_sessions.entry(id).or_insert(session)))
    }
}
