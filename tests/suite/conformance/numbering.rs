use hubcap_model::Dialect;

use crate::harness::{Db, Net, converge, settle};

crate::cases![
    generated_ids_never_clash,
    narrow_generated_ids_never_clash,
    a_node_that_exchanges_only_files_has_its_own_ids,
    an_undone_arrangement_is_restored,
    a_dispute_is_settled_by_keeping_either_or_both,
    status_warns_before_ids_run_out,
];

fn invoices(key: &str) -> String {
    let reference = if key == "{auto}" { "BIGINT" } else { "INTEGER" };
    format!(
        "CREATE TABLE invoice (id {key}, tag VARCHAR(20));
         CREATE TABLE line (id {key}, invoice_id {reference} NOT NULL, tag VARCHAR(20), FOREIGN KEY (invoice_id) REFERENCES invoice (id))"
    )
}

/// An invoice with two lines, tied by the id that the application is told.
fn sell(node: &Db, tag: &str) {
    node.sql(&format!("INSERT INTO invoice (tag) VALUES ('{tag}')"));
    let by_tag = format!("SELECT id FROM invoice WHERE tag = '{tag}'");
    let id = node.number(match node.engine.dialect {
        Dialect::Sqlite => "SELECT last_insert_rowid()",
        Dialect::Postgres => "SELECT lastval()",
        Dialect::Mysql => "SELECT LAST_INSERT_ID()",
        Dialect::Firebird => &by_tag,
    });
    node.sql(&format!("INSERT INTO line (invoice_id, tag) VALUES ({id}, '{tag}'), ({id}, '{tag}')"));
}

const MATCHED: &str = "SELECT COUNT(*) FROM line l JOIN invoice i ON i.id = l.invoice_id AND i.tag = l.tag";

fn trade(net: &mut Net, key: &str) {
    let [a, b] = net.star(&invoices(key), "INSERT INTO invoice (tag) VALUES ('old')", &[]);
    let c = net.db("c");
    net.install(&c, &[]).expect(0).says("New ids here");
    let nodes = [&a, &b, &c];
    nodes.iter().for_each(|node| node.disconnect());
    for round in 0..4 {
        nodes.iter().for_each(|node| sell(node, &format!("{}{round}", node.name)));
        nodes.iter().cycle().skip(round).take(2).for_each(|node| _ = node.sync());
    }
    converge(&nodes, MATCHED, "24");
    b.hubcap("uninstall", &[]).expect(0);
    sell(&b, "alone");
    assert_eq!(b.rows("SELECT tag FROM invoice WHERE id = (SELECT MAX(id) FROM invoice)"), "alone");
}

fn generated_ids_never_clash(net: &mut Net) {
    trade(net, "{auto}");
}

fn narrow_generated_ids_never_clash(net: &mut Net) {
    trade(net, "{auto32}");
}

fn a_node_that_exchanges_only_files_has_its_own_ids(net: &mut Net) {
    let [a, b] = net.star(&invoices("{auto}"), "", &[]);
    for round in 0..3 {
        for node in [&a, &b] {
            sell(node, &format!("{}{round}", node.name));
            node.hubcap("sync", &["--offline"]).expect(0);
        }
        for (node, other) in [(&a, &b), (&b, &a)] {
            node.hubcap("replay", &other.archive().iter().map(String::as_str).collect::<Vec<_>>()).expect(0);
        }
    }
    assert_eq!((a.number(MATCHED), b.number(MATCHED)), (12, 12));
}

fn an_undone_arrangement_is_restored(net: &mut Net) {
    let [a, b] = net.star(&invoices("{auto}"), "", &[]);
    for node in [&a, &b] {
        node.sql(match node.engine.dialect {
            Dialect::Sqlite => "DELETE FROM sqlite_sequence",
            Dialect::Postgres => "TRUNCATE invoice, line RESTART IDENTITY",
            Dialect::Firebird => {
                "ALTER TABLE invoice ALTER id RESTART WITH 0; ALTER TABLE line ALTER id RESTART WITH 0"
            }
            _ => "ALTER TABLE invoice AUTO_INCREMENT = 1; ALTER TABLE line AUTO_INCREMENT = 1",
        });
        node.sync();
    }
    sell(&a, "a");
    sell(&b, "b");
    converge(&[&a, &b], MATCHED, "4");
}

fn a_dispute_is_settled_by_keeping_either_or_both(net: &mut Net) {
    let schema = "CREATE TABLE invoice (id INT PRIMARY KEY, tag VARCHAR(20));
        CREATE TABLE line (invoice_id INT NOT NULL, place INT NOT NULL, tag VARCHAR(20), PRIMARY KEY (invoice_id, place),
          FOREIGN KEY (invoice_id) REFERENCES invoice (id))";
    let [a, b, c] = net.star(schema, "", &[]);
    for (id, which, expected) in [
        (10, "mine", "10,a,1,a; 10,a,2,a"),
        (20, "theirs", "20,b,1,b; 20,b,3,b"),
        (30, "both", "30,b,1,b; 30,b,3,b; 31,a,1,a; 31,a,2,a"),
    ] {
        for (node, place) in [(&a, 2), (&b, 3)] {
            let tag = &node.name;
            node.sql(&format!("INSERT INTO invoice VALUES ({id}, '{tag}'); INSERT INTO line VALUES ({id}, 1, '{tag}'), ({id}, {place}, '{tag}')"));
        }
        assert_eq!(settle(&[&a, &b, &c]), [3, 3, 3]);
        [&a, &b, &c].iter().for_each(|node| assert_eq!(node.rows(MATCHED), node.rows("SELECT COUNT(*) FROM line")));
        a.hubcap("conflicts", &["keep", &a.rows("SELECT id FROM rpl_held WHERE table_name = 'invoice'"), which])
            .expect(0);
        let lines = format!(
            "SELECT i.id, i.tag, l.place, l.tag FROM invoice i JOIN line l ON l.invoice_id = i.id WHERE i.id >= {id} ORDER BY 1, 3"
        );
        converge(&[&a, &b, &c], &lines, expected);
    }
    assert_eq!(
        b.number("SELECT COUNT(*) FROM rpl_conflicts WHERE kind = 'row deleted'"),
        6,
        "the deleted rows are on record"
    );
}

fn status_warns_before_ids_run_out(net: &mut Net) {
    let [a] = net.star("CREATE TABLE invoice (id {auto})", "", &[]);
    a.hubcap("status", &[]).expect(0);
    a.sql(match a.engine.dialect {
        Dialect::Postgres => "SELECT setval('invoice_id_seq', 5000000000000000000)",
        Dialect::Firebird => "ALTER TABLE invoice ALTER id RESTART WITH 5000000000000000000",
        _ => "INSERT INTO invoice VALUES (5000000000000000000)",
    });
    a.hubcap("status", &[]).expect(3).says("invoice.id has used 54% of its ids");
}
