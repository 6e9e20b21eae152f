//! A service and its timer: the system's for root, and otherwise the user's.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Job, run};

/// Each file's name and text.
pub fn units(job: &Job) -> [(String, String); 2] {
    let quoted = |(at, word): (usize, &String)| {
        let word = word.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%");
        // Variables are not expanded in the program's path.
        format!("\"{}\"", if at == 0 { word } else { word.replace('$', "$$") })
    };
    let (Job { name, minutes, .. }, command) = (job, job.words.iter().enumerate().map(quoted).join(" "));
    let service = format!(
        "[Unit]\nDescription=hubcap sync\n\n[Service]\nType=oneshot\nExecStart={command}\nSuccessExitStatus=3 4\n"
    );
    let timer = format!(
        "[Unit]\nDescription=hubcap sync\n\n[Timer]\nOnActiveSec=10s\nOnUnitActiveSec={minutes}min\nAccuracySec=5s\n\n[Install]\nWantedBy=timers.target\n"
    );
    [(format!("{name}.service"), service), (format!("{name}.timer"), timer)]
}

fn is_root() -> bool {
    #[cfg(unix)]
    return rustix::process::geteuid().is_root();
    #[cfg(not(unix))]
    false
}

fn folder() -> Result<PathBuf> {
    if is_root() {
        return Ok(PathBuf::from("/etc/systemd/system"));
    }
    Ok(dirs::config_dir().context("this user has no configuration folder")?.join("systemd").join("user"))
}

fn systemctl(words: &[&str]) -> Result<()> {
    run(Command::new("systemctl").args((!is_root()).then_some("--user")).args(words))
}

pub fn install(job: &Job) -> Result<String> {
    let (folder, units) = (folder()?, units(job));
    // Nothing is left behind where systemd does not run.
    systemctl(&["daemon-reload"])?;
    std::fs::create_dir_all(&folder)?;
    units.iter().try_for_each(|(name, text)| std::fs::write(folder.join(name), text))?;
    let timer = &units[1].0;
    [&["daemon-reload"][..], &["enable", timer], &["restart", timer]].into_iter().try_for_each(systemctl)?;
    let advice = if is_root() { "" } else { "; `loginctl enable-linger` keeps it going while you are logged out" };
    Ok(format!("{}{advice}", folder.join(timer).display()))
}

pub fn remove(job: &Job) -> Result<bool> {
    let (folder, units) = (folder()?, units(job));
    if !folder.join(&units[1].0).exists() {
        return Ok(false);
    }
    systemctl(&["disable", "--now", &units[1].0])?;
    units.iter().try_for_each(|(name, _)| std::fs::remove_file(folder.join(name)))?;
    systemctl(&["daemon-reload"]).map(|()| true)
}
