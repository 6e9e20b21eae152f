//! Cuts changes into blobs and stores them as this node's next session.

use std::ops::Range;

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_engine::Database;
use hubcap_model::{Key, Millis};
use hubcap_session::codec::Hash;
use hubcap_session::*;

use crate::Tally;
use crate::job::Job;
use crate::node::{Head, Heads, Node, SQL};
use crate::shelf::Shelf;

pub struct SessionBuilder {
    header: Header,
    /// The blob that is being filled, and the one before it, which is compressed meanwhile. Neither has parts yet.
    filling: Option<(BlobEntry, blob::Writer)>,
    compressing: Option<(BlobEntry, Job<Result<Parts>>)>,
}

type Parts = Vec<(Part, Vec<u8>)>;

fn cut(blob: &[u8]) -> Parts {
    blob.chunks(PART_BYTES).map(|part| (Part { bytes: part.len(), hash: Hash::of(part) }, part.to_vec())).collect()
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
            (BlobEntry { rows: 0, rekeys: 0, weight: 0, first, last, parts: 0..0 }, blob::Writer::new(layout))
        });
        writer.push(&change);
        entry.rows += 1;
        entry.rekeys += usize::from(change.old_key.is_some());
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
        let job = Job::start(entry.weight, move || writer.finish().map(|blob| cut(&blob)));
        self.store_compressed(db)?;
        self.compressing = Some((entry, job));
        Ok(())
    }

    fn store_compressed(&mut self, db: &mut dyn Database) -> Result<()> {
        if let Some((entry, job)) = self.compressing.take() {
            let parts = self.store(db, job.finish()?)?;
            self.header.tables.last_mut().expect("a table is open").blobs.push(BlobEntry { parts, ..entry });
        }
        Ok(())
    }

    fn store(&mut self, db: &mut dyn Database, parts: Parts) -> Result<Range<u32>> {
        let first = u32::try_from(self.header.parts.len() + 1)?;
        self.header.parts.extend(parts.iter().map(|(part, _)| *part));
        Shelf::Retained
            .write(db, parts.into_iter().zip(first..).map(|((_, bytes), number)| ((self.header.id, number), bytes)))?;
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
            self.header.notes = self.store(db, cut(&Note::encode(notes)?))?;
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
