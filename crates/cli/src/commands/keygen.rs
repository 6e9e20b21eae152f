use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hubcap_session::Keys;

use crate::exit::Exit;
use crate::output::say;

/// Make a network key, for `install --key-file`
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hubcap keygen network.key\n  hubcap keygen network.key --rotate")]
pub struct Keygen {
    file: PathBuf,
    /// Put a new key before those in FILE, which then only open what was sent under them
    #[arg(long)]
    rotate: bool,
}

impl Keygen {
    pub fn run(self) -> Result<Exit> {
        let path = self.file.display();
        ensure!(
            self.rotate || !self.file.exists(),
            "{path} exists already; name another file, or add a key to it with --rotate"
        );
        ensure!(!self.rotate || self.file.exists(), "{path}: there is no such file; leave out --rotate to make one");
        let id = Keys::add_to(&self.file).with_context(|| format!("cannot write {path}"))?;
        say!("wrote the key {id} to {path}; give the file to every node, and never to the hub");
        Ok(Exit::Done)
    }
}
