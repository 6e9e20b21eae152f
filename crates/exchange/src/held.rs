//! Steps, which are what merging leaves to be written, and `rpl_held`, where those wait that cannot be written yet.
//!
//! A key has at most one step for its *resident*, the row that is in the table. Any others insert rows that are not.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_engine::Database;
use hubcap_model::{Key, Millis, SessionId};
use hubcap_session::codec;
use hubcap_session::merge::{Edit, Edits};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::conflicts::SQL;
use crate::node::Heads;
use crate::overflow;
use crate::schema::Schema;
use crate::store::{self, Columns};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// A new row, which must not take the place of another.
    Insert,
    /// The whole row, whether or not it is there.
    Rewrite,
    Update,
    /// The edits are what the row becomes if it is revived instead.
    Delete,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Rewrite => "replace",
            Self::Update => "update",
            Self::Delete => "delete",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub action: Action,
    pub edits: Edits,
    /// The last session that contributed.
    pub source: SessionId,
    /// A session that wrote this row, to tell it from others with its key.
    pub birth: SessionId,
    pub dangling: bool,
    /// Another living row is known to have this key.
    pub has_rival: bool,
    /// The origin changed this document's `doc_field`, even if only there and back.
    pub reposts: bool,
    pub wait: Option<Box<Wait>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub kind: WaitKind,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WaitKind {
    /// The application is at the row just now. Nobody need look.
    Busy,
    Unique,
    /// Another row was born with this key.
    Disputed,
    /// A row that it refers to, or that refers to it, is in the way.
    Reference,
    Refused,
    /// A person gave up on it. It stays, unseen, to absorb later changes to its row.
    Discarded,
    /// A person chose the other row with its key, and the next pack deletes this one everywhere.
    Rejected,
}

impl Step {
    pub fn new(action: Action, edits: Edits, source: SessionId) -> Self {
        Self { action, edits, source, birth: source, dangling: false, has_rival: false, reposts: false, wait: None }
    }

    pub fn waiting(mut self, kind: WaitKind, reason: impl Into<String>) -> Self {
        self.wait = Some(Box::new(Wait { kind, reason: reason.into() }));
        self
    }

    /// What a key's steps wait for, if it has any.
    pub fn wait_of(steps: &[Self]) -> Option<WaitKind> {
        steps.first().map(|step| step.wait.as_ref().map_or(WaitKind::Busy, |wait| wait.kind))
    }

    pub fn waits_for(&self, kind: WaitKind) -> bool {
        self.wait.as_ref().is_some_and(|wait| wait.kind == kind)
    }

    pub fn edit(&self, field: usize) -> Option<&Edit> {
        self.edits.binary_search_by_key(&field, |edit| edit.0).ok().map(|at| &self.edits[at].1)
    }

    /// Follows this step's edits with `later` ones.
    pub fn absorb(&mut self, later: Edits) {
        for (field, edit) in later {
            match self.edits.binary_search_by_key(&field, |edit| edit.0) {
                Ok(at) => self.edits[at].1 = self.edits[at].1.then(edit),
                Err(at) => self.edits.insert(at, (field, edit)),
            }
        }
    }
}

/// A row of `rpl_held`. The step's fields index `fields`, so it outlives changes to the table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held {
    pub table: String,
    pub key: Key,
    pub fields: Vec<String>,
    pub step: Step,
    #[serde(skip)]
    pub since: Millis,
}

impl Held {
    fn new(table: &Replicated, key: &Key, step: &Step) -> Self {
        let fields = step.edits.iter().map(|(field, _)| table.field_name(*field).clone()).collect();
        let edits = step.edits.iter().map(|(_, edit)| edit.clone()).enumerate().collect();
        Self {
            table: table.name().to_owned(),
            key: key.clone(),
            fields,
            step: Step { edits, ..step.clone() },
            since: 0,
        }
    }

    pub fn read_all(db: &mut dyn Database) -> Result<Vec<Self>> {
        let rows = db.query(SQL.get("held"), &[])?;
        let held = |row: &Vec<_>| {
            Ok(Self { since: row.int(2)?, ..codec::from_bytes(&overflow::join(db, row.text(0)?, row.bytes(3)?)?)? })
        };
        rows.iter().map(held).collect()
    }

    pub fn id(&self) -> String {
        codec::short_id(&(&self.table, &self.key, (self.step.action == Action::Insert).then_some(self.step.birth)))
    }

    pub fn reason(&self) -> &str {
        self.step.wait.as_ref().map_or("it has not been tried yet", |wait| &wait.reason)
    }

    pub fn edits(&self) -> impl Iterator<Item = (&str, &Edit)> {
        self.fields.iter().map(String::as_str).zip(self.step.edits.iter().map(|(_, edit)| edit))
    }

