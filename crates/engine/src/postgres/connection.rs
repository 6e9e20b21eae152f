//! A blocking connection over the asynchronous driver, which alone lets a silent server be given up on.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::Runtime;
use tokio_postgres::config::SslMode;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config};

use super::errors::{self, Classify};
use crate::server::{Server, Tls};
use crate::{DbError, ErrorKind};

pub struct Connection {
    pub client: Client,
    /// The database's own.
    pub encoding: String,
    waiter: Waiter,
}

struct Waiter {
    runtime: Runtime,
    /// Set whenever a byte moves.
    has_moved: Arc<AtomicBool>,
    timeout: Duration,
    has_given_up: AtomicBool,
}

impl Waiter {
    /// Gives up once no byte has moved for the timeout, however long the whole takes.
    fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        const CHECKS: u32 = 10;
        self.runtime.block_on(async {
            let (mut work, mut silent) = (pin!(work), 0);
            while silent < CHECKS && !self.has_given_up.load(Ordering::Relaxed) {
                if let Ok(done) = tokio::time::timeout(self.timeout / CHECKS, &mut work).await {
                    return done;
                }
                silent = if self.has_moved.swap(false, Ordering::Relaxed) { 0 } else { silent + 1 };
            }
            self.has_given_up.store(true, Ordering::Relaxed);
            bail!(DbError::new(ErrorKind::Unreachable, format!("no answer for {} seconds", self.timeout.as_secs())))
        })
    }
}

impl Connection {
    pub fn open(server: &Server, password: Option<String>, timeout: Duration) -> Result<Self> {
        let mut config = Config::new();
        config
            .user(&server.user)
            .dbname(&server.database)
            .application_name("hubcap")
            .password(password.unwrap_or_default());
        config.ssl_mode(match server.tls() {
            Tls::Off => SslMode::Disable,
            Tls::Preferred => SslMode::Prefer,
            _ => SslMode::Require,
        });
        let name = if server.is_socket() { "localhost" } else { &server.host };
        let tls = MakeTlsConnect::<Watched>::make_tls_connect(&mut super::tls::connector(server)?, name)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut waiter = Waiter {
            runtime,
            has_moved: Arc::default(),
            timeout: server.connect_timeout.min(timeout),
            has_given_up: AtomicBool::new(false),
        };
        let (client, driver) = waiter.wait(async {
            let stream = dial(server).await.map_err(|error| DbError::new(ErrorKind::Unreachable, error.to_string()))?;
            let connected = config.connect_raw(Watched { stream, has_moved: Arc::clone(&waiter.has_moved) }, tls).await;
            connected.map_err(|error| errors::of_login(&error, server).into())
        })?;
        let encoding = driver.parameter("server_encoding").unwrap_or_default().to_owned();
        if driver.parameter("in_hot_standby") == Some("on") {
            bail!(DbError::new(ErrorKind::Unreachable, "it is a standby, which takes no writes"));
        }
        waiter.runtime.spawn(driver);
        waiter.timeout = timeout;
        Ok(Self { client, encoding, waiter })
    }

    pub fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.waiter.wait(work)
    }

    pub fn run(&self, sql: &str) -> Result<()> {
        self.wait(async { self.client.batch_execute(sql).await.classify() })
    }
}

/// The client is dropped first. One more turn of its driver says goodbye, so the server logs no broken connection.
impl Drop for Waiter {
    fn drop(&mut self) {
        self.runtime.block_on(tokio::task::yield_now());
    }
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

async fn dial(server: &Server) -> io::Result<Box<dyn Stream>> {
    #[cfg(unix)]
    if server.is_socket() {
        return Ok(Box::new(
            tokio::net::UnixStream::connect(format!("{}/.s.PGSQL.{}", server.host, server.port)).await?,
        ));
    }
    let stream = tokio::net::TcpStream::connect((server.host.as_str(), server.port)).await?;
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

struct Watched {
    stream: Box<dyn Stream>,
    has_moved: Arc<AtomicBool>,
}

impl Watched {
    fn note<T>(&self, poll: Poll<T>) -> Poll<T> {
        self.has_moved.fetch_or(poll.is_ready(), Ordering::Relaxed);
        poll
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.note(poll)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.note(poll)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
