//! What a node offers whose data is in files without triggers. Its [`crate::Database`] is a mirror of them.

use anyhow::Result;
use hubcap_capture::{Rename, Replicated};
use hubcap_model::Table;

#[derive(Clone, Debug, Default)]
pub struct FileSettings {
    /// Each is `TABLE=FIELD,FIELD`.
    pub keys: Vec<String>,
    pub encoding: Option<String>,
    pub write: bool,
}

/// For people.
#[derive(Default)]
pub struct Remarks {
    pub problems: Vec<String>,
    /// What a later run will get past.
    pub waiting: Vec<String>,
}

pub trait Files {
    /// Adds to the stored settings, and gives the mirror every table's structure.
    fn configure(&mut self, settings: &FileSettings) -> Result<()>;

    /// Whether the table's file has it, whatever the mirror has.
    fn has_field(&mut self, table: &str, field: &str) -> Result<bool>;

    /// Gives the mirror the replicated tables' structure. Files show no renames, so each that may have happened is given,
    /// with its table. Says whether any table was redefined.
    fn follow_structure(&mut self, renames: &[(String, Rename)]) -> Result<bool>;

    /// Whether the user lets hubcap write to the files.
    fn writes(&mut self) -> Result<bool>;

    /// What a user should know of a table. A `thorough` look is also at its keys, and at what writing to it would mean.
    fn notes(&mut self, table: &Table, thorough: bool) -> Result<Vec<String>>;

    /// Why a table's records cannot be read.
    fn obstacle(&mut self, table: &Table) -> Result<Option<String>>;

    /// Outside a transaction: makes the mirror's `tables` equal to the files, which their triggers log. It is done once for
    /// a connection.
    fn scan(&mut self, tables: &[Replicated]) -> Result<()>;

    /// In a transaction that will write `tables`, before it reads their logs: locks the files until it ends, and scans
    /// them. If that cannot be done, the writes are refused.
    fn hold(&mut self, tables: &[&Replicated]) -> Result<()>;

    /// Writes to the files what the transaction has written. They are taken back unless it commits.
    fn flush(&mut self) -> Result<()>;

    fn remarks(&mut self) -> Result<Remarks>;

    /// Changes when a file may have.
    fn stamp(&mut self) -> Result<u64>;
}
