//! Which tables to replicate and how: the flags, over `rpl_tables`, over what the network does.

use anyhow::{Context, Result, bail, ensure};
use hubcap_capture::{Direction, TableConfig};
use hubcap_engine::{Catalogue, Database};
use itertools::Itertools;

use crate::Existing;
use crate::config::{self, position, table_name};
use crate::published::Published;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub all: bool,
    pub tables: Vec<String>,
    pub exclude: Vec<String>,
    /// `TABLE=COLUMN,COLUMN`
    pub fields: Vec<String>,
    /// `TABLE.COLUMN`
    pub counters: Vec<String>,
    /// `TABLE.COLUMN[=DRAFT]`
    pub doc_headers: Vec<String>,
    pub natural_keys: Vec<String>,
    /// `TABLE=GENERATOR`
    pub generators: Vec<String>,
    /// `TABLE=send`, `receive` or `both`
    pub directions: Vec<String>,
    /// `TABLE.COLUMN=VALUE,VALUE`
    pub filters: Vec<String>,
    /// Tables that are to have all their rows again.
    pub unfiltered: Vec<String>,
    pub wide_ids: bool,
    /// For the tables that this node is yet to load.
    pub existing: Option<Existing>,
    pub renumber: Vec<String>,
    /// Other nodes are to create those of `tables` that are new to the network.
    pub spreads: bool,
}

pub struct Chosen {
    pub configs: Vec<TableConfig>,
    /// Tables that `--all` could not take, with the reasons.
    pub left_out: Vec<(String, String)>,
}

