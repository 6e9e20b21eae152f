//! Document headers. The application's posting trigger must see a whole document, so a header is unposted before
//! anything of it changes, and `doc_field` is set after everything else.

use std::collections::HashMap;

use anyhow::Result;
use hubcap_engine::{Lock, Row, Verb};
use hubcap_model::{Key, Value};
use hubcap_session::Loss;
use hubcap_session::merge::{Edit, Edits, Effect, Outcome};
use itertools::Itertools;

use super::Applying;
use super::planning::{Current, Planned};
use crate::conflicts::Found;
use crate::held::{Action, Step, WaitKind};
use crate::rows::Rows;
use crate::timeline::Recorded;

impl Applying<'_> {
    pub(super) fn sets_doc_field(&self, table: usize, cells: &Edits) -> bool {
        self.schema.tables[table]
            .document
            .as_ref()
            .is_some_and(|document| cells.iter().any(|cell| cell.0 == document.field))
    }

    /// Edits to a draft stay here, so no merge sees them lose. They are where the draft differs from what was published.
    pub(super) fn record_draft_edits(
        &mut self,
        table: usize,
        key: &Key,
        draft: &[Value],
        retained: &[Recorded],
        outcome: &Outcome,
    ) {
        let replicated = &self.schema.tables[table];
        for (field, edit) in
            outcome.edits.iter().filter(|(field, _)| !replicated.counters[*field] && outcome.effect != Effect::Create)
        {
            let published = retained.iter().filter_map(|old| Some((old.change.cell(*field)?, old.session.id.origin)));
            let Some((published, _)) = published.max_by_key(|(cell, origin)| (cell.time, *origin)) else { continue };
            let (lost, kept) = (draft[*field].clone(), edit.applied_to(&draft[*field]));
            if [&published.value, &kept].iter().all(|value| !replicated.field(*field).already_holds(&lost, value)) {
                let loss = Loss::Value { field: *field, lost, kept };
                self.ledger.found.push(Found::new(
                    replicated,
                    key,
                    loss,
                    self.next_session,
                    outcome.source.origin,
                    true,
                ));
            }
        }
    }

    /// A write that makes a posted header a draft, after which `step` waits with what it takes to post it again.
    pub(super) fn plan_unposting(&self, table: usize, key: &Key, step: &Step, row: &Row) -> Option<Planned> {
        let replicated = &self.schema.tables[table];
        let document = replicated.document.as_ref().filter(|_| !replicated.is_draft(row))?;
        let mut remainder = Step { reposts: false, ..step.clone() };
        if step.edit(document.field).is_none() {
            remainder.absorb(vec![(document.field, Edit::Set(row[document.field].clone()))]);
        }
        let cells = vec![(document.field, Edit::Set(document.draft.clone()))];
        let mut planned = Planned::new(table, key, Verb::Update, step.clone(), cells, Some(row.clone()));
        planned.detail.as_mut()?.remainder = Some(remainder);
        Some(planned)
    }

    /// Has `planned` write a draft, and leaves the posting to wait.
    pub(super) fn put_off_posting(&self, planned: &mut Planned) {
        let replicated = &self.schema.tables[planned.table];
        let (Some(document), Some(detail), false) = (&replicated.document, &mut planned.detail, self.is_posting) else {
            return;
        };
        let Some(at) = detail.cells.iter().position(|cell| cell.0 == document.field) else { return };
        let draft = Edit::Set(document.draft.clone());
        let value = detail.cells[at].1.applied_to(&document.draft);
        if !replicated.field(document.field).already_holds(&value, &document.draft) {
            let posting = match planned.verb {
                Verb::Insert => std::mem::replace(&mut detail.cells[at], (document.field, draft)),
                _ => detail.cells.remove(at),
            };
            let Step { source, birth, .. } = planned.step;
            detail.remainder = Some(Step { birth, ..Step::new(Action::Update, vec![posting], source) });
        }
    }

    pub(super) fn post_documents(&mut self) -> Result<()> {
        self.is_posting = true;
        let schema = self.schema;
        for table in (0..schema.tables.len()).filter(|table| schema.tables[*table].document.is_some()) {
            let keys =
                self.ledger.waiting.keys_with(table, |step| step.action == Action::Update && step.wait.is_none());
            let incomplete = self.headers_with_waiting_lines(table)?;
            let (mut rows, busy) = self.read_rows(table, &keys.iter().collect_vec(), Lock::Update)?;
            let mut planned = Vec::new();
            for (at, key) in keys.iter().enumerate() {
                let steps = self.ledger.waiting.take(table, key);
                let Some(kind) = incomplete.get(key) else {
                    self.plan(table, key, steps, Current::of(&mut rows, &busy, at), &mut planned);
                    continue;
                };
                for step in steps {
                    let step = if step.wait.is_none() {
                        step.waiting(*kind, "it stays a draft while one of its lines is held")
                    } else {
                        step
                    };
                    self.ledger.waiting.push(table, key.clone(), step);
                }
            }
            self.write(planned)?;
        }
        Ok(())
    }

    /// Each with whether a person need look.
    fn headers_with_waiting_lines(&mut self, table: usize) -> Result<HashMap<Key, WaitKind>> {
        let mut headers = HashMap::new();
        for link in self.schema.children_of(table).filter(|link| link.refers_to_key) {
            let keys = self
                .ledger
                .waiting
                .keys_with(link.child, |step| step.wait.is_some() && !step.waits_for(WaitKind::Discarded));
            let mut rows =
                Rows::whole(self.db, &self.schema.tables[link.child], &keys.iter().collect_vec(), Lock::None)?;
            for (at, key) in keys.iter().enumerate() {
                let row = rows.take(at);
                for step in self.ledger.waiting.at(link.child, key) {
                    let line =
                        Planned::new(link.child, key, Verb::Update, step.clone(), step.edits.clone(), row.clone());
                    let kind = if step.waits_for(WaitKind::Busy) { WaitKind::Busy } else { WaitKind::Reference };
                    // Lines of another row with the header's key are not this document's.
                    let is_ours = |header: &Key| {
                        self.ledger.waiting.at(table, header).iter().all(|step| step.action != Action::Insert)
                    };
                    headers.extend(line.tuple(&link.positions).filter(is_ours).map(|header| (header, kind)));
                }
            }
        }
        Ok(headers)
    }
}
