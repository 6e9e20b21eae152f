//! Who made a change, and what they knew when they made it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Value;

/// Milliseconds since 1970 in UTC.
pub type Millis = i64;

/// One incarnation of a node: a positive number, drawn at `install`. A negative one is a letter's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Origin(pub i64);

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}

impl From<Origin> for Value {
    fn from(origin: Origin) -> Self {
        Self::Int(origin.0)
    }
}

/// Each origin numbers its sessions 1, 2, 3 and so on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SessionId {
    pub origin: Origin,
    pub number: u32,
}

/// The last session of each origin that a node has packed or applied, sorted by origin.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen(Vec<SessionId>);

impl Seen {
    pub fn last_of(&self, origin: Origin) -> u32 {
        self.0.binary_search_by_key(&origin, |id| id.origin).map_or(0, |at| self.0[at].number)
    }

    pub fn includes(&self, session: SessionId) -> bool {
        self.last_of(session.origin) >= session.number
    }

    pub fn advance(&mut self, session: SessionId) {
        match self.0.binary_search_by_key(&session.origin, |id| id.origin) {
            Ok(at) => self.0[at].number = self.0[at].number.max(session.number),
            Err(at) => self.0.insert(at, session),
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.iter().all(|last| self.includes(last))
    }

    /// Adds all that `other` has seen.
    pub fn join(&mut self, other: &Self) {
        other.iter().for_each(|last| self.advance(last));
    }

    /// Keeps only what `other` has seen too.
    pub fn intersect(&mut self, other: &Self) {
        for id in &mut self.0 {
            id.number = id.number.min(other.last_of(id.origin));
        }
        self.0.retain(|id| id.number > 0);
    }

    /// How many sessions this is. A session's count is above that of every session that it has seen.
    pub fn count(&self) -> u64 {
        self.0.iter().map(|id| u64::from(id.number)).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = SessionId> {
        self.0.iter().copied()
    }
}

impl FromIterator<SessionId> for Seen {
    fn from_iter<I: IntoIterator<Item = SessionId>>(sessions: I) -> Self {
        let mut seen = Self::default();
        sessions.into_iter().filter(|id| id.number > 0).for_each(|id| seen.advance(id));
        seen
    }
}
