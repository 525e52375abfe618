//! Disconnects a device whose server may have stopped reading.
//!
//! The driver first sends a last message, with the lock that all generic netlink commands of the machine need. If the
//! socket is full it waits until the server reads again, or the socket is shut down.

use std::thread;
use std::time::Duration;

use super::host::Mapping;
use crate::nbd::kernel::process;
use crate::support::error::Result;
use crate::support::system::wait_until;

const SEND_TIME_MAX: Duration = Duration::from_millis(500);

pub(super) fn disconnect(mapping: &Mapping) -> Result<()> {
    let device = mapping.device;
    let disconnecting = thread::spawn(move || device.disconnect());
    while !wait_until(SEND_TIME_MAX, || disconnecting.is_finished()) {
        // The next round makes up for a process that is just being replaced.
        mapping.processes().into_iter().for_each(|pid| drop(process::shut_down_unread_sockets(pid)));
    }
    disconnecting.join().expect("a panic aborts")
}
