//! What is particular to servers: open transactions, cascades, rights, types and links.

pub mod connections;
pub mod firebird;
pub mod mixed;
pub mod mysql;
pub mod postgres;

use hubcap_engine::{Address, Open};
use hubcap_model::Dialect;

use crate::conformance::{ITEM, ITEMS, STOCK, TEA};
use crate::harness::{Db, Engine, Net, Run, command, converge, settle};
use crate::script;

crate::cases![
    a_transaction_that_stays_open_arrives_and_is_not_overwritten,
    an_edit_that_commits_during_the_pack_is_not_lost,
    cascades_of_any_depth_are_captured,
    a_change_of_case_or_blanks_is_captured,
    the_application_needs_no_rights_on_our_tables,
    check_prints_the_grants_that_are_missing,
    a_counter_that_gains_decimals_adds_them_up,
    a_nodes_hub_account_reaches_only_its_own_uploads,
];

fn a_transaction_that_stays_open_arrives_and_is_not_overwritten(net: &mut Net) {
    let [a, b] = net.star(&format!("{ITEM}; CREATE TABLE sale (id {{auto}}, n INTEGER)"), TEA, STOCK);
    let mut open = b.connect();
    script::run(&mut *open, "BEGIN; UPDATE item SET price = 9, stock = stock - 4 WHERE id = 1; INSERT INTO item VALUES (3, 'late', 1, 1); INSERT INTO sale (n) VALUES (0)").unwrap();
    for round in 1..=3 {
        a.sql(&format!("UPDATE item SET price = 10 + {round}, stock = stock - 1; INSERT INTO sale (n) VALUES (1)"));
        b.sql(&format!("UPDATE item SET name = 'jam {round}' WHERE id = 2; INSERT INTO sale (n) VALUES (2)"));
        a.sync();
        b.sync().says("left 1 row that the application is using");
    }
    assert_eq!(b.rows(ITEMS), "1,tea,3,10; 2,jam 3,13,17");
    script::run(&mut *open, "COMMIT").unwrap();
    converge(&[&b, &a], ITEMS, "1,tea,9,3; 2,jam 3,13,17; 3,late,1,1");
    assert_eq!(a.number("SELECT COUNT(*) FROM sale"), 7);
}

fn an_edit_that_commits_during_the_pack_is_not_lost(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    let mut late = a.connect();
    a.sql("INSERT INTO item VALUES (3, 'first', 1, 1)");
    script::run(&mut *late, "BEGIN; INSERT INTO item VALUES (4, 'between', 1, 1)").unwrap();
    a.sql("INSERT INTO item VALUES (5, 'last', 1, 1)");
    let sync = a.stop_at("pack.before_commit", "sync", &[]);
    script::run(&mut *late, "COMMIT; INSERT INTO item VALUES (6, 'meanwhile', 1, 1)").unwrap();
    sync.resume().expect(0);
    converge(&[&a, &b], "SELECT COUNT(*) FROM item", "6");
}

