use hubcap_model::Dialect;

use crate::harness::{Db, Net, converge, settle};

crate::cases![
    a_trigger_on_replicated_data_takes_effect_once,
    a_trigger_keeps_a_local_column_on_every_node,
    a_trigger_that_stamps_its_own_row_takes_effect_once,
    a_trigger_that_deletes_replicated_rows_takes_effect_once,
    a_row_that_is_deleted_and_inserted_again_fires_those_triggers,
    drafts_stay_local_and_postings_see_whole_documents,
    a_draft_edit_that_a_posting_overwrites_is_recorded,
    a_document_with_a_held_line_stays_a_draft,
    what_a_triggers_delete_cascades_to_stays_too,
    a_document_that_was_reposted_unlogged_is_posted_again,
];

const SALES: &str = "CREATE TABLE product (id INT PRIMARY KEY, stock INTEGER, sold INTEGER DEFAULT 0);
    CREATE TABLE sale (id INT PRIMARY KEY, quantity INTEGER)";

fn a_trigger_on_replicated_data_takes_effect_once(net: &mut Net) {
    let [a, b] = net.star(
        &format!("{SALES}; CREATE TABLE audit (id {{auto}}, sale INTEGER)"),
        "INSERT INTO product VALUES (1, 10, 0)",
        &["--counter", "product.stock"],
    );
    for (node, id, quantity) in [(&a, 1, 3), (&b, 2, 4)] {
        // These come after `install`, as an upgrade of the application's would.
        node.trigger(
            "lower_stock",
            "INSERT",
            "sale",
            "1 = 1",
            "UPDATE product SET stock = stock - NEW.quantity, sold = sold + 1",
        );
        node.trigger("keep_audit", "INSERT", "sale", "1 = 1", "INSERT INTO audit (sale) VALUES (NEW.id)");
        node.sql(&format!("INSERT INTO sale VALUES ({id}, {quantity})"));
    }
    converge(&[&a, &b], "SELECT stock, sale FROM product, audit ORDER BY sale", "3,1; 3,2");
    assert_eq!(
        (a.rows("SELECT * FROM audit ORDER BY id"), a.archive().len()),
        (b.rows("SELECT * FROM audit ORDER BY id"), 2)
    );
    let advice = a.hubcap("check", &[]).expect(0).says("--counter product.sold").out;
    assert!(!advice.contains("--counter product.stock"), "{advice}");
}

fn a_trigger_keeps_a_local_column_on_every_node(net: &mut Net) {
    let [a, b] = net.star(
        SALES,
        "INSERT INTO product VALUES (1, 10, 0)",
        &["--fields", "product=stock", "--counter", "product.stock"],
    );
    for (node, id, quantity) in [(&a, 1, 3), (&b, 2, 4)] {
        node.trigger(
            "count_sale",
            "INSERT",
            "sale",
            "1 = 1",
            "UPDATE product SET stock = stock - NEW.quantity, sold = sold + NEW.quantity",
        );
        node.sql(&format!("INSERT INTO sale VALUES ({id}, {quantity})"));
    }
    converge(&[&a, &b], "SELECT stock, sold FROM product", "3,7");
}

fn a_trigger_that_stamps_its_own_row_takes_effect_once(net: &mut Net) {
    let [a, b] = net.star("CREATE TABLE note (id INT PRIMARY KEY, body VARCHAR(20), edited_on VARCHAR(20))", "", &[]);
    for node in [&a, &b] {
        let name = &node.name;
        node.sql(&match node.engine.dialect {
            Dialect::Sqlite => ["INSERT", "UPDATE"].map(|event| format!("CREATE TRIGGER on_{event} AFTER {event} ON note BEGIN UPDATE note SET edited_on = '{name}' WHERE id = NEW.id; END;")).concat(),
            Dialect::Postgres => format!(
                "CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.edited_on = '{name}'; RETURN NEW; END $$;
                 CREATE TRIGGER штамп_строки BEFORE INSERT OR UPDATE ON note FOR EACH ROW EXECUTE FUNCTION stamp()"
            ),
            Dialect::Firebird => format!("CREATE TRIGGER a_stamp FOR note BEFORE INSERT OR UPDATE AS BEGIN NEW.edited_on = '{name}'; END"),
            _ => ["INSERT", "UPDATE"].map(|event| format!("CREATE TRIGGER on_{event} BEFORE {event} ON note FOR EACH ROW SET NEW.edited_on = '{name}';")).concat(),
        });
    }
    a.sql("INSERT INTO note (id, body) VALUES (1, 'one'), (2, 'two'), (3, 'three')");
    settle(&[&a, &b]);
    a.sql("UPDATE note SET body = 'again' WHERE id = 1");
    b.sql("UPDATE note SET body = 'edited' WHERE id = 2");
    converge(&[&a, &b], "SELECT * FROM note ORDER BY id", "1,again,a; 2,edited,b; 3,three,a");
}

