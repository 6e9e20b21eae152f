//! Chooses the sessions to apply together, and wraps them in their transaction.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use anyhow::{Result, bail};
use hubcap_engine::{Database, DbError, ErrorKind, Transaction};
use hubcap_model::{Key, Origin, Seen, SessionId};
use hubcap_session::codec::{self, Hash};
use hubcap_session::{Header, Note};
use itertools::Itertools;

use super::adoption::Adoption;
use super::purges::{Entangled, Purge};
use super::slices::{self, Slice, Sliced, Slicing, Turn};
use super::writing::Poisoned;
use super::{Applying, Ledger};
use crate::conflicts::{self, Found};
use crate::held::{Action, Step, Waiting};
use crate::mail::Letter;
use crate::memo::{Memo, Slot};
use crate::node::{Head, Heads, Node, SQL, State};
use crate::rows::Rows;
use crate::schema::Schema;
use crate::scoping::Kin;
use crate::shelf::{self, Sealed, Shelf, Span};
use crate::subset::{Crossings, Place};
use crate::timeline::{Reader, Timeline, WholeHistory};
use crate::truncation::{self, Moment};
use crate::{Tally, logs, store};

/// Sessions are folded into one transaction up to this weight. Their keys may overlap, so all of it can be in memory.
const BATCH_WEIGHT: usize = 24 << 20;
/// How often a batch starts over after the engine chose it as the victim of a deadlock.
const DEADLOCK_RETRIES: usize = 5;

#[derive(Default)]
pub struct Applied {
    pub tally: Tally,
    pub packed: Tally,
    pub new_conflicts: usize,
    /// The first and last session of each run that stored sessions wait for.
    pub missing: Vec<(SessionId, u32)>,
    /// Names of origins, from the sessions that wait.
    pub names: HashMap<hubcap_model::Origin, String>,
}

