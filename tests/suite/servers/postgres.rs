use itertools::Itertools;

use crate::conformance::{ITEM, ITEMS, TEA};
use crate::harness::{Net, converge, settle};

crate::cases![
    every_type_arrives_exactly,
    truncate_and_copy_are_replicated,
    partitions_and_inherited_tables,
    other_schemas_and_identities,
    deferred_constraints_hold_only_their_rows,
    rows_that_must_refer_to_each_other_at_once,
    legacy_encodings_hold_only_what_they_lack,
    a_sequence_with_a_low_limit_is_left_alone,
    a_row_policy_is_named_and_never_hides_rows,
    tables_that_share_a_sequence_get_ids_apart,
];

fn every_type_arrives_exactly(net: &mut Net) {
    let samples: &[(&str, &[&str])] = &[
        ("boolean", &["true", "false"]),
        ("bigint", &["-9223372036854775808", "9223372036854775807"]),
        ("real", &["NaN", "-Infinity", "1.0000001", "1.0000002", "3.4028235e38", "1e-45"]),
        ("double precision", &["0", "-0", "0.30000000000000004", "0.3", "5e-324"]),
        (
            "numeric",
            &["1.0", "1.00", "NaN", "Infinity", "123456789012345678901234567890.123456789012345678901234567890"],
        ),
        ("numeric(3,-2)", &["12300", "0"]),
        ("numeric(2,2)", &["0.99", "-0.01"]),
        ("money", &["12.34"]),
        ("text", &["", "tab\tline\nreturn\r\\N \\. \x01 😀"]),
        ("char(4)", &["a", "abcd"]),
        ("bytea", &["\\x", "\\x00ff5c"]),
        ("date", &["infinity", "0044-03-15 BC", "12345-01-01", "2024-02-29"]),
        ("time", &["24:00:00", "01:02:03.000004"]),
        ("timetz", &["01:02:03+05:45"]),
        ("timestamp(3)", &["2026-03-29 02:30:00.12", "-infinity"]),
        (
            "timestamptz",
            &["2026-10-25 02:30:00.000001+02", "1800-01-01 00:00:00+00", "0044-03-15 12:00:00+00 BC", "infinity"],
        ),
        ("interval", &["1 day", "24 hours", "-1 year 2 mons -3 seconds"]),
        ("uuid", &["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"]),
        ("json", &["{\"b\": 1,  \"a\": \"\\u0000\"}", "null"]),
        ("jsonb", &["[1.0]", "[1.00]"]),
        ("xml", &["text <a b=\"c\"/>"]),
        ("bit(3)", &["101"]),
        ("varbit", &["", "1"]),
        ("inet", &["192.168.0.1/24"]),
        ("box", &["(2,2),(0,0)", "(4,1),(0,0)"]),
        ("point", &["(0.1,0.30000000000000004)"]),
        ("integer[]", &["[0:1]={1,NULL}", "{{1,2},{3,4}}", "{}"]),
        ("character(3)[]", &["{abc,\"a,\\\"\"}"]),
        ("tstzrange", &["[2026-01-01 00:00+03,infinity)", "empty"]),
        ("tsvector", &["fat:2A rat:3"]),
        ("hstore", &["a=>1, b=>NULL"]),
        ("mood", &["it's fine", "sad"]),
        ("pair", &["(1,\"a b\")", "(,)"]),
        ("positive", &["5"]),
    ];
    let types = "CREATE EXTENSION hstore; CREATE TYPE pair AS (n int, s text);";
    let columns = samples.iter().enumerate().map(|(nth, (name, _))| format!("c{nth} {name}")).join(", ");
    let [a, b] = [net.db("a"), net.db("b")];
    a.sql(&format!("{types} CREATE TYPE mood AS ENUM ('sad', 'it''s fine'); CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE TABLE t (id int PRIMARY KEY, {columns})"));
    b.sql(types);
    net.install(&a, &["--all"]).expect(0);
    net.install(&b, &[]).expect(0).says("the domain of");
    let row = |nth: usize| {
        samples
            .iter()
            .map(|(_, values)| {
                values.get(nth).map_or("NULL".to_owned(), |value| format!("'{}'", value.replace('\'', "''")))
            })
            .join(", ")
    };
    let names = (0..samples.len()).map(|nth| format!("c{nth}")).join(", ");
    let inserts = (0..7).map(|id| format!("INSERT INTO t VALUES ({id}, {})", row(id))).join(";");
    let updates =
        (0..7).map(|id| format!("UPDATE t SET ({names}) = ({}) WHERE id = {id}", row((id + 1) % 7))).join(";");
    for (node, sql) in [(&a, inserts), (&b, updates)] {
        node.sql(&sql);
        converge(&[&a, &b], "SELECT t::text FROM t ORDER BY id", &node.rows("SELECT t::text FROM t ORDER BY id"));
    }
}

