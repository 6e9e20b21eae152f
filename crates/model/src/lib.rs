//! The words that every other crate shares: values, keys, table schemas, ids and stamps. No I/O.

pub mod counter;
mod fit;
mod ids;
mod key;
mod schema;
mod temporal;
mod value;

pub use fit::Misfit;
pub use ids::{Millis, Origin, Seen, SessionId};
pub use key::Key;
pub use schema::*;
pub use value::Value;
