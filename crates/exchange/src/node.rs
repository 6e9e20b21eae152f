//! An installed database, and what it knows of itself and of the others.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::{Plan, Replicated, sql_file};
use hubcap_engine::{Address, Catalogue, Database, Open, Transaction};
use hubcap_model::{Millis, Origin, Seen, SessionId};
use hubcap_session::Keys;
use hubcap_session::codec::Hash;
use itertools::Itertools;

use crate::apply::Turn;
use crate::caps::Allowance;
use crate::heartbeat::Vitals;
use crate::hub::{Hub, Member};
use crate::mail::Call;
use crate::memo::{Memo, Slot};
use crate::schema::Schema;
use crate::scoping::Wants;
use crate::shelf::Shelf;
use crate::store::{self, Columns};
use crate::transfer::Transfer;
use crate::{Observer, Tally, config};

pub const SQL: SqlFile = sql_file!("common/node.sql");

pub struct Node {
    pub(crate) db: Box<dyn Database>,
    pub(crate) address: Address,
    pub(crate) identity: Identity,
    pub(crate) schema: Rc<Schema>,
    /// By table.
    pub(crate) states: Vec<State>,
    pub(crate) heads: Heads,
    pub(crate) memo: Memo,
    /// The plans in `rpl_captures`, by id, which `schema` is ahead of if the application has altered a table.
    pub(crate) stored_plans: HashMap<u32, Plan>,
    /// What this run has done or noticed besides exchanging sessions, for people.
    pub(crate) news: Vec<String>,
    /// What this run has moved in letters, and the sessions that it could not read on the hub.
    pub(crate) mailed: Tally,
    pub(crate) calls: Vec<Call>,
    pub(crate) turn: Turn,
    /// What this run has heard that the keeper has applied; see `scoping`.
    pub(crate) kept: Option<Seen>,
    pub(crate) allowance: Allowance,
    pub(crate) observer: Rc<dyn Observer>,
}

#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub network: i64,
    pub origin: Origin,
    pub name: String,
    /// The node's place in the hub's list, from 0.
    pub slot: u32,
    /// The remainder of this node's ids, if its server counts in strides; see `numbering`.
    pub lane: Option<u32>,
    pub keeps_to_blocks: bool,
    pub hub: String,
    pub archive: Option<PathBuf>,
    /// What text without a declared character set is in.
    pub encoding: Option<String>,
    pub key_file: Option<PathBuf>,
    /// What that file has, once a [`Node`] has read it.
    pub keys: Keys,
    /// The hub's clock less this database's.
    pub clock_offset: Millis,
    pub is_replica: bool,
    /// See `heartbeat`.
    pub vitals: Vitals,
    pub last_contact: Option<Millis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The network does not know the table yet. The next pack publishes all its rows.
    Publish,
    /// The network knows the table. Nothing of it is packed until it has been loaded; see `adoption`.
    Adopt,
    Live,
}

impl State {
    pub fn store(self, db: &mut dyn Database, table: &Replicated) -> Result<()> {
        db.query(SQL.get("capture_state"), &[self.name().into(), table.id.into()]).map(|_| ())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Publish => "publish",
            Self::Adopt => "adopt",
            Self::Live => "live",
        }
    }
}

/// A row of `rpl_captures`.
pub struct Capture {
    pub id: u32,
    pub state: State,
    pub plan: Plan,
}

impl Capture {
    pub fn store(db: &mut dyn Database, table: &Replicated, state: State, is_new: bool) -> Result<()> {
        let mut row = vec![table.name().into(), state.name().into(), serde_json::to_string(&table.plan)?.into()];
        row.insert(if is_new { 0 } else { 3 }, table.id.into());
        db.query(SQL.get(if is_new { "add_capture" } else { "replan" }), &row).map(|_| ())
    }

    pub fn read_all(db: &mut dyn Database) -> Result<Vec<Self>> {
        let rows = db.query(SQL.get("captures"), &[])?;
        let capture = |row: &Vec<_>| {
            let state = [State::Publish, State::Adopt]
                .into_iter()
                .find(|state| row.text(1).is_ok_and(|name| name == state.name()));
            let plan = serde_json::from_str(row.text(2)?).context("rpl_captures has been edited")?;
            Ok(Self { id: row.int(0)?, state: state.unwrap_or(State::Live), plan })
        };
        rows.iter().map(capture).collect()
    }
}

impl Identity {
    /// The slot of a new incarnation, until the hub gives it one.
    pub const NO_SLOT: u32 = i32::MAX.cast_unsigned();

    /// The time above random bits, so that a tie between two edits goes to the younger node and not by chance.
    pub fn draw_origin() -> Origin {
        Origin((chrono::Utc::now().timestamp_millis().rem_euclid(1 << 42) << 21) + rand::random_range(1..1 << 21))
    }

