use std::fs;
use std::path::Path;

use crate::conformance::{ITEM, ITEMS, STOCK, TEA};
use crate::harness::{Net, Run, command, converge};

crate::cases![
    an_absent_hub_is_caught_up_with_later,
    a_mistyped_path_creates_nothing,
    a_busy_database_is_waited_for_or_left_to_the_next_run,
    a_copy_can_be_uninstalled_without_a_trace,
    an_archive_that_cannot_be_written_is_caught_up_with,
    wrong_usage_exits_with_2_and_help_has_examples,
    a_large_apply_lets_the_application_in_and_resumes,
    a_sliced_purge_holds_a_refused_delete_once,
    uninstall_between_slices_hands_in_the_last_changes,
    a_large_network_follows_its_list_of_nodes_by_its_changes,
];

fn an_absent_hub_is_caught_up_with_later(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    fs::rename(&net.hub.address, net.path("away")).unwrap();
    a.sql("UPDATE item SET stock = stock - 1");
    a.hubcap("sync", &[]).expect(4).says("packed 1 session");
    assert_eq!(a.hubcap("status", &["--json"]).expect(4).json()["sessions_to_upload"], 1);
    assert_eq!((a.archive().len(), Path::new(&net.hub.address).exists()), (2, false));
    a.hubcap("sync", &["--hub", &net.path("away")]).expect(0);
    fs::rename(net.path("away"), &net.hub.address).unwrap();
    converge(&[&a, &b], ITEMS, "1,tea,3,9; 2,jam,5,19");
}

fn a_mistyped_path_creates_nothing(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, &[]);
    let files = || fs::read_dir(net.dir.path()).unwrap().count();
    let before = files();
    for verb in ["sync", "status", "check", "conflicts", "uninstall"] {
        Run::of(command(net.dir.path(), &[verb, "typo.db"])).expect(1).says("typo.db: there is no such file");
    }
    Run::of(command(net.dir.path(), &["install", "typo.db", "--hub", "new-hub.db", "--node", "x", "--all"])).expect(1);
    a.hubcap("sync", &["--hub", "typo.db"]).expect(1).says("there is no such file");
    a.hubcap("sync", &["--hub", &a.address]).expect(1).says("it is not a hub");
    assert_eq!(files(), before);
    fs::write(net.path("letter.txt"), "Dear customer, this is no database at all.".repeat(20)).unwrap();
    Run::of(command(net.dir.path(), &["sync", "letter.txt"])).expect(1).says("not a database");
}

fn a_busy_database_is_waited_for_or_left_to_the_next_run(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    b.sql("PRAGMA journal_mode = WAL");
    for node in [&a, &b] {
        node.sql("UPDATE item SET stock = stock - 1; BEGIN EXCLUSIVE; UPDATE item SET stock = stock - 1");
    }
    let start =
        || [&a, &b].map(|node| node.command("sync", &["--quiet"]).stderr(std::process::Stdio::null()).spawn().unwrap());
    assert_eq!(start().map(|mut sync| sync.wait().unwrap().code()), [Some(4); 2]);
    let waiting = start();
    for node in [&a, &b] {
        node.sql("COMMIT");
    }
    assert_eq!(waiting.map(|mut sync| sync.wait().unwrap().code()), [Some(0); 2]);
    converge(&[&a, &b], ITEMS, "1,tea,3,6; 2,jam,5,16");
}

fn a_copy_can_be_uninstalled_without_a_trace(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    let copy = net.copy_of(&a, "copy");
    a.sql("UPDATE item SET price = 8 WHERE id = 1");
    a.sync();
    copy.sql("UPDATE item SET price = 9 WHERE id = 1");
    copy.hubcap("sync", &["--offline"]).expect(0);
    b.sync();
    b.hubcap("replay", &[&format!("{}-archive", copy.address)]).expect(1).says("a different session 2 of a");
    copy.hubcap("uninstall", &["--copy"]).expect(0);
    converge(&[&a, &b], ITEMS, "1,tea,8,10; 2,jam,5,20");
}

