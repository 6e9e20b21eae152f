//! An installed database, and what it knows of itself and of the others.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::{Plan, Replicated, sql_file};
use hubcap_engine::{Address, Catalogue, Database, Open, Transaction};
use hubcap_model::{Millis, Origin, Seen, SessionId};
use hubcap_session::codec::Hash;

use crate::Observer;
use crate::schema::Schema;
use crate::store::{self, Columns};

pub const SQL: SqlFile = sql_file!("common/node.sql");

pub struct Node {
    pub(crate) db: Box<dyn Database>,
    pub(crate) address: Address,
    pub(crate) identity: Identity,
    pub(crate) schema: Rc<Schema>,
    /// By table.
    pub(crate) states: Vec<State>,
    pub(crate) heads: Heads,
    pub(crate) observer: Rc<dyn Observer>,
}

#[derive(Clone, Debug)]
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
    /// The hub's clock less this database's.
    pub clock_offset: Millis,
    pub last_contact: Option<Millis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The network does not know the table yet. The next pack publishes all its rows.
    Publish,
    /// The network knows the table. Nothing of it is packed until it has been loaded from the retained sessions.
    Adopt,
    Live,
}

impl State {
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
        }))
    }
}

/// `rpl_databases`: the last session packed or applied here, for each origin.
#[derive(Clone, Default)]
pub struct Heads(BTreeMap<Origin, Head>);

#[derive(Clone)]
pub struct Head {
    pub name: String,
    pub number: u32,
    pub hash: Hash,
}

impl Heads {
    pub fn read(db: &mut dyn Database) -> Result<Self> {
        let head = |row: &Vec<_>| {
            let hash = Hash(hex::FromHex::from_hex(row.text(3)?)?);
            Ok((row.origin(0)?, Head { name: row.text(1)?.to_owned(), number: row.int(2)?, hash }))
        };
        db.query(SQL.get("databases"), &[])?.iter().map(head).collect::<Result<_>>().map(Self)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Origin, &Head)> {
        self.0.iter().map(|(origin, head)| (*origin, head))
    }

    pub fn seen(&self) -> Seen {
        self.iter().map(|(origin, head)| SessionId { origin, number: head.number }).collect()
    }

    pub fn last_of(&self, origin: Origin) -> u32 {
        self.0.get(&origin).map_or(0, |head| head.number)
    }

    pub fn hash_of(&self, origin: Origin) -> Hash {
        self.0.get(&origin).map(|head| head.hash).unwrap_or_default()
    }

    pub fn name_of(&self, origin: Origin) -> String {
        self.0.get(&origin).map_or_else(|| origin.to_string(), |head| head.name.clone())
    }

    pub fn set(&mut self, origin: Origin, head: Head) {
        self.0.insert(origin, head);
    }

    /// Writes the heads that have moved since `stored`.
    pub fn save(&self, db: &mut dyn Database, stored: &Self) -> Result<()> {
        for (origin, head) in self.iter() {
            let statement = match stored.0.get(&origin) {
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
    /// Opens an installed database and keeps other runs off it.
    pub fn open(address: &Address, observer: Rc<dyn Observer>) -> Result<Self> {
        Self::connect(address, observer, true)
    }

    /// Opens an installed database, to read while other runs go on.
    pub fn open_to_read(address: &Address) -> Result<Self> {
        Self::connect(address, Rc::new(crate::Unobserved), false)
    }

    fn connect(address: &Address, observer: Rc<dyn Observer>, lock: bool) -> Result<Self> {
        let connect = || {
            let mut db = address.open(Open::Existing)?;
            if lock && db.has_table("rpl_node")? {
                db.lock_run()?;
            }
            Self::load(db, address, observer)
        };
        connect().with_context(|| address.to_string())
    }

    pub(crate) fn load(mut db: Box<dyn Database>, address: &Address, observer: Rc<dyn Observer>) -> Result<Self> {
        let (identity, captures, heads, catalogue) = db.transact(Transaction::Read, |db| {
            let identity = Identity::read(db)?.context("it is not a node; run `hubcap install` on it first")?;
            Ok((identity, Capture::read_all(db)?, Heads::read(db)?, db.catalogue()?))
        })?;
        let states: HashMap<_, _> = captures.iter().map(|capture| (capture.id, capture.state)).collect();
        let tables = captures.into_iter().map(|capture| bind(capture, &catalogue)).collect::<Result<_>>()?;
        let schema = Rc::new(Schema::new(catalogue, tables));
        let states = schema.tables.iter().map(|table| states[&table.id]).collect();
        Ok(Self { db, address: address.clone(), identity, schema, states, heads, observer })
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

fn bind(capture: Capture, catalogue: &Catalogue) -> Result<Replicated> {
    let name = capture.plan.layout.table.clone();
    let table = catalogue.table(&name).with_context(|| {
        format!("table {name} is gone; bring it back, or stop replicating it with `hubcap install DB --exclude {name}`")
    })?;
    let log = format!("rpl_log_{}", capture.id);
    ensure!(catalogue.own_table(&log).is_some(), "{log}, the log of table {name}, is gone; run `hubcap install DB`");
    Replicated::bind(capture.id, capture.plan, table.clone())
}
