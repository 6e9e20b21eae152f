//! Where a database is. This is the only code that chooses an engine.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use anyhow::{Result, bail, ensure};
use hubcap_model::Dialect;
use itertools::Itertools;

use crate::ErrorKind;
use crate::dbf::{self, Mirrored};
use crate::firebird::Firebird;
use crate::mysql::Mysql;
use crate::postgres::Postgres;
use crate::server::Server;
use crate::sqlite::Sqlite;
use crate::{Database, passwords};

/// How long a server may stay silent. What a hub is asked is small, but a node may have a large table to read.
const HUB_TIMEOUT: Duration = Duration::from_secs(45);
const NODE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Sqlite(PathBuf),
    /// A folder of tables.
    Dbf(PathBuf),
    Server(Box<Server>),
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
        const KINDS: &str = "give a SQLite file's path, dbf:FOLDER, or SCHEME://user@host/database with the scheme postgres, mysql or firebird";
        ensure!(!text.trim().is_empty(), "the address is empty; {KINDS}");
        if let Some((_, folder)) = text.trim().split_once(':').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("dbf"))
        {
            // The mirror is named after the folder, however that is spelled.
            let folder = std::path::absolute(folder.trim()).context("name a folder after dbf:")?;
            let folder = dunce::canonicalize(&folder).unwrap_or(folder);
            ensure!(
                folder.file_name().is_some(),
                "the mirror goes beside the folder, so it cannot be a drive's root; name the folder by a longer path"
            );
            return Ok(Self::Dbf(folder));
        }
        let Some((scheme, rest)) = text.trim().split_once("://") else {
            // As a path it would be shown, password and all.
            let is_mistyped = ["postgres", "postgresql", "mysql", "mariadb", "firebird"]
                .iter()
                .any(|scheme| text.trim().to_lowercase().starts_with(&format!("{scheme}:")));
            ensure!(!is_mistyped, "the address lacks its //; {KINDS}");
            return Ok(Self::Sqlite(std::path::absolute(text)?));
        };
        let dialect = match scheme.to_lowercase().as_str() {
            "postgres" | "postgresql" => Dialect::Postgres,
            "mysql" | "mariadb" => Dialect::Mysql,
            "firebird" => Dialect::Firebird,
            _ => bail!("this hubcap has no engine for {scheme}: addresses; {KINDS}"),
        };
        Ok(Self::Server(Box::new(Server::parse(dialect, rest)?)))
    }

    pub fn open(&self, open: Open) -> Result<Box<dyn Database>> {
        self.connect(open, false)
    }

    pub fn open_hub(&self, open: Open) -> Result<Box<dyn Database>> {
        self.connect(open, true)
    }

    fn connect(&self, open: Open, is_hub: bool) -> Result<Box<dyn Database>> {
        let server = match self {
            Self::Sqlite(path) => return Ok(Box::new(Sqlite::open(path, open)?)),
            Self::Dbf(_) if is_hub => bail!("a folder of DBF files cannot be a hub; use a SQLite file or a server"),
            Self::Dbf(path) => return Ok(Box::new(Mirrored::open(path, open)?)),
            Self::Server(server) => server,
        };
        let timeout = server.timeout.unwrap_or(if is_hub { HUB_TIMEOUT } else { NODE_TIMEOUT });
        let connect = |server: Server| -> Result<Box<dyn Database>> {
            let password = passwords::find(&server, is_hub)?;
            Ok(match server.dialect {
                Dialect::Postgres => Box::new(Postgres::open(&server, password, timeout, is_hub)?),
                Dialect::Firebird => Box::new(Firebird::open(&server, password, timeout)?),
                _ => Box::new(Mysql::open(&server, password, timeout)?),
            })
        };
        let is_answer =
            |result: &Result<_>| !result.as_ref().is_err_and(|error| ErrorKind::of(error) == ErrorKind::Unreachable);
        server.hosts().map(connect).find_or_last(is_answer).context("the address has no host")?
    }

    /// Whether another host may answer when one has failed.
    pub fn is_cluster(&self) -> bool {
        matches!(self, Self::Server(server) if server.hosts().count() > 1)
    }

    /// The database's file or folder, if it is one.
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::Sqlite(path) | Self::Dbf(path) => Some(path),
            Self::Server(_) => None,
        }
    }

    /// The files that a change to the database may be written to. Not all need exist, and a server has none.
    pub fn written_files(&self) -> std::io::Result<Vec<PathBuf>> {
        match self {
            Self::Sqlite(path) => Ok(vec![path.clone(), crate::sqlite::companion(path, "-wal")?]),
            Self::Dbf(folder) => {
                std::fs::read_dir(folder)?.map_ok(|entry| entry.path()).chain([Ok(dbf::beside(folder, "db"))]).collect()
            }
            Self::Server(_) => Ok(Vec::new()),
        }
    }

    /// If the address holds a password, where to put it instead.
    pub fn password_advice(&self) -> Option<String> {
        match self {
            Self::Server(server) if server.has_password() => Some(passwords::advice(server)),
            _ => None,
        }
    }

    /// Removes the files that hubcap has kept beside a database, once they are empty and closed.
    pub fn tidy_up(&self) {
        let mirror = if let Self::Dbf(folder) = self { Some(dbf::beside(folder, "db")) } else { None };
        let lock = mirror.as_deref().or(self.file()).and_then(|file| crate::sqlite::lock_path(file).ok());
        // One that stays behind does no harm.
        lock.into_iter().chain(mirror).for_each(|path| _ = std::fs::remove_file(path));
    }
}

/// Never shows a password.
impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(out),
            Self::Dbf(path) => write!(out, "dbf:{}", path.display()),
            Self::Server(server) => server.fmt(out),
        }
    }
}
