//! Whoever has started this command: its arguments, its files and its output.
//!
//! They are usually this process's own. For a command that the daemon runs, they are those of the shim at the other end
//! of a socket, which may be in another container.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, OnceLock};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use zeroize::Zeroizing;

use super::frames;
use crate::support::error::{Result, bail};

struct Shim {
    socket: Mutex<UnixStream>,
    arguments: Vec<OsString>,
    /// As our pid namespace numbers it.
    pid: u32,
}

static SHIM: OnceLock<Shim> = OnceLock::new();

fn shim_socket() -> Option<MutexGuard<'static, UnixStream>> {
    SHIM.get().map(|shim| shim.socket.lock().expect("a panic aborts"))
}

/// Makes the shim on this socket the caller.
pub fn use_shim(socket: UnixStream) -> Result<()> {
    let (frames::ARGUMENTS, arguments) = frames::receive(&socket)? else {
        bail!(Invalid, "the shim has sent no command line")
    };
    let pid = getsockopt(&socket, PeerCredentials)?.pid() as u32;
    SHIM.get_or_init(|| Shim { socket: socket.into(), arguments: frames::split(&arguments), pid });
    Ok(())
}

/// Whether the caller is a shim.
pub fn is_shim() -> bool {
    SHIM.get().is_some()
}

/// The process that shows its command line.
pub fn pid() -> u32 {
    SHIM.get().map_or_else(std::process::id, |shim| shim.pid)
}

/// Its command line, with the program's name.
pub fn arguments() -> Vec<OsString> {
    SHIM.get().map_or_else(|| std::env::args_os().collect(), |shim| shim.arguments.clone())
}

/// Opens one of its files.
pub fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    let Some(socket) = shim_socket() else { return Ok(Box::new(File::open(path)?)) };
    frames::send(&socket, frames::READ, path.as_os_str().as_bytes())?;
    match frames::receive(&socket)? {
        (frames::CONTENT, content) => Ok(Box::new(io::Cursor::new(Zeroizing::new(content)))),
        (frames::ERRNO, number) => {
            Err(io::Error::from_raw_os_error(String::from_utf8_lossy(&number).parse().unwrap_or(0)))
        }
        _ => Err(io::Error::other("the shim's answer makes no sense")),
    }
}

/// Opens its standard input.
pub fn stdin() -> io::Result<Box<dyn Read>> {
    if is_shim() { open("/dev/stdin".as_ref()) } else { Ok(Box::new(io::stdin())) }
}

fn write(tag: u8, mut own: impl Write, text: &str) -> io::Result<()> {
    match shim_socket() {
        Some(socket) => {
            text.as_bytes().chunks(frames::FRAME_BYTES_MAX).try_for_each(|part| frames::send(&socket, tag, part))
        }
        None => own.write_all(text.as_bytes()),
    }
}

/// Writes to its standard output.
pub fn write_stdout(text: &str) -> io::Result<()> {
    write(frames::STDOUT, io::stdout(), text)
}

/// Writes to its standard error.
pub fn write_stderr(text: &str) -> io::Result<()> {
    write(frames::STDERR, io::stderr(), text)
}

/// Ends the output. A shim then exits with `status`.
pub fn finish(status: i32) {
    let _ = match shim_socket() {
        Some(socket) => frames::send(&socket, frames::EXIT, &[status as u8]),
        None => io::stdout().flush(),
    };
}