/// What one transaction applies.
pub(super) enum Work<'a> {
    Sessions(&'a [Sealed]),
    Adoption(&'a Adoption),
    /// A letter of this node's to itself, with a peer's values for new columns.
    Corrections(Rc<Header>),
    /// A peer's letter with rows that have moved into a filter.
    Fetched(Origin),
}

/// One attempt at that.
pub(super) struct Batch {
    /// These two as they will be once it has committed.
    pub heads: Heads,
    pub memo: Memo,
    is_entangled: bool,
    poisoned: HashMap<(usize, Key), String>,
    pub new_conflicts: usize,
    has_entries: bool,
    evicted: usize,
    fetched: Option<HashSet<Place>>,
    is_adoption: bool,
    /// What it is called if it goes in slices, and whether one has been committed.
    sliced: Option<Sliced>,
    has_slices: bool,
}

/// One merge of changes into the tables.
#[derive(Default)]
pub(super) struct Pass {
    pub sessions: Vec<Rc<Header>>,
    /// Their other tables are passed over.
    pub tables: Vec<usize>,
    /// The sessions that the rows of those tables reflect. `None` if they are about to be replaced.
    pub applied: Option<Seen>,
    /// Tables whose rows are earlier versions of the incoming ones.
    pub copies: Vec<usize>,
    /// These come before the changes.
    pub steps: Vec<(usize, Key, Step)>,
    pub found: Vec<Found>,
}

impl Node {
    /// Applies every stored session whose predecessors are here, and tries the held rows again.
    pub(crate) fn apply(&mut self, problems: &mut Vec<String>) -> Result<Applied> {
        let mut applied = Applied::default();
        // A lost session must not be applied before the logs are rid of what it carried.
        if self.memo.recovery.as_ref().is_some_and(|recovery| !recovery.is_sifted()) {
            return Ok(applied);
        }
        self.turn = Turn::begin();
        match self.memo.slice.clone().map(|slice| slice.work) {
            Some(Sliced::Session(id)) => {
                let sealed = Shelf::Retained.sealed(&mut *self.db, &[Span::header(id)])?;
                self.apply_sessions(&sealed, &mut applied, problems)?;
            }
            Some(Sliced::Adoption(ids, image)) => self.resume_adoption(&ids, image, &mut applied, problems)?,
            None => {}
        }
        if let Some(letter) = self.memo.corrections {
            let header = Letter::header(&mut *self.db, letter)?;
            self.apply_batch(&Work::Corrections(header), &mut applied, problems)?;
        }
        let (page_size, mut blocked) = (shelf::headers_at_once(self.memo.members.len()), Vec::new());
        for page in shelf::unapplied_pages(&mut *self.db, &self.heads.seen(), page_size)? {
            blocked.extend(self.apply_page(&page, &mut applied, problems)?);
            if self.allowance.is_spent {
                return Ok(applied);
            }
        }
        applied.missing = missing(&self.heads.seen(), &blocked);
        applied.names = blocked.iter().map(|sealed| (sealed.header.id.origin, sealed.header.node.clone())).collect();
        if let Some(letter) = self.memo.fetched {
            self.apply_batch(&Work::Fetched(letter), &mut applied, problems)?;
        }
        self.adopt(&mut applied, problems).map(|()| applied)
    }

    /// Returns the sessions that must wait.
    fn apply_page(&mut self, page: &[Span], applied: &mut Applied, problems: &mut Vec<String>) -> Result<Vec<Sealed>> {
        let mut seen = self.heads.seen();
        let mut heads = self.heads.clone();
        let (mut ready, blocked): (Vec<_>, Vec<_>) = Shelf::Retained.sealed(&mut *self.db, page)?.into_iter().partition(|sealed| {
            let header = &sealed.header;
            let is_ready = header.seen.iter().all(|id| seen.includes(id));
            let is_next = is_ready && [header.predecessor, Hash::default()].contains(&heads.hash_of(header.id.origin));
            if is_next {
                seen.advance(header.id);
                heads.set(header.id.origin, head_of(sealed));
            } else if is_ready {
                let (number, node) = (header.id.number, &header.node);
                problems.push(format!("session {number} of {node} does not follow the one applied before it; two databases run as {node}"));
            }
            is_next
        });
        // Whatever is being loaded or recovered needs every session.
        if self.memo.recovery.is_none() && !self.states.contains(&State::Adopt) {
            ready.truncate(self.allowance.admit(ready.iter().map(|sealed| sealed.header.rows())));
        }
        problems.extend(self.mismatches(&ready));

        if !ready.is_empty() {
            self.arrange_ids(&ready.iter().map(|sealed| &*sealed.header).collect_vec(), false)?;
            self.skip_taken_ids(&ready.iter().map(|sealed| Rc::clone(&sealed.header)).collect_vec())?;
        }
        let counts = self.counts()?;
        let mut rest = ready.as_slice();
        let has_leavers = self.kept.is_some() && !Crossings::load(&mut *self.db, &self.schema)?.leaving.is_empty();
        if !ready.is_empty() || counts.held + counts.busy > 0 || has_leavers {
            self.observer.start("applying", ready.iter().map(|sealed| sealed.header.rows()).sum());
            loop {
                self.apply_sessions(next_batch(&mut rest), applied, problems)?;
                if rest.is_empty() {
                    break;
                }
            }
        }
        Ok(blocked)
    }

    fn apply_sessions(&mut self, sessions: &[Sealed], applied: &mut Applied, problems: &mut Vec<String>) -> Result<()> {
        self.apply_batch(&Work::Sessions(sessions), applied, problems)?;
        applied.tally +=
            sessions.iter().map(|sealed| Tally { sessions: 1, rows: sealed.header.rows(), bytes: 0 }).sum();
        Ok(())
    }

    /// Columns that other nodes merge differently.
    fn mismatches(&self, sessions: &[Sealed]) -> Vec<String> {
        let layouts = sessions
            .iter()
            .flat_map(|sealed| sealed.header.tables.iter().map(|table| (&sealed.header.node, &table.layout)));
        let latest: HashMap<_, _> = layouts.map(|(node, layout)| ((node, &layout.table), layout)).collect();
        let mut problems = Vec::new();
        for ((node, name), layout) in latest {
            let Some(table) = self.schema.table_named(name).filter(|table| self.states[*table] == State::Live) else {
                continue;
            };
            let table = &self.schema.tables[table];
            for field in &layout.fields {
                if table.field_named(&field.name).is_some_and(|ours| table.counters[ours] != field.counter) {
                    let column = format!("{}.{}", table.name(), field.name);
                    problems.push(format!(
                        "{column} is a counter on only one of {node} and this node; make rpl_fields agree"
                    ));
                }
            }
        }
        problems.into_iter().sorted().collect()
    }

    pub(super) fn apply_batch(
        &mut self,
        work: &Work<'_>,
        applied: &mut Applied,
        problems: &mut Vec<String>,
    ) -> Result<()> {
        let (mut poisoned, mut is_entangled, mut deadlocks) = (HashMap::new(), false, 0);
        let batch = loop {
            let (heads, memo) = (self.heads.clone(), self.memo.clone());
            let mut batch = Batch {
                heads,
                memo,
                is_entangled,
                poisoned: poisoned.clone(),
                new_conflicts: 0,
                has_entries: false,
                evicted: 0,
                fetched: None,
                is_adoption: matches!(work, Work::Adoption(_)),
                sliced: self.slice_name(work),
                has_slices: false,
            };
            if self.db.capabilities().single_writer {
                self.turn.give_way_if_over();
            }
            self.observer.reached("apply.before_begin")?;
            self.db.begin(Transaction::Write)?;
            let Err(error) = self.apply_within(work, &mut batch).and_then(|()| self.db.commit()) else { break batch };
            let _ = self.db.rollback();
            if batch.sliced.is_some()
                && let Ok(memo) = Slot::Memo.read(&mut *self.db)
            {
                self.memo = memo;
            }
            let is_deadlock =
                error.downcast_ref::<DbError>().is_some_and(|error| error.kind == ErrorKind::Busy && error.rolled_back);
            match error.downcast::<Poisoned>() {
                Ok(Poisoned { table, key, reason }) => _ = poisoned.insert((table, key), reason),
                Err(error) if error.is::<Entangled>() => is_entangled = true,
                Err(_) if is_deadlock && deadlocks < DEADLOCK_RETRIES => deadlocks += 1,
                Err(error) => return Err(error),
            }
        };
        (self.heads, self.memo) = (batch.heads, batch.memo);
        if let Work::Adoption(adoption) = work {
            adoption.tables.iter().for_each(|table| self.states[*table] = State::Live);
        }
        applied.new_conflicts += batch.new_conflicts;
        self.news.extend(
            (batch.evicted > 0).then(|| format!("took out {} row(s) that have left its filter", batch.evicted)),
        );
        self.observer.reached("apply.after_commit")?;
        // A revival must be a session before anything else is merged with its row.
        if batch.has_entries || batch.sliced.is_some() || matches!(work, Work::Adoption(_)) {
            applied.packed += self.pack(problems)?;
        }
        Ok(())
    }

    /// Keys move before anything else is written, and what that leaves in memory cannot be saved.
    fn slice_name(&self, work: &Work<'_>) -> Option<Sliced> {
        let name = match work {
            Work::Sessions([Sealed { header, .. }])
                if header.blobs().all(|blob| blob.rekeys == 0) && slices::is_large(std::slice::from_ref(header)) =>
            {
                Sliced::Session(header.id)
            }
            Work::Adoption(adoption) => adoption.slice_name(&self.schema)?,
            _ => return None,
        };
        // Nobody waits for a mirror, and its files stay locked throughout.
        (self.db.capabilities().single_writer && !self.db.capabilities().is_mirror).then_some(name)
    }

    fn apply_within(&mut self, work: &Work<'_>, batch: &mut Batch) -> Result<()> {
        let tables = self.states.iter().positions(|state| *state != State::Adopt).collect();
        let live = Pass { tables, applied: Some(self.heads.seen()), ..Pass::default() };
        match work {
            Work::Adoption(adoption) => self.adopt_within(adoption, batch)?,
            Work::Corrections(letter) => {
                batch.memo.corrections = None;
                self.pass(Pass { sessions: vec![Rc::clone(letter)], ..live }, batch)?;
            }
            Work::Fetched(letter) => self.take_fetched(*letter, batch)?,
            Work::Sessions(sealed) => {
                sealed.iter().for_each(|sealed| batch.heads.set(sealed.header.id.origin, head_of(sealed)));
                let sessions = sealed.iter().map(|sealed| Rc::clone(&sealed.header)).collect_vec();
                let recovered =
                    batch.memo.recovery.take_if(|recovery| sessions.iter().any(|session| session.id == recovery.lost));
                let steps = recovered
                    .filter(|_| self.memo.slice.is_none())
                    .map(|recovery| recovery.steps(&self.schema))
                    .unwrap_or_default();
                let found = notes(&mut *self.db, sealed)?;
                self.pass(Pass { sessions, steps, found, ..live }, batch)?;
                let db = &mut *self.db;
                let now = store::now(db)?;
                batch.heads.save(db, &self.heads)?;
                let kin = Kin::of(&self.identity, &self.memo);
                let foreign =
                    sealed.iter().filter(|sealed| !kin.wrote(&sealed.header)).flat_map(|sealed| &sealed.header.tables);
                let changed = foreign
                    .filter(|changes| !changes.blobs.is_empty())
                    .filter_map(|changes| self.schema.table_named(&changes.layout.table));
                for table in changed.map(|table| &self.schema.tables[table]).filter(|table| table.only_sends()) {
                    batch.memo.care_for(table).is_incomplete = true;
                }
                batch.memo.take_in(db, sealed.iter().map(|sealed| &*sealed.header))?;
                let received = sealed.iter().map(|Sealed { header, .. }| {
                    vec![
                        header.id.origin.into(),
                        header.id.number.into(),
                        now.into(),
                        header.highest_stamp.into(),
                        header.rows().into(),
                    ]
                });
                store::insert_rows(db, SQL.get("add_received"), received)?;
            }
        }
        for table in self.schema.subsets() {
            batch.memo.care_for(&self.schema.tables[table]).is_sifted = true;
        }
        if batch.memo.slice.take().is_some() || batch.has_slices {
            Slot::Memo.write(&mut *self.db, &batch.memo)?;
        }
        batch.memo.save(&mut *self.db, &self.memo)?;
        self.db.files().map_or(Ok(()), |files| files.flush())?;
        self.observer.reached("apply.before_commit")
    }

    /// The rows are as of the letter, so the sessions that are newer are applied to them once more.
    fn take_fetched(&mut self, letter: Origin, batch: &mut Batch) -> Result<()> {
        let (schema, heads) = (Rc::clone(&self.schema), self.heads.seen());
        batch.memo.fetched = None;
        let (header, Letter::Fetched(held)) = Letter::read(&mut *self.db, letter)? else {
            bail!("rpl_blob has been edited")
        };
        let tables = schema.subsets();
        if !header.seen.covers(&self.memo.floor)
            || !heads.covers(&header.seen)
            || tables.iter().any(|table| self.states[*table] != State::Live)
        {
            return Ok(());
        }
        let db = &mut *self.db;
        Crossings { asked: BTreeSet::new(), ..Crossings::load(db, &schema)? }.save(db, &schema)?;
        let (mut steps, waiting) = (Vec::new(), Waiting::load(db, &schema)?);
        for held in &held {
            let Some(table) = schema.table_named(&held.table).filter(|table| tables.contains(table)) else { continue };
            if waiting.at(table, &held.key).is_empty()
                && !Rows::keys_only(db, &schema.tables[table], &[&held.key])?.has(0)
            {
                steps.push((table, held.key.clone(), held.step_for(&schema.tables[table])));
            }
        }
        let later = Shelf::Retained.headers(db, &Span::headers_between(&header.seen, &heads))?;
        let applied = Some(header.seen.clone());
        batch.fetched = Some(HashSet::new());
        self.pass(Pass { sessions: vec![header], tables: tables.clone(), ..Pass::default() }, batch)?;
        batch
            .fetched
            .iter_mut()
            .for_each(|fetched| fetched.extend(steps.iter().map(|(table, key, _)| (*table, key.clone()))));
        self.pass(Pass { sessions: later, tables, applied, steps, ..Pass::default() }, batch)
    }

    pub(super) fn pass(&mut self, pass: Pass, batch: &mut Batch) -> Result<()> {
        let unkept = self
            .unkept_sessions(&batch.heads.seen())?
            .map(|sessions| Timeline::of_each(&self.schema, &sessions))
            .transpose()?;
        let (schema, next_session, db) = (&*self.schema, self.next_session(), &mut *self.db);
        let nearby =
            pass.applied.as_ref().map_or(Ok(Vec::new()), |applied| nearby_sessions(db, &pass.sessions, applied))?;
        let mut incoming = Timeline::of_each(schema, &pass.sessions)?;
        (0..incoming.len())
            .filter(|table| !pass.tables.contains(table))
            .for_each(|table| incoming[table] = Timeline::default());
        let kin = Kin::of(&self.identity, &self.memo);
        // Files that only send are right as they are, however old their mirror was.
        let is_mirror = db.capabilities().is_mirror;
        for table in (0..incoming.len()).filter(|table| schema.tables[*table].only_sends() && !batch.is_adoption) {
            incoming[table] = incoming[table].only(|session, _| !is_mirror && kin.wrote(session));
        }
        let is_sifted = (0..incoming.len())
            .map(|table| schema.is_subset(table) || (batch.is_adoption && self.memo.is_partial(schema, table)));
        let mut ledger = Ledger { found: pass.found, ..Ledger::load(db, schema)? };
        let first = pass.sessions.first().map(|session| session.id);
        let resumed = self.memo.slice.clone().filter(|slice| slice.pass == first);
        let purge = if resumed.is_some() { Purge::stored(db, schema)? } else { Purge::default() };
        let position = resumed
            .or_else(|| Some(Slice { work: batch.sliced.clone()?, pass: first, done: Vec::new(), reached: None }));
        let slicing =
            position.map(|position| Slicing { position, memo: &self.memo, turn: &mut self.turn, has_committed: false });
        pass.steps.into_iter().for_each(|(table, key, step)| ledger.waiting.add(table, key, step));
        let had_steps = ledger.waiting.tables.iter().map(|steps| !steps.is_empty()).collect_vec();
        let written = (0..incoming.len()).filter(|table| !incoming[*table].is_empty() || had_steps[*table]);
        if let Some(files) = db.files() {
            let may_lose_rows = schema.subsets().into_iter().filter(|_| !ledger.crossings.leaving.is_empty());
            files.hold(&written.clone().chain(may_lose_rows).map(|table| &schema.tables[table]).collect_vec())?;
        }
        let (pending, now) = (logs::all_pending(db, &schema.logs)?, store::now(db)?);
        db.begin_apply(&schema.tables, &schema.catalogue)?;
        let mut applying = Applying {
            db,
            schema,
            observer: &*self.observer,
            next_session,
            now,
            reader: Reader::new(Shelf::Retained),
            incoming: &incoming,
            nearby: &Timeline::of_each(schema, &nearby)?,
            whole_history: WholeHistory::of(self.heads.seen()).without(if pass.applied.is_none() {
                &pass.tables
            } else {
                &[]
            }),
            sessions: pass.sessions.iter().map(|session| (session.id, Rc::clone(session))).collect(),
            older_sessions: HashMap::new(),
            is_copy: (0..schema.tables.len()).map(|table| pass.copies.contains(&table)).collect(),
            is_sifted: is_sifted.collect(),
            unkept: unkept.as_deref(),
            evicted: 0,
            is_following: !batch.is_adoption,
            fetched: batch.fetched.as_mut(),
            pending,
            moved: vec![HashSet::new(); schema.tables.len()],
            vacated: vec![HashMap::new(); schema.tables.len()],
            poisoned: &batch.poisoned,
            is_posting: false,
            purge: Some(purge),
            is_entangled: batch.is_entangled,
            slicing,
            deletes_put_off: 0,
            heads: &batch.heads,
            new_conflicts: 0,
            kept_losses: ledger.found.len(),
            ledger,
        };
        applying.run()?;
        let Applying { ledger, new_conflicts: stored_early, slicing, evicted, .. } = applying;
        batch.evicted += evicted;
        if let Some(slicing) = slicing {
            batch.has_slices |= slicing.has_committed;
            Slot::Purge.clear(db)?;
        }
        db.end_apply()?;
        truncation::watch(db, schema, &mut batch.memo, written, Moment::Apply)?;
        let (new_conflicts, has_entries) = ledger.save(db, schema, &batch.heads, now)?;
        batch.new_conflicts += stored_early + new_conflicts;
        batch.has_entries |= has_entries;
        Ok(())
    }
}

impl Ledger {
    pub(super) fn load(db: &mut dyn Database, schema: &Schema) -> Result<Self> {
        Ok(Self {
            waiting: Waiting::load(db, schema)?,
            crossings: Crossings::load(db, schema)?,
            entries: vec![Vec::new(); schema.tables.len()],
            ..Self::default()
        })
    }

    pub(super) fn save(
        mut self,
        db: &mut dyn Database,
        schema: &Schema,
        heads: &Heads,
        now: i64,
    ) -> Result<(usize, bool)> {
        let revived: HashSet<_> =
            self.revived.into_iter().map(|(table, key)| (schema.tables[table].name().to_lowercase(), key)).collect();
        self.found.retain(|Found { conflict, .. }| {
            let is_row = matches!(conflict.loss, hubcap_session::Loss::Row(_));
            !(is_row && revived.contains(&(conflict.table.to_lowercase(), conflict.key.clone())))
        });
        conflicts::settle_revived(db, &revived)?;
        let new_conflicts = conflicts::record(db, heads, now, self.found)?;
        for (table, key, marker) in self.markers {
            if self.waiting.at(table, &key).iter().all(|step| step.action == Action::Insert) {
                self.waiting.push(table, key, marker);
            }
        }
        self.waiting.save(db, schema, heads, now)?;
        self.crossings.save(db, schema)?;
        schema.logs.iter().zip(&self.entries).try_for_each(|(log, entries)| logs::append(db, log, entries))?;
        Ok((new_conflicts, self.entries.iter().any(|entries| !entries.is_empty())))
    }
}

fn head_of(sealed: &Sealed) -> Head {
    Head { name: sealed.header.node.clone(), number: sealed.header.id.number, hash: sealed.hash }
}

/// A session that changes keys goes alone, so that its moves start from the rows as its origin had them. So does a large
/// one, so that it can be sliced.
fn next_batch<'a>(ready: &mut &'a [Sealed]) -> &'a [Sealed] {
    let mut weight = 0;
    let foldable = ready.iter().take_while(|sealed| {
        weight += sealed.header.blobs().map(|blob| blob.weight).sum::<usize>();
        weight <= BATCH_WEIGHT
            && sealed.header.blobs().all(|blob| blob.rekeys == 0)
            && !slices::is_large(std::slice::from_ref(&sealed.header))
    });
    let count = foldable.count().max(1);
    ready.split_off(..count).unwrap_or_default()
}

