//! The progress bar, which shows only on a terminal and only once a phase has taken a moment.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hubcap_exchange::Observer;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

const DELAY: Duration = Duration::from_millis(300);

pub struct Progress {
    quiet: bool,
    /// The bar, and when to show it if it is still hidden.
    phase: RefCell<(ProgressBar, Option<Instant>)>,
}

impl Progress {
    pub fn new(quiet: bool) -> Rc<Self> {
        Rc::new(Self { quiet, phase: RefCell::new((ProgressBar::hidden(), None)) })
    }
}

impl Observer for Progress {
    fn start(&self, phase: &'static str, total: usize) {
        let figures = match phase {
            _ if total == 0 => "{human_pos}, {per_sec:0}",
            "uploading" | "downloading" => "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left",
            _ => "{wide_bar} {human_pos}/{human_len}, {per_sec:0}, {eta} left",
        };
        let style = ProgressStyle::with_template(&format!("{phase:>11} {figures}")).expect("the template is valid");
        let bar = ProgressBar::with_draw_target(Some(total as u64), ProgressDrawTarget::hidden());
        self.phase.replace((
            bar.with_style(style).with_finish(ProgressFinish::AndClear),
            (!self.quiet).then(|| Instant::now() + DELAY),
        ));
    }

    fn advance(&self, amount: usize) {
        let (bar, show_at) = &mut *self.phase.borrow_mut();
        if show_at.take_if(|show_at| *show_at <= Instant::now()).is_some() {
            bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        bar.inc(amount as u64);
    }

    /// In a debug build, `HUBCAP_FAILPOINT=POINT` stops at that point until a line comes on standard input, so that a
    /// test can edit the database there, or kill the process.
    #[cfg(debug_assertions)]
    fn reached(&self, point: &'static str) -> anyhow::Result<()> {
        if std::env::var("HUBCAP_FAILPOINT").is_ok_and(|wanted| wanted == point) {
            eprintln!("failpoint {point}");
            std::io::stdin().read_line(&mut String::new())?;
        }
        Ok(())
    }
}
