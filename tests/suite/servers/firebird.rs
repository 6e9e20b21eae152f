//! What is particular to Firebird.

use std::io::Write;
use std::process::{Command, Stdio};

use hubcap_model::Value;
use itertools::Itertools;

use crate::conformance::{ITEM, ITEMS, STOCK, TEA};
use crate::harness::{Db, Engine, Net, Run, command, converge, file_of, settle};

crate::cases![
    every_type_arrives_exactly,
    blobs_of_any_size_arrive,
    every_byte_of_a_legacy_character_set_arrives,
    text_without_a_character_set_needs_its_real_one,
    an_array_is_left_out_only_on_request,
    dialect_1_is_refused,
    names_of_31_bytes_work_and_longer_ones_are_refused,
    generators_are_found_or_named,
    a_trigger_that_raises_its_generator_leaves_it_in_range,
    rows_that_refer_to_each_other_come_and_go,
    a_parent_with_a_unique_value_can_be_renumbered,
    a_procedure_that_a_trigger_calls_takes_effect_once,
    install_waits_for_programs_with_prepared_statements,
    replaced_guards_lose_nothing_of_a_connected_program,
    a_run_holds_no_garbage_back,
    a_run_ends_only_when_the_server_has_let_it_go,
    a_node_survives_backup_and_restore,
    a_server_that_does_not_encrypt_needs_asking_for,
    the_accounting_example_runs,
    triggers_that_cannot_be_undone_are_named,
    a_key_changes_its_case_under_its_children,
    a_table_is_added_while_a_program_is_connected,
];

/// As Firebird's own tools want it.
pub fn native_address(db: &Db) -> String {
    format!("127.0.0.1/{}:{}", db.port(), file_of(&db.address))
}

pub fn isql(arguments: &[&str], script: &[u8]) -> Vec<u8> {
    let mut client = Command::new("isql-fb");
    let mut client = client
        .args(["-q", "-b", "-user", "shop"])
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    client.stdin.take().unwrap().write_all(script).unwrap();
    let output = client.wait_with_output().unwrap();
    assert!(output.status.success());
    output.stdout
}

/// Puts a new database in the place of `db`.
pub fn recreate(db: &Db, settings: &str, options: &str) {
    std::fs::remove_file(file_of(&db.address)).unwrap();
    isql(&[], format!("{settings} CREATE DATABASE '{}' {options};", native_address(db)).as_bytes());
}

fn every_type_arrives_exactly(net: &mut Net) {
    let schema = "CREATE DOMAIN money NUMERIC(18,4) DEFAULT 0 CHECK (VALUE <> 13);
        CREATE TABLE t (id INTEGER PRIMARY KEY, amount money, small NUMERIC(4,2), whole DECIMAL(18,0), f FLOAT, d DOUBLE PRECISION,
          yes BOOLEAN, dated DATE, timed TIME, stamp TIMESTAMP, code CHAR(5), note VARCHAR(5), raw CHAR(3) CHARACTER SET OCTETS,
          raws VARCHAR(3) CHARACTER SET OCTETS, twice COMPUTED BY (id * 2))";
    let rows = "INSERT INTO t VALUES
        (1, 922337203685477.5807, 327.67, 9223372036854775807, 0.1, 1.7976931348623157e308, TRUE, '9999-12-31', '23:59:59.9999',
         '0001-01-01 00:00:00.0001', 'я', 'я  ', x'01', x'0100'),
        (2, -922337203685477.5807, -0.01, -1, 16777217, 0.1e0, FALSE, '1858-11-16', '00:00', '2026-03-29 02:30', '', '', x'', x''),
        (3, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)";
    let [a, b] = net.star(schema, rows, &[]);
    let (created, other) = (net.db("c"), net.db_on(Engine::POSTGRES, "d"));
    net.install(&created, &[]).expect(0).says("the generated column twice").says("the domain of amount");
    net.install(&other, &[]).expect(0);
    let all = "SELECT id, amount, small, whole, f, yes, dated, timed, stamp, code, note, raw, raws FROM t ORDER BY id";
    let expected = "1,922337203685477.5807,327.67,9223372036854775807,0.1,1,9999-12-31,23:59:59.9999,0001-01-01 00:00:00.0001,я,я  ,\
        x'010000',x'0100'; 2,-922337203685477.5807,-0.01,-1,16777216,0,1858-11-16,00:00:00,2026-03-29 02:30:00,,,x'000000',x''; \
        3,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL";
    converge(&[&a, &b, &created, &other], all, expected);
    // Each of these compares equal to what it replaces, or differs only in its last digit.
    b.sql("UPDATE t SET amount = amount - 0.0001, note = 'я', raws = x'01' WHERE id = 1");
    other.sql("UPDATE t SET d = 0.30000000000000004, yes = TRUE WHERE id = 2");
    converge(
        &[&b, &other, &a, &created],
        "SELECT amount, note, raws FROM t WHERE id = 1",
        "922337203685477.5806,я,x'01'",
    );
    assert_eq!(
        a.query("SELECT d, yes FROM t WHERE id < 3 ORDER BY id"),
        [[Value::Real(f64::MAX), Value::Int(1)], [Value::Real(0.1 + 0.2), Value::Int(1)]]
    );
    other.sql("UPDATE t SET amount = 922337203685477.5808 WHERE id = 2");
    assert_eq!(settle(&[&other, &a]), [0, 3], "what does not fit is held");
}

