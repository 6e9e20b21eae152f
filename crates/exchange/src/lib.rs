//! Replication itself, written once against [`hubcap_engine::Database`].
//!
//! [`install`] makes a database a node. [`Node::sync`] then packs, archives, uploads, downloads and applies.

mod apply;
mod archive;
mod baseline;
mod check;
mod compare;
mod concerns;
mod copies;
mod drift;
mod entries;
mod mail;
mod memo;
mod network;
mod pruning;
mod published;
mod recovery;
mod snapshot;
mod standing;
mod timeline;
mod transfer;
mod verify;

mod config;
mod conflicts;
mod disputes;
mod held;
mod history;
mod hub;
mod install;
mod job;
mod lines;
mod logs;
mod node;
mod numbering;
mod observer;
mod overflow;
mod pack;
mod renumbering;
mod review;
mod roll_call;
mod rows;
mod schema;
mod shelf;
mod status;
mod store;
mod sync;
mod triggers;
mod truncation;
mod uninstall;

pub use apply::Existing;
pub use archive::ReplayReport;
pub use check::{CheckReport, check};
pub use concerns::TableStatus;
pub use conflicts::OpenConflict;
pub use disputes::Keep;
pub use held::{Action, Held, WaitKind};
pub use install::{InstallOptions, InstallReport, Selection, install};
pub use network::{grants, retention, retire};
pub use node::Node;
pub use observer::{Observer, Unobserved};
pub use pruning::Retention;
pub use review::NamedRow;
pub use status::{NodeStatus, Status, status};
pub use sync::{Counts, SyncOptions, SyncReport, Tally};
pub use uninstall::{UninstallReport, uninstall};
pub use verify::{DifferentRow, Finding, Verification};

/// The version of the `rpl_*` tables, on nodes and hubs.
const STATE_VERSION: u32 = 1;
