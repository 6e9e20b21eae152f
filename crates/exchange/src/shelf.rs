//! `rpl_blob`, on a node or a hub.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use anyhow::{Context, Result};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::sql_file;
use hubcap_engine::{Database, Row};
use hubcap_model::{Origin, Seen, SessionId, Value};
use hubcap_session::codec::Hash;
use hubcap_session::{HEADER_PART, Header, Keys, PART_BYTES};
use itertools::Itertools;

use crate::store::{self, Columns};

pub const SQL: SqlFile = sql_file!("common/shelf.sql");

pub const LAST: u32 = i32::MAX.cast_unsigned();
const SPANS_PER_QUERY: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shelf {
    /// A node's sessions and letters.
    Retained,
    /// Every node's uploads are read, and this node's are written and removed.
    Hub(Origin),
    /// The tails of held rows and conflicts that are too large for one statement; see `overflow`.
    Overflow,
    /// The log entries behind this node's sessions; see `entries`.
    Entries,
    /// See `memo`.
    Memos,
}

pub struct Span {
    pub origin: Origin,
    pub sessions: RangeInclusive<u32>,
    pub parts: RangeInclusive<u32>,
}

impl Span {
    pub fn parts(session: SessionId, parts: &Range<u32>) -> Self {
        Self {
            origin: session.origin,
            sessions: session.number..=session.number,
            parts: parts.start..=parts.end.saturating_sub(1),
        }
    }

    pub fn header(session: SessionId) -> Self {
        Self::parts(session, &(HEADER_PART..HEADER_PART + 1))
    }

    /// Every part of some sessions.
    pub fn whole(origin: Origin, sessions: RangeInclusive<u32>) -> Self {
        Self { origin, sessions, parts: HEADER_PART..=LAST }
    }

    pub fn of(session: SessionId) -> Self {
        Self::whole(session.origin, session.number..=session.number)
    }

    /// The headers of the sessions that `until` includes and `after` does not.
    pub fn headers_between(after: &Seen, until: &Seen) -> Vec<Self> {
        let newer = until.iter().filter(|last| !after.includes(*last));
        newer.map(|last| Self::headers(last.origin, after.last_of(last.origin) + 1..=last.number)).collect()
    }

    pub fn headers(origin: Origin, sessions: RangeInclusive<u32>) -> Self {
        Self { origin, sessions, parts: HEADER_PART..=HEADER_PART }
    }
}

/// The copies of each part. They may differ, and only a header tells which is right.
pub type Parts = BTreeMap<(SessionId, u32), Vec<Vec<u8>>>;

/// A session's header with its hash.
pub struct Sealed {
    pub header: Rc<Header>,
    pub hash: Hash,
}

impl Shelf {
    pub fn holder(self) -> i64 {
        match self {
            Self::Hub(uploader) => uploader.0,
            Self::Retained => 0,
            Self::Overflow => -1,
            Self::Entries => -2,
            Self::Memos => -3,
        }
    }

    fn query(self, db: &mut dyn Database, statement: &str, spans: &[Span]) -> Result<Vec<((SessionId, u32), Row)>> {
        let is_shared = matches!(self, Self::Hub(_)) && statement != "remove";
        let holder = if is_shared { "holder > 0".to_owned() } else { format!("holder = {}", self.holder()) };
        let mut found = Vec::new();
        for spans in spans.chunks(SPANS_PER_QUERY) {
            let sql = SQL
                .fill(statement, &[("holder", &holder), ("spans", &vec![SQL.get("span"); spans.len()].join(" OR "))]);
            let parameters = spans.iter().flat_map(|Span { origin, sessions, parts }| {
                let bounds = [sessions.start(), sessions.end(), parts.start(), parts.end()];
                std::iter::once((*origin).into()).chain(bounds.map(|bound| Value::from(*bound)))
            });
            for row in db.query(&sql, &parameters.collect_vec())? {
                found.push(((SessionId { origin: row.origin(0)?, number: row.int(1)? }, row.int(2)?), row));
            }
        }
        Ok(found)
    }

