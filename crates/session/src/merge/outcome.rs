//! What incoming changes make of a row: the latest insert or delete decides whether it exists, the latest stamp
//! decides each column, and counters add up.

use hubcap_model::{SessionId, Value, counter};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::losses::{self, Lost};
use super::{KeyHistory, RowId, Version, is_sequence, unsuperseded};
use crate::{Cell, Change, Op};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Edit {
    Set(Value),
    /// A counter's difference, and the author's result if nobody else counted meanwhile.
    Add(Box<(Value, Option<Value>)>),
}

/// Sorted by field.
pub type Edits = Vec<(usize, Edit)>;

impl Edit {
    pub fn of(cell: &Cell) -> Self {
        match &cell.difference {
            Some(difference) => Self::Add(Box::new(((**difference).clone(), Some(cell.value.clone())))),
            None => Self::Set(cell.value.clone()),
        }
    }

    pub fn applied_to(&self, current: &Value) -> Value {
        match self {
            Self::Set(value) => value.clone(),
            Self::Add(sum) => counter::advance(current, &sum.0, sum.1.as_ref()),
        }
    }

    /// This edit followed by `later`.
    pub fn then(&self, later: Self) -> Self {
        match (self, later) {
            (Self::Set(value), later) => Self::Set(later.applied_to(value)),
            (Self::Add(first), Self::Add(second)) => Self::Add(Box::new((counter::add(&first.0, &second.0), second.1))),
            (_, set) => set,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The edits are the whole row, and the row did not exist.
    Create,
    /// The edits are the whole row, which may or may not exist.
    Rewrite,
    Modify,
    /// The edits are what the row would become if it were revived.
    Remove,
    /// The row was gone and stays gone.
    Nothing,
}

#[derive(Debug)]
pub struct Outcome {
    pub row: RowId,
    pub effect: Effect,
    pub edits: Edits,
    /// The incoming session that had the last word.
    pub source: SessionId,
    pub dangling: bool,
    pub revived: bool,
    pub losses: Vec<Lost>,
}

impl Effect {
    /// The effect of a change that meets no other.
    pub fn of(change: &Change) -> Self {
        match change.op {
            Op::Insert => Self::Create,
            Op::Replace | Op::Revive => Self::Rewrite,
            Op::Update => Self::Modify,
            Op::Delete => Self::Remove,
        }
    }
}

impl KeyHistory<'_> {
    /// One outcome for each row that the incoming changes touch. `counters` says which fields add up.
    pub fn outcomes(&self, counters: &[bool]) -> Vec<Outcome> {
        self.touched_rows().into_iter().map(|(row, versions)| outcome(row, &versions, counters)).collect()
    }
}

fn outcome(row: RowId, versions: &[Version<'_>], counters: &[bool]) -> Outcome {
    let presences = || versions.iter().filter(|version| version.change.op != Op::Update);
    let deciding = presences().next_back();
    let is_born_here = presences().any(|version| version.change.op == Op::Insert);
    let existed = match presences().rfind(|version| !version.incoming) {
        Some(version) => version.change.op.creates(),
        None => row == RowId::OLDEST,
    };
    // An incoming insert can show that rows thought apart are one, so the row is then worked out afresh.
    let is_afresh = |creator: &&Version<'_>| {
        creator.incoming || (is_born_here && presences().any(|other| other.incoming && other.change.op == Op::Insert))
    };
    let creator = presences().rfind(|version| version.change.op.creates()).filter(is_afresh);
    let effect = match (deciding.is_none_or(|version| version.change.op.creates()), creator, existed) {
        (true, Some(_), false) => Effect::Create,
        (true, Some(_), true) => Effect::Rewrite,
        (true, None, _) => Effect::Modify,
        (false, _, true) => Effect::Remove,
        (false, _, false) => Effect::Nothing,
    };
    let latest = versions.iter().rfind(|version| version.incoming).expect("the row is touched");
    let last_word = deciding.filter(|version| version.incoming && effect == Effect::Remove).unwrap_or(latest);
    let fields = versions.iter().filter(|version| creator.is_some() || version.incoming);
    let fields = fields.flat_map(|version| &version.change.cells).map(|cell| cell.field).sorted_unstable().dedup();
    let edit = |field: usize| {
        let edit =
            if counters[field] { count(versions, creator, field) } else { latest_value(row, versions, creator, field) };
        Some((field, edit?))
    };
    Outcome {
        row,
        effect,
        edits: fields.filter_map(edit).collect(),
        source: last_word.session.id,
        dangling: match effect {
            Effect::Remove => last_word.change.dangling,
            _ => versions.iter().any(|version| version.incoming && version.change.dangling),
        },
        revived: deciding.is_some_and(|version| version.incoming && version.change.op == Op::Revive),
        losses: if is_sequence(versions) { Vec::new() } else { losses::find(row, versions, deciding, counters) },
    }
}

/// The version whose stamp on `field` is the highest. An equal insert, however late, does not undo an edit of the row.
pub(super) fn winner<'a, 'v>(
    row: RowId,
    versions: &'v [Version<'a>],
    field: usize,
) -> Option<(&'v Version<'a>, &'a Cell)> {
    let stamped =
        versions.iter().filter(|version| version.change.op != Op::Revive && version.change.cell(field).is_some());
    let cells = unsuperseded(stamped).into_iter().filter_map(|version| Some((version, version.change.cell(field)?)));
    cells.max_by_key(|(version, cell)| (!row.is_born_in(version), cell.time, version.session.id.origin))
}

fn latest_value(row: RowId, versions: &[Version<'_>], creator: Option<&Version<'_>>, field: usize) -> Option<Edit> {
    let cell = match (winner(row, versions, field), creator) {
        // A revival's values sum up all that it has seen, which may be more than these versions.
        (Some((version, cell)), Some(creator)) if creator.has_seen(version) => {
            creator.change.cell(field).unwrap_or(cell)
        }
        (None, Some(creator)) => creator.change.cell(field)?,
        (Some((version, cell)), _) if creator.is_some() || version.incoming => cell,
        _ => return None,
    };
    Some(Edit::Set(cell.value.clone()))
}

/// A new row starts from its creator's value and adds what the creator had not seen. An old one adds what comes in.
fn count(versions: &[Version<'_>], creator: Option<&Version<'_>>, field: usize) -> Option<Edit> {
    let start = creator.and_then(|creator| Some((creator, creator.change.cell(field)?)));
    let updates = versions.iter().filter(|version| version.change.op == Op::Update);
    let added = updates.filter(|version| start.map_or(version.incoming, |(creator, _)| !creator.has_seen(version)));
    let sum = added.filter_map(|version| version.change.cell(field)).map(Edit::of).reduce(|sum, next| sum.then(next));
    let sum = sum.map(|mut sum| {
        if let Edit::Add(sum) = &mut sum {
            let writers = unsuperseded(versions.iter().filter(|version| version.change.cell(field).is_some()));
            sum.1.take_if(|_| writers.len() > 1);
        }
        sum
    });
    match (start, sum) {
        (Some((_, cell)), Some(sum)) => Some(Edit::Set(sum.applied_to(&cell.value))),
        (Some((_, cell)), None) => Some(Edit::Set(cell.value.clone())),
        (None, sum) => sum,
    }
}
