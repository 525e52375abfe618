//! The flags of `daemon`.

use std::net::SocketAddr;

use clap::Args;

use super::state::StateArgs;
use super::values::{host_and_port, memory_budget};

#[derive(Args)]
pub struct DaemonArgs {
    /// The most memory for all caches together. A bare number means bytes [default: an eighth of the machine's]
    #[arg(long, env = "NBD_MEMORY_BUDGET", value_name = "SIZE", value_parser = memory_budget)]
    pub memory_budget: Option<u64>,
    /// Where to serve /metrics and /healthz. They need no login, and show the names of images and claims
    #[arg(long, env = "NBD_LISTEN", value_name = "HOST:PORT", default_value = "127.0.0.1:9809", value_parser = host_and_port)]
    pub listen: SocketAddr,
    /// Its end kills its mappings. They then store their writes at SIGTERM, and wait 300 s for the next daemon
    #[arg(long)]
    pub container: bool,
    #[command(flatten)]
    pub state: StateArgs,
}
