//! The changes that `install` makes to a node's database.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use hubcap_capture::sql::{SqlFile, quote_table};
use hubcap_capture::{Replicated, TableConfig, sql_file};
use hubcap_engine::{Creation, Database, OwnTrigger, Transaction};
use hubcap_session::Field;
use itertools::Itertools;

use super::InstallReport;
use super::selection::{Chosen, Published, Selection};
use crate::node::{Capture, Identity, SQL, State};
use crate::schema::Schema;
use crate::{STATE_VERSION, check, config, conflicts, store, triggers, truncation};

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
    creation: Creation,
    notes: Vec<String>,
    /// The application's tables get triggers that log more than before.
    pub captures_more: bool,
    pub left_out: Vec<(String, String)>,
}

impl Setup {
    pub fn plan(db: &mut dyn Database, selection: &Selection, published: &Published<'_>, is_new: bool) -> Result<Self> {
        let mut catalogue = db.catalogue()?;
        let listed = config::read(db, &catalogue)?;
        let Chosen { mut configs, left_out } = selection.choose(db, &catalogue, &listed, published, is_new)?;
        let rights =
            db.missing_rights(&configs.iter().filter_map(|config| catalogue.table(&config.table)).collect_vec())?;
        if !rights.is_empty() {
            bail!(
                "this account lacks rights, so nothing was changed; have an administrator run:\n  {};",
                rights.join(";\n  ")
            );
        }
        let lacking = configs.iter().filter(|config| catalogue.table(&config.table).is_none());
        let lacking =
            lacking.filter_map(|config| published.get(&config.table)).map(|(_, definition)| definition).collect_vec();
        let creation = db.creation(&lacking, &catalogue)?;
        let mut captures = if is_new { Vec::new() } else { Capture::read_all(db)? };
        let mut last_id = captures.iter().map(|capture| capture.id).max().unwrap_or(0);
        let (mut tables, mut states, mut kept, mut notes) = (Vec::new(), HashMap::new(), Vec::new(), Vec::new());
        let mut captures_more = false;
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
                    if let Some((layout, definition)) = known {
                        config.follow(layout, definition)?;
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
            let mut plan = config.resolve(table, captured.as_ref().map(|capture| &capture.plan))?;
            if captured.is_none() {
                plan.highest_id =
                    highest_id(published.get(&config.table).map_or(table, |(_, definition)| &definition.table));
            }
            plan.has_wide_ids |= selection.wide_ids;
            let is_new_field = |field: &&Field| {
                captured.as_ref().is_some_and(|old| old.plan.layout.fields.iter().all(|known| known.name != field.name))
            };
            let added =
                plan.layout.fields.iter().filter(is_new_field).map(|field| format!("{}.{}", table.name, field.name));
            notes.extend(added.map(|column| format!("{column} travels from now on. The values that it already has stay as they are, and may differ between nodes.")));
            let is_ours = |own: &OwnTrigger| own.table == Some(quote_table(db.dialect(), table));
            let is_as_before = captured.as_ref().is_some_and(|old| old.plan.layout == plan.layout);
            captures_more |= existing.is_some() && !(is_as_before && catalogue.own_triggers.iter().any(is_ours));
            if captured.is_some() && existing.is_some() && !catalogue.own_triggers.iter().any(is_ours) {
                notes.push(format!("{} had lost its triggers. What was written to it meanwhile has not travelled, so nodes may differ.", table.name));
            }
            notes.extend(
                existing
                    .filter(|_| captured.is_none())
                    .and_then(|table| check::unknown_generator(table, &plan, &catalogue)),
            );
            tables.push(Replicated::bind(id, plan, table.clone())?);
            states.insert(id, state);
            kept.extend(captured.map(|capture| capture.id));
        }
        notes.extend(check::lasting_side_effects(
            db,
            &tables.iter().map(|table| &table.table).collect_vec(),
            &catalogue,
        ));
        catalogue.tables.extend(creation.tables.iter().cloned());
        Ok(Self {
            schema: Schema::new(catalogue, tables),
            states,
            kept,
            removed: captures,
            listed,
            configs,
            creation,
            left_out,
            notes,
            captures_more,
        })
    }

    pub fn is_to_compare(&self, table: &Replicated) -> bool {
        let is_created = self.creation.tables.iter().any(|created| created.name == table.name());
        self.states[&table.id] == State::Adopt && !self.kept.contains(&table.id) && !is_created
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
        db.transact(Transaction::Define, |db| {
            let statements = self.table_statements(db)?;
            triggers::run_all(db, &statements)?;
            db.begin_if_ended(Transaction::Define)?;
            let catalogue = db.catalogue()?;
            let bind = |table: &Replicated| {
                let found = catalogue
                    .table(table.name())
                    .with_context(|| format!("table {} has just been dropped", table.name()))?;
                Replicated::bind(table.id, table.plan.clone(), found.clone())
            };
            let tables = self.schema.tables.iter().map(bind).collect::<Result<Vec<_>>>()?;
            let statements = triggers::statements(db, &tables, &catalogue);
            triggers::run_all(db, &statements)?;

            db.begin_if_ended(Transaction::Define)?;
            // Someone may have connected since `install` looked. No row has been published or compared for good yet.
            if self.captures_more {
                triggers::ensure_alone(db)?;
            }
            config::write(db, &catalogue, &self.listed, &self.configs)?;
            let witnesses = truncation::unanswered(db)?;
            db.query(SQL.get("remove_captures"), &[])?;
            for capture in &self.removed {
                db.query(conflicts::SQL.get("release_table"), &[capture.plan.layout.table.as_str().into()])?;
            }
            for table in &tables {
                let (state, plan) = (self.states[&table.id].name(), serde_json::to_string(&table.plan)?);
                db.query(SQL.get("add_capture"), &[table.id.into(), table.name().into(), state.into(), plan.into()])?;
            }
            witnesses.iter().try_for_each(|witness| db.query(SQL.get("witness"), witness).map(|_| ()))?;
            let Identity { network, origin, name, slot, lane, hub, archive, encoding, .. } = identity.clone();
            let place =
                [hub.into(), archive.map(|folder| folder.to_string_lossy().into_owned()).into(), encoding.into()];
            if !is_new {
                return db.query(SQL.get("relocate"), &place).map(|_| ());
            }
            let row = [STATE_VERSION.into(), network.into(), origin.into(), name.into(), slot.into(), lane.into()];
            db.query(SQL.get("identify"), &[&row[..], &place].concat()).map(|_| ())
        })
    }
}

fn highest_id(table: &hubcap_model::Table) -> Option<i64> {
    table.columns[*table.usable_key()?.first()?].highest_id()
}
