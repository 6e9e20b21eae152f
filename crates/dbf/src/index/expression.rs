//! The part of FoxPro's language that index keys and FOR clauses commonly use.

use std::iter::Peekable;

use anyhow::{Context, Result, bail, ensure};
use bigdecimal::RoundingMode;
use hubcap_model::Value;

use crate::disk::array;
use crate::{FieldType, Table, values};

#[derive(Debug, PartialEq)]
pub enum Expression {
    Field(usize),
    Text(Vec<u8>),
    Join(Box<Self>, Box<Self>),
    Recase {
        text: Box<Self>,
        to_upper: bool,
    },
    Trim {
        text: Box<Self>,
        start: bool,
        end: bool,
    },
    /// LEFT, SUBSTR and PADR: what is skipped, the length, and whether blanks make up for what is lacking.
    Slice(Box<Self>, usize, usize, bool),
    /// A field, a width and decimals.
    Str(usize, usize, u8),
    Dtos(usize),
    Deleted,
    Not(Box<Self>),
}

type Tokens<'a> = Peekable<std::vec::IntoIter<&'a str>>;

fn tokens(mut source: &str) -> Tokens<'_> {
    let (mut tokens, is_word) = (Vec::new(), |letter: char| letter.is_alphanumeric() || letter == '_');
    while let Some(first) = source.chars().next() {
        let end = match first {
            '"' | '\'' | '.' => source[1..].find(first).map(|at| at + 2),
            _ if is_word(first) => source.find(|letter| !is_word(letter)),
            _ => Some(first.len_utf8()),
        };
        let token;
        (token, source) = source.split_at(end.unwrap_or(source.len()));
        tokens.extend((!first.is_whitespace()).then_some(token));
    }
    tokens.into_iter().peekable()
}

impl Expression {
    /// `None` for anything that is not understood.
    pub fn parse(source: &[u8], table: &Table) -> Option<Self> {
        let source = table.page().decode(source).ok()?;
        let mut tokens = tokens(&source);
        Self::sum(&mut tokens, table).filter(|_| tokens.next().is_none())
    }

    fn sum(tokens: &mut Tokens<'_>, table: &Table) -> Option<Self> {
        let first = Self::term(tokens, table)?;
        if tokens.next_if_eq(&"+").is_none() {
            return Some(first);
        }
        let rest = Self::sum(tokens, table)?;
        (first.is_text(table) && rest.is_text(table)).then(|| Self::Join(first.into(), rest.into()))
    }

    fn term(tokens: &mut Tokens<'_>, table: &Table) -> Option<Self> {
        let token = tokens.next()?;
        let word = token.to_uppercase();
        if let Some(text) = ['"', '\''].iter().find_map(|mark| token.strip_prefix(*mark)?.strip_suffix(*mark)) {
            return table.page().encode(text).map(Self::Text);
        } else if matches!(word.as_str(), "!" | ".NOT." | "NOT") {
            return Self::term(tokens, table).filter(|term| term.is_logical(table)).map(|term| Self::Not(term.into()));
        } else if token == "(" {
            return Self::sum(tokens, table).filter(|_| tokens.next() == Some(")"));
        } else if tokens.next_if_eq(&"(").is_none() {
            return table.field_named(token).filter(|at| table.fields()[*at].is_inline()).map(Self::Field);
        }
        // Four letters are enough to name a function.
        let is = |name: &str| word == name || (word.len() >= 4 && name.starts_with(&word));
        if is("DELETED") {
            return (tokens.next() == Some(")")).then_some(Self::Deleted);
        }
        let (first, mut numbers) = (Self::sum(tokens, table)?, Vec::new());
        while tokens.next_if_eq(&",").is_some() {
            numbers.push(tokens.next()?.parse::<u8>().ok()?);
        }
        tokens.next_if_eq(&")")?;
        let field_type = if let Self::Field(at) = first { Some((at, table.fields()[at].field_type)) } else { None };
        Some(match (field_type, &numbers[..]) {
            (Some((at, FieldType::Date)), []) if is("DTOS") => Self::Dtos(at),
            (Some((at, FieldType::Date)), [1]) if is("DTOC") => Self::Dtos(at),
            (Some((at, FieldType::Numeric | FieldType::Integer | FieldType::Currency)), _) if is("STR") => {
                Self::Str(at, numbers.first().map_or(10, |width| (*width).into()), numbers.get(1).copied().unwrap_or(0))
            }
            _ if !first.is_text(table) => return None,
            (_, []) if is("UPPER") || is("LOWER") => Self::Recase { text: first.into(), to_upper: is("UPPER") },
            (_, []) if ["ALLTRIM", "LTRIM", "RTRIM", "TRIM"].into_iter().any(is) => {
                Self::Trim { text: first.into(), start: is("ALLTRIM") || is("LTRIM"), end: !is("LTRIM") }
            }
            (_, &[length]) if is("LEFT") || is("PADR") => Self::Slice(first.into(), 0, length.into(), is("PADR")),
            (_, &[from @ 1..=255, length]) if is("SUBSTR") => {
                Self::Slice(first.into(), (from - 1).into(), length.into(), false)
            }
            _ => return None,
        })
    }

