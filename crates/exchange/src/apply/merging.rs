//! Merges the incoming changes of each key with the retained ones, and folds the outcome into that key's steps.

use anyhow::Result;
use hubcap_model::counter;
use hubcap_model::{Key, Value};
use hubcap_session::merge::{self, Edit, Effect, KeyHistory, Outcome, RowId, Version};
use hubcap_session::{Loss, Op};
use itertools::Itertools;

use super::Applying;
use super::planning::Planned;
use crate::conflicts::Found;
use crate::held::{Action, Step};
use crate::rows::Rows;
use crate::timeline::Recorded;

fn versions<'a>(retained: &'a [Recorded], incoming: &'a [Recorded]) -> Vec<Version<'a>> {
    retained
        .iter()
        .map(|recorded| recorded.version(false))
        .chain(incoming.iter().map(|recorded| recorded.version(true)))
        .collect()
}

/// Rows to write now, deletes that wait for their turn, and conflicts.
type Unread = (Vec<Planned>, Vec<(Key, Step)>, Vec<Found>);

impl Applying<'_> {
    /// Plans a chunk, unless one of its keys needs a look at its row.
    pub(super) fn plan_unread(
        &self,
        table: usize,
        keys: &[&Key],
        changes: &[&[Recorded]],
        nearby: &[Vec<Recorded>],
    ) -> Option<Unread> {
        let replicated = &self.schema.tables[table];
        let has_steps = !self.ledger.waiting.tables[table].is_empty()
            && keys.iter().any(|key| !self.ledger.waiting.at(table, key).is_empty());
        let is_known = self.is_copy[table]
            || self.is_sifted[table]
            || !self.moved[table].is_empty()
            || has_steps
            || self.has_pending(table, keys);
        if is_known
            || replicated.document.is_some()
            || changes.iter().copied().flatten().any(|recorded| recorded.change.repairs)
        {
            return None;
        }
        let is_isolated = self.schema.is_isolated(table);
        // An update of part of a foreign key needs the rest of it.
        let composite =
            self.schema.parents_of(table).filter(|link| link.positions.len() > 1).flat_map(|link| &link.positions);
        let composite = composite.filter_map(|position| position.checked_sub(replicated.key.len())).collect_vec();
        let (mut planned, mut deferred, mut found) = (Vec::with_capacity(keys.len()), Vec::new(), Vec::new());
        for ((key, changes), nearby) in keys.iter().zip(changes).zip(nearby) {
            let (effect, step) = match (changes, nearby.is_empty()) {
                ([Recorded { session, change }], true) if change.birth.is_none() => {
                    let edits = change.cells.iter().map(|cell| (cell.field, Edit::of(cell))).collect();
                    (
                        Effect::of(change),
                        Step { dangling: change.dangling, ..Step::new(Action::Update, edits, session.id) },
                    )
                }
                _ => {
                    let versions = versions(nearby, changes);
                    if merge::needs_whole_history(&versions) {
                        return None;
                    }
                    let history = KeyHistory::new(versions, replicated.plan.natural_keys);
                    let outcome = history
                        .outcomes(&replicated.counters)
                        .into_iter()
                        .exactly_one()
                        .ok()
                        .filter(|only| !only.revived)?;
                    for lost in &outcome.losses {
                        let Loss::Value { .. } = lost.loss else { return None };
                        found.push(Found::new(replicated, key, lost.loss.clone(), lost.loser, lost.winner, false));
                    }
                    (outcome.effect, step_of(&history, outcome))
                }
            };
            let needs_row = |(field, edit): &(usize, Edit)| matches!(edit, Edit::Add(_)) || composite.contains(field);
            let action = match effect {
                Effect::Create if replicated.plan.natural_keys => Action::Rewrite,
                Effect::Create => Action::Insert,
                Effect::Modify if step.edits.is_empty() => continue,
                Effect::Modify if !step.edits.iter().any(needs_row) => Action::Update,
                Effect::Remove => Action::Delete,
                Effect::Nothing => continue,
                Effect::Modify | Effect::Rewrite => return None,
            };
            if action == Action::Delete && !is_isolated {
                deferred.push(((*key).clone(), Step { action, ..step }));
            } else {
                planned.push(Planned::as_it_is(table, (*key).clone(), Step { action, ..step }));
            }
        }
        Some((planned, deferred, found))
    }

    /// The steps of each key, those that were waiting included.
    pub(super) fn merge_with_rows(
        &mut self,
        table: usize,
        keys: &[&Key],
        changes: &[&[Recorded]],
        mut retained: Vec<Vec<Recorded>>,
        rows: &Rows,
    ) -> Result<Vec<Vec<Step>>> {
        let replicated = &self.schema.tables[table];
        let may_be_shared = |at: &usize| {
            let meets_row = rows.has(*at) && changes[*at].iter().any(|recorded| recorded.change.op == Op::Insert);
            let has_steps = !self.ledger.waiting.at(table, keys[*at]).is_empty();
            rows.get(*at).is_some_and(|row| replicated.is_draft(row) || self.may_hide_rival(table))
                || (!replicated.plan.natural_keys && (meets_row || has_steps))
                || merge::needs_whole_history(&versions(&retained[*at], changes[*at]))
        };
        let shared = (0..keys.len()).filter(may_be_shared).collect_vec();
        let shared_keys = shared.iter().map(|at| keys[*at]).collect_vec();
        let histories = self.whole_history.find(&mut self.reader, self.db, self.schema, table, &shared_keys)?;
        for (at, mut history) in shared.into_iter().zip(histories) {
            // While a table is adopted, its retained sessions are the incoming ones.
            history.retain(|recorded| !self.sessions.contains_key(&recorded.session.id));
            retained[at] = history;
        }
        let merge = |at: usize| self.merge(table, keys[at], &retained[at], changes[at], rows.get(at));
        Ok((0..keys.len()).map(merge).collect())
    }

    /// Whether a row that was passed over may have the key of one that was entered here later.
    fn may_hide_rival(&self, table: usize) -> bool {
        let replicated = &self.schema.tables[table];
        self.is_sifted[table] && !replicated.plan.natural_keys && !replicated.column_at(0).auto_numbered
    }

    /// No session ever had what a repair overwrites, so only this node can keep it. A value that an ordinary change in
    /// the batch replaces was merely behind.
    fn record_repaired(&mut self, table: usize, key: &Key, row: &[Value], incoming: &[Recorded], outcome: &Outcome) {
        let (repairs, others): (Vec<_>, Vec<_>) = incoming.iter().partition(|recorded| recorded.change.repairs);
        let Some(repair) = repairs.last().filter(|_| others.iter().all(|other| other.change.op == Op::Update)) else {
            return;
        };
        let replicated = &self.schema.tables[table];
        let overwritten = outcome.edits.iter().filter_map(|(field, edit)| {
            let mut cells = others.iter().filter_map(|other| other.change.cell(*field));
            let lost =
                cells.try_fold(row[*field].clone(), |sum, cell| Some(counter::add(&sum, cell.difference.as_ref()?)))?;
            let kept = edit.applied_to(&row[*field]);
            (!replicated.field(*field).already_holds(&lost, &kept)).then_some(Loss::Value { field: *field, lost, kept })
        });
        let losses = match outcome.effect {
            Effect::Remove => vec![Loss::Row(row.iter().cloned().enumerate().collect())],
            _ => overwritten.collect(),
        };
        let found = |loss| Found::new(replicated, key, loss, self.next_session, repair.session.id.origin, true);
        self.ledger.found.extend(losses.into_iter().map(found).collect_vec());
    }

    fn merge(
        &mut self,
        table: usize,
        key: &Key,
        retained: &[Recorded],
        incoming: &[Recorded],
        row: Option<&[Value]>,
    ) -> Vec<Step> {
        let replicated = &self.schema.tables[table];
        let is_natural = replicated.plan.natural_keys;
        let history = KeyHistory::new(versions(retained, incoming), is_natural);
        let mut steps = KeySteps {
            steps: self.ledger.waiting.take(table, key),
            history: &history,
            takes_place: is_natural || self.is_copy[table] || self.moved[table].contains(key),
        };
        let reposts = replicated.document.as_ref().is_some_and(|document| {
            incoming
                .iter()
                .any(|recorded| recorded.change.op == Op::Update && recorded.change.cell(document.field).is_some())
        });
        let hides_rival = row.is_some() && steps.steps.is_empty() && self.may_hide_rival(table);
        let ours = hides_rival.then(|| history.living_row_of(self.next_session.origin)).flatten();
        let rivals = ours
            .map(|ours| history.living(false).into_iter().filter(|other| *other != ours).collect_vec())
            .unwrap_or_default();
        for mut outcome in
            history.outcomes(&replicated.counters).into_iter().filter(|outcome| !rivals.contains(&outcome.row))
        {
            if let Some(draft) =
                row.filter(|row| replicated.is_draft(row) && steps.steps.is_empty() && !self.is_copy[table])
            {
                self.record_draft_edits(table, key, draft, retained, &outcome);
            }
            let is_resident = outcome.effect == Effect::Remove && steps.absent(outcome.row).is_none();
            let last_seen = self.vacated[table].get(key).map(Vec::as_slice).or(row).filter(|_| is_resident);
            for mut lost in std::mem::take(&mut outcome.losses) {
                if let (Loss::Row(cells), Some(row)) = (&mut lost.loss, last_seen) {
                    let mut whole = row.to_vec();
                    cells.drain(..).for_each(|(field, value)| whole[field] = value);
                    cells.extend(whole.into_iter().enumerate());
                }
                self.ledger.found.push(Found::new(replicated, key, lost.loss, lost.loser, lost.winner, false));
            }
            if let Some(row) = row.filter(|_| steps.steps.is_empty() && !self.is_copy[table]) {
                self.record_repaired(table, key, row, incoming, &outcome);
            }
            if outcome.revived {
                self.ledger.revived.insert((table, key.clone()));
            }
            if self.is_copy[table] && outcome.effect == Effect::Nothing && history.living(true).is_empty() {
                outcome.effect = Effect::Remove;
            }
            steps.fold(outcome, reposts && !self.is_copy[table]);
        }
        steps.finish()
    }
}

