//! Carrying sessions from one database to another, so that a broken link costs little.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hubcap_engine::{Database, DbError, ErrorKind, Transaction};
use hubcap_model::{Seen, SessionId};
use hubcap_session::{HEADER_PART, Header, Keys, PART_BYTES, WrongKey};
use itertools::Itertools;

use crate::caps::Caps;
use crate::node::Identity;
use crate::scoping::Wants;
use crate::shelf::{Absent, LAST, Parts, Shelf, Span, headers_at_once, sound_header, sound_part, tag};
use crate::{Observer, Tally, hub};

const MOST_BYTES: usize = 4 << 20;
const SESSIONS_PER_ROUND: u32 = 5000;

/// Copies sessions in transactions that start at a part and grow to an eighth of what has been sent, so that a link
/// which keeps breaking wastes no more than that share.
pub struct Transfer<'a> {
    pub from: (&'a mut dyn Database, Shelf),
    pub to: (&'a mut dyn Database, Shelf),
    pub identity: &'a Identity,
    /// Without it, every part is copied.
    pub wants: Option<Wants>,
    pub caps: &'a Caps,
    pub observer: &'a dyn Observer,
    /// What has been committed, also if the run then fails.
    pub tally: &'a mut Tally,
}

/// A session that could not be read. Nothing of its origin is copied beyond it.
pub struct Damaged {
    pub session: SessionId,
    pub error: anyhow::Error,
}

impl Damaged {
    pub fn is_only_locked(&self) -> bool {
        self.error.is::<WrongKey>()
    }

    /// Whether an upload stopped at another node's session of which this one has only its own share.
    pub fn is_skipped_by(&self, identity: &Identity) -> bool {
        self.error.is::<Absent>() && self.session.origin != identity.origin
    }

    pub fn describe(&self, name: &str, is_on_hub: bool) -> String {
        let (number, error) = (self.session.number, &self.error);
        match is_on_hub {
            true if self.is_only_locked() => format!("session {number} of {name} waits on the hub: {error:#}"),
            true => format!(
                "session {number} of {name} is damaged on the hub: {error:#}; a node that has it replaces it at its next sync"
            ),
            false => format!("session {number} of {name} is damaged in this node's rpl_blob: {error:#}"),
        }
    }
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
    fn keys_for(&self, shelf: Shelf) -> Keys {
        if matches!(shelf, Shelf::Hub(_)) { self.identity.keys.clone() } else { Keys::default() }
    }

    /// Uploads a session once more, in place of this node's copy and beside the others'.
    pub fn replace(&mut self, session: SessionId) -> Result<Vec<Damaged>> {
        let mut stored = self.from.1.read(self.from.0, &[Span::header(session)])?;
        let (mut damaged, headers) = match self.decode(session, &mut stored) {
            Ok(header) => (Vec::new(), [header]),
            Err(error) => return Ok(vec![Damaged { session, error }]),
        };
        self.to.1.remove(self.to.0, &[Span::of(session)])?;
        self.copy(&self.lacking(&headers, &HashSet::new()), &mut damaged).map(|()| damaged)
    }

    /// Copies what `until` includes and `after` does not, and moves `after` on.
    pub fn run(&mut self, after: &mut Seen, until: &Seen) -> Result<Vec<Damaged>> {
        let (mut damaged, mut done, mut stopped) = (Vec::new(), after.clone(), HashSet::new());
        loop {
            let mut room = u32::try_from(headers_at_once(until.iter().count()))?.min(SESSIONS_PER_ROUND);
            let page = |last: SessionId| {
                let first = done.last_of(last.origin);
                let number = last.number.min(first + room);
                room -= number.saturating_sub(first);
                SessionId { number, ..last }
            };
            let round: Seen = until.iter().filter(|last| !stopped.contains(&last.origin)).map(page).collect();
            let spans = Span::headers_between(&done, &round);
            if spans.is_empty() {
                return Ok(damaged);
            }
            let mut encoded = self.from.1.read(self.from.0, &spans)?;
            let mut headers = Vec::new();
            for id in spans
                .iter()
                .flat_map(|span| span.sessions.clone().map(|number| SessionId { origin: span.origin, number }))
            {
                if !stopped.contains(&id.origin) {
                    match self.decode(id, &mut encoded) {
                        Ok(header) => headers.push(header),
                        Err(error) => {
                            damaged.extend(stopped.insert(id.origin).then_some(Damaged { session: id, error }))
                        }
                    }
                }
            }
            let whole = spans.into_iter().map(|span| Span { parts: HEADER_PART..=LAST, ..span }).collect_vec();
            let mut present = self.to.1.list(self.to.0, &whole)?;
            if matches!(self.to.1, Shelf::Hub(_)) {
                self.announce_present(&headers, &mut present)?;
            }
            self.copy(&self.lacking(&headers, &present), &mut damaged)?;
            stopped.extend(damaged.iter().map(|damaged| damaged.session.origin));
            round.iter().for_each(|last| done.advance(last));
            round.iter().filter(|last| !stopped.contains(&last.origin)).for_each(|last| after.advance(last));
        }
    }

    /// A header that is on the hub before its time may be another one, and then only its key can refuse ours.
    fn announce_present(
        &mut self,
        headers: &[(Header, Vec<u8>)],
        present: &mut HashSet<(SessionId, u32, i64)>,
    ) -> Result<()> {
        for (header, encoded) in headers {
            let place = (header.id, HEADER_PART, 0);
            if present.contains(&place) {
                let copies = self.to.1.read(self.to.0, &[Span::header(header.id)])?.into_values().concat();
                if sound_header(copies, &self.identity.keys).is_ok_and(|(_, stored)| stored == *encoded) {
                    hub::advance(self.to.0, header.id, Header::hash_of(encoded))?;
                } else {
                    present.remove(&place);
                }
            }
        }
        Ok(())
    }

    fn decode(&self, id: SessionId, encoded: &mut Parts) -> Result<(Header, Vec<u8>)> {
        let (header, bytes) =
            sound_header(encoded.remove(&(id, HEADER_PART)).unwrap_or_default(), &self.keys_for(self.from.1))?;
        ensure!(header.id == id && header.network == self.identity.network, "another session stands in its place");
        Ok((header, bytes))
    }

    fn copy(&mut self, lacking: &[Lacking<'_>], damaged: &mut Vec<Damaged>) -> Result<()> {
        let is_upload = matches!(self.to.1, Shelf::Hub(_));
        let points = if is_upload {
            ["upload.before_commit", "upload.after_commit"]
        } else {
            ["download.before_commit", "download.after_commit"]
        };
        self.observer
            .start(if is_upload { "uploading" } else { "downloading" }, lacking.iter().map(|part| part.bytes).sum());
        let (mut rest, mut sent, keys) = (lacking, 0, self.keys_for(self.to.1));
        while !rest.is_empty() {
            let (mut bytes, began, rate) = (0, Instant::now(), self.caps.bytes_a_second());
            let most = rate.map_or((sent / 8).clamp(PART_BYTES, MOST_BYTES), |rate| rate.min(PART_BYTES));
            let fitting = rest.iter().take_while(|part| {
                bytes += part.bytes;
                bytes <= most
            });
            let batch = rest.split_off(..fitting.count().max(1)).unwrap_or_default();
            let mut read = self.from.1.read(self.from.0, &spans_of(batch))?;
            let (mut parts, mut completed, mut tally) = (Vec::new(), BTreeMap::new(), Tally::default());
            for &Lacking { header, part, bytes, encoded } in batch {
                if damaged.iter().any(|Damaged { session, .. }| {
                    session.origin == header.id.origin && session.number <= header.id.number
                }) {
                    continue;
                }
                let data = match encoded {
                    Some(encoded) => {
                        completed.insert(header.id.origin, (header.id, Header::hash_of(encoded)));
                        tally.sessions += 1;
                        tally.rows += header.rows();
                        keys.seal(encoded)
                    }
                    None => match sound_part(read.remove(&(header.id, part)).unwrap_or_default(), header, part) {
                        Ok(data) => data,
                        Err(error) => {
                            damaged.push(Damaged { session: header.id, error });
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
                    ErrorKind::Unique => DbError {
                        rolled_back: true,
                        ..DbError::new(ErrorKind::Busy, "another node is uploading the same session")
                    }
                    .into(),
                    _ => error,
                })?;
                for (session, hash) in completed.into_values().filter(|_| is_upload) {
                    hub::advance(db, session, hash)?;
                }
                observer.reached(points[0])
            })?;
            *self.tally += tally;
            sent += tally.bytes;
            observer.reached(points[1])?;
            observer.advance(batch.iter().map(|part| part.bytes).sum());
            if let Some(rate) = rate {
                std::thread::sleep(
                    Duration::from_secs_f64(tally.bytes as f64 / rate as f64).saturating_sub(began.elapsed()),
                );
            }
        }
        Ok(())
    }

    fn lacking<'a>(
        &self,
        headers: &'a [(Header, Vec<u8>)],
        present: &HashSet<(SessionId, u32, i64)>,
    ) -> Vec<Lacking<'a>> {
        let mut lacking = Vec::new();
        for (header, encoded) in headers {
            let spared = self.wants.as_ref().map(|wants| wants.spared(header)).unwrap_or_default();
            let parts = header.numbered_parts().filter(|(part, listed)| {
                !spared.contains(part) && !present.contains(&(header.id, *part, tag(listed.hash)))
            });
            lacking.extend(parts.map(|(part, listed)| Lacking { header, part, bytes: listed.bytes, encoded: None }));
            if !present.contains(&(header.id, HEADER_PART, 0)) {
                lacking.push(Lacking { header, part: HEADER_PART, bytes: encoded.len(), encoded: Some(encoded) });
            }
        }
        lacking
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
