//! What a person does about conflicts and held rows. Each remedy is an ordinary edit, which the next sync carries.

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::Replicated;
use hubcap_engine::{Database, Lock, Transaction, Verb, Write};
use hubcap_model::{Key, Value};
use hubcap_session::{Conflict, Loss};
use itertools::Itertools;

use crate::conflicts::{self, OpenConflict};
use crate::held::{Action, Held, WaitKind, Waiting};
use crate::node::Node;
use crate::rows::Rows;
use crate::{SyncReport, store};

pub type NamedRow = Vec<(String, Value)>;

/// The one of `items` whose id starts with `typed`.
pub fn pick<T>(items: Vec<T>, id_of: impl Fn(&T) -> String, typed: &str, what: &str) -> Result<T> {
    let typed = typed.trim().to_lowercase();
    let mut matches = items.into_iter().filter(|item| !typed.is_empty() && id_of(item).starts_with(&typed));
    let first =
        matches.next().with_context(|| format!("there is no {what} {typed}; `hubcap conflicts DB` lists them"))?;
    ensure!(matches.next().is_none(), "more than one {what} starts with {typed}; type more of its id");
    Ok(first)
}

impl Node {
    pub fn open_conflicts(&mut self) -> Result<Vec<OpenConflict>> {
        conflicts::open(&mut *self.db)
    }

    /// Without those that were discarded.
    pub fn held_rows(&mut self) -> Result<Vec<Held>> {
        let held = Held::read_all(&mut *self.db)?.into_iter().filter(|held| !held.step.waits_for(WaitKind::Discarded));
        Ok(held.sorted_by(|a, b| (&a.table, &a.key).cmp(&(&b.table, &b.key))).collect())
    }

    /// For each of `held`, as [`Node::held_rows`] orders them, the replicated columns of this node's row with its key.
    pub fn rows_here(&mut self, held: &[Held]) -> Result<Vec<Option<NamedRow>>> {
        let mut found = Vec::new();
        for held in held.chunk_by(|a, b| a.table == b.table).flat_map(|of_table| of_table.chunks(1000)) {
            let Some(table) = self.schema.table_named(&held[0].table).map(|table| &self.schema.tables[table]) else {
                found.resize(found.len() + held.len(), None);
                continue;
            };
            let keys = held.iter().map(|held| &held.key).dedup().collect_vec();
            let rows = Rows::whole(&mut *self.db, table, &keys, Lock::None)?;
            let names = || table.plan.layout.fields.iter().map(|field| field.name.clone());
            let row = |held: &Held| rows.get(keys.binary_search(&&held.key).ok()?);
            found.extend(held.iter().map(|held| Some(names().zip(row(held)?.iter().cloned()).collect())));
        }
        Ok(found)
    }

    /// Settles a conflict on every node. With `restore`, its losing side is first written back.
    pub fn settle(&mut self, id: &str, restore: bool) -> Result<Conflict> {
        let conflict = pick(self.open_conflicts()?, |open| open.conflict.id(), id, "open conflict")?.conflict;
        let author = self.name_of(conflict.loser.origin);
        let table = self.schema.table_named(&conflict.table).map(|table| &self.schema.tables[table]);
        self.db.transact(Transaction::Edit, |db| {
            if restore {
                let table = table.with_context(|| format!("this node does not replicate table {}", conflict.table))?;
                write_back(db, table, &conflict, &author)?;
            }
            conflicts::settle(db, &conflict.id(), true)
        })?;
        Ok(conflict)
    }

    /// Settles every open conflict as it stands, and returns how many there were.
    pub fn dismiss_all(&mut self) -> Result<usize> {
        let open = self.open_conflicts()?;
        self.db.transact(Transaction::Write, |db| {
            open.iter().try_for_each(|open| conflicts::settle(db, &open.conflict.id(), true))
        })?;
        Ok(open.len())
    }

    /// Tries every held row again, as each sync does. `id` is only checked to be one of them.
    pub fn retry(&mut self, id: Option<&str>) -> Result<SyncReport> {
        if let Some(id) = id {
            pick(self.held_rows()?, Held::id, id, "held row")?;
        }
        let mut report = SyncReport::default();
        report.packed = self.pack(&mut report.problems)?;
        self.catch_up(&mut report)?;
        self.sum_up(&mut report).map(|()| report)
    }

    /// Gives up a held change on this node alone.
    pub fn discard(&mut self, id: &str) -> Result<Held> {
        let held = pick(self.held_rows()?, Held::id, id, "held row")?;
        let table = self.schema.table_named(&held.table).context("its table is no longer replicated")?;
        self.db.transact(Transaction::Write, |db| {
            let mut waiting = Waiting::load(db, &self.schema)?;
            for step in waiting.take(table, &held.key) {
                match (step.action, step.birth) == (held.step.action, held.step.birth) {
                    true if step.action != Action::Insert => {}
                    true => {
                        waiting.push(table, held.key.clone(), step.waiting(WaitKind::Discarded, "it was discarded"))
                    }
                    false => waiting.push(table, held.key.clone(), step),
                }
            }
            let now = store::now(db)?;
            waiting.save(db, &self.schema, &self.heads, now)
        })?;
        Ok(held)
    }
}

fn write_back(db: &mut dyn Database, table: &Replicated, conflict: &Conflict, author: &str) -> Result<()> {
    let key = &conflict.key;
    let exists = Rows::keys_only(db, table, &[key])?.has(0);
    let (verb, cells) = match &conflict.loss {
        Loss::Delete if !exists => return Ok(()),
        Loss::Delete => (Verb::Delete, Vec::new()),
        Loss::Value { .. } if !exists => {
            bail!("row {key} of {} has been deleted since; dismiss the conflict", table.name())
        }
        Loss::Value { field, lost, .. } => (Verb::Update, vec![(field.clone(), lost.clone())]),
        Loss::Row(_) if exists => bail!(
            "{} has a row {key} again, which this would overwrite; edit it, or dismiss the conflict",
            table.name()
        ),
        Loss::Row(cells) => {
            let is_whole = (0..table.fields.len())
                .all(|field| cells.iter().any(|(name, _)| table.field_named(name) == Some(field)));
            ensure!(
                is_whole,
                "this node knows only the changed columns of row {key}; restore it on {author}, which had the whole row"
            );
            (Verb::Insert, cells.clone())
        }
    };
    let fields = cells.iter().map(|(name, _)| {
        table.field_named(name).with_context(|| format!("this node does not replicate column {name}"))
    });
    let cells = fields
        .zip(&cells)
        .map(|(field, (_, value))| Ok((table.fields[field?], value.clone())))
        .collect::<Result<Vec<_>>>()?;
    write_row(db, table, verb, key, &cells)
}

/// Writes one row as the application would. `cells` are by column.
pub fn write_row(
    db: &mut dyn Database,
    table: &Replicated,
    verb: Verb,
    key: &Key,
    cells: &[(usize, Value)],
) -> Result<()> {
    let fit = |(column, value): &(usize, Value)| match table.table.columns[*column].fit(value) {
        Ok(fitted) => Ok(fitted.unwrap_or_else(|| value.clone())),
        Err(misfit) => bail!("{misfit}"),
    };
    let (columns, values) =
        (cells.iter().map(|cell| cell.0).collect_vec(), cells.iter().map(fit).collect::<Result<Vec<_>>>()?);
    let values = key.iter().chain(&values).collect_vec();
    let written = db.write(&[Write::to(table, verb, &columns, &values)]);
    ensure!(
        written.with_context(|| format!("row {key} of {}", table.name()))? == 1,
        "row {key} of {} was not written",
        table.name()
    );
    Ok(())
}
