//! AUTO_INCREMENT counters, and the server-wide stride.

use anyhow::{Context, Result, bail};
use hubcap_capture::mysql::quote;
use hubcap_model::Table;

use super::connection::Connection;
use super::{SQL, rights};
use crate::catalogue::text;
use crate::{ErrorKind, STRIDE};

pub fn next_ids(connection: &mut Connection, tables: &[(&Table, usize)]) -> Result<Vec<i64>> {
    if !connection.is_mariadb {
        connection.run("SET information_schema_stats_expiry = 0")?;
    }
    let rows = connection.query(SQL.get("next_ids"), &[])?;
    let next = |table: &Table| {
        rows.iter().find(|row| text(&row[0]) == table.name).map_or(1, |row| row[1].as_int().unwrap_or(i64::MAX))
    };
    Ok(tables.iter().map(|(table, _)| next(table)).collect())
}

/// `ALTER TABLE` waits for every open transaction that has read the table, and new ones queue behind it. Moving a row to
/// a high id and rolling back raises the counter without that, so it is tried first.
pub fn set_next_id(connection: &mut Connection, table: &Table, column: usize, next: i64) -> Result<()> {
    let (name, id) = (quote(&table.name), quote(&table.columns[column].name));
    let values = [("table", &*name), ("id", &id), ("last", &(next - 1).to_string()), ("next", &next.to_string())];
    let tried = connection.run(&SQL.fill("raise_by_rollback", &values));
    connection.run(SQL.get("end_raise"))?;
    match tried {
        Err(error) if !matches!(ErrorKind::of(&error), ErrorKind::Unique | ErrorKind::Refused | ErrorKind::Busy) => {
            Err(error)
        }
        _ if next_ids(connection, &[(table, column)])?[0] >= next => Ok(()),
        _ => {
            let altered = connection.run(&SQL.fill("raise_by_alter", &values));
            connection.run(SQL.get("end_raise")).and(altered)
        }
    }
}

pub fn stride(connection: &mut Connection) -> Result<Option<(u32, u32)>> {
    let row = connection.query(SQL.get("stride"), &[])?.pop().unwrap_or_default();
    let number = |at: usize| row.get(at)?.as_int()?.try_into().ok();
    Ok(number(0).zip(number(1)))
}

fn setting(connection: &Connection, lane: u32) -> String {
    let scope = if connection.is_mariadb { "GLOBAL" } else { "PERSIST" };
    format!("SET {scope} auto_increment_increment = {STRIDE}, {scope} auto_increment_offset = {lane}")
}

fn option_lines(lane: u32) -> String {
    format!("auto_increment_increment={STRIDE} and auto_increment_offset={lane} under [mysqld] in its option file")
}

pub fn check_stride(connection: &mut Connection, lane: u32) -> Result<()> {
    if stride(connection)? != Some((STRIDE, lane)) && !rights::may_set_globals(connection)? {
        bail!(
            "32-bit AUTO_INCREMENT keys need a setting that this account may not make; have an administrator run\n  {};\nand put {}",
            setting(connection, lane),
            option_lines(lane)
        );
    }
    Ok(())
}

pub fn set_stride(connection: &mut Connection, lane: u32) -> Result<String> {
    check_stride(connection, lane)?;
    let setting = setting(connection, lane);
    connection.run(&setting).with_context(|| setting.clone())?;
    let lasting = if connection.is_mariadb {
        format!(" A restart of the server undoes it until the next sync, unless you put {}.", option_lines(lane))
    } else {
        String::new()
    };
    Ok(format!(
        "Ran {setting}, for the whole server. It reaches only new connections, so restart the application.{lasting}"
    ))
}
