//! Moves the image's lock from a dead client to us in one operation.
//!
//! The class `lock` cannot do that: a `lock` would not see a `break_lock` earlier in its operation. Between two
//! operations another client could come and go unseen, and our own death there would leave no trace of whose the lock
//! was. But a lock is one extended attribute. So the OSD is made to write ours under a spare name, and that value
//! replaces the real one in the operation that breaks it.

use std::ffi::CStr;

use super::Header;
use super::lock::{self, LockEntry};
use crate::rados::{Locker, WriteOp};
use crate::support::error::{Context, Kind, Result, bail};

const SPARE: &CStr = c"nbd_heir";
const SPARE_ATTRIBUTE: &CStr = c"lock.nbd_heir";
const ATTRIBUTE: &CStr = c"lock.rbd_lock";

impl Header {
    /// Makes `locker`'s lock ours, for our watch `handle`. False if that client no longer has it.
    pub async fn take_over_lock(&self, locker: &Locker, handle: u64) -> Result<bool> {
        let (object, entry) = (self.object(), LockEntry::of_watch(handle));
        let broken = lock::break_lock(locker)?;
        let inherit = async {
            let write = async |ops: &[WriteOp<'_>]| self.pool.write_even_if_full(&object, ops).await;
            // A client that died here has left it behind.
            if self.pool.attribute(&object, SPARE_ATTRIBUTE).await?.is_some() {
                write(&[WriteOp::RemoveAttribute(SPARE_ATTRIBUTE)]).await?;
            }
            write(&[WriteOp::AssertExists, WriteOp::Call(entry.lock_named(SPARE))]).await?;
            let Some(ours) = self.pool.attribute(&object, SPARE_ATTRIBUTE).await? else {
                bail!(Unsupported, "this cluster keeps its locks in a way that nbd does not know");
            };
            let swapped = write(&[broken, WriteOp::SetAttribute(ATTRIBUTE, &ours)]).await.unless(Kind::NotFound)?;
            write(&[WriteOp::RemoveAttribute(SPARE_ATTRIBUTE)]).await?;
            Ok(swapped.is_some() && self.confirm_lock(handle, handle).await?)
        };
        inherit.await.context(|| "cannot take over the last server's lock")
    }
}
