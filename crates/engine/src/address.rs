//! Where a database is. This is the only code that chooses an engine.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::Database;
use crate::sqlite::Sqlite;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Sqlite(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Open {
    Existing,
    /// Creates a file that is not there. A server's database is never created.
    OrCreate,
    /// Stands an empty database in memory for a file that is not there.
    OrPretend,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "the address is empty; give a SQLite file's path");
        if let Some((scheme, _)) =
            text.split_once("://").or(text.split_once(':').filter(|(scheme, _)| *scheme == "dbf"))
        {
            bail!("this hubcap has no engine for {scheme}: addresses; give a SQLite file's path");
        }
        Ok(Self::Sqlite(std::path::absolute(text)?))
    }

    pub fn open(&self, open: Open) -> Result<Box<dyn Database>> {
        match self {
            Self::Sqlite(path) => Ok(Box::new(Sqlite::open(path, open)?)),
        }
    }

    /// The database's file, if it is one.
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::Sqlite(path) => Some(path),
        }
    }

    /// Removes what [`Database::lock_run`] left on disk.
    pub fn remove_lock(&self) {
        if let Some(Ok(path)) = self.file().map(crate::sqlite::lock_path) {
            // An empty file that stays behind does no harm.
            let _ = std::fs::remove_file(path);
        }
    }
}

/// Never shows a password.
impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(out),
        }
    }
}
