//! What a server tells of itself, and how `nbd stats` gets it.
//!
//! A server only counts. Rates and percentiles come from the difference between two samples, so any number of
//! onlookers can each have their own interval.

mod exports;
mod requests;
mod socket;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use exports::Exports;
pub use requests::{Metered, Requests};
pub use socket::{StatsSocket, fetch};

use crate::layers::cache;
use crate::support::meter::{Tally, Wait};

/// A server's state, and its counts since it started. The reader may be of another release, so a field that is added
/// here needs a default, and none may change its meaning.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    /// Its SPEC.
    pub image: String,
    /// Where an export listens.
    pub address: Option<String>,
    /// Tells this server from the next. It is zero while there is none.
    pub server: u64,
    /// How long it has been serving.
    pub seconds: f64,
    /// What clients have asked for, by command.
    pub requests: BTreeMap<String, Tally>,
    /// What the store was asked for, by operation.
    pub store: BTreeMap<String, Tally>,
    /// In all writes to the store.
    pub extents: u64,
    /// The cache.
    pub cache: cache::Status,
    /// `held`, `exclusive`, `released`, `lost`, or `none` if there is none to hold.
    pub lock: Option<String>,
    /// Why requests are waiting, if they are.
    pub waiting: Option<Wait>,
    /// Why they fail, if they do.
    pub failed: Option<String>,
    /// The latest that a client has got.
    pub last_error: Option<String>,
}
