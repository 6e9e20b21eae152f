//! Decides what a key's steps mean for its row as that is now.

use std::collections::HashSet;

use hubcap_engine::{Row, Verb};
use hubcap_model::{Event, Key, Value, counter};
use hubcap_session::merge::{Edit, Edits};
use hubcap_session::{Loss, Trail};

use super::Applying;
use crate::conflicts::Found;
use crate::held::{Action, Step, WaitKind};
use crate::pack::apply_document_rule;
use crate::rows::Rows;

pub enum Current {
    Absent,
    Present(Row),
    /// The application has the row locked.
    Busy,
}

impl Current {
    pub fn of(rows: &mut Rows, busy: &HashSet<usize>, at: usize) -> Self {
        rows.take(at).map_or(if busy.contains(&at) { Self::Busy } else { Self::Absent }, Self::Present)
    }
}

/// A row that is about to be written.
pub struct Planned {
    pub table: usize,
    pub key: Key,
    pub verb: Verb,
    /// What waits if the write fails.
    pub step: Step,
    pub detail: Option<Box<Detail>>,
}

/// What reading the row first has added.
pub struct Detail {
    /// The values to write in place of the step's.
    pub cells: Edits,
    pub current: Option<Row>,
    /// What waits if the write succeeds.
    pub remainder: Option<Step>,
}

impl Planned {
    /// For a step that only sets values, and whose row is taken to be as it expects.
    pub fn as_it_is(table: usize, key: Key, step: Step) -> Self {
        let verb = match step.action {
            Action::Insert | Action::Rewrite => Verb::Insert,
            Action::Update => Verb::Update,
            Action::Delete => Verb::Delete,
        };
        Self { table, key, verb, step, detail: None }
    }

    pub fn new(table: usize, key: &Key, verb: Verb, step: Step, cells: Edits, current: Option<Row>) -> Self {
        Self { table, key: key.clone(), verb, step, detail: Some(Box::new(Detail { cells, current, remainder: None })) }
    }

    pub fn place(&self) -> (usize, &Key) {
        (self.table, &self.key)
    }

    /// The fields to write, with their values.
    pub fn cells(&self) -> impl Iterator<Item = (usize, &Value)> + Clone {
        let edits = match &self.detail {
            _ if self.verb == Verb::Delete => &[],
            Some(detail) => detail.cells.as_slice(),
            None => &self.step.edits,
        };
        edits.iter().filter_map(|(field, edit)| if let Edit::Set(value) = edit { Some((*field, value)) } else { None })
    }

    /// Whether the write gives any of `positions` a value.
    pub fn writes_any(&self, positions: &[usize]) -> bool {
        self.verb == Verb::Insert || self.cells().any(|(field, _)| positions.contains(&(field + self.key.len())))
    }

    /// The values at `positions` once the row is written, unless one is NULL or unknown.
    pub fn tuple(&self, positions: &[usize]) -> Option<Key> {
        let value = |position: &usize| {
            let Some(field) = position.checked_sub(self.key.len()) else { return Some(&self.key[*position]) };
            let written = self.cells().find(|cell| cell.0 == field).map(|cell| cell.1);
            written.or_else(|| self.detail.as_ref()?.current.as_ref()?.get(field))
        };
        positions.iter().map(|position| value(position).filter(|value| !value.is_null()).cloned()).collect()
    }
}

pub const BUSY: &str = "the application is changing the row";

