//! `rbd snap create`, and the snapshots of groups and mirrors.
//!
//! Writes pause only while the cache drains. All that is slow comes before, and the cache takes writes again while the
//! snapshot is recorded below it, unless they would go to the journal at once.

use std::cell::Cell;

use nix::errno::Errno;

use super::{Hold, JobContext};
use crate::rados::IoCtx;
use crate::rbd::format::{Answer, Features, HEAD, Job, MapObject, Message, RequestId, SnapshotFlags, SnapshotName};
use crate::support::error::{Context, Error, Kind, Result, bail};

/// A client that has died does not answer for 30 s, and each attempt waits for 5 s.
const QUIESCE_ATTEMPTS: u32 = 10;

impl JobContext {
    pub(super) async fn create_snapshot(&self, name: &SnapshotName, flags: SnapshotFlags) -> Result<()> {
        let header = self.header();
        let (others, limit, pool) =
            tokio::try_join!(header.snapshots(), header.snapshot_limit(), header.snapshot_pool())?;
        if others.iter().any(|other| other.name.is_same(name)) {
            bail!(Exists, "the image has a snapshot of that name");
        }
        if others.len() as u64 >= limit.max(1) {
            return Err(Errno::EDQUOT).context(|| "the image has as many snapshots as `rbd snap limit` allows");
        }
        let id = Cell::new(pool.allocate_snapshot().await?);
        let taken = if flags.skips_quiesce() || self.host.is_none() {
            self.take_snapshot(&*pool, &id, name, flags).await
        } else {
            let request = RequestId(self.session.me().await?, id.get());
            let taken = match self.quiesce(request).await {
                Err(error) if !flags.ignores_quiesce_errors() => Err(error),
                _frozen => self.take_snapshot(&*pool, &id, name, flags).await,
            };
            drop(header.notify(Message::Unquiesce(request)));
            taken
        };
        if taken.is_err() && !self.has_snapshot(id.get()).await? {
            self.give_up_id(&*pool, id.get()).await?;
        }
        taken?;
        if name.is_primary_mirror() {
            self.until_answered(async || header.complete_mirror_snapshot(id.get()).await).await?;
        }
        Ok(())
    }

    async fn has_snapshot(&self, id: u64) -> Result<bool> {
        Ok(self.header().snapshot(id).await.unless(Kind::NotFound)?.is_some())
    }

    async fn give_up_id(&self, pool: &dyn IoCtx, id: u64) -> Result<()> {
        MapObject::new(self.header(), id)?.remove().await?;
        pool.release_snapshot(id).await
    }

    /// The other clients come first, so that our hook freezes nothing while we wait for one that has died.
    async fn quiesce(&self, request: RequestId) -> Result<Option<Hold>> {
        let others = self.quiesce_others(request).await;
        let Some(host) = self.host.as_ref().filter(|_| others.is_ok()) else { return others.map(|()| None) };
        host.freeze().await.map(Some)
    }

    async fn quiesce_others(&self, request: RequestId) -> Result<()> {
        for _ in 0..QUIESCE_ATTEMPTS {
            let replies = self.header().notify(Message::Quiesce(request)).await?.0;
            for (peer, reply) in &replies {
                if let Some(Answer::No(errno)) = reply.filter(|answer| *answer != Answer::No(Errno::EOPNOTSUPP)) {
                    return Err(Error::from(errno)).context(|| format!("client.{} cannot quiesce", peer.instance));
                }
            }
            if replies.iter().all(|(_, reply)| reply.is_some()) {
                return Ok(());
            }
        }
        bail!(TimedOut, "a client of the image does not answer; see `rbd status`")
    }

    async fn take_snapshot(
        &self,
        pool: &dyn IoCtx,
        id: &Cell<u64>,
        name: &SnapshotName,
        flags: SnapshotFlags,
    ) -> Result<()> {
        let blocked = self.block_drained().await?;
        let map = self.image.map().filter(|_| !flags.skips_map());
        let add = async || loop {
            // The map first, so that the snapshot never lacks one.
            if let Some(map) = &map {
                map.copy_to(id.get()).await?;
            }
            match self.header().add_snapshot(id.get(), name).await {
                Err(error) if error.errno() == Errno::ESTALE => {
                    self.give_up_id(pool, id.replace(pool.allocate_snapshot().await?)).await?;
                }
                // An attempt that has timed out may have added it.
                Err(error) if !self.has_snapshot(id.get()).await? => return Err(error),
                _ => return Ok(()),
            }
        };
        let take = async {
            self.recorded(&Job::CreateSnapshot(name.clone(), flags), add).await?;
            if map.is_some() && self.metadata().features.has(Features::FAST_DIFF) {
                self.until_answered(async || MapObject::new(self.header(), HEAD)?.follow_snapshot().await).await?;
            }
            Ok(())
        };
        self.unblock_after(blocked, take).await
    }
}
