use std::process::Command;

use itertools::Itertools;

use crate::conformance::{ITEM, ITEMS, TEA};
use crate::harness::{Db, Net, Run, converge, settle};

crate::cases![
    every_value_keeps_its_storage_class,
    text_and_blob_keys_match_exactly,
    strict_without_rowid_and_generated_columns,
    three_hundred_columns,
    replace_logs_the_rows_that_it_displaces,
    conflict_clauses_neither_break_capture_nor_lose_rows,
    another_program_is_captured_and_notices_nothing,
    virtual_tables_are_passed_over,
    orphans_that_the_origin_allowed_are_carried,
    rows_with_a_null_key_are_reported,
    a_trigger_that_rolls_back_holds_only_its_row,
    replace_through_a_hidden_rowid_or_a_default,
    triggers_with_clauses_of_their_own,
    a_plain_key_is_converted_after_a_backup_unless_it_is_full,
    a_rebuilt_table_is_compared,
    a_chunk_that_touches_many_index_pages_is_applied,
];

/// A founder with `schema`, and a new file that joins.
fn pair(net: &mut Net, schema: &str) -> [Db; 2] {
    let ([a], b) = (net.star(schema, "", &[]), net.db("b"));
    net.install(&b, &[]).expect(0);
    [a, b]
}

#[track_caller]
fn assert_identical(a: &Db, b: &Db, query: &str) {
    assert_eq!(settle(&[a, b]), [0, 0]);
    assert!(!a.query(query).is_empty());
    assert_eq!(a.query(query), b.query(query));
}

fn every_value_keeps_its_storage_class(net: &mut Net) {
    let [a, b] = pair(
        net,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, any, i INTEGER, r REAL, n NUMERIC, s TEXT COLLATE NOCASE, b BLOB)",
    );
    let values = [
        "NULL",
        "1",
        "1.0",
        "'1'",
        "x'31'",
        "''",
        "x''",
        "-0.0",
        "9223372036854775807",
        "-9223372036854775808",
        "1e999",
        "-1e999",
        "5e-324",
        "0.1 + 0.2",
        "1e15 + 0.125",
        "'a'",
        "'A'",
        "'a '",
        "'a' || char(0) || 'b'",
        "CAST(x'ff00fe' AS TEXT)",
        "'😀'",
        "'2024-02-30 25:61:61'",
        "'0000-00-00 00:00:00'",
        "'1e'",
        "'99999999999999999999'",
        "' 12 '",
        "'0x10'",
        "'12' || char(0)",
        "randomblob(3000000)",
    ];
    let row = |value: &str| [value; 6].join(", ");
    a.sql(&values.iter().map(|value| format!("INSERT INTO t (any, i, r, n, s, b) VALUES ({})", row(value))).join(";"));
    assert_identical(&a, &b, "SELECT * FROM t");
    // Each row takes the value of the next, which often differs only in class or case.
    let updates = values
        .iter()
        .enumerate()
        .map(|(id, value)| format!("UPDATE t SET (any, i, r, n, s, b) = ({}) WHERE id = {id}", row(value)));
    b.sql(&updates.format(";").to_string());
    assert_identical(&a, &b, "SELECT * FROM t");
}

fn text_and_blob_keys_match_exactly(net: &mut Net) {
    let [a, b] =
        pair(net, "CREATE TABLE t (k PRIMARY KEY NOT NULL, v); CREATE TABLE c (k TEXT COLLATE NOCASE PRIMARY KEY, v)");
    a.sql(
        "INSERT INTO t VALUES (1, 0), ('1', 0), (x'31', 0), (1.5, 0), (x'', 0), ('', 0); INSERT INTO c VALUES ('a', 0)",
    );
    assert_identical(&a, &b, "SELECT * FROM t ORDER BY k");
    b.sql("UPDATE t SET v = 1 WHERE k = x'31'; DELETE FROM t WHERE k = '1'; UPDATE t SET k = 1.0 WHERE k = 1; UPDATE c SET k = 'A'");
    assert_identical(&a, &b, "SELECT * FROM t, c ORDER BY t.k");
    a.sql("INSERT INTO c VALUES ('b', 'of a')");
    b.sql("INSERT INTO c VALUES ('B', 'of b')");
    assert_eq!(settle(&[&a, &b]), [3, 3]);
    assert_eq!(a.rows("SELECT * FROM c ORDER BY k"), "A,0; b,of a");
}

