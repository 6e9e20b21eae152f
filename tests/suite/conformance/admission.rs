//! Joining a network that has a past: after pruning, from a file, as a clone, with rows of one's own. And leaving it.

use super::{ITEM, ITEMS, STOCK, TEA, prune};
use crate::harness::{Net, Run, command, converge, settle};

crate::cases![
    a_node_joins_after_pruning_while_the_others_trade,
    a_first_load_resumes_where_it_broke_off,
    a_joiner_takes_over_an_open_dispute,
    a_snapshot_file_needs_no_hub,
    a_clone_never_sends_the_originals_log,
    a_copys_sale_in_the_same_millisecond_counts,
    existing_rows_merge,
    existing_rows_are_saved_and_replaced,
    a_joiners_ids_move_out_of_the_way,
    a_retired_node_holds_nothing_back_and_stays_out
];

const SALES: &str = "CREATE TABLE customer (id {auto}, name VARCHAR(20));
    CREATE TABLE sale (id {auto}, customer BIGINT, amount INTEGER, FOREIGN KEY (customer) REFERENCES customer (id))";
const BOOKS: &str = "SELECT name, amount FROM customer c, sale WHERE c.id = customer ORDER BY amount";

fn a_node_joins_after_pruning_while_the_others_trade(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    a.sql("UPDATE item SET stock = stock - 1; INSERT INTO item VALUES (3, 'gone', 1, 1)");
    prune(net, &[&a, &b]);
    let c = net.db("c");
    net.install(&c, &[]).expect(4).says("a peer provides the rows of item");
    // The snapshot has a's sale but not b's, and a deletes a row of it before it is loaded.
    [&a, &b].iter().for_each(|node| node.sql("UPDATE item SET stock = stock - 1"));
    a.sync().says("made a snapshot for c");
    assert!(!b.sync().out.contains("snapshot"));
    a.sql("DELETE FROM item WHERE id = 3");
    a.sync();
    c.sql("INSERT INTO item VALUES (4, 'early', 1, 1)");
    c.sync().says("loaded 1 table");
    converge(&[&a, &b, &c], ITEMS, "1,tea,3,7; 2,jam,5,17; 4,early,1,1");
    prune(net, &[&a, &b, &c]);
}

fn a_first_load_resumes_where_it_broke_off(net: &mut Net) {
    let a = net.db("a");
    a.sql("CREATE TABLE photo (id INTEGER PRIMARY KEY, bytes {blob})");
    for id in 0..40_i64 {
        let bytes: Vec<u8> = (0..100_000).map(|_| rand::random()).collect();
        a.connect().query("INSERT INTO photo VALUES (?, ?)", &[id.into(), bytes.into()]).unwrap();
    }
    net.install(&a, &["--all"]).expect(0);
    prune(net, &[&a]);
    let b = net.db("b");
    net.install(&b, &[]).expect(4);
    a.sync();
    let parts = "SELECT COUNT(*) FROM rpl_blob WHERE origin < 0";
    let before = b.number(parts);
    for stored in 1..=2 {
        b.stop_at("download.after_commit", "sync", &[]).kill();
        super::crashes::await_lock(&b);
        assert_eq!(b.number(parts), before + stored);
    }
    converge(&[&b, &a], "SELECT COUNT(*) FROM photo", "40");
    assert_eq!((a.number(parts), b.number(parts), net.hub.number(parts)), (0, 0, 0));
}

fn a_joiner_takes_over_an_open_dispute(net: &mut Net) {
    let [a, b] = net.star(ITEM, "", &[]);
    a.sql("INSERT INTO item VALUES (7, 'of a', 1, 1)");
    b.sql("INSERT INTO item VALUES (7, 'of b', 1, 1)");
    prune(net, &[&a, &b]);
    let c = net.db("c");
    net.install(&c, &[]).expect(4);
    assert_eq!(settle(&[&a, &c, &b]), [3, 3, 3]);
    b.sql("UPDATE item SET price = 2");
    prune(net, &[&a, &b, &c]);
    assert_eq!(c.rows(ITEMS), "7,of a,1,1");
    c.hubcap("conflicts", &["keep", &c.only("held"), "theirs"]).expect(0);
    converge(&[&a, &b, &c], ITEMS, "7,of b,2,1");
    prune(net, &[&a, &b, &c]);
    assert_eq!(a.number("SELECT COUNT(*) FROM rpl_blob WHERE holder = 0"), 0);
}

