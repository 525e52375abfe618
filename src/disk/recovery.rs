//! What a worker that has ended leaves to the next one of the same device.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::{Disk, Durability, Extent, total_bytes};
use crate::support::error::{Context, Result, bail};
use crate::support::spec::human_size;

/// Groups of writes, of up to 4 MiB each.
const REPLAYS_IN_FLIGHT_MAX: usize = 8;

/// One process, as the store knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientId {
    /// Its global id, which no other ever has.
    pub instance: u64,
    /// In the form that blocklisting takes. Empty for the directory store.
    pub address: String,
}

/// What a worker has last seen of an image without a lock, while its watch lasted.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchEvidence {
    /// The global ids of the clients that watched the image.
    pub watchers: BTreeSet<u64>,
    /// A takeover drops this if the header has changed since.
    pub header: Option<HeaderReading>,
}

/// The header's time of change, and our own clock when we read it. Both are seconds since 1970.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeaderReading {
    /// The former.
    pub modified: i64,
    /// The latter.
    pub at: i64,
}

/// Writes that do not overlap, in groups.
pub type UnstoredWrites = Box<dyn Iterator<Item = Result<Vec<Extent>>>>;

/// Where the workers of a device keep what the next must know. Each call takes effect whole or not at all.
pub trait RecoveryLog {
    /// `worker` is about to act in the others' place.
    fn add(&self, worker: &ClientId) -> Result<()>;

    /// The writes are given up, and no later worker may take our lock or watch as proof that they may be replayed.
    fn discard_unreplayed(&self) -> Result<()>;

    /// The others are cut off, and all their writes are stored.
    fn complete(&self, worker: &ClientId) -> Result<()>;
}

/// Told our global id after we have taken the lock, and `None` before we give it up. It keeps [`RecoveryState::lock_owner`].
pub type LockRecord = Box<dyn Fn(Option<u64>) -> Result<()>>;

/// Why a device gets a new worker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TakeoverCause {
    /// The last one has died, and is replaced without anybody being asked.
    Death,
    /// Somebody has said that the device is to go on.
    Attach,
    /// The last one has handed over, with nothing in flight.
    Restart,
}

/// What a new worker must take over.
pub struct RecoveryState {
    /// The last worker, and then those that died while taking its place. All are dead.
    pub predecessors: Vec<ClientId>,
    /// What it had answered and not stored, if anything.
    pub writes: Option<UnstoredWrites>,
    /// The last of the device's workers to take the lock, unless it has given it up.
    pub lock_owner: Option<u64>,
    /// What shows, once their watches have expired, whether another client has come since.
    pub watch_evidence: Option<WatchEvidence>,
    /// Why we are here.
    pub cause: TakeoverCause,
    /// The user vouches that nobody else writes to the image.
    pub is_sole_user: bool,
    /// Give up the writes, rather than fail, if the image may have had another writer since.
    pub may_discard_writes: bool,
    /// Where this takeover is recorded. It outlives us.
    pub log: Box<dyn RecoveryLog>,
}

impl RecoveryState {
    pub(crate) fn includes(&self, instance: u64) -> bool {
        self.predecessors.iter().any(|client| client.instance == instance)
    }

    /// Another client may have had the image, for this reason. That is an error unless the user has forced the takeover.
    pub(crate) fn fail_unless_forced(&mut self, reason: &str) -> Result<()> {
        let unstored = if self.writes.take().is_some() { ", so its unstored writes are not replayed" } else { "" };
        if !self.may_discard_writes {
            bail!(Fenced, "{reason}{unstored}; unmap the device and map it again");
        }
        warn!("{reason}{unstored}; going on as forced");
        self.log.discard_unreplayed()
    }

    /// Stores the writes. Nothing else may use the image meanwhile, and its lock must stay with us.
    pub(crate) async fn replay(&mut self, image: &dyn Disk, worker: &ClientId) -> Result<()> {
        if let Some(writes) = self.writes.take() {
            let store = async |extents: Result<Vec<Extent>>| {
                let bytes = total_bytes(extents.as_deref().unwrap_or_default());
                image.write(extents?, Durability::OnFlush).await.map(|()| bytes)
            };
            let results: Vec<_> =
                stream::iter(writes).map(store).buffer_unordered(REPLAYS_IN_FLIGHT_MAX).collect().await;
            let bytes: u64 =
                results.into_iter().sum::<Result<u64>>().context(|| "cannot store the last server's writes")?;
            image.flush().await?;
            info!("recovered {} of writes", human_size(bytes));
        }
        self.log.complete(worker)
    }
}
