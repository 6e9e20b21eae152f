//! Remote requests, on the side that asks. Each is a row of `rpl_commands`, which a sync carries to the hub and back.
//! So does a command that waits for the outcome, without the run lock: every step can be repeated.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::sql_file;
use hubcap_engine::{Database, ErrorKind, Row, Transaction};
use hubcap_model::{Millis, Origin, Value};
use hubcap_session::codec::Hash;
use hubcap_session::{Keys, codec};
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Envelope, place};
use crate::heartbeat::{WEEK, abridged};
use crate::hub::{Hub, Member, Roster};
use crate::mail::Letter;
use crate::node::{Identity, Node};
use crate::queries::{Piece, ResultSink};
use crate::shelf::{Shelf, Span};
use crate::store::{self, Columns};

pub const COMMANDS: SqlFile = sql_file!("common/commands.sql");
/// How long a request waits for its node, and a result for its reader.
pub const LIFETIME: Millis = WEEK;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Errand {
    Sync,
    Verify,
    Snapshot,
    Pause(Vec<String>),
    Resume(Vec<String>),
    Stop,
    /// A name from the node's `rpl_queries`, and the arguments.
    Query(String, Vec<String>),
}

/// The body of a request. It says whom it is for and when, so that the hub cannot pass it on or play it again.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub ticket: Origin,
    pub recipient: Origin,
    pub asked_at: Millis,
    /// Its id in the asker's table.
    pub id: i64,
    pub errand: Errand,
}

/// The body of a reply.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub ticket: Origin,
    pub answer: Result<String, String>,
    /// The letter with a query's rows.
    pub rows: Option<Origin>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommandState {
    New,
    Sent,
    /// A query's rows wait on the hub.
    Answered,
    Done,
    Failed,
}

/// A row of `rpl_commands`.
#[derive(Clone, Debug)]
pub struct Command {
    pub id: i64,
    pub node: String,
    pub action: String,
    pub argument: String,
    pub state: CommandState,
    pub answer: String,
    /// It is one node's share of a question to all.
    pub is_for_all: bool,
    ticket: Option<Origin>,
    asked_at: Millis,
    entered: String,
}

impl CommandState {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Command {
    fn select(db: &mut dyn Database, statement: &str, parameters: &[Value]) -> Result<Vec<Self>> {
        use CommandState::*;
        let command = |row: &Row| {
            let text = |at: usize| row[at].as_str().unwrap_or_default().trim().to_owned();
            let state = [New, Sent, Answered, Done]
                .into_iter()
                .find(|state| state.name().eq_ignore_ascii_case(&text(4)))
                .unwrap_or(Failed);
            let (ticket, asked_at) = (row.origin(6).ok(), row[7].as_int().unwrap_or(0));
            Ok(Self {
                id: row.int(0)?,
                node: text(1),
                action: text(2).to_lowercase(),
                argument: text(3),
                state,
                answer: text(5),
                is_for_all: !row[8].is_null(),
                ticket,
                asked_at,
                entered: row[9].to_string(),
            })
        };
        db.query(COMMANDS.get(statement), parameters)?.iter().map(command).collect()
    }

    fn advance(&mut self, db: &mut dyn Database, state: CommandState, answer: Option<&str>) -> Result<()> {
        let answer = answer.map(|answer| abridged(answer, db));
        db.query(
            COMMANDS.get("advance"),
            &[state.name().into(), answer.into(), self.id.into(), self.state.name().into()],
        )?;
        self.state = state;
        Ok(())
    }

    /// The same in a backup of the row, so that a request which has run is known again.
    fn own_ticket(&self, asker: &str) -> Origin {
        let hash =
            Hash::of(&codec::to_bytes(&(asker, self.id, &self.node, &self.action, &self.argument, &self.entered)));
        Origin(hash.0.iter().take(8).fold(0, |number, byte| number << 8 | i64::from(*byte)) | i64::MIN | 1)
    }