fn truncate_and_copy_are_replicated(net: &mut Net) {
    let schema = format!(
        "{ITEM}; CREATE TABLE sale (id int PRIMARY KEY, item int REFERENCES item); CREATE PUBLICATION everything FOR ALL TABLES"
    );
    let [a, b] = [net.db("a"), net.db("b")];
    a.sql(schema.rsplit_once(';').unwrap().0);
    a.engine.admin(Some(a.database())).run(schema.rsplit_once(';').unwrap().1).unwrap();
    a.sql(&format!("{TEA}; INSERT INTO sale VALUES (1, 1)"));
    net.install(&a, &["--all"]).expect(0);
    net.install(&b, &[]).expect(0);
    a.sql("TRUNCATE item CASCADE");
    let rows = net.path("rows.csv");
    std::fs::write(&rows, "2,new jam,1,1\n3,oil,1,1\n").unwrap();
    let mut psql = std::process::Command::new("psql");
    psql.args(["-X", &a.address, "-c", &format!("\\copy item FROM '{rows}' CSV")]);
    crate::harness::Run::of(psql).expect(0);
    converge(&[&a, &b], ITEMS, "2,new jam,1,1; 3,oil,1,1");
    assert_eq!(b.rows("SELECT * FROM sale"), "");
}

fn partitions_and_inherited_tables(net: &mut Net) {
    let schema = "CREATE TABLE sale (id int, year int, n int, PRIMARY KEY (id, year)) PARTITION BY LIST (year);
        CREATE TABLE sale_1 PARTITION OF sale FOR VALUES IN (1); CREATE TABLE sale_2 (n int, year int NOT NULL, id int NOT NULL);
        ALTER TABLE sale ATTACH PARTITION sale_2 FOR VALUES IN (2);
        CREATE TABLE city (id int PRIMARY KEY, n int); CREATE TABLE capital (PRIMARY KEY (id)) INHERITS (city)";
    let rows = "INSERT INTO sale VALUES (1, 1, 0), (2, 1, 0), (3, 2, 0); INSERT INTO city VALUES (1, 0); INSERT INTO capital VALUES (1, 5)";
    let [a, b] = net.star(schema, rows, &[]);
    a.sql("CREATE TABLE sale_3 PARTITION OF sale FOR VALUES IN (3); INSERT INTO sale_3 VALUES (4, 3, 0)");
    a.sql("UPDATE sale SET year = 2 WHERE id = 1; UPDATE sale_2 SET n = 9 WHERE id = 3; TRUNCATE sale_1; UPDATE city SET n = n + 1");
    assert_eq!(settle(&[&a, &b]), [0, 3], "b has no partition for the fourth sale");
    b.sql("CREATE TABLE sale_3 PARTITION OF sale FOR VALUES IN (3)");
    converge(&[&a, &b], "SELECT * FROM sale ORDER BY id", "1,2,0; 3,2,9; 4,3,0");
    a.sql("TRUNCATE sale_3; TRUNCATE ONLY city");
    converge(
        &[&a, &b],
        "SELECT tableoid::regclass::text, n FROM city UNION ALL SELECT 'sale', COUNT(*) FROM sale",
        "capital,6; sale,2",
    );
}

