//! From `rpl_tables`, `rpl_fields` and a schema to the SQL that logs changes. No I/O.

mod config;
pub mod firebird;
pub mod log;
pub mod mysql;
pub mod postgres;
mod replicated;
mod routine;
pub mod side_effects;
pub mod sql;
pub mod sqlite;

pub use config::{Plan, TableConfig, obstacle};
pub use replicated::{Document, Replicated};
pub use routine::Routine;
