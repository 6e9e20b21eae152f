//! Values and names between engines.

use crate::harness::{Db, Engine, Net, converge, settle};

crate::cases![
    values_keep_their_meaning_between_engines,
    a_value_that_does_not_fit_is_held_with_its_reason,
    a_sqlite_shop_moves_to_a_server_with_one_install,
    what_another_engine_would_refuse_in_a_definition_is_listed,
    install_says_how_long_narrow_ids_will_last,
];

fn one_of_each(net: &Net) -> [Db; 3] {
    [Engine::POSTGRES, Engine::MARIADB, Engine::SQLITE].map(|engine| net.db_on(engine, engine.name))
}

fn values_keep_their_meaning_between_engines(net: &mut Net) {
    let [postgres, mariadb, sqlite] = one_of_each(net);
    postgres.sql(
        "CREATE TABLE t (id numeric(10,1) PRIMARY KEY, paid boolean, price numeric(10,2), long numeric(30,10), naive timestamp, instant timestamptz, ratio real, raw bytea);
         INSERT INTO t VALUES (1, true, 0.10, 12345678901234567890.0123456789, '2026-03-29 02:30:00.5', '2026-01-01 12:00:00+02', 0.1, '\\x00ff')",
    );
    net.install(&postgres, &["--all"]).expect(0);
    [&mariadb, &sqlite].iter().for_each(|node| _ = net.install(node, &[]).expect(0));
    sqlite.sql("INSERT INTO t VALUES (2.5, 0, 0.1 + 0.2, '0.0000000001', '2026-03-29T02:30', '2026-01-01T12:00:00+02:00', 0.5, x'')");
    mariadb.sql("SET time_zone = '+03:00'; UPDATE t SET instant = '2026-01-01 14:00:00', price = price + 1");
    let expected = "1,1,1.1,12345678901234567890.0123456789,2026-03-29 02:30:00.5,x'00ff'; 2.5,0,0.3,0.0000000001,2026-03-29 02:30:00,x''";
    assert_eq!(settle(&[&sqlite, &mariadb, &postgres]), [0, 0, 0]);
    for server in [&postgres, &mariadb] {
        assert_eq!(server.rows("SELECT id, paid, price, \"long\", naive, raw FROM t ORDER BY id"), expected);
    }
    assert_eq!(postgres.rows("SELECT extract(epoch FROM instant) FROM t ORDER BY id"), "1767265200; 1767261600");
    assert_eq!(mariadb.rows("SELECT UNIX_TIMESTAMP(instant) FROM t ORDER BY id"), "1767265200; 1767261600");
    assert_eq!(
        sqlite.rows("SELECT long, unixepoch(instant), ratio, typeof(price) FROM t WHERE id = 1"),
        "12345678901234567890.0123456789,1767265200,0.1,real"
    );
}

fn a_value_that_does_not_fit_is_held_with_its_reason(net: &mut Net) {
    let [postgres, mariadb, sqlite] = one_of_each(net);
    sqlite.sql("CREATE TABLE T (K TEXT NOT NULL PRIMARY KEY, Name TEXT, Price NUMERIC, Day TEXT, N INT)");
    let narrow = "CREATE TABLE t (k VARCHAR(9) PRIMARY KEY, name VARCHAR(5), price NUMERIC(5,2), day DATE, n SMALLINT)";
    postgres.sql(narrow);
    mariadb.sql(&format!("{narrow} CHARACTER SET latin1"));
    net.install(&sqlite, &["--all"]).expect(0);
    [&postgres, &mariadb].iter().for_each(|node| _ = net.install(node, &[]).expect(0));
    sqlite.sql(
        "INSERT INTO T (K, Name) VALUES ('fits', 'é'), ('long', 'sixsix'), ('blanks', 'five  '), ('nul', 'a' || char(0)), ('emoji', '😀'), ('😀', 'key');
         INSERT INTO T (K, Price) VALUES ('fine', 0.005), ('large', 1000), ('word', 'free');
         INSERT INTO T (K, Day) VALUES ('slashes', '01/02/2026'), ('clock', '2026-01-02 03:04'); INSERT INTO T (K, N) VALUES ('wide', 40000), ('half', 1.5)",
    );
    assert_eq!(settle(&[&sqlite, &postgres, &mariadb]), [0, 3, 3]);
    assert_eq!(postgres.rows("SELECT k, name FROM t ORDER BY k COLLATE \"C\""), "emoji,😀; fits,é; 😀,key");
    assert_eq!(mariadb.rows("SELECT k, HEX(name) FROM t ORDER BY k"), "fits,E9; nul,6100");
    postgres
        .hubcap("conflicts", &[])
        .says("'sixsix' is too long for column name")
        .says("0.005 has more digits than the column keeps");
    sqlite.sql("DELETE FROM T WHERE K NOT IN ('fits', 'long'); UPDATE T SET Name = 'short' WHERE K = 'long'");
    converge(&[&sqlite, &postgres, &mariadb], "SELECT k, name FROM t ORDER BY k", "fits,é; long,short");
}

