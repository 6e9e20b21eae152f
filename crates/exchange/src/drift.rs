//! Follows the application's changes to its tables, and the user's pauses. Whatever may have gone unlogged is marked
//! before the triggers are mended, for a comparison with a peer to find.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use hubcap_capture::{Plan, Rename, Replicated};
use hubcap_engine::{Address, Catalogue, Database, DbError, ErrorKind, Transaction};
use hubcap_model::{Millis, find_name};
use hubcap_session::Occasion;
use itertools::Itertools;

use crate::memo::Memo;
use crate::node::{Capture, Node, SQL, State};
use crate::published::Published;
use crate::schema::Schema;
use crate::{Unobserved, store, triggers, truncation};

/// Notes what the change from the plan `before` calls for. Returns it for people.
pub fn notice(
    db: &dyn Database,
    table: &Replicated,
    before: &Plan,
    catalogue: &Catalogue,
    memo: &mut Memo,
) -> Vec<String> {
    let (plan, name) = (&table.plan, table.name());
    let only_in = |a: &Plan, b: &Plan| {
        a.layout
            .fields
            .iter()
            .filter(|field| b.field(&field.name).is_none())
            .map(|field| field.name.clone())
            .collect_vec()
    };
    let (gained, mut dropped) = (only_in(plan, before), only_in(before, plan));
    dropped.retain(|field| table.table.column_named(before.column_of(field)).is_none());
    let mut news =
        gained.iter().map(|field| format!("{name}.{} travels from now on", plan.column_of(field))).collect_vec();
    news.extend(
        dropped.iter().map(|field| format!("{name}.{} is gone here; other nodes keep it", before.column_of(field))),
    );
    let renamed = plan.renamed.iter().filter(|rename| !before.renamed.contains(rename));
    news.extend(renamed.map(|(old, new)| format!("{name}.{new} goes on travelling as {old}")));

    let care = memo.care_for(table);
    care.new_fields.extend(gained);
    care.gaps.extend(plan.recreated_since(before));
    [&mut care.new_fields, &mut care.gaps]
        .into_iter()
        .for_each(|names| names.retain(|name| plan.field(name).is_some()));
    if (&plan.layout, &plan.renamed, &plan.key_kinds) != (&before.layout, &before.renamed, &before.key_kinds) {
        if let Some(Occasion::Altered(earlier)) = care.announce.take() {
            dropped.extend(earlier.into_iter().filter(|field| plan.field(field).is_none()));
        }
        care.announce = Some(Occasion::Altered(dropped));
    }
    if triggers::have_failed(db, table, catalogue) || plan.hazards.iter().any(|hazard| !before.hazards.contains(hazard))
    {
        memo.doubt(table).deaf = None;
    }
    news
}

impl Node {
    /// A mirror takes the renames that the plans will: those that the user has `told`, and other nodes'.
    fn follow_files(&mut self, told: &[(usize, Rename)]) -> Result<()> {
        if !self.db.capabilities().is_mirror {
            return Ok(());
        }
        let (published, mut renames) = (Published::read(&mut *self.db)?, Vec::new());
        for (at, table) in self.schema.tables.iter().enumerate() {
            let told = told.iter().filter(|(table, _)| *table == at).map(|(_, rename)| rename);
            let here =
                |(old, new): &Rename| (table.name().to_owned(), (table.plan.column_of(old).to_owned(), new.clone()));
            renames.extend(told.chain(published.renames(table.name())).map(here));
        }
        let has_changed = self.db.files().map_or(Ok(false), |files| files.follow_structure(&renames))?;
        if has_changed { self.reload() } else { Ok(()) }
    }

