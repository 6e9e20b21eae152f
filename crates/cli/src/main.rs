//! The `hubcap` binary: arguments and output. Each command is a file in `commands`.

mod arguments;
mod commands;
mod exit;
mod journal;
mod output;
mod progress;
mod results;
mod schedulers;
mod settings;
mod sheet;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::exit::Exit;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Keeps databases in step over bad links.
#[derive(Parser)]
#[command(
    name = "hubcap",
    version,
    after_help = "\
Examples:
  hubcap demo
  hubcap install shop1.db --hub hub.db --node shop1 --all
  hubcap install shop2.db --hub hub.db --node shop2
  hubcap sync shop1.db --quiet

DB and HUB are a SQLite file's path, postgres://user@host:port/db, mysql://user@host:port/db
or firebird://user@host:port/path-or-alias. DB may also be dbf:FOLDER.

Exit status:
  0  done
  1  failed; nothing is lost, and the message says what to do
  2  wrong usage
  3  done, but a person should look
  4  the hub was unreachable or a lock was taken; the next run will catch up"
)]
struct Arguments {
    /// A file of flags [default: hubcap.toml, here or in the user's configuration folder]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: commands::Command,
}

/// Fails if a run with this command line would be refused, its settings included.
fn check_words(words: &[String]) -> anyhow::Result<()> {
    let (words, _) = settings::complete(&Arguments::command(), words.iter().map(Into::into).collect())?;
    let refusal = Arguments::try_parse_from(words).err().map(|error| error.to_string());
    refusal.map_or(Ok(()), |text| {
        anyhow::bail!("{}", text.lines().next().unwrap_or_default().trim_start_matches("error: "))
    })
}

fn main() -> ExitCode {
    let exit = match settings::complete(&Arguments::command(), std::env::args_os().collect()) {
        Ok((words, file)) => {
            Arguments::parse_from(words).command.run(file).unwrap_or_else(|error| Exit::of_error(&error))
        }
        Err(error) => {
            journal::complain(&format!("{error:#}"));
            Exit::Misused
        }
    };
    ExitCode::from(exit as u8)
}
