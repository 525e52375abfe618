//! What is said on the daemon's socket. The shim includes this file, so it may use only the standard library.
//!
//! A frame is a tag, a little-endian length of four bytes, and that many bytes. The two sides may be different
//! releases, so no tag may change its meaning.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

/// The state folder, unless `NBD_STATE_DIR` names another.
pub const DEFAULT_STATE_DIR: &str = "/run/nbd";
/// The socket's name in the state folder.
pub const SOCKET_FILE: &str = "daemon";
/// The longest frame, and so the largest file that a caller can be asked for.
pub const FRAME_BYTES_MAX: usize = 1 << 20;

/// From `nbd`, as its only frame: the command line that its supervisor is to show. It then talks to that supervisor.
pub const SUPERVISE: u8 = b'S';
/// From the shim, first: its variables, as `NAME=VALUE`.
pub const ENVIRONMENT: u8 = b'E';
/// From the shim, second: its command line.
pub const ARGUMENTS: u8 = b'A';
/// To the shim: the path of one of its files.
pub const READ: u8 = b'R';
/// The answer, with the file's content.
pub const CONTENT: u8 = b'C';
/// The other answer, with the error's number in decimal.
pub const ERRNO: u8 = b'F';
/// To the shim: text for its standard output.
pub const STDOUT: u8 = b'1';
/// The same for standard error.
pub const STDERR: u8 = b'2';
/// To the shim, last: its exit status, as one byte.
pub const EXIT: u8 = b'X';

/// Whether a variable is one that the shim passes on.
pub fn is_forwarded(name: &OsStr) -> bool {
    let name = name.as_bytes();
    name.starts_with(b"NBD_") && !name.starts_with(b"NBD_INTERNAL_")
        || [&b"CEPH_ARGS"[..], b"CEPH_CONF", b"CEPH_KEYRING", b"HOME"].contains(&name)
}

/// Connects to the daemon of a state folder. `None` means that none is running.
pub fn connect(state_dir: &Path) -> io::Result<Option<UnixStream>> {
    let path = state_dir.join(SOCKET_FILE);
    // It is going to be sent keys.
    let connected = path.metadata().and_then(|socket| match socket.uid() {
        0 => UnixStream::connect(&path),
        _ => Err(io::Error::other("its socket does not belong to root")),
    });
    use io::ErrorKind::{ConnectionRefused, NotADirectory, NotFound};
    match connected {
        Err(error) if [NotFound, NotADirectory, ConnectionRefused].contains(&error.kind()) => Ok(None),
        connected => connected.map(Some),
    }
}

fn check_length(length: usize) -> io::Result<usize> {
    if length > FRAME_BYTES_MAX { Err(io::Error::other("a message is longer than 1 MiB")) } else { Ok(length) }
}

/// Sends one frame.
pub fn send(mut socket: &UnixStream, tag: u8, payload: &[u8]) -> io::Result<()> {
    let length = check_length(payload.len())? as u32;
    socket.write_all(&[&[tag][..], &length.to_le_bytes()].concat()).and_then(|()| socket.write_all(payload))
}

/// Receives one frame, and not a byte more.
pub fn receive(mut socket: &UnixStream) -> io::Result<(u8, Vec<u8>)> {
    let mut header = [0; 5];
    socket.read_exact(&mut header)?;
    let [tag, length @ ..] = header;
    let mut payload = vec![0; check_length(u32::from_le_bytes(length) as usize)?];
    socket.read_exact(&mut payload).map(|()| (tag, payload))
}

/// A list of words as one payload, in which each ends with a NUL, as in `/proc/PID/cmdline`.
pub fn join(words: &[OsString]) -> Vec<u8> {
    words.iter().flat_map(|word| [word.as_bytes(), b"\0"]).flatten().copied().collect()
}

/// The words of such a payload.
pub fn split(payload: &[u8]) -> Vec<OsString> {
    let words = payload.strip_suffix(b"\0").into_iter().flat_map(|words| words.split(|byte| *byte == 0));
    words.map(|word| OsStr::from_bytes(word).into()).collect()
}
