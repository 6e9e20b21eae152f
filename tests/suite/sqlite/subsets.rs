//! Directions and row filters.

use itertools::Itertools;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::conformance::prune;
use crate::harness::{Db, Net, converge, settle};

crate::cases![
    prices_go_down_and_sales_go_up,
    a_node_skips_the_blobs_that_it_has_no_use_for,
    a_restored_shop_gets_back_what_it_only_sends,
    a_row_that_changes_while_it_is_fetched_arrives_as_it_is,
    a_filter_can_be_changed_and_dropped,
    a_row_leaves_only_if_another_node_keeps_it,
    a_shop_never_takes_away_the_rows_that_it_lacks,
    another_shops_row_with_the_same_key_is_not_ours,
    filters_follow_a_cycle_of_tables,
    filters_as_people_mistype_them,
    simulated_filtered_shops_have_exactly_their_rows,
    a_table_that_loses_its_filter_takes_no_rows_from_others,
    a_bulk_job_at_the_office_reaches_filtered_shops,
    a_filtered_founder_hands_over_all_its_rows,
    no_row_leaves_with_what_only_this_node_has,
    a_pause_where_a_table_only_sends_undoes_nothing,
    a_change_of_filter_follows_a_key_that_has_moved,
];

const SCHEMA: &str = "CREATE TABLE product (id INTEGER PRIMARY KEY, price INT);
    CREATE TABLE sale (id INTEGER PRIMARY KEY, shop INT, total INT);
    CREATE TABLE line (id INTEGER PRIMARY KEY, sale INT REFERENCES sale ON DELETE CASCADE, product INT REFERENCES product, amount INT)";
const ROWS: &str = "INSERT INTO product VALUES (1, 3); INSERT INTO sale VALUES (1, 1, 0), (2, 2, 0); INSERT INTO line VALUES (1, 1, 1, 5), (2, 2, 1, 6)";
const SALES: &str =
    "SELECT sale.id, shop, total, amount FROM sale LEFT JOIN line ON line.sale = sale.id ORDER BY 1, line.id";
const UP: &[&str] = &["--direction", "product=receive", "--direction", "sale=send", "--direction", "line=SEND"];

fn join(net: &mut Net, name: &str, flags: &[&str]) -> Db {
    let db = net.db(name);
    net.install(&db, flags).expect(0);
    db
}

fn prices_go_down_and_sales_go_up(net: &mut Net) {
    let [office] = net.star(
        SCHEMA,
        ROWS,
        &["--direction", "product=send", "--direction", "sale=receive", "--direction", "line=receive"],
    );
    let (b, c) = (join(net, "b", UP), net.db("c"));
    c.sql(&format!("{SCHEMA}; INSERT INTO sale VALUES (1, 1, 0), (7, 3, 9)"));
    net.install(&c, UP).expect(0);
    b.sql("INSERT INTO sale VALUES (8, 2, 1); UPDATE product SET price = 99");
    office.sql("INSERT INTO product VALUES (2, 4)");
    prune(net, &[&office, &b, &c]);
    let seen = |node: &Db| [node.rows("SELECT id FROM sale"), node.rows("SELECT price FROM product")];
    assert_eq!([&office, &b, &c].map(seen), [["1; 2; 7; 8", "3; 4"], ["8", "99; 4"], ["1; 7", "3; 4"]]);
    b.hubcap("status", &[]).expect(0).says("what was changed in it here stays here");

    // Neither a shop's share nor its own prices may pass for the network's.
    let d = net.db("d");
    net.install(&d, &[]).expect(4);
    settle(&[&b, &d, &office]);
    assert_eq!(seen(&d), seen(&office));
    b.hubcap("install", &["--existing", "replace", "--direction", "sale=both"]).expect(4);
    settle(&[&b, &office, &c, &d]);
    assert_eq!(seen(&b), seen(&office));
}

