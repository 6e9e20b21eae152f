//! The log file. It gets what a run says, also under `--quiet`.

use std::io::Write;
use std::path::Path;
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result};
use file_rotate::compression::Compression;
use file_rotate::suffix::AppendCount;
use file_rotate::{ContentLimit, FileRotate};

/// Besides the one that is being written.
const OLD_FILES: usize = 5;

static FILE: OnceLock<Mutex<FileRotate<AppendCount>>> = OnceLock::new();

pub fn open(path: &Path, most_bytes: usize) -> Result<()> {
    let path = std::path::absolute(path)?;
    let mut options = std::fs::File::options();
    options.read(true).create(true).append(true);
    // Errors quote rows.
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    // The library would pass over a file that it cannot open.
    let opened = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| options.open(&path));
    opened.with_context(|| format!("cannot write the log {}", path.display()))?;
    let limit = ContentLimit::BytesSurpassed(most_bytes);
    FILE.get_or_init(|| {
        Mutex::new(FileRotate::new(path, AppendCount::new(OLD_FILES), limit, Compression::None, Some(options)))
    });
    Ok(())
}

/// A log that cannot be written stops no sync.
pub fn note(text: &str) {
    if let Some(Ok(mut file)) = FILE.get().map(Mutex::lock) {
        let line = format!("{} {}\n", chrono::Local::now().format("%Y-%m-%d %H:%M:%S%:z"), text.replace('\n', " "));
        let _ = file.write_all(line.as_bytes());
    }
}

/// To standard error too.
pub fn complain(text: &str) {
    let _ = writeln!(std::io::stderr(), "hubcap: {text}");
    note(text);
}
