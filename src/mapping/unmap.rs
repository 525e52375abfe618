//! `unmap` and `detach`: drain the device, end its server, and wait until the image is let go.

use std::time::Duration;

use nix::sys::signal::Signal;

use super::deferred::defer;
use super::disconnect::{DeviceGuard, disconnect};
use super::folder::Folder;
use super::host::{Host, Mapping, Owner, Target};
use super::label::Label;
use super::link;
use super::task::{Task, shorten_timer};
use crate::nbd::kernel::{self, Device, process};
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::spec::human_size;
use crate::support::system::wait_until;

/// How long a server gets to end after a drain that failed, and after being killed.
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// How an unmapping went.
pub struct Unmapped {
    /// The device, which is free now.
    pub device: Device,
    /// What the user should know about writes that were given up.
    pub loss: Option<String>,
}

impl Unmapped {
    /// The same as a sentence.
    pub fn warning(&self) -> Option<String> {
        self.loss.as_ref().map(|loss| format!("{} is unmapped, but {loss}", self.device))
    }
}

/// Ends a mapping. Unless `force` is given, a device that is in use or cannot be drained within `patience` stays.
pub fn unmap(host: &Host, target: &Target, force: bool, patience: Duration) -> Result<Unmapped> {
    kernel::require_privilege()?;
    end(&host.find(target)?, force, patience)
}

/// `unmap` for callers of rbd-nbd: a free device is no error, and a mapping that cannot end now does so by itself later.
/// It gives what the user should know.
pub fn unmap_or_defer(host: &Host, target: &Target, patience: Duration) -> Result<Option<String>> {
    kernel::require_privilege()?;
    let mapping = match (host.find(target), target) {
        (Err(error), Target::Device(device)) if error.kind() == Kind::NotFound && device.exists() => return Ok(None),
        (found, _) => found?,
    };
    let device = mapping.device;
    if mapping.is_connected() && device.is_claimed() {
        let users = device.describe_users(mapping.server());
        defer(host, &mapping)?;
        return Ok(Some(format!("{device} will be unmapped when its last user has left: {users}")));
    }
    match end(&mapping, false, patience) {
        Ok(unmapped) => Ok(unmapped.warning()),
        Err(error) if error.kind() == Kind::Busy && mapping.server().is_some() => {
            defer(host, &mapping).and(Err(error.advise("otherwise it is unmapped as soon as that is safe")))
        }
        Err(error) => Err(error),
    }
}

fn check_unclaimed(mapping: &Mapping) -> Result<()> {
    let device = mapping.device;
    if device.is_claimed() {
        let users = device.describe_users(mapping.server());
        bail!(Busy, "{device} is mounted or in use: {users}; unmount it first, or give --force");
    }
    Ok(())
}

fn end(mapping: &Mapping, force: bool, patience: Duration) -> Result<Unmapped> {
    end_and_then(mapping, force, patience, DeviceGuard::close)
}

/// Ends a mapping. If it is this call that disconnects the device, `release` decides when its number becomes free.
pub(super) fn end_and_then(
    mapping: &Mapping,
    force: bool,
    patience: Duration,
    release: impl FnOnce(DeviceGuard),
) -> Result<Unmapped> {
    let device = mapping.device;
    let mut drain = Drain::Done;
    if mapping.is_connected() {
        if !force {
            check_unclaimed(mapping)?;
        }
        drain = Drain::run(mapping, patience)?;
        if !force {
            drain.check(mapping, patience).context(|| format!("{device} stays mapped"))?;
        }
        // Another `unmap` may free the device for another image at any time, except while we have it open.
        let guard = mapping.is_connected().then(|| DeviceGuard::open(device));
        if let Some(guard) = guard.filter(|_| mapping.is_connected()) {
            if !force && matches!(drain, Drain::Done) {
                check_unclaimed(mapping)?;
            }
            let folder = if let Owner::Ours(folder, _) = &mapping.owner { Some(folder) } else { None };
            folder.map(|folder| folder.mark_ending(true)).transpose()?;
            disconnect(mapping, &guard).inspect_err(|_| drop(folder.map(|folder| folder.mark_ending(false))))?;
            // A /dev that we cannot change is no reason to fail.
            let _ = link::withdraw(device);
            release(guard);
        }
    }
    let mut loss = matches!(drain, Drain::Failed | Drain::TimedOut).then(|| "its last flush failed".to_owned());
    let has_ended = |time| wait_until(time, || !mapping.has_process());
    if !has_ended(if force && loss.is_some() { LAST_CHANCE } else { patience.max(LAST_CHANCE) }) {
        // Another's server keeps its dirty data in memory, and may yet store it.
        let may_kill = force && matches!(mapping.owner, Owner::Ours(..));
        if !(may_kill && mapping.signal(Signal::SIGKILL).is_ok() && has_ended(LAST_CHANCE)) {
            match mapping.owner {
                Owner::Process(_) if force => return Ok(Unmapped { device, loss }),
                Owner::Process(pid) => {
                    bail!(TimedOut, "{device} is disconnected, but its server, {pid}, is still there")
                }
                _ => bail!(
                    TimedOut,
                    "{device} is disconnected, but its worker is still waiting for the store; run this again, or give --force"
                ),
            }
        }
    }
    device.tidy();
    link::tidy(device);
    if let Owner::Ours(folder, _) = &mapping.owner {
        let failure = loss_in(folder);
        folder.remove()?;
        if let Some(failure) = failure.as_ref().filter(|_| !force) {
            bail!(Io, "{device} is unmapped, but {failure}");
        }
        loss = failure.or(loss);
    }
    Ok(Unmapped { device, loss })
}

