use super::{Fox, pair};
use crate::harness::{Net, Running, converge, settle, wait_until};

crate::cases![
    every_type_is_read_exactly,
    a_programs_edits_travel_and_a_pack_changes_nothing,
    duplicate_and_unreadable_records_are_reported_and_stay_as_they_were,
    a_file_that_is_missing_or_half_written_deletes_nothing,
    a_locked_table_is_waited_for,
    a_change_of_structure_is_followed,
    text_without_a_code_page_is_not_guessed,
    what_a_folder_cannot_do_is_refused,
    a_running_node_notices_the_files,
    the_foxpro_page_runs_as_written,
    a_blank_key_and_a_new_code_page_mark,
    a_last_record_in_doubt_is_named,
];

const ITEM: &str = "item = Table('Item', 'code C6, price N8.2, note M')";
const ROWS: &str = "item.create(('a', '1.50', 'one'), ('b', '2.00', None), ('c', None, 'three'))";
const ITEMS: &str = "SELECT * FROM item ORDER BY code";
const AS_CREATED: &str = "a,1.5,one; b,2,; c,NULL,three";
const KEY: &[&str] = &["--key", " ITEM.dbf = Code "];

fn shop(net: &mut Net) -> (Fox, crate::harness::Db) {
    let fox = Fox::new(net, "fox", ITEM);
    fox.program(ROWS);
    let web = pair(net, &fox, KEY);
    (fox, web)
}

fn every_type_is_read_exactly(net: &mut Net) {
    let fox = Fox::new(net, "fox", "");
    fox.program(
        r"Table('t', 'id I, c C8, n N20.4, y Y, b B, d D, t T, l L, m M, g G, nc C2?, ni I?', 0xC9).create(
    (-1, '  Щи', '123456789012345.6789', 2**63 - 1, 0.1, '20240229', (2460370, 1250), 'y', ' два\r\n ', None, None, None),
    (2, '', '-.5', -1, 0, None, None, '?', None, None, '', 0))",
    );
    net.install(&fox, &["--key", "t=id"]).expect(0).says("t.g is a General");
    let web = net.db("web");
    net.install(&web, &[]).expect(0);
    let rows = web.query("SELECT * FROM t ORDER BY id");
    assert_eq!(
        [0, 1].map(|at| itertools::join(&rows[at], " ")),
        [
            r"-1 '  Щи' '123456789012345.6789' '922337203685477.5807' 0.1 '2024-02-29' '2024-02-29 00:00:01.25' 1 ' два\r\n ' NULL NULL",
            "2 '' '-0.5' '-0.0001' 0.0 NULL NULL NULL '' '' 0"
        ]
    );
}

fn a_programs_edits_travel_and_a_pack_changes_nothing(net: &mut Net) {
    let (fox, web) = shop(net);
    // FoxPro rewrites a memo in place if it fits, and the record stays as it is.
    fox.program("item.memos.write_bytes(item.memos.read_bytes().replace(b'three', b'THREE'))\npoke('item', 1, None, b'*')\nitem.append(('d', '4', 'four'))");
    web.sql("UPDATE item SET price = 9 WHERE code = 'c'");
    settle(&[&fox, &web]);
    assert_eq!(web.rows(ITEMS), "b,2,; c,9,THREE; d,4,four");
    assert_eq!(fox.program("show('item', 'price')"), "2.0; None; 4");
    fox.program("item.create(('d', '4.00', 'four'), ('c', None, 'THREE'), ('b', '2.00', None))");
    fox.sync().says("nothing to do");

    // It has passed over the web's edit, and gets it now.
    fox.hubcap("install", &["--write"]).expect(0);
    assert_eq!(fox.program("show('item', 'code price')"), "d,4.0; c,9.0; b,2.0");
    fox.hubcap("uninstall", &[]).expect(0);
    assert!(!net.dir.path().join("fox-hubcap.db").exists() && fox.path.read_dir().unwrap().count() == 2);
}

