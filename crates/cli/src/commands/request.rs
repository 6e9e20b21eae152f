use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hubcap_engine::Address;
use hubcap_exchange::{Command, CommandState, Desk, Node};
use hubcap_model::Millis;

use crate::arguments;
use crate::exit::Exit;
use crate::exit::Misuse;
use crate::output::{say, tame};

/// Ask another node to do something, through the hub
#[derive(clap::Args)]
#[command(after_help = "\
The node acts at its next sync, or at once under `hubcap run`. rpl_commands has the outcome.

Examples:
  hubcap request office.db --node shop1 verify --wait 5m
  hubcap request office.db --node shop1 pause product
  hubcap request office.db --fetch 7")]
pub struct Request {
    db: String,
    #[arg(long, value_name = "NAME", required_unless_present = "fetch")]
    node: Option<String>,
    #[arg(ignore_case = true, required_unless_present = "fetch")]
    action: Option<Action>,
    /// For `pause` and `resume`
    #[arg(value_name = "T", required_if_eq_any = [("action", "pause"), ("action", "resume")])]
    tables: Vec<String>,
    /// Wait this long for the outcome
    #[arg(long, value_name = "DURATION", value_parser = arguments::duration)]
    wait: Option<Millis>,
    /// Show the outcome of an earlier request
    #[arg(long, value_name = "ID", conflicts_with_all = ["node", "action"])]
    fetch: Option<i64>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Action {
    Sync,
    /// Compare with every peer
    Verify,
    /// Leave a snapshot on the hub, for nodes that join
    Snapshot,
    /// Stop capturing tables for a day
    Pause,
    Resume,
    /// End `hubcap run`
    Stop,
}

impl Request {
    pub fn run(self) -> Result<Exit> {
        let mut node = Node::open_to_read(&Address::parse(&self.db)?)?;
        let id = match self.node.zip(self.action) {
            Some((name, action)) => {
                let takes_tables = matches!(action, Action::Pause | Action::Resume);
                ensure!(takes_tables || self.tables.is_empty(), Misuse("only pause and resume take tables"));
                node.submit(&[name], &format!("{action:?}").to_lowercase(), &self.tables.join(","), false)?
            }
            None => self.fetch.unwrap_or_default(),
        };
        let mut desk = Desk::open(node).with_context(|| format!("request {id} waits for the next sync"))?;
        let mut exit = Exit::Done;
        let open = await_outcomes(&mut desk, id, self.wait.unwrap_or(0), |_, Command { node, state, answer, .. }| {
            match state {
                CommandState::Failed => exit = Exit::of_error(&anyhow::anyhow!("{node}: {}", tame(answer))),
                _ => say!("{node}: {}", tame(answer)),
            }
            Ok(())
        })?;
        let line =
            format!("request {id} waits for {}; `hubcap request DB --fetch {id}` shows its outcome", open.join(", "));
        match (open.is_empty(), self.wait.or(self.fetch)) {
            (true, _) => {}
            (false, None) => say!("{line}"),
            (false, Some(_)) => exit = exit.or(Exit::of_problems(&[line])),
        }
        Ok(exit)
    }
}

/// Gives `take` each request of `batch` as its answer comes. Returns the nodes that have not answered after `wait`.
pub fn await_outcomes(
    desk: &mut Desk,
    batch: i64,
    wait: Millis,
    mut take: impl FnMut(&mut Desk, &Command) -> Result<()>,
) -> Result<Vec<String>> {
    let (began, wait, mut taken) = (Instant::now(), Duration::from_millis(wait.unsigned_abs()), HashSet::new());
    loop {
        let is_open = |command: &Command| matches!(command.state, CommandState::New | CommandState::Sent);
        let (open, answered): (Vec<_>, Vec<_>) = desk.poll(batch)?.into_iter().partition(is_open);
        answered.iter().filter(|command| taken.insert(command.id)).try_for_each(|command| take(desk, command))?;
        if open.is_empty() || began.elapsed() >= wait {
            return Ok(open.into_iter().map(|command| command.node).collect());
        }
        let pause = (began.elapsed() / 10).clamp(Duration::from_millis(100), Duration::from_secs(5));
        std::thread::sleep(pause.min(wait.saturating_sub(began.elapsed())));
    }
}
