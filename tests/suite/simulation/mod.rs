//! Seeded simulations of 2 to 6 real nodes: random edits, sync orders, replays, crashes and wrong clocks.
//! With an odd seed, history is pruned as early as it can be.
//!
//! `HUBCAP_SEEDS=1000` runs that many seeds, and `HUBCAP_SEEDS=417..418` repeats one. `HUBCAP_TRACE=1` tells its story.

mod merge_rule;
mod shops;

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::bail;
use hubcap_engine::Address;
use hubcap_exchange::{InstallOptions, Node, Observer, Selection, SyncOptions, SyncReport, Unobserved};
use hubcap_model::Dialect;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::harness::{Db, Net};

crate::cases![simulated_merges_match_the_oracle, simulated_shops_lose_nothing];

fn simulated_merges_match_the_oracle(net: &mut Net) {
    for_each_seed::<merge_rule::MergeRule>(net);
}

fn simulated_shops_lose_nothing(net: &mut Net) {
    for_each_seed::<shops::Shops>(net);
}

/// An application, and what it expects of the nodes in the end.
trait Workload: Default + 'static {
    /// Creates the tables, and says how to replicate them.
    fn prepare(node: &Db, is_first: bool) -> Selection;

    /// `time` is what the node's clock shows.
    fn edit(&mut self, nth: usize, node: &Db, time: i64, rng: &mut StdRng);

    /// The node has just committed a pack, which may have made no session.
    fn packed(&mut self, _nth: usize, _node: &Db) {}

    fn check(&self, nodes: &[Db]);
}

/// Simulated clocks start in the year 2096, so an entry that is older has yet to be given its simulated time.
const EPOCH: i64 = 4_000_000_000_000;

fn trace(node: &Db, event: impl FnOnce() -> String) {
    if std::env::var_os("HUBCAP_TRACE").is_some() {
        eprintln!("{} {}", node.name, event());
    }
}

struct World<W> {
    nodes: Vec<Db>,
    workload: RefCell<W>,
    rng: RefCell<StdRng>,
    clocks: Vec<Cell<i64>>,
}

impl<W: Workload> World<W> {
    fn chance(&self, probability: f64) -> bool {
        self.rng.borrow_mut().random_bool(probability)
    }

    fn edit(&self, nth: usize) {
        let step = self.rng.borrow_mut().random_range(0..3);
        self.clocks.iter().for_each(|clock| clock.set(clock.get() + step));
        let (node, time) = (&self.nodes[nth], self.clocks[nth].get());
        self.workload.borrow_mut().edit(nth, node, time, &mut self.rng.borrow_mut());
        node.logs()
            .iter()
            .for_each(|log| node.sql(&format!("UPDATE {log} SET logged_at = {time} WHERE logged_at < {EPOCH}")));
    }
}

/// One run of hubcap on one node.
struct Visit<W> {
    world: Rc<World<W>>,
    nth: usize,
    is_rough: bool,
}

const CRASH: &str = "simulated crash";

impl<W: Workload> Observer for Visit<W> {
    fn reached(&self, point: &'static str) -> anyhow::Result<()> {
        let world = &self.world;
        if matches!(point, "pack.after_commit" | "apply.after_commit") {
            let (node, held) = (&world.nodes[self.nth], "SELECT table_name, row_key, operation, state FROM rpl_held");
            trace(node, || {
                format!(
                    "{point}: seen {}; holds {}",
                    node.rows("SELECT name, last_session FROM rpl_databases"),
                    node.rows(held)
                )
            });
        }
        if point == "pack.after_commit" {
            world.workload.borrow_mut().packed(self.nth, &world.nodes[self.nth]);
        }
        if self.is_rough && point == "apply.before_begin" && world.chance(0.4) {
            world.edit(self.nth);
        }
        if self.is_rough && world.chance(0.04) {
            bail!(CRASH);
        }
        Ok(())
    }
}

