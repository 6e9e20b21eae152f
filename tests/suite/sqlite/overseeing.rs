//! What one person sees of a chain and asks of it, through the hub.

use crate::conformance::{ITEM, ITEMS, TEA, prune};
use crate::harness::{Net, Run, command, converge, settle};

crate::cases![
    the_hub_shows_who_fails_and_who_is_silent,
    the_page_and_the_metrics_keep_values_as_text,
    an_encrypted_networks_errors_and_requests_are_sealed,
    each_request_runs_once_whenever_its_node_dies,
    requests_that_cannot_be_done_fail_with_the_reason,
    a_published_snapshot_lets_a_node_join_alone,
    a_query_to_all_labels_its_rows_and_names_the_absent,
    a_regular_verification_shows_in_the_status,
    a_request_in_a_backup_does_not_run_again,
    a_restore_ends_requests_and_forgets_its_snapshot,
    the_hub_shows_a_pause_and_an_error_before_any_report,
    an_amount_that_could_be_text_is_not_guessed,
];

fn the_hub_shows_who_fails_and_who_is_silent(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    b.sql("ALTER TABLE item RENAME TO gone");
    b.hubcap("sync", &[]).expect(1);
    net.hub.hubcap("status", &[]).expect(3).says("b failed at its last run").says("table item is gone");
    b.sql("ALTER TABLE gone RENAME TO item");
    let away = net.path("away.db");
    std::fs::rename(&net.hub.address, &away).unwrap();
    a.hubcap("sync", &[]).expect(4);
    std::fs::rename(&away, &net.hub.address).unwrap();
    settle(&[&a, &b]);
    let status = net.hub.hubcap("status", &["--json"]).expect(0).json();
    assert!(status["nodes"][0]["last_error"].as_str().unwrap().contains("no such file"), "{status}");
    assert_eq!(
        (&status["nodes"][0]["version"], &status["nodes"][0]["clock_skew_seconds"]),
        (&env!("CARGO_PKG_VERSION").into(), &0.into())
    );
    net.hub.sql("UPDATE rpl_hub_nodes SET last_contact = last_contact - 7200000, failed_at = 0 WHERE name = 'b'");
    net.hub.hubcap("status", &["--max-lag", "3h"]).expect(0);
    net.hub.hubcap("status", &["--max-lag", "1h"]).expect(3).says("b has not synced for 2 hours");
}

fn the_page_and_the_metrics_keep_values_as_text(net: &mut Net) {
    let [a] = net.star("CREATE TABLE tag (code TEXT PRIMARY KEY, n INT)", "", &[]);
    let b = net.db("b");
    b.hubcap("install", &["--hub", &net.hub.address, "--node", "<i>\"b\\"]).expect(0);
    a.sql("INSERT INTO tag VALUES ('<script>alert(1)</script>', 1)");
    b.sql("INSERT INTO tag VALUES ('<script>alert(1)</script>', 2)");
    settle(&[&a, &b]);
    a.sql("UPDATE rpl_node SET pulse = json_set(pulse, '$.began_at', json_extract(pulse, '$.began_at') - 7200000, '$.sent', 5000000)");
    a.hubcap("sync", &[]).expect(3);
    net.hub.hubcap("status", &["--html", "chain.html"]).expect(3);
    let page = std::fs::read_to_string(net.path("chain.html")).unwrap();
    assert!(
        page.contains("&lt;script&gt;alert(1)") && page.contains("&lt;i&gt;") && page.contains("4.77 MiB"),
        "{page}"
    );
    assert!(!["<script", "<i>", "http:", "https:"].iter().any(|text| page.contains(text)));
    net.hub.hubcap("status", &["--prometheus"]).expect(3).says("hubcap_node_held_rows{node=\"<i>\\\"b\\\\\"} 1\n");
}

