//! The life of a mapped device.
//!
//! A mapping is two processes and a folder. The *holder* is what `map` leaves behind: it connects the device, so its
//! pid is the one in sysfs, and never talks to Ceph. Its child, the *worker*, serves the I/O, and is replaced if it dies.
//! The folder says which image the device is, and keeps the worker's dirty pages. `unmap` needs neither process to be
//! alive.

mod attach;
mod channel;
mod crew;
mod deferred;
mod disconnect;
mod folder;
mod health;
mod holder;
mod hook;
mod host;
mod label;
mod launch;
mod lineage;
mod link;
mod orders;
mod request;
mod resize;
mod restart;
mod socket;
mod supervisor;
mod systemd;
mod task;
mod unmap;
mod worker;

pub use attach::check_vacant;
pub use deferred::unmap_when_idle;
pub use folder::{StateDir, advise};
pub use health::Restarts;
pub use holder::supervise;
pub use hook::Program;
pub use host::{Host, Invocation, Mapping, Target};
pub use launch::{map, map_on_behalf, supervise_if_asked};
pub use link::{LINKS, device_of, link_of, misleading_link};
pub use request::{MapRequest, Place};
pub use restart::restart;
pub use task::run_task;
pub use unmap::{detach, unmap, unmap_or_defer};
pub use worker::work;

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// Tells a process that it is a holder, whatever its arguments say.
const HOLDER_VARIABLE: &str = "NBD_INTERNAL_HOLDER";

const THIS_BINARY: &str = "/proc/self/exe";

/// A binary of ours, with no tie to our standard streams.
fn untied(binary: impl AsRef<OsStr>) -> Command {
    let mut program = Command::new(binary);
    program.env_remove(HOLDER_VARIABLE).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    program
}

/// The same, to be run with one of its hidden commands.
fn helper(binary: impl AsRef<OsStr>, command: &str) -> Command {
    let mut helper = untied(binary);
    helper.arg0("nbd").arg(command);
    helper
}
