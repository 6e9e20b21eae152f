//! Chooses the sessions to apply together, and wraps them in their transaction.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use anyhow::Result;
use hubcap_engine::{Database, DbError, ErrorKind, Transaction};
use hubcap_model::{Key, Seen, SessionId};
use hubcap_session::{Header, Note};
use itertools::Itertools;

use super::purges::{Entangled, Purge};
use super::writing::Poisoned;
use super::{Applying, Ledger};
use crate::conflicts::{self, Found};
use crate::held::{Action, Waiting};
use crate::history::{Reader, Timeline, WholeHistory};
use crate::node::{Head, Heads, Node, SQL, State};
use crate::schema::Schema;
use crate::shelf::{self, Sealed, Shelf, Span};
use crate::store;
use crate::truncation::{self, Occasion};
use crate::{Tally, install, logs, rows};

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
struct Batch<'a> {
    sessions: &'a [Sealed],
    /// The tables to load from all retained sessions instead.
    adopted: Vec<usize>,
    /// The heads once it has committed.
    heads: Heads,
    is_entangled: bool,
}

impl Node {
    /// Applies every stored session whose predecessors are here, and tries the held rows again.
    pub(crate) fn apply(&mut self, problems: &mut Vec<String>) -> Result<Applied> {
        let mut applied = Applied::default();
        let mut seen = self.heads.seen();
        let mut heads = self.heads.clone();
        let (ready, blocked): (Vec<_>, Vec<_>) = shelf::unapplied(&mut *self.db, &seen)?.into_iter().partition(|sealed| {
            let header = &sealed.header;
            let is_ready = header.seen.iter().all(|id| seen.includes(id));
            let is_next = is_ready && header.predecessor == heads.hash_of(header.id.origin);
            if is_next {
                seen.advance(header.id);
                heads.set(header.id.origin, head_of(sealed));
            } else if is_ready {
                let (number, node) = (header.id.number, &header.node);
                problems.push(format!("session {number} of {node} does not follow the one applied before it; two databases run as {node}"));
            }
            is_next
        });
        applied.missing = missing(&seen, &blocked);
        applied.names = blocked.iter().map(|sealed| (sealed.header.id.origin, sealed.header.node.clone())).collect();
        problems.extend(self.mismatches(&ready));

        if !ready.is_empty() {
            self.arrange_ids(&ready.iter().map(|sealed| &*sealed.header).collect_vec(), false)?;
        }
        let counts = self.counts()?;
        if ready.is_empty() && counts.held + counts.busy == 0 && !self.states.contains(&State::Adopt) {
            return Ok(applied);
        }
        self.observer.start("applying", ready.iter().map(|sealed| sealed.header.rows()).sum());
        let mut rest = ready.as_slice();
        loop {
            let sessions = next_batch(&mut rest);
            let mut heads = self.heads.clone();
            sessions.iter().for_each(|sealed| heads.set(sealed.header.id.origin, head_of(sealed)));
            self.apply_batch(
                Batch { sessions, adopted: Vec::new(), heads, is_entangled: false },
                &mut applied,
                problems,
            )?;
            applied.tally +=
                sessions.iter().map(|sealed| Tally { sessions: 1, rows: sealed.header.rows(), bytes: 0 }).sum();
            if rest.is_empty() {
                break;
            }
        }
        let adopted = self.states.iter().positions(|state| *state == State::Adopt).collect_vec();
        if !adopted.is_empty() {
            self.apply_batch(
                Batch { sessions: &[], adopted, heads: self.heads.clone(), is_entangled: false },
                &mut applied,
                problems,
            )?;
        }
        Ok(applied)
    }

