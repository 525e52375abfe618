//! An asynchronous face on RADOS. It knows nothing of RBD.
//!
//! Behind it is librados, or in unit tests the simulation, or without the `rados` feature nothing.

// Without librados, nothing reads what describes an operation.
#![cfg_attr(any(test, not(feature = "rados")), allow(dead_code))]

#[cfg(not(feature = "rados"))]
mod absent;
#[cfg(feature = "rados")]
mod librados;
mod options;
mod process;
mod terms;

#[cfg(not(feature = "rados"))]
use absent as backend;
#[cfg(feature = "rados")]
use librados as backend;

#[cfg(test)]
pub use crate::simulation::rados::{Cluster, Notification, Pool, Registration, Watch, WatchEvent};
pub use backend::Cluster as Librados;
#[cfg(not(test))]
pub use backend::{Cluster, Notification, Pool, Registration, Watch, WatchEvent};
pub use options::{Options, bare_key};
pub use process::{exit, fit_heap, trim_heap, tune_heap};
pub use terms::{Call, Compression, Locker, ReadPolicy, SnapContext, Step, ThrottleClass, View};
