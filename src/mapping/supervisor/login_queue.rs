//! Lets only a few resumed mappings log in at a time. Hundreds at once would take the processors from each other until
//! their logins timed out, again and again.

use std::fs::File;
use std::num::NonZero;
use std::thread;
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_WRLCK, SEEK_SET, flock};

use crate::mapping::state::{MappingDir, StateDir};
use crate::nbd::kernel::Device;
use crate::support::error::Result;
use crate::support::system::wait_until;

const LOGINS_PER_PROCESSOR: usize = 2;
/// One that waits for the cluster holds up the next for no longer.
const TURN_TIME_MAX: Duration = Duration::from_secs(5);

/// Waits for this mapping's turn, which ends once its next worker has recorded its client.
pub fn wait_for_turn(state: &StateDir, folder: &MappingDir, device: Device) -> Result<()> {
    let queues = LOGINS_PER_PROCESSOR * thread::available_parallelism().map_or(1, NonZero::get);
    // Each queue is a byte of this file. Such locks are apart from the daemon's `flock` on it.
    let file = File::options().write(true).open(state.daemon_lock())?;
    let l_start = (device.index() as usize % queues) as _;
    let byte = flock { l_type: F_WRLCK as _, l_whence: SEEK_SET as _, l_start, l_len: 1, l_pid: 0 };
    fcntl(&file, FcntlArg::F_OFD_SETLKW(&byte))?;
    let (folder, before) = (folder.clone(), folder.clients());
    thread::spawn(move || {
        wait_until(TURN_TIME_MAX, || folder.clients() != before);
        drop(file);
    });
    Ok(())
}
