//! From `rpl_tables`, `rpl_fields` and a schema to the SQL that logs changes. No I/O.

mod config;
pub mod firebird;
pub mod log;
pub mod mysql;
mod plan;
pub mod postgres;
mod replicated;
mod routine;
mod scope;
pub mod side_effects;
pub mod sql;
pub mod sqlite;

pub use config::{TableConfig, obstacle};
pub use plan::{Plan, Rename};
pub use replicated::{Document, Replicated};
pub use routine::{Role, Routine};

pub use scope::{Condition, Direction, Scope};
