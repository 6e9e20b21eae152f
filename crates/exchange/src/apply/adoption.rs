//! Loads a table that the network has and this node has not followed: it is joining, or was away too long.
//!
//! While the session that published the table is retained, the table comes from the sessions. After that it comes from a
//! peer's *image*, and then from the sessions that are newer than the image.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::log::Entry;
use hubcap_engine::{Database, Transaction};
use hubcap_model::{Key, Origin, Seen, SessionId};
use hubcap_session::merge::{KeyHistory, RowId};
use hubcap_session::{Header, Loss, Note, Occasion, Sorter, Trail};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::batch::{Applied, Batch, Pass, Work};
use super::slices::{self, Sliced};
use crate::conflicts::Found;
use crate::copies::{Comparison, Difference};
use crate::held::{Action, Step, Waiting};
use crate::mail::{Image, Letter};
use crate::memo::Care;
use crate::node::{Node, State};
use crate::pack::SessionBuilder;
use crate::published::Published;
use crate::schema::Schema;
use crate::shelf::{Shelf, Span};
use crate::timeline::{Reader, Timeline, WholeHistory};
use crate::{archive, logs, rows, store};

/// What becomes of rows that differ from the network's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Existing {
    #[default]
    Refuse,
    /// Extra rows are published. Under a shared key the network wins, and this node's values are conflicts.
    Merge,
    /// The network wins throughout, and this node's rows are saved to a file.
    Replace,
}

pub struct Adoption {
    pub tables: Vec<usize>,
    image: Option<(Rc<Header>, Image)>,
    /// What the image reflects, or else the sessions that are gone.
    base: Seen,
    /// The image, and the sessions after `base`.
    sources: Vec<Rc<Header>>,
}

impl Adoption {
    pub(super) fn slice_name(&self, schema: &Schema) -> Option<Sliced> {
        let sessions = &self.sources[usize::from(self.image.is_some())..];
        let moves_keys = matches!(sessions, [only] if only.blobs().any(|blob| blob.rekeys > 0));
        let ids = self.tables.iter().map(|table| schema.tables[*table].id).collect();
        (slices::is_large(&self.sources) && !moves_keys)
            .then(|| Sliced::Adoption(ids, self.image.as_ref().map(|(header, _)| header.id.origin)))
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "this database's rows differ from the network's, so these tables wait:{0}\nrun `hubcap install DB --existing merge`, or `--existing replace`"
)]
struct Differs(String);

impl Node {
    /// The tables to adopt that only an image can bring.
    pub(crate) fn awaiting_images(&mut self) -> Result<Vec<usize>> {
        let mut tables = self.tables_in(State::Adopt);
        if !tables.is_empty() {
            let published = Published::read(&mut *self.db)?;
            tables.retain(|table| {
                published
                    .get(self.schema.tables[*table].name())
                    .is_some_and(|known| self.memo.floor.includes(known.first))
            });
        }
        Ok(tables)
    }

    pub(super) fn adopt(&mut self, applied: &mut Applied, problems: &mut Vec<String>) -> Result<()> {
        let (heads, lacking) = (self.heads.seen(), self.lacking_blobs(self.tables_in(State::Adopt))?);
        if !lacking.is_empty() {
            return Ok(());
        }
        // A table that depends on a filtered one is loaded with it or after it.
        if !self.schema.subsets().is_empty() {
            self.adopt_from_sessions(applied, problems)?;
        }
        for letter in self.memo.images.clone() {
            let (header, image) = self.read_image(letter)?;
            let tables = header.tables.iter().filter_map(|table| self.schema.table_named(&table.layout.table));
            let tables = self.ready_to_adopt(tables.filter(|table| self.states[*table] == State::Adopt).collect());
            let base = header.seen.clone();
            if tables.is_empty() || !base.covers(&self.memo.floor) {
                self.memo.change(&mut *self.db, |memo| memo.images.retain(|known| *known != letter))?;
            } else if heads.covers(&base) {
                self.adopt_from(tables, base, Some((header, image)), applied, problems)?;
            }
        }
        self.adopt_from_sessions(applied, problems)
    }

