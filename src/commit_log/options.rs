//! What the user chooses about commits, and what `nbd stats` shows of them.

use std::fmt::{self, Display};
use std::path::PathBuf;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::support::limits::COMMIT_LOG_BYTES;

/// Where writes are when a flush returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CommitMode {
    /// In the image's objects
    #[default]
    Data,
    /// In the image's journal, which needs the journaling feature
    Journal,
    /// In a log in --commit-dir. The newest commits are lost if this node is
    Local,
}

impl Display for CommitMode {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.to_possible_value().expect("none is skipped").get_name())
    }
}

/// The flags that begin with `--commit`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct CommitOptions {
    /// Where flushed writes are.
    pub mode: CommitMode,
    /// The folder for logs, as an absolute path. `Local` needs it, and the other modes look there for a log to replay.
    pub dir: Option<PathBuf>,
    /// The length of a new log.
    pub log_bytes: u64,
    /// Give up the commits that cannot be replayed, rather than refuse the image.
    pub may_discard: bool,
}

impl Default for CommitOptions {
    fn default() -> Self {
        Self { mode: CommitMode::Data, dir: None, log_bytes: COMMIT_LOG_BYTES, may_discard: false }
    }
}

/// How flushes are answered now. It is part of a server's samples.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CommitStatus {
    /// The one in force.
    pub mode: CommitMode,
    /// Why, if another was asked for.
    pub reason: Option<String>,
    /// The commits that only the local log has.
    pub lag_bytes: u64,
    /// The age of the oldest of them.
    pub lag_seconds: f64,
}
