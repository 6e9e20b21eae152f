//! The plumbing under every stored byte: bincode for structures, zstd around them, SHA-256 over them.

use std::cell::RefCell;
use std::fmt;
use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use zstd::zstd_safe::{DCtx, ResetDirective};

/// No blob or header is larger than this, before or after compression.
pub const MAX_BLOB_BYTES: usize = 1 << 30;

const ZSTD_LEVEL: i32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hash(pub [u8; 32]);

impl Hash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&hex::encode(self.0))
    }
}

/// Sixteen hex digits that every node computes alike for the same `subject`.
pub fn short_id(subject: &impl Serialize) -> String {
    hex::encode(&Hash::of(&to_bytes(subject)).0[..8])
}

fn config() -> impl bincode::config::Config {
    bincode::config::standard().with_limit::<MAX_BLOB_BYTES>()
}

pub fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, config()).expect("plain data encodes")
}

pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let (value, used) = bincode::serde::decode_from_slice(bytes, config())?;
    ensure!(used == bytes.len(), "bytes are left over");
    Ok(value)
}

pub fn write_to(value: &impl Serialize, out: &mut impl Write) -> Result<()> {
    bincode::serde::encode_into_std_write(value, out, config())?;
    Ok(())
}

pub fn read_from<T: DeserializeOwned>(source: &mut impl Read) -> Result<T> {
    Ok(bincode::serde::decode_from_std_read(source, config())?)
}

/// One zstd frame for each of `streams`. Streams that differ in kind compress better apart.
pub fn compress<'a>(streams: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
    let (mut frames, mut total) = (Vec::new(), 0);
    for stream in streams {
        total += stream.len();
        ensure!(total <= MAX_BLOB_BYTES, "a row is larger than the limit of {MAX_BLOB_BYTES} bytes");
        frames.extend(compressor.compress(stream)?);
    }
    Ok(frames)
}

/// The frames' contents, joined.
pub fn decompress(frames: &[u8]) -> Result<Vec<u8>> {
    decompress_within(frames, MAX_BLOB_BYTES)
}

/// Each frame declares its size, and zstd holds it to that, so too much is refused before any of it is made.
pub fn decompress_within(frames: &[u8], limit: usize) -> Result<Vec<u8>> {
    let (mut rest, mut declared) = (frames, 0_u64);
    while !rest.is_empty() {
        let size = zstd::zstd_safe::get_frame_content_size(rest).ok().flatten();
        let length = zstd::zstd_safe::find_frame_compressed_size(rest).ok();
        let (size, after) = size.zip(length.and_then(|length| rest.get(length..))).context("it does not decompress")?;
        (rest, declared) = (after, declared.saturating_add(size));
    }
    ensure!(declared <= limit as u64, "it is larger than the limit of {limit} bytes");
    let mut bytes = Vec::with_capacity(usize::try_from(declared)?.min(frames.len() * 64));
    // Making a context takes longer than decoding a small session.
    thread_local!(static CONTEXT: RefCell<DCtx<'static>> = RefCell::new(DCtx::create()));
    let read = CONTEXT.with_borrow_mut(|context| {
        let _ = context.reset(ResetDirective::SessionOnly);
        zstd::stream::Decoder::with_context(frames, context).take(declared + 1).read_to_end(&mut bytes)
    });
    read.context("it does not decompress")?;
    ensure!(bytes.len() as u64 == declared, "it does not decompress to its size");
    Ok(bytes)
}

/// A structure, compressed.
pub fn pack(value: &impl Serialize) -> Result<Vec<u8>> {
    compress([to_bytes(value).as_slice()])
}

pub fn unpack<T: DeserializeOwned>(frames: &[u8]) -> Result<T> {
    from_bytes(&decompress(frames)?)
}

/// Compresses what is written to it, however long.
pub type Compressing<W> = zstd::Encoder<'static, W>;

pub fn compressing<W: Write>(out: W) -> Result<Compressing<W>> {
    Ok(zstd::Encoder::new(out, ZSTD_LEVEL)?)
}

pub fn decompressing(frames: impl Read) -> Result<impl std::io::BufRead> {
    Ok(std::io::BufReader::new(zstd::Decoder::new(frames)?))
}