fn an_encrypted_networks_errors_and_requests_are_sealed(net: &mut Net) {
    let (a, b, key) = (net.db("a"), net.db("b"), ["--key-file", "network.key"]);
    Run::of(command(net.dir.path(), &["keygen", "network.key"])).expect(0);
    a.sql(&format!("{ITEM}; {TEA}"));
    net.install(&a, &[&key[..], &["--all"]].concat()).expect(0);
    net.install(&b, &key).expect(0);
    b.sql("INSERT INTO rpl_queries VALUES ('secrets', 'SELECT name AS plaintext FROM item')");
    a.hubcap("query", &["--node", "b", "secrets", "--wait", "0s"]).expect(3);
    b.sync();
    b.sql("ALTER TABLE item RENAME TO gone");
    b.hubcap("sync", &[]).expect(1);
    let hub = String::from_utf8_lossy(&std::fs::read(&net.hub.address).unwrap()).into_owned();
    assert!(!["secrets", "plaintext", "item is gone"].iter().any(|word| hub.contains(word)));
    net.hub.hubcap("status", &[]).expect(3).says("--key-file");
    net.hub.hubcap("status", &key).expect(3).says("table item is gone");
    assert_eq!(a.hubcap("query", &["--fetch", "1"]).expect(0).out, "plaintext\ntea\njam\n");
}

fn each_request_runs_once_whenever_its_node_dies(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    let pause = || a.hubcap("request", &["--node", "b", "pause", "item"]).expect(0).says("waits for b");
    pause();
    b.stop_at("request.after_running", "sync", &[]).kill();
    b.hubcap("tables", &["resume", "item", "--keep-local"]).expect(0);
    b.sync();
    // The hub loses the answer, and the request is made again.
    net.hub.sql("DELETE FROM rpl_hub_mail");
    settle(&[&a, &b]);
    a.hubcap("request", &["--fetch", "1"]).expect(0).says("b: paused item");
    pause();
    b.stop_at("request.after_taking", "sync", &[]).kill();
    b.sync();
    a.hubcap("request", &["--fetch", "2"]).expect(1).says("was stopped while at it");
    assert_eq!(
        (b.hubcap("tables", &[]).out.trim(), net.hub.rows("SELECT id FROM rpl_hub_mail")),
        ("item  live", String::new())
    );
}

fn requests_that_cannot_be_done_fail_with_the_reason(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.hubcap("request", &["--node", "z", "sync"]).expect(1).says("no node z; it has a, b");
    a.hubcap("request", &["--node", "b", "pause"]).expect(2);
    a.sql("INSERT INTO rpl_commands (node, action, argument) VALUES ('b', 'dance', NULL), ('b', 'pause', 'itme'), ('b', 'stop', NULL), ('B ', 'SYNC', NULL)");
    settle(&[&a, &b]);
    a.sync();
    assert_eq!(a.rows("SELECT state FROM rpl_commands ORDER BY id"), "failed; failed; failed; failed; done");
    let answers = a.rows("SELECT answer FROM rpl_commands");
    assert!(
        ["no action dance", "a table itme", "no `hubcap run` to stop", "synced"]
            .iter()
            .all(|words| answers.contains(words)),
        "{answers}"
    );
}

fn a_published_snapshot_lets_a_node_join_alone(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    prune(net, &[&a, &b]);
    net.hub.hubcap("retention", &["--sessions", "1d"]).expect(0);
    a.hubcap("request", &["--node", "b", "snapshot"]).expect(0);
    b.sync();
    a.sql("UPDATE item SET price = 4 WHERE id = 1");
    a.sync();
    assert_eq!(a.rows("SELECT answer FROM rpl_commands"), "published a snapshot of 2 row(s)");
    let c = net.db("c");
    net.install(&c, &[]).expect(0);
    assert_eq!(c.rows(ITEMS), "1,tea,4,10; 2,jam,5,20");
    // Once the sessions that follow it are gone, so is the snapshot.
    prune(net, &[&a, &b, &c]);
}

