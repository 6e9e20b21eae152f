use itertools::Itertools;

use crate::harness::{Db, Engine, Net, converge, settle};

crate::cases![
    children_are_written_after_parents_and_deleted_before,
    a_tree_whose_children_sort_first,
    tables_that_refer_to_each_other,
    swapped_and_shifted_unique_values,
    one_unique_value_under_two_keys_is_held_until_someone_edits,
    a_sale_brings_its_deleted_customer_back,
    a_cascade_comes_back_with_its_customer,
    a_new_child_follows_a_changed_key,
    lines_never_attach_to_another_row_with_their_key,
    a_line_never_attaches_to_a_successor_that_is_being_deleted,
    a_row_that_one_node_refuses_is_held_there_alone,
    an_unreplicated_child_cascades_or_holds,
    a_large_purge_goes_through_unless_a_new_child_brings_rows_back,
];

pub fn shop(actions: &str) -> String {
    format!(
        "CREATE TABLE customer (id INTEGER PRIMARY KEY, email VARCHAR(40) NOT NULL UNIQUE);
         CREATE TABLE bill (id INTEGER PRIMARY KEY, customer_id INTEGER NOT NULL,
           FOREIGN KEY (customer_id) REFERENCES customer (id) {actions})"
    )
}

const CUSTOMERS: &str = "INSERT INTO customer VALUES (1, 'one'), (2, 'two'), (3, 'three')";
pub const BILLS: &str =
    "SELECT b.id, c.id, c.email FROM bill b LEFT JOIN customer c ON c.id = b.customer_id ORDER BY b.id";
const EMAILS: &str = "SELECT * FROM customer ORDER BY id";

fn children_are_written_after_parents_and_deleted_before(net: &mut Net) {
    let [a, b] =
        net.star(&shop(""), "INSERT INTO customer VALUES (1, 'one'); INSERT INTO bill VALUES (1, 1), (2, 1)", &[]);
    a.sql("UPDATE customer SET email = 'old'; INSERT INTO customer VALUES (2, 'one'); INSERT INTO bill VALUES (3, 2)");
    a.sql("UPDATE bill SET customer_id = 2 WHERE id = 1; DELETE FROM bill WHERE id = 2; DELETE FROM customer WHERE id = 1");
    converge(&[&a, &b], BILLS, "1,2,one; 3,2,one");
    assert_eq!(b.rows(EMAILS), "2,one");
}

fn a_tree_whose_children_sort_first(net: &mut Net) {
    let schema =
        "CREATE TABLE part (id INTEGER PRIMARY KEY, parent INTEGER, FOREIGN KEY (parent) REFERENCES part (id))";
    let [a, b] = net.star(schema, "INSERT INTO part VALUES (100, NULL)", &[]);
    a.sql(&(1..100).rev().map(|id| format!("INSERT INTO part VALUES ({id}, {})", id + 1)).join(";"));
    converge(&[&a, &b], "SELECT COUNT(*), MIN(id) FROM part", "100,1");
    b.sql(&(1..100).map(|id| format!("DELETE FROM part WHERE id = {id}")).join(";"));
    converge(&[&a, &b], "SELECT * FROM part", "100,NULL");
}

fn tables_that_refer_to_each_other(net: &mut Net) {
    let [a, b] = [net.db("a"), net.db("b")];
    let to_staff = "FOREIGN KEY (manager) REFERENCES staff (id)";
    let staff = "CREATE TABLE staff (id INTEGER PRIMARY KEY, store INTEGER NOT NULL, FOREIGN KEY (store) REFERENCES store (id))";
    a.sql(&match a.engine.dialect {
        hubcap_model::Dialect::Sqlite => {
            format!("CREATE TABLE store (id INTEGER PRIMARY KEY, manager INTEGER, {to_staff}); {staff}")
        }
        _ => format!(
            "CREATE TABLE store (id INTEGER PRIMARY KEY, manager INTEGER); {staff}; ALTER TABLE store ADD {to_staff}"
        ),
    });
    let open = |db: &Db, id| {
        db.sql(&format!("INSERT INTO store VALUES ({id}, NULL); INSERT INTO staff VALUES ({id}, {id}); UPDATE store SET manager = id"))
    };
    open(&a, 1);
    net.install(&a, &["--all"]).expect(0);
    net.install(&b, &[]).expect(0);
    open(&b, 2);
    a.sql("UPDATE store SET manager = NULL; DELETE FROM staff; DELETE FROM store");
    converge(&[&a, &b], "SELECT * FROM store, staff", "2,2,2,2");
}

