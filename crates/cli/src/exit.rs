//! The exit statuses.

use std::io::ErrorKind::BrokenPipe;

use hubcap_engine::ErrorKind;

use crate::journal::complain;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    Misused = 2,
    Attention = 3,
    Later = 4,
}

/// Arguments that make no sense together, beyond what the parser can tell.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Misuse(pub &'static str);

impl Exit {
    /// Prints `error`, and says whether the next run may fare better.
    pub fn of_error(error: &anyhow::Error) -> Self {
        let json_kind = || error.downcast_ref::<serde_json::Error>()?.io_error_kind();
        if error.downcast_ref::<std::io::Error>().map(std::io::Error::kind).or_else(json_kind) == Some(BrokenPipe) {
            return Self::Done;
        }
        if matches!(ErrorKind::of(error), ErrorKind::Busy | ErrorKind::Unreachable) {
            complain(&format!("{error:#}\nNothing is lost; the next run will catch up."));
            return Self::Later;
        }
        complain(&format!("{error:#}"));
        if error.is::<Misuse>() { Self::Misused } else { Self::Failed }
    }

    /// Prints what a person should look at.
    pub fn of_problems(problems: &[String]) -> Self {
        problems.iter().for_each(|problem| complain(problem));
        if problems.is_empty() { Self::Done } else { Self::Attention }
    }

    /// The one that a script most needs to hear of.
    pub fn or(self, other: Self) -> Self {
        let rank = |exit: &Self| {
            [Self::Done, Self::Attention, Self::Later, Self::Failed].iter().position(|known| known == exit)
        };
        std::cmp::max_by_key(self, other, rank)
    }
}
