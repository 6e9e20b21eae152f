//! `rpl_blob`, on a node or a hub, and carrying sessions from one to the other.

use std::collections::{BTreeMap, HashSet};
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::sql_file;
use hubcap_engine::{Database, DbError, ErrorKind, Row, Transaction};
use hubcap_model::{Origin, Seen, SessionId, Value};
use hubcap_session::codec::Hash;
use hubcap_session::{HEADER_PART, Header, PART_BYTES};
use itertools::Itertools;

use crate::store::{self, Columns};
use crate::{Observer, Tally};

pub const SQL: SqlFile = sql_file!("common/shelf.sql");

const LAST: u32 = i32::MAX.cast_unsigned();
const SPANS_PER_QUERY: usize = 200;
const SESSIONS_PER_ROUND: u32 = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shelf {
    Retained,
    Hub,
    /// The tails of held rows and conflicts that are too large for one statement; see `overflow`.
    Overflow,
}

pub struct Span {
    origin: Origin,
    sessions: RangeInclusive<u32>,
    parts: RangeInclusive<u32>,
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

    /// The headers of the sessions that `until` includes and `after` does not.
    pub fn headers_between(after: &Seen, until: &Seen) -> Vec<Self> {
        let newer = until.iter().filter(|last| !after.includes(*last));
        newer.map(|last| Self::headers(last.origin, after.last_of(last.origin) + 1..=last.number)).collect()
    }

    fn headers(origin: Origin, sessions: RangeInclusive<u32>) -> Self {
        Self { origin, sessions, parts: HEADER_PART..=HEADER_PART }
    }
}

pub type Parts = BTreeMap<(SessionId, u32), Vec<u8>>;

/// A session's header with its hash.
pub struct Sealed {
    pub header: Rc<Header>,
    pub hash: Hash,
}

impl Shelf {
    fn holder(self, origin: Origin) -> Value {
        match self {
            Self::Retained => Value::Int(0),
            Self::Hub => origin.into(),
            Self::Overflow => Value::Int(-1),
        }
    }

    fn query(self, db: &mut dyn Database, statement: &str, spans: &[Span]) -> Result<Vec<((SessionId, u32), Row)>> {
        let mut found = Vec::new();
        for spans in spans.chunks(SPANS_PER_QUERY) {
            let sql = SQL.fill(statement, &[("spans", &vec![SQL.get("span"); spans.len()].join(" OR "))]);
            let parameters = spans.iter().flat_map(|Span { origin, sessions, parts }| {
                let bounds = [sessions.start(), sessions.end(), parts.start(), parts.end()];
                [self.holder(*origin), (*origin).into()].into_iter().chain(bounds.map(|bound| Value::from(*bound)))
            });
            for row in db.query(&sql, &parameters.collect_vec())? {
                found.push(((SessionId { origin: row.origin(0)?, number: row.int(1)? }, row.int(2)?), row));
            }
        }
        Ok(found)
    }

    pub fn read(self, db: &mut dyn Database, spans: &[Span]) -> Result<Parts> {
        let bytes = |mut row: Row| match row.pop() {
            Some(Value::Blob(bytes) | Value::Text(bytes)) => bytes.into_vec(),
            _ => Vec::new(),
        };
        Ok(self.query(db, "read", spans)?.into_iter().map(|(place, row)| (place, bytes(row))).collect())
    }

    pub fn list(self, db: &mut dyn Database, spans: &[Span]) -> Result<HashSet<(SessionId, u32)>> {
        Ok(self.query(db, "list", spans)?.into_iter().map(|(place, _)| place).collect())
    }

    pub fn write(
        self,
        db: &mut dyn Database,
        parts: impl IntoIterator<Item = ((SessionId, u32), Vec<u8>)>,
    ) -> Result<()> {
        let rows = parts.into_iter().map(|((session, part), bytes)| {
            vec![self.holder(session.origin), session.origin.into(), session.number.into(), part.into(), bytes.into()]
        });
        store::insert_rows(db, SQL.get("write"), rows)
    }

