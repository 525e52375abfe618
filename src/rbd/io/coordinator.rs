//! What an image needs from whoever deals with its other clients.

use async_trait::async_trait;

use crate::disk::{RecoveryState, WatchEvidence};
use crate::support::error::{Error, Result};
use crate::support::meter::Wait;

/// The defaults suit an image that nobody else can change.
#[async_trait(?Send)]
pub trait Coordinator {
    /// Whether changes may start, and the object map be believed.
    fn has_lease(&self) -> bool {
        true
    }

    /// Waits until that holds, or gives the reason why writes must fail.
    async fn wait_for_lease(&self) -> Result<()> {
        Ok(())
    }

    /// Returns once writes are allowed, or with the reason why they will not be.
    async fn wait_until_writable(&self) -> Result<()> {
        Ok(())
    }

    /// Takes the lock, and from now on gives it to nobody. The last worker may have left it to us.
    async fn take_over_exclusively(&self, _recovery: RecoveryState) -> Result<()> {
        Ok(())
    }

    /// Whether we own the lock, and keep it from other writers.
    fn is_exclusive(&self) -> bool {
        false
    }

    /// Whether a worker with our rights could cut us off if we died, as it must before it writes.
    async fn can_blocklist(&self) -> Result<bool> {
        Ok(true)
    }

    /// Ends the jobs and closes the journal, but keeps the lock for the next worker. Nothing may be dirty or in flight.
    async fn retire(&self) -> Result<()> {
        Ok(())
    }

    /// Gives up the lock and the watch.
    async fn close(&self) -> Result<()> {
        Ok(())
    }

    /// The state of the lock, as `nbd stats` names it.
    fn lock_state(&self) -> &'static str;

    /// Why writes are waiting for other clients or for the cluster, if they are.
    fn wait_reason(&self) -> Option<Wait> {
        None
    }

    /// What the next worker needs to know if we die, and the image has no lock.
    fn watch_evidence(&self) -> Option<WatchEvidence> {
        None
    }

    /// Why writes fail, if they do.
    fn refusal(&self) -> Option<Error> {
        None
    }
}

/// For a clone's parent, and for an image in a directory store.
pub struct Unshared {
    /// Whether we are its writer.
    pub is_writer: bool,
}

impl Coordinator for Unshared {
    fn lock_state(&self) -> &'static str {
        if self.is_writer { "held" } else { "none" }
    }
}