fn a_node_skips_the_blobs_that_it_has_no_use_for(net: &mut Net) {
    let [a] = net.star(SCHEMA, ROWS, &[]);
    let (b, c) = (join(net, "b", UP), join(net, "c", &["--table", "product"]));
    a.sql("INSERT INTO sale VALUES (3, 1, randomblob(200000)); UPDATE product SET price = 4");
    converge(&[&a, &b, &c], "SELECT price FROM product", "4");
    let largest = [&a, &b, &c].map(|node| node.number("SELECT MAX(length(data)) FROM rpl_blob") > 200_000);
    assert_eq!(largest, [true, false, false]);
    b.hubcap("history", &[]).expect(0).says("price=4");
    c.hubcap("tables", &["add", "sale"]).expect(0);
    assert_eq!(c.rows("SELECT id FROM sale"), "1; 2; 3");
}

fn a_restored_shop_gets_back_what_it_only_sends(net: &mut Net) {
    let ([a], b) = (net.star(SCHEMA, ROWS, &[]), join(net, "b", UP));
    let backup = net.copy_of(&b, "backup");
    b.sql("INSERT INTO sale VALUES (8, 2, 1)");
    b.sync();
    b.restore(&backup);
    b.sql("INSERT INTO sale VALUES (9, 2, 1)");
    settle(&[&b, &a]);
    assert_eq!([&a, &b].map(|node| node.rows("SELECT id FROM sale")), ["1; 2; 8; 9", "8; 9"]);
}

fn a_row_that_changes_while_it_is_fetched_arrives_as_it_is(net: &mut Net) {
    let [a, b] = net.star(SCHEMA, ROWS, &["--counter", "sale.total"]);
    let shop = join(net, "shop", &["--where", "sale.shop=1"]);
    a.sql("UPDATE sale SET shop = 1, total = total + 1");
    a.sync();
    shop.sync().says("asked for 1 row(s)");
    a.sync().says("answered shop");
    b.sql("UPDATE sale SET total = total + 10; INSERT INTO line VALUES (3, 2, 1, 7); DELETE FROM line WHERE id = 2");
    b.sync();
    shop.sync().says("fetched 2 row(s) from a");
    assert_eq!(shop.rows(SALES), "1,1,11,5; 2,1,11,7");
    shop.hubcap("verify", &["--against", &b.address]).expect(0).says("equal in 3 tables");
}

fn a_filter_can_be_changed_and_dropped(net: &mut Net) {
    let [a, b] = net.star(SCHEMA, ROWS, &[]);
    b.hubcap("install", &["--where", "sale.shop=1"]).expect(0);
    assert_eq!(b.rows(SALES), "1,1,0,5");
    prune(net, &[&a, &b]);
    b.sql("UPDATE rpl_filters SET field_value = ' 2'; UPDATE line SET amount = 8");
    b.hubcap("install", &[]).expect(4);
    settle(&[&a, &b]);
    assert_eq!(b.rows(SALES), "2,2,0,6");
    b.hubcap("install", &["--all-rows", "sale"]).expect(4);
    converge(&[&a, &b], SALES, "1,1,0,8; 2,2,0,6");
}

fn a_row_leaves_only_if_another_node_keeps_it(net: &mut Net) {
    let a = net.db("a");
    a.sql(&format!("{SCHEMA}; {ROWS}"));
    net.install(&a, &["--all", "--where", "sale.shop=1"]).expect(3).says("1 row(s) cannot leave");
    assert_eq!(a.rows(SALES), "1,1,0,5; 2,2,0,6");
    let office = join(net, "office", &[]);
    a.sql("CREATE TABLE note (sale INT REFERENCES sale); INSERT INTO note VALUES (2)");
    assert_eq!((settle(&[&a, &office]), a.rows(SALES)), (vec![0, 0], "1,1,0,5; 2,2,0,6".into()));
    a.sql("DELETE FROM note");
    settle(&[&a, &office]);
    assert_eq!([&a, &office].map(|node| node.rows(SALES)), ["1,1,0,5", "1,1,0,5; 2,2,0,6"]);
}

