//! Writing rows, many to an `EXECUTE BLOCK` and many blocks to a round trip.

use std::collections::HashMap;

use anyhow::{Result, bail};
use hubcap_capture::Replicated;
use hubcap_capture::firebird::undo_column;
use hubcap_capture::firebird::{Guards, exactly, quote};
use hubcap_capture::side_effects::Noted;
use hubcap_model::{Kind, Table};
use itertools::Itertools;

use super::values::{Carrier, MESSAGE_BYTES, declared_bytes};
use super::{Firebird, SQL};
use crate::{Catalogue, DbError, ErrorKind, Filter, Row, Select, Verb, Write};

/// A block has at most 255 contexts, and an update takes two.
const ROWS_PER_BLOCK: usize = 64;
/// Preparing a block of many rows pays only if it runs this often.
const RUNS_PER_BLOCK: usize = 8;
const RUNS_PER_TRIP: usize = 256;
/// Undoing a trigger's write fires triggers too.
const UNDO_ROUNDS: usize = 8;

#[derive(Default)]
pub struct Applying {
    /// The tables that have guards, by name.
    guarded: HashMap<String, (Replicated, Table)>,
    /// How many writes of the application's triggers have been noted, and how many of those dealt with.
    noted: i64,
    undone: i64,
}

impl Applying {
    pub fn new(tables: &[Replicated], catalogue: &Catalogue) -> Self {
        let guarded = tables.iter().filter_map(|table| {
            Some((table.name().to_owned(), (table.clone(), Guards::of(table, &catalogue.tables)?.undo)))
        });
        Self { guarded: guarded.collect(), ..Self::default() }
    }
}

impl Firebird {
    pub(super) fn write_rows(&mut self, write: &Write<'_>) -> Result<usize> {
        let written = self.write_blocks(write)?;
        for _ in 0..UNDO_ROUNDS {
            if self.applying.noted == self.applying.undone {
                return Ok(written);
            }
            self.undo()?;
        }
        bail!(DbError::new(ErrorKind::Refused, "the application's triggers keep writing to replicated tables"))
    }

    pub(super) fn write_blocks(&mut self, write: &Write<'_>) -> Result<usize> {
        let carriers = self.carriers(write.table, &[write.key, write.columns].concat())?;
        let (width, mut values) = (carriers.len(), Vec::with_capacity(write.values.len()));
        for (at, (value, carrier)) in write.values.iter().zip(carriers.iter().cycle()).enumerate() {
            values.push(carrier.encode(value).map_err(|error| blame(error, Some(at / width)))?);
        }
        let values = values.iter().map(|value| &**value).collect_vec();
        let has_blobs = carriers.iter().any(|carrier| {
            matches!(carrier.column.kind, Kind::Text { max_chars: None, .. } | Kind::Blob { max_bytes: None, .. })
        });
        let fitting = MESSAGE_BYTES / carriers.iter().map(|carrier| declared_bytes(carrier.column)).sum::<usize>();
        let many = fitting.clamp(1, if has_blobs { 4 } else { ROWS_PER_BLOCK });
        let in_bulk = if write.rows().len() >= many * RUNS_PER_BLOCK { write.rows().len() / many * many } else { 0 };

        let (mut written, mut done) = (0, 0);
        for (rows, values) in [(many, &values[..in_bulk * width]), (1, &values[in_bulk * width..])] {
            let runs = values.chunks_exact(rows * width).collect_vec();
            let sql = if runs.is_empty() { continue } else { self.block(write, &carriers, rows) };
            // All the runs of a trip are made, so trips start short in case refusals are frequent.
            let (mut rest, mut length) = (runs.as_slice(), 2);
            while let Some(trip) = rest.split_off(..length.min(rest.len())).filter(|trip| !trip.is_empty()) {
                for outcome in self.connection.execute_each(&sql, trip)? {
                    let counts = outcome.map_err(|error| blame(error, (rows == 1).then_some(done)))?;
                    written += counts[0].as_int().unwrap_or(0);
                    self.applying.noted = counts[1].as_int().unwrap_or(self.applying.noted);
                    done += rows;
                }
                length = (length * 2).min(RUNS_PER_TRIP);
            }
        }
        Ok(written.try_into()?)
    }

