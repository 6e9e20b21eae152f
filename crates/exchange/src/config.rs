//! `rpl_tables` and `rpl_fields`. Users fill them by hand, so they are read as people type.

use anyhow::{Context, Result, bail};
use hubcap_capture::sql::{quote, quote_table};
use hubcap_capture::{Direction, TableConfig};
use hubcap_engine::{Catalogue, Database, Row, Select};
use hubcap_model::{Value, find_name};
use itertools::Itertools;

use crate::node::SQL;
use crate::store;

const TABLE_COLUMNS: [(&str, &str); 8] = [
    ("table_name", "{name}"),
    ("rpl_allfields", "INTEGER DEFAULT 1"),
    ("is_docheader", "INTEGER DEFAULT 0"),
    ("doc_field", "{name}"),
    ("doc_draft", "{name}"),
    ("natural_keys", "INTEGER DEFAULT 0"),
    ("key_generator", "{name}"),
    ("direction", "{name} DEFAULT 'both'"),
];
const FIELD_COLUMNS: [(&str, &str); 3] =
    [("table_name", "{name}"), ("field_name", "{name}"), ("merge", "{name} DEFAULT 'latest'")];

const FILTER_COLUMNS: [(&str, &str); 3] =
    [("table_name", "{name}"), ("field_name", "{name}"), ("field_value", "{name}")];

/// A user may have made the table with fewer columns. Those that it lacks read as NULL.
fn rows(db: &mut dyn Database, catalogue: &Catalogue, name: &str, wanted: &[(&str, &str)]) -> Result<Vec<Row>> {
    let Some(table) = catalogue.own_table(name) else { return Ok(Vec::new()) };
    let places = wanted.iter().map(|(name, _)| table.column_named(name)).collect_vec();
    let mut rows = Vec::new();
    db.select(&Select::all(table, &table.all_columns()), &mut |row| {
        rows.push(places.iter().map(|place| place.map_or(Value::Null, |at| row[at].clone())).collect());
        Ok(())
    })?;
    Ok(rows)
}

fn text(value: &Value) -> Option<String> {
    let text = value.as_str().map(str::to_owned).or_else(|| (!value.is_null()).then(|| value.to_string()));
    text.filter(|text| !text.trim().is_empty())
}

fn flag(row: &Row, at: usize, default: bool) -> Result<bool> {
    match text(&row[at]).map(|text| text.trim().to_lowercase()).as_deref() {
        None => Ok(default),
        Some("1" | "true" | "t" | "yes" | "y") => Ok(true),
        Some("0" | "false" | "f" | "no" | "n") => Ok(false),
        Some(_) => bail!("rpl_tables.{} is {} for table {}; set it to 0 or 1", TABLE_COLUMNS[at].0, row[at], row[0]),
    }
}

/// A draft value as a user types it: a whole number, NULL, or text.
pub fn draft_value(text: Option<&str>) -> Value {
    match text.map(str::trim) {
        None => Value::Int(0),
        Some(word) if word.eq_ignore_ascii_case("null") => Value::Null,
        Some(word) if word.eq_ignore_ascii_case("false") || word.eq_ignore_ascii_case("true") => {
            word.eq_ignore_ascii_case("true").into()
        }
        Some(word) => word.parse().map_or_else(|_| word.into(), Value::Int),
    }
}

/// The name by which the catalogue knows the table that a user typed, or else that name without stray spaces.
pub fn table_name(catalogue: &Catalogue, typed: &str) -> String {
    catalogue.table(typed).or(catalogue.table(typed.trim())).map_or(typed.trim(), |table| &table.name).to_owned()
}

pub fn generator_name(catalogue: &Catalogue, typed: &str) -> Result<String> {
    let found = find_name(catalogue.generators.iter().map(String::as_str), typed.trim());
    let known = if catalogue.generators.is_empty() { "none".to_owned() } else { catalogue.generators.join(", ") };
    Ok(catalogue.generators
        [found.with_context(|| format!("there is no generator {typed}; this database has {known}"))?]
    .clone())
}

pub fn position(configs: &[TableConfig], name: &str) -> Option<usize> {
    find_name(configs.iter().map(|config| config.table.as_str()), name)
}

