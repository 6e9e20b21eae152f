//! Keeps a table to the rows that are inside its filter; see `subset`.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::Result;
use hubcap_engine::Lock;
use hubcap_model::{Key, Value};
use itertools::Itertools;

use super::Applying;
use crate::held::{Action, Step};
use crate::rows::Rows;
use crate::store::Savepoint;
use crate::subset::{self, Candidates, Place};
use crate::timeline::{Recorded, Timeline};

/// Rows leave in groups of this many, with their dependants.
const EVICTED_AT_ONCE: usize = 5000;

/// A key's steps, with what the table has under it.
pub struct Arrival<'a> {
    pub key: &'a Key,
    pub row: Option<&'a [Value]>,
    /// The application has the row locked, or has changed it since the pack.
    pub is_in_use: bool,
    /// The row has been away, as far as this node knows, and may have dependants that it has passed over.
    pub is_back: bool,
    pub steps: Vec<Step>,
}

impl Applying<'_> {
    /// Takes out the steps for rows that do not belong here, and notes the rows that cross the border.
    pub(super) fn sift(&mut self, table: usize, arrivals: &mut [Arrival<'_>], unwritten: usize) -> Result<()> {
        let (schema, id) = (self.schema, self.schema.tables[table].id);
        let steps =
            arrivals.iter().flat_map(|arrival| arrival.steps.iter().map(move |step| (arrival, step))).collect_vec();
        let value =
            |at: usize, position| subset::value_at(steps[at].0.key, steps[at].0.row, Some(steps[at].1), position);
        let outside = match schema.is_subset(table) {
            true => Candidates { table, count: steps.len(), value: &value, unwritten }.outside(
                self.db,
                schema,
                &self.ledger.waiting,
            )?,
            // A table that only sends keeps to the rows that it has.
            false => steps.iter().map(|(arrival, _)| arrival.row.is_none()).collect(),
        };
        let (mut outside, crossings) = (outside.into_iter(), &mut self.ledger.crossings);
        let has_dependants = schema.children_of(table).any(|link| link.governs);
        for Arrival { key, row, is_in_use, is_back, steps } in arrivals {
            steps.retain(|step| {
                let is_outside = outside.next() == Some(true);
                let is_wanted = match step.action {
                    Action::Delete => return true,
                    // Another row with the key of one that is here stays in view, so that their changes are told apart.
                    Action::Insert if row.is_some() => return true,
                    _ if row.is_some() || *is_in_use => {
                        crossings.leaving.extend(is_outside.then(|| (id, (*key).clone())));
                        return true;
                    }
                    Action::Update => subset::may_move(schema, table, step),
                    Action::Insert | Action::Rewrite => *is_back && has_dependants,
                };
                crossings.wanted.extend((is_wanted && !is_outside).then(|| (id, (*key).clone())));
                !is_outside && step.action != Action::Update
            });
        }
        Ok(())
    }

    /// Sifts the waiting steps, whose parents may have turned out to be outside.
    pub(super) fn sift_waiting(&mut self, tables: Range<usize>) -> Result<()> {
        let mut has_dropped = true;
        while std::mem::take(&mut has_dropped) {
            for table in tables.clone() {
                if !self.is_sifted[table] {
                    continue;
                }
                let keys = self.ledger.waiting.keys_with(table, |step| step.action != Action::Delete);
                let rows = Rows::whole(self.db, &self.schema.tables[table], &keys.iter().collect_vec(), Lock::None)?;
                let arrival = |(at, key)| Arrival {
                    key,
                    row: rows.get(at),
                    is_in_use: self.pending[table].contains_key(key),
                    is_back: false,
                    steps: self.ledger.waiting.take(table, key),
                };
                let mut arrivals = keys.iter().enumerate().map(arrival).collect_vec();
                self.sift(table, &mut arrivals, tables.end)?;
                for Arrival { key, steps, .. } in arrivals {
                    has_dropped |= steps.is_empty();
                    steps.into_iter().for_each(|step| self.ledger.waiting.push(table, key.clone(), step));
                }
            }
        }
        Ok(())
    }

    /// While fetched rows are written, a row that this node had already is up to date, and is left alone.
    pub(super) fn keep_to_fetched(&mut self, table: usize, chunk: &mut Vec<Recorded>) -> Result<()> {
        let Some(fetched) = &mut self.fetched else { return Ok(()) };
        let keys = chunk.iter().map(|recorded| &recorded.change.key).dedup().collect_vec();
        let rows = Rows::keys_only(self.db, &self.schema.tables[table], &keys)?;
        let is_new = |(at, key): &(usize, &Key)| {
            !rows.has(*at) && !self.pending[table].contains_key(key) && self.ledger.waiting.at(table, key).is_empty()
        };
        fetched.extend(keys.into_iter().enumerate().filter(is_new).map(|(_, key)| (table, key.clone())));
        chunk.retain(|recorded| fetched.contains(&(table, recorded.change.key.clone())));
        Ok(())
    }

    /// Deletes, here alone, the rows that have left. One that cannot go with all its dependants stays for a later try.
    pub(super) fn evict(&mut self) -> Result<()> {
        let Some(unkept) = self.unkept else { return Ok(()) };
        let leaving = std::mem::take(&mut self.ledger.crossings.leaving).into_iter();
        let by_table = leaving.filter_map(|(id, key)| Some((self.schema.table_with_id(id)?, key))).into_group_map();
        for (table, keys) in
            by_table.into_iter().filter(|(table, _)| self.schema.is_subset(*table)).sorted().collect_vec()
        {
            for keys in keys.chunks(EVICTED_AT_ONCE) {
                let (rows, busy) = self.read_rows(table, &keys.iter().collect_vec(), Lock::Delete)?;
                let value = |at: usize, position| {
                    let resident =
                        self.ledger.waiting.at(table, &keys[at]).iter().find(|step| step.action != Action::Insert);
                    subset::value_at(&keys[at], rows.get(at), resident, position)
                };
                let outside = Candidates { table, count: keys.len(), value: &value, unwritten: usize::MAX }.outside(
                    self.db,
                    self.schema,
                    &self.ledger.waiting,
                )?;
                let roots = (0..keys.len())
                    .filter(|at| rows.has(*at) && outside[*at])
                    .map(|at| (table, keys[at].clone()))
                    .collect_vec();
                let staying = self
                    .take_out(&roots, unkept)?
                    .into_iter()
                    .map(|(_, key)| key)
                    .chain(busy.into_iter().map(|at| keys[at].clone()));
                self.ledger.crossings.leaving.extend(staying.map(|key| (self.schema.tables[table].id, key)));
            }
        }
        Ok(())
    }

    /// Returns the roots that stay.
    fn take_out(&mut self, roots: &[Place], unkept: &[Timeline]) -> Result<Vec<Place>> {
        let ties = subset::ties_below(self.db, self.schema, roots, &|link| link.governs)?;
        self.schema.subsets().into_iter().try_for_each(|table| self.refresh_pending(table))?;
        let mut fixed = HashSet::<Place>::new();
        for (table, keys) in roots
            .iter()
            .chain(ties.iter().map(|tie| &tie.child))
            .map(|(table, key)| (*table, key))
            .sorted()
            .dedup()
            .into_group_map()
        {
            fixed.extend(
                subset::locally_referred(self.db, self.schema, table, &keys)?.into_iter().map(|key| (table, key)),
            );
            let found = self.reader.find(self.db, &unkept[table], &keys)?;
            for (key, recorded) in keys.into_iter().zip(found) {
                let place = (table, key.clone());
                if !recorded.is_empty() || self.pending[table].contains_key(key) || self.ledger.revived.contains(&place)
                {
                    fixed.insert(place);
                }
            }
        }
        loop {
            let staying = subset::reachable(&fixed, ties.iter().map(|tie| (&tie.child, &tie.parent)));
            let (staying, going): (Vec<_>, Vec<_>) = roots.iter().partition(|root| staying.contains(root));
            let doomed = subset::reachable(
                going,
                ties.iter().filter(|tie| tie.is_followed).map(|tie| (&tie.parent, &tie.child)),
            );

            let needed = ties
                .iter()
                .filter(|tie| doomed.contains(&tie.parent) && !doomed.contains(&tie.child))
                .map(|tie| &tie.parent);
            let mut obstacles = needed.cloned().collect_vec();
            if obstacles.is_empty() && !doomed.is_empty() {
                obstacles = self.delete_unless_refused(&doomed)?;
            }
            if obstacles.is_empty() {
                self.evicted += doomed.len();
                return Ok(staying.into_iter().cloned().collect());
            }
            fixed.extend(obstacles);
        }
    }

    /// Deletes all of `doomed`, or else none, and returns those that were refused.
    fn delete_unless_refused(&mut self, doomed: &HashSet<&Place>) -> Result<Vec<Place>> {
        let (savepoint, before) = (Savepoint::set(self.db, "rpl_evict")?, self.ledger.clone());
        for (table, key) in doomed {
            self.ledger.waiting.take(*table, key);
            // A dangling delete never revives its row.
            self.ledger.waiting.push(
                *table,
                key.clone(),
                Step { dangling: true, ..Step::new(Action::Delete, Vec::new(), self.next_session) },
            );
        }
        self.settle()?;
        let refused = doomed
            .iter()
            .copied()
            .filter(|(table, key)| !self.ledger.waiting.at(*table, key).is_empty())
            .cloned()
            .collect_vec();
        savepoint.end(self.db, refused.is_empty())?;
        if !refused.is_empty() {
            self.ledger = before;
        }
        Ok(refused)
    }
}
