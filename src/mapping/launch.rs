//! Leaving a holder behind: both sides of its start as a process of its own.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use nix::unistd::dup2_stdin;
use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::{HOLDER_VARIABLE, MapRequest, THIS_BINARY, supervise, untied};
use crate::nbd::kernel::{self, Device, process};
use crate::support::error::{Context, Result, bail};
use crate::support::log;

/// What a holder tells the command that has started it.
#[derive(Serialize, Deserialize)]
enum Progress {
    Warning(String),
    Ended(Result<Device>),
}

/// Starts a holder, and returns once its device can be used. Callers of rbd-nbd find a mapping by its process, so
/// that shows `command_line`, which must have no key in it.
pub fn map(request: &MapRequest, command_line: &[OsString]) -> Result<Device> {
    let Some((name, arguments)) = command_line.split_first() else { bail!(Invalid, "the command line is empty") };
    let (ours, holders) = UnixStream::pair()?;
    let mut holder = untied(THIS_BINARY);
    holder.arg0(name).args(arguments).env(HOLDER_VARIABLE, "1").stdin(OwnedFd::from(holders));
    let mut child = holder.spawn().context(|| "cannot start the mapping's process")?;
    drop(holder);
    let mut channel = Channel::new(ours);
    channel.send(request)?;
    let result = loop {
        match channel.receive()? {
            Some(Progress::Warning(warning)) => log::relay(&warning),
            Some(Progress::Ended(result)) => break result,
            None => bail!(Io, "the mapping's process died while starting ({})", child.wait()?),
        }
    };
    // A caller that tries again must find the lock and the watch gone.
    result.inspect_err(|_| drop(child.wait())).inspect(|device| device.scan())
}

/// The same for a command other than `map`. The holder shows the command line that `map` would have had.
pub fn map_on_behalf(request: &MapRequest) -> Result<Device> {
    kernel::require_driver(None, None)?;
    map(request, &["nbd".into(), "map".into(), request.config.spec.to_string().into()])
}

/// If `map` has started this process as a holder, that is its whole life.
pub fn supervise_if_asked() -> Option<Result<()>> {
    let run = || {
        process::become_daemon()?;
        let mut caller = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
        dup2_stdin(std::fs::File::open("/dev/null")?)?;
        let Some(request) = caller.receive()? else { bail!(Invalid, "{HOLDER_VARIABLE} is for `nbd map` to set") };
        let listener = caller.try_clone()?;
        log::listen(move |warning| drop(listener.send(&Progress::Warning(warning.into()))));
        let end = |result: Result<Device>| {
            log::stop_listening();
            caller.send(&Progress::Ended(result))
        };
        supervise(&request, &|device| end(Ok(device))).inspect_err(|error| drop(end(Err(error.clone()))))
    };
    std::env::var_os(HOLDER_VARIABLE).map(|_| run())
}
