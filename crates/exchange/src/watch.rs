//! For a process that stays up: a look that is far cheaper than a sync, and how often to take it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use chrono::Local;
use chrono::{Datelike, Timelike};
use hubcap_engine::{Address, Row, Transaction};
use hubcap_model::Value;
use serde::{Deserialize, Serialize};

use crate::hub::{self, Hub};
use crate::memo::Slot;
use crate::node::{Node, State};
use crate::{logs, mail, store};

const HOURS_OF_A_WEEK: usize = 7 * 24;
/// The looks are this many to the gap that is expected between two changes.
const LOOKS_A_GAP: u32 = 10;

/// Keeps a connection to a node and one to its hub, and holds no lock.
pub struct Lookout {
    node: Node,
    hub: Hub,
    /// Each gives a row with a 1 if there is something to send.
    local_looks: Vec<String>,
    hub_look: String,
    /// What the hub showed before the last sync.
    mark: Vec<Row>,
    file_stamp: Option<u64>,
}

impl Lookout {
    pub fn open(address: &Address, hub: Option<&Address>) -> Result<Self> {
        let node = Node::open_to_read(address)?;
        let hub = node.connect_hub(hub)?;
        let hub_look = store::in_dialect(&*hub.db, hub::SQL.get("glance"));
        Ok(Self { node, hub, local_looks: Vec::new(), hub_look, mark: Vec::new(), file_stamp: None })
    }

    /// Follows a sync, which may have changed the tables.
    pub fn refresh(&mut self) -> Result<()> {
        self.node.reload()?;
        let Node { db, schema, .. } = &self.node;
        self.local_looks =
            logs::entry_tests(&**db, self.node.tables_in(State::Live).iter().map(|table| &schema.logs[*table]));
        self.local_looks.push(store::in_dialect(&**db, mail::COMMANDS.get("any_new")));
        Ok(())
    }

    /// Whether a sync would have something to do that the last one had not.
    pub fn has_news(&mut self) -> Result<bool> {
        let origin = Value::from(self.node.identity.origin);
        let mark = self.hub.db.query(&self.hub_look, &[origin.clone(), origin])?;
        let mut has_news = std::mem::replace(&mut self.mark, mark) != self.mark;
        let stamp = self.node.db.files().map(|files| files.stamp()).transpose()?;
        has_news |= std::mem::replace(&mut self.file_stamp, stamp) != stamp;
        for sql in &self.local_looks {
            has_news = has_news || self.node.db.query(sql, &[])?.iter().flatten().any(|flag| *flag == Value::Int(1));
        }
        Ok(has_news)
    }

    pub fn keep(&mut self, rhythm: &Rhythm) -> Result<()> {
        self.node.db.transact(Transaction::Write, |db| Slot::Rhythm.write(db, rhythm))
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
