//! Takes one table's journal back.
//!
//! A crash frees the locks, so the program may have edited, packed or altered the table since. Records are therefore found
//! by key and fields by name, and only the fields that still have what hubcap wrote are taken back.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use hubcap_dbf::{Access, Folder, Index, Table};
use hubcap_model::{Key, counter};

use super::journal::{Change, Subject};

/// A locked table, and all that is to be written to it. No record is touched before all are known to fit the index.
pub struct Rollback {
    table: Table,
    index: Option<Index>,
    records: Vec<(u32, Vec<u8>)>,
    appended: HashSet<u32>,
    /// The records whose index entries may be out of date.
    numbers: HashSet<u32>,
}

/// The table as it is now, in the journal's terms.
struct Scene<'a> {
    table: &'a Table,
    subject: &'a Subject,
    /// Where each of the journal's fields is, unless it has been dropped.
    fields: Vec<Option<usize>>,
    /// Every record has been written, so a counter that differs has the program's change on top of hubcap's.
    is_written: bool,
}

impl Rollback {
    pub fn plan(folder: &Folder<'_>, subject: &Subject, changes: &[Change], is_written: bool) -> Result<Self> {
        let table = folder.open(&subject.table, Access::Write)?;
        let index = Index::open(folder, &table)?;
        let fields = subject.names.iter().map(|name| table.field_named(name)).collect();
        let scene = Scene { table: &table, subject, fields, is_written };
        let found = scene.find(changes)?;
        let ours: HashSet<_> = found.iter().map(|(number, _)| *number).collect();
        let reused = scene.reused_keys(changes, &ours)?;
        let is_taken = |record: &[u8]| {
            let Some(index) = &index else { return Ok(false) };
            let mut holders = Vec::new();
            for (tag, key) in index.unique_keys(&table, record)? {
                holders.extend(index.find(tag, &key)?);
            }
            anyhow::Ok(holders.iter().any(|number| !ours.contains(number)))
        };
        let mut records = Vec::new();
        for &(number, change) in &found {
            let now = table.record(number)?;
            let mut record = scene.undone(change, now.clone(), false);
            // The program has used a key or a unique value that hubcap's write had freed, or had yet to index.
            if is_taken(&record)? || reused.contains(&change.key) {
                record = scene.undone(change, now, true);
                if change.was_deleted.is_none() && scene.is_untouched(change, &record) {
                    record = table.blank_record();
                    Table::set_deleted(&mut record, true);
                }
            }
            records.push((number, record));
        }
        let appended = found.iter().filter(|(_, change)| change.was_deleted.is_none()).map(|(number, _)| *number);
        let (appended, numbers) =
            (appended.collect(), changes.iter().map(|change| change.number).chain(ours).collect());
        Ok(Self { table, index, records, appended, numbers })
    }

    pub fn carry_out(self) -> Result<()> {
        let Self { mut table, mut index, records, appended, numbers } = self;
        table.sync_memos()?;
        records.iter().try_for_each(|(number, record)| table.write_record(*number, record))?;
        let mut count = table.count();
        while appended.contains(&count) && Table::is_deleted(&table.record(count)?) {
            count -= 1;
        }
        table.finish(count)?;
        table.sync()?;
        index.as_mut().map_or(Ok(()), |index| index.refresh(&table, &numbers))
    }
}

impl Scene<'_> {
    fn key(&self, record: &[u8]) -> Option<Key> {
        self.subject.key.iter().map(|at| self.table.value(record, self.fields[*at]?).ok()).collect()
    }

    /// The changes whose records are still there, each with its number now.
    fn find<'c>(&self, changes: &'c [Change]) -> Result<Vec<(u32, &'c Change)>> {
        let (mut found, mut astray) = (Vec::new(), HashMap::new());
        for change in changes {
            let record = (change.number <= self.table.count()).then(|| self.table.record(change.number)).transpose()?;
            if record.and_then(|record| self.key(&record)).as_ref() == Some(&change.key) {
                found.push((change.number, change));
            } else {
                astray.insert(&change.key, change);
            }
        }
        if !astray.is_empty() {
            let taken: HashSet<_> = found.iter().map(|(number, _)| *number).collect();
            self.table.for_each(|number, record| {
                let is_free = !Table::is_deleted(record) && !taken.contains(&number);
                // A PACK moves a record only towards the start, and a sort anywhere. But unless ours is known to have been
                // written, one that is further on may be the program's own.
                let is_it = |change: &&Change| {
                    is_free && (self.is_written || number < change.number) && !Table::is_deleted(&change.record)
                };
                let change = self.key(record).and_then(|key| astray.get(&key).copied()).filter(is_it);
                found.extend(change.map(|change| (number, change)));
                Ok(())
            })?;
        }
        Ok(found)
    }

    /// The keys of records that hubcap has deleted, and that a record other than `ours` has now.
    fn reused_keys(&self, changes: &[Change], ours: &HashSet<u32>) -> Result<HashSet<Key>> {
        let deleted = changes.iter().filter(|change| Table::is_deleted(&change.record));
        let (deleted, mut reused) = (deleted.map(|change| &change.key).collect::<HashSet<_>>(), HashSet::new());
        if !deleted.is_empty() {
            self.table.for_each(|number, record| {
                let is_theirs = !Table::is_deleted(record) && !ours.contains(&number);
                reused.extend(self.key(record).filter(|key| is_theirs && deleted.contains(key)));
                Ok(())
            })?;
        }
        Ok(reused)
    }

    fn is_untouched(&self, change: &Change, record: &[u8]) -> bool {
        change.cells.iter().all(|(at, _, after)| {
            let now = self.fields[*at].and_then(|field| Some((field, self.table.value(record, field).ok()?)));
            now.is_none_or(|(field, now)| self.table.fields()[field].already_holds(&now, after, self.table.page()))
        })
    }

    /// `record` less `change`. A new row that the program has edited stays, as the program's own.
    fn undone(&self, change: &Change, mut record: Vec<u8>, only_counters: bool) -> Vec<u8> {
        let (table, was_live) = (self.table, change.was_deleted == Some(false));
        if !was_live && !self.is_untouched(change, &record) {
            return record;
        }
        for (at, before, after) in change.cells.iter().filter(|_| change.was_deleted.is_some()) {
            let Some((field, Ok(now))) = self.fields[*at].map(|field| (field, table.value(&record, field))) else {
                continue;
            };
            let is_counter = self.subject.counters.contains(at);
            let value = match table.fields()[field].already_holds(&now, after, table.page()) {
                _ if only_counters && !is_counter => continue,
                true => before.clone(),
                false if is_counter && self.is_written => counter::subtract(&now, &counter::subtract(after, before)),
                false => continue,
            };
            // What no longer fits stays as it is.
            let _ = table.set_value(&mut record, field, &value, false);
        }
        if !was_live || (!only_counters && Table::is_deleted(&record) == Table::is_deleted(&change.record)) {
            Table::set_deleted(&mut record, !was_live);
        }
        record
    }
}
