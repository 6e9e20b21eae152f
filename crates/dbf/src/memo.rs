//! Memo files. A memo is never overwritten, so the records that point to the old one stay whole; PACK frees it.

use std::cell::{Cell, RefCell};

use anyhow::{Context, Result, ensure};

use crate::disk::{Disk, array, u16_at, u32_at};

const WINDOW: usize = 8192;
const END_MARK: u8 = 0x1a;
const DBASE_IV_MARK: [u8; 4] = [0xff, 0xff, 8, 0];
/// FoxPro's offsets have 31 bits.
pub const LARGEST_FILE: u64 = i32::MAX as u64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// A memo has its type and length first, and all numbers are big-endian.
    FoxPro,
    /// A memo runs up to an end mark.
    DbaseIii,
    DbaseIv,
}

pub struct Memos {
    pub disk: Disk,
    format: Format,
    block: u64,
    /// The bytes last read, and their offset. Memos mostly lie in the order of their records.
    window: RefCell<(u64, Vec<u8>)>,
    next_block: Cell<u64>,
    has_grown: Cell<bool>,
}

impl Memos {
    pub fn open(disk: Disk, format: Format) -> Result<Self> {
        let header = disk.read(0, 24)?;
        let (next, block) = match format {
            Format::FoxPro => (u32::from_be_bytes(array(&header, 0)), u16::from_be_bytes(array(&header, 6)).into()),
            Format::DbaseIv if u16_at(&header, 20) > 0 => (u32_at(&header, 0), u16_at(&header, 20) as u64),
            _ => (u32_at(&header, 0), 512),
        };
        ensure!(block > 0, "the header of {} is damaged; repair the table", disk.name);
        let next_block = Cell::new(disk.size()?.max(512).div_ceil(block).max(next.into()));
        Ok(Self { disk, format, block, window: RefCell::default(), next_block, has_grown: Cell::new(false) })
    }

    /// Adds up to `length` bytes from `offset` to `out`, and says how many there were.
    fn copy(&self, offset: u64, length: usize, out: &mut Vec<u8>) -> Result<usize> {
        let (start, bytes) = &mut *self.window.borrow_mut();
        if offset < *start || offset + length as u64 > *start + bytes.len() as u64 {
            *start = offset;
            self.disk.read_up_to(offset, length.max(WINDOW), bytes)?;
        }
        let rest = &bytes[usize::try_from(offset - *start)?..];
        out.extend_from_slice(&rest[..length.min(rest.len())]);
        Ok(length.min(rest.len()))
    }

    /// `pointer` is a memo field's cell.
    pub fn read(&self, pointer: &[u8]) -> Result<Vec<u8>> {
        let damaged = || format!("its memo is missing from {}, or is damaged", self.disk.name);
        let block = match (pointer.len(), str::from_utf8(pointer).map(|digits| digits.trim_matches([' ', '\0']))) {
            (_, Ok("")) if !pointer.contains(&0) || pointer.len() > 4 => 0,
            (4, _) => u32_at(pointer, 0),
            (_, digits) => digits.ok().and_then(|digits| digits.parse().ok()).with_context(damaged)?,
        };
        let (offset, mut bytes) = (u64::from(block) * self.block, Vec::new());
        if block == 0 {
            return Ok(bytes);
        }
        self.copy(offset, 8, &mut bytes)?;
        let length = match self.format {
            // Zeros are what a file has that is being copied.
            Format::FoxPro if bytes.len() == 8 && bytes != [0; 8] => u32::from_be_bytes(array(&bytes, 4)),
            Format::FoxPro => anyhow::bail!(damaged()),
            _ if bytes.len() == 8 && bytes.starts_with(&DBASE_IV_MARK) => u32_at(&bytes, 4).saturating_sub(8),
            _ => loop {
                let searched = bytes.len().saturating_sub(512);
                if let Some(end) = memchr::memchr(END_MARK, &bytes[searched..]) {
                    bytes.truncate(searched + end);
                    return Ok(bytes);
                }
                ensure!(self.copy(offset + bytes.len() as u64, 512, &mut bytes)? > 0, damaged());
            },
        };
        bytes.clear();
        ensure!(self.copy(offset + 8, length as usize, &mut bytes)? == length as usize, damaged());
        Ok(bytes)
    }

    pub fn check(&self, content: &[u8]) -> Result<()> {
        ensure!(
            self.format != Format::DbaseIii || !(content.contains(&END_MARK) || content.starts_with(&DBASE_IV_MARK)),
            "a dBase III memo cannot hold the character 0x1A"
        );
        let end = self.next_block.get() * self.block + content.len() as u64;
        ensure!(end + self.block < LARGEST_FILE, "{} would pass 2 GB; PACK the table", self.disk.name);
        Ok(())
    }

    /// Returns the cell for a field of `width` bytes.
    pub fn append(&self, content: &[u8], width: usize) -> Result<Vec<u8>> {
        if content.is_empty() {
            return Ok(Vec::new());
        }
        self.check(content)?;
        let (length, block) = (u32::try_from(content.len())?, self.next_block.get());
        let mut bytes = match self.format {
            Format::FoxPro => [&1_u32.to_be_bytes(), &length.to_be_bytes(), content].concat(),
            Format::DbaseIii => [content, &[END_MARK; 2]].concat(),
            // Some readers take the length to leave out its own header, and cut what they read at dBase's padding.
            Format::DbaseIv => [&DBASE_IV_MARK, &(length + 8).to_le_bytes(), content, &[0x1f]].concat(),
        };
        bytes.resize(bytes.len().next_multiple_of(self.block.try_into()?), 0);
        self.disk.write(block * self.block, &bytes)?;
        self.has_grown.set(true);
        self.next_block.set(block + bytes.len() as u64 / self.block);
        Ok(if width == 4 { u32::try_from(block)?.to_le_bytes().into() } else { format!("{block:>width$}").into() })
    }

    /// Comes before any record points to what was appended.
    pub fn sync(&self) -> Result<()> {
        if !self.has_grown.take() {
            return Ok(());
        }
        let next = u32::try_from(self.next_block.get())?;
        let bytes = if self.format == Format::FoxPro { next.to_be_bytes() } else { next.to_le_bytes() };
        self.disk.write(0, &bytes)?;
        self.disk.sync()
    }
}