    /// The step, with the fields that `table` has.
    pub(crate) fn step_for(&self, table: &Replicated) -> Step {
        let edits = self.edits().filter_map(|(name, edit)| Some((table.field_named(name)?, edit.clone())));
        Step { edits: edits.sorted_by_key(|edit| edit.0).collect(), ..self.step.clone() }
    }

    /// The edits, for people.
    pub fn values(&self) -> String {
        let shown = self.edits().map(|(name, edit)| match edit {
            Edit::Set(value) => format!("{name}={value}"),
            Edit::Add(sum) => format!("{name}+={}", sum.0),
        });
        shown.format(", ").to_string()
    }

    fn state(&self) -> &'static str {
        match self.step.wait.as_ref().map(|wait| wait.kind) {
            None | Some(WaitKind::Busy | WaitKind::Rejected) => "busy",
            Some(WaitKind::Discarded) => "discarded",
            Some(_) => "held",
        }
    }
}

/// The steps that wait, by table and key.
#[derive(Clone, Default)]
pub struct Waiting {
    pub tables: Vec<BTreeMap<Key, Vec<Step>>>,
    /// What `rpl_held` has, by id: since when, and its bytes' hash.
    stored: HashMap<String, (Millis, codec::Hash)>,
}

impl Waiting {
    pub fn load(db: &mut dyn Database, schema: &Schema) -> Result<Self> {
        let mut waiting = Self { tables: vec![BTreeMap::new(); schema.tables.len()], stored: HashMap::new() };
        for held in Held::read_all(db)?.into_iter().sorted_by_key(|held| (held.since, held.step.birth)) {
            let Some(table) = schema.table_named(&held.table) else { continue };
            waiting.stored.insert(held.id(), (held.since, codec::Hash::of(&codec::to_bytes(&held))));
            let step = held.step_for(&schema.tables[table]);
            waiting.push(table, held.key, step);
        }
        Ok(waiting)
    }

    pub fn at(&self, table: usize, key: &Key) -> &[Step] {
        self.tables[table].get(key).map_or(&[], Vec::as_slice)
    }

    pub fn take(&mut self, table: usize, key: &Key) -> Vec<Step> {
        self.tables[table].remove(key).unwrap_or_default()
    }

    pub fn push(&mut self, table: usize, key: Key, step: Step) {
        self.tables[table].entry(key).or_insert_with(|| Vec::with_capacity(1)).push(step);
    }

    /// As [`Waiting::push`], but a second step for the key's resident folds into the first.
    pub fn add(&mut self, table: usize, key: Key, step: Step) {
        let steps = self.tables[table].entry(key).or_default();
        match steps.iter_mut().find(|known| known.action != Action::Insert && step.action != Action::Insert) {
            Some(resident) => {
                resident.action = if step.action == Action::Delete { step.action } else { resident.action };
                resident.absorb(step.edits);
            }
            None => steps.push(step),
        }
    }

    /// The keys of `table` that have a step which passes `test`, in order.
    pub fn keys_with(&self, table: usize, test: impl Fn(&Step) -> bool) -> Vec<Key> {
        self.tables[table].iter().filter(|(_, steps)| steps.iter().any(&test)).map(|(key, _)| key.clone()).collect()
    }

    /// Makes `rpl_held` equal to this.
    pub fn save(mut self, db: &mut dyn Database, schema: &Schema, heads: &Heads, now: Millis) -> Result<()> {
        let (mut rows, mut outdated) = (Vec::new(), Vec::new());
        for (table, keys) in schema.tables.iter().zip(&self.tables) {
            for held in keys.iter().flat_map(|(key, steps)| steps.iter().map(|step| Held::new(table, key, step))) {
                let (id, bytes) = (held.id(), codec::to_bytes(&held));
                let stored = self.stored.remove(&id);
                if stored.is_some_and(|(_, hash)| hash == codec::Hash::of(&bytes)) {
                    continue;
                }
                outdated.extend(stored.map(|_| id.clone()));
                let row = vec![
                    id.as_str().into(),
                    held.table.as_str().into(),
                    held.key.to_string().into(),
                    held.step.action.name().into(),
                    held.values().into(),
                    held.state().into(),
                    held.reason().replace('\0', " ").into(),
                    heads.name_of(held.step.source.origin).into(),
                    stored.map_or(now, |(since, _)| since).into(),
                ];
                rows.push((id, row, bytes));
            }
        }
        outdated.extend(self.stored.into_keys());
        overflow::remove(db, &outdated)?;
        store::for_ids(db, SQL.get("release"), &outdated.into_iter().map(Into::into).collect_vec())?;
        overflow::insert_rows(db, SQL.get("hold"), rows)
    }
}
