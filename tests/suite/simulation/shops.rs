//! Shops with foreign keys, unique values, clashing and generated ids, changing keys, and triggers of their own.
//!
//! No oracle predicts these rows. Every row has a tag that nothing else has, and in the end:
//! - a row that no application deleted is on every node, or is held there;
//! - no row is an orphan, and every line is with the bill that it was written for;
//! - nodes differ only in rows that one of them reports as held;
//! - what triggers keep is right: an unreplicated register, and a replicated stock.

use std::collections::BTreeSet;

use hubcap_engine::ErrorKind;
use hubcap_exchange::Selection;
use itertools::Itertools;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::{Workload, trace};
use crate::harness::{Db, plain};

const SCHEMA: &str = "
    CREATE TABLE customer (id INT PRIMARY KEY, tag INTEGER, email VARCHAR(30) NOT NULL UNIQUE, visits INTEGER);
    CREATE TABLE bill (id INT PRIMARY KEY, tag INTEGER, customer_id INT NOT NULL, note INTEGER,
      FOREIGN KEY (customer_id) REFERENCES customer (id) ON UPDATE CASCADE);
    CREATE TABLE line (id {auto}, tag INTEGER, bill_id INT NOT NULL, bill_tag INTEGER, quantity INTEGER,
      FOREIGN KEY (bill_id) REFERENCES bill (id) ON DELETE CASCADE);
    CREATE TABLE part (id INT PRIMARY KEY, tag INTEGER, parent INT, FOREIGN KEY (parent) REFERENCES part (id));
    CREATE TABLE sale (id {auto}, tag INTEGER, quantity INTEGER);
    CREATE TABLE stock (id INT PRIMARY KEY, tag INTEGER, units INTEGER);
    CREATE TABLE register (id INT PRIMARY KEY, sold INTEGER);
    INSERT INTO register VALUES (1, 0)";

const TABLES: [&str; 6] = ["customer", "bill", "line", "part", "sale", "stock"];

#[derive(Default)]
pub struct Shops {
    last_tag: i64,
    living: BTreeSet<i64>,
    sold: i64,
}

fn numbers(node: &Db, query: &str) -> Vec<i64> {
    node.query(query).iter().filter_map(|row| row[0].as_int()).collect()
}

fn tags(node: &Db) -> BTreeSet<i64> {
    numbers(node, &TABLES.map(|table| format!("SELECT tag FROM {table}")).join(" UNION ALL ")).into_iter().collect()
}

impl Shops {
    /// Runs a transaction, which the node's own constraints may refuse, and says whether it committed.
    fn attempt(&mut self, node: &Db, sql: &str) -> bool {
        let before = tags(node);
        let done = node.try_sql(&format!("BEGIN; {sql}; COMMIT"));
        if let Err(error) = &done {
            assert!(matches!(ErrorKind::of(error), ErrorKind::Unique | ErrorKind::Refused), "{error:#}\n{sql}");
            node.sql("ROLLBACK");
        }
        let after = tags(node);
        before.difference(&after).for_each(|tag| _ = self.living.remove(tag));
        self.living.extend(after.difference(&before));
        done.iter().for_each(|()| trace(node, || sql.to_owned()));
        done.is_ok()
    }
}

impl Workload for Shops {
    fn prepare(node: &Db, is_first: bool) -> Selection {
        node.sql(SCHEMA);
        node.trigger("sell", "INSERT", "sale", "1 = 1", "UPDATE stock SET units = units - NEW.quantity");
        node.trigger("count_sale", "INSERT", "sale", "1 = 1", "UPDATE register SET sold = sold + NEW.quantity");
        if is_first {
            node.sql("INSERT INTO stock VALUES (1, -1, 0); INSERT INTO customer VALUES (1, -2, 'm1', 0), (2, -3, 'm2', 0); INSERT INTO part VALUES (1, -4, NULL)");
        }
        let counters = vec!["stock.units".into(), "customer.visits".into()];
        Selection { all: true, exclude: vec!["register".into()], counters, ..Selection::default() }
    }

