mod check;
mod completions;
mod conflicts;
mod demo;
mod grants;
mod history;
mod inspect;
mod install;
mod keygen;
mod manual;
mod query;
mod replay;
mod request;
mod retention;
mod retire;
mod run;
mod schedule;
mod snapshot;
mod status;
mod sync;
mod tables;
mod uninstall;
mod upgrade;
mod verify;

use std::path::PathBuf;

use anyhow::Result;

use crate::exit::Exit;

#[derive(clap::Subcommand)]
pub enum Command {
    Demo(demo::Demo),
    Check(check::Check),
    Install(Box<install::Install>),
    Sync(sync::Sync),
    Run(run::Run),
    Schedule(schedule::Schedule),
    Replay(replay::Replay),
    Inspect(inspect::Inspect),
    Status(status::Status),
    Conflicts(conflicts::Conflicts),
    Verify(verify::Verify),
    History(history::History),
    Request(request::Request),
    Query(query::Query),
    Tables(tables::Tables),
    Upgrade(upgrade::Upgrade),
    Snapshot(snapshot::Snapshot),
    Retire(retire::Retire),
    Retention(retention::Retention),
    Keygen(keygen::Keygen),
    Grants(grants::Grants),
    Uninstall(uninstall::Uninstall),
    Completions(completions::Completions),
    Manual(manual::Manual),
}

impl Command {
    /// `settings` is the file that flags were read from.
    pub fn run(self, settings: Option<PathBuf>) -> Result<Exit> {
        match self {
            Self::Demo(command) => command.run(),
            Self::Check(command) => command.run(),
            Self::Install(command) => command.run(),
            Self::Sync(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Schedule(command) => command.run(settings),
            Self::Replay(command) => command.run(),
            Self::Inspect(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Conflicts(command) => command.run(),
            Self::Verify(command) => command.run(),
            Self::History(command) => command.run(),
            Self::Request(command) => command.run(),
            Self::Query(command) => command.run(),
            Self::Tables(command) => command.run(),
            Self::Upgrade(command) => command.run(),
            Self::Snapshot(command) => command.run(),
            Self::Retire(command) => command.run(),
            Self::Retention(command) => command.run(),
            Self::Keygen(command) => command.run(),
            Self::Grants(command) => command.run(),
            Self::Uninstall(command) => command.run(),
            Self::Completions(command) => command.run(),
            Self::Manual(command) => command.run(),
        }
    }
}
