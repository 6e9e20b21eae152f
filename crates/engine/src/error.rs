//! The few kinds of failure that replication tells apart. Each back end sorts its driver's errors into them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A key or unique value is taken.
    Unique,
    /// A row was refused for another reason of its own: a constraint, a trigger, a value.
    Refused,
    /// Someone else holds a lock. Later it may work.
    Busy,
    /// The database or its file does not exist.
    Missing,
    /// The server or the link failed. Later it may work.
    Unreachable,
    Other,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct DbError {
    pub kind: ErrorKind,
    /// The engine's own words, with its code.
    pub message: String,
    /// The engine rolled back the whole transaction, and not just the statement.
    pub rolled_back: bool,
    /// Which row of a write failed, where the engine knows.
    pub row: Option<usize>,
}

impl DbError {
    pub(crate) fn locked() -> Self {
        Self::new(ErrorKind::Busy, "another run of hubcap holds the lock")
    }

    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), rolled_back: false, row: None }
    }
}

impl ErrorKind {
    pub fn of(error: &anyhow::Error) -> Self {
        error.downcast_ref::<DbError>().map_or(Self::Other, |error| error.kind)
    }
}
