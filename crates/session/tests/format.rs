//! The bytes of a session: any changes survive them, a golden file pins them, and no damage to them panics.

use std::path::Path;

use hubcap_model::{Column, Dialect, Key, Kind, Origin, SessionId, Table, Value};
use hubcap_session::archive::{self, SessionFile};
use hubcap_session::codec::{self, Hash};
use hubcap_session::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const PLACES: [Option<usize>; 3] = [Some(0), Some(1), Some(2)];

fn layout() -> Layout {
    let fields = ["a", "b", "n"].map(|name| Field { name: name.into(), counter: name == "n" }).into();
    Layout { table: "t".into(), key: vec!["k".into()], fields }
}

fn encode(changes: &[Change]) -> Vec<u8> {
    let mut writer = blob::Writer::new(&layout());
    changes.iter().for_each(|change| writer.push(change));
    writer.finish().unwrap()
}

fn random_value(rng: &mut StdRng) -> Value {
    let digits = |rng: &mut StdRng, form: &str| -> String {
        form.chars()
            .map(|mark| {
                mark.to_digit(10).map_or(mark, |most| char::from_digit(rng.random_range(0..=most), 10).unwrap())
            })
            .collect()
    };
    match rng.random_range(0..9) {
        0 => Value::Null,
        1 => Value::Int(rng.random()),
        2 => Value::Int(rng.random_range(-5..5)),
        3 => Value::Real(f64::from_bits(rng.random())),
        4 => Value::Real(f64::from(rng.random_range(-500..500)) / [100.0, -100.0][rng.random_range(0..2)]),
        5 => Value::Decimal({
            let form = ["-99.90", "9", "0.09", "-0.1", "99999999999999999999.99"][rng.random_range(0..5)];
            digits(rng, form).into()
        }),
        6 => digits(rng, "9999-29-49 39:69:69").into(),
        7 => Value::Text((0..rng.random_range(0..30)).map(|_| rng.random()).collect()),
        _ => Value::Blob((0..rng.random_range(0..3000)).map(|_| rng.random()).collect()),
    }
}

fn random_changes(rng: &mut StdRng) -> Vec<Change> {
    let mut keys: Vec<Key> = (0..rng.random_range(1..60)).map(|_| Key::from_iter([random_value(rng)])).collect();
    keys.sort();
    keys.dedup();
    let change = |key: Key| {
        let mut change = Change::new(key.clone(), Op::ALL[rng.random_range(0..5)], rng.random());
        (change.dangling, change.repairs) = rng.random();
        change.old_key = rng.random_bool(0.1).then(|| Box::new(key));
        change.birth =
            rng.random_bool(0.1).then(|| Box::new(SessionId { origin: Origin(rng.random()), number: rng.random() }));
        for field in 0..3 {
            let time = if rng.random() { change.time } else { rng.random() };
            let difference = rng.random_bool(0.2).then(|| Box::new(random_value(rng)));
            let cell = Cell { field, time, value: random_value(rng), difference };
            change.cells.extend(rng.random_bool(0.6).then_some(cell));
        }
        change
    };
    keys.into_iter().map(change).collect()
}

#[test]
fn any_changes_survive_a_blob() {
    for seed in 0..300 {
        let changes = random_changes(&mut StdRng::seed_from_u64(seed));
        let bytes = encode(&changes);
        assert_eq!(blob::decode(&layout(), &PLACES, &bytes).unwrap(), changes, "seed {seed}");
    }
}

#[test]
fn a_cut_blob_is_refused_and_a_garbled_one_never_panics() {
    for seed in 0..300 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut plain = codec::decompress(&encode(&random_changes(&mut rng))).unwrap();
        let decode = |plain: &[u8]| blob::decode(&layout(), &PLACES, &codec::compress([plain]).unwrap());
        let at = rng.random_range(0..plain.len());
        assert!(decode(&plain[..at]).is_err(), "seed {seed}");
        plain[at % 400] = rng.random();
        let _ = decode(&plain);
    }
}

