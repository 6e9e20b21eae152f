//! Sorts SQLSTATEs into the shared kinds.

use std::error::Error as _;

use tokio_postgres::Error;

use crate::server::{Server, TLS_REMEDY};
use crate::{DbError, ErrorKind, passwords};

pub trait Classify<T> {
    fn classify(self) -> anyhow::Result<T>;
}

impl<T> Classify<T> for Result<T, Error> {
    fn classify(self) -> anyhow::Result<T> {
        self.map_err(|error| classify(&error).into())
    }
}

fn io_cause(error: &Error) -> Option<&std::io::Error> {
    error.source()?.downcast_ref()
}

fn classify(error: &Error) -> DbError {
    let Some(reported) = error.as_db_error() else {
        let is_link =
            error.is_closed() || io_cause(error).is_some_and(|cause| cause.kind() != std::io::ErrorKind::InvalidInput);
        let message = error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"));
        return DbError::new(if is_link { ErrorKind::Unreachable } else { ErrorKind::Other }, message);
    };
    let code = reported.code().code();
    let kind = match (code, &code[..2]) {
        ("23505" | "23P01", _) => ErrorKind::Unique,
        ("55P03" | "40P01" | "40001", _) => ErrorKind::Busy,
        ("3D000", _) => ErrorKind::Missing,
        ("25006" | "53300" | "57P01" | "57P02" | "57P03", _) | (_, "08") => ErrorKind::Unreachable,
        // Bad data, a constraint, a trigger's RAISE, an entry too large for its index, an update of an identity.
        (_, "22" | "23" | "27" | "P0") | ("54000" | "428C9", _) => ErrorKind::Refused,
        // A trigger may raise any code, or fail for reasons of its own.
        (_, class)
            if !matches!(class, "53" | "57" | "58" | "XX")
                && reported.where_().is_some_and(|at| at.contains("PL/pgSQL")) =>
        {
            ErrorKind::Refused
        }
        _ => ErrorKind::Other,
    };
    let detail = reported.detail().map(|detail| format!(": {detail}")).unwrap_or_default();
    DbError { rolled_back: code == "40001", ..DbError::new(kind, format!("{}{detail} [{code}]", reported.message())) }
}

pub fn of_login(error: &Error, server: &Server) -> DbError {
    let classified = classify(error);
    let is_untrusted = io_cause(error).is_none_or(|cause| cause.kind() == std::io::ErrorKind::InvalidData);
    let (kind, remedy) = match error.code().map(|code| code.code()) {
        Some("28P01") => (ErrorKind::Other, passwords::advice(server)),
        Some("3D000") => (ErrorKind::Missing, "check its name, or create it".to_owned()),
        None if error.to_string().contains("TLS") && is_untrusted => (ErrorKind::Other, TLS_REMEDY.to_owned()),
        _ => return classified,
    };
    DbError::new(kind, format!("{classified}; {remedy}"))
}
