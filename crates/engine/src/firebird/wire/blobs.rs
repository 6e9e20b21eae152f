//! Blobs, which travel apart from their rows. Many are read or written in one round trip.

use anyhow::{Context, Result};
use hubcap_model::Value;
use itertools::Itertools;

use super::link::{self, Link};
use super::message::Field;
use super::{LATEST, op};
use crate::RowSink;

const SEGMENT_BYTES: u16 = 65_000;
/// Opens a blob as binary at both ends. Otherwise stored text is converted to UTF-8, even after a cast to binary.
const UNCONVERTED: &[u8] = &[1, 1, 1, 0, 2, 1, 0];
/// Rows are passed on once their blobs come to this.
const GROUP_BYTES: usize = 4 << 20;

/// Returns the blobs' ids.
pub fn write<'a>(link: &mut Link, transaction: u32, blobs: impl Iterator<Item = &'a [u8]>) -> Result<Vec<[u8; 8]>> {
    let (mut creations, mut requests) = (Vec::new(), 0);
    for bytes in blobs {
        creations.push(requests);
        link.put(&[op::CREATE_BLOB, 0, transaction, 0, 0]);
        for segment in bytes.chunks(SEGMENT_BYTES.into()) {
            link.put(&[op::PUT_SEGMENT, LATEST, segment.len().try_into()?]).put_sized(segment);
        }
        link.put(&[op::CLOSE_BLOB, LATEST]);
        requests += 2 + bytes.len().div_ceil(SEGMENT_BYTES.into());
    }
    let answers = link.answers(requests)?;
    Ok(creations.into_iter().map(|at| answers[at].blob).collect())
}

struct Opened {
    /// Its place among the values.
    at: usize,
    handle: u32,
    /// Only a guess where the server converts the text.
    bytes: usize,
    requests: usize,
}

/// Gives `sink` the rows of `values`, with each blob in the place of its id.
pub fn deliver(
    link: &mut Link,
    transaction: u32,
    fields: &[Field],
    values: &mut [Value],
    sink: RowSink<'_>,
) -> Result<()> {
    const SEGMENT_COUNT: u8 = 4;
    const LENGTH: u8 = 6;
    let (width, mut places) = (fields.len(), Vec::new());
    for (at, (value, field)) in values.iter().zip(fields.iter().cycle()).enumerate() {
        if let (Value::Int(id), Field::Blob { is_text }) = (value, field) {
            link.put(&[op::OPEN_BLOB])
                .put_sized(if *is_text { &[] } else { UNCONVERTED })
                .put(&[transaction])
                .put_padded(&id.to_be_bytes());
            link.put(&[op::BLOB_INFO, LATEST, 0]).put_sized(&[SEGMENT_COUNT, LENGTH]).put(&[64]);
            places.push(at);
        }
    }
    let answers = link.answers(places.len() * 2)?;
    let opened = places.into_iter().zip(answers.chunks_exact(2)).map(|(at, answers)| {
        let item = |wanted| link::items(&answers[1].data, &[]).find(|(tag, _)| *tag == wanted);
        let [segments, bytes] = [SEGMENT_COUNT, LENGTH]
            .map(|tag| item(tag).map_or(0, |(_, bytes)| link::number(bytes).cast_unsigned() as usize));
        // Each segment, and each piece of one, comes after two bytes of length.
        Opened {
            at,
            handle: answers[0].handle,
            bytes,
            requests: (bytes + 2 * segments) / (usize::from(SEGMENT_BYTES) - 8) + 1,
        }
    });
    let opened: Vec<_> = opened.collect();
    let (mut unread, mut delivered) = (opened.as_slice(), 0);
    while delivered < values.len() {
        let group = unread.split_off(..group_length(unread)).unwrap_or_default();
        read(link, group, fields, values)?;
        let whole = unread.first().map_or(values.len(), |next| next.at / width * width);
        for row in values[delivered..whole].chunks_exact_mut(width) {
            sink(row)?;
            row.fill(Value::Null);
        }
        delivered = whole;
    }
    Ok(())
}

fn group_length(blobs: &[Opened]) -> usize {
    let before = blobs.iter().scan(0, |sum, blob| Some(std::mem::replace(sum, *sum + blob.bytes)));
    before.take_while(|bytes| *bytes < GROUP_BYTES).count()
}

fn read(link: &mut Link, blobs: &[Opened], fields: &[Field], values: &mut [Value]) -> Result<()> {
    const AT_END: u32 = 2;
    let mut contents = vec![Vec::new(); blobs.len()];
    let mut unfinished: Vec<_> = (0..blobs.len()).collect();
    while !unfinished.is_empty() {
        let requests = unfinished.drain(..).flat_map(|nth| std::iter::repeat_n(nth, blobs[nth].requests)).collect_vec();
        requests.iter().for_each(|nth| _ = link.put(&[op::GET_SEGMENT, blobs[*nth].handle, SEGMENT_BYTES.into(), 0]));
        for (nth, answer) in requests.iter().zip(link.answers(requests.len())?) {
            let mut data = answer.data.as_slice();
            while let Some(length) = data.split_off(..2) {
                let segment = data.split_off(..u16::from_le_bytes(length.try_into()?).into());
                contents[*nth].extend_from_slice(segment.context("a blob's segment is cut short")?);
            }
            unfinished.pop_if(|last| last == nth);
            unfinished.extend((answer.handle != AT_END).then_some(*nth));
        }
    }
    for (blob, bytes) in blobs.iter().zip(contents) {
        link.put(&[op::CLOSE_BLOB, blob.handle]).ignored += 1;
        let is_text = matches!(fields[blob.at % fields.len()], Field::Blob { is_text: true });
        values[blob.at] = if is_text { Value::Text(bytes.into()) } else { bytes.into() };
    }
    Ok(())
}
