//! One table with natural keys, against an oracle.
//!
//! The oracle hears of each edit from the application, and learns from the nodes only when they packed and what they
//! had applied by then. It works out the rows from the whole history at once, knowing nothing of order of arrival.

use std::collections::BTreeMap;

use hubcap_exchange::Selection;
use itertools::Itertools;
use rand::RngExt;
use rand::rngs::StdRng;

use super::{Workload, trace};
use crate::harness::Db;

const KEYS: i64 = 4;

/// What one node did to one row between two packs. Each `i64` pair is a time and a value.
#[derive(Clone, Debug, Default)]
struct Deed {
    existed: bool,
    presence: Option<(i64, bool)>,
    cells: [Option<(i64, i64)>; 2],
    count: i64,
}

#[derive(Debug)]
struct Session {
    origin: i64,
    number: i64,
    seen: BTreeMap<i64, i64>,
    deeds: BTreeMap<i64, Deed>,
}

impl Session {
    fn has_seen(&self, other: &Self) -> bool {
        !std::ptr::eq(self, other) && self.seen.get(&other.origin).is_some_and(|last| *last >= other.number)
    }
}

#[derive(Default)]
pub struct MergeRule {
    unpacked: BTreeMap<usize, BTreeMap<i64, Deed>>,
    history: Vec<Session>,
    last_value: i64,
}

impl Workload for MergeRule {
    fn prepare(node: &Db, is_first: bool) -> Selection {
        if is_first {
            node.sql("CREATE TABLE t (k INT PRIMARY KEY, a INTEGER, b INTEGER, n INTEGER)");
        }
        Selection { all: true, counters: vec!["t.n".into()], natural_keys: vec!["t".into()], ..Selection::default() }
    }

    fn edit(&mut self, nth: usize, node: &Db, time: i64, rng: &mut StdRng) {
        let (key, step) = (rng.random_range(0..KEYS), rng.random_range(1..9));
        self.last_value += 1;
        let value = self.last_value;
        let exists = !node.query(&format!("SELECT 1 FROM t WHERE k = {key}")).is_empty();
        let deed =
            self.unpacked.entry(nth).or_default().entry(key).or_insert(Deed { existed: exists, ..Deed::default() });
        let roll = rng.random_range(0..100);
        if exists && roll < 25 {
            node.sql(&format!("DELETE FROM t WHERE k = {key}"));
            *deed = Deed { existed: deed.existed, presence: Some((time, false)), ..Deed::default() };
        }
        if !exists || roll < 8 {
            node.sql(&format!("INSERT INTO t VALUES ({key}, {value}, -{value}, {step})"));
            *deed = Deed {
                existed: deed.existed,
                presence: Some((time, true)),
                cells: [Some((time, value)), Some((time, -value))],
                count: step,
            };
        } else if roll >= 70 {
            node.sql(&format!("UPDATE t SET n = n + {step} WHERE k = {key}"));
            deed.count += step;
            // The counter's own time raises later stamps, so it is kept beside the others.
            self.unpacked.entry(nth).or_default().entry(key + KEYS).or_default().presence = Some((time, true));
        } else if roll >= 25 {
            let column = rng.random_range(0..2);
            node.sql(&format!("UPDATE t SET {} = {value} WHERE k = {key}", ["a", "b"][column]));
            deed.cells[column] = Some((time, value));
        }
        trace(node, || format!("edits {key} at {time}, and has {}", node.rows("SELECT * FROM t ORDER BY k")));
    }

    fn packed(&mut self, nth: usize, node: &Db) {
        let origin = node.number("SELECT origin FROM rpl_node");
        let heads = node.query("SELECT origin, last_session FROM rpl_databases");
        let seen: BTreeMap<_, _> =
            heads.iter().map(|row| (row[0].as_int().unwrap(), row[1].as_int().unwrap())).collect();
        let mut deeds = self.unpacked.remove(&nth).unwrap_or_default();
        for key in 0..KEYS {
            let came_and_went =
                deeds.get(&key).is_some_and(|deed| !deed.existed && matches!(deed.presence, Some((_, false))));
            deeds.retain(|known, _| !came_and_went || known % KEYS != key);
        }
        let mut session = Session { origin, number: seen.get(&origin).copied().unwrap_or(0), seen, deeds };
        let mut floors = BTreeMap::new();
        for (key, deed) in self.history.iter().filter(|other| session.has_seen(other)).flat_map(|other| &other.deeds) {
            let times = deed.cells.iter().flatten().map(|cell| cell.0).chain(deed.presence.map(|presence| presence.0));
            let floor = floors.entry(key % KEYS).or_insert(0);
            *floor = times.map(|time| time + 1).fold(*floor, i64::max);
        }
        for (key, deed) in &mut session.deeds {
            let times = deed
                .cells
                .iter_mut()
                .flatten()
                .map(|cell| &mut cell.0)
                .chain(deed.presence.as_mut().map(|presence| &mut presence.0));
            times.for_each(|time| *time = (*time).max(floors.get(&(key % KEYS)).copied().unwrap_or(0)));
        }
        self.history.extend((!session.deeds.is_empty()).then_some(session));
    }

    fn check(&self, nodes: &[Db]) {
        let expected = (0..KEYS).filter_map(|key| self.expected(key)).join("; ");
        for node in nodes {
            assert_eq!(node.rows("SELECT * FROM t ORDER BY k"), expected, "on {}", node.name);
            assert_eq!(node.number("SELECT COUNT(*) FROM rpl_held"), 0);
        }
    }
}

impl MergeRule {
    /// Of the writes that no other has seen, the latest.
    fn winner<T>(&self, key: i64, write: impl Fn(&Deed) -> Option<(i64, T)>) -> Option<(&Session, T)> {
        let writes = || self.history.iter().filter_map(|session| Some((session, write(session.deeds.get(&key)?)?)));
        let unseen = writes().filter(|(session, _)| !writes().any(|(other, _)| other.has_seen(session)));
        unseen.max_by_key(|(session, (time, _))| (*time, session.origin)).map(|(session, (_, value))| (session, value))
    }

    fn expected(&self, key: i64) -> Option<String> {
        let (creator, _) = self.winner(key, |deed| deed.presence).filter(|(_, exists)| *exists)?;
        let [a, b] = [0, 1].map(|column| self.winner(key, |deed| deed.cells[column]).unwrap().1);
        let unseen = self
            .history
            .iter()
            .filter(|session| !creator.has_seen(session))
            .filter_map(|session| session.deeds.get(&key));
        let added: i64 = unseen.filter(|deed| deed.presence.is_none()).map(|deed| deed.count).sum();
        Some(format!("{key},{a},{b},{}", creator.deeds[&key].count + added))
    }
}
