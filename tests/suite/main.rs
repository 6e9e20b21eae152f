//! Everything that needs a database or the binary. `tests/run` starts the servers and names them in the environment.

mod backups;
mod conformance;
mod examples;
mod foxpro;
mod harness;
mod proxy;
mod samples;
mod script;
mod servers;
mod simulation;
mod sqlite;
mod torture;

use harness::{Engine, Net};
use hubcap_model::Dialect;
use libtest_mimic::{Arguments, Trial};
use servers::connections::TRANSPORTS;

/// The simulations run the library in this process.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

pub type Case = (&'static str, fn(&mut Net));

/// Lists functions as cases.
#[macro_export]
macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        pub const CASES: &[$crate::Case] = &[$((stringify!($name), $name)),*];
    };
}

/// An engine joins the conformance suite and the simulations with a line here.
const ENGINES: &[Engine] =
    &[Engine::SQLITE, Engine::POSTGRES, Engine::POSTGRES_NEW, Engine::MARIADB, Engine::MYSQL, Engine::FIREBIRD];

/// The hub is on PostgreSQL, and the nodes are on MariaDB, SQLite and PostgreSQL in turn.
const MIXED: &[Engine] = &[Engine::POSTGRES, Engine::MARIADB, Engine::SQLITE];

fn main() {
    let mut trials = Vec::new();
    for engine in ENGINES {
        let is_second_version = [Engine::POSTGRES_NEW.name, Engine::MYSQL.name].contains(&engine.name);
        // MySQL differs from MariaDB far more than one PostgreSQL from another.
        for (cases, is_extra) in [
            (conformance::CORE, engine.name == Engine::POSTGRES_NEW.name),
            (conformance::CRASHES, is_second_version),
            (&[simulation::CASES], is_second_version),
            (conformance::REST, engine.dialect != Dialect::Sqlite),
        ] {
            trials.extend(trials_of(engine.name, &[*engine], cases, is_extra));
        }
        let own = match engine.dialect {
            Dialect::Sqlite => sqlite::ALL,
            Dialect::Postgres => &[servers::CASES, servers::connections::CASES, TRANSPORTS, servers::postgres::CASES],
            Dialect::Mysql => &[servers::CASES, servers::connections::CASES, TRANSPORTS, servers::mysql::CASES],
            Dialect::Firebird => &[servers::CASES, servers::connections::CASES, servers::firebird::CASES],
        };
        trials.extend(trials_of(engine.name, &[*engine], own, false));
    }
    trials.extend(trials_of(
        "mixed",
        MIXED,
        &[conformance::CORE, conformance::REST, &[simulation::CASES, servers::mixed::CASES]].concat(),
        false,
    ));
    trials.extend(trials_of("mixed", MIXED, conformance::CRASHES, true));
    trials.push(trial("torture", MIXED, &("a_bank_survives_faults", torture::a_bank_survives_faults)));
    let lanes: Case = ("ranges_and_lanes_spend_few_ids", servers::mixed::ranges_and_lanes_spend_few_ids);
    trials.push(trial("mixed", &[Engine::POSTGRES, Engine::MARIADB, Engine::MYSQL], &lanes));
    trials.extend(examples::CASES.iter().map(|case| trial("examples", &[Engine::SQLITE], case)));
    trials.extend(trials_of("foxpro", &[Engine::SQLITE], foxpro::ALL, false));
    trials.extend(samples::trials());
    let employee: Case = ("employee_on_two_firebirds_and_postgres", samples::employee_on_two_firebirds_and_postgres);
    trials.push(trial("samples::firebird", &[Engine::FIREBIRD], &employee));
    let mut arguments = Arguments::from_args();
    // A test spends much of its time waiting for servers and locks.
    arguments.test_threads.get_or_insert(std::thread::available_parallelism().map_or(2, |cores| cores.get() + 1));
    libtest_mimic::run(&arguments, trials).exit();
}

/// `is_extra` cases run on these engines only if asked for, to keep the usual run short.
fn trials_of(group: &str, engines: &[Engine], cases: &[&[Case]], is_extra: bool) -> Vec<Trial> {
    let skipped = |(name, _): &Case| {
        Trial::test(format!("{group}::{name} (skipped: set HUBCAP_TEST_ALL)"), || Ok(())).with_ignored_flag(true)
    };
    let is_skipped = is_extra && std::env::var_os("HUBCAP_TEST_ALL").is_none();
    cases
        .iter()
        .copied()
        .flatten()
        .map(|case| if is_skipped { skipped(case) } else { trial(group, engines, case) })
        .collect()
}

/// The first of `engines` is the hub's, and the nodes take them in turn from the second.
fn trial(group: &str, engines: &[Engine], &(name, case): &Case) -> Trial {
    let absent = engines.iter().find(|engine| !engine.is_available());
    let skipped = absent.map(|engine| format!(" (skipped: no {} server; use tests/run)", engine.name));
    let lacks_readers = group.contains("foxpro") && !*foxpro::HAS_READERS;
    let skipped = skipped.or(lacks_readers.then(|| " (skipped: no dbfread or XBase; use tests/run)".to_owned()));
    let engines = engines.to_vec();
    let run = move || {
        case(&mut Net::new(&engines));
        Ok(())
    };
    Trial::test(format!("{group}::{name}{}", skipped.as_deref().unwrap_or_default()), run)
        .with_ignored_flag(skipped.is_some())
}
