//! Reading the application's rows by key, and by foreign key.

use std::collections::HashMap;

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_capture::sql::quote_table;
use hubcap_engine::{Database, ErrorKind, Filter, Lock, Row, RowSink, Select};
use hubcap_model::{Key, Table, Value};
use hubcap_session::{Sorter, blob};
use itertools::Itertools;

use crate::node::SQL;
use crate::store::{self, Columns};

/// The fields of the rows with some keys, by the key's index.
pub struct Rows {
    width: usize,
    values: Vec<Value>,
    present: Vec<bool>,
    pub bytes: usize,
}

impl Rows {
    /// Reads `fields`, leaving the others NULL. `keys` are sorted, and match exactly. Values beyond `max_bytes` are
    /// counted in `bytes` but not kept.
    pub fn fetch(
        db: &mut dyn Database,
        table: &Replicated,
        keys: &[&Key],
        fields: &[usize],
        lock: Lock,
        max_bytes: usize,
    ) -> Result<Self> {
        let width = table.fields.len();
        let mut rows =
            Self { width, values: vec![Value::Null; width * keys.len()], present: vec![false; keys.len()], bytes: 0 };
        let possible = keys.iter().copied().filter(|key| table.key_misfit(key).is_none()).collect_vec();
        let bounds = possible.first().and_then(|key| key.as_int()).zip(possible.last().and_then(|key| key.as_int()));
        let filter = match bounds {
            _ if possible.is_empty() => return Ok(rows),
            // Dense keys are cheaper to scan than to seek, as long as no row between them gets locked.
            Some((low, high))
                if table.table.columns[table.key[0]].kind.int_range().is_some()
                    && high.abs_diff(low) < possible.len() as u64 * if lock == Lock::None { 3 } else { 1 } =>
            {
                Filter::Between(table.key[0], low, high)
            }
            _ => Filter::In(&table.key, &possible),
        };
        let columns = table.key.iter().copied().chain(fields.iter().map(|field| table.fields[*field])).collect_vec();
        let mut next = 0;
        select_leniently(db, Select { table: &table.table, columns: &columns, filter, lock }, &mut |row| {
            let (key, values) = row.split_at_mut(table.key.len());
            let key = Key::take(key);
            let at = if keys.get(next) == Some(&&key) { Ok(next) } else { keys.binary_search(&&key) };
            let Ok(at) = at else { return Ok(()) };
            next = at + 1;
            rows.present[at] = true;
            rows.bytes += values.iter().map(Value::size).sum::<usize>();
            if rows.bytes <= max_bytes {
                fields
                    .iter()
                    .zip(values)
                    .for_each(|(field, value)| rows.values[at * width + field] = std::mem::take(value));
            }
            Ok(())
        })?;
        Ok(rows)
    }

    pub fn whole(db: &mut dyn Database, table: &Replicated, keys: &[&Key], lock: Lock) -> Result<Self> {
        Self::fetch(db, table, keys, &(0..table.fields.len()).collect_vec(), lock, usize::MAX)
    }

    pub fn keys_only(db: &mut dyn Database, table: &Replicated, keys: &[&Key]) -> Result<Self> {
        Self::fetch(db, table, keys, &[], Lock::None, usize::MAX)
    }

    pub fn has(&self, at: usize) -> bool {
        self.present[at]
    }

    pub fn get(&self, at: usize) -> Option<&[Value]> {
        self.present[at].then(|| &self.values[at * self.width..][..self.width])
    }

    pub fn get_mut(&mut self, at: usize) -> Option<&mut [Value]> {
        self.present[at].then(|| &mut self.values[at * self.width..][..self.width])
    }

    pub fn take(&mut self, at: usize) -> Option<Row> {
        self.get_mut(at).map(|row| row.iter_mut().map(std::mem::take).collect())
    }
}

/// How many rows to read at once. It grows to a number of cells, and shrinks to stay below a number of bytes.
pub struct Pace {
    pub rows: usize,
    most: usize,
}

impl Pace {
    const CELLS: usize = 1 << 15;
    const BYTES: usize = 8 << 20;

    pub fn of(table: &Replicated) -> Self {
        Self { rows: 64, most: (Self::CELLS / (table.fields.len() + 1)).clamp(1, blob::MAX_ROWS) }
    }

    /// `None` if the rows are too large together. Fewer are then to be asked for.
    pub fn fetch(
        &mut self,
        db: &mut dyn Database,
        table: &Replicated,
        keys: &[&Key],
        fields: &[usize],
    ) -> Result<Option<Rows>> {
        let max_bytes = if keys.len() == 1 { usize::MAX } else { Self::BYTES };
        let rows = Rows::fetch(db, table, keys, fields, Lock::None, max_bytes)?;
        self.rows = (Self::BYTES / 2 / (rows.bytes / keys.len() + 1)).clamp(1, self.most.min(keys.len() * 16));
        Ok((rows.bytes <= max_bytes).then_some(rows))
    }
}

/// The keys of `table` that pass `test`, in order. Rows with NULL in their key stay local.
pub fn sorted_keys(
    db: &mut dyn Database,
    table: &Replicated,
    test: &dyn Fn(&Key) -> bool,
) -> Result<impl Iterator<Item = Result<Key>> + use<>> {
    let mut sorter = Sorter::default();
    for_each_key(db, table, |key| if !key.has_null() && test(&key) { sorter.push(key, ()) } else { Ok(()) })?;
    Ok(sorter.finish().map_ok(|(key, ())| key))
}