    pub fn read(self, db: &mut dyn Database, spans: &[Span]) -> Result<Parts> {
        let mut parts = Parts::new();
        for (place, mut row) in self.query(db, "read", spans)? {
            if let Some(Value::Blob(bytes) | Value::Text(bytes)) = row.pop() {
                parts.entry(place).or_default().push(bytes.into_vec());
            }
        }
        Ok(parts)
    }

    /// Each part that is there, with its [`tag`].
    pub fn list(self, db: &mut dyn Database, spans: &[Span]) -> Result<HashSet<(SessionId, u32, i64)>> {
        self.query(db, "list", spans)?.into_iter().map(|((id, part), row)| Ok((id, part, row.int(3)?))).collect()
    }

    pub fn write(
        self,
        db: &mut dyn Database,
        parts: impl IntoIterator<Item = ((SessionId, u32), Vec<u8>)>,
    ) -> Result<()> {
        let rows = parts.into_iter().map(|((session, part), bytes)| {
            let tag = if part == HEADER_PART { 0 } else { tag(Hash::of(&bytes)) };
            vec![
                session.origin.into(),
                session.number.into(),
                part.into(),
                self.holder().into(),
                tag.into(),
                bytes.into(),
            ]
        });
        store::insert_rows(db, SQL.get("write"), rows)
    }

    pub fn remove(self, db: &mut dyn Database, spans: &[Span]) -> Result<()> {
        self.query(db, "remove", spans).map(|_| ())
    }

    /// Stores bytes that no header describes, in as many parts as they need.
    pub fn write_plain(self, db: &mut dyn Database, place: SessionId, mut source: impl Read) -> Result<()> {
        for number in 1.. {
            let mut part = Vec::new();
            if source.by_ref().take(PART_BYTES as u64).read_to_end(&mut part)? == 0 {
                break;
            }
            self.write(db, [((place, number), part)])?;
        }
        Ok(())
    }

    pub fn read_plain(self, db: &mut dyn Database, place: SessionId) -> Result<Vec<u8>> {
        Ok(self.read(db, &[Span::of(place)])?.into_values().flatten().concat())
    }

    /// The ids of the letters that this holder has anything of.
    pub fn letters(self, db: &mut dyn Database) -> Result<Vec<Origin>> {
        db.query(SQL.get("letters"), &[self.holder().into()])?.iter().map(|row| row.origin(0)).collect()
    }

    /// Some parts of a session, checked and joined.
    pub fn blob(self, db: &mut dyn Database, header: &Header, parts: &Range<u32>) -> Result<Vec<u8>> {
        take_blob(&mut self.read(db, &[Span::parts(header.id, parts)])?, header, parts)
    }

    pub fn header(self, db: &mut dyn Database, session: SessionId) -> Result<Option<Sealed>> {
        Ok(self.sealed(db, &[Span::header(session)])?.pop())
    }

    /// In an order in which each session follows all that it has seen.
    pub fn sealed(self, db: &mut dyn Database, spans: &[Span]) -> Result<Vec<Sealed>> {
        self.opened(db, spans, &Keys::default())
    }

    /// The same on a hub, where headers may be encrypted.
    pub fn opened(self, db: &mut dyn Database, spans: &[Span], keys: &Keys) -> Result<Vec<Sealed>> {
        let sealed = self.read(db, spans)?.into_iter().map(|((id, _), copies)| {
            let (header, bytes) = sound_header(copies, keys)
                .with_context(|| format!("session {} of {} in rpl_blob", id.number, id.origin))?;
            Ok(Sealed { header: Rc::new(header), hash: Header::hash_of(&bytes) })
        });
        let mut sealed = sealed.collect::<Result<Vec<_>>>()?;
        sealed.sort_by_cached_key(|sealed| (sealed.header.seen.count(), sealed.header.id));
        Ok(sealed)
    }

    pub fn headers(self, db: &mut dyn Database, spans: &[Span]) -> Result<Vec<Rc<Header>>> {
        Ok(self.sealed(db, spans)?.into_iter().map(|sealed| sealed.header).collect())
    }
}

