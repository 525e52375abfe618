//! The life of a mapped device.
//!
//! A mapping is two processes and a folder. The *holder* is what `map` leaves behind: it connects the device, so its
//! pid is the one in sysfs, and never talks to Ceph. Its child, the *worker*, serves the I/O. The folder says which
//! image the device is, and keeps the worker's dirty pages. `unmap` needs neither process to be alive.

mod channel;
mod folder;
mod holder;
mod hook;
mod unmap;
mod worker;

pub use folder::{Record, StateDir};
pub use holder::{Request, map};
pub use hook::Program;
pub use unmap::{Target, Unmapped, sync_device, unmap};
pub use worker::work;

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// This very binary, to be run with one of its hidden commands.
fn helper(command: &str) -> Command {
    let mut helper = Command::new("/proc/self/exe");
    helper.arg0("nbd").arg(command).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    helper
}

/// Whether `done` came true within `time`.
fn wait_until(time: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() >= time {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}
