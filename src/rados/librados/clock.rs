//! This machine's clocks.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nix::time::{ClockId, clock_gettime};

use super::Librados;
use crate::rados::Clock;

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).expect("Linux has this clock").into()
}

impl Clock for Librados {
    fn now(&self) -> Duration {
        read(ClockId::CLOCK_BOOTTIME)
    }

    fn time_asleep(&self) -> Duration {
        self.now().saturating_sub(read(ClockId::CLOCK_MONOTONIC))
    }

    fn unix_seconds(&self) -> i64 {
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64
    }
}