fn loss_in(folder: &Folder) -> Option<String> {
    match folder.dirty_bytes() {
        Ok(0) => folder.failure(),
        Ok(bytes) => Some(format!("{bytes} bytes of writes were lost")),
        Err(error) => Some(format!("writes may have been lost: {error}")),
    }
}

/// Stops a device's server and leaves the device waiting for `attach`. One that cannot be drained keeps its server.
pub fn detach(host: &Host, target: &Target, patience: Duration) -> Result<()> {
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
        shorten_timer(device, LAST_CHANCE);
    }
    if !survives && device.is_claimed() {
        bail!(
            Unsupported,
            "{device} is in use ({}), and would end with its server since it was set up by ioctl \
             (rbd-nbd before 18.2.5 does that without --try-netlink); unmount it, unmap it and map it again",
            device.describe_users(mapping.server())
        );
    }
    Drain::run(&mapping, patience)?.check(&mapping, patience).context(|| format!("{device} stays attached"))?;
    if survives && Label::read(device).is_none() {
        // rbd-nbd's command line is the only record of its image. Without a label `attach` goes by cookie and size.
        let _ = Label::write(device, subject.clone(), None, Vec::new());
    }
    mapping.signal(Signal::SIGTERM)?;
    if !wait_until(patience.max(LAST_CHANCE), || !mapping.has_process()) {
        bail!(TimedOut, "the server of {device} is still waiting for the store, and ends once that has all writes");
    }
    let Owner::Ours(folder, _) = &mapping.owner else { return Ok(()) };
    match (folder.obstacle(), folder.dirty_bytes()?) {
        (None, 0) => Ok(()),
        (None, bytes) => {
            bail!(Io, "{device} is detached with {} of writes that only `attach` can store", human_size(bytes))
        }
        (Some(obstacle), _) => bail!(Io, "{device} is detached, but {obstacle}"),
    }
}

#[derive(Clone, Copy)]
enum Drain {
    Done,
    Failed,
    TimedOut,
    NoServer,
}

impl Drain {
    fn run(mapping: &Mapping, patience: Duration) -> Result<Self> {
        if matches!(&mapping.owner, Owner::Ours(folder, _) if !folder.has_process()) {
            return Ok(Self::NoServer);
        }
        // A server that we cannot see may be remote or in another pid namespace, but has most likely died.
        let is_attended = mapping.server().is_some() || mapping.device.pid().is_some_and(process::is_alive);
        Ok(match Task::Sync.run(mapping.device, if is_attended { patience } else { LAST_CHANCE })? {
            Some(true) => Self::Done,
            _ if !is_attended => Self::NoServer,
            Some(_) => Self::Failed,
            None => Self::TimedOut,
        })
    }

    /// Refuses to go on if that may give up writes. A device that is broken may go only if it is known to hold none.
    fn check(self, mapping: &Mapping, patience: Duration) -> Result<()> {
        let dirty_bytes = match (&mapping.owner, self) {
            (Owner::Ours(folder, _), _) => folder.dirty_bytes().ok(),
            // What a dead rbd-nbd had is gone already.
            (_, Self::NoServer) if Label::read(mapping.device).is_none_or(|label| label.needs.is_none()) => Some(0),
            _ => None,
        };
        let why = match self {
            Self::TimedOut => format!("the store did not take them within {patience:?}"),
            Self::Failed if dirty_bytes != Some(0) => "they cannot be stored (see the log)".into(),
            Self::NoServer if dirty_bytes != Some(0) => "its worker has died (`attach` may recover them)".into(),
            _ => return Ok(()),
        };
        let holds = dirty_bytes.map_or("may hold".into(), |bytes| format!("holds {} of", human_size(bytes)));
        bail!(Busy, "it {holds} writes, and {why}; `unmap --force` gives them up")
    }
}
