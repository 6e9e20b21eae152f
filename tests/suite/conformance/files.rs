use std::fs;

use super::{ITEM, ITEMS, STOCK, TEA};
use crate::harness::{Db, Net, Run, command, converge};

crate::cases![
    files_replay_in_any_order_any_number_of_times,
    a_damaged_cut_or_foreign_file_is_refused_by_name,
    a_session_that_came_as_a_file_is_passed_on_to_the_hub,
    inspect_shows_header_and_rows,
    a_damaged_blob_on_the_hub_applies_nothing_and_is_replaced,
    a_joiner_calls_for_a_damaged_header_and_a_sound_copy_answers,
];

/// Three sessions of `a`, which the hub does not get.
fn sell_offline(a: &Db) -> Vec<String> {
    for _ in 0..3 {
        a.sql("UPDATE item SET stock = stock - 1 WHERE id = 1");
        a.hubcap("sync", &["--offline"]).expect(0);
    }
    a.archive().split_off(1)
}

fn files_replay_in_any_order_any_number_of_times(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    let files = sell_offline(&a);
    b.sql("UPDATE item SET stock = stock - 5 WHERE id = 1");
    b.hubcap("replay", &[&files[2], &files[0], &files[0]]).expect(1).says("missing: session 3 of a");
    assert_eq!(b.number("SELECT stock FROM item WHERE id = 1"), 4);
    let stick = net.path("stick");
    fs::create_dir_all(format!("{stick}/deeper")).unwrap();
    fs::copy(&files[1], format!("{stick}/deeper/RENAMED.BIN")).unwrap();
    for stray in ["notes.txt", "empty", "._a-000003.hubcap"] {
        fs::write(format!("{stick}/{stray}"), stray.strip_prefix("empty").unwrap_or(stray)).unwrap();
    }
    for _ in 0..2 {
        b.hubcap("replay", &[&stick, &files[0]]).expect(0);
        assert_eq!(b.number("SELECT stock FROM item WHERE id = 1"), 2);
    }
    converge(&[&a, &b], ITEMS, "1,tea,3,2; 2,jam,5,20");
}

fn a_damaged_cut_or_foreign_file_is_refused_by_name(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, STOCK);
    let good = fs::read(&sell_offline(&a)[0]).unwrap();
    let folder = net.path("damaged");
    fs::create_dir(&folder).unwrap();
    let mut variants = vec![[&good[..], b"\n"].concat()];
    for at in 0..good.len() {
        variants.push(good[..at].to_vec());
        variants.push([&good[..at], &[good[at] ^ 0x10], &good[at + 1..]].concat());
    }
    variants.iter().enumerate().for_each(|(nth, bytes)| fs::write(format!("{folder}/{nth}.hubcap"), bytes).unwrap());
    let run = b.hubcap("replay", &[&folder]).expect(1);
    assert!(
        (0..variants.len()).all(|nth| run.err.contains(&format!("refused {folder}/{nth}.hubcap: "))),
        "{}",
        run.err
    );

    let mut other = Net::new(&net.engines);
    let [stranger] = other.star(ITEM, TEA, &[]);
    b.hubcap("replay", &[&stranger.archive()[0]]).expect(1).says(&stranger.archive()[0]).says("another network");
    b.hubcap("replay", &[&net.path("nowhere")]).expect(1).says("no such file or folder");
    assert_eq!(b.rows(ITEMS), "1,tea,3,10; 2,jam,5,20");
}

fn a_session_that_came_as_a_file_is_passed_on_to_the_hub(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, STOCK);
    b.hubcap("replay", &[&sell_offline(&a)[0]]).expect(0);
    b.sql("DELETE FROM item WHERE id = 2");
    converge(&[&b, &c], ITEMS, "1,tea,3,9");
    converge(&[&a, &b, &c], ITEMS, "1,tea,3,7");
}

fn inspect_shows_header_and_rows(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, STOCK);
    a.sql("UPDATE item SET name = 'it''s', stock = 7 WHERE id = 1; DELETE FROM item WHERE id = 2");
    a.sync();
    let inspect =
        |flags: &[&str]| Run::of(command(net.dir.path(), &[&["inspect", &a.archive()[1]], flags].concat())).expect(0);
    inspect(&[]).says("Session 2 of a").says("item update 1 name='it''s', stock+=-3").says("item delete 2");
    let json = inspect(&["--json"]).json();
    assert_eq!((&json["header"]["session"], &json["rows"][0]["values"]["name"]), (&2.into(), &"it's".into()));
    assert_eq!((&json["rows"][0]["differences"]["stock"], &json["rows"][1]["op"]), (&(-3).into(), &"delete".into()));
}

fn a_joiner_calls_for_a_damaged_header_and_a_sound_copy_answers(net: &mut Net) {
    let ([a, b], c) = (net.star(ITEM, TEA, &[]), net.db("c"));
    net.hub.sql("UPDATE rpl_blob SET data = 'junk' WHERE session_number = 1 AND part = 0");
    b.sql(&format!(
        "UPDATE rpl_blob SET data = 'junk' WHERE origin = {} AND part = 1",
        a.number("SELECT origin FROM rpl_node")
    ));
    net.install(&c, &[]).expect(1).says("try once more");
    b.hubcap("sync", &[]).expect(3).says("damaged in this node's rpl_blob");
    a.sync().says("replaced session 1 of a");
    net.install(&c, &[]).expect(0);
    assert_eq!(c.rows(ITEMS), "1,tea,3,10; 2,jam,5,20");
}

fn a_damaged_blob_on_the_hub_applies_nothing_and_is_replaced(net: &mut Net) {
    let [a, b, c] = net.star(ITEM, TEA, &[]);
    a.sql("UPDATE item SET price = 8 WHERE id = 1");
    c.sql("UPDATE item SET price = 9 WHERE id = 2");
    [&c, &a, &c].iter().for_each(|node| _ = node.sync());
    net.hub.sql("UPDATE rpl_blob SET data = 'junk' WHERE session_number = 2 AND part = 1");
    b.hubcap("sync", &[]).expect(3).says("session 2 of a is damaged");
    assert_eq!(b.rows(ITEMS), "1,tea,3,10; 2,jam,9,20");
    // Its origin stays away, but c has had it since before the damage.
    c.sync().says("replaced session 2 of a");
    converge(&[&b, &c], ITEMS, "1,tea,8,10; 2,jam,9,20");
    assert_eq!(net.hub.number("SELECT COUNT(*) FROM rpl_hub_mail"), 0);
    super::prune(net, &[&a, &b, &c]);
}