fn visit<W: Workload>(
    world: &Rc<World<W>>,
    nth: usize,
    is_rough: bool,
    run: impl FnOnce(&mut Node) -> anyhow::Result<SyncReport>,
) -> SyncReport {
    let observer = Rc::new(Visit { world: Rc::clone(world), nth, is_rough });
    let address = Address::parse(&world.nodes[nth].address).unwrap();
    // A server gives up the last connection's lock a moment after it closes.
    let open = (0..2000).map(|_| Node::open(&address, Rc::clone(&observer) as _)).find(Result::is_ok);
    let mut report = run(&mut open.expect("the node opens").unwrap())
        .unwrap_or_else(|error| SyncReport { failure: Some(error), ..SyncReport::default() });
    if let Some(error) = report.failure.take() {
        assert!(format!("{error:#}").contains(CRASH), "{error:#}");
    }
    assert_eq!(report.problems, [] as [String; 0]);
    report
}

pub fn seeds(quick: u64) -> std::ops::Range<u64> {
    let seeds = std::env::var("HUBCAP_SEEDS").unwrap_or(quick.to_string());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    first.parse().unwrap()..end.parse().unwrap()
}

fn for_each_seed<W: Workload>(net: &Net) {
    let quick = if net.engines.iter().all(|engine| engine.dialect == Dialect::Sqlite) { 30 } else { 2 };
    for seed in seeds(quick) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| simulate::<W>(&mut Net::new(&net.engines), seed))) {
            eprintln!("repeat this with HUBCAP_SEEDS={seed}..{}", seed + 1);
            resume_unwind(panic);
        }
    }
}

fn simulate<W: Workload>(net: &mut Net, seed: u64) {
    let mut rng = StdRng::seed_from_u64(seed);
    let nodes: Vec<_> = (0..rng.random_range(2..=6)).map(|nth| net.db(&format!("n{nth}"))).collect();
    let (hub, archive) = (Address::parse(&net.hub.address).ok(), Some(net.dir.path().join("archive")));
    for (nth, node) in nodes.iter().enumerate() {
        let selection = W::prepare(node, nth == 0);
        let options = InstallOptions {
            hub: hub.clone(),
            node: Some(node.name.clone()),
            selection,
            archive: archive.clone(),
            ..InstallOptions::default()
        };
        let installed =
            hubcap_exchange::install(&Address::parse(&node.address).unwrap(), &options, Rc::new(Unobserved)).unwrap();
        assert!(installed.sync.unwrap().failure.is_none());
        node.disconnect();
    }
    if seed % 2 == 1 {
        hubcap_exchange::retention(hub.as_ref().unwrap(), |retention| retention.sessions = 0).unwrap();
    }
    let clocks =
        nodes.iter().map(|_| Cell::new(EPOCH + 100 + [0, 0, 30, -30, 1_000_000][rng.random_range(0..5)])).collect();
    let steps = rng.random_range(10..120);
    let world = Rc::new(World { nodes, workload: RefCell::new(W::default()), rng: RefCell::new(rng), clocks });
    for _ in 0..steps {
        let nth = world.rng.borrow_mut().random_range(0..world.nodes.len());
        let action = world.rng.borrow_mut().random_range(0..100);
        match action {
            0..60 => world.edit(nth),
            60..90 => {
                _ = visit(&world, nth, true, |node| {
                    node.sync(&SyncOptions { offline: action < 68, ..SyncOptions::default() })
                })
            }
            _ => {
                let mut files: Vec<_> =
                    world.nodes.iter().flat_map(Db::archive).filter(|_| world.chance(0.7)).map(PathBuf::from).collect();
                files.shuffle(&mut world.rng.borrow_mut());
                visit(&world, nth, true, |node| {
                    node.replay(&files)
                        .inspect(|report| assert_eq!(report.refused, [] as [String; 0]))
                        .map(|report| report.sync)
                });
            }
        }
    }
    let moves = |nth| {
        let report = visit(&world, nth, false, |node| node.sync(&SyncOptions::default()));
        report.packed.sessions + report.uploaded.sessions + report.applied.sessions + report.counts.busy
    };
    assert!((0..12).any(|_| (0..world.nodes.len()).map(moves).sum::<usize>() == 0), "the nodes keep sending sessions");
    world.workload.borrow().check(&world.nodes);
}
