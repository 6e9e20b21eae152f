//! The pages of a compact index.
//!
//! A branch lists the last entry of each child. A leaf packs each entry's record number, the count of bytes shared with
//! the key before it and the count of trailing pad bytes into a few bytes at its front, and the rest of the keys at its back.

use anyhow::{Context, Result, ensure};

use crate::disk::{array, u16_at};

pub const PAGE: usize = 512;
const BRANCH_HEADER: usize = 12;
const LEAF_HEADER: usize = 24;
const ROOT: u8 = 1;
const LEAF: u8 = 2;

/// A key, and its record's number. Entries are stored in this order, also in a descending tag.
pub type Entry = (Vec<u8>, u32);

#[derive(Clone, Copy)]
pub struct KeyShape {
    pub length: usize,
    pub pad: u8,
}

pub fn is_leaf(page: &[u8]) -> bool {
    page[0] & LEAF != 0
}

/// Each child's last key, and its offset.
pub fn children(page: &[u8], shape: KeyShape) -> Result<impl Iterator<Item = (&[u8], u32)>> {
    let size = shape.length + 8;
    let entries = page.get(BRANCH_HEADER..BRANCH_HEADER + u16_at(page, 2) * size).context("a page is overfull")?;
    Ok(entries
        .chunks_exact(size)
        .map(move |entry| (&entry[..shape.length], u32::from_be_bytes(array(entry, size - 4)))))
}

pub fn read_leaf(page: &[u8], shape: KeyShape, sink: &mut dyn FnMut(&[u8], u32) -> Result<()>) -> Result<()> {
    let [number_bits, shared_bits, pad_bits, size] = array(page, 20);
    let front = page.get(LEAF_HEADER..LEAF_HEADER + u16_at(page, 2) * usize::from(size));
    let is_sound = (1..=8).contains(&size) && number_bits <= 48 && shared_bits <= 8 && pad_bits <= 8;
    let (mut key, mut end) = (vec![shape.pad; shape.length], PAGE);
    for packed in front.filter(|_| is_sound).context("a page is damaged")?.chunks_exact(size.into()) {
        let packed = packed.iter().rev().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
        let bits = |from: u8, count: u8| packed.checked_shr(from.into()).unwrap_or(0) & ((1 << count) - 1);
        let counts_from = (size * 8).saturating_sub(shared_bits + pad_bits);
        let shared = usize::try_from(bits(counts_from, shared_bits))?;
        let kept = shape.length.saturating_sub(bits(counts_from + shared_bits, pad_bits).try_into()?);
        ensure!(shared <= kept && kept - shared <= end, "a page is damaged");
        end -= kept - shared;
        key[shared..kept].copy_from_slice(&page[end..end + kept - shared]);
        key[kept..].fill(shape.pad);
        sink(&key, bits(0, number_bits).try_into()?)?;
    }
    Ok(())
}

/// Fills in a page's place among its siblings. One that has none is the root.
pub fn link(page: &mut [u8], left: Option<u32>, right: Option<u32>) {
    page[0] |= if left.or(right).is_none() { ROOT } else { 0 };
    page[4..12].copy_from_slice(&[left, right].map(|offset| offset.unwrap_or(u32::MAX).to_le_bytes()).concat());
}

pub fn children_per_branch(shape: KeyShape) -> usize {
    (PAGE - BRANCH_HEADER) / (shape.length + 8)
}

pub fn branch(children: &[(Entry, u32)]) -> Result<Vec<u8>> {
    let mut page = vec![0; BRANCH_HEADER];
    page[2] = children.len().try_into()?;
    for ((key, number), offset) in children {
        page.extend([&key[..], &number.to_be_bytes(), &offset.to_be_bytes()].concat());
    }
    page.resize(PAGE, 0);
    Ok(page)
}

/// A leaf that is being filled.
pub struct Leaf {
    page: Vec<u8>,
    shape: KeyShape,
    count: u16,
    /// Where the keys begin.
    back: usize,
    /// The last entry, and its length without padding.
    pub last: Entry,
    last_kept: usize,
}

impl Leaf {
    /// Has room for record numbers up to `highest`.
    pub fn new(shape: KeyShape, highest: u32) -> Result<Self> {
        let count_bits = shape.length.ilog2() + 1;
        let size = (2 * count_bits + highest.max(1).ilog2() + 1).div_ceil(8).max(3);
        let number_bits = (size * 8 - 2 * count_bits).min(32);
        let mut page = vec![0; PAGE];
        page[0] = LEAF;
        page[14..18].copy_from_slice(&(u32::MAX >> (32 - number_bits)).to_le_bytes());
        let count_mask = (1 << count_bits) - 1;
        for (byte, value) in
            page[18..].iter_mut().zip([count_mask, count_mask, number_bits, count_bits, count_bits, size])
        {
            *byte = value.try_into()?;
        }
        Ok(Self { page, shape, count: 0, back: PAGE, last: Entry::default(), last_kept: 0 })
    }

    fn front(&self) -> usize {
        LEAF_HEADER + usize::from(self.count) * usize::from(self.page[23])
    }

    /// Says whether there was room.
    pub fn push(&mut self, key: &[u8], number: u32) -> bool {
        let kept = key.iter().rposition(|byte| *byte != self.shape.pad).map_or(0, |last| last + 1);
        let shared = key[..kept.min(self.last_kept)].iter().zip(&self.last.0).take_while(|(a, b)| a == b).count();
        let (front, count_bits, size) = (self.front(), usize::from(self.page[21]), usize::from(self.page[23]));
        if front + size + kept - shared > self.back {
            return false;
        }
        let counts = (((key.len() - kept) << count_bits | shared) as u64) << (size * 8 - 2 * count_bits);
        self.page[front..front + size].copy_from_slice(&(counts | u64::from(number)).to_le_bytes()[..size]);
        self.back -= kept - shared;
        self.page[self.back..self.back + kept - shared].copy_from_slice(&key[shared..kept]);
        key.clone_into(&mut self.last.0);
        (self.count, self.last.1, self.last_kept) = (self.count + 1, number, kept);
        true
    }

    pub fn into_page(mut self) -> Result<Vec<u8>> {
        let free = u16::try_from(self.back - self.front())?;
        self.page[2..4].copy_from_slice(&self.count.to_le_bytes());
        self.page[12..14].copy_from_slice(&free.to_le_bytes());
        Ok(self.page)
    }
}
