//! Keeps the mirror's tables defined as the files are. The node then follows the mirror as it would any database.

use anyhow::{Context, Result, ensure};
use hubcap_capture::Rename;
use hubcap_capture::sql::{column_list, literal, quote};
use hubcap_dbf::{self as dbf, Access, FieldType, Folder, InUse, Index};
use hubcap_model::{Column, ColumnDefault, Dialect, Kind, Table, Value};
use itertools::Itertools;

use super::state::{Known, State};
use super::{SQL, source};
use crate::sqlite::{column_definition, declare};
use crate::{Catalogue, Database, is_own_table};

/// Each is `TABLE=FIELD,FIELD`.
pub fn take_keys(mirror: &mut dyn Database, folder: &Folder<'_>, state: &mut State, typed: &[String]) -> Result<()> {
    let catalogue = if typed.is_empty() { Catalogue::default() } else { mirror.catalogue()? };
    for text in typed {
        let (name, fields) =
            text.split_once('=').with_context(|| format!("--key {text}: write it as TABLE=FIELD,FIELD"))?;
        let name = name.trim().to_lowercase();
        let name = name.strip_suffix(".dbf").unwrap_or(&name);
        ensure!(
            folder.tables().contains(name),
            "--key {text}: there is no table {name}; `hubcap check` lists the tables"
        );
        let key = fields
            .split(',')
            .map(|field| field.trim().to_lowercase())
            .filter(|field| !field.is_empty())
            .unique()
            .collect_vec();
        let file = folder.open(name, Access::Look).map_err(super::classify)?;
        ensure!(!key.is_empty(), "--key {text}: name a field");
        key_fields(&file, &key).with_context(|| format!("--key {text}"))?;
        let (known, mirrored) = (state.known(name), catalogue.table(name));
        let is_successor = |(old, new): (&String, &String)| {
            old == new
                || (file.field_named(old).is_none() && mirrored.is_none_or(|table| table.column_named(new).is_none()))
        };
        ensure!(
            !known.is_loaded || (known.key.len() == key.len() && known.key.iter().zip(&key).all(is_successor)),
            "--key {text}: the table is replicated by the key {}; first run `hubcap tables DB remove {name}`",
            known.key.join(", ")
        );
        if known.key != key {
            (known.key, known.signature) = (key, 0);
        }
    }
    Ok(())
}

fn key_fields(file: &dbf::Table, names: &[String]) -> Result<Vec<usize>> {
    let is_usable = |at: &usize| file.fields()[*at].is_inline();
    let field = |name: &String| {
        let known = || (0..file.fields().len()).filter(is_usable).map(|at| file.fields()[at].name()).join(", ");
        file.field_named(name)
            .filter(is_usable)
            .with_context(|| format!("it has no field {name} for its key; choose with --key from {}", known()))
    };
    names.iter().map(field).collect()
}

/// Follows the replicated tables, or else `all`. A replicated one that cannot be read stays as it is. Says whether any
/// was redefined.
pub fn follow(
    mirror: &mut dyn Database,
    folder: &Folder<'_>,
    state: &mut State,
    renames: &[(String, Rename)],
    all: bool,
) -> Result<bool> {
    let mut has_redefined = false;
    let names =
        state.tables.keys().map(String::as_str).chain(folder.tables()).unique().map(str::to_owned).collect_vec();
    for name in names.iter().filter(|name| !is_own_table(name)) {
        if !all && !state.tables.get(name).is_some_and(|known| known.is_replicated) {
            continue;
        }
        let known = state.known(name);
        let renames = renames.iter().filter(|(table, _)| table == name).map(|(_, rename)| rename).collect_vec();
        match read(folder, name, &renames, known)
            .and_then(|(file, table)| check_key(mirror, &file, &table, known).map(|()| (file, table)))
        {
            Ok((file, table)) => {
                if file.signature() != known.signature {
                    redefine(mirror, &table, &renames, known)?;
                    has_redefined = true;
                }
                (known.signature, known.is_contained, known.obstacle) =
                    (file.signature(), file.description.is_some(), None);
            }
            Err(error) if error.is::<InUse>() && known.is_replicated => {}
            // A first install would leave the table out for good.
            Err(error) if error.is::<InUse>() && !mirror.has_table("rpl_node")? => return Err(super::classify(error)),
            Err(error) => known.obstacle = Some(format!("{error:#}")),
        }
        if !known.is_replicated
            && !folder.tables().contains(name.as_str())
            && mirror.query(SQL.get("triggers_of"), &[name.as_str().into()])?.is_empty()
        {
            mirror.run(&format!("DROP TABLE IF EXISTS {}", quote(Dialect::Sqlite, name)))?;
            mirror.query(SQL.get("forget_records"), &[known.source.into()])?;
            state.tables.remove(name);
        }
    }
    Ok(has_redefined)
}

