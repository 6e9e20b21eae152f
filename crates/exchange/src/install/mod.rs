//! Install: makes a database a node, or brings a node's triggers in line with `rpl_tables` and `rpl_fields`.
//!
//! Everything is checked before anything changes. Each step can be repeated, so a run that was killed is finished by
//! running it again.

mod columns;
mod selection;
mod setup;

use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use hubcap_engine::{Address, Database, FileSettings, Open, Transaction};
use hubcap_session::{Header, Keys};
use itertools::Itertools;

use crate::copies::{Comparison, Differences};
use crate::hub::{Hub, Member};
use crate::mail::Invitation;
use crate::memo::{Memo, Slot};
use crate::node::{Heads, Identity, Node, State};
use crate::pruning::Retention;
use crate::published::Published;
use crate::shelf::{Shelf, Span};
use crate::snapshot::SnapshotFile;
use crate::timeline::Timeline;
use crate::truncation::{self, Moment};
use crate::{Observer, SyncOptions, SyncReport, check, numbering, rows, triggers};
use setup::Setup;

pub use selection::Selection;

#[derive(Clone, Debug, Default)]
pub struct InstallOptions {
    pub hub: Option<Address>,
    pub node: Option<String>,
    pub selection: Selection,
    pub archive: Option<PathBuf>,
    /// Its encoding is also for Firebird's text without a declared character set.
    pub files: FileSettings,
    pub key_file: Option<PathBuf>,
    /// A file that `snapshot` has made for this node.
    pub from: Option<PathBuf>,
    /// The database is a copy of a node, and is to become `node`.
    pub clone: bool,
    /// `hub` is to take the place of a hub that is lost.
    pub move_hub: bool,
    /// Whether the node only receives, and refuses the application's writes. `None` leaves that as it is.
    pub replica: Option<bool>,
    pub add_columns: bool,
    pub dry_run: bool,
}

impl InstallOptions {
    fn for_sync(&self) -> SyncOptions {
        SyncOptions { hub: self.hub.clone(), ..SyncOptions::default() }
    }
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
    let key_file = options
        .key_file
        .as_ref()
        .map(std::path::absolute)
        .transpose()?
        .or(installed.as_ref().and_then(|identity| identity.key_file.clone()));
    let keys = Keys::read(key_file.as_deref())?;
    // A file that has been moved cannot be compared.
    if let Some(Ok(old)) = installed.as_ref().and_then(|node| node.key_file.as_deref()).map(|old| Keys::read(Some(old)))
    {
        ensure!(
            keys.shares_one_with(&old),
            "that file has none of this node's keys, so its peers could not read it; to change the key, run `hubcap keygen FILE --rotate` on the file that it has"
        );
    }
    let (snapshot, mut report) =
        (options.from.as_deref().map(|path| SnapshotFile::open(path, &keys)).transpose()?, InstallReport::default());
    ensure!(
        !is_new || !(options.clone || options.move_hub),
        "{address} is not a node, so it has no use for --clone or --move"
    );
    let Start { mut identity, mut hub, published, sessions } = match (installed, &snapshot) {
        (Some(identity), _) => revisit(&mut *db, address, identity, options, &observer, &mut report)?,
        (None, Some(snapshot)) => accept(snapshot.invitation(), snapshot.header().network, options)?,
        (None, None) => introduce(address, options, &keys)?,
    };
    identity.key_file = key_file;
    identity.is_replica = options.replica.unwrap_or(identity.is_replica);
    if let Some(snapshot) = &snapshot {
        ensure!(
            snapshot.invitation().member.origin == identity.origin,
            "the snapshot is for another node than this one, which is {}",
            identity.name
        );
    }
    if let Some(archive) = &options.archive {
        identity.archive = Some(std::path::absolute(archive)?);
    }
    if let Some(typed) = &options.files.encoding {
        let known = identity.encoding.get_or_insert_with(|| typed.trim().to_uppercase());
        ensure!(
            known.eq_ignore_ascii_case(typed.trim()),
            "this node has published its text as {known}; to read it as {typed}, uninstall it and install it again"
        );
        db.set_encoding(known)?;
    }

