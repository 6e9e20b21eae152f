//! Adding, removing, pausing and resuming tables.

use super::{ITEM, ITEMS, STOCK, TEA, prune};
use crate::harness::{Net, converge, settle};

crate::cases![
    an_added_table_reaches_all_but_a_private_one,
    a_resumed_table_publishes_what_differs,
    a_pause_ends_by_itself_or_stays_local,
    nodes_that_pause_together_add_up_their_counters,
    a_held_row_keeps_its_table_unverified,
];

const TAX: &str = "CREATE TABLE tax (id INTEGER PRIMARY KEY, rate INTEGER)";

fn an_added_table_reaches_all_but_a_private_one(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, &[]);
    a.sql(&format!("{TAX}; INSERT INTO tax VALUES (1, 20)"));
    c.sql(&format!("{TAX}; INSERT INTO tax VALUES (2, 7)"));
    a.hubcap("tables", &["add", "tax"]).expect(0);
    b.sync().says("created tax");
    c.sync().says("stays private");
    b.sql("UPDATE tax SET rate = 21");
    prune(net, &[&a, &b, &c]);
    assert_eq!([&a, &c].map(|node| node.rows("SELECT * FROM tax")), ["1,21", "2,7"]);
    c.hubcap("status", &[]).expect(0).says("tables DB add tax");
    c.hubcap("tables", &["add", "tax", "--existing", "merge"]).expect(4);
    c.sql("DELETE FROM item WHERE id = 2");
    converge(&[&a, &b, &c], "SELECT tax.*, name FROM tax, item ORDER BY 1", "1,21,tea; 2,7,tea");
    b.hubcap("tables", &["remove", "tax"]).expect(0);
    b.sql("DELETE FROM tax");
    settle(&[&a, &b, &c]);
    assert_eq!((a.number("SELECT COUNT(*) FROM tax"), b.hubcap("tables", &[]).out.trim()), (2, "item  live"));
}

fn a_resumed_table_publishes_what_differs(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, STOCK);
    a.hubcap("tables", &["pause", "itme"]).expect(1).says("does not replicate a table itme");
    a.hubcap("tables", &["pause", "item"]).expect(0);
    a.sql("UPDATE item SET price = price * 2, stock = stock + 100; DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (3, 'oil', 1, 1)");
    b.sql("UPDATE item SET name = 'chai', stock = stock - 1 WHERE id = 1");
    settle(&[&a, &b, &c]);
    assert_eq!([&a, &b].map(|node| node.rows(ITEMS)), ["1,chai,6,109; 3,oil,1,1", "1,chai,3,9; 2,jam,5,20"]);
    a.hubcap("status", &[]).expect(0).says("table item is paused until");
    a.hubcap("tables", &["resume", "item"]).expect(0);
    a.hubcap("sync", &[]).expect(3).says("table item is unverified");
    b.sync().says("answered a");
    // Sales go on between the question, the answer and the verdict.
    for node in [&c, &a] {
        node.sql("UPDATE item SET stock = stock - 1 WHERE id = 1");
        node.sync();
    }
    converge(&[&a, &b, &c], ITEMS, "1,chai,6,107; 3,oil,1,1");
    assert_eq!(a.rows("SELECT row_key, settled FROM rpl_conflicts"), "2,1");
}

fn a_pause_ends_by_itself_or_stays_local(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.hubcap("tables", &["pause", "item", "--for", "0s"]).expect(0);
    a.sql("UPDATE item SET price = 8 WHERE id = 1");
    a.disconnect();
    converge(&[&a, &b], ITEMS, "1,tea,8,10; 2,jam,5,20");
    a.hubcap("tables", &["pause", "item", "--forever"]).expect(0);
    a.sql("DELETE FROM item WHERE id = 1");
    a.hubcap("tables", &["resume", "item", "--keep-local"]).expect(0);
    a.sql("UPDATE item SET price = 9");
    assert_eq!((settle(&[&a, &b]), b.rows(ITEMS)), (vec![0, 0], "1,tea,8,10; 2,jam,9,20".into()));
}

fn nodes_that_pause_together_add_up_their_counters(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    for node in [&a, &b] {
        node.hubcap("tables", &["pause", "item"]).expect(0);
        node.sql("UPDATE item SET stock = stock + 10");
        node.hubcap("tables", &["resume", "item"]).expect(0);
        node.sql("UPDATE item SET stock = stock - 1");
        node.disconnect();
    }
    converge(&[&a, &b], ITEMS, "1,tea,3,28; 2,jam,5,38");
}

fn a_held_row_keeps_its_table_unverified(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    a.sql("CREATE UNIQUE INDEX by_price ON item (price)");
    settle(&[&a, &b]);
    a.hubcap("tables", &["pause", "item"]).expect(0);
    a.sql("UPDATE item SET stock = stock + 10 WHERE id = 1");
    b.sql("UPDATE item SET price = 5 WHERE id = 1");
    a.hubcap("tables", &["resume", "item"]).expect(0);
    assert_eq!(settle(&[&b, &a]), [0, 3]);
    a.hubcap("sync", &[]).says("is unverified");
    b.sql("UPDATE item SET price = 6 WHERE id = 1");
    converge(&[&a, &b], ITEMS, "1,tea,6,20; 2,jam,5,20");
}
