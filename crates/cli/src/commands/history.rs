use std::io::{BufWriter, Write};

use anyhow::Result;
use hubcap_engine::Address;
use hubcap_exchange::Node;
use hubcap_model::Value;
use hubcap_session::{Change, Header, Layout};
use serde_json::json;

use super::inspect::{operation, row_json, row_text};
use crate::exit::Exit;
use crate::output::time;
use crate::sheet::Sheet;

/// Show who changed what and when, from the retained and archived sessions
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  hubcap history shop1.db product 7\n  hubcap history shop1.db product --csv > product.csv"
)]
pub struct History {
    db: String,
    table: Option<String>,
    /// The row's key, with commas between the values if it has several
    #[arg(allow_negative_numbers = true)]
    key: Option<String>,
    /// Print CSV for a spreadsheet, with a line for each changed column
    #[arg(long)]
    csv: bool,
    /// Print one JSON document
    #[arg(long, conflicts_with = "csv")]
    json: bool,
}

impl History {
    pub fn run(self) -> Result<Exit> {
        let mut node = Node::open_to_read(&Address::parse(&self.db)?)?;
        let (table, key, mut out) =
            (self.table.as_deref(), self.key.as_deref(), BufWriter::new(std::io::stdout().lock()));
        let unread = if self.csv {
            let mut sheet = Sheet::new(
                &mut out,
                &["time", "node", "session", "table", "key", "operation", "column", "value", "difference"],
            )?;
            let unread =
                node.history(table, key, |session, layout, change| write_lines(&mut sheet, session, layout, change))?;
            sheet.flush().map(|()| unread)?
        } else if self.json {
            let mut separator = "[";
            let unread = node.history(table, key, |session, layout, change| {
                let mut row = row_json(layout, change);
                (row["node"], row["session"]) = (json!(session.node), json!(session.id.number));
                Ok(write!(out, "{}\n{row}", std::mem::replace(&mut separator, ","))?)
            })?;
            writeln!(out, "{}\n]", separator.trim_matches(',')).map(|()| unread)?
        } else {
            node.history(table, key, |session, layout, change| {
                Ok(writeln!(out, "{} {} {}", time(change.latest_time()), session.node, row_text(layout, change))?)
            })?
        };
        out.flush()?;
        Ok(Exit::of_problems(&unread))
    }
}

fn write_lines(sheet: &mut Sheet<impl Write>, session: &Header, layout: &Layout, change: &Change) -> Result<()> {
    let key = if let [value] = &change.key[..] { value.clone() } else { change.key.to_string().into() };
    let row = [
        session.node.as_str().into(),
        session.id.number.into(),
        layout.table.as_str().into(),
        key,
        operation(change).into(),
    ];
    let mut line = |stamp, cell: [Value; 3]| sheet.line([time(stamp).into()].iter().chain(&row).chain(&cell));
    if change.cells.is_empty() {
        return line(change.time, Default::default());
    }
    change.cells.iter().try_for_each(|cell| {
        line(
            cell.time,
            [
                layout.fields[cell.field].name.as_str().into(),
                cell.value.clone(),
                cell.difference.as_deref().cloned().into(),
            ],
        )
    })
}
