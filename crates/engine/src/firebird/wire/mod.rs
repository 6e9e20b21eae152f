//! A client for version 13 of Firebird's protocol.
//!
//! The existing crates cannot give up on a silent server, round decimals through floats, drop error codes, and take a
//! round trip for each row and each piece of a blob. This one sends requests ahead of their answers.

mod blobs;
mod link;
mod login;
mod message;

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};
use hubcap_model::Value;
use indexmap::IndexMap;

use crate::server::Server;
use crate::{Row, RowSink};
use link::Link;
pub use login::program;
use message::Field;

mod op {
    pub const CONNECT: u32 = 1;
    pub const ACCEPT: u32 = 3;
    pub const REJECT: u32 = 4;
    pub const DISCONNECT: u32 = 6;
    pub const RESPONSE: u32 = 9;
    pub const ATTACH: u32 = 19;
    pub const DETACH: u32 = 21;
    pub const BEGIN: u32 = 29;
    pub const COMMIT: u32 = 30;
    pub const ROLLBACK: u32 = 31;
    pub const GET_SEGMENT: u32 = 36;
    pub const PUT_SEGMENT: u32 = 37;
    pub const CLOSE_BLOB: u32 = 39;
    pub const DATABASE_INFO: u32 = 40;
    pub const BLOB_INFO: u32 = 43;
    pub const OPEN_BLOB: u32 = 56;
    pub const CREATE_BLOB: u32 = 57;
    pub const ALLOCATE: u32 = 62;
    pub const EXECUTE: u32 = 63;
    pub const FETCH: u32 = 65;
    pub const FETCHED: u32 = 66;
    pub const FREE: u32 = 67;
    pub const PREPARE: u32 = 68;
    pub const DUMMY: u32 = 71;
    pub const EXECUTE_FOR_ROW: u32 = 76;
    pub const ROW: u32 = 78;
    pub const CANCEL: u32 = 91;
    pub const CONTINUE_LOGIN: u32 = 92;
    pub const ACCEPT_WITH_DATA: u32 = 94;
    pub const ENCRYPT: u32 = 96;
    pub const ACCEPT_AFTER_LOGIN: u32 = 98;
}

/// The tags of a transaction's parameters.
pub mod tpb {
    pub const SNAPSHOT: &[u8] = &[2];
    /// Reads the last committed version of a row, and so never waits for a writer.
    pub const READ_COMMITTED: &[u8] = &[15, 17];
    pub const READ_ONLY: &[u8] = &[8];
    pub const NO_WAIT: &[u8] = &[7];
    pub const WAIT_TEN_SECONDS: &[u8] = &[6, 21, 4, 10, 0, 0, 0];

    /// Readers of this kind share a table with each other, and a writer with none of them.
    pub fn protect(table: &str, for_writing: bool) -> Vec<u8> {
        [&[10 + u8::from(for_writing), table.len().to_le_bytes()[0]], table.as_bytes(), &[4]].concat()
    }
}

/// Stands for the handle of whatever was made last, before the server has said it.
const LATEST: u32 = 0xffff;
const CLOSE_CURSOR: u32 = 1;
const DROP_STATEMENT: u32 = 2;
const CACHED_STATEMENTS: usize = 48;
const ROWS_PER_FETCH: u32 = 2000;
/// A value is sent as a blob if it is longer than a string can be, or once its message has this many bytes.
const INLINE_BYTES: usize = 32_000;
/// A link that has died unnoticed delays the end of a run by this much.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Prepared {
    handle: u32,
    fields: Rc<[Field]>,
}

pub struct Connection {
    link: Link,
    /// For reads outside a transaction. One that is read-only and reads what is committed holds no garbage back.
    idle: u32,
    current: Option<u32>,
    /// Every transaction that has not ended, those two included.
    open: Vec<u32>,
    /// For statements that run once.
    spare: u32,
    /// The least recently used comes first.
    cache: IndexMap<String, Prepared>,
}

fn bytes_of(value: &Value) -> &[u8] {
    if let Value::Text(bytes) | Value::Blob(bytes) = value { bytes } else { &[] }
}

