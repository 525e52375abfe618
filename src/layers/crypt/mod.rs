//! LUKS encryption: a [`Disk`] of plain text over one that holds a header and cipher text.
//!
//! `unlock` finds the key of each image in a chain of clones, for which `header` runs the `cryptsetup` program. `cipher`
//! encrypts sectors with OpenSSL. The layer lies above the cache, so the state folder sees no plain text. Only a clone's
//! parent is converted below the cache, by `parent_view`, which `chain` gives to the image. This folder may use `disk`
//! and `support`.

mod chain;
mod cipher;
mod clear;
mod cryptsetup;
mod header;
mod magic;
mod parent_view;
mod secret;
#[cfg(test)]
mod tests;
mod unlock;

use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

pub use chain::CipherChain;
pub use header::LuksFormat;
pub use magic::{format_of, has_header};
pub use secret::{Key, Keys, SecretBytes};
pub use unlock::{Passphrase, unlock};

use self::cipher::{Direction, Engine, is_unwritten};
use self::clear::ZERO_WRITES_MAX;
use crate::disk::{Clear, Disk, Durability, Extent, Geometry, RangeLock, RangeSet, Run, relative, split};
use crate::support::error::{Result, bail};
use crate::support::limits::MIB;

/// The smallest unit that the cache tracks.
const CACHE_UNIT_BYTES: u64 = 512;

/// How to get at an image's plain text.
#[derive(Clone, Serialize, Deserialize)]
pub enum Encryption {
    /// What the user has given: the image's, then its parent's, and so on.
    Passphrases(Vec<Passphrase>),
    /// The one key of the image and all its ancestors. Deriving it takes seconds, which a new worker need not repeat.
    Key(Key),
    /// The same for any other chain. A release that knows only one key cannot read this, and so never serves it.
    Chain(Key, Vec<Key>),
}

impl From<Keys> for Encryption {
    fn from(Keys { own, ancestors }: Keys) -> Self {
        match ancestors {
            Some(ancestors) => Self::Chain(own, ancestors),
            None => Self::Key(own),
        }
    }
}

/// The plain text of an encrypted disk.
pub struct Crypt {
    disk: Rc<dyn Disk>,
    engine: Rc<Engine>,
    /// An aligned run of this many bytes of `disk` is made of whole objects.
    stripe_period: u64,
    /// A sector that reads as encrypted zeros may be left unwritten by its copy-up. That depends on a plain ancestor's
    /// account of its holes, which is not the same for every range and at every time.
    zeros_may_be_unwritten: bool,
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
    pub fn new(disk: Rc<dyn Disk>, ciphers: &CipherChain, stripe_period: u64) -> Self {
        Self {
            disk,
            engine: ciphers.own.clone(),
            stripe_period,
            zeros_may_be_unwritten: ciphers.ancestors.is_some(),
            sector_locks: RangeLock::default(),
            zeros: vec![0; MIB as usize].into(),
            zero_writes: Semaphore::new(ZERO_WRITES_MAX),
        }
    }

    /// The sectors at the start of `range` of which `query` names any stored byte. One such byte changes them all.
    async fn whole_sectors(
        &self,
        range: Range<u64>,
        query: impl AsyncFn(Range<u64>) -> Result<RangeSet>,
    ) -> Result<RangeSet> {
        let Engine { data_offset, sector_bytes, .. } = *self.engine;
        let stored = self.engine.stored_at(&align_outward(&range, sector_bytes));
        let (mut end, mut parts) = (stored.start, Vec::new());
        while end == stored.start || !(end - data_offset).is_multiple_of(sector_bytes) {
            let found = query(end..stored.end).await?;
            parts.extend(found.parts().map(|part| part.start - data_offset..part.end - data_offset));
            end = found.within().end;
        }
        let sectors = parts.iter().map(|part| align_outward(part, sector_bytes));
        Ok(RangeSet::new(range.start..range.end.min(end - data_offset), sectors))
    }

    /// Encrypts and writes. The caller must hold the lock on the sectors that `extent` touches.
    async fn store(&self, extent: Extent, durability: Durability) -> Result<()> {
        let range = extent.range();
        let sectors = align_outward(&range, self.engine.sector_bytes);
        let (plain, changed) =
            if range == sectors { (extent.data, range) } else { self.pad_to_sectors(extent).await? };
        let data = self.engine.convert(Direction::Encrypt, sectors.start, plain).await?;
        let data = data.slice(relative(&changed, sectors.start));
        self.disk.write(vec![Extent { offset: self.engine.data_offset + changed.start, data }], durability).await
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
            (align_outward(&range, self.engine.sector_bytes), align_outward(&range, CACHE_UNIT_BYTES));
        let mut plain = BytesMut::zeroed((sectors.end - sectors.start) as usize);
        for (_, part) in
            split(&range, self.engine.sector_bytes).filter(|(_, part)| part.end - part.start < self.engine.sector_bytes)
        {
            let sector = align_outward(&part, self.engine.sector_bytes);
            let stored = self.disk.read(self.engine.stored_at(&sector)).await?;
            let was_unwritten = is_unwritten(&stored);
            let old = self.engine.convert(Direction::Decrypt, sector.start, stored).await?;
            if was_unwritten || (self.zeros_may_be_unwritten && is_unwritten(&old)) {
                changed = changed.start.min(sector.start)..changed.end.max(sector.end);
            }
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
        let Engine { data_offset, sector_bytes, .. } = *self.engine;
        Geometry { size: below.size.saturating_sub(data_offset) / sector_bytes * sector_bytes, ..below }
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let sectors = align_outward(&range, self.engine.sector_bytes);
        let stored = self.disk.read(self.engine.stored_at(&sectors)).await?;
        Ok(self.engine.convert(Direction::Decrypt, sectors.start, stored).await?.slice(relative(&range, sectors.start)))
    }

    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()> {
        for extent in extents {
            let _lock = self.sector_locks.take(&align_outward(&extent.range(), self.engine.sector_bytes)).await;
            self.store(extent, durability).await?;
        }
        Ok(())
    }

    async fn clear(&self, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
        if how == Clear::FastZero {
            bail!(Unsupported, "encrypted zeros are no faster than a write");
        }
        let _lock = self.sector_locks.take(&align_outward(&range, self.engine.sector_bytes)).await;
        match how {
            Clear::Discard => self.discard(range, durability).await,
            _ => self.zero(range, durability).await,
        }
    }

    async fn flush(&self) -> Result<()> {
        self.disk.flush().await
    }

    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        let data = async |stored: Range<u64>| Ok(RangeSet::of_data(stored.start, &self.disk.allocation(stored).await?));
        Ok(self.whole_sectors(range, data).await?.runs())
    }

    async fn changes(&self, range: Range<u64>) -> Result<RangeSet> {
        self.whole_sectors(range, async |stored| self.disk.changes(stored).await).await
    }

    async fn prefetch(&self, range: Range<u64>) -> Result<()> {
        self.disk.prefetch(self.engine.stored_at(&range)).await
    }
}
