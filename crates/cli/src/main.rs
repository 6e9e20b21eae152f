//! The `hubcap` binary: arguments and output. Each command is a file in `commands`.

mod arguments;
mod commands;
mod exit;
mod output;
mod progress;
mod sheet;

use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Keeps databases in step over bad links.
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Examples:
  hubcap demo
  hubcap install shop1.db --hub hub.db --node shop1 --all
  hubcap install shop2.db --hub hub.db --node shop2
  hubcap sync shop1.db --quiet

DB and HUB are a SQLite file's path, postgres://user@host:port/db, mysql://user@host:port/db
or firebird://user@host:port/path-or-alias.

Exit status:
  0  done
  1  failed; nothing is lost, and the message says what to do
  2  wrong usage
  3  done, but a person should look
  4  the hub was unreachable or a lock was taken; the next run will catch up"
)]
struct Arguments {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let exit = Arguments::parse().command.run().unwrap_or_else(|error| exit::Exit::of_error(&error));
    ExitCode::from(exit as u8)
}