fn duplicate_and_unreadable_records_are_reported_and_stay_as_they_were(net: &mut Net) {
    let (fox, web) = shop(net);
    fox.program("item.append(('a', '7', None), ('e', '5', None))\npoke('item', 2, 'price', b'********')");
    for verb in ["sync", "sync", "status"] {
        fox.hubcap(verb, &[])
            .expect(3)
            .says("1 duplicate key(s)")
            .says("'a' in records 1 and 4")
            .says("record 2: field price: '********' is no number");
    }
    fox.hubcap("check", &[]).says("'a' in records 1 and 4");
    web.sync();
    assert_eq!(web.rows(ITEMS), format!("{AS_CREATED}; e,5,"));
    fox.program("poke('item', 1, None, b'*')\npoke('item', 2, 'price', b'    3.00')");
    converge(&[&fox, &web], ITEMS, "a,7,; b,3,; c,NULL,three; e,5,");
}

fn a_file_that_is_missing_or_half_written_deletes_nothing(net: &mut Net) {
    let (fox, web) = shop(net);
    for (harm, complaint) in [
        ("item.path.unlink()", "item.dbf is missing"),
        ("item.memos.unlink()", "item.fpt is missing"),
        ("item.path.write_bytes(b'')", "is cut short"),
        ("item.path.write_bytes(item.path.read_bytes()[:-9])", "is cut short"),
        ("item.write(4, bytes(4))", "3 record(s) are gone, but are not taken for deleted"),
        ("item.write(item.start + item.length, bytes(2 * item.length))", "3 record(s) are gone, but"),
        ("item.memos.write_bytes(item.memos.read_bytes()[:512] + bytes(200))", "its memo is missing"),
        ("Path('item.dbf').write_bytes(b'')", "differ only in letter case"),
        ("item.write(item.start + item.length + 7, bytes(2 * item.length - 6))", "2 record(s) are gone, but"),
        ("item.write(item.start + 2 * item.length + 7, bytes(item.length - 6))", "record 3: it may be half written"),
        ("item.write(8, struct.pack('<H', item.start - 1))", "header of Item.DBF is damaged"),
        ("item.write(10, struct.pack('<H', item.length + 1))", "is cut short"),
        ("item.write(item.start + item.length, b'?')", "record 2: it is damaged"),
        ("Table('Item', 'code I, price N8.2, note M').create((1, '1', None))", "its key has another type now"),
    ] {
        fox.program(harm);
        fox.hubcap("sync", &[]).expect(3).says(complaint);
        fox.hubcap("verify", &["--against", &web.address]).expect(3).says(complaint);
        fox.program(&format!("Path('item.dbf').unlink(missing_ok=True)\n{ROWS}"));
        fox.sync().says("nothing to do");
    }
    converge(&[&fox, &web], ITEMS, AS_CREATED);
}

fn a_locked_table_is_waited_for(net: &mut Net) {
    let (fox, web) = shop(net);
    fox.program("item.create()");
    let exclusive = fox.hold("'item'");
    fox.hubcap("sync", &[]).expect(4).says("a program has Item.DBF locked, or open exclusively");
    drop(exclusive);
    fox.program(&format!("{ROWS}\nitem.append(('d', '4', None))"));
    let record = fox.hold("'item', 0x40000000 + item.start");
    let mut sync = fox.command("sync", &["--quiet"]).spawn().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert!(sync.try_wait().unwrap().is_none());
    drop(record);
    assert!(sync.wait().unwrap().success());
    web.sync();
    assert_eq!(web.rows(ITEMS), format!("{AS_CREATED}; d,4,"));
}

fn a_change_of_structure_is_followed(net: &mut Net) {
    let (fox, web) = shop(net);
    fox.program(
        "Table('Item', 'size I, code C9, price N10.3').create((1, 'a', '1.500'), (0, 'b', '2.125'), (3, 'c', None))",
    );
    fox.sync().says("item.size travels from now on").says("item.note is gone here");
    web.sync();
    web.hubcap("install", &["--add-columns"]);
    settle(&[&fox, &web]);
    assert_eq!(web.rows(ITEMS), "a,1.5,one,1; b,2.125,,0; c,NULL,three,3");
    fox.program("Table('Item', 'size I, price N10.3').create()");
    fox.hubcap("sync", &[]).expect(3).says("it has no field code for its key");
}