fn a_trigger_that_deletes_replicated_rows_takes_effect_once(net: &mut Net) {
    let [a, b] =
        net.star(&format!("{SALES}; CREATE TABLE basket (id INT PRIMARY KEY)"), "INSERT INTO basket VALUES (1)", &[]);
    [&a, &b].iter().for_each(|node| node.trigger("empty_basket", "INSERT", "sale", "1 = 1", "DELETE FROM basket"));
    a.sql("INSERT INTO sale VALUES (1, 1)");
    b.sql("INSERT INTO basket VALUES (2)");
    converge(&[&a, &b], "SELECT * FROM basket", "2");
}

fn a_row_that_is_deleted_and_inserted_again_fires_those_triggers(net: &mut Net) {
    let [a, b] = net.star(&format!("{SALES}; INSERT INTO product VALUES (1, 0, 0)"), "", &["--exclude", "product"]);
    for node in [&a, &b] {
        node.trigger("add_sale", "INSERT", "sale", "1 = 1", "UPDATE product SET sold = sold + NEW.quantity");
        node.trigger("drop_sale", "DELETE", "sale", "1 = 1", "UPDATE product SET sold = sold - OLD.quantity");
    }
    a.sql("INSERT INTO sale VALUES (1, 3)");
    settle(&[&a, &b]);
    a.sql("DELETE FROM sale; INSERT INTO sale VALUES (1, 5)");
    converge(&[&a, &b], "SELECT sold, quantity FROM product, sale", "5,5");
}

/// Posting adds a document's lines to an unreplicated register, and unposting takes them off.
fn accounting(net: &mut Net) -> [Db; 2] {
    let schema = "CREATE TABLE doc (id INT PRIMARY KEY, memo VARCHAR(20), posted INTEGER NOT NULL);
        CREATE TABLE doc_line (id INT PRIMARY KEY, doc_id INT NOT NULL, amount INTEGER, FOREIGN KEY (doc_id) REFERENCES doc (id));
        CREATE TABLE register (total INTEGER); INSERT INTO register VALUES (0)";
    let nodes = net.star(schema, "", &["--doc-header", "doc.posted"]);
    let post = "UPDATE register SET total = total + (NEW.posted - OLD.posted) * (SELECT COALESCE(SUM(amount), 0) FROM doc_line WHERE doc_id = NEW.id)";
    nodes.iter().for_each(|node| node.trigger("post", "UPDATE", "doc", "NEW.posted <> OLD.posted", post));
    nodes
}

const BOOKS: &str = "SELECT total, memo, posted FROM register, doc ORDER BY id";

fn drafts_stay_local_and_postings_see_whole_documents(net: &mut Net) {
    let [a, b] = accounting(net);
    a.sql("INSERT INTO doc VALUES (1, 'new', 0); INSERT INTO doc_line VALUES (1, 1, 10)");
    settle(&[&a, &b]);
    a.sql("UPDATE doc SET memo = 'typing'");
    a.sync().says("nothing to do");
    a.sql("INSERT INTO doc_line VALUES (2, 1, 20); UPDATE doc SET posted = 1");
    converge(&[&a, &b], BOOKS, "30,typing,1");
    b.sql("INSERT INTO doc VALUES (2, 'at once', 0); INSERT INTO doc_line VALUES (3, 2, 5), (4, 2, 7); UPDATE doc SET posted = 1");
    converge(&[&a, &b], BOOKS, "42,typing,1; 42,at once,1");
    a.sql("UPDATE doc SET posted = 0 WHERE id = 1; DELETE FROM doc_line WHERE id = 1; UPDATE doc_line SET amount = 100 WHERE id = 2; UPDATE doc SET posted = 1");
    converge(&[&a, &b], BOOKS, "112,typing,1; 112,at once,1");
    a.sql(
        "UPDATE doc SET posted = 0 WHERE id = 2; DELETE FROM doc_line WHERE doc_id = 2; DELETE FROM doc WHERE id = 2",
    );
    converge(&[&a, &b], BOOKS, "100,typing,1");
    for (node, line) in [(&a, 5), (&b, 6)] {
        node.sql(&format!(
            "UPDATE doc SET posted = 0; INSERT INTO doc_line VALUES ({line}, 1, {line}); UPDATE doc SET posted = 1"
        ));
    }
    converge(&[&a, &b], BOOKS, "111,typing,1");
}

