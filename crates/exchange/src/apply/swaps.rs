//! Unties rows that each want the unique value of another.
//!
//! Engines check uniqueness row by row. So the rows that are about to give up a unique value are parked on
//! placeholders, and everything is tried again. If a parked row then does not reach its real value, all is taken back.

use std::collections::HashSet;

use anyhow::Result;
use hubcap_engine::Lock;
use hubcap_model::{Affinity, Column, Key, Kind, Value};
use itertools::Itertools;

use super::Applying;
use crate::held::{Action, Step, WaitKind};
use crate::store::Savepoint;

const ATTEMPTS: usize = 8;

/// A row, and the fields to park.
type Parked = (usize, Key, Vec<usize>);

impl Applying<'_> {
    pub(super) fn untie_unique_values(&mut self) -> Result<()> {
        let mut excluded = HashSet::new();
        for _ in 0..ATTEMPTS {
            let mut parked = self.parkable()?;
            parked.retain(|(table, key, _)| !excluded.contains(&(*table, key.clone())));
            if parked.is_empty() {
                break;
            }
            let (savepoint, before) = (Savepoint::set(self.db, "rpl_swap")?, self.ledger.clone());
            for (nth, (table, key, fields)) in parked.iter().enumerate() {
                let replicated = &self.schema.tables[*table];
                for field in fields {
                    for value in placeholders(replicated.field(*field), nth) {
                        if self.set(*table, key, &[replicated.fields[*field]], &[value])? {
                            break;
                        }
                    }
                }
            }
            self.settle()?;
            let is_stranded = |(table, key, _): &Parked| {
                let is_revived = self.ledger.revived.contains(&(*table, key.clone()))
                    && !before.revived.contains(&(*table, key.clone()));
                is_revived
                    || self
                        .ledger
                        .waiting
                        .at(*table, key)
                        .iter()
                        .any(|step| step.action != Action::Insert && step.wait.is_some())
            };
            let stranded = parked.into_iter().filter(is_stranded).map(|(table, key, _)| (table, key)).collect_vec();
            savepoint.end(self.db, stranded.is_empty())?;
            if stranded.is_empty() {
                break;
            }
            self.ledger = before;
            excluded.extend(stranded);
        }
        Ok(())
    }

    /// The rows that wait to change or give up a unique value, in tables where some row waits for one.
    fn parkable(&mut self) -> Result<Vec<Parked>> {
        let mut parked = Vec::new();
        for (table, replicated) in self.schema.tables.iter().enumerate() {
            if self.ledger.waiting.keys_with(table, |step| step.waits_for(WaitKind::Unique)).is_empty() {
                continue;
            }
            let is_leaving = |step: &Step| {
                step.action != Action::Insert
                    && (step.waits_for(WaitKind::Unique) || step.waits_for(WaitKind::Reference))
            };
            let keys = self.ledger.waiting.keys_with(table, is_leaving);
            let (rows, _) = self.read_rows(table, &keys.iter().collect_vec(), Lock::Delete)?;
            let refers = |field: &usize| {
                replicated.table.foreign_keys.iter().any(|key| key.columns.contains(&replicated.fields[*field]))
            };
            for (at, key) in keys.into_iter().enumerate().filter(|(_, key)| !self.pending[table].contains_key(key)) {
                let (Some(row), Some(step)) =
                    (rows.get(at), self.ledger.waiting.at(table, &key).iter().find(|step| is_leaving(step)))
                else {
                    continue;
                };
                let changes = |field: &usize| {
                    let differs = step.edit(*field).is_some_and(|edit| edit.applied_to(&row[*field]) != row[*field]);
                    !replicated.counters[*field] && (differs || step.action == Action::Delete)
                };
                let fields = replicated.table.indexes.iter().filter(|index| index.unique).flat_map(|index| {
                    let fields = (0..replicated.fields.len()).filter(changes);
                    let (plain, others): (Vec<_>, Vec<_>) =
                        fields.partition(|field| index.columns().contains(&replicated.fields[*field]));
                    let best =
                        plain.into_iter().min_by_key(|field| (!replicated.field(*field).nullable, refers(field)));
                    // Which columns an expression reads is not known.
                    best.into_iter().chain(others.into_iter().filter(move |_| index.computed && best.is_none()))
                });
                let fields = fields.unique().collect_vec();
                parked.extend((!fields.is_empty()).then_some((table, key, fields)));
            }
        }
        Ok(parked)
    }
}

/// Values that the column can hold and no row is likely to have, the least intrusive first. `nth` keeps them apart.
pub fn placeholders(column: &Column, nth: usize) -> Vec<Value> {
    let nth = i64::try_from(nth).unwrap_or(0);
    let moment = chrono::DateTime::from_timestamp(4_000_000_000 + nth * 86_401, 0).unwrap_or_default().naive_utc();
    let candidates: Vec<Value> = match &column.kind {
        // Low numbers come first: a high one would raise an auto-numbered column's counter.
        kind if kind.is_number() || column.affinity == Some(Affinity::None) => {
            [-2_000_000_000, -30_000, -100, 2_000_000_000, 30_000, 100].map(|base: i64| Value::Int(base + nth)).into()
        }
        Kind::Date => vec![moment.date().to_string().into()],
        Kind::Time(_) => vec![moment.time().to_string().into()],
        Kind::Timestamp(_) | Kind::Instant(_) => vec![moment.to_string().into()],
        Kind::Uuid => vec![format!("00000000-0000-0000-0000-{nth:012x}").into()],
        Kind::Blob { max_bytes: Some(bytes), padded: true } => vec![format!("{nth:~>0$x}", *bytes as usize).into()],
        _ => vec![format!("~hubcap@{nth:x}.invalid").into(), format!("~{nth:x}").into(), format!("{nth:x}").into()],
    };
    let fitted = candidates.into_iter().filter_map(|value| Some(column.fit(&value).ok()?.unwrap_or(value)));
    column.nullable.then_some(Value::Null).into_iter().chain(fitted).collect()
}
