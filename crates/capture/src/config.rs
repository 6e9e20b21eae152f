//! What the user asks for in `rpl_tables` and `rpl_fields`, checked against the table.

use crate::{Condition, Direction, Plan, Rename, Scope};
use anyhow::{Context, Result, bail, ensure};
use hubcap_model::find_name;
use hubcap_model::{Affinity, ColumnObstacle, Table, Value};
use hubcap_session::{Definition, Field, Layout};
use itertools::Itertools;

/// A row of `rpl_tables` with its rows of `rpl_fields`.
#[derive(Clone, Debug, PartialEq)]
pub struct TableConfig {
    pub table: String,
    pub all_fields: bool,
    pub fields: Vec<Field>,
    pub natural_keys: bool,
    /// A document header's field and its draft value.
    pub document: Option<(String, Value)>,
    /// The Firebird generator that the application takes the key from, where the catalogue does not show it.
    pub generator: Option<String>,
    pub direction: Direction,
    /// Its rows of `rpl_filters`: a column, and a value as it was typed.
    pub filter: Vec<(String, String)>,
}

/// Why `table` cannot be replicated, with the remedy.
pub fn obstacle(table: &Table) -> Option<String> {
    table.obstacle.clone().or_else(|| {
        let remedy = "it has no usable key; give it a primary key, or a unique index on NOT NULL columns";
        table.usable_key().is_none().then(|| remedy.to_owned())
    })
}

/// Fails, with the remedy, if a column that `travels` cannot.
fn check_columns(table: &Table, travels: impl Fn(usize) -> bool) -> Result<()> {
    let (name, key) = (&table.name, table.usable_key().unwrap_or_default());
    let chosen = || table.columns.iter().enumerate().filter(|(at, column)| travels(*at) && !column.generated);
    let with = |wanted| {
        chosen().filter(move |(_, column)| column.obstacle == Some(wanted)).map(|(_, column)| &column.name).join(", ")
    };
    let undeclared = with(ColumnObstacle::UnknownEncoding);
    ensure!(
        undeclared.is_empty(),
        "table {name} has text in the character set NONE ({undeclared}); name the real one, as in --encoding WIN1251"
    );
    for (obstacle, what) in
        [(ColumnObstacle::Array, "an array"), (ColumnObstacle::UnknownType, "of a type that hubcap does not know")]
    {
        let rest = chosen()
            .filter(|(at, column)| column.obstacle.is_none() && !key.contains(at))
            .map(|(_, column)| &column.name);
        ensure!(
            with(obstacle).is_empty(),
            "{name}.{} is {what}, which cannot be replicated; leave it out with --fields {name}={}",
            with(obstacle),
            rest.format(",")
        );
    }
    Ok(())
}

impl TableConfig {
    pub fn whole(table: &str) -> Self {
        Self {
            table: table.to_owned(),
            all_fields: true,
            fields: Vec::new(),
            natural_keys: false,
            document: None,
            generator: None,
            direction: Direction::Both,
            filter: Vec::new(),
        }
    }

    /// Lists a field, if it is not listed yet.
    pub fn field(&mut self, name: &str) -> &mut Field {
        let known = self.fields.iter().position(|field| field.name.to_lowercase() == name.to_lowercase());
        let at = known.unwrap_or_else(|| {
            self.fields.push(Field { name: name.to_owned(), counter: false });
            self.fields.len() - 1
        });
        &mut self.fields[at]
    }

    /// Takes over how the network merges this table, which must be the same on every node.
    pub fn follow(&mut self, table: &Table, layout: &Layout, definition: &Definition) -> Result<()> {
        let renamed = Plan::applicable(&definition.renamed, table);
        let is_here =
            |name: &String| table.column_named(name).is_some() || renamed.iter().any(|rename| rename.0 == *name);
        for theirs in layout.fields.iter().filter(|field| is_here(&field.name)) {
            let is_listed = self.fields.iter().any(|ours| ours.name.to_lowercase() == theirs.name.to_lowercase());
            if is_listed || (self.all_fields && (theirs.counter || !definition.all_fields)) {
                let table = self.table.clone();
                let ours = self.field(&theirs.name);
                ensure!(
                    theirs.counter || !ours.counter,
                    "{table}.{} is a counter here but not in the network; make it one on the other nodes first",
                    theirs.name
                );
                ours.counter = theirs.counter;
            }
        }
        self.all_fields &= definition.all_fields;
        self.natural_keys = definition.natural_keys;
        self.document = self.document.take().or(definition.document.clone());
        Ok(())
    }

