//! What the hub's owner, or another node, cannot do.

use std::os::unix::fs::PermissionsExt;

use hubcap_model::Value;

use super::{ITEM, ITEMS, TEA, prune};
use crate::harness::{Db, Net, Run, command, converge, settle};

crate::cases![
    a_key_hides_rows_from_the_hub_and_from_files,
    the_hub_cannot_forge_swap_or_reorder,
    a_key_is_rotated_while_a_shop_is_offline,
    a_running_network_takes_a_key,
    a_peers_definition_reaches_nothing_private,
    what_went_out_under_a_wrong_key_is_sent_again,
    a_joiner_calls_for_what_went_out_under_a_wrong_key,
];

fn keygen(net: &Net, arguments: &[&str]) -> Run {
    Run::of(command(net.dir.path(), &[&["keygen"], arguments].concat()))
}

/// Each has a copy of the key file, `NAME.key`.
fn keyed(net: &mut Net) -> [Db; 2] {
    keygen(net, &["a.key"]).expect(0);
    let saved_by_notepad = format!(
        "\u{feff}{}",
        std::fs::read_to_string(net.path("a.key")).unwrap().to_uppercase().replace('\n', " \r\n")
    );
    std::fs::write(net.path("b.key"), saved_by_notepad).unwrap();
    let [a, b] = [net.db("a"), net.db("b")];
    a.sql(&format!("{ITEM}; {TEA}"));
    net.install(&a, &["--all", "--key-file", "a.key"]).expect(0);
    net.install(&b, &[]).expect(1).says("--key-file");
    net.install(&b, &["--key-file", "b.key"]).expect(0);
    [a, b]
}

fn a_key_hides_rows_from_the_hub_and_from_files(net: &mut Net) {
    const SECRET: &str = "q7Zr9XkLw2Vb";
    let shows = |net: &Net, a: &Db| {
        a.sql(&format!("UPDATE item SET name = '{SECRET}' WHERE id = 1"));
        a.sync();
        let has_secret = |bytes: &[u8]| bytes.windows(SECRET.len()).any(|window| window == SECRET.as_bytes());
        let on_hub = net
            .hub
            .query("SELECT data FROM rpl_blob")
            .concat()
            .iter()
            .any(|data| matches!(data, Value::Blob(bytes) if has_secret(bytes)));
        (on_hub, has_secret(&std::fs::read(&a.archive()[1]).unwrap()))
    };
    let mut plain = Net::new(&net.engines);
    let [open] = plain.star(ITEM, TEA, &[]);
    let [a, b] = keyed(net);
    assert_eq!([shows(&plain, &open), shows(net, &a)], [(true, true), (false, false)]);
    keygen(net, &["a.key"]).expect(1).says("--rotate");
    for file in [net.path("a.key"), a.archive()[1].clone()] {
        assert_eq!(std::fs::metadata(file).unwrap().permissions().mode() & 0o077, 0);
    }
    let inspect = |flags: &[&str]| Run::of(command(net.dir.path(), &[&["inspect", &a.archive()[1]], flags].concat()));
    inspect(&[]).expect(1).says("--key-file");
    inspect(&["--key-file", "a.key"]).expect(0).says(SECRET);
    b.hubcap("replay", &[&a.archive()[1]]).expect(0);
    prune(net, &[&a, &b]);
    let c = net.db("c");
    net.install(&c, &["--key-file", "a.key"]).expect(4);
    converge(&[&a, &b, &c], "SELECT name FROM item WHERE id = 1", SECRET);
    a.hubcap("history", &[]).expect(0).says(SECRET);
}

fn the_hub_cannot_forge_swap_or_reorder(net: &mut Net) {
    let [a, b] = keyed(net);
    for price in [7, 8] {
        a.sql(&format!("UPDATE item SET price = {price}"));
        a.sync();
    }
    // A node keeps its headers unencrypted, so this is a sound session that only lacks the key's seal.
    let plain = a.query("SELECT data FROM rpl_blob WHERE holder = 0 AND session_number = 2 AND part = 0").concat();
    let part = |session, part| {
        net.hub.query(&format!("SELECT data FROM rpl_blob WHERE session_number = {session} AND part = {part}")).concat()
    };
    let mut flipped = part(2, 0);
    if let Value::Blob(bytes) = &mut flipped[0] {
        bytes[60] ^= 1;
    }
    let forgeries = [
        (0, plain, "it is not encrypted"),
        (0, flipped, "forged"),
        (0, part(3, 0), "another session stands in its place"),
        (1, part(3, 1), "checksum"),
    ];
    for (number, data, words) in forgeries {
        let put = |data: &[Value]| {
            net.hub
                .connect()
                .query(&format!("UPDATE rpl_blob SET data = ? WHERE session_number = 2 AND part = {number}"), data)
                .unwrap()
        };
        let genuine = part(2, number);
        put(&data);
        b.hubcap("sync", &[]).expect(3).says(words);
        assert_eq!(b.rows(ITEMS), "1,tea,3,10; 2,jam,5,20");
        put(&genuine);
    }
    converge(&[&b, &a], "SELECT DISTINCT price FROM item", "8");
}

