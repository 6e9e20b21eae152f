//! What a database holds, as far as replication cares.

use hubcap_model::{Table, Value, find_table};

/// Our only view.
pub const STATUS_VIEW: &str = "rpl_status";

#[derive(Clone, Debug, Default)]
pub struct Catalogue {
    /// The application's tables.
    pub tables: Vec<Table>,
    /// Views and the like, each with what it is.
    pub passed_over: Vec<(String, &'static str)>,
    pub own_tables: Vec<Table>,
    pub own_triggers: Vec<OwnTrigger>,
    /// Firebird's, which belong to no table.
    pub generators: Vec<String>,
    /// Where `rpl_*` tables live, on engines that have schemas.
    pub schema: Option<String>,
}

#[derive(Clone, Debug)]
pub struct OwnTrigger {
    pub name: String,
    /// The table that it is on, quoted. A function has none.
    pub table: Option<String>,
}

impl Catalogue {
    pub fn table(&self, name: &str) -> Option<&Table> {
        find_table(&self.tables, name)
    }

    pub fn own_table(&self, name: &str) -> Option<&Table> {
        find_table(&self.own_tables, name)
    }

    pub fn has_application_triggers(&self) -> bool {
        self.tables.iter().any(|table| !table.triggers.is_empty())
    }

    pub(crate) fn pass_over(&mut self, name: String, what: &'static str) {
        if !name.eq_ignore_ascii_case(STATUS_VIEW) {
            self.passed_over.push((name, what));
        }
    }

    pub(crate) fn add(&mut self, table: Table) {
        if is_own_table(&table.name) { self.own_tables.push(table) } else { self.tables.push(table) }
    }
}

/// An application may have an `rpl_…` table of its own, which `uninstall` must leave alone.
pub fn is_own_table(name: &str) -> bool {
    const STATE: [&str; 21] = [
        "tables",
        "fields",
        "filters",
        "commands",
        "queries",
        "hub_traffic",
        "node",
        "captures",
        "databases",
        "sessions",
        "received",
        "conflicts",
        "held",
        "blob",
        "hub",
        "hub_nodes",
        "hub_mail",
        "lock",
        "gate",
        "folder",
        "records",
    ];
    name.to_lowercase().strip_prefix("rpl_").is_some_and(|rest| {
        let numbered = rest.strip_prefix("log_").or(rest.strip_prefix("undo_"));
        STATE.contains(&rest) || numbered.is_some_and(|id| id.parse::<u32>().is_ok())
    })
}

/// A catalogue's text, which MySQL sometimes calls binary.
pub(crate) fn text(value: &Value) -> &str {
    match value {
        Value::Blob(bytes) => str::from_utf8(bytes).unwrap_or_default(),
        _ => value.as_str().unwrap_or_default(),
    }
}

pub(crate) fn flag(value: &Value) -> bool {
    value.as_int().is_some_and(|number| number != 0)
}
