//! A folder of tables, whose file names may be in any letter case.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use xxhash_rust::xxh3::Xxh3;

use crate::container::{self, Description};
use crate::{Access, CodePage, Patience, Table};

pub struct Folder<'a> {
    path: &'a Path,
    /// By name in lower case.
    files: BTreeMap<String, Vec<PathBuf>>,
    /// Goes before each header's own.
    pub(crate) page: Option<CodePage>,
    pub(crate) patience: &'a Patience,
    containers: RefCell<HashMap<PathBuf, HashMap<String, Description>>>,
}

impl<'a> Folder<'a> {
    pub fn list(path: &'a Path, page: Option<CodePage>, patience: &'a Patience) -> Result<Self> {
        let mut files = BTreeMap::<_, Vec<_>>::new();
        for entry in std::fs::read_dir(path).with_context(|| format!("cannot read the folder {}", path.display()))? {
            let entry = entry?;
            files.entry(entry.file_name().to_string_lossy().to_lowercase()).or_default().push(entry.path());
        }
        Ok(Self { path, files, page, patience, containers: RefCell::default() })
    }

    /// A table is named after its file, in lower case.
    pub fn tables(&self) -> impl Iterator<Item = &str> {
        self.files.keys().filter_map(|name| name.strip_suffix(".dbf"))
    }

    /// Changes when a table or a memo file is written, as far as the file system tells.
    pub fn stamp(&self) -> u64 {
        let mut hasher = Xxh3::new();
        let files =
            self.files.iter().filter(|(name, _)| [".dbf", ".fpt", ".dbt"].iter().any(|end| name.ends_with(end)));
        for path in files.flat_map(|(_, paths)| paths) {
            (path, path.metadata().ok().map(|file| (file.len(), file.modified().ok()))).hash(&mut hasher);
        }
        hasher.digest()
    }

    pub(crate) fn find(&self, stem: &str, extension: &str) -> Result<Option<&Path>> {
        match self.files.get(&format!("{stem}.{extension}").to_lowercase()).map(Vec::as_slice) {
            Some([path]) => Ok(Some(path)),
            Some(paths) => bail!(
                "{} differ only in letter case; move one away",
                paths.iter().map(|path| path.display()).join(" and ")
            ),
            None => Ok(None),
        }
    }

    pub fn open(&self, name: &str, access: Access) -> Result<Table> {
        let mut table = self.patience.retry(|| Table::open(self, name, "dbf", access))?;
        if let Some(description) = table.backlink().map(|link| self.describe(name, link)).transpose()?.flatten() {
            table.take_description(description)?;
        }
        Ok(table)
    }

    /// `None` if the container is not to be found, as when a table has been copied out of its database.
    fn describe(&self, table: &str, backlink: &str) -> Result<Option<Description>> {
        let mut steps = backlink.split(['\\', '/']).collect_vec();
        let name = steps.pop().unwrap_or_default();
        let (stem, extension) = name.rsplit_once('.').unwrap_or((name, "dbc"));
        let step_into = |path: PathBuf, step: &&str| match *step {
            "." | ".." => Some(path.join(step)),
            _ => Folder::list(&path, None, self.patience).ok()?.files.remove(&step.to_lowercase())?.pop(),
        };
        let home = steps.iter().try_fold(self.path.to_owned(), step_into).unwrap_or(self.path.to_owned());
        let mut containers = self.containers.borrow_mut();
        let tables = match containers.entry(home.join(name)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let folder = Folder::list(&home, self.page, self.patience)?;
                if folder.find(stem, extension)?.is_none() {
                    return Ok(None);
                }
                let objects = self.patience.retry(|| Table::open(&folder, stem, extension, Access::Look))?;
                new.insert(container::read(&objects).with_context(|| name.to_owned())?)
            }
        };
        let description = tables.get(table).cloned();
        description
            .with_context(|| format!("its container {name} does not list it; FREE the table, or add it again"))
            .map(Some)
    }
}