    pub fn checked_name(typed: &str) -> Result<String> {
        let name = typed.trim();
        ensure!(
            (1..=64).contains(&name.chars().count()) && !name.chars().any(char::is_control),
            "a node's name has 1 to 64 printable characters; choose another"
        );
        Ok(name.to_owned())
    }

    pub fn member(&self, db: &dyn Database) -> Member {
        let Self { origin, name, slot, lane, .. } = self.clone();
        Member {
            origin,
            name,
            slot,
            lane,
            counters_climb: db.capabilities().counters_climb && !self.is_replica,
            ..Member::default()
        }
    }

    /// Stores what a new incarnation changes.
    pub fn restate(&self, db: &mut dyn Database) -> Result<()> {
        let archive = self.archive.as_ref().map(|folder| folder.to_string_lossy().into_owned());
        let row = [self.origin.into(), self.name.as_str().into(), self.slot.into(), self.lane.into(), archive.into()];
        db.query(SQL.get("reidentify"), &row).map(|_| ())
    }

    /// Also tells `db` its encoding.
    pub fn read(db: &mut dyn Database) -> Result<Option<Self>> {
        if !db.has_table("rpl_node")? {
            return Ok(None);
        }
        let Some(row) = db.query(SQL.get("identity"), &[])?.pop() else { return Ok(None) };
        store::check_version(row.int(0)?)?;
        let encoding = row[11].as_str().map(str::to_owned);
        encoding.iter().try_for_each(|name| db.set_encoding(name))?;
        Ok(Some(Self {
            encoding,
            key_file: row[12].as_str().map(PathBuf::from),
            keys: Keys::default(),
            network: row.int(1)?,
            origin: row.origin(2)?,
            name: row.text(3)?.to_owned(),
            slot: row.int(4)?,
            hub: row.text(5)?.to_owned(),
            archive: row[6].as_str().map(PathBuf::from),
            clock_offset: row.int(7)?,
            last_contact: row[8].as_int(),
            lane: row.int(9).ok(),
            keeps_to_blocks: row.int::<i64>(10)? != 0,
            is_replica: row.int::<i64>(13)? != 0,
            vitals: Vitals::from_row(&row[14..]),
        }))
    }
}

/// `rpl_databases`: the last session packed or applied here, for each origin.
#[derive(Clone, Default)]
pub struct Heads {
    heads: BTreeMap<Origin, Head>,
    /// For the nodes that have no session yet.
    names: Rc<HashMap<Origin, String>>,
}

#[derive(Clone)]
pub struct Head {
    pub name: String,
    pub number: u32,
    /// Zeros if this node began after that session.
    pub hash: Hash,
}

impl Heads {
    pub fn read(db: &mut dyn Database) -> Result<Self> {
        let head = |row: &Vec<_>| {
            let hash = Hash(hex::FromHex::from_hex(row.text(3)?)?);
            Ok((row.origin(0)?, Head { name: row.text(1)?.to_owned(), number: row.int(2)?, hash }))
        };
        db.query(SQL.get("databases"), &[])?
            .iter()
            .map(head)
            .collect::<Result<_>>()
            .map(|heads| Self { heads, ..Self::default() })
    }

    pub fn iter(&self) -> impl Iterator<Item = (Origin, &Head)> {
        self.heads.iter().map(|(origin, head)| (*origin, head))
    }

    pub fn seen(&self) -> Seen {
        self.iter().map(|(origin, head)| SessionId { origin, number: head.number }).collect()
    }

    pub fn last_of(&self, origin: Origin) -> u32 {
        self.heads.get(&origin).map_or(0, |head| head.number)
    }

    pub fn hash_of(&self, origin: Origin) -> Hash {
        self.heads.get(&origin).map(|head| head.hash).unwrap_or_default()
    }

    pub fn name_of(&self, origin: Origin) -> String {
        self.heads
            .get(&origin)
            .map(|head| &head.name)
            .or(self.names.get(&origin))
            .map_or_else(|| origin.to_string(), String::clone)
    }

    pub fn set(&mut self, origin: Origin, head: Head) {
        self.heads.insert(origin, head);
    }

    /// Writes the heads that have moved since `stored`.
    pub fn save(&self, db: &mut dyn Database, stored: &Self) -> Result<()> {
        for (origin, head) in self.iter() {
            let statement = match stored.heads.get(&origin) {
                Some(old) if old.number == head.number => continue,
                Some(_) => "advance_database",
                None => "add_database",
            };
            let values = [head.name.as_str().into(), head.number.into(), head.hash.to_string().into(), origin.into()];
            db.query(SQL.get(statement), &values)?;
        }
        Ok(())
    }
}

