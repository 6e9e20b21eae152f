//! A blob: one table's changes, sorted by key and laid out column by column. docs/format.md gives the bytes.

mod column;
mod varint;

use anyhow::{Context, Result, ensure};
use hubcap_model::{Key, Origin, SessionId, Value};

use crate::{Cell, Change, Layout, Op, codec};
use column::{ColumnReader, ColumnWriter};
use varint::{Deltas, Reader};

pub const MAX_ROWS: usize = 8192;

/// A blob is closed once its changes reach this weight.
pub const TARGET_WEIGHT: usize = 4 << 20;

const MAX_CELLS: usize = TARGET_WEIGHT / 16;

const OP_BITS: u8 = 0x0f;
const HAS_OLD_KEY: u8 = 0x10;
const HAS_BIRTH: u8 = 0x20;
const IS_DANGLING: u8 = 0x40;
const REPAIRS: u8 = 0x80;

const HAS_CELL: u8 = 1;
const HAS_OWN_TIME: u8 = 2;
const HAS_DIFFERENCE: u8 = 4;

/// Streams below this size share a zstd frame with their neighbours.
const OWN_FRAME_BYTES: usize = 1024;

/// Takes changes in key order.
pub struct Writer {
    flags: Vec<u8>,
    times: Vec<u8>,
    clock: Deltas,
    keys: Vec<ColumnWriter>,
    extras: ColumnWriter,
    /// Each field's marks, as far as its last cell, and its values.
    fields: Vec<(Vec<u8>, ColumnWriter)>,
}

impl Writer {
    pub fn new(layout: &Layout) -> Self {
        Self {
            flags: Vec::new(),
            times: Vec::new(),
            clock: Deltas::default(),
            keys: layout.key.iter().map(|_| ColumnWriter::default()).collect(),
            extras: ColumnWriter::default(),
            fields: layout.fields.iter().map(|_| Default::default()).collect(),
        }
    }

    pub fn push(&mut self, change: &Change) {
        let (row, extras) = (self.flags.len(), &mut self.extras);
        let bit = |is_set: bool, bit: u8| if is_set { bit } else { 0 };
        self.flags.push(
            change.op as u8
                | bit(change.old_key.is_some(), HAS_OLD_KEY)
                | bit(change.birth.is_some(), HAS_BIRTH)
                | bit(change.dangling, IS_DANGLING)
                | bit(change.repairs, REPAIRS),
        );
        self.clock.write(&mut self.times, change.time);
        self.keys.iter_mut().zip(change.key.iter()).for_each(|(column, value)| column.push(value));
        change.old_key.iter().flat_map(|key| key.iter()).for_each(|value| extras.push(value));
        if let Some(birth) = &change.birth {
            extras.push(&birth.origin.into());
            extras.push(&birth.number.into());
        }
        for cell in &change.cells {
            let (marks, values) = &mut self.fields[cell.field];
            marks.resize(row, 0);
            marks.push(
                HAS_CELL | bit(cell.time != change.time, HAS_OWN_TIME) | bit(cell.difference.is_some(), HAS_DIFFERENCE),
            );
            values.push(&cell.value);
            if cell.time != change.time {
                extras.push(&Value::Int(cell.time.wrapping_sub(change.time)));
            }
            cell.difference.iter().for_each(|difference| extras.push(difference));
        }
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        let rows = self.flags.len();
        let mut streams = vec![self.flags, self.times];
        self.keys.into_iter().chain([self.extras]).for_each(|column| streams.extend(column.finish()));
        for (mut marks, values) in self.fields {
            // A field that no row changes costs nothing but its empty streams.
            marks.resize(if marks.is_empty() { 0 } else { rows }, 0);
            streams.push(marks);
            streams.extend(values.finish());
        }
        compress(streams)
    }
}

fn compress(streams: Vec<Vec<u8>>) -> Result<Vec<u8>> {
    let mut frames = vec![Vec::new()];
    for stream in streams {
        let shared = frames.last_mut().expect("starts with one");
        varint::write(shared, stream.len() as u64);
        if stream.len() < OWN_FRAME_BYTES {
            shared.extend(stream);
        } else {
            frames.extend([stream, Vec::new()]);
        }
    }
    codec::compress(frames.iter().map(Vec::as_slice))
}

/// `places` gives each of the layout's fields its position at this node. Cells without one are left out.
pub fn decode(layout: &Layout, places: &[Option<usize>], blob: &[u8]) -> Result<Vec<Change>> {
    let bytes = codec::decompress(blob)?;
    let mut streams = Reader(&bytes);
    let flags = streams.sized()?;
    ensure!(flags.len() <= MAX_ROWS, "a blob has more than {MAX_ROWS} rows");
    let (mut times, mut clock) = (Reader(streams.sized()?), Deltas::default());
    let mut keys = layout.key.iter().map(|_| ColumnReader::new(&mut streams)).collect::<Result<Vec<_>>>()?;
    let mut extras = ColumnReader::new(&mut streams)?;
    let mut fields = Vec::new();
    for place in places {
        let (marks, values) = (streams.sized()?, ColumnReader::new(&mut streams)?);
        if !marks.is_empty() {
            ensure!(marks.len() == flags.len(), "a column has the wrong number of rows");
            fields.push((*place, marks, values));
        }
    }
    // A writer closes a blob at its target weight, so only the last row can go beyond that.
    let cells = fields.iter().flat_map(|(_, marks, _)| *marks).filter(|mark| **mark != 0).count()
        + flags.len() * layout.key.len();
    ensure!(cells <= MAX_CELLS, "a blob has more than {MAX_CELLS} values");
    let is_reordered = !places.iter().flatten().is_sorted();

    let mut changes = Vec::with_capacity(flags.len());
    for (row, flags) in flags.iter().enumerate() {
        let op = *Op::ALL.get(usize::from(flags & OP_BITS)).context("a row has an unknown operation")?;
        let key = keys.iter_mut().map(ColumnReader::next).collect::<Result<Key>>()?;
        ensure!(changes.last().is_none_or(|last: &Change| last.key < key), "a blob's keys are out of order");
        let mut change = Change::new(key, op, clock.read(&mut times)?);
        change.dangling = flags & IS_DANGLING != 0;
        change.repairs = flags & REPAIRS != 0;
        if flags & HAS_OLD_KEY != 0 {
            change.old_key = Some(Box::new(layout.key.iter().map(|_| extras.next()).collect::<Result<_>>()?));
        }
        if flags & HAS_BIRTH != 0 {
            let (origin, number) = (Origin(extras.next_int()?), extras.next_int()?.try_into()?);
            change.birth = Some(Box::new(SessionId { origin, number }));
        }
        change.cells.reserve_exact(fields.iter().filter(|(_, marks, _)| marks[row] != 0).count());
        for (place, marks, values) in fields.iter_mut().filter(|(_, marks, _)| marks[row] != 0) {
            let value = values.next()?;
            let later = if marks[row] & HAS_OWN_TIME == 0 { 0 } else { extras.next_int()? };
            let difference = if marks[row] & HAS_DIFFERENCE == 0 { None } else { Some(Box::new(extras.next()?)) };
            if let Some(field) = *place {
                change.cells.push(Cell { field, time: change.time.wrapping_add(later), value, difference });
            }
        }
        if is_reordered {
            change.cells.sort_by_key(|cell| cell.field);
        }
        changes.push(change);
    }
    Ok(changes)
}
