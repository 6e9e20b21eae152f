//! Where a local change meets held steps. It is stamped above them, so other nodes let it win; so must this one.

use anyhow::Result;
use hubcap_capture::log::Entry;
use hubcap_model::{Key, Value};
use hubcap_session::merge::{Edit, KeyHistory, RowId};
use hubcap_session::{Change, Loss, Op};
use itertools::Itertools;

use super::Packing;
use crate::conflicts::Found;
use crate::held::{Action, Step, WaitKind};
use crate::logs;

impl Packing<'_> {
    /// Keys under which this node knows a row besides the one that it has. A session with changes to their children
    /// must say which of the rows they belong to, and does so with an empty update.
    pub(super) fn disputed_keys(&self, table: usize) -> Vec<Key> {
        self.waiting.keys_with(table, |step| step.action == Action::Insert && step.has_rival)
    }

    pub(super) fn is_rejected(&self, table: usize, key: &Key) -> bool {
        self.waiting.at(table, key).iter().any(|step| step.waits_for(WaitKind::Rejected))
    }

    /// A session has one change for a key. So if the application has made one, the delete waits for the next pack.
    pub(super) fn delete_rejected(&mut self, table: usize, key: Key, made: Option<Change>) -> Result<Option<Change>> {
        let steps = self.waiting.tables[table].entry(key.clone()).or_default();
        let change = made.or_else(|| {
            let rejected = steps.remove(steps.iter().position(|step| step.waits_for(WaitKind::Rejected))?);
            Some(Change { birth: Some(Box::new(rejected.birth)), ..Change::new(key.clone(), Op::Delete, self.now) })
        });
        if self.is_rejected(table, &key) {
            let log = &self.schema.logs[table];
            logs::append(self.db, log, &[log.entry(Entry::Update, self.now, &key, &[])])?;
        }
        Ok(change)
    }

    pub(super) fn overrule_held(&mut self, table: usize, changes: &mut [Change]) -> Result<()> {
        let mut met = changes
            .iter_mut()
            .filter(|change| change.birth.is_none() && !self.waiting.at(table, &change.key).is_empty())
            .collect_vec();
        let keys = met.iter().map(|change| &change.key).collect_vec();
        let histories = self.whole_history.find(&mut self.reader, self.db, self.schema, table, &keys)?;
        let is_natural = self.schema.tables[table].plan.natural_keys;
        for (change, recorded) in met.iter_mut().zip(histories) {
            let mut steps = self.waiting.take(table, &change.key);
            if change.op == Op::Insert && !is_natural {
                self.meet_insert(table, change, &mut steps);
            }
            let is_absent = |step: &Step| step.action == Action::Insert;
            // Where a step deleted the row, the history alone no longer says which row this node had.
            let is_ambiguous =
                steps.iter().any(|step| is_absent(step) || step.action == Action::Delete) || change.op == Op::Revive;
            if is_ambiguous && !is_natural && change.op != Op::Insert && change.birth.is_none() {
                let history =
                    KeyHistory::new(recorded.iter().map(|recorded| recorded.version(false)).collect(), is_natural);
                let absent = steps
                    .iter()
                    .filter(|step| is_absent(step))
                    .map(|step| history.row_written_by(step.birth))
                    .collect_vec();
                let resident = match steps.iter().find(|step| !is_absent(step)) {
                    Some(step) => Some(history.row_written_by(step.birth)),
                    None => history.living(false).into_iter().find(|row| !absent.contains(row)),
                };
                // A session that has no change to this key names the oldest row.
                let oldest = hubcap_model::SessionId { number: 0, ..self.id };
                change.birth = Some(Box::new(history.birth_of(resident.unwrap_or(RowId::OLDEST)).unwrap_or(oldest)));
            }
            for mut step in steps {
                if is_absent(&step) || self.yield_to(table, change, &mut step) {
                    self.waiting.push(table, change.key.clone(), step);
                }
            }
        }
        Ok(())
    }

    /// The application has inserted a row under a key whose steps are for other rows, unless one of them is equal.
    fn meet_insert(&self, table: usize, change: &mut Change, steps: &mut Vec<Step>) {
        let replicated = &self.schema.tables[table];
        steps.retain(|step| matches!(step.action, Action::Insert | Action::Rewrite));
        let is_equal = |step: &Step| {
            step.edits.iter().all(|(field, edit)| {
                let value = edit.applied_to(&Value::Null);
                change.cell(*field).is_some_and(|cell| replicated.field(*field).already_holds(&cell.value, &value))
            })
        };
        if let Some(equal) = steps.iter().position(is_equal) {
            change.op = Op::Replace;
            change.birth = Some(Box::new(steps.remove(equal).birth));
        }
        for step in steps {
            (step.action, step.has_rival) = (Action::Insert, true);
        }
    }

    /// Takes out of the resident's `step` what `change` overrules, and says whether anything of it is left.
    fn yield_to(&mut self, table: usize, change: &Change, step: &mut Step) -> bool {
        let replicated = &self.schema.tables[table];
        let (ours, theirs) = (self.id, step.source);
        let mut lose =
            |loss, loser, winner| self.found.push(Found::new(replicated, &change.key, loss, loser, winner, true));
        let value_of = |edit: &Edit| edit.applied_to(&Value::Null);
        match (change.op, step.action) {
            (Op::Delete, Action::Delete) => return false,
            (Op::Delete, _) if step.edits.is_empty() => return false,
            (Op::Delete, _) => {
                lose(
                    Loss::Row(step.edits.iter().map(|(field, edit)| (*field, value_of(edit))).collect()),
                    theirs,
                    ours.origin,
                );
                return false;
            }
            (Op::Update, Action::Delete) if !change.cells.is_empty() => {
                lose(
                    Loss::Row(change.cells.iter().map(|cell| (cell.field, cell.value.clone())).collect()),
                    ours,
                    theirs.origin,
                );
            }
            (Op::Update, _) => {}
            (_, Action::Delete) => {
                lose(Loss::Delete, theirs, ours.origin);
                return false;
            }
            _ => {}
        }
        step.edits.retain_mut(|(field, edit)| {
            let Some(cell) = change.cell(*field) else { return true };
            if cell.difference.is_some() {
                *edit = match &*edit {
                    Edit::Set(_) => edit.then(Edit::of(cell)),
                    Edit::Add(sum) => Edit::Add(Box::new((sum.0.clone(), None))),
                };
                return true;
            }
            let lost = edit.applied_to(&cell.value);
            if !replicated.field(*field).already_holds(&cell.value, &lost) {
                lose(Loss::Value { field: *field, lost, kept: cell.value.clone() }, theirs, ours.origin);
            }
            false
        });
        if step.action == Action::Rewrite {
            step.action = Action::Update;
        }
        change.op == Op::Update && (step.action == Action::Delete || step.reposts || !step.edits.is_empty())
    }
}
