//! Serves a [`Disk`](crate::disk::Disk) over sockets. All connections run on the thread that owns the disk.

mod admission;
mod budget;
mod connection;
mod listener;
mod outbox;
mod pool;
mod relay;
mod socket;
mod terms;
#[cfg(test)]
mod tests;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub use budget::Budget;
#[cfg(feature = "internals")]
pub use connection::negotiate;
pub use connection::{CloseReason, Halt, has_hung_up, transmit, widen_socket};
pub use listener::{Address, Listener};
pub use socket::Socket;

use crate::support::error::Result;

/// Tells connections to stop taking requests.
#[derive(Clone)]
pub struct Stop(watch::Receiver<bool>);

impl Stop {
    /// Fires on SIGTERM or SIGINT, which from now on no longer end the process.
    pub fn on_signal() -> Result<Self> {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let (fire, fired) = watch::channel(false);
        tokio::task::spawn_local(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            fire.send_replace(true);
        });
        Ok(Self(fired))
    }

    /// Waits until it has fired.
    pub async fn wait(mut self) {
        let _ = self.0.wait_for(|fired| *fired).await;
    }
}
