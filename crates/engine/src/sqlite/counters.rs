//! SQLite's counters. Only an AUTOINCREMENT key has one, so a plain INTEGER PRIMARY KEY is converted in place.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::sql_file;
use hubcap_capture::sqlite::quote;
use hubcap_model::{Table, Trait, Value};
use itertools::Itertools;

use super::{Sqlite, tokens};
use crate::catalogue::text;
use crate::{Database, Transaction};

const SQL: SqlFile = sql_file!("sqlite/counters.sql");

impl Sqlite {
    pub(super) fn next_id(&mut self, table: &Table, column: usize) -> Result<i64> {
        let highest =
            SQL.fill("highest", &[("table", &quote(&table.name)), ("column", &quote(&table.columns[column].name))]);
        let mut rows = self.query(&highest, &[])?;
        if self.has_table("sqlite_sequence")? {
            rows.extend(self.query(SQL.get("last"), &[table.name.as_str().into()])?);
        }
        Ok(rows.iter().filter_map(|row| row[0].as_int()).fold(0, i64::max).saturating_add(1))
    }

    pub(super) fn raise_counter(&mut self, table: &Table, next: i64) -> Result<()> {
        (self as &mut dyn Database)
            .transact(Transaction::Write, |db| set_last(db, &table.name.as_str().into(), &Value::Int(next - 1)))
    }

    /// Adds the keyword to the stored definitions. The rows stay as they are, so it takes no time and no space.
    pub(super) fn convert_keys(&mut self, tables: &[(&Table, usize)]) -> Result<Vec<String>> {
        let mut edits = Vec::new();
        for (table, column) in tables.iter().filter(|(table, _)| !table.has(Trait::Autoincrement)) {
            let rows = self.query(SQL.get("definition"), &[table.name.as_str().into()])?;
            let old = rows.first().map_or("", |row| text(&row[0]));
            if tokens::find(&tokens::split(old), &["AUTOINCREMENT"]).is_none() {
                let new = with_autoincrement(old)
                    .with_context(|| format!("the definition of {} has no PRIMARY KEY", table.name))?;
                let values =
                    [new.into(), table.name.as_str().into(), old.into(), Value::Int(self.next_id(table, *column)? - 1)];
                edits.push((&table.name, values));
            }
        }
        let Some(path) = self.path.clone().filter(|_| !edits.is_empty()) else { return Ok(Vec::new()) };
        let backup = self.back_up(&path)?;
        let converted = (self as &mut dyn Database).transact(Transaction::Write, |db| {
            db.run(SQL.get("unlock_schema"))?;
            for (_, [new, name, old, last]) in &edits {
                db.query(SQL.get("redefine"), &[new.clone(), name.clone(), old.clone()])?;
                set_last(db, name, last)?;
            }
            let version = db.query("PRAGMA schema_version", &[])?[0][0].as_int().unwrap_or(0);
            db.run(&format!("PRAGMA schema_version = {}; PRAGMA writable_schema = RESET", version + 1))?;
            for (name, _) in &edits {
                let verdict = db.query(SQL.get("check"), &[name.as_str().into()])?;
                ensure!(
                    verdict == [["ok".into()]],
                    "table {name} fails SQLite's check, so it was left as it was: {}",
                    verdict[0][0]
                );
            }
            Ok(())
        });
        self.run("PRAGMA writable_schema = RESET").and(converted)?;
        let names = edits.iter().map(|(name, _)| name).join(", ");
        Ok(vec![format!("Made the keys of {names} AUTOINCREMENT. The database as it was is in {backup}")])
    }

    fn back_up(&mut self, path: &Path) -> Result<String> {
        let names = (1..).map(|nth| format!("{}-backup-{nth}", path.display()));
        let backup = names.into_iter().find(|name| !Path::new(name).exists()).unwrap_or_default();
        // The copy is no easier to read than the original.
        std::fs::File::create_new(&backup)?.set_permissions(path.metadata()?.permissions())?;
        self.query("VACUUM INTO ?", &[backup.as_str().into()])
            .with_context(|| format!("cannot write the backup {backup}"))?;
        std::fs::File::options().write(true).open(&backup)?.sync_all()?;
        Ok(backup)
    }
}

fn set_last(db: &mut dyn Database, table: &Value, last: &Value) -> Result<()> {
    db.query(SQL.get("add_counter"), std::slice::from_ref(table))?;
    db.query(SQL.get("raise"), &[table.clone(), last.clone()]).map(|_| ())
}

/// The keyword ends a column's `PRIMARY KEY ASC ON CONFLICT …`, or the list in a table's `PRIMARY KEY (…)`.
fn with_autoincrement(sql: &str) -> Option<String> {
    let words = tokens::split(sql);
    let mut last = tokens::find(&words, &["PRIMARY", "KEY"])? + 1;
    if words.get(last + 1)?.is("(") {
        last += 1 + words[last + 2..].iter().take_while(|word| word.depth > 1).count();
    } else {
        last += usize::from(words[last + 1].is("ASC"));
        last += if words.get(last + 1)?.is("ON") { 3 } else { 0 };
    }
    let (before, after) = sql.split_at(words.get(last)?.end());
    Some(format!("{before} AUTOINCREMENT{after}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keyword_goes_where_sqlite_takes_it() {
        let cases = [
            "CREATE TABLE t (id INTEGER PRIMARY KEY@)",
            "CREATE TABLE t (\"primary key\" DEFAULT 'PRIMARY KEY', -- PRIMARY KEY\n id integer primary/**/key asc on conflict fail@ NOT NULL)",
            "CREATE TABLE t ([id] INTEGER, CONSTRAINT [PRIMARY KEY] PRIMARY KEY ([id] DESC@) ON CONFLICT FAIL)",
        ];
        for case in cases {
            let converted = with_autoincrement(&case.replace('@', "")).unwrap();
            assert_eq!(converted, case.replace('@', " AUTOINCREMENT"));
            rusqlite::Connection::open_in_memory().unwrap().execute_batch(&converted).unwrap();
        }
    }
}
