use std::path::PathBuf;

use anyhow::Result;
use hubcap_engine::Address;
use hubcap_exchange::{InstallOptions, InstallReport, Selection};

use crate::arguments::Existing;
use crate::arguments::Reading;
use crate::exit::Exit;
use crate::output::{count, say};
use crate::progress::Progress;

/// Make a database a node, or regenerate a node's triggers; safe to repeat
#[derive(clap::Args)]
#[command(after_help = "\
With no table flags, the tables are those in rpl_tables, or else the network's.

Examples:
  hubcap install shop1.db --hub hub.db --node shop1 --all --counter product.stock
  hubcap install shop2.db --hub hub.db --node shop2
  hubcap install shop3.db --hub hub.db --node shop3 --existing merge --renumber sale
  hubcap install shop5.db --hub hub.db --node shop5 --where sale.shop=5 --direction product=receive
  hubcap install reports.db --hub hub.db --node reports --replica
  hubcap install dbf:data --hub hub.db --node foxpro --key sale=shop,number --write
  hubcap install copy.db --node shop4 --clone
  hubcap install shop1.db")]
pub struct Install {
    db: String,
    /// The database that all nodes can reach; its tables, or its SQLite file, are created if absent
    #[arg(long)]
    hub: Option<String>,
    /// This node's name in the network
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Replicate every table that can be
    #[arg(long)]
    all: bool,
    /// Replicate these tables
    #[arg(long = "table", value_name = "T", num_args = 1..)]
    tables: Vec<String>,
    /// Do not replicate these tables
    #[arg(long, value_name = "T", num_args = 1..)]
    exclude: Vec<String>,
    /// Replicate only these columns of T, and its key
    #[arg(long, value_name = "T=C1,C2")]
    fields: Vec<String>,
    /// Merge this column by adding up the nodes' differences
    #[arg(long = "counter", value_name = "T.C")]
    counters: Vec<String>,
    /// T is a document header, and a draft while C is DRAFT (0 unless given)
    #[arg(long = "doc-header", value_name = "T.C[=DRAFT]")]
    doc_headers: Vec<String>,
    /// Rows of T that two nodes insert with one key are one row, and merge like updates
    #[arg(long, value_name = "T")]
    natural_keys: Vec<String>,
    /// Only receive, and refuse the application's writes to the replicated tables
    #[arg(long)]
    replica: bool,
    /// Make a replica an ordinary node
    #[arg(long, conflicts_with = "replica")]
    writable: bool,
    /// On this node, T only sends, only receives, or does both
    #[arg(long = "direction", value_name = "T=send|receive|both")]
    directions: Vec<String>,
    /// Keep only the rows of T with one of these values, and the rows that depend on them
    #[arg(long = "where", value_name = "T.C=VALUE[,VALUE]")]
    filters: Vec<String>,
    /// Drop the filter of T
    #[arg(long, value_name = "T")]
    all_rows: Vec<String>,
    /// On Firebird: the generator that the application takes T's key from, where no trigger shows it
    #[arg(long = "generator", value_name = "T=GENERATOR")]
    generators: Vec<String>,
    #[command(flatten)]
    reading: Reading,
    /// For DBF files: write other nodes' changes to them; without this the node only sends
    #[arg(long)]
    write: bool,
    /// Every server's 32-bit keys have been widened to BIGINT, so ids may pass that limit
    #[arg(long)]
    wide_ids: bool,
    /// What to do about rows that differ from the network's
    #[arg(long, ignore_case = true)]
    existing: Option<Existing>,
    /// Move this database's rows of T, and what refers to them, to ids of its own, and merge
    #[arg(long, value_name = "T", num_args = 1..)]
    renumber: Vec<String>,
    /// Join from a file that `hubcap snapshot` has made, without the hub
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// DB is a copy of a node, and is to become the node NAME
    #[arg(long, requires = "node", conflicts_with_all = ["from", "move_hub"])]
    clone: bool,
    /// HUB is to take the place of a hub that is lost
    #[arg(long = "move", requires = "hub")]
    move_hub: bool,
    /// Add the columns that other nodes replicate and this one lacks, as nullable
    #[arg(long)]
    add_columns: bool,
    /// Encrypt and authenticate sessions with the key that `hubcap keygen` has made; the path is remembered
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Where session files go [default: DB-archive beside a file, else the user's data folder]
    #[arg(long, value_name = "DIR")]
    archive: Option<PathBuf>,
    /// Print the SQL and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Install {
    pub fn run(self) -> Result<Exit> {
        let Self { db, node, all, tables, exclude, fields, counters, doc_headers, natural_keys, generators, .. } = self;
        let Self {
            hub,
            wide_ids,
            existing,
            renumber,
            from,
            clone,
            move_hub,
            add_columns,
            archive,
            reading,
            write,
            key_file,
            dry_run,
            ..
        } = self;
        let Self { replica, writable, directions, filters, all_rows: unfiltered, .. } = self;
        let (existing, replica) = (existing.map(Into::into), (replica || writable).then_some(replica));
        let selection = Selection {
            all,
            tables,
            exclude,
            fields,
            counters,
            doc_headers,
            natural_keys,
            generators,
            directions,
            filters,
            unfiltered,
            wide_ids,
            existing,
            renumber,
            spreads: false,
        };
        let hub = hub.as_deref().map(Address::parse).transpose()?;
        carry_out(
            &db,
            &InstallOptions {
                hub,
                node,
                selection,
                archive,
                files: reading.settings(write),
                key_file,
                from,
                clone,
                move_hub,
                replica,
                add_columns,
                dry_run,
            },
        )
    }
}

pub fn carry_out(db: &str, options: &InstallOptions) -> Result<Exit> {
    let report = hubcap_exchange::install(&Address::parse(db)?, options, Progress::new(false))?;
    let lines = describe(&report);
    if options.dry_run {
        say!("-- A dry run: nothing was changed.");
        for line in lines.iter().flat_map(|line| line.lines()) {
            say!("-- {line}");
        }
        for statement in &report.script {
            say!("\n{statement};");
        }
        return Ok(Exit::Done);
    }
    say!("{}", lines.join("\n"));
    report.sync.map_or(Ok(Exit::Done), |sync| super::sync::conclude(sync, db, false))
}

fn describe(report: &InstallReport) -> Vec<String> {
    let role = match report {
        InstallReport { is_founder: true, .. } => "founds a network and replicates",
        InstallReport { is_new: true, .. } => "joins the network and replicates",
        _ => "has fresh triggers and replicates",
    };
    let mut lines = vec![format!(
        "Node {} {role} {}: {}",
        report.node,
        count(report.tables.len(), "table"),
        report.tables.join(", ")
    )];
    let lists = [("Created", &report.created), ("No longer replicated", &report.removed)];
    lines.extend(
        lists
            .iter()
            .filter(|(_, names)| !names.is_empty())
            .map(|(label, names)| format!("{label}: {}", names.join(", "))),
    );
    lines.extend(report.left_out.iter().map(|(table, why)| format!("Left out {table}: {why}")));
    lines.extend(report.untranslated.iter().map(|part| format!("Not carried over to {part}")));
    lines.extend(report.notes.iter().cloned());
    lines.extend(report.archive.iter().map(|folder| format!("Session files go to {}", folder.display())));
    lines
}
