use anyhow::Result;
use hubcap_engine::Address;

use crate::exit::Exit;
use crate::output::say;

/// Take a node off the network for good, so that pruning no longer waits for it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hubcap retire hub.db shop3")]
pub struct Retire {
    /// The hub, or any node
    hub: String,
    node: String,
}

impl Retire {
    pub fn run(self) -> Result<Exit> {
        say!(
            "retired {}; what it has uploaded still reaches the others",
            hubcap_exchange::retire(&Address::parse(&self.hub)?, &self.node)?
        );
        Ok(Exit::Done)
    }
}
