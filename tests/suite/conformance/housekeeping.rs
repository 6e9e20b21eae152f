//! Pruning, and the history that is kept.

use super::{ITEM, ITEMS, STOCK, TEA};
use crate::harness::{Db, Net, converge, settle};

crate::cases![
    nothing_grows_with_the_networks_age,
    pruning_waits_for_a_node_that_is_behind,
    an_edit_beats_a_pruned_stamp_from_the_future,
    history_shows_who_changed_what
];

/// Has the network keep no session longer than it must, and syncs until the hub has none.
#[track_caller]
pub fn prune(net: &Net, nodes: &[&Db]) {
    net.hub.hubcap("retention", &["--sessions", "0s"]).expect(0);
    for _ in 0..3 {
        settle(nodes);
    }
    assert_eq!(net.hub.rows("SELECT origin, session_number FROM rpl_blob WHERE holder > 0"), "");
}

/// The rows of all the tables that could grow with the network's age.
fn bulk(db: &Db, tables: &[&str]) -> i64 {
    tables.iter().map(|table| db.number(&format!("SELECT COUNT(*) FROM rpl_{table}"))).sum()
}

fn nothing_grows_with_the_networks_age(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    net.hub.hubcap("retention", &[]).expect(0).says("sessions  14d");
    a.hubcap("retention", &["--sessions", "0s", "--files", "0s"]).expect(0);
    let mut sizes = Vec::new();
    for round in 0..12 {
        [&a, &b]
            .iter()
            .for_each(|node| node.sql(&format!("UPDATE item SET stock = stock - 1, name = '{}{round}'", node.name)));
        [&a, &b].iter().for_each(|node| _ = node.sync());
        a.hubcap("conflicts", &["dismiss", "--all"]).expect(0);
        let node = bulk(&a, &["blob", "sessions", "received", "conflicts", "held", "databases"]);
        sizes.push((node, bulk(&net.hub, &["blob", "hub_nodes", "hub_mail"]), a.archive().len()));
    }
    assert_eq!(sizes[5], sizes[11], "{sizes:?}");
    converge(&[&a, &b], "SELECT stock FROM item ORDER BY id", "-14; -4");
}

fn pruning_waits_for_a_node_that_is_behind(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, &[]);
    net.hub.hubcap("retention", &["--sessions", "0s", "--files", "0s"]).expect(0);
    c.sql("UPDATE item SET price = 9 WHERE id = 1");
    c.skew(-60_000);
    a.sql("UPDATE item SET price = 8 WHERE id = 1");
    for _ in 0..3 {
        settle(&[&a, &b]);
    }
    net.hub.hubcap("status", &[]).expect(0).says("Pruning waits for c");
    assert_eq!(a.archive().len(), 1);
    converge(&[&c, &a, &b], ITEMS, "1,tea,8,10; 2,jam,5,20");
    prune(net, &[&a, &b, &c]);
    assert_eq!((a.archive().len(), b.rows("SELECT lost_value FROM rpl_conflicts")), (0, "9".into()));
}

fn an_edit_beats_a_pruned_stamp_from_the_future(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, &[]);
    a.sql("UPDATE item SET price = 7");
    a.skew(1_000_000_000_000);
    settle(&[&a, &b, &c]);
    net.hub.hubcap("retention", &["--sessions", "0s"]).expect(0);
    // Only b prunes it, and so only b cannot stamp above it.
    for _ in 0..2 {
        b.sync();
    }
    assert_eq!((b.number("SELECT COUNT(*) FROM rpl_received"), c.number("SELECT COUNT(*) FROM rpl_received")), (0, 2));
    b.sql("UPDATE item SET price = 8");
    c.sql("DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (2, 'new', 8, 0); UPDATE item SET name = 'chai' WHERE id = 1");
    converge(&[&b, &c, &a], ITEMS, "1,chai,8,10; 2,new,8,0");
}

fn history_shows_who_changed_what(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    a.sql("UPDATE item SET name = '=1+1', stock = stock - 11 WHERE id = 1");
    prune(net, &[&a, &b]);
    net.hub.hubcap("retention", &["--sessions", "1d"]).expect(0);
    b.sql("DELETE FROM item");
    settle(&[&a, &b]);
    let said = a.hubcap("history", &["ITEM", " 1"]).expect(0).out;
    let lines: Vec<_> = said.lines().map(|line| line.split_once(' ').unwrap().1).collect();
    assert_eq!(
        lines,
        ["a item insert 1 name='tea', price=3, stock=10", "a item update 1 name='=1+1', stock+=-11", "b item delete 1"]
    );
    let sheet =
        a.hubcap("history", &["--csv"]).expect(0).says(r#""update","name","'=1+1""#).says(r#""stock",-1,-11"#).out;
    assert!(sheet.starts_with('\u{feff}'));
    assert_eq!(b.hubcap("history", &["--json"]).json()[1]["key"][0], 2);
    a.hubcap("history", &["itme"]).expect(1).says("it has item");
}
