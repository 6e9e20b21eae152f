//! Files that dBase and FoxPro have written.

use super::{Fox, pair};
use crate::harness::{Net, settle};
use crate::samples::data;

/// Copies the files of `folder` whose names begin with `stem`.
fn copy(net: &Net, name: &str, folder: &str, stem: &str) -> Fox {
    let fox = Fox::new(net, name, "");
    for entry in data().join(folder).read_dir().unwrap().map(Result::unwrap) {
        if entry.file_name().to_str().unwrap().starts_with(stem) {
            std::fs::write(fox.path.join(entry.file_name()), std::fs::read(entry.path()).unwrap()).unwrap();
        }
    }
    fox
}

pub fn real_tables_read_as_dbfread_reads_them(net: &mut Net) {
    for (folder, table, key, encoding) in [
        ("dbf-infused", "cp1251", "rn", None),
        ("dbf-infused", "dbase_03", "point_id_31", None),
        ("dbf-infused", "dbase_30", "accessno,objectid", None),
        ("dbf-infused", "dbase_31", "productid", None),
        ("dbf-infused", "dbase_83", "id", Some("cp1252")),
        ("dbf-infused", "dbase_03_cyrillic", "шар", Some("utf-8")),
        ("dbf-dbase-rs", "cp850", "text", Some("cp850")),
        ("dbf-dbase-rs", "cp936", "test", None),
        ("dbf-dbase-rs", "stations", "name", None),
    ] {
        let (fox, hub, copy) = (
            copy(net, table, folder, &format!("{table}.")),
            net.path(&format!("{table}-hub")),
            net.db(&format!("{table}-copy")),
        );
        let key = format!("{table}={key}");
        let encoded = encoding.iter().flat_map(|name| ["--encoding", *name]);
        fox.hubcap(
            "install",
            &["--hub", &hub, "--node", "fox", "--key", &key].into_iter().chain(encoded).collect::<Vec<_>>(),
        )
        .expect(0);
        copy.hubcap("install", &["--hub", &hub, "--node", "copy"]).expect(0);
        assert_ne!(
            fox.program(&format!("compare('{table}', '{}', '{}' or None)", copy.address, encoding.unwrap_or_default())),
            "0"
        );
    }
    let all = copy(net, "all", "dbf-infused", "dbase_");
    all.hubcap("check", &[]).says("dbase_02.dbf is not a table of dBase III").says("dbase_8c.dbf is not a table");
}

/// dbfread cannot read these.
pub fn varchars_mazovia_and_dbase_memos(net: &mut Net) {
    let fox = copy(net, "fox", "dbf-infused", "dbase_");
    std::fs::write(fox.path.join("mazovia.dbf"), std::fs::read(data().join("dbf-infused/mazovia.dbf")).unwrap())
        .unwrap();
    let keys = ["dbase_32=name", "dbase_8b=numerical", "mazovia=a2"].map(|key| ["--key", key]);
    let web = pair(net, &fox, &[keys.as_flattened(), &["--write"]].concat());
    assert_eq!(web.rows("SELECT * FROM dbase_32"), "Bad Meets Evil");
    assert_eq!(web.rows("SELECT a2 FROM mazovia ORDER BY a2"), "English; Ś╫êëτ⌡ś");
    assert_eq!(
        web.rows("SELECT memo FROM dbase_8b WHERE numerical IN (2, 3) ORDER BY numerical"),
        "Second memo; Thierd memo"
    );
    web.sql("UPDATE dbase_32 SET name = 'short '; UPDATE dbase_8b SET memo = 'new' WHERE numerical = 2; UPDATE mazovia SET a2 = 'Łódź' WHERE a2 = 'English'");
    assert_eq!(settle(&[&web, &fox]), [0, 0]);
    fox.hubcap("uninstall", &[]).expect(0);
    net.install(&fox, keys.as_flattened()).expect(0);
    fox.hubcap("verify", &["--against", &web.address]).expect(0).says("equal in 3 tables");
}

/// The container is a table too, with STR, LOWER and FOR in an index that Visual FoxPro has made.
pub fn a_containers_own_index_is_understood(net: &mut Net) {
    let fox = copy(net, "fox", "dbf-infused/foxprodb", "FOXPRO");
    for (from, to) in [("DBC", "dbf"), ("DCT", "fpt"), ("DCX", "cdx")] {
        std::fs::rename(fox.path.join(format!("FOXPRO-DB-TEST.{from}")), fox.path.join(format!("objects.{to}")))
            .unwrap();
    }
    let web = pair(net, &fox, &["--key", "objects=objectid", "--write"]);
    web.sql("INSERT INTO objects (objectid, parentid, objecttype, objectname) VALUES (900, 7, 'Field', 'NEW')");
    assert_eq!(settle(&[&web, &fox]), [0, 0]);
    assert!(fox.program("print(seek('objects', 'objectname'))").contains("'         7Field     new'"));
}

pub fn a_container_moves_and_stays_in_step(net: &mut Net) {
    let fox = copy(net, "fox", "dbf-infused/foxprodb", "");
    fox.hubcap("check", &[])
        .expect(0)
        .says("key: contact_id")
        .says("hubcap's writes to calls bypass the default newid() of call_id");
    let web = pair(net, &fox, &["--write"]);
    assert_eq!(web.rows("SELECT first_name, last_name FROM contacts WHERE contact_id = 1"), "Nancy,Davolio");
    web.sql("INSERT INTO contacts (contact_id, first_name, contact_type_id, notes) VALUES (77, 'Zoë', 2, 'from the web');
        INSERT INTO calls (call_id, contact_id, call_date, subject, notes) VALUES (500, 77, '2027-01-04 10:30:00', 'hello', '');
        INSERT INTO setup VALUES ('AAA', 1); UPDATE contacts SET last_name = 'Webb' WHERE contact_id = 1; DELETE FROM calls WHERE call_id = 2");
    fox.program("poke('contacts', 1, 'first_name', b'Fanny')\npoke('calls', 3, None, b'*')");
    assert_eq!(settle(&[&web, &fox]), [0, 0]);
    assert_eq!(web.rows("SELECT first_name, last_name FROM contacts WHERE contact_id = 1"), "Fanny,Webb");
    assert_eq!(web.rows("SELECT call_id FROM calls WHERE call_id < 5 ORDER BY 1"), "1; 4");
    fox.hubcap("verify", &["--against", &web.address]).expect(0).says("equal in 4 tables");
    let found = fox.program(
        "contacts = list(dbfread.DBF('contacts.dbf', lowernames=True))
contact = contacts[dict(seek('contacts', 'contact_id', 'number'))[77] - 1]
print(contact['first_name'], contact['notes'], contacts[0]['last_name'], seek('calls', 'call_id', 'number')[-1], seek('setup', 'key_name')[0])",
    );
    assert_eq!(found, "Zoë from the web Webb (500.0, 17) ('AAA', 4)");
}
