//! Keeps held rows and conflicts of any size. A server limits what one statement may carry, so their `data` column has
//! only the first part, and `rpl_blob` the others.

use anyhow::Result;
use hubcap_engine::{Database, Row};
use hubcap_model::{Origin, SessionId};
use hubcap_session::PART_BYTES;
use itertools::Itertools;

use crate::shelf::{SQL, Shelf};

fn place(id: &str) -> Result<SessionId> {
    Ok(SessionId { origin: Origin(u64::from_str_radix(id, 16)?.cast_signed()), number: 0 })
}

/// Each row comes with its id and its data, which becomes its last column.
pub fn insert_rows(
    db: &mut dyn Database,
    insert: &str,
    rows: impl IntoIterator<Item = (String, Row, Vec<u8>)>,
) -> Result<()> {
    for rows in &rows.into_iter().chunks(1000) {
        let whole = rows.map(|(id, mut row, data)| {
            // These columns are only for people, and must not refuse the very character that a row is held for.
            for value in row.iter_mut().skip(2).filter(|_| !db.capabilities().stores_any_text) {
                let escape = |letter: char| {
                    if letter.is_ascii() { letter.to_string() } else { letter.escape_unicode().to_string() }
                };
                *value = value
                    .as_str()
                    .map_or_else(|| value.clone(), |text| text.chars().map(escape).collect::<String>().into());
            }
            row.push(split(db, &id, data)?.into());
            Ok(row)
        });
        let rows = whole.collect::<Result<Vec<_>>>()?;
        crate::store::insert_rows(db, insert, rows)?;
    }
    Ok(())
}

fn split(db: &mut dyn Database, id: &str, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
    if bytes.len() > PART_BYTES {
        Shelf::Overflow.write_plain(db, place(id)?, bytes.split_off(PART_BYTES).as_slice())?;
    }
    Ok(bytes)
}

pub fn join(db: &mut dyn Database, id: &str, first: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = first.to_vec();
    if first.len() == PART_BYTES {
        bytes.extend(Shelf::Overflow.read_plain(db, place(id)?)?);
    }
    Ok(bytes)
}

pub fn remove(db: &mut dyn Database, ids: &[String]) -> Result<()> {
    let origins = ids.iter().map(|id| Ok(place(id)?.origin.into())).collect::<Result<Vec<_>>>()?;
    crate::store::for_ids(db, SQL.get("remove_overflow"), &origins).map(|_| ())
}
