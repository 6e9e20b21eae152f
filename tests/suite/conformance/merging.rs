use super::{ITEM, ITEMS, STOCK, TEA};
use crate::harness::{Net, converge, settle};

crate::cases![
    inserts_updates_and_deletes_travel,
    columns_merge_one_by_one,
    the_later_edit_wins_and_the_loser_is_recorded,
    edits_with_equal_times_do_not_swap,
    an_edit_beats_what_it_has_seen_whatever_the_clocks,
    counters_add_up,
    an_update_never_revives_a_row,
    the_later_of_delete_and_replace_decides,
    changes_that_cancel_make_no_session,
    a_changed_key_keeps_local_columns,
    shifted_and_swapped_keys_keep_local_columns,
    an_edit_during_a_sync_wins,
    a_delete_or_insert_during_a_sync_wins,
    equal_inserts_are_one_row,
    different_rows_with_one_key_are_held,
    natural_keys_merge_like_updates,
    only_listed_fields_travel,
    awkward_names_and_composite_keys,
];

fn inserts_updates_and_deletes_travel(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, &[]);
    a.sql("INSERT INTO item VALUES (3, 'oil', 7, NULL)");
    b.sql("UPDATE item SET name = 'Tea' WHERE id = 1");
    c.sql("DELETE FROM item WHERE id = 2");
    converge(&[&a, &b, &c], ITEMS, "1,Tea,3,10; 3,oil,7,NULL");
    assert_eq!(a.hubcap("sync", &["--quiet"]).expect(0).out, "");
}

fn columns_merge_one_by_one(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.sql("UPDATE item SET name = 'green tea', price = price WHERE id = 1");
    b.sql("UPDATE item SET price = 4 WHERE id = 1");
    converge(&[&a, &b], ITEMS, "1,green tea,4,10; 2,jam,5,20");
    assert_eq!(a.number("SELECT COUNT(*) FROM rpl_conflicts"), 0);
}

fn the_later_edit_wins_and_the_loser_is_recorded(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, &[]);
    a.sql("UPDATE item SET price = 8 WHERE id = 1");
    a.skew(60_000);
    b.sql("UPDATE item SET price = 9 WHERE id = 1");
    converge(&[&a, &b, &c], "SELECT price FROM item WHERE id = 1", "8");
    for node in [&a, &b, &c] {
        let recorded =
            node.rows("SELECT table_name, row_key, field_name, lost_value, kept_value, lost_node FROM rpl_conflicts");
        assert_eq!(recorded, "item,1,price,9,8,b");
    }
}

fn edits_with_equal_times_do_not_swap(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    for (node, price) in [(&a, 8), (&b, 9)] {
        node.sql(&format!(
            "UPDATE item SET price = {price} WHERE id = 1; UPDATE rpl_log_1 SET logged_at = 4000000000000"
        ));
    }
    settle(&[&a, &b]);
    assert_eq!(a.rows(ITEMS), b.rows(ITEMS));
}

fn an_edit_beats_what_it_has_seen_whatever_the_clocks(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, &[]);
    a.sql("UPDATE item SET price = 8 WHERE id = 1");
    a.skew(10 * 365 * 86_400_000);
    settle(&[&a, &b]);
    b.sql("UPDATE item SET price = 9 WHERE id = 1; UPDATE item SET price = 6 WHERE id = 2");
    b.skew(-60_000);
    // The clock that was years ahead has spoiled no other row.
    c.sql("UPDATE item SET price = 7 WHERE id = 2");
    converge(&[&b, &c, &a], "SELECT price FROM item ORDER BY id", "9; 7");
}

fn counters_add_up(net: &mut Net) {
    let schema = "CREATE TABLE account (id INTEGER PRIMARY KEY, visits INTEGER, balance NUMERIC(10,2))";
    let flags = ["--counter", "account.visits", "--counter", "account.balance"];
    let [a, b, c] = net.star(schema, "INSERT INTO account VALUES (1, NULL, 0.10)", &flags);
    a.sql("UPDATE account SET visits = 1, balance = balance + 0.20");
    b.sql("UPDATE account SET visits = 2, balance = balance + 0.70; UPDATE account SET visits = visits + 2");
    c.sql("UPDATE account SET balance = balance - 0.35");
    converge(&[&a, &b, &c], "SELECT * FROM account", "1,5,0.65");
    a.sql("UPDATE account SET visits = NULL");
    converge(&[&a, &b, &c], "SELECT * FROM account", "1,NULL,0.65");
}