/// The places of the values that do not fit in their message.
fn oversized(values: &[&Value]) -> Vec<usize> {
    let mut room = INLINE_BYTES;
    let is_left_out = |at: &usize| match (bytes_of(values[*at]).len(), room) {
        (length, left) if length > left.max(1000) => true,
        (length, left) => {
            room = left.saturating_sub(length);
            false
        }
    };
    (0..values.len()).filter(is_left_out).collect()
}

impl Connection {
    pub fn open(server: &Server, password: Option<String>, role: &str, timeout: Duration) -> Result<Self> {
        const DIALECT: u8 = 62;
        let mut link = Link::open(server, server.connect_timeout.min(timeout))?;
        login::attach(&mut link, server, password, role, |link| {
            put_begin(link, &[tpb::READ_COMMITTED, tpb::READ_ONLY]);
            link.put(&[op::ALLOCATE, 0]).put(&[op::DATABASE_INFO, 0, 0]).put_sized(&[DIALECT]).put(&[16]);
        })?;
        link.set_timeout(timeout)?;
        let answers = link.answers(3)?;
        let (idle, spare) = (answers[0].handle, answers[1].handle);
        let connection = Self { link, idle, current: None, open: vec![idle], spare, cache: IndexMap::new() };
        ensure!(
            link::items(&answers[2].data, &[]).any(|item| item == (DIALECT, &[3])),
            "it is a dialect 1 database, which has no BIGINT and keeps large amounts as floats; hubcap needs dialect 3"
        );
        Ok(connection)
    }

    /// Starts a transaction that statements do not run in.
    pub fn begin_aside(&mut self, parameters: &[&[u8]]) -> Result<u32> {
        put_begin(&mut self.link, parameters);
        self.link.answer().map(|answer| answer.handle).inspect(|transaction| self.open.push(*transaction))
    }

    pub fn end_aside(&mut self, transaction: u32) -> Result<()> {
        self.open.retain(|open| *open != transaction);
        self.link.put(&[op::ROLLBACK, transaction]).answer().map(|_| ())
    }

    pub fn begin(&mut self, parameters: &[&[u8]]) -> Result<()> {
        ensure!(self.current.is_none(), "a transaction is open already");
        self.current = Some(self.begin_aside(parameters)?);
        Ok(())
    }

    /// A transaction whose commit is refused stays open.
    pub fn commit(&mut self) -> Result<()> {
        if let Some(transaction) = self.current {
            self.link.put(&[op::COMMIT, transaction]).answer()?;
            self.open.retain(|open| *open != transaction);
        }
        self.current = None;
        Ok(())
    }

    pub fn rollback(&mut self) -> Result<()> {
        self.current.take().map_or(Ok(()), |transaction| self.end_aside(transaction))
    }

