//! For a process that stays up: a look that is far cheaper than a sync, and how often to take it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use chrono::{Datelike, Local, Timelike};
use hubcap_engine::{Address, Database, Open, Row, Transaction};
use hubcap_model::Value;
use serde::{Deserialize, Serialize};

use crate::memo::Slot;
use crate::node::{Identity, Node, State};
use crate::{Unobserved, hub, logs, mail, store};

const HOURS_OF_A_WEEK: usize = 7 * 24;
/// The looks are this many to the gap that is expected between two changes.
const LOOKS_A_GAP: u32 = 10;

/// A file's time may not show a second change within this.
const FILE_TIME_GRAIN: Duration = Duration::from_secs(2);

/// Watches a node and its hub, and holds no lock.
pub struct Lookout {
    node: Watched,
    hub: Watched,
    origin: Value,
    /// Each gives a row with a 1 if there is something to send.
    local_looks: Vec<String>,
    /// What the hub showed before the last sync.
    mark: Vec<Row>,
    folder_stamp: Option<u64>,
}

/// A server stays connected. A file is open only during a look: an idle connection keeps its WAL alive, and would lay that
/// over a backup that is put in its place.
struct Watched {
    address: Address,
    open: fn(&Address, Open) -> Result<Box<dyn Database>>,
    db: Option<Box<dyn Database>>,
    stamp: Option<FileStamp>,
}

/// The size and time of each of a database's files.
type FileStamp = Vec<(PathBuf, u64, SystemTime)>;

impl Watched {
    fn take(&mut self) -> Result<Box<dyn Database>> {
        self.db.take().map_or_else(|| (self.open)(&self.address, Open::Existing), Ok)
    }

    fn put_back(&mut self, db: Box<dyn Database>) {
        self.db = self.address.file().is_none().then_some(db);
    }

    fn visit<T>(&mut self, work: impl FnOnce(&mut dyn Database) -> Result<T>) -> Result<T> {
        let mut db = self.take()?;
        work(&mut *db).inspect(|_| self.put_back(db))
    }

    /// `None` where it would prove nothing. Windows may leave a file's time as it is until its writer closes it.
    fn stamp(&self) -> Option<FileStamp> {
        let paths = self.address.written_files().ok().filter(|paths| cfg!(unix) && !paths.is_empty())?;
        let files = paths.into_iter().filter_map(|path| Some((path.metadata().ok()?, path)));
        let is_settled = |time: &SystemTime| time.elapsed().is_ok_and(|age| age > FILE_TIME_GRAIN);
        files.map(|(file, path)| Some((path, file.len(), file.modified().ok().filter(is_settled)?))).collect()
    }

    /// Opening a file reads its whole schema, so one that is as it was at the last look is left alone.
    fn look(&mut self, has_news: impl FnOnce(&mut dyn Database) -> Result<bool>) -> Result<bool> {
        let (before, now) = (self.stamp.take(), self.stamp());
        self.stamp.clone_from(&now);
        if now.is_some() && now == before { Ok(false) } else { self.visit(has_news) }
    }
}

impl Lookout {
    pub fn open(address: &Address, hub: Option<&Address>) -> Result<Self> {
        let mut node = Watched { address: address.clone(), open: Address::open, db: None, stamp: None };
        let identity = node.visit(Identity::read)?.context("it is no node any more")?;
        let address = hub.cloned().map_or_else(|| Address::parse(&identity.hub), Ok)?;
        let hub = Watched { address, open: Address::open_hub, db: None, stamp: None };
        Ok(Self { node, hub, origin: Value::Null, local_looks: Vec::new(), mark: Vec::new(), folder_stamp: None })
    }

