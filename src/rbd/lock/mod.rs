//! The exclusive lock, and the watch and the lease that it rests on.
//!
//! `state` decides when to take the lock and when to give it up. It does no I/O, and the coordinator carries out what it
//! says. A [`HeaderSession`] is our watch and our lock as the cluster records them, and the other files work on that:
//!
//! - `renewal` confirms both every few seconds, which extends the lease.
//! - `suspension` takes our client off the network if the lease runs out with changes in flight.
//! - `watchers` proves that an image without a lock is still ours.
//! - `request` asks the lock's owner for it, and evicts an owner that is dead.
//! - `takeover` replaces a dead worker of the same device.
//!
//! This folder may use `io` and `format`. It tells the coordinator of what it finds with a [`SessionEvent`].

mod renewal;
mod request;
mod session;
mod state;
mod suspension;
mod takeover;
mod watchers;

use std::time::Duration;

pub use session::{HeaderSession, SessionEvent};
pub use state::{Demand, LockAction, LockEvent, LockMachine};

/// How long to wait before a step that has failed is tried again.
pub const RETRY_AFTER: Duration = Duration::from_secs(1);
