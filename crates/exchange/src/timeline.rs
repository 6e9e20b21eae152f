//! Reading changes back out of stored sessions: in key order, or by key, and in bounded memory either way.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use anyhow::{Context, Result};
use hubcap_engine::Database;
use hubcap_model::{Key, Seen, SessionId};
use hubcap_session::merge::Version;
use hubcap_session::{BlobEntry, Change, Header, blob};
use itertools::Itertools;

use crate::job::Job;
use crate::schema::Schema;
use crate::shelf::{self, Absent, Shelf, Span};

/// Blobs are loaded together until they reach the size of a full one, or this number.
const LOAD_BLOBS: usize = 512;
const CACHE_WEIGHT: usize = 16 << 20;

#[derive(Clone)]
pub struct Recorded {
    pub session: Rc<Header>,
    pub change: Change,
}

impl Recorded {
    pub fn version(&self, incoming: bool) -> Version<'_> {
        Version { session: &self.session, change: &self.change, incoming }
    }
}

/// One blob of one session.
#[derive(Clone)]
struct Source {
    session: Rc<Header>,
    table: usize,
    blob: usize,
    places: Rc<[Option<usize>]>,
    /// Its table only sends, so it may never have been downloaded.
    may_be_skipped: bool,
}

impl Source {
    fn entry(&self) -> &BlobEntry {
        &self.session.tables[self.table].blobs[self.blob]
    }

    fn id(&self) -> (SessionId, u32) {
        (self.session.id, self.entry().parts.start)
    }
}

/// One table's blobs in some sessions, by their first key.
#[derive(Clone, Default)]
pub struct Timeline(Vec<Source>);

impl Timeline {
    /// A timeline for each table of `schema`.
    pub fn of_each(schema: &Schema, sessions: &[Rc<Header>]) -> Result<Vec<Self>> {
        let mut timelines = vec![Self::default(); schema.tables.len()];
        for session in sessions {
            for (table, changes) in session.tables.iter().enumerate() {
                let Some(ours) = schema.table_named(&changes.layout.table) else { continue };
                let places: Rc<[_]> = schema.tables[ours].places_of(&changes.layout)?.into();
                let source = |blob| Source {
                    session: Rc::clone(session),
                    table,
                    blob,
                    places: Rc::clone(&places),
                    may_be_skipped: schema.tables[ours].only_sends(),
                };
                timelines[ours].0.extend((0..changes.blobs.len()).map(source));
            }
        }
        timelines.iter_mut().for_each(|timeline| timeline.0.sort_by(|a, b| a.entry().first.cmp(&b.entry().first)));
        Ok(timelines)
    }

    /// For the retained sessions that `until` includes and `after` does not.
    pub fn between(db: &mut dyn Database, schema: &Schema, after: &Seen, until: &Seen) -> Result<Vec<Self>> {
        Self::of_each(schema, &Shelf::Retained.headers(db, &Span::headers_between(after, until))?)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether this node has all the blobs.
    pub fn is_retained(&self, db: &mut dyn Database) -> Result<bool> {
        let spans = self.0.iter().map(|source| Span::parts(source.session.id, &source.entry().parts)).collect_vec();
        Ok(Shelf::Retained.list(db, &spans)?.len() >= self.0.iter().map(|source| source.entry().parts.len()).sum())
    }

    pub fn rows(&self) -> usize {
        self.0.iter().map(|source| source.entry().rows).sum()
    }

    /// The part of this timeline whose blobs pass `test`.
    pub fn only(&self, test: impl Fn(&Header, &BlobEntry) -> bool) -> Self {
        Self(self.0.iter().filter(|source| test(&source.session, source.entry())).cloned().collect())
    }

    pub fn stream(&self) -> Stream<'_> {
        Stream { unread: &self.0, ahead: None, carried: Vec::new() }
    }
}

/// The changes of some blobs, blob by blob.
type Decoding = Job<Result<Vec<Vec<Change>>>>;

/// All of a timeline's changes in key order.
pub struct Stream<'a> {
    unread: &'a [Source],
    /// The blobs that are being decoded while the caller works on the last chunk.
    ahead: Option<(&'a [Source], Decoding)>,
    /// Changes whose keys an unread blob may have too.
    carried: Vec<Recorded>,
}

impl Stream<'_> {
    /// The next changes. All those of one key come in one chunk.
    pub fn next_chunk(&mut self, reader: &Reader, db: &mut dyn Database) -> Result<Option<Vec<Recorded>>> {
        if self.ahead.is_none() {
            self.read_ahead(reader, db)?;
        }
        while let Some((sources, decoding)) = self.ahead.take() {
            let decoded = decoding.finish()?;
            self.read_ahead(reader, db)?;
            let mut chunk = std::mem::take(&mut self.carried);
            let is_merged = sources.len() > 1 || !chunk.is_empty();
            for (source, changes) in sources.iter().zip(decoded) {
                chunk
                    .extend(changes.into_iter().map(|change| Recorded { session: Rc::clone(&source.session), change }));
            }
            if is_merged {
                chunk.sort_by(|a, b| a.change.key.cmp(&b.change.key));
            }
            if let Some(next) = self.ahead.as_ref().and_then(|(sources, _)| sources.first()) {
                self.carried =
                    chunk.split_off(chunk.partition_point(|recorded| recorded.change.key < next.entry().first));
            }
            if !chunk.is_empty() {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    fn read_ahead(&mut self, reader: &Reader, db: &mut dyn Database) -> Result<()> {
        if !self.unread.is_empty() {
            let sources = next_load(&mut self.unread);
            self.ahead = Some((sources, reader.load(db, sources)?));
        }
        Ok(())
    }
}

fn next_load<'a>(sources: &mut &'a [Source]) -> &'a [Source] {
    let (mut rows, mut weight) = (0, 0);
    let fitting = sources.iter().take(LOAD_BLOBS).take_while(|source| {
        (rows, weight) = (rows + source.entry().rows, weight + source.entry().weight);
        rows <= blob::MAX_ROWS && weight <= blob::TARGET_WEIGHT
    });
    let count = fitting.count().max(1);
    sources.split_off(..count).unwrap_or_default()
}

