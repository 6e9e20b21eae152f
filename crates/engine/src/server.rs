//! A server's URL: where it is, who logs in, and how the link is protected and timed.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hubcap_model::Dialect;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_PATHS: &AsciiSet = &ESCAPED.remove(b'/');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tls {
    Off,
    /// Encrypts if the server can, without verifying it.
    Preferred,
    Unverified,
    VerifiedIssuer,
    Verified,
}

#[derive(Clone)]
pub struct Server {
    pub dialect: Dialect,
    /// A name or an address, or the path of a Unix socket (on PostgreSQL, of its folder).
    pub host: String,
    pub port: u16,
    /// Further hosts of a cluster, to try in turn.
    spares: Vec<(String, u16)>,
    pub user: String,
    pub database: String,
    /// Firebird's SQL role.
    pub(crate) role: Option<String>,
    /// Only what the URL itself says.
    pub(crate) password: Option<String>,
    pub(crate) tls: Option<Tls>,
    pub(crate) authority_file: Option<PathBuf>,
    pub(crate) connect_timeout: Duration,
    /// How long the server may stay silent.
    pub(crate) timeout: Option<Duration>,
    /// The options as they are shown and stored.
    options: Vec<(String, String)>,
}

/// An engine's scheme, its usual port, and the variable that names its user.
fn conventions(dialect: Dialect) -> (&'static str, u16, &'static str) {
    match dialect {
        Dialect::Postgres => ("postgres", 5432, "PGUSER"),
        Dialect::Firebird => ("firebird", 3050, "ISC_USER"),
        _ => ("mysql", 3306, "USER"),
    }
}

impl Server {
    /// `rest` follows `scheme://`. No message quotes it, since it may hold a password.
    pub fn parse(dialect: Dialect, rest: &str) -> Result<Self> {
        const FORM: &str = "write a server's address as SCHEME://user:password@host:port/database";
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        // People do not escape their passwords, so the login runs to the last @.
        let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = login.split_once(':').map_or((login, None), |(user, password)| (user, Some(password)));
        ensure!(!user.contains('?'), "an option in the address has an @; write it as %40");
        let (hosts, rest) = place.split_at(place.find(['/', '?']).unwrap_or(place.len()));
        let urls = hosts
            .split(',')
            .map(|host| Url::parse(&format!("server://{}{rest}", host.trim())).ok().context(FORM))
            .collect::<Result<Vec<_>>>()?;
        let (url, host_of) =
            (&urls[0], |url: &Url| decode(url.host_str().unwrap_or("localhost").trim_matches(['[', ']'])));
        let (_, port, user_variable) = conventions(dialect);
        let path = decode(url.path().trim_matches('/'));
        // An alias has no slash, and a path on Windows starts with its drive.
        let is_unix_path =
            dialect == Dialect::Firebird && (url.path().starts_with("//") || path.contains('/')) && !path.contains(':');
        let mut server = Self {
            dialect,
            host: host_of(url),
            spares: urls[1..].iter().map(|url| (host_of(url), url.port().unwrap_or(port))).collect(),
            port: url.port().unwrap_or(port),
            user: decode(user),
            database: if is_unix_path { format!("/{}", path.trim_start_matches('/')) } else { path },
            role: None,
            password: password.map(decode),
            tls: None,
            authority_file: None,
            connect_timeout: Duration::from_secs(15),
            timeout: None,
            options: Vec::new(),
        };
        for option in url.query().unwrap_or_default().split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').context(FORM)?;
            server.set(&name.to_lowercase(), decode(value))?;
        }
        if server.user.is_empty() {
            server.user = [user_variable, "USER", "LOGNAME", "USERNAME"]
                .iter()
                .find_map(|name| std::env::var(name).ok())
                .context(FORM)?;
        }
        ensure!(!server.database.is_empty(), "the address names no database; {FORM}");
        Ok(server)
    }

    fn set(&mut self, name: &str, mut value: String) -> Result<()> {
        let seconds = || {
            value
                .parse()
                .ok()
                .filter(|seconds| *seconds > 0)
                .map(Duration::from_secs)
                .with_context(|| format!("{name} takes a number of seconds"))
        };
        let known = name.replace(['-', '_'], "");
        match known.as_str() {
            "host" | "socket" => self.host.clone_from(&value),
            "user" => self.user.clone_from(&value),
            "role" if self.dialect == Dialect::Firebird => self.role = Some(value.clone()),
            "password" => self.password = Some(value.clone()),
            "port" => self.port = value.parse().context("port takes a number")?,
            "connecttimeout" => self.connect_timeout = seconds()?,
            "timeout" => self.timeout = Some(seconds()?),
            "sslrootcert" | "sslca" => {
                // A node remembers its hub's address, and cron starts in another folder.
                let path = std::path::absolute(&value)?;
                value = path.to_string_lossy().into_owned();
                self.authority_file = Some(path);
            }
            "sslmode" => {
                self.tls = Some(match value.to_lowercase().replace('_', "-").as_str() {
                    "disable" | "disabled" => Tls::Off,
                    "allow" | "prefer" | "preferred" => Tls::Preferred,
                    "require" | "required" => Tls::Unverified,
                    "verify-ca" => Tls::VerifiedIssuer,
                    "verify-full" | "verify-identity" => Tls::Verified,
                    _ => bail!("{name} is one of disable, prefer, require, verify-ca and verify-full"),
                });
            }
            _ => bail!(
                "the address has an unknown option; hubcap knows sslmode, sslrootcert, host, socket, role, connect_timeout and timeout"
            ),
        }
        // The others are shown in their usual place, or in the password's case not at all.
        if !["host", "socket", "user", "password", "port"].contains(&known.as_str()) {
            self.options.push((name.to_owned(), value));
        }
        Ok(())
    }

    /// One server for each host.
    pub(crate) fn hosts(&self) -> impl Iterator<Item = Self> {
        let hosts = std::iter::once((self.host.clone(), self.port)).chain(self.spares.clone());
        hosts.map(|(host, port)| Self { host, port, spares: Vec::new(), ..self.clone() })
    }

    pub(crate) fn is_socket(&self) -> bool {
        self.host.starts_with('/')
    }

    /// Verified for any host but this machine, and wherever an authority is named, unless the address says otherwise.
    pub(crate) fn tls(&self) -> Tls {
        let is_local = self.host.eq_ignore_ascii_case("localhost")
            || self.host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        match (self.tls, &self.authority_file) {
            _ if self.is_socket() => Tls::Off,
            (Some(Tls::Unverified), Some(_)) => Tls::VerifiedIssuer,
            (Some(tls), _) => tls,
            (None, None) if is_local => Tls::Off,
            (None, _) => Tls::Verified,
        }
    }

    pub fn has_password(&self) -> bool {
        self.password.is_some()
    }
}

