//! Sorts SQLite's result codes into the shared kinds.

use rusqlite::{Error, ErrorCode, ffi};

use crate::{DbError, ErrorKind};

pub trait Classify<T> {
    fn classify(self) -> anyhow::Result<T>;
}

impl<T> Classify<T> for rusqlite::Result<T> {
    fn classify(self) -> anyhow::Result<T> {
        self.map_err(|error| classify(&error).into())
    }
}

fn code(error: &Error) -> Option<ffi::Error> {
    match error {
        Error::SqliteFailure(code, _) | Error::SqlInputError { error: code, .. } => Some(*code),
        _ => None,
    }
}

fn classify(error: &Error) -> DbError {
    let Some(code) = code(error) else { return DbError::new(ErrorKind::Other, error.to_string()) };
    let (kind, remedy) = match (code.code, code.extended_code.get()) {
        (_, ffi::SQLITE_CONSTRAINT_UNIQUE | ffi::SQLITE_CONSTRAINT_PRIMARYKEY | ffi::SQLITE_CONSTRAINT_ROWID) => {
            (ErrorKind::Unique, "")
        }
        (_, ffi::SQLITE_CONSTRAINT_TRIGGER) if error.to_string().starts_with("UNIQUE") => (ErrorKind::Unique, ""),
        (ErrorCode::ConstraintViolation | ErrorCode::TypeMismatch | ErrorCode::TooBig, _) => (ErrorKind::Refused, ""),
        (ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked, _) => (ErrorKind::Busy, " by another program"),
        (ErrorCode::CannotOpen | ErrorCode::ReadOnly | ErrorCode::PermissionDenied, _) => {
            (ErrorKind::Other, "; hubcap needs to read and write the file and its folder")
        }
        (ErrorCode::NotADatabase, _) => (ErrorKind::Other, "; check the path"),
        (ErrorCode::DiskFull, _) => (ErrorKind::Other, "; free some space"),
        _ => (ErrorKind::Other, ""),
    };
    let words = match error {
        Error::SqlInputError { msg, .. } => msg.clone(),
        _ => error.to_string(),
    };
    DbError::new(kind, words + remedy)
}

/// In a write, the generic error comes from the application's schema: a function or collation that only the
/// application has, or an expression that fails on this row.
pub fn of_write(error: &Error) -> DbError {
    let mut classified = classify(error);
    if code(error).is_some_and(|code| code.extended_code.get() & 0xff == ffi::SQLITE_ERROR) {
        classified.kind = ErrorKind::Refused;
    }
    classified
}
