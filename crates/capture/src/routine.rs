//! Our triggers and functions. Each name ends in a hash of the statement, so a name alone says whether it is current.

use hubcap_model::Dialect;
use hubcap_session::codec;

use crate::Replicated;
use crate::sql::{SqlFile, quote};

#[derive(Clone, Debug, PartialEq)]
pub struct Routine {
    pub name: String,
    /// The table that it is on, quoted. A function has none.
    pub table: Option<String>,
    pub sql: String,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// While it is missing, ordinary changes go unlogged.
    Vital,
    /// Another part of capture.
    Capture,
    /// It acts only during an apply.
    Guard,
}

const HASH_DIGITS: usize = 6;

impl Routine {
    /// `sql` gives the statement for a name. `stem` is `rpl_N_…`, perhaps after a prefix that orders it among others and ends in `!` or `~`.
    pub fn new(stem: &str, table: Option<&str>, role: Role, sql: impl Fn(&str) -> String) -> Self {
        let name = format!("{stem}_{}", &codec::short_id(&sql(stem))[..HASH_DIGITS]);
        Self { sql: sql(&name), name, table: table.map(str::to_owned), role }
    }

    /// The triggers that refuse writes to a replica, one for each of `events`.
    pub(crate) fn refusals(table: &Replicated, dialect: Dialect, templates: SqlFile, events: &[&str]) -> Vec<Self> {
        let (on, message) = (quote(dialect, table.name()), table.refusal(dialect));
        let refusal = |event: &&str| {
            let sql = |name: &str| {
                templates.fill(
                    "refuse",
                    &[("name", &quote(dialect, name)), ("event", event), ("table", &on), ("message", &message)],
                )
            };
            Self::new(&format!("rpl_{}_no_{}", table.id, event.to_lowercase()), Some(&on), Role::Capture, sql)
        };
        events.iter().filter(|_| table.plan.scope.is_read_only).map(refusal).collect()
    }

    /// The name without its hash, if it is one of ours.
    pub fn stem(name: &str) -> Option<&str> {
        let (stem, hash) = name.rsplit_once('_')?;
        let (id, _) = stem.rsplit(['!', '~']).next()?.strip_prefix("rpl_")?.split_once('_')?;
        (id.parse::<u32>().is_ok() && hash.len() == HASH_DIGITS && hex::decode(hash).is_ok()).then_some(stem)
    }
}