fn blobs_of_any_size_arrive(net: &mut Net) {
    let [a, b] = net.star("CREATE TABLE t (id INTEGER PRIMARY KEY, bytes BLOB, own BLOB SUB_TYPE -7, words BLOB SUB_TYPE TEXT, old BLOB SUB_TYPE TEXT CHARACTER SET WIN1251,
 japanese BLOB SUB_TYPE TEXT CHARACTER SET SJIS_0208)", "", &[]);
    let c = net.db_on(Engine::SQLITE, "c");
    net.install(&c, &[]).expect(0);
    let rows = [0, 2, 16_000, 32_001, 65_000, 70_000, 1_200_000].into_iter().zip(0_i64..).map(|(size, id)| {
        let (bytes, words) = ((0..size).map(|_| rand::random()).collect_vec(), "aя".repeat(size / 2));
        vec![id.into(), bytes.clone().into(), bytes.into(), words.as_str().into(), words.as_str().into(), words.into()]
    });
    let rows = rows.chain([[vec![Value::Int(9)], vec![Value::Null; 5]].concat()]).collect_vec();
    rows.iter().for_each(|row| _ = c.connect().query("INSERT INTO t VALUES (?, ?, ?, ?, ?, ?)", row).unwrap());
    assert_eq!(settle(&[&c, &a, &b]), [0, 0, 0]);
    let differences = |found: Vec<Vec<Value>>| {
        let pairs = found.iter().flatten().zip_eq(rows.iter().flatten());
        pairs.filter(|(found, sent)| found != sent).map(|(found, sent)| format!("{found} is not {sent}")).join("\n")
    };
    assert_eq!(differences(b.query("SELECT * FROM t ORDER BY id")), "");
    // A program that connects in another character set gets them in that.
    let seen = isql(
        &["-ch", "WIN1251", &native_address(&b)],
        b"SET BLOB ALL; SET LIST; SELECT words, old, japanese FROM t WHERE id = 5;",
    );
    assert_eq!(seen.iter().filter(|byte| **byte == 0xff).count(), 3 * 35_000);
    // They make the way back too, under other keys.
    a.sql("INSERT INTO t SELECT id + 10, bytes, own, words, old, japanese FROM t WHERE id < 10");
    assert_eq!(settle(&[&a, &c]), [0, 0]);
    assert_eq!(
        differences(c.query("SELECT id - 10, bytes, own, words, old, japanese FROM t WHERE id >= 10 ORDER BY id")),
        ""
    );
    a.sql("UPDATE t SET words = ' ', bytes = x'00' WHERE id = 0");
    converge(&[&a, &b, &c], "SELECT words, bytes FROM t WHERE id = 0", " ,x'00'");
}

