//! Logging in, and sending statements with their values.

use std::fmt::Write as _;
use std::time::Duration;

use anyhow::{Result, bail};
use hubcap_capture::sql::literal;
use hubcap_model::{Dialect, Value};
use mysql::consts::{CapabilityFlags, ColumnFlags, ColumnType};
use mysql::prelude::{Protocol, Queryable};
use mysql::{Conn, DriverError, OptsBuilder, QueryResult, SslOpts};

use super::errors::{self, Classify};
use crate::server::{Server, Tls};
use crate::{DbError, ErrorKind, Row, RowSink};

/// The character set that stands for bytes.
const BINARY: u16 = 63;

pub struct Connection {
    conn: Conn,
    pub is_mariadb: bool,
    max_packet: usize,
    /// A link that has failed is not waited on again.
    is_broken: bool,
}

/// A statement with its values written into it, which takes one round trip. Only large ones are parameters.
#[derive(Default)]
pub struct Statement {
    pub sql: String,
    parameters: Vec<mysql::Value>,
    parameter_bytes: usize,
    /// Every value is a parameter, so that the server parses one text for many statements.
    pub is_reused: bool,
}

impl From<String> for Statement {
    fn from(sql: String) -> Self {
        Self { sql, ..Self::default() }
    }
}

impl Statement {
    /// Text and blobs from `large` bytes up are sent as they are, and not in hex or escaped.
    pub fn push(&mut self, value: &Value, large: usize) {
        match value {
            _ if self.is_reused => self.push_parameter(value),
            Value::Int(number) => self.sql.push_str(itoa::Buffer::new().format(*number)),
            // Without an exponent it would be a decimal.
            Value::Real(number) => _ = write!(self.sql, "{number:e}"),
            Value::Text(bytes) | Value::Blob(bytes) if bytes.len() >= large => self.push_parameter(value),
            Value::Text(bytes) if !bytes.iter().any(|byte| matches!(byte, b'\'' | b'\\')) => {
                self.sql.extend(["'", &String::from_utf8_lossy(bytes), "'"]);
            }
            _ => self.sql.push_str(&literal(Dialect::Mysql, value)),
        }
    }

    fn push_parameter(&mut self, value: &Value) {
        self.sql.push_str(if matches!(value, Value::Blob(_)) { "CAST(? AS BINARY)" } else { "?" });
        self.parameter_bytes += value.size() + 8;
        self.parameters.push(match value {
            Value::Null => mysql::Value::NULL,
            Value::Int(number) => number.into(),
            Value::Real(number) => number.into(),
            // A BIT column would take digits for its bytes.
            Value::Decimal(digits) => digits.parse::<u64>().map_or_else(|_| digits.as_bytes().into(), Into::into),
            Value::Text(bytes) | Value::Blob(bytes) => bytes.to_vec().into(),
        });
    }

    fn bytes(&self) -> usize {
        self.sql.len() + self.parameter_bytes
    }
}

