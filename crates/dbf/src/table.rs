//! An open table with its memos. Records are numbered from 1.

use std::borrow::Cow;
use std::hash::Hash;

use anyhow::{Context, Result, ensure};
use chrono::Datelike;
use hubcap_model::Value;
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use crate::disk::Disk;
use crate::header::Header;
use crate::memo::{Format, LARGEST_FILE, Memos};
use crate::{CodePage, Description, Field, FieldType, Folder};

/// FoxPro locks bytes that no table reaches: downwards from the top if it has a structural index, else upwards from
/// the lower bound. Each range covers the locks of the header, of every record and of the whole file.
pub(crate) const TOP_LOCK: usize = 0x7fff_fffe;
const LOCKS_WITH_INDEX: usize = 0x77ff_ffff;
const LOCKS_WITHOUT_INDEX: usize = 0x4000_0000;

const DELETED: u8 = b'*';
const END_MARK: u8 = 0x1a;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Without a lock, so what is read may be half written.
    Look,
    Read,
    Write,
}

pub struct Table {
    pub(crate) name: String,
    pub(crate) access: Access,
    disk: Disk,
    pub(crate) header: Header,
    memos: Option<Memos>,
    pub description: Option<Description>,
}

impl Table {
    pub(crate) fn open(folder: &Folder<'_>, name: &str, extension: &str, access: Access) -> Result<Self> {
        let find = |extension: &str| folder.find(name, extension);
        let missing = |extension: &str| format!("{name}.{extension} is missing; bring it back");
        let mut disk = Disk::open(find(extension)?.with_context(|| missing(extension))?, access == Access::Write)?;
        if access != Access::Look {
            let lowest = if disk.read(28, 1)?[0] & 1 == 1 { LOCKS_WITH_INDEX } else { LOCKS_WITHOUT_INDEX };
            disk.lock(lowest..=TOP_LOCK, access == Access::Write)?;
        }
        let header = Header::read(&disk, folder.page)?;
        let (extension, format) = match header.version {
            _ if extension != "dbf" => ("dct", Format::FoxPro),
            0x83 => ("dbt", Format::DbaseIii),
            0x8b | 0xcb => ("dbt", Format::DbaseIv),
            _ => ("fpt", Format::FoxPro),
        };
        let open_memos = || {
            let path = find(extension)?.with_context(|| missing(extension))?;
            Memos::open(Disk::open(path, access == Access::Write)?, format)
        };
        let has_memos = header.fields.iter().any(|field| field.field_type == FieldType::Memo);
        let memos = has_memos.then(open_memos).transpose()?;
        Ok(Self { name: name.to_owned(), access, disk, header, memos, description: None })
    }

    pub fn is_free(&self) -> bool {
        self.header.backlink.is_none()
    }

    pub(crate) fn backlink(&self) -> Option<&str> {
        self.header.backlink.as_deref()
    }

    pub(crate) fn take_description(&mut self, description: Description) -> Result<()> {
        let fields = &mut self.header.fields;
        ensure!(
            description.long_names.len() == fields.len(),
            "its container lists other fields than it has; run VALIDATE DATABASE"
        );
        fields.iter_mut().zip(&description.long_names).for_each(|(field, name)| field.column.name.clone_from(name));
        self.description = Some(description);
        Ok(())
    }

    pub fn fields(&self) -> &[Field] {
        &self.header.fields
    }

    pub fn field_named(&self, name: &str) -> Option<usize> {
        let name = name.trim().to_lowercase();
        self.fields().iter().position(|field| field.name() == name)
    }

    pub fn page(&self) -> CodePage {
        self.header.page
    }

    pub fn count(&self) -> u32 {
        self.header.count
    }

    /// Changes with the code page, and with the fields' names, types and places.
    pub fn signature(&self) -> u64 {
        let mut hasher = Xxh3::new();
        hasher.update(self.header.mark.as_slice());
        for Field { column, offset, length, is_binary, null_bit, short_bit, counter, .. } in self.fields() {
            hasher.update(
                format!(
                    "{} {} {offset} {length} {is_binary} {null_bit:?} {short_bit:?} {};",
                    column.name,
                    column.native,
                    counter.is_some()
                )
                .as_bytes(),
            );
        }
        hasher.digest()
    }

    /// Of every byte of the table and its memos.
    pub fn digest(&self) -> Result<u64> {
        let mut hasher = Xxh3::new();
        self.signature().hash(&mut hasher);
        [&self.disk]
            .into_iter()
            .chain(self.memos.as_ref().map(|memos| &memos.disk))
            .try_for_each(|disk| disk.hash_into(&mut hasher))?;
        Ok(hasher.digest())
    }

    /// FoxPro may rewrite a memo in place, so memos count too. One that cannot be read counts as changed.
    pub fn hash(&self, record: &[u8], seed: u64) -> u64 {
        let memos = self.fields().iter().enumerate().filter(|(_, field)| field.field_type == FieldType::Memo);
        memos.fold(xxh3_64_with_seed(record, seed), |hash, (at, _)| match self.content(record, at) {
            Ok(content) => xxh3_64_with_seed(&content.unwrap_or_default(), hash),
            Err(_) => !hash,
        })
    }

    fn offset(&self, number: u32) -> u64 {
        self.header.length + u64::from(number - 1) * self.header.record_length as u64
    }

