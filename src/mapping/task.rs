//! Operations that wait for a device's requests. Each runs in a process of its own, because one that is waiting for a
//! device can neither be interrupted nor exit, and would keep its sockets and locks.

use std::fs::File;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::container::leave_container;
use super::spawn::{THIS_BINARY, hidden_command};
use crate::nbd::kernel::{Device, ResizeParams};
use crate::support::error::{Context, Result, bail};
use crate::support::system::wait_until;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Task {
    /// Empties the kernel's cache, and then the server's.
    Sync,
    DrainQueue,
    Resize(ResizeParams),
    DropPageCache,
    MakeWritable,
    LimitDiscards(u64),
    /// Only if the device still has this `pid`.
    ShortenTimer(u32),
}

impl Task {
    fn command(self, device: Device) -> Result<Command> {
        let mut helper = hidden_command(THIS_BINARY, "device-task");
        helper.arg(device.path()).arg(serde_json::to_string(&self)?);
        Ok(helper)
    }

    /// Whether it has succeeded, or `None` if it is still running after `time`.
    pub fn run(self, device: Device, time: Duration) -> Result<Option<bool>> {
        let mut child = self.command(device)?.spawn().context(|| "cannot start a process")?;
        wait_until(time, || !matches!(child.try_wait(), Ok(None)));
        let status = child.try_wait()?;
        if status.is_none() {
            thread::spawn(move || child.wait());
        }
        Ok(status.map(|status| status.success()))
    }

    /// Waits for as long as it takes.
    pub fn finish(self, device: Device) -> Result<()> {
        let ended = self.command(device)?.stderr(Stdio::piped()).output().context(|| "cannot start a process")?;
        match String::from_utf8_lossy(&ended.stderr).trim().trim_start_matches("nbd: ") {
            _ if ended.status.success() => Ok(()),
            "" => bail!(Io, "the process that was changing {device} has ended ({})", ended.status),
            message => bail!(Io, "{message}"),
        }
    }
}

/// Shortens the request timer of a device that has no timeout, and waits for that no longer than `time`.
pub(super) fn shorten_timer(device: Device, time: Duration) {
    if let Some(pid) = device.pid().filter(|_| device.can_shorten_timer())
        && let Err(error) = Task::ShortenTimer(pid).run(device, time)
    {
        tracing::warn!("a change of server will take longer: {error}");
    }
}

/// The work of the hidden command that runs a task.
pub fn run_task(device: Device, task: &str) -> Result<()> {
    leave_container();
    match serde_json::from_str(task)? {
        Task::Sync => Ok(File::open(device.path())?.sync_all()?),
        Task::DrainQueue => device.drain_queue(),
        Task::Resize(resize) => device.resize(resize),
        Task::DropPageCache => device.drop_page_cache(),
        Task::MakeWritable => device.make_writable(),
        Task::LimitDiscards(bytes) => device.limit_discards(bytes),
        Task::ShortenTimer(pid) => {
            if device.pid() == Some(pid) {
                device.shorten_timer();
            }
            Ok(())
        }
    }
}