fn every_byte_of_a_legacy_character_set_arrives(net: &mut Net) {
    let schema = "CREATE TABLE t (k VARCHAR(9) CHARACTER SET WIN1251 PRIMARY KEY COLLATE PXW_CYRL, cyrillic VARCHAR(30000) CHARACTER SET WIN1251,
        latin VARCHAR(255) CHARACTER SET ISO8859_1, japanese VARCHAR(9) CHARACTER SET SJIS_0208)";
    let bytes = hex::encode((1..=255).collect_vec());
    let [a, b] = net.star(schema, &format!("INSERT INTO t VALUES ('ключ', x'{bytes}', x'{bytes}', '数')"), &[]);
    let [created, other] = [net.db("c"), net.db_on(Engine::SQLITE, "d")];
    [&created, &other].iter().for_each(|node| _ = net.install(node, &[]).expect(0));
    let raw = "SELECT CAST(cyrillic AS VARCHAR(255) CHARACTER SET OCTETS), CAST(latin AS VARCHAR(255) CHARACTER SET OCTETS), japanese FROM t";
    assert!([&b, &created].iter().all(|node| node.query(raw) == a.query(raw)));
    assert_eq!(other.rows("SELECT k, substr(cyrillic, 224, 3), substr(latin, 233, 1) FROM t"), "ключ,абв,é");
    other.sql(&format!("UPDATE t SET cyrillic = '{}'", "ж".repeat(30_000)));
    settle(&[&other, &a]);
    assert_eq!(a.rows("SELECT OCTET_LENGTH(cyrillic), CAST(RIGHT(cyrillic, 1) AS VARCHAR(1)) FROM t"), "30000,ж");
    other.sql("UPDATE t SET cyrillic = 'é'; INSERT INTO t (k) VALUES ('数'), ('ж')");
    assert_eq!(settle(&[&other, &a]), [0, 3]);
    a.hubcap("conflicts", &[]).says("2 held rows").says("'é' is not in the character set of column cyrillic");
}

fn text_without_a_character_set_needs_its_real_one(net: &mut Net) {
    let [a, b, c] = [net.db("a"), net.db("b"), net.db_on(Engine::SQLITE, "c")];
    for node in [&a, &b] {
        recreate(node, "", "");
        node.sql("CREATE TABLE t (k CHAR(4) PRIMARY KEY, name VARCHAR(9), notes BLOB SUB_TYPE TEXT)");
    }
    a.sql("INSERT INTO t VALUES (x'C8C9', x'F7E0E9', x'F7E0E9')");
    a.hubcap("check", &[]).expect(3).says("--encoding");
    net.install(&a, &["--all"]).expect(1).says("character set NONE (k, name, notes)");
    net.install(&a, &["--all", "--encoding", "klingon"]).expect(1).says("single-byte");
    a.hubcap("check", &["--encoding", "WIN1251"]).expect(0);
    net.install(&a, &["--all", "--encoding", " windows-1251"]).expect(0);
    a.hubcap("install", &["--encoding", "UTF8"]).expect(1).says("has published its text as");
    net.install(&b, &["--encoding", "utf-8"]).expect(0);
    net.install(&c, &[]).expect(0);
    assert_eq!(c.rows("SELECT * FROM t"), "ИЙ,чай,чай");
    c.sql("UPDATE t SET name = 'сок'");
    assert_eq!(settle(&[&c, &a, &b]), [0, 0, 0]);
    let raw = "SELECT CAST(name AS VARCHAR(9) CHARACTER SET OCTETS) FROM t";
    assert_eq!((a.rows(raw), b.rows(raw)), ("x'f1eeea'".into(), "x'd181d0bed0ba'".into()));
}

fn an_array_is_left_out_only_on_request(net: &mut Net) {
    let [a, b] = [net.db("a"), net.db("b")];
    a.sql(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, n INTEGER, quarters INTEGER [4]); INSERT INTO t (id, n) VALUES (1, 2)",
    );
    a.hubcap("check", &[]).expect(3).says("t.quarters is an array").says("--fields t=n");
    net.install(&a, &["--all"]).expect(1).says("t.quarters is an array");
    net.install(&a, &["--all", "--fields", "t=n"]).expect(0);
    net.install(&b, &[]).expect(0).says("the column quarters");
    assert_eq!(b.rows("SELECT * FROM t"), "1,2");
}

fn dialect_1_is_refused(net: &mut Net) {
    let a = net.db("a");
    recreate(&a, "SET SQL DIALECT 1;", "");
    a.hubcap("check", &[]).expect(1).says("dialect 1");
}

