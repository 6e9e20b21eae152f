//! The merge rule, for one key.
//!
//! A node keeps no stamps per row. It lays the incoming changes of a key beside the retained ones and reads off what
//! must change. The retained ones must include every change that an incoming one has not seen; see
//! [`needs_whole_history`] for when they must include the rest.
//!
//! - `identity`: which row each change means. Every insert starts a new one, unless keys are natural.
//! - `outcome`: what becomes of each row.
//! - `losses`: which values lost on the way.

mod identity;
mod losses;
mod outcome;

use hubcap_model::{Millis, Origin};

pub use identity::{KeyHistory, RowId};
pub use losses::Lost;
pub use outcome::{Edit, Edits, Effect, Outcome};

use crate::{Change, Header, Op};

/// One session's change to the key.
#[derive(Clone, Copy, Debug)]
pub struct Version<'a> {
    pub session: &'a Header,
    pub change: &'a Change,
    /// It is being applied now; otherwise the node's rows already reflect it.
    pub incoming: bool,
}

impl Version<'_> {
    /// An author stamps above all that it retains of the key.
    fn stamp(&self) -> (Millis, Origin) {
        (self.change.time, self.session.id.origin)
    }

    fn has_seen(&self, other: &Self) -> bool {
        self.session.has_seen(other.session.id)
    }
}

/// Whether the versions at hand are too few. Where a contested row has come or gone, only all its retained changes tell
/// which row each one means, and whether an older insert or delete still stands.
pub fn needs_whole_history(versions: &[Version<'_>]) -> bool {
    let is_contested = || {
        let mut by_stamp = versions.to_vec();
        by_stamp.sort_by_key(Version::stamp);
        !is_sequence(&by_stamp)
    };
    let is_in_doubt = |version: &Version<'_>| match version.change.op {
        Op::Update => false,
        op => op == Op::Insert || !version.incoming,
    };
    versions.iter().any(|version| version.change.birth.is_some())
        || (versions.len() > 1 && versions.iter().any(is_in_doubt) && is_contested())
}

/// Whether each of the versions, which are in stamp order, has seen the one before it.
fn is_sequence(versions: &[Version<'_>]) -> bool {
    versions.windows(2).all(|pair| pair[1].has_seen(&pair[0]))
}

/// Of versions in stamp order, those that no later one has seen, latest first.
fn unsuperseded<'a, 'v>(versions: impl DoubleEndedIterator<Item = &'v Version<'a>>) -> Vec<&'v Version<'a>> {
    let mut frontier: Vec<&Version<'_>> = Vec::new();
    for version in versions.rev() {
        if !frontier.iter().any(|later| later.has_seen(version)) {
            frontier.push(version);
        }
    }
    frontier
}
