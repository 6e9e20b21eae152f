//! What is particular to SQLite.

mod capture;
mod operating;
mod overseeing;
mod scheduling;
mod subsets;

pub const ALL: &[&[crate::Case]] =
    &[capture::CASES, operating::CASES, overseeing::CASES, scheduling::CASES, subsets::CASES];
