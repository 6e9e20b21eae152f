//! Folds log entries to one trail per key, in key order and in bounded memory.

use std::fs::File;
use std::io::{BufReader, BufWriter, Seek};

use anyhow::{Context, Result};
use hubcap_model::Key;
use indexmap::IndexMap;
use indexmap::map::Entry::{Occupied, Vacant};
use itertools::Itertools;

use crate::{Trail, codec};

type Entry = (Key, Trail);

pub struct TrailSorter {
    entries: IndexMap<Key, Trail, foldhash::fast::RandomState>,
    capacity: usize,
    /// Sorted runs in unnamed temporary files, oldest first, each with its length.
    runs: Vec<(usize, File)>,
}

impl Default for TrailSorter {
    fn default() -> Self {
        // Just what a hash table of 2^18 buckets holds.
        Self::with_capacity(7 << 15)
    }
}

impl TrailSorter {
    fn with_capacity(capacity: usize) -> Self {
        Self { entries: IndexMap::default(), capacity, runs: Vec::new() }
    }

    /// Entries of one key must come in the order in which they were logged.
    pub fn push(&mut self, key: Key, trail: Trail) -> Result<()> {
        match self.entries.entry(key) {
            Occupied(known) => known.into_mut().extend(trail),
            Vacant(new) => _ = new.insert(trail),
        }
        if self.entries.len() >= self.capacity {
            self.spill().context("cannot write a temporary file; free some space or set TMPDIR")?;
        }
        Ok(())
    }

    fn take_sorted(&mut self) -> impl Iterator<Item = Entry> + use<> {
        std::mem::take(&mut self.entries).sorted_unstable_by(|a, _, b, _| a.cmp(b))
    }

    fn spill(&mut self) -> Result<()> {
        let (mut out, length) = (BufWriter::new(tempfile::tempfile()?), self.entries.len());
        self.take_sorted().try_for_each(|entry| codec::write_to(&entry, &mut out))?;
        let mut file = out.into_inner()?;
        file.rewind()?;
        self.runs.push((length, file));
        Ok(())
    }

    #[expect(clippy::result_large_err, reason = "`coalesce` hands two entries back as its `Err`")]
    pub fn finish(mut self) -> Box<dyn Iterator<Item = Result<Entry>>> {
        let newest = Box::new(self.take_sorted().map(Ok));
        if self.runs.is_empty() {
            return newest;
        }
        let spilled = self.runs.into_iter().map(|(length, file)| -> Box<dyn Iterator<Item = Result<Entry>>> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Op;

    #[test]
    fn spilled_runs_keep_each_keys_order() {
        let mut sorter = TrailSorter::with_capacity(8);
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
