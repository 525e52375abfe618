//! A server's statistics, and the stats socket from which `nbd stats` reads them.
//!
//! [`Metered`] is the layer that times clients' requests. A server only counts, and sends a [`Sample`] of its counters
//! to whoever connects. Rates and percentiles come from the difference between two samples, so each reader can have its
//! own interval. This folder may use `disk`, `support`, and the status of the cache and of commits.

mod exports;
mod requests;
mod socket;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use exports::Exports;
pub use requests::{Metered, Requests};
pub use socket::{StatsSocket, fetch};

use crate::commit_log::CommitStatus;
use crate::layers::cache;
use crate::support::meter::{Tally, Wait};

/// A server's state, and its counts since it started. The reader may be of another release, so a field that is added
/// here needs a default, and none may change its meaning.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    /// The image's SPEC.
    pub image: String,
    /// Where an export listens.
    pub address: Option<String>,
    /// An id that differs from one server to the next. It is zero while there is no server.
    pub server: u64,
    /// How long it has been serving.
    pub seconds: f64,
    /// What clients have asked for, by command.
    pub requests: BTreeMap<String, Tally>,
    /// What the store was asked for, by operation.
    pub store: BTreeMap<String, Tally>,
    /// The number of extents in all writes to the store.
    pub extents: u64,
    /// The cache's state and counters.
    pub cache: cache::Status,
    /// How flushes are answered.
    pub commit: CommitStatus,
    /// Flushes and FUA requests together.
    pub commits: Tally,
    /// `held`, `exclusive`, `released`, `lost`, or `none` if there is none to hold.
    pub lock: Option<String>,
    /// Why requests are waiting, if they are.
    pub waiting: Option<Wait>,
    /// Why they fail, if they do.
    pub failed: Option<String>,
    /// Whether that is because the image is no longer ours.
    pub fenced: bool,
    /// How the user could make it faster.
    pub advice: Option<String>,
    /// The latest error that was sent to a client.
    pub last_error: Option<String>,
}
