//! Taking the place of a server that has died, without waiting for its watch to expire.
//!
//! Its writes may be replayed only if nobody else has written since. The proof is a lock that has been its own all
//! along and now becomes ours in one step, or on an image without a lock a watch that kept other nodes away until ours
//! began. A server that dies at any point here leaves that proof to the next.

use super::Steward;
use crate::error::{Context, Kind, Result};
use crate::image::estate::{Client, Estate};
use crate::store::rados::Locker;
use crate::store::rbd::owner_of;

impl Steward {
    /// Our watch is registered, and we have not tried to lock.
    pub(super) async fn succeed(&mut self, estate: &mut Estate, me: &Client) -> Result<()> {
        let (header, cluster) = (&self.presence.header, self.presence.header.cluster());
        // An heir blocklists only those before it, so the last was not blocklisted by us.
        if let Some(last) = estate.predecessors.last()
            && cluster.is_blocklisted(&last.address).await?
        {
            estate.forfeit("the last server was blocklisted: another client may have taken the image")?;
        }
        if estate.writes.is_some()
            && !self.needs_lock()
            && !header.roll_call().await?.watchers().any(|id| estate.includes(id))
        {
            estate.forfeit("the last server's watch has expired: another client may have used the image")?;
        }
        estate.register.add(me)?;

        if self.needs_lock() && !self.image.read_only {
            let is_theirs = |locker: &Locker| owner_of(locker).is_some_and(|owner| estate.includes(owner.instance));
            let mut inherited = false;
            // It may still move from one of them to the next, by an operation that was on its way.
            for _ in &estate.predecessors {
                if !inherited && let Some(locker) = header.locker().await?.filter(is_theirs) {
                    inherited = self.presence.inherit_lock(&locker).await?;
                }
            }
            if !inherited && estate.writes.is_some() {
                estate.forfeit("the last server's lock was taken: another client may have written to the image")?;
            }
        }
        // What they had sent must not land on top of what we write.
        for Client { address, .. } in &estate.predecessors {
            let cut_off = cluster.blocklist(address).await;
            if self.image.read_only { cut_off.unless(Kind::Denied).map(drop) } else { cut_off }?;
        }
        Ok(())
    }
}
