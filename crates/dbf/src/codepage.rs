//! Text in a table's code page. What does not convert exactly is an error.

use std::borrow::Cow;

use anyhow::{Context, Result, bail};
use encoding_rs::Encoding;
use yore::code_pages as dos;

#[derive(Clone, Copy)]
pub enum CodePage {
    /// Only ASCII can be read.
    Unknown,
    Standard(&'static Encoding),
    Dos(&'static dyn yore::CodePage),
    /// Code page 437 with Polish letters.
    Mazovia,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "its header names no code page that hubcap knows, and it has text beyond ASCII; name one, as in --encoding cp1252"
)]
pub struct UnknownCodePage;

const POLISH_BYTES: &[u8] = b"\x86\x8d\x8f\x90\x91\x92\x95\x98\x9c\x9e\xa0\xa1\xa3\xa4\xa5\xa6\xa7";
const POLISH_LETTERS: &str = "ąćĄĘęłĆŚŁśŹŻÓńŃźż";

impl CodePage {
    /// By the header's language driver.
    pub(crate) fn marked(mark: u8) -> Self {
        let number = match mark {
            0x01 | 0x09 | 0x0b | 0x0d | 0x0f | 0x11 | 0x15 | 0x18 | 0x19 | 0x1b => 437,
            0x02 | 0x0a | 0x0e | 0x10 | 0x12 | 0x14 | 0x16 | 0x1a | 0x1d | 0x25 | 0x37 => 850,
            0x03 | 0x57..=0x59 => 1252,
            0x04 => 10000,
            0x08 | 0x17 | 0x66 => 865,
            0x13 | 0x7b => 932,
            0x1c => 863,
            0x1f | 0x22 | 0x23 | 0x40 | 0x64 => 852,
            0x24 => 860,
            0x26 | 0x65 => 866,
            0x4d | 0x7a => 936,
            0x4e | 0x79 => 949,
            0x4f | 0x78 => 950,
            0x50 | 0x7c => 874,
            0x67 => 861,
            0x69 => 620,
            0x6a => 737,
            0x6b => 857,
            0x7d => 1255,
            0x7e => 1256,
            0x96 => 10007,
            0xc8 => 1250,
            0xc9 => 1251,
            0xca => 1254,
            0xcb => 1253,
            0xcc => 1257,
            _ => 0,
        };
        Self::numbered(number).unwrap_or(Self::Unknown)
    }

    pub fn named(typed: &str) -> Result<Self> {
        let name = typed.trim().to_lowercase().replace(['-', '_', ' '], "");
        let digits = ["cp", "windows", "win", "dos", "ibm", ""].iter().find_map(|prefix| name.strip_prefix(prefix));
        let number = match name.as_str() {
            "utf8" => Some(65001),
            "mazovia" => Some(620),
            _ => digits.and_then(|digits| digits.parse().ok()),
        };
        number
            .and_then(Self::numbered)
            .with_context(|| format!("there is no code page {typed}; name one like cp1252, cp866 or utf-8"))
    }

    fn numbered(number: u32) -> Option<Self> {
        Some(match number {
            437 => Self::Dos(&dos::CP437),
            620 => Self::Mazovia,
            737 => Self::Dos(&dos::CP737),
            850 => Self::Dos(&dos::CP850),
            852 => Self::Dos(&dos::CP852),
            855 => Self::Dos(&dos::CP855),
            857 => Self::Dos(&dos::CP857),
            860 => Self::Dos(&dos::CP860),
            861 => Self::Dos(&dos::CP861),
            862 => Self::Dos(&dos::CP862),
            863 => Self::Dos(&dos::CP863),
            865 => Self::Dos(&dos::CP865),
            866 => Self::Dos(&dos::CP866),
            932 => Self::Standard(encoding_rs::SHIFT_JIS),
            936 => Self::Standard(encoding_rs::GBK),
            949 => Self::Standard(encoding_rs::EUC_KR),
            950 => Self::Standard(encoding_rs::BIG5),
            10000 => Self::Standard(encoding_rs::MACINTOSH),
            10007 => Self::Standard(encoding_rs::X_MAC_CYRILLIC),
            65001 => Self::Standard(encoding_rs::UTF_8),
            _ => Self::Standard(Encoding::for_label(format!("windows-{number}").as_bytes())?),
        })
    }

    pub fn decode(self, bytes: &[u8]) -> Result<Cow<'_, str>> {
        let text = match self {
            _ if bytes.is_ascii() => str::from_utf8(bytes).ok().map(Cow::Borrowed),
            Self::Unknown => bail!(UnknownCodePage),
            Self::Standard(encoding) => encoding.decode_without_bom_handling_and_without_replacement(bytes),
            Self::Dos(page) => page.decode(bytes).ok(),
            Self::Mazovia => {
                let polish = |byte: &u8| POLISH_LETTERS.chars().nth(memchr::memchr(*byte, POLISH_BYTES)?);
                let letters = bytes.iter().zip(dos::CP437.decode(bytes).chars().collect::<Vec<_>>());
                Some(letters.map(|(byte, usual)| polish(byte).unwrap_or(usual)).collect())
            }
        };
        text.context(
            "it is not text in the table's code page; if the header is wrong, name the real one with --encoding",
        )
    }

    /// `None` if the page lacks one of the characters.
    pub fn encode(self, text: &str) -> Option<Vec<u8>> {
        let bytes = match self {
            Self::Unknown => text.as_bytes().to_vec(),
            Self::Standard(encoding) => encoding.encode(text).0.into_owned(),
            Self::Dos(page) => page.encode(text).ok()?.into_owned(),
            Self::Mazovia => {
                let byte = |letter: char| match POLISH_LETTERS.chars().position(|polish| polish == letter) {
                    Some(at) => Some(POLISH_BYTES[at]),
                    None => dos::CP437.encode(letter.encode_utf8(&mut [0; 4])).ok()?.first().copied(),
                };
                text.chars().map(byte).collect::<Option<_>>()?
            }
        };
        // Encoders substitute look-alikes and escapes.
        self.decode(&bytes).is_ok_and(|again| again == text).then_some(bytes)
    }

    /// As UPPER() and LOWER() do it: letter by letter, where the page has the other case.
    pub(crate) fn recase(self, bytes: &[u8], to_upper: bool) -> Result<Vec<u8>> {
        let mut recased = if to_upper { bytes.to_ascii_uppercase() } else { bytes.to_ascii_lowercase() };
        if bytes.is_ascii() {
            return Ok(recased);
        }
        recased.clear();
        for letter in self.decode(bytes)?.chars().map(String::from) {
            let other = if to_upper { letter.to_uppercase() } else { letter.to_lowercase() };
            let back = if to_upper { other.to_lowercase() } else { other.to_uppercase() };
            let encoded = self.encode(&other).filter(|_| back == letter).or_else(|| self.encode(&letter));
            recased.extend(encoded.context("a character has two spellings in the table's code page")?);
        }
        Ok(recased)
    }
}
