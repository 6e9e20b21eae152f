//! Finds what a program has changed: the records' keys and hashes are sorted, and merged with those of the last scan.

use std::cmp::Ordering;
use std::collections::HashSet;

use anyhow::{Result, ensure};
use hubcap_dbf as dbf;
use hubcap_model::{Key, Value};
use hubcap_session::{Fold, Sorter};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::SQL;
use super::source::{Source, key_at, place_of};
use crate::{Database, Row, Verb, Write};

/// Flaws of one kind beyond these are only counted.
const EXAMPLES: usize = 3;
const INSERTED_AT_ONCE: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Sighting {
    number: u32,
    hash: i64,
    /// Another record with the same key.
    twin: Option<u32>,
    /// It ends in zeros, and so does the file.
    may_be_torn: bool,
}

impl Sighting {
    fn row(&self, source: &Source) -> Result<Row> {
        ensure!(!self.may_be_torn, "it may be half written, since the file lacks its end mark; PACK the table");
        source.row(&source.file.record(self.number)?)
    }
}

impl Fold for Sighting {
    fn extend(&mut self, later: Self) {
        self.twin.get_or_insert(later.number);
    }
}

/// What keeps records from being sent. Each stays in the network as it last was.
#[derive(Default)]
pub struct Flaws {
    twins: Examples,
    unreadable: Examples,
    /// The file may lack records that have not been deleted.
    is_incomplete: bool,
    spared: usize,
    /// The numbers of the records whose keys are blank.
    keyless: HashSet<Value>,
}

#[derive(Default)]
struct Examples(Vec<String>, usize);

impl Examples {
    fn add(&mut self, example: String) {
        self.0.extend((self.1 < EXAMPLES).then_some(example));
        self.1 += 1;
    }
}

impl Flaws {
    pub fn describe(&self) -> Vec<String> {
        let line = |Examples(shown, count): &Examples, what: &str| {
            (*count > 0).then(|| {
                format!("{count} {what} ({}{})", shown.join("; "), if *count > EXAMPLES { "; ..." } else { "" })
            })
        };
        let spared = (self.spared > 0).then(|| {
            let doubt = if self.is_incomplete {
                "the file is damaged or half written; repair it"
            } else {
                "a record in their place has no key"
            };
            format!("{} record(s) are gone, but are not taken for deleted while {doubt}", self.spared)
        });
        [
            line(&self.twins, "duplicate key(s), whose records are not sent until each has a key of its own"),
            line(&self.unreadable, "record(s) cannot be read, and are not sent until they are mended"),
            spared,
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    fn note_twin(&mut self, place: &Value, Sighting { number, twin, .. }: &Sighting) -> Result<bool> {
        let Some(twin) = twin else { return Ok(false) };
        self.twins.add(format!("{} in records {number} and {twin}", key_at(place)?));
        Ok(true)
    }
}

/// The live records, by place.
fn sight(source: &Source, flaws: &mut Flaws) -> Result<impl Iterator<Item = Result<(Key, Sighting)>> + use<>> {
    let mut sorter = Sorter::default();
    flaws.is_incomplete = source.file.has_uncounted_records()?;
    // A copy may set the file's size first, and fill it in later. Zeros that run on past a record may have begun inside it.
    let mut ending_in_zero = None;
    source.file.for_each(|number, record| {
        let is_damaged = record.iter().all(|byte| *byte == 0) || !dbf::Table::has_mark(record);
        ending_in_zero
            .take()
            .filter(|_| !is_damaged)
            .map_or(Ok(()), |(place, sighting)| sorter.push(place, sighting))?;
        let why = match source.key(record) {
            _ if dbf::Table::is_deleted(record) => return Ok(()),
            _ if is_damaged => "it is damaged".to_owned(),
            Err(error) => format!("{error:#}"),
            Ok(key) if key.has_null() => {
                flaws.keyless.insert(number.into());
                flaws.unreadable.add(format!("record {number}: its key is blank"));
                return Ok(());
            }
            Ok(key) => {
                let (place, sighting) = (
                    Key::from_iter([place_of(&key)]),
                    Sighting { number, hash: source.hash(record), twin: None, may_be_torn: false },
                );
                if !record.ends_with(&[0]) {
                    return sorter.push(place, sighting);
                }
                ending_in_zero = Some((place, sighting));
                return Ok(());
            }
        };
        flaws.is_incomplete = true;
        flaws.unreadable.add(format!("record {number}: {why}"));
        Ok(())
    })?;
    if let Some((place, sighting)) = ending_in_zero {
        let may_be_torn = source.file.tail()? == [0];
        flaws.is_incomplete |= may_be_torn;
        sorter.push(place, Sighting { may_be_torn, ..sighting })?;
    }
    Ok(sorter.finish())
}

/// Reads every record, and changes nothing.
pub fn inspect(source: &Source) -> Result<Flaws> {
    let mut flaws = Flaws::default();
    for sighted in sight(source, &mut flaws)? {
        let (place, sighting) = sighted?;
        if !flaws.note_twin(&place[0], &sighting)?
            && let Err(error) = sighting.row(source)
        {
            flaws.unreadable.add(format!("record {}: {error:#}", sighting.number));
        }
    }
    Ok(flaws)
}

struct Scan<'a> {
    mirror: &'a mut dyn Database,
    source: &'a Source,
    flaws: Flaws,
    /// The rest of a page of `rpl_records`, backwards, and the page's last place until there is no more.
    known: Vec<Row>,
    cursor: Option<Value>,
    /// The columns outside the key, and the rows that wait to be inserted: their keys and those.
    others: Vec<usize>,
    inserts: Vec<Value>,
    inserted_bytes: usize,
}

/// Within a transaction.
pub fn run(mirror: &mut dyn Database, source: &Source) -> Result<Flaws> {
    let mut flaws = Flaws::default();
    let sightings = sight(source, &mut flaws)?;
    let mut scan = Scan {
        mirror,
        source,
        flaws,
        known: Vec::new(),
        cursor: Some(Value::Real(f64::NEG_INFINITY)),
        others: (0..source.fields.len()).filter(|column| !source.table.primary_key.contains(column)).collect(),
        inserts: Vec::new(),
        inserted_bytes: 0,
    };
    for sighted in sightings {
        let (place, sighting) = sighted?;
        let known = scan.advance(Some(&place))?;
        scan.follow(&place[0], &sighting, known)?;
    }
    scan.advance(None)?;
    scan.insert().map(|()| scan.flaws)
}

impl Scan<'_> {
    /// Returns what is known of `place`. The places before it have no record any more.
    fn advance(&mut self, place: Option<&Key>) -> Result<Option<Row>> {
        loop {
            if self.known.is_empty()
                && let Some(after) = self.cursor.take()
            {
                self.known = self.mirror.query(SQL.get("records_after"), &[self.source.id.clone(), after])?;
                self.known.reverse();
                self.cursor = self.known.first().map(|row| row[0].clone());
            }
            let order = |row: &Row| place.map_or(Ordering::Less, |place| Key::from_iter([row[0].clone()]).cmp(place));
            match self.known.last().map(order) {
                None | Some(Ordering::Greater) => return Ok(None),
                Some(Ordering::Equal) => return Ok(self.known.pop()),
                Some(Ordering::Less) => self.known.pop().map_or(Ok(()), |gone| self.delete(&gone[0], &gone[1]))?,
            }
        }
    }

