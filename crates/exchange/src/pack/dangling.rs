//! Finds the changes that break a foreign key here, on an engine that lets them.
//!
//! Other nodes carry such a change as it is. Without the mark they would take an orphan for a race between two nodes,
//! and hold the child or revive the parent.

use std::collections::HashSet;

use anyhow::Result;
use hubcap_model::{Key, Table};
use hubcap_session::{Op, Trail};
use itertools::Itertools;

use super::Packing;
use crate::rows::{self, Rows};

impl Packing<'_> {
    /// Indexes into `trails`.
    pub(super) fn dangling(&mut self, table: usize, trails: &[(Key, Trail)], rows: &Rows) -> Result<HashSet<usize>> {
        let mut dangling = HashSet::new();
        if self.db.capabilities().enforces_foreign_keys {
            return Ok(dangling);
        }
        let (schema, key_width) = (self.schema, self.schema.tables[table].key.len());
        for link in schema.parents_of(table) {
            let referring = trails.iter().enumerate().filter_map(|(at, (key, trail))| {
                let row = rows.get(at)?;
                let mut fields = link.positions.iter().filter_map(|position| position.checked_sub(key_width));
                let value = |position: &usize| key.get(*position).unwrap_or_else(|| &row[position - key_width]).clone();
                let is_written = trail.needs_whole_row() || fields.any(|field| trail.edited_at(field).is_some());
                is_written.then(|| (link.positions.iter().map(value).collect::<Key>(), at))
            });
            let referring = referring.filter(|(tuple, _)| !tuple.has_null()).collect();
            dangling.extend(self.those_matched(
                schema.parent_definition(link),
                &link.parent_columns,
                referring,
                false,
            )?);
        }
        for link in schema.children_of(table).filter(|link| link.refers_to_key) {
            let deleted =
                trails.iter().enumerate().filter(|(at, (_, trail))| trail.net_op(rows.has(*at)) == Some(Op::Delete));
            let deleted = deleted.map(|(at, (key, _))| (key.clone(), at)).collect();
            dangling.extend(self.those_matched(&schema.tables[link.child].table, &link.columns, deleted, true)?);
        }
        Ok(dangling)
    }

    /// The indexes whose tuple some row of `table` has, or with `is_matched` false, none has.
    fn those_matched(
        &mut self,
        table: &Table,
        columns: &[usize],
        tuples: Vec<(Key, usize)>,
        is_matched: bool,
    ) -> Result<Vec<usize>> {
        let groups = tuples.into_iter().into_group_map().into_iter().sorted().collect_vec();
        let found = rows::matching(self.db, table, columns, &groups.iter().map(|(tuple, _)| tuple).collect_vec(), &[])?;
        Ok(groups
            .into_iter()
            .zip(found)
            .filter(|(_, rows)| rows.is_empty() != is_matched)
            .flat_map(|((_, ats), _)| ats)
            .collect())
    }
}
