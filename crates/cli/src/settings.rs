//! `hubcap.toml`. Its keys become flags, so that they are checked as flags are, and those that were typed win.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Command};
use itertools::Itertools;
use toml::{Table, Value};

const FILE_NAME: &str = "hubcap.toml";
/// These mean something else to each command, so at the top of the file they are `install`'s.
const INSTALLS_OWN: [&str; 2] = ["node", "all"];

/// Adds the file's flags to `typed`. Also returns the file, if there is one.
pub fn complete(program: &Command, mut typed: Vec<OsString>) -> Result<(Vec<OsString>, Option<PathBuf>)> {
    let lenient = program.clone().ignore_errors(true).try_get_matches_from(&typed).ok();
    let Some(matches) = lenient.filter(|matches| matches.subcommand().is_some()) else { return Ok((typed, None)) };
    let levels = std::iter::successors(matches.subcommand(), |(_, given)| given.subcommand()).collect_vec();
    let named = std::iter::once(&matches)
        .chain(levels.iter().map(|(_, given)| *given))
        .find_map(|given| given.try_get_one::<PathBuf>("config").ok().flatten());
    let usual =
        [Some(PathBuf::from(FILE_NAME)), dirs::config_dir().map(|folder| folder.join("hubcap").join(FILE_NAME))];
    let Some(path) = named.cloned().or_else(|| usual.into_iter().flatten().find(|path| path.exists())) else {
        return Ok((typed, None));
    };
    let path = std::path::absolute(path)?;
    let mut splice = || {
        let (file, folder) = (read_table(&path)?, path.parent().unwrap_or(&path));
        let (mut command, mut next) = (program, 1);
        for (name, given) in &levels {
            command = command.find_subcommand(name).context("there is no such command")?;
            let settings = settings_for(program, command, &file)?.into_iter();
            let flags: Vec<_> = settings
                .filter(|(arg, _)| !is_overruled(command, given, arg))
                .map(|(arg, value)| as_flags(arg, &value, folder))
                .flatten_ok()
                .try_collect()?;
            let place = (next..typed.len()).find(|at| typed[*at] == *name && typed[at - 1] != "--config");
            let after_name = place.map_or(typed.len(), |at| at + 1);
            next = after_name + flags.len();
            typed.splice(after_name..after_name, flags);
        }
        anyhow::Ok(())
    };
    splice().with_context(|| path.display().to_string())?;
    Ok((typed, Some(path)))
}

/// Whether `arg` was typed, or a flag that excludes it.
fn is_overruled(command: &Command, given: &ArgMatches, arg: &Arg) -> bool {
    // A group learns of its flags only when its command is built.
    let mut command = command.clone();
    command.build();
    let is_typed = |other: &&Arg| {
        given.ids().contains(other.get_id())
            && given.value_source(other.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    let conflicts = |a: &Arg, b: &Arg| {
        let has_both = |group: &ArgGroup| [a, b].iter().all(|arg| group.get_args().contains(arg.get_id()));
        command.get_arg_conflicts_with(a).contains(&b)
            || command.get_groups().any(|group| !group.clone().is_multiple() && has_both(group))
    };
    command.get_arguments().filter(is_typed).any(|other| other == arg || conflicts(arg, other) || conflicts(other, arg))
}

fn read_table(path: &Path) -> Result<Table> {
    let bytes = std::fs::read(path)?;
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!has_errors, "it is not in UTF-8; save it as that");
    // The error's own display quotes the line, which may have a password.
    text.parse().map_err(|error: toml::de::Error| {
        let line = error.span().map_or(0, |span| text[..span.start].matches('\n').count()) + 1;
        anyhow::anyhow!(
            "line {line}: {}. Text goes in quotes, and a path with backslashes in single quotes.",
            error.message()
        )
    })
}

fn plain(key: &str) -> String {
    key.trim().trim_start_matches('-').to_lowercase().replace('_', "-")
}

fn flag<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| arg.get_long() == Some(&plain(key)))
}

