//! Processes as the kernel shows them.

use std::ffi::{CString, OsString};
use std::fmt::Display;
use std::fs::{self, File};
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::RawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use nix::sys::mman::{MlockAllFlags, mlockall};
use nix::unistd::{close, setsid};

use super::syscall::{PidFd, set_io_flusher, unread_bytes};
use crate::support::error::{Context, Result, bail};
use crate::support::system::frames;

/// The arguments of a process, given by its id or as `self`. There are none once it has ended.
pub fn command_line(process: impl Display) -> Vec<OsString> {
    frames::split(&fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default())
}

/// Whether there is such a process, and it has not ended.
pub fn is_alive(pid: u32) -> bool {
    !command_line(pid).is_empty()
}

/// The ids of all processes that we can see.
pub fn all() -> Result<Vec<u32>> {
    numbers_in("/proc")
}

/// A process's descriptors, and what each leads to.
pub fn open_files(pid: u32) -> impl Iterator<Item = (RawFd, PathBuf)> {
    let numbers = numbers_in(&format!("/proc/{pid}/fd")).unwrap_or_default().into_iter();
    numbers.filter_map(move |number| Some((number as RawFd, fs::read_link(format!("/proc/{pid}/fd/{number}")).ok()?)))
}

/// Whether a process that we can see, other than `except`, has this device open.
pub fn any_has_open(node: &Path, except: Option<u32>) -> Result<bool> {
    Ok(all()?.into_iter().filter(|pid| Some(*pid) != except).any(|pid| open_files(pid).any(|(_, file)| file == node)))
}

/// Shuts down those Unix sockets of a process in which a page or more of input is waiting. It needs Linux 5.6.
pub fn shut_down_unread_sockets(pid: u32) -> Result<()> {
    const UNREAD_BYTES_MIN: u64 = 4096;
    let process = PidFd::open(pid)?;
    let mut result = Ok(());
    // Closing a copy of any other file could wait for its file system.
    for (number, _) in open_files(pid).filter(|(_, file)| file.as_os_str().as_encoded_bytes().starts_with(b"socket:")) {
        match process.copy_descriptor(number).map(UnixStream::from) {
            Ok(socket)
                if socket.peer_addr().is_ok() && unread_bytes(&socket).is_ok_and(|bytes| bytes >= UNREAD_BYTES_MIN) =>
            {
                socket.shutdown(Shutdown::Both)?
            }
            Ok(_) => {}
            Err(errno) => result = Err(errno.into()),
        }
    }
    result
}

fn numbers_in(folder: &str) -> Result<Vec<u32>> {
    let entries = fs::read_dir(folder).context(|| folder)?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
}

/// Detaches a process that has just started, and has opened nothing, from its caller: from the terminal, and from
/// pipes and locks that would otherwise last as long as it does. It takes the name that its command line shows.
pub fn become_daemon() -> Result<()> {
    setsid()?;
    let inherited = numbers_in("/proc/self/fd")?.into_iter().filter(|descriptor| *descriptor > 2);
    // One of them was the listing's own.
    for descriptor in inherited {
        let _ = close(descriptor as RawFd);
    }
    let program = command_line("self").into_iter().next().unwrap_or_default();
    let name = Path::new(&program).file_name().unwrap_or_default().as_encoded_bytes();
    Ok(nix::sys::prctl::set_name(&CString::new(name).unwrap_or_default())?)
}

/// For a process that dirty pages wait for, and its later threads and children. Its allocations then neither start
/// write-back nor are throttled behind its own device, and the OOM killer takes it last.
pub fn shield_from_memory_pressure() -> Result<()> {
    let score = fs::write("/proc/self/oom_score_adj", "-999").context(|| "cannot lower the OOM score");
    set_io_flusher().context(|| "cannot set PR_SET_IO_FLUSHER (it needs Linux 5.6 and CAP_SYS_RESOURCE)").and(score)
}

/// Keeps the code that this process has used in memory. Among dirty pages it is all that reclaim could take, over and
/// over, and those pages would wait for it.
pub fn pin_code() -> Result<()> {
    let pinned = mlockall(MlockAllFlags::MCL_CURRENT | MlockAllFlags::from_bits_retain(nix::libc::MCL_ONFAULT));
    pinned.context(|| "cannot lock the worker's code in memory (it needs CAP_IPC_LOCK)")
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
