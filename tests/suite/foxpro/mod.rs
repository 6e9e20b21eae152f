//! Folders of DBF files. `tests/foxpro.py` plays the program, and reads what hubcap has written.

mod reading;
pub mod samples;
mod writing;

use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use crate::harness::{Db, Net, Run};

pub const ALL: &[&[crate::Case]] = &[reading::CASES, writing::CASES];

/// Debian's, which has dbfread.
const PYTHON: &str = "/usr/bin/python3";

pub static HAS_READERS: LazyLock<bool> = LazyLock::new(|| {
    [[PYTHON, "-c", "import dbfread"], ["perl", "-e", "use XBase"]]
        .iter()
        .all(|words| Command::new(words[0]).args(&words[1..]).output().is_ok_and(|output| output.status.success()))
});

struct Fox {
    db: Db,
    path: PathBuf,
    /// Python that comes before each piece of the program.
    preamble: &'static str,
}

impl Deref for Fox {
    type Target = Db;

    fn deref(&self) -> &Db {
        &self.db
    }
}

impl Fox {
    fn new(net: &Net, name: &str, preamble: &'static str) -> Self {
        let (mut db, path) = (net.db_on(crate::Engine::SQLITE, name), net.dir.path().join(name));
        std::fs::create_dir(&path).unwrap();
        db.address = format!("dbf:{}", path.display());
        Self { db, path, preamble }
    }

    fn python(&self, code: &str) -> Command {
        let mut python = Command::new(PYTHON);
        python.args(["-Bc", &format!("from foxpro import *\n{}\n{code}", self.preamble)]).current_dir(&self.path);
        python.env("PYTHONPATH", Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests")).env("PYTHONUTF8", "1");
        python
    }

    #[track_caller]
    fn program(&self, code: &str) -> String {
        Run::of(self.python(code)).expect(0).out.trim().to_owned()
    }

    fn hold(&self, arguments: &str) -> Holder {
        let mut child =
            self.python(&format!("hold({arguments})")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        Holder(child)
    }
}

struct Holder(Child);

impl Drop for Holder {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

/// Installs `fox`, and a joiner that gets its tables.
fn pair(net: &mut Net, fox: &Fox, flags: &[&str]) -> Db {
    net.install(fox, flags).expect(0);
    let web = net.db("web");
    net.install(&web, &[]).expect(0);
    web
}
