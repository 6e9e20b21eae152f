use std::time::Duration;

use anyhow::Result;
use hubcap_engine::Address;
use hubcap_model::Millis;

use crate::arguments;
use crate::exit::Exit;
use crate::output::period;
use crate::output::print_table;

/// Show or change how long the network keeps its history
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hubcap retention hub.db\n  hubcap retention hub.db --sessions 30d --files 365d")]
pub struct Retention {
    /// The hub, or any node
    hub: String,
    /// How long sessions stay on the hub and the nodes, at the least
    #[arg(long, value_name = "DURATION", value_parser = arguments::duration)]
    sessions: Option<Millis>,
    /// How long archive files and settled conflicts stay, at the least
    #[arg(long, value_name = "DURATION", value_parser = arguments::duration)]
    files: Option<Millis>,
    /// How long sessions are kept for a node that does not sync
    #[arg(long, value_name = "DURATION", value_parser = arguments::duration)]
    absent: Option<Millis>,
}

impl Retention {
    pub fn run(self) -> Result<Exit> {
        let kept = hubcap_exchange::retention(&Address::parse(&self.hub)?, |kept| {
            (kept.sessions, kept.files, kept.absent) = (
                self.sessions.unwrap_or(kept.sessions),
                self.files.unwrap_or(kept.files),
                self.absent.unwrap_or(kept.absent),
            );
        })?;
        let row =
            |(name, millis): (&str, Millis)| [name.to_owned(), period(Duration::from_millis(millis.unsigned_abs()))];
        print_table(&[("sessions", kept.sessions), ("files", kept.files), ("absent", kept.absent)].map(row))?;
        Ok(Exit::Done)
    }
}
