//! `rbd feature enable` and `disable`.

use nix::errno::Errno;

use super::JobContext;
use super::context::OBJECTS_AT_ONCE;
use crate::rbd::format::{Features, HEAD, Job, JournalHeader, MapObject, MirrorState};
use crate::support::error::{Context, Kind, Result, bail};

/// They come and go together.
const MAP: Features = Features(Features::OBJECT_MAP.0 | Features::FAST_DIFF.0);
const NONE: Features = Features(0);

impl JobContext {
    pub(super) async fn set_features(&self, asked: Features, enable: bool) -> Result<()> {
        let current = self.metadata().features;
        let asked = if asked.among(MAP) == NONE { asked } else { asked.with(MAP) };
        match if enable { asked.without(current) } else { asked.among(current) } {
            NONE if enable => Ok(()),
            // An owner that has died may have got half way.
            NONE => self.remove_records(asked).await,
            features if !enable => self.disable(features, current.without(features)).await,
            features if MAP.has(features) => self.enable_map(features).await,
            // The options of a new journal are the client's, so librbd takes the lock for that.
            _ => Err(Errno::EOPNOTSUPP.into()),
        }
    }

    /// The head and each snapshot, with its size.
    async fn revisions(&self) -> Result<Vec<(u64, u64)>> {
        let snapshots = self.header().snapshots().await?.into_iter().map(|snapshot| (snapshot.id, snapshot.size));
        Ok(snapshots.chain([(HEAD, self.metadata().size)]).collect())
    }

    /// The maps are flagged as invalid until `rbd object-map rebuild`.
    async fn enable_map(&self, features: Features) -> Result<()> {
        let (header, revisions) = (self.header(), self.revisions().await?);
        let create = async |&(snapshot, size): &(u64, u64)| {
            header.invalidate_map(snapshot, MAP).await.unless(Kind::NotFound)?;
            if features.has(Features::OBJECT_MAP) { self.reset_map(snapshot, size).await } else { Ok(()) }
        };
        self.for_each(revisions.iter(), revisions.len() as u64, OBJECTS_AT_ONCE, create).await?;
        let job = Job::SetFeatures { features, enable: true };
        let enable = self.recorded(&job, async || header.set_features(features, true).await);
        self.unblock_after(self.block().await?, enable).await
    }

    async fn disable(&self, features: Features, left: Features) -> Result<()> {
        let (header, need_lock) = (self.header(), MAP.with(Features::JOURNALING));
        if !need_lock.with(Features::EXCLUSIVE_LOCK).with(Features::DEEP_FLATTEN).has(features) {
            bail!(Invalid, "not all of these can be disabled");
        }
        if features.has(Features::EXCLUSIVE_LOCK) {
            if left.among(need_lock) != NONE {
                bail!(Invalid, "object-map and journaling need exclusive-lock");
            }
            if self.session.exclusive.get() {
                bail!(ReadOnly, "the image is mapped with --exclusive");
            }
            // Without a lock, nothing may be dirty.
            if let Some(host) = &self.host {
                self.pause.replace(Some(host.drain().await?));
            }
        }
        let drops_journal = features.has(Features::JOURNALING);
        if drops_journal {
            self.stop_mirroring().await?;
        }

        let blocked = match drops_journal {
            true if self.image.writes_ahead() => self.block_drained().await?,
            // It is the way out if a change in the journal can never be made.
            true => self.image.block_changes().await,
            false => self.block().await?,
        };
        let disable = async || header.set_features(features, false).await;
        let disable = async {
            let Some(journal) = self.image.journal().filter(|_| drops_journal) else {
                return self.recorded(&Job::SetFeatures { features, enable: false }, disable).await;
            };
            // The feature goes before the journal does, since an image that lacks its journal cannot be written.
            journal.commit_all().await?;
            journal.end_log().await?;
            self.until_answered(disable).await?;
            self.image.set_journal(None);
            self.until_done(async || journal.close().await).await
        };
        self.unblock_after(blocked, disable).await?;
        self.remove_records(features).await
    }

    /// Removes the objects of features that are off.
    async fn remove_records(&self, features: Features) -> Result<()> {
        let header = self.header();
        if features.has(Features::JOURNALING) {
            self.until_answered(async || JournalHeader::new(header)?.remove().await).await?;
        }
        if features.has(Features::OBJECT_MAP) {
            let revisions = self.revisions().await?;
            let remove = async |&(snapshot, _): &(u64, u64)| {
                MapObject::new(header, snapshot)?.remove().await?;
                header.validate_map(snapshot).await.unless(Kind::NotFound).map(drop)
            };
            self.for_each(revisions.iter(), revisions.len() as u64, OBJECTS_AT_ONCE, remove).await?;
        }
        Ok(())
    }

    /// In a pool whose journaled images are all mirrored, the feature is what turns mirroring off.
    async fn stop_mirroring(&self) -> Result<()> {
        let header = self.header();
        let Some(record) = header.mirror_record().await?.filter(|record| record.by_journal) else { return Ok(()) };
        if !header.is_pool_mirrored().await? {
            bail!(Invalid, "the image is mirrored by its journal; run `rbd mirror image disable` first");
        }
        header.set_mirror_state(&record, MirrorState::Disabling).await?;
        let journal = JournalHeader::new(header)?;
        for client in journal.clients().await? {
            let Some(snapshots) = client.mirror_snapshots()? else { continue };
            for name in &snapshots {
                self.remove_snapshot(name).await.unless(Kind::NotFound)?;
            }
            journal.unregister(&client).await?;
        }
        header.set_mirror_state(&record, MirrorState::Disabled).await
    }
}
