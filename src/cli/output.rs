//! Writes to standard output and standard error, and formats the tables and JSON of all commands.

use std::io;
use std::path::Path;

use indicatif::HumanCount;
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};

use crate::support::error::Result;
use crate::support::system::caller;

/// The name under which we were started. Callers of rbd-nbd look for its name in messages.
pub fn program() -> &'static str {
    let path = caller::arguments().into_iter().next().unwrap_or_default();
    if Path::new(&path).file_name().is_some_and(|name| name == "rbd-nbd") { "rbd-nbd" } else { "nbd" }
}

/// Writes a line to standard error, after the program's name.
pub fn note(text: &str) {
    let _ = caller::write_stderr(&format!("{}: {text}\n", program()));
}

/// Writes to standard output.
pub fn print(text: &str) -> Result<()> {
    match caller::write_stdout(text) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// Pads cells to their column's width. The first `text_columns` are aligned left, and the others right.
pub fn columns(lines: &[impl AsRef<[String]>], text_columns: usize) -> String {
    let width = |column: usize| lines.iter().map(|line| line.as_ref()[column].chars().count()).max().unwrap_or(0);
    let padded = |(column, cell): (usize, &String)| match width(column) {
        width if column < text_columns => format!("{cell:<width$}"),
        width => format!("{cell:>width$}"),
    };
    lines
        .iter()
        .map(|line| line.as_ref().iter().enumerate().map(padded).collect::<Vec<_>>().join("  ") + "\n")
        .collect()
}

/// A number for a table, with a decimal if it is small.
pub fn figure(value: f64) -> String {
    if value < 99.95 { format!("{value:.1}") } else { HumanCount(value.round() as u64).to_string() }
}

pub fn pretty_json(value: &impl Serialize) -> Result<String> {
    let mut text = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut text, PrettyFormatter::with_indent(b"    ")))?;
    Ok(format!("{}\n", String::from_utf8_lossy(&text)))
}
