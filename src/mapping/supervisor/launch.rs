//! Starts the supervisor as a process of its own. Both sides are here: the command that waits, and the new process.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;

use nix::unistd::dup2_stdin;
use serde::{Deserialize, Serialize};

use super::{DaemonContext, supervise};
use crate::mapping::MapRequest;
use crate::mapping::channel::Channel;
use crate::mapping::spawn::{SUPERVISOR_VARIABLE, supervisor_command};
use crate::nbd::kernel::{self, Device, process};
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::log;
use crate::support::system::{caller, frames};

/// What a supervisor tells the command that has started it.
#[derive(Serialize, Deserialize)]
enum StartupMessage {
    Warning(String),
    Ended(Result<Device>),
}

/// Starts a supervisor or has the daemon start it, and returns once its device can be used. Callers of rbd-nbd find a
/// mapping by its process, so that shows `command_line`, which must have no key in it.
pub fn map(mut request: MapRequest, command_line: &[OsString]) -> Result<Device> {
    let folder = request.state.0.display();
    let (socket, mut child) = match frames::connect(&request.state.0).context(|| format!("the daemon in {folder}"))? {
        Some(daemon) => {
            request.config.store = request.config.store.captured()?;
            frames::send(&daemon, frames::SUPERVISE, &frames::join(command_line)).context(|| "the daemon has gone")?;
            (daemon, None)
        }
        None if caller::is_shim() => bail!(NotFound, "no daemon is running in {folder}"),
        None => {
            let (ours, theirs) = UnixStream::pair()?;
            let child = supervisor_command(command_line, &None::<DaemonContext>)?.stdin(OwnedFd::from(theirs)).spawn();
            (ours, Some(child.context(|| "cannot start the mapping's process")?))
        }
    };
    let mut channel = Channel::new(socket);
    channel.send(&request).context(|| "cannot reach the mapping's process")?;
    let mut result = None;
    // A caller that tries again must find the lock and the watch gone, so after a failure this waits for the end.
    while let Some(message) = channel.receive()? {
        match message {
            StartupMessage::Warning(warning) => log::forward_warning(&warning),
            StartupMessage::Ended(Ok(device)) => {
                device.scan();
                return Ok(device);
            }
            // The caller may be in another network namespace.
            StartupMessage::Ended(Err(error)) if error.kind() == Kind::TimedOut && child.is_none() => {
                result = Some(Err(error.advise("the daemon's mappings use its network")))
            }
            StartupMessage::Ended(failure) => result = Some(failure),
        }
    }
    let status = child.as_mut().map(Child::wait).transpose()?;
    let status = status.map_or("see the daemon's log".into(), |status| status.to_string());
    result.unwrap_or_else(|| bail!(Io, "the mapping's process died while starting ({status})"))
}

/// The same for a command other than `map`. The supervisor shows the command line that `map` would have had.
pub fn map_on_behalf(request: MapRequest) -> Result<Device> {
    kernel::require_driver(None, None)?;
    let spec = request.config.spec.to_string();
    map(request, &["nbd".into(), "map".into(), spec.into()])
}

/// If `map` or the daemon has started this process as a supervisor, this runs it to its end.
pub fn supervise_if_asked() -> Option<Result<()>> {
    let run = |daemon: Option<DaemonContext>| {
        process::become_daemon()?;
        if let Some(request) = daemon.as_ref().map(DaemonContext::saved_request).transpose()?.flatten() {
            return supervise(&request, &|_| Ok(())).context(|| format!("the mapping of {}", request.config.spec));
        }
        let mut caller = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
        dup2_stdin(std::fs::File::open("/dev/null")?)?;
        // The parser's message could quote a key.
        let Ok(Some(mut request)) = caller.receive() else { bail!(Invalid, "the caller has sent no usable request") };
        let listener = caller.try_clone()?;
        log::listen(move |warning| drop(listener.send(&StartupMessage::Warning(warning.into()))));
        if let Some(daemon) = daemon {
            request = daemon.adopt(request);
        }
        let end = |result: Result<Device>| {
            log::stop_listening();
            caller.send(&StartupMessage::Ended(result))
        };
        supervise(&request, &|device| end(Ok(device))).inspect_err(|error| drop(end(Err(error.clone()))))
    };
    std::env::var_os(SUPERVISOR_VARIABLE).map(|context| run(serde_json::from_slice(context.as_encoded_bytes())?))
}
