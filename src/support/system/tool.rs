//! Runs the system's programs.

use std::ffi::OsString;
use std::io::Write;
use std::process::{Command, Output, Stdio};

use super::redact;
use crate::support::error::{Context, Kind, Result, bail};

/// How a program ended.
pub struct ToolOutput {
    /// Its exit status.
    pub status: i32,
    /// Its standard output.
    pub output: String,
}

/// Our PATH, and then the folders that cron and users other than root seldom have.
pub fn search_path() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    path.push(if path.is_empty() { "/usr/sbin:/sbin" } else { ":/usr/sbin:/sbin" });
    path
}

/// Runs a program that reads `input`. What it has printed may hold a key, and must not be passed on.
pub fn capture(command: &mut Command, input: &str) -> Result<Output> {
    let name = command.get_program().display().to_string();
    let (reader, mut writer) = std::io::pipe()?;
    writer.write_all(input.as_bytes())?;
    drop(writer);
    let ended = command.env("PATH", search_path()).stdin(reader).stdout(Stdio::piped()).output();
    let Some(ended) = ended.unless(Kind::NotFound).context(|| format!("cannot run {name}"))? else {
        let package = match &*name {
            "mkfs.xfs" => "xfsprogs",
            name if name.starts_with("mkfs.") => "e2fsprogs",
            "rbd" => "ceph-common",
            "modprobe" => "kmod",
            "dmsetup" => "dmsetup",
            "busctl" => "systemd",
            _ => "util-linux",
        };
        bail!(NotFound, "cannot run {name}; install {package}")
    };
    Ok(ended)
}

/// Runs a program that reads `input`, and needs no Ceph key. A status that is not `expected` is an error that quotes
/// what it said.
pub fn run(command: &mut Command, input: &str, expected: &[i32]) -> Result<ToolOutput> {
    let ended = capture(command.env_remove("CEPH_ARGS"), input)?;
    let name = command.get_program().display();
    let [output, errors] = [ended.stdout, ended.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    match ended.status.code() {
        Some(status) if expected.contains(&status) => Ok(ToolOutput { status, output }),
        _ => bail!(Io, "{name} failed ({}): {}", ended.status, redact(&format!("{errors}{output}")).trim()),
    }
}