    fn errand(&self) -> Result<Errand> {
        let tables = || {
            let tables = self
                .argument
                .split(',')
                .map(str::trim)
                .filter(|table| !table.is_empty())
                .map(str::to_owned)
                .collect_vec();
            ensure!(!tables.is_empty(), "{} needs a table's name for its argument", self.action);
            Ok(tables)
        };
        Ok(match self.action.as_str() {
            "sync" => Errand::Sync,
            "verify" => Errand::Verify,
            "snapshot" => Errand::Snapshot,
            "pause" => Errand::Pause(tables()?),
            "resume" => Errand::Resume(tables()?),
            "stop" => Errand::Stop,
            "query" if self.argument.starts_with('[') => {
                let words = serde_json::from_str::<Vec<String>>(&self.argument).ok().filter(|words| !words.is_empty());
                let mut words =
                    words.context("a query's argument is its name, or a JSON array of strings with the name first")?;
                Errand::Query(words.remove(0), words)
            }
            "query" => Errand::Query(self.argument.clone(), Vec::new()),
            other => bail!("there is no action {other}; use sync, verify, snapshot, pause, resume, stop or query"),
        })
    }

    fn outcome(&self, mail: &[Envelope], keys: &Keys) -> Option<Result<Outcome>> {
        let reply = mail.iter().find(|reply| reply.request.is_some() && reply.request == self.ticket)?;
        Some(reply.open::<Outcome>(keys).and_then(|outcome| {
            ensure!(Some(outcome.ticket) == self.ticket, "it is for another request");
            Ok(outcome)
        }))
    }
}

impl Envelope {
    pub(super) fn open<T: DeserializeOwned>(&self, keys: &Keys) -> Result<T> {
        codec::unpack(&keys.open(self.body.clone().unwrap_or_default())?)
    }
}

impl Node {
    pub(super) fn has_open_commands(&mut self) -> Result<bool> {
        Ok(!Command::select(&mut *self.db, "open", &[])?.is_empty())
    }

    /// `mail` was read before this is called, so a request that is in it has its row.
    pub(super) fn relay_commands(&mut self, hub: &mut Hub, roster: &Roster, mail: &[Envelope]) -> Result<()> {
        let (db, Identity { origin: sender, keys, name, .. }) = (&mut *self.db, &self.identity);
        for command in Command::select(db, "open", &[])?.iter().filter(|command| command.ticket.is_none()) {
            db.query(
                COMMANDS.get("give_ticket"),
                &[command.own_ticket(name).into(), roster.now.into(), command.id.into()],
            )?;
        }
        let mut open = HashSet::new();
        for mut command in Command::select(db, "open", &[])? {
            let Some(ticket) = command.ticket else { continue };
            let is_expired = roster.now - command.asked_at > LIFETIME;
            let order = command.errand().and_then(|errand| {
                ensure!(!is_expired, "it has waited for a week, and is given up");
                let recipient = roster.working_node(&command.node)?.origin;
                let sent_to =
                    mail.iter().find(|envelope| envelope.id == ticket).and_then(|sent| roster.find(sent.recipient));
                ensure!(
                    sent_to.is_none_or(Member::is_active),
                    "its node has been restored or replaced since; see whether it took effect, and ask again"
                );
                Ok(Order { ticket, recipient, asked_at: command.asked_at, id: command.id, errand })
            });
            match (command.outcome(mail, keys), order) {
                (Some(Ok(Outcome { rows: Some(_), .. })), _) if is_expired => {
                    command.advance(db, CommandState::Failed, Some("nobody fetched the result within a week"))?
                }
                (Some(Ok(_)), _) if command.state == CommandState::Answered => {}
                (Some(Ok(Outcome { answer: Ok(answer), rows, .. })), _) => {
                    command.advance(
                        db,
                        if rows.is_some() { CommandState::Answered } else { CommandState::Done },
                        Some(&answer),
                    )?;
                }
                (Some(Ok(Outcome { answer: Err(error), .. })), _) => {
                    command.advance(db, CommandState::Failed, Some(&error))?
                }
                (Some(Err(error)), _) => {
                    command.advance(db, CommandState::Failed, Some(&format!("its answer cannot be read: {error:#}")))?
                }
                (None, Err(error)) => command.advance(db, CommandState::Failed, Some(&format!("{error:#}")))?,
                (None, Ok(order)) => {
                    if mail.iter().all(|envelope| envelope.id != ticket) {
                        let body = Some(keys.seal(&codec::pack(&order)?));
                        match hub.post(&Envelope {
                            id: ticket,
                            sender: *sender,
                            recipient: order.recipient,
                            body,
                            ..Envelope::default()
                        }) {
                            Err(error) if ErrorKind::of(&error) == ErrorKind::Unique => {}
                            posted => posted?,
                        }
                    }
                    if command.state != CommandState::Sent {
                        command.advance(db, CommandState::Sent, None)?;
                    }
                }
            }
            open.extend(matches!(command.state, CommandState::Sent | CommandState::Answered).then_some(ticket));
        }
        let is_over = |envelope: &&Envelope| match envelope.request {
            None => envelope.sender == *sender && !open.contains(&envelope.id),
            Some(ticket) => envelope.recipient == *sender && !open.contains(&ticket),
        };
        hub.withdraw(mail.iter().filter(is_over).map(|envelope| envelope.id))
    }

