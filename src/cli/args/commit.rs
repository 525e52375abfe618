//! The flags that say where flushed writes are.

use std::path::PathBuf;

use clap::Args;

use super::values::commit_log_size;
use crate::commit_log::{CommitMode, CommitOptions};
use crate::support::error::{Result, bail};
use crate::support::limits::COMMIT_LOG_BYTES;

#[derive(Args)]
pub struct CommitArgs {
    /// Where writes are when a flush returns
    #[arg(long, value_enum, env = "NBD_COMMIT", value_name = "MODE", default_value = "data")]
    commit: CommitMode,
    /// The folder for the log of `--commit local`, on a disk of this node. Images may share it
    #[arg(long, env = "NBD_COMMIT_DIR", value_name = "DIR")]
    commit_dir: Option<PathBuf>,
    /// The size of that log. A bare number means bytes [default: 32M]
    #[arg(long, env = "NBD_COMMIT_LOG_SIZE", value_name = "SIZE", value_parser = commit_log_size)]
    commit_log_size: Option<u64>,
    /// Go on even if a log has commits that cannot be replayed, and LOSE them
    #[arg(long)]
    discard_commits: bool,
}

impl CommitArgs {
    pub fn resolve(self) -> Result<CommitOptions> {
        if self.commit == CommitMode::Local && self.commit_dir.is_none() {
            bail!(Invalid, "--commit local needs --commit-dir, a folder on a disk of this node");
        }
        if self.commit_dir.as_ref().is_some_and(|dir| dir.to_str().is_none()) {
            bail!(Invalid, "the path of --commit-dir must be UTF-8, since the image's metadata records it");
        }
        Ok(CommitOptions {
            mode: self.commit,
            dir: self.commit_dir.map(std::path::absolute).transpose()?,
            log_bytes: self.commit_log_size.unwrap_or(COMMIT_LOG_BYTES),
            may_discard: self.discard_commits,
        })
    }
}
