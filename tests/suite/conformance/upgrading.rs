//! The application's changes to its tables, weeks apart at each node.

use hubcap_model::Dialect;

use super::{ITEM, ITEMS, STOCK, TEA, prune};
use crate::harness::{Db, Net, converge, settle};

crate::cases![
    lost_triggers_come_back_with_what_they_missed,
    nodes_that_all_lost_their_triggers_delete_nothing,
    a_new_column_arrives_when_a_shop_gets_it,
    a_dropped_column_fails_no_write_and_loses_nothing,
    a_renamed_column_goes_on_travelling,
    a_retyped_or_rebuilt_table_loses_nothing,
    a_name_passes_to_a_new_column,
];

/// Firebird's connections keep the triggers that they have used.
fn alter(node: &Db, sql: &str) {
    node.disconnect();
    node.sql(sql);
    node.disconnect();
}

fn lose_triggers(node: &Db) {
    node.disconnect();
    let mut db = node.connect();
    let catalogue = db.catalogue().unwrap();
    let statements = db.replace_triggers(&catalogue.own_triggers.iter().collect::<Vec<_>>(), &[], &[], &catalogue);
    statements.iter().for_each(|sql| db.run(sql).unwrap());
}

fn lost_triggers_come_back_with_what_they_missed(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    lose_triggers(&a);
    alter(
        &a,
        "UPDATE item SET price = 8, stock = stock - 2 WHERE id = 1; DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (3, 'oil', 1, 1)",
    );
    b.sql("UPDATE item SET name = 'chai', stock = stock - 1 WHERE id = 1");
    a.hubcap("status", &[]).expect(3).says("has lost triggers");
    a.hubcap("sync", &["--offline"]).expect(3).says("table item is unverified");
    converge(&[&a, &b], ITEMS, "1,chai,8,7; 3,oil,1,1");
    assert_eq!(a.number("SELECT COUNT(*) FROM rpl_conflicts WHERE settled = 0"), 0);
}

fn nodes_that_all_lost_their_triggers_delete_nothing(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    for (node, id) in [(&a, 3), (&b, 4)] {
        lose_triggers(node);
        alter(
            node,
            &format!("INSERT INTO item VALUES ({id}, 'new', 1, 1); UPDATE item SET price = {id}0 WHERE id = 1"),
        );
    }
    assert_eq!(settle(&[&a, &b]), [0, 0]);
    assert_eq!((a.rows(ITEMS), a.number("SELECT COUNT(*) FROM item")), (b.rows(ITEMS), 4));
    let (kept, lost) = (a.rows("SELECT price FROM item WHERE id = 1"), a.rows("SELECT lost_value FROM rpl_conflicts"));
    assert!(lost.contains(if kept == "30" { "40" } else { "30" }), "{kept} and {lost}");
}

fn a_new_column_arrives_when_a_shop_gets_it(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, STOCK);
    alter(&a, "ALTER TABLE item ADD colour VARCHAR(9); UPDATE item SET colour = 'green' WHERE id = 1");
    a.sync().says("item.colour travels from now on");
    a.sql("INSERT INTO item VALUES (3, 'oil', 1, 1, 'gold')");
    b.sql("INSERT INTO item VALUES (4, 'rye', 1, 1)");
    converge(&[&a, &b, &c], "SELECT COUNT(*) FROM item", "4");
    prune(net, &[&a, &b, &c]);
    // This shop's upgrade fills the column too.
    alter(&b, "ALTER TABLE item ADD colour VARCHAR(9); UPDATE item SET colour = 'brown' WHERE id IN (1, 4)");
    b.hubcap("sync", &[]).expect(3).says("lacks the network's values of colour");
    let colours = "SELECT id, colour FROM item ORDER BY id";
    converge(&[&a, &b], colours, "1,green; 2,NULL; 3,gold; 4,brown");
    assert_eq!(a.rows("SELECT lost_value FROM rpl_conflicts"), "'brown'");
    c.hubcap("install", &["--add-columns", "--dry-run"]).expect(0).says("ALTER TABLE");
    c.hubcap("install", &["--add-columns"]).expect(3).says("Added the column item.colour");
    converge(&[&a, &b, &c], colours, "1,green; 2,NULL; 3,gold; 4,brown");
}

