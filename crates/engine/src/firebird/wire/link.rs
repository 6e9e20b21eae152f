//! The socket: XDR words in both directions, its cipher, and the server's general answer.

use std::io::{self, BufReader, ErrorKind as IoKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, bail};
use rc4::{KeyInit, Rc4, StreamCipher};

use super::op;
use crate::firebird::errors::{self, Cause};
use crate::server::Server;
use crate::{DbError, ErrorKind};

/// No socket blocks on this much.
const SMALL_WRITE: usize = 8 << 10;
/// Far above any field of the protocol.
const MAX_FIELD: usize = 1 << 20;

struct Incoming {
    stream: TcpStream,
    cipher: Option<Rc4>,
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        self.cipher.iter_mut().for_each(|cipher| cipher.apply_keystream(&mut buffer[..length]));
        Ok(length)
    }
}

/// Requests are queued, and go out together when the next answer is read.
pub struct Link {
    incoming: BufReader<Incoming>,
    queued: Vec<u8>,
    cipher: Option<Rc4>,
    /// The server answers the first requests while later ones are on their way, so a large write must not stop us reading.
    writing: Option<JoinHandle<io::Result<()>>>,
    /// Answers that come before the next, and that nobody waits for.
    pub ignored: usize,
    /// A link that has failed is not waited on again.
    is_broken: bool,
}

#[derive(Default)]
pub struct Answer {
    pub handle: u32,
    pub blob: [u8; 8],
    pub data: Vec<u8>,
}

fn unreachable(error: &io::Error) -> DbError {
    DbError::new(
        ErrorKind::Unreachable,
        match error.kind() {
            IoKind::WouldBlock | IoKind::TimedOut => "no answer in time".to_owned(),
            IoKind::UnexpectedEof => "the server closed the connection".to_owned(),
            _ => error.to_string(),
        },
    )
}

