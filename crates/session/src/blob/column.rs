//! One column's values as three streams: a tag per value, the numbers, and the bytes.
//!
//! Prices and timestamps are stored as numbers wherever that gives back exactly the same float or text.

use anyhow::{Context, Result, bail};
use hubcap_model::Value;

use super::varint::{self, Deltas, Reader};

const NULL: u8 = 0;
const INT: u8 = 1;
const REAL: u8 = 2;
const DECIMAL: u8 = 3;
const TEXT: u8 = 4;
const BLOB: u8 = 5;
/// A float that is a whole number of hundredths.
const CENTS: u8 = 6;
/// Text of the form `9999-99-99 99:99:99`.
const TIMESTAMP: u8 = 7;

const TIMESTAMP_FORM: &[u8; 19] = b"0000-00-00 00:00:00";
/// Where each digit of a timestamp stands, and its base. Counting seconds and minutes in sixties makes evenly spaced
/// times differ evenly.
const TIMESTAMP_DIGITS: [(usize, u8); 14] = [
    (0, 10),
    (1, 10),
    (2, 10),
    (3, 10),
    (5, 2),
    (6, 10),
    (8, 4),
    (9, 10),
    (11, 3),
    (12, 10),
    (14, 6),
    (15, 10),
    (17, 6),
    (18, 10),
];

#[derive(Default)]
pub struct ColumnWriter {
    tags: Vec<u8>,
    numbers: Vec<i64>,
    bytes: Vec<u8>,
}

impl ColumnWriter {
    pub fn push(&mut self, value: &Value) {
        match value {
            Value::Null => self.tags.push(NULL),
            Value::Int(number) => self.number(INT, *number),
            Value::Real(number) => match to_cents(*number) {
                Some(cents) => self.number(CENTS, cents),
                None => {
                    self.tags.push(REAL);
                    self.bytes.extend(number.to_le_bytes());
                }
            },
            Value::Decimal(digits) => self.sized(DECIMAL, digits.as_bytes()),
            Value::Text(text) => match pack_timestamp(text) {
                Some(packed) => self.number(TIMESTAMP, packed),
                None => self.sized(TEXT, text),
            },
            Value::Blob(bytes) => self.sized(BLOB, bytes),
        }
    }

    fn number(&mut self, tag: u8, number: i64) {
        self.tags.push(tag);
        self.numbers.push(number);
    }

    fn sized(&mut self, tag: u8, bytes: &[u8]) {
        self.number(tag, (bytes.len() as u64).cast_signed());
        self.bytes.extend_from_slice(bytes);
    }

    /// The numbers' stream opens with 1 if they are differences, which pays where neighbours are close.
    pub fn finish(self) -> [Vec<u8>; 3] {
        let mut numbers = Vec::with_capacity(self.numbers.len() * 2);
        if !self.numbers.is_empty() {
            let bits = |number: i64| u64::from(64 - number.unsigned_abs().leading_zeros());
            let plain: u64 = self.numbers.iter().map(|number| bits(*number)).sum();
            let stepped: u64 = self.numbers.windows(2).map(|pair| bits(pair[1].wrapping_sub(pair[0])) + 2).sum();
            numbers.push(u8::from(stepped < plain));
            let mut deltas = Deltas::default();
            for number in self.numbers {
                if stepped < plain {
                    deltas.write(&mut numbers, number)
                } else {
                    varint::write_signed(&mut numbers, number)
                }
            }
        }
        [self.tags, numbers, self.bytes]
    }
}

pub struct ColumnReader<'a> {
    tags: Reader<'a>,
    numbers: Reader<'a>,
    deltas: Option<Deltas>,
    bytes: Reader<'a>,
}

impl<'a> ColumnReader<'a> {
    pub fn new(streams: &mut Reader<'a>) -> Result<Self> {
        let (tags, mut numbers, bytes) = (Reader(streams.sized()?), Reader(streams.sized()?), Reader(streams.sized()?));
        let deltas = (numbers.0.split_off_first() == Some(&1)).then(Deltas::default);
        Ok(Self { tags, numbers, deltas, bytes })
    }

    #[inline]
    pub fn next(&mut self) -> Result<Value> {
        Ok(match self.tags.byte()? {
            NULL => Value::Null,
            INT => Value::Int(self.number()?),
            REAL => Value::Real(f64::from_le_bytes(self.bytes.take(8)?.try_into()?)),
            DECIMAL => Value::decimal(str::from_utf8(self.sized()?)?).context("a blob holds a malformed decimal")?,
            TEXT => Value::Text(self.sized()?.into()),
            BLOB => Value::Blob(self.sized()?.into()),
            CENTS => Value::Real(from_cents(self.number()?)),
            TIMESTAMP => Value::Text(Box::new(unpack_timestamp(self.number()?))),
            tag => bail!("a blob holds a value of the unknown class {tag}"),
        })
    }

    pub fn next_int(&mut self) -> Result<i64> {
        self.next()?.as_int().context("a blob holds something else where a number belongs")
    }

    #[inline]
    fn number(&mut self) -> Result<i64> {
        match &mut self.deltas {
            Some(deltas) => deltas.read(&mut self.numbers),
            None => self.numbers.signed(),
        }
    }

    fn sized(&mut self) -> Result<&'a [u8]> {
        let length = self.number()?.try_into()?;
        self.bytes.take(length)
    }
}

#[expect(clippy::cast_possible_truncation, reason = "the result is kept only if it converts back to the same bits")]
fn to_cents(number: f64) -> Option<i64> {
    let cents = (number * 100.0 + 0.5_f64.copysign(number)) as i64;
    (from_cents(cents).to_bits() == number.to_bits()).then_some(cents)
}

fn from_cents(cents: i64) -> f64 {
    cents as f64 / 100.0
}

fn pack_timestamp(text: &[u8]) -> Option<i64> {
    if text.len() != TIMESTAMP_FORM.len() || [4, 7, 10, 13, 16].iter().any(|at| text[*at] != TIMESTAMP_FORM[*at]) {
        return None;
    }
    TIMESTAMP_DIGITS.iter().try_fold(0, |packed, (at, base)| {
        let digit = text[*at].wrapping_sub(b'0');
        (digit < *base).then(|| packed * i64::from(*base) + i64::from(digit))
    })
}

fn unpack_timestamp(packed: i64) -> [u8; 19] {
    let (mut text, mut rest) = (*TIMESTAMP_FORM, packed.cast_unsigned());
    for (at, base) in TIMESTAMP_DIGITS.into_iter().rev() {
        text[at] += (rest % u64::from(base)).to_le_bytes()[0];
        rest /= u64::from(base);
    }
    text
}
