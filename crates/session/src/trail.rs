//! What the log says of one row since the last pack, and the change that this amounts to.

use hubcap_model::{Key, Millis, Value, counter};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Cell, Change, Op};

/// The log holds no values, and need not say whether a row exists now: the table does.
///
/// Whether it existed before follows in one of two ways. An engine whose log is in order notes a row as *present*
/// whenever it may be about to go, and the first entry decides. An engine whose log has no order notes exactly the
/// deletes, and they are counted against the inserts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trail {
    presence_at: Millis,
    /// Inserts less deletes.
    balance: i32,
    inserted: bool,
    deleted: bool,
    /// Whether a *present* entry came before any insert, if there was one at all.
    present_first: Option<bool>,
    revived: bool,
    restated: bool,
    repairs: bool,
    /// Sorted by field.
    edits: SmallVec<[(u32, Millis); 1]>,
    #[expect(clippy::box_collection, reason = "most trails have none, and a pack holds many trails")]
    differences: Option<Box<Vec<(usize, Value)>>>,
}

impl Trail {
    pub fn inserted(time: Millis) -> Self {
        Self { presence_at: time, balance: 1, inserted: true, ..Self::default() }
    }

    pub fn deleted(time: Millis) -> Self {
        Self { presence_at: time, balance: -1, deleted: true, ..Self::default() }
    }

    pub fn present(time: Millis) -> Self {
        Self { presence_at: time, present_first: Some(true), ..Self::default() }
    }

    pub fn revived(time: Millis) -> Self {
        Self { presence_at: time, revived: true, ..Self::default() }
    }

    /// The row is to travel as it is, or as gone, whatever the other nodes have.
    pub fn restated(time: Millis) -> Self {
        Self { presence_at: time, restated: true, ..Self::default() }
    }

    pub fn repairing() -> Self {
        Self { repairs: true, ..Self::default() }
    }

    pub fn edit(&mut self, field: usize, time: Millis) {
        let field = u32::try_from(field).expect("no engine has that many columns");
        match self.edits.binary_search_by_key(&field, |edit| edit.0) {
            Ok(at) => self.edits[at].1 = self.edits[at].1.max(time),
            Err(at) => self.edits.insert(at, (field, time)),
        }
    }

    pub fn count(&mut self, field: usize, difference: Value) {
        let differences = self.differences.get_or_insert_default();
        match differences.iter_mut().find(|(known, _)| *known == field) {
            Some((_, sum)) => *sum = counter::add(sum, &difference),
            None => differences.push((field, difference)),
        }
    }

    /// Adds entries that were logged after these.
    pub fn extend(&mut self, later: Self) {
        self.present_first = self.present_first.or(later.present_first.map(|first| first && !self.inserted));
        self.presence_at = self.presence_at.max(later.presence_at);
        self.balance += later.balance;
        self.inserted |= later.inserted;
        self.deleted |= later.deleted;
        self.revived |= later.revived;
        self.restated |= later.restated;
        self.repairs |= later.repairs;
        later.edits.into_iter().for_each(|(field, time)| self.edit(field as usize, time));
        later.differences.into_iter().flat_map(|sums| *sums).for_each(|(field, sum)| self.count(field, sum));
    }

    /// Whether the row may have come or gone.
    pub fn touches_presence(&self) -> bool {
        self.inserted || self.deleted || self.restated || self.present_first.is_some()
    }

    /// Whether there is more to it than a revival.
    pub fn is_a_change(&self) -> bool {
        self.touches_presence() || !self.edits.is_empty()
    }

    /// Whether the change will carry every field, if the row is there.
    pub fn needs_whole_row(&self) -> bool {
        self.inserted || self.revived || self.restated
    }

    pub fn edited_fields(&self) -> impl Iterator<Item = usize> {
        self.edits.iter().map(|edit| edit.0 as usize)
    }

