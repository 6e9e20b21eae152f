//! The seam between replication and databases. An engine supplies its catalogue, its SQL and its values, and nothing
//! else; this is the only crate that imports a driver.

mod address;
mod catalogue;
mod database;
mod dbf;
mod ddl;
mod error;
mod files;
mod firebird;
mod mysql;
mod passwords;
mod postgres;
mod server;
mod sqlite;

pub use address::{Address, Open};
pub use catalogue::{Catalogue, OwnTrigger, STATUS_VIEW, is_own_table};
pub use database::*;
pub use ddl::Creation;
pub use error::{DbError, ErrorKind};
pub use files::{FileSettings, Files, Remarks};
