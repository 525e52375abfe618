//! A holder's workers: starting them, and hearing of everything that the holder must react to.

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

use super::channel::Channel;
use super::folder::{Folder, Record};
use super::orders::{Command, Order, Ready, Report, Role};
use super::request::MapRequest;
use super::restart::{self, Wish};
use crate::layers::crypt::Encryption;
use crate::nbd::kernel::Device;
use crate::store::Lookup;
use crate::store::Store;
use crate::support::error::{Context, Error, Kind, Result, bail};

enum Event {
    Signal,
    Restart(Wish, Channel),
    /// From the worker with this name, which unlike a pid is never used again. `None` means that it is ending.
    Report(Uuid, Option<Report>),
}

/// What has become of a worker, or is wanted of it.
pub enum News {
    Report(Report),
    Ended(ExitStatus),
    Restart(Wish, Channel),
}

pub struct Worker {
    name: Uuid,
    child: Child,
    channel: Channel,
}

impl Worker {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// If it has died, that will be the next news of it.
    pub fn tell(&self, command: &Command) {
        let _ = self.channel.send(command);
    }

    /// Has a worker that was never told to serve close the image and end.
    pub fn dismiss(mut self) {
        self.channel.hang_up();
        let _ = self.child.wait();
    }

    /// The same, without waiting for a cluster that may not answer.
    pub fn dismiss_later(self) {
        thread::spawn(|| self.dismiss());
    }
}

pub struct Crew<'a> {
    request: &'a MapRequest,
    folder: &'a Folder,
    /// The binary of the latest worker that served. It stays ours if the file is replaced.
    pub program: File,
    /// The caller's, which relative paths in the order need.
    directory: Option<PathBuf>,
    sender: Sender<Event>,
    events: Receiver<Event>,
    /// Those of workers that we were not listening to.
    deferred: VecDeque<Event>,
    /// Once it is known.
    pub device: Option<Device>,
    /// The device takes no writes, whatever the request says.
    pub read_only: bool,
    /// A signal has told us to end.
    pub stopping: bool,
}

impl<'a> Crew<'a> {
    /// SIGTERM and SIGINT must be blocked in every thread.
    pub fn new(request: &'a MapRequest, folder: &'a Folder) -> Result<Self> {
        let (sender, events) = channel();
        let (signals, restarts) = (sender.clone(), sender.clone());
        thread::spawn(move || {
            while SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]).wait().is_ok()
                && signals.send(Event::Signal).is_ok()
            {}
        });
        restart::listen(folder, move |wish, caller| drop(restarts.send(Event::Restart(wish, caller))))?;
        let (program, directory) = (File::open(super::THIS_BINARY)?, std::env::current_dir().ok());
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
            stopping: false,
        })
    }

    /// Starts a worker for the worker's end of a socket.
    pub fn spawn(&self, program: &File, socket: &UnixStream, role: Role, lookup: Lookup) -> Result<Worker> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = super::helper(format!("/proc/self/fd/{}", program.as_raw_fd()), "worker");
        command.arg(&self.folder.0).stdin(OwnedFd::from(theirs)).stdout(OwnedFd::from(socket.try_clone()?));
        let encryption = self.request.encryption().clone();
        command.args(encryption.is_some().then_some("--encrypted"));
        if let Some(directory) = self.directory.as_ref().filter(|directory| directory.exists()) {
            command.current_dir(directory);
        }
        let child = command.stderr(Stdio::inherit()).spawn().context(|| "cannot start a worker")?;
        if let (Role::Heir { .. }, Ok(Some(record))) = (role, self.folder.record()) {
            // It may wait for the cluster for ever, and `unmap --force` must find it.
            let _ =
                self.folder.write_record(&Record { worker_pid: child.id(), holder_pid: std::process::id(), ..record });
        }
        let (sender, name) = (self.sender.clone(), Uuid::new_v4());
        let channel = Channel::new(ours).forward(move |report| drop(sender.send(Event::Report(name, report))))?;

        let MapRequest { config, log, hook, state_is_fleeting, timeouts, .. } = self.request;
        let (mut config, log, hook) = (config.clone(), log.clone(), hook.clone());
        if self.read_only {
            (config.read_only, config.exclusive) = (true, false);
        }
        if let Store::Ceph(options) = &mut config.store {
            // The device's requests wait through an outage, so its new server must too.
            options.waits_for_osds = matches!(role, Role::Heir { .. });
        }
        let _ = channel.send(&Order {
            config,
            log,
            hook,
            state_is_fleeting: *state_is_fleeting,
            mends_socket: timeouts.io.is_zero(),
            reattach_timeout: Some(timeouts.reattach),
            role,
            lookup,
            device: self.device,
            encryption,
        });
        Ok(Worker { name, child, channel })
    }

    /// Waits for the next thing that concerns `worker`, and passes signals on to it meanwhile.
    pub fn news(&mut self, worker: &mut Worker) -> Result<News> {
        let name = worker.name;
        loop {
            let earlier =
                self.deferred.iter().position(|event| matches!(event, Event::Report(from, _) if *from == name));
            match earlier.and_then(|index| self.deferred.remove(index)).or_else(|| self.events.recv().ok()) {
                Some(Event::Report(_, Some(Report::Warning(warning)))) => crate::support::log::relay(&warning),
                Some(Event::Report(from, Some(report))) if from == name => return Ok(News::Report(report)),
                Some(Event::Report(from, None)) if from == name => return Ok(News::Ended(worker.child.wait()?)),
                Some(Event::Restart(wish, caller)) => return Ok(News::Restart(wish, caller)),
                Some(Event::Signal) => {
                    self.stopping = true;
                    self.stop(worker);
                }
                other => self.deferred.extend(other),
            }
        }
    }

    /// Passes on a signal that came while we were waiting for another worker.
    pub fn stop(&self, worker: &Worker) {
        if self.stopping {
            let _ = kill(Pid::from_raw(worker.pid() as i32), Signal::SIGTERM);
        }
    }

    /// The worker's next report, or how it has ended.
    pub fn answer(&mut self, worker: &mut Worker) -> Result<Result<Report, ExitStatus>> {
        loop {
            match self.news(worker)? {
                News::Report(report) => return Ok(Ok(report)),
                News::Ended(status) => return Ok(Err(status)),
                News::Restart(_, caller) => {
                    drop(caller.send(&Err::<(), _>(Error::new(Kind::Busy, "it is changing its worker already"))))
                }
            }
        }
    }

    /// Waits until a new worker has opened the image. If it has not, it has ended.
    pub fn opened(&mut self, worker: &mut Worker) -> Result<Option<Ready>> {
        match self.answer(worker)? {
            Ok(Report::Opened(Ok(ready))) => {
                if let Some(Ready { key: Some(key), .. }) = &ready {
                    *self.request.encryption() = Some(Encryption::Key(key.clone()));
                }
                Ok(ready)
            }
            Ok(Report::Opened(Err(error))) => self.answer(worker).and(Err(error)),
            Ok(_) => bail!(Invalid, "the worker's first report is not an answer"),
            Err(status) => bail!(Died, "the worker ended while opening the image ({status})"),
        }
    }
}
