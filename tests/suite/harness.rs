//! Throwaway databases, the application's connection to them, and the binary.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use hubcap_engine::{Address, Database, Open, Row};
use hubcap_model::{Dialect, Value};
use itertools::Itertools;
use tempfile::TempDir;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Engine {
    pub name: &'static str,
    pub dialect: Dialect,
}

impl Engine {
    pub const SQLITE: Self = Self { name: "sqlite", dialect: Dialect::Sqlite };
    pub const POSTGRES: Self = Self { name: "postgres", dialect: Dialect::Postgres };
    pub const POSTGRES_NEW: Self = Self { name: "postgres_new", dialect: Dialect::Postgres };
    pub const MARIADB: Self = Self { name: "mariadb", dialect: Dialect::Mysql };
    pub const MYSQL: Self = Self { name: "mysql", dialect: Dialect::Mysql };
    pub const FIREBIRD: Self = Self { name: "firebird", dialect: Dialect::Firebird };
    /// A server that does not encrypt.
    pub const FIREBIRD_PLAIN: Self = Self { name: "firebird_plain", dialect: Dialect::Firebird };

    /// A connection to one of the server's databases with every right.
    pub fn admin(&self, database: Option<&str>) -> Box<dyn Database> {
        let server = self.server().unwrap();
        let server = server.replace("firebird://shop@", "firebird://SYSDBA@");
        let address = database.map_or(server.clone(), |name| format!("{}/{name}", server.rsplit_once('/').unwrap().0));
        Address::parse(&address).unwrap().open(Open::Existing).unwrap()
    }

    /// Makes sure that an account exists. Tests run side by side, so another may be creating it.
    pub fn account(&self, name: &str, password: &str) {
        static CREATING: Mutex<()> = Mutex::new(());
        let _alone = CREATING.lock();
        let sql = match self.dialect {
            Dialect::Postgres => format!(
                "DO $$ BEGIN CREATE ROLE {name} LOGIN PASSWORD '{password}'; EXCEPTION WHEN duplicate_object THEN END $$"
            ),
            // tests/run has made its accounts.
            Dialect::Firebird => return,
            _ => format!("CREATE USER IF NOT EXISTS {name}@localhost IDENTIFIED BY '{password}'"),
        };
        self.admin(None).run(&sql).unwrap();
    }

    /// The address of the server, for an account that may create databases.
    pub fn server(&self) -> Option<String> {
        std::env::var(format!("HUBCAP_TEST_{}", self.name.to_uppercase())).ok()
    }

    pub fn is_available(&self) -> bool {
        self.dialect == Dialect::Sqlite || self.server().is_some()
    }
}

/// A hub, and a folder for the nodes' files.
pub struct Net {
    pub engines: Vec<Engine>,
    pub hub: Db,
    nodes: usize,
    pub dir: TempDir,
}

pub struct Db {
    pub name: String,
    pub address: String,
    pub engine: Engine,
    dir: PathBuf,
    /// The application's connection, once it has one.
    connection: RefCell<Option<Box<dyn Database>>>,
}

impl Net {
    pub fn new(engines: &[Engine]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { engines: engines.to_vec(), hub: Db::new(engines[0], dir.path(), "hub"), nodes: 0, dir }
    }

    pub fn path(&self, name: &str) -> String {
        self.dir.path().join(name).to_str().unwrap().to_owned()
    }

    /// An empty database that is not a node yet.
    pub fn db(&mut self, name: &str) -> Db {
        self.nodes += 1;
        self.db_on(self.engines[self.nodes % self.engines.len()], name)
    }

    pub fn db_on(&self, engine: Engine, name: &str) -> Db {
        Db::new(engine, self.dir.path(), name)
    }

    pub fn install(&self, db: &Db, flags: &[&str]) -> Run {
        db.hubcap("install", &[&["--hub", &self.hub.address, "--node", &db.name], flags].concat())
    }

