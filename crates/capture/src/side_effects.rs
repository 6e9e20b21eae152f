//! What the application's triggers may do to a table, on engines where a guard cannot call off an insert or a delete,
//! and so notes it to be undone.

use hubcap_model::{Event, Referential, Table, Trigger, Value, find_table};

/// Why a row is in an undo table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Noted {
    Deleted = 0,
    Inserted = 1,
    /// A cascade changed its reference.
    Detached = 2,
}

impl Noted {
    pub fn of(code: &Value) -> Self {
        [Self::Inserted, Self::Detached]
            .into_iter()
            .find(|noted| code.as_int() == Some(*noted as i64))
            .unwrap_or(Self::Deleted)
    }
}

/// What a stored routine writes is not known.
pub fn may_write(trigger: &Trigger, table: &Table) -> bool {
    trigger.calls_routine || trigger.mentions(&table.name)
}

fn follows_deletes(action: Referential) -> bool {
    !matches!(action, Referential::NoAction | Referential::Restrict)
}

/// Whether a trigger may write `table`, or delete a row from which a cascade leads there.
pub fn may_reach(table: &Table, all: &[Table]) -> bool {
    let (mut sources, mut next) = (vec![table], 0);
    while let Some(child) = sources.get(next) {
        let keys = child.foreign_keys.iter().filter(|key| follows_deletes(key.on_delete));
        for parent in keys.filter_map(|key| find_table(all, &key.parent)) {
            if sources.iter().all(|known| known.name != parent.name) {
                sources.push(parent);
            }
        }
        next += 1;
    }
    all.iter().flat_map(|other| &other.triggers).any(|trigger| sources.iter().any(|source| may_write(trigger, source)))
}

/// A line for each trigger on a `replicated` table whose writes may not come undone cleanly.
pub fn lasting(replicated: &[&Table], all: &[Table]) -> Vec<String> {
    let is_replicated = |table: &Table| replicated.iter().any(|known| known.name == table.name);
    let mut lines = Vec::new();
    for trigger in replicated.iter().flat_map(|table| &table.triggers) {
        for table in replicated {
            let (name, written) = (&trigger.name, &table.name);
            let forbids = |other: &&Trigger| {
                other.events.contains(&Event::Delete) && (other.mentions("exception") || other.mentions("signal"))
            };
            if let Some(other) =
                table.triggers.iter().find(forbids).filter(|_| trigger.says(&["insert", "into", written]))
            {
                lines.push(format!(
                    "trigger {name} inserts into {written}, where trigger {} may forbid taking that back, and other nodes' \
                     rows are then held; leave {written} out with --exclude, and each node fills its own",
                    other.name
                ));
            }
            let follows = |child: &&Table| {
                child.foreign_keys.iter().any(|key| key.parent == *written && follows_deletes(key.on_delete))
            };
            let local = all.iter().filter(|_| trigger.says(&["delete", "from", written])).filter(follows);
            lines.extend(local.filter(|child| !is_replicated(child)).map(|child| {
                format!(
                    "trigger {name} deletes from {written}; when that is taken back, what it cascaded to in {0} is not, \
                     unless you replicate {0} too",
                    child.name
                )
            }));
        }
    }
    lines
}