    pub fn is_logical(&self, table: &Table) -> bool {
        match self {
            Self::Field(at) => table.fields()[*at].field_type == FieldType::Logical,
            _ => matches!(self, Self::Deleted | Self::Not(_)),
        }
    }

    pub fn is_text(&self, table: &Table) -> bool {
        match self {
            Self::Field(at) => matches!(table.fields()[*at].field_type, FieldType::Character | FieldType::Varchar),
            _ => !self.is_logical(table),
        }
    }

    pub fn fields(&self) -> Vec<usize> {
        match self {
            Self::Field(at) | Self::Str(at, ..) | Self::Dtos(at) => vec![*at],
            Self::Join(first, rest) => [first.fields(), rest.fields()].concat(),
            Self::Recase { text, .. } | Self::Trim { text, .. } | Self::Slice(text, ..) | Self::Not(text) => {
                text.fields()
            }
            Self::Text(_) | Self::Deleted => Vec::new(),
        }
    }

    /// The value in bytes that sort as it does, for a record in which none of the fields is NULL.
    pub fn evaluate(&self, table: &Table, record: &[u8]) -> Result<Vec<u8>> {
        let logical = |is_true| vec![if is_true { b'T' } else { b'F' }];
        Ok(match self {
            Self::Field(at) => field_key(table, record, *at)?,
            Self::Text(bytes) => bytes.clone(),
            Self::Join(first, rest) => [first.evaluate(table, record)?, rest.evaluate(table, record)?].concat(),
            Self::Recase { text, to_upper } => table.page().recase(&text.evaluate(table, record)?, *to_upper)?,
            Self::Trim { text, start, end } => {
                let mut bytes = text.evaluate(table, record)?;
                while bytes.pop_if(|byte| *end && *byte == b' ').is_some() {}
                bytes.into_iter().skip_while(|byte| *start && *byte == b' ').collect()
            }
            Self::Slice(text, skipped, length, pads) => {
                let padding = std::iter::repeat_n(b' ', if *pads { *length } else { 0 });
                text.evaluate(table, record)?.into_iter().skip(*skipped).chain(padding).take(*length).collect()
            }
            Self::Str(at, width, decimals) => {
                let number = table.value(record, *at)?.to_decimal().unwrap_or_default();
                let digits = number.with_scale_round((*decimals).into(), RoundingMode::HalfUp).to_plain_string();
                ensure!(digits.len() <= *width, "{digits} is too wide for STR()");
                format!("{digits:>width$}").into()
            }
            Self::Dtos(at) => values::date(table.fields()[*at].bytes(record))?
                .map_or(" ".repeat(8), |date| date.format("%Y%m%d").to_string())
                .into(),
            Self::Deleted => logical(Table::is_deleted(record)),
            Self::Not(term) => logical(term.evaluate(table, record)? != b"T"),
        })
    }
}

fn field_key(table: &Table, record: &[u8], at: usize) -> Result<Vec<u8>> {
    let field = &table.fields()[at];
    let bytes = field.cell(record).unwrap_or_default();
    let number = match field.field_type {
        FieldType::Character | FieldType::Varchar => return Ok(bytes.to_vec()),
        FieldType::Logical => return Ok(vec![if table.value(record, at)? == Value::Int(1) { b'T' } else { b'F' }]),
        // Big-endian, with the sign turned over.
        FieldType::Integer | FieldType::Currency => {
            return Ok(bytes
                .iter()
                .rev()
                .enumerate()
                .map(|(nth, byte)| byte ^ if nth == 0 { 0x80 } else { 0 })
                .collect());
        }
        FieldType::Numeric => match table.value(record, at)? {
            Value::Null => 0.0,
            number => number.to_string().parse().context("it is no number")?,
        },
        FieldType::Double => f64::from_le_bytes(array(bytes, 0)),
        FieldType::Date => values::date(bytes)?.map_or(0, values::julian_day).into(),
        FieldType::DateTime => {
            let [day, millis] = [0, 4].map(|at| f64::from(i32::from_le_bytes(array(bytes, at))));
            day + millis / 86_400_000.0
        }
        FieldType::Memo | FieldType::General => bail!("a memo is no key"),
    };
    let bits = (number + 0.0_f64).to_bits();
    Ok(if number < 0.0 { !bits } else { bits | 1 << 63 }.to_be_bytes().into())
}
