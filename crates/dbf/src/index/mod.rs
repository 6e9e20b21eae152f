//! A table's structural .cdx index: a tree of tag names, each leading to a tag's header and its own tree.

mod expression;
mod page;
mod tree;

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::disk::{Disk, array, u16_at, u32_at, up_to_nul};
use crate::table::TOP_LOCK;
use crate::{Access, FieldType, Folder, Table};
use expression::Expression;
use page::{Entry, KeyShape, PAGE};
use tree::{Builder, Spare, Tree};

const CANDIDATE: u8 = 0x04;
const HAS_CONDITION: u8 = 0x08;
const COMPACT_AND_COMPOUND: u8 = 0x60;
const LONGEST_KEY: usize = 240;
/// Where a key can be NULL, all others begin with this.
const NOT_NULL: u8 = 0x80;

pub struct Index {
    disk: Disk,
    directory: Tree,
    tags: Vec<Tag>,
}

struct Tag {
    name: String,
    /// Where its header is.
    offset: u32,
    tree: Tree,
    is_candidate: bool,
    /// Or why it cannot be kept right.
    rule: Result<Rule, String>,
    /// The proof has met a NULL key.
    has_null: bool,
}

/// How a record's key comes about.
struct Rule {
    key: Expression,
    condition: Option<Expression>,
    /// Those of the key's fields that can be NULL.
    nullable: Vec<usize>,
}

impl Rule {
    fn read(header: &[u8], table: &Table) -> Result<Self> {
        let (options, collation) = (header[14], up_to_nul(&header[494..502]));
        ensure!(options & !(CANDIDATE | HAS_CONDITION) == COMPACT_AND_COMPOUND, "is UNIQUE or BINARY");
        ensure!(matches!(collation, b"" | b"MACHINE"), "has the collation {}", collation.escape_ascii());
        let mut sources = header[PAGE..].split(|byte| *byte == 0).map(<[u8]>::trim_ascii);
        let unknown =
            |source: &[u8]| format!("has the expression {}, which hubcap cannot compute", source.escape_ascii());
        let source = sources.next().unwrap_or_default();
        let key = Expression::parse(source, table).with_context(|| unknown(source))?;
        let condition = sources.next().filter(|_| options & HAS_CONDITION != 0).map(|source| {
            Expression::parse(source, table).filter(|parsed| parsed.is_logical(table)).with_context(|| unknown(source))
        });
        let nullable = key.fields().into_iter().filter(|at| table.fields()[*at].null_bit.is_some()).collect();
        Ok(Self { key, condition: condition.transpose()?, nullable })
    }

    fn is_null(&self, table: &Table, record: &[u8]) -> bool {
        self.nullable.iter().any(|at| table.fields()[*at].cell(record).is_none())
    }
}

impl Tag {
    fn rule(&self) -> Result<&Rule> {
        self.rule.as_ref().map_err(|why| anyhow::anyhow!("its index tag {} {why}", self.name))
    }

    /// `None` if the record is not in this tag.
    fn key(&self, table: &Table, record: &[u8]) -> Result<Option<Vec<u8>>> {
        let (rule, KeyShape { length, pad }) = (self.rule()?, self.tree.shape);
        if let Some(condition) = &rule.condition
            && (condition.fields().iter().any(|at| table.fields()[*at].cell(record).is_none())
                || condition.evaluate(table, record)? != b"T")
        {
            return Ok(None);
        } else if rule.is_null(table, record) {
            return Ok(Some(vec![0; length]));
        }
        let mut key = rule.key.evaluate(table, record).with_context(|| format!("index tag {}", self.name))?;
        if !rule.nullable.is_empty() {
            key.insert(0, NOT_NULL);
        }
        ensure!(
            key.len() == length || pad == b' ',
            "its index tag {} has keys of a length that hubcap does not know",
            self.name
        );
        key.resize(length, pad);
        Ok(Some(key))
    }
}

