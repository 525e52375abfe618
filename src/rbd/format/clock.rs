//! The lease's time, which unlike librados's also passes while the machine is suspended.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).expect("Linux has this clock").into()
}

/// Since the machine started.
pub fn now() -> Duration {
    read(ClockId::CLOCK_BOOTTIME)
}

/// How much of that it has spent suspended.
pub fn time_asleep() -> Duration {
    now().saturating_sub(read(ClockId::CLOCK_MONOTONIC))
}
