use anyhow::Result;
use hubcap_engine::Address;
use hubcap_exchange::{SyncOptions, SyncReport};
use indicatif::HumanBytes;

use crate::arguments::Syncing;
use crate::exit::Exit;
use crate::journal;
use crate::output::{count, say};
use crate::progress::Progress;

/// Pack, archive, upload, download and apply
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hubcap sync shop1.db
  hubcap sync shop1.db --offline

In a crontab:
  */15 * * * * hubcap sync /srv/shop/shop1.db --quiet")]
pub struct Sync {
    db: String,
    #[command(flatten)]
    syncing: Syncing,
    /// Pack and archive only
    #[arg(long, conflicts_with = "hub")]
    offline: bool,
    /// Print nothing if all goes well
    #[arg(long, short)]
    quiet: bool,
}

impl Sync {
    pub fn run(self) -> Result<Exit> {
        let options = SyncOptions { offline: self.offline, ..self.syncing.begin()? };
        let report = hubcap_exchange::sync(&Address::parse(&self.db)?, &options, Progress::new(self.quiet))?;
        conclude(report, &self.db, self.quiet)
    }
}

/// Prints what a run did and what is left, and gives its exit status.
pub fn conclude(mut report: SyncReport, db: &str, quiet: bool) -> Result<Exit> {
    let SyncReport { packed, uploaded, downloaded, applied, counts, .. } = report;
    let phases = [
        (packed, "packed", count(packed.rows, "row")),
        (uploaded, "uploaded", HumanBytes(uploaded.bytes as u64).to_string()),
        (downloaded, "downloaded", HumanBytes(downloaded.bytes as u64).to_string()),
        (applied, "applied", count(applied.rows, "row")),
    ];
    let phases = phases.iter().filter(|(tally, ..)| tally.sessions > 0);
    let mut done: Vec<_> =
        phases.map(|(tally, verb, size)| format!("{verb} {} ({size})", count(tally.sessions, "session"))).collect();
    done.extend((report.new_conflicts > 0).then(|| format!("recorded {}", count(report.new_conflicts, "conflict"))));
    done.extend(
        (counts.busy > 0)
            .then(|| format!("left {} that the application is using to the next run", count(counts.busy, "row"))),
    );
    done.append(&mut report.news);
    if (report.failure.is_none() && report.waiting.is_empty()) || !done.is_empty() {
        let line = if done.is_empty() { "nothing to do".to_owned() } else { done.join(", ") };
        journal::note(&line);
        if !quiet {
            say!("{line}");
        }
    }
    if counts.held > 0 {
        report.problems.push(format!(
            "{} held; `hubcap conflicts {}` says why",
            count(counts.held, "row"),
            Address::parse(db)?
        ));
    }
    let missing = report.missing.iter();
    report
        .problems
        .extend(missing.map(|missing| format!("missing: {missing}; the sessions after that wait here until it comes")));
    let waiting = if Exit::of_problems(&report.waiting) == Exit::Done { Exit::Done } else { Exit::Later };
    Ok(Exit::of_problems(&report.problems).or(waiting).or(report.failure.as_ref().map_or(Exit::Done, Exit::of_error)))
}