    /// Adds a row to `rpl_commands` for each of `nodes`. Returns the id of the first, which names them all.
    pub fn submit(&mut self, nodes: &[String], action: &str, argument: &str, is_for_all: bool) -> Result<i64> {
        let (now, unnamed) = (store::now(&mut *self.db)? + self.identity.clock_offset, Value::from(Letter::draw_id()));
        let row = |node: &String| {
            vec![
                node.trim().into(),
                action.into(),
                argument.into(),
                Letter::draw_id().into(),
                now.into(),
                unnamed.clone(),
            ]
        };
        self.db.transact(Transaction::Edit, |db| {
            store::insert_rows(db, COMMANDS.get("add"), nodes.iter().map(row))?;
            let first: i64 =
                store::one_row(db, COMMANDS.get("first_of_batch"), std::slice::from_ref(&unnamed))?.int(0)?;
            db.query(COMMANDS.get("name_batch"), &[is_for_all.then_some(first).into(), unnamed.clone()]).map(|_| first)
        })
    }
}

/// A node and its hub, for a command that waits for answers while syncs go on.
pub struct Desk {
    pub node: Node,
    hub: Hub,
    roster: Roster,
    mail: Vec<Envelope>,
}

impl Desk {
    pub fn open(node: Node) -> Result<Self> {
        let mut hub = node.connect_hub(None)?;
        let roster = hub.roster(node.identity.origin).with_context(|| hub.context())?;
        roster.check_network(&node.identity).with_context(|| hub.context())?;
        Ok(Self { node, hub, roster, mail: Vec::new() })
    }

    /// The names of the other working nodes.
    pub fn peers(&self) -> Vec<String> {
        self.roster.peers(self.node.identity.origin).map(|peer| peer.name.clone()).sorted().dedup().collect()
    }

    /// Carries the open requests a step further, and returns those of `batch`.
    pub fn poll(&mut self, batch: i64) -> Result<Vec<Command>> {
        self.mail = self.hub.mail(self.node.identity.origin).with_context(|| self.hub.context())?;
        self.mail.retain(|envelope| envelope.body.is_some() && envelope.wanted.is_none());
        match self.node.relay_commands(&mut self.hub, &self.roster, &self.mail) {
            // A sync is at the same rows, and the next look will do.
            Err(error) if ErrorKind::of(&error) == ErrorKind::Busy => {}
            relayed => relayed?,
        }
        let commands = Command::select(&mut *self.node.db, "of_batch", &[batch.into(), batch.into()])?;
        ensure!(!commands.is_empty(), "there is no request {batch}; rpl_commands lists them");
        Ok(commands)
    }

    /// Streams the rows of an answered query from the hub, a piece at a time.
    pub fn read_result(&mut self, command: &Command, sink: &mut dyn ResultSink) -> Result<()> {
        let keys = &self.node.identity.keys;
        // A sync may have seen the answer since this has looked.
        let outcome = match command.outcome(&self.mail, keys) {
            None => command.outcome(&self.hub.mail(self.node.identity.origin)?, keys),
            outcome => outcome,
        };
        let letter = outcome
            .transpose()?
            .and_then(|outcome| outcome.rows)
            .context("its result is gone from the hub; ask again")?;
        let (shelf, db) = (Shelf::Hub(letter), &mut *self.hub.db);
        let header = shelf
            .opened(db, &[Span::header(place(letter))], keys)?
            .pop()
            .context("its result is gone from the hub; ask again")?
            .header;
        ensure!(header.id == place(letter), "another letter stands in the place of its result");
        let Letter::Result(columns, pieces) = codec::unpack(&shelf.blob(db, &header, &header.notes)?)? else {
            bail!("its answer is no result")
        };
        sink.columns(&columns)?;
        for parts in &pieces {
            Piece::deliver(&shelf.blob(db, &header, parts)?, columns.len(), sink)?;
        }
        Ok(())
    }

    /// Lets go of a result that has been read.
    pub fn finish(&mut self, command: &Command) -> Result<()> {
        command.clone().advance(&mut *self.node.db, CommandState::Done, Some(&command.answer))
    }
}
