//! Restored and copied nodes, lost hubs, and nodes that were away too long.

use super::crashes::await_lock;
use super::{ITEM, ITEMS, STOCK, TEA, prune};
use crate::harness::{Db, Net, converge, settle};

crate::cases![
    a_restored_node_recovers_by_itself,
    a_recovery_that_is_killed_goes_on,
    a_backup_older_than_the_history_recovers_too,
    two_live_copies_are_noticed_and_lose_nothing,
    an_upload_that_a_restore_cut_off_spoils_nothing,
    a_restored_hub_is_rebuilt_by_the_nodes,
    nodes_move_to_a_new_hub,
    a_node_that_missed_pruned_history_keeps_its_sales,
    a_node_and_its_hub_are_restored_together,
    a_backup_with_unlogged_changes_counts_them_once,
];

const SALES: &str = "SELECT amount, note FROM sale s, sale_line WHERE s.id = sale ORDER BY amount";

fn shops(net: &mut Net) -> [Db; 2] {
    let schema = "CREATE TABLE sale (id {auto}, amount INTEGER);
        CREATE TABLE sale_line (id {auto}, sale BIGINT, note INTEGER, FOREIGN KEY (sale) REFERENCES sale (id))";
    net.star(&format!("{ITEM}; {schema}"), TEA, STOCK)
}

