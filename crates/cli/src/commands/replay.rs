use std::path::PathBuf;

use anyhow::Result;
use hubcap_engine::Address;
use hubcap_exchange::Node;

use crate::exit::Exit;
use crate::output::{count, say};
use crate::progress::Progress;

/// Apply archived session files, in any order, without the hub
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hubcap sync shop1.db --offline\n  hubcap replay shop2.db shop1.db-archive")]
pub struct Replay {
    db: String,
    /// Session files, or folders of them
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// Print nothing if all goes well
    #[arg(long, short)]
    quiet: bool,
}

impl Replay {
    pub fn run(self) -> Result<Exit> {
        let report = Node::open(&Address::parse(&self.db)?, Progress::new(self.quiet))?.replay(&self.paths)?;
        report.refused.iter().for_each(|refusal| eprintln!("hubcap: refused {refusal}"));
        if report.known > 0 && !self.quiet {
            say!("already had {}", count(report.known, "session"));
        }
        let is_incomplete = !report.refused.is_empty() || !report.sync.missing.is_empty();
        let exit = super::sync::conclude(report.sync, &self.db, self.quiet)?;
        Ok(if is_incomplete { Exit::Failed } else { exit })
    }
}