    pub(crate) fn follow_schema(&mut self) -> Result<()> {
        self.follow_files(&[])?;
        let Schema { tables, catalogue, .. } = &*self.schema;
        let is_as_planned = tables.iter().all(|table| table.plan == self.stored_plans[&table.id]);
        let is_current = is_as_planned && triggers::statements(&*self.db, tables, catalogue).is_empty();
        let pause_ends = tables.iter().filter_map(|table| table.plan.paused_until).min();
        let now = if pause_ends.is_some() { store::now(&mut *self.db)? } else { 0 };
        if is_current && pause_ends.is_none_or(|end| end > now) {
            return Ok(());
        }
        self.replan(&[], &[], |_, plan| _ = plan.paused_until.take_if(|end| *end <= now))
    }

    /// Makes the plans and the triggers follow the tables and `edit`. `renames` are the user's, each with its table.
    /// What has gone unlogged in the `trusted` tables is to stay here.
    pub(crate) fn replan(
        &mut self,
        renames: &[(usize, Rename)],
        trusted: &[usize],
        edit: impl Fn(usize, &mut Plan),
    ) -> Result<()> {
        let (schema, db) = (Rc::clone(&self.schema), &mut *self.db);
        let (published, mut memo) = (Published::read(db)?, self.memo.clone());
        let (mut tables, mut last_id) = (Vec::new(), self.stored_plans.keys().copied().max().unwrap_or(0));
        for (at, old) in schema.tables.iter().enumerate() {
            let (before, known) = (&self.stored_plans[&old.id], published.get(old.name()));
            let told = renames.iter().filter(|(table, _)| *table == at).map(|(_, rename)| rename);
            let mut plan = before.follow(&old.table, &told.chain(published.renames(old.name())).cloned().collect_vec());
            for field in plan.layout.fields.iter_mut().filter(|field| before.field(&field.name).is_none()) {
                field.counter = known
                    .is_some_and(|known| known.position(&field.name).is_some_and(|at| known.layout.fields[at].counter));
            }
            edit(at, &mut plan);
            let mut id = old.id;
            // Keys of another type need another log. The comparison finds what the old one had.
            if !plan.fits_log_of(before) {
                (id, last_id) = (last_id + 1, last_id + 1);
                memo.care.insert(id, memo.care_of(old));
            }
            let table = Replicated::bind(id, plan, old.table.clone())?;
            if self.states[at] == State::Live && !trusted.contains(&at) {
                self.news.extend(notice(db, &table, before, &schema.catalogue, &mut memo));
            }
            tables.push(table);
        }
        self.memo.change(db, |stored| *stored = memo)?;
        let statements = triggers::statements(db, &tables, &schema.catalogue);
        self.memo.amend(db, Transaction::Define, |db, memo| {
            triggers::run_all(db, &statements)?;
            db.begin_if_ended(Transaction::Define)?;
            let grown = tables.iter().filter(|table| !memo.care_of(table).new_fields.is_empty()).collect_vec();
            if !grown.is_empty() && !db.deaf_connections()?.is_empty() {
                grown.into_iter().for_each(|table| memo.doubt(table).deaf = None);
            }
            for ((table, old), state) in tables.iter().zip(&schema.tables).zip(&self.states) {
                if table.id != old.id {
                    db.query(SQL.get("remove_capture"), &[old.id.into()])?;
                    memo.care.remove(&old.id);
                }
                Capture::store(db, table, *state, table.id != old.id)?;
                if table.plan.paused_until.is_some() {
                    truncation::forget(db, table)?;
                }
            }
            Ok(())
        })?;
        self.reload()
    }

    /// What the next sync will have to mend, for commands that only read.
    pub(crate) fn drift(&self) -> Vec<String> {
        let lost =
            self.schema.tables.iter().filter(|table| triggers::have_failed(&*self.db, table, &self.schema.catalogue));
        let line = |table: &Replicated| format!("table {} has lost triggers; the next sync mends that", table.name());
        if self.memo.upgrade_until.is_some() { Vec::new() } else { lost.map(line).collect() }
    }

