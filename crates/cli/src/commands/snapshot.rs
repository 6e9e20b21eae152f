use std::path::PathBuf;

use anyhow::Result;
use hubcap_engine::Address;
use hubcap_exchange::Node;

use crate::exit::Exit;
use crate::output::{count, say};
use crate::progress::Progress;

/// Reserve a new node's ids, and write the file that it joins with
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  hubcap snapshot shop1.db shop3.snapshot --for shop3\n  hubcap install shop3.db --node shop3 --from shop3.snapshot"
)]
pub struct Snapshot {
    db: String,
    file: PathBuf,
    /// The new node's name
    #[arg(long = "for", value_name = "NAME")]
    node: String,
}

impl Snapshot {
    pub fn run(self) -> Result<Exit> {
        let rows = Node::open(&Address::parse(&self.db)?, Progress::new(false))?.snapshot(&self.file, &self.node)?;
        say!("wrote {} for {} to {}", count(rows, "row"), self.node.trim(), self.file.display());
        Ok(Exit::Done)
    }
}
