//! Uninstall: removes every trigger and `rpl_*` table, and leaves the data.

use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use hubcap_capture::sql::quote_table;
use hubcap_engine::{Address, Open, STATUS_VIEW, Transaction};
use hubcap_model::Origin;
use itertools::Itertools;

use crate::hub::{Hub, Member, Standing};
use crate::node::{Identity, Node};
use crate::{Observer, SyncReport, shelf, triggers};

const HUB_TABLES: [&str; 5] = ["rpl_hub", "rpl_hub_traffic", "rpl_hub_mail", "rpl_hub_nodes", "rpl_blob"];

#[derive(Debug, Default)]
pub struct UninstallReport {
    pub triggers: usize,
    pub tables: usize,
    /// The database is also the hub of other nodes, so the hub's tables stayed.
    pub is_still_hub: bool,
    /// Why the hub could not be given the last changes, and where their files are.
    pub undelivered: Option<(anyhow::Error, Option<PathBuf>)>,
    /// Rows from other nodes that were never written here.
    pub held: usize,
}

/// A node first hands in its last changes and gives up its name, unless it is only a `copy` of the real node. `force`
/// also removes a hub that other nodes still use.
pub fn uninstall(address: &Address, copy: bool, force: bool, observer: Rc<dyn Observer>) -> Result<UninstallReport> {
    let mut report = UninstallReport::default();
    let mut own =
        Hub { db: address.open(Open::Existing).with_context(|| address.to_string())?, address: address.clone() };
    let identity = Identity::read(&mut *own.db)?;
    if identity.is_some() {
        own.db.lock_run()?;
        triggers::ensure_alone(&mut *own.db)?;
    }
    if identity.is_some() && !copy {
        match Node::load(address.open(Open::Existing)?, address, observer) {
            Ok(mut node) => {
                node.finish_slices(&mut SyncReport::default())?;
                report.held = node.counts()?.held;
                node.release_ids()?;
                report.undelivered = node.leave().err().map(|error| (error, node.archive_folder().ok()));
            }
            Err(error) => report.undelivered = Some((error, None)),
        }
    }
    let ours = identity.map(|identity| identity.origin);
    let members = own.find_roster(Origin(0))?.map(|roster| roster.members).unwrap_or_default();
    report.is_still_hub =
        !force && !copy && members.iter().any(|member| member.is_active() && Some(member.origin) != ours);
    own.db.prepare_to_drop_all()?;
    own.db.transact(Transaction::Define, |db| {
        let mut catalogue = db.catalogue()?;
        catalogue.own_tables.retain(|table| !(report.is_still_hub && HUB_TABLES.contains(&table.name.as_str())));
        (report.triggers, report.tables) = (catalogue.own_triggers.len(), catalogue.own_tables.len());
        // The logs go with the triggers.
        let mut statements = triggers::statements(db, &[], &catalogue);
        statements.extend(db.has_table(STATUS_VIEW)?.then(|| format!("DROP VIEW {STATUS_VIEW}")));
        statements.extend(
            catalogue.own_tables.iter().map(|table| format!("DROP TABLE {}", quote_table(db.dialect(), table))),
        );
        triggers::run_all(db, &statements.into_iter().unique().collect_vec())?;
        if report.is_still_hub {
            db.query(shelf::SQL.get("clear_retained"), &[])?;
        }
        Ok(())
    })?;
    drop(own);
    address.tidy_up();
    Ok(report)
}

impl Node {
    fn leave(&mut self) -> Result<()> {
        self.follow_schema()?;
        self.pack(&mut Vec::new())?;
        self.archive()?;
        let mut hub = self.connect_hub(None)?;
        let mut roster = hub.roster(self.identity.origin).with_context(|| hub.context())?;
        roster.check_network(&self.identity).with_context(|| hub.context())?;
        let is_current =
            self.memo.recovery.is_none() && roster.find(self.identity.origin).is_some_and(Member::is_active);
        ensure!(
            is_current && self.find_fork(&mut hub, &roster)?.is_none() && self.find_stale(&roster)?.is_none(),
            "this database is a copy or a backup of {}, or has been away too long, so its sessions were not sent",
            self.name()
        );
        self.upload(&mut hub, &mut roster, &mut SyncReport::default())?;
        hub.set_standing(self.identity.origin, Standing::Left)
    }
}
