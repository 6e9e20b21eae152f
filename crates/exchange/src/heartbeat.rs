//! What each sync leaves on the hub for `status`: how the node stands, its traffic, and its last error.

use std::collections::HashMap;

use anyhow::Result;
use hubcap_engine::{Address, Database, Open, Row};
use hubcap_model::{Millis, Origin, Seen, Value};
use hubcap_session::Keys;
use hubcap_session::codec::{self, Hash};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::hub::{self, Hub, Roster};
use crate::node::{Identity, Node, SQL, State};
use crate::store::{self, Columns};
use crate::{Counts, SyncReport, conflicts};

pub const HOUR: Millis = 60 * 60 * 1000;
/// How far back the hub has each node's traffic.
pub const WEEK: Millis = 7 * 24 * HOUR;
/// An idle sync writes to the node's database at most this often, unless that is a replica.
pub const CONTACT_INTERVAL: Millis = 60_000;
const MOST_PROBLEMS: usize = 8;
const MOST_LETTERS: usize = 500;

/// What a node said of itself at its last sync.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Report {
    pub held: usize,
    pub conflicts: usize,
    pub seen: Seen,
    /// It waits for a table's rows, and will need the sessions around them.
    pub is_loading: bool,
    /// When it last had all that the hub had, unless that was at this sync.
    pub behind_since: Option<Millis>,
    pub version: String,
    pub clock_offset: Millis,
    pub is_replica: bool,
    pub pulse: Pulse,
    /// Sealed [`Details`], or nothing if there are none.
    details: Vec<u8>,
    /// The hub has all that was logged there before this time.
    #[serde(skip)]
    pub began_at: Millis,
}

/// The part of a report that names tables and values.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Details {
    /// In lower case, the network's tables of which the node does not have every row.
    pub lacked: Vec<String>,
    pub problems: Vec<String>,
    /// What is out of the ordinary, but was asked for.
    pub notes: Vec<String>,
    pub held_example: Option<String>,
    pub conflict_example: Option<String>,
}

/// One node's syncs in one hour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pulse {
    pub began_at: Millis,
    pub sent: usize,
    pub received: usize,
    /// The longest that it had gone without catching up.
    pub lag_minutes: i64,
}

/// What a node keeps of its last heartbeat.
#[derive(Clone, Debug, Default)]
pub struct Vitals {
    pub caught_up_at: Option<Millis>,
    pulse: Pulse,
    has_unsent_error: bool,
}

impl Vitals {
    pub fn from_row(row: &[Value]) -> Self {
        let pulse = row[1].as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        Self { caught_up_at: row[0].as_int(), pulse, has_unsent_error: row[2] == Value::Int(1) }
    }
}

impl Report {
    fn from_row(row: &Row) -> Result<(Origin, Self)> {
        Ok((row.origin(0)?, Self { began_at: row.int(2)?, ..codec::from_bytes(row.bytes(1)?)? }))
    }

    /// `None` without the key.
    pub fn details(&self, keys: &Keys) -> Option<Details> {
        if self.details.is_empty() {
            return Some(Details::default());
        }
        codec::unpack(&keys.open(self.details.clone()).ok()?).ok()
    }
}

/// With when the node had last caught up, at the end of that hour.
pub type PastHour = (Pulse, Option<Millis>);

impl Hub {
    pub fn reports(&mut self) -> Result<HashMap<Origin, Report>> {
        self.db.query(hub::SQL.get("reports"), &[])?.iter().map(Report::from_row).collect()
    }

    pub fn report_of(&mut self, origin: Origin) -> Result<Option<(Origin, Report)>> {
        let sql = format!("{} AND origin = ?", hub::SQL.get("reports"));
        self.db.query(&sql, &[origin.into()])?.first().map(Report::from_row).transpose()
    }

    /// Each with its time. A node can fail before it has ever reported.
    pub fn last_errors(&mut self, keys: &Keys) -> Result<HashMap<Origin, (Millis, String)>> {
        let error = |row: &Row| {
            let text = keys.open(row.bytes(1)?.to_vec()).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            Ok((row.origin(0)?, (row.int(2)?, text.unwrap_or_else(|error| format!("{error:#}")))))
        };
        self.db.query(hub::SQL.get("last_errors"), &[])?.iter().map(error).collect()
    }

