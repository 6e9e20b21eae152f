//! The parts of creating a table from its definition that are alike in every dialect.

use chrono::Datelike;
use hubcap_capture::sql::{column_list, quote, quote_table};
use hubcap_model::{Column, ColumnDefault, Dialect, ForeignKey, Index, Kind, Referential, Table, Value, find_table};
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
        dialect: Dialect,
        mut translate: impl FnMut(&mut Table, Dialect, &mut Vec<String>) -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        let mut creation = Self::default();
        for definition in definitions {
            let mut table = definition.table.clone();
            let mut lacks = std::mem::take(&mut table.untranslated);
            let is_stored =
                |at: usize| !definition.table.columns[at].generated && definition.table.columns[at].obstacle.is_none();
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
            for column in table.columns.iter_mut().filter(|column| column.obstacle.is_some() && !column.generated) {
                lacks.push(format!("the column {}", column.name));
                column.generated = true;
            }
            translate(&mut table, definition.dialect, &mut lacks)?;
            for column in &mut table.columns {
                let default = match column.default.take() {
                    Some(ColumnDefault::Literal(value))
                        if definition.dialect != dialect && !is_portable(&value, column, dialect) =>
                    {
                        None
                    }
                    Some(ColumnDefault::Literal(value)) => {
                        column.fit(&value).ok().map(|fitted| ColumnDefault::Literal(fitted.unwrap_or(value)))
                    }
                    Some(now) => Some(now).filter(|_| column.affinity.is_some() || !column.kind.is_number()),
                    None => continue,
                };
                lacks.extend(default.is_none().then(|| format!("the default of {}", column.name)));
                column.default = default;
            }
            creation.untranslated.extend(lacks.into_iter().map(|part| format!("{}: {part}", table.name)));
            creation.tables.push(table);
        }
        if dialect != Dialect::Sqlite {
            (0..creation.tables.len())
                .for_each(|at| creation.align_foreign_keys(at, definitions[at].dialect != dialect, catalogue));
        }
        Ok(creation)
    }

    /// A server wants a foreign key's columns to have their parents' types, and the parents' to be unique.
    fn align_foreign_keys(&mut self, at: usize, is_translated: bool, catalogue: &Catalogue) {
        let mut table = self.tables[at].clone();
        for key in std::mem::take(&mut table.foreign_keys) {
            let parent = find_table(&self.tables, &key.parent).or(catalogue.table(&key.parent));
            let referred = parent.and_then(|parent| {
                let columns: Vec<_> =
                    key.parent_columns.iter().map(|name| parent.column_named(name)).collect::<Option<_>>()?;
                let unique = parent
                    .indexes
                    .iter()
                    .filter(|index| index.unique && !index.computed)
                    .map(|index| index.columns().collect());
                let is_unique = unique
                    .chain([parent.primary_key.clone()])
                    .any(|key: Vec<_>| key.iter().sorted().eq(columns.iter().sorted()));
                is_unique.then(|| columns.iter().map(|at| &parent.columns[*at]).collect_vec())
            });
            let Some(referred) = referred else {
                self.untranslated.push(format!("{}: the foreign key to {}", table.name, key.parent));
                continue;
            };
            for (ours, theirs) in key.columns.iter().zip(referred).filter(|_| is_translated) {
                let ours = &mut table.columns[*ours];
                (ours.kind, ours.native) = (theirs.kind.clone(), theirs.native.clone());
                (ours.charset, ours.collation) = (theirs.charset.clone(), theirs.collation.clone());
            }
            table.foreign_keys.push(key);
        }
        self.tables[at] = table;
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
        if is_free && !["sqlite_", "rdb$"].iter().any(|own| index.name.starts_with(own)) && index.name.len() < 60 {
            return index.name.clone();
        }
        let stem: String = table.bare_name().chars().take(12).collect();
        format!("{stem}_{}", &hubcap_session::codec::short_id(&(&table.name, &index.name))[..8])
    }
}