    fn block(&self, write: &Write<'_>, carriers: &[Carrier<'_>], rows: usize) -> String {
        let (table, names) =
            (quote(&write.table.name), carriers.iter().map(|carrier| quote(&carrier.column.name)).collect_vec());
        let guarded = self.applying.guarded.get(&write.table.name);
        let claim =
            guarded.map(|(table, _)| SQL.fill("claim", &[("id", &table.id.to_string())]) + "; ").unwrap_or_default();
        let statement = |row: usize| {
            let values = carriers
                .iter()
                .enumerate()
                .map(|(nth, carrier)| carrier.value_of(&format!(":p{row}_{nth}")))
                .collect_vec();
            let found =
                (0..write.key.len()).map(|nth| exactly(carriers[nth].column, &names[nth], &values[nth])).join(" AND ");
            let set = (write.key.len()..names.len()).map(|nth| format!("{} = {}", names[nth], values[nth]));
            let sql = match write.verb {
                Verb::Insert => format!("INSERT INTO {table} ({}) VALUES ({})", names.join(", "), values.join(", ")),
                Verb::Update => format!("UPDATE {table} SET {} WHERE {found}", set.format(", ")),
                Verb::Delete => format!("DELETE FROM {table} WHERE {found}"),
            };
            format!("{claim}{sql}; written = written + ROW_COUNT;")
        };
        let parameters = (0..rows).cartesian_product(carriers.iter().enumerate());
        let mut parameters =
            parameters.map(|(row, (nth, carrier))| format!("p{row}_{nth} {} = ?", carrier.parameter_type()));
        SQL.fill(
            "block",
            &[("parameters", &parameters.join(", ")), ("statements", &(0..rows).map(statement).join("\n  "))],
        )
    }

    /// Takes back the inserts and deletes that the application's triggers made in replicated tables, latest first.
    fn undo(&mut self) -> Result<()> {
        let (first, last) = (self.applying.undone + 1, self.applying.noted);
        self.applying.undone = last;
        let guarded = self.applying.guarded.values().cloned().collect_vec();
        let mut noted = Vec::<(usize, Row)>::new();
        for (nth, (_, undo)) in guarded.iter().enumerate() {
            let columns = undo.all_columns();
            let select = Select { filter: Filter::Between(0, first, last), ..Select::all(undo, &columns) };
            self.read(&select, &mut |row| {
                noted.push((nth, row.to_vec()));
                Ok(())
            })?;
        }
        noted.sort_by_key(|(_, row)| std::cmp::Reverse(row[0].as_int()));
        let steps = noted.iter().map(|(nth, row)| {
            let (replicated, undo) = &guarded[*nth];
            let table = &replicated.table;
            let place = |at: usize| undo.column_named(&undo_column("c", &table.columns[at]).name);
            let refers = |at: &usize| table.foreign_keys.iter().any(|key| key.columns.contains(at));
            let rest = (0..table.columns.len()).filter(|at| !replicated.key.contains(at) && place(*at).is_some());
            let (verb, columns) = match Noted::of(&row[1]) {
                Noted::Inserted => (Verb::Delete, Vec::new()),
                Noted::Deleted => (Verb::Insert, rest.collect()),
                Noted::Detached => (Verb::Update, rest.filter(refers).collect()),
            };
            let values = replicated.key.iter().chain(&columns).filter_map(|at| Some(&row[place(*at)?])).collect_vec();
            (replicated, verb, columns, values)
        });
        let steps = steps.collect_vec();
        let writes = steps.iter().map(|(table, verb, columns, values)| Write::to(table, *verb, columns, values));
        let (references, rows): (Vec<_>, Vec<_>) = writes.partition(|write| write.verb == Verb::Update);
        self.write_in_any_order(rows, Self::write_blocks)?;
        for write in references.iter().filter(|write| !write.columns.is_empty()) {
            // Where the parent has not come back, the cascade was from a write of ours, and stands.
            match self.write_blocks(write) {
                Err(error) if ErrorKind::of(&error) != ErrorKind::Refused => return Err(blame(error, None)),
                _ => {}
            }
        }
        Ok(())
    }

    /// Tries those that a constraint refuses again, as long as others go through.
    pub(super) fn write_in_any_order(
        &mut self,
        mut writes: Vec<Write<'_>>,
        write: fn(&mut Self, &Write<'_>) -> Result<usize>,
    ) -> Result<()> {
        loop {
            let (before, mut refusal) = (writes.len(), None);
            for next in std::mem::take(&mut writes) {
                match write(self, &next) {
                    Ok(_) => {}
                    Err(error) if ErrorKind::of(&error) == ErrorKind::Refused => {
                        refusal = Some(blame(error, None));
                        writes.push(next);
                    }
                    Err(error) => return Err(blame(error, None)),
                }
            }
            match refusal {
                Some(error) if writes.len() == before => return Err(error),
                Some(_) => writes.reverse(),
                None => return Ok(()),
            }
        }
    }
}

fn blame(mut error: anyhow::Error, row: Option<usize>) -> anyhow::Error {
    error.downcast_mut::<DbError>().into_iter().for_each(|error| error.row = row);
    error
}
