//! Values that lost, and the notes in which nodes tell each other about them.

use hubcap_model::{Key, Origin, SessionId, Value};
use serde::{Deserialize, Serialize};

use crate::codec;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conflict {
    pub table: String,
    pub key: Key,
    pub loss: Loss<String>,
    /// The session that carried the losing value, or would have.
    pub loser: SessionId,
    pub winner: Origin,
}

/// What was lost. `F` names a field, by position while merging and by name once stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Loss<F> {
    /// Two nodes set one column.
    Value { field: F, lost: Value, kept: Value },
    /// An edit met a delete. The rest of the row is included where this node still had it.
    Row(Vec<(F, Value)>),
    /// A delete was overturned.
    Delete,
}

impl<F> Loss<F> {
    pub fn rename<G>(self, name: impl Fn(F) -> G) -> Loss<G> {
        match self {
            Self::Value { field, lost, kept } => Loss::Value { field: name(field), lost, kept },
            Self::Row(cells) => Loss::Row(cells.into_iter().map(|(field, value)| (name(field), value)).collect()),
            Self::Delete => Loss::Delete,
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Value { .. } => "overwritten",
            Self::Row(_) => "row deleted",
            Self::Delete => "delete undone",
        }
    }
}

impl Conflict {
    pub fn field(&self) -> Option<&str> {
        match &self.loss {
            Loss::Value { field, .. } => Some(field),
            _ => None,
        }
    }

    /// The same on every node that finds this conflict, so that settling it on one settles it on all.
    pub fn id(&self) -> String {
        let field = self.field().map(str::to_lowercase);
        codec::short_id(&(self.table.to_lowercase(), &self.key, self.loss.kind(), field, self.loser))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// A conflict that only the sender could see.
    Found(Conflict),
    Settled(Conflict),
}
