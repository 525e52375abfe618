//! `attach`: gives a device that has lost its server a new socket and a new worker.

use std::net::Shutdown;

use tracing::{info, warn};

use super::attach_target::AttachTarget;
use super::login_queue::wait_for_turn;
use super::monitor::Supervisor;
use super::socket;
use super::startup::{describe, open, start};
use super::workers::Workers;
use crate::mapping::link;
use crate::mapping::messages::Role;
use crate::mapping::request::MapRequest;
use crate::mapping::state::{MappingDir, MappingRecord};
use crate::nbd::kernel::{Device, Interface};
use crate::support::error::{Result, bail};

/// Returns when the mapping has ended.
pub fn take_over(
    request: &MapRequest,
    folder: &MappingDir,
    mut workers: Workers,
    target: &AttachTarget,
    announce: &dyn Fn(Device) -> Result<()>,
) -> Result<()> {
    let AttachTarget { device, force, read_only, exclusive, .. } = *target;
    (workers.device, workers.read_only, workers.exclusive) = (Some(device), read_only, exclusive);
    // The last worker was told to stop. If ours fails, that must not look like a death to the daemon.
    if folder.clients().is_empty() {
        folder.forget_request();
    }
    // This shows that there is no other server before we touch the image, and stops the kernel's countdown.
    let socket = socket::reconnect(device, request.timeouts)?;
    let started =
        open(&mut workers, &socket, Role::Recovery { force }, target.lookup.clone()).and_then(|(mut worker, ready)| {
            let size = ready.size;
            let started =
                target.check(&request.config.spec, &ready).and(device.wait_until_ready(None)).and_then(|pid| {
                    let mut record = describe(request, ready, device, Interface::Netlink, pid, &worker);
                    record.subject.exclusive |= exclusive;
                    start(&mut workers, folder, &mut worker, &record).map(|()| record)
                });
            match started {
                Ok(record) => Ok((worker, record, size)),
                Err(error) => {
                    worker.close();
                    Err(error)
                }
            }
        });
    match started {
        Ok((worker, record, size)) => {
            link::publish(device, &socket);
            // The worker is resizing the device if need be. A caller that has gone will look for it if it comes back.
            let _ = (device.wait_until_ready(Some(size)), announce(device));
            Supervisor { request, folder, workers, record, socket, deaths: 0 }.run(Some(worker))
        }
        Err(error) => {
            let _ = socket.shutdown(Shutdown::Both);
            socket::resume_with_closed_socket(device, request.timeouts);
            Err(error)
        }
    }
}

/// The same for the daemon. Nobody has asked for this, so the supervisor goes on as if only its worker had died: it
/// waits for the cluster, and needs proof that no other client has had the image.
pub fn resume(request: &MapRequest, folder: &MappingDir, mut workers: Workers, target: &AttachTarget) -> Result<()> {
    (workers.read_only, workers.exclusive) = (target.read_only, target.exclusive);
    let Some(record) = folder.record()? else { bail!(NotFound, "{} is gone", folder.0.display()) };
    let record = MappingRecord { supervisor_pid: std::process::id(), ..record };
    // On the new socket, requests wait for as long as it takes.
    let socket = socket::reconnect(record.device, request.timeouts)?;
    wait_for_turn(&request.state, folder, record.device).unwrap_or_else(|error| warn!("cannot queue: {error}"));
    info!("its processes have died; resuming it");
    link::publish(record.device, &socket);
    Supervisor { request, folder, workers, record, socket, deaths: 0 }.run(None)
}
