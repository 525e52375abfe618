//! The lease: how long we may act on what we last knew of the lock and the snapshots.
//!
//! A client that is stalled or cut off gets no notifications. Peers take it for dead after 30 s, and the blocklist entry that
//! stops its writes expires an hour later. So silence proves nothing, and what we know must be confirmed to stay valid.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use tokio::sync::Notify;

use crate::rados::Clock;
use crate::support::error::{Error, Kind, Result};
use crate::support::limits::WATCH_TIMEOUT;

/// The lease ends this long before the watch can.
const MARGIN: Duration = Duration::from_secs(5);
/// And at most this long after it was confirmed, which leaves out the 5 s between librados's pings of the watch.
const TERM: Duration = Duration::from_secs(20);

/// The right to change an image.
pub struct Lease {
    clock: &'static dyn Clock,
    until: Cell<Duration>,
    /// How often it has been doubted, and how often when the last successful attempt began.
    doubts: Cell<u64>,
    settled_doubts: Cell<u64>,
    /// How the latest attempt to confirm has failed, if it has.
    failure: RefCell<Option<Error>>,
    /// Changes that librados has, and may still deliver. One that has timed out counts for ever.
    changes: Cell<u64>,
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
    matches!(error.kind(), Kind::Fenced | Kind::TimedOut | Kind::Denied) || error.is_eio()
}

impl Lease {
    /// One that has not been confirmed yet.
    pub fn new(clock: &'static dyn Clock) -> Self {
        let (until, doubts, settled_doubts, failure, changes, concluded, wanted) = Default::default();
        Self { clock, until, doubts, settled_doubts, failure, changes, concluded, wanted }
    }

    /// Whether changes may start, and copies of the data be believed.
    pub fn is_valid(&self) -> bool {
        self.doubts == self.settled_doubts && self.clock.now() < self.until.get()
    }

    /// The time from which another client may have the image, whatever our doubts.
    pub fn end(&self) -> Duration {
        self.until.get()
    }

    /// Waits until it is valid, or until an attempt to confirm it fails in a way that waiting writes must hear of.
    pub async fn wait(&self) -> Result<()> {
        while !self.is_valid() {
            self.fence_error().map_or(Ok(()), Err)?;
            self.concluded.notified().await;
            self.failure.borrow().clone().filter(ends_waiting).map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Runs a change at a moment when it is valid. `change` must not reach librados before it is polled.
    pub async fn send<T>(&self, change: impl Future<Output = Result<T>>) -> Result<T> {
        self.wait().await?;
        self.count(change).await
    }

    /// Runs one that cannot wait for that, and still must not arrive long after it was sent.
    pub async fn count<T>(&self, change: impl Future<Output = Result<T>>) -> Result<T> {
        self.changes.update(|count| count + 1);
        let result = change.await;
        if !result.as_ref().is_err_and(|error| matches!(error.kind(), Kind::TimedOut | Kind::Fenced)) {
            self.changes.update(|count| count - 1);
        }
        result
    }

    /// Whether librados may yet deliver a change.
    pub fn has_changes_in_flight(&self) -> bool {
        self.changes.get() > 0
    }

    /// Why it has ended for good, if it has.
    pub fn fence_error(&self) -> Option<Error> {
        self.failure.borrow().clone().filter(|error| error.kind() == Kind::Fenced)
    }

    /// Makes it invalid until an attempt that begins after now has succeeded.
    pub fn doubt(&self) {
        self.doubts.update(|count| count + 1);
        self.wanted.notify_one();
    }

    /// Waits for the next doubt.
    pub async fn doubted(&self) {
        self.wanted.notified().await;
    }

    /// Begins an attempt to confirm it.
    pub fn begin(&self) -> Attempt {
        Attempt { began: self.clock.now(), doubts: self.doubts.get() }
    }

    /// Ends one. A success gives the time since the OSD was last known to have our watch.
    pub fn conclude(&self, attempt: Attempt, result: Result<Duration>) {
        match &result {
            _ if self.fence_error().is_some() => return,
            Ok(watch_age) if attempt.doubts == self.doubts.get() => {
                self.settled_doubts.set(attempt.doubts);
                self.until.set(
                    (attempt.began + TERM).min((self.clock.now() + WATCH_TIMEOUT - MARGIN).saturating_sub(*watch_age)),
                );
            }
            Err(error) if error.kind() == Kind::Fenced => self.until.set(Duration::ZERO),
            _ => {}
        }
        self.failure.replace(result.err());
        self.concluded.notify_waiters();
    }

    /// Ends it for good.
    pub fn revoke(&self, fence: &Error) {
        self.conclude(self.begin(), Err(fence.clone()));
    }
}
