//! Helpers for the operating system that several folders need: running programs, polling, and reading files.
//!
//! `tool` runs a program, `redact` removes Ceph keys from what it prints, and `versioned` reads the JSON files that
//! carry a format number. `caller` has the files and the output of whoever has started the command, which `frames`
//! carries if that is the daemon's shim. They use only `error` and `spec`.

pub mod caller;
pub mod frames;
mod redact;
pub mod tool;
pub mod versioned;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

pub use redact::{redact, redact_words};

use crate::support::error::{Result, bail};
use crate::support::spec::human_size;

/// Polls `done`, and returns whether it came true within `time`. The kernel has no event for most of what we wait for.
pub fn wait_until(time: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() >= time {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}

/// Runs `act` with a short path for a file in `folder`, since a socket's path is limited to 107 bytes.
pub fn by_short_path<T>(folder: &Path, name: &str, act: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(folder)?;
    act(&format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()))
}

/// Runs blocking work off the event loop.
pub async fn off_loop<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::from)?
}

/// The text of one of the caller's files, or for `-` of its standard input.
pub fn read_input(path: &Path, bytes_max: u64) -> Result<String> {
    let source = if path == Path::new("-") { caller::stdin() } else { caller::open(path) }?;
    match io::read_to_string(source.take(bytes_max + 1))? {
        text if text.len() as u64 > bytes_max => bail!(Invalid, "such a file has at most {}", human_size(bytes_max)),
        text => Ok(text),
    }
}