    /// Columns that other nodes replicate differently.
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
                let column = format!("{}.{}", table.name(), field.name);
                match table.field_named(&field.name) {
                    Some(ours) if table.counters[ours] != field.counter => {
                        problems.push(format!(
                            "{column} is a counter on only one of {node} and this node; make rpl_fields agree"
                        ));
                    }
                    None if table.plan.all_fields => {
                        problems.push(format!(
                            "{node} replicates {column}, which this node lacks; its values are passed over"
                        ));
                    }
                    _ => {}
                }
            }
        }
        problems.into_iter().sorted().collect()
    }

    fn apply_batch(&mut self, mut batch: Batch<'_>, applied: &mut Applied, problems: &mut Vec<String>) -> Result<()> {
        let (mut poisoned, mut deadlocks) = (HashMap::new(), 0);
        let (new_conflicts, has_entries) = loop {
            self.observer.reached("apply.before_begin")?;
            self.db.begin(Transaction::Write)?;
            let error = match self.apply_within(&mut batch, &poisoned).and_then(|done| self.db.commit().map(|()| done))
            {
                Ok(done) => break done,
                Err(error) => error,
            };
            let _ = self.db.rollback();
            let is_deadlock =
                error.downcast_ref::<DbError>().is_some_and(|error| error.kind == ErrorKind::Busy && error.rolled_back);
            match error.downcast::<Poisoned>() {
                Ok(Poisoned { table, key, reason }) => _ = poisoned.insert((table, key), reason),
                Err(error) if error.is::<Entangled>() => batch.is_entangled = true,
                Err(_) if is_deadlock && deadlocks < DEADLOCK_RETRIES => deadlocks += 1,
                Err(error) => return Err(error),
            }
        };
        self.heads = batch.heads;
        batch.adopted.iter().for_each(|table| self.states[*table] = State::Live);
        applied.new_conflicts += new_conflicts;
        self.observer.reached("apply.after_commit")?;
        // A revival must be a session before anything else is merged with its row.
        if has_entries {
            applied.packed += self.pack(problems)?;
        }
        Ok(())
    }

    /// Returns how many conflicts are new, and whether anything was added to the logs.
    fn apply_within(
        &mut self,
        batch: &mut Batch<'_>,
        poisoned: &HashMap<(usize, Key), String>,
    ) -> Result<(usize, bool)> {
        let (schema, next_session, applied) = (&*self.schema, self.next_session(), self.heads.seen());
        let (db, is_adopting) = (&mut *self.db, !batch.adopted.is_empty());
        let mut sessions = batch.sessions.iter().map(|sealed| Rc::clone(&sealed.header)).collect_vec();
        let mut nearby = Vec::new();
        if is_adopting {
            sessions = Shelf::Retained.headers(db, &Span::headers_between(&Seen::default(), &applied))?;
            let defined =
                sessions.iter().flat_map(|session| &session.tables).filter(|table| table.definition.is_some());
            let defined: HashSet<_> = defined.filter_map(|table| schema.table_named(&table.layout.table)).collect();
            batch.adopted.retain(|table| defined.contains(table));
        } else {
            nearby = nearby_sessions(db, &sessions, &applied)?;
        }
        let mut incoming = Timeline::of_each(schema, &sessions)?;
        for (table, timeline) in incoming.iter_mut().enumerate() {
            if !(if is_adopting { batch.adopted.contains(&table) } else { self.states[table] != State::Adopt }) {
                *timeline = Timeline::default();
            }
        }
        let mut pending = vec![HashMap::new(); schema.tables.len()];
        for table in logs::with_entries(db, &schema.logs)?.into_iter().positions(|has_entries| has_entries) {
            pending[table] = logs::pending(db, &schema.logs[table])?;
        }
        let mut is_copy = vec![false; schema.tables.len()];
        for &table in &batch.adopted {
            is_copy[table] = !rows::is_empty(db, &schema.tables[table].table)? || !pending[table].is_empty();
            if is_copy[table] {
                install::recheck_copy(db, &schema.tables[table], &incoming[table], &pending[table], &*self.observer)?;
            }
            db.query(SQL.get("capture_is_live"), &[schema.tables[table].id.into()])?;
        }
        if is_adopting {
            self.observer.start("loading", incoming.iter().map(Timeline::rows).sum());
        }

        let now = store::now(db)?;
        let ledger = Ledger {
            waiting: Waiting::load(db, schema)?,
            found: notes(db, batch.sessions)?,
            entries: vec![Vec::new(); schema.tables.len()],
            revived: HashSet::new(),
            markers: Vec::new(),
        };
        let had_steps = ledger.waiting.tables.iter().map(|steps| !steps.is_empty()).collect_vec();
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
            whole_history: WholeHistory::of(applied),
            sessions: sessions.iter().map(|session| (session.id, Rc::clone(session))).collect(),
            older_sessions: HashMap::new(),
            is_copy,
            pending,
            moved: vec![HashSet::new(); schema.tables.len()],
            vacated: vec![HashMap::new(); schema.tables.len()],
            poisoned,
            is_posting: false,
            purge: (!batch.is_entangled).then(Purge::default),
            deletes_put_off: 0,
            heads: &batch.heads,
            new_conflicts: 0,
            kept_losses: ledger.found.len(),
            ledger,
        };
        applying.run()?;
        let Applying { ledger, new_conflicts: stored_early, .. } = applying;
        db.end_apply()?;
        let written = (0..incoming.len()).filter(|table| !incoming[*table].is_empty() || had_steps[*table]);
        truncation::watch(db, schema, written, Occasion::Apply)?;

        let (new_conflicts, has_entries) = ledger.save(db, schema, &batch.heads, now)?;
        batch.heads.save(db, &self.heads)?;
        let received = batch.sessions.iter().map(|Sealed { header, .. }| {
            vec![
                header.id.origin.into(),
                header.id.number.into(),
                now.into(),
                header.highest_stamp.into(),
                header.rows().into(),
            ]
        });
        store::insert_rows(db, SQL.get("add_received"), received)?;
        self.observer.reached("apply.before_commit").map(|()| (stored_early + new_conflicts, has_entries))
    }
}

impl Ledger {
    fn save(mut self, db: &mut dyn Database, schema: &Schema, heads: &Heads, now: i64) -> Result<(usize, bool)> {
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
        schema.logs.iter().zip(&self.entries).try_for_each(|(log, entries)| logs::append(db, log, entries))?;
        Ok((new_conflicts, self.entries.iter().any(|entries| !entries.is_empty())))
    }
}

fn head_of(sealed: &Sealed) -> Head {
    Head { name: sealed.header.node.clone(), number: sealed.header.id.number, hash: sealed.hash }
}

/// A session that changes keys goes alone, so that its moves start from the rows as its origin had them.
fn next_batch<'a>(ready: &mut &'a [Sealed]) -> &'a [Sealed] {
    let mut weight = 0;
    let foldable = ready.iter().take_while(|sealed| {
        weight += sealed.header.blobs().map(|blob| blob.weight).sum::<usize>();
        weight <= BATCH_WEIGHT && sealed.header.blobs().all(|blob| blob.rekeys == 0)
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
        let mut parts = Shelf::Retained.read(db, &[Span::parts(header.id, &header.notes)])?;
        found.extend(Note::decode(&shelf::take_blob(&mut parts, header, &header.notes)?)?.into_iter().map(Found::from));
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