    fn keep(&mut self, place: &Value, number: u32, hash: Option<i64>) -> Result<()> {
        self.mirror
            .query(SQL.get("keep_record"), &[self.source.id.clone(), place.clone(), number.into(), hash.into()])
            .map(|_| ())
    }

    fn write(&mut self, verb: Verb, columns: &[usize], values: &[&Value]) -> Result<()> {
        let table = &self.source.table;
        self.mirror
            .write(&[Write { table, verb, key: &table.primary_key, columns, values, is_cycle: false }])
            .map(|_| ())
    }

    fn delete(&mut self, place: &Value, number: &Value) -> Result<()> {
        if self.flaws.is_incomplete || self.flaws.keyless.contains(number) {
            self.flaws.spared += 1;
            return self.keep(place, number.as_int().unwrap_or(0).try_into()?, None);
        }
        self.write(Verb::Delete, &[], &key_at(place)?.iter().collect_vec())?;
        self.mirror.query(SQL.get("forget_record"), &[self.source.id.clone(), place.clone()]).map(|_| ())
    }

    fn insert(&mut self) -> Result<()> {
        let (values, columns) = (std::mem::take(&mut self.inserts), self.others.clone());
        self.inserted_bytes = 0;
        self.write(Verb::Insert, &columns, &values.iter().collect_vec())
    }

    fn follow(&mut self, place: &Value, sighting: &Sighting, known: Option<Row>) -> Result<()> {
        let (source, &Sighting { number, hash, .. }) = (self.source, sighting);
        if self.flaws.note_twin(place, sighting)? {
            return self.keep(place, number, None);
        } else if let Some(known) = known.as_ref().filter(|known| known[2] == Value::Int(hash)) {
            return if known[1] == number.into() { Ok(()) } else { self.keep(place, number, Some(hash)) };
        }
        let mut row = match sighting.row(source) {
            Ok(row) => row,
            Err(error) => {
                self.flaws.unreadable.add(format!("record {number}: {error:#}"));
                return self.keep(place, number, None);
            }
        };
        let key = key_at(place)?;
        if let Some(old) = known.map(|_| source.mirrored_row(self.mirror, &key)).transpose()?.flatten() {
            let changed =
                self.others.iter().copied().filter(|at| !source.already_holds(*at, &row[*at], &old[*at])).collect_vec();
            if !changed.is_empty() {
                self.write(
                    Verb::Update,
                    &changed,
                    &key.iter().chain(changed.iter().map(|at| &row[*at])).collect_vec(),
                )?;
            }
        } else {
            self.inserted_bytes += row.iter().map(|value| value.size() + size_of::<Value>()).sum::<usize>();
            self.inserts
                .extend(source.table.primary_key.iter().chain(&self.others).map(|at| std::mem::take(&mut row[*at])));
            if self.inserted_bytes > INSERTED_AT_ONCE {
                self.insert()?;
            }
        }
        self.keep(place, number, Some(hash))
    }
}
