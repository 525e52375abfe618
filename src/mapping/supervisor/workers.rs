//! Starts a supervisor's workers, and puts their reports, signals and restart requests into one queue.

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use uuid::Uuid;

use crate::layers::crypt::Keys;
use crate::mapping::channel::Channel;
use crate::mapping::messages::{OpenedImage, Role, WorkerCommand, WorkerConfig, WorkerReport};
use crate::mapping::request::MapRequest;
use crate::mapping::restart::{self, RestartRequest};
use crate::mapping::spawn::{THIS_BINARY, hidden_command};
use crate::mapping::state::{MappingDir, MappingRecord};
use crate::nbd::kernel::Device;
use crate::store::{Lookup, Store};
use crate::support::error::{Context, Error, Kind, Result, bail};

enum QueuedEvent {
    Signal,
    Restart(RestartRequest, Channel),
    /// From the worker with this name, which unlike a pid is never used again. `None` means that it is ending.
    Report(Uuid, Option<WorkerReport>),
}

/// What has become of a worker, or is wanted of it.
pub enum WorkerEvent {
    Report(WorkerReport),
    Ended(ExitStatus),
    Restart(RestartRequest, Channel),
}

/// A child process that runs a worker.
pub struct WorkerProcess {
    name: Uuid,
    child: Child,
    channel: Channel,
}

impl WorkerProcess {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// If it has died, `next_event` reports that.
    pub fn send(&self, command: &WorkerCommand) {
        let _ = self.channel.send(command);
    }

    /// Has a worker that was never told to serve close the image and end.
    pub fn close(mut self) {
        self.channel.hang_up();
        let _ = self.child.wait();
    }

    /// The same, without waiting for a cluster that may not answer.
    pub fn close_in_background(self) {
        thread::spawn(|| self.close());
    }
}

/// There is one worker at a time, and two during a `restart`.
pub struct Workers<'a> {
    pub request: &'a MapRequest,
    folder: &'a MappingDir,
    /// The binary of the latest worker that served. It stays ours if the file is replaced.
    pub program: File,
    /// The caller's working directory, which relative paths in the configuration need.
    directory: Option<PathBuf>,
    sender: Sender<QueuedEvent>,
    events: Receiver<QueuedEvent>,
    /// Reports of other workers than the one that we were waiting for.
    deferred: VecDeque<QueuedEvent>,
    /// Once it is known.
    pub device: Option<Device>,
    /// The device takes no writes, whatever the request says.
    pub read_only: bool,
    /// The lock is kept from other writers, whatever the request says.
    pub exclusive: bool,
    /// A signal has told us to end.
    pub stopping: bool,
}

