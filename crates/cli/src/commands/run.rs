use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hubcap_engine::{Address, ErrorKind};
use hubcap_exchange::{Lookout, Node, Rhythm, SyncOptions, SyncReport};

use crate::arguments::{self, Syncing};
use crate::exit::Exit;
use crate::exit::Misuse;
use crate::journal;
use crate::progress::Progress;

/// The first and the longest wait after a failure.
const RETRY: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(30)];
/// A sync that has not ended this long after a signal is left for the next run to finish.
const GRACE: Duration = Duration::from_secs(3);

/// Stay up, and sync within moments of any change
#[derive(clap::Args)]
#[command(after_help = "\
It looks for changes here and on the hub, more often when there is traffic or usually is at this hour.

Examples:
  hubcap run shop1.db
  hubcap run shop1.db --max-interval 1m --heartbeat 10m --log-file shop1.log --quiet")]
pub struct Run {
    db: String,
    /// The shortest time between two looks
    #[arg(long, value_name = "DURATION", default_value = "100ms", value_parser = arguments::period)]
    min_interval: Duration,
    /// The longest [default: 750ms, or the shortest if that is longer]
    #[arg(long, value_name = "DURATION", value_parser = arguments::period)]
    max_interval: Option<Duration>,
    /// How often to sync when nothing happens
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = arguments::period)]
    heartbeat: Duration,
    #[command(flatten)]
    syncing: Syncing,
    /// Print only what goes wrong
    #[arg(long, short)]
    quiet: bool,
}

/// What is carried from one sync to the next.
struct Vigil {
    address: Address,
    options: SyncOptions,
    stop: Receiver<()>,
    /// `None` after a failure.
    lookout: Option<Lookout>,
    rhythm: Rhythm,
    traffic_at: Instant,
    /// What the last sync had to complain of, which is not said again.
    complaints: String,
}

impl Run {
    pub fn run(self) -> Result<Exit> {
        let most = self.max_interval.unwrap_or(self.min_interval.max(Duration::from_millis(750)));
        ensure!(self.min_interval <= most, Misuse("--min-interval is longer than --max-interval; change one of them"));
        let (address, options) =
            (Address::parse(&self.db)?, SyncOptions { is_resident: true, ..self.syncing.begin()? });
        let rhythm = match Node::open_to_read(&address).and_then(|mut node| node.rhythm()) {
            // The node's own server may be starting too.
            Err(error) if matches!(ErrorKind::of(&error), ErrorKind::Unreachable | ErrorKind::Busy) => {
                Rhythm::default()
            }
            rhythm => rhythm?,
        };
        let (stop, traffic_at) = (stop_on_signal()?, Instant::now());
        let mut vigil = Vigil { address, options, stop, lookout: None, rhythm, traffic_at, complaints: String::new() };
        let mut retry = RETRY[0];
        loop {
            let report = vigil.sync();
            let is_to_stop = report.as_ref().is_ok_and(|report| report.is_to_stop);
            let has_failed = !report.as_ref().is_ok_and(|report| report.failure.is_none());
            let is_unfinished = report.as_ref().is_ok_and(|report| report.counts.busy > 0);
            vigil.tell(report, &self);
            let goes_on = !is_to_stop
                && if has_failed {
                    vigil.lookout = None;
                    let pause = retry;
                    retry = (pause * 2).min(RETRY[1]);
                    // Shops that lost the hub together must not all come back at once.
                    vigil.sleep(pause.mul_f64(rand::random_range(0.5..1.0)).max(self.min_interval))
                } else {
                    retry = RETRY[0];
                    vigil.watch(self.min_interval, most, if is_unfinished { most } else { self.heartbeat })
                };
            if !goes_on {
                vigil.keep_rhythm();
                journal::note("stopped");
                return Ok(Exit::Done);
            }
        }
    }
}

fn stop_on_signal() -> Result<Receiver<()>> {
    let (signal, stop) = mpsc::channel();
    ctrlc::set_handler(move || {
        let _ = signal.send(());
        std::thread::sleep(GRACE);
        journal::note("stopped in the middle of a sync, which the next run finishes");
        std::process::exit(Exit::Done as i32);
    })?;
    Ok(stop)
}

impl Vigil {
    /// The lock is held only meanwhile, so that other commands can have their turn.
    fn sync(&mut self) -> Result<SyncReport> {
        let (address, options) = (&self.address, &self.options);
        // Its memory goes back to the system with its thread.
        let sync = || hubcap_exchange::sync(address, options, Progress::new(true));
        let report = std::thread::scope(|scope| scope.spawn(sync).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let has_traffic = report.packed.sessions + report.applied.sessions > 0;
        if has_traffic {
            self.traffic_at = Instant::now();
        }
        if self.rhythm.note(Rhythm::hour_of_the_week(), has_traffic) {
            self.keep_rhythm();
        }
        Ok(report)
    }

    /// Nothing depends on it but the pace.
    fn keep_rhythm(&mut self) {
        let _ = self.lookout.as_mut().map(|lookout| lookout.keep(&self.rhythm));
    }

    fn tell(&mut self, report: Result<SyncReport>, run: &Run) {
        let mut report = report.unwrap_or_else(|error| SyncReport { failure: Some(error), ..SyncReport::default() });
        let failure = report.failure.as_ref().map(|error| format!("{error:#}"));
        let complaints =
            format!("{:?}", (&failure, &report.problems, &report.missing, &report.waiting, report.counts.held));
        let is_repeated = std::mem::replace(&mut self.complaints, complaints) == self.complaints;
        if is_repeated {
            (report.failure, report.problems, report.missing, report.waiting) = Default::default();
            report.counts.held = 0;
        }
        let has_moved =
            [report.packed, report.uploaded, report.downloaded, report.applied].iter().any(|tally| tally.sessions > 0);
        if !is_repeated || has_moved || !report.news.is_empty() {
            // A closed terminal is no reason to stop.
            let _ = super::sync::conclude(report, &run.db, run.quiet);
        }
    }

    /// Says whether to go on.
    fn sleep(&self, time: Duration) -> bool {
        self.stop.recv_timeout(time) == Err(RecvTimeoutError::Timeout)
    }

    /// Waits until there is something to sync, or for `patience`. Says whether to go on.
    fn watch(&mut self, least: Duration, most: Duration, patience: Duration) -> bool {
        let began = Instant::now();
        let lookout = self.lookout.take().map_or_else(|| Lookout::open(&self.address, self.options.hub.as_ref()), Ok);
        self.lookout = lookout.and_then(|mut lookout| lookout.refresh().map(|()| lookout)).ok();
        while self.sleep(
            self.rhythm.interval(self.traffic_at.elapsed(), least, most).min(patience.saturating_sub(began.elapsed())),
        ) {
            // The sync will say what is wrong.
            let Some(Ok(has_news)) = self.lookout.as_mut().map(Lookout::has_news) else {
                self.lookout = None;
                return true;
            };
            if has_news || began.elapsed() >= patience {
                return true;
            }
        }
        false
    }
}
