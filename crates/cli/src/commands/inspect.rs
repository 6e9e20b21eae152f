use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use hubcap_session::archive::SessionFile;
use hubcap_session::{Change, Header, Keys, Layout, Note, SessionKind, blob, codec};
use itertools::Itertools;
use serde_json::json;

use crate::exit::Exit;
use crate::output::{count, json_key, json_row, time};

/// Show a session file's header and rows
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hubcap inspect shop1.db-archive/shop1-000002-*.hubcap --json")]
pub struct Inspect {
    file: PathBuf,
    /// The network's key file, if it has one
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

impl Inspect {
    pub fn run(self) -> Result<Exit> {
        // The whole file is checked first, so that half a document is never printed.
        let open = || {
            let mut file = SessionFile::open(&self.file, &Keys::read(self.key_file.as_deref())?)?;
            file.check_parts().map(|()| file)
        };
        let mut file = open().with_context(|| self.file.display().to_string())?;
        let (header, hash) = (file.header.clone(), Header::hash_of(&file.encoded_header));
        let has_notes = !header.notes.is_empty() && header.kind != SessionKind::Letter;
        let notes: Vec<Note> = if !has_notes { Vec::new() } else { codec::unpack(&file.blob(&header.notes)?)? };
        let (kind, mut out) = (format!("{:?}", header.kind).to_lowercase(), BufWriter::new(std::io::stdout().lock()));
        if self.json {
            let seen: serde_json::Value = header.seen.iter().map(|id| (id.origin.to_string(), id.number)).collect();
            let head = json!({
                "node": header.node, "session": header.id.number, "kind": kind, "packed_at": time(header.packed_at),
                "origin": header.id.origin.to_string(), "network": format!("{:016x}", header.network),
                "hash": hash.to_string(), "predecessor": header.predecessor.to_string(), "seen": seen,
                "row_count": header.rows(), "notes": notes.len(),
            });
            write!(out, "{{\"header\":{head},\"rows\":[")?;
        } else {
            let seen = header.seen.iter().map(|id| format!("{} to {}", id.origin, id.number)).join(", ");
            writeln!(
                out,
                "Session {} of {} ({kind}), packed {}",
                header.id.number,
                header.node,
                time(header.packed_at)
            )?;
            writeln!(out, "  origin {}, network {:016x}\n  hash {hash}", header.id.origin, header.network)?;
            writeln!(out, "  has seen {}", if seen.is_empty() { "nothing" } else { &seen })?;
            writeln!(
                out,
                "  {} in {}, {}",
                count(header.rows(), "row"),
                count(header.tables.len(), "table"),
                count(notes.len(), "note")
            )?;
        }
        let mut separator = "";
        for table in &header.tables {
            let places = (0..table.layout.fields.len()).map(Some).collect_vec();
            for entry in &table.blobs {
                for change in blob::decode(&table.layout, &places, &file.blob(&entry.parts)?)? {
                    if self.json {
                        write!(
                            out,
                            "{}\n{}",
                            std::mem::replace(&mut separator, ","),
                            row_json(&table.layout, &change)
                        )?;
                    } else {
                        writeln!(out, "{}", row_text(&table.layout, &change))?;
                    }
                }
            }
        }
        if self.json {
            writeln!(out, "\n]}}")?;
        }
        out.flush()?;
        Ok(Exit::Done)
    }
}

pub fn operation(change: &Change) -> &'static str {
    if change.old_key.is_some() { "rekey" } else { change.op.name() }
}

pub fn row_text(layout: &Layout, change: &Change) -> String {
    let from = change.old_key.iter().map(|key| format!(" from {key}")).join("");
    let cells = change.cells.iter().map(|cell| match (&cell.difference, &layout.fields[cell.field].name) {
        (Some(difference), name) => format!(" {name}+={difference}"),
        (None, name) => format!(" {name}={}", cell.value),
    });
    format!("{} {} {}{from}{}", layout.table, operation(change), change.key, cells.format(","))
}

pub fn row_json(layout: &Layout, change: &Change) -> serde_json::Value {
    let name = |field: usize| &layout.fields[field].name;
    let mut row = json!({
        "table": layout.table, "op": operation(change), "key": json_key(&change.key), "stamp": time(change.latest_time()),
        "values": json_row(change.cells.iter().map(|cell| (name(cell.field), &cell.value))),
    });
    if change.cells.iter().any(|cell| cell.difference.is_some()) {
        row["differences"] =
            json_row(change.cells.iter().filter_map(|cell| Some((name(cell.field), cell.difference.as_deref()?))));
    }
    if let Some(key) = &change.old_key {
        row["old_key"] = json_key(key);
    }
    row
}
