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
        for cases in conformance::ALL.iter().chain([&simulation::CASES]) {
            trials.extend(cases.iter().map(|case| trial(engine.name, &[*engine], case)));
        }
        let own = match engine.dialect {
            Dialect::Sqlite => sqlite::ALL,
            Dialect::Postgres => &[servers::CASES, servers::connections::CASES, TRANSPORTS, servers::postgres::CASES],
            Dialect::Mysql => &[servers::CASES, servers::connections::CASES, TRANSPORTS, servers::mysql::CASES],
            Dialect::Firebird => &[servers::CASES, servers::connections::CASES, servers::firebird::CASES],
        };
        trials.extend(own.iter().copied().flatten().map(|case| trial(engine.name, &[*engine], case)));
    }
    trials.extend(
        conformance::ALL.iter().chain([&simulation::CASES]).copied().flatten().map(|case| trial("mixed", MIXED, case)),
    );
    trials.extend(servers::mixed::CASES.iter().map(|case| trial("mixed", MIXED, case)));
    trials.push(trial("torture", MIXED, &("a_bank_survives_faults", torture::a_bank_survives_faults)));
    let lanes: Case = ("ranges_and_lanes_spend_few_ids", servers::mixed::ranges_and_lanes_spend_few_ids);
    trials.push(trial("mixed", &[Engine::POSTGRES, Engine::MARIADB, Engine::MYSQL], &lanes));
    trials.extend(examples::CASES.iter().map(|case| trial("examples", &[Engine::SQLITE], case)));
    trials.extend(foxpro::ALL.iter().copied().flatten().map(|case| trial("foxpro", &[Engine::SQLITE], case)));
    trials.extend(samples::trials());
    let employee: Case = ("employee_on_two_firebirds_and_postgres", samples::employee_on_two_firebirds_and_postgres);
    trials.push(trial("samples::firebird", &[Engine::FIREBIRD], &employee));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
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
