//! Public sample databases. They are read from `../shared/data`, or from `HUBCAP_TEST_DATA`, and skipped without it.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use hubcap_engine::{Filter, Lock, Select};
use hubcap_model::Dialect;
use itertools::Itertools;
use libtest_mimic::Trial;

use crate::foxpro::samples as dbf;
use crate::harness::{Db, Engine, Net, plain, settle};
use crate::servers::firebird::{isql, native_address, recreate};

pub fn data() -> PathBuf {
    std::env::var_os("HUBCAP_TEST_DATA")
        .map_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data"), PathBuf::from)
}

pub fn trials() -> Vec<Trial> {
    let (sqlite, postgres, mariadb) = (Engine::SQLITE, Engine::POSTGRES, Engine::MARIADB);
    let moved: crate::Case = ("chinook_moves_from_postgres", chinook_moves_from_postgres);
    let rentals: crate::Case = ("sakila_takes_rentals_at_two_nodes", sakila_takes_rentals_at_two_nodes);
    let container: crate::Case = ("a_container_moves_and_stays_in_step", dbf::a_container_moves_and_stays_in_step);
    let cases: &[(&str, &[Engine], crate::Case)] = &[
        ("sqlite", &[sqlite], ("chinook_on_three_nodes", chinook_on_three_nodes)),
        ("sqlite_hub", &[sqlite, postgres, mariadb], moved),
        ("postgres_hub", &[postgres, mariadb], moved),
        ("mariadb_hub", &[mariadb, postgres], moved),
        ("sqlite", &[sqlite], rentals),
        ("postgres", &[postgres], rentals),
        ("mariadb", &[mariadb], rentals),
        ("foxpro", &[sqlite], ("real_tables_read_as_dbfread_reads_them", dbf::real_tables_read_as_dbfread_reads_them)),
        ("foxpro", &[sqlite], ("varchars_mazovia_and_dbase_memos", dbf::varchars_mazovia_and_dbase_memos)),
        ("foxpro", &[sqlite], ("a_containers_own_index_is_understood", dbf::a_containers_own_index_is_understood)),
        ("foxpro::sqlite", &[sqlite], container),
        ("foxpro::mariadb", &[mariadb], container),
        ("foxpro::postgres", &[postgres], container),
    ];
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
    if let Some(encoding) = node.query("SELECT text_encoding FROM rpl_node")[0][0].as_str() {
        db.set_encoding(encoding).unwrap();
    }
    let catalogue = db.catalogue().unwrap();
    let tables = node.query("SELECT table_name FROM rpl_tables").into_iter().map(|name| {
        let table = catalogue.table(name[0].as_str().unwrap()).unwrap();
        let (columns, mut rows) = (
            table.columns.iter().positions(|column| !column.generated && !column.is_unreadable()).collect_vec(),
            Vec::new(),
        );
        let select = Select { table, columns: &columns, filter: Filter::All, lock: Lock::None };
        let mut keep = |row: &mut [_]| {
            rows.push(row.iter().map(plain).join("|"));
            Ok(())
        };
        db.select(&select, &mut keep).unwrap();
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

fn unzipped(name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(std::fs::File::open(data().join(name)).unwrap()).read_to_end(&mut bytes).unwrap();
    bytes
}

/// Runs a dump through the engine's own client, less the lines that would take it to another database or owner.
fn load(db: &Db, script: &[u8]) {
    let elsewhere = [
        "DROP DATABASE",
        "CREATE DATABASE",
        "\\c ",
        "DROP SCHEMA",
        "CREATE SCHEMA",
        "USE ",
        "COMMENT ON SCHEMA",
        "CREATE OR REPLACE PROCEDURAL",
        "ALTER PROCEDURAL",
    ];
    let script = String::from_utf8_lossy(script).replace("OWNER TO postgres", "OWNER TO shop").replace("sakila.", "");
    let script = script.lines().filter(|line| !elsewhere.iter().any(|start| line.starts_with(start))).join("\n");
    let mut client = Command::new(if db.engine.dialect == Dialect::Postgres { "psql" } else { "mariadb" });
    match db.engine.dialect {
        Dialect::Postgres if script.contains("OWNER TO") => {
            client.args(["-Xq", "-vON_ERROR_STOP=1", &db.address_for("postgres")])
        }
        Dialect::Postgres => client.args(["-Xq", "-vON_ERROR_STOP=1", &db.address]),
        _ => client.args([
            "--no-defaults",
            "--default-character-set=utf8mb4",
            "-h127.0.0.1",
            "-uroot",
            "-P",
            db.port(),
            db.database(),
        ]),
    };
    let mut client = client.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    client.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
    assert!(client.wait().unwrap().success());
}

fn chinook_moves_from_postgres(net: &mut Net) {
    let [a, b, c] = [(Engine::POSTGRES, "a"), (Engine::MARIADB, "b"), (Engine::SQLITE, "c")]
        .map(|(engine, name)| net.db_on(engine, name));
    load(&a, &unzipped("chinook/Chinook_PostgreSql.sql.gz"));
    net.install(&a, &["--all"]).expect(0);
    for (node, id) in [(&b, 1), (&c, 2), (&a, 3)] {
        net.install(node, &[]).expect(0);
        node.sql(&format!(
            "UPDATE track SET unit_price = 1.{id}5 WHERE genre_id = {id}; UPDATE customer SET city = 'Łódź {id}' WHERE customer_id = 1;
             INSERT INTO invoice (invoice_id, customer_id, invoice_date, total) VALUES (100{id}, 1, '2026-03-29 02:30:00', 0.99);
             INSERT INTO invoice_line VALUES (900{id}, 100{id}, 1, 0.99, 1);
             DELETE FROM playlist_track WHERE playlist_id = 1 AND track_id = {id}"
        ));
    }
    assert_equal(&[&a, &b, &c], 15_607 + 3);
}

fn sakila_takes_rentals_at_two_nodes(net: &mut Net) {
    let [a, b] = [net.db("a"), net.db("b")];
    let read = |name: &str| std::fs::read(data().join(name)).unwrap();
    let (schema, rows) = match a.engine.dialect {
        Dialect::Sqlite => (read("sakila-sqlite/sqlite-sakila-schema.sql"), unzipped("sakila-sqlite/sakila.sqlite.gz")),
        Dialect::Postgres => (
            read("sakila-postgres/postgres-sakila-schema.sql"),
            unzipped("sakila-postgres/postgres-sakila-insert-data-using-copy.sql.gz"),
        ),
        _ => (read("sakila-mysql/sakila-mv-schema.sql"), unzipped("sakila-mysql/sakila-mv-data.sql.gz")),
    };
    // The second node has the tables and their triggers, but no rows.
    if a.engine.dialect == Dialect::Sqlite {
        std::fs::write(&a.address, rows).unwrap();
        b.sql(str::from_utf8(&schema).unwrap());
    } else {
        load(&a, &[&schema[..], &rows].concat());
        load(&b, &schema);
    }
    net.install(&a, &["--all"]).expect(0);
    net.install(&b, &[]).expect(0);
    let before: usize = contents(&a).iter().map(|(_, rows)| rows.len()).sum();
    for round in 0..2 {
        for (node, shop) in [(&a, 1), (&b, 2)] {
            node.disconnect();
            let own_id = a.engine.dialect == Dialect::Sqlite;
            // This port's keys are plain INT, so its application numbers them.
            let (column, id) = if own_id {
                ("rental_id, last_update, ", format!("{shop}0000{round}, 0, "))
            } else {
                ("", String::new())
            };
            node.sql(&format!(
                "INSERT INTO rental ({column}rental_date, inventory_id, customer_id, staff_id) VALUES ({id}'2026-01-0{shop} 10:0{round}:00', {round}{shop}, {shop}, {shop});
                 UPDATE customer SET email = 'shop{shop}@round{round}' WHERE customer_id IN ({shop}, 3);
                 UPDATE film SET title = 'RENAMED {shop}{round}' WHERE film_id = {shop}"
            ));
        }
        assert_equal(&[&a, &b], before + 2 * (round + 1));
    }
}

/// Debian's firebird3.0-examples has it.
pub fn employee_on_two_firebirds_and_postgres(net: &mut Net) {
    let [a, b, c] = [net.db("a"), net.db("b"), net.db_on(Engine::POSTGRES, "c")];
    let script = String::from_utf8(unzipped("/usr/share/doc/firebird3.0-common-doc/examples/employee.sql.gz")).unwrap();
    for node in [&a, &b] {
        recreate(node, "", "");
        isql(&[&native_address(node)], script.replace("create database 'employee.fdb';", "").as_bytes());
    }
    // The sample takes today's date for some of its rows, so only a copy of it is equal.
    b.sql("DELETE FROM salary_history");
    net.install(&a, &["--all", "--encoding", "ISO8859_1"]).expect(1).says("is an array");
    let without_arrays = ["job=job_title,min_salary,max_salary,job_requirement", "proj_dept_budget=projected_budget"];
    net.install(
        &a,
        &["--all", "--encoding", "ISO8859_1", "--fields", without_arrays[0], "--fields", without_arrays[1]],
    )
    .expect(0);
    net.install(&b, &["--encoding", "ISO8859_1"]).expect(0);
    net.install(&c, &[]).expect(0);
    let before: usize = contents(&a).iter().map(|(_, rows)| rows.len()).sum();
    assert_eq!(c.number("SELECT COUNT(*) FROM employee"), 42);

    for (node, employee) in [(&a, 2), (&b, 4)] {
        // A trigger adds a row to salary_history.
        node.sql(&format!("UPDATE employee SET salary = salary + 100.01 WHERE emp_no = {employee}"));
    }
    for node in [&a, &b, &c] {
        node.sql(&format!("INSERT INTO customer (customer, country) VALUES ('Of {}', 'Fiji')", node.name));
    }
    b.sql("UPDATE project SET proj_desc = 'Rewritten' WHERE proj_id = 'VBASE'; DELETE FROM sales WHERE po_number = 'V91E0210'");
    c.sql(
        "UPDATE customer SET city = 'Genève' WHERE cust_no = 1001; INSERT INTO department (dept_no, department, head_dept) VALUES ('190', 'New', '100');
         INSERT INTO employee SELECT 200, 'New', 'Head', NULL, hire_date, '190', job_code, job_grade, job_country, salary FROM employee WHERE emp_no = 2;
         UPDATE department SET mngr_no = 200 WHERE dept_no = '190'",
    );
    assert_equal(&[&a, &b, &c], before + 2 + 3 - 1 + 2);
    assert_eq!(b.rows("SELECT full_name, CAST(city AS VARCHAR(9) CHARACTER SET ISO8859_1) FROM employee, customer WHERE emp_no = 200 AND cust_no = 1001"), "Head, New,Genève");
}