    /// Nodes `a`, `b`, … that each run `schema`. The first runs `rows` too and founds the network with `--all` and `flags`.
    pub fn star<const N: usize>(&mut self, schema: &str, rows: &str, flags: &[&str]) -> [Db; N] {
        std::array::from_fn(|nth| {
            let db = self.db(&"abcdef"[nth..=nth]);
            db.sql(schema);
            if nth == 0 {
                db.sql(rows);
            }
            self.install(&db, &if nth == 0 { [&["--all"], flags].concat() } else { Vec::new() }).expect(0);
            db
        })
    }
}

impl Db {
    /// On PostgreSQL the account owns the database and is no superuser.
    fn new(engine: Engine, dir: &Path, name: &str) -> Self {
        let mut address = dir.join(format!("{name}.db")).to_str().unwrap().to_owned();
        if let Some(server) = engine.server() {
            let database = format!("t_{:x}_{name}", rand::random::<u32>());
            let mut options = "CHARACTER SET utf8mb4";
            if engine.dialect == Dialect::Postgres {
                engine.account("shop", "");
                options = "OWNER shop STRATEGY FILE_COPY";
            }
            address = format!("{}/{database}", server.rsplit_once('/').unwrap().0.replace("//postgres@", "//shop@"));
            match engine.dialect {
                Dialect::Firebird => _ = std::fs::copy(file_of(&server), file_of(&address)).unwrap(),
                _ => engine.admin(None).run(&format!("CREATE DATABASE {database} {options}")).unwrap(),
            }
        }
        Self { name: name.to_owned(), address, engine, dir: dir.to_owned(), connection: RefCell::new(None) }
    }

    /// The name of a server's database.
    pub fn database(&self) -> &str {
        self.address.rsplit_once('/').unwrap().1
    }

    pub fn port(&self) -> &str {
        self.address.rsplit(':').next().unwrap().split('/').next().unwrap()
    }

    /// The address for another account, which may be `name:password`.
    pub fn address_for(&self, login: &str) -> String {
        let (scheme, rest) = self.address.split_once("://").unwrap();
        format!("{scheme}://{login}@{}", rest.split_once('@').unwrap().1)
    }

    /// Another connection of the application's.
    pub fn connect(&self) -> Box<dyn Database> {
        let mut db = Address::parse(&self.address).unwrap().open(Open::OrCreate).unwrap();
        let settings = match self.engine.dialect {
            Dialect::Sqlite => "PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF",
            Dialect::Postgres => "SET TimeZone = 'America/St_Johns'",
            Dialect::Firebird => return db,
            _ => "SET sql_mode = CONCAT(@@sql_mode, ',ANSI_QUOTES'), auto_increment_increment = DEFAULT",
        };
        db.run(settings).unwrap();
        db
    }

    fn with<T>(&self, work: impl FnOnce(&mut dyn Database) -> T) -> T {
        work(&mut **self.connection.borrow_mut().get_or_insert_with(|| self.connect()))
    }

    pub fn disconnect(&self) {
        self.connection.take();
    }

    /// Spells the few things that engines spell differently.
    pub fn in_dialect(&self, sql: &str) -> String {
        let words = match self.engine.dialect {
            Dialect::Sqlite => ["INTEGER PRIMARY KEY", "INTEGER PRIMARY KEY", "BLOB", "TIMESTAMP"],
            Dialect::Postgres => {
                ["BIGINT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY", "SERIAL PRIMARY KEY", "BYTEA", "TIMESTAMP"]
            }
            Dialect::Firebird => [
                "BIGINT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY",
                "INTEGER GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY",
                "BLOB",
                "TIMESTAMP",
            ],
            _ => ["BIGINT AUTO_INCREMENT PRIMARY KEY", "INT AUTO_INCREMENT PRIMARY KEY", "LONGBLOB", "DATETIME(6)"],
        };
        let placeholders = ["{auto}", "{auto32}", "{blob}", "{timestamp}"];
        placeholders.iter().zip(words).fold(sql.to_owned(), |sql, (placeholder, word)| sql.replace(placeholder, word))
    }