    pub fn traffic(&mut self) -> Result<HashMap<Origin, Vec<PastHour>>> {
        let hour = |row: &Row| {
            let pulse =
                Pulse { began_at: row.int(1)?, sent: row.int(2)?, received: row.int(3)?, lag_minutes: row.int(4)? };
            anyhow::Ok((row.origin(0)?, (pulse, row[5].as_int())))
        };
        self.db.query(hub::SQL.get("traffic"), &[])?.iter().map(hour).process_results(|hours| hours.into_group_map())
    }

    fn send_last_error(&mut self, db: &mut dyn Database, identity: &Identity) -> Result<()> {
        for row in db.query(SQL.get("last_error"), &[])? {
            let sealed = identity.keys.seal(row.bytes(0)?);
            self.db.query(hub::SQL.get("fail"), &[sealed.into(), row[1].clone(), identity.origin.into()])?;
        }
        Ok(())
    }
}

/// Short, and fit for any database's character set.
pub fn abridged(text: &str, db: &dyn Database) -> String {
    let is_storable = |letter: char| letter != '\0' && (letter.is_ascii() || db.capabilities().stores_any_text);
    text.chars().take(MOST_LETTERS).map(|letter| if is_storable(letter) { letter } else { '?' }).collect()
}

/// Keeps the error of a run, and tells the hub unless that is what failed. It does not count as a contact, which says
/// that the hub has the node's changes.
pub fn note_failure(address: &Address, hub: Option<&Address>, error: &anyhow::Error, is_hub_away: bool) -> Result<()> {
    let mut db = address.open(Open::Existing)?;
    let Some(mut identity) = Identity::read(&mut *db)? else { return Ok(()) };
    let text = abridged(&format!("{error:#}"), &*db);
    db.query(&store::in_dialect(&*db, SQL.get("failed")), &[text.into()])?;
    if is_hub_away {
        return Ok(());
    }
    identity.keys = Keys::read(identity.key_file.as_deref())?;
    Hub::open(hub.unwrap_or(&Address::parse(&identity.hub)?), Open::Existing)?.send_last_error(&mut *db, &identity)
}

impl Node {
    /// The hub gets the report only if it has another, since that grows with the network.
    pub(crate) fn heartbeat(
        &mut self,
        hub: &mut Hub,
        roster: &Roster,
        began_at: Millis,
        run: &SyncReport,
    ) -> Result<()> {
        let (Counts { held, conflicts, .. }, seen) = (self.counts()?, self.heads.seen());
        let is_loading = self.states.contains(&State::Adopt) || self.memo.recovery.is_some();
        let is_behind = is_loading || !seen.covers(&roster.heads());
        let (before, details) = (self.identity.vitals.clone(), self.details(held, conflicts, run)?);
        let pulse = self.take_pulse(hub, roster.now, run)?;
        let mut report = Report {
            held,
            conflicts,
            seen,
            is_loading,
            behind_since: is_behind.then_some(before.caught_up_at.unwrap_or(0)),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            clock_offset: self.identity.clock_offset,
            is_replica: self.identity.is_replica,
            pulse,
            details: if details == Details::default() { Vec::new() } else { codec::pack(&details)? },
            ..Report::default()
        };
        if before.has_unsent_error {
            hub.send_last_error(&mut *self.db, &self.identity)?;
        }
        let (origin, keys) = (Value::from(self.identity.origin), &self.identity.keys);
        let hash = hub::short(Hash::of(&codec::to_bytes(&(&report, keys.is_empty()))));
        if roster.report_hash.as_ref() == Some(&hash) {
            hub::run(&mut *hub.db, "heartbeat_alone", &[began_at.into(), origin])?;
        } else {
            if !report.details.is_empty() {
                report.details = keys.seal(&report.details);
            }
            hub::run(
                &mut *hub.db,
                "heartbeat",
                &[began_at.into(), codec::to_bytes(&report).into(), hash.into(), origin],
            )?;
        }
        let is_old = before.caught_up_at.is_none_or(|last| (began_at - last).abs() > CONTACT_INTERVAL);
        if is_old || pulse != before.pulse || before.has_unsent_error || self.identity.is_replica {
            let caught_up_at = if is_behind { before.caught_up_at } else { Some(began_at) };
            let row =
                [caught_up_at.into(), self.peers_heard_at(hub, roster)?.into(), serde_json::to_string(&pulse)?.into()];
            self.db.query(SQL.get("pulse"), &row)?;
            self.identity.vitals = Vitals { caught_up_at, pulse, has_unsent_error: false };
        }
        Ok(())
    }