    /// Stops capturing `tables` for `duration`, or until further notice.
    pub fn pause(&mut self, tables: &[String], duration: Option<Millis>) -> Result<()> {
        ensure!(!self.identity.is_replica, "a replica captures nothing, so it has nothing to pause");
        let tables: Vec<_> = tables.iter().map(|typed| self.replicated(typed)).try_collect()?;
        self.note_baselines(&tables)?;
        let now = store::now(&mut *self.db)?;
        let until = duration.map_or(Millis::MAX, |duration| now.saturating_add(duration));
        self.replan(&[], &[], |table, plan| {
            plan.paused_until = if tables.contains(&table) { Some(until) } else { plan.paused_until }
        })
    }

    /// Unless it is to be kept local, what differs from a peer is published by the syncs that follow.
    pub fn resume(&mut self, tables: &[String], keep_local: bool) -> Result<()> {
        let tables: Vec<_> = tables.iter().map(|typed| self.replicated(typed)).try_collect()?;
        if keep_local {
            triggers::ensure_alone(&mut *self.db)?;
        }
        let trusted = if keep_local { &tables[..] } else { &[] };
        self.replan(&[], trusted, |table, plan| _ = plan.paused_until.take_if(|_| tables.contains(&table)))
    }

    /// Takes every trigger of ours off, and keeps syncs away for `duration`.
    pub fn begin_upgrade(address: &Address, duration: Millis) -> Result<()> {
        let mut node = Self::connect(address, Rc::new(Unobserved), true)?;
        if node.memo.upgrade_until.is_none() {
            node.follow_schema()?;
            node.note_baselines(&node.tables_in(State::Live))?;
        }
        let (db, catalogue) = (&mut *node.db, &node.schema.catalogue);
        let until = store::now(db)?.saturating_add(duration);
        node.memo.change(db, |memo| memo.upgrade_until = Some(until))?;
        let statements = db.replace_triggers(&catalogue.own_triggers.iter().collect_vec(), &[], &[], catalogue);
        db.transact(Transaction::Define, |db| triggers::run_all(db, &statements))
    }

    /// Each of `renamed` is `TABLE.OLD=NEW`. Returns what was noticed, for people.
    pub fn end_upgrade(address: &Address, renamed: &[String]) -> Result<Vec<String>> {
        let mut node = Self::connect(address, Rc::new(Unobserved), true)?;
        let rename = |text: &String| {
            let parts = text.split_once('=').and_then(|(left, new)| Some((left.rsplit_once('.')?, new.trim())));
            let ((table, old), new) = parts.with_context(|| format!("--renamed {text}: write it as TABLE.OLD=NEW"))?;
            let (table, old) = (node.replicated(table)?, old.trim());
            let Replicated { id, table: definition, .. } = &node.schema.tables[table];
            let before = &node.stored_plans[id];
            ensure!(
                find_name(before.names().map(String::as_str), &before.name_for(old)).is_some(),
                "--renamed {text}: {old} was no replicated column at the last sync"
            );
            let in_file = node.db.files().map(|files| files.has_field(&definition.name, new)).transpose()?;
            ensure!(
                in_file.unwrap_or(definition.column_named(new).is_some()),
                "--renamed {text}: the table has no column {new}"
            );
            Ok((table, (old.to_owned(), new.to_owned())))
        };
        let renames = renamed.iter().map(rename).collect::<Result<Vec<_>>>()?;
        node.follow_files(&renames)?;
        node.replan(&renames, &[], |_, _| {})?;
        // A table that was rebuilt has a new counter.
        node.arrange_ids(&[], false)?;
        node.memo.change(&mut *node.db, |memo| memo.upgrade_until = None).map(|()| node.news)
    }

    pub(crate) fn check_upgrade(&mut self) -> Result<()> {
        let Some(until) = self.memo.upgrade_until else { return Ok(()) };
        let words = "the application is being upgraded; run `hubcap upgrade DB end` when that is done";
        ensure!(until <= store::now(&mut *self.db)?, DbError::new(ErrorKind::Busy, words));
        self.memo.change(&mut *self.db, |memo| memo.upgrade_until = None)
    }
}
