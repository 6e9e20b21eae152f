//! Letters through the hub.
//!
//! The memo says which requests and answers this node has out. Each sync makes the hub agree with that, so any step can
//! be repeated, and a hub that has lost them gets them again. A request stays until its sender withdraws it, and its
//! replies go with it.

mod answering;
mod asking;
mod damage;
mod letter;
mod obeying;
mod ordering;

use std::rc::Rc;

use anyhow::{Result, ensure};
use hubcap_engine::{Database, Row, Transaction};
use hubcap_model::{Millis, Origin, Seen, SessionId, Value};
use hubcap_session::{Header, TableChanges};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::hub::{self, Hub, Roster};
use crate::node::Node;
use crate::shelf::{Sealed, Shelf, Span};
use crate::store::{self, Columns};
use crate::{SyncOptions, SyncReport, Tally, snapshot};

pub use asking::Inquiry;
pub use damage::Call;
pub use letter::*;
pub use ordering::{COMMANDS, Command, CommandState, Desk};

/// A request for anyone is left to its taker for this long.
const TAKEN_FOR: Millis = 60 * 60 * 1000;
const ANYONE: Origin = Origin(0);
/// The recipient of an image that waits on the hub. No sync looks at it unless it needs one.
const JOINERS: Origin = Origin(-1);

