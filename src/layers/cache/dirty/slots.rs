//! Where dirty pages live: a mapped file, laid out so that it can be read after this process is gone.
//!
//! `docs/formats.md` gives the layout. A slot is filled first and published last, by one store of its sequence
//! number, so a process killed at any point leaves each slot either whole or free.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use bytes::{Buf, BufMut};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use twox_hash::XxHash3_64;

use super::mapped::Region;
use crate::layers::cache::meminfo;
use crate::layers::cache::page::{PAGE_BYTES, Sectors};
use crate::support::error::{Result, bail};

pub(super) const MAGIC: &[u8; 8] = b"NBDDIRTY";
pub(super) const VERSION: u64 = 1;
pub(super) const HEADER_BYTES: u64 = PAGE_BYTES;
/// An entry of the index: sequence number (0 when free), page number, sectors, and a checksum.
pub(super) const ENTRY_BYTES: u64 = 32;
const SEQUENCE: u64 = 0;
const PAGE: u64 = 8;
const SECTORS: u64 = 16;
const CHECKSUM: u64 = 24;
/// Memory is reserved up to this many slots at a time: 1 MiB.
const STEP_MAX: u64 = 256;

/// The place of one page's data. Whoever has it may change that.
pub struct Slot {
    number: u64,
    pub(super) region: Region,
}

impl Slot {
    pub fn data(&self) -> &[u8] {
        self.region.bytes()
    }

    pub(super) fn data_mut(&mut self) -> &mut [u8] {
        self.region.bytes_mut()
    }
}

/// Where the index is kept. A process can die between any two of its stores, and the simulation makes it do so.
pub trait SlotIndex {
    /// The word at this byte of the file.
    fn load(&self, start: usize) -> u64;

    /// Stores it after all earlier stores to the file, and before all later ones.
    fn store(&mut self, start: usize, value: u64);
}

impl SlotIndex for Region {
    fn load(&self, start: usize) -> u64 {
        (&self.bytes()[start..]).get_u64_le()
    }

    fn store(&mut self, start: usize, value: u64) {
        self.store_word(start, value);
    }
}

/// The file, and which of its slots are free.
pub struct Slots {
    file: File,
    index: Box<dyn SlotIndex>,
    /// The slots from `reserved` on.
    unreserved: Region,
    count: u64,
    /// Slots below this number have memory behind them. Touching another could raise SIGBUS on a full tmpfs.
    reserved: u64,
    /// `count`, or less for a while after more memory has been refused.
    ceiling: u64,
    /// The lowest is used first. So bulk data lies side by side, and the highest can be given back.
    free: BTreeMap<u64, Region>,
    /// No slot from this number on has been taken since the last `shrink`.
    reach: u64,
    has_warned: bool,
    sequence: u64,
}

impl Slots {
    /// Lays out `file`, which is empty and ours alone, for half of a cache of `cache_bytes`.
    pub fn in_file(file: File, cache_bytes: u64) -> Result<Self> {
        Self::with_index(file, cache_bytes, |mapped| mapped)
    }

    /// The same, and the index is what `wrap` makes of the mapped one.
    pub fn with_index(
        file: File,
        cache_bytes: u64,
        wrap: impl FnOnce(Box<dyn SlotIndex>) -> Box<dyn SlotIndex>,
    ) -> Result<Self> {
        let count = cache_bytes / PAGE_BYTES / 2;
        file.set_len(data_start(count) + count * PAGE_BYTES)?;
        let mut header = MAGIC.to_vec();
        header.put_u64_le(VERSION);
        header.put_u64_le(count);
        file.write_all_at(&header, 0)?;
        let (mut unreserved, free) = (Region::map(&file)?, BTreeMap::new());
        let index = wrap(Box::new(unreserved.split_front(data_start(count) as usize)));
        let mut slots = Self {
            file,
            index,
            unreserved,
            count,
            reserved: 0,
            ceiling: count,
            free,
            reach: 0,
            has_warned: false,
            sequence: 0,
        };
        slots.grow()?;
        Ok(slots)
    }

    /// The same, in memory that ends with the process.
    pub fn anonymous(cache_bytes: u64) -> Result<Self> {
        Self::in_file(memfd_create("nbd-dirty", MFdFlags::MFD_CLOEXEC)?.into(), cache_bytes)
    }

    pub(crate) fn used(&self) -> u64 {
        self.reserved - self.free.len() as u64
    }

    pub(crate) fn reserved(&self) -> u64 {
        self.reserved
    }

    pub(crate) fn ceiling(&self) -> u64 {
        self.ceiling
    }

    /// Whether `count` slots are free, or could be added. If not, `ceiling` may have been lowered.
    pub(crate) fn reserve(&mut self, count: u64) -> bool {
        while (self.free.len() as u64) < count && self.reserved < self.ceiling {
            if let Err(error) = self.grow() {
                if !std::mem::replace(&mut self.has_warned, true) {
                    tracing::warn!("no room for more dirty pages, so writes wait sooner: {error}");
                }
                self.ceiling = self.reserved;
            }
        }
        self.free.len() as u64 >= count
    }

