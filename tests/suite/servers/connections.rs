use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::Ordering;

use hubcap_model::Dialect;

use crate::conformance::{ITEM, ITEMS, TEA};
use crate::harness::{Db, Engine, Net, Run, converge};
use crate::proxy::{Fault, relay};

crate::cases![
    a_password_comes_from_the_address_a_variable_or_a_file,
    a_link_that_hangs_or_is_refused_exits_with_4,
    an_idle_sync_and_many_small_sessions_take_few_round_trips,
    a_large_session_crosses_a_link_that_keeps_breaking,
    an_address_may_have_several_hosts,
];

/// What Firebird has no counterpart of.
pub const TRANSPORTS: &[crate::Case] = &[
    ("tls_is_verified_unless_the_address_relaxes_it", tls_is_verified_unless_the_address_relaxes_it),
    ("a_unix_socket_works", a_unix_socket_works),
];

/// A SQLite node of the server's hub, with a change to send.
fn shop(net: &Net) -> Db {
    let a = net.db_on(Engine::SQLITE, "a");
    a.sql(&format!("{ITEM}; {TEA}"));
    net.install(&a, &["--all"]).expect(0);
    a.sql("UPDATE item SET price = 8");
    a
}

fn tls_is_verified_unless_the_address_relaxes_it(net: &mut Net) {
    let (a, authority) = (shop(net), std::env::var("HUBCAP_TEST_AUTHORITY").unwrap());
    let sync = |host: &str, options: &str| {
        a.hubcap("sync", &["--hub", &format!("{}?{options}", net.hub.address.replace("127.0.0.1", host))])
    };
    // This is 127.0.0.1 too, but hubcap takes it for another machine's name.
    sync("[::ffff:7f00:1]", "").expect(1).says("sslrootcert");
    sync("localhost", "sslmode=verify-full").expect(1).says("UnknownIssuer");
    sync("127.0.0.1", &format!("sslrootcert={authority}")).expect(1).says("not valid for name");
    sync("localhost", &format!("ssl-ca={authority}")).expect(0).says("uploaded");
    sync("127.0.0.1", &format!("ssl-mode=VERIFY_CA&ssl-ca={authority}")).expect(0);
    for mode in ["disable", "prefer", "require"] {
        sync("[::ffff:7f00:1]", &format!("sslmode={mode}")).expect(0);
    }
}

fn a_unix_socket_works(net: &mut Net) {
    let is_postgres = net.hub.engine.dialect == Dialect::Postgres;
    let socket = net
        .hub
        .engine
        .admin(None)
        .query(if is_postgres { "SHOW unix_socket_directories" } else { "SELECT @@socket" }, &[])
        .unwrap();
    let address = format!(
        "{}?{}={}",
        net.hub.address,
        if is_postgres { "host" } else { "socket" },
        socket[0][0].as_str().unwrap()
    );
    let a = shop(net);
    a.hubcap("install", &["--hub", &address]).expect(0).says("uploaded");
    a.sync();
    assert!(a.rows("SELECT hub FROM rpl_node").contains("@%2F"));
}

fn a_password_comes_from_the_address_a_variable_or_a_file(net: &mut Net) {
    const PASSWORD: &str = "p@ss:w/o#r?d é";
    let (hub, a) = (&net.hub, net.db_on(Engine::SQLITE, "a"));
    let is_postgres = hub.engine.dialect == Dialect::Postgres;
    hub.engine.account("guarded", PASSWORD);
    let (grant, usual_variable) = match hub.engine.dialect {
        Dialect::Postgres => ("GRANT CREATE ON SCHEMA public TO guarded", "PGPASSWORD"),
        Dialect::Firebird => ("GRANT CREATE TABLE TO guarded", "ISC_PASSWORD"),
        _ => ("GRANT ALL ON * TO guarded@localhost", "MYSQL_PWD"),
    };
    hub.sql(grant);
    a.sql(&format!("{ITEM}; {TEA}"));
    let installed = a
        .hubcap("install", &["--hub", &hub.address_for(&format!("guarded:{PASSWORD}")), "--node", "a", "--all"])
        .expect(0)
        .says(".hubcap_pass");
    let refused = a.hubcap("sync", &[]).expect(1).says(".hubcap_pass");
    let stored = String::from_utf8_lossy(&std::fs::read(&a.address).unwrap()).into_owned();
    assert!(
        [installed.out, installed.err, refused.err, stored]
            .iter()
            .all(|text| !text.contains("p@ss") && !text.contains("p%40ss"))
    );

    for variable in ["HUBCAP_HUB_PASSWORD", usual_variable] {
        let mut sync = a.command("sync", &[]);
        sync.env(variable, PASSWORD);
        Run::of(sync).expect(0);
    }
    let file = net.path(if is_postgres { ".pgpass" } else { ".hubcap_pass" });
    let lines = format!(
        "\u{feff}# shops\r\nelsewhere:*:*:guarded:wrong\r\n127.0.0.1:{}:*:guarded:{}\r\n",
        hub.port(),
        PASSWORD.replace(':', "\\:")
    );
    std::fs::write(&file, lines).unwrap();
    for (mode, code) in [(0o644, 1), (0o600, 0)] {
        std::fs::set_permissions(&file, PermissionsExt::from_mode(mode)).unwrap();
        a.hubcap("sync", &[]).expect(code);
    }
}