impl Selection {
    /// `listed` is what `rpl_tables` has.
    pub fn choose(
        &self,
        db: &mut dyn Database,
        catalogue: &Catalogue,
        listed: &[TableConfig],
        published: &Published,
        is_new: bool,
    ) -> Result<Chosen> {
        let mut chosen = Chosen { configs: listed.to_vec(), left_out: Vec::new() };
        let known = |typed: &str| {
            let name = table_name(catalogue, typed);
            let name = match (catalogue.table(&name), published.get(&name)) {
                (None, Some(known)) => known.definition.table.name.clone(),
                _ => name,
            };
            (catalogue.table(&name).is_some() || published.get(&name).is_some() || position(listed, &name).is_some())
                .then_some(name)
        };
        let find = |typed: &str| known(typed).ok_or_else(|| unknown_table(catalogue, typed));
        let excluded = self.exclude.iter().map(|typed| find(typed)).collect::<Result<Vec<_>>>()?;
        // A folder that shares no table with the network can only have come to publish its own.
        let has_only_news = !db.capabilities().defines_tables
            && is_new
            && self.tables.is_empty()
            && published.names().all(|name| catalogue.table(name).is_none());
        if self.all || has_only_news {
            for table in catalogue.tables.iter().filter(|table| !excluded.contains(&table.name)) {
                match crate::check::obstacle(db, table)? {
                    Some(obstacle) => chosen.left_out.push((table.name.clone(), obstacle)),
                    None => _ = chosen.config(&table.name),
                }
            }
        }
        if is_new && (self.all || (self.tables.is_empty() && listed.is_empty())) {
            published.names().filter_map(known).for_each(|name| _ = chosen.config(&name));
        }
        for typed in &self.tables {
            chosen.config(&find(typed)?);
        }
        // Names may hold the separator too, so the split is the one that leaves a table's name on its left.
        let split = |flag: &str, text: &str, separator: char, form: &str| {
            ensure!(text.contains(separator), "{flag} {text}: write it as {form}");
            let mut splits = text.rmatch_indices(separator).map(|(at, _)| (&text[..at], &text[at + 1..]));
            let found = splits.clone().find_map(|(table, rest)| Some((known(table)?, rest.to_owned())));
            found.ok_or_else(|| unknown_table(catalogue, splits.next_back().map_or(text, |(table, _)| table)))
        };
        for text in &self.fields {
            let (table, fields) = split("--fields", text, '=', "TABLE=COLUMN,COLUMN")?;
            let config = chosen.config(&table);
            config.all_fields = false;
            fields
                .split(',')
                .map(str::trim)
                .filter(|field| !field.is_empty())
                .for_each(|field| _ = config.field(field));
        }
        for text in &self.counters {
            let (table, field) = split("--counter", text, '.', "TABLE.COLUMN")?;
            chosen.config(&table).field(field.trim()).counter = true;
        }
        for text in &self.doc_headers {
            let (table, rest) = split("--doc-header", text, '.', "TABLE.COLUMN or TABLE.COLUMN=DRAFT")?;
            let (field, draft) =
                rest.split_once('=').map_or((rest.as_str(), None), |(field, draft)| (field, Some(draft)));
            chosen.config(&table).document = Some((field.trim().to_owned(), config::draft_value(draft)));
        }
        for text in &self.generators {
            let (table, generator) = split("--generator", text, '=', "TABLE=GENERATOR")?;
            chosen.config(&table).generator = Some(config::generator_name(catalogue, &generator)?);
        }
        for text in &self.directions {
            let (table, typed) = split("--direction", text, '=', "TABLE=send or TABLE=receive")?;
            chosen.config(&table).direction = Direction::parse(&typed)
                .with_context(|| format!("--direction {text}: a direction is send, receive or both"))?;
        }
        for typed in &self.unfiltered {
            chosen.config(&find(typed)?).filter.clear();
        }
        let mut filters = Vec::new();
        for text in &self.filters {
            const FORM: &str = "TABLE.COLUMN=VALUE,VALUE";
            let (column, values) =
                text.split_once('=').with_context(|| format!("--where {text}: write it as {FORM}"))?;
            let (table, field) = split("--where", column, '.', FORM)?;
            let values = values.split(',').map(str::trim).filter(|value| !value.is_empty()).collect_vec();
            ensure!(!values.is_empty(), "--where {text}: name a value, or drop the filter with --all-rows {table}");
            chosen
                .config(&table)
                .filter
                .retain(|(known, _)| known.trim().to_lowercase() != field.trim().to_lowercase());
            filters
                .extend(values.into_iter().map(|value| (table.clone(), (field.trim().to_owned(), value.to_owned()))));
        }
        filters.into_iter().for_each(|(table, condition)| chosen.config(&table).filter.push(condition));
        for typed in &self.natural_keys {
            chosen.config(&find(typed)?).natural_keys = true;
        }
        chosen.configs.retain(|config| !excluded.contains(&config.table));
        for config in &chosen.configs {
            let namesakes = published.names().filter(|name| known(name).as_ref() == Some(&config.table)).collect_vec();
            ensure!(
                namesakes.len() < 2,
                "the network's tables {} would both be {} here; leave it out with --exclude",
                namesakes.join(" and "),
                config.table
            );
            if catalogue.table(&config.table).is_none() && published.get(&config.table).is_none() {
                bail!("rpl_tables: {}", unknown_table(catalogue, &config.table));
            }
        }
        Ok(chosen)
    }
}

impl Chosen {
    fn config(&mut self, table: &str) -> &mut TableConfig {
        let at = self.configs.iter().position(|config| config.table == table).unwrap_or_else(|| {
            self.configs.push(TableConfig::whole(table));
            self.configs.len() - 1
        });
        &mut self.configs[at]
    }
}

fn unknown_table(catalogue: &Catalogue, typed: &str) -> anyhow::Error {
    let is_meant = |name: &str| name.to_lowercase() == typed.trim().to_lowercase();
    let namesakes = catalogue.tables.iter().map(|table| &table.name).filter(|name| is_meant(name)).collect_vec();
    match catalogue.passed_over.iter().find(|(name, _)| is_meant(name)) {
        Some((name, what)) => {
            anyhow::anyhow!("{name} is {what}, which cannot be replicated; name the tables behind it")
        }
        None if namesakes.len() > 1 => {
            anyhow::anyhow!("{typed} could be {}; type it in its exact case", namesakes.iter().join(" or "))
        }
        None => anyhow::anyhow!("there is no table {typed}; `hubcap check` lists the tables"),
    }
}
