//! How connections are told to stop, and how they have ended.

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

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

/// When a connection stops reading requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StopMode {
    /// At once.
    Now,
    /// After the request that has begun to arrive. Only the kernel can be trusted to send the rest of it.
    BetweenRequests,
    /// At once, and the socket is closed with no more replies, since the client has hung up.
    Abandon,
}

/// How a connection has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseReason {
    /// It has stopped between requests and answered them all, so another server can take over the socket.
    Stopped,
    /// The client has sent DISC.
    Disconnected,
    /// In any other way.
    Broken,
}
