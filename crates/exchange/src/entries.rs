//! Keeps the log entries behind a session until that is pruned.
//!
//! A session can turn out to be one that nobody can use: its node was restored from a backup, or has missed history that
//! is gone. Its entries then go back into the logs, less those that another session has carried already.

use std::io::{BufRead, BufWriter, Read, Seek, Write};

use anyhow::Result;
use hubcap_capture::log::{Log, Logged};
use hubcap_engine::{Database, Row};
use hubcap_model::{Column, Value};
use hubcap_session::{ReceiptWriter, Receipts, codec};
use itertools::Itertools;

use crate::logs;
use crate::schema::Schema;

/// More than this goes to a temporary file.
const SPOOL_BYTES: usize = 4 << 20;
const BATCH_ENTRIES: usize = 10_000;

/// Each log starts with a record of its id and its columns' names. An entry's record has 0, and its values in two lists.
pub struct Spool {
    out: BufWriter<codec::Compressing<tempfile::SpooledTempFile>>,
    record: Vec<u8>,
    receipts: ReceiptWriter,
}

/// What an entry is about, and the rest.
fn halves<'a>(log: &Log, entry: &'a [Value]) -> (&'a [Value], &'a [Value]) {
    entry.split_at(2 + log.key_width)
}

/// What tells an entry from the others of its millisecond. The columns that a log gains are NULL or 0 in older entries.
fn write_identity(log: &Log, entry: &[Value], out: &mut Vec<u8>) -> Result<()> {
    let (mark, rest) = halves(log, entry);
    let mut telling = mark.iter().chain(rest.iter().filter(|value| !matches!(value, Value::Null | Value::Int(0))));
    out.clear();
    telling.try_for_each(|value| codec::write_to(value, out))
}

impl Spool {
    pub fn new() -> Result<Self> {
        let out = BufWriter::with_capacity(1 << 16, codec::compressing(tempfile::spooled_tempfile(SPOOL_BYTES))?);
        Ok(Self { out, record: Vec::new(), receipts: ReceiptWriter::default() })
    }

    /// Reads a log and clears it.
    pub fn drain(
        &mut self,
        db: &mut dyn Database,
        id: u32,
        log: &Log,
        mut found: impl FnMut(Logged) -> Result<()>,
    ) -> Result<()> {
        codec::write_to(&(id, log.table.columns.iter().map(|column| &column.name).collect_vec()), &mut self.out)?;
        db.drain_log(&log.table, &mut |entry| {
            write_identity(log, entry, &mut self.record)?;
            self.receipts.push(id, entry[1].as_int().unwrap_or(0), &self.record);
            self.record.clear();
            codec::write_to(&(0_u32, halves(log, entry)), &mut self.record)?;
            self.out.write_all(&self.record)?;
            log.read(entry, &mut found)
        })
    }

    /// The entries, and the receipts for them.
    pub fn finish(self) -> Result<(impl Read, Vec<u8>)> {
        let mut file = self.out.into_inner().map_err(|error| error.into_error())?.finish()?;
        file.rewind()?;
        Ok((file, self.receipts.finish()))
    }
}

pub fn is_covered(receipts: &Receipts, id: u32, log: &Log, entry: &[Value]) -> bool {
    let mut identity = Vec::new();
    write_identity(log, entry, &mut identity).is_ok() && receipts.cover(id, entry[1].as_int().unwrap_or(0), &identity)
}

/// Appends spooled entries to the logs, if they pass `test`, which is also given their table.
pub fn put_back(
    db: &mut dyn Database,
    schema: &Schema,
    spooled: impl Read,
    test: &mut dyn FnMut(usize, &Row) -> Result<bool>,
) -> Result<()> {
    let mut source = codec::decompressing(spooled)?;
    let (mut target, mut batch) = (None::<(usize, Vec<Option<usize>>)>, Vec::new());
    loop {
        let id: Option<u32> = if source.fill_buf()?.is_empty() { None } else { Some(codec::read_from(&mut source)?) };
        if let Some((table, _)) = target.as_ref().filter(|_| id != Some(0) || batch.len() == BATCH_ENTRIES) {
            logs::append(db, &schema.logs[*table], &std::mem::take(&mut batch))?;
        }
        match id {
            None => return Ok(()),
            Some(0) => {
                let (mut values, rest): (Row, Row) = codec::read_from(&mut source)?;
                values.extend(rest);
                if let Some((table, places)) = &target {
                    let entry = places
                        .iter()
                        .map(|place| place.map_or(Value::Null, |at| std::mem::take(&mut values[at])))
                        .collect();
                    batch.extend(test(*table, &entry)?.then_some(entry));
                }
            }
            // The log may have gained columns since.
            Some(id) => {
                let names: Vec<String> = codec::read_from(&mut source)?;
                let place = |column: &Column| names.iter().position(|name| *name == column.name);
                target = schema
                    .table_with_id(id)
                    .map(|table| (table, schema.logs[table].table.columns.iter().map(place).collect()));
            }
        }
    }
}