/// The retained sessions that one of `incoming` has not seen, and those that one of these has not seen. The second
/// kind shows where a key has passed from one row to another between two rivals.
fn nearby_sessions(db: &mut dyn Database, incoming: &[Rc<Header>], applied: &Seen) -> Result<Vec<Rc<Header>>> {
    let mut common = applied.clone();
    incoming.iter().for_each(|session| common.intersect(&session.seen));
    let mut nearby = Shelf::Retained.headers(db, &Span::headers_between(&common, applied))?;
    let mut earlier = common.clone();
    nearby.iter().for_each(|session| earlier.intersect(&session.seen));
    nearby.extend(Shelf::Retained.headers(db, &Span::headers_between(&earlier, &common))?);
    Ok(nearby)
}

fn notes(db: &mut dyn Database, sessions: &[Sealed]) -> Result<Vec<Found>> {
    let mut found = Vec::new();
    for Sealed { header, .. } in sessions.iter().filter(|sealed| !sealed.header.notes.is_empty()) {
        let notes: Vec<Note> = codec::unpack(&Shelf::Retained.blob(db, header, &header.notes)?)?;
        found.extend(notes.into_iter().map(Found::from));
    }
    Ok(found)
}

fn missing(applied: &Seen, blocked: &[Sealed]) -> Vec<(SessionId, u32)> {
    let needed: Seen = blocked.iter().flat_map(|sealed| sealed.header.seen.iter()).collect();
    let mut runs = Vec::new();
    for last in needed.iter() {
        let stored = blocked
            .iter()
            .map(|sealed| sealed.header.id)
            .filter(|id| id.origin == last.origin && id.number <= last.number);
        let mut next = applied.last_of(last.origin) + 1;
        for end in stored.map(|id| id.number).sorted().chain([last.number.saturating_add(1)]) {
            runs.extend((next < end).then(|| (SessionId { number: next, ..last }, end - 1)));
            next = next.max(end.saturating_add(1));
        }
    }
    runs
}
