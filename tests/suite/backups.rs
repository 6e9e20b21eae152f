//! Copies of whole databases, as a backup or a snapshot of the machine would make them.

use hubcap_model::{Dialect, Value};

use crate::harness::{Db, Net, file_of, plain};

impl Net {
    pub fn copy_of(&self, db: &Db, name: &str) -> Db {
        let copy = self.db_on(db.engine, name);
        copy.restore(db);
        copy
    }
}

impl Db {
    /// Puts a copy of `backup` in this database's place.
    pub fn restore(&self, backup: &Db) {
        [self, backup].iter().for_each(|db| db.disconnect());
        match self.engine.dialect {
            Dialect::Sqlite => _ = std::fs::copy(&backup.address, &self.address).unwrap(),
            Dialect::Firebird => {
                // The server closes a database a moment after its last connection.
                [self, backup].iter().for_each(|db| await_closing(file_of(&db.address)));
                std::fs::remove_file(file_of(&self.address)).unwrap();
                std::fs::copy(file_of(&backup.address), file_of(&self.address)).unwrap();
            }
            Dialect::Postgres => {
                let (mut admin, name) = (self.engine.admin(None), self.database());
                admin.run(&format!("DROP DATABASE {name} WITH (FORCE)")).unwrap();
                admin
                    .run(&format!(
                        "CREATE DATABASE {name} OWNER shop TEMPLATE {} STRATEGY FILE_COPY",
                        backup.database()
                    ))
                    .unwrap();
            }
            _ => self.restore_mysql(backup.database()),
        }
    }

    fn restore_mysql(&self, backup: &str) {
        let (mut admin, name) = (self.engine.admin(Some(backup)), self.database());
        let mut texts = |sql: &str, at: usize| -> Vec<String> {
            let text = |value: &Value| {
                if let Value::Blob(bytes) = value { String::from_utf8_lossy(bytes).into_owned() } else { plain(value) }
            };
            admin.query(sql, &[]).unwrap().iter().map(|row| text(&row[at])).collect()
        };
        let mut script = vec![format!(
            "DROP DATABASE {name}; CREATE DATABASE {name} CHARACTER SET utf8mb4; USE {name}; SET foreign_key_checks = 0"
        )];
        for table in texts("SHOW FULL TABLES WHERE Table_type <> 'VIEW'", 0) {
            script.extend(texts(&format!("SHOW CREATE TABLE {table}"), 1));
            script.push(format!("INSERT INTO {table} SELECT * FROM {backup}.{table}"));
        }
        for view in texts("SHOW FULL TABLES WHERE Table_type = 'VIEW'", 0) {
            script.extend(texts(&format!("SHOW CREATE VIEW {view}"), 1));
        }
        for trigger in texts("SHOW TRIGGERS", 0) {
            script.extend(texts(&format!("SHOW CREATE TRIGGER {trigger}"), 2));
        }
        script.iter().for_each(|sql| admin.run(sql).unwrap());
    }
}

/// Firebird holds a lock on a file that it has open.
fn await_closing(path: &str) {
    std::fs::File::open(path).unwrap().lock().unwrap();
}