/// What to do about a server that cannot be verified.
pub const TLS_REMEDY: &str =
    "name the server's authority with ?sslrootcert=FILE, or, on a VPN, add ?sslmode=require or ?sslmode=disable";

/// Never shows the password, and parses back to the same server.
impl fmt::Display for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, ..) = conventions(self.dialect);
        let user = utf8_percent_encode(&self.user, ESCAPED);
        let database = utf8_percent_encode(
            &self.database,
            if self.dialect == Dialect::Firebird { ESCAPED_IN_PATHS } else { ESCAPED },
        );
        let hosts = self.hosts().map(|server| match server.host.contains(':') && !server.is_socket() {
            true => format!("[{}]:{}", server.host, server.port),
            false => format!("{}:{}", utf8_percent_encode(&server.host, ESCAPED), server.port),
        });
        write!(out, "{scheme}://{user}@{}/{database}", hosts.collect::<Vec<_>>().join(","))?;
        for (nth, (name, value)) in self.options.iter().enumerate() {
            write!(out, "{}{name}={}", if nth == 0 { '?' } else { '&' }, utf8_percent_encode(value, ESCAPED_IN_PATHS))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl PartialEq for Server {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(rest: &str) -> Server {
        Server::parse(Dialect::Postgres, rest).unwrap()
    }

    #[test]
    fn a_password_may_hold_anything_and_is_never_shown() {
        for (typed, meant) in [("p@ss:w/o#r?d", "p@ss:w/o#r?d"), ("a%40b%25", "a@b%"), ("100%", "100%")] {
            let server = parse(&format!("shop:{typed}@[::1]/sales?sslmode=require"));
            assert_eq!(server.password.as_deref(), Some(meant));
            assert_eq!(server.to_string(), "postgres://shop@[::1]:5432/sales?sslmode=require");
        }
        let socket = parse("shop@/sales?host=/run/postgresql&password=secret");
        assert_eq!(parse(socket.to_string().strip_prefix("postgres://").unwrap()).host, "/run/postgresql");
        assert!(!format!("{socket} {:?}", Server::parse(Dialect::Postgres, "shop:secret/sales")).contains("secret"));
    }

    #[test]
    fn only_this_machine_goes_without_verified_tls() {
        let cases = [
            ("u@localhost/d", Tls::Off),
            ("u@127.0.0.5/d", Tls::Off),
            ("u@hub.example/d", Tls::Verified),
            ("u@localhost.example/d", Tls::Verified),
            ("u@localhost/d?ssl-ca=ca.pem", Tls::Verified),
            ("u@hub.example/d?ssl-mode=REQUIRED", Tls::Unverified),
            ("u@hub.example/d?sslmode=require&sslrootcert=ca.pem", Tls::VerifiedIssuer),
        ];
        for (rest, expected) in cases {
            assert_eq!(parse(rest).tls(), expected, "{rest}");
        }
    }
}
