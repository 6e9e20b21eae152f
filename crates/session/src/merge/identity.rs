//! Tells apart the rows that share one key.

use hubcap_model::{Origin, SessionId};
use itertools::Itertools;

use super::Version;
use crate::{Change, Header, Op};

/// One of the rows of a [`KeyHistory`]. It means nothing outside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowId(usize);

impl RowId {
    /// The row that was born before the history begins, and the only row of a natural key.
    pub const OLDEST: Self = Self(usize::MAX);

    /// Whether `version`, which is of this row, is one of the equal inserts that it began with.
    pub(super) fn is_born_in(self, version: &Version<'_>) -> bool {
        self != Self::OLDEST && version.change.op == Op::Insert
    }
}

pub struct KeyHistory<'a> {
    /// In stamp order.
    pub(super) versions: Vec<Version<'a>>,
    pub(super) rows: Vec<RowId>,
    /// Positions of the versions that insert, replace, revive or delete.
    presences: Vec<usize>,
}

impl<'a> KeyHistory<'a> {
    pub fn new(mut versions: Vec<Version<'a>>, natural: bool) -> Self {
        put_in_order(&mut versions);
        let rows = vec![RowId::OLDEST; versions.len()];
        let mut history = Self { versions, rows, presences: Vec::new() };
        if !natural {
            history.number_births();
        }
        for at in 0..history.versions.len() {
            let Version { session, change, .. } = history.versions[at];
            if !natural && change.op != Op::Insert {
                history.rows[at] = match &change.birth {
                    Some(birth) => history.row_written_by(**birth),
                    None => history.row_known_to(session),
                };
            }
            if change.op != Op::Update {
                history.presences.push(at);
            }
        }
        history
    }

    /// Equal rows that were inserted apart are one row.
    fn number_births(&mut self) {
        let inserts = self.versions.iter().positions(|version| version.change.op == Op::Insert).collect_vec();
        for (nth, &at) in inserts.iter().enumerate() {
            self.rows[at] = RowId(at);
            for &earlier in &inserts[..nth] {
                let (this, other) = (&self.versions[at], &self.versions[earlier]);
                if !this.has_seen(other) && are_equal(this.change, other.change) {
                    let (from, to) = (self.rows[at], self.rows[earlier]);
                    self.rows.iter_mut().filter(|row| **row == from).for_each(|row| *row = to);
                }
            }
        }
    }

    /// The row that `session` changed. This is how births are named.
    pub fn row_written_by(&self, session: SessionId) -> RowId {
        self.versions.iter().position(|version| version.session.id == session).map_or(RowId::OLDEST, |at| self.rows[at])
    }

    /// The row that the author of `session` had under this key, and so the parent that its children mean.
    pub fn row_meant_by(&self, session: &Header) -> RowId {
        match self.versions.iter().position(|version| version.session.id == session.id) {
            Some(at) => self.rows[at],
            None => self.row_known_to(session),
        }
    }

    /// An author who names no birth had at most one living row: its own, if it has passed over others' rows with the
    /// key. If it knew none, it means the last to go.
    fn row_known_to(&self, session: &Header) -> RowId {
        let (mut gone, mut latest) = (Vec::new(), None);
        for &at in self.presences.iter().rev().filter(|at| session.has_seen(self.versions[**at].session.id)) {
            if self.versions[at].change.op == Op::Delete {
                gone.push(self.rows[at]);
            } else if !gone.contains(&self.rows[at]) {
                if self.versions[at].session.id.origin == session.id.origin {
                    return self.rows[at];
                }
                latest = latest.or(Some(self.rows[at]));
            }
        }
        latest.or(gone.first().copied()).unwrap_or(RowId::OLDEST)
    }

    /// The row that `origin` has inserted, if it lives.
    pub fn living_row_of(&self, origin: Origin) -> Option<RowId> {
        let is_born_there =
            |at: &usize| self.versions[*at].session.id.origin == origin && self.versions[*at].change.op == Op::Insert;
        self.living(false)
            .into_iter()
            .find(|row| self.presences.iter().any(|at| self.rows[*at] == *row && is_born_there(at)))
    }

    /// A session by which other nodes will know `row`.
    pub fn birth_of(&self, row: RowId) -> Option<SessionId> {
        self.rows.iter().position(|known| *known == row).map(|at| self.versions[at].session.id)
    }

    /// The rows whose latest insert or delete leaves them alive, with or without the incoming changes.
    pub fn living(&self, with_incoming: bool) -> Vec<RowId> {
        let counted = self.presences.iter().rev().filter(|at| with_incoming || !self.versions[**at].incoming);
        let latest = counted.unique_by(|at| self.rows[**at]);
        latest.filter(|at| self.versions[**at].change.op.creates()).map(|at| self.rows[*at]).collect()
    }

    /// Whether `row` was deleted by someone who had not seen `session`, and another row now has its key.
    pub fn has_passed_to_another(&self, row: RowId, session: SessionId) -> bool {
        let latest = self.presences.iter().rfind(|at| self.rows[**at] == row).map(|at| &self.versions[*at]);
        latest.is_some_and(|latest| {
            latest.change.op == Op::Delete && latest.session.id != session && !latest.session.has_seen(session)
        }) && !self.living(true).is_empty()
    }

    /// The rows that incoming changes touch, oldest first, each with all its versions.
    pub(super) fn touched_rows(&self) -> Vec<(RowId, Vec<Version<'a>>)> {
        let mut rows: Vec<(RowId, Vec<Version<'a>>)> = Vec::new();
        for (row, version) in self.rows.iter().zip(&self.versions) {
            match rows.iter_mut().rev().find(|(known, _)| known == row) {
                Some((_, versions)) => versions.push(*version),
                None => rows.push((*row, vec![*version])),
            }
        }
        rows.retain(|(_, versions)| versions.iter().any(|version| version.incoming));
        rows
    }
}

/// By stamp, except that a version follows all that it has seen. Only a stamp from a wrong clock can stand against that,
/// and only once the later author had pruned it. By then nothing is concurrent with it any more.
fn put_in_order(versions: &mut [Version<'_>]) {
    versions.sort_by_key(Version::stamp);
    let mut most_seen = 0;
    for at in 1..versions.len() {
        most_seen = most_seen.max(versions[at - 1].session.seen.count());
        let may_be_seen = versions[at].session.seen.count() < most_seen;
        if let Some(first) =
            may_be_seen.then(|| versions[..at].iter().position(|other| other.has_seen(&versions[at]))).flatten()
        {
            versions[first..=at].rotate_right(1);
        }
    }
}

fn are_equal(a: &Change, b: &Change) -> bool {
    a.cells.iter().all(|cell| b.cell(cell.field).is_none_or(|other| cell.value.means_same(&other.value)))
}