fn a_shop_never_takes_away_the_rows_that_it_lacks(net: &mut Net) {
    let [a] = net.star(SCHEMA, ROWS, &[]);
    let (b, c) = (join(net, "b", &["--where", "sale.shop=1"]), join(net, "c", UP));
    for shop in [&b, &c] {
        shop.hubcap("verify", &["--against", &a.address, "--repair"]).expect(0);
        a.hubcap("verify", &["--against", &shop.address]).expect(0);
        shop.hubcap("tables", &["pause", "sale", "line"]).expect(0);
        shop.sql("UPDATE sale SET total = 4; DELETE FROM line");
        shop.hubcap("tables", &["resume", "sale", "line"]).expect(0);
        shop.hubcap("snapshot", &["x.snapshot", "--for", "x"]).expect(1).says("on another node");
    }
    assert_eq!(settle(&[&b, &c, &a]), [0, 0, 0]);
    assert_eq!([&a, &b].map(|node| node.rows(SALES)), ["1,1,4,5; 2,2,0,6", "1,1,4,5"]);
}

fn another_shops_row_with_the_same_key_is_not_ours(net: &mut Net) {
    let [a] = net.star("CREATE TABLE bill (code TEXT PRIMARY KEY, shop INT, total INT)", "", &[]);
    let (b, c) = (join(net, "b", &["--where", "bill.shop=1"]), join(net, "c", &["--where", "bill.shop=2"]));
    for (shop, edit) in [
        (&b, "INSERT INTO bill VALUES ('x', 1, 0)"),
        (&c, "INSERT INTO bill VALUES ('x', 2, 0)"),
        (&b, "UPDATE bill SET total = 5"),
    ] {
        shop.sql(edit);
        settle(&[shop, &a, &b, &c]);
    }
    assert_eq!([&a, &b, &c].map(|node| node.rows("SELECT * FROM bill")), ["x,1,5", "x,1,5", "x,2,0"]);
    a.hubcap("sync", &[]).expect(3).says("1 row held");
}

fn filters_follow_a_cycle_of_tables(net: &mut Net) {
    let schema = "CREATE TABLE store (id INT PRIMARY KEY, manager INT REFERENCES staff); CREATE TABLE staff (id INT PRIMARY KEY, store INT REFERENCES store);
        CREATE TABLE shift (id INT PRIMARY KEY, staff INT REFERENCES staff)";
    let rows = "INSERT INTO store VALUES (1, NULL), (2, NULL); INSERT INTO staff VALUES (1, 1), (2, 2), (3, 2); UPDATE store SET manager = id;
        INSERT INTO shift VALUES (1, 1), (2, 2), (3, 3), (4, NULL)";
    let ([a], b) = (net.star(schema, rows, &[]), join(net, "b", &["--where", "store.id=1"]));
    let ids = || ["store", "staff", "shift"].map(|table| b.rows(&format!("SELECT id FROM {table} ORDER BY 1")));
    assert_eq!(ids(), ["1", "1", "1; 4"]);
    a.sql("UPDATE staff SET store = 1 WHERE id = 3");
    assert_eq!((settle(&[&a, &b]), ids()), (vec![0, 0], ["1", "1; 3", "1; 3; 4"].map(String::from)));
}

fn filters_as_people_mistype_them(net: &mut Net) {
    let ([_a], b) = (net.star(SCHEMA, ROWS, &["--counter", "sale.total"]), net.db("b"));
    for (flags, words) in [
        (&["--where", "sale.shop"][..], "write it as TABLE.COLUMN=VALUE"),
        (&["--where", "sale.shop="], "name a value"),
        (&["--where", "sale.shpo=1"], "no column shpo"),
        (&["--where", "sale.shop=north"], "'north' is not a number"),
        (&["--where", "sale.total=1"], "is no counter"),
        (&["--where", "sale.shop=1", "--direction", "sale=send"], "only sends"),
        (&["--direction", "sale=up"], "send, receive or both"),
    ] {
        net.install(&b, flags).expect(1).says(words);
    }
}