fn names_of_31_bytes_work_and_longer_ones_are_refused(net: &mut Net) {
    let (long, russian) = ("l".repeat(31), "я".repeat(15));
    let schema = format!(
        r#"CREATE TABLE {long} ({long} INTEGER PRIMARY KEY, "{russian}" INTEGER, "lower" INTEGER, lower_ INTEGER, "Mixed" INTEGER)"#
    );
    let [a] = net.star(&schema, &format!("INSERT INTO {long} VALUES (1, 2, 3, 4, 5)"), &[]);
    let [b, c] = [net.db("b"), net.db_on(Engine::SQLITE, "c")];
    c.sql(&format!("CREATE TABLE {russian}я (id INTEGER PRIMARY KEY)"));
    net.install(&c, &["--all"]).expect(0);
    net.install(&b, &[]).expect(1).says("longer than the 31 bytes");
    net.install(&b, &["--exclude", &format!("{russian}я")]).expect(0);
    b.sql(&format!(r#"UPDATE {long} SET "{russian}" = 7, "lower" = 8, "Mixed" = 9"#));
    converge(&[&b, &a, &c], &format!("SELECT * FROM {long}"), "1,7,8,4,9");
}

fn generators_are_found_or_named(net: &mut Net) {
    let [a, b] = [net.db("a"), net.db("b")];
    for node in [&a, &b] {
        node.sql("CREATE GENERATOR shared; CREATE GENERATOR called; CREATE GENERATOR scheme; CREATE GENERATOR zero");
        for table in ["one", "two", "by_hand", "computed"] {
            node.sql(&format!("CREATE TABLE {table} (id INTEGER PRIMARY KEY, tag VARCHAR(9))"));
        }
        for (table, body) in [
            ("one", "IF (NEW.id IS NULL) THEN\n new.\"ID\" = gen_id( shared , 1 );"),
            (
                "two",
                "-- NEW.id = GEN_ID(zero, 1);\n NEW.id = NEXT VALUE FOR shared; NEW.tag = NEW.tag || LEFT(GEN_ID(zero, 0), 0);",
            ),
            ("computed", "NEW.id = GEN_ID(scheme, 1) * 100 + 7;"),
        ] {
            node.sql(&format!("CREATE TRIGGER number_{table} FOR {table} BEFORE INSERT AS BEGIN {body} END"));
        }
    }
    let advice = a.hubcap("check", &[]).expect(0).says("--generator by_hand=").says("--generator computed=").out;
    assert!(!advice.contains("--generator one") && !advice.contains("--generator two"), "{advice}");
    net.install(&a, &["--all", "--generator", "by_hand=cald"]).expect(1).says("there is no generator cald");
    net.install(&a, &["--all", "--generator", "BY_HAND=Called "]).expect(0);
    net.install(&b, &[]).expect(0);
    let trade = |node: &Db, tables: &[&str]| {
        let tag = &node.name;
        tables.iter().for_each(|table| node.sql(&format!("INSERT INTO {table} (tag) VALUES ('{tag}')")));
        node.sql(&format!("INSERT INTO by_hand VALUES (GEN_ID(called, 1), '{tag}')"));
    };
    for tables in [["one", "two", "two"], ["two", "one", "one"]] {
        [&a, &b].iter().for_each(|node| trade(node, &tables));
        // A generator that has been put back must go past the ids of all the tables that share it.
        a.sql("SET GENERATOR shared TO 0");
        assert_eq!(settle(&[&a, &b]), [0, 0]);
    }
    let all = "SELECT id, tag FROM one UNION ALL SELECT id, tag FROM two";
    converge(&[&a, &b], &format!("SELECT COUNT(DISTINCT id), (SELECT COUNT(*) FROM by_hand) FROM ({all})"), "12,4");
    assert_eq!(
        a.rows(&format!("SELECT * FROM ({all}) ORDER BY 1")),
        b.rows(&format!("SELECT * FROM ({all}) ORDER BY 1"))
    );
    assert_eq!(a.rows("SELECT GEN_ID(scheme, 0), GEN_ID(zero, 0) FROM RDB$DATABASE"), "0,0");
}

fn a_trigger_that_raises_its_generator_leaves_it_in_range(net: &mut Net) {
    let [a, b] = [net.db("a"), net.db("b")];
    for node in [&a, &b] {
        node.sql("CREATE GENERATOR g; CREATE TABLE t (id INTEGER PRIMARY KEY, tag VARCHAR(9))");
        node.sql(
            "CREATE TRIGGER number FOR t BEFORE INSERT AS DECLARE latest BIGINT; BEGIN IF (NEW.id IS NULL) THEN NEW.id = GEN_ID(g, 1);
             ELSE BEGIN latest = GEN_ID(g, 0); IF (latest < NEW.id) THEN latest = GEN_ID(g, NEW.id - latest); END END",
        );
        net.install(node, &["--all"]).expect(0);
    }
    b.sql("INSERT INTO t (tag) VALUES ('b')");
    [&b, &a].iter().for_each(|node| _ = node.sync());
    [&a, &b].iter().for_each(|node| node.sql(&format!("INSERT INTO t (tag) VALUES ('{}')", node.name)));
    converge(&[&a, &b], "SELECT tag FROM t ORDER BY id", "a; b; b");
}

fn rows_that_refer_to_each_other_come_and_go(net: &mut Net) {
    let [a, b] = net.star("CREATE TABLE person (id INTEGER PRIMARY KEY, spouse INTEGER REFERENCES person)", "", &[]);
    a.sql("INSERT INTO person VALUES (1, NULL), (2, 1), (3, 2); UPDATE person SET spouse = 3 WHERE id = 1");
    converge(&[&a, &b], "SELECT * FROM person ORDER BY id", "1,3; 2,1; 3,2");
    b.sql("UPDATE person SET spouse = NULL; DELETE FROM person");
    converge(&[&a, &b], "SELECT COUNT(*) FROM person", "0");
}

fn a_parent_with_a_unique_value_can_be_renumbered(net: &mut Net) {
    let [a, b] = net.star(&crate::conformance::shop(""), "", &[]);
    a.sql("INSERT INTO customer VALUES (7, 'of a'); INSERT INTO bill VALUES (1, 7)");
    b.sql("INSERT INTO customer VALUES (7, 'of b')");
    settle(&[&a, &b]);
    a.hubcap("conflicts", &["keep", &a.only("held"), "both"]).expect(0);
    converge(
        &[&a, &b],
        "SELECT c.id, email, b.id FROM customer c LEFT JOIN bill b ON customer_id = c.id ORDER BY 1",
        "7,of b,NULL; 8,of a,1",
    );
}

fn a_procedure_that_a_trigger_calls_takes_effect_once(net: &mut Net) {
    let [a, b] = net.star(&format!("{ITEM}; CREATE TABLE sale (id {{auto}}, item INTEGER)"), TEA, STOCK);
    for node in [&a, &b] {
        node.sql("CREATE PROCEDURE take (id INTEGER) AS BEGIN UPDATE item SET stock = stock - 1 WHERE id = :id; END");
        node.trigger("sell", "INSERT", "sale", "1 = 1", "EXECUTE PROCEDURE take(NEW.item)");
        node.sql("UPDATE RDB$TRIGGERS SET RDB$TRIGGER_SOURCE = NULL WHERE RDB$TRIGGER_NAME = 'SELL'");
        node.sql("EXECUTE BLOCK AS DECLARE n INTEGER = 0; BEGIN WHILE (n < 600) DO BEGIN INSERT INTO sale (item) VALUES (1); n = n + 1; END END");
    }
    converge(&[&a, &b], ITEMS, "1,tea,3,-1190; 2,jam,5,20");
}

fn install_waits_for_programs_with_prepared_statements(net: &mut Net) {
    let [a, b] = [net.db("a"), net.db("b")];
    a.sql(&format!("{ITEM}; {TEA}"));
    let flags = ["--hub", &net.hub.address, "--node", "a", "--all"];
    let early = a.connect();
    a.hubcap("install", &flags).expect(1).says("close these").says("as SHOP from 127.0.0.1");
    assert_eq!(crate::conformance::own_objects(&a), 0);
    drop(early);

    let install = a.stop_at("install.before_commit", "install", &flags);
    let mut late = a.connect();
    let mut add = |id: i64| late.insert("INSERT INTO item (id)", 1, &[id.into()]).unwrap();
    add(3);
    install.resume().expect(1).says("close these");
    add(4);
    assert_eq!(a.number("SELECT COUNT(*) FROM rpl_log_1"), 0, "the prepared statement does not fire the new trigger");
    a.hubcap("sync", &[]).expect(1).says("not a node");
    drop(late);
    a.hubcap("install", &flags).expect(0);
    net.install(&b, &[]).expect(0);
    assert_eq!(b.number("SELECT COUNT(*) FROM item"), 4);
}

fn replaced_guards_lose_nothing_of_a_connected_program(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    let mut program = a.connect();
    for (id, change) in [
        (3_i64, "CREATE TRIGGER cheap FOR item BEFORE INSERT AS BEGIN NEW.price = 1; END"),
        (5, "ALTER TABLE item ALTER name TYPE VARCHAR(90)"),
        (7, "DROP TRIGGER cheap"),
    ] {
        program.insert("INSERT INTO item (id)", 1, &[id.into()]).unwrap();
        a.sql(change);
        a.sync();
        program.insert("INSERT INTO item (id)", 1, &[(id + 1).into()]).unwrap();
        b.sql(&format!("INSERT INTO item VALUES ({id}0, 'of b', 9, 9)"));
        assert_eq!(settle(&[&a, &b]), [0, 0]);
    }
    converge(&[&a, &b], "SELECT COUNT(*), SUM(price) FROM item WHERE id > 10", "3,27");
    assert_eq!((b.number("SELECT COUNT(*) FROM item"), a.rows(ITEMS)), (11, b.rows(ITEMS)));
}

fn a_run_holds_no_garbage_back(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, &[]);
    a.sql("UPDATE item SET price = 8");
    let sync = a.stop_at("upload.before_commit", "sync", &[]);
    let open = "SELECT MON$READ_ONLY, MON$ISOLATION_MODE, COUNT(*) FROM MON$TRANSACTIONS t JOIN MON$ATTACHMENTS a USING (MON$ATTACHMENT_ID)
        WHERE MON$REMOTE_PROCESS = 'hubcap' GROUP BY 1, 2";
    assert_eq!(
        a.rows(open),
        "1,2,2",
        "while it waits for the hub, it has only transactions that read what is committed"
    );
    sync.resume().expect(0);
}

fn a_node_survives_backup_and_restore(net: &mut Net) {
    let [a, b] = net.star(&format!("{ITEM}; CREATE TABLE sale (id {{auto}}, n INTEGER)"), TEA, STOCK);
    for node in [&a, &b] {
        node.trigger("sell", "INSERT", "sale", "1 = 1", "UPDATE item SET stock = stock - NEW.n WHERE id = 1");
        node.sql("INSERT INTO sale (n) VALUES (1)");
        node.sync();
    }
    a.sql("INSERT INTO sale (n) VALUES (2)");
    a.disconnect();
    let (database, backup) = (native_address(&a), net.path("a.fbk"));
    let gbak = |arguments: [&str; 3]| {
        assert!(Command::new("gbak").args(["-user", "shop"]).args(arguments).status().unwrap().success())
    };
    gbak(["-backup", &database, &backup]);
    std::fs::remove_file(file_of(&a.address)).unwrap();
    gbak(["-create", &backup, &database]);
    [&a, &b].iter().for_each(|node| node.sql("INSERT INTO sale (n) VALUES (3)"));
    converge(&[&a, &b], "SELECT stock, (SELECT COUNT(*) FROM sale) FROM item WHERE id = 1", "0,5");
    a.hubcap("check", &[]).expect(0);
}

fn a_server_that_does_not_encrypt_needs_asking_for(net: &mut Net) {
    let a = net.db_on(Engine::FIREBIRD_PLAIN, "a");
    let check = |address: String| Run::of(command(net.dir.path(), &["check", &address]));
    // This is 127.0.0.1 too, but hubcap takes it for another machine's name.
    let [plain, encrypted] = [&a, &net.hub].map(|db| db.address.replace("127.0.0.1", "[::ffff:7f00:1]"));
    check(encrypted).expect(0);
    check(plain.clone()).expect(1).says("WireCrypt");
    check(format!("{plain}?sslmode=disable")).expect(0);
    check(a.address_for("shop:wrong")).expect(1).says("the password is wrong");
}

fn the_accounting_example_runs(net: &mut Net) {
    let folder = format!("{}.d", file_of(&net.hub.address));
    std::fs::create_dir(&folder).unwrap();
    let mut script = crate::examples::example(net, "accounting-firebird.sh");
    script.args(["127.0.0.1", net.hub.port(), &folder]).env("ISC_USER", "shop");
    let run = Run::of(script).expect(0);
    std::fs::remove_dir_all(folder).unwrap();
    run.says("north has 6 in stock; documents: опечатка, продажа\nsouth has 6 in stock; documents: опечатка, продажа")
        .says("north has 3 in stock; documents: приход, продажа\nsouth has 3 in stock; documents: приход, продажа");
}

fn triggers_that_cannot_be_undone_are_named(net: &mut Net) {
    let a = net.db("a");
    a.sql(
        "CREATE EXCEPTION kept 'kept'; CREATE GENERATOR g; CREATE TABLE sale (id DOUBLE PRECISION PRIMARY KEY);
        CREATE TABLE ledger (id {auto}, n INTEGER); CREATE TABLE trace (id {auto}, n INTEGER)",
    );
    a.sql("CREATE TRIGGER number FOR sale BEFORE INSERT AS BEGIN NEW.id = GEN_ID(g, 1); END");
    a.trigger("book", "INSERT", "sale", "1 = 1", "INSERT INTO ledger (n) VALUES (1)");
    a.trigger("keep", "DELETE", "ledger", "1 = 1", "EXCEPTION kept");
    a.trigger("tell", "INSERT", "sale", "1 = 1", "IN AUTONOMOUS TRANSACTION DO INSERT INTO trace (n) VALUES (1)");
    for run in [a.hubcap("check", &[]), net.install(&a, &["--all"])] {
        run.expect(0)
            .says("trigger book inserts into ledger, where trigger keep may forbid")
            .says("trigger tell writes it in an autonomous")
            .says("sale.id is no integer");
    }
    assert_eq!(a.rows("SELECT table_name FROM rpl_tables ORDER BY 1"), "ledger; sale");
}

fn a_key_changes_its_case_under_its_children(net: &mut Net) {
    let schema = "CREATE DOMAIN code VARCHAR(9) COLLATE UNICODE_CI; CREATE TABLE unit (k code PRIMARY KEY);
        CREATE TABLE part (id INTEGER PRIMARY KEY, k code REFERENCES unit)";
    let [a, b] = net.star(schema, "INSERT INTO unit VALUES ('kg'); INSERT INTO part VALUES (1, 'kg')", &[]);
    a.sql("UPDATE unit SET k = 'KG'");
    converge(&[&a, &b], "SELECT * FROM unit, part", "KG,1,kg");
}

fn a_table_is_added_while_a_program_is_connected(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.sql("CREATE TABLE tax (id INTEGER PRIMARY KEY)");
    let mut program = a.connect();
    program.insert("INSERT INTO tax (id)", 1, &[1_i64.into()]).unwrap();
    a.hubcap("tables", &["add", "tax"]).expect(3).says("until these programs reconnect");
    program.insert("INSERT INTO tax (id)", 1, &[2_i64.into()]).unwrap();
    assert_eq!((settle(&[&a, &b]), b.rows("SELECT * FROM tax")), (vec![3, 0], "1".into()));
    drop(program);
    converge(&[&a, &b], "SELECT * FROM tax ORDER BY id", "1; 2");
}

fn a_run_ends_only_when_the_server_has_let_it_go(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, &[]);
    a.sql("CREATE SEQUENCE goodbyes");
    let slow = "CREATE TRIGGER slow_goodbye ON DISCONNECT AS DECLARE n INTEGER = 0;
        BEGIN WHILE (n < 2000000) DO n = n + 1; n = NEXT VALUE FOR goodbyes; END";
    a.connect().run(slow).unwrap();
    let goodbyes = || a.number("SELECT GEN_ID(goodbyes, 0) FROM RDB$DATABASE");
    let before = goodbyes();
    a.sync();
    assert_eq!(
        (goodbyes() - before, a.number("SELECT COUNT(*) FROM MON$ATTACHMENTS WHERE MON$SYSTEM_FLAG = 0")),
        (1, 1)
    );
}
