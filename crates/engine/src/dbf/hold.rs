//! A table that is locked for writing. Each row is tried against its record as it is written to the mirror, where a
//! refusal can still hold it. The files are written once, at the end of the transaction.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use hubcap_dbf::{self as dbf, Index};
use hubcap_model::{Key, Value};

use super::SQL;
use super::journal::{Change, Journal, Subject};
use super::source::{Source, key_at, place_of};
use crate::{Database, DbError, ErrorKind, Row, Verb, Write};

pub struct Hold {
    pub source: Source,
    pub index: Option<Index>,
    /// By field.
    pub counters: Vec<usize>,
    /// At least as many as the transaction appends.
    pub inserts: u32,
}

/// A row of `rpl_dirty`.
struct Dirty {
    id: Value,
    number: Option<u32>,
}

fn number_in(value: &Value) -> Option<u32> {
    value.as_int().and_then(|number| number.try_into().ok())
}

fn refused(error: &anyhow::Error) -> anyhow::Error {
    DbError::new(ErrorKind::Refused, format!("{error:#}")).into()
}

impl Hold {
    pub fn write(&mut self, mirror: &mut dyn Database, write: &Write<'_>) -> Result<usize> {
        let mut written = 0;
        for (at, values) in write.rows().enumerate() {
            let result = mirror
                .write(&[Write { values, ..*write }])
                .and_then(|count| if count > 0 { self.mark(mirror, write, values) } else { Ok(()) }.map(|()| count));
            written += result.map_err(|error| match error.downcast::<DbError>() {
                Ok(error) => DbError { row: Some(at), ..error }.into(),
                Err(error) => error,
            })?;
        }
        Ok(written)
    }

    fn query(&self, mirror: &mut dyn Database, name: &str, values: &[Value]) -> Result<Option<Row>> {
        Ok(mirror.query(SQL.get(name), &[std::slice::from_ref(&self.source.id), values].concat())?.pop())
    }

    fn is_dirty(&self, mirror: &mut dyn Database, number: u32) -> Result<bool> {
        Ok(self.query(mirror, "is_dirty", &[number.into()])?.is_some())
    }

    /// The number of the record that had `place` at the scan, if it is not spoken for.
    fn record_at(&self, mirror: &mut dyn Database, place: &Value) -> Result<Option<u32>> {
        let Some(known) = self.query(mirror, "record", std::slice::from_ref(place))? else { return Ok(None) };
        let flawed =
            || DbError::new(ErrorKind::Refused, "its record here cannot be read, or shares its key with another");
        let number = number_in(&known[0]).filter(|_| !known[1].is_null()).ok_or_else(flawed)?;
        Ok((!self.is_dirty(mirror, number)?).then_some(number))
    }

    fn dirty(&self, mirror: &mut dyn Database, place: &Value) -> Result<Dirty> {
        if let Some(row) = self.query(mirror, "dirty_at", std::slice::from_ref(place))? {
            return Ok(Dirty { id: row[0].clone(), number: number_in(&row[1]) });
        }
        let number = self.record_at(mirror, place)?;
        let id = self.query(mirror, "add_dirty", &[place.clone(), number.into()])?.and_then(|mut row| row.pop());
        Ok(Dirty { id: id.unwrap_or_default(), number })
    }

    /// Notes the record of a row that has just been written, unless it cannot take the row.
    fn mark(&mut self, mirror: &mut dyn Database, write: &Write<'_>, values: &[&Value]) -> Result<()> {
        let (table, (old_key, cells)) = (&self.source.table, values.split_at(write.key.len()));
        let stored = |column: usize, value: &Value| {
            table.columns[column].fit(value).ok().flatten().unwrap_or_else(|| value.clone())
        };
        let old_key: Key = write.key.iter().zip(old_key).map(|(column, value)| stored(*column, value)).collect();
        let moved =
            |column: &usize| write.columns.iter().position(|set| set == column).map(|at| stored(*column, cells[at]));
        let key: Key = write
            .key
            .iter()
            .zip(old_key.iter())
            .map(|(column, old)| moved(column).unwrap_or_else(|| old.clone()))
            .collect();
        let (mut dirty, place) = (self.dirty(mirror, &place_of(&old_key))?, place_of(&key));
        let was_at = dirty.number;
        if key != old_key {
            self.record_at(mirror, &place)?;
            self.query(mirror, "vacate", std::slice::from_ref(&place))?;
        }
        mirror.query(SQL.get("release_claims"), std::slice::from_ref(&dirty.id))?;
        let row = if write.verb == Verb::Delete { None } else { self.source.mirrored_row(mirror, &key)? };
        if row.is_none() && dirty.number.is_none() {
            return Ok(());
        }
        self.inserts += u32::from(write.verb == Verb::Insert);
        let before = dirty.number.map(|number| self.source.file.record(number)).transpose()?;
        let tried = self.source.file.check_room(self.inserts).and_then(|()| {
            let record = self.compose(before, row.as_deref(), true)?;
            ensure!(row.is_none() || self.source.key(&record)? == key, "its key would not read as it was written");
            self.index.as_ref().map_or(Ok(Vec::new()), |index| index.admit(&self.source.file, &record))
        });
        for (tag, index_key) in tried.map_err(|error| refused(&error))? {
            self.claim(mirror, &mut dirty, &key, tag, index_key)?;
        }
        if key != old_key || dirty.number != was_at {
            mirror.query(SQL.get("move_dirty"), &[place, dirty.number.into(), dirty.id])?;
        }
        Ok(())
    }

