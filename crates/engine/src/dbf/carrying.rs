//! Carries differences between the files and the mirror.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hubcap_capture::sql::quote;
use hubcap_capture::{Rename, Replicated};
use hubcap_dbf::{Access, CodePage, FieldType, Folder, Index, UnknownCodePage};
use hubcap_model::{Dialect, Table};
use itertools::Itertools;

use super::hold::Hold;
use super::journal::{self, Journal};
use super::source::Source;
use super::state::{Known, State};
use super::{Mirrored, SQL, beside, classify, scan, structure};
use crate::{Catalogue, Database, DbError, ErrorKind, FileSettings, Files, Remarks, Transaction};

impl Mirrored {
    /// One transaction, which also stores what `work` makes of the state.
    fn amend<T>(&mut self, work: impl FnOnce(&mut dyn Database, &Folder<'_>, &mut State) -> Result<T>) -> Result<T> {
        (&mut self.mirror as &mut dyn Database).transact(Transaction::Write, |mirror| {
            let mut state = State::read(mirror)?;
            let done = work(mirror, &state.list(&self.path, &self.patience)?, &mut state)?;
            state.save(mirror).map(|()| done)
        })
    }

    /// Needs the run lock, and no file to be held.
    pub(super) fn recover(&mut self) -> Result<()> {
        let path = beside(&self.path, "journal");
        if !path.exists() {
            return Ok(());
        }
        let state = State::read(&mut self.mirror)?;
        let recovered = journal::recover(&path, &state.list(&self.path, &self.patience)?, state.journal);
        let failure = "cannot take back the writes of a run that was cut short";
        recovered.map_err(classify).map_err(|error| match ErrorKind::of(&error) {
            ErrorKind::Busy => error.context(failure),
            _ => anyhow!(
                "{failure}: {error:#}; put the table back as it was, or delete {} to keep them as the program's own, \
                 by which a counter may count twice",
                path.display()
            ),
        })
    }

    pub(super) fn open_source(&mut self, table: &Table, access: Access) -> Result<Source> {
        let mut state = State::read(&mut self.mirror)?;
        Source::open(&state.list(&self.path, &self.patience)?, table, state.known(&table.name), access)
            .map_err(classify)
    }

    /// Fails unless hubcap may write, and the table can take the ids that it would be given.
    pub(super) fn check_counter(&mut self, table: &Table) -> Result<()> {
        let mut state = State::read(&mut self.mirror)?;
        ensure!(state.writes, "this node only sends");
        let folder = state.list(&self.path, &self.patience)?;
        check_room_for_ids(&folder, &Source::open(&folder, table, state.known(&table.name), Access::Look)?)
    }

    /// Within a transaction. Says why not, as the error for each of the table's writes.
    pub(super) fn take_hold(&mut self, table: &Table, counters: &[usize]) -> Result<()> {
        if self.held.contains_key(&table.name) {
            return Ok(());
        }
        let mut state = State::read(&mut self.mirror)?;
        let open = |state: &mut State| {
            ensure!(state.writes, "this node only sends; `hubcap install DB --write` lets it write to its files");
            let folder = state.list(&self.path, &self.patience)?;
            let source = Source::open(&folder, table, state.known(&table.name), Access::Write)?;
            ensure!(!source.file.has_uncounted_records()?, "it has records that its header does not count; repair it");
            let index = Index::open_proven(&folder, &source.file)?;
            let counters = counters.iter().map(|column| source.fields[*column]).collect();
            anyhow::Ok(Hold { source, index, counters, inserts: 0 })
        };
        let hold = open(&mut state).map_err(classify);
        if let Ok(hold) = &hold {
            catch_up(&mut self.mirror, &hold.source, state.known(&table.name))?;
            state.save(&mut self.mirror)?;
        }
        let refusal = |error: anyhow::Error| match ErrorKind::of(&error) {
            ErrorKind::Busy => (ErrorKind::Busy, format!("{error:#}")),
            _ => (ErrorKind::Refused, format!("table {} is not written: {error:#}", table.name)),
        };
        self.held.insert(table.name.clone(), hold.map_err(refusal));
        Ok(())
    }
}

/// Fails unless the table's index can take any id that its key may be given.
fn check_room_for_ids(folder: &Folder<'_>, source: &Source) -> Result<()> {
    let mut record = source.file.blank_record();
    for (_, field) in source.table.columns.iter().zip(&source.fields).filter(|(column, _)| column.auto_numbered) {
        source.file.set_value(&mut record, *field, &i64::from(i32::MAX).into(), true)?;
    }
    Index::open(folder, &source.file)?.map_or(Ok(()), |index| index.unique_keys(&source.file, &record).map(|_| ()))
}

/// Scans a table that is locked, unless its files are as they were.
fn catch_up(mirror: &mut dyn Database, source: &Source, known: &mut Known) -> Result<()> {
    let digest = Some(source.file.digest()?);
    if known.digest != digest {
        (known.flaws, known.digest) = (scan::run(mirror, source)?.describe(), digest);
    }
    known.failure = None;
    Ok(())
}

/// The rows that a table has when it joins are no changes, so they are not logged.
fn load(mirror: &mut dyn Database, source: &Source, known: &mut Known) -> Result<()> {
    mirror.begin_apply(&[], &Catalogue::default())?;
    mirror.run(&format!("DELETE FROM {}", quote(Dialect::Sqlite, &source.table.name)))?;
    mirror.query(SQL.get("forget_records"), std::slice::from_ref(&source.id))?;
    (known.digest, known.is_loaded) = (None, true);
    catch_up(mirror, source, known).and_then(|()| mirror.end_apply())
}

fn scan_table(mirror: &mut dyn Database, folder: &Folder<'_>, table: &Table, known: &mut Known) -> Result<()> {
    let open = |access| Source::open(folder, table, known, access);
    // Most tables have not changed, and finding that out takes no lock.
    let is_unchanged =
        |digest| open(Access::Look).and_then(|source| source.file.digest()).is_ok_and(|now| now == digest);
    if known.is_loaded && known.digest.is_some_and(is_unchanged) {
        known.failure = None;
        return Ok(());
    }
    match open(Access::Read).map_err(classify) {
        Ok(source) if known.is_loaded => catch_up(mirror, &source, known),
        Ok(source) => load(mirror, &source, known),
        Err(error) if known.is_loaded => {
            known.failure = Some((format!("{error:#}"), ErrorKind::of(&error) == ErrorKind::Busy));
            Ok(())
        }
        Err(error) => Err(error),
    }
}

impl Files for Mirrored {
    fn configure(&mut self, settings: &FileSettings) -> Result<()> {
        self.mirror.run(SQL.get("create"))?;
        self.amend(|_, _, state| {
            settings.encoding.iter().try_for_each(|name| CodePage::named(name).map(|_| ()))?;
            if state.encoding.is_none() && settings.encoding.is_some() {
                state.encoding.clone_from(&settings.encoding);
                state.tables.values_mut().for_each(|known| (known.digest, known.signature) = (None, 0));
            }
            state.writes |= settings.write;
            Ok(())
        })?;
        self.amend(|mirror, folder, state| {
            structure::take_keys(mirror, folder, state, &settings.keys)?;
            structure::follow(mirror, folder, state, &[], true).map(|_| ())
        })
    }

