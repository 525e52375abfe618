//! Starts the other processes of a mapping, which all run a binary of ours.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// Tells a process that it is a supervisor, whatever its arguments say.
pub const SUPERVISOR_VARIABLE: &str = "NBD_INTERNAL_HOLDER";

pub const THIS_BINARY: &str = "/proc/self/exe";

/// A binary of ours, without our standard streams.
pub fn detached_command(binary: impl AsRef<OsStr>) -> Command {
    let mut program = Command::new(binary);
    program.env_remove(SUPERVISOR_VARIABLE).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    program
}

/// The same, to be run with one of its hidden commands.
pub fn hidden_command(binary: impl AsRef<OsStr>, command: &str) -> Command {
    let mut program = detached_command(binary);
    program.arg0("nbd").arg(command);
    program
}