    /// `previous` is the plan that the table's log was written under, if it has one. `renames` are the network's.
    pub fn resolve(&self, table: &Table, previous: Option<&Plan>, renames: &[Rename]) -> Result<Plan> {
        let name = &table.name;
        let mut plan = previous.map_or_else(
            || Plan { renamed: Plan::applicable(renames, table), ..Plan::default() },
            |plan| plan.follow(table, renames),
        );
        if let Some(obstacle) = obstacle(table) {
            bail!("table {name} cannot be replicated: {obstacle}");
        }
        let key = table.usable_key().unwrap_or_default();
        let find = |wanted: &str| {
            let at = table
                .column_named(plan.column_of(wanted))
                .or(table.column_named(wanted))
                .or(table.column_named(wanted.trim()))
                .with_context(|| {
                    let names = table.columns.iter().map(|column| &column.name).join(", ");
                    format!("table {name} has no column {wanted}; its columns are {names}")
                })?;
            ensure!(
                !table.columns[at].generated,
                "{name}.{wanted} is generated, so each node computes it; leave it out"
            );
            Ok(at)
        };
        let mut counters = vec![self.all_fields.then_some(false); table.columns.len()];
        let was_dropped =
            |name: &str| find(name).is_err() && find_name(plan.logged.iter().map(String::as_str), name).is_some();
        for field in self.fields.iter().filter(|field| !was_dropped(&field.name)) {
            let at = find(&field.name)?;
            let column = &table.columns[at];
            let can_count =
                column.kind.is_number() || column.affinity.is_some_and(|affinity| affinity != Affinity::Text);
            ensure!(
                !field.counter || (can_count && !key.contains(&at)),
                "{name}.{} cannot be a counter; only a number outside the key can",
                column.name
            );
            counters[at] = Some(field.counter);
        }
        let mut document = None;
        if let Some((field, draft)) = &self.document {
            let at = find(field)?;
            ensure!(
                !key.contains(&at) && counters[at] != Some(true),
                "{name}.{field} cannot be the doc_field; choose a column that is neither in the key nor a counter"
            );
            if let Err(misfit) = table.columns[at].fit(draft) {
                bail!("the draft value {misfit}; name another as in --doc-header {name}.{field}=DRAFT");
            }
            counters[at] = Some(false);
            document = Some((plan.name_for(&table.columns[at].name), draft.clone()));
        }
        let mut filter = Vec::new();
        let typed: Vec<_> = self.filter.iter().map(|(field, value)| anyhow::Ok((find(field)?, value))).try_collect()?;
        for (at, typed) in typed.into_iter().sorted().into_group_map().into_iter().sorted() {
            let column = &table.columns[at];
            ensure!(
                key.contains(&at) || counters[at] == Some(false),
                "{name}.{} cannot filter rows; choose a column that travels and is no counter",
                column.name
            );
            let values = typed.iter().map(|typed| Condition::value_for(column, typed)).collect::<Result<_>>();
            let values = values.with_context(|| format!("the filter of table {name}"))?;
            filter.push(Condition { name: plan.name_for(&column.name), values });
        }
        ensure!(
            filter.is_empty() || self.direction != Direction::Send,
            "table {name} only sends, so it has no use for a filter; leave out one of the two"
        );
        check_columns(table, |at| key.contains(&at) || counters[at].is_some())?;
        ensure!(
            self.generator.is_none() || table.columns[key[0]].kind.int_range().is_some(),
            "the key of table {name} is not a whole number, so it can have no generator"
        );
        ensure!(
            previous.is_none_or(|previous| previous.layout.key.len() == key.len()),
            "the key of table {name} has changed; take the table out with --exclude, then add it again"
        );
        plan.layout.key = key.iter().map(|at| plan.name_for(&table.columns[*at].name)).collect();
        plan.choose_fields(table, |at, _| counters[at]);
        Ok(Plan {
            all_fields: self.all_fields,
            natural_keys: self.natural_keys,
            document,
            generator: self.generator.clone(),
            scope: Scope { direction: self.direction, filter, is_read_only: false },
            ..plan
        })
    }
}
