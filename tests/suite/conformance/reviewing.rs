use serde_json::json;

use super::{ITEM, ITEMS, TEA};
use crate::harness::{Net, converge, settle};

crate::cases![
    a_restored_value_and_its_settlement_reach_every_node,
    a_held_row_can_be_retried_or_discarded,
    status_shows_backlog_and_silence,
    the_hub_of_another_network_is_refused,
];

fn a_restored_value_and_its_settlement_reach_every_node(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, &[]);
    a.sql("UPDATE item SET price = 8");
    b.sql("UPDATE item SET price = 9");
    b.skew(60_000);
    settle(&[&a, &b, &c]);
    c.hubcap("conflicts", &[]).expect(0).says("lost, from a: 8").says("kept, from b: 9");
    let listed = c.conflicts();
    let first = listed["conflicts"].as_array().unwrap().iter().find(|conflict| conflict["key"] == json!([1])).unwrap();
    assert_eq!((&first["lost"], &first["kept"], &first["column"]), (&json!(8), &json!(9), &json!("price")));
    c.hubcap("conflicts", &["restore", &first["id"].as_str().unwrap()[..8]]).expect(0);
    c.hubcap("conflicts", &["restore", "zzz"]).expect(1).says("there is no open conflict zzz");
    converge(&[&a, &b, &c], ITEMS, "1,tea,8,10; 2,jam,9,20");
    a.hubcap("conflicts", &["dismiss", &a.only("conflicts")]).expect(0);
    converge(&[&a, &b, &c], "SELECT COUNT(*) FROM rpl_conflicts WHERE settled = 0", "0");
}

fn a_held_row_can_be_retried_or_discarded(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    b.sql("CREATE UNIQUE INDEX by_name ON item (name)");
    settle(&[&a, &b]);
    a.sql("INSERT INTO item VALUES (3, 'tea', 1, 1)");
    assert_eq!(settle(&[&a, &b]), [0, 3]);
    b.hubcap("conflicts", &[]).expect(3).says("item row 3").says("insert from a: name='tea'");
    a.hubcap("status", &[]).expect(3).says("b holds 1 row");
    b.hubcap("conflicts", &["retry", &b.only("held")]).expect(3);
    b.sql("UPDATE item SET name = 'old tea' WHERE id = 1");
    b.hubcap("conflicts", &["retry"]).expect(0).says("wrote 1 held row");

    a.sql("INSERT INTO item VALUES (4, 'jam', 1, 1)");
    settle(&[&a, &b]);
    b.hubcap("conflicts", &["discard", &b.only("held")]).expect(0);
    a.sql("UPDATE item SET price = 2 WHERE id = 4");
    assert_eq!(settle(&[&a, &b]), [0, 0]);
    assert_eq!((a.number("SELECT COUNT(*) FROM item"), b.number("SELECT COUNT(*) FROM item")), (4, 3));
    assert_eq!(b.conflicts(), json!({ "conflicts": [], "held": [] }));
}

fn status_shows_backlog_and_silence(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.sql("UPDATE item SET price = 8");
    a.sync();
    a.sql("UPDATE item SET price = 9");
    a.hubcap("sync", &["--offline"]).expect(0);
    a.sql("DELETE FROM item WHERE id = 1");
    let status = a.hubcap("status", &["--json"]).expect(0).json();
    assert_eq!((&status["unpacked_changes"], &status["sessions_to_upload"]), (&json!(1), &json!(1)));
    assert_eq!((&status["nodes"][1]["name"], &status["nodes"][1]["backlog"]), (&json!("b"), &json!(1)));
    net.hub.sql("UPDATE rpl_hub_nodes SET last_contact = last_contact - 200000000 WHERE name = 'b'");
    net.hub.hubcap("status", &[]).expect(3).says("b has not synced for 2 days");
    b.sync();
    assert_eq!(net.hub.hubcap("status", &["--json"]).expect(0).json()["nodes"][1]["backlog"], 0);
}

fn the_hub_of_another_network_is_refused(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, &[]);
    let mut other = Net::new(&net.engines);
    let [_stranger] = other.star(ITEM, TEA, &[]);
    a.sql("UPDATE item SET price = 8");
    a.hubcap("sync", &["--hub", &other.hub.address]).expect(1).says("another network");
    a.hubcap("sync", &["--hub", &net.hub.address]).expect(0).says("uploaded 1 session");
}