/// Decodes blobs, and keeps the latest that were searched, since successive searches move along the keys.
pub struct Reader {
    shelf: Shelf,
    is_lenient: bool,
    cache: HashMap<(SessionId, u32), Vec<Change>>,
    /// Oldest first, with sizes.
    cached: VecDeque<((SessionId, u32), usize)>,
    cached_bytes: usize,
}

impl Reader {
    pub fn new(shelf: Shelf) -> Self {
        Self { shelf, is_lenient: false, cache: HashMap::new(), cached: VecDeque::new(), cached_bytes: 0 }
    }

    /// Takes a blob that was never downloaded for an empty one.
    pub fn lenient() -> Self {
        Self { is_lenient: true, ..Self::new(Shelf::Retained) }
    }

    fn load(&self, db: &mut dyn Database, sources: &[Source]) -> Result<Decoding> {
        let spans = sources.iter().map(|source| Span::parts(source.session.id, &source.entry().parts)).collect_vec();
        let mut parts = self.shelf.read(db, &spans)?;
        let blobs = sources.iter().map(|source| {
            let Source { session, table, places, .. } = source;
            let bytes = match shelf::take_blob(&mut parts, session, &source.entry().parts) {
                Err(error) if error.is::<Absent>() && (self.is_lenient || source.may_be_skipped) => None,
                bytes => Some(bytes?),
            };
            Ok((session.tables[*table].layout.clone(), places.to_vec(), bytes, session.id.number, session.node.clone()))
        });
        let blobs = blobs.collect::<Result<Vec<_>>>()?;
        Ok(Job::start(sources.iter().map(|source| source.entry().weight).sum(), move || {
            let decoded = blobs.into_iter().map(|(layout, places, bytes, number, node)| {
                bytes
                    .map_or(Ok(Vec::new()), |bytes| blob::decode(&layout, &places, &bytes))
                    .with_context(|| format!("session {number} of {node} is malformed"))
            });
            decoded.collect()
        }))
    }

    /// The changes in `timeline` for each of `keys`, which are sorted.
    pub fn find(&mut self, db: &mut dyn Database, timeline: &Timeline, keys: &[&Key]) -> Result<Vec<Vec<Recorded>>> {
        let mut found = vec![Vec::new(); keys.len()];
        let within = |source: &Source| {
            let entry = source.entry();
            keys.partition_point(|key| **key < entry.first)..keys.partition_point(|key| **key <= entry.last)
        };
        let mut search = |source: &Source, changes: &[Change]| {
            let mut add = |at: usize, change: &Change| {
                found[at].push(Recorded { session: Rc::clone(&source.session), change: change.clone() });
            };
            if within(source).len() < changes.len() {
                let position = |at: usize| changes.binary_search_by(|change| change.key.cmp(keys[at])).ok();
                within(source).for_each(|at| position(at).into_iter().for_each(|nth| add(at, &changes[nth])));
            } else {
                changes
                    .iter()
                    .for_each(|change| keys.binary_search(&&change.key).into_iter().for_each(|at| add(at, change)));
            }
        };
        let mut unloaded = Vec::new();
        for source in timeline.0.iter().filter(|source| !within(source).is_empty()) {
            match self.cache.get(&source.id()) {
                Some(changes) => search(source, changes),
                None => unloaded.push(source.clone()),
            }
        }
        let mut unloaded = unloaded.as_slice();
        while !unloaded.is_empty() {
            let sources = next_load(&mut unloaded);
            for (source, changes) in sources.iter().zip(self.load(db, sources)?.finish()?) {
                search(source, &changes);
                self.keep(source, changes);
            }
        }
        Ok(found)
    }

    fn keep(&mut self, source: &Source, changes: Vec<Change>) {
        let bytes = source.entry().weight;
        self.cached_bytes += bytes;
        while self.cached_bytes > CACHE_WEIGHT
            && let Some((oldest, bytes)) = self.cached.pop_front()
        {
            self.cache.remove(&oldest);
            self.cached_bytes -= bytes;
        }
        self.cached.push_back((source.id(), bytes));
        self.cache.insert(source.id(), changes);
    }
}

/// Every session that a node has applied and retains, read only if a key turns out to need it.
pub struct WholeHistory {
    applied: Seen,
    /// Tables that are to seem without a past.
    blank: Vec<usize>,
    timelines: Option<Vec<Timeline>>,
}

impl WholeHistory {
    pub fn of(applied: Seen) -> Self {
        Self { applied, blank: Vec::new(), timelines: None }
    }

    pub fn without(self, blank: &[usize]) -> Self {
        Self { blank: blank.to_vec(), ..self }
    }

    pub fn find(
        &mut self,
        reader: &mut Reader,
        db: &mut dyn Database,
        schema: &Schema,
        table: usize,
        keys: &[&Key],
    ) -> Result<Vec<Vec<Recorded>>> {
        if keys.is_empty() || self.blank.contains(&table) {
            return Ok(vec![Vec::new(); keys.len()]);
        }
        let timelines = match &mut self.timelines {
            Some(timelines) => timelines,
            unread => unread.insert(Timeline::between(db, schema, &Seen::default(), &self.applied)?),
        };
        reader.find(db, &timelines[table], keys)
    }
}
