//! Sessions without a database: folding a log into changes, the bytes that carry them, and the merge rule.

pub mod archive;
pub mod blob;
mod change;
pub mod codec;
mod conflict;
mod header;
mod keys;
pub mod merge;
mod receipts;
mod sorter;
mod trail;

pub use change::{Cell, Change, Op};
pub use conflict::{Conflict, Loss, Note};
pub use header::*;
pub use keys::{Keys, Secret, WrongKey};
pub use receipts::{ReceiptWriter, Receipts};
pub use sorter::{Fold, Sorter};
pub use trail::Trail;
