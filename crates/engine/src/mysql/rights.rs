//! What an account lacks to be a node's.

use anyhow::Result;
use hubcap_capture::mysql::quote;
use hubcap_capture::sql::literal;
use hubcap_model::Dialect;
use itertools::Itertools;

use super::SQL;
use super::connection::Connection;
use crate::catalogue::{flag, text};

const NEEDED: [&str; 12] = [
    "SELECT",
    "INSERT",
    "UPDATE",
    "DELETE",
    "CREATE",
    "CREATE VIEW",
    "DROP",
    "ALTER",
    "INDEX",
    "REFERENCES",
    "TRIGGER",
    "LOCK TABLES",
];

/// The account's rights, each list with its scope. Only SHOW GRANTS includes what comes through roles.
struct Grants(Vec<(String, String)>);

impl Grants {
    fn read(connection: &mut Connection) -> Result<Self> {
        let rows = connection.query("SHOW GRANTS", &[])?;
        let grants = rows
            .iter()
            .filter_map(|row| text(&row[0]).strip_prefix("GRANT ")?.split_once(" TO ")?.0.split_once(" ON "));
        Ok(Self(grants.map(|(rights, scope)| (rights.to_owned(), scope.to_owned())).collect()))
    }

    /// On all of `database`, or with `None` on the whole server.
    fn has(&self, right: &str, database: Option<&str>) -> bool {
        let covers = |scope: &str| {
            let pattern = scope.strip_suffix("`.*")?.strip_prefix('`')?.replace('\\', "").replace("``", "`");
            Some(
                pattern
                    .split_once('%')
                    .map_or(pattern == database?, |(start, _)| database.is_some_and(|name| name.starts_with(start))),
            )
        };
        let mut fitting = self.0.iter().filter(|(_, scope)| scope == "*.*" || covers(scope) == Some(true));
        fitting.any(|(rights, _)| rights.split(',').any(|granted| [right, "ALL PRIVILEGES"].contains(&granted.trim())))
    }
}

pub fn may_set_globals(connection: &mut Connection) -> Result<bool> {
    Grants::read(connection).map(|grants| grants.has("SUPER", None) || grants.has("SYSTEM_VARIABLES_ADMIN", None))
}

pub fn missing(connection: &mut Connection) -> Result<Vec<String>> {
    let account = connection.query(SQL.get("account"), &[])?.pop().unwrap_or_default();
    let (database, grants) = (text(&account[1]), Grants::read(connection)?);
    let mut statements = Vec::new();
    let lacking = NEEDED.iter().filter(|right| !grants.has(right, Some(database))).join(", ");
    if let Some((user, host)) = text(&account[0]).rsplit_once('@').filter(|_| !lacking.is_empty()) {
        let [user, host] = [user, host].map(|part| literal(Dialect::Mysql, &part.into()));
        statements.push(format!("GRANT {lacking} ON {}.* TO {user}@{host}", quote(database)));
    }
    // With the binary log on, only SUPER may create triggers, unless the server trusts their creators.
    if flag(&account[2]) && !grants.has("SUPER", None) {
        statements.push(format!(
            "SET {} log_bin_trust_function_creators = 1",
            if connection.is_mariadb { "GLOBAL" } else { "PERSIST" }
        ));
    }
    Ok(statements)
}
