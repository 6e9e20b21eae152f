//! Carrying sessions from one database to another, so that a broken link costs little.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, ensure};
use hubcap_engine::{Database, DbError, ErrorKind, Transaction};
use hubcap_model::{Origin, Seen, SessionId};
use hubcap_session::{HEADER_PART, Header, PART_BYTES, SessionKind};
use itertools::Itertools;

use crate::shelf::{LAST, Parts, Shelf, Span, sound_header, sound_part, tag};

use crate::{Observer, Tally};

const SESSIONS_PER_ROUND: u32 = 5000;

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
    /// The whole part, if it is the header.
    encoded: Option<&'a [u8]>,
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
                    match self.decode(id, &mut encoded) {
                        Ok(header) => headers.push(header),
                        Err(error) => damaged.extend(stopped.insert(id.origin).then_some((id, error))),
                    }
                }
            }
            let whole = spans.into_iter().map(|span| Span { parts: HEADER_PART..=LAST, ..span }).collect_vec();
            let present = self.to.1.list(self.to.0, &whole)?;
            let is_upload = matches!(self.to.1, Shelf::Hub(_));
            let mut lacking = Vec::new();
            for (header, encoded) in &headers {
                let parts = header
                    .numbered_parts()
                    .filter(|(part, listed)| !present.contains(&(header.id, *part, tag(listed.hash))));
                lacking.extend(parts.map(|(part, listed)| Lacking {
                    header,
                    part,
                    bytes: listed.bytes,
                    encoded: None,
                }));
                // A header that has come to the hub since we looked may be another one, which only its key can tell.
                if (is_upload && header.kind != SessionKind::Letter) || !present.contains(&(header.id, HEADER_PART, 0))
                {
                    lacking.push(Lacking { header, part: HEADER_PART, bytes: encoded.len(), encoded: Some(encoded) });
                }
            }
            self.copy(&lacking, &mut tally, &mut damaged)?;
            for (id, error) in damaged {
                stopped.insert(id.origin);
                self.problems.push(format!(
                    "session {} of {} is damaged in rpl_blob{}: {error:#}; `hubcap replay` its archive file instead",
                    id.number,
                    name_of(id.origin),
                    if matches!(self.from.1, Shelf::Hub(_)) { " on the hub" } else { "" },
                ));
            }
            round.iter().for_each(|last| done.advance(last));
            round.iter().filter(|last| !stopped.contains(&last.origin)).for_each(|last| after.advance(last));
        }
    }

    fn decode(&self, id: SessionId, encoded: &mut Parts) -> Result<(Header, Vec<u8>)> {
        let (header, bytes) = sound_header(encoded.remove(&(id, HEADER_PART)).unwrap_or_default())?;
        ensure!(header.id == id && header.network == self.network, "another session stands in its place");
        Ok((header, bytes))
    }

    fn copy(
        &mut self,
        lacking: &[Lacking<'_>],
        tally: &mut Tally,
        damaged: &mut Vec<(SessionId, anyhow::Error)>,
    ) -> Result<()> {
        let is_upload = matches!(self.to.1, Shelf::Hub(_));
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
            for &Lacking { header, part, bytes, encoded } in batch {
                if damaged.iter().any(|(id, _)| id.origin == header.id.origin && id.number <= header.id.number) {
                    continue;
                }
                let data = match encoded {
                    Some(encoded) => {
                        completed.insert(header.id.origin, (header.id, Header::hash_of(encoded)));
                        tally.sessions += 1;
                        tally.rows += header.rows();
                        encoded.to_vec()
                    }
                    None => match sound_part(read.remove(&(header.id, part)).unwrap_or_default(), header, part) {
                        Ok(data) => data,
                        Err(error) => {
                            damaged.push((header.id, error));
                            continue;
                        }
                    },
                };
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