/// Whether a default from another engine is one that `dialect` has too, unlike a zero date or an infinity.
fn is_portable(value: &Value, column: &Column, dialect: Dialect) -> bool {
    let text = value.as_str().unwrap_or_default();
    let date = text.get(..10).and_then(|date| date.parse::<chrono::NaiveDate>().ok()).filter(|_| !text.ends_with("BC"));
    match column.kind {
        _ if dialect == Dialect::Sqlite => true,
        Kind::Instant(_) if dialect == Dialect::Mysql => date.is_some_and(|date| (1971..2038).contains(&date.year())),
        Kind::Date | Kind::Timestamp(_) | Kind::Instant(_) => date.is_some_and(|date| date.year() > 0),
        Kind::Time(_) => text.parse::<chrono::NaiveTime>().is_ok(),
        Kind::Float { .. } | Kind::Decimal(_) => value.to_decimal().is_some(),
        _ => true,
    }
}

/// Other engines ignore the case of a plain name. Only in lower case does it go on working here without quotes.
pub(crate) fn fold_names(table: &mut Table) {
    let columns = table.columns.iter_mut().map(|column| &mut column.name);
    let names = columns.chain(table.indexes.iter_mut().map(|index| &mut index.name)).chain([&mut table.name]);
    names
        .filter(|name| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'))
        .for_each(|name| name.make_ascii_lowercase());
}

/// The columns of each primary, unique and foreign key.
pub(crate) fn keys(table: &Table) -> Vec<Vec<usize>> {
    let unique = table.indexes.iter().filter(|index| index.unique).map(|index| index.columns().collect_vec());
    unique.chain(table.foreign_keys.iter().map(|key| key.columns.clone())).chain([table.primary_key.clone()]).collect()
}

/// For each column that is in a key, how many characters it may have, if its keys' text columns share `index_chars`.
pub(crate) fn key_rooms(table: &Table, index_chars: u32) -> Vec<Option<u32>> {
    let is_text = |at: &&usize| {
        matches!(table.columns[**at].kind, Kind::Text { .. } | Kind::Blob { .. } | Kind::Json | Kind::Other)
    };
    let room = |key: &Vec<usize>| {
        (index_chars / u32::try_from(key.iter().filter(is_text).count()).unwrap_or(1).max(1)).min(255)
    };
    let keys = keys(table);
    (0..table.columns.len()).map(|at| keys.iter().filter(|key| key.contains(&at)).map(room).min()).collect()
}

/// `CREATE TABLE` around its columns and constraints.
pub(crate) fn create_table(dialect: Dialect, table: &Table, parts: &[String], options: &str) -> String {
    format!("CREATE TABLE {} (\n  {}\n){options}", quote_table(dialect, table), parts.join(",\n  "))
}

/// `suffix` gives what follows each column's name.
pub(crate) fn index_parts(
    dialect: Dialect,
    table: &Table,
    index: &Index,
    suffix: impl Fn(&Column) -> String,
) -> String {
    let parts = index
        .parts
        .iter()
        .filter_map(|part| Some((&table.columns[part.column?], if part.descending { " DESC" } else { "" })));
    parts.map(|(column, order)| format!("{}{}{order}", quote(dialect, &column.name), suffix(column))).join(", ")
}

/// A type's name, and whether what follows it is nothing but one or two numbers in parentheses, or nothing at all.
pub(crate) fn split_size(native: &str) -> (&str, bool) {
    let Some((name, size)) = native.split_once('(') else { return (native, true) };
    let is_size =
        |size: &str| size.split(',').count() <= 2 && size.split(',').all(|number| number.trim().parse::<i32>().is_ok());
    (name, !name.is_empty() && size.strip_suffix(')').is_some_and(is_size))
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
    declare: impl Fn(&Column) -> String,
    create: impl FnOnce(Vec<String>) -> Vec<String>,
) -> Vec<String> {
    let Some(existing) = existing else { return create(log.columns.iter().map(declare).collect()) };
    let lacking = log.columns.iter().filter(|column| existing.column_named(&column.name).is_none());
    lacking.map(|column| format!("ALTER TABLE {} ADD {}", quote_table(dialect, log), declare(column))).collect()
}
