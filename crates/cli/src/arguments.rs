//! Kinds of argument that several commands take.

use anyhow::Result;
use hubcap_model::Millis;

/// As in `15m`, `2h 30m` or `14d`.
pub fn duration(text: &str) -> Result<Millis, String> {
    let duration =
        humantime::parse_duration(text.trim()).map_err(|error| format!("{error}; write it as in 15m, 2h or 14d"))?;
    Millis::try_from(duration.as_millis()).map_err(|_| "it is too long".to_owned())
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
