use anyhow::Result;
use hubcap_engine::Address;
use hubcap_exchange::Node;
use hubcap_model::Millis;

use crate::arguments;
use crate::exit::Exit;
use crate::output::say;

/// Take the triggers off while the application changes its tables, and put them back
#[derive(clap::Args)]
#[command(after_help = "\
SQLite and Firebird refuse to drop a column that a trigger names.

Example:
  hubcap upgrade shop1.db begin
  hubcap upgrade shop1.db end")]
pub struct Upgrade {
    db: String,
    #[command(subcommand)]
    step: Step,
}

#[derive(clap::Subcommand)]
enum Step {
    /// Pack, take the triggers off, and keep syncs away
    Begin {
        /// After this a sync ends the upgrade by itself
        #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = arguments::duration)]
        duration: Millis,
    },
    /// Put the triggers back; the next syncs publish what was changed meanwhile
    End {
        /// A column that was renamed, and is to go on travelling under its old name
        #[arg(long, value_name = "T.OLD=NEW")]
        renamed: Vec<String>,
    },
}

impl Upgrade {
    pub fn run(self) -> Result<Exit> {
        let address = Address::parse(&self.db)?;
        match self.step {
            Step::Begin { duration } => {
                Node::begin_upgrade(&address, duration)?;
                say!("the triggers are off; run `hubcap upgrade {address} end` after the upgrade");
            }
            Step::End { renamed } => {
                for line in Node::end_upgrade(&address, &renamed)? {
                    say!("{line}");
                }
                say!("the triggers are back; the next syncs publish what was changed meanwhile");
            }
        }
        Ok(Exit::Done)
    }
}
