//! RADOS, behind traits.
//!
//! A [`Cluster`] is one logged-in client. It opens an [`IoCtx`] for each pool, and that runs operations on objects. The
//! folder `librados` implements the traits for a real cluster, and the simulation does so in memory. One conformance
//! suite holds both to the same behaviour. This folder may use only `support`, and knows nothing of RBD.

#[cfg(not(feature = "rados"))]
mod absent;
mod captured;
#[cfg(feature = "rados")]
mod librados;
// Without librados, nothing reads what describes an operation.
#[cfg_attr(not(feature = "rados"), allow(dead_code))]
mod operations;
mod options;
mod process;
mod revisions;
mod throttle;
mod traits;

#[cfg(not(feature = "rados"))]
pub use absent::Librados;
#[cfg(feature = "rados")]
pub use librados::Librados;
pub use operations::{
    Call, Compression, Locker, Notification, ObjectStat, ReadPolicy, SnapContext, View, WatchEvent, WriteOp,
};
pub use options::{Options, bare_key};
pub use process::{exit, fit_heap, reused_bytes_max, trim_heap, tune_heap};
pub use revisions::Revisions;
pub use throttle::{InFlightLimit, ThrottleClass};
pub use traits::{Clock, Cluster, IoCtx, Registration, Watch};
