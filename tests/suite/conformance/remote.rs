//! Requests and queries through the hub, and nodes that stay up.

use hubcap_model::Dialect;

use super::{ITEM, ITEMS, TEA};
use crate::harness::{Net, Running, wait_until};

crate::cases![a_query_only_reads_and_says_what_is_wrong, running_nodes_follow_each_other_and_stop_on_request];

fn a_query_only_reads_and_says_what_is_wrong(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    let slow = match b.engine.dialect {
        Dialect::Sqlite => "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT COUNT(*) FROM n",
        Dialect::Postgres => "SELECT pg_sleep(100)",
        Dialect::Mysql => "SELECT SLEEP(100)",
        Dialect::Firebird => "SELECT COUNT(*) FROM RDB$TYPES a, RDB$TYPES b, RDB$TYPES c, RDB$TYPES d, RDB$TYPES e",
    };
    b.sql(&format!(
        "INSERT INTO rpl_queries VALUES ('Dear', 'SELECT name, price, CAST(price AS DECIMAL(5,2)) AS amount, ''?'' AS mark FROM item WHERE price > ? AND name <> ?;'),
           ('wipe', 'DELETE FROM item'), ('two', 'SELECT 1 FROM item; DELETE FROM item'), ('typo', 'SELECT nmae FROM item'), ('slow', '{slow}')"
    ));
    let asked = [
        &["dear", "4", "x' OR 1=1 --"][..],
        &["dear"],
        &["wipe"],
        &["two"],
        &["typo"],
        &["DELETE FROM item"],
        &["slow"],
    ];
    for words in asked {
        a.hubcap("query", &[&["--node", "B", "--wait", "0s"], words].concat()).expect(3).says("no answer yet from B");
    }
    b.hubcap("sync", &["--query-limit", "1s"]).expect(0);
    let ids = a.query("SELECT id FROM rpl_commands ORDER BY id").concat();
    let fetch = |nth: usize, flags: &[&str]| a.hubcap("query", &[&["--fetch", &*ids[nth].to_string()], flags].concat());
    let amount = if b.engine.dialect == Dialect::Sqlite {
        serde_json::json!(5)
    } else {
        serde_json::json!({ "decimal": "5.00" })
    };
    assert_eq!(
        fetch(0, &["--jsonl"]).expect(0).json(),
        serde_json::json!({ "name": "jam", "price": 5, "amount": amount, "mark": "?" })
    );
    fetch(0, &[]).expect(1).says("printed already");
    fetch(1, &[]).expect(1).says("it takes 2 argument(s), not 0");
    fetch(2, &[]).expect(1).says(if b.engine.dialect == Dialect::Mysql {
        "READ ONLY"
    } else {
        "not a query that only reads"
    });
    fetch(3, &[]).expect(1);
    assert!(fetch(4, &[]).expect(1).err.to_lowercase().contains("nmae"));
    fetch(5, &[]).expect(1).says("has no query DELETE FROM item; it has Dear, slow, two, typo, wipe");
    fetch(6, &[]).expect(1).says("longer than the limit of 1 s");
    b.sync();
    assert_eq!(b.rows(ITEMS), "1,tea,3,10; 2,jam,5,20");
    assert_eq!(net.hub.rows("SELECT id FROM rpl_hub_mail UNION ALL SELECT origin FROM rpl_blob WHERE origin < 0"), "");
}

fn running_nodes_follow_each_other_and_stop_on_request(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    // Nothing but a look can set off a sync within the test's time.
    let [_a, mut running] = [&a, &b].map(|node| Running::start(node, &["--heartbeat", "1h"]));
    for price in [4, 6] {
        a.sql(&format!("UPDATE item SET price = {price} WHERE id = 1"));
        wait_until(|| b.number("SELECT price FROM item WHERE id = 1") == price);
    }
    a.hubcap("request", &["--node", "b", "verify", "--wait", "1m"]).expect(0).says("b: equal to 1 peer(s)");
    a.sql("INSERT INTO rpl_commands (node, action) VALUES ('b', ' Stop')");
    assert_eq!(running.exit_code(), Some(0));
    wait_until(|| a.rows("SELECT state, answer FROM rpl_commands WHERE action = ' Stop'") == "done,stopped");
}