    /// A deleted record keeps its unique keys until PACK, so a new row with its key takes that record over.
    fn claim(
        &self,
        mirror: &mut dyn Database,
        dirty: &mut Dirty,
        key: &Key,
        tag: usize,
        index_key: Vec<u8>,
    ) -> Result<()> {
        let index = self.index.as_ref().context("a tag has no index")?;
        let taken = |by: String| {
            DbError::new(
                ErrorKind::Unique,
                format!("its value in the unique index tag {} is taken by {by}", index.tag_name(tag)),
            )
        };
        for number in index.find(tag, &index_key)? {
            if dirty.number == Some(number) || self.is_dirty(mirror, number)? {
                continue;
            }
            let record = self.source.file.record(number)?;
            match (dbf::Table::is_deleted(&record), dirty.number) {
                (true, None) if self.source.key(&record).is_ok_and(|its| its == *key) => dirty.number = Some(number),
                (true, _) => bail!(taken(format!("the deleted record {number}; PACK the table"))),
                (false, _) => bail!(taken(format!("record {number}"))),
            }
        }
        let claim = [dirty.id.clone(), tag.into(), self.source.id.clone(), index_key.into()];
        ensure!(!mirror.query(SQL.get("claim"), &claim)?.is_empty(), taken("another row".to_owned()));
        Ok(())
    }

    /// The record for `row`, or the deleted one. Fields that stay as they are keep their bytes.
    fn compose(&self, before: Option<Vec<u8>>, row: Option<&[Value]>, trial: bool) -> Result<Vec<u8>> {
        let (source, is_new) = (&self.source, before.is_none());
        let mut record = before.unwrap_or_else(|| source.file.blank_record());
        dbf::Table::set_deleted(&mut record, row.is_none());
        for (column, value) in row.into_iter().flatten().enumerate() {
            if is_new
                || !source.value(&record, column).is_ok_and(|current| source.already_holds(column, &current, value))
            {
                source.file.set_value(&mut record, source.fields[column], value, trial)?;
            }
        }
        Ok(record)
    }

    /// Appends the new memos, puts the changes in the journal, and has `rpl_records` say what the records will be.
    pub fn prepare(&self, mirror: &mut dyn Database, journal: &mut Journal) -> Result<()> {
        let (source, keep) = (&self.source, SQL.get("keep_record"));
        let key = source.table.primary_key.iter().map(|column| source.fields[*column]).collect();
        let subject = Subject {
            table: source.table.name.clone(),
            names: source.file.fields().iter().map(|field| field.name().to_owned()).collect(),
            key,
            counters: self.counters.clone(),
        };
        let (mut is_first, mut highest) = (true, BTreeMap::new());
        let (mut count, mut after, mut kept) = (source.file.count(), Value::Int(0), Vec::new());
        loop {
            let page = mirror.query(SQL.get("dirty_after"), &[source.id.clone(), after])?;
            let Some(last) = page.last() else { break };
            after = last[0].clone();
            for dirty in &page {
                let (place, number) = (&dirty[1], number_in(&dirty[2]));
                let row = if place.is_null() { None } else { source.mirrored_row(mirror, &key_at(place)?)? };
                let before = number.map(|number| source.file.record(number)).transpose()?;
                if before.is_none() && row.is_none() {
                    continue;
                }
                if let Some(live) = before.as_ref().filter(|before| !dbf::Table::is_deleted(before)) {
                    self.query(mirror, "forget_record", &[place_of(&source.key(live)?)])?;
                }
                count += u32::from(number.is_none());
                let (number, record) = (number.unwrap_or(count), self.compose(before.clone(), row.as_deref(), false)?);
                kept.extend(row.map(|_| (place.clone(), number, source.hash(&record))));
                if before.as_ref() != Some(&record) {
                    for (at, id) in self.numbers_in(&record) {
                        highest.entry(at).and_modify(|most: &mut i64| *most = id.max(*most)).or_insert(id);
                    }
                    let change = Change::new(&source.file, &subject, number, before.as_deref(), record)?;
                    journal.push(std::mem::take(&mut is_first).then(|| subject.clone()), change)?;
                }
            }
        }
        // Only now, since one row may have taken another's key.
        for (place, number, hash) in kept {
            mirror.query(keep, &[source.id.clone(), place, number.into(), hash.into()])?;
        }
        for (at, id) in highest {
            source.file.set_next_number(at, (id + 1).try_into().unwrap_or(i32::MAX))?;
        }
        source.file.sync_memos()
    }

    /// The values that auto-increment fields have yet to pass. A key that numbers itself has ids of this node's own.
    fn numbers_in(&self, record: &[u8]) -> impl Iterator<Item = (usize, i64)> {
        let Source { file, table, fields, .. } = &self.source;
        table.columns.iter().zip(fields).filter(|(column, _)| !column.auto_numbered).filter_map(|(_, at)| {
            let next = file.fields()[*at].next_number()?;
            Some((*at, file.value(record, *at).ok()?.as_int().filter(|id| *id >= next.into())?))
        })
    }
}
