//! Hashes over key ranges. A range's hash is the sum of its rows', so ranges can be cut and joined freely.

use std::io::Write;

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_engine::Select;
use hubcap_model::{Column, Key, Kind, Value};
use hubcap_session::Sorter;
use hubcap_session::codec::Hash;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::mail::Survey;
use crate::pack::AtRest;
use crate::shelf::tag;

/// A range that differs is cut into about this many.
pub const PIECES: usize = 64;
const LEAST_ROWS: u64 = 4;
/// With this many pieces, most of the table differs, and cutting further would not pay.
const MOST_PIECES: usize = 50_000;

/// The keys above `after`, as far as `through`. `None` is no limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bounds {
    after: Option<Key>,
    through: Option<Key>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Digest {
    bounds: Bounds,
    rows: u64,
    hash: u64,
}

impl Bounds {
    fn is_below(&self, key: &Key) -> bool {
        self.through.as_ref().is_some_and(|through| through < key)
    }

    /// `ranges` are in order.
    pub fn any_has(ranges: &[Self], key: &Key) -> bool {
        let range = ranges.get(ranges.partition_point(|range| range.is_below(key)));
        range.is_some_and(|range| range.after.as_ref().is_none_or(|after| after < key))
    }
}

impl Digest {
    fn and(self, next: Self) -> Self {
        let bounds = Bounds { after: self.bounds.after, through: next.bounds.through };
        Self { bounds, rows: self.rows + next.rows, hash: self.hash.wrapping_add(next.hash) }
    }
}

/// The ranges that `digests` cover.
pub fn join(digests: Vec<Digest>) -> Vec<Bounds> {
    let mut joined: Vec<Bounds> = Vec::new();
    for Digest { bounds, .. } in digests {
        match joined.last_mut() {
            Some(last) if last.through == bounds.after => last.through = bounds.through,
            _ => joined.push(bounds),
        }
    }
    joined
}

/// Some columns of a table.
pub struct Hashed<'a> {
    pub table: &'a Replicated,
    pub fields: &'a [usize],
    /// Edits to a draft stay local, so it counts only for its key.
    pub hides_drafts: bool,
}

pub struct Differing {
    pub pieces: Vec<Digest>,
    /// About what their rows take.
    pub bytes: usize,
}

impl Hashed<'_> {
    pub fn survey(&self, digests: Vec<Digest>) -> Survey {
        let fields = self.fields.iter().map(|field| self.table.field_name(*field).clone()).collect();
        Survey { table: self.table.name().to_owned(), fields, digests, keys: Vec::new() }
    }

    /// Cuts each range in which this table differs from `theirs` into between `pieces` and twice as many. If those are
    /// not `comparable`, every range differs.
    pub fn narrow(
        &self,
        rest: &mut AtRest<'_>,
        theirs: &[Digest],
        comparable: bool,
        pieces: usize,
    ) -> Result<Differing> {
        let (hashes, bytes_a_row) = self.hash_rows(rest, &join(theirs.to_vec()))?;
        let (mut hashes, mut differing) = (hashes.finish().peekable(), Vec::new());
        for range in theirs {
            let mut cut = vec![Digest { bounds: range.bounds.clone(), ..Digest::default() }];
            let mut rows_a_piece = LEAST_ROWS;
            while let Some(next) =
                hashes.next_if(|next| !next.as_ref().is_ok_and(|(key, _)| range.bounds.is_below(key)))
            {
                let (key, hash) = next?;
                let Some(last) = cut.last_mut() else { break };
                (last.rows, last.hash) = (last.rows + 1, last.hash.wrapping_add(hash));
                if last.rows >= rows_a_piece && last.bounds.through.as_ref() != Some(&key) {
                    let through = last.bounds.through.replace(key.clone());
                    cut.push(Digest { bounds: Bounds { after: Some(key), through }, ..Digest::default() });
                    if cut.len() > 2 * pieces {
                        cut =
                            cut.into_iter().chunks(2).into_iter().filter_map(|pair| pair.reduce(Digest::and)).collect();
                        rows_a_piece *= 2;
                    }
                }
            }
            let whole = cut.iter().cloned().reduce(Digest::and).unwrap_or_default();
            if !comparable || (whole.rows, whole.hash) != (range.rows, range.hash) {
                differing.extend(if differing.len() < MOST_PIECES { cut } else { vec![whole] });
            }
        }
        let rows = usize::try_from(differing.iter().map(|piece| piece.rows).sum::<u64>())?;
        Ok(Differing { pieces: differing, bytes: rows * bytes_a_row })
    }

    fn hash_rows(&self, rest: &mut AtRest<'_>, within: &[Bounds]) -> Result<(Sorter<u64>, usize)> {
        let (table, document) = (self.table, self.table.document.as_ref().filter(|_| self.hides_drafts));
        let fields = self.fields.iter().chain(document.map(|document| &document.field));
        let columns = table.key.iter().copied().chain(fields.map(|field| table.fields[*field])).collect_vec();
        let (mut sorter, mut spelled, mut rows, mut bytes) = (Sorter::default(), Vec::new(), 0, 0);
        rest.observer.start("comparing", 0);
        rest.db.select(&Select::all(&table.table, &columns), &mut |row| {
            let (key, values) = row.split_at_mut(table.key.len());
            let key = Key::take(key);
            if key.has_null() || !Bounds::any_has(within, &key) {
                return Ok(());
            }
            let is_draft = document.is_some_and(|document| {
                table.field(document.field).already_holds(&values[self.fields.len()], &document.draft)
            });
            spelled.clear();
            let hashed = key.iter().chain(&values[..if is_draft { 0 } else { self.fields.len() }]);
            hashed.zip(&columns).for_each(|(value, at)| spell(&table.table.columns[*at], value, &mut spelled));
            (rows, bytes) = (rows + 1, bytes + spelled.len());
            if rows % 4096 == 0 {
                rest.observer.advance(4096);
            }
            sorter.push(key, tag(Hash::of(&spelled)).cast_unsigned())
        })?;
        Ok((sorter, bytes / rows.max(1)))
    }
}

/// Spells a value alike on every engine, as far as that is cheap. Where it fails, rows are sent and found equal.
fn spell(column: &Column, value: &Value, out: &mut Vec<u8>) {
    let is_temporal = matches!(column.kind, Kind::Date | Kind::Time(_) | Kind::Timestamp(_) | Kind::Instant(_));
    let start = out.len();
    let class = match value {
        Value::Null => 0,
        Value::Int(number) => write!(out, "{number}").map_or(0, |()| 1),
        Value::Real(number) => write!(out, "{number}").map_or(0, |()| 1),
        Value::Text(bytes) | Value::Blob(bytes) if !column.kind.is_number() || value.to_decimal().is_none() => {
            let by_kind = is_temporal.then(|| Column { kind: column.kind.clone(), ..Column::default() }.fit(value));
            match by_kind {
                Some(Ok(Some(Value::Text(respelled)))) => out.extend_from_slice(&respelled),
                _ => out.extend_from_slice(bytes),
            }
            2
        }
        _ => {
            let digits = value.as_str().unwrap_or_default();
            let trimmed =
                if digits.contains('.') { digits.trim_end_matches('0').trim_end_matches('.') } else { digits };
            out.extend_from_slice(trimmed.as_bytes());
            1
        }
    };
    let length = u32::try_from(out.len() - start).unwrap_or(u32::MAX);
    out.extend(length.to_le_bytes().into_iter().chain([class]));
}
