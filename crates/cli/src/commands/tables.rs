use anyhow::Result;
use hubcap_engine::Address;
use hubcap_exchange::{InstallOptions, Node, Selection, TableStatus};
use hubcap_model::Millis;
use itertools::Itertools;

use crate::arguments::{self, Existing};
use crate::exit::Exit;
use crate::output::{print_table, say, time};
use crate::progress::Progress;

/// List the replicated tables, or add, remove, pause or resume some
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hubcap tables shop1.db
  hubcap tables shop1.db add tax
  hubcap tables shop1.db pause product --for 2h
  hubcap tables shop1.db resume product")]
pub struct Tables {
    db: String,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Replicate these; nodes that have no table of that name create and fill it
    Add {
        #[arg(value_name = "T", required = true)]
        tables: Vec<String>,
        /// What to do about rows that differ from the network's
        #[arg(long, ignore_case = true)]
        existing: Option<Existing>,
    },
    /// Stop replicating these on this node; their rows stay, and the other nodes go on
    Remove {
        #[arg(value_name = "T", required = true)]
        tables: Vec<String>,
    },
    /// Stop capturing these here, for a bulk job; incoming changes still apply
    Pause {
        #[arg(value_name = "T", required = true)]
        tables: Vec<String>,
        /// When the pause ends by itself
        #[arg(long = "for", value_name = "DURATION", default_value = "1d", value_parser = arguments::duration)]
        duration: Millis,
        /// Pause until `resume`
        #[arg(long, conflicts_with = "duration")]
        forever: bool,
    },
    /// Capture these again, and publish what differs from a peer
    Resume {
        #[arg(value_name = "T", required = true)]
        tables: Vec<String>,
        /// Publish nothing of what was done during the pause
        #[arg(long)]
        keep_local: bool,
    },
}

impl Tables {
    pub fn run(self) -> Result<Exit> {
        let address = Address::parse(&self.db)?;
        let install =
            |selection| super::install::carry_out(&self.db, &InstallOptions { selection, ..InstallOptions::default() });
        let open = || Node::open(&address, Progress::new(false));
        match self.action {
            None => {
                let row = |table: TableStatus| {
                    [
                        table.name,
                        table.state.to_owned(),
                        table.paused_until.flatten().map(|until| format!("until {}", time(until))).unwrap_or_default(),
                    ]
                };
                print_table(&Node::open_to_read(&address)?.tables().into_iter().map(row).collect_vec())?;
            }
            Some(Action::Add { tables, existing }) => {
                return install(Selection {
                    tables,
                    existing: existing.map(Into::into),
                    spreads: true,
                    ..Selection::default()
                });
            }
            Some(Action::Remove { tables }) => return install(Selection { exclude: tables, ..Selection::default() }),
            Some(Action::Pause { tables, duration, forever }) => {
                open()?.pause(&tables, (!forever).then_some(duration))?;
                say!("paused {}", tables.join(", "));
            }
            Some(Action::Resume { tables, keep_local }) => {
                open()?.resume(&tables, keep_local)?;
                let rest = if keep_local {
                    "what was done meanwhile stays here"
                } else {
                    "the next syncs publish what differs"
                };
                say!("resumed {}; {rest}", tables.join(", "));
            }
        }
        Ok(Exit::Done)
    }
}
