//! `detach`: ends a device's server and keeps the device.

use std::time::Duration;

use nix::sys::signal::Signal;

use super::EXIT_GRACE;
use super::drain::Drain;
use crate::mapping::host::{Host, ServedBy, Target};
use crate::mapping::state::Label;
use crate::mapping::task::shorten_timer;
use crate::nbd::kernel;
use crate::support::error::{Context, Result, bail};
use crate::support::spec::human_size;
use crate::support::system::wait_until;

/// Stops a device's server and leaves the device waiting for `attach`. One that cannot be drained keeps its server.
pub fn detach(host: &Host, target: &Target, drain_timeout: Duration) -> Result<()> {
    kernel::require_privilege()?;
    let mapping = host.find(target)?;
    let device = mapping.device;
    let (Some(_), Some(subject)) = (mapping.server(), &mapping.subject) else {
        match target {
            Target::Device(_) => bail!(NotFound, "no process attached to {device} found"),
            Target::Image { spec, .. } => {
                bail!(NotFound, "{spec} is not mapped; no process attached to {device} found")
            }
        }
    };
    let survives = device.prepare_for_new_server()?;
    if survives {
        shorten_timer(device, EXIT_GRACE);
    }
    if !survives && device.is_claimed() {
        bail!(
            Unsupported,
            "{device} is in use ({}), and would end with its server since it was set up by ioctl \
             (rbd-nbd before 18.2.5 does that without --try-netlink); unmount it, unmap it and map it again",
            device.describe_users(mapping.server())
        );
    }
    Drain::run(&mapping, drain_timeout)?
        .check(&mapping, drain_timeout)
        .context(|| format!("{device} stays attached"))?;
    if survives && Label::read(device).is_none() {
        // rbd-nbd's command line is the only record of its image. Without a label `attach` goes by cookie and size.
        let _ = Label::write(device, subject.clone(), None, Vec::new());
    }
    mapping.signal(Signal::SIGTERM)?;
    if !wait_until(drain_timeout.max(EXIT_GRACE), || !mapping.has_process()) {
        bail!(TimedOut, "the server of {device} is still waiting for the store, and ends once that has all writes");
    }
    let ServedBy::Ours(folder, _) = &mapping.served_by else { return Ok(()) };
    match (folder.fatal_error(), folder.dirty_bytes()?) {
        (None, 0) => Ok(()),
        (None, bytes) => {
            bail!(Io, "{device} is detached with {} of writes that only `attach` can store", human_size(bytes))
        }
        (Some(fatal_error), _) => bail!(Io, "{device} is detached, but {fatal_error}"),
    }
}
