//! One tag's tree. It is never changed in place: a new one is written into pages that nothing uses, and the tag is
//! then pointed at it, so a crash leaves an index that is at worst out of date.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::page::{self, Entry, KeyShape, Leaf, PAGE};
use crate::disk::Disk;
use crate::memo::LARGEST_FILE;

#[derive(Clone, Copy)]
pub struct Tree {
    pub root: u32,
    pub shape: KeyShape,
}

impl Tree {
    /// Gives the entries in order: all, or those with the key `only`. Returns the pages that it has read.
    pub fn walk(
        &self,
        disk: &Disk,
        only: Option<&[u8]>,
        sink: &mut dyn FnMut(&[u8], u32) -> Result<()>,
    ) -> Result<HashSet<u32>> {
        let (mut stack, mut read) = (vec![self.root], HashSet::new());
        while let Some(offset) = stack.pop() {
            ensure!(read.insert(offset) && (offset as usize).is_multiple_of(PAGE), "its pages do not form a tree");
            let page = disk.read(offset.into(), PAGE)?;
            if page::is_leaf(&page) {
                page::read_leaf(&page, self.shape, &mut |key, number| {
                    if only.is_none_or(|only| only == key) { sink(key, number) } else { Ok(()) }
                })?;
                continue;
            }
            let start = stack.len();
            for (last, child) in page::children(&page, self.shape)? {
                stack.extend(only.is_none_or(|only| only <= last).then_some(child));
                if only.is_some_and(|only| only < last) {
                    break;
                }
            }
            stack[start..].reverse();
        }
        Ok(read)
    }
}

/// Hands out and writes the pages that are not `used`.
pub struct Spare<'a> {
    disk: &'a Disk,
    used: HashSet<u32>,
    next: u32,
    /// Pages in a row that are yet to be written, and where they go.
    run: (u32, Vec<u8>),
}

impl<'a> Spare<'a> {
    pub fn new(disk: &'a Disk, used: HashSet<u32>) -> Self {
        Self { disk, used, next: 0, run: Default::default() }
    }

    fn take(&mut self) -> Result<u32> {
        while !self.used.insert(self.next) {
            self.next += u32::try_from(PAGE)?;
        }
        ensure!(u64::from(self.next) < LARGEST_FILE, "{} would pass 2 GB; REINDEX the table", self.disk.name);
        Ok(self.next)
    }

    fn write(&mut self, offset: u32, page: &[u8]) -> Result<()> {
        if offset as usize != self.run.0 as usize + self.run.1.len() || self.run.1.len() >= 1 << 20 {
            self.flush()?;
            self.run.0 = offset;
        }
        self.run.1.extend_from_slice(page);
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        self.disk.write(self.run.0.into(), &std::mem::take(&mut self.run.1))
    }
}

/// Takes entries in order.
pub struct Builder<'a, 'd> {
    spare: &'a mut Spare<'d>,
    shape: KeyShape,
    highest: u32,
    leaf: Leaf,
    offset: u32,
    /// The last entry and the offset of each page that is written on this level.
    level: Vec<(Entry, u32)>,
}

impl<'a, 'd> Builder<'a, 'd> {
    pub fn new(spare: &'a mut Spare<'d>, shape: KeyShape, highest: u32) -> Result<Self> {
        Ok(Self { offset: spare.take()?, spare, shape, highest, leaf: Leaf::new(shape, highest)?, level: Vec::new() })
    }

    pub fn push(&mut self, key: &[u8], number: u32) -> Result<()> {
        while !self.leaf.push(key, number) {
            self.end_leaf(true)?;
        }
        Ok(())
    }

    fn end_leaf(&mut self, has_next: bool) -> Result<()> {
        let leaf = std::mem::replace(&mut self.leaf, Leaf::new(self.shape, self.highest)?);
        self.place(leaf.last.clone(), leaf.into_page()?, has_next)
    }

    fn place(&mut self, last: Entry, mut page: Vec<u8>, has_next: bool) -> Result<()> {
        let next = has_next.then(|| self.spare.take()).transpose()?;
        page::link(&mut page, self.level.last().map(|(_, left)| *left), next);
        self.spare.write(self.offset, &page)?;
        self.level.push((last, self.offset));
        self.offset = next.unwrap_or(self.offset);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Tree> {
        self.end_leaf(false)?;
        while self.level.len() > 1 {
            let below = std::mem::take(&mut self.level);
            let mut branches = below.chunks(page::children_per_branch(self.shape));
            self.offset = self.spare.take()?;
            while let Some(children @ [.., (last, _)]) = branches.next() {
                self.place(last.clone(), page::branch(children)?, branches.len() > 0)?;
            }
        }
        Ok(Tree { root: self.offset, shape: self.shape })
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::disk::u32_at;

    #[test]
    fn a_tree_gives_back_its_entries_whatever_their_shape() {
        let mut random = StdRng::seed_from_u64(1);
        for (length, count, highest) in
            [(1, 0, 0), (1, 900, 900), (4, 5000, 70_000), (30, 2000, 1 << 30), (240, 300, 300)]
        {
            let file = tempfile::NamedTempFile::new().unwrap();
            let (disk, shape) = (Disk::open(file.path(), true).unwrap(), KeyShape { length, pad: b' ' });
            let mut entry = |_| {
                let mut key =
                    (0..random.random_range(0..=length)).map(|_| b"\0 ab"[random.random_range(0..4)]).collect_vec();
                key.resize(length, b' ');
                (key, random.random_range(1..=highest))
            };
            let entries = (0..count).map(&mut entry).sorted().collect_vec();
            let taken = HashSet::from([0, 512, 2048]);
            let mut spare = Spare::new(&disk, taken.clone());
            let mut builder = Builder::new(&mut spare, shape, highest).unwrap();
            entries.iter().for_each(|(key, number)| builder.push(key, *number).unwrap());
            let tree = builder.finish().unwrap();
            spare.flush().unwrap();
            let (mut linked, mut left, mut offset) = (0, u32::MAX, tree.root);
            while offset != u32::MAX {
                let page = disk.read(offset.into(), PAGE).unwrap();
                assert_eq!((u32_at(&page, 4), page[0] & 1 == 1), (left, offset == tree.root));
                if page::is_leaf(&page) {
                    (linked, left, offset) = (linked + usize::from(page[2]), offset, u32_at(&page, 8));
                } else {
                    offset = page::children(&page, shape).unwrap().next().unwrap().1;
                }
            }
            assert_eq!(linked, count, "FoxPro goes from leaf to leaf by their links");
            for only in entries.iter().step_by(97).map(|(key, _)| Some(key.as_slice())).chain([None]) {
                let mut found = Vec::new();
                let pages = tree.walk(&disk, only, &mut |key, number| {
                    found.push((key.to_vec(), number));
                    Ok(())
                });
                assert!(pages.unwrap().is_disjoint(&taken));
                assert!(found.iter().eq(entries.iter().filter(|(key, _)| only.is_none_or(|only| only == key))));
            }
        }
    }
}
