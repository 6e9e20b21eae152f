use itertools::Itertools;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{Fox, pair};
use crate::harness::{Db, Net, converge, settle};

crate::cases![
    every_type_is_written_and_what_does_not_fit_is_held,
    tags_stay_right_through_random_changes,
    a_unique_tag_is_kept_unique,
    no_write_gets_past_an_index,
    a_crash_is_rolled_back_around_the_programs_edits,
    a_crash_leaves_the_index_right,
    a_locked_record_puts_a_write_off,
    a_folder_numbers_its_records_apart,
    a_folder_joins_with_the_rows_that_it_has,
    a_rollback_goes_by_values_and_names,
    an_old_mirror_counts_nothing_twice,
    an_auto_increment_field_outside_the_key_moves_on,
    a_rollback_leaves_what_the_program_has_made_its_own,
    a_rollback_keeps_an_edit_to_a_record_that_was_taken_over,
    a_rollback_writes_nothing_past_an_index,
    ids_that_would_overflow_a_tag_stay_as_they_are,
    a_renamed_field_overwrites_no_edit,
    renamed_counters_and_keys_keep_their_values,
    a_rollback_finds_its_records_after_a_sort,
];

const STOCK: &str = "t = Table('t', 'id I, name C8, stock N6, note M')";
const ALL: &str = "SELECT * FROM t ORDER BY id";

fn stocked(net: &mut Net, program: &str) -> (Fox, Db) {
    let fox = Fox::new(net, "fox", STOCK);
    fox.program(program);
    let web = pair(net, &fox, &["--key", "t=id", "--write", "--counter", "t.stock"]);
    (fox, web)
}

/// Leaves the web's change in the files, and not in the mirror.
fn crash_while_applying(fox: &Fox, web: &Db, sql: &str) {
    web.sql(sql);
    web.sync();
    fox.stop_at("apply.before_commit", "sync", &[]).kill();
}

fn every_type_is_written_and_what_does_not_fit_is_held(net: &mut Net) {
    let fox = Fox::new(net, "fox", "");
    fox.program("Table('t', 'id I, c C4, n N5.2, y Y, b B, d D, t T, l L, m M, g G, nc C2?', 0xC9).create()");
    let web = pair(net, &fox, &["--key", "t=id", "--write"]);
    web.sql(
        "INSERT INTO t VALUES (1, 'Щи ', -0.25, '12.3456', 0.1, '2024-02-29', '2024-02-29 10:11:12.5', 1, 'два ', 'x');
        INSERT INTO t (id, n) VALUES (2, 12345)",
    );
    settle(&[&web, &fox]);
    assert_eq!(
        fox.program("show('t', 'id c n y b d t l m nc _nullflags')"),
        r"1,Щи,-0.25,12.3456,0.1,2024-02-29,2024-02-29 10:11:12.500000,True,два ,x,b'\x00'; 2,,12345,0,0.0,None,None,None,None,,b'\x01'"
    );
    // Neither the blank that padding has swallowed nor any other field counts as changed.
    fox.program("poke('t', 1, 'l', b'F')");
    settle(&[&fox, &web]);
    assert_eq!(web.rows("SELECT c || '|', l FROM t WHERE id = 1"), "Щи |,0");
    fox.hubcap("verify", &["--against", &web.address]).expect(0);

    let misfits = [
        ("c", "'abcde'", "is too long"),
        ("m", "'é'", "not in the code page"),
        ("n", "123.45", "is out of range"),
        ("n", "0.125", "has more digits"),
        ("y", "'922337203685477.5808'", "is out of range"),
        ("d", "'0000-00-00'", "is out of range"),
        ("t", "'2024-01-01 00:00:00.0001'", "more digits of a second"),
    ];
    for (id, (column, value, _)) in (10..).zip(misfits) {
        web.sql(&format!("INSERT INTO t (id, {column}) VALUES ({id}, {value})"));
    }
    web.sql("INSERT INTO t (id) VALUES (3), (3000000000)");
    assert_eq!(settle(&[&web, &fox]), [0, 3]);
    let held = fox.hubcap("conflicts", &[]).says("8 held rows");
    misfits.iter().fold(held, |held, (.., why)| held.says(why));
    assert_eq!(fox.program("show('t', 'id')"), "1; 2; 3");
}

