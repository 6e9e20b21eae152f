use anyhow::Result;
use hubcap_engine::Address;

use crate::exit::Exit;
use crate::output::say;

/// Print the SQL for a hub account that can do only what one node's syncs need
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hubcap grants postgres://owner@hub.example/hub --node shop1")]
pub struct Grants {
    hub: String,
    #[arg(long, value_name = "NAME")]
    node: String,
    /// The account's name [default: the node's]
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
}

impl Grants {
    pub fn run(self) -> Result<Exit> {
        let node = self.node.trim();
        say!(
            "{}",
            hubcap_exchange::grants(
                &Address::parse(&self.hub)?,
                node,
                self.account.as_deref().map_or(node, str::trim)
            )?
        );
        Ok(Exit::Done)
    }
}
