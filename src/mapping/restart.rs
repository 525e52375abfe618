//! `restart`, and the socket in a mapping's folder by which it reaches the supervisor.

use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::host::{Host, Mapping, ServedBy, Target};
use super::state::MappingDir;
use crate::nbd::kernel;
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::system::by_short_path;

/// What the caller asks for. The supervisor may be an older release.
#[derive(Serialize, Deserialize)]
pub struct RestartRequest {
    pub program: PathBuf,
    #[serde(rename = "patience")]
    pub drain_timeout: Duration,
}

fn at_socket<T>(folder: &MappingDir, act: impl FnOnce(&str) -> std::io::Result<T>) -> Result<T> {
    Ok(by_short_path(&folder.0, "control", act)?)
}

/// Passes on each request, with the channel for its answer.
pub(super) fn listen(folder: &MappingDir, deliver: impl Fn(RestartRequest, Channel) + Send + 'static) -> Result<()> {
    at_socket(folder, |path| fs::remove_file(path)).unless(Kind::NotFound)?;
    let listener = at_socket(folder, |path| UnixListener::bind(path)).context(|| "cannot make the control socket")?;
    thread::spawn(move || {
        for mut caller in listener.incoming().flatten().map(Channel::new) {
            if let Ok(Some(request)) = caller.receive() {
                deliver(request, caller);
            }
        }
    });
    Ok(())
}

/// Moves a device to a worker from the binary that we are running from. If the store does not take the old worker's
/// writes within `drain_timeout`, that one stays.
pub fn restart(host: &Host, target: &Target, drain_timeout: Duration) -> Result<()> {
    kernel::require_privilege()?;
    restart_one(&host.find(target)?, drain_timeout)
}

/// The same for each connected device in the state folder, one after another. It gives the errors.
pub fn restart_all(host: &Host, drain_timeout: Duration) -> Result<Vec<Error>> {
    kernel::require_privilege()?;
    let mut mappings = host.mappings()?;
    mappings.retain(|mapping| matches!(mapping.served_by, ServedBy::Ours(..)));
    // One may be unmapped before its turn, or during it.
    let failure = |mapping: &Mapping| restart_one(mapping, drain_timeout).err().filter(|_| mapping.is_connected());
    Ok(mappings.iter().filter_map(failure).collect())
}

fn restart_one(mapping: &Mapping, drain_timeout: Duration) -> Result<()> {
    let restarted = || {
        let ServedBy::Ours(folder, _) = &mapping.served_by else {
            bail!(Unsupported, "it is not in this state folder; `detach` and `attach` take over rbd-nbd's devices")
        };
        folder.fatal_error().map_or(Ok(()), |fatal_error| bail!(Fenced, "{fatal_error}"))?;
        let Ok(mut supervisor) = at_socket(folder, |path| UnixStream::connect(path)).map(Channel::new) else {
            bail!(
                NotFound,
                "its supervisor is gone; use {}`attach`",
                if folder.has_process() { "`detach` and " } else { "" }
            )
        };
        supervisor.send(&RestartRequest { program: std::env::current_exe()?, drain_timeout })?;
        supervisor.receive::<Result<()>>()?.unwrap_or_else(|| bail!(Io, "its supervisor has ended"))
    };
    restarted().context(|| format!("cannot restart {}", mapping.device))
}
