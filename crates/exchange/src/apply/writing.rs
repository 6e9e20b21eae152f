//! Writes planned rows in bulk, each after those that it depends on, and narrows a refusal down to its rows.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use hubcap_engine::{DbError, ErrorKind, Verb, Write};
use hubcap_model::{Key, Value};
use itertools::Itertools;

use super::Applying;
use super::planning::Planned;
use crate::held::{Wait, WaitKind};
use crate::schema::components;
use crate::store::Savepoint;

/// Why rows were not written, by their index.
pub type Fates = HashMap<usize, Wait>;

/// Pairs of a row and one that must be written before it, or with it.
pub type Dependencies = Vec<(usize, usize)>;

/// Writing this row rolled back the transaction, as SQLite's `RAISE(ROLLBACK)` does. The batch starts over without it.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Poisoned {
    pub table: usize,
    pub key: Key,
    pub reason: String,
}

/// Rows of one table that are written by one statement.
struct Shape<'a> {
    table: usize,
    verb: Verb,
    columns: Vec<usize>,
    rows: Vec<usize>,
    values: Vec<Cow<'a, Value>>,
}

impl Applying<'_> {
    /// Writes what can be written, and has the rest wait. Says whether anything was written.
    pub(super) fn write(&mut self, planned: Vec<Planned>) -> Result<bool> {
        let (fates, dependencies) = self.find_parents(&planned)?;
        self.write_in_order(planned, fates, &dependencies)
    }

    pub(super) fn write_in_order(
        &mut self,
        planned: Vec<Planned>,
        mut fates: Fates,
        dependencies: &Dependencies,
    ) -> Result<bool> {
        self.write_levels(&planned, &mut fates, dependencies, true)?;
        let has_written = fates.len() < planned.len();
        self.accept(planned, fates);
        Ok(has_written)
    }

    /// `None` at the first surprise, after which the caller must roll back.
    pub(super) fn try_write(&mut self, planned: &[Planned]) -> Result<Option<Fates>> {
        let (mut fates, dependencies) = self.find_parents(planned)?;
        Ok(self.write_levels(planned, &mut fates, &dependencies, false)?.then_some(fates))
    }

    pub(super) fn accept(&mut self, planned: Vec<Planned>, mut fates: Fates) {
        for (at, Planned { table, key, mut step, detail, .. }) in planned.into_iter().enumerate() {
            if let Some(wait) = (!fates.is_empty()).then(|| fates.remove(&at)).flatten() {
                step.wait = Some(Box::new(wait));
                self.ledger.waiting.push(table, key, step);
            } else if let Some(remainder) = detail.and_then(|detail| detail.remainder) {
                self.ledger.waiting.push(table, key, remainder);
            }
        }
    }

    fn write_levels(
        &mut self,
        planned: &[Planned],
        fates: &mut Fates,
        dependencies: &Dependencies,
        narrow: bool,
    ) -> Result<bool> {
        let needs = dependencies.iter().copied().into_group_map();
        for (singles, cycles) in levels(planned.len(), dependencies, &needs) {
            let pass_on = |fates: &mut Fates, rows: &[usize]| {
                let mut needed = rows.iter().flat_map(|row| needs.get(row).into_iter().flatten().chain([row]));
                if let Some((other, kind)) = needed.find_map(|other| Some((&planned[*other], fates.get(other)?.kind))) {
                    let kind = if kind == WaitKind::Busy { kind } else { WaitKind::Reference };
                    let reason =
                        format!("it waits for row {} of {}", other.key, self.schema.tables[other.table].name());
                    rows.iter().for_each(|row| _ = fates.entry(*row).or_insert(Wait { kind, reason: reason.clone() }));
                }
            };
            if !fates.is_empty() {
                singles.iter().for_each(|row| pass_on(fates, &[*row]));
            }
            let shapes = self.shapes(planned, &singles, fates);
            let mut together = Vec::new();
            for cycle in &cycles {
                let shapes = self.shapes(planned, cycle, fates);
                pass_on(fates, cycle);
                together.extend((!fates.contains_key(&cycle[0])).then_some((cycle, shapes)));
            }
            for shape in shapes {
                let values = shape.values.iter().map(|value| &**value).collect_vec();
                if !self.write_shape(planned, &shape, &values, fates, narrow)? {
                    return Ok(false);
                }
            }
            for (cycle, shapes) in together {
                let values =
                    shapes.iter().map(|shape| shape.values.iter().map(|value| &**value).collect_vec()).collect_vec();
                let writes = shapes
                    .iter()
                    .zip(&values)
                    .map(|(shape, values)| Write {
                        is_cycle: true,
                        ..Write::to(&self.schema.tables[shape.table], shape.verb, &shape.columns, values)
                    })
                    .collect_vec();
                match self.attempt(&writes, None, true, |_| planned[cycle[0]].place())? {
                    Some(_) if !narrow => return Ok(false),
                    Some((wait, _)) => fates.extend(cycle.iter().map(|row| (*row, wait.clone()))),
                    None => {}
                }
            }
        }
        Ok(true)
    }

    /// Groups `rows` by statement, with their values as the columns take them. Those that do not fit get their fate.
    fn shapes<'p>(&self, planned: &'p [Planned], rows: &[usize], fates: &mut Fates) -> Vec<Shape<'p>> {
        let mut shapes: Vec<Shape<'p>> = Vec::new();
        let (mut known, mut last) = (BTreeMap::new(), 0);
        for &at in rows {
            let (row, table) = (&planned[at], &self.schema.tables[planned[at].table]);
            if !fates.is_empty() && fates.contains_key(&at) {
                continue;
            }
            let columns = || row.cells().map(|(field, _)| table.fields[field]);
            let is_alike = |shape: &Shape<'_>| {
                (shape.table, shape.verb) == (row.table, row.verb) && columns().eq(shape.columns.iter().copied())
            };
            if !shapes.get(last).is_some_and(is_alike) {
                last = *known.entry((row.table, row.verb, columns().collect_vec())).or_insert_with(|| {
                    shapes.push(Shape {
                        table: row.table,
                        verb: row.verb,
                        columns: columns().collect(),
                        rows: Vec::new(),
                        values: Vec::new(),
                    });
                    shapes.len() - 1
                });
            }
            let shape = &mut shapes[last];
            let start = shape.values.len();
            shape.values.extend(row.key.iter().map(Cow::Borrowed));
            let misfit = row.cells().find_map(|(field, value)| match table.field(field).fit(value) {
                Ok(fitted) => {
                    shape.values.push(fitted.map_or(Cow::Borrowed(value), Cow::Owned));
                    None
                }
                Err(misfit) => Some(misfit.to_string()),
            });
            let poison = || {
                (!self.poisoned.is_empty()).then(|| self.poisoned.get(&(row.table, row.key.clone())).cloned()).flatten()
            };
            match misfit.or_else(|| table.key_misfit(&row.key)).or_else(poison) {
                Some(reason) => {
                    shape.values.truncate(start);
                    fates.insert(at, Wait { kind: WaitKind::Refused, reason });
                }
                None => shape.rows.push(at),
            }
        }
        shapes.retain(|shape| !shape.rows.is_empty());
        // Deletes and updates free the unique values that inserts may want.
        shapes.sort_by_key(|shape| (shape.verb, shape.table));
        shapes
    }

    fn write_shape(
        &mut self,
        planned: &[Planned],
        shape: &Shape<'_>,
        values: &[&Value],
        fates: &mut Fates,
        narrow: bool,
    ) -> Result<bool> {
        let width = values.len() / shape.rows.len();
        let mut ranges = Vec::from_iter(std::iter::once(0..shape.rows.len()));
        while let Some(range) = ranges.pop() {
            let write = Write::to(
                &self.schema.tables[shape.table],
                shape.verb,
                &shape.columns,
                &values[range.start * width..range.end * width],
            );
            let row_at = |nth: usize| planned[shape.rows[range.start + nth]].place();
            match self.attempt(&[write], Some(range.len()), narrow, row_at)? {
                None => {}
                Some(_) if !narrow => return Ok(false),
                Some((wait, known)) if known.is_some() || range.len() == 1 => {
                    let at = range.start + known.unwrap_or(0);
                    fates.insert(shape.rows[at], wait);
                    ranges.extend([at + 1..range.end, range.start..at].into_iter().filter(|range| !range.is_empty()));
                }
                Some(_) => {
                    let middle = range.start + range.len() / 2;
                    ranges.extend([middle..range.end, range.start..middle]);
                }
            }
        }
        Ok(true)
    }

    /// Returns why the engine refused, and which row if it says.
    pub(super) fn attempt<'p>(
        &mut self,
        writes: &[Write<'_>],
        expected: Option<usize>,
        undo: bool,
        row_at: impl Fn(usize) -> (usize, &'p Key),
    ) -> Result<Option<(Wait, Option<usize>)>> {
        let savepoint = undo.then(|| Savepoint::set(self.db, "rpl_write")).transpose()?;
        let refusal = match self.db.write(writes) {
            Ok(written) if expected.is_none_or(|expected| expected == written) => None,
            Ok(_) => Some((
                Wait { kind: WaitKind::Refused, reason: "one of the application's triggers skipped it".to_owned() },
                None,
            )),
            Err(error) => Some(refusal(error, row_at)?),
        };
        savepoint.map_or(Ok(()), |savepoint| savepoint.end(self.db, refusal.is_none()))?;
        Ok(refusal)
    }
}