fn an_update_never_revives_a_row(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.sql("DELETE FROM item WHERE id = 1");
    b.sql("UPDATE item SET price = 9 WHERE id = 1");
    b.skew(60_000);
    converge(&[&a, &b], ITEMS, "2,jam,5,20");
    assert_eq!(a.only("conflicts"), b.only("conflicts"));
    b.hubcap("conflicts", &["restore", &b.only("conflicts")]).expect(0);
    converge(&[&a, &b], ITEMS, "1,tea,9,10; 2,jam,5,20");
}

fn the_later_of_delete_and_replace_decides(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.sql("DELETE FROM item WHERE id = 1");
    b.sql("DELETE FROM item; INSERT INTO item VALUES (1, 'new tea', 1, 1), (2, 'new jam', 2, 2)");
    a.skew(-120_000);
    a.sql("DELETE FROM item WHERE id = 2");
    a.skew(120_000);
    b.skew(60_000);
    converge(&[&a, &b], ITEMS, "1,new tea,1,1");
    assert_eq!(b.rows("SELECT row_key, kind FROM rpl_conflicts ORDER BY kind"), "1,delete undone; 2,row deleted");
}

fn changes_that_cancel_make_no_session(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, &[]);
    a.sql("INSERT INTO item VALUES (3, 'oil', 7, 1); UPDATE item SET price = 8 WHERE id = 3; DELETE FROM item WHERE id = 3");
    a.sql("UPDATE item SET price = price");
    a.sync().says("nothing to do");
    assert_eq!((a.archive().len(), a.number("SELECT COUNT(*) FROM rpl_log_1")), (1, 0));
}

fn a_changed_key_keeps_local_columns(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &["--fields", "item=name,price"]);
    b.sql("UPDATE item SET stock = 77 WHERE id = 1");
    a.sql("UPDATE item SET id = 5 WHERE id = 1; UPDATE item SET id = 6, price = 4 WHERE id = 5");
    settle(&[&a, &b]);
    assert_eq!(b.rows(ITEMS), "2,jam,5,NULL; 6,tea,4,77");
}

fn shifted_and_swapped_keys_keep_local_columns(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &["--fields", "item=name"]);
    b.sql("UPDATE item SET stock = id * 100");
    a.sql("UPDATE item SET id = 3 WHERE id = 2; UPDATE item SET id = 2 WHERE id = 1");
    settle(&[&a, &b]);
    assert_eq!(b.rows("SELECT id, name, stock FROM item ORDER BY id"), "2,tea,100; 3,jam,200");
    a.sql(
        "UPDATE item SET id = 9 WHERE id = 2; UPDATE item SET id = 2 WHERE id = 3; UPDATE item SET id = 3 WHERE id = 9",
    );
    settle(&[&a, &b]);
    assert_eq!(b.rows("SELECT id, name, stock FROM item ORDER BY id"), "2,jam,200; 3,tea,100");
}

fn an_edit_during_a_sync_wins(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    a.sql("UPDATE item SET name = 'from a', price = 8, stock = stock - 3 WHERE id = 1");
    a.skew(60_000);
    a.sync();
    let sync = b.stop_at("apply.before_begin", "sync", &[]);
    b.sql("UPDATE item SET price = 9, stock = stock - 4 WHERE id = 1");
    sync.resume().expect(0);
    assert_eq!(b.rows(ITEMS), "1,from a,9,3; 2,jam,5,20");
    converge(&[&a, &b], ITEMS, "1,from a,9,3; 2,jam,5,20");
    assert_eq!(a.rows("SELECT lost_value, lost_node FROM rpl_conflicts"), "8,a", "the author learns of its loss");
}

fn a_delete_or_insert_during_a_sync_wins(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.sql("UPDATE item SET price = 8 WHERE id = 1; DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (3, 'oil', 1, 1)");
    a.sync();
    let sync = b.stop_at("apply.before_begin", "sync", &[]);
    b.sql("DELETE FROM item; INSERT INTO item VALUES (2, 'new jam', 6, 6), (3, 'oil', 1, 1)");
    sync.resume().expect(0);
    converge(&[&a, &b], ITEMS, "2,new jam,6,6; 3,oil,1,1");
}

