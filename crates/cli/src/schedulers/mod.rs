//! The systems that start a sync at intervals. Each gives the text of a job, and can install and remove it.

mod cron;
mod systemd;
mod tasks;

use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};

pub struct Job {
    /// The same for every schedule of one node.
    pub name: String,
    pub minutes: u64,
    /// The program and its arguments.
    pub words: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Scheduler {
    Cron,
    Systemd,
    #[value(name = "task-scheduler")]
    Tasks,
}

impl Scheduler {
    pub fn of_this_machine() -> Self {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let has_cron = std::env::split_paths(&path).any(|folder| folder.join("crontab").is_file());
        match () {
            () if cfg!(windows) => Self::Tasks,
            () if !has_cron && Path::new("/run/systemd/system").exists() => Self::Systemd,
            () => Self::Cron,
        }
    }

    pub fn text(self, job: &Job) -> Result<String> {
        match self {
            Self::Cron => cron::line(job),
            Self::Systemd => {
                Ok(systemd::units(job).map(|(name, text)| format!("# {name}\n{}", text.trim_end())).join("\n\n"))
            }
            Self::Tasks => tasks::definition(job),
        }
    }

    /// Returns where the job is, for people.
    pub fn install(self, job: &Job) -> Result<String> {
        match self {
            Self::Cron => cron::replace(job, Some(cron::line(job)?)).map(|_| "this user's crontab".to_owned()),
            Self::Systemd => systemd::install(job),
            Self::Tasks => tasks::install(job),
        }
    }

    /// Says whether there was such a job.
    pub fn remove(self, job: &Job) -> Result<bool> {
        match self {
            Self::Cron => cron::replace(job, None),
            Self::Systemd => systemd::remove(job),
            Self::Tasks => tasks::remove(job),
        }
    }
}

fn output_of(command: &mut Command) -> Result<Output> {
    let program = command.get_program().display().to_string();
    command
        .env("LC_ALL", "C")
        .output()
        .with_context(|| format!("cannot run {program}; install it, or name another scheduler with --with"))
}

fn run(command: &mut Command) -> Result<()> {
    let output = output_of(command)?;
    ensure!(
        output.status.success(),
        "{} failed: {}",
        command.get_program().display(),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
