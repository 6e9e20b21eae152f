//! Session files: writing this node's, and replaying those of others.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hubcap_engine::Transaction;
use hubcap_model::{Millis, Seen, SessionId};
use hubcap_session::archive::{self, SessionFile};
use hubcap_session::codec::Hash;
use hubcap_session::{HEADER_PART, Header, Keys, SessionKind};
use itertools::Itertools;

use crate::SyncReport;
use crate::node::{Node, SQL};
use crate::shelf::{self, Sealed, Shelf, Span};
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
            let Sealed { header, hash } =
                Shelf::Retained.header(&mut *self.db, id)?.context("a session is missing from rpl_blob")?;
            self.write_file(id, &folder.join(file_name(&header, hash))).with_context(|| {
                format!(
                    "cannot write to the archive {}; mend that, or name another with `install --archive`",
                    folder.display()
                )
            })?;
            last = Some(id.number);
        }
        Ok(last)
    }

    /// Leaves a file that is there as it is.
    pub(crate) fn write_file(&mut self, id: SessionId, path: &Path) -> Result<()> {
        if path.exists() {
            return Ok(());
        }
        let copies = Shelf::Retained.read(&mut *self.db, &[Span::header(id)])?.into_values().concat();
        let ((header, encoded), path) = (shelf::sound_header(copies, &Keys::default())?, std::path::absolute(path)?);
        let folder = path.parent().context("it names no file")?;
        std::fs::create_dir_all(folder)?;
        // A run that was killed here left a file of this name, and the run lock says that nobody is writing it.
        let partial = format!(".{}.partial", self.identity.origin);
        let _ = std::fs::remove_file(folder.join(&partial));
        let mut file = tempfile::Builder::new().prefix(&partial).rand_bytes(0).tempfile_in(folder)?;
        archive::write_header(&mut file, &self.identity.keys.seal(&encoded))?;
        for (number, _) in header.numbered_parts() {
            let copies =
                Shelf::Retained.read(&mut *self.db, &[Span::parts(id, &(number..number + 1))])?.into_values().concat();
            file.write_all(&shelf::sound_part(copies, &header, number)?)?;
        }
        file.as_file().sync_all()?;
        self.observer.reached("archive.before_rename")?;
        file.persist(&path)?;
        #[cfg(unix)]
        std::fs::File::open(folder)?.sync_all()?;
        self.observer.reached("archive.after_rename")
    }

    /// Removes this node's files that are older than `age`, if `everywhere` has their sessions.
    pub(crate) fn prune_archive(&mut self, everywhere: &Seen, age: Millis) -> Result<()> {
        let (age, prefix) =
            (Duration::from_millis(age.try_into().unwrap_or(0)), format!("{}-", file_stem(self.name())));
        // A folder that is away, or a file that cannot be removed, is for the next turn.
        for entry in std::fs::read_dir(self.archive_folder()?).into_iter().flatten().flatten() {
            let is_old = || {
                entry
                    .metadata()
                    .and_then(|file| file.modified())
                    .is_ok_and(|time| time.elapsed().is_ok_and(|elapsed| elapsed >= age))
            };
            let is_delivered =
                |file: SessionFile| file.header.network == self.identity.network && everywhere.includes(file.header.id);
            if entry.file_name().to_string_lossy().starts_with(&prefix)
                && is_old()
                && [&self.identity.keys, &Keys::default()]
                    .into_iter()
                    .any(|keys| SessionFile::open(&entry.path(), keys).is_ok_and(is_delivered))
            {
                let _ = std::fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    /// Applies session files, and the folders that hold them. A file that is refused stops no other.
    pub fn replay(&mut self, paths: &[PathBuf]) -> Result<ReplayReport> {
        let files = paths.iter().map(|path| session_files(path)).flatten_ok().collect::<Result<Vec<_>>>()?;
        let mut report = ReplayReport::default();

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
        self.take_offers(&mut report.sync)?;
        self.sum_up(&mut report.sync)?;
        report.sync.failure = self.archive().and_then(|archived| self.mark_delivered(archived, None)).err();
        Ok(report)
    }

    /// Reads the whole file. `None` if this node has its session.
    fn check_file(&mut self, path: &Path) -> Result<Option<SessionFile>> {
        let mut file = SessionFile::open(path, &self.identity.keys)?;
        let Header { network, id, node, .. } = file.header.clone();
        ensure!(network == self.identity.network, "it belongs to another network");
        file.check_parts()?;
        if file.header.kind == SessionKind::Letter || self.memo.floor.includes(id) {
            ensure!(
                file.header.notes.is_empty() || id.origin.0 > 0,
                "it is a snapshot, which is for `hubcap install --from`"
            );
            return Ok(None);
        }
        let Some(stored) = Shelf::Retained.header(&mut *self.db, id)? else {
            // Sessions that are on their way here have all seen what this node has pruned, unless their node was away too long.
            ensure!(
                file.header.seen.covers(&self.memo.floor) || self.heads.seen().includes(id),
                "{node} has missed history that is pruned here; it must sync with the hub, which sends its changes anew"
            );
            ensure!(
                id.origin != self.identity.origin,
                "this database never packed it, so it is a copy or an old backup of {node}; a sync with the hub recovers it"
            );
            return Ok(Some(file));
        };
        let is_same = stored.hash == Header::hash_of(&file.encoded_header);
        ensure!(is_same, "this node has a different session {} of {node}; two databases run as {node}", id.number);
        Ok(None)
    }

    pub(crate) fn store_file(&mut self, mut file: SessionFile) -> Result<()> {
        let (id, end) = (file.header.id, u32::try_from(file.header.parts.len() + 1)?);
        let downloaded = Shelf::Retained.list(&mut *self.db, &[Span::parts(id, &(1..end))])?;
        let lacking = file
            .header
            .numbered_parts()
            .filter(|(part, listed)| !downloaded.contains(&(id, *part, shelf::tag(listed.hash))));
        for part in lacking.map(|(part, _)| part).collect_vec() {
            Shelf::Retained.write(&mut *self.db, [((id, part), file.read(part..part + 1)?)])?;
        }
        Shelf::Retained.remove(&mut *self.db, &[Span::header(id)])?;
        Shelf::Retained.write(&mut *self.db, [((id, HEADER_PART), file.encoded_header)])
    }
}

/// The hash keeps a restored node's sessions from overwriting those that it has lost.
pub fn file_name(header: &Header, hash: Hash) -> String {
    format!("{}-{:06}-{}.{}", file_stem(&header.node), header.id.number, &hash.to_string()[..8], archive::EXTENSION)
}

pub fn saved_rows_name(header: &Header) -> String {
    let time = chrono::DateTime::from_timestamp_millis(header.packed_at).unwrap_or_default().format("%Y%m%d-%H%M%S%3f");
    format!("{}-replaced-{time}.{}", file_stem(&header.node), archive::EXTENSION)
}

/// A file that is named is always tried. In a folder, a file must look like a session by its name or by its start.
pub fn session_files(path: &Path) -> Result<Vec<PathBuf>> {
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
