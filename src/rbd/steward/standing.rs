//! How things stood after the steward's last run, for `nbd stats`.

use super::{Handle, Steward};
use crate::rbd::format::HEAD;
use crate::support::error::Error;
use crate::support::meter::Wait;

#[derive(Default)]
pub struct Standing {
    has_lock_feature: bool,
    wait: Option<Wait>,
    /// Why writes fail.
    pub refusal: Option<Error>,
}

impl Steward {
    /// `failure` is what the run has ended with.
    pub(super) fn publish(&self, failure: Option<&Error>) {
        let mut standing = self.presence.standing.borrow_mut();
        standing.has_lock_feature = self.needs_lock() && self.presence.snapshot == HEAD;
        standing.wait = match failure {
            Some(error) => Some(Wait::new("paused", format_args!("writes are paused: {error}"))),
            None if self.quiesce.stops_writes() => Some(Wait::new("snapshot", "another client is taking a snapshot")),
            None if self.claims.is_empty() => None,
            None => Some(Wait::new("lock", "another client has the image's lock; `rbd lock ls` shows which")),
        };
        match self.check_writable() {
            Err(refusal) if !self.image.read_only => standing.refusal = Some(refusal),
            // A lock that was refused is not asked for again until the next write.
            _ if self.needs_lock() && !self.presence.owns_lock.get() => {}
            _ => standing.refusal = None,
        }
    }
}

impl Handle {
    pub fn lock_state(&self) -> &'static str {
        match () {
            () if !self.0.standing.borrow().has_lock_feature => "none",
            () if self.0.lease.fence().is_some() => "lost",
            () if !self.0.owns_lock.get() => "released",
            () if self.0.exclusive.get() => "exclusive",
            () => "held",
        }
    }

    pub fn wait_reason(&self) -> Option<Wait> {
        let unconfirmed =
            || Wait::new("cluster", "the cluster has not confirmed our lock and watch; see `ceph status`");
        self.0.standing.borrow().wait.clone().or_else(|| (!self.0.lease.is_valid()).then(unconfirmed))
    }

    pub fn refusal(&self) -> Option<Error> {
        self.0.standing.borrow().refusal.clone()
    }
}
