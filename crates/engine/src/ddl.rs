//! The parts of creating a table from its definition that are alike in every dialect.

use hubcap_capture::sql::{column_list, quote, quote_table};
use hubcap_model::{Dialect, ForeignKey, Index, Referential, Table, find_table};
use hubcap_session::Definition;
use itertools::Itertools;

use crate::Catalogue;

#[derive(Debug, Default)]
pub struct Creation {
    /// The tables as they will be.
    pub tables: Vec<Table>,
    pub statements: Vec<String>,
    /// What the new tables lack, compared with the originals.
    pub untranslated: Vec<String>,
}

impl Creation {
    /// Starts from `translate`'s version of each table, less the parts that only SQL text could describe.
    pub(crate) fn of(
        definitions: &[&Definition],
        catalogue: &Catalogue,
        mut translate: impl FnMut(&mut Table, Dialect, &mut Vec<String>) -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        let mut creation = Self::default();
        for definition in definitions {
            let mut table = definition.table.clone();
            let mut lacks = std::mem::take(&mut table.untranslated);
            let is_stored = |at: usize| !definition.table.columns[at].generated;
            table.indexes.retain(|index| {
                let is_plain = !index.computed && index.columns().all(is_stored);
                lacks.extend((!is_plain).then(|| format!("the computed index {}", index.name)));
                is_plain
            });
            table.foreign_keys.retain(|key| {
                let is_created = definitions.iter().any(|other| other.table.name.eq_ignore_ascii_case(&key.parent));
                let is_usable = (is_created || catalogue.table(&key.parent).is_some())
                    && key.columns.len() == key.parent_columns.len()
                    && key.columns.iter().copied().all(is_stored);
                lacks.extend((!is_usable).then(|| format!("the foreign key to {}", key.parent)));
                is_usable
            });
            if !table.primary_key.iter().copied().all(is_stored) {
                table.primary_key.clear();
            }
            let generated = table.columns.iter().filter(|column| column.generated);
            lacks.extend(generated.map(|column| format!("the generated column {}", column.name)));
            translate(&mut table, definition.dialect, &mut lacks)?;
            creation.untranslated.extend(lacks.into_iter().map(|part| format!("{}: {part}", table.name)));
            creation.tables.push(table);
        }
        Ok(creation)
    }

    /// The clause that declares `key` of `table`.
    pub(crate) fn foreign_key(
        &self,
        dialect: Dialect,
        table: &Table,
        key: &ForeignKey,
        catalogue: &Catalogue,
    ) -> Option<String> {
        let parent = find_table(&self.tables, &key.parent).or(catalogue.table(&key.parent))?;
        let parent_columns: Option<Vec<_>> = key.parent_columns.iter().map(|name| parent.column_named(name)).collect();
        let actions = [("DELETE", key.on_delete), ("UPDATE", key.on_update)];
        let actions = actions.iter().filter(|(_, action)| *action != Referential::NoAction);
        Some(format!(
            "FOREIGN KEY ({}) REFERENCES {} ({}){}{}",
            column_list(dialect, table, key.columns.iter().copied(), ""),
            quote_table(dialect, parent),
            column_list(dialect, parent, parent_columns?, ""),
            actions.map(|(event, action)| format!(" ON {event} {}", action.sql())).join(""),
            if key.deferred && dialect != Dialect::Mysql { " DEFERRABLE INITIALLY DEFERRED" } else { "" },
        ))
    }

    /// A name for `index` that is free. MySQL's index names need differ only within a table; others' may not clash at all.
    pub(crate) fn index_name(&self, table: &Table, index: &Index, catalogue: &Catalogue) -> String {
        let all = || self.tables.iter().chain(&catalogue.tables);
        let namesakes =
            all().flat_map(|table| &table.indexes).filter(|other| other.name.eq_ignore_ascii_case(&index.name));
        let is_free = namesakes.count() == 1 && !all().any(|table| table.name.eq_ignore_ascii_case(&index.name));
        if is_free && !index.name.starts_with("sqlite_") && index.name.len() < 60 {
            return index.name.clone();
        }
        let stem: String = table.bare_name().chars().take(12).collect();
        format!("{stem}_{}", &hubcap_session::codec::short_id(&(&table.name, &index.name))[..8])
    }
}

/// `CREATE TABLE` around its columns and constraints.
pub(crate) fn create_table(dialect: Dialect, table: &Table, parts: &[String], options: &str) -> String {
    format!("CREATE TABLE {} (\n  {}\n){options}", quote_table(dialect, table), parts.join(",\n  "))
}

pub(crate) fn create_index(dialect: Dialect, table: &Table, name: &str, unique: bool, parts: &str) -> String {
    let unique = if unique { "UNIQUE " } else { "" };
    format!("CREATE {unique}INDEX {} ON {} ({parts})", quote(dialect, name), quote_table(dialect, table))
}

/// Statements that create `log`, or add the columns that `existing` lacks.
pub(crate) fn log_statements(
    dialect: Dialect,
    log: &Table,
    existing: Option<&Table>,
    declare: impl Fn(&hubcap_model::Column) -> String,
    create: impl FnOnce(Vec<String>) -> Vec<String>,
) -> Vec<String> {
    let Some(existing) = existing else { return create(log.columns.iter().map(declare).collect()) };
    let lacking = log.columns.iter().filter(|column| existing.column_named(&column.name).is_none());
    lacking.map(|column| format!("ALTER TABLE {} ADD COLUMN {}", quote_table(dialect, log), declare(column))).collect()
}
