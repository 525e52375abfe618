//! How long we may act on what we last knew of the lock and the snapshots.
//!
//! A client that is stalled or cut off gets no news. Peers take it for dead after 30 s, and the blocklist entry that
//! stops its writes expires an hour later. So silence proves nothing, and what we know must be confirmed to stay valid.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use tokio::sync::Notify;

use crate::error::{Error, Kind, Result};

/// The OSD's 30 s, less the 5 s between librados's pings of the watch, and a margin.
const TERM: Duration = Duration::from_secs(20);

pub struct Lease {
    until: Cell<Duration>,
    doubts: Cell<u64>,
    /// How the latest attempt to confirm ended.
    outcome: RefCell<Result<()>>,
    concluded: Notify,
    wanted: Notify,
}

/// An attempt to confirm. It vouches only for the time when it began.
pub struct Attempt {
    began: Duration,
    doubts: u64,
}

/// Whether writes fail for this. Any other failure may pass, so they wait as they do in an outage.
pub fn ends_waiting(error: &Error) -> bool {
    matches!(error.kind(), Kind::Fenced | Kind::TimedOut | Kind::Denied)
}

/// This clock also runs while the machine is suspended.
#[cfg(not(test))]
fn now() -> Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME).expect("Linux has this clock").into()
}
#[cfg(test)]
use crate::simulation::now;

impl Lease {
    pub fn new() -> Self {
        Self {
            until: Cell::default(),
            doubts: 0.into(),
            outcome: Ok(()).into(),
            concluded: Notify::new(),
            wanted: Notify::new(),
        }
    }

    pub fn is_valid(&self) -> bool {
        now() < self.until.get()
    }

    /// Waits until it is valid, or until an attempt to confirm it fails in a way that waiting writes must hear of.
    pub async fn wait(&self) -> Result<()> {
        while !self.is_valid() {
            self.fence().map_or(Ok(()), Err)?;
            self.concluded.notified().await;
            self.outcome.borrow().clone().or_else(|error| if ends_waiting(&error) { Err(error) } else { Ok(()) })?;
        }
        Ok(())
    }

    /// Why it has ended for good, if it has.
    pub fn fence(&self) -> Option<Error> {
        self.outcome.borrow().clone().err().filter(|error| error.kind() == Kind::Fenced)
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
            _ if self.fence().is_some() => return,
            Ok(()) if attempt.doubts == self.doubts.get() => self.until.set(attempt.began + TERM),
            Err(error) if error.kind() == Kind::Fenced => self.until.set(Duration::ZERO),
            _ => {}
        }
        *self.outcome.borrow_mut() = result;
        self.concluded.notify_waiters();
    }
}
