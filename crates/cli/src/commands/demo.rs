use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hubcap_capture::sql::SqlFile;
use hubcap_capture::sql_file;
use hubcap_engine::{Address, Open};
use hubcap_exchange::{InstallOptions, Node, Selection, SyncOptions};
use itertools::Itertools;

use crate::exit::Exit;
use crate::output::{print_table, say};
use crate::progress::Progress;

const SQL: SqlFile = sql_file!("sqlite/demo.sql");

/// Build two shops and a hub, edit both, sync, and leave them to play with
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hubcap demo\n  hubcap demo playground")]
pub struct Demo {
    /// A new or empty folder [default: hubcap-demo, or hubcap-demo-2 and so on if that is taken]
    dir: Option<PathBuf>,
}

impl Demo {
    pub fn run(self) -> Result<Exit> {
        let numbered = (2..).map(|nth| format!("hubcap-demo-{nth}"));
        let free =
            || std::iter::once("hubcap-demo".to_owned()).chain(numbered).map(PathBuf::from).find(|dir| !dir.exists());
        let dir = self.dir.or_else(free).unwrap_or_default();
        std::fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let files = ["shop1.db", "shop2.db", "hub.db"].map(|name| dir.join(name));
        ensure!(
            !files.iter().any(|file| file.exists()),
            "{} already has a demo's files; name another folder",
            dir.display()
        );
        let address = |file: &Path| Address::parse(&file.to_string_lossy());
        let (shops, hub) = ([address(&files[0])?, address(&files[1])?], address(&files[2])?);

        say!("1. shop1 has products and sales. It founds a network, with product.stock as a counter.");
        shops[0].open(Open::OrCreate)?.run(SQL.get("shop"))?;
        let selection = Selection { all: true, counters: vec!["product.stock".to_owned()], ..Selection::default() };
        let options = |name: &str| InstallOptions {
            hub: Some(hub.clone()),
            node: Some(name.to_owned()),
            ..InstallOptions::default()
        };
        hubcap_exchange::install(&shops[0], &InstallOptions { selection, ..options("shop1") }, Progress::new(true))?;
        say!("2. shop2 is a new file. It joins, and gets the tables and their rows.");
        hubcap_exchange::install(&shops[1], &options("shop2"), Progress::new(true))?;
        say!("3. While apart, both sell tea and both change its price.");
        for (shop, name) in shops.iter().zip(["shop1", "shop2"]) {
            SQL.get(name).lines().try_for_each(|line| anyhow::Ok(say!("     {name}> {line}")))?;
            shop.open(Open::Existing)?.run(SQL.get(name))?;
        }
        say!("4. Each syncs with the hub.");
        for shop in [&shops[0], &shops[1], &shops[0]] {
            let report = Node::open(shop, Progress::new(true))?.sync(&SyncOptions::default())?;
            report.failure.map_or(Ok(()), Err)?;
        }
        let contents = |shop: &Address| shop.open(Open::Existing)?.query(SQL.get("result"), &[]);
        let rows = contents(&shops[0])?;
        ensure!(rows == contents(&shops[1])?, "the shops differ; please report this");
        say!("\nBoth shops now hold:");
        let rows = rows
            .iter()
            .map(|row| std::array::from_fn(|at| row[at].as_str().map_or_else(|| row[at].to_string(), str::to_owned)));
        print_table(
            &[["PRODUCT", "PRICE", "STOCK", "SALES"].map(str::to_owned)].into_iter().chain(rows).collect_vec(),
        )?;
        say!("\nBoth sales count, and the price that lost is kept:");
        super::conflicts::list(&mut Node::open_to_read(&shops[0])?, false)?;
        let [first, second, _] = files.each_ref().map(|file| file.display());
        say!(
            "\nEdit either file with any SQLite program, then:\n  hubcap sync {first}\n  hubcap sync {second}\n  hubcap status {first}"
        );
        Ok(Exit::Done)
    }
}
