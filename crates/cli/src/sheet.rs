//! CSV that a spreadsheet opens safely.

use std::io::Write;

use anyhow::Result;
use hubcap_model::Value;
use itertools::Itertools;

pub struct Sheet<W: Write>(csv::Writer<W>);

impl<W: Write> Sheet<W> {
    pub fn new(mut out: W, headings: &[&str]) -> Result<Self> {
        // Without this mark Excel takes the file for the local code page.
        out.write_all("\u{feff}".as_bytes())?;
        // Quotes keep a cell whole where the list separator is a semicolon.
        let mut sheet = Self(csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(out));
        sheet.line(&headings.iter().map(|heading| Value::from(*heading)).collect_vec()).map(|()| sheet)
    }

    pub fn line<'a>(&mut self, cells: impl IntoIterator<Item = &'a Value>) -> Result<()> {
        Ok(self.0.write_record(cells.into_iter().map(cell)).map_err(std::io::Error::from)?)
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.0.flush()?)
    }
}

/// Text that would be taken for a formula gets an apostrophe in front.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Blob(bytes) => format!("x'{}'", hex::encode(bytes)),
        Value::Text(bytes) => {
            let text = String::from_utf8_lossy(bytes);
            let is_formula = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
                || text.starts_with(['\t', '\r']);
            format!("{}{text}", if is_formula { "'" } else { "" })
        }
        number => number.to_string(),
    }
}
