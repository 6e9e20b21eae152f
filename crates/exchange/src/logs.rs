//! Reading the tables' logs, and adding entries of our own.

use std::collections::HashMap;

use anyhow::Result;
use hubcap_capture::log::{Log, Logged};
use hubcap_capture::sql::quote_table;
use hubcap_engine::{Database, Filter, Lock, Row, Select, Verb, Write};
use hubcap_model::Key;
use hubcap_session::Trail;
use itertools::Itertools;

/// What has been logged since the last pack.
pub fn pending(db: &mut dyn Database, log: &Log) -> Result<HashMap<Key, Trail>> {
    let mut trails = HashMap::<Key, Trail>::new();
    db.select(&Select::all(&log.table, &log.table.all_columns()), &mut |row| {
        log.read(row, |logged| {
            if let Logged::Row(key, trail) = logged {
                trails.entry(key).or_default().extend(trail);
            }
            Ok(())
        })
    })?;
    Ok(trails)
}

pub fn all_pending(db: &mut dyn Database, logs: &[Log]) -> Result<Vec<HashMap<Key, Trail>>> {
    let entries = with_entries(db, logs)?;
    logs.iter()
        .zip(entries)
        .map(|(log, has_entries)| if has_entries { pending(db, log) } else { Ok(HashMap::new()) })
        .collect()
}

/// What has been logged of one key.
pub fn trail_of(db: &mut dyn Database, log: &Log, key: &Key) -> Result<Trail> {
    let (columns, mut trail) = (log.table.all_columns(), Trail::default());
    let [current, previous] = [2, 2 + key.len()].map(|first| (first..first + key.len()).collect_vec());
    let mut entries = Vec::new();
    for by in [previous, current] {
        let select = Select { table: &log.table, columns: &columns, filter: Filter::In(&by, &[key]), lock: Lock::None };
        db.select(&select, &mut |row| {
            entries.push(row.to_vec());
            Ok(())
        })?;
    }
    entries.sort_by_key(|entry| entry[1].as_int());
    for mut entry in entries {
        log.read(&mut entry, |logged| {
            if let Logged::Row(logged, later) = logged
                && logged == *key
            {
                trail.extend(later);
            }
            Ok(())
        })?;
    }
    Ok(trail)
}

/// Which of `logs` have entries.
pub fn with_entries(db: &mut dyn Database, logs: &[Log]) -> Result<Vec<bool>> {
    let rows = entry_tests(db, logs.iter()).into_iter().map(|sql| crate::store::one_row(db, &sql, &[]));
    rows.flatten_ok().map_ok(|flag| flag.as_int() == Some(1)).collect()
}

/// Statements whose rows together have a 1 or a 0 for each of `logs`.
pub fn entry_tests<'a>(db: &dyn Database, logs: impl Iterator<Item = &'a Log>) -> Vec<String> {
    let tests = logs.map(|log| {
        format!("CASE WHEN EXISTS (SELECT 1 FROM {}) THEN 1 ELSE 0 END", quote_table(db.dialect(), &log.table))
    });
    // A statement on Firebird reads at most 255 tables.
    tests
        .chunks(200)
        .into_iter()
        .map(|mut tests| format!("SELECT {} {}", tests.join(", "), db.types().get("from_nothing")))
        .collect()
}

/// `entries` come from [`Log::entry`].
pub fn append(db: &mut dyn Database, log: &Log, entries: &[Row]) -> Result<()> {
    for entries in entries.chunks(10_000) {
        let (columns, values) = (log.table.all_columns(), entries.iter().flatten().collect_vec());
        db.write(&[Write {
            table: &log.table,
            verb: Verb::Insert,
            key: &[],
            columns: &columns,
            values: &values,
            is_cycle: false,
        }])?;
    }
    Ok(())
}
