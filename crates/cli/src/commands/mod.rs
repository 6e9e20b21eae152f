mod check;
mod conflicts;
mod demo;
mod inspect;
mod install;
mod replay;
mod status;
mod sync;
mod uninstall;

use anyhow::Result;

use crate::exit::Exit;

#[derive(clap::Subcommand)]
pub enum Command {
    Demo(demo::Demo),
    Check(check::Check),
    Install(install::Install),
    Sync(sync::Sync),
    Replay(replay::Replay),
    Inspect(inspect::Inspect),
    Status(status::Status),
    Conflicts(conflicts::Conflicts),
    Uninstall(uninstall::Uninstall),
}

impl Command {
    pub fn run(self) -> Result<Exit> {
        match self {
            Self::Demo(command) => command.run(),
            Self::Check(command) => command.run(),
            Self::Install(command) => command.run(),
            Self::Sync(command) => command.run(),
            Self::Replay(command) => command.run(),
            Self::Inspect(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Conflicts(command) => command.run(),
            Self::Uninstall(command) => command.run(),
        }
    }
}
