//! Makes the writes to the files part of the mirror's transaction. docs/format.md has the layout.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hubcap_dbf::{Folder, Table};
use hubcap_model::{Key, Value};
use hubcap_session::codec;
use serde::{Deserialize, Serialize};

use super::hold::Hold;
use super::rollback::Rollback;

const MAGIC: &[u8; 5] = b"HCJL\x01";

/// The byte after the magic.
#[derive(Clone, Copy)]
enum Stage {
    /// No record has been written.
    Open = 0,
    Sealed = 1,
    /// Every record has, but perhaps no index.
    Written = 2,
}

/// The table of the changes that follow it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Subject {
    pub table: String,
    /// By field. The rest are indexes into this.
    pub names: Vec<String>,
    pub key: Vec<usize>,
    pub counters: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct Change {
    pub number: u32,
    pub record: Vec<u8>,
    /// `None` for a record that is appended.
    pub was_deleted: Option<bool>,
    pub key: Key,
    /// Each field that changes, with its values before and after.
    pub cells: Vec<(usize, Value, Value)>,
}

impl Change {
    pub fn new(file: &Table, subject: &Subject, number: u32, before: Option<&[u8]>, record: Vec<u8>) -> Result<Self> {
        // A deleted record that is taken over is as new as an appended one, and may have anything in it.
        let live = before.filter(|before| !Table::is_deleted(before));
        let is_changed =
            |at: &usize| live.is_none_or(|live| file.fields()[*at].cell(live) != file.fields()[*at].cell(&record));
        let cell =
            |at| Ok((at, before.and_then(|before| file.value(before, at).ok()).into(), file.value(&record, at)?));
        let cells = (0..file.fields().len()).filter(is_changed).map(cell).collect::<Result<_>>()?;
        let key = subject.key.iter().map(|at| file.value(&record, *at)).collect::<Result<_>>()?;
        Ok(Self { number, was_deleted: before.map(Table::is_deleted), key, cells, record })
    }
}

pub struct Journal(BufWriter<File>);

struct Reader {
    source: BufReader<File>,
    stage: u8,
    id: u64,
}

impl Reader {
    fn new(mut file: File) -> Result<Option<Self>> {
        let mut start = Vec::new();
        file.rewind()?;
        (&file).take(6).read_to_end(&mut start)?;
        let [magic @ .., stage @ 1..=255] = &start[..] else { return Ok(None) };
        ensure!(magic == MAGIC, "it is not a journal of this version of hubcap");
        let mut source = BufReader::new(file);
        Ok(Some(Self { id: codec::read_from(&mut source)?, stage: *stage, source }))
    }

    fn next(&mut self) -> Result<Option<(Option<Subject>, Change)>> {
        if self.source.fill_buf()?.is_empty() { Ok(None) } else { codec::read_from(&mut self.source).map(Some) }
    }
}

impl Journal {
    pub fn create(path: &Path, id: u64) -> Result<Self> {
        let mut out = BufWriter::new(super::create_private(path)?);
        out.write_all(&[&MAGIC[..], &[Stage::Open as u8]].concat())?;
        codec::write_to(&id, &mut out).map(|()| Self(out))
    }

    pub fn push(&mut self, subject: Option<Subject>, change: Change) -> Result<()> {
        codec::write_to(&(subject, change), &mut self.0)
    }

    pub fn carry_out(self, path: &Path, holds: &mut BTreeMap<String, &mut Hold>) -> Result<()> {
        let mut file = self.0.into_inner()?;
        let mut advance = |stage: Stage| {
            file.seek(std::io::SeekFrom::Start(MAGIC.len() as u64))?;
            file.write_all(&[stage as u8])?;
            file.sync_data()
        };
        advance(Stage::Open)?;
        advance(Stage::Sealed)?;
        if let Some(folder) = path.parent().filter(|_| cfg!(unix)) {
            File::open(folder)?.sync_all()?;
        }
        let mut reader = Reader::new(File::open(path)?)?.context("the journal is empty")?;
        let mut changed = Vec::<(String, HashSet<u32>)>::new();
        while let Some((subject, change)) = reader.next()? {
            changed.extend(subject.map(|subject| (subject.table, HashSet::new())));
            let (table, numbers) = changed.last_mut().context("the journal names no table")?;
            holds[table].source.file.write_record(change.number, &change.record)?;
            numbers.insert(change.number);
        }
        for (table, numbers) in &changed {
            let file = &mut holds.get_mut(table).context("a table is not held")?.source.file;
            file.finish(numbers.iter().copied().fold(file.count(), u32::max))?;
        }
        changed.iter().try_for_each(|(table, _)| holds[table].source.file.sync())?;
        advance(Stage::Written)?;
        for (table, numbers) in &changed {
            let Hold { source, index, .. } = holds.get_mut(table).context("a table is not held")?;
            index.as_mut().map_or(Ok(()), |index| index.refresh(&source.file, numbers))?;
        }
        Ok(())
    }
}

/// Takes back what the journal at `path` has written, unless it is the one that has `committed`, and removes it.
pub fn recover(path: &Path, folder: &Folder<'_>, committed: u64) -> Result<()> {
    if let Some(mut reader) = Reader::new(File::open(path)?)?.filter(|reader| reader.id != committed) {
        let (mut rollbacks, mut next) = (Vec::new(), reader.next()?);
        let is_written = reader.stage == Stage::Written as u8;
        while let Some((Some(subject), first)) = next {
            let mut changes = vec![first];
            next = reader.next()?;
            while let Some((_, change)) = next.take_if(|(subject, _)| subject.is_none()) {
                changes.push(change);
                next = reader.next()?;
            }
            let rollback = Rollback::plan(folder, &subject, &changes, is_written);
            rollbacks.push(rollback.with_context(|| format!("table {}", subject.table))?);
        }
        // A rollback that is itself cut short must not subtract twice.
        if is_written {
            let mut file = File::options().write(true).open(path)?;
            file.write_all(&[&MAGIC[..], &[Stage::Sealed as u8]].concat())?;
            file.sync_data()?;
        }
        rollbacks.into_iter().try_for_each(Rollback::carry_out)?;
    }
    Ok(std::fs::remove_file(path)?)
}
