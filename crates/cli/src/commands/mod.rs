mod check;
mod conflicts;
mod demo;
mod grants;
mod history;
mod inspect;
mod install;
mod keygen;
mod replay;
mod retention;
mod retire;
mod snapshot;
mod status;
mod sync;
mod tables;
mod uninstall;
mod upgrade;
mod verify;

use anyhow::Result;

use crate::exit::Exit;

#[derive(clap::Subcommand)]
pub enum Command {
    Demo(demo::Demo),
    Check(check::Check),
    Install(Box<install::Install>),
    Sync(sync::Sync),
    Replay(replay::Replay),
    Inspect(inspect::Inspect),
    Status(status::Status),
    Conflicts(conflicts::Conflicts),
    Verify(verify::Verify),
    History(history::History),
    Tables(tables::Tables),
    Upgrade(upgrade::Upgrade),
    Snapshot(snapshot::Snapshot),
    Retire(retire::Retire),
    Retention(retention::Retention),
    Keygen(keygen::Keygen),
    Grants(grants::Grants),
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
            Self::Verify(command) => command.run(),
            Self::History(command) => command.run(),
            Self::Tables(command) => command.run(),
            Self::Upgrade(command) => command.run(),
            Self::Snapshot(command) => command.run(),
            Self::Retire(command) => command.run(),
            Self::Retention(command) => command.run(),
            Self::Keygen(command) => command.run(),
            Self::Grants(command) => command.run(),
            Self::Uninstall(command) => command.run(),
        }
    }
}
