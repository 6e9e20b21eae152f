//! The changes that `install` makes to a node's database.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::{Direction, Replicated, TableConfig, sql_file};
use hubcap_engine::{Catalogue, Creation, Database, Transaction};
use hubcap_session::{Definition, Occasion};
use itertools::Itertools;

use super::InstallReport;
use super::selection::{Chosen, Selection};
use crate::memo::{Care, Memo, Slot};
use crate::node::{Capture, Identity, Node, SQL, State};
use crate::published::{Publication, Published, highest_id};
use crate::schema::Schema;
use crate::{
    Existing, STATE_VERSION, SyncReport, check, concerns, config, conflicts, drift, scoping, standing, store, triggers,
};

const TABLES: [SqlFile; 2] = [sql_file!("common/node_tables.sql"), crate::hub::TABLES[0]];

pub struct Setup {
    /// As it will be, with the tables that are yet to be created.
    pub schema: Schema,
    /// By capture id. Those that are in `rpl_captures` already are `kept`.
    states: HashMap<u32, State>,
    kept: Vec<u32>,
    pub removed: Vec<Capture>,
    listed: Vec<TableConfig>,
    configs: Vec<TableConfig>,
    memo: Memo,
    published: Published,
    creation: Creation,
    notes: Vec<String>,
    /// The application's tables that get triggers which log more than before, by capture id.
    captures_more: Vec<u32>,
    /// Tables whose new scope has them loaded anew, each with what becomes of the rows that differ.
    reloaded: Vec<(usize, Existing)>,
    pub left_out: Vec<(String, String)>,
}