    /// Leaves out the tables whose rows cannot be placed until another has been loaded.
    fn ready_to_adopt(&self, mut tables: Vec<usize>) -> Vec<usize> {
        let waits = |table: &usize, tables: &[usize]| {
            let mut governing =
                self.schema.parents_of(*table).filter(|link| link.governs).flat_map(|link| &link.parent);
            governing.any(|(parent, _)| self.states[*parent] == State::Adopt && !tables.contains(parent))
        };
        while let Some(at) = tables.iter().position(|table| waits(table, &tables)) {
            tables.remove(at);
        }
        tables
    }

    fn adopt_from_sessions(&mut self, applied: &mut Applied, problems: &mut Vec<String>) -> Result<()> {
        let (mut tables, imaged, heads) = (self.tables_in(State::Adopt), self.awaiting_images()?, self.heads.seen());
        if tables.len() > imaged.len() {
            let published = Published::read(&mut *self.db)?;
            let is_here = |table: &usize| {
                published.get(self.schema.tables[*table].name()).is_some_and(|known| heads.includes(known.first))
            };
            tables.retain(|table| !imaged.contains(table) && is_here(table));
            let tables = self.ready_to_adopt(tables);
            if !tables.is_empty() {
                self.adopt_from(tables, self.memo.floor.clone(), None, applied, problems)?;
            }
        }
        Ok(())
    }

    pub(super) fn resume_adoption(
        &mut self,
        ids: &[u32],
        image: Option<Origin>,
        applied: &mut Applied,
        problems: &mut Vec<String>,
    ) -> Result<()> {
        let tables = ids.iter().filter_map(|id| self.schema.table_with_id(*id)).collect();
        let image = image.map(|letter| self.read_image(letter)).transpose()?;
        let base = image.as_ref().map_or(&self.memo.floor, |(header, _)| &header.seen).clone();
        self.adopt_from(tables, base, image, applied, problems)
    }

    fn read_image(&mut self, letter: Origin) -> Result<(Rc<Header>, Image)> {
        let (header, Letter::Image(image)) = Letter::read(&mut *self.db, letter)? else {
            bail!("rpl_blob has been edited")
        };
        Ok((header, image))
    }

    fn adopt_from(
        &mut self,
        tables: Vec<usize>,
        base: Seen,
        image: Option<(Rc<Header>, Image)>,
        applied: &mut Applied,
        problems: &mut Vec<String>,
    ) -> Result<()> {
        let sessions = Shelf::Retained.headers(&mut *self.db, &Span::headers_between(&base, &self.heads.seen()))?;
        let sources = image.iter().map(|(header, _)| Rc::clone(header)).chain(sessions).collect_vec();
        let adoption = Adoption { tables, image, base, sources };
        self.renumber_joiner(&adoption)?;
        if self.memo.slice.is_none() {
            self.avoid_lost_ids(&adoption.sources, &adoption.tables, problems)?;
        }
        self.arrange_ids(&adoption.sources.iter().map(|source| &**source).collect_vec(), false)?;
        match self
            .apply_batch(&Work::Adoption(&adoption), applied, problems)
            .map_err(|error| error.downcast::<Differs>())
        {
            Ok(()) => self.news.extend(adoption.image.map(|(header, _)| {
                format!("loaded {} table(s) from a snapshot of {}", adoption.tables.len(), header.node)
            })),
            Err(differs) => problems.push(differs?.to_string()),
        }
        Ok(())
    }

    /// The moves are no changes to the network's rows, so the logs are cleared. Merging finds all that they had.
    fn renumber_joiner(&mut self, adoption: &Adoption) -> Result<()> {
        let schema = Rc::clone(&self.schema);
        let tables =
            adoption.tables.iter().filter(|table| self.memo.care_of(&schema.tables[**table]).renumber).collect_vec();
        for table in &tables {
            let mut ids = Vec::new();
            rows::for_each_key(&mut *self.db, &schema.tables[**table], |key| {
                ids.extend(key.as_int());
                Ok(())
            })?;
            ids.sort_unstable();
            let fresh =
                self.move_aside(**table, &ids, &adoption.sources.iter().map(|source| &**source).collect_vec())?;
            self.news.extend(fresh.first().map(|first| {
                format!("renumbered {} row(s) of {} from {first}", ids.len(), schema.tables[**table].name())
            }));
        }
        if tables.is_empty() {
            return Ok(());
        }
        let adopted = self.tables_in(State::Adopt);
        self.memo.amend(&mut *self.db, Transaction::Snapshot, |db, memo| {
            tables.iter().for_each(|table| memo.care_for(&schema.tables[**table]).renumber = false);
            adopted.iter().try_for_each(|table| db.drain_log(&schema.logs[*table].table, &mut |_| Ok(())))
        })
    }

