//! Empties the cache when the daemon says that its container is about to end.

use std::rc::Rc;

use tokio::signal::unix::Signal;
use tracing::{info, warn};

use crate::layers::cache::Cache;

/// After the signal, no write is answered before it is stored. The worker keeps its lock and its watch until it is
/// killed, since those are its successor's proof.
pub async fn write_through_on(mut signal: Signal, cache: Rc<Cache>) {
    signal.recv().await;
    cache.force_writethrough(true);
    match cache.store_answered().await {
        Ok(()) => info!("all writes are stored, for the end of the container"),
        Err(error) => warn!("the writes stay in the state folder, for the next daemon: {error}"),
    }
}
