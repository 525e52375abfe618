//! This process as the kernel sees it.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};

use crate::error::{Context, Result, bail};

/// Forks, and returns true in the child, which has a session of its own and `/dev/null` as its standard streams.
/// It keeps the command line, by which callers find a mapping.
pub fn daemonize() -> Result<bool> {
    if fs::read_dir("/proc/self/task")?.count() != 1 {
        bail!(Io, "cannot fork a process that has threads");
    }
    let null = File::options().read(true).write(true).open("/dev/null")?;
    // SAFETY: only a fork keeps the command line. There is one thread, so the child inherits no lock that is held.
    if let ForkResult::Parent { .. } = unsafe { fork()? } {
        return Ok(false);
    }
    setsid()?;
    [dup2_stdin, dup2_stdout, dup2_stderr].iter().try_for_each(|redirect| redirect(&null))?;
    Ok(true)
}

/// Overwrites these bytes of `/proc/self/cmdline`, which every user can read, with `x`.
pub fn blank_command_line(bytes: Range<usize>) -> Result<()> {
    /// In `/proc/self/stat`, counted from the field after the command's name.
    const ARG_START_FIELD: usize = 45;
    let blank = || -> Result<()> {
        let stat = fs::read_to_string("/proc/self/stat")?;
        let field = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(ARG_START_FIELD));
        let Some(start) = field.and_then(|start| start.parse::<u64>().ok()) else {
            bail!(Io, "its address is unknown")
        };
        let memory = File::options().write(true).open("/proc/self/mem")?;
        Ok(memory.write_all_at(&vec![b'x'; bytes.len()], start + bytes.start as u64)?)
    };
    blank().context(|| "cannot hide the key in the command line (use --keyfile)")
}
