//! The flag that says where this host's mappings and exports are found.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;

use super::words::Grammar;
use crate::layers::stats::Exports;
use crate::mapping::{Host, Invocation, StateDir};
use crate::store::Store;
use crate::support::error::Result;
use crate::support::spec::Spec;

const STATE_DIR: &str = "/run/nbd";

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
        let default = if user.is_root() { STATE_DIR.into() } else { format!("/tmp/nbd-{user}") };
        Ok(Exports(std::path::absolute(self.state_dir.clone().unwrap_or(default.into()))?))
    }

    /// The mappings of this host. One whose command line names no pool is taken to be in `store`'s default pool.
    pub fn host(self, store: Store) -> Result<Host> {
        let grammar = Grammar::new();
        let reader = move |line: &[OsString]| {
            let words = grammar.sort(line.get(1..)?);
            let [command, spec] = &words.operands[..] else { return None };
            let attaches = match command.to_str()? {
                "map" => None,
                "attach" => Some(words.value("device")?.parse().ok()?),
                _ => return None,
            };
            let own = words.settings.iter().rfind(|(option, _)| option == "rbd_default_pool");
            let spec =
                Spec { snap_id: words.value("snap-id").and_then(|id| id.parse().ok()), ..spec.to_str()?.parse().ok()? };
            let spec = spec.in_pool(|| own.map_or_else(|| store.default_pool(), |(_, pool)| Ok(pool.clone())));
            Some(Invocation { spec: spec.ok()?, attaches })
        };
        let state = StateDir(std::path::absolute(self.state_dir.unwrap_or(STATE_DIR.into()))?);
        Ok(Host { state, reader: Box::new(reader) })
    }
}
