use itertools::Itertools;

use crate::conformance::{ITEM, ITEMS, TEA};
use crate::harness::{Net, Run, command, converge, settle};

crate::cases![
    every_type_arrives_exactly,
    truncate_is_noticed_and_published,
    bytes_that_are_no_characters_are_held_and_never_garbled,
    a_dropped_child_does_not_fail_its_parents_deletes,
    myisam_is_refused_with_the_remedy,
    replace_zero_ids_and_automatic_timestamps,
    a_connection_that_sets_its_clock_does_not_move_stamps,
    a_row_above_the_packet_limit_is_held,
    narrow_keys_are_named_and_a_stride_needs_its_right,
    a_truncated_replica_is_loaded_anew,
];

fn every_type_arrives_exactly(net: &mut Net) {
    let samples: &[(&str, &[&str])] = &[
        ("BIGINT UNSIGNED", &["18446744073709551615", "0"]),
        ("BIGINT", &["-9223372036854775808", "9223372036854775807"]),
        ("INT(5) ZEROFILL", &["0", "42"]),
        ("BIT(64)", &["18446744073709551615", "1"]),
        ("BIT(1)", &["0", "1"]),
        ("YEAR", &["0", "2155"]),
        ("FLOAT", &["1.0000001", "1.0000002", "3.402823466e38", "1e-40"]),
        ("FLOAT(7,2)", &["12345.67", "0.1"]),
        ("DOUBLE", &["0.30000000000000004e0", "0.3e0", "1.7976931348623157e308"]),
        ("DECIMAL(65,30)", &["12345678901234567890123456789012345.123456789012345678901234567890", "-0.5"]),
        ("DECIMAL(6,2) ZEROFILL", &["0", "1.5"]),
        ("CHAR(4)", &["'a'", "''"]),
        ("VARCHAR(30)", &["'a\\0b\\\\ ''c'' :d ? 😀'", "'a '", "'a'"]),
        ("VARCHAR(9) CHARACTER SET latin1", &["'é€'"]),
        ("TEXT CHARACTER SET cp1251", &["'чай'"]),
        ("BINARY(3)", &["x'01'", "x'ff0027'"]),
        ("LONGBLOB", &["''", "REPEAT(x'00ff', 600000)"]),
        ("LONGTEXT", &["REPEAT('ж', 300000)"]),
        ("DATE", &["'0000-00-00'", "'2024-00-10'", "'2024-02-30'", "'9999-12-31'"]),
        ("DATETIME(6)", &["'0000-00-00 00:00:00'", "'2026-03-29 02:30:00.000010'"]),
        ("TIMESTAMP(3) NULL", &["'0000-00-00 00:00:00'", "'2026-10-25 02:30:00.5'"]),
        ("TIME(2)", &["'-838:59:59'", "'100:00:00.5'", "'00:00:10'"]),
        ("ENUM('2', '1', 'it''s', 'a,\\\\b')", &["'1'", "'it''s'", "'a,\\\\b'"]),
        ("SET('x', 'y')", &["''", "'x,y'"]),
        ("JSON", &["'{\"a\": [1.0, \"é\"]}'", "'null'"]),
        ("GEOMETRY", &["ST_GeomFromText('POINT(0.1 2)', 4326)", "ST_GeomFromText('LINESTRING(0 0, 1 1)')"]),
    ];
    let columns = samples.iter().enumerate().map(|(nth, (name, _))| format!("c{nth} {name}")).join(", ");
    let ([a], b) = (net.star(&format!("CREATE TABLE t (id INT PRIMARY KEY, {columns})"), "", &[]), net.db("b"));
    net.install(&b, &[]).expect(0);
    let set = |nth: usize| {
        samples
            .iter()
            .enumerate()
            .map(|(at, (_, values))| format!("c{at} = {}", values.get(nth).unwrap_or(&"NULL")))
            .join(", ")
    };
    let inserts = (0..5).map(|id| format!("INSERT INTO t SET id = {id}, {}", set(id))).join(";");
    let updates = (0..5).map(|id| format!("UPDATE t SET {} WHERE id = {id}", set((id + 1) % 5))).join(";");
    for (node, sql) in [(&a, inserts), (&b, updates)] {
        node.sql(&sql);
        let exactly = "SELECT t.*, c6 * 1e0, c7 * 1e0, HEX(c13) FROM t ORDER BY id";
        let written = node.query(exactly);
        converge(&[&a, &b], "SELECT COUNT(*) FROM t", "5");
        for (ours, theirs) in written.iter().flatten().zip_eq(
            [&a, &b].map(|node| node.query(exactly)).into_iter().max_by_key(|rows| *rows != written).unwrap().concat(),
        ) {
            assert!(*ours == theirs, "{ours} became {theirs}");
        }
    }
}

fn truncate_is_noticed_and_published(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    b.sql("UPDATE item SET id = 5 WHERE id = 1");
    converge(&[&b, &a], ITEMS, "2,jam,5,20; 5,tea,3,10");
    a.sql("TRUNCATE item; INSERT INTO item VALUES (2, 'new', 1, 1)");
    a.hubcap("sync", &["--offline"]).expect(3).says("it was truncated");
    converge(&[&a, &b], ITEMS, "2,new,1,1");
    b.sql("TRUNCATE item");
    converge(&[&a, &b], ITEMS, "");
    assert_eq!(b.rows("SELECT lost_value FROM rpl_conflicts"), "name='new', price=1, stock=1");
}

