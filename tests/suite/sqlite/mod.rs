//! What is particular to SQLite.

mod capture;
mod operating;

pub const ALL: &[&[crate::Case]] = &[capture::CASES, operating::CASES];
