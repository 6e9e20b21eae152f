//! Images of whole tables: for a peer that asks through the hub, or in a file for a node that has no link yet.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::Replicated;
use hubcap_engine::{Database, Transaction};
use hubcap_model::{Origin, Seen, SessionId};
use hubcap_session::archive::SessionFile;
use hubcap_session::{HEADER_PART, Header, Keys, Occasion, SessionKind, codec};
use itertools::Itertools;

use crate::held::Held;
use crate::hub::{Hub, Member, Roster};
use crate::mail::{self, Image, Invitation, Letter};
use crate::memo::Memo;
use crate::node::{Identity, Node, State};
use crate::pack::{AtRest, SessionBuilder};
use crate::published::Published;
use crate::shelf::{Shelf, Span};
use crate::{SyncOptions, SyncReport, conflicts, rows};

/// Encloses the retained sessions in `enclosed`.
pub fn write_image(
    rest: &mut AtRest<'_>,
    header: Header,
    tables: &[usize],
    enclosed: &Seen,
    invitation: Option<Invitation>,
) -> Result<Origin> {
    let (db, mut builder) = (&mut *rest.db, SessionBuilder::new(header));
    for table in tables.iter().map(|table| &rest.schema.tables[*table]) {
        rest.observer.start("copying", 0);
        let (keys, definition) =
            (rows::sorted_keys(db, table, &|_| true)?, table.definition(db.dialect(), Occasion::Published));
        builder.add_rows(db, table, Some(definition), &(0..table.fields.len()).collect_vec(), keys, rest.observer)?;
    }
    let spans = enclosed.iter().map(|last| Span::whole(last.origin, 1..=last.number)).collect_vec();
    let mut enclosures = Vec::new();
    for (session, part) in
        Shelf::Retained.list(db, &spans)?.into_iter().map(|(session, part, _)| (session, part)).sorted().dedup()
    {
        for bytes in Shelf::Retained.read(db, &[Span::parts(session, &(part..part + 1))])?.into_values().flatten() {
            enclosures.push(((session, part), builder.attach(db, &bytes)?));
        }
    }
    // A table that was not asked for is none of the reader's business.
    let is_imaged = |name: &str| rest.schema.table_named(name).is_some_and(|table| tables.contains(&table));
    let held = Held::read_all(db)?.into_iter().filter(|held| is_imaged(&held.table)).collect();
    let conflicts = conflicts::open(db)?
        .into_iter()
        .map(|open| open.conflict)
        .filter(|conflict| is_imaged(&conflict.table))
        .collect();
    let image =
        Image { provider: rest.identity.origin, held, conflicts, enclosures, invitation: invitation.map(Box::new) };
    Letter::Image(image).finish(rest, builder)
}

/// Shelves the enclosed sessions that this node lacks, and leaves the image to be adopted.
pub fn take_image(db: &mut dyn Database, memo: &mut Memo, header: &Header, image: &Image) -> Result<()> {
    let is_wanted = |session: &SessionId| image.invitation.is_some() || memo.floor.includes(*session);
    let sessions = image.enclosures.iter().map(|((session, _), _)| *session).dedup().filter(is_wanted);
    let present = Shelf::Retained.list(db, &sessions.map(Span::header).collect_vec())?;
    for (place, parts) in image
        .enclosures
        .iter()
        .filter(|((session, _), _)| is_wanted(session) && !present.contains(&(*session, HEADER_PART, 0)))
    {
        let bytes = Shelf::Retained.blob(db, header, parts)?;
        Shelf::Retained.remove(db, &[Span::parts(place.0, &(place.1..place.1 + 1))])?;
        Shelf::Retained.write(db, [(*place, bytes)])?;
    }
    memo.has_residues |= image.enclosures.iter().any(|((session, _), _)| memo.floor.includes(*session));
    memo.images.push(header.id.origin);
    memo.has_letters = true;
    Ok(())
}

/// A snapshot file, checked.
pub struct SnapshotFile {
    file: SessionFile,
    pub image: Image,
}

impl SnapshotFile {
    pub fn open(path: &Path, keys: &Keys) -> Result<Self> {
        let open = || {
            let mut file = SessionFile::open(path, keys)?;
            file.check_parts()?;
            let is_letter = file.header.kind == SessionKind::Letter && !file.header.notes.is_empty();
            match is_letter.then(|| codec::unpack(&file.blob(&file.header.notes.clone())?)).transpose()? {
                Some(Letter::Image(image)) if image.invitation.is_some() => Ok(Self { file, image }),
                _ => bail!("it is no snapshot; make one with `hubcap snapshot`"),
            }
        };
        open().with_context(|| path.display().to_string())
    }

    pub fn header(&self) -> &Header {
        &self.file.header
    }

