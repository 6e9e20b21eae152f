use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;

use crate::exit::Exit;

/// Print a shell's completions
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hubcap completions bash > ~/.local/share/bash-completion/completions/hubcap")]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self) -> Result<Exit> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut crate::Arguments::command(), "hubcap", &mut script);
        std::io::stdout().write_all(&script)?;
        Ok(Exit::Done)
    }
}