/// The one place that decides whether an error holds a row or stops the run.
fn refusal<'p>(error: anyhow::Error, row_at: impl Fn(usize) -> (usize, &'p Key)) -> Result<(Wait, Option<usize>)> {
    let Some(DbError { kind, message, rolled_back, row }) = error.downcast_ref() else { return Err(error) };
    let kind = match kind {
        ErrorKind::Unique => WaitKind::Unique,
        ErrorKind::Refused => WaitKind::Refused,
        ErrorKind::Busy if !rolled_back => WaitKind::Busy,
        _ => return Err(error),
    };
    if *rolled_back {
        let (table, key) = row_at(row.unwrap_or(0));
        return Err(Poisoned { table, key: key.clone(), reason: message.clone() }.into());
    }
    Ok((Wait { kind, reason: message.clone() }, *row))
}

/// Rows by level, as single rows and as cycles. A row depends only on earlier levels and on its own cycle.
fn levels(
    rows: usize,
    dependencies: &Dependencies,
    needs: &HashMap<usize, Vec<usize>>,
) -> Vec<(Vec<usize>, Vec<Vec<usize>>)> {
    if dependencies.is_empty() {
        return vec![((0..rows).collect(), Vec::new())];
    }
    let mut levels: Vec<(Vec<usize>, Vec<Vec<usize>>)> = Vec::new();
    let mut level_of = vec![None; rows];
    for component in components(rows, dependencies.iter().copied()) {
        let needed = component.iter().flat_map(|row| needs.get(row).into_iter().flatten());
        let level = needed.filter_map(|other| level_of[*other]).max().map_or(0, |level: usize| level + 1);
        component.iter().for_each(|row| level_of[*row] = Some(level));
        if level == levels.len() {
            levels.push(Default::default());
        }
        if let [single] = component[..] { levels[level].0.push(single) } else { levels[level].1.push(component) }
    }
    levels.iter_mut().for_each(|(singles, _)| singles.sort_unstable());
    levels
}
