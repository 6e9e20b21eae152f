//! `rpl_conflicts`: recording values that lost, and passing them on.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use hubcap_capture::sql::SqlFile;
use hubcap_capture::{Replicated, sql_file};
use hubcap_engine::Database;
use hubcap_model::{Key, Millis, Origin, SessionId, Value};
use hubcap_session::{Conflict, Loss, Note, codec};
use itertools::Itertools;

use crate::node::Heads;
use crate::overflow;
use crate::store::{self, Columns};

pub const SQL: SqlFile = sql_file!("common/review.sql");

pub struct OpenConflict {
    pub found_at: Millis,
    pub conflict: Conflict,
}

/// A conflict that is about to be stored.
#[derive(Clone)]
pub struct Found {
    pub conflict: Conflict,
    /// Other nodes cannot see it for themselves, so the next session tells them.
    pub travels: bool,
    pub settled: bool,
}

impl Found {
    pub fn new(
        table: &Replicated,
        key: &Key,
        loss: Loss<usize>,
        loser: SessionId,
        winner: Origin,
        travels: bool,
    ) -> Self {
        let loss = loss.rename(|field| table.field_name(field).clone());
        let conflict = Conflict { table: table.name().to_owned(), key: key.clone(), loss, loser, winner };
        Self { conflict, travels, settled: false }
    }
}

impl From<Note> for Found {
    fn from(note: Note) -> Self {
        let settled = matches!(note, Note::Settled(_));
        let (Note::Found(conflict) | Note::Settled(conflict)) = note;
        Self { conflict, travels: false, settled }
    }
}

impl OpenConflict {
    /// The losing and the winning side, for people.
    pub fn sides(conflict: &Conflict) -> (String, String) {
        match &conflict.loss {
            Loss::Value { lost, kept, .. } => (lost.to_string(), kept.to_string()),
            Loss::Row(cells) => {
                (cells.iter().map(|(name, value)| format!("{name}={value}")).join(", "), "(deleted)".to_owned())
            }
            Loss::Delete => ("(deleted)".to_owned(), "(the row)".to_owned()),
        }
    }
}

/// Stores those that are new, and settles those that say so. Returns how many open ones were added.
pub fn record(db: &mut dyn Database, heads: &Heads, now: Millis, found: Vec<Found>) -> Result<usize> {
    let mut by_id = HashMap::<String, Found>::new();
    for found in found {
        let settled = found.settled;
        by_id.entry(found.conflict.id()).or_insert(found).settled |= settled;
    }
    let ids = by_id.keys().map(|id| id.as_str().into()).collect_vec();
    for row in store::for_ids(db, SQL.get("known_conflicts"), &ids)? {
        if by_id.remove(row.text(0)?).is_some_and(|found| found.settled) {
            settle(db, row.text(0)?, false)?;
        }
    }
    let added = by_id.values().filter(|found| !found.settled).count();
    let rows = by_id.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)).map(|(id, Found { conflict, travels, settled })| {
        let (lost, kept) = OpenConflict::sides(&conflict);
        let row = vec![
            id.as_str().into(),
            conflict.table.as_str().into(),
            conflict.key.to_string().into(),
            conflict.field().into(),
            conflict.loss.kind().into(),
            lost.into(),
            kept.into(),
            heads.name_of(conflict.loser.origin).into(),
            heads.name_of(conflict.winner).into(),
            now.into(),
            settled.into(),
            travels.into(),
        ];
        (id, row, codec::to_bytes(&conflict))
    });
    overflow::insert_rows(db, SQL.get("add_conflict"), rows).map(|()| added)
}

pub fn settle(db: &mut dyn Database, id: &str, travels: bool) -> Result<()> {
    db.query(SQL.get("settle"), &[travels.into(), Value::from(id)]).map(|_| ())
}

/// The statement selects a number, the id and the data.
fn read(db: &mut dyn Database, statement: &str) -> Result<Vec<(i64, Conflict)>> {
    let rows = db.query(SQL.get(statement), &[])?;
    rows.iter()
        .map(|row| Ok((row.int(0)?, codec::from_bytes(&overflow::join(db, row.text(1)?, row.bytes(2)?)?)?)))
        .collect()
}

pub fn open(db: &mut dyn Database) -> Result<Vec<OpenConflict>> {
    Ok(read(db, "open_conflicts")?
        .into_iter()
        .map(|(found_at, conflict)| OpenConflict { found_at, conflict })
        .collect())
}

/// Edits that lost to a delete have not lost once their row is revived. `revived` has lower-case table names.
pub fn settle_revived(db: &mut dyn Database, revived: &HashSet<(String, Key)>) -> Result<()> {
    if !revived.is_empty() {
        for (_, conflict) in read(db, "open_deleted_rows")? {
            if revived.contains(&(conflict.table.to_lowercase(), conflict.key.clone())) {
                settle(db, &conflict.id(), false)?;
            }
        }
    }
    Ok(())
}

/// Takes what the next session must tell the others.
pub fn take_notes(db: &mut dyn Database) -> Result<Vec<Note>> {
    let note = |(settled, conflict)| if settled == 0 { Note::Found(conflict) } else { Note::Settled(conflict) };
    let notes = read(db, "unsent")?.into_iter().map(note).collect_vec();
    if !notes.is_empty() {
        db.query(SQL.get("sent"), &[])?;
    }
    Ok(notes)
}

/// Removes the conflicts that were found before `time` and have been settled.
pub fn prune(db: &mut dyn Database, time: Millis) -> Result<()> {
    let ids = db.query(SQL.get("long_settled"), &[time.into()])?.concat();
    overflow::remove(db, &ids.iter().filter_map(Value::as_str).map(str::to_owned).collect_vec())?;
    store::for_ids(db, SQL.get("forget_conflicts"), &ids).map(|_| ())
}
