//! The first bytes of a LUKS header, which librbd changes in a clone that has a key of its own.
//!
//! dm-crypt would decrypt the parent's data with the clone's key. So from release 18 on librbd spoils the magic of such
//! a clone, in both copies of its header, and a flatten restores it.

use bytes::Bytes;

use crate::disk::{Disk, Durability, Extent, LUKS, LUKS_CLONE};
use crate::support::error::Result;

/// The two magics in LUKS2's second copy of the header.
const SECOND_LUKS: &[u8] = b"SKUL\xba\xbe";
const SECOND_CLONE: &[u8] = b"LDBR\xba\xbe";
/// The magic, the version, and in LUKS2 the length of one copy.
const FRONT_BYTES: u64 = 16;

/// What the first bytes of a header say.
pub struct HeaderFront {
    /// Otherwise it is LUKS2. A damaged version must not make the image pass for a plain one.
    pub is_luks1: bool,
    /// It has librbd's magic for a clone.
    pub is_clone: bool,
    /// Where LUKS2's second copy begins.
    second_copy: u64,
}

impl HeaderFront {
    /// Returns `None` if the disk does not begin with a header.
    pub async fn read(disk: &dyn Disk) -> Result<Option<Self>> {
        if disk.geometry().size < FRONT_BYTES {
            return Ok(None);
        }
        let front = disk.read(0..FRONT_BYTES).await?;
        let (magic, version, length) = (&front[..6], &front[6..8], &front[8..]);
        Ok([LUKS, LUKS_CLONE].contains(&magic).then(|| Self {
            is_luks1: version == [0, 1],
            is_clone: magic == LUKS_CLONE,
            second_copy: u64::from_be_bytes(length.try_into().expect("eight bytes are left")),
        }))
    }

    /// The writes that give the header LUKS's own magic. In this order, librbd can read it after each.
    pub async fn restoring_writes(&self, disk: &dyn Disk) -> Result<Vec<Extent>> {
        let write = |offset, magic| Extent { offset, data: Bytes::from_static(magic) };
        let mut writes = Vec::from_iter(self.is_clone.then(|| write(0, LUKS)));
        let second = self.second_copy..self.second_copy.saturating_add(SECOND_CLONE.len() as u64);
        if !self.is_luks1 && second.end <= disk.geometry().size && disk.read(second).await? == SECOND_CLONE {
            writes.push(write(self.second_copy, SECOND_LUKS));
        }
        Ok(writes)
    }
}

/// Gives a clone's header LUKS's own magic. Doing it again finishes what was cut short.
pub async fn restore(disk: &dyn Disk) -> Result<()> {
    let Some(front) = HeaderFront::read(disk).await? else { return Ok(()) };
    for write in front.restoring_writes(disk).await? {
        disk.write(vec![write], Durability::Now).await?;
    }
    Ok(())
}

/// `"luks1"` or `"luks2"` if the disk begins with a LUKS header.
pub async fn format_of(disk: &dyn Disk) -> Result<Option<&'static str>> {
    Ok(HeaderFront::read(disk).await?.map(|front| if front.is_luks1 { "luks1" } else { "luks2" }))
}

/// Whether the disk begins with a LUKS header.
pub async fn has_header(disk: &dyn Disk) -> Result<bool> {
    Ok(HeaderFront::read(disk).await?.is_some())
}
