//! The hub: a database that holds the network's id, its list of nodes, and their sessions.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::sql_file;
use hubcap_engine::{Address, Database, ErrorKind, Open, Row, Transaction};
use hubcap_model::{Millis, Origin, Seen, SessionId, Value};
use hubcap_session::Keys;
use hubcap_session::codec::{self, Hash};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::STATE_VERSION;
use crate::node::Identity;
use crate::pruning::Retention;
use crate::published::Published;
use crate::shelf::{Shelf, Span};
use crate::store::{self, Columns};

pub const SQL: SqlFile = sql_file!("common/hub.sql");
pub const TABLES: [SqlFile; 2] = [sql_file!("common/blob_table.sql"), sql_file!("common/hub_tables.sql")];

pub struct Hub {
    pub db: Box<dyn Database>,
    pub address: Address,
}

pub struct Roster {
    pub network: i64,
    pub now: Millis,
    pub retention: Retention,
    /// Some letter is for the node that asks, or for anyone.
    pub has_mail: bool,
    /// Of the asker's report.
    pub report_hash: Option<String>,
    pub members: Vec<Member>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    #[default]
    Active,
    Left,
    Retired,
    /// Its database was restored, and goes on as another origin.
    Superseded,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub origin: Origin,
    pub name: String,
    pub slot: u32,
    pub counters_climb: bool,
    pub lane: Option<u32>,
    pub standing: Standing,
    pub last_session: u32,
    /// A [`short`] hash, unless the hub has never had that session.
    pub last_hash: Option<String>,
    pub pruned: u32,
    pub changed_at: Millis,
    pub last_contact: Option<Millis>,
}

impl Member {
    /// Its `install` never got as far as a sync, so another may take its name.
    pub fn is_unfinished(&self) -> bool {
        self.last_contact.is_none() && self.last_session == 0
    }

    pub fn is_active(&self) -> bool {
        self.standing == Standing::Active
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.is_active() && self.name.to_lowercase() == name.trim().to_lowercase()
    }

    /// Without what changes at every sync.
    pub fn listing(&self) -> Self {
        Self { last_session: 0, last_hash: None, pruned: 0, changed_at: 0, last_contact: None, ..self.clone() }
    }
}

impl Roster {
    pub fn heads(&self) -> Seen {
        self.members.iter().map(|member| SessionId { origin: member.origin, number: member.last_session }).collect()
    }

    /// The sessions that may be gone. Each has been seen by all that are still to come.
    pub fn floor(&self) -> Seen {
        self.members.iter().map(|member| SessionId { origin: member.origin, number: member.pruned }).collect()
    }

    pub fn find(&self, origin: Origin) -> Option<&Member> {
        self.members.iter().find(|member| member.origin == origin)
    }

    pub fn name_of(&self, origin: Origin) -> String {
        self.find(origin).map_or_else(|| origin.to_string(), |member| member.name.clone())
    }

    /// The working nodes besides `origin`.
    pub fn peers(&self, origin: Origin) -> impl Iterator<Item = &Member> {
        self.members
            .iter()
            .filter(move |member| member.is_active() && !member.is_unfinished() && member.origin != origin)
    }

    /// The one that a user means. Of two live copies, that is the one heard last.
    pub fn working_node(&self, typed: &str) -> Result<&Member> {
        self.members
            .iter()
            .filter(|member| member.is_called(typed))
            .max_by_key(|member| member.last_contact)
            .with_context(|| {
                let mut names = self.members.iter().filter(|member| member.is_active()).map(|member| &member.name);
                format!("the network has no node {typed}; it has {}", names.join(", "))
            })
    }

    pub fn check_network(&self, identity: &Identity) -> Result<()> {
        ensure!(self.network == identity.network, "it is the hub of another network; check its address");
        Ok(())
    }

    /// Fails if a working node has `name`. Returns an unfinished one that has it.
    pub fn vacancy(&self, name: &str) -> Result<Option<&Member>> {
        let namesake = self.members.iter().find(|member| member.is_called(name));
        ensure!(
            namesake.is_none_or(Member::is_unfinished),
            "the network already has a node called {name}; choose another name"
        );
        Ok(namesake)
    }

    pub fn next_slot(&self) -> u32 {
        self.members.iter().map(|member| member.slot + 1).max().unwrap_or(0)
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
        Ok(self.read_roster(asker, Millis::MIN)?.map(|(roster, _)| roster))
    }