    /// In an order in which each session follows all that it has seen.
    pub fn sealed(self, db: &mut dyn Database, spans: &[Span]) -> Result<Vec<Sealed>> {
        let sealed = self.read(db, spans)?.into_iter().map(|((id, _), bytes)| {
            let header = Header::decode(&bytes)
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

/// Takes a blob out of `parts`, checked and joined.
pub fn take_blob(parts: &mut Parts, header: &Header, numbers: &Range<u32>) -> Result<Vec<u8>> {
    let checked = numbers.clone().map(|number| {
        let bytes = parts.remove(&(header.id, number)).with_context(|| format!("part {number} is missing"))?;
        header.check_part(number, &bytes).map(|()| bytes)
    });
    let pieces = checked.collect::<Result<Vec<_>>>();
    Ok(pieces
        .with_context(|| format!("session {} of {} is damaged", header.id.number, header.node))?
        .into_iter()
        .concat())
}

/// The whole sessions that this node retains but has not applied.
pub fn unapplied(db: &mut dyn Database, applied: &Seen) -> Result<Vec<Sealed>> {
    let (mut spans, mut previous) = (Vec::new(), 0);
    let sql = store::in_dialect(db, SQL.get("next_origin"));
    while let Some(origin) = db.query(&sql, &[previous.into()])?.first().and_then(|row| row[0].as_int()) {
        spans.push(Span::headers(Origin(origin), applied.last_of(Origin(origin)) + 1..=LAST));
        previous = origin;
    }
    Shelf::Retained.sealed(db, &spans)
}

/// Copies sessions, a megabyte to a transaction, so that a broken link costs at most that.
pub struct Transfer<'a> {
    pub from: (&'a mut dyn Database, Shelf),
    pub to: (&'a mut dyn Database, Shelf),
    pub network: i64,
    pub observer: &'a dyn Observer,
    /// Where damaged sessions are reported. Nothing of their origin is copied beyond them.
    pub problems: &'a mut Vec<String>,
}

/// A part that the target lacks. A session's header comes after its other parts.
struct Lacking<'a> {
    header: &'a Header,
    part: u32,
    bytes: usize,
}

impl Transfer<'_> {
    /// Copies what `until` includes and `after` does not, and moves `after` on. `name_of` names an origin in messages.
    pub fn run(&mut self, after: &mut Seen, until: &Seen, name_of: &dyn Fn(Origin) -> String) -> Result<Tally> {
        let (mut tally, mut done, mut stopped) = (Tally::default(), after.clone(), HashSet::new());
        loop {
            let page = |last: SessionId| SessionId {
                number: last.number.min(done.last_of(last.origin) + SESSIONS_PER_ROUND),
                ..last
            };
            let round: Seen = until.iter().filter(|last| !stopped.contains(&last.origin)).map(page).collect();
            let spans = Span::headers_between(&done, &round);
            if spans.is_empty() {
                return Ok(tally);
            }
            let mut encoded = self.from.1.read(self.from.0, &spans)?;
            let mut damaged = Vec::new();
            let mut headers = Vec::new();
            for id in spans
                .iter()
                .flat_map(|span| span.sessions.clone().map(|number| SessionId { origin: span.origin, number }))
            {
                if !stopped.contains(&id.origin) {
                    match self.decode(id, &encoded) {
                        Ok(header) => headers.push(header),
                        Err(error) => damaged.extend(stopped.insert(id.origin).then_some((id, error))),
                    }
                }
            }
            let whole = spans.into_iter().map(|span| Span { parts: HEADER_PART..=LAST, ..span }).collect_vec();
            let present = self.to.1.list(self.to.0, &whole)?;
            let lacking = headers.iter().flat_map(|header| {
                let parts = header.numbered_parts().map(|(part, listed)| (part, listed.bytes));
                let parts = parts.chain([(HEADER_PART, encoded[&(header.id, HEADER_PART)].len())]);
                parts.map(move |(part, bytes)| Lacking { header, part, bytes })
            });
            let lacking = lacking.filter(|lacking| !present.contains(&(lacking.header.id, lacking.part))).collect_vec();
            self.copy(&lacking, &mut encoded, &mut tally, &mut damaged)?;
            for (id, error) in damaged {
                stopped.insert(id.origin);
                self.problems.push(format!(
                    "session {} of {} is damaged in rpl_blob{}: {error:#}; `hubcap replay` its archive file instead",
                    id.number,
                    name_of(id.origin),
                    if self.from.1 == Shelf::Hub { " on the hub" } else { "" },
                ));
            }
            round.iter().for_each(|last| done.advance(last));
            round.iter().filter(|last| !stopped.contains(&last.origin)).for_each(|last| after.advance(last));
        }
    }

    fn decode(&self, id: SessionId, encoded: &Parts) -> Result<Header> {
        let header = Header::decode(encoded.get(&(id, HEADER_PART)).context("its header is missing")?)?;
        ensure!(header.id == id && header.network == self.network, "another session stands in its place");
        Ok(header)
    }

    fn copy(
        &mut self,
        lacking: &[Lacking<'_>],
        encoded: &mut Parts,
        tally: &mut Tally,
        damaged: &mut Vec<(SessionId, anyhow::Error)>,
    ) -> Result<()> {
        let is_upload = self.to.1 == Shelf::Hub;
        let points = if is_upload {
            ["upload.before_commit", "upload.after_commit"]
        } else {
            ["download.before_commit", "download.after_commit"]
        };
        self.observer
            .start(if is_upload { "uploading" } else { "downloading" }, lacking.iter().map(|part| part.bytes).sum());
        let mut rest = lacking;
        while !rest.is_empty() {
            let mut bytes = 0;
            let fitting = rest.iter().take_while(|part| {
                bytes += part.bytes;
                bytes <= PART_BYTES
            });
            let batch = rest.split_off(..fitting.count().max(1)).unwrap_or_default();
            let mut read = self.from.1.read(self.from.0, &spans_of(batch))?;
            let (mut parts, mut completed) = (Vec::new(), BTreeMap::new());
            for &Lacking { header, part, bytes } in batch {
                if damaged.iter().any(|(id, _)| id.origin == header.id.origin && id.number <= header.id.number) {
                    continue;
                }
                let source = if part == HEADER_PART { &mut *encoded } else { &mut read };
                let data = source.remove(&(header.id, part)).unwrap_or_default();
                if part == HEADER_PART {
                    completed.insert(header.id.origin, (header.id, Header::hash_of(&data)));
                    tally.sessions += 1;
                    tally.rows += header.rows();
                } else if let Err(error) = header.check_part(part, &data) {
                    damaged.push((header.id, error));
                    continue;
                }
                tally.bytes += bytes;
                parts.push(((header.id, part), data));
            }
            let (shelf, observer) = (self.to.1, self.observer);
            self.to.0.transact(Transaction::Write, |db| {
                shelf.write(db, parts).map_err(|error| match ErrorKind::of(&error) {
                    ErrorKind::Unique => {
                        DbError::new(ErrorKind::Busy, "another node is uploading the same session").into()
                    }
                    _ => error,
                })?;
                for (session, hash) in completed.into_values().filter(|_| is_upload) {
                    crate::hub::advance(db, session, hash)?;
                }
                observer.reached(points[0])
            })?;
            observer.reached(points[1])?;
            observer.advance(batch.iter().map(|part| part.bytes).sum());
        }
        Ok(())
    }
}

/// Whole sessions in a row share a span, so that many small ones take one query.
fn spans_of(batch: &[Lacking<'_>]) -> Vec<Span> {
    let spans = batch.chunk_by(|a, b| a.header.id == b.header.id).filter_map(|lacking| {
        let (first, last) =
            lacking.iter().map(|part| part.part).filter(|part| *part != HEADER_PART).minmax().into_option()?;
        let is_to_the_end = last as usize == lacking[0].header.parts.len();
        Some(Span { parts: first..=if is_to_the_end { LAST } else { last }, ..Span::header(lacking[0].header.id) })
    });
    let joined = spans.coalesce(|a, b| {
        if a.origin == b.origin && a.parts == b.parts && a.sessions.end() + 1 == *b.sessions.start() {
            Ok(Span { sessions: *a.sessions.start()..=*b.sessions.end(), ..a })
        } else {
            Err((a, b))
        }
    });
    joined.collect()
}
