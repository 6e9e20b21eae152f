//! The network's keys, and XChaCha20-Poly1305 under them.
//!
//! A session's parts are encrypted when it is packed, under a random key of its own that stands in its header. The header
//! is *sealed* under a network key whenever it leaves a node. It has every part's hash, so that vouches for the whole.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use chacha20poly1305::aead::{Aead, Payload};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use serde::{Deserialize, Serialize};

use crate::codec::Hash;
use crate::header::FORMAT_VERSION;

/// As a header's, with the cipher 1. The key's id and a nonce follow.
const PREAMBLE: [u8; 3] = [FORMAT_VERSION, 0, 1];
const ID_BYTES: usize = 8;
const NONCE_BYTES: usize = 24;
const PREFIX: &str = "hubcap-key-";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Secret([u8; 32]);

impl std::fmt::Debug for Secret {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Secret")
    }
}

impl Secret {
    pub fn draw() -> Self {
        Self(rand::random())
    }

    fn id(&self) -> [u8; ID_BYTES] {
        checked_id(&Hash::of(&[PREFIX.as_bytes(), &self.0].concat()).0)
    }

    fn encrypt(&self, nonce: &[u8; NONCE_BYTES], aad: &[u8], msg: &[u8]) -> Vec<u8> {
        XChaCha20Poly1305::new(&self.0.into())
            .encrypt(nonce.into(), Payload { msg, aad })
            .expect("it is far below 256 GB")
    }

    fn decrypt(&self, nonce: &[u8; NONCE_BYTES], aad: &[u8], msg: &[u8]) -> Result<Vec<u8>> {
        XChaCha20Poly1305::new(&self.0.into())
            .decrypt(nonce.into(), Payload { msg, aad })
            .map_err(|_| anyhow!("it is damaged or forged"))
    }

    /// A session's key is used for nothing else, so its blobs' numbers serve as nonces.
    pub fn encrypt_blob(&self, first_part: u32, blob: &[u8]) -> Vec<u8> {
        self.encrypt(&blob_nonce(first_part), &[], blob)
    }

    pub fn decrypt_blob(&self, first_part: u32, blob: &[u8]) -> Result<Vec<u8>> {
        self.decrypt(&blob_nonce(first_part), &[], blob)
    }
}

/// The first four of `bytes`, and four of their hash, by which a damaged id is told from an unknown one.
fn checked_id(bytes: &[u8]) -> [u8; ID_BYTES] {
    let check = Hash::of(&bytes[..4]).0;
    std::array::from_fn(|at| if at < 4 { bytes[at] } else { check[at - 4] })
}

fn blob_nonce(first_part: u32) -> [u8; NONCE_BYTES] {
    let mut nonce = [0; NONCE_BYTES];
    nonce[..4].copy_from_slice(&first_part.to_le_bytes());
    nonce
}

/// The bytes are sound, but this node is not set up to read them.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongKey(String);

/// The first seals, and any opens. Without keys, bytes pass as they are.
#[derive(Clone, Debug, Default)]
pub struct Keys(Vec<Secret>);

impl Keys {
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let read = || {
            let text = std::fs::read_to_string(path)?;
            let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
            let keys = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')).map(|(line, number)| {
                let digits =
                    line.to_lowercase().strip_prefix(PREFIX).and_then(|digits| hex::decode_to_array(digits).ok());
                digits.map(Secret).with_context(|| format!("line {number} is no key; copy the file again"))
            });
            let keys = keys.collect::<Result<Vec<_>>>()?;
            ensure!(!keys.is_empty(), "it has no key; make one with `hubcap keygen`");
            Ok(Self(keys))
        };
        read().with_context(|| format!("key file {}", path.display()))
    }

    /// Puts a new key before those that the file has. Only its owner can read it afterwards. Returns the key's id.
    pub fn add_to(path: &Path) -> Result<String> {
        let (old, new) = (Self::read(path.exists().then_some(path))?, Secret::draw());
        let path = std::path::absolute(path)?;
        let mut file = tempfile::NamedTempFile::new_in(path.parent().context("it names no file")?)?;
        for key in std::iter::once(&new).chain(&old.0) {
            writeln!(file, "# {}\n{PREFIX}{}", hex::encode(key.id()), hex::encode(key.0))?;
        }
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(hex::encode(new.id()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn shares_one_with(&self, other: &Self) -> bool {
        self.0.iter().any(|key| other.0.contains(key))
    }

    /// Whether `bytes` are plain, or sealed under one of the older keys.
    pub fn is_outdated(&self, bytes: &[u8]) -> bool {
        bytes.strip_prefix(&PREAMBLE).is_none_or(|rest| self.0.iter().skip(1).any(|key| rest.starts_with(&key.id())))
    }

    pub fn draw_secret(&self) -> Option<Secret> {
        self.0.first().map(|_| Secret::draw())
    }

    pub fn seal(&self, plain: &[u8]) -> Vec<u8> {
        let Some(key) = self.0.first() else { return plain.to_vec() };
        let (start, nonce): (_, [u8; NONCE_BYTES]) = ([&PREAMBLE[..], &key.id()].concat(), rand::random());
        [&start[..], &nonce, &key.encrypt(&nonce, &start, plain)].concat()
    }

    pub fn open(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        let Some(rest) = bytes.strip_prefix(&PREAMBLE) else {
            ensure!(self.0.is_empty(), "it is not encrypted, and a node with a key takes nothing that is not");
            return Ok(bytes);
        };
        let (id, rest) = rest.split_first_chunk::<ID_BYTES>().context("it is cut short")?;
        let (nonce, sealed) = rest.split_first_chunk().context("it is cut short")?;
        ensure!(checked_id(id) == *id, "it is damaged or forged");
        let Some(key) = self.0.iter().find(|key| key.id() == *id) else {
            let remedy = if self.0.is_empty() {
                "name the network's key with --key-file"
            } else {
                "get the network's current key file"
            };
            bail!(WrongKey(format!("it is encrypted under the key {}; {remedy}", hex::encode(id))));
        };
        key.decrypt(nonce, &bytes[..PREAMBLE.len() + ID_BYTES], sealed)
    }
}