impl Setup {
    pub fn plan(
        db: &mut dyn Database,
        selection: &Selection,
        published: &Published,
        is_new: bool,
        is_replica: bool,
    ) -> Result<Self> {
        let (mut catalogue, mut memo) = (db.catalogue()?, if is_new { Memo::default() } else { Slot::Memo.read(db)? });
        let listed = config::read(db, &catalogue)?;
        let Chosen { mut configs, mut left_out } = selection.choose(db, &catalogue, &listed, published, is_new)?;
        let unpublished = configs.extract_if(.., |config| is_replica && published.get(&config.table).is_none());
        left_out.extend(
            unpublished.map(|config| {
                (config.table, "the network does not have it, and a replica publishes nothing".to_owned())
            }),
        );
        let only_sends = db.files().map(|files| files.writes()).transpose()? == Some(false);
        if !db.capabilities().defines_tables {
            let absent = configs.extract_if(.., |config| catalogue.table(&config.table).is_none());
            left_out.extend(
                absent.map(|config| (config.table, "the folder has no such table, and hubcap creates none".to_owned())),
            );
        }
        let rights =
            db.missing_rights(&configs.iter().filter_map(|config| catalogue.table(&config.table)).collect_vec())?;
        if !rights.is_empty() {
            bail!(
                "this account lacks rights, so nothing was changed; have an administrator run:\n  {};",
                rights.join(";\n  ")
            );
        }
        let lacking = configs.iter().filter(|config| catalogue.table(&config.table).is_none());
        let mut lacking = lacking
            .filter_map(|config| published.get(&config.table))
            .map(|known| known.definition.clone())
            .collect_vec();
        let mut notes = Vec::new();
        // A foreign key would let another node probe a table that is private here, and hold its rows in place.
        for Definition { table, .. } in &mut lacking {
            let private = table.foreign_keys.extract_if(.., |key| config::position(&configs, &key.parent).is_none());
            table.untranslated.extend(private.map(|key| format!("the foreign key to {}", key.parent)));
        }
        let creation = db.creation(&lacking.iter().collect_vec(), &catalogue)?;
        let mut captures = if is_new { Vec::new() } else { Capture::read_all(db)? };
        let mut last_id = captures.iter().map(|capture| capture.id).max().unwrap_or(0);
        let (mut tables, mut states, mut kept) = (Vec::new(), HashMap::new(), Vec::new());
        let (mut captures_more, mut scopes) = (Vec::new(), HashMap::new());
        for config in &mut configs {
            let captured = captures
                .iter()
                .position(|capture| config::table_name(&catalogue, &capture.plan.layout.table) == config.table);
            let captured = captured.map(|at| captures.remove(at));
            let existing = catalogue.table(&config.table);
            if let (Some(table), None) = (existing, &captured)
                && let Some(obstacle) = check::obstacle(db, table)?
            {
                bail!("table {} cannot be replicated: {obstacle}", table.name);
            }
            let table = existing
                .or(hubcap_model::find_table(&creation.tables, &config.table))
                .context("a table was not created")?;
            let (id, state) = match (&captured, published.get(&config.table)) {
                // A table that was dropped here is created and loaded again.
                (Some(capture), _) if existing.is_none() => (capture.id, State::Adopt),
                (Some(capture), _) => (capture.id, capture.state),
                (None, known) => {
                    if let Some(Publication { layout, definition, .. }) = known {
                        config.follow(table, layout, definition)?;
                        let theirs = definition
                            .generator
                            .clone()
                            .filter(|name| existing.is_some() && catalogue.generators.contains(name));
                        config.generator = config.generator.take().or(theirs);
                    }
                    last_id += 1;
                    (last_id, if known.is_some() { State::Adopt } else { State::Publish })
                }
            };
            let mut plan = config.resolve(
                table,
                captured.as_ref().map(|capture| &capture.plan),
                published.renames(&config.table),
            )?;
            if captured.is_none() {
                plan.highest_id = published.get(&config.table).map_or(highest_id(table), |known| known.highest_id);
            }
            plan.has_wide_ids |= selection.wide_ids;
            plan.scope.is_read_only = is_replica;
            if only_sends {
                plan.scope.direction = Direction::Send;
            }
            notes.extend(db.files().map(|files| files.notes(table, false)).transpose()?.into_iter().flatten());
            scopes.extend(captured.as_ref().map(|old| (id, old.plan.scope.clone())));
            let is_as_before = captured.as_ref().is_some_and(|old| old.plan.layout == plan.layout);
            captures_more.extend((existing.is_some() && !is_as_before).then_some(id));
            notes.extend(
                existing
                    .filter(|_| captured.is_none())
                    .and_then(|table| check::unknown_generator(table, &plan, &catalogue)),
            );
            let bound = Replicated::bind(id, plan, table.clone())?;
            match (&captured, state) {
                (Some(capture), State::Live) => {
                    notes.extend(drift::notice(db, &bound, &capture.plan, &catalogue, &mut memo))
                }
                (None, State::Publish)
                    if selection.spreads
                        && selection
                            .tables
                            .iter()
                            .any(|typed| config::table_name(&catalogue, typed) == config.table) =>
                {
                    memo.care_for(&bound).announce = Some(Occasion::Added);
                }
                (_, State::Adopt) => {
                    memo.care_for(&bound).is_incomplete |= captured.is_none() && bound.only_sends();
                    choose_existing(selection, &catalogue, &bound, memo.care_for(&bound))?;
                }
                _ => {}
            }
            tables.push(bound);
            states.insert(id, state);
            kept.extend(captured.map(|capture| capture.id));
        }
        for typed in &selection.renumber {
            let is_joining = |table: &Replicated| {
                table.name() == config::table_name(&catalogue, typed) && states[&table.id] == State::Adopt
            };
            ensure!(
                !is_new || tables.iter().any(is_joining),
                "--renumber {typed}: the network has no such table that this node joins"
            );
        }
        captures.iter().for_each(|removed| _ = memo.care.remove(&removed.id));
        let is_decided = |name: &String| {
            config::position(&configs, name).is_some()
                || selection.exclude.iter().any(|typed| typed.trim().eq_ignore_ascii_case(name))
        };
        memo.offered.retain(|name| !is_decided(name));
        memo.upgrade_until = None;
        notes.extend(check::lasting_side_effects(
            db,
            &tables.iter().map(|table| &table.table).collect_vec(),
            &catalogue,
        ));
        catalogue.tables.extend(creation.tables.iter().cloned());
        let schema = Schema::new(catalogue, tables);
        let mut reloaded = scoping::outdated(&schema, &scopes, &memo, selection.existing);
        reloaded.retain(|(table, _)| states[&schema.tables[*table].id] == State::Live);
        let is_asked = |table: &Replicated| {
            memo.inquiries.iter().any(|inquiry| !inquiry.is_vain && inquiry.tables.contains(&table.id))
        };
        let is_unsent = |table: &&Replicated| {
            table.plan.paused_until.is_some()
                || (memo.is_unlogged(table) && (is_asked(table) || memo.inquiries.is_empty()))
        };
        if let Some(table) = reloaded.iter().map(|(table, _)| &schema.tables[*table]).find(is_unsent) {
            bail!(
                "table {} would be loaded anew, but is paused or unverified; resume it, and sync until it is live",
                table.name()
            );
        }
        Ok(Self {
            schema,
            reloaded,
            states,
            kept,
            removed: captures,
            listed,
            configs,
            memo,
            published: published.clone(),
            creation,
            left_out,
            notes,
            captures_more,
        })
    }

