//! The steps that `map` and `attach` share in giving a device its worker.

use std::os::unix::net::UnixStream;

use super::workers::{WorkerProcess, Workers};
use crate::commit_log::CommitMode;
use crate::mapping::messages::{OpenedImage, Role, WorkerCommand};
use crate::mapping::request::MapRequest;
use crate::mapping::state::{MappingDir, MappingRecord, Subject};
use crate::nbd::kernel::{Device, Interface};
use crate::stack::Config;
use crate::store::Lookup;
use crate::support::error::{Result, bail};

/// Starts a worker, and waits until it has opened the image.
pub fn open(
    workers: &mut Workers,
    socket: &UnixStream,
    role: Role,
    lookup: Lookup,
) -> Result<(WorkerProcess, OpenedImage)> {
    let mut worker = workers.spawn(&workers.program, socket, role, lookup)?;
    let ready = workers.opened(&mut worker)?.expect("only an upgrade answers before it has the image");
    let _ = std::env::set_current_dir("/");
    Ok((worker, ready))
}

/// Has the worker serve, and waits until it does.
pub fn start(
    workers: &mut Workers,
    folder: &MappingDir,
    worker: &mut WorkerProcess,
    record: &MappingRecord,
) -> Result<()> {
    // By now it has keys in place of passphrases.
    if workers.request.is_resumable {
        folder.save_request(workers.request)?;
    } else {
        folder.forget_request();
    }
    folder.write_record(record)?;
    worker.send(&WorkerCommand::Serve(record.clone().into()));
    workers.next_report(worker)?.or_else(|status| bail!(Io, "the worker ended at once ({status}); see the log"))?;
    Ok(())
}

/// The record of a device that this process supervises.
pub fn describe(
    request: &MapRequest,
    ready: OpenedImage,
    device: Device,
    interface: Interface,
    pid: u32,
    worker: &WorkerProcess,
) -> MappingRecord {
    let Config { spec, store, .. } = &request.config;
    let subject = Subject {
        spec: spec.clone(),
        store: store.directory().map(Into::into),
        identity: Some(ready.identity),
        key_fingerprint: ready.key.map(|key| key.fingerprint),
        read_only: Some(ready.read_only),
        exclusive: request.config.exclusive && !ready.read_only,
    };
    let (cookie, supervisor_pid) = (device.cookie().unwrap_or_default(), std::process::id());
    let commit = Some(request.config.commit.mode).filter(|mode| *mode != CommitMode::Data);
    MappingRecord { subject, device, interface, cookie, commit, pid, supervisor_pid, worker_pid: worker.pid() }
}