fn a_dropped_column_fails_no_write_and_loses_nothing(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    a.sql("UPDATE item SET stock = stock - 1");
    let is_refused = matches!(a.engine.dialect, Dialect::Sqlite | Dialect::Firebird);
    if is_refused {
        assert!(a.try_sql("ALTER TABLE item DROP price").is_err());
        a.disconnect();
        // Nobody ends it, so a sync does once its time is up.
        a.hubcap("upgrade", &["begin"]).expect(0);
        a.hubcap("sync", &[]).expect(4).says("is being upgraded");
        a.hubcap("upgrade", &["begin", "--for", "0s"]).expect(0);
    }
    a.sql("ALTER TABLE item DROP price; UPDATE item SET name = 'chai', stock = stock - 1 WHERE id = 1; INSERT INTO item VALUES (3, 'oil', 1)");
    a.disconnect();
    b.sql("UPDATE item SET price = 9, stock = stock - 1");
    converge(&[&a, &b], "SELECT id, name, stock FROM item ORDER BY id", "1,chai,7; 2,jam,18; 3,oil,1");
    assert_eq!(b.rows("SELECT price FROM item ORDER BY id"), "9; 9; NULL");
    a.hubcap("install", &[]).expect(0);
    alter(&a, "ALTER TABLE item ADD price INTEGER DEFAULT 1 NOT NULL");
    converge(&[&a, &b], "SELECT price FROM item ORDER BY id", "9; 9; 1");
}

fn a_renamed_column_goes_on_travelling(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    let rename = |node: &Db, flags: &[&str]| {
        let is_told =
            node.engine.dialect == Dialect::Firebird || (node.engine.dialect == Dialect::Mysql && !flags.is_empty());
        node.disconnect();
        is_told.then(|| node.hubcap("upgrade", &["begin"]).expect(0));
        let words = if node.engine.dialect == Dialect::Firebird { "ALTER" } else { "RENAME COLUMN" };
        alter(node, &format!("ALTER TABLE item {words} stock TO on_hand; UPDATE item SET on_hand = on_hand - 1"));
        is_told.then(|| node.hubcap("upgrade", &[&["end"], flags].concat()).expect(0));
    };
    rename(&a, &["--renamed", "item.stock=on_hand"]);
    b.sql("UPDATE item SET stock = stock - 2");
    converge(&[&a, &b], ITEMS, "1,tea,3,7; 2,jam,5,17");
    // Later nodes learn it from the first.
    rename(&b, &[]);
    let c = net.db("c");
    net.install(&c, &[]).expect(0);
    c.sql("UPDATE item SET on_hand = on_hand - 4");
    converge(&[&a, &b, &c], ITEMS, "1,tea,3,2; 2,jam,5,12");
    a.hubcap("install", &[]).expect(0);
}

fn a_retyped_or_rebuilt_table_loses_nothing(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    a.sql("UPDATE item SET stock = stock - 1");
    // The connection has used the triggers, and goes on.
    a.sql(match a.engine.dialect {
        Dialect::Sqlite => {
            "CREATE TABLE new_item (id INTEGER PRIMARY KEY, name TEXT, price NUMERIC(12,2), stock INTEGER);
            INSERT INTO new_item SELECT * FROM item; DROP TABLE item; ALTER TABLE new_item RENAME TO item"
        }
        Dialect::Postgres => "ALTER TABLE item ALTER id TYPE BIGINT, ALTER price TYPE NUMERIC(12,2)",
        Dialect::Firebird => "ALTER TABLE item ALTER price TYPE NUMERIC(12,2)",
        _ => "ALTER TABLE item MODIFY id BIGINT, MODIFY price NUMERIC(12,2)",
    });
    a.sql("UPDATE item SET price = 8, stock = stock - 1 WHERE id = 1; INSERT INTO item VALUES (3, 'oil', 1, 1); DELETE FROM item WHERE id = 2");
    b.sql("UPDATE item SET stock = stock - 1 WHERE id = 1");
    converge(&[&a, &b], ITEMS, "1,tea,8,7; 3,oil,1,1");
    a.sql("UPDATE item SET stock = 0 WHERE id = 3");
    a.sync().says("packed 1 session");
}

fn a_name_passes_to_a_new_column(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    let upgrade = |node: &Db| {
        let is_told = matches!(node.engine.dialect, Dialect::Firebird | Dialect::Mysql);
        node.disconnect();
        is_told.then(|| node.hubcap("upgrade", &["begin"]).expect(0));
        let words = if node.engine.dialect == Dialect::Firebird { "ALTER" } else { "RENAME COLUMN" };
        alter(node, &format!("ALTER TABLE item {words} price TO cost; ALTER TABLE item ADD price INTEGER"));
        is_told.then(|| node.hubcap("upgrade", &["end", "--renamed", "item.price=cost"]).expect(0));
    };
    upgrade(&a);
    settle(&[&a, &b]);
    a.sql("UPDATE item SET cost = 4, price = 40 WHERE id = 1");
    b.sql("UPDATE item SET price = 6 WHERE id = 2");
    assert_eq!((settle(&[&a, &b]), b.rows(ITEMS)), (vec![0, 0], "1,tea,4,10; 2,jam,6,20".into()));
    upgrade(&b);
    let c = net.db("c");
    net.install(&c, &[]).expect(0);
    converge(&[&a, &b, &c], ITEMS, "1,tea,4,10,40; 2,jam,6,20,NULL");
}