    pub fn ensure_alone(&self, db: &mut dyn Database) -> Result<()> {
        if self.captures_more.is_empty() { Ok(()) } else { triggers::ensure_alone(db) }
    }

    pub fn is_to_compare(&self, table: &Replicated) -> bool {
        let is_created = self.creation.tables.iter().any(|created| created.name == table.name());
        self.states[&table.id] == State::Adopt
            && !self.kept.contains(&table.id)
            && !is_created
            && self.memo.care_of(table).existing == Existing::Refuse
    }

    pub fn report(&self, identity: &Identity, is_new: bool, is_founder: bool) -> InstallReport {
        InstallReport {
            node: identity.name.clone(),
            is_new,
            is_founder: is_founder && is_new,
            tables: self.schema.tables.iter().map(|table| table.name().to_owned()).sorted().collect(),
            created: self.creation.tables.iter().map(|table| table.name.clone()).collect(),
            removed: self.removed.iter().map(|capture| capture.plan.layout.table.clone()).collect(),
            left_out: self.left_out.clone(),
            untranslated: self.creation.untranslated.clone(),
            notes: self.notes.clone(),
            ..InstallReport::default()
        }
    }

    pub fn script(&self, db: &mut dyn Database) -> Result<Vec<String>> {
        Ok([self.table_statements(db)?, triggers::statements(db, &self.schema.tables, &self.schema.catalogue)].concat())
    }

    fn table_statements(&self, db: &mut dyn Database) -> Result<Vec<String>> {
        let (state, blobs) = (store::missing_tables(db, TABLES[0])?, store::missing_tables(db, TABLES[1])?);
        Ok([state, blobs, config::missing_columns(db, &self.schema.catalogue), self.creation.statements.clone()]
            .concat())
    }