    /// One of the slots that `reserve` has found.
    pub(super) fn take(&mut self) -> Slot {
        let (number, region) = self.free.pop_first().expect("it was reserved");
        self.reach = self.reach.max(number + 1);
        Slot { number, region }
    }

    /// How many slots are reserved at a time.
    pub(crate) fn step(&self) -> u64 {
        STEP_MAX.min(self.count / 8)
    }

    fn grow(&mut self) -> Result<()> {
        let (first, added) = (self.reserved, self.step().min(self.count - self.reserved));
        if first > 0 && meminfo::is_short() {
            bail!(NoSpace, "the machine is short of memory");
        }
        for (start, unit) in [(HEADER_BYTES, ENTRY_BYTES), (data_start(self.count), PAGE_BYTES)] {
            fallocate(&self.file, FallocateFlags::empty(), (start + first * unit) as i64, (added * unit) as i64)?;
        }
        self.unreserved.populate((added * PAGE_BYTES) as usize);
        self.reserved += added;
        self.free
            .extend((first..self.reserved).map(|number| (number, self.unreserved.split_front(PAGE_BYTES as usize))));
        Ok(())
    }

    /// Whether `shrink` may come to do anything.
    pub(crate) fn can_shrink(&self) -> bool {
        self.reserved > self.step() || self.ceiling < self.count
    }

    /// Gives back the memory of the highest slots, as far as they have been free since the last call.
    pub(crate) fn shrink(&mut self) {
        let reach = std::mem::take(&mut self.reach);
        self.shrink_to(reach);
    }

    /// Gives back the memory of the highest slots, as far as they are free, and keeps at least `count`.
    pub(crate) fn shrink_to(&mut self, count: u64) {
        let top = (0..self.reserved).rev().zip(self.free.keys().rev()).take_while(|(slot, free)| slot == *free);
        let kept = (self.reserved - top.count() as u64).max(count).max(self.step()).min(self.reserved);
        let (start, length) = (data_start(self.count) + kept * PAGE_BYTES, self.count * PAGE_BYTES);
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        // A file system that cannot punch holes merely keeps the space.
        let _ = fallocate(&self.file, punch, start as i64, length as i64);
        (self.reserved, self.ceiling) = (kept, self.count);
        self.free.split_off(&kept).into_values().rev().for_each(|region| self.unreserved.join_front(region));
    }

    /// Declares a filled slot the newest content of these sectors of `page`.
    pub(super) fn publish(&mut self, slot: &Slot, page: u64, sectors: Sectors) {
        self.sequence += 1;
        self.set(slot, PAGE, page);
        self.set(slot, SECTORS, u16::from_le_bytes([sectors.0; 2]).into());
        self.set(slot, CHECKSUM, checksum(self.sequence, page, sectors, slot.data()));
        self.set(slot, SEQUENCE, self.sequence);
    }

    /// Narrows a published slot to fewer sectors.
    pub(super) fn narrow(&mut self, slot: &Slot, sectors: Sectors) {
        self.set(slot, SECTORS, self.get(slot, SECTORS) & !0xff | u64::from(sectors.0));
    }

    /// Changes bytes of a published slot. This is not one step, but the kernel never changes part of a sector.
    pub(super) fn patch(&mut self, slot: &mut Slot, change: impl FnOnce(&mut [u8])) {
        change(slot.data_mut());
        let published = Sectors((self.get(slot, SECTORS) >> 8) as u8);
        self.set(slot, CHECKSUM, checksum(self.get(slot, SEQUENCE), self.get(slot, PAGE), published, slot.data()));
    }

    /// Takes a slot out of the index, and frees it.
    pub(super) fn release(&mut self, slot: Slot) {
        self.set(&slot, SEQUENCE, 0);
        self.free.insert(slot.number, slot.region);
    }

    fn get(&self, slot: &Slot, field: u64) -> u64 {
        self.index.load(word(slot, field))
    }

    fn set(&mut self, slot: &Slot, field: u64, value: u64) {
        self.index.store(word(slot, field), value);
    }
}

/// Where a field of a slot's entry is in the file.
fn word(slot: &Slot, field: u64) -> usize {
    (HEADER_BYTES + slot.number * ENTRY_BYTES + field) as usize
}

/// Covers all of a slot that stays the same while it is published.
pub(super) fn checksum(sequence: u64, page: u64, published: Sectors, data: &[u8]) -> u64 {
    let fields = [sequence.to_le_bytes(), page.to_le_bytes()];
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(data) ^ u64::from(published.0), fields.as_flattened())
}

pub(super) fn data_start(count: u64) -> u64 {
    HEADER_BYTES + (count * ENTRY_BYTES).next_multiple_of(PAGE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_is_that_of_format_1() {
        let data: Vec<u8> = (0..PAGE_BYTES).map(|offset| (offset % 251) as u8).collect();
        assert_eq!(checksum(7, 1 << 40, Sectors(0b0111_1010), &data), 10_682_580_859_859_071_991);
    }
}
