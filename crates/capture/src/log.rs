//! The layout of `rpl_log_N`, one table for each replicated one, and what its entries mean.
//!
//! | column | holds |
//! |---|---|
//! | `op`, `logged_at` | an [`Entry`], and the time in milliseconds |
//! | `k0`… | the key |
//! | `p0`… | the previous key, for a rekey |
//! | `m0`… | a bit for each changed field |
//! | `b7`, `a7` | counter 7 before and after. A trigger that subtracted them could overflow and fail the write |

use anyhow::{Context, Result, bail};
use hubcap_model::{Affinity, Column, Key, Kind, Millis, Table, Value, counter};
use hubcap_session::Trail;
use itertools::Itertools;

use crate::Replicated;

pub const MASK_BITS: usize = 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Insert = 1,
    Update = 2,
    /// Exactly a delete, in a log without order.
    Delete = 3,
    /// The row is there and may be about to go, in an ordered log.
    Present = 4,
    /// An update of the key, in an ordered log: `Present` under the previous key and `Insert` under the new one.
    Rekey = 5,
    /// Says only that the row had the previous key. A log without order has its insert and delete besides.
    Moved = 6,
    /// A trigger met columns that it was not made for, so a change went unlogged. It has no key.
    Gap = 7,
    /// This and the rest are written by hubcap itself.
    Revive = 8,
    Restate = 9,
    /// Says only that the row's change is a repair.
    Repair = 10,
}

impl Entry {
    const ALL: [Self; 10] = [
        Self::Insert,
        Self::Update,
        Self::Delete,
        Self::Present,
        Self::Rekey,
        Self::Moved,
        Self::Gap,
        Self::Revive,
        Self::Restate,
        Self::Repair,
    ];
}

/// What one entry says.
pub enum Logged {
    Row(Key, Trail),
    Moved { from: Key, to: Key },
    Gap,
}

pub struct Log {
    pub table: Table,
    pub key_width: usize,
    mask_words: usize,
    /// The field that each bit stands for, unless it is no longer replicated.
    bit_fields: Vec<Option<usize>>,
    /// The bit of each field.
    pub field_bits: Vec<usize>,
    /// The fields that are counters, in the order of their columns.
    pub counters: Vec<usize>,
}

impl Log {
    /// `schema` is where this node keeps its `rpl_*` tables.
    pub fn of(replicated: &Replicated, schema: Option<&str>) -> Self {
        let logged = &replicated.plan.logged;
        let bit_of = |name: &String| logged.iter().position(|known| known == name).expect("every field has a bit");
        let field_bits = replicated.plan.layout.fields.iter().map(|field| bit_of(&field.name)).collect_vec();
        let mut bit_fields = vec![None; logged.len()];
        field_bits.iter().enumerate().for_each(|(field, bit)| bit_fields[*bit] = Some(field));
        let counters = replicated.counters.iter().positions(|is_counter| *is_counter).collect_vec();
        let mask_words = logged.len().div_ceil(MASK_BITS);

        let number = |name: String, bits, native: &str| Column {
            name,
            kind: Kind::Int { bits, unsigned: false },
            native: native.to_owned(),
            nullable: true,
            ..Column::default()
        };
        let like = |name: String, column: &Column| Column {
            name,
            affinity: column.affinity.map(|_| Affinity::None),
            nullable: true,
            default: None,
            auto_numbered: false,
            ..column.clone()
        };
        let mut columns = vec![number("op".to_owned(), 16, "smallint"), number("logged_at".to_owned(), 64, "bigint")];
        for prefix in ["k", "p"] {
            let key = replicated.key.iter().map(|at| &replicated.table.columns[*at]);
            columns.extend(key.enumerate().map(|(nth, column)| like(format!("{prefix}{nth}"), column)));
        }
        columns.extend((0..mask_words).map(|word| number(format!("m{word}"), 64, "bigint")));
        for field in &counters {
            let bit = field_bits[*field];
            columns
                .extend(["b", "a"].map(|prefix| like(format!("{prefix}{bit}"), &any_amount(replicated.field(*field)))));
        }
        let name = format!("rpl_log_{}", replicated.id);
        let table = Table { name, schema: schema.map(str::to_owned), columns, ..Table::default() };
        Self { table, key_width: replicated.key.len(), mask_words, bit_fields, field_bits, counters }
    }

    fn names(&self, from: usize, count: usize) -> String {
        self.table.columns.iter().skip(from).take(count).map(|column| &column.name).join(", ")
    }

    pub fn key_columns(&self) -> String {
        self.names(2, self.key_width)
    }

    pub fn previous_key_columns(&self) -> String {
        self.names(2 + self.key_width, self.key_width)
    }

    /// The masks' and counters' columns, each after a comma.
    pub fn edit_columns(&self) -> String {
        self.table.columns[2 + 2 * self.key_width..].iter().map(|column| format!(", {}", column.name)).collect()
    }