fn simulated_filtered_shops_have_exactly_their_rows(_: &mut Net) {
    for seed in crate::simulation::seeds(8) {
        println!("seed {seed}");
        let (mut rng, net) = (StdRng::seed_from_u64(seed), &mut Net::new(&[crate::harness::Engine::SQLITE]));
        let [a, b] = net.star(SCHEMA, ROWS, &["--counter", "sale.total"]);
        let nodes =
            [a, b, join(net, "one", &["--where", "sale.shop=1"]), join(net, "two", &["--where", "sale.shop=2"])];
        if seed % 2 == 1 {
            net.hub.hubcap("retention", &["--sessions", "0s"]).expect(0);
        }
        for id in 10..130 {
            let (node, shop) = (&nodes[rng.random_range(0..4)], rng.random_range(1..4));
            let mut any =
                |table| format!("(SELECT id FROM {table} ORDER BY id * {} % 97 LIMIT 1)", rng.random_range(1..97));
            let (sale, line, mut trace) = (any("sale"), any("line"), String::new());
            match rng.random_range(0..20) {
                0..2 => node.sql(&format!("INSERT INTO sale VALUES ({id}, {shop}, 0)")),
                2..5 => node.sql(&format!("INSERT INTO line VALUES ({id}, {sale}, 1, 1)")),
                5..8 => node.sql(&format!("UPDATE sale SET shop = {shop} WHERE id = {sale}")),
                8..10 => node.sql(&format!("UPDATE sale SET total = total + 1 WHERE id = {sale}; UPDATE line SET amount = {id} WHERE id = {line}")),
                10 => node.sql(&format!("UPDATE line SET sale = {sale} WHERE id = {line}")),
                11 => node.sql(&format!("DELETE FROM sale WHERE id = {sale}")),
                _ => {
                    let run = node.hubcap("sync", &[]);
                    assert!(matches!(run.code, 0 | 3), "{run:?}");
                    trace += &run.out;
                }
            }
            if std::env::var_os("HUBCAP_TRACE").is_some() {
                println!(
                    "{}: {} | {} | {}",
                    node.name,
                    node.rows("SELECT * FROM sale"),
                    node.rows("SELECT id, sale FROM line"),
                    trace.trim()
                );
            }
        }
        for (node, code) in nodes.iter().zip(settle(&nodes.iter().collect_vec())) {
            assert_eq!(code, 0, "{}: {}", node.name, node.hubcap("conflicts", &[]).out);
        }
        for (nth, node) in nodes.iter().enumerate().skip(1) {
            let inside = if nth == 1 { "1".to_owned() } else { format!("shop = {}", nth - 1) };
            let lines =
                format!("SELECT * FROM line WHERE sale IS NULL OR sale IN (SELECT id FROM sale WHERE {inside})");
            assert_eq!(
                node.rows("SELECT * FROM sale"),
                nodes[0].rows(&format!("SELECT * FROM sale WHERE {inside}")),
                "on {}",
                node.name
            );
            assert_eq!(node.rows("SELECT * FROM line"), nodes[0].rows(&lines), "on {}", node.name);
        }
    }
}

fn a_table_that_loses_its_filter_takes_no_rows_from_others(net: &mut Net) {
    let ([a], shop) = (net.star(SCHEMA, ROWS, &[]), join(net, "shop", &["--where", "sale.shop=1"]));
    for words in [["remove", "sale"], ["pause", "line"], ["resume", "line"]] {
        shop.hubcap("tables", &words);
    }
    (0..3).for_each(|_| _ = [&shop, &a].map(|node| node.hubcap("sync", &[])));
    assert_eq!(a.rows(SALES), "1,1,0,5; 2,2,0,6");
}

