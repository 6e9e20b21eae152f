//! Install: makes a database a node, or brings a node's triggers in line with `rpl_tables` and `rpl_fields`.
//!
//! Everything is checked before anything changes. Each step can be repeated, so a run that was killed is finished by
//! running it again.

mod compare;
mod selection;
mod setup;

use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use hubcap_engine::{Address, Database, Open, Transaction};
use hubcap_model::{Origin, Seen};
use hubcap_session::Header;
use itertools::Itertools;

use crate::history::Timeline;
use crate::hub::Hub;
use crate::node::{Heads, Identity, Node, State};
use crate::shelf::{Shelf, Span};
use crate::{Observer, SyncOptions, SyncReport, numbering, rows, triggers, truncation};
use compare::Comparison;
pub use compare::recheck_copy;
use selection::Published;
pub use selection::Selection;
use setup::Setup;

#[derive(Clone, Debug, Default)]
pub struct InstallOptions {
    pub hub: Option<Address>,
    pub node: Option<String>,
    pub selection: Selection,
    pub archive: Option<PathBuf>,
    /// What text without a declared character set is in.
    pub encoding: Option<String>,
    pub dry_run: bool,
}

#[derive(Debug, Default)]
pub struct InstallReport {
    pub node: String,
    pub is_new: bool,
    /// This node is the first to publish anything.
    pub is_founder: bool,
    pub tables: Vec<String>,
    pub created: Vec<String>,
    pub removed: Vec<String>,
    /// Tables that `--all` could not take, with the reasons.
    pub left_out: Vec<(String, String)>,
    pub untranslated: Vec<String>,
    /// What was changed or left about auto-numbered keys.
    pub notes: Vec<String>,
    /// What a dry run would have run.
    pub script: Vec<String>,
    pub archive: Option<PathBuf>,
    pub sync: Option<SyncReport>,
}

pub fn install(address: &Address, options: &InstallOptions, observer: Rc<dyn Observer>) -> Result<InstallReport> {
    let mut db = address.open(Open::OrPretend).with_context(|| address.to_string())?;
    let installed = Identity::read(&mut *db).with_context(|| address.to_string())?;
    let is_new = installed.is_none();
    let (mut identity, mut hub, sessions) = match installed {
        Some(identity) => revisit(&mut *db, identity, options)?,
        None => introduce(address, options)?,
    };
    if let Some(archive) = &options.archive {
        identity.archive = Some(std::path::absolute(archive)?);
    }
    if let Some(typed) = &options.encoding {
        let known = identity.encoding.get_or_insert_with(|| typed.trim().to_uppercase());
        ensure!(
            known.eq_ignore_ascii_case(typed.trim()),
            "this node has published its text as {known}; to read it as {typed}, uninstall it and install it again"
        );
        db.set_encoding(known)?;
    }
    let published = Published::of(&sessions);
    let setup = Setup::plan(&mut *db, &options.selection, &published, is_new)?;
    if setup.schema.tables.is_empty() && is_new {
        if address.file().is_some_and(|file| !file.exists()) {
            bail!("{address}: there is no such file, and the hub has no network to fill it from; check both paths");
        }
        let reasons = setup.left_out.iter().map(|(table, why)| format!("\n  {table}: {why}")).join("");
        bail!(
            "no table to replicate; pass --all or --table NAME, or check that --hub names the network's hub{reasons}"
        );
    }
    ensure_copies(&mut *db, hub.as_mut(), &setup, &sessions, &*observer)?;

    if let Some(hub) = &mut hub {
        let mut roster = hub.find_roster(identity.origin)?;
        roster.iter_mut().for_each(|roster| {
            roster
                .members
                .retain(|member| member.departed || member.name.to_lowercase() != identity.name.to_lowercase())
        });
        identity.lane = numbering::choose_lane(&mut *db, &setup.schema, roster.as_ref())?;
    }

    let mut report = setup.report(&identity, is_new, published.0.is_empty());
    if options.dry_run {
        report.script = setup.script(&mut *db)?;
        if let Some(hub) = &mut hub {
            report.script.extend(hub.missing_tables()?.into_iter().map(|sql| format!("-- on the hub\n{sql}")));
        }
        return Ok(report);
    }
    if setup.captures_more {
        triggers::ensure_alone(&mut *db)?;
    }
    if is_new {
        let mut hub = Hub::open(options.hub.as_ref().context("a new node needs --hub")?, Open::OrCreate)?;
        identity.slot = hub.register(&identity, db.capabilities().counters_climb).with_context(|| hub.context())?;
        db = address.open(Open::OrCreate)?;
        db.lock_run().with_context(|| address.to_string())?;
        identity.encoding.iter().try_for_each(|name| db.set_encoding(name))?;
    } else if !setup.removed.is_empty() || truncation::is_reported(&mut *db)? {
        // What was logged under the old arrangement travels under it. A table that is gone has nothing to say.
        if let Ok(mut node) = Node::open_to_read(address) {
            node.pack(&mut Vec::new())?;
        }
    }
    observer.reached("install.before_commit")?;
    setup.carry_out(&mut *db, &identity, is_new).with_context(|| address.to_string())?;
    observer.reached("install.after_commit")?;

    let advice = options.hub.iter().chain([address]).filter_map(Address::password_advice).unique();
    report.notes.extend(advice.map(|advice| format!("No password is stored. For runs without one, {advice}.")));
    let mut node = Node::load(db, address, observer)?;
    let schema = Rc::clone(&node.schema);
    let live = node.states.iter().positions(|state| *state == State::Live);
    node.db.transact(Transaction::Snapshot, |db| truncation::watch(db, &schema, live, truncation::Occasion::Look))?;
    report.archive = Some(node.archive_folder()?);
    report.notes.extend(node.arrange_ids(&sessions.iter().map(|session| &**session).collect_vec(), is_new)?);
    if let Some(hub) = options.hub.as_ref() {
        report.notes.extend(node.id_lifetimes(&node.connect_hub(Some(hub))?.roster(identity.origin)?));
    }
    if options.hub.is_some() || node.states.iter().any(|state| *state != State::Live) {
        report.sync = Some(node.sync(&SyncOptions { hub: options.hub.clone(), offline: false })?);
    }
    Ok(report)
}

