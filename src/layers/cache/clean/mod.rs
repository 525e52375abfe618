//! Copies of what the store holds.
//!
//! Pages are kept in an LRU list. Dirty data is laid over them when they are read, so a write need not touch them until
//! it is committed. `read_ahead` and `region_prefetch` decide what to read before it is asked for.

mod frames;
mod read_ahead;
mod region_prefetch;

use std::collections::BTreeMap;
use std::ops::Range;

use lru::LruCache;

pub use read_ahead::ReadAhead;
pub use region_prefetch::RegionPrefetch;

use self::frames::Frames;
use super::dirty::Batch;
use super::page::{PAGE_BYTES, Sectors};
use crate::disk::{blocks, overlap};

/// How many written pages may be kept before anything is read, and for each read.
const FIRST_ADOPTIONS: usize = 256;
const ADOPTIONS_PER_READ: usize = 64;

/// Whether new pages may push out old ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    /// They are as likely to be wanted again as any.
    Normal,
    /// They are part of a scan: kept only in room that is free, and first to go.
    Scan,
    /// They are part of a long scan, which is seldom repeated. Getting memory for them would only slow it down.
    LongScan,
}

/// A read from the store that is under way.
pub struct Fill(u64);

pub struct Clean {
    /// The frame of each.
    pages: LruCache<u64, usize>,
    frames: Frames,
    capacity: usize,
    /// Fills whose range has not changed in the store since they began. Only these may be kept.
    fills: BTreeMap<u64, Range<u64>>,
    next_fill: u64,
    /// How many more written pages may be kept. Reads raise it, so a client that only writes takes no memory.
    adoptions_left: usize,
}

impl Clean {
    pub fn new() -> Self {
        Self {
            pages: LruCache::unbounded(),
            frames: Frames::default(),
            capacity: 0,
            fills: BTreeMap::new(),
            next_fill: 0,
            adoptions_left: FIRST_ADOPTIONS,
        }
    }

    pub fn set_capacity(&mut self, pages: u64) {
        self.capacity = pages as usize;
        while self.pages.len() > self.capacity
            && let Some((_, frame)) = self.pages.pop_lru()
        {
            self.free(frame);
        }
    }

    fn free(&mut self, frame: usize) {
        if let Some(moved) = self.frames.swap_remove(frame) {
            *self.pages.peek_mut(&moved).expect("every frame has a page") = frame;
        }
    }

    pub fn pages(&self) -> u64 {
        self.pages.len() as u64
    }

    pub fn is_full(&self) -> bool {
        self.pages.len() >= self.capacity
    }

    /// How much readers are waiting for.
    pub fn filling_bytes(&self) -> u64 {
        self.fills.values().map(|range| range.end - range.start).sum()
    }

    pub fn contains(&self, page: u64) -> bool {
        self.pages.contains(&page)
    }

    pub fn get(&mut self, page: u64) -> Option<&[u8]> {
        self.pages.get(&page).map(|frame| self.frames.data(*frame))
    }

    /// Notes that a client has read, so that what it writes is worth keeping.
    pub fn note_read(&mut self) {
        self.adoptions_left = (self.adoptions_left + ADOPTIONS_PER_READ).min(self.capacity);
    }

    /// Announces a read of `range`, which starts on a page and ends on one or at the end of the disk.
    pub fn begin_fill(&mut self, range: &Range<u64>) -> Fill {
        self.next_fill += 1;
        self.fills.insert(self.next_fill, range.clone());
        Fill(self.next_fill)
    }

    /// Gets the memory for the next new page, unless it is part of a scan, which needs many.
    pub fn prepare(&mut self, priority: Priority) {
        if priority == Priority::Normal && !self.is_full() {
            self.frames.prepare();
        }
    }

    /// Keeps what was read, unless it may be stale by now. A read that failed passes no data.
    pub fn end_fill(&mut self, fill: Fill, data: &[u8], priority: Priority) {
        let Some(range) = self.fills.remove(&fill.0).filter(|_| priority != Priority::LongScan) else { return };
        for (page, data) in blocks(&range, PAGE_BYTES).zip(data.chunks(PAGE_BYTES as usize)) {
            if !self.contains(page) && !self.insert(page, data, priority) {
                break;
            }
        }
    }

    /// False if there is no room for it.
    fn insert(&mut self, page: u64, data: &[u8], priority: Priority) -> bool {
        let fresh = if self.is_full() { None } else { self.frames.push(page) };
        let evicted = || self.pages.pop_lru().map(|(_, frame)| frame);
        let Some(frame) = (if priority == Priority::Normal { fresh.or_else(evicted) } else { fresh }) else {
            return false;
        };
        self.frames.reassign(frame, page);
        let (filled, rest) = self.frames.data_mut(frame).split_at_mut(data.len());
        filled.copy_from_slice(data);
        rest.fill(0);
        self.pages.put(page, frame);
        if priority == Priority::Scan {
            self.pages.demote(&page);
        }
        true
    }

    /// Follows a batch that has been committed. With `adopt`, its whole pages are kept even if they were not here before.
    pub fn apply_committed(&mut self, batch: &Batch, adopt: bool) {
        self.fills.retain(|_, range| !batch.touches(range));
        for (number, page) in batch.pages() {
            let data = page.slot.data();
            if let Some(kept) = self.pages.peek(number).map(|frame| self.frames.data_mut(*frame)) {
                page.sectors.runs().for_each(|run| kept[run.clone()].copy_from_slice(&data[run]));
            } else if adopt && page.sectors == Sectors::ALL && self.adoptions_left > 0 {
                self.adoptions_left -= 1;
                self.insert(*number, data, Priority::Normal);
            }
        }
    }

    pub fn forget(&mut self, range: &Range<u64>) {
        self.fills.retain(|_, fill| overlap(fill, range).is_none());
        let stale = blocks(range, PAGE_BYTES);
        let mut frames = Vec::new();
        if stale.end - stale.start < self.pages.len() as u64 {
            frames.extend(stale.filter_map(|page| self.pages.pop(&page)));
        } else {
            frames.extend(self.pages.iter().filter(|(page, _)| stale.contains(page)).map(|(_, frame)| frame));
            self.pages.retain(|page, _| !stale.contains(page));
        }
        // From the last one down, so that no frame that is to go gets moved.
        frames.sort_unstable();
        frames.into_iter().rev().for_each(|frame| self.free(frame));
    }
}
