//! The start of a .dbf file.

use anyhow::{Result, bail, ensure};
use hubcap_model::Column;

use crate::disk::{Disk, array, u16_at, u32_at, up_to_nul};
use crate::{CodePage, Field, FieldType};

const DESCRIPTOR: usize = 32;
const BACKLINK: usize = 263;
const NULLABLE: u8 = 2;
const BINARY: u8 = 4;
const AUTO_INCREMENT: u8 = 12;

pub struct Header {
    pub version: u8,
    pub count: u32,
    pub length: u64,
    pub record_length: usize,
    pub has_index: bool,
    pub page: CodePage,
    /// What the page was chosen by, unless the user has named it.
    pub mark: Option<u8>,
    pub fields: Vec<Field>,
    /// The path of its database container.
    pub backlink: Option<String>,
}

impl Header {
    pub fn is_visual(&self) -> bool {
        (0x30..=0x32).contains(&self.version)
    }

    /// `page` goes before the header's own.
    pub fn read(disk: &Disk, page: Option<CodePage>) -> Result<Self> {
        let start = disk.read(0, DESCRIPTOR)?;
        ensure!(
            matches!(start[0], 0x03 | 0x30..=0x32 | 0x43 | 0x63 | 0x83 | 0x8b | 0xcb | 0xf5 | 0xfb),
            "{} is not a table of dBase III or IV or of FoxPro (its version is {:#04x}); convert it to one",
            disk.name,
            start[0]
        );
        ensure!(start[15] != 1, "{} is encrypted; decrypt it in dBase", disk.name);
        let bytes = disk.read(0, u16_at(&start, 8).max(DESCRIPTOR))?;
        let mut header = Self {
            version: start[0],
            count: u32_at(&start, 4),
            length: bytes.len() as u64,
            record_length: u16_at(&start, 10),
            has_index: start[28] & 1 == 1,
            page: page.unwrap_or(CodePage::marked(start[29])),
            mark: page.is_none().then_some(start[29]),
            fields: Vec::new(),
            backlink: None,
        };
        let descriptors =
            bytes[DESCRIPTOR..].chunks_exact(DESCRIPTOR).take_while(|bytes| !matches!(bytes[0], 0x0d | 0));
        let end = DESCRIPTOR * (descriptors.clone().count() + 1);
        let used = header.read_fields(descriptors)?;
        // Some libraries leave the deletion mark out of the length that they state.
        let is_as_long = bytes.len() > end && (!header.is_visual() || [1, 1 + BACKLINK].contains(&(bytes.len() - end)));
        ensure!(
            is_as_long && used <= header.record_length + 1,
            "the header of {} is damaged; repair the table",
            disk.name
        );
        header.record_length = header.record_length.max(used);
        let backlink = up_to_nul(bytes.get(end + 1..).filter(|_| header.is_visual()).unwrap_or_default());
        header.backlink = (!backlink.is_empty()).then(|| header.page.decode(backlink)).transpose()?.map(String::from);
        Ok(header)
    }

    /// Returns the length of a record.
    fn read_fields<'a>(&mut self, descriptors: impl Iterator<Item = &'a [u8]>) -> Result<usize> {
        let (mut offset, mut bits, mut flag_bytes) = (1, 0.., None);
        for (nth, bytes) in descriptors.enumerate() {
            let (letter, flags) = (bytes[11].to_ascii_uppercase(), if self.is_visual() { bytes[18] } else { 0 });
            // Clipper keeps the high byte of a long text's length where a number has its decimals.
            let length = if letter == b'C' && !self.is_visual() { u16_at(bytes, 16) } else { bytes[16].into() };
            let start = offset;
            offset += length;
            let field_type = match (letter, length) {
                (b'0', _) => {
                    flag_bytes = Some(start..offset);
                    continue;
                }
                (b'C', _) => FieldType::Character,
                (b'V' | b'Q', 1..) if self.is_visual() => FieldType::Varchar,
                (b'N' | b'F', _) => FieldType::Numeric,
                (b'I', 4) => FieldType::Integer,
                (b'B', 8) => FieldType::Double,
                (b'Y', 8) => FieldType::Currency,
                (b'D', 8) => FieldType::Date,
                (b'T', 8) => FieldType::DateTime,
                (b'L', 1) => FieldType::Logical,
                (b'M' | b'W', 4 | 10) => FieldType::Memo,
                _ => FieldType::General,
            };
            let mut name = self.page.decode(up_to_nul(&bytes[..11]))?.trim().to_lowercase();
            if name.is_empty() || self.fields.iter().any(|field| field.name() == name) {
                name = format!("{name}_{}", nth + 1);
            }
            let native = match field_type {
                FieldType::Numeric => format!("{}({length},{})", char::from(letter), bytes[17]),
                FieldType::Character | FieldType::Varchar => format!("{}({length})", char::from(letter)),
                _ => char::from(letter).to_string(),
            };
            let is_counted = field_type == FieldType::Integer && flags & AUTO_INCREMENT == AUTO_INCREMENT;
            self.fields.push(Field {
                column: Column { name, native, ..Column::default() },
                field_type,
                offset: start,
                length,
                decimals: bytes[17],
                is_binary: matches!(letter, b'Q' | b'W') || (matches!(letter, b'C' | b'M') && flags & BINARY != 0),
                short_bit: (field_type == FieldType::Varchar).then(|| bits.next()).flatten(),
                null_bit: (flags & NULLABLE != 0).then(|| bits.next()).flatten(),
                counter: is_counted
                    .then(|| ((DESCRIPTOR * (nth + 1) + 19) as u64, i32::from_le_bytes(array(bytes, 19)))),
            });
        }
        if flag_bytes.as_ref().is_some_and(|bytes| bytes.len() * 8 < bits.start) {
            bail!("its _NullFlags field is too short for its fields; repair the table");
        }
        for field in &mut self.fields {
            for bit in [&mut field.null_bit, &mut field.short_bit] {
                *bit = bit.zip(flag_bytes.as_ref()).map(|(bit, bytes)| bytes.start * 8 + bit);
            }
            field.describe();
        }
        Ok(offset)
    }
}