impl Connection {
    pub fn open(server: &Server, password: Option<String>, timeout: Duration) -> Result<Self> {
        let tls = server.tls();
        let ssl = SslOpts::default()
            .with_root_cert_path(server.authority_file.clone())
            .with_danger_accept_invalid_certs(matches!(tls, Tls::Preferred | Tls::Unverified))
            .with_danger_skip_domain_validation(tls != Tls::Verified);
        let options = OptsBuilder::new()
            .ip_or_hostname(Some(&server.host).filter(|_| !server.is_socket()))
            .socket(Some(&server.host).filter(|_| server.is_socket()))
            .tcp_port(server.port)
            .user(Some(&server.user))
            .pass(password)
            .db_name(Some(&server.database))
            // The driver would leave a loopback port for the server's socket, which behind a tunnel is another server's.
            .prefer_socket(false)
            .max_allowed_packet(Some(1 << 30))
            .stmt_cache_size(Some(4))
            .tcp_connect_timeout(Some(server.connect_timeout.min(timeout)))
            .read_timeout(Some(timeout))
            .write_timeout(Some(timeout))
            .additional_capabilities(CapabilityFlags::CLIENT_FOUND_ROWS);
        let conn = match Conn::new(options.clone().ssl_opts((tls != Tls::Off).then_some(ssl))) {
            Err(mysql::Error::DriverError(DriverError::TlsNotSupported)) if tls == Tls::Preferred => Conn::new(options),
            conn => conn,
        };
        let conn = conn.map_err(|error| errors::of_login(&error, server))?;
        let mut connection = Self { conn, is_mariadb: false, max_packet: usize::MAX, is_broken: false };
        for row in connection.query(super::SQL.get("settings"), &[])? {
            anyhow::ensure!(
                row[2].as_int() != Some(1),
                "the server has binlog_format = STATEMENT, under which InnoDB refuses our writes; set it to MIXED or ROW"
            );
            connection.is_mariadb = row[0].as_str().is_some_and(|version| version.contains("MariaDB"));
            connection.max_packet = row[1].as_int().and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX);
        }
        Ok(connection)
    }

    pub fn run(&mut self, sql: &str) -> Result<()> {
        self.execute(sql.to_owned().into()).map(|_| ())
    }

    pub fn query(&mut self, sql: &str, parameters: &[Value]) -> Result<Vec<Row>> {
        // Hex doubles a blob, which is worth a second round trip to avoid unless there is little of it.
        let blob_bytes: usize =
            parameters.iter().filter(|value| matches!(value, Value::Blob(_))).map(Value::size).sum();
        let mut statement = Statement::default();
        for (piece, value) in sql.splitn(parameters.len() + 1, '?').zip(parameters.iter().map(Some).chain([None])) {
            statement.sql.push_str(piece);
            value.inspect(|value| {
                statement.push(value, if blob_bytes > 4096 && matches!(value, Value::Blob(_)) { 0 } else { usize::MAX })
            });
        }
        let mut rows = Vec::new();
        self.stream(statement, &mut |row| {
            rows.push(row.iter_mut().map(std::mem::take).collect());
            Ok(())
        })?;
        Ok(rows)
    }

    /// A prepared statement is only ever one.
    pub fn read_only(&mut self, query: &crate::ReadOnly<'_>, sink: RowSink<'_>) -> Result<Vec<String>> {
        let statement = self.conn.prep(query.sql).classify()?;
        query.check(statement.num_params().into(), statement.num_columns() > 0)?;
        let names = statement.columns().iter().map(|column| column.name_str().into_owned()).collect();
        let arguments: Vec<_> = query.arguments.iter().map(mysql::Value::from).collect();
        drain(self.conn.exec_iter(&statement, arguments).classify()?, sink).map(|_| names)
    }

    /// Returns how many rows the statement met.
    pub fn execute(&mut self, statement: Statement) -> Result<usize> {
        self.stream(statement, &mut |_| Ok(()))
    }

    pub fn stream(&mut self, statement: Statement, sink: RowSink<'_>) -> Result<usize> {
        if self.is_broken {
            bail!(DbError::new(ErrorKind::Unreachable, "the connection is lost"));
        }
        // The server would hang up on it.
        if statement.bytes() + 1024 > self.max_packet {
            let message =
                format!("{} bytes are more than the server's max_allowed_packet; raise that", statement.bytes());
            bail!(DbError::new(ErrorKind::Refused, message));
        }
        let done = if statement.parameters.is_empty() {
            self.conn.query_iter(&statement.sql).classify().and_then(|results| drain(results, sink))
        } else {
            self.conn
                .exec_iter(&statement.sql, statement.parameters)
                .classify()
                .and_then(|results| drain(results, sink))
        };
        self.is_broken = done.as_ref().is_err_and(|error| ErrorKind::of(error) == ErrorKind::Unreachable);
        done
    }
}

/// Goes through the results of all the statements, since any of them may be an error.
fn drain<P: Protocol>(mut results: QueryResult<'_, '_, '_, P>, sink: RowSink<'_>) -> Result<usize> {
    let (mut affected, mut values) = (0, Vec::new());
    while let Some(set) = results.iter() {
        affected += set.affected_rows();
        let columns = set.columns().as_ref().to_vec();
        for row in set {
            values.clear();
            values.extend(
                row.classify()?.unwrap().into_iter().zip(&columns).map(|(value, column)| convert(value, column)),
            );
            sink(&mut values)?;
        }
    }
    Ok(affected.try_into()?)
}

/// Only a prepared statement gives anything but text.
fn convert(value: mysql::Value, column: &mysql::Column) -> Value {
    use ColumnType::*;
    let bytes = match value {
        mysql::Value::NULL => return Value::Null,
        mysql::Value::Bytes(bytes) => bytes,
        mysql::Value::Date(year, month, day, 0, 0, 0, 0) if column.column_type() != MYSQL_TYPE_DATE => {
            format!("{year:04}-{month:02}-{day:02} 00:00:00").into()
        }
        mysql::Value::Time(is_negative, days, hours, minutes, seconds, micros) => format!(
            "{}{:02}:{minutes:02}:{seconds:02}.{micros:06}",
            if is_negative { "-" } else { "" },
            days * 24 + u32::from(hours)
        )
        .into(),
        other => other.as_sql(true).trim_matches('\'').into(),
    };
    let digits = || str::from_utf8(&bytes).unwrap_or_default();
    let number = match column.column_type() {
        MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG | MYSQL_TYPE_LONGLONG
        | MYSQL_TYPE_YEAR => {
            digits().parse().map(Value::Int).ok().or_else(|| Value::decimal(digits().trim_start_matches('0')))
        }
        MYSQL_TYPE_FLOAT | MYSQL_TYPE_DOUBLE => digits().parse().map(Value::Real).ok(),
        MYSQL_TYPE_NEWDECIMAL if column.flags().contains(ColumnFlags::ZEROFILL_FLAG) => {
            Value::decimal(digits()).and_then(|padded| Value::decimal(&padded.to_decimal()?.to_plain_string()))
        }
        MYSQL_TYPE_NEWDECIMAL => Value::decimal(digits()),
        MYSQL_TYPE_DATE | MYSQL_TYPE_TIME | MYSQL_TYPE_DATETIME | MYSQL_TYPE_TIMESTAMP => {
            digits().contains('.').then(|| digits().trim_end_matches('0').trim_end_matches('.').into())
        }
        MYSQL_TYPE_JSON => None,
        _ if column.character_set() == BINARY => return Value::Blob(bytes.into()),
        _ => None,
    };
    number.unwrap_or_else(|| Value::Text(bytes.into()))
}