impl Node {
    /// Opens an installed database, keeps other runs off it, and brings its triggers up to date.
    pub fn open(address: &Address, observer: Rc<dyn Observer>) -> Result<Self> {
        let mut node = Self::connect(address, observer, true)?;
        node.check_upgrade().and_then(|()| node.follow_schema()).with_context(|| address.to_string())?;
        Ok(node)
    }

    /// Opens an installed database, to read while other runs go on.
    pub fn open_to_read(address: &Address) -> Result<Self> {
        Self::connect(address, Rc::new(crate::Unobserved), false)
    }

    pub(crate) fn connect(address: &Address, observer: Rc<dyn Observer>, lock: bool) -> Result<Self> {
        let connect = || {
            let mut db = address.open(Open::Existing)?;
            if lock && db.has_table("rpl_node")? {
                db.lock_run()?;
            }
            Self::load(db, address, observer)
        };
        connect().with_context(|| address.to_string())
    }

    pub(crate) fn load(db: Box<dyn Database>, address: &Address, observer: Rc<dyn Observer>) -> Result<Self> {
        let mut node = Self {
            db,
            address: address.clone(),
            identity: Identity::default(),
            schema: Rc::new(Schema::new(Catalogue::default(), Vec::new())),
            states: Vec::new(),
            heads: Heads::default(),
            memo: Memo::default(),
            stored_plans: HashMap::new(),
            news: Vec::new(),
            turn: Turn::begin(),
            kept: None,
            allowance: Allowance::default(),
            mailed: Tally::default(),
            calls: Vec::new(),
            observer,
        };
        node.reload().map(|()| node)
    }

    pub(crate) fn reload(&mut self) -> Result<()> {
        let (captures, catalogue);
        (self.identity, captures, self.heads, self.memo, catalogue) = self.db.transact(Transaction::Read, |db| {
            let identity = Identity::read(db)?.context("it is not a node; run `hubcap install` on it first")?;
            Ok((identity, Capture::read_all(db)?, Heads::read(db)?, Slot::Memo.read(db)?, db.catalogue()?))
        })?;
        self.identity.keys = Keys::read(self.identity.key_file.as_deref())?;
        let members = self.memo.members.iter().map(|member| (member.origin, member.name.clone()));
        self.heads.names = Rc::new(members.chain([(self.identity.origin, self.identity.name.clone())]).collect());
        let tables = captures.iter().map(|capture| bind(capture, &catalogue)).collect::<Result<_>>()?;
        self.schema = Rc::new(Schema::new(catalogue, tables));
        let states: HashMap<_, _> = captures.iter().map(|capture| (capture.id, capture.state)).collect();
        self.states = self.schema.tables.iter().map(|table| states[&table.id]).collect();
        self.stored_plans = captures.into_iter().map(|capture| (capture.id, capture.plan)).collect();
        Ok(())
    }

    /// What is moved is added to `tally`.
    pub(crate) fn transfer<'a>(&'a mut self, hub: &'a mut Hub, is_upload: bool, tally: &'a mut Tally) -> Transfer<'a> {
        let wants = (!is_upload).then(|| Wants::of(&self.schema, &self.states, &self.identity, &self.memo));
        let (here, there) =
            ((&mut *self.db as _, Shelf::Retained), (&mut *hub.db as _, Shelf::Hub(self.identity.origin)));
        let (from, to) = if is_upload { (here, there) } else { (there, here) };
        Transfer {
            from,
            to,
            identity: &self.identity,
            wants,
            caps: &self.allowance.caps,
            observer: &*self.observer,
            tally,
        }
    }

    /// The table that a user typed.
    pub(crate) fn replicated(&self, typed: &str) -> Result<usize> {
        let found = self.schema.table_named(&config::table_name(&self.schema.catalogue, typed));
        found.with_context(|| format!("this node does not replicate a table {typed}; `hubcap tables DB` lists them"))
    }

    pub(crate) fn tables_in(&self, state: State) -> Vec<usize> {
        self.states.iter().positions(|known| *known == state).collect()
    }

    pub fn name(&self) -> &str {
        &self.identity.name
    }

    pub fn name_of(&self, origin: Origin) -> String {
        self.heads.name_of(origin)
    }

    /// The session that will carry what is in the log now.
    pub(crate) fn next_session(&self) -> SessionId {
        SessionId { origin: self.identity.origin, number: self.heads.last_of(self.identity.origin) + 1 }
    }
}

fn bind(capture: &Capture, catalogue: &Catalogue) -> Result<Replicated> {
    let name = &capture.plan.layout.table;
    let table = catalogue.table(name).with_context(|| {
        format!("table {name} is gone; bring it back, or stop replicating it with `hubcap tables DB remove {name}`")
    })?;
    Replicated::bind(capture.id, capture.plan.follow(table, &[]), table.clone())
}
