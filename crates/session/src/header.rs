//! A session's header: who packed it, what it had seen, and the manifest of its blobs.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use hubcap_model::{Dialect, Key, Millis, Seen, SessionId, Table, Value};
use serde::{Deserialize, Serialize};

use crate::Secret;
use crate::codec::{self, Hash};

pub const FORMAT_VERSION: u8 = 1;

/// A blob is stored and sent in parts of at most this size, so a large value spans several.
pub const PART_BYTES: usize = 1 << 18;

/// No engine has more than 4,096 columns in a table. Every header lists each node that has had a session.
pub const MAX_COLUMNS: usize = 4096;
pub const MAX_NODES: usize = 100_000;
pub const MAX_HEADER_BYTES: usize = 32 << 20;

/// The header is part 0 of its session. It is stored last, so its presence says that the session is whole.
pub const HEADER_PART: u32 = 0;

/// The version, the required-feature bits and the cipher id, none of them compressed.
const PREAMBLE: [u8; 3] = [FORMAT_VERSION, 0, 0];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub network: i64,
    pub id: SessionId,
    pub node: String,
    pub kind: SessionKind,
    pub predecessor: Hash,
    /// Includes this origin's earlier sessions.
    pub seen: Seen,
    pub packed_at: Millis,
    pub highest_stamp: Millis,
    /// The origin takes its new ids in blocks, which other nodes' counters must leap over.
    pub takes_blocks: bool,
    pub tables: Vec<TableChanges>,
    /// The parts of a list of [`crate::Note`]s, or of a letter's body.
    pub notes: Range<u32>,
    /// The [`crate::Receipts`] for the log entries that were packed: here if they are short, and otherwise in parts.
    pub receipts: Vec<u8>,
    pub receipt_parts: Range<u32>,
    /// Part 1 comes first.
    pub parts: Vec<Part>,
    /// What the blobs are encrypted under, if they are.
    pub secret: Option<Secret>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SessionKind {
    Changes,
    /// At least one table is published whole, with its definition.
    Snapshot,
    /// Notes only.
    #[default]
    Control,
    /// No session of any node, but a question or an answer in the same form. Its rows are as of `seen`.
    Letter,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableChanges {
    pub layout: Layout,
    pub definition: Option<Definition>,
    /// In key order, without overlap.
    pub blobs: Vec<BlobEntry>,
}

/// Which columns of a table travel, and how they merge.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub table: String,
    pub key: Vec<String>,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub counter: bool,
}

/// What a joiner needs to create and configure a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub dialect: Dialect,
    pub table: Table,
    pub all_fields: bool,
    pub natural_keys: bool,
    /// A document header's field and its draft value.
    pub document: Option<(String, Value)>,
    /// The key's generator, if the user had to name it.
    pub generator: Option<String>,
    /// Columns that travel under another name than they have in `table`: that name, and theirs.
    pub renamed: Vec<(String, String)>,
    pub occasion: Occasion,
}

