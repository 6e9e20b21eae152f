//! Cuts changes into blobs and stores them as this node's next session.

use std::ops::Range;

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_engine::Database;
use hubcap_model::Millis;
use hubcap_session::codec::Hash;
use hubcap_session::*;

use crate::Tally;
use crate::job::Job;
use crate::node::{Head, Heads, Node, SQL};
use crate::shelf::Shelf;

pub struct SessionBuilder {
    header: Header,
    changes: Vec<Change>,
    bytes: usize,
    /// The last blob, which is encoded while the next is read. It has no parts yet.
    encoding: Option<(BlobEntry, Job<Result<Vec<u8>>>)>,
}

impl SessionBuilder {
    pub fn new(node: &Node) -> Self {
        let header = Header {
            network: node.identity.network,
            id: node.next_session(),
            node: node.identity.name.clone(),
            kind: SessionKind::Control,
            predecessor: node.heads.hash_of(node.identity.origin),
            seen: node.heads.seen(),
            packed_at: 0,
            highest_stamp: 0,
            takes_blocks: node.takes_blocks(),
            tables: Vec::new(),
            notes: 0..0,
            parts: Vec::new(),
        };
        Self { header, changes: Vec::new(), bytes: 0, encoding: None }
    }

    pub fn open_table(&mut self, table: &Replicated, definition: Option<Definition>) {
        self.header.tables.push(TableChanges { layout: table.plan.layout.clone(), definition, blobs: Vec::new() });
    }

    /// Changes come in key order.
    pub fn push(&mut self, db: &mut dyn Database, change: Change) -> Result<()> {
        self.header.highest_stamp = self.header.highest_stamp.max(change.latest_time());
        self.bytes += change.size();
        self.changes.push(change);
        let marks = self.changes.len() * self.open().layout.fields.len();
        if self.changes.len() == blob::MAX_ROWS || self.bytes + marks >= blob::TARGET_BYTES {
            self.close_blob(db)?;
        }
        Ok(())
    }

    pub fn close_table(&mut self, db: &mut dyn Database) -> Result<()> {
        self.close_blob(db)?;
        self.store_encoded(db)?;
        self.header.tables.pop_if(|table| table.blobs.is_empty() && table.definition.is_none());
        Ok(())
    }

    fn close_blob(&mut self, db: &mut dyn Database) -> Result<()> {
        let (Some(first), Some(last)) = (self.changes.first(), self.changes.last()) else { return Ok(()) };
        let (rows, rekeys) =
            (self.changes.len(), self.changes.iter().filter(|change| change.old_key.is_some()).count());
        let entry = BlobEntry { rows, rekeys, first: first.key.clone(), last: last.key.clone(), parts: 0..0 };
        let (changes, layout) = (std::mem::take(&mut self.changes), self.open().layout.clone());
        let job = Job::start(rows, move || blob::encode(&layout, &changes));
        self.store_encoded(db)?;
        (self.encoding, self.bytes) = (Some((entry, job)), 0);
        Ok(())
    }

    fn open(&mut self) -> &mut TableChanges {
        self.header.tables.last_mut().expect("a table is open")
    }

    fn store_encoded(&mut self, db: &mut dyn Database) -> Result<()> {
        if let Some((entry, job)) = self.encoding.take() {
            let parts = self.store(db, &job.finish()?)?;
            self.open().blobs.push(BlobEntry { parts, ..entry });
        }
        Ok(())
    }

    fn store(&mut self, db: &mut dyn Database, blob: &[u8]) -> Result<Range<u32>> {
        let first = u32::try_from(self.header.parts.len() + 1)?;
        self.header.parts.extend(blob.chunks(PART_BYTES).map(|part| Part { bytes: part.len(), hash: Hash::of(part) }));
        let parts =
            blob.chunks(PART_BYTES).zip(first..).map(|(part, number)| ((self.header.id, number), part.to_vec()));
        Shelf::Retained.write(db, parts)?;
        Ok(first..u32::try_from(self.header.parts.len() + 1)?)
    }

    /// Seals the session, unless it is empty. Returns the heads as they are once this transaction commits.
    pub fn finish(
        mut self,
        db: &mut dyn Database,
        heads: &Heads,
        now: Millis,
        notes: &[Note],
    ) -> Result<(Heads, Tally)> {
        if !notes.is_empty() {
            self.header.notes = self.store(db, &Note::encode(notes)?)?;
        } else if self.header.tables.is_empty() {
            return Ok((heads.clone(), Tally::default()));
        }
        let mut header = self.header;
        header.packed_at = now;
        if header.tables.iter().any(|table| table.definition.is_some()) {
            header.kind = SessionKind::Snapshot;
        } else if !header.tables.is_empty() {
            header.kind = SessionKind::Changes;
        }
        let encoded = header.encode()?;
        let tally = Tally { sessions: 1, rows: header.rows(), bytes: header.bytes() + encoded.len() };
        let mut advanced = heads.clone();
        advanced.set(
            header.id.origin,
            Head { name: header.node, number: header.id.number, hash: Header::hash_of(&encoded) },
        );
        advanced.save(db, heads)?;
        Shelf::Retained.write(db, [((header.id, HEADER_PART), encoded)])?;
        let row =
            [header.id.number.into(), now.into(), header.highest_stamp.into(), tally.rows.into(), tally.bytes.into()];
        db.query(SQL.get("add_session"), &row)?;
        Ok((advanced, tally))
    }
}
