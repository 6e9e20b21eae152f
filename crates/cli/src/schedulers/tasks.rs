//! A task of Windows's Task Scheduler.

use crate::exit::Misuse;
use std::process::Command;

use anyhow::{Result, ensure};
use itertools::Itertools;
use maud::html;

use super::{Job, output_of, run};

/// As a program's C runtime reads it back: backslashes count only before a quote.
fn quoted(word: &str) -> String {
    let pieces = word.split('"').map(|piece| format!("{piece}{}", &piece[piece.trim_end_matches('\\').len()..]));
    format!("\"{}\"", pieces.format("\\\""))
}

/// With S4U the task runs whether or not its user is logged on, shows no window, and stores no password.
pub fn definition(job: &Job) -> Result<String> {
    ensure!(job.minutes <= 31 * 24 * 60, Misuse("Task Scheduler repeats a task at least every 31 days"));
    ensure!(
        job.words.concat().matches('%').count() < 2,
        "Task Scheduler would take what stands between two % for a variable; rename the path"
    );
    let task = html! {
        Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task" {
            Triggers { TimeTrigger {
                Repetition { Interval { "PT" (job.minutes) "M" } }
                StartBoundary { "2020-01-01T00:00:00" }
            } }
            Principals { Principal id="Author" { LogonType { "S4U" } } }
            Settings {
                MultipleInstancesPolicy { "IgnoreNew" }
                DisallowStartIfOnBatteries { "false" }
                StopIfGoingOnBatteries { "false" }
                StartWhenAvailable { "true" }
            }
            Actions Context="Author" { Exec {
                Command { (quoted(&job.words[0])) }
                Arguments { (job.words[1..].iter().map(|word| quoted(word)).join(" ")) }
            } }
        }
    };
    Ok(task.into_string().replace("><", ">\n<"))
}

pub fn install(job: &Job) -> Result<String> {
    let text = format!("\u{feff}<?xml version=\"1.0\" encoding=\"UTF-16\"?>\n{}", definition(job)?);
    // schtasks cannot read a file that is still open here.
    let file = tempfile::NamedTempFile::with_suffix(".xml")?.into_temp_path();
    std::fs::write(&file, text.encode_utf16().flat_map(u16::to_le_bytes).collect_vec())?;
    let created = run(Command::new("schtasks").args(["/Create", "/F", "/TN", &job.name, "/XML"]).arg(&file));
    created.map_err(|error| anyhow::anyhow!("{error:#}; run this as an administrator"))?;
    Ok(format!("the task {}", job.name))
}

pub fn remove(job: &Job) -> Result<bool> {
    if !output_of(Command::new("schtasks").args(["/Query", "/TN", &job.name]))?.status.success() {
        return Ok(false);
    }
    run(Command::new("schtasks").args(["/Delete", "/F", "/TN", &job.name])).map(|()| true)
}

#[cfg(test)]
mod tests {
    #[test]
    fn backslashes_are_doubled_only_before_a_quote() {
        assert_eq!(
            [r"C:\My shop\a.db", r"D:\logs\", r#"a\"b"#].map(super::quoted),
            [r#""C:\My shop\a.db""#, r#""D:\logs\\""#, r#""a\\\"b""#]
        );
    }
}
