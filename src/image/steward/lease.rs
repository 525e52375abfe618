//! How long we may act on what we last knew of the lock and the snapshots.
//!
//! A client that is stalled or cut off gets no news. Peers take it for dead after 30 s, and the blocklist entry that
//! stops its writes expires an hour later. So silence proves nothing, and what we know must be confirmed to stay valid.

use std::cell::Cell;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use tokio::sync::{Notify, watch};

use crate::error::{Kind, Result};

/// The OSD's 30 s, less the 5 s between librados's pings of the watch, and a margin.
const TERM: Duration = Duration::from_secs(20);

pub struct Lease {
    until: Cell<Duration>,
    doubts: Cell<u64>,
    /// How the latest attempt to confirm ended.
    outcome: watch::Sender<Result<()>>,
    wanted: Notify,
}

/// An attempt to confirm. It vouches only for the time when it began.
pub struct Attempt {
    began: Duration,
    doubts: u64,
}

/// This clock also runs while the machine is suspended.
fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock").into()
}

impl Lease {
    pub fn new() -> Self {
        Self { until: Cell::default(), doubts: 0.into(), outcome: watch::Sender::new(Ok(())), wanted: Notify::new() }
    }

    pub fn is_valid(&self) -> bool {
        now() < self.until.get()
    }

    /// Waits until it is valid, or until an attempt to confirm it fails.
    pub async fn wait(&self) -> Result<()> {
        while !self.is_valid() {
            let mut outcomes = self.outcome.subscribe();
            if !outcomes.borrow().as_ref().is_err_and(|error| error.kind() == Kind::Fenced) {
                let _ = outcomes.changed().await;
            }
            outcomes.borrow().clone()?;
        }
        Ok(())
    }

    /// Ends it until an attempt that begins after now has succeeded.
    pub fn doubt(&self) {
        self.until.take();
        self.doubts.set(self.doubts.get() + 1);
        self.wanted.notify_one();
    }

    /// Waits for the next doubt.
    pub async fn doubted(&self) {
        self.wanted.notified().await;
    }

    pub fn begin(&self) -> Attempt {
        Attempt { began: now(), doubts: self.doubts.get() }
    }

    pub fn conclude(&self, attempt: Attempt, result: Result<()>) {
        match &result {
            Ok(()) if attempt.doubts == self.doubts.get() => self.until.set(attempt.began + TERM),
            Err(error) if error.kind() == Kind::Fenced => self.until.set(Duration::ZERO),
            _ => {}
        }
        let _ = self.outcome.send_replace(result);
    }
}
