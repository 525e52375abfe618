//! The flag that says where this host's mappings and exports are found.

use std::path::PathBuf;

use clap::Args;

use crate::layers::stats::Exports;
use crate::mapping::StateDir;
use crate::support::error::Result;
use crate::support::system::frames::DEFAULT_STATE_DIR;

#[derive(Args)]
pub struct StateArgs {
    /// Where mappings keep their state and their dirty pages, and exports are found; best on a tmpfs [default: /run/nbd]
    #[arg(long, env = "NBD_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl StateArgs {
    pub fn is_default(&self) -> bool {
        self.state_dir.is_none()
    }

    /// Where the servers of `serve` are found. Users other than root cannot write to the usual folder.
    pub fn exports(&self) -> Result<Exports> {
        let user = nix::unistd::geteuid();
        let default = if user.is_root() { DEFAULT_STATE_DIR.into() } else { format!("/tmp/nbd-{user}") };
        Ok(Exports(std::path::absolute(self.state_dir.clone().unwrap_or(default.into()))?))
    }

    /// Where mappings keep their state.
    pub fn state_dir(&self) -> Result<StateDir> {
        Ok(StateDir(std::path::absolute(self.state_dir.clone().unwrap_or(DEFAULT_STATE_DIR.into()))?))
    }
}