/// Run with `HUBCAP_BLESS=1` to write the file anew, which only a new format version may need.
#[test]
fn the_golden_file_reads_as_it_always_has() {
    let values =
        [Value::Null, Value::Int(-7), Value::Real(0.1 + 0.2), Value::Real(9.95), Value::Decimal("12.50".into())];
    let values = values.into_iter().chain(["чай".into(), "2026-01-31 13:05:00".into(), vec![0, 255].into()]);
    let other = SessionId { origin: Origin(9), number: 4 };
    let mut changes: Vec<_> = values
        .zip(0..)
        .zip(Op::ALL.into_iter().cycle())
        .map(|((value, key), op)| {
            let count =
                Cell { field: 2, time: 1005, value: Value::Int(3), difference: Some(Box::new(Value::Int(key))) };
            Change {
                cells: vec![Cell { field: 0, time: 1000, value, difference: None }, count],
                ..Change::new(key.into(), op, 1000)
            }
        })
        .collect();
    (changes[0].old_key, changes[1].birth, changes[2].dangling) =
        (Some(Box::new(99.into())), Some(Box::new(other)), true);
    let loss = Loss::Value { field: "a".into(), lost: "x".into(), kept: Value::Null };
    let notes = [Note::Settled(Conflict { table: "t".into(), key: 1.into(), loss, loser: other, winner: Origin(5) })];
    let column = Column { name: "k".into(), kind: Kind::BIGINT, native: "bigint".into(), ..Column::default() };
    let table = Table { name: "t".into(), columns: vec![column], primary_key: vec![0], ..Table::default() };
    let definition = Definition {
        dialect: Dialect::Postgres,
        table,
        all_fields: true,
        natural_keys: false,
        document: None,
        generator: None,
        renamed: vec![("a".into(), "alpha".into())],
        occasion: Occasion::Published,
    };
    let blobs = vec![BlobEntry {
        rows: changes.len(),
        rekeys: 1,
        births: 1,
        weight: 1800,
        first: 0.into(),
        last: 7.into(),
        parts: 1..2,
    }];
    let parts = [encode(&changes), codec::pack(&notes.as_slice()).unwrap()];
    let header = Header {
        network: 77,
        id: SessionId { origin: Origin(5), number: 1 },
        node: "shop".into(),
        kind: SessionKind::Snapshot,
        predecessor: Hash::default(),
        seen: [other].into_iter().collect(),
        packed_at: 2000,
        highest_stamp: 1005,
        takes_blocks: true,
        tables: vec![TableChanges { layout: layout(), definition: Some(definition), blobs }],
        notes: 2..3,
        receipts: vec![1, 2, 7, 0, 0, 0],
        receipt_parts: 0..0,
        secret: None,
        parts: parts.iter().map(|part| Part { bytes: part.len(), hash: Hash::of(part) }).collect(),
    };
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version-1.hubcap");
    if std::env::var_os("HUBCAP_BLESS").is_some() {
        let mut bytes = Vec::new();
        archive::write_header(&mut bytes, &header.encode().unwrap()).unwrap();
        std::fs::write(&path, [bytes, parts.concat()].concat()).unwrap();
    }

    let mut file = SessionFile::open(&path, &Keys::default()).unwrap();
    // Another zstd may compress to other bytes, so the parts' sizes and hashes are the file's own.
    assert_eq!(file.header, Header { parts: file.header.parts.clone(), ..header });
    assert_eq!(blob::decode(&layout(), &PLACES, &file.read(1..2).unwrap()).unwrap(), changes);
    assert_eq!(codec::unpack::<Vec<Note>>(&file.read(2..3).unwrap()).unwrap(), notes);
}

#[test]
fn input_past_a_limit_is_refused_before_it_is_unpacked() {
    let megabyte = codec::compress([&vec![0; 1 << 20][..]]).unwrap();
    let refusal = |frames: &[u8]| blob::decode(&layout(), &PLACES, frames).unwrap_err().to_string();
    assert!(refusal(&megabyte.repeat(100_000)).contains("larger than the limit"));
    let mut undeclared = codec::compressing(Vec::new()).unwrap();
    std::io::Write::write_all(&mut undeclared, &vec![0; 1 << 20]).unwrap();
    assert!(refusal(&undeclared.finish().unwrap()).contains("does not decompress"));

    let id = SessionId { origin: Origin(1), number: 1 };
    let wide = Layout { fields: vec![layout().fields[0].clone(); MAX_COLUMNS], ..layout() };
    let headers = [
        Header {
            id,
            tables: vec![TableChanges { layout: wide, definition: None, blobs: Vec::new() }],
            ..Header::default()
        },
        Header {
            id,
            seen: (2..).take(MAX_NODES + 1).map(|origin| SessionId { origin: Origin(origin), number: 1 }).collect(),
            ..Header::default()
        },
        Header { id, receipts: vec![0; MAX_HEADER_BYTES], ..Header::default() },
    ];
    for header in headers {
        let mut bytes = [&[1, 0, 0][..], &codec::pack(&header).unwrap()].concat();
        bytes.extend(Hash::of(&bytes).0);
        assert!(format!("{:#}", Header::decode(&bytes).unwrap_err()).contains("the limit of"));
        assert!(header.encode().is_err());
    }
}