    /// Runs `work` in the open transaction, or else in one of its own.
    pub fn within_transaction<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.current.is_some() {
            return work(self);
        }
        self.begin(&[tpb::READ_COMMITTED, tpb::WAIT_TEN_SECONDS])?;
        let done = work(self).and_then(|done| self.commit().map(|()| done));
        let rolled_back = self.rollback();
        done.and_then(|done| rolled_back.map(|()| done))
    }

    /// A prepared statement never learns of a new trigger. It keeps its tables from being dropped, as does a transaction
    /// that has read them.
    pub fn forget_statements(&mut self) -> Result<()> {
        if !self.cache.is_empty() {
            std::mem::take(&mut self.cache).values().for_each(|prepared| self.free(prepared.handle, DROP_STATEMENT));
            self.end_aside(self.idle)?;
            self.idle = self.begin_aside(&[tpb::READ_COMMITTED, tpb::READ_ONLY])?;
        }
        Ok(())
    }

    fn free(&mut self, statement: u32, how: u32) {
        self.link.put(&[op::FREE, statement, how]).ignored += 1;
    }

    fn put_prepare(&mut self, transaction: u32, statement: u32, sql: &str) {
        self.link.put(&[op::PREPARE, transaction, statement, 3]).put_sized(sql.as_bytes());
        self.link.put_sized(&message::DESCRIBE).put(&[1 << 18]);
    }

    fn prepare(&mut self, sql: &str) -> Result<Prepared> {
        if let Some(at) = self.cache.get_index_of(sql) {
            self.cache.move_index(at, self.cache.len() - 1);
            return Ok(self.cache[self.cache.len() - 1].clone());
        }
        if self.cache.len() >= CACHED_STATEMENTS
            && let Some((_, oldest)) = self.cache.shift_remove_index(0)
        {
            self.free(oldest.handle, DROP_STATEMENT);
        }
        self.link.put(&[op::ALLOCATE, 0]);
        self.put_prepare(self.current.unwrap_or(self.idle), LATEST, sql);
        let (allocated, described) = (self.link.answer(), self.link.answer());
        let handle = allocated?.handle;
        let fields = described.and_then(|described| message::fields(&described.data));
        let prepared = Prepared { handle, fields: fields.inspect_err(|_| self.free(handle, DROP_STATEMENT))?.into() };
        self.cache.insert(sql.to_owned(), prepared.clone());
        Ok(prepared)
    }

    /// Sends the blobs among `rows`, and then queues an execution for each, with whatever `after` adds.
    fn put_executions(&mut self, head: [u32; 3], rows: &[&[&Value]], after: impl Fn(&mut Link)) -> Result<()> {
        let large = rows.iter().map(|row| oversized(row)).collect::<Vec<_>>();
        let contents = rows.iter().zip(&large).flat_map(|(row, large)| large.iter().map(|at| bytes_of(row[*at])));
        let ids = blobs::write(&mut self.link, head[2], contents)?;
        let mut ids = ids.as_slice();
        for (row, large) in rows.iter().zip(&large) {
            let ids = ids.split_off(..large.len()).unwrap_or_default();
            message::put_parameters(self.link.put(&head), row, |at| Some(ids[large.binary_search(&at).ok()?]));
            after(&mut self.link);
        }
        Ok(())
    }

    /// Runs a statement that returns nothing, in one round trip. Outside a transaction it commits.
    pub fn execute(&mut self, sql: &str, parameters: &[&Value]) -> Result<()> {
        if !oversized(parameters).is_empty() {
            return self.within_transaction(|this| this.execute_each(sql, &[parameters])?.remove(0).map(|_| ()));
        }
        let (transaction, is_alone) = (self.current.unwrap_or(LATEST), self.current.is_none());
        if is_alone {
            put_begin(&mut self.link, &[tpb::READ_COMMITTED, tpb::WAIT_TEN_SECONDS]);
        }
        self.put_prepare(transaction, self.spare, sql);
        self.put_executions([op::EXECUTE, self.spare, transaction], &[parameters], |_| {})?;
        if !is_alone {
            return self.link.answers(2).map(|_| ());
        }
        // A statement that fails leaves nothing to commit.
        self.link.put(&[op::COMMIT, LATEST]);
        let (begun, ran, committed) = (self.link.answer(), self.link.answers(2), self.link.answer());
        let transaction = begun?.handle;
        ran.and(committed.inspect_err(|_| _ = self.end_aside(transaction))).map(|_| ())
    }

    /// Runs a statement once for each of `rows`, in the open transaction, also after one has failed. Gives each one's
    /// only row, which is empty if the statement has no columns.
    pub fn execute_each(&mut self, sql: &str, rows: &[&[&Value]]) -> Result<Vec<Result<Row>>> {
        let Prepared { handle, fields } = self.prepare(sql)?;
        let operation = if fields.is_empty() { op::EXECUTE } else { op::EXECUTE_FOR_ROW };
        self.put_executions([operation, handle, self.current.unwrap_or(self.idle)], rows, |link| {
            if !fields.is_empty() {
                message::put_description(link, &fields);
                link.put(&[0]);
            }
        })?;
        let mut outcome = || {
            let (mut operation, mut row) = (self.link.next()?, Vec::new());
            if operation == op::ROW {
                if self.link.word()? != 0 {
                    message::read_row(&mut self.link, &fields, &mut row)?;
                }
                operation = self.link.next()?;
            }
            self.link.rest_of_answer(operation).map(|_| row)
        };
        Ok(rows.iter().map(|_| outcome()).collect())
    }

    pub fn select(&mut self, sql: &str, parameters: &[&Value], sink: RowSink<'_>) -> Result<()> {
        let (Prepared { handle, fields }, transaction) = (self.prepare(sql)?, self.current.unwrap_or(self.idle));
        self.put_executions([op::EXECUTE, handle, transaction], &[parameters], |_| {})?;
        self.put_fetch(handle, &fields);
        let (opened, mut values) = (self.link.answer(), Vec::new());
        let mut has_more = opened.and(self.read_fetched(&fields, &mut values));
        let done = loop {
            let step = has_more.and_then(|more| {
                blobs::deliver(&mut self.link, transaction, &fields, &mut values, sink).map(|()| more)
            });
            if !step.as_ref().is_ok_and(|more| *more) {
                break step;
            }
            values.clear();
            self.put_fetch(handle, &fields);
            has_more = self.read_fetched(&fields, &mut values);
        };
        self.free(handle, CLOSE_CURSOR);
        done.map(|_| ())
    }

    pub fn query(&mut self, sql: &str, parameters: &[&Value]) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        self.select(sql, parameters, &mut |row| {
            rows.push(row.iter_mut().map(std::mem::take).collect());
            Ok(())
        })?;
        Ok(rows)
    }

    /// The server has no time limit of its own, so it is told to stop once it has been silent that long.
    pub fn read_only(&mut self, query: &crate::ReadOnly<'_>, sink: RowSink<'_>) -> Result<Vec<String>> {
        const RAISE: u32 = 3;
        self.begin(&[tpb::SNAPSHOT, tpb::READ_ONLY])?;
        self.link.put(&[op::PREPARE, self.idle, self.spare, 3]).put_sized(query.sql.as_bytes());
        let outline = message::outline(&self.link.put_sized(&message::OUTLINE).put(&[1 << 18]).answer()?.data);
        query.check(outline.parameters, outline.is_query)?;
        self.link.set_timeout(query.limit)?;
        let arguments: Vec<Value> = query.arguments.iter().map(|text| text.as_str().into()).collect();
        let selected = self.select(query.sql, &arguments.iter().collect::<Vec<_>>(), sink);
        selected.inspect_err(|_| self.link.interrupt(&[op::CANCEL, RAISE])).map(|()| outline.columns)
    }

    /// In a transaction of its own, since what one sees of the `MON$` tables is fixed at its first look.
    pub fn select_afresh(&mut self, sql: &str, parameters: &[&Value]) -> Result<Vec<Row>> {
        let open = self.current.take();
        let rows = self.within_transaction(|this| this.query(sql, parameters));
        self.current = open;
        rows
    }

    fn put_fetch(&mut self, statement: u32, fields: &[Field]) {
        message::put_description(self.link.put(&[op::FETCH, statement]), fields);
        self.link.put(&[0, ROWS_PER_FETCH]);
    }

    /// Says whether there may be more.
    fn read_fetched(&mut self, fields: &[Field], values: &mut Vec<Value>) -> Result<bool> {
        const NO_MORE: u32 = 100;
        loop {
            match self.link.next()? {
                op::FETCHED => match (self.link.word()?, self.link.word()?) {
                    (status, 0) => return Ok(status != NO_MORE),
                    _ => message::read_row(&mut self.link, fields, values)?,
                },
                operation => return self.link.rest_of_answer(operation).and_then(|_| self.link.confused()),
            }
        }
    }
}

fn put_begin(link: &mut Link, parameters: &[&[u8]]) {
    link.put(&[op::BEGIN, 0]).put_sized(&[vec![3], parameters.concat()].concat());
}

/// A socket that closes makes the server cancel the request at hand. If that request is freeing the attachment, the whole
/// server can crash or hang. So we wait until we are detached, for which every transaction must have ended.
impl Drop for Connection {
    fn drop(&mut self) {
        self.open.iter().for_each(|transaction| _ = self.link.put(&[op::ROLLBACK, *transaction]));
        self.link.put(&[op::DETACH, 0]).ignored += self.open.len();
        if self.link.set_timeout(GOODBYE_TIMEOUT).and_then(|()| self.link.answer()).is_ok() {
            let _ = self.link.put(&[op::DISCONNECT]).flush();
        }
    }
}
