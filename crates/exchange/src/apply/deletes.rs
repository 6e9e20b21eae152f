//! Deletes rows that foreign keys tie to others, children first. A parent whose children survive is revived instead.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use hubcap_capture::log::Entry;
use hubcap_engine::{Lock, Verb};
use hubcap_model::Key;
use hubcap_session::Loss;
use itertools::Itertools;

use super::Applying;
use super::planning::{Current, Planned};
use super::writing::{Dependencies, Fates};
use crate::conflicts::Found;
use crate::held::{Action, Step, Wait, WaitKind};
use crate::rows;
use crate::schema::Link;

impl Applying<'_> {
    /// Says whether any row was deleted or revived.
    pub(super) fn delete_rows(&mut self) -> Result<bool> {
        let mut doomed = Vec::new();
        for table in 0..self.schema.tables.len() {
            let keys = self.ledger.waiting.keys_with(table, |step| step.action == Action::Delete);
            doomed.extend(self.take_doomed(table, &keys)?);
        }
        self.delete_doomed(doomed)
    }

    pub(super) fn delete_doomed(&mut self, doomed: Vec<Planned>) -> Result<bool> {
        let places: HashMap<_, _> = doomed.iter().enumerate().map(|(at, row)| ((row.table, &row.key), at)).collect();
        let by_table = (0..doomed.len()).into_group_map_by(|at| doomed[*at].table);
        let (mut fates, mut dependencies, mut needed) = (Fates::new(), Dependencies::new(), Vec::new());
        let schema = self.schema;
        for link in &schema.links {
            let Some((parents, positions)) =
                link.parent.as_ref().and_then(|(table, positions)| Some((by_table.get(table)?, positions)))
            else {
                continue;
            };
            let parents = parents
                .iter()
                .filter_map(|at| Some((doomed[*at].tuple(positions)?, *at)))
                .unique_by(|parent| parent.0.clone())
                .collect_vec();
            let (child, tuples) = (&schema.tables[link.child], parents.iter().map(|(tuple, _)| tuple).collect_vec());
            let found = rows::matching(self.db, &child.table, &link.columns, &tuples, &child.key)?;
            for ((_, parent), key) in
                parents.iter().zip(&found).flat_map(|(parent, keys)| keys.iter().map(move |key| (parent, key)))
            {
                let wait = |kind| Wait { kind, reason: format!("row {key} of {} refers to it", child.name()) };
                if let Some(child) = places.get(&(link.child, key)) {
                    dependencies.extend((child != parent).then_some((*parent, *child)));
                } else if let Some(step) = self.leaving_step(link, key) {
                    fates.insert(
                        *parent,
                        wait(if step.waits_for(WaitKind::Busy) { WaitKind::Busy } else { WaitKind::Reference }),
                    );
                } else if !doomed[*parent].step.dangling {
                    needed.push(*parent);
                } else if self.db.capabilities().enforces_foreign_keys {
                    fates.insert(*parent, wait(WaitKind::Reference));
                }
            }
        }
        let revived = revival(&doomed, &dependencies, needed);
        let (mut kept, mut renumbered) = (Vec::new(), HashMap::new());
        for (at, row) in doomed.into_iter().enumerate() {
            if revived.contains(&at) {
                self.revive(row);
            } else {
                renumbered.insert(at, kept.len());
                kept.push(row);
            }
        }
        let fates = fates.into_iter().filter_map(|(at, wait)| Some((*renumbered.get(&at)?, wait))).collect();
        let dependencies =
            dependencies.iter().filter_map(|(a, b)| Some((*renumbered.get(a)?, *renumbered.get(b)?))).collect();
        Ok(self.write_in_order(kept, fates, &dependencies)? || !revived.is_empty())
    }

    /// Takes the waiting deletes whose rows are there and are not in the application's hands.
    pub(super) fn take_doomed(&mut self, table: usize, keys: &[Key]) -> Result<Vec<Planned>> {
        let mut doomed = Vec::new();
        if keys.is_empty() {
            return Ok(doomed);
        }
        let (mut rows, busy) = self.read_rows(table, &keys.iter().collect_vec(), Lock::Delete)?;
        for (at, key) in keys.iter().enumerate() {
            let mut current = Some(Current::of(&mut rows, &busy, at));
            for step in self.ledger.waiting.take(table, key) {
                match current.take_if(|_| step.action == Action::Delete) {
                    None => self.ledger.waiting.push(table, key.clone(), step),
                    Some(Current::Absent) => {}
                    Some(Current::Present(row)) if !self.pending[table].contains_key(key) => {
                        doomed.push(Planned::new(table, key, Verb::Delete, step, Vec::new(), Some(row)));
                    }
                    Some(_) => self.ledger.waiting.push(
                        table,
                        key.clone(),
                        step.waiting(WaitKind::Busy, super::planning::BUSY),
                    ),
                }
            }
        }
        Ok(doomed)
    }

    /// The waiting step that will take a child away from its parent.
    fn leaving_step(&self, link: &Link, key: &Key) -> Option<&Step> {
        let fields = || link.positions.iter().filter_map(|position| position.checked_sub(key.len()));
        self.ledger.waiting.at(link.child, key).iter().find(|step| match step.action {
            Action::Insert => false,
            Action::Delete => true,
            Action::Rewrite | Action::Update => fields().any(|field| step.edit(field).is_some()),
        })
    }

    /// The row stays, and takes the edits that came with its delete.
    fn revive(&mut self, Planned { table, key, step, .. }: Planned) {
        let (replicated, log) = (&self.schema.tables[table], &self.schema.logs[table]);
        self.ledger.entries[table].push(log.entry(Entry::Revive, self.now, &key, &[]));
        self.ledger.found.push(Found::new(replicated, &key, Loss::Delete, step.source, self.next_session.origin, true));
        self.ledger.revived.insert((table, key.clone()));
        for mut other in self.ledger.waiting.take(table, &key) {
            other.has_rival = true;
            self.ledger.waiting.push(table, key.clone(), other);
        }
        let marker = Step { birth: step.birth, ..Step::new(Action::Update, Vec::new(), step.source) };
        self.ledger.markers.push((table, key.clone(), marker));
        self.ledger.waiting.push(table, key, Step { action: Action::Update, wait: None, ..step });
    }
}

/// The rows that are `needed`, their parents, and the children that were deleted along with any of them.
fn revival(doomed: &[Planned], dependencies: &Dependencies, mut needed: Vec<usize>) -> HashSet<usize> {
    let along = dependencies.iter().filter(|(parent, child)| doomed[*parent].step.source == doomed[*child].step.source);
    let brings_back = dependencies.iter().map(|(parent, child)| (*child, *parent)).chain(along.copied());
    let brings_back = brings_back.filter(|_| !needed.is_empty()).into_group_map();
    let mut revived = HashSet::new();
    while let Some(row) = needed.pop() {
        if revived.insert(row) {
            needed.extend(brings_back.get(&row).into_iter().flatten());
        }
    }
    revived
}
