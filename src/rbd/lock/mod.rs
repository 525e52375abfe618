//! The exclusive lock, and the watch and the lease that it rests on.
//!
//! `state` decides when to take the lock and when to give it up. It does no I/O, and the coordinator carries out what it
//! says. A [`HeaderSession`] is our watch and our lock as the cluster records them, and the other files work on that:
//!
//! - `follow` reads the header, and makes the image's I/O follow it.
//! - `renewal` confirms both every few seconds, which extends the lease.
//! - `suspension` takes our client off the network if the lease runs out with changes in flight.
//! - `watchers` proves that an image without a lock is still ours.
//! - `request` asks the lock's owner for it, and evicts an owner that is dead.
//! - `notifier` sends our notifications about the lock, and keeps them from piling up.
//! - `takeover` replaces a dead worker of the same device.
//!
//! This folder may use `io` and `format`. It tells the coordinator of what it finds with a [`SessionEvent`].

mod follow;
mod notifier;
mod renewal;
mod request;
mod session;
mod state;
mod suspension;
mod takeover;
mod watchers;

use super::RETRY_AFTER;
pub use follow::note_demotion;
pub use notifier::LockNotifier;
pub use session::{HeaderSession, SessionEvent};
pub use state::{Demand, LockAction, LockEvent, LockMachine};