fn a_key_is_rotated_while_a_shop_is_offline(net: &mut Net) {
    let [a, b] = keyed(net);
    keygen(net, &["a.key", "--rotate"]).expect(0);
    a.sql("UPDATE item SET price = 8 WHERE id = 1");
    b.sql("UPDATE item SET price = 9 WHERE id = 2");
    a.sync();
    b.hubcap("sync", &[]).expect(3).says("get the network's current key file");
    assert!(!a.sync().out.contains("uploaded"));
    assert_eq!([&a, &b].map(|node| node.rows("SELECT price FROM item ORDER BY id")), ["8; 9", "3; 9"]);
    std::fs::copy(net.path("a.key"), net.path("b.key")).unwrap();
    converge(&[&b, &a], "SELECT price FROM item ORDER BY id", "8; 9");
}

fn a_running_network_takes_a_key(net: &mut Net) {
    let ([a, b], c) = (net.star(ITEM, TEA, &[]), net.db("c"));
    prune(net, &[&a, &b]);
    keygen(net, &["a.key"]).expect(0);
    a.sql("UPDATE item SET name = 'SECRETqzx' WHERE id = 1");
    [&a, &b].iter().for_each(|node| _ = node.hubcap("install", &["--key-file", "a.key"]).expect(0));
    a.sync();
    let stored = net.hub.query("SELECT data FROM rpl_blob");
    let shows =
        |row: &Vec<Value>| matches!(&row[0], Value::Blob(bytes) if bytes.windows(9).any(|text| text == b"SECRETqzx"));
    assert!(!stored.is_empty() && !stored.iter().any(shows));
    net.install(&c, &["--key-file", "a.key"]).expect(4);
    converge(&[&a, &b, &c], "SELECT name FROM item WHERE id = 1", "SECRETqzx");
}

fn a_peers_definition_reaches_nothing_private(net: &mut Net) {
    let ([a], peer) = (net.star(ITEM, TEA, &[]), net.db_on(crate::harness::Engine::SQLITE, "peer"));
    a.sql("CREATE TABLE secret (id INTEGER PRIMARY KEY); INSERT INTO secret VALUES (1)");
    net.install(&peer, &[]).expect(0);
    peer.sql(
        r#"CREATE TABLE secret (id INTEGER PRIMARY KEY); INSERT INTO secret VALUES (2);
        CREATE TABLE "t`"";DROP TABLE secret;--" (id INTEGER PRIMARY KEY, probe INTEGER REFERENCES secret,
          "c'){x}?" "TEXT); DROP TABLE secret; --" DEFAULT '\''); DROP TABLE secret; --');
        INSERT INTO "t`"";DROP TABLE secret;--" (id, probe) VALUES (1, 2)"#,
    );
    peer.hubcap("tables", &["add", "secret", "t`\";DROP TABLE secret;--"]).expect(0);
    a.sync().says("created t`").says("stays private");
    assert_eq!(a.rows("SELECT * FROM secret"), "1");
    let catalogue = a.connect().catalogue().unwrap();
    let created = catalogue.table("t`\";DROP TABLE secret;--").unwrap();
    assert_eq!((created.columns.len(), created.foreign_keys.len()), (3, 0));
}

fn what_went_out_under_a_wrong_key_is_sent_again(net: &mut Net) {
    let [a, b] = keyed(net);
    keygen(net, &["other.key"]).expect(0);
    b.hubcap("install", &["--key-file", "other.key"]).expect(1).says("none of this node's keys");
    std::fs::copy(net.path("other.key"), net.path("b.key")).unwrap();
    b.sql("UPDATE item SET price = 9 WHERE id = 2");
    a.sql("UPDATE item SET price = 8 WHERE id = 1");
    assert_eq!(settle(&[&b, &a]), [3, 3]);
    std::fs::copy(net.path("a.key"), net.path("b.key")).unwrap();
    converge(&[&b, &a], "SELECT price FROM item ORDER BY id", "8; 9");
    assert_eq!(net.hub.number("SELECT COUNT(*) FROM rpl_hub_mail"), 0);
}

fn a_joiner_calls_for_what_went_out_under_a_wrong_key(net: &mut Net) {
    let ([a, b], c) = (keyed(net), net.db("c"));
    keygen(net, &["other.key"]).expect(0);
    net.install(&c, &["--key-file", "other.key"]).expect(1);
    assert_eq!(net.hub.number("SELECT COUNT(*) FROM rpl_hub_mail"), 0);
    std::fs::copy(net.path("other.key"), net.path("b.key")).unwrap();
    b.sql("UPDATE item SET price = 9");
    b.sync();
    std::fs::copy(net.path("a.key"), net.path("b.key")).unwrap();
    net.install(&c, &["--key-file", "a.key"]).expect(1);
    b.sync().says("replaced session 1");
    net.install(&c, &["--key-file", "a.key"]).expect(0);
    converge(&[&a, &b, &c], "SELECT DISTINCT price FROM item", "9");
}