fn a_snapshot_file_needs_no_hub(net: &mut Net) {
    let [a, b] = net.star(SALES, "INSERT INTO customer (name) VALUES ('first')", &[]);
    prune(net, &[&a, &b]);
    let sell = |amount| format!("INSERT INTO sale (customer, amount) SELECT id, {amount} FROM customer");
    a.sql(&sell(1));
    let (file, c) = (net.path("c.snapshot"), net.db("c"));
    a.hubcap("snapshot", &[&file, "--for", "b"]).expect(1).says("already has a node called b");
    a.hubcap("snapshot", &[&file, "--for", "c"]).expect(0).says("wrote 2 rows");
    net.install(&c, &[]).expect(1).says("already has a node called c");
    c.hubcap("install", &["--node", "d", "--from", &file]).expect(1).says("is for the node c");
    c.hubcap("install", &["--from", &a.archive()[0]]).expect(1).says("it is no snapshot");
    let (backup, nothing) = (net.copy_of(&net.hub, "backup"), net.db_on(net.hub.engine, "nothing"));
    nothing.sql("CREATE TABLE unrelated (n INTEGER)");
    net.hub.restore(&nothing);
    for _ in 0..2 {
        c.hubcap("install", &["--node", "c", "--from", &file]).expect(0);
    }
    net.hub.restore(&backup);
    [(&a, 2), (&b, 3), (&c, 4)].iter().for_each(|(node, amount)| node.sql(&sell(*amount)));
    c.hubcap("sync", &["--offline"]).expect(0);
    a.hubcap("replay", &[&c.archive()[0]]).expect(0);
    converge(&[&a, &b], BOOKS, "first,1; first,2; first,3; first,4");
    converge(&[&a, &b, &c], BOOKS, "first,1; first,2; first,3; first,4");
}

fn a_copys_sale_in_the_same_millisecond_counts(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, STOCK);
    let c = net.copy_of(&a, "c");
    for (node, sold) in [(&a, 1), (&c, 2)] {
        node.sql(&format!("UPDATE item SET stock = stock - {sold} WHERE id = 1"));
        node.sql("UPDATE rpl_log_1 SET logged_at = 1700000000000");
    }
    a.sync();
    c.hubcap("install", &["--node", "c", "--clone"]);
    converge(&[&c, &a], "SELECT stock FROM item WHERE id = 1", "7");
}

fn a_clone_never_sends_the_originals_log(net: &mut Net) {
    let [a, b] = net.star(&format!("{ITEM}; {SALES}"), TEA, STOCK);
    a.sql("UPDATE item SET stock = stock - 1");
    a.hubcap("sync", &["--offline"]).expect(0);
    a.sql("UPDATE item SET stock = stock - 2; INSERT INTO customer (name) VALUES ('shared'); INSERT INTO item VALUES (3, 'brief', 1, 1)");
    let c = net.copy_of(&a, "c");
    c.hubcap("install", &["--node", "c"]).expect(1).says("add --clone");
    c.hubcap("install", &["--node", "b", "--clone"]).expect(1).says("already has a node called b");
    c.hubcap("install", &["--node", "c", "--clone"]).expect(4).says("sends nothing until");
    a.sql("UPDATE item SET stock = stock - 4; DELETE FROM item WHERE id = 3");
    c.sql("UPDATE item SET stock = stock - 8 WHERE id < 3");
    for (node, amount) in [(&a, 1), (&c, 2)] {
        node.sql(&format!("INSERT INTO sale (customer, amount) SELECT id, {amount} FROM customer"));
    }
    converge(&[&c, &a, &b], ITEMS, "1,tea,3,-5; 2,jam,5,5");
    converge(&[&c, &a, &b], BOOKS, "shared,1; shared,2");
    // With nothing unsent, it has nothing to wait for.
    let d = net.copy_of(&b, "d");
    d.hubcap("install", &["--node", "d", "--clone"]).expect(0);
    d.sql("DELETE FROM item WHERE id = 2");
    converge(&[&d, &a, &b, &c], ITEMS, "1,tea,3,-5");
}