/// The identity, the hub if sessions are to be read from there, and the sessions that define the network's tables.
type Standing = (Identity, Option<Hub>, Vec<Rc<Header>>);

fn introduce(address: &Address, options: &InstallOptions) -> Result<Standing> {
    let (Some(hub_address), Some(name)) = (&options.hub, &options.node) else {
        bail!("{address} is not a node yet; give its hub and its name, as in --hub hub.db --node shop1");
    };
    let name = name.trim();
    ensure!(
        (1..=64).contains(&name.chars().count()) && !name.chars().any(char::is_control),
        "a node's name has 1 to 64 printable characters; choose another --node"
    );
    // The time above random bits, so that a tie between two edits goes to the younger node and not by chance.
    let random = || (chrono::Utc::now().timestamp_millis().rem_euclid(1 << 42) << 21) + rand::random_range(1..1 << 21);
    let origin = Origin(random());
    let mut hub = Hub::open(hub_address, Open::OrPretend)?;
    let mut read_network = || {
        let Some(roster) = hub.find_roster(origin)? else { return Ok((random(), Vec::new())) };
        roster.vacancy(name)?;
        let sessions = Shelf::Hub.headers(&mut *hub.db, &Span::headers_between(&Seen::default(), &roster.heads()))?;
        anyhow::Ok((roster.network, sessions))
    };
    let (network, sessions) = read_network().with_context(|| format!("hub {hub_address}"))?;
    let (name, hub_address) = (name.to_owned(), hub_address.to_string());
    let identity = Identity {
        network,
        origin,
        name,
        slot: 0,
        lane: None,
        keeps_to_blocks: false,
        hub: hub_address,
        archive: None,
        encoding: None,
        clock_offset: 0,
        last_contact: None,
    };
    Ok((identity, Some(hub), sessions))
}

fn revisit(db: &mut dyn Database, mut identity: Identity, options: &InstallOptions) -> Result<Standing> {
    if !options.dry_run {
        db.lock_run()?;
    }
    if let Some(name) = options.node.as_ref().filter(|name| name.trim().to_lowercase() != identity.name.to_lowercase())
    {
        bail!(
            "this database is node {}, not {name}; if it is a copy that is to become a new node, run `hubcap uninstall --copy` on it first",
            identity.name
        );
    }
    if let Some(address) = options.hub.as_ref().filter(|address| address.to_string() != identity.hub) {
        let mut hub = Hub::open(address, Open::Existing)?;
        hub.roster(identity.origin)
            .and_then(|roster| roster.member(&identity).map(|_| ()))
            .with_context(|| hub.context())?;
        identity.hub = address.to_string();
    }
    let applied = Heads::read(db)?.seen();
    Ok((identity, None, Shelf::Retained.headers(db, &Span::headers_between(&Seen::default(), &applied))?))
}

/// Fails, saying how, if a table that the network knows has other rows here.
fn ensure_copies(
    db: &mut dyn Database,
    mut hub: Option<&mut Hub>,
    setup: &Setup,
    sessions: &[Rc<Header>],
    observer: &dyn Observer,
) -> Result<()> {
    let (timelines, mut differences) = (Timeline::of_each(&setup.schema, sessions)?, Vec::new());
    for (table, timeline) in setup.schema.tables.iter().zip(&timelines).filter(|(table, _)| setup.is_to_compare(table))
    {
        if !rows::is_empty(db, &table.table)? {
            let hub = hub.as_mut().map(|hub| &mut *hub.db as &mut dyn Database);
            differences.push(Comparison { db, hub, logged: &HashMap::new(), observer }.run(table, timeline)?);
        }
    }
    ensure!(
        differences.iter().all(compare::Differences::is_empty),
        "this database's rows differ from the network's, so nothing was changed:{}\n\
         join with a copy of a node's data, with empty tables, or without these tables (--exclude)",
        differences.iter().join("")
    );
    Ok(())
}
