//! Starts the supervisor as a process of its own. Both sides are here: the command that waits, and the new process.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use nix::unistd::dup2_stdin;
use serde::{Deserialize, Serialize};

use super::supervise;
use crate::mapping::MapRequest;
use crate::mapping::channel::Channel;
use crate::mapping::spawn::{SUPERVISOR_VARIABLE, THIS_BINARY, detached_command};
use crate::nbd::kernel::{self, Device, process};
use crate::support::error::{Context, Result, bail};
use crate::support::log;

/// What a supervisor tells the command that has started it.
#[derive(Serialize, Deserialize)]
enum StartupMessage {
    Warning(String),
    Ended(Result<Device>),
}

/// Starts a supervisor, and returns once its device can be used. Callers of rbd-nbd find a mapping by its process, so
/// that shows `command_line`, which must have no key in it.
pub fn map(request: &MapRequest, command_line: &[OsString]) -> Result<Device> {
    let Some((name, arguments)) = command_line.split_first() else { bail!(Invalid, "the command line is empty") };
    let (ours, theirs) = UnixStream::pair()?;
    let mut supervisor = detached_command(THIS_BINARY);
    supervisor.arg0(name).args(arguments).env(SUPERVISOR_VARIABLE, "1").stdin(OwnedFd::from(theirs));
    let mut child = supervisor.spawn().context(|| "cannot start the mapping's process")?;
    drop(supervisor);
    let mut channel = Channel::new(ours);
    channel.send(request)?;
    let result = loop {
        match channel.receive()? {
            Some(StartupMessage::Warning(warning)) => log::forward_warning(&warning),
            Some(StartupMessage::Ended(result)) => break result,
            None => bail!(Io, "the mapping's process died while starting ({})", child.wait()?),
        }
    };
    // A caller that tries again must find the lock and the watch gone.
    result.inspect_err(|_| drop(child.wait())).inspect(|device| device.scan())
}

/// The same for a command other than `map`. The supervisor shows the command line that `map` would have had.
pub fn map_on_behalf(request: &MapRequest) -> Result<Device> {
    kernel::require_driver(None, None)?;
    map(request, &["nbd".into(), "map".into(), request.config.spec.to_string().into()])
}

/// If `map` has started this process as a supervisor, this runs it to its end.
pub fn supervise_if_asked() -> Option<Result<()>> {
    let run = || {
        process::become_daemon()?;
        let mut caller = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
        dup2_stdin(std::fs::File::open("/dev/null")?)?;
        let Some(request) = caller.receive()? else { bail!(Invalid, "{SUPERVISOR_VARIABLE} is for `nbd map` to set") };
        let listener = caller.try_clone()?;
        log::listen(move |warning| drop(listener.send(&StartupMessage::Warning(warning.into()))));
        let end = |result: Result<Device>| {
            log::stop_listening();
            caller.send(&StartupMessage::Ended(result))
        };
        supervise(&request, &|device| end(Ok(device))).inspect_err(|error| drop(end(Err(error.clone()))))
    };
    std::env::var_os(SUPERVISOR_VARIABLE).map(|_| run())
}
