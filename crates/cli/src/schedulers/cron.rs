//! A line in the user's crontab, with the job's name in a comment at its end.

use crate::exit::Misuse;
use std::io::Write;
use std::process::Command;

use anyhow::{Result, bail, ensure};

use super::{Job, output_of, run};

pub fn line(job: &Job) -> Result<String> {
    const DAY: u64 = 24 * 60;
    // Steps start over at each hour and day, so only those that divide them are even.
    let times = match job.minutes {
        1 => "* * * * *".to_owned(),
        minutes @ ..60 if 60 % minutes == 0 => format!("*/{minutes} * * * *"),
        60 => "0 * * * *".to_owned(),
        minutes @ ..DAY if minutes % 60 == 0 && DAY.is_multiple_of(minutes) => format!("0 */{} * * *", minutes / 60),
        DAY => "0 0 * * *".to_owned(),
        minutes if minutes == 7 * DAY => "0 0 * * 0".to_owned(),
        _ => {
            bail!(Misuse(
                "cron cannot keep to that interval; choose one that divides an hour or a day, or add --with systemd"
            ))
        }
    };
    // cron takes a bare % for a line's end. It takes the backslash off an escaped one, also within quotes.
    let command = shlex::try_join(job.words.iter().map(String::as_str))?.replace('%', "\\%");
    ensure!(
        !job.words.concat().contains('\\'),
        "versions of cron differ on a backslash in a path; rename it, or add --with systemd"
    );
    Ok(format!("{times} {command} # {}", job.name))
}

/// Says whether the job had a line.
pub fn replace(job: &Job, line: Option<String>) -> Result<bool> {
    let listed = output_of(Command::new("crontab").arg("-l"))?;
    let complaint = String::from_utf8_lossy(&listed.stderr);
    // A table that could not be read must not be overwritten.
    ensure!(
        listed.status.success() || complaint.contains("no crontab") || complaint.contains("No such file"),
        "crontab failed: {}",
        complaint.trim()
    );
    let mark = format!("# {}", job.name);
    let (ours, others): (Vec<_>, Vec<_>) = listed
        .stdout
        .split_inclusive(|byte| *byte == b'\n')
        .partition(|line| line.trim_ascii_end().ends_with(mark.as_bytes()));
    if line.is_some() || !ours.is_empty() {
        let mut table = tempfile::NamedTempFile::new()?;
        let lines = others
            .iter()
            .map(|line| line.strip_suffix(b"\n").unwrap_or(line))
            .chain(line.as_ref().map(String::as_bytes));
        lines.into_iter().try_for_each(|line| table.write_all(&[line, b"\n"].concat()))?;
        run(Command::new("crontab").arg(table.path()))?;
    }
    Ok(!ours.is_empty())
}
