//! Moves the image's lock from a dead client to us in one operation.
//!
//! The class `lock` cannot do that: a `lock` would not see a `break_lock` earlier in its operation. Between two
//! operations another client could come and go unseen, and our own death there would leave no trace of whose the lock
//! was. But a lock is one extended attribute. So the OSD is made to write ours under a spare name, and that value
//! replaces the real one in the operation that breaks it.

use std::ffi::CStr;

use super::Header;
use super::lock::{self, Holding};
use crate::rados::{Locker, Step};
use crate::support::error::{Context, Kind, Result, bail};

const SPARE: &CStr = c"nbd_heir";
const SPARE_ATTRIBUTE: &CStr = c"lock.nbd_heir";
const ATTRIBUTE: &CStr = c"lock.rbd_lock";

impl Header {
    /// Makes `locker`'s lock ours, for our watch `handle`. False if that client no longer has it.
    pub async fn inherit_lock(&self, locker: &Locker, handle: u64) -> Result<bool> {
        let (object, holding) = (self.object(), Holding::of_watch(handle));
        let broken = lock::break_lock(locker)?;
        let inherit = async {
            let write = async |steps: &[Step<'_>]| self.pool.write_even_if_full(&object, steps).await;
            // An heir that died here has left it behind.
            if self.pool.attribute(&object, SPARE_ATTRIBUTE).await?.is_some() {
                write(&[Step::RemoveAttribute(SPARE_ATTRIBUTE)]).await?;
            }
            write(&[Step::AssertExists, Step::Call(holding.lock_named(SPARE))]).await?;
            let Some(ours) = self.pool.attribute(&object, SPARE_ATTRIBUTE).await? else {
                bail!(Unsupported, "this cluster keeps its locks in a way that nbd does not know");
            };
            let swapped = write(&[broken, Step::SetAttribute(ATTRIBUTE, &ours)]).await.unless(Kind::NotFound)?;
            write(&[Step::RemoveAttribute(SPARE_ATTRIBUTE)]).await?;
            Ok(swapped.is_some() && self.keep_lock(handle, handle).await?)
        };
        inherit.await.context(|| "cannot take over the last server's lock")
    }
}