fn strict_without_rowid_and_generated_columns(net: &mut Net) {
    let schema = "CREATE TABLE t (a TEXT, b BLOB, v ANY, n INT, twice INT AS (n * 2) STORED, next INT AS (n + 1), PRIMARY KEY (b, a DESC)) STRICT, WITHOUT ROWID";
    let [a, b] = net.star(schema, "INSERT INTO t VALUES ('x', x'00', '007', 1)", &[]);
    let c = net.db("c");
    net.install(&c, &[]).expect(0).says("the generated column twice");
    assert_eq!(c.rows("SELECT wr, strict FROM pragma_table_list('t')"), "1,1");
    c.sql("UPDATE t SET n = 5, a = 'y'");
    settle(&[&c, &a, &b]);
    assert_eq!(b.rows("SELECT * FROM t"), "y,x'00',007,5,10,6");
}

fn three_hundred_columns(net: &mut Net) {
    let [a, b] = pair(
        net,
        &format!(
            "CREATE TABLE t (id INTEGER PRIMARY KEY, {})",
            (0..300).map(|nth| format!("c{nth} DEFAULT {nth}")).join(", ")
        ),
    );
    a.sql("INSERT INTO t (id) VALUES (1)");
    settle(&[&a, &b]);
    for (node, first) in [(&a, 0), (&b, 1)] {
        node.sql(&format!(
            "UPDATE t SET {}",
            (first..300).step_by(2).map(|nth| format!("c{nth} = -c{nth}")).join(", ")
        ));
    }
    converge(&[&a, &b], "SELECT * FROM t", &format!("1,{}", (0..300).map(|nth| -nth).join(",")));
}

fn replace_logs_the_rows_that_it_displaces(net: &mut Net) {
    let schema = "CREATE TABLE t (id INTEGER PRIMARY KEY, code TEXT, mail TEXT, live INT);
        CREATE UNIQUE INDEX by_code ON t (code COLLATE NOCASE); CREATE UNIQUE INDEX by_mail ON t (lower(mail) DESC) WHERE live = 1";
    let rows = "INSERT INTO t VALUES (1, 'a', 'a', 1), (2, 'b', 'b', 1), (3, 'c', 'c', 1), (4, 'd', 'd', 1), (5, 'e', 'D', 0), (6, 'f', 'f', 1), (7, 'g', 'g', 1)";
    let [a, b] = net.star(schema, rows, &[]);
    a.sql(
        "REPLACE INTO t VALUES (1, 'new', 'new', 1), (8, 'B', 'C', 1); UPDATE OR REPLACE t SET live = 1 WHERE id = 5",
    );
    a.sql("UPDATE OR REPLACE t SET rowid = 7 WHERE id = 6");
    converge(&[&a, &b], "SELECT id, code FROM t ORDER BY id", "1,new; 5,e; 7,f; 8,B");
    a.sql("INSERT OR IGNORE INTO t VALUES (1, 'e', 'x', 1)");
    a.sync().says("nothing to do");
}

fn conflict_clauses_neither_break_capture_nor_lose_rows(net: &mut Net) {
    let [a, b] = net.star(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, code TEXT UNIQUE ON CONFLICT REPLACE, n INT)",
        "INSERT INTO t VALUES (1, 'a', 0)",
        &[],
    );
    for policy in ["ABORT", "FAIL", "IGNORE", "REPLACE", "ROLLBACK"] {
        a.sql(&format!("UPDATE OR {policy} t SET n = n + 1; INSERT INTO t VALUES (1, 'a', 0) ON CONFLICT (id) DO UPDATE SET n = n + 1"));
    }
    converge(&[&a, &b], "SELECT * FROM t", "1,a,10");
    a.sql("INSERT INTO t VALUES (2, 'same', 0)");
    b.sql("INSERT INTO t VALUES (3, 'same', 0)");
    assert_eq!(settle(&[&a, &b]), [3, 3]);
    assert_eq!((a.number("SELECT max(id) FROM t"), b.number("SELECT max(id) FROM t")), (2, 3));
}