    /// SQL for each of the masks. `changed` gives SQL for "this field has changed".
    pub fn masks(&self, changed: impl Fn(usize) -> String) -> Vec<String> {
        let mask = |fields: &[Option<usize>]| {
            let bits = fields.iter().enumerate().filter_map(|(bit, field)| {
                Some(format!("CASE WHEN {} THEN {} ELSE 0 END", changed((*field)?), 1_i64 << bit))
            });
            Some(bits.format("\n      + ").to_string()).filter(|sum| !sum.is_empty()).unwrap_or("0".to_owned())
        };
        self.bit_fields.chunks(MASK_BITS).map(mask).collect()
    }

    /// The values for [`Log::edit_columns`], each after a comma. `sides` gives SQL for a field's old and new value.
    pub fn edit_values(&self, masks: Vec<String>, sides: impl Fn(usize) -> String) -> String {
        let values = masks.into_iter().chain(self.counters.iter().map(|field| sides(*field)));
        values.map(|value| format!(",\n    {value}")).collect()
    }

    /// An entry as a trigger would write it.
    pub fn entry(&self, entry: Entry, time: Millis, key: &Key, fields: &[usize]) -> Vec<Value> {
        let mut row = vec![Value::Int(entry as i64), Value::Int(time)];
        row.extend(key.iter().cloned());
        row.resize(2 + 2 * self.key_width, Value::Null);
        let mut masks = vec![0_i64; self.mask_words];
        for bit in fields.iter().map(|field| self.field_bits[*field]) {
            masks[bit / MASK_BITS] |= 1 << (bit % MASK_BITS);
        }
        row.extend(masks.into_iter().map(Value::Int));
        row.resize(self.table.columns.len(), Value::Null);
        row
    }

    /// Has an [`Entry::Update`] say that the counter `field` went from one of `sides` to the other.
    pub fn set_sides(&self, entry: &mut [Value], field: usize, sides: [Value; 2]) {
        if let Some(nth) = self.counters.iter().position(|counter| *counter == field) {
            entry[2 + 2 * self.key_width + self.mask_words + 2 * nth..][..2].clone_from_slice(&sides);
        }
    }

    /// Reads one entry, which has all the log's columns.
    #[inline]
    pub fn read(&self, row: &mut [Value], mut found: impl FnMut(Logged) -> Result<()>) -> Result<()> {
        let damaged = || format!("{} holds an entry that no trigger of hubcap's wrote", self.table.name);
        let (Some(op), Some(time)) = (row[0].as_int(), row[1].as_int()) else { bail!(damaged()) };
        let entry = Entry::ALL.into_iter().find(|entry| *entry as i64 == op).with_context(damaged)?;
        let (keys, edits) = row[2..].split_at_mut(2 * self.key_width);
        let (key, previous) = keys.split_at_mut(self.key_width);
        let key = Key::take(key);
        match entry {
            Entry::Insert => found(Logged::Row(key, Trail::inserted(time))),
            Entry::Delete => found(Logged::Row(key, Trail::deleted(time))),
            Entry::Present => found(Logged::Row(key, Trail::present(time))),
            Entry::Revive => found(Logged::Row(key, Trail::revived(time))),
            Entry::Restate => found(Logged::Row(key, Trail::restated(time))),
            Entry::Repair => found(Logged::Row(key, Trail::repairing())),
            Entry::Gap => found(Logged::Gap),
            Entry::Update => found(Logged::Row(key, self.edits(edits, time))),
            Entry::Moved => found(Logged::Moved { from: Key::take(previous), to: key }),
            Entry::Rekey => {
                let from = Key::take(previous);
                found(Logged::Row(from.clone(), Trail::present(time)))?;
                found(Logged::Row(key.clone(), Trail::inserted(time)))?;
                found(Logged::Moved { from, to: key })
            }
        }
    }

    fn edits(&self, columns: &[Value], time: Millis) -> Trail {
        let (masks, counts) = columns.split_at(self.mask_words);
        let mut trail = Trail::default();
        for (word, mask) in masks.iter().enumerate() {
            let mut bits = mask.as_int().unwrap_or(0).cast_unsigned();
            while bits != 0 {
                if let Some(Some(field)) = self.bit_fields.get(word * MASK_BITS + bits.trailing_zeros() as usize) {
                    trail.edit(*field, time);
                }
                bits &= bits - 1;
            }
        }
        for (field, sides) in self.counters.iter().zip(counts.chunks_exact(2)).filter(|(_, sides)| sides[0] != sides[1])
        {
            trail.count(*field, counter::subtract(&sides[1], &sides[0]));
        }
        trail
    }
}

/// A counter's sides are logged without a size, so that nothing is rounded once the application adds decimals to it.
fn any_amount(counter: &Column) -> Column {
    match counter.kind {
        Kind::Int { .. } | Kind::Decimal(Some((..=35, _))) => {
            Column { kind: Kind::Decimal(None), native: "numeric".to_owned(), ..Column::default() }
        }
        _ => counter.clone(),
    }
}