fn read(folder: &Folder<'_>, name: &str, renames: &[&Rename], known: &mut Known) -> Result<(dbf::Table, Table)> {
    let file = source::open(folder, name, known, Access::Look)?;
    if known.key.is_empty() {
        let fields = Index::open(folder, &file)?.and_then(|index| index.key_fields(&file));
        let fields = fields.with_context(|| format!("it has no primary key or candidate index; name the fields that tell its records apart, as in --key {name}=FIELD"))?;
        known.key = fields.into_iter().map(|at| file.fields()[at].name().to_owned()).collect();
    }
    for part in known.key.iter_mut().filter(|part| file.field_named(part).is_none()) {
        let mut successors = renames.iter().filter(|(old, _)| old.eq_ignore_ascii_case(part));
        if let Some(at) = successors.find_map(|(_, new)| file.field_named(new)) {
            file.fields()[at].name().clone_into(part);
        }
    }
    let key = key_fields(&file, &known.key)?;
    let mirrored = file.fields().iter().enumerate().filter(|(_, field)| field.field_type != FieldType::General);
    let columns = mirrored.map(|(at, field)| {
        let auto_numbered = key == [at] && field.next_number().is_some();
        // A lone INTEGER key numbers itself, and the width tells other engines which type to take.
        let native = match field.column.kind {
            _ if auto_numbered => "INTEGER".to_owned(),
            Kind::Int { bits: 32, .. } => "INT".to_owned(),
            Kind::Int { .. } => "BIGINT".to_owned(),
            // Other engines name a row by its key's value, which text would not be.
            Kind::Decimal(Some((precision, scale))) if key.contains(&at) => format!("NUMERIC({precision},{scale})"),
            ref kind => declare(kind),
        };
        let (nullable, default) =
            if key.contains(&at) { (false, None) } else { (field.column.nullable, field.column.default.clone()) };
        Column { native, auto_numbered, nullable, default, ..field.column.clone() }
    });
    let mut table = Table { name: name.to_owned(), columns: columns.collect(), ..Table::default() };
    table.primary_key = known.key.iter().filter_map(|name| table.column_named(name)).collect();
    Ok((file, table))
}

/// Rows are known to the network by their keys' values, which another kind of field would not have.
fn check_key(mirror: &mut dyn Database, file: &dbf::Table, table: &Table, known: &Known) -> Result<()> {
    if !known.is_loaded || file.signature() == known.signature {
        return Ok(());
    }
    let classes = |table: &Table| {
        let kinds = table.primary_key.iter().map(|at| &table.columns[*at].kind);
        kinds.map(|kind| (!kind.is_number()).then(|| std::mem::discriminant(kind))).collect_vec()
    };
    let Some(old) = mirror.catalogue()?.table(&table.name).cloned() else { return Ok(()) };
    // The node knows a renamed key column by its place and its type.
    let mut parts =
        old.primary_key.iter().zip(&table.primary_key).map(|(was, is)| (&old.columns[*was], &table.columns[*is]));
    ensure!(
        parts.all(|(was, is)| was.name == is.name || was.native == is.native),
        "its key has another name and another type now; give it its old type for one sync"
    );
    ensure!(
        classes(&old) == classes(table),
        "its key has another type now; change it back, or run `hubcap tables DB remove {}`, and publish it under a new name",
        table.name
    );
    Ok(())
}

/// Keeps the rows and the triggers, so that the next scan logs only what has really changed. So a renamed field must start
/// from its old values, and a new one from blanks.
fn redefine(mirror: &mut dyn Database, table: &Table, renames: &[&Rename], known: &mut Known) -> Result<()> {
    let name = quote(Dialect::Sqlite, &table.name);
    let mut parts = table.columns.iter().map(|column| column_definition(column, column.auto_numbered)).collect_vec();
    if table.columns.iter().all(|column| !column.auto_numbered) {
        parts.push(format!("PRIMARY KEY ({})", column_list(Dialect::Sqlite, table, table.primary_key.clone(), "")));
    }
    let create = format!("CREATE TABLE {name} ({})", parts.join(", "));
    known.digest = None;
    if !mirror.has_table(&table.name)? {
        return mirror.run(&create);
    }
    let old = mirror.catalogue()?.table(&table.name).cloned().unwrap_or_default();
    let value = |(at, column): (usize, &Column)| {
        let in_key = table.primary_key.iter().position(|part| *part == at).and_then(|nth| old.primary_key.get(nth));
        let mut former = renames.iter().filter(|(_, new)| table.column_named(new) == Some(at));
        let earlier = old
            .column_named(&column.name)
            .or(in_key.copied())
            .or_else(|| former.find_map(|(name, _)| old.column_named(name)));
        let blank = if let Some(ColumnDefault::Literal(blank)) = &column.default { blank } else { &Value::Null };
        let earlier = earlier.map_or("NULL".to_owned(), |at| quote(Dialect::Sqlite, &old.columns[at].name));
        format!("coalesce({earlier}, {})", literal(Dialect::Sqlite, blank))
    };
    let values = table.columns.iter().enumerate().map(value).collect_vec();
    let has_key = table.primary_key.iter().map(|at| format!("{} IS NOT NULL", values[*at])).join(" AND ");
    let triggers = mirror.query(SQL.get("triggers_of"), &[table.name.as_str().into()])?;
    mirror.run(&SQL.fill(
        "rebuild",
        &[("table", &name), ("values", &values.join(", ")), ("has_key", &has_key), ("create", &create)],
    ))?;
    triggers.iter().flatten().filter_map(Value::as_str).try_for_each(|sql| mirror.run(sql))
}
