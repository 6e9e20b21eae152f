//! Keeps a large purge of linked rows out of memory.
//!
//! Whether a parent is revived, and its children with it, can be decided only with all the deletes in view. That is
//! rare, so they are put by compressed, and made chunk by chunk, children first. If one cannot simply be made, the
//! batch starts over with all of them waiting.

use anyhow::Result;
use hubcap_engine::Database;
use hubcap_model::Key;
use hubcap_session::codec;
use itertools::Itertools;

use super::Applying;
use crate::held::{Action, Step};
use crate::memo::Slot;
use crate::schema::Schema;

/// Fewer deletes than this just wait.
const WAITING_DELETES: usize = 10_000;

/// A delete that was put by met a row that stays.
#[derive(Debug, thiserror::Error)]
#[error("the deletes must be looked at together")]
pub struct Entangled;

/// Chunks of deletes, each with its table, parents first.
#[derive(Default)]
pub struct Purge {
    chunks: Vec<(usize, Vec<u8>)>,
    /// Chunks have been added since a slice stored them. Those that were made since do no harm by being made again.
    has_grown: bool,
}

impl Purge {
    pub fn store(&mut self, db: &mut dyn Database, schema: &Schema) -> Result<()> {
        if !std::mem::take(&mut self.has_grown) {
            return Ok(());
        }
        Slot::Purge.write(db, &self.chunks.iter().map(|(table, chunk)| (schema.tables[*table].id, chunk)).collect_vec())
    }

    pub fn stored(db: &mut dyn Database, schema: &Schema) -> Result<Self> {
        let stored: Vec<(u32, Vec<u8>)> = Slot::Purge.read(db)?;
        Ok(Self {
            chunks: stored.into_iter().filter_map(|(id, chunk)| Some((schema.table_with_id(id)?, chunk))).collect(),
            has_grown: false,
        })
    }
}

type Deletes = Vec<(Key, Step)>;

impl Applying<'_> {
    pub(super) fn put_off_deletes(&mut self, table: usize, deletes: Deletes) -> Result<()> {
        self.deletes_put_off += deletes.len();
        match &mut self.purge {
            Some(purge) if !self.is_entangled && self.deletes_put_off > WAITING_DELETES && !deletes.is_empty() => {
                purge.chunks.push((table, codec::pack(&deletes)?));
                purge.has_grown = true;
            }
            _ => deletes.into_iter().for_each(|(key, step)| self.ledger.waiting.push(table, key, step)),
        }
        Ok(())
    }

    /// Has the deletes of `table` wait where other steps can see them.
    pub(super) fn recall_deletes(&mut self, table: usize) -> Result<()> {
        let chunks = self.purge.iter_mut().flat_map(|purge| purge.chunks.extract_if(.., move |chunk| chunk.0 == table));
        chunks.collect_vec().iter().try_for_each(|(_, chunk)| self.unpack_deletes(table, chunk).map(|_| ()))
    }

    /// Returns their keys. A stored chunk outlives the slice that made it, and what it left waiting.
    fn unpack_deletes(&mut self, table: usize, chunk: &[u8]) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        for (key, step) in codec::unpack::<Deletes>(chunk)? {
            if !self.ledger.waiting.at(table, &key).iter().any(|known| known.action == Action::Delete) {
                self.ledger.waiting.push(table, key.clone(), step);
            }
            keys.push(key);
        }
        Ok(keys)
    }

    pub(super) fn make_purge(&mut self) -> Result<()> {
        if self.is_entangled {
            (0..self.schema.tables.len()).try_for_each(|table| self.recall_deletes(table))?;
        }
        let Some(mut purge) = self.purge.take().filter(|purge| !purge.chunks.is_empty()) else { return Ok(()) };
        if self.slicing.is_some() {
            purge.store(self.db, self.schema)?;
        }
        let mut chunks = purge.chunks;
        // A parent must not seem to have children that are only about to leave it.
        self.retry(0..self.schema.tables.len())?;
        // A parent that stays takes its children back, so their deletes must not commit before its own.
        let may_revive = (0..self.schema.tables.len())
            .filter(|table| self.schema.children_of(*table).next().is_some())
            .any(|table| {
                chunks.iter().any(|chunk| chunk.0 == table)
                    || !self.ledger.waiting.keys_with(table, |step| step.action == Action::Delete).is_empty()
            });
        self.observer.start("deleting", self.deletes_put_off);
        for table in (0..self.schema.tables.len()).rev() {
            // Within a table too, a child is likely to have the higher key.
            while let Some((_, chunk)) = chunks.pop_if(|chunk| chunk.0 == table) {
                let keys = self.unpack_deletes(table, &chunk)?;
                self.delete_outright(table, keys)?;
                if !may_revive {
                    self.end_slice_if_due()?;
                }
            }
            // A row that nothing refers to is never revived by itself, so it does no harm by being held.
            self.delete_outright(table, self.ledger.waiting.keys_with(table, |step| step.action == Action::Delete))?;
        }
        Ok(())
    }

    fn delete_outright(&mut self, table: usize, keys: Vec<Key>) -> Result<()> {
        let revived = self.ledger.revived.len();
        let doomed = self.take_doomed(table, &keys)?;
        self.delete_doomed(doomed)?;
        self.observer.advance(keys.len());
        let waits = |key| self.ledger.waiting.at(table, key).iter().any(|step| step.action == Action::Delete);
        let is_parent = self.schema.children_of(table).next().is_some();
        anyhow::ensure!(self.ledger.revived.len() == revived && !(is_parent && keys.iter().any(waits)), Entangled);
        Ok(())
    }
}