    pub fn invitation(&self) -> &Invitation {
        self.image.invitation.as_ref().expect("`open` has checked")
    }
}

impl Node {
    /// Lists the node `name` on the hub, which reserves its ids, and writes the file that it joins with. Returns the rows.
    pub fn snapshot(&mut self, path: &Path, name: &str) -> Result<usize> {
        let name = Identity::checked_name(name)?;
        ensure!(!path.exists(), "{} exists already; name another file", path.display());
        let mut report = self.sync(&SyncOptions::default())?;
        report.failure.take().map_or(Ok(()), Err)?;
        if let Some(table) = (0..self.schema.tables.len()).find(|table| !self.vouches_for(*table)) {
            bail!(
                "this node does not have table {} as the network has it; make the snapshot on another node",
                self.schema.tables[table].name()
            );
        }
        let is_unfit =
            |table: &&Replicated| table.plan.paused_until.is_some() || !self.memo.care_of(table).gaps.is_empty();
        let unfit = self
            .schema
            .tables
            .iter()
            .find(is_unfit)
            .or(self.tables_in(State::Adopt).first().map(|table| &self.schema.tables[*table]));
        if let Some(table) = unfit {
            bail!(
                "table {} is paused or waits for a peer's rows; make the snapshot later, or on another node",
                table.name()
            );
        }
        let mut hub = self.connect_hub(None)?;
        let member = reserve(&mut hub, name).with_context(|| hub.context())?;
        let tables = self.tables_in(State::Live);
        let letter = self.at_rest(&mut report, |rest| {
            let Memo { floor, members, retention, .. } = rest.memo.clone();
            let invitation = Invitation {
                member,
                hub: rest.identity.hub.clone(),
                floor,
                members,
                retention,
                published: Published::read(rest.db)?,
            };
            write_image(rest, Letter::start(rest.identity, rest.heads), &tables, &rest.heads.seen(), Some(invitation))
        })?;
        let rows = Letter::header(&mut *self.db, letter)?.rows();
        self.write_file(mail::place(letter), path).with_context(|| format!("cannot write {}", path.display()))?;
        Shelf::Retained.remove(&mut *self.db, &[Span::of(mail::place(letter))]).map(|()| rows)
    }

    fn vouches_for(&self, table: usize) -> bool {
        !self.memo.is_partial(&self.schema, table) && !self.memo.care_of(&self.schema.tables[table]).has_strayed
    }

    /// Makes an image that stays on the hub, so that a node which joins need not wait for a peer. Returns its rows.
    pub(crate) fn publish_image(&mut self, roster: &Roster, report: &mut SyncReport) -> Result<usize> {
        let is_fit = |table: &usize| {
            let replicated = &self.schema.tables[*table];
            self.vouches_for(*table)
                && replicated.plan.paused_until.is_none()
                && self.memo.care_of(replicated).gaps.is_empty()
        };
        let tables = self.tables_in(State::Live).into_iter().filter(is_fit).collect_vec();
        ensure!(!tables.is_empty(), "this node has no table as the network has it; ask another");
        self.drop_history(&roster.floor())?;
        let letter = self.at_rest(report, |rest| {
            let floor = rest.memo.floor.clone();
            let letter = write_image(rest, Letter::start(rest.identity, rest.heads), &tables, &floor, None)?;
            Ok(*rest.memo.standing_image.insert(letter))
        })?;
        Ok(Letter::header(&mut *self.db, letter)?.rows())
    }

    /// Stores the file part by part, so that a run that is stopped goes on where it was.
    pub(crate) fn take_snapshot(&mut self, SnapshotFile { file, image }: SnapshotFile) -> Result<()> {
        let Some(Invitation { floor, members, .. }) = image.invitation.as_deref() else { return Ok(()) };
        let header = file.header.clone();
        if self.memo.images.contains(&header.id.origin) || self.tables_in(State::Adopt).is_empty() {
            return Ok(());
        }
        self.start_over(floor, members, None)?;
        self.observer.start("reading", header.bytes());
        self.store_file(file)?;
        self.memo.amend(&mut *self.db, Transaction::Write, |db, memo| take_image(db, memo, &header, &image))
    }
}

/// A name that was reserved and never used can have another snapshot.
fn reserve(hub: &mut Hub, name: String) -> Result<Member> {
    let (roster, reports) = (hub.roster(Origin(0))?, hub.reports()?);
    let is_unused = |member: &&Member| {
        member.is_called(&name)
            && !member.is_unfinished()
            && member.last_session == 0
            && !reports.contains_key(&member.origin)
    };
    if let Some(member) = roster.members.iter().find(is_unused) {
        return Ok(member.listing());
    }
    let member = Member { origin: Identity::draw_origin(), name, last_contact: Some(roster.now), ..Member::default() };
    Ok(Member { slot: hub.register(&member)?, ..member })
}