    /// Brings a copy of the list of nodes up to date, unless it turns out wrong. Other nodes' contacts stay as they were.
    pub fn refresh_roster(&mut self, asker: Origin, mut known: Vec<Member>, as_of: Millis) -> Result<Option<Roster>> {
        let Some((roster, sum)) = self.read_roster(asker, as_of)? else { return Ok(None) };
        let changed: HashSet<_> = roster.members.iter().map(|member| member.origin).collect();
        known.retain(|member| !changed.contains(&member.origin));
        let members = known.into_iter().chain(roster.members).sorted_by_key(|member| member.slot).collect_vec();
        let share = |member: &Member| {
            [
                member.slot,
                member.standing as u32,
                member.last_session,
                member.pruned,
                1 + u32::from(member.last_contact.is_some()),
            ]
        };
        Ok((members.iter().flat_map(share).map(i64::from).sum::<i64>() == sum).then_some(Roster { members, ..roster }))
    }

    fn read_roster(&mut self, asker: Origin, since: Millis) -> Result<Option<(Roster, i64)>> {
        let sql = store::in_dialect(&*self.db, SQL.get("roster"));
        let mut rows = match self.db.query(&sql, &[asker.into(), since.max(0).into(), asker.into(), asker.into()]) {
            Err(error) if ErrorKind::of(&error) == ErrorKind::Other && !self.db.has_table("rpl_hub")? => {
                return Ok(None);
            }
            rows => rows?,
        };
        let Some(first) = rows.extract_if(.., |row| row[5] == Value::Int(-1)).next() else { return Ok(None) };
        store::check_version(first.int(2)?)?;
        rows.sort_by_key(|row| row[2].as_int());
        let standings = [Standing::Active, Standing::Left, Standing::Retired, Standing::Superseded];
        let member = |row: &Row| {
            Ok(Member {
                origin: row.origin(0)?,
                name: row.text(1)?.to_owned(),
                slot: row.int(2)?,
                counters_climb: row.int::<i64>(3)? != 0,
                lane: row.int(4).ok(),
                standing: standings.get(row.int::<usize>(5)?).copied().unwrap_or(Standing::Retired),
                last_session: row.int(6)?,
                last_hash: row[7].as_str().map(str::to_owned),
                pruned: row.int(8)?,
                changed_at: row.int(9)?,
                last_contact: row[10].as_int(),
            })
        };
        let roster = Roster {
            network: first.int(0)?,
            now: first.int(10)?,
            retention: Retention { sessions: first.int(6)?, files: first.int(8)?, absent: first.int(9)? },
            report_hash: first[7].as_str().map(str::to_owned),
            has_mail: first.int::<i64>(3)? > 0,
            members: rows.iter().map(member).collect::<Result<_>>()?,
        };
        Ok(Some((roster, first[4].as_int().unwrap_or(0))))
    }

    pub fn roster(&mut self, asker: Origin) -> Result<Roster> {
        self.find_roster(asker)?
            .context("it is not a hub; check its address, or rebuild a lost hub with `install DB --hub HUB --move`")
    }

    /// The tables that were defined by sessions which may be gone.
    pub fn published(&mut self, keys: &Keys) -> Result<Published> {
        self.db.query(SQL.get("published"), &[])?.first().map_or(Ok(Published::default()), |row| {
            codec::unpack(&keys.open(row.bytes(0)?.to_vec()).context("its list of tables")?)
        })
    }

    /// Whether `published` is plain, or under a key that has been rotated out.
    pub fn has_outdated_seal(&mut self, keys: &Keys) -> Result<bool> {
        if keys.is_empty() {
            return Ok(false);
        }
        self.db.query(SQL.get("published"), &[])?.first().map_or(Ok(false), |row| Ok(keys.is_outdated(row.bytes(0)?)))
    }

    pub fn missing_tables(&mut self) -> Result<Vec<String>> {
        Ok([store::missing_tables(&mut *self.db, TABLES[0])?, store::missing_tables(&mut *self.db, TABLES[1])?]
            .concat())
    }

    /// Makes this the hub of `network`, unless it is a hub already.
    pub fn found(&mut self, network: i64, retention: Retention) -> Result<Roster> {
        self.db.transact(Transaction::Define, |db| {
            TABLES.iter().try_for_each(|file| store::missing_tables(db, *file)?.iter().try_for_each(|sql| db.run(sql)))
        })?;
        if self.find_roster(Origin(0))?.is_none() {
            let row = [&[STATE_VERSION.into(), network.into()][..], &retention.values()].concat();
            match self.db.query(SQL.get("found"), &row) {
                Err(error) if ErrorKind::of(&error) != ErrorKind::Unique => return Err(error),
                _ => {}
            }
        }
        self.roster(Origin(0))
    }