fn a_bulk_job_at_the_office_reaches_filtered_shops(net: &mut Net) {
    let [a] = net.star(
        SCHEMA,
        &format!("{ROWS}; INSERT INTO sale VALUES (3, 1, 0), (4, 1, 0)"),
        &["--counter", "sale.total"],
    );
    let [b, c] =
        [("b", "sale.shop=1"), ("c", "sale.shop=2")].map(|(name, filter)| join(net, name, &["--where", filter]));
    for table in ["sale", "line"] {
        a.hubcap("tables", &["pause", table]).expect(0);
    }
    a.sql("UPDATE sale SET total = 7; UPDATE line SET amount = 1; DELETE FROM sale WHERE id = 3; UPDATE sale SET shop = 2 WHERE id = 4;
        INSERT INTO sale VALUES (5, 1, 2); INSERT INTO line VALUES (5, 5, 1, 3), (6, 2, 1, 4)");
    for table in ["sale", "line"] {
        a.hubcap("tables", &["resume", table]);
    }
    (0..8).for_each(|_| _ = [&a, &b, &c].map(|node| node.hubcap("sync", &[])));
    assert_eq!([&b, &c].map(|shop| shop.rows(SALES)), ["1,1,7,1; 5,1,2,3", "2,2,7,1; 2,2,7,4; 4,2,7,NULL"]);
    a.hubcap("status", &[]).expect(0);
    let d = join(net, "d", &[]);
    converge(&[&a, &d], "SELECT id, total FROM sale", "1,7; 2,7; 4,7; 5,2");
}

fn a_filtered_founder_hands_over_all_its_rows(net: &mut Net) {
    let a = net.db("a");
    a.sql(&format!("{SCHEMA}; {ROWS}"));
    net.install(&a, &["--all", "--where", "sale.shop=1"]).expect(3);
    net.hub.hubcap("retention", &["--sessions", "0s"]).expect(0);
    (0..2).for_each(|_| _ = a.hubcap("sync", &[]));
    let b = net.db("b");
    net.install(&b, &[]).expect(4);
    (0..4).for_each(|_| _ = [&a, &b].map(|node| node.hubcap("sync", &[])));
    assert_eq!([&a, &b].map(|node| node.rows(SALES)), ["1,1,0,5", "1,1,0,5; 2,2,0,6"]);
}

fn no_row_leaves_with_what_only_this_node_has(net: &mut Net) {
    let ([a], shop) = (net.star(SCHEMA, ROWS, &[]), join(net, "shop", &["--where", "sale.shop=1,2"]));
    shop.hubcap("tables", &["pause", "line"]).expect(0);
    shop.sql("INSERT INTO line VALUES (50, 1, 1, 9); CREATE TABLE note (sale INT REFERENCES sale ON DELETE CASCADE); INSERT INTO note VALUES (2)");
    shop.hubcap("install", &["--where", "sale.shop=3"]).expect(1).says("paused or unverified");
    a.sql("UPDATE sale SET shop = 3");
    settle(&[&a, &shop]);
    shop.hubcap("tables", &["resume", "line"]);
    (0..2).for_each(|_| _ = settle(&[&a, &shop]));
    assert_eq!(
        [a.rows("SELECT id FROM line"), shop.rows("SELECT id FROM sale"), shop.rows("SELECT * FROM note")],
        ["1; 2; 50", "2", "2"]
    );
}

fn a_pause_where_a_table_only_sends_undoes_nothing(net: &mut Net) {
    let ([a], b) = (net.star(SCHEMA, ROWS, &[]), join(net, "b", UP));
    b.sql("INSERT INTO sale VALUES (50, 1, 1), (51, 1, 1), (52, 1, 1)");
    settle(&[&b, &a]);
    a.sql("UPDATE sale SET total = 2 WHERE id >= 50; DELETE FROM sale WHERE id = 51");
    settle(&[&a, &b]);
    b.hubcap("tables", &["pause", "sale"]).expect(0);
    b.sql("UPDATE sale SET shop = 3 WHERE id = 52; INSERT INTO sale VALUES (53, 1, 1)");
    b.hubcap("tables", &["resume", "sale"]);
    settle(&[&b, &a]);
    assert_eq!(a.rows("SELECT * FROM sale WHERE id >= 50"), "50,1,2; 52,3,2; 53,1,1");
}

fn a_change_of_filter_follows_a_key_that_has_moved(net: &mut Net) {
    let [a] = net.star(&SCHEMA.replace("ON DELETE CASCADE", "ON UPDATE CASCADE"), ROWS, &[]);
    let shop = join(net, "shop", &["--where", "sale.shop=1"]);
    shop.sql("INSERT INTO line VALUES (18, 1, 1, 7)");
    a.sql("UPDATE sale SET id = 50 WHERE id = 1");
    a.sync();
    shop.hubcap("install", &["--where", "sale.shop=1,2"]).expect(0);
    converge(&[&shop, &a], SALES, "2,2,0,6; 50,1,0,5; 50,1,0,7");
}
