//! What every engine must do, as a node and as a hub.

mod admission;
mod applications;
mod constraints;
mod crashes;
mod disasters;
mod files;
mod housekeeping;
mod joining;
mod merging;
mod numbering;
mod remote;
mod replicas;
mod reviewing;
mod secrecy;
mod tables;
mod upgrading;
mod verifying;

pub use constraints::shop;
pub use crashes::{POINTS, await_lock};
pub use housekeeping::prune;
pub use joining::own_objects;

/// What leans most on a server's catalogue, triggers and counters.
pub const CORE: &[&[crate::Case]] = &[
    merging::CASES,
    constraints::CASES,
    joining::CASES,
    numbering::CASES,
    applications::CASES,
    upgrading::CASES,
    replicas::CASES,
    remote::CASES,
];

/// What leans on its transactions and locks.
pub const CRASHES: &[&[crate::Case]] = &[crashes::CASES];

/// What is mostly the same logic on every engine.
pub const REST: &[&[crate::Case]] = &[
    files::CASES,
    reviewing::CASES,
    admission::CASES,
    tables::CASES,
    secrecy::CASES,
    verifying::CASES,
    disasters::CASES,
    housekeeping::CASES,
];

pub const ITEM: &str = "CREATE TABLE item (id INTEGER PRIMARY KEY, name VARCHAR(40), price INTEGER, stock INTEGER)";
pub const TEA: &str = "INSERT INTO item VALUES (1, 'tea', 3, 10), (2, 'jam', 5, 20)";
pub const ITEMS: &str = "SELECT * FROM item ORDER BY id";
pub const STOCK: &[&str] = &["--counter", "item.stock"];
