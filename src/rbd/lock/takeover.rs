//! Takes the place of a worker that has ended, without waiting for its watch to expire.
//!
//! Its writes may be replayed only if nobody else has written since. There are two proofs of that. With a lock, the
//! lock has been the dead worker's all along, and now becomes ours in one operation. Without one, its watch has kept
//! other nodes away until ours began. A worker that dies at any point here leaves the same proof to the next.

use super::HeaderSession;
use super::watchers::has_changed;
use crate::disk::{ClientId, RecoveryState, TakeoverCause};
use crate::rados::Locker;
use crate::rbd::format::owner_of;
use crate::support::error::{Context, Kind, Result, bail};

impl HeaderSession {
    /// Compares the header with what the last worker has seen. This comes before our watch, which changes the header.
    pub async fn compare_header(&self, recovery: &mut RecoveryState) -> Result<()> {
        if let Some(evidence) = &mut recovery.watch_evidence {
            let modified = self.header.modified().await?;
            evidence.header.take_if(|reading| has_changed(*reading, modified));
        }
        Ok(())
    }

    /// Proves that the image is still the device's, takes its lock, and blocklists the earlier workers. Our watch must be
    /// registered. The caller replays the writes afterwards.
    pub async fn take_over(&self, recovery: &mut RecoveryState, me: &ClientId, has_lock_feature: bool) -> Result<()> {
        let (header, writes) = (&self.header, !self.read_only);
        let Some(last) = recovery.predecessors.last() else { return recovery.log.add(me) };
        // A worker blocklists only those before it, so the last was not blocklisted by us.
        if header.cluster().is_blocklisted(&last.address).await? {
            recovery.fail_unless_forced("the last server was blocklisted: another client may have taken the image")?;
        }
        // A feature that has come since their death proves nothing either.
        let had_no_lock = recovery.watch_evidence.is_some() && recovery.lock_owner.is_none();
        if writes && (!has_lock_feature || had_no_lock) {
            self.check_watch(recovery, me).await?;
        }
        recovery.log.add(me)?;

        let must_cut_off = writes && header.blocklists() && recovery.cause != TakeoverCause::Restart;
        // Their lock stays theirs if we cannot, so that whoever breaks it blocklists them.
        if must_cut_off && !header.cluster().may_blocklist().await? {
            bail!(Denied, "cannot blocklist the last server: this user needs `profile rbd` on the monitors");
        }
        if writes && has_lock_feature {
            self.take_their_lock(recovery).await?;
        }
        // What they had sent must not overwrite what we write.
        for ClientId { address, .. } in &recovery.predecessors {
            let cut_off = header.blocklist(address).await;
            if must_cut_off { cut_off } else { cut_off.unless(Kind::Denied).map(drop) }?;
        }
        Ok(())
    }

    async fn check_watch(&self, recovery: &mut RecoveryState, me: &ClientId) -> Result<()> {
        let replies = self.header.list_watchers().await?;
        if replies.watchers().any(|id| recovery.includes(id)) {
            return Ok(());
        }
        let (has_writes, is_unasked) = (recovery.writes.is_some(), recovery.cause == TakeoverCause::Death);
        let (seen, others) = (recovery.watch_evidence.as_ref(), || replies.watchers().filter(|id| *id != me.instance));
        // Those that watched beside the last worker have chosen to share the image, and they change the header.
        let is_new = |id: &u64| seen.is_none_or(|seen| !seen.watchers.contains(id));
        let may_have_been_used = others().next().is_none() && seen.is_none_or(|seen| seen.header.is_none());
        if let Some(client) = others().find(|id| has_writes || (is_unasked && is_new(id))) {
            let reason = format!("the last server's watch has expired, and client.{client} has the image open");
            recovery.fail_unless_forced(&reason)
        } else if (has_writes && !recovery.is_sole_user) || (is_unasked && may_have_been_used) {
            recovery.fail_unless_forced("the last server's watch has expired: another client may have used the image")
        } else {
            Ok(())
        }
    }

    async fn take_their_lock(&self, recovery: &mut RecoveryState) -> Result<()> {
        let is_theirs = |locker: &Locker| owner_of(locker).is_some_and(|owner| recovery.includes(owner.instance));
        // It may still move from one of them to the next, by an operation that was on its way.
        for _ in &recovery.predecessors {
            if let Some(locker) = self.header.locker().await?.filter(is_theirs)
                && self.take_over_lock(&locker).await?
            {
                return Ok(());
            }
        }
        if recovery.writes.is_some() || recovery.lock_owner.is_some_and(|holder| recovery.includes(holder)) {
            recovery
                .fail_unless_forced("the last server's lock was taken: another client may have written to the image")?;
        }
        Ok(())
    }
}