pub fn read(db: &mut dyn Database, catalogue: &Catalogue) -> Result<Vec<TableConfig>> {
    let mut configs: Vec<TableConfig> = Vec::new();
    for row in rows(db, catalogue, "rpl_tables", &TABLE_COLUMNS)? {
        let table =
            table_name(catalogue, &text(&row[0]).context("rpl_tables has a row without a table_name; delete it")?);
        if configs.iter().any(|config| config.table == table) {
            bail!("rpl_tables lists table {table} twice; delete one of the rows");
        }
        let mut document = None;
        if flag(&row, 2, false)? {
            let field = text(&row[3])
                .with_context(|| format!("rpl_tables.is_docheader is set for table {table}; set its doc_field too"))?;
            document = Some((field, draft_value(text(&row[4]).as_deref())));
        }
        let (all_fields, natural_keys) = (flag(&row, 1, true)?, flag(&row, 5, false)?);
        let generator = text(&row[6]).map(|typed| generator_name(catalogue, &typed)).transpose()?;
        let direction = text(&row[7]).map_or(Some(Direction::Both), |typed| Direction::parse(&typed));
        let direction = direction.with_context(|| {
            format!("rpl_tables.direction is {} for table {table}; set it to 'both', 'send' or 'receive'", row[7])
        })?;
        configs.push(TableConfig {
            all_fields,
            natural_keys,
            document,
            generator,
            direction,
            ..TableConfig::whole(&table)
        });
    }
    for row in rows(db, catalogue, "rpl_filters", &FILTER_COLUMNS)? {
        let (Some(table), Some(field)) = (text(&row[0]), text(&row[1])) else {
            bail!("rpl_filters has a row without a table_name or a field_name; delete it");
        };
        let at = position(&configs, &table_name(catalogue, &table));
        let at = at.with_context(|| {
            format!("rpl_filters names {table}, which is not in rpl_tables; mend or delete the row")
        })?;
        configs[at].filter.push((field, text(&row[2]).unwrap_or_default()));
    }
    for row in rows(db, catalogue, "rpl_fields", &FIELD_COLUMNS)? {
        let (Some(table), Some(field)) = (text(&row[0]), text(&row[1])) else {
            bail!("rpl_fields has a row without a table_name or a field_name; delete it");
        };
        // Fields of a table that is no longer listed do no harm.
        let Some(at) = position(&configs, &table_name(catalogue, &table)) else {
            anyhow::ensure!(
                catalogue.table(table.trim()).is_some(),
                "rpl_fields names {table}, which is no table; mend or delete the row"
            );
            continue;
        };
        let column = catalogue.table(&configs[at].table).and_then(|table| table.column_named(&field));
        configs[at].field(if column.is_some() { &field } else { field.trim() }).counter |=
            match text(&row[2]).map(|merge| merge.trim().to_lowercase()).as_deref() {
                None | Some("latest") => false,
                Some("counter") => true,
                Some(_) => bail!("rpl_fields.merge is {} for {table}.{field}; set it to 'latest' or 'counter'", row[2]),
            };
    }
    Ok(configs)
}

/// Statements that complete tables which the user made.
pub fn missing_columns(db: &dyn Database, catalogue: &Catalogue) -> Vec<String> {
    let tables = [("rpl_tables", &TABLE_COLUMNS[..]), ("rpl_fields", &FIELD_COLUMNS[..])];
    let statements = tables
        .into_iter()
        .filter_map(|(name, columns)| Some((catalogue.own_table(name)?, columns)))
        .flat_map(|(table, columns)| {
            columns.iter().filter(|(name, _)| table.column_named(name).is_none()).map(|(name, declared)| {
                let column = format!("{} {}", quote(db.dialect(), name), store::in_dialect(db, declared));
                SQL.fill("add_column", &[("table", &quote_table(db.dialect(), table)), ("column", &column)])
            })
        });
    statements.collect()
}

/// Rewrites the rows of the tables whose configuration differs from `before`, and leaves the others as they were typed.
pub fn write(
    db: &mut dyn Database,
    catalogue: &Catalogue,
    before: &[TableConfig],
    after: &[TableConfig],
) -> Result<()> {
    let is_kept = |name: &str| position(before, name).is_some_and(|at| after.contains(&before[at]));
    let is_rewritten = |name: &str| !is_kept(name) && position(before, name).or(position(after, name)).is_some();
    for (table, statement, columns) in [
        ("rpl_tables", "forget_table", &TABLE_COLUMNS[..1]),
        ("rpl_fields", "forget_fields", &FIELD_COLUMNS[..1]),
        ("rpl_filters", "forget_filter", &FILTER_COLUMNS[..1]),
    ] {
        for row in rows(db, catalogue, table, columns)?.into_iter().unique() {
            if text(&row[0]).is_some_and(|typed| is_rewritten(&table_name(catalogue, &typed))) {
                db.query(SQL.get(statement), &row)?;
            }
        }
    }
    for config in after.iter().filter(|config| !before.contains(config)) {
        let (table, document) = (Value::from(config.table.as_str()), config.document.as_ref());
        let field = document.map(|(field, _)| field.as_str());
        let draft = document.map(|(_, draft)| draft.as_str().map_or_else(|| draft.to_string(), str::to_owned));
        let row = [
            table.clone(),
            config.all_fields.into(),
            field.is_some().into(),
            field.into(),
            draft.into(),
            config.natural_keys.into(),
            config.generator.as_deref().into(),
            config.direction.name().into(),
        ];
        db.query(SQL.get("configure_table"), &row)?;
        for (field, value) in config.filter.iter().unique() {
            db.query(SQL.get("configure_filter"), &[table.clone(), field.as_str().into(), value.as_str().into()])?;
        }
        for field in &config.fields {
            let merge = if field.counter { "counter" } else { "latest" };
            db.query(
                &store::in_dialect(db, SQL.get("configure_field")),
                &[table.clone(), field.name.as_str().into(), merge.into()],
            )?;
        }
    }
    Ok(())
}
