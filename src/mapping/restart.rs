//! `restart`, and the socket in a mapping's folder by which it reaches the holder.

use std::fs;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::folder::Folder;
use super::host::{Host, Owner, Target};
use crate::nbd::kernel;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::system::by_short_path;

/// What the caller asks for. The holder may be an older release.
#[derive(Serialize, Deserialize)]
pub struct Wish {
    pub program: PathBuf,
    pub patience: Duration,
}

fn at_socket<T>(folder: &Folder, act: impl FnOnce(&str) -> std::io::Result<T>) -> Result<T> {
    Ok(by_short_path(&folder.0, "control", act)?)
}

/// Passes on each wish, with the channel for its answer.
pub(super) fn listen(folder: &Folder, deliver: impl Fn(Wish, Channel) + Send + 'static) -> Result<()> {
    at_socket(folder, |path| fs::remove_file(path)).unless(Kind::NotFound)?;
    let listener = at_socket(folder, |path| UnixListener::bind(path)).context(|| "cannot make the control socket")?;
    thread::spawn(move || {
        for mut caller in listener.incoming().flatten().map(Channel::new) {
            if let Ok(Some(wish)) = caller.receive() {
                deliver(wish, caller);
            }
        }
    });
    Ok(())
}

/// Moves a device to a worker from the binary that we are running from. If the store does not take the old worker's
/// writes within `patience`, that one stays.
pub fn restart(host: &Host, target: &Target, patience: Duration) -> Result<()> {
    kernel::require_privilege()?;
    let mapping = host.find(target)?;
    let restarted = || {
        let Owner::Ours(folder, _) = &mapping.owner else {
            bail!(Unsupported, "it is not in this state folder; `detach` and `attach` take over rbd-nbd's devices")
        };
        folder.obstacle().map_or(Ok(()), |obstacle| bail!(Fenced, "{obstacle}"))?;
        let Ok(mut holder) = at_socket(folder, |path| UnixStream::connect(path)).map(Channel::new) else {
            bail!(
                NotFound,
                "its holder is gone; use {}`attach`",
                if folder.has_process() { "`detach` and " } else { "" }
            )
        };
        holder.send(&Wish { program: std::env::current_exe()?, patience })?;
        holder.receive::<Result<()>>()?.unwrap_or_else(|| bail!(Io, "its holder has ended"))
    };
    restarted().context(|| format!("cannot restart {}", mapping.device))
}
