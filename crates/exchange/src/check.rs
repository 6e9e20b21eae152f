//! Check: what would replicate and what would not, without changing anything.

use anyhow::{Context, Result, bail};
use hubcap_capture::{Direction, TableConfig, side_effects};
use hubcap_engine::{Address, Catalogue, Database, FileSettings, Open};
use hubcap_model::{Table, Trigger};
use itertools::Itertools;

use crate::node::{Capture, Identity, Node};
use crate::{config, rows};

#[derive(Debug, Default)]
pub struct CheckReport {
    /// The node's name, if the database is one.
    pub node: Option<String>,
    /// Each table that replicates or would, with how.
    pub replicated: Vec<(String, String)>,
    /// Each table or view that does not, with why.
    pub passed_over: Vec<(String, String)>,
    pub advice: Vec<String>,
    /// What `install` or `sync` would stumble on.
    pub problems: Vec<String>,
}

/// Why `table` cannot be replicated, by its definition or by its rows.
pub fn obstacle(db: &mut dyn Database, table: &Table) -> Result<Option<String>> {
    if let Some(obstacle) = hubcap_capture::obstacle(table) {
        return Ok(Some(obstacle));
    }
    if let Some(files) = db.files() {
        return files.obstacle(table);
    }
    let nulls = rows::null_keys(db, table, &table.usable_key().unwrap_or_default())?;
    Ok((nulls > 0).then(|| format!("{nulls} of its rows have NULL in the key; give them a key")))
}

pub fn check(address: &Address, settings: &FileSettings) -> Result<CheckReport> {
    let mut db = address.open(Open::Existing).with_context(|| address.to_string())?;
    let node = Identity::read(&mut *db).with_context(|| address.to_string())?.map(|identity| identity.name);
    settings.encoding.iter().try_for_each(|name| db.set_encoding(name))?;
    configure_files(&mut *db, settings, node.is_none())?;
    let catalogue = db.catalogue().with_context(|| address.to_string())?;
    let mut report = CheckReport { node, ..CheckReport::default() };
    let listed = config::read(&mut *db, &catalogue).unwrap_or_else(|error| {
        report.problems.push(format!("{error:#}"));
        Vec::new()
    });
    let unknown = listed.iter().filter(|config| catalogue.table(&config.table).is_none());
    report.problems.extend(unknown.map(|config| format!("rpl_tables names {}, which is no table here", config.table)));
    let captures = if report.node.is_some() { Capture::read_all(&mut *db)? } else { Vec::new() };
    let plans = captures.into_iter().map(|capture| capture.plan).collect_vec();
    for table in &catalogue.tables {
        let name = table.name.clone();
        let config = listed.iter().find(|config| config.table == name).cloned();
        match (obstacle(&mut *db, table)?, config) {
            (Some(obstacle), Some(_)) => report.problems.push(format!("table {name} cannot be replicated: {obstacle}")),
            (Some(obstacle), None) => report.passed_over.push((name, obstacle)),
            (None, None) if !listed.is_empty() => report.passed_over.push((name, "it is not in rpl_tables".to_owned())),
            (None, config) => match config.unwrap_or_else(|| TableConfig::whole(&name)).resolve(
                table,
                plans.iter().find(|plan| plan.layout.table == name),
                &[],
            ) {
                Ok(plan) => {
                    report.advice.extend(likely_counters(table, &plan, &catalogue.tables));
                    report.advice.extend(unknown_generator(table, &plan, &catalogue));
                    report
                        .advice
                        .extend(db.files().map(|files| files.notes(table, true)).transpose()?.into_iter().flatten());
                    report.replicated.push((name, describe(table, &plan)));
                }
                Err(error) => report.problems.push(format!("{error:#}")),
            },
        }
    }
    report.passed_over.extend(catalogue.passed_over.iter().map(|(name, what)| (name.clone(), format!("it is {what}"))));
    let replicated = report.replicated.iter().filter_map(|(name, _)| catalogue.table(name)).collect_vec();
    report.advice.extend(lasting_side_effects(&*db, &replicated, &catalogue));
    report.problems.extend(
        db.missing_rights(&replicated)?
            .iter()
            .map(|statement| format!("a right or setting is missing; run {statement};")),
    );
    if report.node.is_some() {
        report
            .problems
            .extend(Node::open_to_read(address).map_or_else(|error| vec![format!("{error:#}")], |node| node.drift()));
    }
    Ok(report)
}