fn tags_stay_right_through_random_changes(net: &mut Net) {
    let fox = Fox::new(net, "fox", "t = Table('t', 'id I, name C30, day D, sum N9.2')");
    fox.program(
        "t.create().index(id=(4, 'id', '', 4), name=(30, 'UPPER(name)', '.NOT.DELETED()', 0), sum=(8, 'sum', '', 0), day=(8, 'day', '', 0),
    both=(48, 'DTOS(day)+STR(sum,7,1)+\"-\"+ uppe(ALLTRIM(name))', '!deleted()', 0))",
    );
    let (web, mut random) = (pair(net, &fox, &["--write"]), StdRng::seed_from_u64(3));
    // XBase misreads negative integer keys.
    for size in [1, 1500, 40, 3] {
        let statements = (0..size).map(|_| {
            let (id, cents) = (random.random_range(0..1800), random.random_range(-99_999..99_999));
            let name: String =
                (0..random.random_range(0..30)).map(|_| ['a', 'B', 'é', ' '][random.random_range(0..4)]).collect();
            match random.random_range(0..6) {
                0 => format!("DELETE FROM t WHERE id = {id}"),
                1 => format!("UPDATE t SET id = id + 2000 WHERE id = {id} AND id + 2000 NOT IN (SELECT id FROM t)"),
                _ => format!(
                    "INSERT OR REPLACE INTO t VALUES ({id}, '{name}', date('2024-01-01', '{} days'), {cents} / 100.0)",
                    cents % 400
                ),
            }
        });
        web.sql(&statements.collect_vec().join(";"));
        assert_eq!(settle(&[&web, &fox]), [0, 0]);
        fox.program(
            r"import decimal
table = dbfread.DBF('t.DBF', lowernames=True, load=True)
marks = t.path.read_bytes()[t.start:-1:t.length]
live, dead = iter(table.records), iter(table.deleted)
records = [(next(dead if mark == 42 else live), mark != 42, number) for number, mark in enumerate(marks, 1)]
def check(tag, kind, key, only_live):
    keys = sorted((key(record), number) for record, is_live, number in records if is_live or not only_live)
    assert seek('t', tag, kind) == keys, tag
tenths = lambda sum: decimal.Decimal(str(sum)).quantize(decimal.Decimal('.1'), 'ROUND_HALF_UP') + 0
check('id', 'number', lambda record: record['id'], False)
check('sum', 'number', lambda record: record['sum'], False)
check('day', 'number', lambda record: record['day'].toordinal() + 1721425, False)
check('name', 'char', lambda record: record['name'].upper(), True)
check('both', 'char', lambda r: f'''{r['day']:%Y%m%d}{tenths(r['sum']):7}-{r['name'].strip().upper()}''', True)",
        );
    }
    assert_eq!(fox.program("print(len(dbfread.DBF('t.DBF')))"), web.rows("SELECT COUNT(*) FROM t"));
    fox.hubcap("verify", &["--against", &web.address]).expect(0);
}

fn a_unique_tag_is_kept_unique(net: &mut Net) {
    let (fox, web) = stocked(net, "t.create().index(id=(4, 'id', '', 4), name=(8, 'UPPER(name)', '', 4))");
    for sql in ["INSERT INTO t (id, name) VALUES (1, 'a'), (2, 'b'), (3, 'c')", "DELETE FROM t WHERE id < 3"] {
        web.sql(sql);
        settle(&[&web, &fox]);
    }
    web.sql("INSERT INTO t (id, name) VALUES (1, 'z'), (4, 'B'), (5, 'C'), (6, 'x'), (7, 'X')");
    assert_eq!(settle(&[&web, &fox]), [0, 3]);
    fox.hubcap("conflicts", &[]).says("3 held rows").says("the deleted record 2; PACK").says("taken by record 3");
    assert_eq!(fox.program("print(seek('t', 'name'))"), "[('B', 2), ('C', 3), ('X', 4), ('Z', 1)]");
}

