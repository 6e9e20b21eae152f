//! Which log entries a session carried. A restored or copied database still has some of them, and must not send them
//! again.
//!
//! For each table and millisecond there are 32 bits, of which each entry sets three. Another entry can pass for one that
//! was carried only if it was made in the same millisecond.

use std::collections::HashMap;

use anyhow::Result;
use hubcap_model::Millis;

use crate::codec;

/// `entry` is whatever tells it from others of its millisecond.
fn bits(entry: &[u8]) -> u32 {
    let hash = crc32fast::hash(entry);
    [0, 11, 22].into_iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 31))
}

#[derive(Default)]
pub struct ReceiptWriter {
    bytes: Vec<u8>,
    written_until: Millis,
    open: Option<(u32, Millis, u32)>,
}

impl ReceiptWriter {
    pub fn push(&mut self, table: u32, time: Millis, entry: &[u8]) {
        if self.open.is_some_and(|open| (open.0, open.1) != (table, time)) {
            self.close();
        }
        self.open.get_or_insert((table, time, 0)).2 |= bits(entry);
    }

    fn close(&mut self) {
        if let Some((table, time, bits)) = self.open.take() {
            self.bytes.extend(codec::to_bytes(&(table, time.wrapping_sub(self.written_until), bits.to_le_bytes())));
            self.written_until = time;
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.close();
        self.bytes
    }
}

#[derive(Default)]
pub struct Receipts(HashMap<(u32, Millis), u32>);

impl Receipts {
    pub fn decode(mut bytes: &[u8]) -> Result<Self> {
        let (mut receipts, mut time) = (Self::default(), Millis::default());
        while !bytes.is_empty() {
            let (table, later, bits): (u32, Millis, [u8; 4]) = codec::read_from(&mut bytes)?;
            time = time.wrapping_add(later);
            *receipts.0.entry((table, time)).or_default() |= u32::from_le_bytes(bits);
        }
        Ok(receipts)
    }

    pub fn cover(&self, table: u32, time: Millis, entry: &[u8]) -> bool {
        self.0.get(&(table, time)).is_some_and(|set| set & bits(entry) == bits(entry))
    }
}
