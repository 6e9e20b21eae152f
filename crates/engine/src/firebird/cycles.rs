//! Rows that refer to each other. Foreign keys are checked row by row and cannot wait, so the references that may be
//! NULL are left out while the rows come or go.

use anyhow::Result;
use hubcap_model::Value;
use itertools::Itertools;

use super::Firebird;
use crate::{Verb, Write};

/// The columns of `write`'s table that refer to a table of the cycle and may be NULL.
fn loose_ends(write: &Write<'_>, all: &[Write<'_>]) -> Vec<usize> {
    let within = write.table.foreign_keys.iter().filter(|key| all.iter().any(|other| other.table.name == key.parent));
    let columns = within.flat_map(|key| key.columns.iter().copied()).unique();
    let is_written = |at: &usize| write.verb == Verb::Delete || write.columns.contains(at);
    columns.filter(|at| write.table.columns[*at].nullable && !write.key.contains(at) && is_written(at)).collect()
}

impl Firebird {
    pub(super) fn write_cycle(&mut self, writes: &[Write<'_>]) -> Result<()> {
        let (null, mut untied, mut references) = (Value::Null, Vec::new(), Vec::new());
        for write in writes {
            let (ends, width) = (loose_ends(write, writes), write.key.len());
            for row in write.rows() {
                let value = |at: &usize| {
                    write.columns.iter().position(|column| column == at).map_or(&null, |nth| row[width + nth])
                };
                let key = || row[..width].iter().copied();
                let cells = write.columns.iter().map(|at| if ends.contains(at) { &null } else { value(at) });
                untied.push((write, key().chain(cells).collect_vec()));
                references.extend(
                    (!ends.is_empty())
                        .then(|| (write, ends.clone(), key().chain(ends.iter().map(value)).collect_vec())),
                );
            }
        }
        let set_references = |this: &mut Self, of_deletes: bool| {
            let mut chosen = references.iter().filter(|(write, ..)| (write.verb == Verb::Delete) == of_deletes);
            chosen.try_for_each(|(write, columns, values)| {
                this.write_rows(&Write { verb: Verb::Update, columns, values, ..**write }).map(|_| ())
            })
        };
        set_references(self, true)?;
        self.write_in_any_order(
            untied.iter().map(|(write, values)| Write { values, ..**write }).collect(),
            Self::write_rows,
        )?;
        set_references(self, false)
    }
}
