//! Takes a client off the network, and puts it back.
//!
//! librados sends an operation again whenever its link returns, however late, and cancelling one does not take it out
//! of a connection's queue. But its messenger can be told to shut down a socket before one in every N sends. With N = 1
//! no byte leaves the client, and it keeps its identity and its operations, as in any outage.

use std::sync::atomic::Ordering;

use tracing::warn;

use super::client::Librados;
use super::sockets::Outgoing;
use crate::support::error::{Context, Result};

const FAILURE_PERIOD: &str = "ms_inject_socket_failures";
/// Not 0, which a thread that has just seen the old value would divide by.
const NEVER: &str = "4611686018427387904";

impl Librados {
    /// From now on nothing that it has been given reaches the cluster.
    pub(super) fn stop_sending(&self) -> Result<()> {
        self.is_suspended.store(true, Ordering::Relaxed);
        let connections = Outgoing::all();
        self.set(FAILURE_PERIOD, "1")
            .and_then(|()| self.retry_promptly())
            .context(|| "cannot suspend the Ceph client")?;
        if let Err(error) = connections.and_then(|connections| connections.into_iter().try_for_each(Outgoing::abort)) {
            warn!("cannot reset the connections to the cluster, so the kernel may yet deliver what they hold: {error}");
        }
        Ok(())
    }

    /// It connects again within seconds, and sends what it has kept.
    pub(super) fn start_sending(&self) -> Result<()> {
        self.set(FAILURE_PERIOD, NEVER).map(|()| self.is_suspended.store(false, Ordering::Relaxed))
    }

    /// Its pauses between attempts to connect would grow to half a minute, which is all the time that a watch has.
    pub(super) fn retry_promptly(&self) -> Result<()> {
        self.set("ms_max_backoff", "1").and(self.set("mon_client_hunt_interval_max_multiple", "1"))
    }
}