impl Applying<'_> {
    /// Adds at most one write to `planned`. The key's other steps wait.
    pub(super) fn plan(
        &mut self,
        table: usize,
        key: &Key,
        steps: Vec<Step>,
        current: Current,
        planned: &mut Vec<Planned>,
    ) {
        let trail = self.pending[table].get(key).cloned();
        // A local insert or delete is stamped above these steps. The next pack works out what is left of them.
        let is_local = trail.as_ref().is_some_and(|trail| {
            trail.touches_presence()
                || steps.iter().any(|step| step.action == Action::Delete)
                || matches!(current, Current::Absent)
        });
        let (row, is_busy) = match current {
            Current::Present(row) => (Some(row), is_local),
            current => (None, is_local || matches!(current, Current::Busy)),
        };
        let mut is_taken = row.is_some();
        let (residents, absent): (Vec<_>, Vec<_>) = steps.into_iter().partition(|step| step.action != Action::Insert);
        let has_resident_step = !residents.is_empty();
        for step in residents.into_iter().chain(absent) {
            let waits = match (step.action, &row) {
                _ if step.waits_for(WaitKind::Discarded) || step.waits_for(WaitKind::Rejected) => Some(step),
                _ if is_busy => Some(step.waiting(WaitKind::Busy, BUSY)),
                (Action::Insert | Action::Rewrite, None) if !is_taken => {
                    is_taken = true;
                    planned.push(self.plan_insert(table, key, step));
                    None
                }
                (Action::Insert, Some(row))
                    if !step.has_rival && !has_resident_step && self.changed_cells(table, &step, row).is_empty() =>
                {
                    None
                }
                (Action::Insert, _) | (Action::Rewrite, None) => {
                    let step = Step { action: Action::Insert, has_rival: true, ..step };
                    Some(step.waiting(WaitKind::Disputed, "a different row was created here with the same key"))
                }
                (Action::Rewrite | Action::Update, Some(row)) => {
                    self.plan_update(table, key, step, row, trail.clone(), planned)
                }
                (Action::Update, None) => {
                    self.lose_to_absence(table, key, &step);
                    None
                }
                (Action::Delete, None) => None,
                (Action::Delete, Some(row)) => match self.plan_unposting(table, key, &step, row) {
                    Some(unposting) => {
                        planned.push(unposting);
                        None
                    }
                    None if self.schema.is_isolated(table) => {
                        planned.push(Planned::as_it_is(table, key.clone(), step));
                        None
                    }
                    None => Some(step),
                },
            };
            waits.into_iter().for_each(|step| self.ledger.waiting.push(table, key.clone(), step));
        }
    }

    fn plan_insert(&self, table: usize, key: &Key, mut step: Step) -> Planned {
        if !self.schema.tables[table].plan.natural_keys {
            step.action = Action::Insert;
        }
        let cells = step.edits.iter().map(|(field, edit)| (*field, Edit::Set(edit.applied_to(&Value::Null)))).collect();
        let mut planned = Planned::new(table, key, Verb::Insert, step, cells, None);
        self.put_off_posting(&mut planned);
        planned
    }

    fn changed_cells(&self, table: usize, step: &Step, row: &[Value]) -> Edits {
        let values = step.edits.iter().map(|(field, edit)| (*field, edit.applied_to(&row[*field])));
        let changed =
            values.filter(|(field, value)| !self.schema.tables[table].field(*field).already_holds(&row[*field], value));
        changed.map(|(field, value)| (field, Edit::Set(value))).collect()
    }

    /// Returns the step if all of it must wait.
    fn plan_update(
        &mut self,
        table: usize,
        key: &Key,
        mut step: Step,
        row: &Row,
        trail: Option<Trail>,
        planned: &mut Vec<Planned>,
    ) -> Option<Step> {
        // The step itself stays as it is: if it is held, the next pack folds the local edit into it.
        let mut yielded = None;
        if let Some(mut trail) = trail {
            apply_document_rule(&self.schema.tables[table], &mut trail, row);
            yielded = Some(self.yield_to_pending(table, key, &step, row, &trail));
        }
        let cells = self.changed_cells(table, yielded.as_ref().unwrap_or(&step), row);
        if (step.reposts || (step.action == Action::Rewrite && !cells.is_empty()) || self.sets_doc_field(table, &cells))
            && let Some(mut unposting) = self.plan_unposting(table, key, yielded.as_ref().unwrap_or(&step), row)
        {
            // A step with local edits in it would meet them a second time, so the whole of it waits for the next pack.
            if yielded.is_some() {
                return Some(step.waiting(WaitKind::Busy, BUSY));
            }
            unposting.step = step;
            planned.push(unposting);
            return None;
        }
        if step.action == Action::Rewrite
            && yielded.is_none()
            && !cells.is_empty()
            && self.replaces_by_deleting(table, key)
        {
            let mut delete = Planned::new(table, key, Verb::Delete, step.clone(), Vec::new(), None);
            delete.detail.as_mut()?.remainder = Some(step);
            planned.push(delete);
            return None;
        }
        step.reposts = false;
        let mut update = Planned::new(table, key, Verb::Update, step, cells, Some(row.clone()));
        self.put_off_posting(&mut update);
        if update.cells().next().is_none() {
            return update.detail.and_then(|detail| detail.remainder);
        }
        planned.push(update);
        None
    }

    /// An application that edits a row by deleting and inserting it may have no trigger for updates.
    fn replaces_by_deleting(&self, table: usize, key: &Key) -> bool {
        let has_trigger =
            |event| self.schema.tables[table].table.triggers.iter().any(|trigger| trigger.events.contains(&event));
        let name = self.schema.tables[table].name();
        let is_parent = || {
            self.schema
                .catalogue
                .tables
                .iter()
                .flat_map(|child| &child.foreign_keys)
                .any(|key| key.parent.eq_ignore_ascii_case(name))
        };
        has_trigger(Event::Delete)
            && !has_trigger(Event::Update)
            && !self.is_copy[table]
            && !self.moved[table].contains(key)
            && !is_parent()
    }

    /// An edit made since the pack wins over `step`, because it will be stamped above it.
    fn yield_to_pending(&mut self, table: usize, key: &Key, step: &Step, row: &[Value], trail: &Trail) -> Step {
        let replicated = &self.schema.tables[table];
        let mut yielded = step.clone();
        yielded.edits.retain_mut(|(field, edit)| match (trail.difference(*field), &*edit) {
            (Some(difference), Edit::Set(value)) => {
                *edit = Edit::Set(counter::add(value, difference));
                true
            }
            (None, _) if trail.edited_at(*field).is_some() => {
                let (lost, kept) = (edit.applied_to(&row[*field]), row[*field].clone());
                if !replicated.field(*field).already_holds(&kept, &lost) {
                    let loss = Loss::Value { field: *field, lost, kept };
                    self.ledger.found.push(Found::new(
                        replicated,
                        key,
                        loss,
                        step.source,
                        self.next_session.origin,
                        true,
                    ));
                }
                false
            }
            _ => true,
        });
        yielded
    }

    /// An update never revives a row. This node has no record of a delete that the author had not seen, so it says so.
    fn lose_to_absence(&mut self, table: usize, key: &Key, step: &Step) {
        let value = |edit: &Edit| match edit {
            Edit::Add(sum) => sum.1.clone().unwrap_or_else(|| sum.0.clone()),
            Edit::Set(value) => value.clone(),
        };
        if !step.edits.is_empty() {
            let loss = Loss::Row(step.edits.iter().map(|(field, edit)| (*field, value(edit))).collect());
            self.ledger.found.push(Found::new(
                &self.schema.tables[table],
                key,
                loss,
                step.source,
                self.next_session.origin,
                true,
            ));
        }
    }
}