fn another_program_is_captured_and_notices_nothing(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    let mut shell = Command::new("sqlite3");
    let sql = "PRAGMA trusted_schema = OFF; INSERT INTO item VALUES (7, 'oil', 1, 1); SELECT last_insert_rowid(); UPDATE item SET price = 2; SELECT changes(); DELETE FROM item WHERE id = 2; VACUUM";
    shell.args([&a.address, sql]);
    assert_eq!(Run::of(shell).expect(0).out, "7\n3\n");
    converge(&[&a, &b], ITEMS, "1,tea,2,10; 7,oil,2,1");
    a.sql("DELETE FROM item");
    converge(&[&a, &b], ITEMS, "");
}

fn virtual_tables_are_passed_over(net: &mut Net) {
    let schema = format!(
        "{ITEM}; CREATE VIRTUAL TABLE words USING fts5 (name); CREATE VIRTUAL TABLE boxes USING rtree (id, low, high);
         CREATE TRIGGER index_name AFTER INSERT ON item BEGIN INSERT INTO words VALUES (NEW.name); END"
    );
    let [a, b] = net.star(&schema, TEA, &[]);
    assert_eq!(a.rows("SELECT table_name FROM rpl_tables"), "item");
    a.hubcap("install", &["--table", "words_data"]).expect(1).says("part of a virtual table");
    converge(&[&a, &b], "SELECT name FROM words WHERE words MATCH 'tea'", "tea");
}

fn orphans_that_the_origin_allowed_are_carried(net: &mut Net) {
    let schema = "PRAGMA foreign_keys = OFF; CREATE TABLE p (id INTEGER PRIMARY KEY); CREATE TABLE c (id INTEGER PRIMARY KEY, p REFERENCES p ON DELETE CASCADE, q REFERENCES nowhere)";
    let [a, b] =
        net.star(schema, "INSERT INTO p VALUES (1), (2); INSERT INTO c VALUES (1, 1, 1), (2, 99, 1), (3, '2', 1)", &[]);
    a.sql("DELETE FROM p WHERE id = 1; INSERT INTO c VALUES (4, 98, 1)");
    converge(
        &[&a, &b],
        "SELECT c.id, c.p, p.id FROM c LEFT JOIN p ON p.id = c.p",
        "1,1,NULL; 2,99,NULL; 3,2,2; 4,98,NULL",
    );
}

fn rows_with_a_null_key_are_reported(net: &mut Net) {
    let [a, b] = pair(net, "CREATE TABLE t (k TEXT PRIMARY KEY, v)");
    a.sql("INSERT INTO t VALUES (NULL, 1), (NULL, 2), ('x', 3)");
    for _ in 0..2 {
        a.hubcap("sync", &[]).expect(3).says("2 row(s) of table t have NULL in the key");
    }
    a.sql("UPDATE t SET k = 'k' || v WHERE k IS NULL");
    converge(&[&a, &b], "SELECT * FROM t ORDER BY k", "k1,1; k2,2; x,3");
}

fn a_trigger_that_rolls_back_holds_only_its_row(net: &mut Net) {
    let [a, b] = net.star(ITEM, "", &[]);
    b.sql("CREATE TRIGGER no_tea BEFORE INSERT ON item WHEN NEW.name = 'tea' BEGIN SELECT RAISE(ROLLBACK, 'no tea here'); END");
    a.sql(TEA);
    assert_eq!(settle(&[&a, &b]), [0, 3]);
    assert_eq!((b.rows(ITEMS), b.rows("SELECT reason FROM rpl_held")), ("2,jam,5,20".into(), "no tea here".into()));
}

