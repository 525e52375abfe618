//! Keeps a connected device served: replaces a worker that dies, and changes workers for `restart`.

use std::fs::File;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tracing::{error, info, warn};

use super::socket;
use super::workers::{WorkerEvent, WorkerProcess, Workers};
use crate::mapping::link;
use crate::mapping::messages::{Role, WorkerCommand, WorkerExit, WorkerReport};
use crate::mapping::request::MapRequest;
use crate::mapping::restart::RestartRequest;
use crate::mapping::state::{MappingDir, MappingRecord};
use crate::nbd::kernel::Timeouts;
use crate::store::Lookup;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::limits::{WORKER_DEATHS_MAX, WORKER_PROVEN_AFTER};
use crate::support::spec::human_size;

/// Between attempts to reach a cluster that does not answer.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Supervisor<'a> {
    pub request: &'a MapRequest,
    pub folder: &'a MappingDir,
    pub workers: Workers<'a>,
    pub record: MappingRecord,
    /// The worker's end of the kernel's socket.
    pub socket: UnixStream,
    /// Workers that have died in a row.
    pub deaths: u32,
}

impl Supervisor<'_> {
    /// Returns when the device has no worker and is to get none. Without a `worker`, it starts one that recovers.
    pub fn run(mut self, worker: Option<WorkerProcess>) -> Result<()> {
        self.workers.device = Some(self.record.device);
        let ended = worker.map_or_else(|| self.start_recovery(), Ok).and_then(|worker| self.supervise(worker));
        let (folder, MappingRecord { device, .. }) = (self.folder, &self.record);
        if ended.is_ok() || self.workers.stopping {
            folder.forget_request();
        }
        let _ = self.socket.shutdown(Shutdown::Both);
        if !matches!(ended, Ok(WorkerExit::Disconnected)) && folder.may_have_server(&self.record) {
            // Nobody can bring a fenced device back without losing data, so its requests need not wait.
            let reattach = if folder.fatal_error().is_some() { Duration::ZERO } else { self.request.timeouts.reattach };
            socket::resume_with_closed_socket(*device, Timeouts { reattach, ..self.request.timeouts });
        }

        self.request.hook.iter().for_each(|hook| hook.thaw(folder, *device));
        match &ended {
            // `unmap` still has the device open, and removes the folder.
            Ok(_) if self.record.is_connected() && folder.is_ending() => {}
            Ok(_) if self.record.is_connected() => {
                info!("stopped with everything stored; `attach` goes on, `unmap` ends it")
            }
            Ok(_) => {
                device.reset_if_free();
                folder.remove()?;
            }
            Err(error) => {
                let unstored = folder.dirty_bytes().map_or("an unknown amount".into(), human_size);
                error!("{error}; with {unstored} of writes not stored, the device fails until `attach` or `unmap`");
            }
        }
        link::refresh(*device);
        ended.map(drop)
    }

    fn supervise(&mut self, mut worker: WorkerProcess) -> Result<WorkerExit> {
        let mut serving_since = Some(Instant::now());
        loop {
            let status = match self.workers.next_event(&mut worker)? {
                WorkerEvent::Report(report) => {
                    serving_since = serving_since.or(matches!(report, WorkerReport::Serving).then(Instant::now));
                    continue;
                }
                WorkerEvent::Restart(request, caller) => {
                    let (result, ended) = self.restart(&mut worker, &request);
                    let _ = caller.send(&result);
                    let Some(status) = ended else { continue };
                    status
                }
                WorkerEvent::Ended(status) => status,
            };
            match WorkerExit::of(status) {
                Some(WorkerExit::HandedOver) | None => {}
                Some(WorkerExit::FlushFailed) => bail!(Io, "the worker has stopped"),
                Some(ending) => return Ok(ending),
            }
            // SIGKILL of a worker that was serving does not count as a crash. It comes from outside, or from the worker
            // itself after a broken socket, and giving up would fail a device that may yet recover.
            let was_killed = status.signal() == Some(Signal::SIGKILL as i32);
            let was_healthy =
                serving_since.take().is_some_and(|since| was_killed || since.elapsed() >= WORKER_PROVEN_AFTER);
            self.deaths = if was_healthy { 1 } else { self.deaths + 1 };
            worker = self.replace().context(|| format!("the worker ended ({status})"))?;
        }
    }

    fn lookup(&self) -> Lookup {
        self.record.subject.identity.clone().map_or(Lookup::ByName, Lookup::ByIdentity)
    }

    fn check_replaceable(&self) -> Result<()> {
        match self.folder.fatal_error() {
            Some(fatal_error) => bail!(Fenced, "{fatal_error}"),
            None if self.workers.stopping || self.folder.is_ending() => bail!(Io, "the mapping was stopping"),
            None if !self.folder.may_have_server(&self.record) => {
                bail!(Io, "the device takes no other, being disconnected or set up by ioctl")
            }
            None if self.deaths >= WORKER_DEATHS_MAX => bail!(Io, "{WORKER_DEATHS_MAX} have died in a row"),
            None => Ok(()),
        }
    }

    /// Starts a new worker for one that has died, and returns once it has been told to serve.
    fn replace(&mut self) -> Result<WorkerProcess> {
        self.check_replaceable()?;
        warn!("the worker has died; starting another");
        // This keeps the link usable between the two sockets.
        let (interim, _other_end) = UnixStream::pair()?;
        link::publish(self.record.device, &interim);
        // Nobody knows how much of the old socket was read. On the new one requests wait for as long as it takes.
        self.socket.shutdown(Shutdown::Both)?;
        self.socket = socket::reconnect(self.record.device, self.request.timeouts)?;
        link::publish(self.record.device, &self.socket);
        interim.shutdown(Shutdown::Both)?;
        self.start_recovery()
    }

    /// The same on a socket that nobody has read. It keeps trying while the cluster does not answer.
    fn start_recovery(&mut self) -> Result<WorkerProcess> {
        loop {
            let mut worker = self.workers.spawn(
                &self.workers.program,
                &self.socket,
                Role::Recovery { force: false },
                self.lookup(),
            )?;
            self.record.worker_pid = worker.pid();
            match self.workers.opened(&mut worker) {
                Ok(_) => {
                    worker.send(&WorkerCommand::Serve(self.record.clone().into()));
                    return Ok(worker);
                }
                Err(error) if error.kind() == Kind::Died => self.deaths += 1,
                Err(error) if matches!(error.kind(), Kind::TimedOut | Kind::Io) => sleep(RETRY_AFTER),
                Err(error) => return Err(error),
            }
            self.check_replaceable()?;
        }
    }

    /// Hands the live socket to a worker from another binary. Also says if `worker`, old or new, has ended.
    fn restart(&mut self, worker: &mut WorkerProcess, request: &RestartRequest) -> (Result<()>, Option<ExitStatus>) {
        let mut ended = None;
        let mut attempt = || {
            self.folder.fatal_error().map_or(Ok(()), |fatal_error| bail!(Fenced, "{fatal_error}"))?;
            let program = File::open(&request.program).context(|| request.program.display())?;
            // The slow part of starting comes while the old worker is still serving.
            let mut upgrade = self.workers.spawn(&program, &self.socket, Role::Upgrade, self.lookup())?;
            let opened = self.workers.opened(&mut upgrade);
            self.workers.forward_stop(worker);
            opened.context(|| "the old worker goes on")?;
            worker.send(&WorkerCommand::Handover(request.drain_timeout));
            let answer = loop {
                match self.workers.next_report(worker)? {
                    Ok(WorkerReport::HandoverFailed(error)) => break Err(error).context(|| "the old worker goes on"),
                    Ok(_) => {}
                    Err(status) => break Ok(*ended.insert(status)),
                }
            };
            let fatal_error = self.folder.fatal_error();
            if !answer.as_ref().is_ok_and(|status| WorkerExit::of(*status) == Some(WorkerExit::HandedOver))
                || fatal_error.is_some()
            {
                upgrade.close_in_background();
                bail!(Io, "{}", fatal_error.unwrap_or(format!("the old worker ended ({})", answer?)));
            }
            (*worker, ended) = (upgrade, None);
            self.record.worker_pid = worker.pid();
            self.folder.write_record(&self.record).unwrap_or_else(|error| warn!("{error}"));
            worker.send(&WorkerCommand::Serve(self.record.clone().into()));
            self.workers.forward_stop(worker);
            if let Err(status) = self.workers.next_report(worker)? {
                bail!(Io, "the new worker ended ({})", ended.insert(status));
            }
            info!("now served by {}", request.program.display());
            self.workers.program = program;
            Ok(())
        };
        (attempt(), ended)
    }
}
