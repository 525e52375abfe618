//! Keeps the changes that librados already has from reaching the image once the image may be another client's.
//!
//! When the lease runs out with changes in flight, our client is taken off the network. A second one waits for the
//! cluster and finds out whether the image is still ours. Only then does the first come back, and finish what it had.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;
use tracing::{error, info, warn};

use super::RETRY_AFTER;
use super::session::{HeaderSession, LOCK_TAKEN};
use crate::rados::exit;
use crate::rbd::format::owner_of;
use crate::support::error::{Context, Error, Kind, Result, bail};

/// How long after the lease's end. The watch lasts at least 5 s longer than the lease.
const SUSPEND_AFTER: Duration = Duration::from_secs(2);
/// How long a client that has come back has to renew the lease.
const RENEWAL_TIME: Duration = Duration::from_secs(20);
/// A proof that has taken longer is made again, since its first part is out of date.
const PROOF_TIME_MAX: Duration = Duration::from_secs(10);
/// Timers stop while the machine is suspended, and the lease's clock does not.
const SLEEP_MAX: Duration = Duration::from_secs(5);

/// librados's threads outlive the task that looks after their changes.
struct StopOnDrop(Rc<HeaderSession>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop_changes(&Error::new(Kind::Fenced, "the image is closed"));
    }
}

impl HeaderSession {
    /// Suspends and resumes our client for as long as the image is open.
    pub async fn suspend_when_cut_off(self: Rc<Self>) {
        let (_guard, mut not_before) = (StopOnDrop(self.clone()), Duration::ZERO);
        while !self.is_closed() && self.lease.fence_error().is_none() {
            let left = (self.lease.end() + SUSPEND_AFTER).max(not_before).saturating_sub(self.header.cluster().now());
            if !left.is_zero() || !self.lease.has_changes_in_flight() {
                sleep(if left.is_zero() { SLEEP_MAX } else { left.min(SLEEP_MAX) }).await;
                continue;
            }
            warn!("no word from the cluster; writes in flight are held back until it confirms that the image is ours");
            self.suspend();
            match self.await_proof().await.and_then(|()| self.header.cluster().resume()) {
                Ok(()) => info!("the image is still ours, and the writes are sent"),
                Err(error) => {
                    // The changes may have ended meanwhile, and the reads of a suspended client would wait for ever.
                    let fence = Error::new(Kind::Fenced, error);
                    self.header.cluster().fence(&fence);
                    return self.fence(&fence);
                }
            }
            not_before = self.header.cluster().now() + RENEWAL_TIME;
        }
    }

    /// Keeps those in flight from ever reaching the image.
    pub fn stop_changes(&self, fence: &Error) {
        if self.lease.has_changes_in_flight() {
            self.suspend();
            self.header.cluster().fence(fence);
        }
    }

    fn suspend(&self) {
        if let Err(error) = self.header.cluster().suspend() {
            error!("{error}; ending the process, as nothing else stops its writes");
            exit(1);
        }
    }

    async fn await_proof(&self) -> Result<()> {
        loop {
            self.lease.fence_error().map_or(Ok(()), Err)?;
            let began = self.header.cluster().now();
            match self.prove().await {
                Ok(()) if self.header.cluster().now() - began < PROOF_TIME_MAX => {
                    return self.lease.fence_error().map_or(Ok(()), Err);
                }
                Ok(()) => {}
                Err(error) if error.kind() == Kind::Fenced => return Err(error),
                Err(error) => {
                    self.warnings.warn(format_args!("cannot confirm that the image is ours: {error}"));
                    // With `rados_osd_op_timeout`, or without the right, waiting writes fail.
                    self.lease.conclude(self.lease.begin(), Err(error));
                    sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    async fn prove(&self) -> Result<()> {
        let cluster = self.header.cluster();
        let header = self.header.with_client(cluster.second_client().await?).unless(Kind::NotFound)?;
        let Some(header) = header else { bail!(Fenced, "the image's pool was removed") };
        if header.cluster().is_blocklisted(&cluster.address()?).await? {
            bail!(Fenced, "this client is blocklisted, so another may have taken the image; unmap it and map it again");
        }
        let is_ours = async {
            if self.is_owner.get() {
                let owner = header.locker().await?.as_ref().and_then(owner_of);
                if owner.is_none_or(|owner| owner.instance != cluster.instance()) {
                    bail!(Fenced, "{LOCK_TAKEN}");
                }
            }
            if self.is_lockless.get() {
                self.watchers.check(&header).await?;
            }
            Ok(())
        };
        let Some(()) = is_ours.await.unless(Kind::NotFound)? else { bail!(Fenced, "the image was removed") };
        Ok(())
    }
}