/// Why a session has a table's definition.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Occasion {
    /// It has all the table's rows.
    Published,
    /// The same, and nodes that have no such table are to create it.
    Added,
    /// The table's columns have changed, and it has lost these.
    Altered(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlobEntry {
    pub rows: usize,
    pub rekeys: usize,
    /// How many of the changes name a birth.
    pub births: usize,
    /// The sum of [`crate::Change::weight`].
    pub weight: usize,
    pub first: Key,
    pub last: Key,
    pub parts: Range<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub bytes: usize,
    pub hash: Hash,
}

impl TableChanges {
    /// Whether these are all the table's rows.
    pub fn is_whole(&self) -> bool {
        self.definition.as_ref().is_some_and(|definition| !matches!(definition.occasion, Occasion::Altered(_)))
    }
}

impl Header {
    /// Whether this session was packed after `other` had been applied or packed at its origin.
    pub fn has_seen(&self, other: SessionId) -> bool {
        self.seen.includes(other)
    }

    pub fn blobs(&self) -> impl Iterator<Item = &BlobEntry> {
        self.tables.iter().flat_map(|table| &table.blobs)
    }

    pub fn rows(&self) -> usize {
        self.blobs().map(|blob| blob.rows).sum()
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    pub fn numbered_parts(&self) -> impl Iterator<Item = (u32, &Part)> {
        (1..).zip(&self.parts)
    }

    pub fn check_part(&self, number: u32, bytes: &[u8]) -> Result<()> {
        let listed = (number as usize).checked_sub(1).and_then(|at| self.parts.get(at));
        ensure!(listed.is_some_and(|part| part.hash == Hash::of(bytes)), "part {number} fails its checksum");
        Ok(())
    }

    /// `stored` are the `parts`, checked and joined.
    pub fn open_blob(&self, parts: &Range<u32>, stored: Vec<u8>) -> Result<Vec<u8>> {
        self.secret
            .as_ref()
            .filter(|_| !parts.is_empty())
            .map(|secret| secret.decrypt_blob(parts.start, &stored))
            .unwrap_or(Ok(stored))
    }

    /// The preamble, the compressed fields, and the SHA-256 of both, which is the session's hash.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let (mut bytes, fields) = (PREAMBLE.to_vec(), codec::to_bytes(self));
        self.check_limits()?;
        ensure!(
            fields.len() <= MAX_HEADER_BYTES,
            "a session's header is larger than the limit of {MAX_HEADER_BYTES} bytes"
        );
        bytes.extend(codec::compress([fields.as_slice()])?);
        bytes.extend(Hash::of(&bytes).0);
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (covered, hash) = bytes.split_last_chunk().context("its header is cut short")?;
        ensure!(Hash::of(covered) == Hash(*hash), "its header fails its checksum");
        let Some(fields) = covered.strip_prefix(&PREAMBLE) else {
            bail!("it was packed by a newer hubcap; upgrade this one");
        };
        let header: Self = codec::from_bytes(&codec::decompress_within(fields, MAX_HEADER_BYTES)?)
            .context("its header is malformed")?;
        header.check_limits()?;
        ensure!(header.is_consistent(), "its header contradicts itself");
        Ok(header)
    }

    /// The hash of an encoded header.
    pub fn hash_of(encoded: &[u8]) -> Hash {
        encoded.last_chunk().copied().map(Hash).unwrap_or_default()
    }

    fn check_limits(&self) -> Result<()> {
        let columns = |table: &TableChanges| {
            let defined = table.definition.as_ref().map_or(0, |definition| definition.table.columns.len());
            defined.max(table.layout.key.len() + table.layout.fields.len())
        };
        ensure!(
            self.tables.iter().all(|table| columns(table) <= MAX_COLUMNS),
            "a table has more than the limit of {MAX_COLUMNS} columns"
        );
        ensure!(self.seen.iter().count() <= MAX_NODES, "the network has more than the limit of {MAX_NODES} nodes");
        let is_small = |blob: &BlobEntry| blob.parts.len() <= 2 * codec::MAX_BLOB_BYTES / PART_BYTES;
        ensure!(self.blobs().all(is_small), "a blob is larger than the limit of {} bytes", codec::MAX_BLOB_BYTES);
        Ok(())
    }

    fn is_consistent(&self) -> bool {
        let is_listed =
            |parts: &Range<u32>| parts.is_empty() || (parts.start > 0 && parts.end as usize <= self.parts.len() + 1);
        let is_whole = |table: &Table| {
            let indexed = table.indexes.iter().flat_map(|index| index.columns());
            let referring = table.foreign_keys.iter().flat_map(|key| key.columns.iter().copied());
            table.primary_key.iter().copied().chain(indexed).chain(referring).all(|at| at < table.columns.len())
        };
        self.id.number.checked_sub(1) == Some(self.seen.last_of(self.id.origin))
            && (self.kind == SessionKind::Letter) == (self.id.origin.0 < 0)
            && self.seen.iter().is_sorted_by(|a, b| a.origin < b.origin)
            && self.tables.iter().all(|table| !table.layout.key.is_empty())
            && self.parts.iter().all(|part| part.bytes <= PART_BYTES)
            && self.blobs().map(|blob| &blob.parts).chain([&self.notes, &self.receipt_parts]).all(is_listed)
            && self.blobs().all(|blob| blob.rows <= crate::blob::MAX_ROWS)
            && self.tables.iter().flat_map(|table| &table.definition).all(|definition| is_whole(&definition.table))
    }
}