fn swapped_and_shifted_unique_values(net: &mut Net) {
    let schema = format!("{}; CREATE TABLE queue (id INTEGER PRIMARY KEY, place INTEGER NOT NULL UNIQUE)", shop(""));
    let queue = (1..=50).map(|id| format!("({id}, {id})")).join(",");
    let [a, b] = net.star(&schema, &format!("{CUSTOMERS}; INSERT INTO queue VALUES {queue}"), &[]);
    let set = |id, email| format!("UPDATE customer SET email = '{email}' WHERE id = {id};");
    a.sql(&[set(1, "spare"), set(3, "one"), set(2, "three"), set(1, "two")].concat());
    a.sql("UPDATE queue SET place = place + 1000; UPDATE queue SET place = place - 999");
    converge(&[&a, &b], EMAILS, "1,two; 2,three; 3,one");
    assert_eq!(b.number("SELECT COUNT(*) FROM queue WHERE place = id + 1"), 50);
}

fn one_unique_value_under_two_keys_is_held_until_someone_edits(net: &mut Net) {
    let [a, b, c] = net.star(&shop(""), "", &[]);
    a.sql("INSERT INTO customer VALUES (1, 'same'), (5, 'five'); INSERT INTO bill VALUES (1, 1)");
    b.sql("INSERT INTO customer VALUES (2, 'same')");
    assert_eq!(settle(&[&a, &b, &c]), [3, 3, 3]);
    assert_eq!((a.rows(EMAILS), b.rows(EMAILS)), ("1,same; 5,five".into(), "2,same; 5,five".into()));
    assert_eq!(b.rows("SELECT table_name, row_key FROM rpl_held ORDER BY 1"), "bill,1; customer,1");
    b.sql("UPDATE customer SET email = 'other' WHERE id = 2");
    converge(&[&a, &b, &c], EMAILS, "1,same; 2,other; 5,five");
    assert_eq!(b.rows(BILLS), "1,1,same");
}

fn a_sale_brings_its_deleted_customer_back(net: &mut Net) {
    let [a, b, c] = net.star(&shop(""), "", &[]);
    for (id, order) in [&a, &b, &c].into_iter().permutations(3).enumerate() {
        a.sql(&format!("DELETE FROM bill; INSERT INTO customer VALUES ({id}, 'mail {id}')"));
        settle(&[&a, &b, &c]);
        a.sql(&format!("DELETE FROM customer WHERE id = {id}"));
        b.sql(&format!("INSERT INTO bill VALUES ({id}, {id})"));
        c.sql(&format!("UPDATE customer SET email = 'new {id}' WHERE id = {id}"));
        converge(&order, BILLS, &format!("{id},{id},new {id}"));
    }
    assert_eq!(a.rows("SELECT DISTINCT kind FROM rpl_conflicts WHERE settled = 0"), "delete undone");
}

fn a_cascade_comes_back_with_its_customer(net: &mut Net) {
    let [a, b, c] =
        net.star(&shop("ON DELETE CASCADE"), &format!("{CUSTOMERS}; INSERT INTO bill VALUES (1, 1), (2, 2)"), &[]);
    a.sql("DELETE FROM customer WHERE id < 3");
    b.sql("INSERT INTO bill VALUES (3, 1)");
    converge(&[&a, &c, &b], BILLS, "1,1,one; 3,1,one");
    assert_eq!(a.rows(EMAILS), "1,one; 3,three");
}

fn a_new_child_follows_a_changed_key(net: &mut Net) {
    let [a, b, c] = net.star(&shop("ON UPDATE CASCADE"), &format!("{CUSTOMERS}; INSERT INTO bill VALUES (1, 1)"), &[]);
    a.sql("UPDATE customer SET id = 10 WHERE id = 1");
    b.sql("INSERT INTO bill VALUES (2, 1)");
    converge(&[&b, &a, &c], BILLS, "1,10,one; 2,10,one");
    assert_eq!(b.rows(EMAILS), "2,two; 3,three; 10,one");
}