    /// Adds this run to its hour. An hour that is over goes to the hub's table.
    fn take_pulse(&mut self, hub: &mut Hub, now: Millis, run: &SyncReport) -> Result<Pulse> {
        let (Vitals { mut pulse, caught_up_at, .. }, origin) =
            (self.identity.vitals.clone(), Value::from(self.identity.origin));
        let began_at = now - now.rem_euclid(HOUR);
        if pulse.began_at != began_at {
            let Pulse { began_at: past, sent, received, lag_minutes } =
                std::mem::replace(&mut pulse, Pulse { began_at, ..Pulse::default() });
            if past != 0 {
                hub.db.query(hub::SQL.get("forget_traffic"), &[origin.clone(), (now - WEEK).into(), past.into()])?;
                hub.db.query(
                    hub::SQL.get("add_traffic"),
                    &[origin, past.into(), sent.into(), received.into(), lag_minutes.into(), caught_up_at.into()],
                )?;
            }
        }
        pulse.sent += run.uploaded.bytes;
        pulse.received += run.downloaded.bytes;
        pulse.lag_minutes = pulse.lag_minutes.max(caught_up_at.map_or(0, |last| (now - last + 30_000) / 60_000));
        Ok(pulse)
    }

    /// The last contact of the quietest node that has ever sent anything.
    fn peers_heard_at(&self, hub: &mut Hub, roster: &Roster) -> Result<Option<Millis>> {
        if roster.members.len() >= crate::roll_call::MANY_NODES {
            return Ok(store::one_row(&mut *hub.db, hub::SQL.get("peers_heard_at"), &[self.identity.origin.into()])?
                [0]
            .as_int());
        }
        Ok(roster
            .peers(self.identity.origin)
            .filter(|peer| peer.last_session > 0)
            .filter_map(|peer| peer.last_contact)
            .min())
    }

    fn details(&mut self, held: usize, conflicts: usize, run: &SyncReport) -> Result<Details> {
        let missing = run.missing.iter().map(|missing| format!("it waits for {missing}"));
        let problems =
            run.problems.iter().cloned().chain(self.standing_problems()?).chain(self.differences()).chain(missing);
        let problems =
            problems.unique().take(MOST_PROBLEMS).map(|line| line.chars().take(MOST_LETTERS).collect()).collect();
        let mut example = |statement: &str, count: usize, form: fn(&[&str]) -> String| {
            let sql = store::in_dialect(&*self.db, conflicts::SQL.get(statement));
            let row = if count == 0 { None } else { self.db.query(&sql, &[])?.pop() };
            let text = row.map(|row| form(&row.iter().map(|value| value.as_str().unwrap_or_default()).collect_vec()));
            anyhow::Ok(text.map(|text| text.chars().take(MOST_LETTERS).collect()))
        };
        Ok(Details {
            held_example: example("held_example", held, |cells| {
                format!("{} row {}: {}", cells[0], cells[1], cells[2])
            })?,
            conflict_example: example("conflict_example", conflicts, |cells| {
                format!("{} row {}: {} lost to {}", cells[0], cells[1], cells[2], cells[3])
            })?,
            lacked: self.tables_lacked()?,
            notes: self.notes().into_iter().take(MOST_PROBLEMS).collect(),
            problems,
        })
    }
}