fn step_of(history: &KeyHistory<'_>, outcome: Outcome) -> Step {
    let birth = history.birth_of(outcome.row).unwrap_or(outcome.source);
    Step { birth, dangling: outcome.dangling, ..Step::new(Action::Update, outcome.edits, outcome.source) }
}

struct KeySteps<'a> {
    steps: Vec<Step>,
    history: &'a KeyHistory<'a>,
    /// A new row overwrites the one in the table, which is known to be the same row.
    takes_place: bool,
}

impl KeySteps<'_> {
    fn row_of(&self, step: &Step) -> RowId {
        self.history.row_written_by(step.birth)
    }

    /// The step that inserts `row`.
    fn absent(&self, row: RowId) -> Option<usize> {
        self.steps.iter().position(|step| step.action == Action::Insert && self.row_of(step) == row)
    }

    /// Whether the table's row under this key is known to be another than `row`.
    fn is_taken_from(&self, row: RowId) -> bool {
        match self.steps.iter().find(|step| step.action != Action::Insert) {
            Some(resident) => self.row_of(resident) != row,
            None => {
                let living = self.history.living(false);
                !living.contains(&row) && living.into_iter().any(|other| self.absent(other).is_none())
            }
        }
    }

    fn fold(&mut self, outcome: Outcome, reposts: bool) {
        let (row, effect) = (outcome.row, outcome.effect);
        let new = Step { reposts, ..step_of(self.history, outcome) };
        let is_taken = self.is_taken_from(row);
        let resident = self.steps.iter().position(|step| step.action != Action::Insert).filter(|_| !is_taken);
        let (at, action) = match (self.absent(row), effect, resident) {
            (Some(at), Effect::Remove | Effect::Nothing, _) => {
                self.steps.remove(at);
                return;
            }
            (Some(at), ..) => (Some(at), Action::Insert),
            (None, Effect::Create | Effect::Rewrite, _) if is_taken => (None, Action::Insert),
            (None, ..) if is_taken => return,
            (None, Effect::Create, None) if !self.takes_place => (None, Action::Insert),
            (None, Effect::Create | Effect::Rewrite, _) => (resident, Action::Rewrite),
            (None, Effect::Remove, _) => (resident, Action::Delete),
            (None, Effect::Modify | Effect::Nothing, Some(at)) => (resident, self.steps[at].action),
            (None, Effect::Modify, None) => (None, Action::Update),
            (None, Effect::Nothing, None) => return,
        };
        let Some(at) = at else { return self.steps.push(Step { action, ..new }) };
        let step = &mut self.steps[at];
        if step.action != Action::Delete || action != Action::Delete {
            step.dangling = new.dangling || (effect == Effect::Modify && step.dangling);
            step.source = new.source;
        }
        step.action = action;
        step.reposts |= new.reposts;
        step.absorb(new.edits);
    }

    fn finish(mut self) -> Vec<Step> {
        if self.steps.iter().any(|step| step.action == Action::Insert) {
            let living = self.history.living(true);
            let mut rows = self.steps.iter().map(|step| self.row_of(step)).collect_vec().into_iter();
            let mut met = Vec::new();
            self.steps.retain_mut(|step| {
                let row = rows.next().unwrap_or(RowId::OLDEST);
                step.has_rival = living.iter().any(|other| *other != row);
                // An equal insert can show two waiting rows to be one.
                let is_first = !met.contains(&row);
                met.push(row);
                is_first || step.action != Action::Insert
            });
        }
        self.steps
    }
}
