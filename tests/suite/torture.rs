//! Bank transfers on a mixed star, with writers running throughout and a fault in every sync.
//!
//! `HUBCAP_FAULTS` says how many faults, and `HUBCAP_SEED` which. Under `tests/torture` the servers are killed too.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hubcap_engine::{Address, Open};
use hubcap_model::Dialect;
use itertools::Itertools;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::conformance::POINTS;
use crate::harness::{Db, Net, Run, converge};
use crate::proxy::{Fault, relay};

const ACCOUNTS: i64 = 20;
const YEAR: i64 = 365 * 24 * 60 * 60 * 1000;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

pub fn a_bank_survives_faults(net: &mut Net) {
    let schema = "CREATE TABLE account (id INT PRIMARY KEY, balance BIGINT);
        CREATE TABLE transfer (id BIGINT PRIMARY KEY, payer INT, payee INT, amount INT,
          FOREIGN KEY (payer) REFERENCES account (id), FOREIGN KEY (payee) REFERENCES account (id))";
    let accounts = format!("INSERT INTO account VALUES {}", (0..ACCOUNTS).map(|id| format!("({id}, 1000)")).join(", "));
    let nodes: [Db; 3] = net.star(schema, &accounts, &["--counter", "account.balance"]);
    net.hub.hubcap("retention", &["--sessions", "20s", "--files", "20s"]).expect(0);
    let (seed, faults, stop) = (setting("HUBCAP_SEED", 1), setting("HUBCAP_FAULTS", 40), AtomicBool::new(false));
    let (mut rng, mut counts) = (StdRng::seed_from_u64(seed), BTreeMap::<&str, u64>::new());
    let acknowledged = std::thread::scope(|scope| {
        let writers = nodes.iter().map(|node| &node.address).zip(0..).map(|(address, nth)| {
            let stop = &stop;
            scope.spawn(move || transfer_until(stop, address, nth, seed))
        });
        let writers = writers.collect_vec();
        let injected = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            while counts.values().sum::<u64>() < faults {
                let node = nodes.choose(&mut rng).unwrap();
                inject(net, node, &mut rng).into_iter().for_each(|kind| *counts.entry(kind).or_default() += 1);
            }
        }));
        stop.store(true, Ordering::Relaxed);
        injected.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect::<BTreeSet<_>>()
    });
    for db in nodes.iter().chain([&net.hub]) {
        await_server(db);
    }
    let nodes = nodes.each_ref();
    nodes.iter().for_each(|node| crate::conformance::await_lock(node));
    converge(
        &nodes,
        "SELECT SUM(balance), (SELECT COUNT(*) FROM rpl_held) FROM account",
        &format!("{},0", ACCOUNTS * 1000),
    );
    let sums = "COALESCE((SELECT SUM(amount) FROM transfer WHERE payee = a.id), 0) - COALESCE((SELECT SUM(amount) FROM transfer WHERE payer = a.id), 0)";
    converge(&nodes, &format!("SELECT id FROM account a WHERE balance <> 1000 + {sums}"), "");
    let transfers = nodes.map(|node| node.query("SELECT * FROM transfer ORDER BY id"));
    assert!(transfers.iter().all_equal());
    assert!(
        !acknowledged.is_empty()
            && acknowledged.is_subset(&transfers[0].iter().filter_map(|row| row[0].as_int()).collect())
    );
    eprintln!("{} transfers under {counts:?}", transfers[0].len());
}

/// Returns the transfers whose commit was acknowledged.
fn transfer_until(stop: &AtomicBool, address: &str, nth: i64, seed: u64) -> Vec<i64> {
    let (mut rng, mut db, mut done) = (StdRng::seed_from_u64(seed ^ nth.cast_unsigned()), None, Vec::new());
    for id in (nth << 32..).take_while(|_| !stop.load(Ordering::Relaxed)) {
        let (payer, payee, amount) =
            (rng.random_range(0..ACCOUNTS), rng.random_range(0..ACCOUNTS), rng.random_range(1..100));
        let sql = format!(
            "BEGIN; UPDATE account SET balance = balance - {amount} WHERE id = {payer}; UPDATE account SET balance = balance + {amount} WHERE id = {payee};
             INSERT INTO transfer VALUES ({id}, {payer}, {payee}, {amount}); COMMIT"
        );
        db = db.or_else(|| Address::parse(address).unwrap().open(Open::Existing).ok());
        db = db.and_then(|mut db| db.run(&sql).is_ok().then_some(db));
        done.extend(db.is_some().then_some(id));
        std::thread::sleep(Duration::from_millis(10));
    }
    done
}

