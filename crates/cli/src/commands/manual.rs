use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::exit::Exit;

/// Write the man pages
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hubcap manual ~/.local/share/man/man1")]
pub struct Manual {
    dir: PathBuf,
}

impl Manual {
    pub fn run(self) -> Result<Exit> {
        let written = std::fs::create_dir_all(&self.dir)
            .and_then(|()| clap_mangen::generate_to(crate::Arguments::command(), &self.dir));
        written.with_context(|| format!("cannot write to {}", self.dir.display()))?;
        Ok(Exit::Done)
    }
}
