//! Finds a server's password: in its URL, in the environment, or in a file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hubcap_model::Dialect;

use crate::server::Server;

/// hubcap's own file has the lines of `.pgpass`, for any engine.
fn own_file() -> Option<PathBuf> {
    std::env::var_os("HUBCAP_PASSFILE").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".hubcap_pass")))
}

/// Where to put a password so that no command line need hold it.
pub fn advice(server: &Server) -> String {
    let file = own_file().map_or("the file that HUBCAP_PASSFILE names".to_owned(), |file| file.display().to_string());
    let host = if server.is_socket() { "localhost".to_owned() } else { server.host.replace(':', "\\:") };
    format!(
        "put the line {host}:{}:{}:{}:PASSWORD in {file}, which only you may read (blanks at its end count)",
        server.port,
        server.database.replace('\\', "\\\\").replace(':', "\\:"),
        server.user
    )
}

/// A file's line names its server, so it goes before a variable, which a node and its hub would share.
pub fn find(server: &Server, is_hub: bool) -> Result<Option<String>> {
    let variable = |name: &str| std::env::var(name).ok();
    if let Some(password) =
        server.password.clone().or_else(|| variable(if is_hub { "HUBCAP_HUB_PASSWORD" } else { "HUBCAP_PASSWORD" }))
    {
        return Ok(Some(password));
    }
    let in_home = |name: &str| Some(dirs::home_dir()?.join(name));
    let is_postgres = server.dialect == Dialect::Postgres;
    let pgpass =
        std::env::var_os("PGPASSFILE").map(PathBuf::from).or_else(|| in_home(".pgpass")).filter(|_| is_postgres);
    for file in [own_file(), pgpass].into_iter().flatten().filter(|file| file.exists()) {
        if let Some(password) = read_private(&file)?.lines().find_map(|line| password_in(line, server)) {
            return Ok(Some(password));
        }
    }
    match server.dialect {
        Dialect::Postgres => return Ok(variable("PGPASSWORD")),
        Dialect::Firebird => return Ok(variable("ISC_PASSWORD")),
        _ => {}
    }
    let options = in_home(".my.cnf").and_then(|file| ini::Ini::load_from_file_noescape(file).ok());
    let client = options.as_ref().and_then(|options| options.section(Some("client")));
    let client = client.filter(|client| client.get("user").is_none_or(|user| user == server.user));
    Ok(variable("MYSQL_PWD").or_else(|| Some(client?.get("password")?.to_owned())))
}

fn read_private(file: &Path) -> Result<String> {
    #[cfg(unix)]
    anyhow::ensure!(
        std::os::unix::fs::PermissionsExt::mode(&file.metadata()?.permissions()) & 0o077 == 0,
        "others can read the password file {0}; run `chmod 600 {0}`",
        file.display()
    );
    let text =
        std::fs::read_to_string(file).with_context(|| format!("cannot read the password file {}", file.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// `host:port:database:user:password`, where `*` matches anything and `\` escapes.
fn password_in(line: &str, server: &Server) -> Option<String> {
    let (mut fields, mut letters) = (vec![String::new()], line.chars());
    while let Some(letter) = letters.next() {
        match letter {
            ':' if fields.len() < 5 => fields.push(String::new()),
            '\\' => fields.last_mut()?.push(letters.next().unwrap_or('\\')),
            _ => fields.last_mut()?.push(letter),
        }
    }
    let [host, port, database, user, password] = <[String; 5]>::try_from(fields).ok()?;
    let matches = |pattern: &str, actual: &str| pattern.trim() == "*" || pattern.trim() == actual;
    let is_host =
        matches(&host.to_lowercase(), &server.host.to_lowercase()) || (server.is_socket() && host == "localhost");
    (is_host
        && matches(&port, &server.port.to_string())
        && matches(&database, &server.database)
        && matches(&user, &server.user))
    .then_some(password)
}
