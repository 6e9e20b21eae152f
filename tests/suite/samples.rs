//! Public sample databases. They are read from `../shared/data`, or from `HUBCAP_TEST_DATA`, and skipped without it.

use std::path::{Path, PathBuf};

use hubcap_engine::{Filter, Lock, Select};
use itertools::Itertools;
use libtest_mimic::Trial;

use crate::harness::{Db, Engine, Net, plain, settle};

fn data() -> PathBuf {
    std::env::var_os("HUBCAP_TEST_DATA")
        .map_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data"), PathBuf::from)
}

pub fn trials() -> Vec<Trial> {
    let cases: &[(&str, &[Engine], crate::Case)] =
        &[("sqlite", &[Engine::SQLITE], ("chinook_on_three_nodes", chinook_on_three_nodes))];
    let trial = |(group, engines, case): &(&str, &[Engine], crate::Case)| match data().is_dir() {
        true => crate::trial(&format!("samples::{group}"), engines, case),
        false => Trial::test(format!("samples::{group}::{} (skipped: no sample data)", case.0), || Ok(()))
            .with_ignored_flag(true),
    };
    cases.iter().map(trial).collect()
}

/// Every replicated table's rows, in a spelling that does not depend on the engine.
fn contents(node: &Db) -> Vec<(String, Vec<String>)> {
    let mut db = node.connect();
    let catalogue = db.catalogue().unwrap();
    let tables = node.query("SELECT table_name FROM rpl_tables").into_iter().map(|name| {
        let table = catalogue.table(name[0].as_str().unwrap()).unwrap();
        let (columns, mut rows) = ((0..table.columns.len()).collect_vec(), Vec::new());
        let select = Select { table, columns: &columns, filter: Filter::All, lock: Lock::None };
        db.select(&select, &mut |row| Ok(rows.push(row.iter().map(plain).join("|")))).unwrap();
        (table.name.to_lowercase(), rows.into_iter().sorted().collect())
    });
    tables.sorted().collect()
}

#[track_caller]
fn assert_equal(nodes: &[&Db], rows: usize) {
    assert_eq!(
        settle(nodes),
        vec![0; nodes.len()],
        "{}",
        nodes.iter().map(|node| node.hubcap("conflicts", &[]).out).join("")
    );
    let first = contents(nodes[0]);
    assert_eq!(first.iter().map(|(_, rows)| rows.len()).sum::<usize>(), rows);
    for node in &nodes[1..] {
        for ((table, ours), (_, theirs)) in first.iter().zip_eq(contents(node)) {
            assert_eq!(
                ours.iter().zip_longest(&theirs).find(|pair| pair.clone().both().is_none_or(|(a, b)| a != b)),
                None,
                "{table} on {}",
                node.name
            );
        }
    }
}

fn chinook_on_three_nodes(net: &mut Net) {
    for order in (0..3).permutations(3) {
        let mut net = Net::new(&net.engines);
        let [a, b, c] = ["a", "b", "c"].map(|name| net.db(name));
        let chinook = std::fs::read(data().join("chinook/Chinook_Sqlite.sqlite")).unwrap();
        for copy in [&a, &b] {
            std::fs::write(&copy.address, &chinook).unwrap();
        }
        net.install(&a, &["--all"]).expect(0);
        for joiner in [&b, &c] {
            net.install(joiner, &[]).expect(0);
        }
        assert_eq!(net.hub.number("SELECT SUM(last_session) FROM rpl_hub_nodes"), 1);

        a.sql("UPDATE Track SET UnitPrice = 1.29 WHERE GenreId = 1; UPDATE Customer SET City = 'of a' WHERE CustomerId = 1");
        a.sql("DELETE FROM InvoiceLine WHERE InvoiceId = 1; DELETE FROM Invoice WHERE InvoiceId = 1; DELETE FROM Artist WHERE ArtistId = 25");
        b.sql("UPDATE Track SET Composer = 'of b' WHERE AlbumId = 1; UPDATE Customer SET City = 'of b' WHERE CustomerId = 1");
        b.sql("INSERT INTO Album VALUES (1000, 'By a deleted artist', 25); DELETE FROM PlaylistTrack WHERE PlaylistId = 18");
        b.skew(60_000);
        c.sql("INSERT INTO Employee (EmployeeId, LastName, FirstName) VALUES (101, 'Head', 'New'); UPDATE Employee SET ReportsTo = 101 WHERE EmployeeId = 1");
        c.sql("INSERT INTO Invoice (InvoiceId, CustomerId, InvoiceDate, Total) VALUES (1000, 1, '2026-01-01 00:00:00', 0.99); INSERT INTO InvoiceLine VALUES (9000, 1000, 1, 0.99, 1)");
        let nodes = order.iter().map(|at| [&a, &b, &c][*at]).collect_vec();
        assert_equal(&nodes, 15_607);
        for node in nodes {
            assert_eq!(node.rows("PRAGMA foreign_key_check"), "");
            let merged = "SELECT UnitPrice, Composer, City FROM Track, Customer WHERE TrackId = 1 AND CustomerId = 1";
            assert_eq!(node.rows(merged), "1.29,of b,of b");
        }
    }
}
