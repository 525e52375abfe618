//! The exclusive lock on the header, taken exactly as librbd takes it so that each can ask the other for it.

use std::ffi::CStr;

use super::codec::Encoder;
use super::{Header, Peer};
use crate::rados::{Call, Locker, WriteOp};
use crate::support::error::{Context, Kind, Result, bail};

pub(super) const NAME: &CStr = c"rbd_lock";
const EXCLUSIVE: u8 = 1;
const TAG: &str = "internal";
/// The type of entity that `client.N` is.
const CLIENT: u8 = 8;

/// The arguments of the class `lock` that name one entry of `rbd_lock`.
pub(super) struct LockEntry {
    pub cookie: String,
    pub tag: &'static str,
}

impl LockEntry {
    /// The image's lock. Peers judge whether its holder is alive by the watch that the cookie names.
    pub fn of_watch(handle: u64) -> Self {
        Self { cookie: format!("auto {handle}"), tag: TAG }
    }

    fn identify(&self, name: &CStr) -> Encoder {
        Encoder::new().bytes(name.to_bytes()).u8(EXCLUSIVE).bytes(&self.cookie).bytes(self.tag)
    }

    pub fn lock(&self) -> Call {
        self.lock_named(NAME)
    }

    pub fn lock_named(&self, name: &CStr) -> Call {
        // No description, no expiry, no flags.
        call(c"lock", self.identify(name).bytes("").u64(0).u8(0))
    }

    pub fn unlock(&self) -> Call {
        call(c"unlock", Encoder::new().bytes(NAME.to_bytes()).bytes(&self.cookie))
    }

    pub fn assert(&self) -> Call {
        call(c"assert_locked", self.identify(NAME))
    }
}

pub(super) fn call(method: &'static CStr, arguments: Encoder) -> Call {
    Call { class: c"lock", method, input: arguments.versioned(1).0 }
}

fn instance_of(locker: &Locker) -> Option<u64> {
    locker.client.strip_prefix("client.")?.parse().ok()
}

/// Takes the lock away from `locker`, which is not told.
pub(super) fn break_lock(locker: &Locker) -> Result<WriteOp<'static>> {
    let Some(instance) = instance_of(locker) else { bail!(Busy, "{} holds the lock, and is no client", locker.client) };
    let arguments = Encoder::new().bytes(NAME.to_bytes()).u8(CLIENT).u64(instance).bytes(&locker.cookie);
    Ok(WriteOp::Call(call(c"break_lock", arguments)))
}

/// Whether an attempt to lock left us the holder.
pub(super) fn is_held(attempt: Result<()>) -> Result<bool> {
    Ok(attempt.unless(Kind::Exists).unless(Kind::Busy)?.is_some())
}

/// The client behind a lock that may be asked for and broken. Any other lock belongs to a user of `rbd lock add`.
pub fn owner_of(locker: &Locker) -> Option<Peer> {
    let instance = instance_of(locker)?;
    let handle = locker.cookie.strip_prefix("auto ")?.parse().ok()?;
    (locker.exclusive && locker.tag == TAG).then_some(Peer { instance, handle })
}

impl Header {
    /// Takes the lock for our watch `handle` if it is free.
    pub async fn try_lock(&self, handle: u64) -> Result<bool> {
        is_held(self.modify(LockEntry::of_watch(handle).lock()).await).context(|| "cannot lock the image")
    }

    /// Gives it up, if we have it.
    pub async fn unlock(&self, handle: u64) -> Result<()> {
        let unlocked = self.modify(LockEntry::of_watch(handle).unlock()).await;
        unlocked.unless(Kind::NotFound).map(drop).context(|| "cannot unlock the image")
    }

    /// Whether the lock that we took for the watch `cookie` is still ours. If so, it is now tied to the watch `handle`.
    pub async fn confirm_lock(&self, cookie: u64, handle: u64) -> Result<bool> {
        let new = LockEntry::of_watch(handle);
        if cookie != handle {
            // An attempt that timed out may have tied it to this watch already, or to one that has been lost since.
            let stored =
                self.locker().await?.as_ref().and_then(owner_of).filter(|owner| owner.instance == self.instance());
            let old = LockEntry::of_watch(stored.map_or(cookie, |owner| owner.handle));
            is_held(self.modify(call(c"set_cookie", old.identify(NAME).bytes(&new.cookie))).await)?;
        }
        let held = is_held(self.get(new.assert()).await.map(drop)).unless(Kind::NotFound);
        Ok(held.context(|| "cannot confirm the image's lock")? == Some(true))
    }

    /// Who holds it.
    pub async fn locker(&self) -> Result<Option<Locker>> {
        self.pool.locker(&self.object(), NAME).await.context(|| "cannot look up the image's lock")
    }

    /// Whether Ceph's options want a dead client blocklisted before its lock is taken, as they do by default.
    pub fn blocklists(&self) -> bool {
        !self.op_options.get().skips_blocklist
    }

    /// Cuts a client off from the cluster, so that none of its writes can arrive after ours.
    pub async fn blocklist(&self, address: &str) -> Result<()> {
        self.cluster().blocklist(address, self.op_options.get().blocklist_seconds).await
    }

    /// Frees the lock of a dead holder.
    pub async fn evict(&self, locker: &Locker) -> Result<()> {
        if self.blocklists() && instance_of(locker) != Some(self.instance()) {
            self.blocklist(&locker.address).await?;
        }
        let broken = self.pool.write_even_if_full(&self.object(), &[break_lock(locker)?]).await;
        broken.unless(Kind::NotFound).map(drop).context(|| "cannot break the image's lock")
    }
}
