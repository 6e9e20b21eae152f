//! Lays a peer's rows beside ours, and tells what differs for good from what is only on its way.

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_engine::Lock;
use hubcap_model::{Key, Kind, Value, counter};
use hubcap_session::{Cell, Change, Op};
use itertools::Itertools;

use crate::compare::digests::Bounds;
use crate::held::{Step, WaitKind, Waiting};
use crate::mail::Reply;
use crate::pack::AtRest;
use crate::rows::{self, Rows};
use crate::shelf::Shelf;
use crate::subset::{Candidates, Crossings};
use crate::timeline::{Reader, Recorded, Timeline};

pub enum Verdict {
    OnlyHere,
    OnlyThere(Vec<(usize, Value)>),
    /// Each field with our value, and the one that the peer will have once it has caught up.
    Cells(Vec<(usize, Value, Value)>),
    /// Sessions that one side has yet to apply explain it.
    Lag,
    /// One side holds a change to the row.
    Held,
    /// One side has given up on the row, or has no room for its key.
    Abandoned,
    /// One side's application is at the row.
    Busy,
}

pub struct Judge<'a> {
    pub table: usize,
    pub reply: &'a Reply,
    /// The reply's fields here, each with its position among the reply's columns.
    pub fields: Vec<(usize, usize)>,
    pub hides_drafts: bool,
    pub theirs: &'a Timeline,
    /// The sessions that only we have applied, and those that only the peer has.
    pub behind: &'a Timeline,
    pub ahead: &'a Timeline,
    pub waiting: &'a Waiting,
    /// This node's rows before capture stopped, if only what differs from them can be its doing.
    pub stood: Option<Timeline>,
}

pub type Sink<'a, 'r> = &'a mut dyn FnMut(&mut AtRest<'r>, &Key, Verdict) -> Result<()>;