pub fn tag(hash: Hash) -> i64 {
    i64::from_le_bytes(hash.0.first_chunk().copied().unwrap_or_default())
}

/// The first of `copies` that opens and decodes, and its plain bytes.
pub fn sound_header(copies: Vec<Vec<u8>>, keys: &Keys) -> Result<(Header, Vec<u8>)> {
    let decoded =
        copies.into_iter().map(|bytes| keys.open(bytes).and_then(|bytes| Ok((Header::decode(&bytes)?, bytes))));
    decoded.find_or_last(Result::is_ok).context("its header is missing")?
}

/// On a node, this is how another node's blob looks whose table it does not receive.
#[derive(Debug, thiserror::Error)]
#[error("part {0} is missing")]
pub struct Absent(u32);

pub fn sound_part(copies: Vec<Vec<u8>>, header: &Header, number: u32) -> Result<Vec<u8>> {
    let checked = copies.into_iter().map(|bytes| header.check_part(number, &bytes).map(|()| bytes));
    checked.find_or_last(Result::is_ok).ok_or(Absent(number))?
}

/// Takes a blob out of `parts`, checked and joined.
pub fn take_blob(parts: &mut Parts, header: &Header, numbers: &Range<u32>) -> Result<Vec<u8>> {
    let checked = numbers
        .clone()
        .map(|number| sound_part(parts.remove(&(header.id, number)).unwrap_or_default(), header, number));
    let pieces = checked.collect::<Result<Vec<_>>>();
    let blob = pieces.and_then(|pieces| header.open_blob(numbers, pieces.into_iter().concat()));
    blob.with_context(|| format!("session {} of {} is damaged", header.id.number, header.node))
}

/// The whole sessions that this node retains but has not applied.
pub fn unapplied(db: &mut dyn Database, applied: &Seen) -> Result<Vec<Sealed>> {
    let spans = unapplied_spans(db, applied)?;
    Shelf::Retained.sealed(db, &spans)
}

/// The same in pages of `size` sessions, none of which has seen a session of a later page. There is at least one page.
pub fn unapplied_pages(db: &mut dyn Database, applied: &Seen, size: usize) -> Result<Vec<Vec<Span>>> {
    let spans = unapplied_spans(db, applied)?;
    let ids = Shelf::Retained.list(db, &spans)?.into_iter().map(|(id, ..)| id).sorted().dedup().collect_vec();
    if ids.len() <= size {
        return Ok(vec![header_spans(&ids)]);
    }
    let mut ranked = Vec::new();
    for ids in ids.chunks(size) {
        let headers = Shelf::Retained.headers(db, &header_spans(ids))?;
        ranked.extend(headers.iter().map(|header| (header.seen.count(), header.id)));
    }
    ranked.sort_unstable();
    Ok(ranked.chunks(size).map(|page| header_spans(&page.iter().map(|(_, id)| *id).sorted().collect_vec())).collect())
}

/// How many headers to have in memory at once, since each has an entry for every node.
pub fn headers_at_once(nodes: usize) -> usize {
    (1_000_000 / nodes.max(50)).max(1)
}

fn header_spans(sorted: &[SessionId]) -> Vec<Span> {
    let runs = sorted.chunk_by(|a, b| a.origin == b.origin && a.number + 1 == b.number);
    runs.map(|run| Span::headers(run[0].origin, run[0].number..=run[run.len() - 1].number)).collect()
}

fn unapplied_spans(db: &mut dyn Database, applied: &Seen) -> Result<Vec<Span>> {
    let (mut spans, mut previous) = (Vec::new(), 0);
    let sql = store::in_dialect(db, SQL.get("next_origin"));
    while let Some(origin) = db.query(&sql, &[previous.into()])?.first().and_then(|row| row[0].as_int()) {
        spans.push(Span::headers(Origin(origin), applied.last_of(Origin(origin)) + 1..=LAST));
        previous = origin;
    }
    Ok(spans)
}