    pub fn try_sql(&self, sql: &str) -> anyhow::Result<()> {
        if sql.trim().is_empty() { Ok(()) } else { self.with(|db| crate::script::run(db, &self.in_dialect(sql))) }
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) {
        if let Err(error) = self.try_sql(sql) {
            panic!("{}: {error:#}\n{}", self.name, sql.chars().take(500).collect::<String>());
        }
    }

    /// Creates one of the application's row triggers.
    pub fn trigger(&self, name: &str, event: &str, table: &str, condition: &str, statement: &str) {
        let head = format!("CREATE TRIGGER {name} AFTER {event} ON {table} FOR EACH ROW");
        self.sql(&match self.engine.dialect {
            Dialect::Sqlite => format!("{head} WHEN {condition} BEGIN {statement}; END"),
            Dialect::Postgres => format!(
                "CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {statement}; RETURN NULL; END $$;
                 {head} WHEN ({condition}) EXECUTE FUNCTION {name}()"
            ),
            Dialect::Firebird => {
                format!(
                    "CREATE TRIGGER {name} FOR {table} AFTER {event} AS BEGIN IF ({condition}) THEN {statement}; END"
                )
            }
            _ => format!("{head} IF {condition} THEN {statement}; END IF"),
        });
    }

    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<Row> {
        self.with(|db| db.query(sql, &[])).unwrap_or_else(|error| panic!("{}: {error:#}\n{sql}", self.name))
    }

    /// Rows as `1,tea; 2,NULL`.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> String {
        self.query(sql).iter().map(|row| row.iter().map(plain).join(",")).join("; ")
    }

    #[track_caller]
    pub fn number(&self, sql: &str) -> i64 {
        self.rows(sql).parse().unwrap()
    }

    pub fn logs(&self) -> Vec<String> {
        self.query("SELECT id FROM rpl_captures").iter().map(|row| format!("rpl_log_{}", row[0])).collect()
    }

    /// Has the edits since the last pack be made by a clock that is off by `millis`.
    pub fn skew(&self, millis: i64) {
        self.logs().iter().for_each(|log| self.sql(&format!("UPDATE {log} SET logged_at = logged_at + {millis}")));
    }

    pub fn command(&self, verb: &str, flags: &[&str]) -> Command {
        if self.engine.dialect == Dialect::Firebird && (verb.ends_with("install") || verb == "tables") {
            self.disconnect();
        }
        command(&self.dir, &[&[verb, &self.address], flags].concat())
    }

    pub fn hubcap(&self, verb: &str, flags: &[&str]) -> Run {
        Run::of(self.command(verb, flags))
    }

    #[track_caller]
    pub fn sync(&self) -> Run {
        self.hubcap("sync", &[]).expect(0)
    }

    pub fn conflicts(&self) -> serde_json::Value {
        self.hubcap("conflicts", &["--json"]).json()
    }

    /// The id of the only entry in the list `conflicts` or `held`.
    #[track_caller]
    pub fn only(&self, list: &str) -> String {
        let listed = self.conflicts();
        assert_eq!(listed[list].as_array().unwrap().len(), 1, "{listed:#}");
        listed[list][0]["id"].as_str().unwrap().to_owned()
    }

    /// This node's session files, in order.
    pub fn archive(&self) -> Vec<String> {
        let files = walk(&self.dir)
            .into_iter()
            .filter(|path| path.file_name().unwrap().to_str().unwrap().starts_with(&format!("{}-0", self.name)));
        files.map(|path| path.to_str().unwrap().to_owned()).sorted().collect()
    }

    /// Starts a command, and returns once it has stopped at `point`.
    #[track_caller]
    pub fn stop_at(&self, point: &str, verb: &str, flags: &[&str]) -> Stopped {
        let mut command = self.command(verb, flags);
        command.env("HUBCAP_FAILPOINT", point).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line.trim(), format!("failpoint {point}"), "the point was not reached");
        Stopped(child)
    }
}