impl Index {
    /// `None` if the table has no index. Fails if it has one that could not be kept right. Locks as `table` is locked.
    pub fn open(folder: &Folder<'_>, table: &Table) -> Result<Option<Self>> {
        let to_write = table.access == Access::Write;
        let Some(path) = folder.find(&table.name, "cdx")? else { return Ok(None) };
        let disk = folder.patience.retry(|| {
            let mut disk = Disk::open(path, to_write)?;
            if table.access == Access::Look { Ok(()) } else { disk.lock(TOP_LOCK..=TOP_LOCK, to_write) }.map(|()| disk)
        })?;
        let tree_at = |header: &[u8], pad| {
            let shape = KeyShape { length: u16_at(header, 12), pad };
            ensure!((1..=LONGEST_KEY).contains(&shape.length), "{} is damaged; REINDEX the table", disk.name);
            Ok(Tree { root: u32_at(header, 0), shape })
        };
        let (directory, mut tags) = (tree_at(&disk.read(0, PAGE)?, b' ')?, Vec::new());
        let listed = directory.walk(&disk, None, &mut |name, offset| {
            let header = disk.read(offset.into(), 2 * PAGE)?;
            let rule = Rule::read(&header, table).map_err(|why| why.to_string());
            let is_text = rule.as_ref().is_ok_and(|rule| rule.key.is_text(table));
            tags.push(Tag {
                name: String::from_utf8_lossy(up_to_nul(name)).trim().to_lowercase(),
                offset,
                tree: tree_at(&header, if is_text { b' ' } else { 0 })?,
                is_candidate: header[14] & CANDIDATE != 0,
                rule,
                has_null: false,
            });
            Ok(())
        });
        listed.with_context(|| disk.name.clone())?;
        Ok(Some(Self { disk, directory, tags }))
    }

    /// As [`Index::open`], and fails unless every index of the table is in this one, with the keys that hubcap computes.
    pub fn open_proven(folder: &Folder<'_>, table: &Table) -> Result<Option<Self>> {
        for extension in ["mdx", "ndx", "idx", "ntx", "nsx"] {
            ensure!(folder.find(&table.name, extension)?.is_none(), "hubcap cannot keep its .{extension} index right");
        }
        let mut index = Self::open(folder, table)?;
        ensure!(index.is_some() || !table.header.has_index, "its header calls for an index file, which is missing");
        index.as_mut().map_or(Ok(()), |index| index.prove(table)).map(|()| index)
    }

    /// The fields of the container's primary key, or else of the first candidate tag that covers every live record.
    pub fn key_fields(&self, table: &Table) -> Option<Vec<usize>> {
        let primary = table.description.as_ref().and_then(|description| description.primary_tag.as_ref());
        let is_primary = |tag: &Tag| primary.is_some_and(|name| name.eq_ignore_ascii_case(&tag.name));
        let tags = self.tags.iter().filter(|tag| tag.is_candidate).sorted_by_key(|tag| (!is_primary(tag), tag.offset));
        let live = Expression::Not(Expression::Deleted.into());
        let mut rules = tags.filter_map(|tag| tag.rule.as_ref().ok());
        let rule = rules.find(|rule| rule.condition.as_ref().is_none_or(|condition| *condition == live))?;
        Some(rule.key.fields().into_iter().unique().collect_vec()).filter(|fields| !fields.is_empty())
    }

    /// Sums of hashes compare the two sets of entries without sorting either.
    fn prove(&mut self, table: &Table) -> Result<()> {
        self.tags.iter().try_for_each(|tag| tag.key(table, &table.blank_record()).map(|_| ()))?;
        let mut sums = vec![0_u64; self.tags.len()];
        table.for_each(|number, record| {
            for (tag, sum) in self.tags.iter_mut().zip(&mut sums) {
                let Some(key) = tag.key(table, record).with_context(|| format!("record {number}"))? else { continue };
                *sum = sum.wrapping_add(xxh3_64_with_seed(&key, number.into()));
                tag.has_null |= tag.rule()?.is_null(table, record);
            }
            Ok(())
        })?;
        for (tag, mut sum) in self.tags.iter().zip(sums) {
            let (mut last, mut is_sorted, mut has_value) = (Entry::default(), true, false);
            let walked = tag.tree.walk(&self.disk, None, &mut |key, number| {
                sum = sum.wrapping_sub(xxh3_64_with_seed(key, number.into()));
                is_sorted &= (last.0.as_slice(), last.1) < (key, number);
                has_value |= key.iter().any(|byte| !matches!(*byte, 0 | NOT_NULL));
                key.clone_into(&mut last.0);
                last.1 = number;
                Ok(())
            });
            ensure!(
                walked.is_ok() && sum == 0 && is_sorted,
                "its index tag {} does not have the keys that hubcap computes; if it is out of date, REINDEX",
                tag.name
            );
            let is_undocumented = matches!(tag.rule()?.key, Expression::Field(at) if matches!(table.fields()[at].field_type, FieldType::Currency | FieldType::DateTime));
            ensure!(has_value || !is_undocumented, "its index tag {} has no key yet to show its format", tag.name);
        }
        Ok(())
    }

