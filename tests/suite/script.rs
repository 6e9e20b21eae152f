//! Runs the tests' SQL on any engine. Firebird takes one statement at a time, and one row to an INSERT.

use anyhow::Result;
use hubcap_engine::{Database, Transaction};
use hubcap_model::Dialect;

pub fn run(db: &mut dyn Database, script: &str) -> Result<()> {
    let is_routine =
        ["CREATE TRIGGER", "CREATE PROCEDURE", "EXECUTE BLOCK"].iter().any(|start| script.starts_with(start));
    if db.dialect() != Dialect::Firebird || is_routine {
        return db.run(script);
    }
    split(script, ';').into_iter().try_for_each(|statement| match (statement, statement.split_once(" VALUES")) {
        ("BEGIN", _) => db.begin(Transaction::Edit),
        ("COMMIT", _) => db.commit(),
        ("ROLLBACK", _) => db.rollback(),
        (_, Some((insert, rows))) => {
            split(rows, ',').iter().try_for_each(|row| db.run(&format!("{insert} VALUES {row}")))
        }
        _ => db.run(statement),
    })
}

/// At each `separator` outside quotes and parentheses.
fn split(sql: &str, separator: char) -> Vec<&str> {
    let (mut quote, mut depth) = (None, 0);
    let pieces = sql.split(|letter| {
        match (quote, letter) {
            (Some(open), _) => quote = Some(open).filter(|open| *open != letter),
            (None, '\'' | '"') => quote = Some(letter),
            (None, '(') => depth += 1,
            (None, ')') => depth -= 1,
            _ => return letter == separator && depth == 0,
        }
        false
    });
    pieces.map(str::trim).filter(|piece| !piece.is_empty()).collect()
}
