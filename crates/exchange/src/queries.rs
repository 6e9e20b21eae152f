//! Runs the queries that a node's own `rpl_queries` names. The rows go to a temporary file, so that no transaction waits
//! for the link.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hubcap_engine::{Open, ReadOnly, Row};
use hubcap_model::{Value, find_name};
use hubcap_session::{PART_BYTES, codec};
use itertools::Itertools;

use crate::mail;
use crate::node::Node;
use crate::store::Columns;

pub const TIME_LIMIT: Duration = Duration::from_secs(30);

/// Takes a query's result.
pub trait ResultSink {
    fn columns(&mut self, names: &[String]) -> Result<()>;
    fn row(&mut self, values: &[Value]) -> Result<()>;
}

/// Some rows, value after value.
#[derive(Default)]
pub struct Piece {
    values: Vec<Value>,
    bytes: usize,
}

impl Piece {
    pub fn deliver(packed: &[u8], width: usize, sink: &mut dyn ResultSink) -> Result<()> {
        codec::unpack::<Vec<Value>>(packed)?.chunks_exact(width.max(1)).try_for_each(|row| sink.row(row))
    }

    fn flush(&mut self, out: &mut impl Write) -> Result<()> {
        codec::write_to(&codec::pack(&std::mem::take(self).values)?, out)
    }
}

pub struct Spooled {
    pub columns: Vec<String>,
    pub rows: usize,
    file: BufReader<File>,
}

impl Spooled {
    pub fn next_piece(&mut self) -> Result<Option<Vec<u8>>> {
        if self.file.fill_buf()?.is_empty() { Ok(None) } else { codec::read_from(&mut self.file).map(Some) }
    }
}

impl Node {
    /// The query gets a connection of its own, so that nothing it sets can last.
    pub(crate) fn run_query(&mut self, name: &str, arguments: &[String], limit: Duration) -> Result<Spooled> {
        let known = self.db.query(mail::COMMANDS.get("queries"), &[])?;
        let names = known.iter().map(name_of);
        let at = find_name(names.clone(), name.trim()).with_context(|| {
            let known = if known.is_empty() { "none".to_owned() } else { names.sorted().join(", ") };
            format!("its rpl_queries has no query {name}; it has {known}")
        })?;
        let sql = known[at].text(1)?.trim_start_matches('\u{feff}').trim().trim_end_matches(';');
        let (mut out, mut piece, mut rows) = (BufWriter::new(tempfile::tempfile()?), Piece::default(), 0);
        let (began, too_long) = (Instant::now(), format!("it took longer than the limit of {} s", limit.as_secs_f64()));
        let columns = self.address.open(Open::Existing)?.read_only(&ReadOnly { sql, arguments, limit }, &mut |row| {
            ensure!(began.elapsed() < limit, "it was stopped");
            (rows, piece.bytes) = (rows + 1, piece.bytes + row.iter().map(Value::size).sum::<usize>());
            piece.values.extend(row.iter_mut().map(std::mem::take));
            if piece.bytes >= PART_BYTES { piece.flush(&mut out) } else { Ok(()) }
        });
        // An engine may end a query in silence, as if it had no more rows.
        ensure!(began.elapsed() < limit, too_long);
        let columns = columns?;
        piece.flush(&mut out)?;
        let mut file = out.into_inner()?;
        file.rewind()?;
        Ok(Spooled { columns, rows, file: BufReader::new(file) })
    }

    pub fn has_query(&mut self, name: &str) -> Result<bool> {
        let known = self.db.query(mail::COMMANDS.get("queries"), &[])?;
        Ok(find_name(known.iter().map(name_of), name.trim()).is_some())
    }

    /// Runs one of this node's queries here.
    pub fn query(&mut self, name: &str, arguments: &[String], sink: &mut dyn ResultSink) -> Result<()> {
        let mut result = self.run_query(name, arguments, TIME_LIMIT)?;
        sink.columns(&result.columns)?;
        while let Some(piece) = result.next_piece()? {
            Piece::deliver(&piece, result.columns.len(), sink)?;
        }
        Ok(())
    }
}

fn name_of(query: &Row) -> &str {
    query[0].as_str().unwrap_or_default().trim()
}