fn an_archive_that_cannot_be_written_is_caught_up_with(net: &mut Net) {
    let folder = net.path("files");
    let [a, b] = net.star(ITEM, TEA, &["--archive", &folder]);
    fs::rename(&folder, net.path("away")).unwrap();
    fs::write(&folder, "in the way").unwrap();
    a.sql("DELETE FROM item WHERE id = 2");
    a.hubcap("sync", &[]).expect(1).says("cannot write to the archive").says("uploaded 1 session");
    fs::remove_file(&folder).unwrap();
    converge(&[&a, &b], ITEMS, "1,tea,3,10");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

fn wrong_usage_exits_with_2_and_help_has_examples(net: &mut Net) {
    let run = |arguments: &[&str]| Run::of(command(net.dir.path(), arguments));
    for arguments in [&[][..], &["sync"], &["sync", "a.db", "--ofline"], &["replay", "a.db"]] {
        run(arguments).expect(2);
    }
    for verb in [
        "demo",
        "check",
        "install",
        "sync",
        "replay",
        "inspect",
        "status",
        "conflicts",
        "verify",
        "history",
        "tables",
        "upgrade",
        "snapshot",
        "retire",
        "retention",
        "keygen",
        "grants",
        "run",
        "schedule",
        "request",
        "query",
        "completions",
        "manual",
        "uninstall",
    ] {
        run(&[verb, "--help"]).expect(0).says("Example").says(&format!("  hubcap {verb}"));
    }
}

fn a_large_apply_lets_the_application_in_and_resumes(net: &mut Net) {
    let schema = "CREATE TABLE bill (id INT PRIMARY KEY, total INT); CREATE TABLE line (id INT PRIMARY KEY, bill INT REFERENCES bill);
        CREATE INDEX by_bill ON line (bill)";
    let rows = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 30000) INSERT INTO bill SELECT i, 0 FROM n;
        INSERT INTO line SELECT id, id FROM bill";
    let ([a], b) = (net.star(schema, rows, &["--counter", "bill.total"]), net.db("b"));
    b.sql(schema);
    // These make sure that no machine gets through in one slice.
    for (table, event) in [("bill", "INSERT"), ("bill", "UPDATE"), ("line", "DELETE")] {
        b.trigger(&format!("slow_{event}"), event, table, "1", "SELECT length(randomblob(20000))");
    }
    let hub = net.hub.address.clone();
    b.stop_at("slice.after_commit", "install", &["--hub", &hub, "--node", "b"]).kill();
    assert!((1..60_000).contains(&b.number("SELECT (SELECT COUNT(*) FROM bill) + (SELECT COUNT(*) FROM line)")));
    converge(&[&b, &a], "SELECT COUNT(*) FROM line", "30000");

    a.sql("UPDATE bill SET total = total + 1; DELETE FROM line WHERE id > 2000; DELETE FROM bill WHERE id > 25000");
    a.sync();
    a.sql("INSERT INTO bill VALUES (-1, 0)");
    a.sync();
    let sync = b.stop_at("slice.after_commit", "sync", &[]);
    b.sql("UPDATE bill SET total = total + 100 WHERE id IN (1, 24999); INSERT INTO line VALUES (0, 25001)");
    sync.kill();
    converge(&[&b, &a], "SELECT COUNT(*), SUM(total) FROM bill WHERE id <= 25000", "25001,25200");
    converge(&[&b, &a], "SELECT id FROM line WHERE id NOT BETWEEN 1 AND 2000 ORDER BY id", "0; 25001");
}

/// `b` has a slow trigger, so that no machine gets through in one slice.
fn with_many_lines(net: &mut Net) -> [crate::harness::Db; 2] {
    let schema = "CREATE TABLE bill (id INT PRIMARY KEY, total INT); CREATE TABLE line (id INT PRIMARY KEY, bill INT REFERENCES bill)";
    let rows = "INSERT INTO bill VALUES (1, 0);
        WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 30000) INSERT INTO line SELECT i, 1 FROM n";
    let [a, b] = net.star(schema, rows, &[]);
    b.trigger("slow", "DELETE", "line", "1", "SELECT length(randomblob(20000))");
    a.sql("DELETE FROM line");
    a.sync();
    [a, b]
}

fn a_sliced_purge_holds_a_refused_delete_once(net: &mut Net) {
    let [a, b] = with_many_lines(net);
    b.sql("CREATE TRIGGER keep BEFORE DELETE ON line WHEN OLD.id % 5000 = 0 BEGIN SELECT RAISE(ABORT, 'no'); END");
    b.stop_at("slice.after_commit", "sync", &[]).kill();
    b.hubcap("sync", &[]).expect(3);
    assert_eq!(b.rows("SELECT COUNT(*), (SELECT COUNT(*) FROM rpl_held) FROM line"), "6,6");
    b.sql("DROP TRIGGER keep");
    converge(&[&b, &a], "SELECT COUNT(*) FROM line", "0");
}

fn uninstall_between_slices_hands_in_the_last_changes(net: &mut Net) {
    let [a, b] = with_many_lines(net);
    b.stop_at("slice.after_commit", "sync", &[]).kill();
    b.sql("UPDATE bill SET total = 7");
    b.hubcap("uninstall", &[]).expect(0);
    assert_eq!(b.number("SELECT COUNT(*) FROM line"), 0);
    converge(&[&a], "SELECT total FROM bill", "7");
}

fn a_large_network_follows_its_list_of_nodes_by_its_changes(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    let others: Vec<_> = (0..32).map(|nth| net.db(&format!("shop{nth}"))).collect();
    others.iter().for_each(|node| _ = net.install(node, &[]).expect(0));
    let sell = |node: &crate::harness::Db| {
        node.sql("UPDATE item SET stock = stock - 1");
        node.sync();
    };
    [&a, &b, &a, &others[0]].into_iter().for_each(sell);
    let backup = net.copy_of(&net.hub, "backup");
    [&b, &a, &b].into_iter().for_each(sell);
    net.hub.restore(&backup);
    converge(&[&a, &b, &others[31]], ITEMS, "1,tea,3,3; 2,jam,5,13");
    assert_eq!(net.hub.hubcap("status", &["--json"]).json()["nodes"][1]["backlog"], 0);
}