/// Each amount is a power of two, so the stock shows which sales have counted, and how often.
fn sell(node: &Db, amount: i64) {
    node.sql(&format!(
        "INSERT INTO sale (amount) VALUES ({amount}); INSERT INTO sale_line (sale, note) SELECT id, amount FROM sale WHERE amount = {amount};
         UPDATE item SET stock = stock - {amount} WHERE id = 1" ));
    // Two copies that log the same key in the same millisecond cannot be told apart.
    std::thread::sleep(std::time::Duration::from_millis(2));
}

#[track_caller]
fn assert_sold(nodes: &[&Db], amounts: &[i64]) {
    let lines: Vec<_> = amounts.iter().map(|amount| format!("{amount},{amount}")).collect();
    converge(nodes, SALES, &lines.join("; "));
    converge(nodes, "SELECT stock FROM item WHERE id = 1", &(10 - amounts.iter().sum::<i64>()).to_string());
}

/// The backup has an unsent session and a log, and both were sent before the restore.
fn restored(net: &mut Net) -> [Db; 2] {
    let [a, b] = shops(net);
    sell(&a, 1);
    a.hubcap("sync", &["--offline"]).expect(0);
    sell(&a, 2);
    let backup = net.copy_of(&a, "backup");
    for (node, amount) in [(&a, 4), (&b, 8), (&a, 16)] {
        sell(node, amount);
        node.sync();
    }
    a.restore(&backup);
    sell(&a, 32);
    [a, b]
}

fn a_restored_node_recovers_by_itself(net: &mut Net) {
    let [a, b] = restored(net);
    a.hubcap("sync", &["--offline"]).expect(0);
    sell(&a, 64);
    a.hubcap("sync", &[]).expect(3).says("is a backup or a copy of a").says("were renumbered");
    assert_eq!(a.number("SELECT COUNT(*) FROM sale"), 7);
    sell(&a, 128);
    assert_sold(&[&a, &b], &[1, 2, 4, 8, 16, 32, 64, 128]);
    assert_eq!(b.hubcap("status", &["--json"]).expect(0).json()["nodes"].as_array().unwrap().len(), 2);
    assert_eq!(a.number("SELECT COUNT(*) FROM rpl_conflicts"), 0);
    prune(net, &[&a, &b]);
}

fn a_recovery_that_is_killed_goes_on(net: &mut Net) {
    let [a, b] = restored(net);
    for point in [
        "recovery.before_commit",
        "recovery.after_commit",
        "download.after_commit",
        "recovery.after_sifting",
        "apply.before_commit",
    ] {
        a.stop_at(point, "sync", &[]).kill();
        await_lock(&a);
    }
    sell(&a, 64);
    assert_sold(&[&a, &b], &[1, 2, 4, 8, 16, 32, 64]);
}

fn a_backup_older_than_the_history_recovers_too(net: &mut Net) {
    let [a, b] = shops(net);
    sell(&a, 1);
    let backup = net.copy_of(&a, "backup");
    sell(&a, 2);
    a.sql("DELETE FROM item WHERE id = 2");
    prune(net, &[&a, &b]);
    a.restore(&backup);
    sell(&a, 4);
    assert_sold(&[&a, &b], &[1, 2, 4]);
    assert_eq!(a.number("SELECT COUNT(*) FROM item"), 1);
}

fn two_live_copies_are_noticed_and_lose_nothing(net: &mut Net) {
    let [a, b] = shops(net);
    sell(&a, 1);
    let twin = net.copy_of(&a, "twin");
    [(&twin, 2), (&a, 4), (&twin, 8)].iter().for_each(|(node, amount)| sell(node, *amount));
    assert_eq!(settle(&[&a, &twin, &b]), [3, 3, 0]);
    twin.hubcap("sync", &[]).expect(3).says("two databases run as a").says("rename this one");
    twin.hubcap("install", &["--node", "twin", "--clone"]).expect(0);
    [(&twin, 16), (&a, 32)].iter().for_each(|(node, amount)| sell(node, *amount));
    assert_sold(&[&a, &twin, &b], &[1, 2, 4, 8, 16, 32]);
}

fn an_upload_that_a_restore_cut_off_spoils_nothing(net: &mut Net) {
    let [a, b] = shops(net);
    let backup = net.copy_of(&a, "backup");
    sell(&a, 1);
    a.sync();
    // The hub as it would be had the link broken before the header.
    net.hub.sql("DELETE FROM rpl_blob WHERE session_number = 2 AND part = 0; UPDATE rpl_hub_nodes SET last_session = 1, last_hash = NULL WHERE last_session = 2");
    a.restore(&backup);
    sell(&a, 2);
    assert_sold(&[&a, &b], &[2]);
}

fn a_restored_hub_is_rebuilt_by_the_nodes(net: &mut Net) {
    let [a, b] = shops(net);
    let (backup, c) = (net.copy_of(&net.hub, "backup"), net.db("c"));
    net.install(&c, &[]).expect(0);
    [(&a, 1), (&c, 2)].iter().for_each(|(node, amount)| sell(node, *amount));
    prune(net, &[&a, &b, &c]);
    sell(&c, 4);
    [&c, &a].iter().for_each(|node| _ = node.sync());
    net.hub.restore(&backup);
    sell(&b, 8);
    assert_sold(&[&b, &a], &[1, 2, 4, 8]);
    assert_sold(&[&a, &b, &c], &[1, 2, 4, 8]);
}

fn nodes_move_to_a_new_hub(net: &mut Net) {
    let [a, b] = shops(net);
    sell(&a, 1);
    prune(net, &[&a, &b]);
    sell(&b, 2);
    b.sync();
    net.hub = net.db_on(net.hub.engine, "new_hub");
    a.hubcap("install", &["--hub", &net.hub.address]).expect(1);
    a.hubcap("install", &["--hub", &net.hub.address, "--move"]).expect(0);
    let c = net.db("c");
    net.install(&c, &[]).expect(4);
    assert_sold(&[&a, &c], &[1]);
    b.hubcap("install", &["--hub", &net.hub.address, "--move"]).expect(0);
    [(&a, 4), (&b, 8), (&c, 16)].iter().for_each(|(node, amount)| sell(node, *amount));
    assert_sold(&[&a, &b, &c], &[1, 2, 4, 8, 16]);
}

fn a_node_that_missed_pruned_history_keeps_its_sales(net: &mut Net) {
    let [a, b] = shops(net);
    sell(&b, 1);
    b.sql("UPDATE item SET price = 6 WHERE id = 2");
    b.hubcap("sync", &["--offline"]).expect(0);
    sell(&b, 2);
    sell(&a, 4);
    a.sql("DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (3, 'oil', 1, 1)");
    net.hub.hubcap("retention", &["--absent", "0s"]).expect(0);
    prune(net, &[&a]);
    net.hub.hubcap("retention", &["--absent", "90d"]).expect(0);
    a.hubcap("replay", &[&b.archive()[0]]).expect(1).says("b has missed history");
    b.hubcap("sync", &[]).expect(4).says("loads its tables anew");
    sell(&b, 8);
    assert_sold(&[&a, &b], &[1, 2, 4, 8]);
    assert_eq!(b.rows(ITEMS), "1,tea,3,-5; 3,oil,1,1");
    assert_eq!(a.rows("SELECT row_key, lost_value FROM rpl_conflicts"), "2,price=6");
}

fn a_node_and_its_hub_are_restored_together(net: &mut Net) {
    let [a, b] = shops(net);
    let c = net.db("c");
    net.install(&c, &[]).expect(0);
    let backups = [net.copy_of(&a, "backup"), net.copy_of(&net.hub, "hub_backup")];
    // The later line is first the shorter one, and then the longer.
    for amounts in [[1, 2, 4, 8, 16], [32, 64, 128, 256, 512]] {
        settle(&[&a, &b, &c]);
        backups.iter().zip([&a, &net.hub]).for_each(|(backup, db)| backup.restore(db));
        let lost = if amounts[0] == 1 { 3 } else { 1 };
        for (nth, amount) in amounts[..4].iter().enumerate() {
            if nth == lost {
                sell(&b, amounts[4]);
                b.sync();
                backups.iter().zip([&a, &net.hub]).for_each(|(backup, db)| db.restore(backup));
            }
            sell(&a, *amount);
            a.sync();
        }
        // This one applies the later line before anyone knows.
        c.sync();
        settle(&[&b, &a, &c]);
    }
    assert_sold(&[&a, &b, &c], &[1, 2, 4, 8, 16, 32, 64, 128, 256, 512]);
}

fn a_backup_with_unlogged_changes_counts_them_once(net: &mut Net) {
    let [a, b] = shops(net);
    a.hubcap("tables", &["pause", "item"]).expect(0);
    a.sql("UPDATE item SET stock = stock + 100; INSERT INTO item VALUES (3, 'brief', 1, 1)");
    let (backup, clone) = (net.copy_of(&a, "backup"), net.copy_of(&a, "clone"));
    clone.hubcap("install", &["--node", "clone", "--clone"]).expect(0);
    [&a, &clone].iter().for_each(|node| _ = node.hubcap("tables", &["resume", "item"]).expect(0));
    settle(&[&a, &b, &clone]);
    b.sql("DELETE FROM item WHERE id = 3");
    b.sync();
    a.restore(&backup);
    settle(&[&a, &b]);
    a.hubcap("tables", &["resume", "item"]).expect(0);
    converge(&[&a, &b, &clone], ITEMS, "1,tea,3,110; 2,jam,5,120");
}
