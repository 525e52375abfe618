//! The life of a mapped device.
//!
//! A mapping is two processes and a folder. The *holder* is what `map` leaves behind: it connects the device, so its
//! pid is the one in sysfs, and never talks to Ceph. Its child, the *worker*, serves the I/O. The folder says which
//! image the device is, and keeps the worker's dirty pages. `unmap` needs neither process to be alive.

mod attach;
mod channel;
mod folder;
mod holder;
mod hook;
mod host;
mod label;
mod unmap;
mod worker;

pub use attach::check_vacant;
pub use folder::StateDir;
pub use holder::{Place, Request, hold, hold_if_asked, map};
pub use hook::Program;
pub use host::{Host, Invocation, Mapping, Target};
pub use unmap::{Unmapped, detach, sync_device, unmap};
pub use worker::work;

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// Tells a process that it is a holder, whatever its arguments say.
const HOLDER_VARIABLE: &str = "NBD_INTERNAL_HOLDER";

/// This very binary, with no tie to our standard streams.
fn this_program() -> Command {
    let mut program = Command::new("/proc/self/exe");
    program.env_remove(HOLDER_VARIABLE).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    program
}

/// This very binary, to be run with one of its hidden commands.
fn helper(command: &str) -> Command {
    let mut helper = this_program();
    helper.arg0("nbd").arg(command);
    helper
}
