//! One file that a FoxPro program may have open too.
//!
//! On Unix, closing any handle on a file drops the process's locks on it, so a locked file must not be opened twice.

use std::cell::Cell;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::RangeInclusive;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use file_guard::{FileGuard, Lock};
use xxhash_rust::xxh3::Xxh3;

const PAUSE: Duration = Duration::from_millis(20);
/// Windows's ERROR_SHARING_VIOLATION and ERROR_LOCK_VIOLATION.
const TAKEN: &[i32] = if cfg!(windows) { &[32, 33] } else { &[] };

#[derive(Debug, thiserror::Error)]
#[error("a program has {0} locked, or open exclusively")]
pub struct InUse(String);

/// How much longer a run waits for other programs, over all its files.
pub struct Patience(Cell<Duration>);

impl Patience {
    pub fn new(time: Duration) -> Self {
        Self(Cell::new(time))
    }

    pub(crate) fn retry<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            match (attempt(), self.0.get().checked_sub(PAUSE)) {
                (Err(error), Some(left)) if error.is::<InUse>() => self.0.set(left),
                (result, _) => return result,
            }
            std::thread::sleep(PAUSE);
        }
    }
}

pub struct Disk {
    file: Rc<File>,
    pub name: String,
    lock: Option<FileGuard<Rc<File>>>,
}

impl Disk {
    pub fn open(path: &Path, to_write: bool) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let file = match File::options().read(true).write(to_write).open(path) {
            Err(error) if error.raw_os_error().is_some_and(|code| TAKEN.contains(&code)) => bail!(InUse(name)),
            opened => opened.with_context(|| format!("cannot {} {name}", if to_write { "write" } else { "read" }))?,
        };
        // Where a file has no share modes, xBase programs mark exclusive use with flock.
        if cfg!(unix) && matches!(file.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock)) {
            bail!(InUse(name));
        }
        Ok(Self { file: Rc::new(file), name, lock: None })
    }

    /// Lasts until the file is closed.
    pub fn lock(&mut self, range: RangeInclusive<usize>, to_write: bool) -> Result<()> {
        let kind = if to_write { Lock::Exclusive } else { Lock::Shared };
        match file_guard::try_lock(Rc::clone(&self.file), kind, *range.start(), range.end() - range.start() + 1) {
            Ok(guard) => self.lock = Some(guard),
            Err(error)
                if matches!(error.kind(), std::io::ErrorKind::WouldBlock | std::io::ErrorKind::PermissionDenied) =>
            {
                bail!(InUse(self.name.clone()))
            }
            Err(error) => bail!("cannot lock {}: {error}", self.name),
        }
        Ok(())
    }

    pub fn size(&self) -> Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// Fewer bytes at the end of the file.
    pub fn read_up_to(&self, offset: u64, length: usize, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.clear();
        bytes.reserve(length.min(1 << 20));
        (&*self.file).seek(SeekFrom::Start(offset))?;
        (&*self.file).take(length as u64).read_to_end(bytes).with_context(|| format!("cannot read {}", self.name))?;
        Ok(())
    }

    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_up_to(offset, length, &mut bytes)?;
        anyhow::ensure!(bytes.len() == length, "{} is cut short; if it is not being copied, repair it", self.name);
        Ok(bytes)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        (&*self.file).seek(SeekFrom::Start(offset))?;
        (&*self.file).write_all(bytes).with_context(|| format!("cannot write {}", self.name))
    }

    pub fn cut(&self, size: u64) -> Result<()> {
        self.file.set_len(size).with_context(|| format!("cannot write {}", self.name))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().with_context(|| format!("cannot write {}", self.name))
    }

    pub fn hash_into(&self, hasher: &mut Xxh3) -> Result<()> {
        let mut bytes = Vec::new();
        for offset in (0..self.size()?).step_by(1 << 20) {
            self.read_up_to(offset, 1 << 20, &mut bytes)?;
            hasher.update(&bytes);
        }
        Ok(())
    }
}

/// The `N` bytes at `offset`, which the caller knows to be there.
pub fn array<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|at| bytes[offset + at])
}

pub fn u16_at(bytes: &[u8], offset: usize) -> usize {
    u16::from_le_bytes(array(bytes, offset)).into()
}

pub fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(array(bytes, offset))
}

pub fn up_to_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}
