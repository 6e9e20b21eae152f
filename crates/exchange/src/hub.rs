//! The hub: a database that holds the network's id, its list of nodes, and their sessions.

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::sql_file;
use hubcap_engine::{Address, Database, ErrorKind, Open, Transaction};
use hubcap_model::{Millis, Origin, Seen, SessionId};
use hubcap_session::codec::{self, Hash};

use crate::node::Identity;
use crate::store::{self, Columns};
use crate::{Counts, STATE_VERSION};

const SQL: SqlFile = sql_file!("common/hub.sql");
pub const TABLES: [SqlFile; 2] = [sql_file!("common/blob_table.sql"), sql_file!("common/hub_tables.sql")];

pub struct Hub {
    pub db: Box<dyn Database>,
    pub address: Address,
}

pub struct Roster {
    pub network: i64,
    pub now: Millis,
    pub members: Vec<Member>,
}

pub struct Member {
    pub origin: Origin,
    pub name: String,
    pub slot: u32,
    pub counters_climb: bool,
    pub lane: Option<u32>,
    pub departed: bool,
    pub last_session: u32,
    /// Read only for the node that asks.
    pub last_hash: Option<String>,
    pub last_contact: Option<Millis>,
}

/// What a node said of itself at its last sync.
pub struct Report {
    pub origin: Origin,
    pub held: usize,
    pub conflicts: usize,
    pub seen: Seen,
}

impl Member {
    /// Its `install` never got as far as a sync, so another may take its name.
    fn is_unfinished(&self) -> bool {
        self.last_contact.is_none() && self.last_session == 0
    }
}

impl Roster {
    pub fn heads(&self) -> Seen {
        self.members.iter().map(|member| SessionId { origin: member.origin, number: member.last_session }).collect()
    }

    pub fn member(&self, identity: &Identity) -> Result<&Member> {
        ensure!(self.network == identity.network, "it is the hub of another network; check its address");
        let member = self.members.iter().find(|member| member.origin == identity.origin);
        member.with_context(|| {
            format!("it does not list node {}; run `hubcap uninstall` and install again", identity.name)
        })
    }

    /// Fails if a working node has `name`. Returns an unfinished one that has it.
    pub fn vacancy(&self, name: &str) -> Result<Option<&Member>> {
        let namesake =
            self.members.iter().find(|member| !member.departed && member.name.to_lowercase() == name.to_lowercase());
        ensure!(
            namesake.is_none_or(Member::is_unfinished),
            "the network already has a node called {name}; choose another --node"
        );
        Ok(namesake)
    }
}

impl Hub {
    pub fn open(address: &Address, open: Open) -> Result<Self> {
        let db = address.open_hub(open).with_context(|| format!("hub {address}"))?;
        Ok(Self { db, address: address.clone() })
    }

    pub fn context(&self) -> String {
        format!("hub {}", self.address)
    }

    /// `None` if no network has been founded here.
    pub fn find_roster(&mut self, asker: Origin) -> Result<Option<Roster>> {
        let sql = store::in_dialect(&*self.db, SQL.get("roster"));
        let rows = match self.db.query(&sql, &[asker.into()]) {
            Err(error) if ErrorKind::of(&error) == ErrorKind::Other && !self.db.has_table("rpl_hub")? => {
                return Ok(None);
            }
            rows => rows?,
        };
        let Some(first) = rows.first() else { return Ok(None) };
        store::check_version(first.int(0)?)?;
        let members = rows.iter().filter(|row| !row[3].is_null()).map(|row| {
            Ok(Member {
                origin: row.origin(3)?,
                name: row.text(4)?.to_owned(),
                slot: row.int(5)?,
                counters_climb: row.int::<i64>(6)? != 0,
                lane: row.int(11).ok(),
                departed: row.int::<i64>(7)? != 0,
                last_session: row.int(8)?,
                last_hash: row[9].as_str().map(str::to_owned),
                last_contact: row[10].as_int(),
            })
        });
        Ok(Some(Roster { network: first.int(1)?, now: first.int(2)?, members: members.collect::<Result<_>>()? }))
    }

    pub fn roster(&mut self, asker: Origin) -> Result<Roster> {
        self.find_roster(asker)?.context("it is not a hub; check its address")
    }

    pub fn reports(&mut self) -> Result<Vec<Report>> {
        let report = |row: &hubcap_engine::Row| {
            let seen = if row[3].is_null() { Seen::default() } else { codec::from_bytes(row.bytes(3)?)? };
            Ok(Report { origin: row.origin(0)?, held: row.int(1)?, conflicts: row.int(2)?, seen })
        };
        self.db.query(SQL.get("reports"), &[])?.iter().map(report).collect()
    }

    pub fn missing_tables(&mut self) -> Result<Vec<String>> {
        Ok([store::missing_tables(&mut *self.db, TABLES[0])?, store::missing_tables(&mut *self.db, TABLES[1])?]
            .concat())
    }

    /// Lists a new node, and founds the network if there is none. Returns the node's slot.
    pub fn register(&mut self, identity: &Identity, counters_climb: bool) -> Result<u32> {
        self.db.transact(Transaction::Define, |db| {
            TABLES.iter().try_for_each(|file| store::missing_tables(db, *file)?.iter().try_for_each(|sql| db.run(sql)))
        })?;
        // A slot or the network's row can be taken between the read and the write, which their keys then refuse.
        for _ in 0..20 {
            let roster = self.find_roster(identity.origin)?;
            if roster.as_ref().is_some_and(|roster| roster.network != identity.network) {
                bail!("another node has just founded a network here; run this command again to join it");
            }
            let unfinished = roster.as_ref().map(|roster| roster.vacancy(&identity.name)).transpose()?.flatten();
            let next =
                roster.iter().flat_map(|roster| &roster.members).map(|member| member.slot + 1).max().unwrap_or(0);
            let slot = unfinished.map_or(next, |member| member.slot);
            let registered = self.db.transact(Transaction::Write, |db| {
                if roster.is_none() {
                    db.query(SQL.get("found"), &[STATE_VERSION.into(), identity.network.into()])?;
                }
                if let Some(member) = unfinished {
                    db.query(SQL.get("forget_unfinished"), &[member.origin.into()])?;
                }
                let values = [
                    identity.origin.into(),
                    identity.name.as_str().into(),
                    slot.into(),
                    counters_climb.into(),
                    identity.lane.into(),
                ];
                db.query(SQL.get("register"), &values)
            });
            match registered {
                Err(error) if ErrorKind::of(&error) == ErrorKind::Unique => {}
                registered => return registered.map(|_| slot),
            }
        }
        bail!("too many nodes are joining at once; run this command again")
    }

    pub fn heartbeat(&mut self, origin: Origin, seen: &Seen, counts: &Counts) -> Result<()> {
        let values = [counts.held.into(), counts.conflicts.into(), codec::to_bytes(seen).into(), origin.into()];
        self.db.query(&store::in_dialect(&*self.db, SQL.get("heartbeat")), &values).map(|_| ())
    }

    pub fn depart(&mut self, origin: Origin) -> Result<()> {
        self.db.query(SQL.get("depart"), &[origin.into()]).map(|_| ())
    }
}

/// Announces that the hub has `session` and all before it.
pub fn advance(hub: &mut dyn Database, session: SessionId, hash: Hash) -> Result<()> {
    hub.query(
        SQL.get("advance"),
        &[session.number.into(), hash.to_string().into(), session.origin.into(), session.number.into()],
    )
    .map(|_| ())
}