/// A row of `rpl_hub_mail`.
#[derive(Clone, Default)]
struct Envelope {
    id: Origin,
    sender: Origin,
    recipient: Origin,
    request: Option<Origin>,
    refusal: Option<Refusal>,
    taker: Option<(Origin, Millis)>,
    /// Instead of all that, it may ask anyone for a session that is damaged on the hub.
    wanted: Option<SessionId>,
    /// Or it is a remote request, or the outcome of one, and this is sealed.
    body: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Refusal {
    /// The node does not have the tables or columns.
    Lacks = 1,
    /// It has only some of their rows.
    Partial = 2,
    /// It has them, but cannot vouch for them now.
    Unsure = 3,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answered {
    letter: Origin,
    request: Origin,
    asker: Origin,
}

impl Hub {
    fn mail(&mut self, node: Origin) -> Result<Vec<Envelope>> {
        let envelope = |row: &Row| {
            Ok(Envelope {
                id: row.origin(0)?,
                sender: row.origin(1)?,
                recipient: row.origin(2)?,
                request: Some(row.origin(3)?).filter(|request| request.0 < 0),
                wanted: Some(SessionId { origin: row.origin(3)?, number: row.int(4)? })
                    .filter(|session| session.origin.0 > 0),
                refusal: [Refusal::Lacks, Refusal::Partial, Refusal::Unsure]
                    .into_iter()
                    .find(|refusal| row[4].as_int() == Some(*refusal as i64)),
                taker: row.origin(5).ok().zip(row[6].as_int()),
                body: row.bytes(7).ok().map(<[u8]>::to_vec),
            })
        };
        self.db.query(hub::SQL.get("mail"), &[node.into(), node.into()])?.iter().map(envelope).collect()
    }

    fn post(&mut self, envelope: &Envelope) -> Result<()> {
        let Envelope { id, sender, recipient, request, refusal, wanted, .. } = *envelope;
        let subject = wanted.unwrap_or(SessionId {
            origin: request.unwrap_or_default(),
            number: refusal.map_or(0, |refusal| refusal as u32),
        });
        let row = [
            id.into(),
            sender.into(),
            recipient.into(),
            subject.origin.into(),
            subject.number.into(),
            envelope.body.clone().into(),
        ];
        self.db.query(hub::SQL.get("post"), &row).map(|_| ())
    }

    fn withdraw(&mut self, letters: impl Iterator<Item = Origin>) -> Result<()> {
        store::for_ids(&mut *self.db, hub::SQL.get("withdraw"), &letters.map(Value::from).collect_vec()).map(|_| ())
    }

    /// Says whether `node` has the request now.
    fn take(&mut self, request: Origin, node: Origin, until: Millis) -> Result<bool> {
        let sql = store::in_dialect(&*self.db, hub::SQL.get("take"));
        self.db.query(&sql, &[node.into(), until.into(), request.into(), node.into()])?;
        Ok(self.db.query(hub::SQL.get("taker"), &[request.into()])? == [[node.into()]])
    }
}

impl Node {
    /// Answers the peers' requests, acts on their answers, and asks what this node needs to know.
    pub(crate) fn correspond(
        &mut self,
        hub: &mut Hub,
        roster: &mut Roster,
        options: &SyncOptions,
        report: &mut SyncReport,
    ) -> Result<()> {
        if self.memo.recovery.is_some() {
            return Ok(());
        }
        let has_mail = roster.has_mail || self.memo.has_letters || self.has_open_commands()?;
        let mail = if has_mail { hub.mail(self.identity.origin)? } else { Vec::new() };
        let (complaints, mail): (Vec<_>, Vec<_>) = mail.into_iter().partition(|envelope| envelope.wanted.is_some());
        let (orders, mail): (Vec<_>, Vec<_>) = mail.into_iter().partition(|envelope| envelope.body.is_some());
        self.mend_damage(hub, roster, &complaints, report)?;
        self.listen_for_deaf()?;
        self.count_from_baselines(report)?;
        self.read_replies(hub, roster, &mail, report)?;
        self.answer_requests(hub, roster, &mail, report)?;
        if has_mail {
            self.relay_commands(hub, roster, &orders)?;
            self.obey(hub, roster, &orders, options, report)?;
        }
        self.forget_clean_verification()?;
        self.take_standing_image(hub, report)?;
        self.ask(roster, report)?;
        if mail.is_empty() && !self.memo.has_letters {
            return Ok(());
        }
        report.packed += self.pack(&mut report.problems)?;
        // A letter is read only by a node that has all the sessions that its writer had.
        self.upload(hub, roster, report)?;
        self.post(hub, roster, &mail)
    }

    /// Takes an image that a peer has left on the hub, if one has tables that this node waits for.
    fn take_standing_image(&mut self, hub: &mut Hub, report: &mut SyncReport) -> Result<()> {
        let awaited = self.awaiting_images()?;
        if awaited.is_empty() || !self.memo.images.is_empty() {
            return Ok(());
        }
        for row in hub.db.query(hub::SQL.get("standing_images"), &[])? {
            let letter = row.origin(0)?;
            let headers = Shelf::Hub(letter)
                .opened(&mut *hub.db, &[Span::header(place(letter))], &self.identity.keys)
                .unwrap_or_default();
            let is_awaited = |changes: &TableChanges| {
                self.schema.table_named(&changes.layout.table).is_some_and(|table| awaited.contains(&table))
            };
            let is_of_use = |Sealed { header, .. }: &Sealed| {
                header.seen.covers(&self.memo.floor)
                    && self.heads.seen().covers(&header.seen)
                    && header.tables.iter().any(is_awaited)
            };
            if headers.iter().any(is_of_use)
                && let Some((header, Letter::Image(image))) = self.fetch(hub, letter)?
            {
                self.memo.amend(&mut *self.db, Transaction::Write, |db, memo| {
                    memo.inquiries.retain(|inquiry| inquiry.purpose != Purpose::Load);
                    snapshot::take_image(db, memo, &header, &image)
                })?;
                return self.catch_up(report);
            }
        }
        Ok(())
    }

    fn fetch(&mut self, hub: &mut Hub, letter: Origin) -> Result<Option<(Rc<Header>, Letter)>> {
        self.memo.change(&mut *self.db, |memo| memo.has_letters = true)?;
        self.carry(hub, false, letter)?.then(|| Letter::read(&mut *self.db, letter)).transpose()
    }

    /// Says whether the letter arrived whole. Its sender may be withdrawing it just now.
    fn carry(&mut self, hub: &mut Hub, is_upload: bool, letter: Origin) -> Result<bool> {
        let mut tally = Tally::default();
        let damaged =
            self.transfer(hub, is_upload, &mut tally).run(&mut Seen::default(), &[place(letter)].into_iter().collect());
        self.mailed += tally;
        Ok(damaged?.is_empty())
    }

    fn post(&mut self, hub: &mut Hub, roster: &Roster, mail: &[Envelope]) -> Result<()> {
        let (sender, is_listed) =
            (self.identity.origin, |letter: Origin| mail.iter().any(|envelope| envelope.id == letter));
        self.memo.change(&mut *self.db, |memo| memo.answers.retain(|answer| is_listed(answer.request)))?;
        if let Some(letter) = self.memo.standing_image
            && !Letter::header(&mut *self.db, letter)?.seen.covers(&roster.floor())
        {
            self.memo.change(&mut *self.db, |memo| memo.standing_image = None)?;
        }
        let standing =
            self.memo.standing_image.map(|id| Envelope { id, sender, recipient: JOINERS, ..Envelope::default() });
        let requests = self.memo.inquiries.iter().map(|inquiry| Envelope {
            id: inquiry.letter,
            sender,
            recipient: inquiry.peer.unwrap_or(ANYONE),
            ..Envelope::default()
        });
        let answers = self.memo.answers.iter().map(|answer| Envelope {
            id: answer.letter,
            sender,
            recipient: answer.asker,
            request: Some(answer.request),
            ..Envelope::default()
        });
        let outgoing = requests.chain(answers).chain(standing).collect_vec();
        let results = self.memo.results.clone();
        let is_out =
            |letter: Origin| results.contains(&letter) || outgoing.iter().any(|envelope| envelope.id == letter);
        let is_over = |envelope: &&Envelope| match envelope.request {
            None => envelope.sender == sender && !is_out(envelope.id),
            Some(request) => envelope.recipient == sender && !is_out(request),
        };
        hub.withdraw(mail.iter().filter(is_over).map(|envelope| envelope.id))?;
        for envelope in outgoing.iter().filter(|envelope| !is_listed(envelope.id)) {
            envelope.request.map(|request| hub.take(request, sender, roster.now + TAKEN_FOR)).transpose()?;
            ensure!(self.carry(hub, true, envelope.id)?, "a letter is damaged in this node's rpl_blob");
            hub.post(envelope)?;
            envelope.request.map(|request| hub.take(request, sender, Millis::MAX)).transpose()?;
        }
        clear_letters(&mut *hub.db, Shelf::Hub(sender), &is_out)?;
        let baselines = self.memo.care.values().filter_map(|care| care.baseline);
        let unread = self
            .memo
            .images
            .iter()
            .copied()
            .chain(self.memo.corrections)
            .chain(self.memo.fetched)
            .chain(baselines)
            .collect_vec();
        let is_open = |letter| mail.iter().any(|envelope| envelope.id == letter && !is_over(&envelope));
        let has_letters = clear_letters(&mut *self.db, Shelf::Retained, &|letter| {
            is_out(letter) || unread.contains(&letter) || is_open(letter)
        })?;
        self.memo.change(&mut *self.db, |memo| memo.has_letters = has_letters)
    }
}

/// Says whether any is left.
pub fn clear_letters(db: &mut dyn Database, shelf: Shelf, is_kept: &dyn Fn(Origin) -> bool) -> Result<bool> {
    let (kept, over): (Vec<_>, Vec<_>) = shelf.letters(db)?.into_iter().partition(|letter| is_kept(*letter));
    shelf.remove(db, &over.into_iter().map(|letter| Span::of(place(letter))).collect_vec())?;
    Ok(!kept.is_empty())
}