/// The rows in which any of `fields` is not blank, each with those that are not.
pub fn for_each_filled(
    db: &mut dyn Database,
    table: &Replicated,
    fields: &[usize],
    mut found: impl FnMut(Key, &[usize]) -> Result<()>,
) -> Result<()> {
    if fields.is_empty() {
        return Ok(());
    }
    let columns = table.key.iter().copied().chain(fields.iter().map(|field| table.fields[*field])).collect_vec();
    db.select(&Select::all(&table.table, &columns), &mut |row| {
        let (key, values) = row.split_at_mut(table.key.len());
        let filled = fields.iter().zip(&*values).filter(|(field, value)| !table.field(**field).is_blank(value));
        let (key, filled) = (Key::take(key), filled.map(|(field, _)| *field).collect_vec());
        if filled.is_empty() || key.has_null() { Ok(()) } else { found(key, &filled) }
    })
}

/// A tuple that the server refuses to compare matches no row.
fn select_leniently(db: &mut dyn Database, select: Select<'_>, sink: RowSink<'_>) -> Result<()> {
    match (db.select(&select, sink), select.filter) {
        (Err(error), Filter::In(columns, tuples))
            if ErrorKind::of(&error) == ErrorKind::Refused && select.may_be_refused() =>
        {
            // If the trouble lies in the row's other columns, the tuple alone goes through.
            if tuples.len() == 1 {
                let probe = Select { columns, ..select };
                return if db.select(&probe, &mut |_| Ok(())).is_ok() { Err(error) } else { Ok(()) };
            }
            let mut halves = tuples.chunks(tuples.len().div_ceil(2));
            halves
                .try_for_each(|half| select_leniently(db, Select { filter: Filter::In(columns, half), ..select }, sink))
        }
        (selected, _) => selected,
    }
}

/// For each of `tuples`, which are distinct, the `wanted` columns of the rows whose `columns` equal it by the engine's
/// own comparison, as a foreign key would.
pub fn matching(
    db: &mut dyn Database,
    table: &Table,
    columns: &[usize],
    tuples: &[&Key],
    wanted: &[usize],
) -> Result<Vec<Vec<Key>>> {
    let selected = [columns, wanted].concat();
    let mut select = |tuples: &[&Key]| {
        let mut rows = Vec::new();
        if !tuples.is_empty() {
            let select = Select { table, columns: &selected, filter: Filter::In(columns, tuples), lock: Lock::None };
            select_leniently(db, select, &mut |row| {
                let (tuple, rest) = row.split_at_mut(columns.len());
                rows.push((Key::take(tuple), Key::take(rest)));
                Ok(())
            })?;
        }
        anyhow::Ok(rows)
    };
    let fits = |tuple: &&Key| columns.iter().zip(tuple.iter()).all(|(at, value)| table.columns[*at].fit(value).is_ok());
    let possible = tuples.iter().copied().filter(fits).collect_vec();
    let places: HashMap<&Key, usize> = tuples.iter().copied().zip(0..).collect();
    let mut found = vec![Vec::new(); tuples.len()];
    let mut is_exact = true;
    for (tuple, row) in select(&possible)? {
        match places.get(&tuple) {
            Some(at) => found[*at].push(row),
            None => is_exact = false,
        }
    }
    // Under a collation or an affinity, a row can equal a tuple that it does not spell.
    let unmatched = possible.iter().copied().filter(|tuple| found[places[tuple]].is_empty()).collect_vec();
    let doubtful = match is_exact {
        false => possible,
        true if unmatched.len() < possible.len() && !select(&unmatched)?.is_empty() => unmatched,
        true => Vec::new(),
    };
    for tuple in doubtful {
        found[places[tuple]] = select(&[tuple])?.into_iter().map(|(_, row)| row).collect();
    }
    Ok(found)
}

pub fn for_each_key(db: &mut dyn Database, table: &Replicated, mut found: impl FnMut(Key) -> Result<()>) -> Result<()> {
    db.select(&Select::all(&table.table, &table.key), &mut |row| found(Key::take(row)))
}

pub fn count(db: &mut dyn Database, table: &Table) -> Result<usize> {
    let sql = SQL.fill("count", &[("table", &quote_table(db.dialect(), table))]);
    store::one_row(db, &sql, &[])?.int(0)
}

/// The highest value of an integer column within `range`.
pub fn highest(
    db: &mut dyn Database,
    table: &Table,
    column: usize,
    range: std::ops::Range<i64>,
) -> Result<Option<i64>> {
    let (name, column) =
        (quote_table(db.dialect(), table), hubcap_capture::sql::quote(db.dialect(), &table.columns[column].name));
    let sql = SQL.fill(
        "highest",
        &[("table", &name), ("column", &column), ("from", &range.start.to_string()), ("to", &range.end.to_string())],
    );
    Ok(store::one_row(db, &sql, &[])?[0].as_int())
}

pub fn is_empty(db: &mut dyn Database, table: &Table) -> Result<bool> {
    let sql = SQL
        .fill("any_row", &[("table", &quote_table(db.dialect(), table)), ("first_row", db.types().get("first_row"))]);
    Ok(db.query(&sql, &[])?.is_empty())
}

/// How many rows have NULL in `key`, as SQLite allows. Such rows cannot be told apart.
pub fn null_keys(db: &mut dyn Database, table: &Table, key: &[usize]) -> Result<usize> {
    let dialect = db.dialect();
    let nullable = key.iter().map(|at| &table.columns[*at]).filter(|column| column.nullable);
    let is_null =
        nullable.map(|column| format!("{} IS NULL", hubcap_capture::sql::quote(dialect, &column.name))).join(" OR ");
    if is_null.is_empty() {
        return Ok(0);
    }
    store::one_row(db, &SQL.fill("null_keys", &[("table", &quote_table(dialect, table)), ("is_null", &is_null)]), &[])?
        .int(0)
}
