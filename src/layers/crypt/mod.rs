//! LUKS encryption: a [`Disk`] of plain text over one that holds a header and cipher text.
//!
//! `header` has the `cryptsetup` program turn a passphrase into the key, and `cipher` encrypts sectors with OpenSSL.
//! The layer lies above the cache, so the state folder sees no plain text, and recovery needs no key. It may use `disk`
//! and `support`.

mod cipher;
mod cryptsetup;
mod header;
mod secret;

use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

pub use header::{LuksFormat, format_of, has_header, unlock};
pub use secret::{Key, SecretBytes};

use self::cipher::{Direction, Engine, is_unwritten};
use crate::disk::RangeLock;
use crate::disk::{Clear, Disk, Durability, Extent, Geometry, Run, relative, split};
use crate::support::concurrent::for_each_bounded;
use crate::support::error::{Result, bail};
use crate::support::limits::MIB;

/// The smallest unit that the cache tracks.
const CACHE_UNIT_BYTES: u64 = 512;
/// Zeros are written a mebibyte at a time. This many such writes may be in flight, over all requests.
const ZERO_WRITES_MAX: usize = 8;

/// How to get at an image's plain text.
#[derive(Clone, Serialize, Deserialize)]
pub enum Encryption {
    /// The passphrase that the user has given.
    Passphrase(LuksFormat, SecretBytes),
    /// The key that the passphrase has unlocked. Deriving it takes seconds, which a new worker need not repeat.
    Key(Key),
}

/// The plain text of an encrypted disk.
pub struct Crypt {
    disk: Rc<dyn Disk>,
    engine: Engine,
    offset: u64,
    sector_bytes: u64,
    /// Orders the writes that touch the same sector.
    sector_locks: RangeLock,
    zeros: Bytes,
    zero_writes: Semaphore,
}

fn align_outward(range: &Range<u64>, unit: u64) -> Range<u64> {
    range.start / unit * unit..range.end.next_multiple_of(unit)
}

impl Crypt {
    /// `disk` must accept overlapping writes in flight, as the cache does.
    pub fn new(disk: Rc<dyn Disk>, key: &Key) -> Result<Self> {
        let (&Key { offset, sector_bytes, .. }, zeros) = (key, vec![0; MIB as usize].into());
        let (engine, zero_writes) = (Engine::start(key)?, Semaphore::new(ZERO_WRITES_MAX));
        Ok(Self { disk, engine, offset, sector_bytes, sector_locks: RangeLock::default(), zeros, zero_writes })
    }

    fn below(&self, range: &Range<u64>) -> Range<u64> {
        self.offset + range.start..self.offset + range.end
    }

    /// Encrypts and writes. The caller must hold the lock on the sectors that `extent` touches.
    async fn store(&self, extent: Extent, durability: Durability) -> Result<()> {
        let range = extent.range();
        let sectors = align_outward(&range, self.sector_bytes);
        let (plain, changed) =
            if range == sectors { (extent.data, range) } else { self.pad_to_sectors(extent).await? };
        let data = self.engine.convert(Direction::Encrypt, sectors.start, plain).await?;
        let data = data.slice(relative(&changed, sectors.start));
        self.disk.write(vec![Extent { offset: self.offset + changed.start, data }], durability).await
    }

    /// Fills an extent up to whole sectors, and says which part of them must be written.
    ///
    /// XTS changes only the 16-byte blocks whose plain text has changed. So the rest of a sector is left alone, and
    /// with it what another client may have written there meanwhile. But a sector that was never written must become
    /// whole, or other readers would decrypt the rest of it to noise.
    async fn pad_to_sectors(&self, extent: Extent) -> Result<(Bytes, Range<u64>)> {
        // The previous owner of the image's lock may still have the sector in its cache.
        self.disk.wait_until_writable().await?;
        let range = extent.range();
        let (sectors, mut changed) =
            (align_outward(&range, self.sector_bytes), align_outward(&range, CACHE_UNIT_BYTES));
        let mut plain = BytesMut::zeroed((sectors.end - sectors.start) as usize);
        for (_, part) in split(&range, self.sector_bytes).filter(|(_, part)| part.end - part.start < self.sector_bytes)
        {
            let sector = align_outward(&part, self.sector_bytes);
            let stored = self.disk.read(self.below(&sector)).await?;
            if is_unwritten(&stored) {
                changed = changed.start.min(sector.start)..changed.end.max(sector.end);
            }
            let old = self.engine.convert(Direction::Decrypt, sector.start, stored).await?;
            plain[relative(&sector, sectors.start)].copy_from_slice(&old);
        }
        plain[relative(&range, sectors.start)].copy_from_slice(&extent.data);
        Ok((plain.freeze(), changed))
    }
}

#[async_trait(?Send)]
impl Disk for Crypt {
    fn geometry(&self) -> Geometry {
        let below = self.disk.geometry();
        Geometry { size: below.size.saturating_sub(self.offset) / self.sector_bytes * self.sector_bytes, ..below }
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let sectors = align_outward(&range, self.sector_bytes);
        let stored = self.disk.read(self.below(&sectors)).await?;
        Ok(self.engine.convert(Direction::Decrypt, sectors.start, stored).await?.slice(relative(&range, sectors.start)))
    }

    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()> {
        for extent in extents {
            let _lock = self.sector_locks.take(&align_outward(&extent.range(), self.sector_bytes)).await;
            self.store(extent, durability).await?;
        }
        Ok(())
    }

    /// As in librbd, even a discard writes encrypted zeros. To other readers a hole inside an object is noise.
    async fn clear(&self, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
        if how == Clear::FastZero {
            bail!(Unsupported, "encrypted zeros are no faster than a write");
        }
        let _lock = self.sector_locks.take(&align_outward(&range, self.sector_bytes)).await;
        let zero = async |(_, part): (u64, Range<u64>)| {
            let _permit = self.zero_writes.acquire().await;
            self.store(Extent { offset: part.start, data: self.zeros.slice(relative(&part, part.start)) }, durability)
                .await
        };
        for_each_bounded(split(&range, MIB), ZERO_WRITES_MAX, zero).await
    }

    async fn flush(&self) -> Result<()> {
        self.disk.flush().await
    }

    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.disk.allocation(self.below(&range)).await
    }

    async fn prefetch(&self, range: Range<u64>) -> Result<()> {
        self.disk.prefetch(self.below(&range)).await
    }
}