fn lines_never_attach_to_another_row_with_their_key(net: &mut Net) {
    let [a, b] = net.star(&shop("ON UPDATE CASCADE"), "", &[]);
    a.sql("INSERT INTO customer VALUES (7, 'of a'); INSERT INTO bill VALUES (1, 7)");
    b.sql("INSERT INTO customer VALUES (7, 'of b'); INSERT INTO bill VALUES (2, 7)");
    settle(&[&a, &b]);
    a.sql("INSERT INTO bill VALUES (3, 7)");
    assert_eq!(settle(&[&a, &b]), [3, 3]);
    assert_eq!((a.rows(BILLS), b.rows(BILLS)), ("1,7,of a; 3,7,of a".into(), "2,7,of b".into()));
    b.sql("UPDATE customer SET id = 8");
    converge(&[&a, &b], BILLS, "1,7,of a; 2,8,of b; 3,7,of a");
}

fn a_line_never_attaches_to_a_successor_that_is_being_deleted(net: &mut Net) {
    let [a, b, c] = net.star(&shop(""), "INSERT INTO customer VALUES (7, 'first')", &[]);
    for sql in ["DELETE FROM customer", "INSERT INTO customer VALUES (7, 'second')"] {
        a.sql(sql);
        settle(&[&a, &c]);
    }
    a.sql("DELETE FROM customer");
    a.sync();
    b.sql("INSERT INTO bill VALUES (1, 7)");
    b.hubcap("sync", &["--offline"]).expect(0);
    c.hubcap("replay", &[a.archive().last().unwrap(), &b.archive()[0]]).expect(3);
    converge(&[&b, &a, &c], BILLS, "1,7,first");
}

fn a_row_that_one_node_refuses_is_held_there_alone(net: &mut Net) {
    let [a, b] = net.star(super::ITEM, super::TEA, super::STOCK);
    let c = net.db("c");
    c.sql(&super::ITEM.replace("stock INTEGER", "stock INTEGER, CHECK (stock >= 0)"));
    net.install(&c, &[]).expect(0);
    a.sql("UPDATE item SET stock = stock - 15, name = 'sold'");
    assert_eq!(settle(&[&a, &b, &c]), [0, 0, 3]);
    assert_eq!(c.rows(super::ITEMS), "1,tea,3,10; 2,sold,5,5");
    // A local edit folds into the held row, and so does a later one from elsewhere.
    c.sql("UPDATE item SET name = 'local', stock = stock + 2 WHERE id = 1");
    assert_eq!(settle(&[&c, &a, &b]), [3, 0, 0]);
    b.sql("UPDATE item SET stock = stock + 4 WHERE id = 1");
    converge(&[&a, &b, &c], super::ITEMS, "1,local,3,1; 2,sold,5,5");
}

fn an_unreplicated_child_cascades_or_holds(net: &mut Net) {
    let note = "CREATE TABLE note (customer_id INTEGER, FOREIGN KEY (customer_id) REFERENCES customer (id))";
    let [a, b] = net.star(&format!("{}; {note}", shop("ON DELETE CASCADE")), CUSTOMERS, &["--exclude", "bill"]);
    b.sql("INSERT INTO bill VALUES (1, 1); INSERT INTO note VALUES (2)");
    a.sql("DELETE FROM customer WHERE id < 3");
    assert_eq!(settle(&[&a, &b]), [0, 3]);
    assert_eq!((b.rows(BILLS), b.rows(EMAILS)), (String::new(), "2,two; 3,three".into()));
    b.sql("DELETE FROM note");
    converge(&[&a, &b], EMAILS, "3,three");
}

/// More deletes than wait in memory.
fn a_large_purge_goes_through_unless_a_new_child_brings_rows_back(net: &mut Net) {
    let [a, b] = [net.db_on(Engine::SQLITE, "a"), net.db("b")];
    let numbers = "WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 22000)";
    a.sql(&format!(
        "{}; CREATE INDEX by_customer ON bill (customer_id);
         {numbers} INSERT INTO customer SELECT n, n FROM s WHERE n <= 200; {numbers} INSERT INTO bill SELECT n, (n - 1) / 110 + 1 FROM s",
        shop("ON DELETE CASCADE")
    ));
    net.install(&a, &["--all"]).expect(0);
    net.install(&b, &[]).expect(0);
    let counts = "SELECT COUNT(*), (SELECT COUNT(*) FROM bill) FROM customer";
    a.sql("DELETE FROM customer WHERE id <= 100");
    converge(&[&a, &b], counts, "100,11000");
    a.sql("DELETE FROM customer");
    b.sql("INSERT INTO bill VALUES (30000, 200)");
    converge(&[&a, &b], counts, "1,111");
}
