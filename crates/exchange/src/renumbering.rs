//! Gives a row another key, and has every row that refers to it follow.

use anyhow::{Context, Result, ensure};
use hubcap_engine::{Database, ErrorKind, Filter, Row, Select, Transaction, Verb, Write};
use hubcap_model::{Key, Table, Value, find_table};
use hubcap_session::Header;
use itertools::Itertools;

use crate::apply::placeholders;
use crate::node::Node;
use crate::store::Savepoint;

/// A table's column, and whether a foreign key refers to it in turn.
type Referrer<'a> = (&'a Table, [usize; 1], bool);

/// `tables` are all of the database's, replicated or not. Each of `moves` is an old value and a free one.
pub fn move_keys(
    db: &mut dyn Database,
    tables: &[Table],
    table: &Table,
    column: usize,
    moves: &[[Value; 2]],
) -> Result<()> {
    let referrers = referring_columns(tables, table, column);
    for moves in moves.chunks(1000) {
        let values = moves.iter().flatten().collect_vec();
        // Children first, so that a cascade finds nothing left to do.
        let writes = referrers.iter().rev().map(|referrer| Write { is_cycle: true, ..repointing(referrer, &values) });
        let savepoint = Savepoint::set(db, "rpl_move")?;
        match db.write(&writes.collect_vec()) {
            Err(error) if ErrorKind::of(&error) == ErrorKind::Refused && !db.capabilities().writes_cycles_at_once => {
                savepoint.end(db, false)?;
                moves.iter().try_for_each(|moved| move_by_copying(db, &referrers, &moved.each_ref()))?;
            }
            written => written.and_then(|_| savepoint.end(db, true))?,
        }
    }
    Ok(())
}

impl Node {
    /// Moves rows to new ids of this node's own, as the application might, and returns those.
    pub(crate) fn move_aside(&mut self, table: usize, ids: &[i64], incoming: &[&Header]) -> Result<Vec<i64>> {
        self.arrange_ids(incoming, false)?;
        let changes = incoming.iter().flat_map(|session| &session.tables);
        let blobs = changes
            .filter(|changes| self.schema.table_named(&changes.layout.table) == Some(table))
            .flat_map(|changes| &changes.blobs);
        let foreign = blobs.filter_map(|blob| blob.last.as_int()).max().unwrap_or(0);
        let fresh = self.take_ids(table, ids.len(), foreign)?;
        let moves = ids.iter().zip(&fresh).map(|(old, new)| [Value::Int(*old), Value::Int(*new)]).collect_vec();
        let (tables, replicated) = (&self.schema.catalogue.tables, &self.schema.tables[table]);
        self.db
            .transact(Transaction::Edit, |db| move_keys(db, tables, &replicated.table, replicated.key[0], &moves))
            .with_context(|| format!("cannot renumber {}", replicated.name()))?;
        Ok(fresh)
    }
}

fn repointing<'a>((table, column, _): &'a Referrer<'a>, values: &'a [&'a Value]) -> Write<'a> {
    Write { table, verb: Verb::Update, key: column, columns: column, values, is_cycle: false }
}

/// Where a foreign key is checked at each row, a parent cannot move without its children, nor they without it. So each
/// parent is copied, its children turn to the copy, and the original goes.
fn move_by_copying(db: &mut dyn Database, referrers: &[Referrer<'_>], values: &[&Value; 2]) -> Result<()> {
    for referrer @ (table, [column], is_referred) in referrers {
        if !is_referred {
            db.write(&[repointing(referrer, values)])?;
            continue;
        }
        let stored = table.columns.iter().positions(|column| !column.generated).collect_vec();
        ensure!(
            stored.iter().all(|at| !table.columns[*at].is_unreadable()),
            "table {} has a column that hubcap cannot copy; change the key in this node's row yourself",
            table.name
        );
        let (old, mut rows) = (Key::from_iter([values[0].clone()]), Vec::<Row>::new());
        db.select(&Select { filter: Filter::In(&[*column], &[&old]), ..Select::all(table, &stored) }, &mut |row| {
            rows.push(row.to_vec());
            Ok(())
        })?;
        for (nth, row) in rows.iter().enumerate() {
            let value = |at: &usize| &row[stored.iter().position(|known| known == at).unwrap_or_default()];
            give_up_unique_values(db, table, *column, nth, &value)?;
            let copy = stored.iter().map(|at| if at == column { values[1] } else { value(at) }).collect_vec();
            db.write(&[Write {
                table,
                verb: Verb::Insert,
                key: &[],
                columns: &stored,
                values: &copy,
                is_cycle: false,
            }])?;
        }
    }
    for (table, column, _) in referrers.iter().rev().filter(|(.., is_referred)| *is_referred) {
        db.write(&[Write {
            table,
            verb: Verb::Delete,
            key: column,
            columns: &[],
            values: &values[..1],
            is_cycle: false,
        }])?;
    }
    Ok(())
}

/// Frees for its copy the unique values of a row that is about to go. `moved` is the column in which the two differ.
fn give_up_unique_values<'a>(
    db: &mut dyn Database,
    table: &Table,
    moved: usize,
    nth: usize,
    value: &dyn Fn(&usize) -> &'a Value,
) -> Result<()> {
    let key = table.usable_key().unwrap_or_default();
    for index in table.indexes.iter().filter(|index| index.unique && !index.columns().contains(&moved)) {
        let candidates = index.columns().filter(|at| !key.contains(at));
        for (at, spare) in
            candidates.flat_map(|at| placeholders(&table.columns[at], nth).into_iter().map(move |spare| (at, spare)))
        {
            let values = key.iter().map(|at| -> &Value { value(at) }).chain([&spare]).collect_vec();
            // A refusal that matters comes again with the copy.
            if db
                .write(&[Write {
                    table,
                    verb: Verb::Update,
                    key: &key,
                    columns: &[at],
                    values: &values,
                    is_cycle: false,
                }])
                .is_ok()
            {
                break;
            }
        }
    }
    Ok(())
}

/// A column, and after it every column whose foreign keys lead to it.
fn referring_columns<'a>(tables: &'a [Table], table: &'a Table, column: usize) -> Vec<Referrer<'a>> {
    let (mut found, mut next) = (vec![(table, [column], false)], 0);
    while let Some(&(parent, [referred], _)) = found.get(next) {
        for (child, key) in tables.iter().flat_map(|child| child.foreign_keys.iter().map(move |key| (child, key))) {
            let is_to_parent = find_table(tables, &key.parent).is_some_and(|table| table.name == parent.name);
            let pairs = key.columns.iter().zip(&key.parent_columns);
            for (column, _) in pairs.filter(|(_, name)| is_to_parent && parent.column_named(name) == Some(referred)) {
                found[next].2 = true;
                if found.iter().all(|(table, [at], _)| (&table.name, at) != (&child.name, column)) {
                    found.push((child, [*column], false));
                }
            }
        }
        next += 1;
    }
    found
}
