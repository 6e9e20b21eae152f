use anyhow::Result;
use hubcap_engine::Address;

use crate::exit::Exit;
use crate::output::{count, say};
use crate::progress::Progress;

/// Remove every trigger and rpl_* table, and leave the data
#[derive(clap::Args)]
#[command(
    after_help = "A node first uploads its last changes and gives up its name.\n\nExample:\n  hubcap uninstall shop1.db"
)]
pub struct Uninstall {
    db: String,
    /// DB is only a copy of a node: send nothing, and leave the real node in the network
    #[arg(long)]
    copy: bool,
    /// Also remove a hub that other nodes still use
    #[arg(long)]
    force: bool,
}

impl Uninstall {
    pub fn run(self) -> Result<Exit> {
        let report =
            hubcap_exchange::uninstall(&Address::parse(&self.db)?, self.copy, self.force, Progress::new(false))?;
        say!(
            "removed {} and {}; the data stays",
            count(report.triggers, "trigger"),
            count(report.tables, "rpl_* table")
        );
        if report.is_still_hub {
            say!("other nodes use this database as their hub, so the hub's tables stay; --force removes them");
        }
        if report.held > 0 {
            eprintln!(
                "hubcap: {} never written here; the nodes that sent them still have them",
                count(report.held, "held row")
            );
        }
        if let Some((error, archive)) = report.undelivered {
            let files = archive.map(|folder| format!("; other nodes can replay them from {}", folder.display()));
            eprintln!("hubcap: {error:#}\nThe hub may lack this node's last changes{}", files.unwrap_or_default());
            return Ok(Exit::Attention);
        }
        Ok(Exit::Done)
    }
}
