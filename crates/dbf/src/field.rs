//! A field's place in a record. Its *cell* is the bytes that it has there, or `None` for NULL.

use hubcap_model::{Column, ColumnDefault, Kind, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FieldType {
    Character,
    Varchar,
    /// Numeric and Float, which are both digits.
    Numeric,
    Integer,
    Double,
    Currency,
    Date,
    DateTime,
    Logical,
    Memo,
    /// OLE objects, pictures, and types that hubcap does not know. They are never read or written.
    General,
}

#[derive(Clone, Debug)]
pub struct Field {
    /// Its name, and the values that it holds.
    pub column: Column,
    pub field_type: FieldType,
    pub(crate) offset: usize,
    pub(crate) length: usize,
    pub(crate) decimals: u8,
    pub(crate) is_binary: bool,
    /// Counted from the start of the record. The second says that a varchar's last byte is its length.
    pub(crate) null_bit: Option<usize>,
    pub(crate) short_bit: Option<usize>,
    /// If it is auto-incremented: where the header has its next value, and that.
    pub(crate) counter: Option<(u64, i32)>,
}

fn bit(record: &[u8], at: Option<usize>) -> bool {
    at.is_some_and(|at| record[at / 8] >> (at % 8) & 1 == 1)
}

fn set_bit(record: &mut [u8], at: Option<usize>, is_set: bool) {
    if let Some(at) = at {
        record[at / 8] = record[at / 8] & !(1 << (at % 8)) | u8::from(is_set) << (at % 8);
    }
}

impl Field {
    pub fn name(&self) -> &str {
        &self.column.name
    }

    /// Whether its value is in the record itself, as a key's must be.
    pub fn is_inline(&self) -> bool {
        !matches!(self.field_type, FieldType::Memo | FieldType::General)
    }

    pub fn next_number(&self) -> Option<i32> {
        self.counter.map(|(_, next)| next)
    }

    /// Fills in `column`, once the flags are known.
    pub(crate) fn describe(&mut self) {
        use FieldType::*;
        let (width, decimals) = (u16::try_from(self.length).unwrap_or(u16::MAX), self.decimals);
        let kind = match self.field_type {
            Character | Varchar | Memo | General if self.is_binary => Kind::BLOB,
            Character | Varchar => Kind::Text { max_chars: Some(width.into()), padded: false },
            Memo | General => Kind::TEXT,
            Numeric if decimals == 0 && width <= 18 => Kind::BIGINT,
            // FoxPro gives up decimals for a number that needs the whole width.
            Numeric => Kind::Decimal(Some((width + u16::from(decimals), decimals.into()))),
            Integer => Kind::Int { bits: 32, unsigned: false },
            Double => Kind::Float { single: false },
            Currency => Kind::Decimal(Some((19, 4))),
            Date => Kind::Date,
            DateTime => Kind::Timestamp(3),
            Logical => Kind::Bool,
        };
        let blank = match self.field_type {
            // These read as NULL when they are blank.
            Numeric | Date | DateTime | Logical => None,
            Integer | Double | Currency => Some(Value::Int(0)),
            _ if self.is_binary => Some(Vec::new().into()),
            _ => Some("".into()),
        };
        let blank = blank.filter(|_| self.null_bit.is_none());
        (self.column.kind, self.column.nullable) = (kind, blank.is_none());
        self.column.default = blank.filter(|_| self.counter.is_none()).map(ColumnDefault::Literal);
    }

    pub fn cell<'a>(&self, record: &'a [u8]) -> Option<&'a [u8]> {
        let bytes = self.bytes(record);
        let length =
            bytes.last().filter(|_| bit(record, self.short_bit)).map_or(bytes.len(), |length| (*length).into());
        (!bit(record, self.null_bit)).then(|| &bytes[..length.min(bytes.len())])
    }

    pub(crate) fn bytes<'a>(&self, record: &'a [u8]) -> &'a [u8] {
        &record[self.offset..self.offset + self.length]
    }

    /// A cell that is shorter than the field is filled up with blanks.
    pub fn set_cell(&self, record: &mut [u8], cell: Option<&[u8]>) {
        use FieldType::*;
        let is_digital = matches!(self.field_type, Integer | Double | Currency | DateTime)
            || (matches!(self.field_type, Memo | General) && self.length == 4);
        let (content, bytes) = (cell.unwrap_or_default(), &mut record[self.offset..self.offset + self.length]);
        bytes.fill(if is_digital { 0 } else { b' ' });
        bytes[..content.len()].copy_from_slice(content);
        let is_short = self.short_bit.is_some() && content.len() < self.length;
        if let (true, Ok(length)) = (is_short, content.len().try_into()) {
            bytes[self.length - 1] = length;
        }
        set_bit(record, self.short_bit, is_short);
        set_bit(record, self.null_bit, cell.is_none());
    }
}
