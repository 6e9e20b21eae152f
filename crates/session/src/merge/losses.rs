//! The values that lose when versions of a row were made apart. A value that was overwritten by someone who had seen
//! it has not lost, and a loss among retained versions alone was recorded when they met.

use hubcap_model::{Origin, SessionId};
use itertools::Itertools;

use super::outcome::winner;
use super::{RowId, Version, unsuperseded};
use crate::{Loss, Op, SessionKind};

#[derive(Debug)]
pub struct Lost {
    pub loss: Loss<usize>,
    pub loser: SessionId,
    pub winner: Origin,
}

/// `deciding` is the latest insert or delete.
pub(super) fn find(
    row: RowId,
    versions: &[Version<'_>],
    deciding: Option<&Version<'_>>,
    counters: &[bool],
) -> Vec<Lost> {
    let mut found = Vec::new();
    let mut record = |loser: &Version<'_>, winner: &Version<'_>, loss| {
        if loser.incoming || winner.incoming {
            found.push(Lost { loss, loser: loser.session.id, winner: winner.session.id.origin });
        }
    };
    let deletes = versions.iter().filter(|version| version.change.op == Op::Delete).collect_vec();
    let writes = || versions.iter().filter(|version| !matches!(version.change.op, Op::Delete | Op::Revive));

    if let Some(delete) = deciding.filter(|version| version.change.op == Op::Delete) {
        let unseen = writes().filter(|write| !deletes.iter().any(|delete| delete.has_seen(write)));
        for write in unseen.filter(|write| write.change.op.creates() || !write.change.cells.is_empty()) {
            let cells = write.change.cells.iter().map(|cell| (cell.field, cell.value.clone()));
            record(write, delete, Loss::Row(cells.collect()));
        }
        return found;
    }

    let presences = unsuperseded(versions.iter().filter(|version| version.change.op != Op::Update));
    if let Some(creator) = deciding {
        let overturned = presences.iter().filter(|version| version.change.op == Op::Delete);
        overturned.for_each(|delete| record(delete, creator, Loss::Delete));
    }
    for field in writes().flat_map(|write| &write.change.cells).map(|cell| cell.field).sorted_unstable().dedup() {
        // Differences never lose, but the value that a counter is started with can.
        let (kept, rivals) = if counters[field] {
            let starts = presences.iter().copied().filter(|version| version.change.op != Op::Revive);
            (deciding.and_then(|creator| Some((creator, creator.change.cell(field)?))), starts.collect())
        } else {
            let edits = writes().filter(|write| !row.is_born_in(write) && write.change.cell(field).is_some());
            (winner(row, versions, field), unsuperseded(edits))
        };
        let Some((keeper, kept)) = kept else { continue };
        for (rival, lost) in rivals.into_iter().filter_map(|rival| Some((rival, rival.change.cell(field)?))) {
            // Two shops that each start a counter at -1 may have made two sales, or loaded the same list. A person knows.
            let is_second_start = counters[field]
                && rival.session.id != keeper.session.id
                && rival.session.kind != SessionKind::Snapshot
                && lost.value.to_decimal().is_some_and(|start| start != 0);
            if is_second_start || !lost.value.means_same(&kept.value) {
                record(rival, keeper, Loss::Value { field, lost: lost.value.clone(), kept: kept.value.clone() });
            }
        }
    }
    found
}