    ensure!(
        db.capabilities().defines_tables || !(identity.is_replica || options.add_columns),
        "hubcap cannot alter a DBF file or refuse a program's writes to it; leave out --replica and --add-columns"
    );
    check::configure_files(&mut *db, &options.files, is_new || !options.dry_run)
        .with_context(|| address.to_string())?;
    let setup = Setup::plan(&mut *db, &options.selection, &published, is_new, identity.is_replica)?;
    if setup.schema.tables.is_empty() && is_new {
        if address.file().is_some_and(|file| !file.exists()) {
            bail!("{address}: there is no such file, and the hub has no network to fill it from; check both paths");
        }
        let reasons = setup.left_out.iter().map(|(table, why)| format!("\n  {table}: {why}")).join("");
        bail!(
            "no table to replicate; pass --all or --table NAME, or check that --hub names the network's hub{reasons}"
        );
    }
    ensure_copies(&mut *db, hub.as_mut(), &setup, &published, &sessions, &*observer)?;

    if let Some(hub) = &mut hub {
        let mut roster = hub.find_roster(identity.origin)?;
        roster.iter_mut().for_each(|roster| roster.members.retain(|member| !member.is_called(&identity.name)));
        identity.lane = numbering::choose_lane(&mut *db, &setup.schema, roster.as_ref())?;
    }

    let earlier = std::mem::replace(&mut report, setup.report(&identity, is_new, published.names().next().is_none()));
    report.notes.extend(earlier.notes);
    if options.dry_run {
        report.script = [earlier.script, setup.script(&mut *db)?].concat();
        if let Some(hub) = &mut hub {
            report.script.extend(hub.missing_tables()?.into_iter().map(|sql| format!("-- on the hub\n{sql}")));
        }
        return Ok(report);
    }
    if is_new {
        setup.ensure_alone(&mut *db)?;
        if let (Some(address), None) = (&options.hub, &snapshot) {
            let mut hub = Hub::open(address, Open::OrCreate)?;
            let listed = hub.found(identity.network, Retention::default()).and_then(|roster| {
                ensure!(
                    roster.network == identity.network,
                    "another node has just founded a network here; run this command again to join it"
                );
                hub.register(&identity.member(&*db))
            });
            identity.slot = listed.with_context(|| hub.context())?;
        }
        db = address.open(Open::OrCreate)?;
        db.lock_run().with_context(|| address.to_string())?;
        identity.encoding.iter().try_for_each(|name| db.set_encoding(name))?;
        check::configure_files(&mut *db, &options.files, true)?;
    }
    observer.reached("install.before_commit")?;
    setup.carry_out(&mut *db, &identity, is_new).with_context(|| address.to_string())?;
    observer.reached("install.after_commit")?;

    let advice = options.hub.iter().chain([address]).filter_map(Address::password_advice).unique();
    report.notes.extend(advice.map(|advice| format!("No password is stored. For runs without one, {advice}.")));
    let mut node = Node::load(db, address, observer)?;
    node.scan_files()?;
    let live = node.tables_in(State::Live).into_iter();
    node.memo.amend(&mut *node.db, Transaction::Snapshot, |db, memo| {
        truncation::watch(db, &node.schema, memo, live, Moment::Look)
    })?;
    let mut sessions = sessions.iter().map(|session| Header::clone(session)).collect_vec();
    if let Some(snapshot) = snapshot {
        let Invitation { members, retention, .. } = snapshot.invitation();
        if is_new || node.memo.members.is_empty() {
            node.memo.change(&mut *node.db, |memo| (memo.members, memo.retention) = (members.clone(), *retention))?;
        }
        sessions.push(snapshot.header().clone());
        node.take_snapshot(snapshot)?;
    }
    report.archive = Some(node.archive_folder()?);
    if options.clone {
        report.sync = Some(node.sync(&options.for_sync())?);
    }
    report.notes.extend(node.arrange_ids(&sessions.iter().collect_vec(), is_new)?);
    if let Some(hub) = options.hub.as_ref() {
        report.notes.extend(node.id_lifetimes(&node.connect_hub(Some(hub))?.roster(identity.origin)?));
    }
    let needs_hub =
        options.hub.is_some() || options.add_columns || node.states.iter().any(|state| *state != State::Live);
    if options.from.is_some() && options.hub.is_none() {
        report.sync = Some(node.replay(&[])?.sync);
    } else if needs_hub && report.sync.is_none() {
        report.sync = Some(node.sync(&options.for_sync())?);
    }
    Ok(report)
}

