//! LEB128 numbers, and runs of them as zigzag differences.

use anyhow::{Context, Result, bail};

pub fn write(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number.to_le_bytes()[0] | 0x80);
        number >>= 7;
    }
    out.push(number.to_le_bytes()[0]);
}

pub fn write_signed(out: &mut Vec<u8>, number: i64) {
    write(out, ((number << 1) ^ (number >> 63)).cast_unsigned());
}

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn byte(&mut self) -> Result<u8> {
        self.0.split_off_first().copied().context("a blob ends early")
    }

    #[inline]
    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).context("a blob ends early")
    }

    #[inline]
    pub fn number(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        bail!("a number in a blob is too long")
    }

    #[inline]
    pub fn signed(&mut self) -> Result<i64> {
        let zigzag = self.number()?;
        Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }

    /// A length and that many bytes.
    pub fn sized(&mut self) -> Result<&'a [u8]> {
        let length = self.number()?.try_into()?;
        self.take(length)
    }
}

#[derive(Default)]
pub struct Deltas(i64);

impl Deltas {
    pub fn write(&mut self, out: &mut Vec<u8>, number: i64) {
        write_signed(out, number.wrapping_sub(self.0));
        self.0 = number;
    }

    #[inline]
    pub fn read(&mut self, from: &mut Reader<'_>) -> Result<i64> {
        self.0 = self.0.wrapping_add(from.signed()?);
        Ok(self.0)
    }
}
