//! The daemon's socket. Each connection is handed to a process of its own, so a caller outlasts the daemon's restart.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use tracing::warn;

use super::DaemonOptions;
use crate::mapping::spawn::{THIS_BINARY, hidden_command};
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::system::frames;

const FIRST_FRAME_TIME_MAX: Duration = Duration::from_secs(60);
const ACCEPT_RETRY_AFTER: Duration = Duration::from_secs(1);

/// Takes callers from now on.
pub fn listen(options: DaemonOptions) -> Result<()> {
    let path = options.state.0.join(frames::SOCKET_FILE);
    fs::remove_file(&path).unless(Kind::NotFound)?;
    let listener = UnixListener::bind(&path).context(|| "cannot make the socket")?;
    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    thread::spawn(move || {
        for caller in listener.incoming() {
            if let Err(error) = caller.map_err(Into::into).and_then(|caller| admit(caller, options.clone())) {
                warn!("cannot take a caller: {error}");
                thread::sleep(ACCEPT_RETRY_AFTER);
            }
        }
    });
    Ok(())
}

fn admit(caller: UnixStream, options: DaemonOptions) -> Result<()> {
    // The socket has had its mode only since a moment after it was made.
    if getsockopt(&caller, PeerCredentials)?.uid() != 0 {
        bail!(Denied, "it is not root");
    }
    let serve = move || start_process(caller, &options).unwrap_or_else(|error| warn!("cannot serve a caller: {error}"));
    thread::Builder::new().spawn(serve).map(drop).map_err(Into::into)
}

fn start_process(caller: UnixStream, options: &DaemonOptions) -> Result<()> {
    caller.set_read_timeout(Some(FIRST_FRAME_TIME_MAX))?;
    let frame = match frames::receive(&caller) {
        // `nbd map` reads its files once it has found us, and that may fail.
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
        frame => frame?,
    };
    let mut process = match frame {
        (frames::SUPERVISE, command_line) => options.supervisor(&frames::split(&command_line), None)?,
        (frames::ENVIRONMENT, variables) => shim_command(options, &variables),
        _ => bail!(Unsupported, "it is of a later release, or no caller of ours"),
    };
    caller.set_read_timeout(None)?;
    // The next round reaps it.
    process.stdin(OwnedFd::from(caller)).spawn().map(drop).context(|| "cannot start a process")
}

/// The process that runs a shim's command. The shim's variables beat the daemon's.
fn shim_command(options: &DaemonOptions, variables: &[u8]) -> Command {
    let mut command = options.prepare(hidden_command(THIS_BINARY, "shim-command"));
    for variable in frames::split(variables) {
        let mut halves = variable.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        command.envs(halves.next().filter(|name| frames::is_forwarded(name)).zip(halves.next()));
    }
    command.env("NBD_STATE_DIR", &options.state.0);
    command
}