/// What an install starts from.
struct Start {
    identity: Identity,
    /// If `sessions` are to be read from there.
    hub: Option<Hub>,
    published: Published,
    /// Those that are not pruned.
    sessions: Vec<Rc<Header>>,
}

fn introduce(address: &Address, options: &InstallOptions, keys: &Keys) -> Result<Start> {
    let (Some(hub_address), Some(name)) = (&options.hub, &options.node) else {
        bail!("{address} is not a node yet; give its hub and its name, as in --hub hub.db --node shop1");
    };
    let (name, origin) = (Identity::checked_name(name)?, Identity::draw_origin());
    let mut hub = Hub::open(hub_address, Open::OrPretend)?;
    let mut read_network = || {
        let Some(roster) = hub.find_roster(origin)? else {
            return Ok((Identity::draw_origin().0, Published::default(), Vec::new()));
        };
        roster.vacancy(&name)?;
        let spans = Span::headers_between(&roster.floor(), &roster.heads());
        let sessions = match Shelf::Hub(origin).opened(&mut *hub.db, &spans, keys) {
            Err(error) if !options.dry_run && hub.call_for_unread(origin, &spans, keys)? => {
                bail!(
                    "{error:#}; the other nodes have been asked to upload it again, so try once more after they have synced"
                )
            }
            sessions => sessions?.into_iter().map(|sealed| sealed.header).collect(),
        };
        anyhow::Ok((roster.network, hub.published(keys)?, sessions))
    };
    let (network, mut published, sessions) = read_network().with_context(|| format!("hub {hub_address}"))?;
    sessions.iter().for_each(|session| _ = published.absorb(session));
    let identity = Identity { network, origin, name, hub: hub_address.to_string(), ..Identity::default() };
    Ok(Start { identity, hub: Some(hub), published, sessions })
}

fn accept(invitation: &Invitation, network: i64, options: &InstallOptions) -> Result<Start> {
    let Member { origin, name, slot, .. } = invitation.member.clone();
    if let Some(typed) = options.node.as_ref().filter(|typed| !invitation.member.is_called(typed)) {
        bail!("the snapshot is for the node {name}, not {typed}; make another with `hubcap snapshot --for {typed}`");
    }
    let hub = options.hub.as_ref().map_or(invitation.hub.clone(), Address::to_string);
    let identity = Identity { network, origin, name, slot, hub, ..Identity::default() };
    Ok(Start { identity, hub: None, published: invitation.published.clone(), sessions: Vec::new() })
}