pub fn configure_files(db: &mut dyn Database, settings: &FileSettings, may_change: bool) -> Result<()> {
    match db.files() {
        Some(files) if may_change => files.configure(settings),
        Some(_) => Ok(()),
        None if settings.keys.is_empty() && !settings.write => Ok(()),
        None => bail!("--key and --write are for a folder of DBF files, which is named as dbf:FOLDER"),
    }
}

pub fn lasting_side_effects(db: &dyn Database, replicated: &[&Table], catalogue: &Catalogue) -> Vec<String> {
    let undoes = db.capabilities().undoes_side_effects;
    if undoes { side_effects::lasting(replicated, &catalogue.tables) } else { Vec::new() }
}

/// An application may call a generator itself, and then nothing in the catalogue ties it to a key.
pub fn unknown_generator(table: &Table, plan: &hubcap_capture::Plan, catalogue: &Catalogue) -> Option<String> {
    let [key] = table.usable_key()?[..] else { return None };
    let (name, column) = (&table.name, &table.columns[key]);
    let draws = |trigger: &Trigger| {
        trigger.says(&["new", &column.name, "gen_id"]) || trigger.says(&["new", &column.name, "next", "value"])
    };
    if column.kind.int_range().is_none() && table.triggers.iter().any(draws) {
        return Some(format!(
            "{name}.{} is no integer, so its generator is left as it is; start it far apart on each node, or rows that get the same id are held",
            column.name
        ));
    }
    let is_own_number =
        column.kind.int_range().is_some() && table.foreign_keys.iter().all(|foreign| foreign.columns != [key]);
    (is_own_number && !column.auto_numbered && plan.generator.is_none() && !catalogue.generators.is_empty()).then(|| {
        format!("no generator is known for {name}.{}; if it has one, install with --generator {name}=GENERATOR, or nodes will use the same ids", column.name)
    })
}

/// Numbers that a trigger adds to, or whose names suggest it. Merged by the latest edit, they would lose sales.
fn likely_counters(table: &Table, plan: &hubcap_capture::Plan, all: &[Table]) -> Vec<String> {
    const WORDS: [&str; 6] = ["stock", "balance", "on_hand", "onhand", "inventory", "points"];
    let triggers = all.iter().flat_map(|other| &other.triggers).filter(|trigger| trigger.mentions(table.bare_name()));
    let bodies = triggers
        .map(|trigger| {
            trigger.body.to_lowercase().replace(|letter: char| letter.is_whitespace() || "\"`[]".contains(letter), "")
        })
        .collect_vec();
    let fields = plan.layout.fields.iter().filter(|field| !field.counter).filter_map(|field| {
        let (at, name) = (table.column_named(&field.name)?, field.name.to_lowercase());
        let is_added_to =
            bodies.iter().any(|body| ["+", "-"].iter().any(|sign| body.contains(&format!("{name}={name}{sign}"))));
        let is_named_so = WORDS.iter().any(|word| name.contains(word)) && !name.ends_with("id");
        let is_amount =
            table.columns[at].kind.is_number() && table.foreign_keys.iter().all(|key| !key.columns.contains(&at));
        (is_amount && (is_added_to || is_named_so)).then(|| format!("{}.{}", table.name, field.name))
    });
    fields
        .map(|name| format!("{name} looks like a counter; if several nodes add to it, install with --counter {name}"))
        .collect()
}

fn describe(table: &Table, plan: &hubcap_capture::Plan) -> String {
    let layout = &plan.layout;
    let travels =
        |name: &String| layout.key.contains(&plan.name_for(name)) || plan.field(&plan.name_for(name)).is_some();
    let staying =
        |generated| table.columns.iter().filter(move |column| !travels(&column.name) && column.generated == generated);
    let lists = [
        ("key", layout.key.iter().join(", ")),
        ("counters", layout.fields.iter().filter(|field| field.counter).map(|field| &field.name).join(", ")),
        ("document header by", plan.document.iter().map(|(field, _)| field).join("")),
        (
            "direction",
            Some(plan.scope.direction).filter(|way| *way != Direction::Both).map_or("", Direction::name).to_owned(),
        ),
        (
            "only rows with",
            plan.scope
                .filter
                .iter()
                .map(|only| format!("{} = {}", only.name, only.values.iter().format(" or ")))
                .join(" and "),
        ),
        ("kept local", staying(false).map(|column| &column.name).join(", ")),
        ("generated, so left out", staying(true).map(|column| &column.name).join(", ")),
    ];
    lists.iter().filter(|(_, names)| !names.is_empty()).map(|(label, names)| format!("{label}: {names}")).join("; ")
}