impl Link {
    pub fn open(server: &Server, timeout: Duration) -> Result<Self> {
        let dial = || {
            let mut stream = Err(IoKind::NotFound.into());
            for address in (server.host.as_str(), server.port).to_socket_addrs()? {
                stream = stream.or_else(|_| TcpStream::connect_timeout(&address, timeout));
            }
            stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream))
        };
        let incoming = Incoming { stream: dial().map_err(|error| unreachable(&error))?, cipher: None };
        let incoming = BufReader::with_capacity(1 << 16, incoming);
        let link = Self { incoming, queued: Vec::new(), cipher: None, writing: None, ignored: 0, is_broken: false };
        link.set_timeout(timeout).map(|()| link)
    }

    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let stream = &self.incoming.get_ref().stream;
        Ok(stream.set_read_timeout(Some(timeout)).and(stream.set_write_timeout(Some(timeout)))?)
    }

    /// What is queued still goes in the clear.
    pub fn encrypt(&mut self, key: &[u8]) -> Result<()> {
        self.flush()?;
        (self.cipher, self.incoming.get_mut().cipher) = (Rc4::new_from_slice(key).ok(), Rc4::new_from_slice(key).ok());
        Ok(())
    }

    pub fn put(&mut self, words: &[u32]) -> &mut Self {
        self.queued.extend(words.iter().flat_map(|word| word.to_be_bytes()));
        self
    }

    pub fn put_padded(&mut self, bytes: &[u8]) -> &mut Self {
        put_padded(&mut self.queued, bytes);
        self
    }

    pub fn put_sized(&mut self, bytes: &[u8]) -> &mut Self {
        put_sized(&mut self.queued, bytes);
        self
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.queued.is_empty() {
            return Ok(());
        }
        let mut bytes = std::mem::take(&mut self.queued);
        self.cipher.iter_mut().for_each(|cipher| cipher.apply_keystream(&mut bytes));
        self.guarded(|link| {
            link.writing.take().map_or(Ok(()), |thread| thread.join().unwrap_or(Ok(())))?;
            let mut stream = &link.incoming.get_ref().stream;
            if bytes.len() <= SMALL_WRITE {
                return stream.write_all(&bytes);
            }
            let mut stream = stream.try_clone()?;
            link.writing = Some(std::thread::spawn(move || stream.write_all(&bytes)));
            Ok(())
        })
    }

    /// Sends `words` even though the server has stopped answering.
    pub fn interrupt(&mut self, words: &[u32]) {
        self.queued.clear();
        self.is_broken = false;
        let _ = self.put(words).flush();
        self.is_broken = true;
    }

    fn guarded(&mut self, work: impl FnOnce(&mut Self) -> io::Result<()>) -> Result<()> {
        let done = if self.is_broken { Err(IoKind::NotConnected.into()) } else { work(self) };
        self.is_broken = done.is_err();
        done.map_err(|error| unreachable(&error).into())
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.guarded(|link| link.incoming.read_exact(&mut bytes)).map(|()| bytes)
    }

    pub fn word(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn padded(&mut self, length: usize) -> Result<Vec<u8>> {
        if length > MAX_FIELD {
            return self.confused();
        }
        let mut bytes = vec![0; length.next_multiple_of(4)];
        self.guarded(|link| link.incoming.read_exact(&mut bytes))?;
        bytes.truncate(length);
        Ok(bytes)
    }

    pub fn sized(&mut self) -> Result<Vec<u8>> {
        let length = self.word()?;
        self.padded(length as usize)
    }

    /// Packets have no frames, so nothing after one that is not understood can be read.
    pub fn confused<T>(&mut self) -> Result<T> {
        self.is_broken = true;
        bail!(DbError::new(ErrorKind::Other, "it does not answer as a Firebird server does; check the port"))
    }

    /// The operation of the next packet.
    pub fn next(&mut self) -> Result<u32> {
        self.flush()?;
        loop {
            match self.word()? {
                op::DUMMY => {}
                op::RESPONSE if self.ignored > 0 => {
                    self.ignored -= 1;
                    let _ = self.rest_of_answer(op::RESPONSE);
                }
                operation => return Ok(operation),
            }
        }
    }

    pub fn answer(&mut self) -> Result<Answer> {
        let operation = self.next()?;
        self.rest_of_answer(operation)
    }

    /// Reads them all, and fails with the first that is an error.
    pub fn answers(&mut self, count: usize) -> Result<Vec<Answer>> {
        let answers: Vec<_> = (0..count).map(|_| self.answer()).collect();
        answers.into_iter().collect()
    }

    pub fn rest_of_answer(&mut self, operation: u32) -> Result<Answer> {
        const CODE: u32 = 1;
        const WARNING: u32 = 18;
        const SQL_STATE: u32 = 19;
        const STRINGS: [u32; 3] = [2, 5, SQL_STATE];
        if operation != op::RESPONSE {
            return self.confused();
        }
        let answer = Answer { handle: self.word()?, blob: self.array()?, data: self.sized()? };
        let (mut causes, mut is_warning) = (Vec::<Cause>::new(), false);
        while let kind @ 1.. = self.word()? {
            is_warning |= kind == WARNING;
            let argument = match kind {
                CODE => {
                    let code = self.word()?;
                    causes.extend((code != 0 && !is_warning).then_some(Cause { code, arguments: Vec::new() }));
                    continue;
                }
                _ if STRINGS.contains(&kind) => String::from_utf8_lossy(&self.sized()?).into_owned(),
                _ => self.word()?.cast_signed().to_string(),
            };
            if let Some(cause) = causes.last_mut().filter(|_| !is_warning && kind != SQL_STATE) {
                cause.arguments.push(argument);
            }
        }
        if causes.is_empty() { Ok(answer) } else { Err(errors::classify(&causes).into()) }
    }
}

pub fn put_padded(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend_from_slice(bytes);
    out.resize(out.len().next_multiple_of(4), 0);
}

pub fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend(u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_be_bytes());
    put_padded(out, bytes);
}

/// The items of an answer to a request for information, each a tag with its bytes. Those in `bare` have no length.
pub fn items<'a>(mut data: &'a [u8], bare: &'a [u8]) -> impl Iterator<Item = (u8, &'a [u8])> {
    const END: u8 = 1;
    std::iter::from_fn(move || {
        let tag = *data.split_off_first().filter(|tag| **tag != END)?;
        let length = if bare.contains(&tag) { 0 } else { u16::from_le_bytes(data.split_off(..2)?.try_into().ok()?) };
        Some((tag, data.split_off(..length.into())?))
    })
}

/// An item's number.
pub fn number(bytes: &[u8]) -> i32 {
    i32::from_le_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
}