    pub fn edited_at(&self, field: usize) -> Option<Millis> {
        self.edits.binary_search_by_key(&field, |edit| edit.0 as usize).ok().map(|at| self.edits[at].1)
    }

    pub fn difference(&self, field: usize) -> Option<&Value> {
        self.differences.as_ref()?.iter().find(|(known, _)| *known == field).map(|(_, sum)| sum)
    }

    pub fn differences(&self) -> &[(usize, Value)] {
        self.differences.as_deref().map_or(&[], Vec::as_slice)
    }

    /// Forgets the edits of all fields but counters.
    pub fn keep_counters_only(&mut self) {
        let differences = self.differences.as_deref();
        self.edits.retain(|edit| differences.is_some_and(|sums| sums.iter().any(|sum| sum.0 == edit.0 as usize)));
    }

    pub fn net_op(&self, exists: bool) -> Option<Op> {
        let existed = self.restated || self.present_first.unwrap_or(i32::from(exists) > self.balance);
        match (existed, exists) {
            (false, false) => None,
            (true, false) => Some(Op::Delete),
            (false, true) => Some(Op::Insert),
            // An edit needs a stamp, which a revival gives no cell.
            (true, true) if self.inserted || self.restated || (self.revived && !self.edits.is_empty()) => {
                Some(Op::Replace)
            }
            (true, true) if self.revived => Some(Op::Revive),
            (true, true) => (!self.edits.is_empty()).then_some(Op::Update),
        }
    }

    /// `row` has the current values of the fields, if the row exists. Only those that travel need be filled.
    pub fn into_change(self, key: Key, row: Option<&mut [Value]>) -> Option<Change> {
        let op = self.net_op(row.is_some())?;
        let mut change = Change::new(key, op, self.presence_at);
        change.repairs = self.repairs;
        let Some(row) = row else { return Some(change) };
        if op == Op::Update {
            change.time = self.edits.iter().map(|edit| edit.1).min()?;
            change.cells.reserve_exact(self.edits.len());
            for (field, time) in self.edits.iter().map(|(field, time)| (*field as usize, *time)) {
                let difference = self.difference(field).cloned().map(Box::new);
                change.cells.push(Cell { field, time, value: std::mem::take(&mut row[field]), difference });
            }
        } else {
            let cells = row.iter_mut().enumerate().map(|(field, value)| {
                let time = self.edited_at(field).map_or(change.time, |time| time.max(change.time));
                Cell { field, time, value: std::mem::take(value), difference: None }
            });
            change.cells = cells.collect();
        }
        Some(change)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn op(entries: &[fn(Millis) -> Trail], exists: bool) -> Option<Op> {
        let mut trail = Trail::default();
        entries.iter().for_each(|entry| trail.extend(entry(1)));
        trail.net_op(exists)
    }

    #[test]
    fn an_ordered_log_folds_by_its_first_entry() {
        assert_eq!(op(&[Trail::inserted, Trail::present], false), None);
        assert_eq!(op(&[Trail::inserted, Trail::present, Trail::inserted], true), Some(Op::Insert));
        assert_eq!(op(&[Trail::present, Trail::inserted], true), Some(Op::Replace));
        assert_eq!(op(&[Trail::present, Trail::inserted, Trail::present], false), Some(Op::Delete));
        assert_eq!(op(&[Trail::present], true), None, "INSERT OR IGNORE met the row and left it");
    }

    #[test]
    fn an_unordered_log_folds_by_counting() {
        assert_eq!(op(&[Trail::deleted, Trail::inserted], false), None);
        assert_eq!(op(&[Trail::inserted, Trail::deleted], true), Some(Op::Replace));
        assert_eq!(op(&[Trail::deleted, Trail::inserted, Trail::inserted], true), Some(Op::Insert));
        assert_eq!(op(&[Trail::inserted, Trail::deleted, Trail::deleted], false), Some(Op::Delete));
    }
}
