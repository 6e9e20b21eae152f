use anyhow::Result;
use hubcap_engine::Address;
use hubcap_exchange::{Finding, Node, Verification};
use itertools::Itertools;
use serde_json::json;

use crate::exit::Exit;
use crate::output::{count, json_key, print_json, say};
use crate::progress::Progress;

/// Compare the replicated data with the other nodes', and name the rows that differ
#[derive(clap::Args)]
#[command(after_help = "\
Through the hub, each peer answers at its next sync. Until all have, this exits with 4; run it again.

Examples:
  hubcap verify shop1.db
  hubcap verify shop1.db --against shop2.db --repair")]
pub struct Verify {
    db: String,
    /// Compare with this node's database now, without the hub
    #[arg(long, value_name = "DB2")]
    against: Option<String>,
    /// Make the others match DB; what that overwrites is kept as conflicts
    #[arg(long)]
    repair: bool,
    /// Ask anew, without waiting for the peers that have not answered
    #[arg(long, conflicts_with = "against")]
    again: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

impl Verify {
    pub fn run(self) -> Result<Exit> {
        let mut node = Node::open(&Address::parse(&self.db)?, Progress::new(false))?;
        let (mut report, verification) = match &self.against {
            Some(other) => node.verify_against(&Address::parse(other)?, self.repair)?,
            None => node.verify(self.repair, self.again)?,
        };
        report.problems.retain(|problem| !problem.contains("`hubcap verify`"));
        let mut exit = super::sync::conclude(report, &self.db, true)?;
        let Verification { findings, repairs, .. } = &verification;
        if self.json {
            print_json(
                &json!({ "complete": verification.is_complete(), "repair": repairs, "peers": findings.iter().map(finding_json).collect_vec() }),
            )?;
        } else if findings.is_empty() {
            say!("there is no other node to compare with");
        } else {
            findings.iter().try_for_each(|finding| print(finding, *repairs))?;
        }
        if findings.iter().any(|finding| finding.different + finding.held > 0) {
            return Ok(exit.or(Exit::Attention));
        }
        exit = exit.or(if verification.is_complete() { Exit::Done } else { Exit::Later });
        Ok(exit)
    }
}

fn print(finding: &Finding, repairs: bool) -> Result<()> {
    let Finding { name, different, lagging, held, .. } = finding;
    let mut parts = vec![match (finding.pending.is_empty(), *different) {
        (true, 0) if finding.tables.is_empty() => "has no table to compare".to_owned(),
        (true, 0) => format!("equal in {}", count(finding.tables.len(), "table")),
        (false, 0) => "answers at its next sync; run this again after that".to_owned(),
        (is_done, _) => format!("differs in {}{}", count(*different, "row"), if is_done { "" } else { " so far" }),
    }];
    parts.extend((*lagging > 0).then(|| format!("{} only lagging", count(*lagging, "row"))));
    parts.extend((*held > 0).then(|| format!("{} held on one side", count(*held, "row"))));
    parts.extend((repairs && *different > 0).then(|| "the next syncs carry the repair".to_owned()));
    say!("{name}: {}", parts.join(", "));
    for row in &finding.rows {
        say!("  {} {}: {}", row.table, row.key, row.how);
    }
    if *different > finding.rows.len() {
        say!("  and {} more", different - finding.rows.len());
    }
    Ok(())
}

fn finding_json(finding: &Finding) -> serde_json::Value {
    let rows =
        finding.rows.iter().map(|row| json!({ "table": row.table, "key": json_key(&row.key), "difference": row.how }));
    json!({
        "name": finding.name, "answered": finding.pending.is_empty(), "tables": finding.tables, "different": finding.different,
        "lagging": finding.lagging, "held": finding.held, "rows": rows.collect_vec(),
    })
}
