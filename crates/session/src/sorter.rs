//! Folds entries to one per key, in key order and in bounded memory.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{BufReader, BufWriter, Seek};

use anyhow::{Context, Result};
use hubcap_model::Key;
use indexmap::IndexMap;
use indexmap::map::Entry::{Occupied, Vacant};
use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Trail, codec};

/// What a sorter keeps for each key.
pub trait Fold: Serialize + DeserializeOwned + 'static {
    /// Adds what came later for the same key.
    fn extend(&mut self, _later: Self) {}
}

impl Fold for Trail {
    fn extend(&mut self, later: Self) {
        Trail::extend(self, later);
    }
}

impl Fold for () {}

impl Fold for u64 {}

type Entry<T> = (Key, T);

/// Entries go to a temporary file once they take about this much memory.
const BUDGET: usize = 20 << 20;

pub struct Sorter<T> {
    /// Entries whose key was above all before them, which need no hashing and no sorting. They are older than `others`.
    ascending: Vec<Entry<T>>,
    others: IndexMap<Key, T, foldhash::fast::RandomState>,
    bytes: usize,
    budget: usize,
    /// Sorted runs in unnamed temporary files, oldest first, each with its length.
    runs: Vec<(usize, File)>,
}

impl<T: Fold> Default for Sorter<T> {
    fn default() -> Self {
        Self::with_budget(BUDGET)
    }
}

impl<T: Fold> Sorter<T> {
    fn with_budget(budget: usize) -> Self {
        // Memory that is never touched costs nothing, whereas growing would touch it twice.
        let ascending = Vec::with_capacity(budget / size_of::<Entry<T>>() + 1);
        Self { ascending, others: IndexMap::default(), bytes: 0, budget, runs: Vec::new() }
    }

    /// Entries of one key must come in the order in which they were logged.
    pub fn push(&mut self, key: Key, entry: T) -> Result<()> {
        let on_heap =
            if key.as_int().is_some() { 0 } else { key.iter().map(|value| value.size() + size_of_val(value)).sum() };
        match self.ascending.last_mut().map(|last| (key.cmp(&last.0), last)) {
            None | Some((Ordering::Greater, _)) => {
                self.bytes += size_of::<Entry<T>>() + on_heap;
                self.ascending.push((key, entry));
            }
            Some((Ordering::Equal, last)) => last.1.extend(entry),
            Some((Ordering::Less, _)) => match self.others.entry(key) {
                Occupied(known) => known.into_mut().extend(entry),
                Vacant(new) => {
                    self.bytes += 2 * size_of::<Entry<T>>() + on_heap;
                    new.insert(entry);
                }
            },
        }
        if self.bytes >= self.budget {
            self.spill().context("cannot write a temporary file; free some space or set TMPDIR")?;
        }
        Ok(())
    }

    /// There are fewer where a key is in several runs.
    pub fn most_keys(&self) -> usize {
        self.ascending.len() + self.others.len() + self.runs.iter().map(|(length, _)| length).sum::<usize>()
    }

    fn spill(&mut self) -> Result<()> {
        let (mut out, mut length) = (BufWriter::with_capacity(1 << 16, tempfile::tempfile()?), 0);
        self.others.sort_unstable_keys();
        for entry in fold(self.ascending.drain(..), self.others.drain(..)) {
            codec::write_to(&entry, &mut out)?;
            length += 1;
        }
        let mut file = out.into_inner()?;
        file.rewind()?;
        self.runs.push((length, file));
        self.bytes = 0;
        Ok(())
    }

    pub fn finish(mut self) -> Box<dyn Iterator<Item = Result<Entry<T>>>> {
        self.others.sort_unstable_keys();
        let newest = Box::new(fold(self.ascending, self.others).map(Ok));
        if self.runs.is_empty() {
            return newest;
        }
        let spilled = self.runs.into_iter().map(|(length, file)| -> Box<dyn Iterator<Item = Result<Entry<T>>>> {
            let mut file = BufReader::new(file);
            Box::new((0..length).map(move |_| codec::read_from(&mut file)))
        });
        let runs = spilled.chain([newest as Box<_>]).enumerate().map(|(age, run)| run.map(move |entry| (age, entry)));
        let merged = runs.kmerge_by(|a, b| match (&a.1, &b.1) {
            (Ok(first), Ok(second)) => (&first.0, a.0) < (&second.0, b.0),
            (first, _) => first.is_err(),
        });
        Box::new(merged.map(|(_, entry)| entry).coalesce(|first, second| match (first, second) {
            (Ok(mut first), Ok(second)) if first.0 == second.0 => {
                first.1.extend(second.1);
                Ok(Ok(first))
            }
            apart => Err(apart),
        }))
    }
}

/// Merges two runs that are each in key order.
fn fold<T: Fold>(
    older: impl IntoIterator<Item = Entry<T>>,
    newer: impl IntoIterator<Item = Entry<T>>,
) -> impl Iterator<Item = Entry<T>> {
    older.into_iter().merge_join_by(newer, |a, b| a.0.cmp(&b.0)).map(|found| {
        found.reduce(|(key, mut entry), (_, later)| {
            entry.extend(later);
            (key, entry)
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Op;

    #[test]
    fn each_keys_order_is_kept_in_memory_and_across_files() {
        [1000, 20_000, BUDGET].into_iter().for_each(keeps_each_keys_order);
    }

    fn keeps_each_keys_order(budget: usize) {
        let mut sorter = Sorter::with_budget(budget);
        for round in 0..2 {
            for key in (0..100).map(|at| at * 37 % 100) {
                let entry = if key % 2 == round { Trail::present } else { Trail::inserted };
                sorter.push(key.into(), entry(1)).unwrap();
            }
        }
        let folded: Vec<_> = sorter.finish().map_ok(|(key, trail)| (key, trail.net_op(true))).try_collect().unwrap();
        let expected = (0..100).map(|key| (key.into(), Some(if key % 2 == 0 { Op::Replace } else { Op::Insert })));
        assert_eq!(folded, expected.collect_vec());
    }
}
