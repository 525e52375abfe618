//! Taking the place of a server that has ended, without waiting for its watch to expire.
//!
//! Its writes may be replayed only if nobody else has written since. The proof is a lock that has been its own all
//! along and now becomes ours in one step, or on an image without a lock a watch that kept other nodes away until ours
//! began. A server that dies at any point here leaves that proof to the next.

use super::Steward;
use crate::disk::{ClientId, RecoveryState, TakeoverCause};
use crate::rados::Locker;
use crate::rbd::format::owner_of;
use crate::support::error::{Context, Kind, Result, bail};

impl Steward {
    /// Our watch is registered, and we have not tried to lock.
    pub(super) async fn succeed(&mut self, recovery: &mut RecoveryState, me: &ClientId) -> Result<()> {
        let (header, writes) = (&self.presence.header, !self.image.read_only);
        let Some(last) = recovery.predecessors.last() else { return recovery.log.add(me) };
        // An heir blocklists only those before it, so the last was not blocklisted by us.
        if header.cluster().is_blocklisted(&last.address).await? {
            recovery.discard_unreplayed("the last server was blocklisted: another client may have taken the image")?;
        }
        if writes && !self.needs_lock() {
            self.check_watch(recovery, me).await?;
        }
        recovery.log.add(me)?;

        let must_cut_off = writes && header.blocklists() && recovery.cause != TakeoverCause::Restart;
        // Their lock stays theirs if we cannot, so that whoever breaks it blocklists them.
        if must_cut_off && !header.cluster().may_blocklist().await? {
            bail!(Denied, "cannot blocklist the last server: this user needs `profile rbd` on the monitors");
        }
        if writes && self.needs_lock() {
            self.inherit_lock(recovery).await?;
        }
        // What they had sent must not land on top of what we write.
        for ClientId { address, .. } in &recovery.predecessors {
            let cut_off = header.blocklist(address).await;
            if must_cut_off { cut_off } else { cut_off.unless(Kind::Denied).map(drop) }?;
        }
        Ok(())
    }

    /// Takes over from a server that has made way for us, after the image was opened.
    pub(super) async fn relieve(&mut self) {
        let Some((mut recovery, waiter)) = self.recovery.take() else { return };
        let relieved = async {
            let me = self.presence.header.client_id()?;
            (self.stale, self.map_ready) = (true, false);
            self.succeed(&mut recovery, &me).await?;
            recovery.replay(&*self.image, &me).await
        };
        let _ = waiter.send(relieved.await);
    }

    async fn check_watch(&self, recovery: &mut RecoveryState, me: &ClientId) -> Result<()> {
        let replies = self.presence.header.roll_call().await?;
        if replies.watchers().any(|id| recovery.includes(id)) {
            return Ok(());
        }
        match replies.other_than(me.instance) {
            Some(client) if recovery.writes.is_some() || recovery.cause == TakeoverCause::Death => recovery
                .discard_unreplayed(&format!(
                    "the last server's watch has expired, and client.{client} has the image open"
                )),
            None if recovery.writes.is_some() && !recovery.is_sole_user => recovery
                .discard_unreplayed("the last server's watch has expired: another client may have used the image"),
            _ => Ok(()),
        }
    }

    async fn inherit_lock(&self, recovery: &mut RecoveryState) -> Result<()> {
        let is_theirs = |locker: &Locker| owner_of(locker).is_some_and(|owner| recovery.includes(owner.instance));
        // It may still move from one of them to the next, by an operation that was on its way.
        for _ in &recovery.predecessors {
            if let Some(locker) = self.presence.header.locker().await?.filter(is_theirs)
                && self.presence.inherit_lock(&locker).await?
            {
                return Ok(());
            }
        }
        if recovery.writes.is_some() || recovery.lock_owner.is_some_and(|holder| recovery.includes(holder)) {
            recovery
                .discard_unreplayed("the last server's lock was taken: another client may have written to the image")?;
        }
        Ok(())
    }
}
