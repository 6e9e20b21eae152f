use super::{ITEM, ITEMS, STOCK, TEA};
use crate::harness::{Db, Net, converge};

crate::cases![
    an_empty_database_gets_tables_and_rows,
    a_copy_joins_without_uploading_however_old,
    different_rows_are_named_and_nothing_changes,
    a_table_without_a_key_is_named,
    a_dry_run_changes_nothing,
    plain_sql_configures_tables_and_fields,
    a_table_can_be_added_later,
    install_can_be_repeated_but_a_name_is_taken_once,
    a_node_can_be_the_hub,
    uninstall_leaves_only_the_data,
];

pub fn own_objects(db: &Db) -> usize {
    let catalogue = db.connect().catalogue().unwrap();
    catalogue.own_tables.len() + catalogue.own_triggers.len()
}

fn an_empty_database_gets_tables_and_rows(net: &mut Net) {
    let schema = "CREATE TABLE customer (id INTEGER PRIMARY KEY, email VARCHAR(40) NOT NULL UNIQUE, tier VARCHAR(9) DEFAULT 'it''s');
        CREATE TABLE bill (id INTEGER PRIMARY KEY, customer_id INTEGER, total NUMERIC(8,2) DEFAULT 1.5 CHECK (total > 0),
          FOREIGN KEY (customer_id) REFERENCES customer (id) ON DELETE CASCADE);
        CREATE INDEX by_total ON bill (total)";
    let [a] =
        net.star(schema, "INSERT INTO customer VALUES (1, 'one', 'gold'); INSERT INTO bill VALUES (1, 1, 9.95)", &[]);
    let b = net.db("b");
    net.install(&b, &[]).expect(0).says("Created").says("bill: its CHECK constraints");
    b.sql("INSERT INTO customer (id, email) VALUES (2, 'two'); INSERT INTO bill (id, customer_id) VALUES (2, 2)");
    assert!(b.try_sql("INSERT INTO customer (id, email) VALUES (3, 'one')").is_err(), "the unique index is there");
    assert!(b.try_sql("INSERT INTO bill VALUES (3, 99, 1)").is_err(), "the foreign key is there");
    assert!(
        b.connect().catalogue().unwrap().table("bill").unwrap().indexes.iter().any(|index| index.name == "by_total")
    );
    converge(
        &[&a, &b],
        "SELECT tier, total FROM bill b, customer c WHERE c.id = customer_id ORDER BY b.id",
        "gold,9.95; it's,1.5",
    );
}

fn a_copy_joins_without_uploading_however_old(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, STOCK);
    let edits = [
        "UPDATE item SET stock = 7 WHERE id = 1; INSERT INTO item VALUES (3, 'oil', 1, 1)",
        "DELETE FROM item WHERE id = 2; UPDATE item SET stock = stock + 1",
    ];
    for edit in edits {
        a.sql(edit);
        a.sync();
    }
    for age in 0..=edits.len() {
        let copy = net.db(&format!("copy{age}"));
        [ITEM, TEA].iter().chain(&edits[..age]).for_each(|sql| copy.sql(sql));
        net.install(&copy, &[]).expect(0);
        assert_eq!(copy.number("SELECT COUNT(*) FROM rpl_sessions"), 0);
        converge(&[&a, &copy], ITEMS, "1,tea,3,8; 3,oil,1,2");
    }
}

fn different_rows_are_named_and_nothing_changes(net: &mut Net) {
    let [_a] = net.star(ITEM, TEA, &[]);
    let b = net.db("b");
    b.sql(&format!("{ITEM}; INSERT INTO item VALUES (1, 'tea', 4, 10), (9, 'oil', 1, 1)"));
    let refused = net.install(&b, &[]).expect(1);
    refused
        .says("key 1 has price = 4 here and 3 there")
        .says("1 row(s) only here: key 9")
        .says("1 row(s) missing here: key 2");
    assert_eq!((own_objects(&b), net.hub.number("SELECT COUNT(*) FROM rpl_hub_nodes")), (0, 1));
    assert_eq!(b.rows(ITEMS), "1,tea,4,10; 9,oil,1,1");
}

fn a_table_without_a_key_is_named(net: &mut Net) {
    let a = net.db("a");
    a.sql(&format!("{ITEM}; CREATE TABLE loose (n INTEGER UNIQUE); CREATE TABLE coded (code INTEGER NOT NULL UNIQUE); CREATE VIEW seen AS SELECT * FROM item"));
    a.hubcap("check", &[]).expect(0).says("no usable key").says("it is a view").says("key: code");
    net.install(&a, &["--table", "item", "loose"])
        .expect(1)
        .says("table loose cannot be replicated: it has no usable key");
    net.install(&a, &["--table", "seen"]).expect(1).says("seen is a view");
    net.install(&a, &["--table", "itme"]).expect(1).says("there is no table itme");
    net.install(&a, &["--all", "--counter", "item.name"]).expect(1).says("item.name cannot be a counter");
    net.install(&a, &[]).expect(1).says("--all");
    assert!(!std::path::Path::new(&net.hub.address).exists());
    assert_eq!(own_objects(&a), 0);
    net.install(&a, &["--all"]).expect(0).says("2 tables: coded, item").says("Left out loose");
}

