//! How the image reaches its coordinator, and what `nbd stats` sees of that.

use std::cell::RefCell;
use std::rc::Rc;

use async_trait::async_trait;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::ImageCoordinator;
use super::events::{CoordinatorEvent, Waiter};
use crate::disk::{RecoveryState, WatchEvidence};
use crate::rbd::format::HEAD;
use crate::rbd::io::Coordinator;
use crate::rbd::lock::HeaderSession;
use crate::support::error::{Error, Kind, Result};
use crate::support::meter::Wait;

/// How things stood after the coordinator's last run.
#[derive(Default)]
pub struct LockStatus {
    has_lock_feature: bool,
    wait: Option<Wait>,
    /// Why writes fail.
    pub refusal: Option<Error>,
}

impl ImageCoordinator {
    /// `failure` is what the run has ended with.
    pub(super) fn publish_status(&self, failure: Option<&Error>) {
        let mut status = self.status.borrow_mut();
        status.has_lock_feature = self.needs_lock() && self.session.snapshot == HEAD;
        let refusal = failure.filter(|error| self.is_refusal(error));
        status.wait = match failure {
            Some(_) if refusal.is_some() => None,
            Some(error) => Some(Wait::new("paused", format_args!("writes are paused: {error}"))),
            None if self.quiesce.stops_writes() => Some(Wait::new("snapshot", "another client is taking a snapshot")),
            None if self.jobs.stop_writes() => {
                Some(Wait::new("snapshot", "we are taking a snapshot for another client"))
            }
            None if self.writers.is_empty() => None,
            None => Some(Wait::new("lock", "another client has the image's lock; `rbd lock ls` shows which")),
        };
        match refusal.cloned().map_or_else(|| self.check_writable(), Err) {
            Err(refusal) if !self.image.read_only => status.refusal = Some(refusal),
            // A lock that was refused is not asked for again until the next write.
            _ if self.needs_lock() && !self.session.is_owner.get() => {}
            _ => status.refusal = None,
        }
    }
}

pub struct CoordinatorHandle {
    pub session: Rc<HeaderSession>,
    pub sender: UnboundedSender<CoordinatorEvent>,
    pub status: Rc<RefCell<LockStatus>>,
}

impl CoordinatorHandle {
    async fn ask(&self, event: impl FnOnce(Waiter) -> CoordinatorEvent) -> Result<()> {
        let (waiter, answered) = oneshot::channel();
        let _ = self.sender.send(event(waiter));
        answered.await.unwrap_or_else(|_| Err(Error::new(Kind::Fenced, "the image is closed")))
    }
}

#[async_trait(?Send)]
impl Coordinator for CoordinatorHandle {
    fn has_lease(&self) -> bool {
        self.session.lease.is_valid()
    }

    async fn wait_for_lease(&self) -> Result<()> {
        self.session.lease.wait().await
    }

    async fn wait_until_writable(&self) -> Result<()> {
        self.ask(CoordinatorEvent::WriteWaits).await
    }

    async fn take_over_exclusively(&self, recovery: RecoveryState) -> Result<()> {
        self.session.exclusive.set(true);
        self.ask(|waiter| CoordinatorEvent::Handover(recovery.into(), waiter)).await?;
        self.wait_until_writable().await
    }

    fn is_exclusive(&self) -> bool {
        self.session.exclusive.get() && self.session.is_owner.get()
    }

    async fn can_blocklist(&self) -> Result<bool> {
        let header = &self.session.header;
        Ok(!header.blocklists() || header.cluster().may_blocklist().await?)
    }

    async fn retire(&self) -> Result<()> {
        self.ask(CoordinatorEvent::Retire).await
    }

    async fn close(&self) -> Result<()> {
        self.ask(CoordinatorEvent::Close).await
    }

    fn lock_state(&self) -> &'static str {
        match () {
            () if !self.status.borrow().has_lock_feature => "none",
            () if self.session.lease.fence_error().is_some() => "lost",
            () if !self.session.is_owner.get() => "released",
            () if self.session.exclusive.get() => "exclusive",
            () => "held",
        }
    }

    fn watch_evidence(&self) -> Option<WatchEvidence> {
        self.session.is_lockless.get().then(|| self.session.watchers.evidence())
    }

    fn wait_reason(&self) -> Option<Wait> {
        let unconfirmed =
            || Wait::new("cluster", "the cluster has not confirmed our lock and watch; see `ceph status`");
        self.status.borrow().wait.clone().or_else(|| (!self.has_lease()).then(unconfirmed))
    }

    fn refusal(&self) -> Option<Error> {
        self.status.borrow().refusal.clone()
    }
}