fn other_schemas_and_identities(net: &mut Net) {
    let schema = r#"CREATE SCHEMA "Back Office"; CREATE TABLE "Back Office".t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) STORED);
        CREATE TABLE t (id int PRIMARY KEY REFERENCES "Back Office".t); CREATE TABLE "T" (id int PRIMARY KEY)"#;
    let [a, b] = net.star(
        schema,
        r#"INSERT INTO "Back Office".t (n) VALUES (1); INSERT INTO t VALUES (1); INSERT INTO "T" VALUES (9)"#,
        &[],
    );
    let c = net.db("c");
    net.install(&c, &[]).expect(0);
    c.sql(r#"INSERT INTO "Back Office".t (n) VALUES (2)"#);
    converge(&[&a, &b, &c], r#"SELECT o.n, t.id, u.id FROM "Back Office".t o, t, "T" u ORDER BY 1"#, "1,1,9; 2,1,9");
    assert_eq!(b.rows(r#"SELECT twice FROM "Back Office".t ORDER BY 1"#), "2; 4");
}

fn deferred_constraints_hold_only_their_rows(net: &mut Net) {
    let schema = "CREATE TABLE entry (id int PRIMARY KEY, code int UNIQUE DEFERRABLE INITIALLY DEFERRED, amount int); CREATE TABLE memo (id int PRIMARY KEY)";
    let [a, b] = net.star(schema, "", &[]);
    b.sql("CREATE FUNCTION balanced() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             IF (SELECT SUM(amount) FROM entry) <> 0 THEN RAISE 'out of balance'; END IF; RETURN NULL; END $$;
           CREATE CONSTRAINT TRIGGER balanced AFTER INSERT ON entry INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION balanced();
           INSERT INTO entry VALUES (9, 9, 0)");
    a.sql("INSERT INTO entry VALUES (1, 1, 5), (2, 2, -5), (3, 9, 0)");
    settle(&[&a, &b]);
    a.sql("INSERT INTO entry VALUES (4, 4, 1); INSERT INTO memo VALUES (1)");
    assert_eq!(settle(&[&a, &b]), [3, 3]);
    assert_eq!(
        (b.rows("SELECT row_key FROM rpl_held ORDER BY 1"), b.number("SELECT COUNT(*) FROM entry, memo")),
        ("3; 4".into(), 3)
    );
}

fn rows_that_must_refer_to_each_other_at_once(net: &mut Net) {
    let schema = "CREATE TABLE store (id int PRIMARY KEY, manager int NOT NULL); CREATE TABLE staff (id int PRIMARY KEY, store int NOT NULL REFERENCES store);
        ALTER TABLE store ADD FOREIGN KEY (manager) REFERENCES staff";
    let [a, b] = net.star(schema, "WITH s AS (INSERT INTO store VALUES (1, 1)) INSERT INTO staff VALUES (1, 1)", &[]);
    converge(&[&a, &b], "SELECT * FROM store, staff", "1,1,1,1");
}

fn a_row_policy_is_named_and_never_hides_rows(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, &[]);
    a.sql("UPDATE item SET price = 8; ALTER TABLE item ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY");
    a.hubcap("sync", &[]).expect(1).says("row-level security");
    a.hubcap("check", &[]).expect(3).says("ALTER ROLE shop BYPASSRLS");
    assert_eq!(a.number("SELECT COUNT(*) FROM rpl_log_1"), 2);
}

fn legacy_encodings_hold_only_what_they_lack(net: &mut Net) {
    let [raw, russian] = [("raw", "SQL_ASCII"), ("russian", "WIN1251")].map(|(name, encoding)| {
        let db = net.db(name);
        let (mut admin, name) = (db.engine.admin(None), db.database());
        admin.run(&format!("DROP DATABASE {name}")).unwrap();
        admin
            .run(&format!("CREATE DATABASE {name} OWNER shop ENCODING '{encoding}' TEMPLATE template0 LOCALE 'C'"))
            .unwrap();
        db
    });
    raw.sql("CREATE TABLE t (k text PRIMARY KEY, v char(9)); INSERT INTO t VALUES ('a', E'caf\\xe9'), ('b', 'чай'), ('c', '😀'), ('😀', 'key')");
    net.install(&raw, &["--all"]).expect(0);
    net.install(&russian, &[]).expect(3).says("3 rows held");
    assert_eq!((settle(&[&raw, &russian]), russian.rows("SELECT * FROM t")), (vec![0, 3], "b,чай".into()));
}

fn a_sequence_with_a_low_limit_is_left_alone(net: &mut Net) {
    let a = net.db("a");
    a.sql("CREATE TABLE t (id int GENERATED BY DEFAULT AS IDENTITY (START 1000 MAXVALUE 9999) PRIMARY KEY)");
    net.install(&a, &["--all"]).expect(0).says("t.id is too narrow");
    assert_eq!(a.rows("SELECT nextval('t_id_seq')"), "1000");
}

fn tables_that_share_a_sequence_get_ids_apart(net: &mut Net) {
    let schema = "CREATE SEQUENCE ids; CREATE TABLE one (id bigint PRIMARY KEY DEFAULT nextval('ids'), stamp int);
        CREATE TABLE two (id int PRIMARY KEY DEFAULT nextval('ids'), mask0 int)";
    let [a, b] = net.star(schema, "", &[]);
    for _ in 0..2 {
        [&a, &b].iter().for_each(|node| node.sql("INSERT INTO one DEFAULT VALUES; INSERT INTO two DEFAULT VALUES"));
        a.sql("UPDATE one SET stamp = 1; UPDATE two SET mask0 = 1; SELECT setval('ids', 1)");
        assert_eq!(settle(&[&a, &b]), [0, 0]);
    }
    converge(&[&a, &b], "SELECT COUNT(DISTINCT id), SUM(stamp) FROM (TABLE one UNION ALL TABLE two) t", "8,6");
}
