//! Session files: writing this node's, and replaying those of others.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hubcap_engine::Transaction;
use hubcap_model::SessionId;
use hubcap_session::archive::{self, SessionFile};
use hubcap_session::{HEADER_PART, Header};
use itertools::Itertools;

use crate::SyncReport;
use crate::node::{Node, SQL};
use crate::shelf::{self, Shelf, Span};
use crate::store::Columns;

#[derive(Debug, Default)]
pub struct ReplayReport {
    pub sync: SyncReport,
    /// Files whose sessions this node already had.
    pub known: usize,
    /// Each file that was refused, by name, with the reason.
    pub refused: Vec<String>,
}

impl Node {
    /// Beside a database file, or else in the user's data folder.
    pub fn archive_folder(&self) -> Result<PathBuf> {
        match (&self.identity.archive, self.address.file()) {
            (Some(folder), _) => Ok(folder.clone()),
            (None, Some(file)) => {
                Ok(PathBuf::from([file.as_os_str(), "-archive".as_ref()].join(std::ffi::OsStr::new(""))))
            }
            (None, None) => {
                let data = dirs::data_local_dir()
                    .context("this user has no data folder; name one with `install --archive`")?;
                Ok(data.join("hubcap").join(format!("{}-{}", file_stem(self.name()), self.identity.origin)))
            }
        }
    }

    /// Writes the files that may be lacking, and returns the last session that now has one.
    pub(crate) fn archive(&mut self) -> Result<Option<u32>> {
        let mut last = None;
        for row in self.db.query(SQL.get("unarchived"), &[])? {
            let (id, folder) =
                (SessionId { origin: self.identity.origin, number: row.int(0)? }, self.archive_folder()?);
            self.write_file(id, &folder).with_context(|| {
                format!(
                    "cannot write to the archive {}; mend that, or name another with `install --archive`",
                    folder.display()
                )
            })?;
            last = Some(id.number);
        }
        Ok(last)
    }

    fn write_file(&mut self, id: SessionId, folder: &Path) -> Result<()> {
        let encoded =
            Shelf::Retained.read(&mut *self.db, &[Span::header(id)])?.into_values().next().unwrap_or_default();
        let header = Header::decode(&encoded)?;
        // The hash keeps a restored node's sessions from overwriting those that it has lost.
        let hash = Header::hash_of(&encoded).to_string();
        let path =
            folder.join(format!("{}-{:06}-{}.{}", file_stem(&header.node), id.number, &hash[..8], archive::EXTENSION));
        if path.exists() {
            return Ok(());
        }
        std::fs::create_dir_all(folder)?;
        // A run that was killed here left a file of this name, and the run lock says that nobody is writing it.
        let partial = format!(".{}.partial", id.origin);
        let _ = std::fs::remove_file(folder.join(&partial));
        let mut file = tempfile::Builder::new().prefix(&partial).rand_bytes(0).tempfile_in(folder)?;
        archive::write_header(&mut file, &encoded)?;
        for (number, _) in header.numbered_parts() {
            let part = number..number + 1;
            let mut parts = Shelf::Retained.read(&mut *self.db, &[Span::parts(id, &part)])?;
            file.write_all(&shelf::take_blob(&mut parts, &header, &part)?)?;
        }
        file.as_file().sync_all()?;
        self.observer.reached("archive.before_rename")?;
        file.persist(path)?;
        #[cfg(unix)]
        std::fs::File::open(folder)?.sync_all()?;
        self.observer.reached("archive.after_rename")
    }

    /// Applies session files, and the folders that hold them. A file that is refused stops no other.
    pub fn replay(&mut self, paths: &[PathBuf]) -> Result<ReplayReport> {
        let files = paths.iter().map(|path| session_files(path)).flatten_ok().collect::<Result<Vec<_>>>()?;
        let mut report = ReplayReport::default();
        report.sync.problems = self.refresh_triggers()?;
        report.sync.packed = self.pack(&mut report.sync.problems)?;
        self.observer.start("reading", files.len());
        for files in files.chunks(500) {
            self.db.begin(Transaction::Write)?;
            for path in files {
                match self.check_file(path) {
                    Ok(Some(file)) => self.store_file(file)?,
                    Ok(None) => report.known += 1,
                    Err(error) => report.refused.push(format!("{}: {error:#}", path.display())),
                }
                self.observer.advance(1);
            }
            self.db.commit()?;
        }
        self.catch_up(&mut report.sync)?;
        report.sync.counts = self.counts()?;
        report.sync.failure = self.archive().and_then(|archived| self.mark_delivered(archived, None)).err();
        Ok(report)
    }

    /// Reads the whole file. `None` if this node has its session.
    fn check_file(&mut self, path: &Path) -> Result<Option<SessionFile>> {
        let mut file = SessionFile::open(path)?;
        let Header { network, id, node, .. } = file.header.clone();
        ensure!(network == self.identity.network, "it belongs to another network");
        file.check_parts()?;
        let Some(stored) = Shelf::Retained.sealed(&mut *self.db, &[Span::header(id)])?.pop() else {
            ensure!(
                id.origin != self.identity.origin,
                "this database never packed it, so it is a copy or an old backup of {node}"
            );
            return Ok(Some(file));
        };
        let is_same = stored.hash == Header::hash_of(&file.encoded_header);
        ensure!(is_same, "this node has a different session {} of {node}; two databases run as {node}", id.number);
        Ok(None)
    }

    fn store_file(&mut self, mut file: SessionFile) -> Result<()> {
        let (id, end) = (file.header.id, u32::try_from(file.header.parts.len() + 1)?);
        let downloaded = Shelf::Retained.list(&mut *self.db, &[Span::parts(id, &(1..end))])?;
        for part in (1..end).filter(|part| !downloaded.contains(&(id, *part))) {
            Shelf::Retained.write(&mut *self.db, [((id, part), file.read(part..part + 1)?)])?;
        }
        Shelf::Retained.write(&mut *self.db, [((id, HEADER_PART), file.encoded_header)])
    }
}

/// A file that is named is always tried. In a folder, a file must look like a session by its name or by its start.
fn session_files(path: &Path) -> Result<Vec<PathBuf>> {
    ensure!(path.exists(), "{}: there is no such file or folder", path.display());
    let mut files = Vec::new();
    // Hidden files are half-written sessions, or what a system leaves beside a file that it copies.
    let is_shown =
        |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
    for entry in walkdir::WalkDir::new(path).sort_by_file_name().into_iter().filter_entry(is_shown) {
        let entry = entry?;
        let has_extension =
            entry.path().extension().is_some_and(|found| found.eq_ignore_ascii_case(archive::EXTENSION));
        if entry.path().is_file()
            && (entry.depth() == 0 || has_extension || archive::has_magic(entry.path()).unwrap_or(false))
        {
            files.push(entry.into_path());
        }
    }
    Ok(files)
}

fn file_stem(node: &str) -> String {
    node.chars().take(40).map(|letter| if letter.is_alphanumeric() || letter == '-' { letter } else { '_' }).collect()
}