fn await_server(db: &Db) {
    db.disconnect();
    let deadline = Instant::now() + Duration::from_secs(120);
    while Address::parse(&db.address).unwrap().open(Open::Existing).is_err() {
        assert!(Instant::now() < deadline, "{} does not come back", db.name);
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn start(mut sync: Command) -> Child {
    sync.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// One sync of `node`. Returns the kind of its fault, unless the run was over before that struck.
fn inject(net: &Net, node: &Db, rng: &mut StdRng) -> Option<&'static str> {
    let sync = |flags: &[&str]| node.command("sync", &[&["--quiet"], flags].concat());
    // A run may meet the lock of one that was killed, or a server that is coming back.
    let finish = |child: Child| {
        let run = Run::from(child.wait_with_output().unwrap());
        assert!(matches!(run.code, 0 | 4), "{run:#?}");
        run
    };
    let through = |fault, options: &str| {
        let (address, traffic) = relay(&net.hub, fault);
        finish(start(sync(&["--hub", &format!("{address}{options}")])));
        traffic.bytes.load(Ordering::SeqCst)
    };
    let (moment, bytes) = (Duration::from_micros(rng.random_range(0..60_000)), rng.random_range(0..9000));
    match rng.random_range(0..100) {
        0..25 => {
            let mut child = start(sync(&[]));
            std::thread::sleep(moment);
            child.kill().unwrap();
            child.wait().unwrap().code().is_none().then_some("hubcap killed")
        }
        25..45 => {
            let mut command = sync(&[]);
            command.env("HUBCAP_FAILPOINT", POINTS.choose(rng).unwrap());
            let (mut child, mut line) = (start(command), String::new());
            std::io::BufRead::read_line(&mut std::io::BufReader::new(child.stderr.as_mut().unwrap()), &mut line)
                .unwrap();
            child.kill().and_then(|()| child.wait()).unwrap();
            line.starts_with("failpoint").then_some("hubcap killed at a commit")
        }
        45..75 => (through(Fault::CutAfter(bytes), "") > bytes).then_some("link cut"),
        75 => (through(Fault::StallAfter(bytes), "?timeout=1") > bytes).then_some("link stalled"),
        76..80 => (through(Fault::Throttle(100_000), "") > 0).then_some("link throttled"),
        80..90 => {
            // No file may grow beyond this, which on SQLite is the database's journal, and elsewhere the archive's file.
            let (plain, mut limited) = (sync(&[]), Command::new("sh"));
            let blocks = if node.engine.dialect == Dialect::Sqlite { rng.random_range(0..100) } else { 0 };
            limited
                .args(["-c", &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$@\""), "sh"])
                .arg(plain.get_program())
                .args(plain.get_args());
            limited.env("HOME", net.dir.path()).env_remove("XDG_DATA_HOME");
            (Run::of(limited).code == 1).then_some("disk full")
        }
        90..98 => {
            let years = rng.random_range(-20..20) * YEAR;
            let mut db = Address::parse(&node.address).unwrap().open(Open::Existing).ok()?;
            let has_jumped =
                (1..=2).all(|log| db.run(&format!("UPDATE rpl_log_{log} SET logged_at = logged_at + {years}")).is_ok());
            finish(start(sync(&[])));
            has_jumped.then_some("clock jumped")
        }
        _ => {
            let (victim, crashes) =
                (if rng.random() { node } else { &net.hub }, std::env::var("HUBCAP_TEST_CRASHES").ok()?);
            (victim.engine.dialect != Dialect::Sqlite).then_some(())?;
            let child = start(sync(&[]));
            std::thread::sleep(moment);
            writeln!(std::fs::File::create(&crashes).unwrap(), "{}", victim.engine.name).unwrap();
            std::fs::read(format!("{crashes}.over")).unwrap();
            finish(child);
            Some("server killed")
        }
    }
}
