//! Sorts Firebird's status codes into the shared kinds. The server sends no words with them, so these are ours.

use itertools::Itertools;

use crate::ErrorKind::{self, Busy, Missing, Other, Refused, Unique, Unreachable};
use crate::server::Server;
use crate::{DbError, passwords};

pub struct Cause {
    pub code: u32,
    pub arguments: Vec<String>,
}

const BAD_LOGIN: &str = "the user or the password is wrong";

/// Each `{}` takes the next argument. A cause without words adds nothing to those around it.
const CAUSES: &[(u32, ErrorKind, &str)] = &[
    (335544321, Refused, "a value cannot be computed or does not fit"),
    (335544323, Other, "{} is not a database"),
    (335544334, Refused, "'{}' cannot be converted"),
    (335544336, Busy, ""),
    (335544344, Other, "cannot {} the file {}"),
    (335544345, Busy, "another transaction has a lock"),
    (335544347, Refused, "column {} refuses the value {}"),
    (335544349, Unique, "a value is taken in the unique index {}"),
    (335544351, Other, ""),
    (335544352, Other, "this account lacks {} on {} {}"),
    (335544361, Other, "it writes, in a transaction that only reads"),
    (335544381, Refused, "a limit of Firebird's is exceeded"),
    (335544382, Other, "{}"),
    (335544436, Other, ""),
    (335544451, Busy, "another transaction is changing the row"),
    (335544453, Busy, "{} is in use by another connection"),
    (335544466, Refused, "the foreign key {} of {} is broken"),
    (335544472, Other, BAD_LOGIN),
    (335544510, Busy, "another transaction keeps its lock"),
    (335544517, Refused, "the application raised exception {}"),
    (335544528, Unreachable, "database {} is shut down"),
    (335544558, Refused, "the CHECK constraint {} of {} refuses it"),
    (335544565, Refused, "a character is not in the column's character set"),
    (335544569, Other, ""),
    (335544578, Other, "there is no such column"),
    (335544580, Other, "there is no such table"),
    (335544630, Other, "{} other object(s) depend on it"),
    (335544634, Other, "the syntax is wrong in line {}, column {}"),
    (335544665, Unique, "a value is taken in the key {} of {}"),
    (335544734, Missing, "it cannot be opened"),
    (335544772, Refused, "it divides by zero"),
    (335544778, Refused, "it divides by zero"),
    (335544810, Refused, "a date is out of range"),
    (335544831, Missing, "the server's DatabaseAccess allows no {} at {}"),
    (335544838, Refused, "the row that it refers to is not there"),
    (335544839, Refused, "other rows refer to it"),
    // Where in a trigger it happened. A trigger may fail in any way for reasons of its own.
    (335544842, Refused, "{}"),
    (335544849, Refused, "text is malformed in the column's character set"),
    (335544856, Unreachable, "the server has ended the connection"),
    (335544878, Busy, "it is transaction {}"),
    (335544914, Refused, "text is too long"),
    (335544916, Refused, "a number is out of range"),
    (335545033, Refused, "{} fit, and it has {}"),
    (335545072, Other, "the value is {}"),
    (335545094, Other, "this account may not do that"),
    (335545096, Busy, "another transaction is changing the row"),
    (335545106, Other, BAD_LOGIN),
    (336397208, Other, ""),
];

pub fn classify(causes: &[Cause]) -> DbError {
    let known = |cause: &Cause| CAUSES.iter().find(|(code, ..)| *code == cause.code);
    let words = causes.iter().map(|cause| match known(cause) {
        Some((_, _, "")) => String::new(),
        Some((_, _, words)) => {
            let arguments = cause.arguments.iter().map(String::as_str).chain(std::iter::repeat(""));
            Itertools::interleave_shortest(words.split("{}"), arguments.take(words.matches("{}").count())).collect()
        }
        None => format!("error {} {}", cause.code, cause.arguments.join(" ")),
    });
    // Our own blocks add where they were, which tells nobody anything.
    let words = words.map(|words| words.lines().filter(|line| !line.starts_with("At block line")).join(" "));
    let message = words.filter(|words| !words.is_empty()).map(|words| words.trim().to_owned()).join(": ");
    // A full disk or a missing right stops the run, also in a trigger.
    let is_fatal = [335544344, 335544352].contains(&causes[0].code);
    let mut kinds = causes.iter().filter_map(known).map(|(_, kind, _)| *kind);
    let kind = kinds.find(|kind| *kind != Other && !(is_fatal && *kind == Refused)).unwrap_or(Other);
    DbError::new(kind, format!("{message} [{}]", causes[0].code))
}

pub fn of_login(error: anyhow::Error, server: &Server) -> anyhow::Error {
    match error.downcast_ref::<DbError>() {
        Some(DbError { message, .. }) if message.starts_with(BAD_LOGIN) => {
            DbError::new(Other, format!("{message}; {}", passwords::advice(server))).into()
        }
        Some(DbError { kind: Missing, message, .. }) => {
            DbError::new(Missing, format!("{message}; check its name, or create it")).into()
        }
        _ => error,
    }
}