fn a_draft_edit_that_a_posting_overwrites_is_recorded(net: &mut Net) {
    let [a, b] = accounting(net);
    a.sql("INSERT INTO doc VALUES (1, 'new', 0)");
    settle(&[&a, &b]);
    a.sql("UPDATE doc SET memo = 'typing'");
    b.sql("UPDATE doc SET posted = 1");
    converge(&[&a, &b], "SELECT memo, lost_value FROM doc, rpl_conflicts", "new,'typing'");
}

fn a_document_with_a_held_line_stays_a_draft(net: &mut Net) {
    let [a, b] = accounting(net);
    b.sql("CREATE UNIQUE INDEX by_amount ON doc_line (amount)");
    a.sql("INSERT INTO doc VALUES (1, 'new', 0); INSERT INTO doc_line VALUES (1, 1, 10), (2, 1, 10); UPDATE doc SET posted = 1");
    assert_eq!((settle(&[&a, &b]), b.rows(BOOKS)), (vec![0, 3], "0,new,0".into()));
    b.sql(if b.engine.dialect == Dialect::Mysql { "DROP INDEX by_amount ON doc_line" } else { "DROP INDEX by_amount" });
    converge(&[&a, &b], BOOKS, "20,new,1");
}

fn what_a_triggers_delete_cascades_to_stays_too(net: &mut Net) {
    let schema = format!("{SALES}; CREATE TABLE basket (id INT PRIMARY KEY);
        CREATE TABLE pick (id INT PRIMARY KEY, basket INT, FOREIGN KEY (basket) REFERENCES basket (id) ON DELETE CASCADE);
        CREATE TABLE wrap (id INT PRIMARY KEY, pick INT, FOREIGN KEY (pick) REFERENCES pick (id) ON DELETE CASCADE);
        CREATE TABLE wish (id INT PRIMARY KEY, pick INT, FOREIGN KEY (pick) REFERENCES pick (id) ON DELETE SET NULL)");
    let fill = |id| {
        format!(
            "INSERT INTO basket VALUES ({id}); INSERT INTO pick VALUES ({id}, {id}); INSERT INTO wrap VALUES ({id}, {id}); INSERT INTO wish VALUES ({id}, {id})"
        )
    };
    let [a, b] = net.star(&schema, &fill(1), &[]);
    [&a, &b].iter().for_each(|node| node.trigger("empty_basket", "INSERT", "sale", "1 = 1", "DELETE FROM basket"));
    a.sql("INSERT INTO sale VALUES (1, 1)");
    b.sql(&fill(2));
    converge(&[&a, &b], "SELECT * FROM basket, pick, wrap, wish ORDER BY wish.id", "2,2,2,2,2,1,NULL; 2,2,2,2,2,2,2");
}

fn a_document_that_was_reposted_unlogged_is_posted_again(net: &mut Net) {
    let [a, b] = accounting(net);
    a.sql("INSERT INTO doc VALUES (1, 'new', 0); INSERT INTO doc_line VALUES (1, 1, 5), (2, 1, 1); UPDATE doc SET posted = 1");
    settle(&[&a, &b]);
    a.disconnect();
    a.hubcap("upgrade", &["begin"]).expect(0);
    a.sql("UPDATE doc SET posted = 0; UPDATE doc_line SET amount = 50; DELETE FROM doc_line WHERE id = 2; UPDATE doc SET posted = 1");
    a.disconnect();
    a.hubcap("upgrade", &["end"]).expect(0);
    converge(&[&a, &b], BOOKS, "50,new,1");
}
