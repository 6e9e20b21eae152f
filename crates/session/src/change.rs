//! The net effect of one session on one row.

use hubcap_model::{Key, Millis, SessionId, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// A row is born. With an `old_key` it is a rekey, and the same session vacates that key.
    Insert,
    /// The row was deleted and inserted again, and is still the same row.
    Replace,
    Update,
    Delete,
    /// A delete is overturned. The cells are the whole row but carry no stamps of their own.
    Revive,
}

impl Op {
    pub const ALL: [Self; 5] = [Self::Insert, Self::Replace, Self::Update, Self::Delete, Self::Revive];

    /// Whether the change carries a whole row.
    pub fn creates(self) -> bool {
        matches!(self, Self::Insert | Self::Replace | Self::Revive)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Replace => "replace",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Revive => "revive",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub key: Key,
    pub op: Op,
    /// Above every stamp that the author knew for this key, and at or below those of the cells.
    pub time: Millis,
    /// Sorted by field.
    pub cells: Vec<Cell>,
    pub old_key: Option<Box<Key>>,
    /// Where the author knew several rows with this key: a session that wrote the one meant.
    pub birth: Option<Box<SessionId>>,
    /// The change broke a foreign key at its origin too, as SQLite allows.
    pub dangling: bool,
    /// It mends a difference between nodes, so what it overwrites is a conflict.
    pub repairs: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cell {
    /// A position among the table's replicated columns outside the key.
    pub field: usize,
    pub time: Millis,
    pub value: Value,
    /// What an update added to a counter.
    pub difference: Option<Box<Value>>,
}

impl Change {
    pub fn new(key: Key, op: Op, time: Millis) -> Self {
        Self { key, op, time, cells: Vec::new(), old_key: None, birth: None, dangling: false, repairs: false }
    }

    pub fn cell(&self, field: usize) -> Option<&Cell> {
        self.cells.binary_search_by_key(&field, |cell| cell.field).ok().map(|at| &self.cells[at])
    }

    pub fn latest_time(&self) -> Millis {
        self.cells.iter().map(|cell| cell.time).fold(self.time, Millis::max)
    }

    /// Moves every stamp by the clock's `offset`, and then to `floor` at least.
    pub fn restamp(&mut self, offset: Millis, floor: Millis) {
        self.time = self.time.saturating_add(offset).max(floor);
        for cell in &mut self.cells {
            cell.time = cell.time.saturating_add(offset).max(floor);
        }
    }

    /// About what the change takes in memory.
    pub fn weight(&self) -> usize {
        const OF_A_VALUE: usize = 48;
        let values = self.key.iter().chain(self.cells.iter().map(|cell| &cell.value));
        values.map(|value| OF_A_VALUE + value.size()).sum::<usize>() + OF_A_VALUE
    }
}
