//! Kinds of argument that several commands take.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, bail};
use hubcap_engine::Address;
use hubcap_engine::FileSettings;
use hubcap_exchange::{BusinessHours, Caps, SyncOptions};
use hubcap_model::Millis;

/// As in `15m`, `2h 30m` or `14d`.
pub fn duration(text: &str) -> Result<Millis, String> {
    let duration =
        humantime::parse_duration(text.trim()).map_err(|error| format!("{error}; write it as in 15m, 2h or 14d"))?;
    Millis::try_from(duration.as_millis()).map_err(|_| "it is too long".to_owned())
}

/// The same, for what cannot be zero.
pub fn period(text: &str) -> Result<Duration, String> {
    let millis = Some(duration(text)?).filter(|millis| *millis > 0).ok_or("it must be at least 1ms")?;
    Ok(Duration::from_millis(millis.unsigned_abs()))
}

/// As in `64kB` or `2 MB`.
fn size(text: &str) -> Result<usize, String> {
    const FORM: &str = "write it in bytes, at least 1kB, as in 64kB or 2MB";
    let size = text.trim().trim_end_matches("/s").parse::<bytesize::ByteSize>().map_err(|_| FORM)?;
    usize::try_from(size.as_u64()).ok().filter(|bytes| *bytes >= 1000).ok_or(FORM.to_owned())
}

/// How a node syncs, whether once or all the time.
#[derive(clap::Args)]
pub struct Syncing {
    /// Another address of this network's hub
    #[arg(long)]
    hub: Option<String>,
    /// Begin a `verify` this often; `status` shows what it finds
    #[arg(long, value_name = "DURATION", value_parser = period)]
    verify_every: Option<Duration>,
    /// In business hours, stop applying between sessions once this many rows are done
    #[arg(long, value_name = "N")]
    max_rows: Option<NonZeroUsize>,
    /// In business hours, move at most this many bytes a second, as in 64kB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_bandwidth: Option<usize>,
    /// When those two caps hold, in local time [default: 'Mon-Fri 07:00-19:00']
    #[arg(long, value_name = "HOURS")]
    business_hours: Option<Typed<BusinessHours>>,
    /// How long another node's query may run here [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = period)]
    query_limit: Option<Duration>,
    /// Also write what happens to this file, which is rotated
    #[arg(long, value_name = "FILE")]
    log_file: Option<PathBuf>,
    /// The size at which the log is rotated; five old files stay [default: 1MB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    log_size: Option<usize>,
}

/// A value, and the text that it was read from.
#[derive(Clone)]
struct Typed<T>(T, String);

impl<T: FromStr> FromStr for Typed<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        Ok(Self(text.parse()?, text.to_owned()))
    }
}

impl Syncing {
    /// Also opens the log.
    pub fn begin(&self) -> Result<SyncOptions> {
        self.log_file.iter().try_for_each(|path| crate::journal::open(path, self.log_size.unwrap_or(1_000_000)))?;
        let hours = self.business_hours.clone().map(|hours| hours.0).unwrap_or_default();
        Ok(SyncOptions {
            hub: self.hub.as_deref().map(Address::parse).transpose()?,
            caps: Caps { rows: self.max_rows.map(NonZeroUsize::get), bandwidth: self.max_bandwidth, hours },
            verify_every: self.verify_every.map(|every| every.as_millis().try_into()).transpose()?,
            query_limit: self.query_limit,
            ..SyncOptions::default()
        })
    }

    /// The flags that say the same from any folder.
    pub fn flags(&self) -> Result<Vec<String>> {
        let period = |period: Duration| crate::output::period(period).replace(' ', "");
        let log_file = self.log_file.as_ref().map(std::path::absolute).transpose()?;
        let flags = [
            ("--hub", self.hub.as_deref().map(lasting_address).transpose()?),
            ("--verify-every", self.verify_every.map(period)),
            ("--max-rows", self.max_rows.map(|rows| rows.to_string())),
            ("--max-bandwidth", self.max_bandwidth.map(|bytes| bytes.to_string())),
            ("--business-hours", self.business_hours.clone().map(|hours| hours.1)),
            ("--query-limit", self.query_limit.map(period)),
            ("--log-file", log_file.map(|path| path.display().to_string())),
            ("--log-size", self.log_size.map(|bytes| bytes.to_string())),
        ];
        Ok(flags.into_iter().filter_map(|(flag, value)| Some([flag.to_owned(), value?])).flatten().collect())
    }
}

/// An address as a scheduler may keep it: whole, and without a password.
pub fn lasting_address(typed: &str) -> Result<String> {
    let address = Address::parse(typed)?;
    if let Some(advice) = address.password_advice() {
        bail!("a schedule keeps no password; leave it out of the address, and {advice}");
    }
    Ok(address.to_string())
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Existing {
    /// Publish the extra rows; on a shared key the network wins, and this side is kept as a conflict
    Merge,
    /// Take the network's rows, after saving those that differ to a file
    Replace,
}

impl From<Existing> for hubcap_exchange::Existing {
    fn from(choice: Existing) -> Self {
        match choice {
            Existing::Merge => Self::Merge,
            Existing::Replace => Self::Replace,
        }
    }
}

/// What a database does not say of itself.
#[derive(clap::Args)]
pub struct Reading {
    /// What text is in: for DBF files, in place of their headers' code page; on Firebird, for CHARACTER SET NONE
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// For a DBF table without a primary key or candidate index: the fields that tell its records apart
    #[arg(long = "key", value_name = "T=C1,C2")]
    keys: Vec<String>,
}

impl Reading {
    pub fn settings(self, write: bool) -> FileSettings {
        FileSettings { keys: self.keys, encoding: self.encoding, write }
    }
}
