//! Where a database is. This is the only code that chooses an engine.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use anyhow::{Result, bail, ensure};
use hubcap_model::Dialect;
use itertools::Itertools;

use crate::ErrorKind;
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
        const KINDS: &str =
            "give a SQLite file's path, or SCHEME://user@host/database with the scheme postgres, mysql or firebird";
        ensure!(!text.trim().is_empty(), "the address is empty; {KINDS}");
        let Some((scheme, rest)) =
            text.trim().split_once("://").or(text.split_once(':').filter(|(scheme, _)| *scheme == "dbf"))
        else {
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

    /// The database's file, if it is one.
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::Sqlite(path) => Some(path),
            Self::Server(_) => None,
        }
    }

    /// If the address holds a password, where to put it instead.
    pub fn password_advice(&self) -> Option<String> {
        match self {
            Self::Server(server) if server.has_password() => Some(passwords::advice(server)),
            _ => None,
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
            Self::Server(server) => server.fmt(out),
        }
    }
}