fn revisit(
    db: &mut dyn Database,
    address: &Address,
    mut identity: Identity,
    options: &InstallOptions,
    observer: &Rc<dyn Observer>,
    report: &mut InstallReport,
) -> Result<Start> {
    if !options.dry_run {
        db.lock_run()?;
    }
    let name = options.node.as_ref().filter(|name| name.trim().to_lowercase() != identity.name.to_lowercase());
    if let Some(name) = name.filter(|_| !options.clone) {
        bail!(
            "this database is node {}, not {name}; if it is a copy that is to become a new node, add --clone",
            identity.name
        );
    }
    ensure!(!options.clone || options.node.is_some(), "--clone needs the new node's name, as in --node shop2");
    let mut hub_address = identity.hub.clone();
    if let Some(address) =
        options.hub.as_ref().filter(|address| options.move_hub || address.to_string() != identity.hub)
    {
        let mut hub = Hub::open(
            address,
            if !options.move_hub {
                Open::Existing
            } else if options.dry_run {
                Open::OrPretend
            } else {
                Open::OrCreate
            },
        )?;
        let roster = match (options.move_hub, options.dry_run) {
            (true, false) => hub.found(identity.network, Slot::Memo.read::<Memo>(db)?.retention).map(Some),
            (true, true) => hub.find_roster(identity.origin),
            (false, _) => hub.roster(identity.origin).map(Some),
        };
        roster
            .and_then(|roster| roster.map_or(Ok(()), |roster| roster.check_network(&identity)))
            .with_context(|| hub.context())?;
        hub_address = address.to_string();
    }
    // If a table is gone, the node does not load, and has nothing to pack until that is settled.
    match Node::connect(address, Rc::clone(observer), false) {
        Ok(mut node) => {
            let published = Published::read(&mut *node.db)?;
            let additions = if options.add_columns && node.db.capabilities().defines_tables {
                columns::additions(&mut *node.db, &node.schema, &published)?
            } else {
                Vec::new()
            };
            for (column, statements) in additions {
                if !options.dry_run {
                    node.db.transact(Transaction::Define, |db| triggers::run_all(db, &statements))?;
                }
                report.notes.push(format!("Added the column {column}"));
                report.script.extend(statements);
            }
            if !options.dry_run {
                node.reload()?;
                node.follow_schema()?;
                if let Some(path) = &options.key_file {
                    node.identity.keys = Keys::read(Some(path))?;
                }
                if name.is_none() {
                    node.finish_slices(&mut SyncReport::default())?;
                }
                name.map_or(Ok(()), |name| node.become_clone(name, options.hub.as_ref()))?;
                // What was logged under the old arrangement travels under it.
                node.pack(&mut Vec::new())?;
                // Its rows can follow other nodes' changes of keys only while their tables are live.
                if !(options.selection.filters.is_empty() && options.selection.unfiltered.is_empty() || options.clone) {
                    node.news = node.sync(&options.for_sync())?.news;
                }
                report.notes.append(&mut node.news);
                identity = node.identity;
            }
        }
        Err(error) if options.clone || options.add_columns => return Err(error),
        Err(_) => {}
    }
    let (floor, applied) = (Slot::Memo.read::<Memo>(db)?.floor, Heads::read(db)?.seen());
    let sessions = Shelf::Retained.headers(db, &Span::headers_between(&floor, &applied))?;
    Ok(Start {
        identity: Identity { hub: hub_address, ..identity },
        hub: None,
        published: Published::read(db)?,
        sessions,
    })
}

/// Fails, saying how, if a table that the network knows has other rows here.
fn ensure_copies(
    db: &mut dyn Database,
    mut hub: Option<&mut Hub>,
    setup: &Setup,
    published: &Published,
    sessions: &[Rc<Header>],
    observer: &dyn Observer,
) -> Result<()> {
    let (timelines, mut differences) = (Timeline::of_each(&setup.schema, sessions)?, Vec::new());
    for (at, (table, timeline)) in
        setup.schema.tables.iter().zip(&timelines).enumerate().filter(|(_, (table, _))| setup.is_to_compare(table))
    {
        // A table that comes as an image, or whose blobs were skipped, is compared when its rows are here.
        let is_whole =
            published.get(table.name()).is_some_and(|known| sessions.iter().any(|session| session.id == known.first));
        if is_whole && !rows::is_empty(db, &table.table)? && (hub.is_some() || timeline.is_retained(db)?) {
            let hub = hub.as_mut().map(|hub| &mut *hub.db as &mut dyn Database);
            differences.push(
                Comparison {
                    db,
                    hub,
                    logged: &HashMap::new(),
                    is_replaced: false,
                    is_partial: setup.schema.is_subset(at) || table.only_sends(),
                    observer,
                }
                .run(table, timeline, &mut |_, _| Ok(()))?,
            );
        }
    }
    ensure!(
        differences.iter().all(Differences::is_empty),
        "this database's rows differ from the network's, so nothing was changed:{}\n\
         join with --existing merge or --existing replace, or without these tables (--exclude)",
        differences.iter().join("")
    );
    Ok(())
}