fn text_without_a_code_page_is_not_guessed(net: &mut Net) {
    let fox = Fox::new(net, "fox", "t = Table('t', 'id I, name C5', 0)");
    fox.program("t.create((1, 'Щи'.encode('cp866')))");
    fox.hubcap("check", &[]).says("as in --key t=FIELD");
    net.install(&fox, &["--key", "t=id"]).expect(1).says("as in --encoding");
    net.install(&fox, &["--key", "t=id", "--encoding", "klingon"]).expect(1).says("no code page klingon");
    let web = pair(net, &fox, &["--key", "t=id", "--encoding", " CP-866"]);
    fox.program("t.append((2, 'Яр'.encode('cp866')))");
    converge(&[&fox, &web], "SELECT name FROM t", "Щи; Яр");
}

fn what_a_folder_cannot_do_is_refused(net: &mut Net) {
    let (fox, web) = shop(net);
    fox.hubcap("install", &["--replica"]).expect(1).says("leave out --replica");
    fox.hubcap("install", &["--key", "item=note"]).expect(1).says("choose with --key from code, price");
    fox.hubcap("install", &["--key", "item=price"]).expect(1).says("is replicated by the key code");
    web.hubcap("install", &["--write"]).expect(1).says("dbf:FOLDER");
    net.db("other").hubcap("install", &["--hub", &fox.address, "--node", "other"]).expect(1).says("cannot be a hub");
    web.sql("CREATE TABLE review (id INT PRIMARY KEY)");
    web.hubcap("tables", &["add", "review"]).expect(0);
    assert_eq!(settle(&[&web, &fox]), [0, 0]);
}

fn a_running_node_notices_the_files(net: &mut Net) {
    let (fox, web) = shop(net);
    let _running = [&*fox, &web].map(|node| Running::start(node, &["--heartbeat", "1h"]));
    for (code, count) in [("d", 4), ("e", 5)] {
        fox.program(&format!("item.append(('{code}', '4', None))"));
        wait_until(|| web.number("SELECT COUNT(*) FROM item") == count);
    }
}

fn the_foxpro_page_runs_as_written(net: &mut Net) {
    let fox = Fox::new(net, "data", "");
    fox.program("Table('price', 'item I, day D, amount Y').create((1, '20270104', 15000))");
    crate::examples::run_recipes(net, "foxpro.md").says("key: item, day").says("Created: price");
}

fn a_blank_key_and_a_new_code_page_mark(net: &mut Net) {
    let fox = Fox::new(net, "fox", "t = Table('t', 'id N20.2, name C4')");
    fox.program(r"t.create(('1.50', b'\xd9\xe8'), ('2.00', 'b'), ('3.00', 'c'))");
    let web = pair(net, &fox, &["--key", "t=id"]);
    fox.program(r"t.write(29, b'\xc9'); poke('t', 2, 'id', b' ' * 20); poke('t', 3, None, b'*')");
    assert_eq!(settle(&[&fox, &web]), [3, 0]);
    assert_eq!(web.rows("SELECT * FROM t ORDER BY id"), "1.5,Щи; 2,b");
}

fn a_last_record_in_doubt_is_named(net: &mut Net) {
    let fox = Fox::new(net, "fox", "t = Table('t', 'name C4, id I')");
    fox.program("t.create(('a', 1), ('b', 2)).write(t.start + 2 * t.length, b'\\0')");
    net.install(&fox, &["--key", "t=id"]).expect(3).says("record 2: it may be half written");
    // Its only table can take another key once it has been removed.
    fox.hubcap("tables", &["remove", "t"]).expect(0);
    fox.hubcap("check", &["--key", "t=name"]).says("record 2");
}
