//! What the mirror remembers of its folder. It is one structure in `rpl_folder`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use hubcap_dbf::{CodePage, Folder, Patience};
use hubcap_model::Value;
use hubcap_session::codec;
use serde::{Deserialize, Serialize};

use super::SQL;
use crate::Database;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub writes: bool,
    pub encoding: Option<String>,
    /// The last journal whose transaction has committed.
    pub journal: u64,
    pub tables: BTreeMap<String, Known>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Known {
    /// Its number in `rpl_records`.
    pub source: u32,
    pub key: Vec<String>,
    /// Of the structure that the mirror's table was made for.
    pub signature: u64,
    /// Its fields have their names from a container, and would look like new ones without it.
    pub is_contained: bool,
    pub obstacle: Option<String>,
    pub is_replicated: bool,
    /// The mirror has its rows.
    pub is_loaded: bool,
    /// Of the files at the last scan, and what was wrong with their records.
    pub digest: Option<u64>,
    pub flaws: Vec<String>,
    /// Why the last scan did not take place, and whether that will pass by itself.
    pub failure: Option<(String, bool)>,
}

impl State {
    pub fn read(mirror: &mut dyn Database) -> Result<Self> {
        let rows = if mirror.has_table("rpl_folder")? { mirror.query(SQL.get("state"), &[])? } else { Vec::new() };
        match rows.first().and_then(|row| row.first()) {
            Some(Value::Blob(bytes)) => codec::from_bytes(bytes).context("rpl_folder has been edited"),
            _ => Ok(Self::default()),
        }
    }

    /// Within a transaction.
    pub fn save(&self, mirror: &mut dyn Database) -> Result<()> {
        if *self == Self::read(mirror)? {
            return Ok(());
        }
        mirror.query(SQL.get("keep_state"), &[codec::to_bytes(self).into()]).map(|_| ())
    }

    pub fn known(&mut self, table: &str) -> &mut Known {
        let source = self.tables.values().map(|known| known.source + 1).max().unwrap_or(0);
        self.tables.entry(table.to_owned()).or_insert_with(|| Known { source, ..Known::default() })
    }

    pub fn list<'a>(&self, path: &'a Path, patience: &'a Patience) -> Result<Folder<'a>> {
        Folder::list(path, self.encoding.as_deref().map(CodePage::named).transpose()?, patience)
    }
}