fn no_write_gets_past_an_index(net: &mut Net) {
    let (fox, web) = stocked(net, "t.create((1, 'a', '5', None))");
    web.sql("UPDATE t SET name = 'b'");
    web.sync();
    for (index, why) in [
        ("t.index(name=(8, 'name', '', 0))", "does not have the keys that hubcap computes"),
        ("t.index(name=(4, 'SOUNDEX(name)', '', 0))", "has the expression SOUNDEX(name)"),
        ("t.index(name=(8, 'name', 'stock > 9', 0))", "has the expression stock > 9"),
        ("t.index(name=(8, 'name', '', 1))", "is UNIQUE"),
        (
            "cdx = Path('t.Cdx'); t.index(name=(8, 'name', '', 0)); old = cdx.read_bytes(); cdx.write_bytes(old[:2030] + b'GENERAL' + old[2037:])",
            "has the collation GENERAL",
        ),
        ("Path('t.Cdx').unlink()", "an index file, which is missing"),
        ("t.write(28, bytes(1)); Path('T.IDX').touch()", "its .idx index"),
    ] {
        fox.program(index);
        fox.hubcap("check", &[]).says("table t only sends").says(why);
        fox.hubcap("sync", &[]).expect(3);
        fox.hubcap("conflicts", &[]).says(why);
        assert_eq!(fox.program("show('t', 'name')"), "a");
    }
    fox.hubcap("install", &[]).says("table t only sends");
    fox.program("Path('T.IDX').unlink()");
    converge(&[&fox, &web], ALL, "1,b,5,");
}

