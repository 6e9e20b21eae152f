//! Sorts MySQL's and MariaDB's error numbers into the shared kinds.

use mysql::{DriverError, Error};

use crate::server::{Server, TLS_REMEDY};
use crate::{DbError, ErrorKind, passwords};

pub trait Classify<T> {
    fn classify(self) -> anyhow::Result<T>;
}

impl<T> Classify<T> for mysql::Result<T> {
    fn classify(self) -> anyhow::Result<T> {
        self.map_err(|error| classify(&error).into())
    }
}

fn classify(error: &Error) -> DbError {
    let Error::MySqlError(reported) = error else {
        let kind = if error.is_connectivity_error() { ErrorKind::Unreachable } else { ErrorKind::Other };
        return DbError::new(kind, error.to_string());
    };
    let kind = match (reported.code, reported.state.get(..2)) {
        (1062 | 1586 | 1761 | 1762, _) => ErrorKind::Unique,
        // A lock wait, NOWAIT, a deadlock, a savepoint lost to innodb_rollback_on_timeout, a table rebuilt since the snapshot.
        (1205 | 3572 | 1213 | 1412 | 1020, _) => ErrorKind::Busy,
        (1305, _) if reported.message.contains("SAVEPOINT") => ErrorKind::Busy,
        (1049, _) => ErrorKind::Missing,
        // Also a Galera member that is not ready or has lost its quorum, and a read-only replica.
        (1040 | 1047 | 1053 | 1180 | 1290 | 1203 | 1226 | 1927 | 4031, _) | (_, Some("08")) => ErrorKind::Unreachable,
        // Cut or unconvertible data, a missing default, no partition, a CHECK, a SIGNAL, a trigger's own trouble.
        (1118 | 1265 | 1267 | 1270 | 1271 | 1364 | 1366 | 1416 | 1442 | 1526 | 1643 | 1644 | 3819 | 3854 | 3988, _) => {
            ErrorKind::Refused
        }
        // A trigger's SELECT INTO of two rows, a cascade deeper than 15, a geometry with another SRID.
        (1172 | 3008 | 3643, _) => ErrorKind::Refused,
        (1296, _) if reported.message.contains("error 193") => ErrorKind::Refused,
        (_, Some("21" | "22" | "23" | "45")) => ErrorKind::Refused,
        _ => ErrorKind::Other,
    };
    let message = format!("{} [{}]", reported.message, reported.code);
    DbError { rolled_back: matches!(reported.code, 1213 | 1305 | 1020), ..DbError::new(kind, message) }
}

pub fn of_login(error: &Error, server: &Server) -> DbError {
    let classified = classify(error);
    let is_untrusted = ["certificate", "Certificate"].iter().any(|word| classified.message.contains(word));
    let (kind, remedy) = match error {
        Error::MySqlError(reported) if reported.code == 1045 => (ErrorKind::Other, passwords::advice(server)),
        Error::MySqlError(reported) if reported.code == 1049 => {
            (ErrorKind::Missing, "check its name, or create it".to_owned())
        }
        Error::DriverError(DriverError::TlsNotSupported) | Error::TlsError(_) => {
            (ErrorKind::Other, TLS_REMEDY.to_owned())
        }
        _ if is_untrusted => (ErrorKind::Other, TLS_REMEDY.to_owned()),
        _ => return classified,
    };
    DbError::new(kind, format!("{classified}; {remedy}"))
}