fn a_rebuilt_table_is_compared(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.sql(&format!("ALTER TABLE item RENAME TO old; {ITEM}; INSERT INTO item SELECT * FROM old; DROP TABLE old"));
    a.sql("DELETE FROM item WHERE id = 2");
    a.hubcap("sync", &[]).expect(3).says("table item is unverified");
    converge(&[&a, &b], ITEMS, "1,tea,3,10");
}

fn replace_through_a_hidden_rowid_or_a_default(net: &mut Net) {
    let [a, b] = net.star(
        "CREATE TABLE t (k TEXT PRIMARY KEY, u NOT NULL DEFAULT 'x' UNIQUE)",
        "INSERT INTO t VALUES ('a', 1), ('b', 2), ('c', 3), ('d', 'x')",
        &[],
    );
    a.sql("REPLACE INTO t (rowid, k, u) VALUES (1, 'y', 9); UPDATE OR REPLACE t SET rowid = 2 WHERE k = 'c'; REPLACE INTO t VALUES ('z', NULL)");
    converge(&[&a, &b], "SELECT k FROM t ORDER BY k", "c; y; z");
}

fn triggers_with_clauses_of_their_own(net: &mut Net) {
    let schema = "CREATE TABLE sale (id INTEGER PRIMARY KEY, code UNIQUE ON CONFLICT REPLACE, n); CREATE TABLE total (k PRIMARY KEY, n);
        CREATE TRIGGER add_up AFTER INSERT ON sale BEGIN INSERT OR IGNORE INTO total VALUES (1, 0); UPDATE total SET n = n + NEW.n; END";
    let [a, b] = net.star(schema, "INSERT INTO sale VALUES (1, 'one', 5)", &["--exclude", "total"]);
    a.sql("CREATE TRIGGER stop_here AFTER UPDATE ON sale BEGIN SELECT RAISE(IGNORE); END; UPDATE sale SET code = 'unlogged'");
    converge(&[&a, &b], "SELECT code FROM sale", "unlogged");
    a.sql("INSERT INTO sale VALUES (2, 'two', 2); UPDATE sale SET code = 'first' WHERE id = 1");
    converge(&[&a, &b], "SELECT code, total.n FROM sale, total ORDER BY id", "first,7; two,7");
    a.sql("INSERT INTO sale VALUES (3, 'same', 0)");
    b.sql("INSERT INTO sale VALUES (4, 'same', 0)");
    assert_eq!((settle(&[&a, &b]), b.rows("SELECT id FROM sale ORDER BY id")), (vec![3, 3], "1; 2; 4".into()));
}

fn a_plain_key_is_converted_after_a_backup_unless_it_is_full(net: &mut Net) {
    let a = net.db("a");
    a.sql(&format!(
        "{ITEM}; {TEA}; CREATE TABLE full (id INTEGER PRIMARY KEY); INSERT INTO full VALUES (9223372036854775807)"
    ));
    net.install(&a, &["--all"])
        .expect(0)
        .says("Made the keys of item AUTOINCREMENT")
        .says("full.id has ids near the end");
    a.sql("INSERT INTO full DEFAULT VALUES; DELETE FROM item WHERE id = 2; INSERT INTO item (name) VALUES ('new'); VACUUM");
    assert_eq!((a.number("SELECT max(id) FROM item"), a.rows("PRAGMA integrity_check")), (3, "ok".into()));
    a.sql(&format!("ATTACH '{}-backup-1' AS backup", a.address));
    assert_eq!(
        a.rows("SELECT name, (SELECT sql FROM backup.sqlite_master WHERE name = 'item') FROM backup.item WHERE id = 2"),
        format!("jam,{ITEM}")
    );
}

fn a_chunk_that_touches_many_index_pages_is_applied(net: &mut Net) {
    let rows = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000) INSERT INTO t SELECT i, hex(randomblob(450)) FROM n";
    let [_, b] = net.star("CREATE TABLE t (id INTEGER PRIMARY KEY, code TEXT UNIQUE)", rows, &[]);
    assert_eq!(b.number("SELECT COUNT(*) FROM t"), 20_000);
}
