//! What a server that has died leaves to the next one of the same device.

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::Image;
use crate::disk::{Disk, Durability, Extent, total_bytes};
use crate::error::{Context, Result, bail};
use crate::spec::human_size;
use crate::store::rbd::Header;

/// Groups of writes, of up to 4 MiB each.
const REPLAYS_IN_FLIGHT_MAX: usize = 8;

/// One process, as the store knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Client {
    /// Its global id, which no other ever has.
    pub instance: u64,
    /// In the form that blocklisting takes. Empty for the directory store.
    pub address: String,
}

impl Client {
    pub(super) fn of(header: &Header) -> Result<Self> {
        Ok(Self { instance: header.instance(), address: header.cluster().address()? })
    }
}

/// Writes that do not overlap, in groups.
pub type Writes = Box<dyn Iterator<Item = Result<Vec<Extent>>>>;

/// Where a line of servers keeps what the next must know. Each call takes effect whole or not at all.
pub trait Register {
    /// `heir` is about to act in the others' place.
    fn add(&self, heir: &Client) -> Result<()>;

    /// The writes are given up, and no later heir may take our lock or watch as leave to replay them.
    fn forfeit(&self) -> Result<()>;

    /// The others are cut off, and all their writes are stored.
    fn settle(&self, heir: &Client) -> Result<()>;
}

/// Told our global id after we have taken the lock, and `None` before we give it up. It keeps [`Estate::lock_holder`].
pub type LockRecord = Box<dyn Fn(Option<u64>) -> Result<()>>;

/// Why a device gets a new server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// The last one has died, and is replaced without anybody being asked.
    Death,
    /// Somebody has said that the device is to go on.
    Attach,
    /// The last one has made way, with nothing in flight.
    Restart,
}

/// The inheritance.
pub struct Estate {
    /// The last server, and then those that died while taking its place. All are dead.
    pub predecessors: Vec<Client>,
    /// What it had answered and not stored, if anything.
    pub writes: Option<Writes>,
    /// The last of the device's servers to take the lock, unless it has given it up.
    pub lock_holder: Option<u64>,
    /// Why we are here.
    pub cause: Cause,
    /// The user vouches that nobody else writes to the image.
    pub is_sole_user: bool,
    /// Give up the writes, rather than fail, if the image may have had another writer since.
    pub may_forfeit: bool,
    /// Outlives us.
    pub register: Box<dyn Register>,
}

impl Estate {
    pub(super) fn includes(&self, instance: u64) -> bool {
        self.predecessors.iter().any(|client| client.instance == instance)
    }

    /// The device's line of servers is broken, for this reason.
    pub(super) fn forfeit(&mut self, reason: &str) -> Result<()> {
        let unstored = if self.writes.take().is_some() { ", so its unstored writes are not replayed" } else { "" };
        if !self.may_forfeit {
            bail!(Fenced, "{reason}{unstored}; unmap the device and map it again");
        }
        warn!("{reason}{unstored}; going on as forced");
        self.register.forfeit()
    }

    /// Stores the writes. Nothing else may use the image meanwhile, and its lock must stay with us.
    pub(super) async fn settle(&mut self, image: &Image, heir: &Client) -> Result<()> {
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
        self.register.settle(heir)
    }
}