    fn edit(&mut self, _nth: usize, node: &Db, _time: i64, rng: &mut StdRng) {
        self.last_tag += 2;
        let (tag, next) = (self.last_tag + 100, self.last_tag + 101);
        let mut any = |table: &str| {
            numbers(node, &format!("SELECT id FROM {table} ORDER BY id")).choose(rng).copied().unwrap_or(0)
        };
        let [customer, other, bill, line, part, parent] =
            ["customer", "customer", "bill", "line", "part", "part"].map(&mut any);
        let (small, quantity) = (rng.random_range(1..8), rng.random_range(1..9));
        let email = |id| node.rows(&format!("SELECT email FROM customer WHERE id = {id}"));
        let set_email = |id, email: &str| format!("UPDATE customer SET email = '{email}' WHERE id = {id}");
        let add_line = |bill: &str| {
            format!(
                "INSERT INTO line (tag, bill_id, bill_tag, quantity) SELECT {next}, id, tag, {quantity} FROM bill WHERE {bill}"
            )
        };
        // A key that is deleted and inserted between two packs is one row, replaced; such a row has no single tag.
        let is_fresh = |table: &str| {
            let log = node.rows(&format!("SELECT id FROM rpl_captures WHERE table_name = '{table}'"));
            node.query(&format!("SELECT 1 FROM rpl_log_{log} WHERE {small} IN (k0, p0)")).is_empty()
        };
        let sql = match rng.random_range(0..20) {
            0 if is_fresh("customer") => format!("INSERT INTO customer VALUES ({small}, {tag}, 'u{tag}', 0)"),
            1 => format!("INSERT INTO customer VALUES ({tag}, {tag}, 'm{small}', 0)"),
            2 => set_email(customer, &format!("m{small}")),
            3 if customer != other => {
                [set_email(customer, "spare"), set_email(other, &email(customer)), set_email(customer, &email(other))]
                    .join("; ")
            }
            4 => format!("UPDATE customer SET visits = visits + 1 WHERE id = {customer}"),
            5 => format!("DELETE FROM bill WHERE customer_id = {customer}; DELETE FROM customer WHERE id = {customer}"),
            6 => format!("UPDATE customer SET id = {tag} WHERE id = {customer}"),
            7 | 8 => format!(
                "INSERT INTO bill (id, tag, customer_id) VALUES ({tag}, {tag}, {customer}); {}",
                add_line(&format!("tag = {tag}"))
            ),
            9 if is_fresh("bill") => format!(
                "INSERT INTO bill (id, tag, customer_id) VALUES ({small}, {tag}, {customer}); {}",
                add_line(&format!("tag = {tag}"))
            ),
            10 => add_line(&format!("id = {bill}")),
            11 => format!(
                "UPDATE bill SET note = {tag} WHERE id = {bill}; UPDATE line SET quantity = {quantity} WHERE id = {line}"
            ),
            12 => format!("UPDATE bill SET customer_id = {customer} WHERE id = {bill}"),
            13 => format!("DELETE FROM bill WHERE id = {bill}"),
            14 => format!("DELETE FROM line WHERE id = {line}"),
            15 => format!("INSERT INTO part VALUES ({}, {tag}, {part})", 10_000 - tag),
            16 => format!("UPDATE part SET parent = {parent} WHERE id = {part}"),
            17 => format!("DELETE FROM part WHERE id = {part}"),
            _ => format!("INSERT INTO sale (tag, quantity) VALUES ({tag}, {quantity})"),
        };
        if self.attempt(node, &sql) && sql.starts_with("INSERT INTO sale") {
            self.sold += quantity;
        }
    }

    fn check(&self, nodes: &[Db]) {
        let held = |node: &Db| node.rows("SELECT table_name, row_key, operation, row_values, reason FROM rpl_held");
        nodes.iter().for_each(|node| trace(node, || format!("ends holding {}", held(node))));
        for node in nodes {
            let held = node.rows("SELECT row_values FROM rpl_held");
            let is_held = |tag: &&i64| held.split([',', ';']).any(|cell| cell.trim() == format!("tag={tag}"));
            let lost = self.living.difference(&tags(node)).filter(|tag| !is_held(tag)).copied().collect_vec();
            assert!(lost.is_empty(), "{} lost the rows tagged {lost:?}", node.name);
            for (child, column, parent) in
                [("bill", "customer_id", "customer"), ("line", "bill_id", "bill"), ("part", "parent", "part")]
            {
                let orphans = node.rows(&format!(
                    "SELECT id FROM {child} WHERE {column} IS NOT NULL AND {column} NOT IN (SELECT id FROM {parent})"
                ));
                assert_eq!(orphans, "", "orphans in {child} on {}", node.name);
            }
            let clashes =
                "SELECT row_key FROM rpl_held WHERE table_name IN ('line', 'sale') AND reason LIKE '%same key%'";
            assert_eq!(node.rows(clashes), "", "generated ids clash on {}", node.name);
            let strays = node.rows("SELECT l.id, l.bill_tag, b.id, b.tag FROM line l JOIN bill b ON b.id = l.bill_id WHERE b.tag <> l.bill_tag");
            assert_eq!(strays, "", "lines with another's bill on {}", node.name);
            assert_eq!(
                node.rows("SELECT sold, -units FROM register, stock"),
                format!("{0},{0}", self.sold),
                "on {}",
                node.name
            );
        }
        for (table, [a, b]) in TABLES.into_iter().cartesian_product(nodes.iter().array_combinations()) {
            let rows = |node: &Db| {
                node.query(&format!("SELECT * FROM {table}"))
                    .iter()
                    .map(|row| row.iter().map(plain).collect_vec())
                    .collect::<BTreeSet<_>>()
            };
            for row in rows(a).symmetric_difference(&rows(b)) {
                let reported = |node: &&Db| {
                    node.number(&format!(
                        "SELECT COUNT(*) FROM rpl_held WHERE table_name = '{table}' AND row_key = '{}'",
                        row[0]
                    )) > 0
                };
                assert!([a, b].iter().any(reported), "{} and {} differ in {table} {row:?}, unreported", a.name, b.name);
            }
        }
    }
}
