//! `verify`, through the hub and directly.

use itertools::Itertools;

use super::{ITEM, ITEMS, STOCK, TEA};
use crate::harness::{Db, Net, converge, settle};

crate::cases![
    verify_names_the_rows_that_differ_and_repairs_them,
    verify_tells_lag_from_divergence,
    equal_tables_cost_a_few_kilobytes
];

/// Changes a node behind hubcap's back.
fn tamper(node: &Db, sql: &str) {
    node.sql(sql);
    node.logs().iter().for_each(|log| node.sql(&format!("DELETE FROM {log}")));
    node.sql("UPDATE rpl_captures SET witness = NULL");
}

const DAMAGE: &str = "UPDATE item SET price = 4, stock = 11 WHERE id = 1; DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (3, 'oil', 1, 1)";

fn verify_names_the_rows_that_differ_and_repairs_them(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, STOCK);
    tamper(&b, DAMAGE);
    a.hubcap("verify", &[]).expect(4).says("b: answers at its next sync");
    [&b, &c].iter().for_each(|node| _ = node.sync());
    let run = a.hubcap("verify", &[]).expect(3).says("c: equal in 1 table").says("b: differs in 3 rows");
    run.says("item 1: price is 3 here and 4 there; stock is 10 here and 11 there")
        .says("item 2: only here")
        .says("item 3: only there");
    a.hubcap("verify", &["--repair"]).expect(4);
    c.sql("UPDATE item SET stock = stock - 1 WHERE id = 1");
    converge(&[&a, &b, &c], ITEMS, "1,tea,3,9; 2,jam,5,20");
    let lost = c.rows("SELECT row_key, lost_value FROM rpl_conflicts ORDER BY kind, field_name");
    assert!(lost.starts_with("1,4; 1,1") && lost.ends_with("3,name='oil', price=1, stock=1"), "{lost}");
    assert_eq!(a.hubcap("verify", &["--json"]).expect(3).json()["peers"][0]["different"], 3);
    a.hubcap("verify", &["--against", &b.address]).expect(0).says("b: equal");
}

fn verify_tells_lag_from_divergence(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    a.sql("UPDATE item SET price = 8, stock = stock - 1 WHERE id = 1; INSERT INTO item VALUES (3, 'oil', 1, 1)");
    b.sql("DELETE FROM item WHERE id = 2");
    a.hubcap("verify", &["--against", &b.address]).expect(0).says("b: equal in 1 table, 3 rows only lagging");
    settle(&[&a, &b]);
    tamper(&b, "UPDATE item SET stock = 0 WHERE id = 1");
    a.sql("UPDATE item SET stock = stock - 1");
    a.hubcap("verify", &["--against", &b.address, "--repair"])
        .expect(3)
        .says("differs in 1 row, 1 row only lagging")
        .says("stock is 8 here and -1 there");
    converge(&[&a, &b], ITEMS, "1,tea,8,8; 3,oil,1,0");
    a.hubcap("verify", &["--against", &a.address]).expect(1).says("names this node itself");
}

fn equal_tables_cost_a_few_kilobytes(net: &mut Net) {
    let digits = (0..10).map(|digit| format!("({digit})")).join(", ");
    let schema = "CREATE TABLE digit (d INTEGER PRIMARY KEY);
        CREATE TABLE t (k VARCHAR(9) PRIMARY KEY, amount NUMERIC(9,2), sold {timestamp}, note VARCHAR(900))";
    let rows = format!(
        "INSERT INTO digit VALUES {digits}; INSERT INTO t SELECT a.d * 1000 + b.d * 100 + c.d * 10 + d.d, a.d + 0.50, '2026-01-02 03:04:05', '{}'
         FROM digit a, digit b, digit c, digit d WHERE a.d < 4",
        "x".repeat(900)
    );
    let [a, b] = net.star(schema, &rows, &[]);
    let mailed = || net.hub.number("SELECT SUM(OCTET_LENGTH(data)) FROM rpl_blob WHERE origin < 0");
    a.hubcap("verify", &[]).expect(4);
    b.sync();
    assert!(mailed() < 4000, "{} bytes", mailed());
    a.hubcap("verify", &[]).expect(0).says("b: equal in 2 tables");
    // Every range differs, so they are narrowed before any row is sent.
    tamper(&b, "UPDATE t SET amount = 0 WHERE k LIKE '%07' OR k LIKE '%37' OR k LIKE '%67' OR k LIKE '%97'");
    for _ in 0..2 {
        a.hubcap("verify", &[]).expect(4);
        b.sync();
    }
    a.hubcap("verify", &[]).expect(3).says("b: differs in 159 rows").says("t '3997': amount is 3.5");
}
