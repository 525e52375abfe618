//! How a job keeps changes away: from the whole image for a moment, or from one object while it works on that.

use std::cell::RefCell;
use std::collections::BTreeMap;

use tokio::sync::{Notify, RwLockReadGuard, RwLockWriteGuard};

use super::Image;
use super::journaled::EVERYTHING;
use crate::support::error::Result;

/// While this exists, no change is in flight and none begins. The cache above may take writes that it does not append.
pub struct Blocked<'a> {
    _gate: RwLockWriteGuard<'a, ()>,
}

#[derive(Default, PartialEq, Eq)]
struct ObjectUsers {
    changes: u32,
    has_job: bool,
}

/// The objects that are being changed. Changes share one, and a job has it alone.
#[derive(Default)]
pub struct ObjectLocks {
    users: RefCell<BTreeMap<u64, ObjectUsers>>,
    released: Notify,
}

/// The right to change an object.
pub struct ObjectGuard<'a> {
    locks: &'a ObjectLocks,
    object: u64,
    is_job: bool,
}

/// A job's right to an object. The object map and the header stay as they are meanwhile.
pub struct HeldObject<'a> {
    _object: ObjectGuard<'a>,
    _gate: RwLockReadGuard<'a, ()>,
}

impl ObjectLocks {
    async fn wait(&self, object: u64, is_free: impl Fn(&ObjectUsers) -> bool) {
        while !self.users.borrow().get(&object).is_none_or(&is_free) {
            self.released.notified().await;
        }
    }

    pub(super) async fn share(&self, object: u64) -> ObjectGuard<'_> {
        self.wait(object, |users| !users.has_job).await;
        self.users.borrow_mut().entry(object).or_default().changes += 1;
        ObjectGuard { locks: self, object, is_job: false }
    }

    async fn take(&self, object: u64) -> ObjectGuard<'_> {
        self.wait(object, |users| !users.has_job).await;
        self.users.borrow_mut().entry(object).or_default().has_job = true;
        let guard = ObjectGuard { locks: self, object, is_job: true };
        self.wait(object, |users| users.changes == 0).await;
        guard
    }
}

impl Drop for ObjectGuard<'_> {
    fn drop(&mut self) {
        let mut all = self.locks.users.borrow_mut();
        let users = all.entry(self.object).or_default();
        if users.has_job {
            self.locks.released.notify_waiters();
        }
        users.changes -= u32::from(!self.is_job);
        users.has_job &= !self.is_job;
        if *users == ObjectUsers::default() {
            all.remove(&self.object);
        }
    }
}

impl Image {
    /// Waits for the changes in flight, and holds back later ones.
    pub async fn block_changes(&self) -> Blocked<'_> {
        Blocked { _gate: self.gate.write().await }
    }

    /// Makes sure that no change which has failed can take effect later.
    pub async fn settle(&self, _: &Blocked<'_>) -> Result<()> {
        self.redo_failed(EVERYTHING).await?;
        self.objects.sync().await
    }

    /// Waits for the changes of one object, and holds back later ones.
    pub async fn hold_object(&self, object: u64) -> HeldObject<'_> {
        let _gate = self.gate.read().await;
        HeldObject { _object: self.object_locks.take(object).await, _gate }
    }
}
