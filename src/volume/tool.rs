//! Runs the system's programs.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::error::{Context, Result, bail};

/// How a program ended.
pub struct Outcome {
    pub status: i32,
    pub output: String,
}

/// Runs a program that reads `input`. A status that is not `expected` is an error that quotes what it said.
pub fn run(command: &mut Command, input: &str, expected: &[i32]) -> Result<Outcome> {
    let name = command.get_program().display().to_string();
    let (reader, mut writer) = std::io::pipe()?;
    writer.write_all(input.as_bytes())?;
    drop(writer);
    let ended = command.stdin(reader).stdout(Stdio::piped()).output().context(|| format!("cannot run {name}"))?;
    let [output, errors] = [ended.stdout, ended.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    match ended.status.code() {
        Some(status) if expected.contains(&status) => Ok(Outcome { status, output }),
        _ => bail!(Io, "{name} failed ({}): {}", ended.status, format!("{errors}{output}").trim()),
    }
}
