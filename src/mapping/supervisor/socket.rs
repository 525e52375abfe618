//! The socket between the kernel and a worker.

use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::mapping::task::shorten_timer;
use crate::nbd::kernel::{Device, Timeouts};
use crate::nbd::server::{has_hung_up, widen_socket};
use crate::support::error::{Kind, Result, bail};

/// How long the kernel may take to notice that a socket has closed.
const NOTICE_TIME_MAX: Duration = Duration::from_secs(3);
const NOTICE_TIME: Duration = Duration::from_millis(100);

/// The kernel's end, and the worker's.
pub fn pair() -> Result<(UnixStream, UnixStream)> {
    let (kernels, workers) = UnixStream::pair()?;
    // The kernel's end stays narrow. The driver fills it from the memory reserve, and drops the socket if that runs
    // out.
    widen_socket(&workers);
    Ok((kernels, workers))
}

/// Gives a device whose socket has closed a new one, and returns the worker's end.
pub fn reconnect(device: Device, timeouts: Timeouts) -> Result<UnixStream> {
    let offer = || -> Result<UnixStream> {
        let (kernels, workers) = pair()?;
        device.resume(kernels.into(), timeouts)?;
        // The kernel drops a socket that it has no place for, and reports success.
        if has_hung_up(&workers) { bail!(Busy, "{device} still has a server") } else { Ok(workers) }
    };
    let start = Instant::now();
    loop {
        match offer() {
            Err(error) if error.kind() == Kind::Busy && start.elapsed() < NOTICE_TIME_MAX => sleep(NOTICE_TIME / 10),
            offered => return offered.inspect(|_| restore_timer(device, timeouts)),
        }
    }
}

/// Lets the requests that were sent on a closed socket wait, and then fail, like all others. The kernel would leave
/// them hanging until the socket is replaced, so it gets one that is closed already.
pub fn resume_with_closed_socket(device: Device, timeouts: Timeouts) {
    sleep(NOTICE_TIME);
    if let Ok((kernels, workers)) = UnixStream::pair() {
        drop(workers);
        if device.resume(kernels.into(), timeouts).is_ok() {
            restore_timer(device, timeouts);
        }
    }
}

/// The change may wait for the requests in flight, and those wait for a worker that our caller has yet to start.
fn restore_timer(device: Device, timeouts: Timeouts) {
    if timeouts.io.is_zero() {
        shorten_timer(device, Duration::ZERO);
    }
}