    pub(super) fn adopt_within(&mut self, adoption: &Adoption, batch: &mut Batch) -> Result<()> {
        let (schema, tables) = (Rc::clone(&self.schema), adoption.tables.clone());
        let timelines = Timeline::of_each(&schema, &adoption.sources)?;
        let mut first = Pass { tables: tables.clone(), ..Pass::default() };
        let resumed = self.memo.slice.as_ref().map(|slice| slice.pass);
        match resumed {
            Some(_) => first.copies.clone_from(&tables),
            None => self.reconcile(adoption, &timelines, &mut first)?,
        }
        self.observer.start("loading", tables.iter().map(|table| timelines[*table].rows()).sum());
        let mut sessions = adoption.sources.clone();
        if let Some((header, image)) = &adoption.image {
            let later = Pass { tables: tables.clone(), copies: first.copies.clone(), ..Pass::default() };
            let is_ours = |table: &str| schema.table_named(table).is_some_and(|table| tables.contains(&table));
            first.found.extend(
                image
                    .conflicts
                    .iter()
                    .filter(|conflict| is_ours(&conflict.table))
                    .cloned()
                    .map(Note::Found)
                    .map(Found::from),
            );
            let image_pass = Pass { sessions: vec![sessions.remove(0)], ..first };
            if resumed.is_none_or(|pass| pass == Some(header.id)) {
                self.pass(image_pass, batch)?;
                self.take_over_held(adoption, header, image)?;
            }
            batch.memo.images.retain(|letter| *letter != header.id.origin);
            batch.memo.has_letters = true;
            first = later;
        }
        self.pass(Pass { sessions, applied: Some(adoption.base.clone()), ..first }, batch)?;
        for table in tables {
            let replicated = &schema.tables[table];
            let layouts = adoption
                .sources
                .iter()
                .flat_map(|source| &source.tables)
                .filter(|changes| changes.definition.is_some());
            let layouts = layouts.filter(|changes| schema.table_named(&changes.layout.table) == Some(table));
            let whole = layouts.filter(|changes| adoption.image.is_none() || changes.is_whole());
            let loaded: HashSet<_> = whole
                .flat_map(|changes| &changes.layout.fields)
                .filter_map(|field| replicated.field_named(&field.name))
                .collect();
            let new_fields = (0..replicated.fields.len())
                .filter(|field| !loaded.contains(field))
                .map(|field| replicated.field_name(field).clone())
                .collect_vec();
            let announce = (!new_fields.is_empty()).then(|| Occasion::Altered(Vec::new()));
            let care = batch.memo.care_for(replicated);
            *care = Care {
                new_fields,
                announce,
                doubt: care.doubt.take(),
                is_incomplete: care.is_incomplete && replicated.only_sends(),
                ..Care::default()
            };
            State::Live.store(&mut *self.db, replicated)?;
        }
        Ok(())
    }