    fn has_field(&mut self, table: &str, field: &str) -> Result<bool> {
        let file = State::read(&mut self.mirror)?.list(&self.path, &self.patience)?.open(table, Access::Look);
        Ok(file.map_err(classify)?.field_named(field).is_some())
    }

    fn follow_structure(&mut self, renames: &[(String, Rename)]) -> Result<bool> {
        self.amend(|mirror, folder, state| structure::follow(mirror, folder, state, renames, false))
    }

    fn writes(&mut self) -> Result<bool> {
        Ok(State::read(&mut self.mirror)?.writes)
    }

    fn notes(&mut self, table: &Table, thorough: bool) -> Result<Vec<String>> {
        let (state, name) = (State::read(&mut self.mirror)?, &table.name);
        let source = match self.open_source(table, Access::Look) {
            Ok(source) => source,
            Err(error) => return Ok(vec![format!("table {name} cannot be read now: {error:#}")]),
        };
        let general = source.file.fields().iter().filter(|field| field.field_type == FieldType::General);
        let mut notes = general
            .map(|field| format!("{name}.{} is a General or other binary field, and is left out", field.name()))
            .collect_vec();
        if thorough {
            let flaws =
                scan::inspect(&source).map_or_else(|error| vec![format!("{error:#}")], |flaws| flaws.describe());
            notes.extend(flaws.iter().map(|flaw| format!("table {name}: {flaw}")));
        }
        if thorough || state.writes {
            let folder = state.list(&self.path, &self.patience)?;
            if table.columns.iter().any(|column| column.auto_numbered)
                && let Err(why) = check_room_for_ids(&folder, &source)
            {
                notes
                    .push(format!("table {name} keeps its numbering, and rows that get the same id are held: {why:#}"));
            }
            let code = source.file.description.iter().flat_map(|description| &description.code).join("; ");
            match Index::open_proven(&folder, &source.file) {
                Err(why) => notes.push(format!("table {name} only sends, and changes for it are held: {why:#}")),
                Ok(_) => notes.extend((!code.is_empty()).then(|| format!("hubcap's writes to {name} bypass {code}"))),
            }
        }
        Ok(notes)
    }

