//! Text in single-byte character sets and in NONE, which is turned into UTF-8 here and not by the server.
//!
//! The server reads a byte that has no character, such as 0x98 in WIN1251, as NUL. Here each byte has a character of
//! its own, so that all of them arrive.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use hubcap_capture::firebird::quote;
use hubcap_model::{Column, Value};

use super::SQL;
use super::wire::Connection;
use crate::{DbError, ErrorKind};

/// Where the bytes go that have neither a character nor a control code.
const PRIVATE_USE: u32 = 0xf700;

pub enum Charset {
    Utf8,
    SingleByte { letters: Vec<char>, bytes: HashMap<char, u8> },
}

impl Charset {
    /// Bytes that are not text stay a blob, which other nodes hold.
    pub fn decode(&self, raw: &[u8]) -> Value {
        match self {
            Self::Utf8 => str::from_utf8(raw).map_or_else(|_| raw.to_vec().into(), Value::from),
            Self::SingleByte { letters, .. } => {
                raw.iter().map(|byte| letters[usize::from(*byte)]).collect::<String>().into()
            }
        }
    }

    pub fn encode(&self, text: &str, column: &Column) -> Result<Value> {
        let Self::SingleByte { bytes, .. } = self else { return Ok(text.as_bytes().to_vec().into()) };
        let byte = |letter: char| {
            let refusal = || {
                DbError::new(
                    ErrorKind::Refused,
                    format!("{letter:?} is not in the character set of column {}", column.name),
                )
            };
            bytes.get(&letter).copied().ok_or_else(refusal)
        };
        Ok(text.chars().map(byte).collect::<Result<Vec<_>, _>>()?.into())
    }
}

#[derive(Default)]
pub struct Charsets {
    /// What the user says that columns declared as NONE really hold.
    undeclared: Option<Rc<Charset>>,
    /// Those with several bytes to a character are left to the server.
    known: HashMap<String, Option<Rc<Charset>>>,
}

impl Charsets {
    pub fn knows_undeclared(&self) -> bool {
        self.undeclared.is_some()
    }

    pub fn set_undeclared(&mut self, connection: &mut Connection, typed: &str) -> Result<()> {
        const REMEDY: &str = "name UTF8 or one of Firebird's single-byte character sets, such as WIN1251 or ISO8859_1";
        let plain =
            typed.trim().to_uppercase().replace("WINDOWS", "WIN").replace("CP125", "WIN125").replace("CP", "DOS");
        let found = connection.query(SQL.get("charset_named"), &[&plain.replace(['-', '_', ' '], "").into()])?;
        self.undeclared = match found.first().and_then(|row| row[0].as_str()) {
            Some("UTF8" | "ASCII" | "UNICODE_FSS") => Some(Rc::new(Charset::Utf8)),
            Some(name) => Some(self.named(connection, name)?.with_context(|| format!("--encoding {typed}: {REMEDY}"))?),
            None => bail!("--encoding {typed}: {REMEDY}"),
        };
        Ok(())
    }

    /// The character set of `column`, if its text crosses the link as raw bytes.
    pub fn of(&mut self, connection: &mut Connection, column: &Column) -> Result<Option<Rc<Charset>>> {
        match column.charset.as_deref() {
            None | Some("UTF8" | "OCTETS") => Ok(None),
            Some("NONE") => Ok(Some(self.undeclared.clone().unwrap_or_else(|| Rc::new(Charset::Utf8)))),
            Some(name) => self.named(connection, name),
        }
    }

    fn named(&mut self, connection: &mut Connection, name: &str) -> Result<Option<Rc<Charset>>> {
        if !self.known.contains_key(name) {
            let sql = SQL.fill("letters", &[("charset", &quote(&name.to_lowercase()))]);
            let rows = connection.query(&sql, &[&name.into()])?;
            let letters = rows.iter().zip(0..=u8::MAX).map(|(row, byte)| {
                let stand_in = char::from_u32(u32::from(byte) + if byte < 0xa0 { 0 } else { PRIVATE_USE });
                let letter = row[0].as_str().and_then(|text| text.chars().next());
                letter
                    .filter(|letter| !['\0', char::REPLACEMENT_CHARACTER].contains(letter))
                    .or(stand_in)
                    .unwrap_or_default()
            });
            let letters: Vec<_> = letters.collect();
            let bytes = letters.iter().copied().zip(0..=u8::MAX).collect();
            self.known.insert(
                name.to_owned(),
                (letters.len() == 256).then(|| Rc::new(Charset::SingleByte { letters, bytes })),
            );
        }
        Ok(self.known[name].clone())
    }
}