fn a_query_to_all_labels_its_rows_and_names_the_absent(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, &[]);
    let many = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?) SELECT i, ''=1+1'' AS node, hex(randomblob(50)) AS pad FROM n";
    [&a, &b, &c].iter().for_each(|node| node.sql(&format!("INSERT INTO rpl_queries VALUES ('many', '{many}')")));
    let first = a
        .hubcap("query", &["--all", "many", "9000", "--csv", "--wait", "0s"])
        .expect(3)
        .says("no answer yet from b, c");
    assert!(
        first.out.starts_with("\u{feff}\"node\",\"i\",\"node_2\",\"pad\"\n\"a\",1,\"'=1+1\",")
            && first.out.lines().count() == 9001
    );
    b.sync();
    let second = a.hubcap("query", &["--fetch", "1", "--jsonl"]).expect(3).says("no answer yet from c;");
    assert!(
        second.out.lines().count() == 9000
            && second.out.lines().last().unwrap().starts_with(r#"{"node":"b","i":9000,"#)
    );
    c.sync();
    let third = a.hubcap("query", &["--fetch", "1"]).expect(0);
    assert!(third.out.lines().count() == 9001 && third.out.lines().skip(1).all(|line| line.starts_with("c ")));
}

fn a_regular_verification_shows_in_the_status(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    b.sql(&format!("UPDATE item SET price = 0 WHERE id = 2; DELETE FROM {}", b.logs()[0]));
    let sync = || a.hubcap("sync", &["--verify-every", "7d"]);
    sync().expect(0).says("asked for a comparison");
    b.sync();
    sync().expect(3).says("1 row(s) differ from b");
    sync().expect(0).says("nothing to do");
    net.hub.hubcap("status", &[]).expect(3).says("a reports: 1 row(s) differ from b");
    a.hubcap("verify", &[]).expect(3).says("item 2: price is 5 here and 0 there");
}

fn a_request_in_a_backup_does_not_run_again(net: &mut Net) {
    let [a, b] = net.star("CREATE TABLE t (id INTEGER PRIMARY KEY)", "", &[]);
    a.sql("INSERT INTO rpl_commands (node, action, argument) VALUES ('b', 'pause', 't')");
    let backup = net.copy_of(&a, "backup");
    settle(&[&a, &b]);
    b.hubcap("tables", &["resume", "t", "--keep-local"]).expect(0);
    a.restore(&backup);
    settle(&[&a, &b]);
    b.hubcap("tables", &[]).says("live");
    assert_eq!(a.rows("SELECT state FROM rpl_commands"), "done");
}

fn a_restore_ends_requests_and_forgets_its_snapshot(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.hubcap("request", &["--node", "b", "snapshot"]).expect(0);
    settle(&[&b, &a]);
    let backup = net.copy_of(&b, "backup");
    b.sql("UPDATE item SET price = 1");
    b.sync();
    a.hubcap("request", &["--node", "b", "sync"]).expect(0);
    b.restore(&backup);
    b.hubcap("sync", &[]).expect(3);
    converge(&[&b, &a], "SELECT DISTINCT price FROM item", "1");
    a.hubcap("request", &["--fetch", "2"]).expect(1).says("has been restored");
}

fn the_hub_shows_a_pause_and_an_error_before_any_report(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.sql("INSERT INTO rpl_commands (node, action, argument, state) VALUES ('b', 'pause', 'item', 'NEW')");
    settle(&[&a, &b]);
    net.hub.hubcap("status", &[]).expect(0).says("on b, table item is paused");
    net.hub.sql("UPDATE rpl_hub_nodes SET report = NULL WHERE name = 'a'");
    a.sql("DROP TABLE item");
    a.hubcap("sync", &[]).expect(1);
    net.hub.hubcap("status", &[]).expect(3).says("a failed at its last run");
}

fn an_amount_that_could_be_text_is_not_guessed(net: &mut Net) {
    let [a] = net.star(
        "CREATE TABLE t (code TEXT PRIMARY KEY, price REAL)",
        "INSERT INTO t VALUES ('1.50', 2), ('1.5', 1)",
        &[],
    );
    a.sql("INSERT INTO rpl_queries VALUES ('q', 'SELECT price FROM t WHERE code = ? GROUP BY code HAVING SUM(price) BETWEEN CAST(? AS REAL) AND ?')");
    let ask = |arguments: [&str; 3]| a.hubcap("query", &[&["--node", "a", "--jsonl", "q"], &arguments[..]].concat());
    assert_eq!(ask(["1.50", "1.50", "10"]).expect(0).json()["price"], 2.0);
    assert_eq!(ask(["1.5", "0.00", "1.5"]).expect(0).json()["price"], 1.0);
    ask(["1.5", "0", "1.50"]).expect(1).says("1.50 could be a number or text");
}
