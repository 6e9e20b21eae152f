//! History: the changes in the sessions that a node retains or has archived.

use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};
use hubcap_model::{Key, Value};
use hubcap_session::archive::SessionFile;
use hubcap_session::{BlobEntry, Change, Header, Layout, SessionKind, blob};
use itertools::Itertools;

use crate::node::Node;
use crate::published::Published;
use crate::shelf::{Absent, Shelf, Span};
use crate::{archive, config};

/// Where a session's parts are.
enum Source {
    Retained,
    File(PathBuf),
}

/// A key as people type it: its values with commas between, each with or without quotes.
fn is_meant(key: &Key, typed: &str) -> bool {
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let (typed, spelled) = (typed.trim(), key.iter().map(plain).collect_vec());
    let pieces =
        typed.trim_start_matches('(').trim_end_matches(')').split(',').map(|piece| piece.trim().trim_matches('\''));
    spelled.join(",") == typed || key.to_string() == typed || pieces.eq(spelled.iter().map(String::as_str))
}

impl Node {
    /// Goes through the changes session by session, oldest first. Returns the files that could not be read.
    pub fn history(
        &mut self,
        table: Option<&str>,
        key: Option<&str>,
        mut found: impl FnMut(&Header, &Layout, &Change) -> Result<()>,
    ) -> Result<Vec<String>> {
        let published = Published::read(&mut *self.db)?;
        let name_of = |typed: &str| {
            let known = published
                .get(&config::table_name(&self.schema.catalogue, typed))
                .map(|known| known.layout.table.to_lowercase());
            known.with_context(|| format!("the network has no table {typed}; it has {}", published.names().join(", ")))
        };
        let table = table.map(name_of).transpose()?;
        let retained =
            Shelf::Retained.headers(&mut *self.db, &Span::headers_between(&self.memo.floor, &self.heads.seen()))?;
        let mut sessions: HashMap<_, _> =
            retained.into_iter().map(|header| (header.id, (header, Source::Retained))).collect();
        let (folder, mut unread) = (self.archive_folder()?, Vec::new());
        for path in if folder.exists() { archive::session_files(&folder)? } else { Vec::new() } {
            match SessionFile::open(&path, &self.identity.keys) {
                Ok(SessionFile { header, .. })
                    if header.network == self.identity.network && header.kind != SessionKind::Letter =>
                {
                    sessions.entry(header.id).or_insert((Rc::new(header), Source::File(path)));
                }
                Ok(_) => {}
                Err(error) => unread.push(format!("{}: {error:#}", path.display())),
            }
        }
        let number = key.and_then(|typed| typed.trim().parse::<i64>().ok());
        for (header, source) in sessions.into_values().sorted_by_key(|(header, _)| (header.packed_at, header.id)) {
            for changes in header
                .tables
                .iter()
                .filter(|changes| table.as_ref().is_none_or(|table| *table == changes.layout.table.to_lowercase()))
            {
                let places = (0..changes.layout.fields.len()).map(Some).collect_vec();
                let may_have = |blob: &&BlobEntry| {
                    number
                        .zip(blob.first.as_int().zip(blob.last.as_int()))
                        .is_none_or(|(number, (first, last))| (first..=last).contains(&number))
                };
                for entry in changes.blobs.iter().filter(may_have) {
                    let bytes = match &source {
                        Source::Retained => match Shelf::Retained.blob(&mut *self.db, &header, &entry.parts) {
                            Err(error) if error.is::<Absent>() => continue,
                            bytes => bytes?,
                        },
                        Source::File(path) => SessionFile::open(path, &self.identity.keys)?
                            .blob(&entry.parts)
                            .with_context(|| path.display().to_string())?,
                    };
                    let is_wanted = |change: &&Change| key.is_none_or(|typed| is_meant(&change.key, typed));
                    blob::decode(&changes.layout, &places, &bytes)?
                        .iter()
                        .filter(is_wanted)
                        .try_for_each(|change| found(&header, &changes.layout, change))?;
                }
            }
        }
        Ok(unread)
    }
}
