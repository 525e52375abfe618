//! The node daemon, which starts mappings for callers that may not outlive them.
//!
//! `callers` starts a process for each connection to its socket. Once a second, `resume` starts a supervisor for each
//! mapping whose processes have died, and `budget` shares the memory among the caches. All that they need is in the
//! state folder and in the kernel's keyring, so the daemon can be killed at any time. It never sees a request or a key,
//! and never opens an image or a device.

mod budget;
mod callers;
mod resume;

use std::ffi::OsString;
use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tracing::{info, warn};

pub use budget::default_memory_budget;

use self::resume::Resumer;
use super::container::CONTAINER_VARIABLE;
use super::host::Mapping;
use super::spawn::supervisor_command;
use super::state::{MappingDir, MappingRecord, StateDir};
use super::supervisor::DaemonContext;
use crate::nbd::kernel;
use crate::support::error::{Context, Result, bail};
use crate::support::log::RateLimitedLog;
use crate::support::spec::human_size;
use crate::support::system::{frames, wait_until};

const ROUND_PERIOD: Duration = Duration::from_secs(1);
/// The last daemon's mappings are killed a moment after it has ended. So long, rounds come more often.
const HANDOVER_TIME: Duration = Duration::from_secs(3);
/// Kubernetes kills a pod 30 s after it has asked it to end.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(20);

/// How a daemon is set up.
#[derive(Clone)]
pub struct DaemonOptions {
    /// Where its socket and its mappings are.
    pub state: StateDir,
    /// For all caches together, in bytes.
    pub memory_budget: u64,
    /// Whether its end kills all that it has started.
    pub in_container: bool,
}

impl DaemonOptions {
    /// Prepares a process that the daemon is going to start. Its own Ceph configuration must not leak to a caller.
    fn prepare(&self, mut command: Command) -> Command {
        for name in ["CEPH_ARGS", "CEPH_CONF", "CEPH_KEYRING"] {
            command.env_remove(name);
        }
        command.envs(self.in_container.then_some((CONTAINER_VARIABLE, "1"))).current_dir("/");
        command
    }

    fn supervisor(&self, command_line: &[OsString], resume: Option<&MappingDir>) -> Result<Command> {
        let context = DaemonContext { state: self.state.clone(), resume: resume.map(|folder| folder.0.clone()) };
        let mut supervisor = self.prepare(supervisor_command(command_line, &context)?);
        supervisor.stderr(Stdio::inherit());
        Ok(supervisor)
    }
}

/// The one daemon of a state folder.
pub struct Daemon {
    options: DaemonOptions,
    resumer: Resumer,
    is_stopping: Arc<AtomicBool>,
    warnings: RateLimitedLog,
    _lock: File,
}

fn is_running_child(pid: u32) -> bool {
    waitpid(Pid::from_raw(pid as i32), Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
}

impl Daemon {
    /// Resumes the mappings that an earlier daemon has left, and then takes callers. So these find each device served.
    pub fn start(options: DaemonOptions) -> Result<Self> {
        kernel::require_privilege()?;
        let lock = options.state.change(|| Ok(File::create(options.state.daemon_lock())?))?;
        if lock.try_lock().is_err() {
            let other = format!("another daemon is running in {}", options.state.0.display());
            if !options.in_container {
                bail!(Busy, "{other}");
            }
            // In an upgrade, the old pod is ended only once this one runs.
            info!("{other}; waiting for it to end");
            lock.lock()?;
        }
        let is_stopping = Arc::new(AtomicBool::new(false));
        for (signal, flag) in [(SIGTERM, is_stopping.clone()), (SIGINT, is_stopping.clone()), (SIGHUP, Arc::default())]
        {
            signal_hook::flag::register(signal, flag)?;
        }
        let mut daemon = Self {
            options,
            resumer: Resumer::default(),
            is_stopping,
            warnings: RateLimitedLog::default(),
            _lock: lock,
        };
        daemon.round();
        let DaemonOptions { state, memory_budget, .. } = &daemon.options;
        state.change(|| callers::listen(daemon.options.clone()))?;
        info!("listening in {}, with {} for all caches", state.0.display(), human_size(*memory_budget));
        Ok(daemon)
    }

    /// Runs until SIGTERM or Ctrl-C, and calls `after_round` about once a second.
    pub fn run(mut self, after_round: impl Fn()) -> Result<()> {
        let start = Instant::now();
        while !self.is_stopping.load(Ordering::Relaxed) {
            after_round();
            sleep(if start.elapsed() < HANDOVER_TIME { ROUND_PERIOD / 10 } else { ROUND_PERIOD });
            self.round();
        }
        let socket = self.options.state.0.join(frames::SOCKET_FILE);
        fs::remove_file(socket).unwrap_or_else(|error| warn!("cannot remove the socket: {error}"));
        if self.options.in_container {
            self.drain();
        }
        info!("stopped");
        Ok(())
    }

    fn round(&mut self) {
        while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|status| status != WaitStatus::StillAlive) {}
        let (served, dead): (Vec<_>, Vec<_>) = self.mappings().into_iter().partition(|(it, _)| it.has_process());
        for error in self.resumer.resume(&self.options, &dead) {
            self.warnings.warn(error);
        }
        let shared = budget::share(self.options.memory_budget, served.iter().map(|(folder, _)| folder));
        shared.context(|| "cannot limit a cache").unwrap_or_else(|error| self.warnings.warn(error));
    }

    fn mappings(&self) -> Vec<(MappingDir, MappingRecord)> {
        self.options.state.readable_mappings(|error| self.warnings.warn(error))
    }

    /// Has the workers that are about to be killed store their writes. They serve until then.
    fn drain(&self) {
        let mut mappings = self.mappings();
        mappings.retain(|(folder, record)| {
            is_running_child(record.supervisor_pid)
                && folder.has_worker()
                && Mapping::ours(folder.clone(), record.clone()).signal(Signal::SIGUSR1).is_ok()
        });
        wait_until(DRAIN_TIME_MAX, || {
            // Until the signal has arrived, a cache that is empty may fill again.
            sleep(Duration::from_millis(50));
            mappings.retain(|(folder, _)| folder.fatal_error().is_none() && matches!(folder.dirty_bytes(), Ok(1..)));
            mappings.is_empty()
        });
        for (_, MappingRecord { device, .. }) in mappings {
            warn!("the store has not taken the writes of {device}; they stay in the state folder, for the next daemon");
        }
    }
}