/// Checks the whole file, and returns what is for `command`. Its section goes before the top of the file.
fn settings_for<'a>(program: &'a Command, command: &'a Command, file: &Table) -> Result<Vec<(&'a Arg, Value)>> {
    let (mut own, mut common) = (Vec::new(), Vec::new());
    for (key, value) in file {
        if let Value::Table(section) = value {
            own.extend(section_for(program, &[], key, section, command)?);
            continue;
        }
        ensure!(
            program.get_subcommands().any(|known| flag(known, key).is_some()),
            "unknown key {key}; a key is the name of a flag, without its dashes"
        );
        // A second word's flags, such as `--for` and `--key`, mean something else than a command's of the same name.
        let is_command = program.get_subcommands().any(|known| std::ptr::eq(known, command));
        let is_for_it = command.get_name() == "install" || (is_command && !INSTALLS_OWN.contains(&plain(key).as_str()));
        common.extend(flag(command, key).filter(|_| is_for_it).map(|arg| (arg, value.clone())));
    }
    if let Some((arg, _)) =
        [&own, &common].into_iter().find_map(|settings| settings.iter().duplicates_by(|(arg, _)| arg.get_id()).next())
    {
        bail!("{} is set twice, in two spellings; delete one", arg.get_long().unwrap_or_default());
    }
    Ok(own.into_iter().chain(common).unique_by(|(arg, _)| arg.get_id()).collect())
}

/// Checks the section `name` of `parent`, whose words are `above`, and those in it. Returns what is for `command`.
fn section_for<'a>(
    parent: &'a Command,
    above: &[&str],
    name: &str,
    section: &Table,
    command: &Command,
) -> Result<Vec<(&'a Arg, Value)>> {
    let words = [above, &[name]].concat();
    let (title, spelled) = (words.join("."), words.iter().map(|word| plain(word)).join(" "));
    let meant = parent
        .find_subcommand(plain(name))
        .with_context(|| format!("unknown section [{title}]; a section is named after a command"))?;
    let mut settings = Vec::new();
    for (key, value) in section {
        if let Value::Table(inner) = value {
            settings.extend(section_for(meant, &words, key, inner, command)?);
            continue;
        }
        let arg = flag(meant, key)
            .with_context(|| format!("unknown key {key} in [{title}]; `hubcap help {spelled}` lists its flags"))?;
        settings.extend(std::ptr::eq(meant, command).then(|| (arg, value.clone())));
    }
    Ok(settings)
}

/// A path starts from the file's `folder`, since a scheduler starts in another.
fn as_flags(arg: &Arg, value: &Value, folder: &Path) -> Result<Vec<OsString>> {
    let name = arg.get_long().unwrap_or_default();
    let text = match (value, arg.get_action()) {
        (Value::Boolean(is_set), ArgAction::SetTrue) => {
            return Ok(is_set.then(|| format!("--{name}").into()).into_iter().collect());
        }
        (_, ArgAction::SetTrue) => bail!("{name} is true or false, without quotes"),
        (Value::Array(values), ArgAction::Append) => {
            return values.iter().map(|value| as_flags(arg, value, folder)).flatten_ok().collect();
        }
        (Value::String(text), _) => text.trim().to_owned(),
        (Value::Integer(number), _) => number.to_string(),
        _ => bail!("{name} takes one value, in quotes"),
    };
    ensure!(
        !text.contains(char::is_control),
        "a backslash in {name} was taken for an escape; put the value in single quotes"
    );
    let is_path = arg.get_value_parser().type_id() == clap::value_parser!(PathBuf).type_id()
        || (["hub", "against"].contains(&name) && (Path::new(&text).is_absolute() || !text.contains(':')));
    ensure!(!(is_path && text.starts_with('~')), "only a shell knows what ~ in {name} means; write the path out");
    let mut flag = OsString::from(format!("--{name}="));
    flag.push(if is_path { folder.join(text) } else { text.into() });
    Ok(vec![flag])
}
