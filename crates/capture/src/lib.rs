//! From `rpl_tables`, `rpl_fields` and a schema to the SQL that logs changes. No I/O.

mod config;
pub mod log;
mod replicated;
pub mod sql;
pub mod sqlite;

pub use config::{Plan, TableConfig, obstacle};
pub use replicated::{Document, Replicated};

/// A trigger or function of ours, with the statement that creates it.
#[derive(Clone, Debug, PartialEq)]
pub struct Routine {
    pub name: String,
    pub sql: String,
}