impl Judge<'_> {
    /// The rows that the peer has come first, in key order.
    pub fn run<'r>(&self, rest: &mut AtRest<'r>, sink: Sink<'_, 'r>) -> Result<()> {
        if self.reply.listed.is_empty() {
            return Ok(());
        }
        let (table, mut reader) = (&rest.schema.tables[self.table], Reader::new(Shelf::Retained));
        let fields = self
            .fields
            .iter()
            .map(|field| field.0)
            .chain(table.document.iter().map(|document| document.field))
            .unique()
            .collect_vec();
        let mut stream = self.theirs.stream();
        rest.observer.start("comparing", self.theirs.rows());
        while let Some(chunk) = stream.next_chunk(&reader, rest.db)? {
            let keys = chunk.iter().map(|recorded| &recorded.change.key).collect_vec();
            let rows = Rows::fetch(rest.db, table, &keys, &fields, Lock::None, usize::MAX)?;
            let verdict = |(at, recorded): (usize, &Recorded)| {
                Some((recorded.change.key.clone(), self.compare(table, rows.get(at), &recorded.change)?))
            };
            let mut suspects = chunk.iter().enumerate().filter_map(verdict).collect();
            self.pass_over_unreceived(rest, &mut suspects)?;
            self.qualify(rest, &mut reader, suspects, sink)?;
            rest.observer.advance(chunk.len());
        }
        if self.reply.is_partial {
            return Ok(());
        }
        for keys in &rows::sorted_keys(rest.db, table, &|key| Bounds::any_has(&self.reply.listed, key))?.chunks(8192) {
            let keys: Vec<_> = keys.try_collect()?;
            let known = reader.find(rest.db, self.theirs, &keys.iter().collect_vec())?;
            let extra = keys.into_iter().zip(known).filter(|(_, known)| known.is_empty());
            self.qualify(rest, &mut reader, extra.map(|(key, _)| (key, Verdict::OnlyHere)).collect(), sink)?;
        }
        Ok(())
    }

    /// Takes out the differences that the table's filter or direction is meant to make.
    fn pass_over_unreceived(&self, rest: &mut AtRest<'_>, suspects: &mut Vec<(Key, Verdict)>) -> Result<()> {
        let (schema, table) = (rest.schema, &rest.schema.tables[self.table]);
        if schema.is_subset(self.table) {
            let value = |at: usize, position: usize| match (&suspects[at], position.checked_sub(table.key.len())) {
                ((key, _), None) => Some(key[position].clone()),
                ((_, Verdict::OnlyThere(cells)), Some(field)) => {
                    cells.iter().find(|cell| cell.0 == field).map(|cell| cell.1.clone())
                }
                _ => None,
            };
            let candidates =
                Candidates { table: self.table, count: suspects.len(), value: &value, unwritten: usize::MAX };
            let (mut outside, crossings) =
                (candidates.outside(rest.db, schema, self.waiting)?.into_iter(), Crossings::load(rest.db, schema)?);
            suspects.retain(|(_, verdict)| outside.next() != Some(true) || !matches!(verdict, Verdict::OnlyThere(_)));
            if !(crossings.wanted.is_empty() && crossings.asked.is_empty()) {
                let lacking = suspects.iter_mut().filter(|(_, verdict)| matches!(verdict, Verdict::OnlyThere(_)));
                lacking.for_each(|(_, verdict)| *verdict = Verdict::Busy);
            }
        } else if rest.memo.is_partial(schema, self.table) {
            suspects.retain_mut(|(_, verdict)| match verdict {
                Verdict::Cells(cells) => {
                    cells.retain(|(field, ..)| !table.counters[*field]);
                    !cells.is_empty()
                }
                _ => false,
            });
        }
        Ok(())
    }

    fn pass_over_unchanged(
        &self,
        rest: &mut AtRest<'_>,
        reader: &mut Reader,
        suspects: &mut Vec<(Key, Verdict)>,
    ) -> Result<()> {
        let Some(stood) = &self.stood else { return Ok(()) };
        let mut stood = reader.find(rest.db, stood, &suspects.iter().map(|(key, _)| key).collect_vec())?.into_iter();
        suspects.retain_mut(|(_, verdict)| match (stood.next().and_then(|mut rows| rows.pop()), verdict) {
            (Some(row), Verdict::Cells(cells)) => {
                cells
                    .retain(|(field, ours, _)| row.change.cell(*field).is_none_or(|cell| !cell.value.means_same(ours)));
                !cells.is_empty()
            }
            (row, _) => row.is_none(),
        });
        Ok(())
    }

    fn is_same(&self, table: &Replicated, field: usize, ours: &Value, theirs: &Value) -> bool {
        let place = self.fields.iter().find(|known| known.0 == field).map_or(0, |known| known.1);
        let (here, there) = (table.field(field), &self.reply.columns[place]);
        // PostgreSQL's jsonb respells a document.
        let document = |value: &Value| serde_json::from_str::<serde_json::Value>(value.as_str()?).ok();
        let is_json = (here.kind == Kind::Json || there.kind == Kind::Json) && here.native != there.native;
        ours.means_same(theirs)
            || here.already_holds(ours, theirs)
            || there.already_holds(theirs, ours)
            || (is_json && document(ours).is_some_and(|ours| Some(ours) == document(theirs)))
    }

    /// Cells that are equal are kept, since a counter that has moved on here should not be.
    fn compare(&self, table: &Replicated, row: Option<&[Value]>, theirs: &Change) -> Option<Verdict> {
        let Some(row) = row else {
            return Some(Verdict::OnlyThere(
                theirs.cells.iter().map(|cell| (cell.field, cell.value.clone())).collect(),
            ));
        };
        let is_draft = table.document.as_ref().is_some_and(|document| {
            let is_draft = |value: &Value| {
                table.field(document.field).already_holds(value, &document.draft) || *value == document.draft
            };
            is_draft(&row[document.field]) && theirs.cell(document.field).is_none_or(|cell| is_draft(&cell.value))
        });
        let cells = theirs.cells.iter().filter(|cell| self.fields.iter().any(|field| field.0 == cell.field));
        let cells = cells.filter(|cell| {
            (table.counters[cell.field] && !self.behind.is_empty())
                || !self.is_same(table, cell.field, &row[cell.field], &cell.value)
        });
        let cells = cells.map(|cell| (cell.field, row[cell.field].clone(), cell.value.clone())).collect_vec();
        (!(cells.is_empty() || (is_draft && self.hides_drafts))).then_some(Verdict::Cells(cells))
    }

    fn qualify<'r>(
        &self,
        rest: &mut AtRest<'r>,
        reader: &mut Reader,
        mut suspects: Vec<(Key, Verdict)>,
        sink: Sink<'_, 'r>,
    ) -> Result<()> {
        self.pass_over_unchanged(rest, reader, &mut suspects)?;
        let (table, keys) = (&rest.schema.tables[self.table], suspects.iter().map(|(key, _)| key).collect_vec());
        let (behind, ahead) = (reader.find(rest.db, self.behind, &keys)?, reader.find(rest.db, self.ahead, &keys)?);
        for (((key, mut verdict), behind), ahead) in suspects.into_iter().zip(behind).zip(ahead) {
            let is_moving = behind.iter().chain(&ahead).any(|recorded| recorded.change.op != Op::Update);
            if let Verdict::Cells(cells) = &mut verdict {
                let has_differed = cells.iter().any(|(field, ours, theirs)| !self.is_same(table, *field, ours, theirs));
                cells.retain_mut(|(field, ours, theirs)| {
                    let mut edits = behind.iter().filter_map(|recorded| recorded.change.cell(*field));
                    let add = |sum: Value, cell: &Cell| Some(counter::add(&sum, cell.difference.as_ref()?));
                    let is_ahead = ahead.iter().any(|recorded| recorded.change.cell(*field).is_some());
                    let Some(caught_up) = edits.try_fold(theirs.clone(), add).filter(|_| !is_ahead) else {
                        return false;
                    };
                    let is_counted_out = table.counters[*field]
                        && caught_up != *theirs
                        && counter::subtract(ours, &caught_up) == Value::Int(0);
                    *theirs = caught_up;
                    !is_counted_out && !self.is_same(table, *field, ours, theirs)
                });
                match (cells.is_empty(), has_differed) {
                    (true, false) => continue,
                    (true, true) => verdict = Verdict::Lag,
                    _ => {}
                }
            }
            let steps = self.waiting.at(self.table, &key);
            let held = self.reply.held.binary_search_by(|held| held.0.cmp(&key)).ok().map(|at| self.reply.held[at].1);
            let wait = held.or(Step::wait_of(steps));
            let misfits = table.key_misfit(&key).is_some()
                || key.iter().zip(&self.reply.columns).any(|(value, column)| {
                    !column
                        .fit(value)
                        .is_ok_and(|fitted| fitted.is_none_or(|fitted| Key::from_iter([fitted])[0] == *value))
                });
            let verdict = match () {
                () if is_moving => Verdict::Lag,
                () if misfits => Verdict::Abandoned,
                () if wait == Some(WaitKind::Discarded) => Verdict::Abandoned,
                () if wait == Some(WaitKind::Busy) => Verdict::Busy,
                () if wait.is_some() => Verdict::Held,
                () => verdict,
            };
            sink(rest, &key, verdict)?;
        }
        Ok(())
    }
}