fn myisam_is_refused_with_the_remedy(net: &mut Net) {
    let a = net.db("a");
    a.sql(&format!("{ITEM} ENGINE = MyISAM"));
    let refusal = net.install(&a, &["--table", "item"]).expect(1).says("it is a MyISAM table").err;
    a.sql(refusal.split_once("; run ").unwrap().1);
    net.install(&a, &["--table", "item"]).expect(0);
}

fn replace_zero_ids_and_automatic_timestamps(net: &mut Net) {
    let schema = "CREATE TABLE t (id {auto}, code INT UNIQUE, n INT, edited TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6))";
    let [a, b] = net.star(schema, "INSERT INTO t (id, code) VALUES (0, 0), (1, 1), (2, 2), (3, 3)", &[]);
    a.sql("REPLACE INTO t (id, code) VALUES (1, 2); UPDATE t SET n = 1, edited = edited WHERE id = 3");
    converge(&[&a, &b], "SELECT * FROM t ORDER BY id", &a.rows("SELECT * FROM t ORDER BY id"));
    assert_eq!(b.rows("SELECT id, code FROM t ORDER BY id"), "0,0; 1,2; 3,3");
}

fn a_connection_that_sets_its_clock_does_not_move_stamps(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, &[]);
    a.sql("SET timestamp = 1000000000, time_zone = '-08:00'; UPDATE item SET price = 8 WHERE id = 1; SET timestamp = DEFAULT");
    assert!(a.number("SELECT ABS(logged_at DIV 1000 - UNIX_TIMESTAMP()) FROM rpl_log_1") < 600);
}

fn a_row_above_the_packet_limit_is_held(net: &mut Net) {
    let [a, b] = [net.db_on(crate::harness::Engine::SQLITE, "a"), net.db("b")];
    a.sql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, b BLOB); INSERT INTO t VALUES (1, zeroblob({})), (2, x'01')",
        b.number("SELECT @@max_allowed_packet")
    ));
    net.install(&a, &["--all"]).expect(0);
    net.install(&b, &[]).expect(3);
    assert_eq!((settle(&[&a, &b]), b.rows("SELECT id FROM t")), (vec![0, 3], "2".into()));
    assert!(b.rows("SELECT reason FROM rpl_held").contains("max_allowed_packet"));
}

fn narrow_keys_are_named_and_a_stride_needs_its_right(net: &mut Net) {
    let [a, b] = [net.db("a"), net.db("b")];
    a.sql("CREATE TABLE sale (id {auto32})");
    b.sql("CREATE TABLE store (id TINYINT AUTO_INCREMENT PRIMARY KEY); CREATE TABLE sale (id {auto32})");
    net.install(&b, &["--all"]).expect(0).says("store.id is too narrow");
    assert_eq!(b.rows("SELECT lane FROM rpl_node"), "NULL", "a stride would use the tiny key up");
    a.engine.account("modest", "");
    a.sql("GRANT ALL ON * TO modest@localhost");
    net.install(&a, &["--table", "sale"]).expect(0);
    let run = || Run::of(command(net.dir.path(), &["sync", &a.address_for("modest")]));
    run().expect(0);
    // The stride is the whole server's, so this node is told that it has another lane, and the server is left alone.
    a.sql("UPDATE rpl_node SET lane = 9");
    run().expect(1).says("auto_increment_increment = 32").says("auto_increment_offset = 9");
}

fn bytes_that_are_no_characters_are_held_and_never_garbled(net: &mut Net) {
    let [a, b] = net.star("CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(9) CHARACTER SET cp1251)", "", &[]);
    a.sql("INSERT INTO t VALUES (1, x'98'), (2, 'чай?'), (3, NULL)");
    assert_eq!((settle(&[&a, &b]), b.rows("SELECT * FROM t ORDER BY id")), (vec![0, 3], "2,чай?; 3,NULL".into()));
    assert_eq!(b.rows("SELECT row_values FROM rpl_held"), "v=x'98'");
}

fn a_dropped_child_does_not_fail_its_parents_deletes(net: &mut Net) {
    let sale =
        "CREATE TABLE sale (id INT PRIMARY KEY, item INT, FOREIGN KEY (item) REFERENCES item (id) ON DELETE CASCADE)";
    let [a, b] = net.star(&format!("{ITEM}; {sale}"), TEA, &[]);
    a.sql("DROP TABLE sale; DELETE FROM item WHERE id = 2");
    a.hubcap("sync", &[]).expect(1).says("remove sale");
    a.hubcap("tables", &["remove", "sale"]).expect(0);
    converge(&[&a, &b], ITEMS, "1,tea,3,10");
}

fn a_truncated_replica_is_loaded_anew(net: &mut Net) {
    let ([a], b) = (net.star(ITEM, TEA, &[]), net.db("b"));
    net.install(&b, &["--replica"]).expect(0);
    b.sql("TRUNCATE item");
    converge(&[&b, &a], ITEMS, "1,tea,3,10; 2,jam,5,20");
    assert_eq!(b.number("SELECT COUNT(*) FROM rpl_sessions"), 0);
}
