//! Nodes that only receive, or have only their own rows. `sqlite::subsets` has what no engine has a say in.

use super::{ITEM, ITEMS, STOCK, TEA, joining::own_objects, shop};
use crate::harness::{Net, converge, settle};

crate::cases![a_replica_follows_and_refuses_writes, a_shop_has_its_own_rows_as_they_come_and_go];

fn a_replica_follows_and_refuses_writes(net: &mut Net) {
    let ([a], b) = (net.star(ITEM, TEA, STOCK), net.db("b"));
    b.sql(&format!("{ITEM}; CREATE TABLE audit (item INTEGER)"));
    b.trigger("noted", "UPDATE", "item", "1 = 1", "INSERT INTO audit VALUES (NEW.id)");
    net.install(&b, &["--replica"]).expect(0);
    for write in ["INSERT INTO item (id) VALUES (9)", "UPDATE item SET price = 0", "DELETE FROM item"] {
        let error = format!("{:#}", b.try_sql(write).unwrap_err());
        assert!(error.contains("read-only replica; change item on another node"), "{error}");
    }
    a.sql("UPDATE item SET stock = stock - 1 WHERE id = 1; DELETE FROM item WHERE id = 2");
    converge(&[&a, &b], ITEMS, "1,tea,3,9");
    assert_eq!((b.rows("SELECT * FROM audit"), b.number("SELECT COUNT(*) FROM rpl_sessions")), ("1".into(), 0));
    let is_fresh =
        "SELECT COUNT(*) FROM rpl_status WHERE lag_seconds BETWEEN 0 AND 50 AND peer_lag_seconds BETWEEN 0 AND 50";
    assert_eq!(b.number(is_fresh), 1);
    b.hubcap("status", &["--local", "--max-lag", "1m"]).expect(0).says("(replica)");
    b.sql("UPDATE rpl_node SET caught_up_at = caught_up_at - 120000");
    assert_eq!(b.number(is_fresh), 0);
    b.hubcap("status", &["--local", "--max-lag", "1m"]).expect(3).says("b has not caught up for 2 minutes");
    b.hubcap("tables", &["pause", "item"]).expect(1).says("nothing to pause");
    b.hubcap("install", &["--writable"]).expect(0);
    b.sql("UPDATE item SET price = 4");
    converge(&[&a, &b], ITEMS, "1,tea,4,9");
    b.hubcap("install", &["--replica"]).expect(0);
    b.hubcap("uninstall", &[]).expect(0);
    b.sql("DELETE FROM item");
    assert!(own_objects(&b) == 0 && b.try_sql("SELECT * FROM rpl_status").is_err());
}

fn a_shop_has_its_own_rows_as_they_come_and_go(net: &mut Net) {
    const BILLS: &str =
        "SELECT c.id, email, b.id FROM customer c LEFT JOIN bill b ON b.customer_id = c.id ORDER BY 1, 3";
    let rows = "INSERT INTO customer VALUES (1, 'ann', 'north'), (2, 'bo', 'south'); INSERT INTO bill VALUES (1, 1), (2, 2), (3, 2)";
    let ([a], b) = (net.star(&shop("").replace("UNIQUE", "UNIQUE, town VARCHAR(9)"), rows, &[]), net.db("b"));
    net.install(&b, &["--where", "Customer.TOWN = North, east"]).expect(0);
    assert_eq!(b.rows(BILLS), "1,ann,1");
    a.sql("UPDATE customer SET town = 'east' WHERE id = 2; UPDATE customer SET town = 'south' WHERE id = 1");
    assert_eq!((settle(&[&a, &b]), b.rows(BILLS)), (vec![0, 0], "2,bo,2; 2,bo,3".into()));
    b.sql("INSERT INTO bill VALUES (4, 2); UPDATE customer SET town = 'west'");
    assert_eq!((settle(&[&b, &a]), b.rows(BILLS)), (vec![0, 0], String::new()));
    assert_eq!(a.rows(BILLS), "1,ann,1; 2,bo,2; 2,bo,3; 2,bo,4");
}