impl<'a> Workers<'a> {
    /// SIGTERM and SIGINT must be blocked in every thread.
    pub fn new(request: &'a MapRequest, folder: &'a MappingDir) -> Result<Self> {
        let (sender, events) = channel();
        let (signals, restarts) = (sender.clone(), sender.clone());
        thread::spawn(move || {
            while SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]).wait().is_ok()
                && signals.send(QueuedEvent::Signal).is_ok()
            {}
        });
        restart::listen(folder, move |request, caller| drop(restarts.send(QueuedEvent::Restart(request, caller))))?;
        let (program, directory) = (File::open(THIS_BINARY)?, std::env::current_dir().ok());
        Ok(Self {
            request,
            folder,
            program,
            directory,
            sender,
            events,
            deferred: VecDeque::new(),
            device: None,
            read_only: false,
            exclusive: false,
            stopping: false,
        })
    }

    /// Starts a worker for the worker's end of a socket.
    pub fn spawn(&self, program: &File, socket: &UnixStream, role: Role, lookup: Lookup) -> Result<WorkerProcess> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = hidden_command(format!("/proc/self/fd/{}", program.as_raw_fd()), "worker");
        command.arg(&self.folder.0).stdin(OwnedFd::from(theirs)).stdout(OwnedFd::from(socket.try_clone()?));
        let encryption = self.request.encryption().clone();
        command.args(encryption.is_some().then_some("--encrypted"));
        if let Some(directory) = self.directory.as_ref().filter(|directory| directory.exists()) {
            command.current_dir(directory);
        }
        let child = command.stderr(Stdio::inherit()).spawn().context(|| "cannot start a worker")?;
        if let (Role::Recovery { .. }, Ok(Some(record))) = (role, self.folder.record()) {
            // It may wait for the cluster for ever, and `unmap --force` must find it.
            let _ = self.folder.write_record(&MappingRecord {
                worker_pid: child.id(),
                supervisor_pid: std::process::id(),
                ..record
            });
        }
        let (sender, name) = (self.sender.clone(), Uuid::new_v4());
        let channel = Channel::new(ours).forward(move |report| drop(sender.send(QueuedEvent::Report(name, report))))?;

        let MapRequest { config, log, hook, state_is_ephemeral, timeouts, .. } = self.request;
        let (mut config, log, hook) = (config.clone(), log.clone(), hook.clone());
        config.exclusive |= self.exclusive;
        if self.read_only {
            (config.read_only, config.exclusive) = (true, false);
        }
        if let Store::Ceph(options) = &mut config.store {
            // The device's requests wait through an outage, so its new server must too.
            options.waits_for_osds = matches!(role, Role::Recovery { .. });
        }
        let _ = channel.send(&WorkerConfig {
            config,
            log,
            hook,
            state_is_ephemeral: *state_is_ephemeral,
            replaces_broken_socket: timeouts.io.is_zero(),
            reattach_timeout: Some(timeouts.reattach),
            role,
            lookup,
            device: self.device,
            encryption,
        });
        Ok(WorkerProcess { name, child, channel })
    }

    /// Waits for the next thing that concerns `worker`, and passes signals on to it meanwhile.
    pub fn next_event(&mut self, worker: &mut WorkerProcess) -> Result<WorkerEvent> {
        let name = worker.name;
        loop {
            let earlier =
                self.deferred.iter().position(|event| matches!(event, QueuedEvent::Report(from, _) if *from == name));
            match earlier.and_then(|index| self.deferred.remove(index)).or_else(|| self.events.recv().ok()) {
                Some(QueuedEvent::Report(_, Some(WorkerReport::Warning(warning)))) => {
                    crate::support::log::forward_warning(&warning)
                }
                Some(QueuedEvent::Report(from, Some(report))) if from == name => {
                    return Ok(WorkerEvent::Report(report));
                }
                Some(QueuedEvent::Report(from, None)) if from == name => {
                    return Ok(WorkerEvent::Ended(worker.child.wait()?));
                }
                Some(QueuedEvent::Restart(request, caller)) => return Ok(WorkerEvent::Restart(request, caller)),
                Some(QueuedEvent::Signal) => {
                    self.stopping = true;
                    self.forward_stop(worker);
                }
                other => self.deferred.extend(other),
            }
        }
    }

    /// Passes on a signal that came while we were waiting for another worker.
    pub fn forward_stop(&self, worker: &WorkerProcess) {
        if self.stopping {
            let _ = kill(Pid::from_raw(worker.pid() as i32), Signal::SIGTERM);
        }
    }

    /// The worker's next report, or how it has ended.
    pub fn next_report(&mut self, worker: &mut WorkerProcess) -> Result<Result<WorkerReport, ExitStatus>> {
        loop {
            match self.next_event(worker)? {
                WorkerEvent::Report(report) => return Ok(Ok(report)),
                WorkerEvent::Ended(status) => return Ok(Err(status)),
                WorkerEvent::Restart(_, caller) => {
                    drop(caller.send(&Err::<(), _>(Error::new(Kind::Busy, "it is changing its worker already"))))
                }
            }
        }
    }

    /// Waits until a new worker has opened the image. If it has not, it has ended.
    pub fn opened(&mut self, worker: &mut WorkerProcess) -> Result<Option<OpenedImage>> {
        match self.next_report(worker)? {
            Ok(WorkerReport::Opened(Ok(ready))) => {
                if let Some(OpenedImage { key: Some(key), ancestor_keys, .. }) = &ready {
                    let keys = Keys { own: key.clone(), ancestors: ancestor_keys.clone() };
                    *self.request.encryption() = Some(keys.into());
                }
                Ok(ready)
            }
            Ok(WorkerReport::Opened(Err(error))) => self.next_report(worker).and(Err(error)),
            Ok(_) => bail!(Invalid, "the worker's first report is not an answer"),
            Err(status) => bail!(Died, "the worker ended while opening the image ({status})"),
        }
    }
}
