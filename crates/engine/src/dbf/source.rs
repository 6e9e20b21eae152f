//! A table's file, laid beside its table in the mirror.

use anyhow::{Context, Result, ensure};
use hubcap_dbf::{self as dbf, Access, Folder};
use hubcap_model::{Key, Table, Value};
use hubcap_session::codec;

use super::state::Known;
use crate::{Database, DbError, ErrorKind, Filter, Row, Select};

pub struct Source {
    pub file: dbf::Table,
    pub table: Table,
    /// Its number in `rpl_records`.
    pub id: Value,
    /// Each column's field.
    pub fields: Vec<usize>,
    pub signature: u64,
}

/// Opens a table, unless its fields would come under other names than before.
pub fn open(folder: &Folder<'_>, name: &str, known: &Known, access: Access) -> Result<dbf::Table> {
    let file = folder.open(name, access)?;
    ensure!(
        !known.is_contained || file.description.is_some() || file.is_free(),
        "its database container is missing; bring it back"
    );
    Ok(file)
}

/// A key as one value, which SQLite sorts as [`Key`] does.
pub fn place_of(key: &Key) -> Value {
    key.as_int().map_or_else(|| codec::to_bytes(key).into(), Value::Int)
}

pub fn key_at(place: &Value) -> Result<Key> {
    match place {
        Value::Blob(bytes) => codec::from_bytes(bytes),
        _ => Ok(Key::from_iter([place.clone()])),
    }
}

impl Source {
    pub fn open(folder: &Folder<'_>, table: &Table, known: &Known, access: Access) -> Result<Self> {
        let file = open(folder, &table.name, known, access)?;
        known.obstacle.iter().try_for_each(|obstacle| Err(anyhow::anyhow!("{obstacle}")))?;
        let changed = || DbError::new(ErrorKind::Busy, "its structure has just changed");
        ensure!(file.signature() == known.signature, changed());
        file.check_whole()?;
        let fields = table.columns.iter().map(|column| file.field_named(&column.name)).collect::<Option<_>>();
        Ok(Self {
            file,
            table: table.clone(),
            id: known.source.into(),
            fields: fields.ok_or_else(changed)?,
            signature: known.signature,
        })
    }

    /// As the mirror's column keeps it.
    pub fn value(&self, record: &[u8], column: usize) -> Result<Value> {
        let value = self.file.value(record, self.fields[column])?;
        if matches!(value, Value::Null | Value::Text(_)) {
            return Ok(value);
        }
        Ok(self.table.columns[column].fit(&value).map_err(|misfit| anyhow::anyhow!("{misfit}"))?.unwrap_or(value))
    }

    pub fn row(&self, record: &[u8]) -> Result<Row> {
        (0..self.fields.len()).map(|column| self.value(record, column)).collect()
    }

    pub fn key(&self, record: &[u8]) -> Result<Key> {
        self.table.primary_key.iter().map(|column| self.value(record, *column)).collect()
    }

    pub fn hash(&self, record: &[u8]) -> i64 {
        self.file.hash(record, self.signature).cast_signed()
    }

    /// Whether the record, where it reads as `current`, is as good as the mirror's `value`. The mirror keeps the
    /// network's spelling, such as trailing blanks, which is then no change.
    pub fn already_holds(&self, column: usize, current: &Value, value: &Value) -> bool {
        self.file.fields()[self.fields[column]].already_holds(current, value, self.file.page())
    }

    pub fn mirrored_row(&self, mirror: &mut dyn Database, key: &Key) -> Result<Option<Row>> {
        let (mut found, columns, keys) = (None, self.table.all_columns(), [key]);
        let select =
            Select { filter: Filter::In(&self.table.primary_key, &keys), ..Select::all(&self.table, &columns) };
        let read = mirror.select(&select, &mut |row| {
            found = Some(row.to_vec());
            Ok(())
        });
        read.with_context(|| format!("the mirror of {}", self.table.name)).map(|()| found)
    }
}
