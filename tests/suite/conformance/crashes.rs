use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hubcap_engine::{Address, ErrorKind, Open};
use hubcap_model::Dialect;

use super::{ITEM, ITEMS, STOCK, TEA};
use crate::harness::{Db, Net, converge};

crate::cases![
    a_kill_on_either_side_of_each_commit_loses_and_repeats_nothing,
    a_kill_at_any_instant_loses_and_repeats_nothing,
    a_killed_install_is_finished_by_repeating_it,
    an_overlapping_run_steps_back,
    syncs_under_steady_writers_lose_nothing,
];

pub const POINTS: [&str; 10] = [
    "pack.before_commit",
    "pack.after_commit",
    "archive.before_rename",
    "archive.after_rename",
    "upload.before_commit",
    "upload.after_commit",
    "download.before_commit",
    "download.after_commit",
    "apply.before_commit",
    "apply.after_commit",
];

const SELL: &str = "UPDATE item SET stock = stock - 1";

/// A server notices a moment later that its client is dead, and only then gives up the client's locks.
pub fn await_lock(db: &Db) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while db.connect().lock_run().is_err() {
        assert!(Instant::now() < deadline, "the lock outlives its process");
    }
}

fn a_kill_on_either_side_of_each_commit_loses_and_repeats_nothing(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    for (point, sold) in POINTS.into_iter().zip((2..).step_by(2)) {
        for node in [&a, &b] {
            node.sql(SELL);
        }
        a.sync();
        b.stop_at(point, "sync", &[]).kill();
        await_lock(&b);
        converge(&[&b, &a], "SELECT stock FROM item WHERE id = 2", &(20 - sold).to_string());
    }
    assert_eq!(b.archive().len(), POINTS.len());
}

fn a_kill_at_any_instant_loses_and_repeats_nothing(net: &mut Net) {
    const KILLS: u32 = 30;
    let [a, b] = net.star(ITEM, TEA, STOCK);
    a.sql(SELL);
    let start = Instant::now();
    a.sync();
    let whole = start.elapsed();
    for nth in 0..KILLS {
        let node = [&a, &b][nth as usize % 2];
        node.sql(SELL);
        let mut child = node.command("sync", &["--quiet"]).stderr(Stdio::null()).spawn().unwrap();
        // Nothing is awaited here: the sleep spreads the kills over the length of a run.
        std::thread::sleep(whole * 3 * nth / (2 * KILLS));
        child.kill().unwrap();
        child.wait().unwrap();
        await_lock(node);
    }
    converge(&[&a, &b], ITEMS, "1,tea,3,-21; 2,jam,5,-11");
}

fn a_killed_install_is_finished_by_repeating_it(net: &mut Net) {
    let (a, hub) = (net.db("a"), net.hub.address.clone());
    a.sql(&format!("{ITEM}; {TEA}"));
    for point in ["install.before_commit", "install.after_commit", "pack.after_commit", "upload.before_commit"] {
        a.stop_at(point, "install", &["--hub", &hub, "--node", "a", "--all"]).kill();
        await_lock(&a);
    }
    net.install(&a, &["--all"]).expect(0);
    let b = net.db("b");
    for point in ["install.before_commit", "download.after_commit", "apply.after_commit"] {
        b.stop_at(point, "install", &["--hub", &hub, "--node", "b"]).kill();
        await_lock(&b);
    }
    b.sql("INSERT INTO item VALUES (3, 'early', 1, 1)");
    net.install(&b, &[]).expect(0);
    converge(&[&a, &b], ITEMS, "1,tea,3,10; 2,jam,5,20; 3,early,1,1");
    assert_eq!(net.hub.rows("SELECT slot FROM rpl_hub_nodes ORDER BY slot"), "0; 1");
}

fn an_overlapping_run_steps_back(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    a.sql(SELL);
    let first = a.stop_at("pack.after_commit", "sync", &[]);
    a.hubcap("sync", &[]).expect(4).says("another run");
    a.hubcap("status", &[]).expect(0);
    first.resume().expect(0);
    converge(&[&a, &b], ITEMS, "1,tea,3,9; 2,jam,5,19");
}

fn syncs_under_steady_writers_lose_nothing(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    let stop = AtomicBool::new(false);
    let write = |address: &str| {
        let mut db = Address::parse(address).unwrap().open(Open::Existing).unwrap();
        let mut sold = 0;
        while !stop.load(Ordering::Relaxed) {
            // Against the order of the keys, which is ours.
            let sell = |id| format!("UPDATE item SET stock = stock - 1, price = {sold} WHERE id = {id}");
            match crate::script::run(&mut *db, &format!("BEGIN; {}; {}; COMMIT", sell(2), sell(1))) {
                Ok(()) => sold += 1,
                // Firebird fails an update that has waited for any other transaction to commit.
                Err(error) if db.dialect() == Dialect::Firebird && ErrorKind::of(&error) == ErrorKind::Busy => {
                    db.rollback().unwrap()
                }
                Err(error) => panic!("the application's transaction failed: {error:#}"),
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        sold
    };
    let (runs, sold) = std::thread::scope(|scope| {
        let writers = [&a.address, &b.address].map(|address| scope.spawn(|| write(address)));
        let runs: Vec<_> = (0..20).map(|nth| [&a, &b][nth % 2].hubcap("sync", &[])).collect();
        stop.store(true, Ordering::Relaxed);
        (runs, writers.map(|writer| writer.join().unwrap()).iter().sum::<i64>())
    });
    runs.into_iter().for_each(|run| _ = run.expect(0));
    converge(&[&a, &b], "SELECT stock FROM item ORDER BY id", &format!("{}; {}", 10 - sold, 20 - sold));
    assert_eq!(a.rows(ITEMS), b.rows(ITEMS));
}
