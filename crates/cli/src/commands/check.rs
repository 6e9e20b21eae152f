use anyhow::Result;
use hubcap_engine::Address;
use itertools::Itertools;

use crate::arguments::Reading;
use crate::exit::Exit;
use crate::output::{print_table, say};

/// Say what would replicate, what would not and why; changes nothing
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hubcap check shop1.db")]
pub struct Check {
    db: String,
    #[command(flatten)]
    reading: Reading,
}

impl Check {
    pub fn run(self) -> Result<Exit> {
        let report = hubcap_exchange::check(&Address::parse(&self.db)?, &self.reading.settings(false))?;
        let headings = match &report.node {
            Some(node) => [format!("Node {node} replicates:"), "It does not replicate:".to_owned()],
            None => ["Would replicate:".to_owned(), "Would not replicate:".to_owned()],
        };
        for (heading, tables) in headings.iter().zip([report.replicated, report.passed_over]) {
            say!("{heading}{}", if tables.is_empty() { " nothing" } else { "" });
            print_table(&tables.into_iter().map(<[String; 2]>::from).collect_vec())?;
        }
        for advice in &report.advice {
            say!("Note: {advice}");
        }
        for problem in &report.problems {
            say!("Problem: {problem}");
        }
        Ok(if report.problems.is_empty() { Exit::Done } else { Exit::Attention })
    }
}