    /// What follows the last record, up to a record's length.
    pub fn tail(&self) -> Result<Vec<u8>> {
        let mut tail = Vec::new();
        self.disk.read_up_to(self.offset(self.count().saturating_add(1)), self.header.record_length, &mut tail)?;
        Ok(tail)
    }

    /// Whether the file has records that its header does not count, as when a copy is under way.
    pub fn has_uncounted_records(&self) -> Result<bool> {
        self.tail().map(|tail| tail.len() >= self.header.record_length.max(2) && tail[0] != END_MARK)
    }

    /// Fails if the file is short of its count, or its records are not where the header says.
    pub fn check_whole(&self) -> Result<()> {
        let mut is_aligned = self.has_uncounted_records()? || matches!(self.tail()?[..], [] | [END_MARK | 0, ..]);
        if self.count() > 0 {
            let ends = [self.record(self.count())?, self.record(1)?];
            is_aligned &= ends.iter().any(|record| Self::has_mark(record));
        }
        ensure!(
            is_aligned,
            "the records of {} are not where its header says; if it is not being written, repair it",
            self.disk.name
        );
        Ok(())
    }

    /// Whether the record begins as one does.
    pub fn has_mark(record: &[u8]) -> bool {
        matches!(record[0], b' ' | DELETED | 0)
    }

    /// Deleted records too.
    pub fn for_each(&self, mut sink: impl FnMut(u32, &[u8]) -> Result<()>) -> Result<()> {
        let length = self.header.record_length;

        let at_once = (1 << 20) / length;
        for first in (1..=self.count()).step_by(at_once) {
            let bytes =
                self.disk.read(self.offset(first), at_once.min((self.count() - first + 1) as usize) * length)?;
            bytes.chunks_exact(length).zip(first..).try_for_each(|(record, number)| sink(number, record))?;
        }
        Ok(())
    }

    pub fn record(&self, number: u32) -> Result<Vec<u8>> {
        self.disk.read(self.offset(number), self.header.record_length)
    }

    pub fn is_deleted(record: &[u8]) -> bool {
        record[0] == DELETED
    }

    pub fn set_deleted(record: &mut [u8], is_deleted: bool) {
        record[0] = if is_deleted { DELETED } else { b' ' };
    }

    pub fn blank_record(&self) -> Vec<u8> {
        let mut record = vec![0; self.header.record_length];
        Self::set_deleted(&mut record, false);
        self.fields().iter().for_each(|field| field.set_cell(&mut record, Some(&[])));
        record
    }

    pub(crate) fn content<'a>(&self, record: &'a [u8], field: usize) -> Result<Option<Cow<'a, [u8]>>> {
        let field = &self.fields()[field];
        Ok(match (field.cell(record), &self.memos) {
            (Some(pointer), Some(memos)) if field.field_type == FieldType::Memo => Some(memos.read(pointer)?.into()),
            (cell, _) => cell.map(Cow::Borrowed),
        })
    }

    pub fn value(&self, record: &[u8], at: usize) -> Result<Value> {
        let field = &self.fields()[at];
        let value = self.content(record, at).and_then(|bytes| field.decode(bytes.as_deref(), self.page()));
        value.with_context(|| format!("field {}", field.name()))
    }

    /// Puts `value` into `record`. In a `trial` a memo is only checked; otherwise it is appended to its file.
    pub fn set_value(&self, record: &mut [u8], at: usize, value: &Value, trial: bool) -> Result<()> {
        let field = &self.fields()[at];
        let cell = match (field.encode(value, self.page())?, &self.memos) {
            (Some(content), Some(memos)) if field.field_type == FieldType::Memo && trial => {
                return memos.check(&content);
            }
            (Some(content), Some(memos)) if field.field_type == FieldType::Memo => {
                Some(memos.append(&content, field.length)?)
            }
            (cell, _) => cell,
        };
        field.set_cell(record, cell.as_deref());
        Ok(())
    }

    /// Fails if the table has no room for so many more records.
    pub fn check_room(&self, more: u32) -> Result<()> {
        let end = self.offset(self.count().saturating_add(more).saturating_add(1));
        ensure!(end < LARGEST_FILE, "{} would pass 2 GB; PACK it, or split it", self.disk.name);
        Ok(())
    }

    pub fn sync_memos(&self) -> Result<()> {
        self.memos.as_ref().map_or(Ok(()), Memos::sync)
    }

    /// A record beyond the count is not in the table until [`Table::finish`].
    pub fn write_record(&self, number: u32, record: &[u8]) -> Result<()> {
        self.disk.write(self.offset(number), record)
    }

    /// Ends the table after `count` records, and dates it.
    pub fn finish(&mut self, count: u32) -> Result<()> {
        let (end, today) = (self.offset(count + 1), chrono::Local::now());
        self.disk.write(end, &[END_MARK])?;
        self.disk.cut(end + 1)?;
        if count > self.count() {
            self.disk.sync()?;
        }
        let year = if self.header.is_visual() { today.year() % 100 } else { today.year() - 1900 };
        let date = [u8::try_from(year)?, today.month().try_into()?, today.day().try_into()?];
        self.disk.write(1, &[&date[..], &count.to_le_bytes()].concat())?;
        self.header.count = count;
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        self.disk.sync()
    }

    pub fn set_next_number(&self, field: usize, next: i32) -> Result<()> {
        let (offset, _) = self.fields()[field].counter.context("the field is not auto-incremented")?;
        self.disk.write(offset, &next.to_le_bytes())?;
        self.disk.sync()
    }
}
