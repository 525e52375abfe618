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

use super::crew::{Crew, News, Worker};
use super::folder::{Folder, Record};
use super::orders::{Command, Ending, Report, Role};
use super::request::MapRequest;
use super::restart::Wish;
use super::{link, socket};
use crate::nbd::kernel::Timeouts;
use crate::store::Lookup;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::limits::{WORKER_DEATHS_MAX, WORKER_PROVEN_AFTER};
use crate::support::spec::human_size;

/// Between attempts to reach a cluster that does not answer.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Supervisor<'a> {
    pub request: &'a MapRequest,
    pub folder: &'a Folder,
    pub crew: Crew<'a>,
    pub record: Record,
    /// The worker's end of the kernel's socket.
    pub socket: UnixStream,
    /// Workers that have died in a row.
    pub deaths: u32,
}

impl Supervisor<'_> {
    /// Returns when the device has no worker and is to get none.
    pub fn run(mut self, worker: Worker) -> Result<()> {
        self.crew.device = Some(self.record.device);
        let ended = self.supervise(worker);
        let (folder, Record { device, .. }) = (self.folder, &self.record);
        let _ = self.socket.shutdown(Shutdown::Both);
        if !matches!(ended, Ok(Ending::Disconnected)) && folder.may_have_server(&self.record) {
            // Nobody can bring a fenced device back without losing data, so its requests need not wait.
            let reattach = if folder.obstacle().is_some() { Duration::ZERO } else { self.request.timeouts.reattach };
            socket::abandon(*device, Timeouts { reattach, ..self.request.timeouts });
        }

        self.request.hook.iter().for_each(|hook| hook.thaw(folder, *device));
        match &ended {
            // `unmap` still has the device open, and removes the folder.
            Ok(_) if self.record.is_connected() && folder.is_ending() => {}
            Ok(_) if self.record.is_connected() => {
                info!("stopped with everything stored; `attach` goes on, `unmap` ends it")
            }
            Ok(_) => {
                device.tidy();
                folder.remove()?;
            }
            Err(error) => {
                let unstored = folder.dirty_bytes().map_or("an unknown amount".into(), human_size);
                error!("{error}; with {unstored} of writes not stored, the device fails until `attach` or `unmap`");
            }
        }
        link::tidy(*device);
        ended.map(drop)
    }

    fn supervise(&mut self, mut worker: Worker) -> Result<Ending> {
        let mut serving_since = Some(Instant::now());
        loop {
            let status = match self.crew.news(&mut worker)? {
                News::Report(report) => {
                    serving_since = serving_since.or(matches!(report, Report::Serving).then(Instant::now));
                    continue;
                }
                News::Restart(wish, caller) => {
                    let (result, ended) = self.restart(&mut worker, &wish);
                    let _ = caller.send(&result);
                    let Some(status) = ended else { continue };
                    status
                }
                News::Ended(status) => status,
            };
            match Ending::of(status) {
                Some(Ending::MadeWay) | None => {}
                Some(Ending::Stranded) => bail!(Io, "the worker has stopped"),
                Some(ending) => return Ok(ending),
            }
            // A kill from outside says nothing against a worker that had got as far as serving. Nor does its own after a
            // broken socket: it has stored everything, and giving up would fail a device that may yet recover.
            let was_killed = status.signal() == Some(Signal::SIGKILL as i32);
            let was_sound =
                serving_since.take().is_some_and(|since| was_killed || since.elapsed() >= WORKER_PROVEN_AFTER);
            self.deaths = if was_sound { 1 } else { self.deaths + 1 };
            worker = self.replace().context(|| format!("the worker ended ({status})"))?;
        }
    }

    fn lookup(&self) -> Lookup {
        self.record.subject.identity.clone().map_or(Lookup::ByName, Lookup::ByIdentity)
    }

    fn check_replaceable(&self) -> Result<()> {
        match self.folder.obstacle() {
            Some(obstacle) => bail!(Fenced, "{obstacle}"),
            None if self.crew.stopping || self.folder.is_ending() => bail!(Io, "the mapping was stopping"),
            None if !self.folder.may_have_server(&self.record) => {
                bail!(Io, "the device takes no other, being disconnected or set up by ioctl")
            }
            None if self.deaths >= WORKER_DEATHS_MAX => bail!(Io, "{WORKER_DEATHS_MAX} have died in a row"),
            None => Ok(()),
        }
    }

    /// Starts the heir of a worker that has died, and returns once that has been told to serve.
    fn replace(&mut self) -> Result<Worker> {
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
        loop {
            let mut worker =
                self.crew.spawn(&self.crew.program, &self.socket, Role::Heir { force: false }, self.lookup())?;
            self.record.worker_pid = worker.pid();
            match self.crew.opened(&mut worker) {
                Ok(_) => {
                    worker.tell(&Command::Serve(self.record.clone().into()));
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
    fn restart(&mut self, worker: &mut Worker, wish: &Wish) -> (Result<()>, Option<ExitStatus>) {
        let mut ended = None;
        let mut attempt = || {
            self.folder.obstacle().map_or(Ok(()), |obstacle| bail!(Fenced, "{obstacle}"))?;
            let program = File::open(&wish.program).context(|| wish.program.display())?;
            // The slow part of starting comes while the old worker is still serving.
            let mut relief = self.crew.spawn(&program, &self.socket, Role::Relief, self.lookup())?;
            let opened = self.crew.opened(&mut relief);
            self.crew.stop(worker);
            opened.context(|| "the old worker goes on")?;
            worker.tell(&Command::MakeWay(wish.patience));
            let answer = loop {
                match self.crew.answer(worker)? {
                    Ok(Report::Staying(error)) => break Err(error).context(|| "the old worker goes on"),
                    Ok(_) => {}
                    Err(status) => break Ok(*ended.insert(status)),
                }
            };
            let obstacle = self.folder.obstacle();
            if !answer.as_ref().is_ok_and(|status| Ending::of(*status) == Some(Ending::MadeWay)) || obstacle.is_some() {
                relief.dismiss_later();
                bail!(Io, "{}", obstacle.unwrap_or(format!("the old worker ended ({})", answer?)));
            }
            (*worker, ended) = (relief, None);
            self.record.worker_pid = worker.pid();
            self.folder.write_record(&self.record).unwrap_or_else(|error| warn!("{error}"));
            worker.tell(&Command::Serve(self.record.clone().into()));
            self.crew.stop(worker);
            if let Err(status) = self.crew.answer(worker)? {
                bail!(Io, "the new worker ended ({})", ended.insert(status));
            }
            info!("now served by {}", wish.program.display());
            self.crew.program = program;
            Ok(())
        };
        (attempt(), ended)
    }
}