    /// One transaction, where the engine allows. Where it does not, the row in `rpl_node` comes last and says it is done.
    pub fn carry_out(&self, db: &mut dyn Database, identity: &Identity, is_new: bool) -> Result<()> {
        // What may have gone unlogged is on record before the triggers are mended.
        if !is_new {
            db.transact(Transaction::Write, |db| Slot::Memo.write(db, &self.memo))?;
        }
        db.transact(Transaction::Define, |db| {
            let statements = self.table_statements(db)?;
            triggers::run_all(db, &statements)?;
            db.begin_if_ended(Transaction::Define)?;
            let catalogue = db.catalogue()?;
            let bind = |table: &Replicated| {
                let found = catalogue
                    .table(table.name())
                    .with_context(|| format!("table {} has just been dropped", table.name()))?;
                // A new table was planned from its definition, which lacks what the engine adds: index names, serials, widths.
                let is_created = self.creation.tables.iter().any(|created| created.name == table.name());
                let plan = if is_created { table.plan.follow(found, &[]) } else { table.plan.clone() };
                Replicated::bind(table.id, plan, found.clone())
            };
            let tables = self.schema.tables.iter().map(bind).collect::<Result<Vec<_>>>()?;
            let statements = triggers::statements(db, &tables, &catalogue);
            triggers::run_all(db, &statements)?;

            db.begin_if_ended(Transaction::Define)?;
            let mut memo = self.memo.clone();
            // Someone may have connected since `install` looked. No row has been published or compared for good yet.
            if is_new {
                self.ensure_alone(db)?;
            } else if !self.captures_more.is_empty() && !db.deaf_connections()?.is_empty() {
                // A node that is trading need not stop. What its programs fail to log is found once they have reconnected.
                tables
                    .iter()
                    .filter(|table| self.captures_more.contains(&table.id))
                    .for_each(|table| memo.doubt(table).deaf = None);
            }
            config::write(db, &catalogue, &self.listed, &self.configs)?;
            for capture in &self.removed {
                db.query(SQL.get("remove_capture"), &[capture.id.into()])?;
                db.query(conflicts::SQL.get("release_table"), &[capture.plan.layout.table.as_str().into()])?;
            }
            for table in &tables {
                Capture::store(db, table, self.states[&table.id], !self.kept.contains(&table.id))?;
            }
            for (table, existing) in &self.reloaded {
                standing::adopt_again(db, &self.schema, &mut memo, &[*table], *existing)?;
            }
            memo.save(db, &self.memo)?;
            if is_new {
                Slot::Memo.write(db, &self.memo)?;
                self.published.write(db)?;
            }
            let Identity { network, origin, name, slot, lane, hub, archive, encoding, key_file, .. } = identity.clone();
            let [archive, key_file] =
                [archive, key_file].map(|path| path.map(|path| path.to_string_lossy().into_owned()).into());
            let place = [hub.into(), archive, encoding.into(), key_file, identity.is_replica.into()];
            if !is_new {
                return db.query(SQL.get("relocate"), &place).map(|_| ());
            }
            let row = [STATE_VERSION.into(), network.into(), origin.into(), name.into(), slot.into(), lane.into()];
            db.query(SQL.get("identify"), &[&row[..], &place].concat()).map(|_| ())
        })
    }
}

fn choose_existing(selection: &Selection, catalogue: &Catalogue, table: &Replicated, care: &mut Care) -> Result<()> {
    let renumbers = selection.renumber.iter().any(|typed| config::table_name(catalogue, typed) == table.name());
    let is_number = matches!(table.key[..], [at] if table.table.columns[at].kind.int_range().is_some());
    ensure!(is_number || !renumbers, "--renumber {}: its key is not one whole number", table.name());
    care.renumber |= renumbers;
    care.existing =
        selection.existing.or((!selection.renumber.is_empty()).then_some(Existing::Merge)).unwrap_or(care.existing);
    Ok(())
}

impl Node {
    /// Creates and loads the tables that other nodes have added, where their names are free.
    pub(crate) fn take_offers(&mut self, report: &mut SyncReport) -> Result<()> {
        let catalogue = &self.schema.catalogue;
        if !self.db.capabilities().defines_tables {
            self.memo.change(&mut *self.db, |memo| memo.offered.retain(|name| catalogue.table(name).is_some()))?;
        }
        let is_taken = |name: &String| {
            catalogue
                .tables
                .iter()
                .map(|table| &table.name)
                .chain(catalogue.passed_over.iter().map(|(name, _)| name))
                .any(|known| known.to_lowercase() == name.to_lowercase())
        };
        let (private, tables): (Vec<_>, Vec<_>) = self
            .memo
            .offered
            .iter()
            .filter(|name| self.schema.table_named(name).is_none())
            .cloned()
            .partition(is_taken);
        if report.applied.sessions > 0 {
            self.news.extend(private.iter().map(|name| concerns::offer_note(name)));
        }
        if tables.is_empty() {
            return self.memo.change(&mut *self.db, |memo| memo.offered = private);
        }
        let (db, names) = (&mut *self.db, tables.join(", "));
        let published = Published::read(db)?;
        let setup =
            Setup::plan(db, &Selection { tables, ..Selection::default() }, &published, false, self.identity.is_replica);
        match setup.and_then(|setup| setup.carry_out(db, &self.identity, false)) {
Ok(()) => self.news.push(format!("created {names}")),
Err(error) => report.problems.push(format!("cannot create {names}, which another node has added: {error:#}; mend that, or decline with `hubcap tables DB remove`")),
}
        self.reload()?;
        self.catch_up(report)
    }
}