    /// Fails if `record` could not be indexed. Returns its keys that must be unique, each with its tag's number.
    pub fn admit(&self, table: &Table, record: &[u8]) -> Result<Vec<(usize, Vec<u8>)>> {
        for tag in self.tags.iter().filter(|tag| tag.is_candidate || !tag.has_null) {
            ensure!(
                !tag.rule()?.is_null(table, record) || tag.key(table, record)?.is_none(),
                "index tag {} has no NULL key yet, and hubcap writes only keys whose format it has seen",
                tag.name
            );
        }
        self.unique_keys(table, record)
    }

    /// As [`Index::admit`], for a record whose keys the index has had before.
    pub fn unique_keys(&self, table: &Table, record: &[u8]) -> Result<Vec<(usize, Vec<u8>)>> {
        let mut unique = Vec::new();
        for (at, tag) in self.tags.iter().enumerate() {
            unique.extend(tag.key(table, record)?.filter(|_| tag.is_candidate).map(|key| (at, key)));
        }
        Ok(unique)
    }

    pub fn tag_name(&self, tag: usize) -> &str {
        &self.tags[tag].name
    }

    /// The records that have `key`.
    pub fn find(&self, tag: usize, key: &[u8]) -> Result<Vec<u32>> {
        let mut numbers = Vec::new();
        self.tags[tag].tree.walk(&self.disk, Some(key), &mut |_, number| {
            numbers.push(number);
            Ok(())
        })?;
        Ok(numbers)
    }

    /// Gives the records `changed` the entries that they call for now, whatever they had.
    pub fn refresh(&mut self, table: &Table, changed: &HashSet<u32>) -> Result<()> {
        let mut wanted = vec![Vec::<Entry>::new(); self.tags.len()];
        for &number in changed.iter().filter(|number| **number <= table.count()).sorted() {
            let record = table.record(number)?;
            for (tag, entries) in self.tags.iter().zip(&mut wanted) {
                entries.extend(tag.key(table, &record)?.map(|key| (key, number)));
            }
        }
        let (disk, mut outdated) = (&self.disk, Vec::new());
        let mut used = self.directory.walk(disk, None, &mut |_, _| Ok(()))?;
        let page = u32::try_from(PAGE)?;
        used.extend(self.tags.iter().map(|tag| tag.offset).chain([0]).flat_map(|header| [header, header + page]));
        for (tag, mut wanted) in self.tags.iter_mut().zip(wanted) {
            wanted.sort_unstable();
            let (mut expected, mut is_current) = (wanted.iter(), true);
            used.extend(tag.tree.walk(disk, None, &mut |key, number| {
                is_current &= !changed.contains(&number)
                    || expected.next().is_some_and(|entry| entry.0 == key && entry.1 == number);
                Ok(())
            })?);
            if !is_current || expected.next().is_some() {
                outdated.push((tag, wanted));
            }
        }
        if outdated.is_empty() {
            return Ok(());
        }
        // The list of free pages is given up, since they are about to be used.
        disk.write(4, &[0; 4])?;
        let mut spare = Spare::new(disk, used);
        for (tag, wanted) in &mut outdated {
            let (mut builder, mut wanted) =
                (Builder::new(&mut spare, tag.tree.shape, table.count())?, wanted.iter().peekable());
            tag.tree.walk(disk, None, &mut |key, number| {
                while let Some((key, number)) = wanted.next_if(|entry| (entry.0.as_slice(), entry.1) < (key, number)) {
                    builder.push(key, *number)?;
                }
                if changed.contains(&number) { Ok(()) } else { builder.push(key, number) }
            })?;
            wanted.try_for_each(|(key, number)| builder.push(key, *number))?;
            tag.tree = builder.finish()?;
        }
        spare.flush()?;
        disk.sync()?;
        outdated.iter().try_for_each(|(tag, _)| disk.write(tag.offset.into(), &tag.tree.root.to_le_bytes()))?;
        // Programs drop the pages that they have cached when this count changes.
        disk.write(8, &u32::from_be_bytes(array(&disk.read(8, 4)?, 0)).wrapping_add(1).to_be_bytes())?;
        disk.sync()
    }
}