fn a_link_that_hangs_or_is_refused_exits_with_4(net: &mut Net) {
    let a = shop(net);
    a.sql("INSERT INTO item VALUES (3, hex(randomblob(20000)), 1, 1)");
    for limit in [0, 300, 1500, 9000] {
        let (address, _) = relay(&net.hub, Fault::StallAfter(limit));
        a.hubcap("sync", &["--hub", &format!("{address}?timeout=1")]).expect(4);
    }
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    a.hubcap("sync", &["--hub", &net.hub.address.replace(&format!(":{}/", net.hub.port()), &format!(":{closed}/"))])
        .expect(4);
    a.hubcap("sync", &["--hub", &format!("{}_typo", net.hub.address)]).expect(1).says("check its name");
    let b = net.db_on(Engine::SQLITE, "b");
    net.install(&b, &[]).expect(0);
    converge(&[&a, &b], ITEMS, &a.rows(ITEMS));
}

fn an_idle_sync_and_many_small_sessions_take_few_round_trips(net: &mut Net) {
    let a = shop(net);
    let others: Vec<_> = (1..12).map(|nth| net.db_on(Engine::SQLITE, &format!("shop{nth}"))).collect();
    others.iter().for_each(|node| _ = net.install(node, &[]).expect(0));
    a.sync();
    let cost = |node: &Db| {
        let (address, traffic) = relay(&net.hub, Fault::None);
        node.hubcap("sync", &["--hub", &address]).expect(0);
        (traffic.turns.load(Ordering::SeqCst) / 2, traffic.bytes.load(Ordering::SeqCst))
    };
    // A sync that begins a new hour also hands in the last one.
    let (idle, bytes) = cost(&a).min(cost(&a));
    // Logging in takes one round trip on PostgreSQL without a password, and up to two on MySQL. Firebird takes five,
    // and one to detach.
    let login = if net.hub.engine.dialect == Dialect::Firebird { (6, 1200) } else { (2, 0) };
    assert!(idle <= login.0 + 3 && bytes <= login.1 + 4096, "{idle} round trips, {bytes} bytes");
    for _ in 0..100 {
        a.sql("UPDATE item SET price = price + 1");
        a.hubcap("sync", &["--offline"]).expect(0);
    }
    let (up, down) = (cost(&a).0, cost(&others[0]).0);
    assert!(up.max(down) <= idle + 10, "{up} round trips up and {down} down, against {idle}");
}

fn a_large_session_crosses_a_link_that_keeps_breaking(net: &mut Net) {
    let megabytes: usize = std::env::var("HUBCAP_MEGABYTES").map_or(8, |text| text.parse().unwrap());
    let [a, b] = ["a", "b"].map(|name| net.db_on(Engine::SQLITE, name));
    a.sql("CREATE TABLE scan (id INTEGER PRIMARY KEY, bytes BLOB)");
    [&a, &b].iter().for_each(|node| _ = net.install(node, &["--all"]).expect(0));
    a.sql(&format!("INSERT INTO scan VALUES (1, randomblob({0})), (2, randomblob({0}))", megabytes * 500_000));
    for node in [&a, &b] {
        let (address, traffic) = relay(&net.hub, Fault::CutAfter(2_000_000));
        node.hubcap("sync", &["--hub", &address]).expect(0);
        let sent = traffic.bytes.load(Ordering::SeqCst);
        eprintln!("{sent} bytes for {megabytes} MB");
        assert!(sent <= megabytes * 1_200_000);
    }
    assert!(a.query("SELECT * FROM scan") == b.query("SELECT * FROM scan"));
}

fn an_address_may_have_several_hosts(net: &mut Net) {
    let a = shop(net);
    let (broken, _traffic) = relay(&net.hub, Fault::CutAfter(0));
    let first = broken.split_once('@').unwrap().1.split_once('/').unwrap().0;
    a.hubcap("install", &["--hub", &net.hub.address.replacen('@', &format!("@{first}, "), 1)]).expect(0);
    a.sql("UPDATE item SET price = 9");
    a.sync().says("uploaded 1 session");
    assert!(a.rows("SELECT hub FROM rpl_node").contains(&format!("@{first},127.0.0.1:")));
}
