use anyhow::{Context, Result, ensure};
use hubcap_engine::Address;
use hubcap_exchange::{CommandState, Desk, Node};
use hubcap_model::Millis;
use itertools::Itertools;

use super::request::await_outcomes;
use crate::arguments;
use crate::exit::Exit;
use crate::output::tame;
use crate::results::{Format, Printer};

/// Run a query that another node has in its rpl_queries, and print the result
#[derive(clap::Args)]
#[command(after_help = "\
A node answers at its next sync, or at once under `hubcap run`. An answer stays on the hub for a week.

Examples:
  hubcap query office.db --node shop1 stock 7
  hubcap query office.db --all takings 2024-01-31 --wait 20m --csv > takings.csv
  hubcap query office.db --fetch 12")]
#[command(group = clap::ArgGroup::new("whom").required(true))]
pub struct Query {
    db: String,
    /// Ask this node
    #[arg(long, value_name = "NAME", group = "whom")]
    node: Option<String>,
    /// Ask every node, and label each row with its node
    #[arg(long, group = "whom")]
    all: bool,
    /// Print the answers that came after an earlier query had stopped waiting
    #[arg(long, value_name = "ID", group = "whom", conflicts_with = "name")]
    fetch: Option<i64>,
    #[arg(required_unless_present = "fetch")]
    name: Option<String>,
    /// A value for each ? in the query
    #[arg(value_name = "ARG", allow_negative_numbers = true)]
    arguments: Vec<String>,
    /// How long to wait for answers [default: 30s, or 0s with --fetch]
    #[arg(long, value_name = "DURATION", value_parser = arguments::duration)]
    wait: Option<Millis>,
    /// Print CSV for a spreadsheet
    #[arg(long)]
    csv: bool,
    /// Print a JSON object for each row
    #[arg(long, conflicts_with = "csv")]
    jsonl: bool,
}

impl Query {
    pub fn run(self) -> Result<Exit> {
        let mut desk = Desk::open(Node::open_to_read(&Address::parse(&self.db)?)?).context("nothing has been asked")?;
        let (ours, name) = (desk.node.name().to_owned(), self.name.unwrap_or_default());
        let is_ours = self.node.as_ref().is_some_and(|node| node.trim().to_lowercase() == ours.to_lowercase());
        let asked = if self.all { desk.peers() } else { self.node.into_iter().filter(|_| !is_ours).collect() };
        let argument = serde_json::to_string(&std::iter::once(&name).chain(&self.arguments).collect_vec())?;
        let batch =
            if asked.is_empty() { self.fetch } else { Some(desk.node.submit(&asked, "query", &argument, self.all)?) };
        let commands = batch.map(|batch| desk.poll(batch)).transpose()?.unwrap_or_default();
        ensure!(
            commands.iter().all(|command| command.action == "query"),
            "that is no query; use `hubcap request DB --fetch`"
        );
        let format = if self.csv {
            Format::Csv
        } else if self.jsonl {
            Format::JsonLines
        } else {
            Format::Table
        };
        let mut printer = Printer::new(format, self.all || commands.iter().any(|command| command.is_for_all));
        let mut exit = Exit::Done;
        let mut note = |node: &str, printed: Result<()>| match printed {
            Err(error) if !error.is::<std::io::Error>() => {
                exit = exit.or(Exit::of_error(&anyhow::anyhow!("{node}: {}", tame(&format!("{error:#}")))));
                Ok(())
            }
            printed => printed,
        };
        // This node answers what it can. An office that only asks has no queries of its own.
        if is_ours || (self.all && desk.node.has_query(&name)?) {
            note(&ours, printer.print(&ours, |sink| desk.node.query(&name, &self.arguments, sink)))?;
        }
        let Some(batch) = batch else { return Ok(exit) };
        let (wait, mut is_new) = (self.wait.unwrap_or(if self.fetch.is_some() { 0 } else { 30_000 }), false);
        let open = await_outcomes(&mut desk, batch, wait, |desk, command| {
            is_new |= command.state != CommandState::Done;
            match command.state {
                CommandState::Answered => {
                    let printed = printer.print(&command.node, |sink| desk.read_result(command, sink));
                    note(&command.node, printed.and_then(|()| desk.finish(command)))
                }
                CommandState::Failed => note(&command.node, Err(anyhow::anyhow!("{}", command.answer))),
                _ => Ok(()),
            }
        })?;

        ensure!(is_new || !open.is_empty(), "the answers to query {batch} have been printed already; ask again");
        // This lets the hub drop what has been printed.
        desk.poll(batch)?;
        let late = (!open.is_empty()).then(|| {
            format!("no answer yet from {}; `hubcap query DB --fetch {batch}` prints what comes later", open.join(", "))
        });
        Ok(exit.or(Exit::of_problems(late.as_slice())))
    }
}