    /// Follows a sync, which may have changed the tables.
    pub fn refresh(&mut self) -> Result<()> {
        let node = Node::load(self.node.take()?, &self.node.address, Rc::new(Unobserved))?;
        let live = node.tables_in(State::Live);
        self.local_looks = logs::entry_tests(&*node.db, live.iter().map(|table| &node.schema.logs[*table]));
        self.local_looks.push(store::in_dialect(&*node.db, mail::COMMANDS.get("any_new")));
        self.origin = node.identity.origin.into();
        self.node.put_back(node.db);
        Ok(())
    }

    /// Whether a sync would have something to do that the last one had not.
    pub fn has_news(&mut self) -> Result<bool> {
        let on_hub = self.hub.look(|db| {
            let mark =
                db.query(&store::in_dialect(db, hub::SQL.get("glance")), &[self.origin.clone(), self.origin.clone()])?;
            Ok(std::mem::replace(&mut self.mark, mark) != self.mark)
        })?;
        let here = self.node.look(|db| {
            let stamp = db.files().map(|files| files.stamp()).transpose()?;
            let mut has_news = std::mem::replace(&mut self.folder_stamp, stamp) != stamp;
            for sql in &self.local_looks {
                has_news = has_news || db.query(sql, &[])?.iter().flatten().any(|flag| *flag == Value::Int(1));
            }
            Ok(has_news)
        })?;
        Ok(on_hub || here)
    }

    pub fn keep(&mut self, rhythm: &Rhythm) -> Result<()> {
        self.node.visit(|db| db.transact(Transaction::Write, |db| Slot::Rhythm.write(db, rhythm)))
    }
}

impl Node {
    pub fn rhythm(&mut self) -> Result<Rhythm> {
        Slot::Rhythm.read(&mut *self.db)
    }
}

/// How many syncs have moved something in each hour of the week, by local time.
#[derive(Default, Serialize, Deserialize)]
pub struct Rhythm {
    /// Each week counts half as much as the one after it.
    past: BTreeMap<usize, f64>,
    hour: usize,
    count: u32,
}

impl Rhythm {
    pub fn hour_of_the_week() -> usize {
        let now = Local::now();
        (now.weekday().num_days_from_monday() * 24 + now.hour()) as usize % HOURS_OF_A_WEEK
    }

    /// Says whether an hour has ended.
    pub fn note(&mut self, hour: usize, has_traffic: bool) -> bool {
        let has_ended = hour != self.hour;
        if has_ended {
            let count = f64::from(std::mem::take(&mut self.count));
            self.past
                .entry(std::mem::replace(&mut self.hour, hour))
                .and_modify(|mean| *mean = mean.midpoint(count))
                .or_insert(count);
        }
        self.count += u32::from(has_traffic);
        has_ended
    }

    /// `quiet` is the time since a sync last moved something.
    pub fn interval(&self, quiet: Duration, least: Duration, most: Duration) -> Duration {
        let usual = self.past.get(&self.hour).and_then(|count| Duration::try_from_secs_f64(3600.0 / count).ok());
        (usual.map_or(quiet, |usual| usual.min(quiet)) / LOOKS_A_GAP).min(most).max(least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_follows_the_traffic_now_and_in_past_weeks() {
        let seconds = |rhythm: &Rhythm, quiet| {
            rhythm.interval(Duration::from_secs(quiet), Duration::from_secs(1), Duration::from_secs(300)).as_secs()
        };
        let mut rhythm = Rhythm::default();
        assert_eq!([0, 100, 86_400].map(|quiet| seconds(&rhythm, quiet)), [1, 10, 300]);
        (0..60).for_each(|_| _ = rhythm.note(9, true));
        rhythm.note(10, false);
        assert_eq!(seconds(&rhythm, 86_400), 300);
        rhythm.note(9, false);
        assert_eq!(
            [0, 86_400].map(|quiet| seconds(&rhythm, quiet)),
            [1, 6],
            "a change a minute at this hour last week"
        );
        rhythm.note(10, false);
        rhythm.note(9, false);
        assert_eq!(seconds(&rhythm, 86_400), 12, "and none in the week after");
    }
}
