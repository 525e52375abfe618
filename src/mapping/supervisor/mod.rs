//! The supervisor: the process that `map` or `attach` leaves behind, and that keeps a device served.
//!
//! `launch` starts it. It connects a new device (`connect`) or takes over one that has lost its server (`attach`), and
//! starts the first worker (`startup`). From then on `monitor` replaces a worker that dies, and changes workers for
//! `restart`. One that the daemon starts for a dead mapping (`daemon_context`) begins there. It never opens the image,
//! so no cluster can stall it. Whatever may wait for the device runs as a `Task`, so that the supervisor can always be
//! killed.

mod attach;
mod attach_target;
mod connect;
mod daemon_context;
mod launch;
mod login_queue;
mod monitor;
mod socket;
mod startup;
mod workers;

pub use attach_target::check_attachable;
pub use daemon_context::DaemonContext;
pub use launch::{map, map_on_behalf, supervise_if_asked};

use nix::sys::signal::{SigSet, Signal};
use tracing::warn;

use self::attach_target::AttachTarget;
use self::workers::Workers;
use crate::mapping::request::{MapRequest, Place};
use crate::mapping::spawn::SUPERVISOR_VARIABLE;
use crate::mapping::state::ShareFile;
use crate::mapping::systemd;
use crate::nbd::kernel::{Device, process};
use crate::support::error::Result;
use crate::support::limits::CACHE_SHARE_BYTES_MIN;
use crate::support::log;

/// Makes this process the supervisor, on its main thread, until the mapping ends. `announce` is told the device once
/// that can be used.
pub fn supervise(request: &MapRequest, announce: &(dyn Fn(Device) -> Result<()> + Sync)) -> Result<()> {
    // A signal that reached the thread inside the driver would tear the device down.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    let protection = process::shield_from_memory_pressure();
    let _log = log::start(&request.log, &request.config.spec)?;
    protection.unwrap_or_else(|error| warn!("{error}; the device may stall when memory is short"));
    let mut target = match request.place {
        Place::Attach { device, force } => {
            let target = AttachTarget::acquire(request.state.mappings()?, &request.config, device, force)?;
            target.check_decryption(&request.config.spec, request.encryption().is_some())?;
            Some(target)
        }
        Place::Resume(device) => {
            let target = AttachTarget::acquire(request.state.readable_mappings(drop), &request.config, device, false)?;
            target.check_resumable()?;
            Some(target)
        }
        Place::New(_) => None,
    };
    let existing = target.as_mut().and_then(|target| target.folder.take());
    let is_new = existing.is_none();
    let (folder, _lock) = existing.map_or_else(|| request.state.create(), Ok)?;
    match &target {
        Some(target) if is_new => folder.reset_history(target.clients.clone())?,
        _ if matches!(request.place, Place::Resume(_)) => {}
        _ => folder.mark_ending(false)?,
    }
    if request.is_resumable {
        // The cache starts small, so that many new ones do not exceed the budget before the daemon sees them.
        let shared = ShareFile::create(&folder).and_then(|file| file.set_share(CACHE_SHARE_BYTES_MIN));
        shared.unwrap_or_else(|error| warn!("the cache is outside the daemon's budget: {error}"));
    }
    if std::env::var_os(SUPERVISOR_VARIABLE).is_some() {
        let name = folder.0.file_name().unwrap_or_default().to_string_lossy();
        let left = systemd::leave_service(&name, &format!("nbd mapping of {}", request.config.spec));
        left.unwrap_or_else(|error| warn!("the mapping will end with the service that started it: {error}"));
    }
    let supervised = Workers::new(request, &folder).and_then(|workers| match (&target, request.place) {
        (Some(target), Place::Resume(_)) => attach::resume(request, &folder, workers, target),
        (Some(target), _) => attach::take_over(request, &folder, workers, target, announce),
        (None, Place::New(device)) => connect::connect(request, &folder, workers, device, announce),
        (None, _) => unreachable!("its device has been acquired"),
    });
    if is_new && matches!(folder.record(), Ok(None)) {
        folder.remove()?;
    }
    supervised
}
