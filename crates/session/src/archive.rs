//! A session as one self-contained file: the magic, the header's length, the header, and the parts in order.

use std::fs::File;
use std::io::{BufReader, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::Header;
use crate::{Keys, MAX_HEADER_BYTES};

pub const EXTENSION: &str = "hubcap";

/// The line end shows a transfer in text mode for what it is.
const MAGIC: &[u8; 8] = b"HUBCAP\r\n";

/// Starts a file. The parts follow as they are.
pub fn write_header(out: &mut impl Write, encoded: &[u8]) -> Result<()> {
    out.write_all(MAGIC)?;
    out.write_all(&u32::try_from(encoded.len())?.to_le_bytes())?;
    Ok(out.write_all(encoded)?)
}

pub fn has_magic(path: &Path) -> std::io::Result<bool> {
    let mut magic = [0; MAGIC.len()];
    match File::open(path)?.read_exact(&mut magic) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
        read => read.map(|()| &magic == MAGIC),
    }
}

pub struct SessionFile {
    pub header: Header,
    pub encoded_header: Vec<u8>,
    file: BufReader<File>,
    /// Where each part starts.
    offsets: Vec<u64>,
}

impl SessionFile {
    /// Checks the header and the file's length. Each part is checked when it is read.
    pub fn open(path: &Path, keys: &Keys) -> Result<Self> {
        ensure!(has_magic(path)?, "it is not a hubcap session file, or its start is damaged");
        let mut file = BufReader::new(File::open(path)?);
        let length = file.get_ref().metadata()?.len();
        let mut header_length = [0; 4];
        file.seek(SeekFrom::Start(MAGIC.len() as u64))?;
        file.read_exact(&mut header_length).context("it is cut short")?;
        let header_length = u32::from_le_bytes(header_length);
        let mut end = file.stream_position()? + u64::from(header_length);
        ensure!(end <= length, "it is cut short");
        ensure!(
            header_length as usize <= 2 * MAX_HEADER_BYTES,
            "its header is larger than the limit of {MAX_HEADER_BYTES} bytes"
        );
        let mut encoded_header = vec![0; header_length as usize];
        file.read_exact(&mut encoded_header)?;
        let encoded_header = keys.open(encoded_header)?;
        let header = Header::decode(&encoded_header)?;
        let mut offsets = Vec::new();
        for part in &header.parts {
            offsets.push(end);
            end += part.bytes as u64;
        }
        ensure!(end <= length, "it is cut short: {length} of {end} bytes");
        ensure!(end == length, "it has {} bytes too many", length - end);
        Ok(Self { header, encoded_header, file, offsets })
    }

    pub fn check_parts(&mut self) -> Result<()> {
        (1..)
            .take(self.header.parts.len())
            .try_for_each(|part| self.read(part..part + 1).map(|_| ()))
            .context("it is damaged")
    }

    /// The blob in `parts`.
    pub fn blob(&mut self, parts: &Range<u32>) -> Result<Vec<u8>> {
        let stored = self.read(parts.clone())?;
        self.header.open_blob(parts, stored)
    }

    /// The parts as they are stored, checked and joined.
    pub fn read(&mut self, parts: Range<u32>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for number in parts {
            let (at, start) = (number as usize - 1, bytes.len());
            bytes.resize(start + self.header.parts[at].bytes, 0);
            self.file.seek(SeekFrom::Start(self.offsets[at]))?;
            self.file.read_exact(&mut bytes[start..])?;
            self.header.check_part(number, &bytes[start..])?;
        }
        Ok(bytes)
    }
}
