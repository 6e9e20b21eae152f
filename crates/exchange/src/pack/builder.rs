//! Cuts changes into blobs and stores them as a session or a letter.

use std::ops::Range;

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_engine::Database;
use hubcap_model::Key;
use hubcap_session::codec::{self, Hash};
use hubcap_session::{BlobEntry, Cell, Change, Definition, HEADER_PART, Header, Op, PART_BYTES, TableChanges, blob, *};
use itertools::Itertools;

use crate::Observer;
use crate::job::Job;
use crate::rows::Pace;
use crate::shelf::Shelf;

/// Receipts up to this size stand in the header.
const SHORT_RECEIPTS: usize = 600;

pub struct SessionBuilder {
    pub header: Header,
    /// The blob that is being filled, and the one before it, which is compressed meanwhile. Neither has parts yet.
    filling: Option<(BlobEntry, blob::Writer)>,
    compressing: Option<(BlobEntry, Job<Result<Vec<u8>>>)>,
}

impl SessionBuilder {
    /// `header` has no tables or parts yet.
    pub fn new(header: Header) -> Self {
        Self { header, filling: None, compressing: None }
    }

    pub fn open_table(&mut self, table: &Replicated, definition: Option<Definition>) {
        self.header.tables.push(TableChanges { layout: table.plan.layout.clone(), definition, blobs: Vec::new() });
    }

    /// Changes come in key order.
    pub fn push(&mut self, db: &mut dyn Database, change: Change) -> Result<()> {
        self.header.highest_stamp = self.header.highest_stamp.max(change.latest_time());
        let layout = &self.header.tables.last().expect("a table is open").layout;
        let (entry, writer) = self.filling.get_or_insert_with(|| {
            let (first, last) = (change.key.clone(), Key::default());
            (
                BlobEntry { rows: 0, rekeys: 0, births: 0, weight: 0, first, last, parts: 0..0 },
                blob::Writer::new(layout),
            )
        });
        writer.push(&change);
        entry.rows += 1;
        entry.rekeys += usize::from(change.old_key.is_some());
        entry.births += usize::from(change.birth.is_some());
        entry.weight += change.weight();
        entry.last = change.key;
        if entry.rows == blob::MAX_ROWS || entry.weight >= blob::TARGET_WEIGHT {
            self.close_blob(db)?;
        }
        Ok(())
    }

    pub fn close_table(&mut self, db: &mut dyn Database) -> Result<()> {
        self.close_blob(db)?;
        self.store_compressed(db)?;
        self.header.tables.pop_if(|table| table.blobs.is_empty() && table.definition.is_none());
        Ok(())
    }

    fn close_blob(&mut self, db: &mut dyn Database) -> Result<()> {
        let Some((entry, writer)) = self.filling.take() else { return Ok(()) };
        let job = Job::start(entry.weight, move || writer.finish());
        self.store_compressed(db)?;
        self.compressing = Some((entry, job));
        Ok(())
    }

    fn store_compressed(&mut self, db: &mut dyn Database) -> Result<()> {
        if let Some((entry, job)) = self.compressing.take() {
            let parts = self.attach(db, &job.finish()?)?;
            self.header.tables.last_mut().expect("a table is open").blobs.push(BlobEntry { parts, ..entry });
        }
        Ok(())
    }

    /// Adds a table with the rows that have `keys`, which are sorted, as they are now. They have no stamps.
    pub fn add_rows(
        &mut self,
        db: &mut dyn Database,
        table: &Replicated,
        definition: Option<Definition>,
        fields: &[usize],
        mut keys: impl Iterator<Item = Result<Key>>,
        observer: &dyn Observer,
    ) -> Result<()> {
        self.open_table(table, definition);
        let (mut pace, mut chunk) = (Pace::of(table), Vec::new());
        loop {
            keys.by_ref()
                .take(pace.rows.saturating_sub(chunk.len()))
                .try_for_each(|key| key.map(|key| chunk.push(key)))?;
            let count = pace.rows.min(chunk.len());
            if count == 0 {
                return self.close_table(db);
            }
            let Some(mut rows) = pace.fetch(db, table, &chunk[..count].iter().collect_vec(), fields)? else { continue };
            for (at, key) in chunk.drain(..count).enumerate() {
                if let Some(row) = rows.get_mut(at) {
                    let cell = |field: &usize| Cell {
                        field: *field,
                        time: 0,
                        value: std::mem::take(&mut row[*field]),
                        difference: None,
                    };
                    self.push(
                        db,
                        Change { cells: fields.iter().map(cell).collect(), ..Change::new(key, Op::Insert, 0) },
                    )?;
                }
            }
            observer.advance(count);
        }
    }

    /// Stores a blob, and returns their parts.
    pub fn attach(&mut self, db: &mut dyn Database, bytes: &[u8]) -> Result<Range<u32>> {
        let first = u32::try_from(self.header.parts.len() + 1)?;
        let encrypted = self.header.secret.as_ref().map(|secret| secret.encrypt_blob(first, bytes));
        let parts = encrypted.as_deref().unwrap_or(bytes).chunks(PART_BYTES);
        self.header.parts.extend(parts.clone().map(|part| Part { bytes: part.len(), hash: Hash::of(part) }));
        Shelf::Retained
            .write(db, parts.zip(first..).map(|(part, number)| ((self.header.id, number), part.to_vec())))?;
        Ok(first..u32::try_from(self.header.parts.len() + 1)?)
    }

    pub fn attach_receipts(&mut self, db: &mut dyn Database, receipts: Vec<u8>) -> Result<()> {
        if receipts.len() <= SHORT_RECEIPTS {
            self.header.receipts = receipts;
        } else {
            self.header.receipt_parts = self.attach(db, &codec::compress([receipts.as_slice()])?)?;
        }
        Ok(())
    }

    /// Stores the header, which makes the session whole, and returns it with its bytes.
    pub fn seal(self, db: &mut dyn Database) -> Result<(Header, Vec<u8>)> {
        let encoded = self.header.encode()?;
        Shelf::Retained.write(db, [((self.header.id, HEADER_PART), encoded.clone())])?;
        Ok((self.header, encoded))
    }
}
