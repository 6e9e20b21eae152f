//! What a node has left to do, in words.

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_engine::Remarks;
use hubcap_model::Millis;
use itertools::Itertools;

use crate::memo::{Care, Doubt};
use crate::node::{Node, State};
use crate::subset::Crossings;

/// One replicated table.
pub struct TableStatus {
    pub name: String,
    /// `live`, `paused`, `unverified` or `loading`.
    pub state: &'static str,
    /// `Some(None)` for a pause without an end.
    pub paused_until: Option<Option<Millis>>,
}

impl Node {
    /// Whether this table may differ from a peer's that has it too.
    fn is_unverified(&self, table: &Replicated) -> bool {
        let mut open = self.memo.inquiries.iter().filter(|inquiry| inquiry.tables.contains(&table.id));
        let is_vain = open.clone().any(|inquiry| inquiry.is_vain) && !open.any(|inquiry| inquiry.takes_part);
        self.memo.care.get(&table.id).is_some_and(|care| (care.doubt.is_some() || !care.gaps.is_empty()) && !is_vain)
    }

    pub fn tables(&self) -> Vec<TableStatus> {
        let status = |(table, state): (&Replicated, &State)| TableStatus {
            name: table.name().to_owned(),
            state: match table.plan.paused_until {
                Some(_) => "paused",
                None if *state == State::Adopt => "loading",
                None if self.is_unverified(table) => "unverified",
                None => "live",
            },
            paused_until: table
                .plan
                .paused_until
                .map(|until| (until < Millis::MAX).then(|| until.saturating_add(self.identity.clock_offset))),
        };
        self.schema.tables.iter().zip(&self.states).map(status).sorted_by(|a, b| a.name.cmp(&b.name)).collect()
    }

    /// What needs a person, whatever this run has done.
    pub(crate) fn standing_problems(&mut self) -> Result<Vec<String>> {
        Ok(self.unverified().into_iter().chain(self.stranded_rows()?).chain(self.remarks()?.problems).collect())
    }

    pub(crate) fn remarks(&mut self) -> Result<Remarks> {
        self.db.files().map_or(Ok(Remarks::default()), |files| files.remarks())
    }

    fn unverified(&self) -> Vec<String> {
        let line = |table: &Replicated| {
            let (Care { doubt, gaps, .. }, name) = (self.memo.care_of(table), table.name());
            let why = match &doubt {
                Some(Doubt { deaf: Some(programs), .. }) if !programs.is_empty() => {
                    return format!(
                        "table {name} is unverified, and stays so until these programs reconnect: {}",
                        programs.join(", ")
                    );
                }
                Some(Doubt { is_truncated: true, .. }) => "it was truncated".to_owned(),
                Some(_) => "changes may have gone unlogged".to_owned(),
                None => format!("it lacks the network's values of {}", gaps.join(", ")),
            };
            format!("table {name} is unverified: {why}; the next syncs compare it with a peer, and mend that")
        };
        self.schema
            .tables
            .iter()
            .filter(|table| table.plan.paused_until.is_none() && self.is_unverified(table))
            .map(line)
            .collect()
    }

    /// What a filter cannot do for lack of a node that has all the rows.
    fn stranded_rows(&mut self) -> Result<Option<String>> {
        let Crossings { leaving, wanted, asked } = Crossings::load(&mut *self.db, &self.schema)?;
        let (leaving, coming) = (leaving.len(), wanted.len() + asked.len());
        Ok((self.memo.keeper.is_none() && leaving + coming > 0).then(|| {
            format!("{leaving} row(s) cannot leave this node's filter and {coming} cannot come in, until some node has those tables without a filter")
        }))
    }

    /// What keeps this node from replicating until a peer has synced, or a program has let go of a file.
    pub(crate) fn waiting(&mut self) -> Result<Vec<String>> {
        let mut lines = self.remarks()?.waiting;
        if let Some(recovery) = &self.memo.recovery {
            let name = self
                .memo
                .members
                .iter()
                .find(|member| member.origin == recovery.lost.origin)
                .map_or(self.name(), |member| &member.name);
            lines.push(format!("this node sends nothing until it knows which of its logged changes {name} has sent, after that node's next sync"));
        }
        let tables = self.awaiting_images()?;
        if !tables.is_empty() && self.memo.images.is_empty() {
            let names = tables.iter().map(|table| self.schema.tables[*table].name()).join(", ");
            lines.push(format!(
                "a peer provides the rows of {names} at its next sync, and the sync after that loads them here"
            ));
        }
        Ok(lines)
    }

    pub(crate) fn notes(&self) -> Vec<String> {
        let paused = self.tables().into_iter().filter_map(|table| {
            let until = table.paused_until?.and_then(chrono::DateTime::from_timestamp_millis);
            let until = until.map_or("it is resumed".to_owned(), |time| time.format("%Y-%m-%d %H:%M UTC").to_string());
            Some(format!("table {} is paused until {until}", table.name))
        });
        let offered = self.memo.offered.iter().map(|name| offer_note(name));
        let upgrade =
            self.memo.upgrade_until.map(|_| "the triggers are off for an upgrade of the application".to_owned());
        let strayed = self.schema.tables.iter().filter(|table| self.memo.care_of(table).has_strayed).map(|table| {
            format!("table {} only receives, so what was changed in it here stays here; `hubcap install DB --existing replace` undoes that", table.name())
        });
        paused.chain(offered).chain(upgrade).chain(strayed).collect()
    }
}

pub fn offer_note(name: &str) -> String {
    format!(
        "another node has added a table {name}; the one here stays private unless you run `hubcap tables DB add {name}`"
    )
}
