use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hubcap_engine::Address;
use hubcap_exchange::Node;
use hubcap_session::codec;

use crate::arguments::{self, Syncing};
use crate::exit::Exit;
use crate::exit::Misuse;
use crate::output::say;
use crate::schedulers::{Job, Scheduler};

/// Have cron, systemd or Task Scheduler sync a node
#[derive(clap::Args)]
#[command(after_help = "\
A node has one schedule, which this replaces. The flags of `sync` are passed on to it.

Examples:
  hubcap schedule shop1.db --every 15m
  hubcap schedule shop1.db --every 5m --verify-every 7d --log-file shop1.log --print
  hubcap schedule shop1.db --remove")]
pub struct Schedule {
    db: String,
    /// The time between two syncs, in whole minutes
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = arguments::period)]
    every: Duration,
    /// [default: task-scheduler on Windows, else cron if it is installed, else systemd]
    #[arg(long = "with", value_name = "SCHEDULER", ignore_case = true)]
    scheduler: Option<Scheduler>,
    #[command(flatten)]
    syncing: Syncing,
    /// Only show what would be set up
    #[arg(long)]
    print: bool,
    /// Take the node's schedule away
    #[arg(long, conflicts_with = "print")]
    remove: bool,
}

impl Schedule {
    pub fn run(self, settings: Option<PathBuf>) -> Result<Exit> {
        let (db, scheduler) =
            (arguments::lasting_address(&self.db)?, self.scheduler.unwrap_or_else(Scheduler::of_this_machine));
        let minutes = self.every.as_secs() / 60;
        ensure!(
            Duration::from_secs(minutes * 60) == self.every,
            Misuse("schedulers count in whole minutes; for seconds, use `hubcap run`")
        );
        let mut words =
            vec![std::env::current_exe()?.display().to_string(), "sync".to_owned(), db.clone(), "--quiet".to_owned()];
        words.extend(self.syncing.flags()?);
        words.extend(settings.into_iter().flat_map(|file| ["--config".to_owned(), file.display().to_string()]));
        ensure!(
            !words.concat().contains(char::is_control),
            "a scheduler takes no path with a control character in it; rename it"
        );
        let job = Job { name: format!("hubcap-{}", &codec::short_id(&db)[..8]), minutes, words };
        if self.remove {
            say!("{}", if scheduler.remove(&job)? { "removed the schedule" } else { "there was no schedule" });
            return Ok(Exit::Done);
        }
        // A job that can only fail would fail unseen.
        Node::open_to_read(&Address::parse(&db)?)?;
        crate::check_words(&job.words).context("its syncs would fail")?;
        if self.print {
            say!("{}", scheduler.text(&job)?);
        } else {
            let place = scheduler.install(&job)?;
            say!("{db} syncs every {} from now on, by {place}", crate::output::period(self.every));
        }
        Ok(Exit::Done)
    }
}
