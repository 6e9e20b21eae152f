//! Gives the decoders bytes whose compression and checksums are right, as a hostile node could.

#![no_main]

use hubcap_session::codec::{self, Hash};
use hubcap_session::{Field, Header, Keys, Layout, Note, Receipts, blob};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((decoder, plain)) = input.split_first() else { return };
    let frames = || codec::compress([plain]).unwrap();
    match decoder % 5 {
        0 => {
            let mut bytes = [&[1, 0, 0][..], &frames()].concat();
            bytes.extend(Hash::of(&bytes).0);
            if let Ok(header) = Header::decode(&bytes) {
                let _ = (header.rows(), header.bytes(), header.seen.count(), header.encode());
            }
        }
        1 => {
            let fields = ["a", "n"].map(|name| Field { name: name.into(), counter: name == "n" }).into();
            let layout = Layout { table: "t".into(), key: vec!["k".into()], fields };
            for change in blob::decode(&layout, &[Some(1), Some(0)], &frames()).unwrap_or_default() {
                let _ = (change.weight(), change.latest_time(), change.key.to_string());
            }
        }
        2 => codec::unpack::<Vec<Note>>(&frames()).iter().flatten().for_each(|(Note::Found(note) | Note::Settled(note))| _ = note.id()),
        3 => _ = Receipts::decode(plain),
        _ => _ = (codec::decompress_within(plain, 1 << 24), Keys::default().open(plain.to_vec())),
    }
});