fn cascades_of_any_depth_are_captured(net: &mut Net) {
    let both = "ON DELETE CASCADE ON UPDATE CASCADE";
    let schema = format!(
        "CREATE TABLE region (id INT PRIMARY KEY);
         CREATE TABLE shop (region INT, n INT, PRIMARY KEY (region, n), FOREIGN KEY (region) REFERENCES region (id) {both});
         CREATE TABLE till (id INT PRIMARY KEY, region INT, n INT, FOREIGN KEY (region, n) REFERENCES shop (region, n) {both});
         CREATE TABLE clerk (id INT PRIMARY KEY, till INT, boss INT, FOREIGN KEY (till) REFERENCES till (id) ON DELETE SET NULL,
           FOREIGN KEY (boss) REFERENCES clerk (id) ON DELETE CASCADE)"
    );
    let rows = "INSERT INTO region VALUES (1), (2); INSERT INTO shop VALUES (1, 1), (2, 1); INSERT INTO till VALUES (1, 1, 1), (2, 2, 1);
        INSERT INTO clerk VALUES (1, 1, NULL), (2, 2, NULL), (3, 2, NULL), (4, 2, 3), (5, 2, 4)";
    let [a] = net.star(&schema, rows, &[]);
    // Without the cascades, so that only what was captured can make it equal.
    let b = net.db_on(Engine::SQLITE, "b");
    b.sql("CREATE TABLE region (id INT PRIMARY KEY); CREATE TABLE shop (region INT, n INT, PRIMARY KEY (region, n));
        CREATE TABLE till (id INT PRIMARY KEY, region INT, n INT); CREATE TABLE clerk (id INT PRIMARY KEY, till INT, boss INT)");
    net.install(&b, &[]).expect(0);
    let c = net.db("c");
    net.install(&c, &[]).expect(0);
    a.sql("DELETE FROM region WHERE id = 1; UPDATE region SET id = 7; DELETE FROM clerk WHERE id = 3");
    converge(
        &[&a, &b, &c],
        "SELECT * FROM region, shop, till, clerk ORDER BY clerk.id",
        "7,7,1,2,7,1,1,NULL,NULL; 7,7,1,2,7,1,2,2,NULL",
    );
}

fn a_change_of_case_or_blanks_is_captured(net: &mut Net) {
    let text = match net.hub.engine.dialect {
        Dialect::Postgres => "citext",
        Dialect::Firebird => "ignoring_case",
        _ => "VARCHAR(9)",
    };
    let extension = match text {
        "citext" => "CREATE EXTENSION citext;",
        "ignoring_case" => "CREATE DOMAIN ignoring_case VARCHAR(9) COLLATE UNICODE_CI_AI;",
        _ => "",
    };
    let rows = "INSERT INTO t VALUES ('a', 'a'), ('b', 'e'), ('c', 'a')";
    let [a, b] = net.star(&format!("{extension} CREATE TABLE t (k {text} PRIMARY KEY, v {text})"), rows, &[]);
    a.sql("UPDATE t SET v = 'A' WHERE k = 'a'; UPDATE t SET v = 'é' WHERE k = 'b'; UPDATE t SET k = 'C', v = 'a ' WHERE k = 'c'");
    converge(&[&a, &b], "SELECT * FROM t ORDER BY k", "a,A; b,é; C,a ");
    a.sql("INSERT INTO t VALUES ('x', 'of a')");
    b.sql("INSERT INTO t VALUES ('X', 'of b')");
    settle(&[&a, &b]);
    a.sql("UPDATE t SET v = 'edited' WHERE k = 'x'");
    assert_eq!((settle(&[&a, &b]), b.rows("SELECT * FROM t WHERE k = 'x'")), (vec![3, 3], "X,of b".into()));
}

fn grantee(db: &Db, name: &str) -> String {
    db.engine.account(name, "");
    if db.engine.dialect == Dialect::Mysql { format!("{name}@localhost") } else { name.to_owned() }
}

fn the_application_needs_no_rights_on_our_tables(net: &mut Net) {
    let [a, b] = net.star("CREATE TABLE sale (id {auto}, n INTEGER)", "", &[]);
    a.sql(&format!("GRANT SELECT, INSERT, UPDATE, DELETE ON sale TO {}", grantee(&a, "till")));
    let mut till = Address::parse(&a.address_for("till")).unwrap().open(Open::Existing).unwrap();
    let is_postgres = a.engine.dialect == Dialect::Postgres;
    script::run(&mut *till, "INSERT INTO sale (n) VALUES (1), (2), (3); DELETE FROM sale WHERE n = 3").unwrap();
    assert!(script::run(&mut *till, "DELETE FROM rpl_log_1").is_err());
    let update = if is_postgres {
        "SET search_path = ''; UPDATE public.sale SET n = n + 1"
    } else {
        "UPDATE sale SET n = n + 1"
    };
    script::run(&mut *till, update).unwrap();
    assert!(a.engine.dialect != Dialect::Mysql || till.query("SELECT ROW_COUNT()", &[]).unwrap() == [[2_i64.into()]]);
    converge(&[&a, &b], "SELECT n FROM sale ORDER BY n", "2; 3");
}

fn check_prints_the_grants_that_are_missing(net: &mut Net) {
    let [a, b] = [net.db("a"), net.db("b")];
    a.sql(&format!(
        "CREATE TABLE sale (id {{auto}}, n INTEGER); GRANT SELECT ON sale TO {}",
        grantee(&a, "replicator")
    ));
    a.disconnect();
    let address = a.address_for("replicator");
    let run = |verb: &str, flags: &[&str]| Run::of(command(net.dir.path(), &[&[verb, &address], flags].concat()));
    let flags = ["--hub", &net.hub.address, "--node", "a", "--all"];
    run("install", &flags).expect(1).says("GRANT");
    for line in run("check", &[]).expect(3).out.lines().filter_map(|line| line.split_once("; run ")) {
        a.engine.admin(Some(a.database())).run(line.1).unwrap();
    }
    run("check", &[]).expect(0);
    run("install", &flags).expect(0);

    net.install(&b, &[]).expect(0);
    for node in [&a, &b] {
        node.sql("INSERT INTO sale (n) VALUES (1)");
    }
    b.sync();
    run("sync", &[]).expect(0).says("packed 1 session").says("applied 1 session");
    a.disconnect();
    run("uninstall", &[]).expect(0);
    a.sql("INSERT INTO sale (n) VALUES (1)");
    assert_eq!(a.number("SELECT COUNT(*) FROM sale"), 3);
}

fn a_counter_that_gains_decimals_adds_them_up(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    for node in [&a, &b] {
        node.sql(match node.engine.dialect {
            Dialect::Mysql => "ALTER TABLE item MODIFY stock NUMERIC(18,4)",
            _ => "ALTER TABLE item ALTER stock TYPE NUMERIC(18,4)",
        });
        node.disconnect();
        node.sql("UPDATE item SET stock = stock - 0.0625");
    }
    converge(&[&a, &b], "SELECT stock FROM item ORDER BY id", "9.875; 19.875");
}

fn a_nodes_hub_account_reaches_only_its_own_uploads(net: &mut Net) {
    net.hub.sql("CREATE TABLE secret (n INTEGER)");
    let ([a], b) = (net.star(ITEM, TEA, &[]), net.db_on(Engine::SQLITE, "b'{x}"));
    let dialect = net.hub.engine.dialect;
    let account =
        if dialect == Dialect::Firebird { "till".to_owned() } else { format!("n{:x}", rand::random::<u32>()) };
    let script = net.hub.hubcap("grants", &["--node", &b.name, "--account", &account]).expect(0).out;
    let mut admin = net.hub.engine.admin(Some(net.hub.database()));
    match dialect {
        Dialect::Postgres => admin.run(&script).unwrap(),
        Dialect::Firebird => _ = firebird::isql(&[&firebird::native_address(&net.hub)], script.as_bytes()),
        _ => {
            let mut client = std::process::Command::new("mariadb");
            client.args([
                "--no-defaults",
                "-h127.0.0.1",
                "-uroot",
                "-P",
                net.hub.port(),
                net.hub.database(),
                "-e",
                &format!("{script} ALTER USER {account} ACCOUNT UNLOCK"),
            ]);
            Run::of(client).expect(0);
        }
    }
    let hub = net.hub.address_for(&account);
    b.hubcap("install", &["--hub", &hub, "--node", &b.name]).expect(0);
    b.sql("UPDATE item SET price = 8");
    b.hubcap("verify", &[]).expect(4);
    converge(&[&b, &a], "SELECT DISTINCT price FROM item", "8");

    let (mut ours, theirs) =
        (Address::parse(&hub).unwrap().open_hub(Open::Existing).unwrap(), a.number("SELECT origin FROM rpl_node"));
    let uploads = || net.hub.number(&format!("SELECT COUNT(*) FROM rpl_blob WHERE holder = {theirs}"));
    let before = uploads();
    // PostgreSQL passes over the rows, and the others refuse.
    let _ = ours.run(&format!("DELETE FROM rpl_blob WHERE holder = {theirs}"));
    let forged = format!("INSERT INTO rpl_blob VALUES ({theirs}, 9, 0, {theirs}, 0, 'forged')");
    for sql in [
        "SELECT * FROM secret",
        "UPDATE rpl_blob SET data = 'junk'",
        "UPDATE rpl_hub_nodes SET name = 'b'",
        "DELETE FROM rpl_hub_nodes",
        &forged,
    ] {
        assert!(ours.run(sql).is_err(), "{sql}");
    }
    assert!(before > 0 && uploads() == before);
    let c = net.db_on(Engine::SQLITE, "c");
    net.install(&c, &[]).expect(0);
    c.sql("DELETE FROM item WHERE id = 2");
    c.hubcap("uninstall", &[]).expect(0);
    crate::conformance::prune(net, &[&b, &a]);
}