    fn obstacle(&mut self, table: &Table) -> Result<Option<String>> {
        let read = self.open_source(table, Access::Look).and_then(|source| {
            if !matches!(source.file.page(), CodePage::Unknown) {
                return Ok(());
            }
            source.file.for_each(|_, record| match source.row(record) {
                Err(error) if error.is::<UnknownCodePage>() && !hubcap_dbf::Table::is_deleted(record) => {
                    bail!(UnknownCodePage)
                }
                _ => Ok(()),
            })
        });
        Ok(read.err().map(|error| format!("{error:#}")))
    }

    fn scan(&mut self, tables: &[Replicated]) -> Result<()> {
        let names = Some(tables.iter().map(|table| table.table.name.clone()).collect());
        if self.scanned == names {
            return Ok(());
        }
        self.amend(|_, _, state| {
            for (name, known) in &mut state.tables {
                known.is_replicated = tables.iter().any(|table| table.name() == name);
                known.is_loaded &= known.is_replicated;
            }
            Ok(())
        })?;
        self.amend(|mirror, folder, state| {
            tables.iter().try_for_each(|Replicated { table, .. }| {
                scan_table(mirror, folder, table, state.known(&table.name))
                    .with_context(|| format!("table {}", table.name))
            })
        })?;
        self.scanned = names;
        Ok(())
    }

    fn hold(&mut self, tables: &[&Replicated]) -> Result<()> {
        tables.iter().try_for_each(|table| {
            let counters = table.fields.iter().zip(&table.counters).filter(|(_, is_counter)| **is_counter);
            self.take_hold(&table.table, &counters.map(|(column, _)| *column).collect_vec())
        })
    }

    fn flush(&mut self) -> Result<()> {
        if self.held.is_empty() || self.mirror.query(SQL.get("any_dirty"), &[])?.is_empty() {
            return Ok(());
        }
        ensure!(!self.has_journal, DbError::new(ErrorKind::Other, "a transaction writes the files only once"));
        let mut holds: BTreeMap<_, _> =
            self.held.iter_mut().filter_map(|(name, hold)| Some((name.clone(), hold.as_mut().ok()?))).collect();
        let (path, mut state) = (beside(&self.path, "journal"), State::read(&mut self.mirror)?);
        state.journal = rand::random();
        let mut journal = Journal::create(&path, state.journal)?;
        self.has_journal = true;
        holds.values().try_for_each(|hold| hold.prepare(&mut self.mirror, &mut journal))?;
        journal.carry_out(&path, &mut holds)?;
        for (name, hold) in holds {
            // Nobody else has written meanwhile, so the next run need not scan for hubcap's own changes.
            state.known(&name).digest = Some(hold.source.file.digest()?);
        }
        state.save(&mut self.mirror)?;
        self.mirror.run(SQL.get("clear_dirty"))
    }

    fn remarks(&mut self) -> Result<Remarks> {
        let mut remarks = Remarks::default();
        for (name, known) in State::read(&mut self.mirror)?.tables.into_iter().filter(|(_, known)| known.is_replicated)
        {
            remarks.problems.extend(known.flaws.iter().map(|flaw| format!("table {name}: {flaw}")));
            match known.failure {
                Some((why, true)) => remarks.waiting.push(format!("table {name} is left to a later run: {why}")),
                Some((why, false)) => remarks
                    .problems
                    .push(format!("table {name} is not read, and stays in the network as it was: {why}")),
                None => {}
            }
        }
        Ok(remarks)
    }

    fn stamp(&mut self) -> Result<u64> {
        Ok(Folder::list(&self.path, None, &self.patience)?.stamp())
    }
}