fn a_crash_is_rolled_back_around_the_programs_edits(net: &mut Net) {
    let (fox, web) = stocked(
        net,
        "t.create((9, '', None, None), (1, 'a', '100', 'old'), (2, 'b', '100', None), (3, 'c', '100', None))",
    );
    crash_while_applying(&fox, &web, "UPDATE t SET stock = stock - 10, note = 'new' WHERE id = 1; UPDATE t SET stock = stock - 10, name = 'B' WHERE id = 2;
        DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (4, 'd', 1, 'four')");
    assert_eq!(fox.program("show('t', 'id stock')"), "9,None; 1,90; 2,90; 4,1");
    fox.hubcap("tables", &["resume", "t"]).expect(0);
    assert_eq!(fox.program("show('t', 'id name stock note')"), "9,,None,None; 1,a,100,old; 2,b,100,None; 3,c,100,None");

    // This time the program sells one, and packs the table, before hubcap is back.
    fox.stop_at("apply.before_commit", "sync", &[]).kill();
    fox.program("t.create((1, 'a', '90', 'new'), (2, 'B', '89', None), (4, 'd', '1', 'four'), (5, 'e', '2', None))");
    converge(&[&fox, &web], ALL, "1,a,90,new; 2,B,89,; 4,d,1,four; 5,e,2,");
    assert_eq!(fox.program("show('t', 'id stock')"), "1,90; 2,89; 5,2; 4,1");
}

fn a_crash_leaves_the_index_right(net: &mut Net) {
    let (fox, web) = stocked(net, "t.create().index(name=(8, 'name', '.NOT.DELETED()', 0))");
    for (sql, point, keys) in [
        (
            "INSERT INTO t (id, name, stock) VALUES (1, 'b', 0), (2, 'c', 0)",
            "apply.after_commit",
            "[('b', 1), ('c', 2)]",
        ),
        (
            "UPDATE t SET name = 'a', stock = 5 WHERE id = 2; DELETE FROM t WHERE id = 1; INSERT INTO t (id, name) VALUES (3, 'd')",
            "apply.before_commit",
            "[('b', 1), ('c', 2)]",
        ),
    ] {
        web.sql(sql);
        web.sync();
        fox.stop_at(point, "sync", &[]).kill();
        fox.hubcap("tables", &["resume", "t"]).expect(0);
        assert_eq!(fox.program("print(seek('t', 'name'))"), keys);
    }
    converge(&[&fox, &web], ALL, "2,a,5,; 3,d,NULL,");
    assert_eq!(fox.program("print(seek('t', 'name'))"), "[('a', 2), ('d', 3)]");
}

fn a_locked_record_puts_a_write_off(net: &mut Net) {
    let (fox, web) = stocked(net, "t.create().index(id=(4, 'id', '', 4))");
    web.sql("INSERT INTO t (id, stock) VALUES (1, 100)");
    settle(&[&web, &fox]);
    web.sql("UPDATE t SET stock = stock - 10");
    web.sync();
    let record = fox.hold("'t', 0x7FFFFFFE - 1");
    fox.hubcap("sync", &[]);
    assert_eq!(fox.program("show('t', 'stock')\npoke('t', 1, 'stock', b'    99')"), "100");
    drop(record);
    converge(&[&fox, &web], "SELECT stock FROM t", "89");

    // An edit between the scan and the lock is not overwritten either, and hubcap's lock keeps the program out.
    web.sql("UPDATE t SET stock = stock - 10");
    web.sync();
    let stopped = fox.stop_at("apply.before_begin", "sync", &[]);
    fox.program("poke('t', 1, 'stock', b'    88')");
    stopped.resume().expect(0);
    converge(&[&fox, &web], "SELECT stock FROM t", "78");
    web.sql("UPDATE t SET stock = 0");
    web.sync();
    let stopped = fox.stop_at("apply.before_commit", "sync", &[]);
    for file in ["t.DBF", "t.Cdx"] {
        let lock =
            fox.python(&format!("fcntl.lockf(open('{file}', 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 0x7FFFFFFE)"));
        crate::harness::Run::of(lock).expect(1).says("BlockingIOError");
    }
    stopped.resume().expect(0);
}

fn a_folder_numbers_its_records_apart(net: &mut Net) {
    let fox = Fox::new(net, "fox", "t = Table('t', 'id I+, name C4')");
    fox.program("t.create((1, 'a'))");
    let next = || fox.program("print(struct.unpack_from('<i', t.path.read_bytes(), 51)[0])");
    let web = pair(net, &fox, &["--key", "t=id"]);
    assert_eq!(next(), "2");
    fox.hubcap("install", &["--write"]).expect(0).says("New ids here");
    fox.program(&format!("t.append(({}, 'fox'))", next()));
    web.sql("INSERT INTO t (name) VALUES ('web')");
    converge(&[&fox, &web], "SELECT name FROM t ORDER BY id", "a; web; fox");
}

fn a_folder_joins_with_the_rows_that_it_has(net: &mut Net) {
    let [web] = net.star(
        "CREATE TABLE t (id INT PRIMARY KEY, name TEXT, stock INT, note TEXT); CREATE TABLE other (id INT PRIMARY KEY)",
        "INSERT INTO t VALUES (1, 'a', 1, ''), (2, 'b', 2, 'two')",
        &[],
    );
    let fox = Fox::new(net, "fox", STOCK);
    fox.program("t.create((1, 'a', '1', None), (3, 'c', '3', None))");
    net.install(&fox, &["--key", "t=id", "--write"]).says("Left out other").says("--existing merge");
    assert_eq!(fox.program("show('t', 'id')"), "1; 3");
    fox.hubcap("install", &["--existing", "merge"]).expect(0);
    converge(&[&fox, &web], ALL, "1,a,1,; 2,b,2,two; 3,c,3,");
    assert_eq!(fox.program("show('t', 'id note')"), "1,None; 3,None; 2,two");
}

fn a_rollback_goes_by_values_and_names(net: &mut Net) {
    let (fox, web) = stocked(net, "t.create((1, 'a', '100', None), (2, 'b', '100', 'two'), (3, 'c', '100', 'three'))");
    crash_while_applying(&fox, &web, "UPDATE t SET note = upper(note), stock = stock - 10 WHERE id > 1");
    fox.program("Table('t', 'id I, name C20, stock N6, note M').create((1, 'a', '100', 'x' * 99), (2, 'b', '90', 'TWO'), (3, 'c', '90', 'own'))");
    assert!(settle(&[&fox, &web]).iter().all(|code| [0, 3].contains(code)));
    assert_eq!(
        [web.rows("SELECT stock, note FROM t WHERE id > 1"), fox.program("show('t', 'stock')")],
        ["90,TWO; 90,own", "100; 90; 90"]
    );
}

fn an_old_mirror_counts_nothing_twice(net: &mut Net) {
    for (name, flags) in [("sends", &[][..]), ("writes", &["--write"])] {
        let (mut net, mirror) = (Net::new(&[net.hub.engine]), format!("{name}-hubcap.db"));
        let fox = Fox::new(&net, name, STOCK);
        fox.program("t.create((1, 'a', '100', None), (2, 'b', '100', None))");
        let web = pair(&mut net, &fox, &[&["--key", "t=id", "--counter", "t.stock"], flags].concat());
        for (sql, program) in
            [("UPDATE t SET stock = stock - 10 WHERE id = 1", ""), ("SELECT 1", "poke('t', 2, 'stock', b'    95')")]
        {
            let backup = std::fs::read(net.path(&mirror)).unwrap();
            web.sql(sql);
            fox.program(program);
            settle(&[&web, &fox]);
            std::fs::write(net.path(&mirror), backup).unwrap();
            settle(&[&fox, &web]);
        }
        fox.program("t.append((3, 'c', '1', None))");
        assert_eq!(settle(&[&fox, &web]), [0, 0]);
        assert_eq!(web.rows("SELECT stock FROM t"), "90; 95; 1", "{name}");
        assert_eq!(fox.program("show('t', 'stock')"), if flags.is_empty() { "100; 95; 1" } else { "90; 95; 1" });
    }
}

fn an_auto_increment_field_outside_the_key_moves_on(net: &mut Net) {
    let fox = Fox::new(net, "fox", "t = Table('t', 'id I+, code C4')");
    fox.program("t.create((1, 'a'))");
    let web = pair(net, &fox, &["--key", "t=code", "--write"]);
    web.sql("INSERT INTO t VALUES (7, 'b')");
    settle(&[&web, &fox]);
    assert_eq!(fox.program("print(struct.unpack_from('<i', t.path.read_bytes(), 51)[0])"), "8");
}

fn a_rollback_leaves_what_the_program_has_made_its_own(net: &mut Net) {
    let (fox, web) = stocked(net, "t.create((1, 'a', '1', None), (2, 'b', '1', None))");
    crash_while_applying(&fox, &web, "DELETE FROM t WHERE id = 2");
    fox.program("t.append((2, 'again', '1', None))");
    fox.hubcap("tables", &["resume", "t"]).expect(0);
    assert_eq!(fox.program("show('t', 'id name')"), "1,a; 2,again");
}

fn a_rollback_keeps_an_edit_to_a_record_that_was_taken_over(net: &mut Net) {
    let (fox, web) = stocked(net, "t.create().index(id=(4, 'id', '', 4))");
    for sql in ["INSERT INTO t (id, name) VALUES (1, 'a')", "DELETE FROM t"] {
        web.sql(sql);
        settle(&[&web, &fox]);
    }
    crash_while_applying(&fox, &web, "INSERT INTO t (id, name) VALUES (1, 'web')");
    fox.program("poke('t', 1, 'stock', b'     7')");
    assert_eq!(settle(&[&fox, &web]), [3, 3]);
    assert_eq!(fox.program("show('t', 'id name stock')"), "1,web,7");
}

fn a_rollback_writes_nothing_past_an_index(net: &mut Net) {
    let (fox, web) = stocked(net, "t.create((1, 'a', '1', None))");
    crash_while_applying(&fox, &web, "UPDATE t SET name = 'web'");
    fox.program("t.index(odd=(3, 'RIGHT(name,3)', '', 0))");
    fox.hubcap("sync", &[]).expect(1).says("cannot compute").says("fox-hubcap.journal");
    assert_eq!(fox.program("show('t', 'name')"), "web");
    fox.program("file_of('t', 'cdx').unlink(); t.write(28, b'\\0')");
    converge(&[&fox, &web], ALL, "1,web,1,");
}

fn ids_that_would_overflow_a_tag_stay_as_they_are(net: &mut Net) {
    let fox = Fox::new(net, "fox", "t = Table('t', 'id I+, name C4')");
    fox.program("t.create().index(id=(6, 'STR(id,6)', '', 4))");
    net.install(&fox, &["--write"]).expect(0).says("keeps its numbering");
    assert_eq!(fox.program("print(struct.unpack_from('<i', t.path.read_bytes(), 51)[0])"), "1");
}

fn a_renamed_field_overwrites_no_edit(net: &mut Net) {
    let fox = Fox::new(net, "fox", "");
    fox.program("Table('t', 'id I, city C10').create((1, 'Rome'), (2, 'Oslo'))");
    let web = pair(net, &fox, &["--key", "t=id", "--write"]);
    web.sql("UPDATE t SET city = 'Paris' WHERE id = 1");
    web.sync();
    fox.hubcap("upgrade", &["begin"]).expect(0);
    fox.program("Table('t', 'id I, zip C10, town C20').create((1, '', 'Rome'), (2, '', 'Oslo'))");
    fox.hubcap("sync", &[]).expect(4);
    fox.hubcap("upgrade", &["end", "--renamed", "t.city=town"]).expect(0);
    settle(&[&fox, &web]);
    assert_eq!([web.rows(ALL), fox.program("show('t', 'town')")], ["1,Paris; 2,Oslo", "Paris; Oslo"]);

    fox.program("Table('t', 'nr I, zip C10, town C20').create((1, '', 'Paris'), (2, '', 'Bergen'))");
    fox.hubcap("sync", &[]).expect(3).says("choose with --key");
    fox.hubcap("install", &["--key", "t=town"]).expect(1).says("is replicated by the key id");
    fox.hubcap("install", &["--key", "t=nr"]).expect(0);
    web.sql("INSERT INTO t VALUES (3, 'Bern')");
    assert_eq!(settle(&[&fox, &web]), [0, 0]);
    assert_eq!([web.rows(ALL), fox.program("show('t', 'nr')")], ["1,Paris; 2,Bergen; 3,Bern", "1; 2; 3"]);
}

fn renamed_counters_and_keys_keep_their_values(net: &mut Net) {
    let fox = Fox::new(net, "fox", "");
    fox.program("Table('t', 'id I, qin N4, qout N4').create((1, '1', '3'), (2, '3', '1'))");
    let web = pair(net, &fox, &["--key", "t=id", "--write", "--counter", "t.qin", "--counter", "t.qout"]);
    web.sql("UPDATE t SET qout = qout + 10");
    web.sync();
    fox.program("Table('t', 'nr I, sold N4, bought N4').create((1, '3', '7'), (2, '1', '8'))");
    fox.hubcap("upgrade", &["end", "--renamed", "t.qin=bougth"]).expect(1).says("no column bougth");
    let renamed = ["t.id=nr", "t.qin=bought", "t.qout=sold"].map(|rename| ["--renamed", rename]);
    fox.hubcap("upgrade", &[&["end"], renamed.as_flattened()].concat()).expect(0);
    assert_eq!(settle(&[&fox, &web]), [0, 0]);
    assert_eq!([web.rows(ALL), fox.program("show('t', 'nr bought sold')")], ["1,7,13; 2,8,11"; 2]);

    fox.program("Table('t', 'no N9, sold N4, bought N4').create(('1', '13', '7'), ('2', '11', '8'))");
    fox.hubcap("upgrade", &["end", "--renamed", "t.nr=no"]);
    fox.hubcap("sync", &[]).expect(3).says("give it its old type");
    fox.program("Table('t', 'no I, sold N4, bought N4').create((1, '13', '7'), (2, '12', '8'))");
    assert_eq!(settle(&[&fox, &web]), [0, 0]);
    assert_eq!(web.rows(ALL), "1,7,13; 2,8,12");
}

fn a_rollback_finds_its_records_after_a_sort(net: &mut Net) {
    let (fox, web) = stocked(net, "t.create((2, 'b', '10', None), (1, 'a', '10', None))");
    crash_while_applying(&fox, &web, "UPDATE t SET stock = stock + 5");
    fox.program("t.create((1, 'a', '15', None), (2, 'b', '15', None))");
    converge(&[&fox, &web], "SELECT stock FROM t", "15; 15");
}