fn equal_inserts_are_one_row(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, "", STOCK);
    a.sql(TEA);
    a.hubcap("sync", &["--offline"]).expect(0);
    a.sql("UPDATE item SET price = 4 WHERE id = 1");
    b.sql(TEA);
    b.skew(60_000);
    converge(&[&a, &b, &c], ITEMS, "1,tea,4,10; 2,jam,5,20");
    let recorded = a.rows("SELECT field_name, lost_value FROM rpl_conflicts ORDER BY CAST(row_key AS CHAR(9))");
    assert_eq!(recorded, "stock,10; stock,20", "a counter's second start may have been meant to add up");
}

fn different_rows_with_one_key_are_held(net: &mut Net) {
    let [a, b] = net.star(ITEM, "", &[]);
    a.sql("INSERT INTO item VALUES (7, 'tea', 3, 10), (8, 'salt', 1, 1)");
    b.sql("INSERT INTO item VALUES (7, 'jam', 5, 20)");
    assert_eq!(settle(&[&a, &b]), [3, 3]);
    a.sql("UPDATE item SET price = 4 WHERE id = 7");
    assert_eq!(settle(&[&a, &b]), [3, 3]);
    assert_eq!((a.rows(ITEMS), b.rows(ITEMS)), ("7,tea,4,10; 8,salt,1,1".into(), "7,jam,5,20; 8,salt,1,1".into()));
    b.sql("UPDATE item SET id = 9 WHERE id = 7");
    converge(&[&a, &b], ITEMS, "7,tea,4,10; 8,salt,1,1; 9,jam,5,20");
}

fn natural_keys_merge_like_updates(net: &mut Net) {
    let [a, b] = net.star(ITEM, "", &["--natural-keys", "item"]);
    a.sql("INSERT INTO item VALUES (7, 'tea', 3, 10)");
    b.sql("INSERT INTO item VALUES (7, 'jam', 3, 10)");
    b.skew(60_000);
    converge(&[&a, &b], ITEMS, "7,jam,3,10");
    assert_eq!(a.rows("SELECT field_name, lost_value FROM rpl_conflicts"), "name,'tea'");
}

fn only_listed_fields_travel(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &["--fields", "item=name"]);
    a.sql("UPDATE item SET price = 4");
    a.sync().says("nothing to do");
    b.sql("UPDATE item SET name = 'green tea', price = 9 WHERE id = 1");
    settle(&[&a, &b]);
    assert_eq!(
        (a.rows(ITEMS), b.rows(ITEMS)),
        ("1,green tea,4,10; 2,jam,4,20".into(), "1,green tea,9,NULL; 2,jam,NULL,NULL".into())
    );
}

fn awkward_names_and_composite_keys(net: &mut Net) {
    let table = r#""order ""x"" {y}? it's""#;
    let a = net.db("a");
    a.sql(&format!(
        r#"CREATE TABLE {table} ("select" VARCHAR(9) NOT NULL, "номер" INTEGER NOT NULL, "a `b`; --" VARCHAR(40), "数 $1" INTEGER,
             PRIMARY KEY ("select", "номер"));
           INSERT INTO {table} VALUES ('it''s', 1, 'x', 1), ('ж', 2, 'y', 2), ('', 3, 'z', 3)"#
    ));
    net.install(&a, &["--all", "--counter", r#"order "x" {y}? it's.数 $1"#]).expect(0);
    let b = net.db("b");
    net.install(&b, &[]).expect(0);
    a.sql(&format!(r#"UPDATE {table} SET "数 $1" = "数 $1" + 1; DELETE FROM {table} WHERE "номер" = 3"#));
    b.sql(&format!(r#"UPDATE {table} SET "a `b`; --" = '''); DROP TABLE x; --', "数 $1" = 11 WHERE "номер" = 1"#));
    converge(&[&a, &b], &format!("SELECT * FROM {table} ORDER BY 2"), "it's,1,'); DROP TABLE x; --,12; ж,2,y,3");
    b.hubcap("uninstall", &[]).expect(0);
}
