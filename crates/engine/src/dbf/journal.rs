//! Makes the writes to the files part of the mirror's transaction. docs/format.md has the layout.
//!
//! A crash frees the locks, so the program may have edited, packed or altered a table before its journal is rolled back. The
//! rollback therefore finds records by key and fields by name, and takes back only the fields that still have what hubcap wrote.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hubcap_dbf::{Access, Folder, Index, Table};
use hubcap_model::{Key, Value, counter};
use hubcap_session::codec;
use serde::{Deserialize, Serialize};

use super::hold::Hold;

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
    number: u32,
    record: Vec<u8>,
    /// `None` for a record that is appended.
    was_deleted: Option<bool>,
    key: Key,
    /// Each field that changes, with its values before and after.
    cells: Vec<(usize, Value, Value)>,
}

impl Change {
    pub fn new(file: &Table, subject: &Subject, number: u32, before: Option<&[u8]>, record: Vec<u8>) -> Result<Self> {
        let is_changed = |at: &usize| {
            before.is_none_or(|before| file.fields()[*at].cell(before) != file.fields()[*at].cell(&record))
        };
        // A deleted record that is taken over may have anything in it.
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
        let mut next = reader.next()?;
        while let Some((Some(subject), first)) = next {
            let mut changes = vec![first];
            next = reader.next()?;
            while let Some((_, change)) = next.take_if(|(subject, _)| subject.is_none()) {
                changes.push(change);
                next = reader.next()?;
            }
            let is_written = reader.stage == Stage::Written as u8;
            roll_back(folder, &subject, &changes, is_written, path)
                .with_context(|| format!("table {}", subject.table))?;
        }
    }
    Ok(std::fs::remove_file(path)?)
}

fn roll_back(
    folder: &Folder<'_>,
    subject: &Subject,
    changes: &[Change],
    is_written: bool,
    journal: &Path,
) -> Result<()> {
    let mut table = folder.open(&subject.table, Access::Write)?;
    let fields: Vec<_> = subject.names.iter().map(|name| table.field_named(name)).collect();
    let mut index = Index::open(folder, &table)?;
    // A rollback that is itself cut short must not subtract twice.
    if is_written {
        let mut file = File::options().write(true).open(journal)?;
        file.write_all(&[&MAGIC[..], &[Stage::Sealed as u8]].concat())?;
        file.sync_data()?;
    }
    let key =
        |record: &[u8]| subject.key.iter().map(|at| table.value(record, fields[*at]?).ok()).collect::<Option<Key>>();
    let (mut found, mut astray) = (Vec::new(), HashMap::new());
    for change in changes {
        let record = (change.number <= table.count()).then(|| table.record(change.number)).transpose()?;
        if record.and_then(|record| key(&record)).as_ref() == Some(&change.key) {
            found.push((change.number, change));
        } else {
            astray.insert(&change.key, change);
        }
    }
    if !astray.is_empty() {
        let taken: HashSet<_> = found.iter().map(|(number, _)| *number).collect();
        table.for_each(|number, record| {
            let is_free = !Table::is_deleted(record) && !taken.contains(&number);
            // Only a PACK moves a record, and only towards the start. One that is further on is the program's own.
            let is_it = |change: &&Change| is_free && number < change.number && !Table::is_deleted(&change.record);
            found.extend(
                key(record).and_then(|key| astray.get(&key).copied()).filter(is_it).map(|change| (number, change)),
            );
            Ok(())
        })?;
    }
    for (number, change) in &found {
        let counters = if is_written { &subject.counters[..] } else { &[] };
        let record = undone(&table, &fields, counters, change, table.record(*number)?);
        table.sync_memos()?;
        table.write_record(*number, &record)?;
    }
    let appended: HashSet<_> =
        found.iter().filter(|(_, change)| change.was_deleted.is_none()).map(|(number, _)| *number).collect();
    let mut count = table.count();
    while appended.contains(&count) && Table::is_deleted(&table.record(count)?) {
        count -= 1;
    }
    table.finish(count)?;
    table.sync()?;
    let numbers = changes.iter().map(|change| change.number).chain(found.iter().map(|(number, _)| *number)).collect();
    index.as_mut().map_or(Ok(()), |index| index.refresh(&table, &numbers))
}

/// `record` less `change`. An appended record that the program has edited stays, as the program's own.
fn undone(
    table: &Table,
    fields: &[Option<usize>],
    counters: &[usize],
    change: &Change,
    mut record: Vec<u8>,
) -> Vec<u8> {
    let mut is_untouched = true;
    for (at, before, after) in &change.cells {
        let Some((field, Ok(now))) = fields[*at].map(|field| (field, table.value(&record, field))) else { continue };
        let is_ours = table.fields()[field].already_holds(&now, after, table.page());
        is_untouched &= is_ours;
        if change.was_deleted.is_some() && (is_ours || counters.contains(at)) {
            let value =
                if is_ours { before.clone() } else { counter::subtract(&now, &counter::subtract(after, before)) };
            // What no longer fits stays as it is.
            let _ = table.set_value(&mut record, field, &value, false);
        }
    }
    if Table::is_deleted(&record) == Table::is_deleted(&change.record) {
        Table::set_deleted(&mut record, change.was_deleted.unwrap_or(is_untouched));
    }
    record
}