    /// Lists a node in the place of an unfinished one with its name, or else in a new slot, which is returned.
    pub fn register(&mut self, member: &Member) -> Result<u32> {
        // A slot can be taken between the read and the write, which its key then refuses.
        for _ in 0..20 {
            let roster = self.roster(Origin(0))?;
            let unfinished = roster.vacancy(&member.name)?;
            let slot = unfinished.map_or(roster.next_slot(), |member| member.slot);
            let registered = self.db.transact(Transaction::Write, |db| {
                unfinished.iter().try_for_each(|member| {
                    db.query(SQL.get("forget_unfinished"), &[member.origin.into()]).map(|_| ())
                })?;
                list(db, &Member { slot, ..member.clone() })
            });
            match registered {
                Err(error) if ErrorKind::of(&error) == ErrorKind::Unique => {}
                registered => return registered.map(|()| slot),
            }
        }
        bail!("too many nodes are joining at once; run this command again")
    }

    pub fn set_standing(&mut self, origin: Origin, standing: Standing) -> Result<()> {
        run(&mut *self.db, "stand", &[(standing as i64).into(), origin.into()]).map(|_| ())
    }

    /// Removes what `holder` has uploaded of `last` and the sessions before it.
    pub fn prune(&mut self, last: SessionId, holder: Origin) -> Result<()> {
        Shelf::Hub(holder).remove(&mut *self.db, &[Span::whole(last.origin, 1..=last.number)])
    }

    /// Nodes that are no more cannot remove their own uploads. An account that may touch only its own leaves them too.
    pub fn clear_up_after_the_departed(&mut self, roster: &Roster) -> Result<()> {
        let mut departed = roster.members.iter().filter(|member| !member.is_active());
        let cleared = departed.try_for_each(|member| {
            self.prune(SessionId { origin: member.origin, number: member.pruned }, member.origin)
        });
        match cleared.and_then(|()| {
            ["prune_mail", "prune_letters", "prune_traffic"]
                .iter()
                .try_for_each(|statement| self.db.query(SQL.get(statement), &[]).map(|_| ()))
        }) {
            Err(error) if ErrorKind::of(&error) == ErrorKind::Refused => Ok(()),
            cleared => cleared,
        }
    }

    /// Lets the sessions in `floor` go. A rebuilt hub never had them.
    pub fn raise_floor(&mut self, floor: &Seen, roster: &Roster, published: &Published, keys: &Keys) -> Result<()> {
        let (old, heads) = (roster.floor(), roster.heads());
        self.db.transact(Transaction::Write, |db| {
            db.query(SQL.get("publish"), &[keys.seal(&codec::pack(published)?).into()])?;
            for last in floor.iter().filter(|last| !old.includes(*last)) {
                let (number, origin) = (Value::from(last.number), Value::from(last.origin));
                run(db, "raise_floor", &[number.clone(), origin.clone(), number.clone()])?;
                if !heads.includes(last) {
                    run(db, "advance", &[number.clone(), Value::Null, origin, number])?;
                }
            }
            Ok(())
        })
    }
}

/// Runs one of the hub's statements that read its clock.
pub fn run(hub: &mut dyn Database, statement: &str, parameters: &[Value]) -> Result<Vec<Row>> {
    hub.query(&store::in_dialect(hub, SQL.get(statement)), parameters)
}

pub fn list(hub: &mut dyn Database, member: &Member) -> Result<()> {
    let Member { origin, name, slot, counters_climb, lane, standing, last_contact, .. } = member.clone();
    let row = [
        origin.into(),
        name.into(),
        slot.into(),
        counters_climb.into(),
        lane.into(),
        (standing as i64).into(),
        last_contact.into(),
    ];
    hub.query(&store::in_dialect(hub, SQL.get("register")), &row).map(|_| ())
}

pub fn short(hash: Hash) -> String {
    hex::encode(&hash.0[..6])
}

/// Announces that the hub has `session` and all before it.
pub fn advance(hub: &mut dyn Database, session: SessionId, hash: Hash) -> Result<()> {
    run(hub, "advance", &[session.number.into(), short(hash).into(), session.origin.into(), session.number.into()])
        .map(|_| ())
}