fn a_sqlite_shop_moves_to_a_server_with_one_install(net: &mut Net) {
    let [postgres, mariadb, sqlite] = one_of_each(net);
    sqlite.sql(
        "CREATE TABLE Customer (Id INTEGER PRIMARY KEY, Email TEXT NOT NULL UNIQUE, Note TEXT DEFAULT 'none', Active BOOLEAN DEFAULT 1,
           Since DATETIME DEFAULT CURRENT_TIMESTAMP, Token TEXT DEFAULT (hex(randomblob(4))));
         CREATE INDEX ByNote ON Customer (Note);
         CREATE TABLE Bill (Id INTEGER PRIMARY KEY, CustomerId REFERENCES Customer ON DELETE CASCADE, Total NUMERIC(8,2));
         INSERT INTO Customer (Email) VALUES ('a'), ('A'), ('a '); INSERT INTO Bill VALUES (1, 1, 9.95)",
    );
    net.install(&sqlite, &["--all"]).expect(0);
    for server in [&postgres, &mariadb] {
        net.install(server, &[]).expect(0).says("the default of Token");
        server.sql(&format!("INSERT INTO Customer (Email) VALUES ('{}')", server.name));
    }
    postgres.sql("DELETE FROM Customer WHERE Id = 1");
    let everyone = "SELECT COUNT(*), COUNT(Since), MIN(Note), (SELECT COUNT(*) FROM Bill) FROM Customer WHERE Active";
    converge(&[&sqlite, &postgres, &mariadb], everyone, "4,4,none,0");
}

fn install_says_how_long_narrow_ids_will_last(net: &mut Net) {
    let [postgres, mariadb, sqlite] = one_of_each(net);
    postgres.sql("CREATE TABLE sale (id {auto32})");
    net.install(&postgres, &["--all"]).expect(0);
    assert!(!net.install(&mariadb, &[]).expect(0).out.contains("may last"));
    net.install(&sqlite, &[]).expect(0).says("sale.id may last only about").says("BIGINT");
    sqlite.sql("INSERT INTO sale VALUES (2000000000)");
    sqlite.hubcap("status", &[]).expect(3).says("--wide-ids");
    postgres.sql("ALTER TABLE sale ALTER id TYPE bigint; ALTER SEQUENCE sale_id_seq AS bigint");
    mariadb.sql("ALTER TABLE sale MODIFY id BIGINT AUTO_INCREMENT");
    let nodes = [&postgres, &mariadb, &sqlite];
    nodes.iter().for_each(|node| _ = node.hubcap("install", &["--wide-ids"]).expect(0));
    sqlite.sql("INSERT INTO sale VALUES (5000000000)");
    converge(&nodes, "SELECT MAX(id) FROM sale", "5000000000");
    sqlite.hubcap("status", &[]).expect(0);
}

fn what_another_engine_would_refuse_in_a_definition_is_listed(net: &mut Net) {
    let [postgres, mariadb, _] = one_of_each(net);
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, up int NOT NULL REFERENCES t ON DELETE SET NULL, far timestamptz DEFAULT '2099-01-01')");
    mariadb
        .sql("CREATE TABLE u (id INT PRIMARY KEY, d DATE NOT NULL DEFAULT '0000-00-00', e DATE DEFAULT '2026-01-31')");
    net.install(&postgres, &["--all"]).expect(0);
    net.install(&mariadb, &["--all"]).expect(0).says("t: SET NULL in the foreign key").says("t: the default of far");
    postgres.sync();
    postgres.hubcap("install", &["--table", "u"]).expect(0).says("u: the default of d");
    postgres.sql("INSERT INTO u (id, d) VALUES (1, '2026-01-01')");
    converge(&[&postgres, &mariadb], "SELECT e FROM u", "2026-01-31");
}

/// Needs two MySQL servers, since a lane is a whole server's.
pub fn ranges_and_lanes_spend_few_ids(net: &mut Net) {
    const ROUNDS: u8 = 10;
    let [a, b, c] = net.star("CREATE TABLE sale (id {auto32}, n INTEGER)", "", &[]);
    let nodes = [&a, &b, &c];
    let trade = || {
        for node in nodes.iter().cycle().take(3 * usize::from(ROUNDS)) {
            node.disconnect();
            node.sql("INSERT INTO sale (n) VALUES (1), (2)");
        }
        settle(&nodes);
        a.number("SELECT MAX(id) FROM sale")
    };
    trade();
    let before = trade();
    assert!(trade() - before <= 32 * (2 * i64::from(ROUNDS) + 1), "a sync makes no lane leap");
    converge(&nodes, "SELECT COUNT(*) FROM sale", &(18 * ROUNDS).to_string());
}