    /// Deals with the rows that are here already, as the user has chosen.
    fn reconcile(&mut self, adoption: &Adoption, timelines: &[Timeline], pass: &mut Pass) -> Result<()> {
        let (schema, ours) = (Rc::clone(&self.schema), self.next_session());
        let (mut refused, mut saved) = (String::new(), SessionBuilder::new(Letter::start(&self.identity, &self.heads)));
        let now = store::now(&mut *self.db)?;
        for &table in &adoption.tables {
            let (replicated, log, db) = (&schema.tables[table], &schema.logs[table], &mut *self.db);
            let mut logged = logs::pending(db, log)?;
            if rows::is_empty(db, &replicated.table)? && logged.is_empty() {
                continue;
            }
            pass.copies.push(table);
            let existing = self.memo.care_of(replicated).existing;
            let source = adoption
                .image
                .as_ref()
                .map_or(adoption.sources[0].id, |(_, image)| SessionId { origin: image.provider, number: 0 });
            let (mut entries, mut lost) = (Vec::new(), Sorter::default());
            let mut settle = |key: &Key, difference: Difference| {
                let mut lose = |loss| pass.found.push(Found::new(replicated, key, loss, ours, source.origin, true));
                match (existing, difference) {
                    (Existing::Refuse | Existing::Merge, Difference::Extra)
                        if existing == Existing::Merge || replicated.only_sends() =>
                    {
                        entries.push(log.entry(Entry::Insert, now, key, &[]))
                    }
                    (Existing::Refuse, _) | (Existing::Merge, Difference::Extra) => {}
                    (Existing::Merge, Difference::Deleted(row)) => {
                        lose(Loss::Row(row.into_iter().enumerate().collect()))
                    }
                    (Existing::Merge, Difference::Values(losses)) => losses.into_iter().for_each(lose),
                    (Existing::Replace, difference) => {
                        pass.steps.extend(
                            matches!(difference, Difference::Extra)
                                .then(|| (table, key.clone(), Step::new(Action::Delete, Vec::new(), source))),
                        );
                        lost.push(key.clone(), ())?;
                    }
                }
                Ok(())
            };
            let mut compare = |db: &mut dyn Database, logged: &HashMap<Key, Trail>| {
                let (is_replaced, is_partial) = (existing == Existing::Replace, self.memo.is_partial(&schema, table));
                Comparison { db, hub: None, logged, is_replaced, is_partial, observer: &*self.observer }.run(
                    replicated,
                    &timelines[table],
                    &mut settle,
                )
            };
            let mut differences = compare(db, &logged)?;
            if existing == Existing::Refuse && !differences.is_empty() {
                // The application may have changed rows during the comparison, which its log then shows.
                logged = logs::pending(db, log)?;
                differences = compare(db, &logged)?;
                refused += &differences.to_string();
            }
            logs::append(db, log, &entries)?;
            let keys = lost.finish().map_ok(|(key, ())| key);
            saved.add_rows(db, replicated, None, &(0..replicated.fields.len()).collect_vec(), keys, &*self.observer)?;
        }
        ensure!(refused.is_empty(), Differs(refused));
        if saved.header.rows() > 0 {
            saved.header.packed_at = now;
            let (header, _) = saved.seal(&mut *self.db)?;
            let path = self.archive_folder()?.join(archive::saved_rows_name(&header));
            self.write_file(header.id, &path)
                .with_context(|| format!("cannot save the rows to replace in {}", path.display()))?;
            Shelf::Retained.remove(&mut *self.db, &[Span::of(header.id)])?;
            self.news.push(format!("saved {} replaced row(s) in {}", header.rows(), path.display()));
        }
        Ok(())
    }

    /// Holds what the provider holds. Rows of the image that are held here get the birth that other nodes know them by.
    fn take_over_held(&mut self, adoption: &Adoption, header: &Header, image: &Image) -> Result<()> {
        let (schema, db) = (&*self.schema, &mut *self.db);
        let mut waiting = Waiting::load(db, schema)?;
        for held in &image.held {
            if let Some(table) = schema.table_named(&held.table).filter(|table| adoption.tables.contains(table)) {
                waiting.add(table, held.key.clone(), held.step_for(&schema.tables[table]));
            }
        }
        let (mut reader, mut whole) = (Reader::new(Shelf::Retained), WholeHistory::of(adoption.base.clone()));
        for &table in &adoption.tables {
            let keys = waiting.keys_with(table, |step| step.source == header.id);
            let histories = whole.find(&mut reader, db, schema, table, &keys.iter().collect_vec())?;
            for (key, recorded) in keys.into_iter().zip(histories) {
                let history = KeyHistory::new(
                    recorded.iter().map(|recorded| recorded.version(false)).collect(),
                    schema.tables[table].plan.natural_keys,
                );
                let steps = waiting.tables[table].entry(key).or_default();
                let absent = steps.iter().filter(|step| step.action == Action::Insert && step.source != header.id);
                let absent = absent.map(|step| history.row_written_by(step.birth)).collect_vec();
                let row = history.living(false).into_iter().find(|row| !absent.contains(row)).unwrap_or(RowId::OLDEST);
                let birth = history.birth_of(row).unwrap_or(SessionId { origin: image.provider, number: 0 });
                steps
                    .iter_mut()
                    .filter(|step| step.source == header.id)
                    .for_each(|step| (step.source, step.birth) = (birth, birth));
            }
        }
        let now = store::now(db)?;
        waiting.save(db, schema, &self.heads, now)
    }
}