const OTHER_ROWS: &str = "INSERT INTO item VALUES (1, 'tea', 4, 10), (9, 'oil', 1, 1)";

fn existing_rows_merge(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, STOCK);
    let [b, c] = [net.db("b"), net.db("c")];
    b.sql(&format!("{ITEM}; {OTHER_ROWS}"));
    net.install(&b, &["--existing", "merge"]).expect(0);
    converge(&[&a, &b], ITEMS, "1,tea,3,10; 2,jam,5,20; 9,oil,1,1");
    assert_eq!(a.rows("SELECT lost_value, kept_value, lost_node FROM rpl_conflicts"), "4,3,b");
    // From a snapshot, the difference shows only once that is here.
    prune(net, &[&a, &b]);
    c.sql(&format!("{ITEM}; INSERT INTO item VALUES (2, 'jam', 6, 20), (8, 'rye', 1, 1)"));
    net.install(&c, &[]).expect(4);
    a.sync();
    c.hubcap("sync", &[]).expect(3).says("key 2 has price = 6 here and 5 there").says("--existing merge");
    assert_eq!(c.number("SELECT COUNT(*) FROM item"), 2);
    c.hubcap("install", &["--existing", "merge"]).expect(0);
    converge(&[&a, &b, &c], ITEMS, "1,tea,3,10; 2,jam,5,20; 8,rye,1,1; 9,oil,1,1");
    assert_eq!(c.rows("SELECT lost_value FROM rpl_conflicts ORDER BY lost_node"), "4; 6");
}

fn existing_rows_are_saved_and_replaced(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, &[]);
    let b = net.db("b");
    b.sql(&format!("{ITEM}; {OTHER_ROWS}"));
    let said = net.install(&b, &["--existing", "replace"]).expect(0).says("saved 2 replaced row(s) in ").out;
    let file = said.split_once("replaced row(s) in ").unwrap().1.lines().next().unwrap();
    Run::of(command(net.dir.path(), &["inspect", file]))
        .expect(0)
        .says("item insert 1 name='tea', price=4")
        .says("item insert 9");
    converge(&[&a, &b], ITEMS, "1,tea,3,10; 2,jam,5,20");
}

fn a_joiners_ids_move_out_of_the_way(net: &mut Net) {
    let rows = |shop: &str, base| {
        format!(
            "INSERT INTO customer VALUES (1, '{shop}1'), (2, '{shop}2'); INSERT INTO sale VALUES (1, 2, {base}1), (2, 1, {base}2)"
        )
    };
    let [a] = net.star(SALES, &rows("a", 1), &[]);
    let b = net.db("b");
    b.sql(&format!("{SALES}; {}", rows("b", 2)));
    net.install(&b, &["--renumber", "custmer"]).expect(1).says("--renumber custmer");
    net.install(&b, &["--renumber", "customer", "sale"]).expect(0).says("renumbered 2 row(s) of customer");
    for (node, amount) in [(&a, 31), (&b, 32)] {
        node.sql(&format!("INSERT INTO sale (customer, amount) VALUES (1, {amount})"));
    }
    converge(&[&a, &b], BOOKS, "a2,11; a1,12; b2,21; b1,22; a1,31; a1,32");
    assert_eq!(a.number("SELECT COUNT(*) FROM rpl_conflicts"), 0);
}

fn a_retired_node_holds_nothing_back_and_stays_out(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, &[]);
    c.sql("DELETE FROM item WHERE id = 2");
    c.sync();
    net.hub.hubcap("retire", &["d"]).expect(1).says("it has a, b, c");
    net.hub.hubcap("retire", &["C"]).expect(0);
    a.sql("UPDATE item SET price = 4 WHERE id = 1");
    prune(net, &[&a, &b]);
    assert_eq!(b.rows(ITEMS), "1,tea,4,10");
    c.hubcap("sync", &[]).expect(1).says("has been retired");
}
