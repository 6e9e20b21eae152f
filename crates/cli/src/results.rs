//! Prints the rows of queries as they come, node after node.

use std::io::{BufWriter, Stdout, Write};

use anyhow::{Result, bail};
use hubcap_exchange::ResultSink;
use hubcap_model::Value;
use itertools::Itertools;

use crate::output::{json_row, tame};
use crate::sheet::Sheet;

/// A table's columns are as wide as its first rows need.
const MEASURED_ROWS: usize = 1000;
const WIDEST: usize = 60;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Table,
    Csv,
    JsonLines,
}

pub struct Printer {
    format: Format,
    /// The node of the rows that are coming, if rows are labelled.
    label: Option<Value>,
    headings: Vec<String>,
    out: BufWriter<Stdout>,
    sheet: Option<Sheet<Stdout>>,
    /// A table's lines that have not been printed, and its widths so far.
    lines: Vec<Vec<String>>,
    widths: Vec<usize>,
}

impl Printer {
    pub fn new(format: Format, labels: bool) -> Self {
        let (label, out) = (labels.then_some(Value::Null), BufWriter::new(std::io::stdout()));
        Self { format, label, headings: Vec::new(), out, sheet: None, lines: Vec::new(), widths: Vec::new() }
    }

    /// On return, `node`'s rows have left this process.
    pub fn print(&mut self, node: &str, read: impl FnOnce(&mut dyn ResultSink) -> Result<()>) -> Result<()> {
        self.label = self.label.take().map(|_| node.into());
        read(self).and(self.flush())
    }

    fn flush(&mut self) -> Result<()> {
        for (at, width) in self.widths.iter_mut().enumerate() {
            *width = self.lines.iter().map(|line| line[at].chars().count().min(WIDEST)).fold(*width, usize::max);
        }
        for line in self.lines.drain(..) {
            let line = line.iter().zip(&self.widths).map(|(cell, width)| format!("{cell:width$}")).join("  ");
            writeln!(self.out, "{}", line.trim_end())?;
        }
        self.sheet.iter_mut().try_for_each(Sheet::flush)?;
        Ok(self.out.flush()?)
    }
}

impl ResultSink for Printer {
    fn columns(&mut self, names: &[String]) -> Result<()> {
        let mut headings = Vec::new();
        for name in self.label.iter().map(|_| "node").chain(names.iter().map(String::as_str)) {
            let mut spellings = std::iter::once(name.to_owned()).chain((2..).map(|nth| format!("{name}_{nth}")));
            headings.extend(spellings.find(|spelling| !headings.contains(spelling)));
        }
        // Engines spell the same names in different cases.
        if headings.iter().map(|name| name.to_lowercase()).eq(self.headings.iter().map(|name| name.to_lowercase())) {
            return Ok(());
        }
        match self.format {
            Format::Csv if self.sheet.is_some() => {
                bail!(
                    "its columns are {}, unlike the other nodes'; fetch its rows as another file",
                    headings.join(", ")
                )
            }
            Format::Csv => {
                self.sheet = Some(Sheet::new(std::io::stdout(), &headings.iter().map(String::as_str).collect_vec())?)
            }
            Format::Table => {
                (self.lines, self.widths) =
                    (vec![headings.iter().map(|name| tame(name)).collect()], vec![0; headings.len()])
            }
            Format::JsonLines => {}
        }
        self.headings = headings;
        Ok(())
    }

    fn row(&mut self, values: &[Value]) -> Result<()> {
        let cells = self.label.iter().chain(values);
        match (&mut self.sheet, self.format) {
            (Some(sheet), _) => sheet.line(cells)?,
            (None, Format::JsonLines) => writeln!(self.out, "{}", json_row(self.headings.iter().zip(cells)))?,
            (None, _) => {
                self.lines.push(cells.map(|value| value.as_str().map_or_else(|| value.to_string(), tame)).collect())
            }
        }
        if self.lines.len() >= MEASURED_ROWS { self.flush() } else { Ok(()) }
    }
}
