//! What a worker learns of the cluster while it serves, and the next one needs in order to take its place.

use serde::{Deserialize, Serialize};

use super::MappingDir;
use crate::disk::WatchEvidence;
use crate::support::error::Result;

const FILE: &str = "seen.json";

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastSeen {
    /// Their addresses. Over months, all that `map` was given may be replaced.
    pub monitors: Option<String>,
    /// For an image without a lock.
    pub watch: Option<WatchEvidence>,
}

impl MappingDir {
    /// Without the file a takeover is only stricter.
    pub fn last_seen(&self) -> LastSeen {
        self.read_json(FILE).ok().flatten().unwrap_or_default()
    }

    pub fn record_seen(&self, seen: &LastSeen) -> Result<()> {
        self.write_json(FILE, seen)
    }
}