impl Drop for Db {
    fn drop(&mut self) {
        self.disconnect();
        // A second panic would abort the suite, and hide what failed.
        if std::thread::panicking() {
            return;
        }
        if self.engine.dialect == Dialect::Firebird {
            std::fs::remove_file(file_of(&self.address)).unwrap();
        } else if self.engine.dialect != Dialect::Sqlite {
            let force = if self.engine.dialect == Dialect::Postgres { "WITH (FORCE)" } else { "" };
            self.engine.admin(None).run(&format!("DROP DATABASE {} {force}", self.database())).unwrap();
        }
    }
}

/// The file of a Firebird database.
pub fn file_of(address: &str) -> &str {
    address.rsplit(':').next().unwrap().trim_start_matches(|letter: char| letter.is_ascii_digit())
}

fn walk(dir: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { walk(&path) } else { vec![path] }).collect()
}

/// A value without quotes, and a number without the zeros that only some engines keep.
pub fn plain(value: &Value) -> String {
    match value {
        Value::Real(_) | Value::Decimal(_) => {
            value.to_decimal().map_or_else(|| value.to_string(), |number| number.normalized().to_plain_string())
        }
        _ => value.as_str().map_or_else(|| value.to_string(), str::to_owned),
    }
}

/// The binary, with `dir` for its home and its working folder.
pub fn command(dir: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hubcap"));
    command.args(arguments).current_dir(dir).env("HOME", dir).env_remove("XDG_DATA_HOME").env_remove("RUST_BACKTRACE");
    command
}

pub struct Stopped(Child);

impl Stopped {
    pub fn resume(mut self) -> Run {
        self.0.stdin.take().unwrap().write_all(b"\n").unwrap();
        Run::from(self.0.wait_with_output().unwrap())
    }

    /// As `kill -9`.
    pub fn kill(mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[derive(Debug)]
pub struct Run {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl From<std::process::Output> for Run {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code().unwrap_or(-1), out: text(output.stdout), err: text(output.stderr) }
    }
}

impl Run {
    pub fn of(mut command: Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\n{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.out.contains(words) || self.err.contains(words), "{words:?} is not in:\n{}{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}\n{}{}", self.out, self.err))
    }
}

/// Syncs the nodes in turn until a whole round moves nothing, and returns their last exit statuses.
#[track_caller]
pub fn settle(nodes: &[&Db]) -> Vec<i32> {
    for _ in 0..12 {
        let runs = nodes.iter().map(|node| node.hubcap("sync", &[])).collect_vec();
        assert!(
            runs.iter().all(|run| matches!(run.code, 0 | 3) || (run.code == 4 && run.err.contains("next sync"))),
            "{runs:#?}"
        );
        if runs.iter().all(|run| run.out.trim() == "nothing to do") {
            return runs.iter().map(|run| run.code).collect();
        }
    }
    panic!("the nodes keep sending sessions");
}

/// Settles the nodes. Then none may hold anything, and `query` must give `expected` on each.
#[track_caller]
pub fn converge(nodes: &[&Db], query: &str, expected: &str) {
    for (node, code) in nodes.iter().zip(settle(nodes)) {
        assert_eq!(code, 0, "{}: {}", node.name, node.hubcap("conflicts", &[]).out);
        assert_eq!(node.rows(query), expected, "on {}", node.name);
    }
}

/// A `hubcap run`, which ends with this.
pub struct Running(pub Child);

impl Running {
    pub fn start(db: &Db, flags: &[&str]) -> Self {
        Self(db.command("run", &[&["--quiet"], flags].concat()).stderr(Stdio::null()).spawn().unwrap())
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        wait_until(|| self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[track_caller]
pub fn wait_until(mut is_so: impl FnMut() -> bool) {
    let began = std::time::Instant::now();
    while !is_so() {
        assert!(began.elapsed().as_secs() < 60, "it did not happen within a minute");
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}
