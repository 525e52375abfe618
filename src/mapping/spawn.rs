//! Starts the other processes of a mapping, which all run a binary of ours.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde::Serialize;

use crate::support::error::{Result, bail};

/// Tells a process that it is a supervisor, whatever its arguments say. Its value is an `Option<DaemonContext>` as
/// JSON.
pub const SUPERVISOR_VARIABLE: &str = "NBD_INTERNAL_HOLDER";

pub const THIS_BINARY: &str = "/proc/self/exe";

/// A binary of ours, without our standard streams.
fn detached_command(binary: impl AsRef<OsStr>) -> Command {
    let mut program = Command::new(binary);
    program.env_remove(SUPERVISOR_VARIABLE).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    program
}

/// The same, as a supervisor that shows this command line. `context` is the variable's value.
pub fn supervisor_command(command_line: &[OsString], context: &impl Serialize) -> Result<Command> {
    let Some((name, arguments)) = command_line.split_first() else { bail!(Invalid, "the command line is empty") };
    let mut supervisor = detached_command(THIS_BINARY);
    supervisor.arg0(name).args(arguments).env(SUPERVISOR_VARIABLE, serde_json::to_string(context)?);
    Ok(supervisor)
}

/// A binary of ours, to be run with one of its hidden commands.
pub fn hidden_command(binary: impl AsRef<OsStr>, command: &str) -> Command {
    let mut program = detached_command(binary);
    program.arg0("nbd").arg(command);
    program
}