fn a_dry_run_changes_nothing(net: &mut Net) {
    let a = net.db("a");
    a.sql(ITEM);
    net.install(&a, &["--all", "--dry-run"]).expect(0).says("TRIGGER").says("CREATE TABLE rpl_tables");
    assert!(!std::path::Path::new(&net.hub.address).exists());
    assert_eq!((own_objects(&a), own_objects(&net.hub)), (0, 0));
}

fn plain_sql_configures_tables_and_fields(net: &mut Net) {
    let [a, b] = [net.db("a"), net.db("b")];
    let merge = a.connect().types().get("merge");
    a.sql(&format!(
        "{ITEM}; {TEA};
         CREATE TABLE rpl_tables (table_name VARCHAR(60), rpl_allfields INTEGER);
         CREATE TABLE rpl_fields (table_name VARCHAR(60), field_name VARCHAR(60), {merge} VARCHAR(20));
         INSERT INTO rpl_tables VALUES ('ITEM ', 0); INSERT INTO rpl_fields VALUES ('Item', ' Stock', 'Counter ')"
    ));
    net.install(&a, &[]).expect(0);
    b.sql(ITEM);
    net.install(&b, &[]).expect(0);
    for node in [&a, &b] {
        // What was logged under the old triggers still travels.
        node.sql("UPDATE item SET stock = stock + 1; INSERT INTO rpl_fields VALUES ('item', 'name', 'latest')");
        node.hubcap("install", &[]).expect(0);
    }
    a.sql("UPDATE item SET name = 'both', price = 0");
    converge(&[&a, &b], "SELECT id, name, stock FROM item ORDER BY id", "1,both,12; 2,both,22");
    assert_eq!(b.rows("SELECT DISTINCT price FROM item"), "NULL");
    a.sql(&format!("UPDATE rpl_fields SET {merge} = 'newest'"));
    a.hubcap("install", &[]).expect(1).says("set it to 'latest' or 'counter'");
}

fn a_table_can_be_added_later(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.sql("CREATE TABLE tax (id INTEGER PRIMARY KEY, rate INTEGER); INSERT INTO tax VALUES (1, 20); INSERT INTO rpl_tables (table_name) VALUES ('tax')");
    a.hubcap("install", &[]).expect(0);
    a.sql("UPDATE tax SET rate = 21");
    converge(&[&a, &b], "SELECT COUNT(*) FROM item", "2");
    b.hubcap("install", &["--table", "tax"]).expect(0);
    converge(&[&a, &b], "SELECT * FROM tax", "1,21");
    b.sql("UPDATE tax SET rate = 22");
    b.hubcap("install", &["--exclude", "tax"]).expect(0).says("No longer replicated: tax");
    b.sql("UPDATE tax SET rate = 23");
    converge(&[&b, &a], "SELECT COUNT(*) FROM item", "2");
    assert_eq!(a.rows("SELECT * FROM tax"), "1,22");
}

fn install_can_be_repeated_but_a_name_is_taken_once(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    a.sql("UPDATE item SET stock = 0 WHERE id = 1");
    net.install(&a, &["--all", "--counter", "item.stock"]).expect(0);
    a.hubcap("install", &["--node", "other"]).expect(1).says("this database is node a");
    let twin = net.db("twin");
    twin.hubcap("install", &["--hub", &net.hub.address, "--node", "A"]).expect(1).says("already has a node called A");
    converge(&[&a, &b], ITEMS, "1,tea,3,0; 2,jam,5,20");
    assert_eq!(a.archive().len(), 2);
}

fn a_node_can_be_the_hub(net: &mut Net) {
    net.hub.sql(&format!("{ITEM}; {TEA}"));
    net.install(&net.hub, &["--all"]).expect(0);
    let [a, b] = [net.db("a"), net.db("b")];
    for node in [&a, &b] {
        net.install(node, &[]).expect(0);
    }
    a.sql("UPDATE item SET price = 4 WHERE id = 1");
    net.hub.sql("DELETE FROM item WHERE id = 2");
    converge(&[&a, &net.hub, &b], ITEMS, "1,tea,4,10");
    net.hub.hubcap("uninstall", &[]).expect(0).says("the hub's tables stay");
    b.sql("UPDATE item SET price = 5");
    converge(&[&a, &b], ITEMS, "1,tea,5,10");
    net.hub.hubcap("uninstall", &["--force"]).expect(0);
    assert_eq!(own_objects(&net.hub), 0);
}

fn uninstall_leaves_only_the_data(net: &mut Net) {
    let [a, b] = net.star(&format!("{ITEM}; CREATE TABLE rpl_mine (n INTEGER)"), TEA, &[]);
    b.sql("UPDATE item SET price = 4 WHERE id = 1");
    b.hubcap("uninstall", &[]).expect(0);
    assert_eq!((own_objects(&b), b.number("SELECT COUNT(*) FROM rpl_mine")), (0, 0));
    b.hubcap("sync", &[]).expect(1).says("it is not a node");
    b.hubcap("uninstall", &[]).expect(0);
    converge(&[&a], ITEMS, "1,tea,4,10; 2,jam,5,20");
    net.install(&b, &[]).expect(0);
    b.sql("DELETE FROM item WHERE id = 2");
    converge(&[&a, &b], ITEMS, "1,tea,4,10");
}
