//! Copies of what the store holds. Dirty data is laid over them when they are read, so a write need not touch them
//! until it lands.

use std::collections::BTreeMap;
use std::ops::Range;

use lru::LruCache;

use super::batch::Batch;
use super::page::{PAGE_BYTES, Sectors};
use super::probe::{Bug, is_planted};
use super::slots::Slots;
use crate::disk::{blocks, overlap};

type PageData = Box<[u8]>;

/// Whether new pages may push out old ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    /// They are as likely to be wanted again as any.
    Normal,
    /// They are part of a scan: kept only in room that is free, and first to go.
    Spare,
}

/// A read from the store that is under way.
pub struct Fill(u64);

pub struct Clean {
    pages: LruCache<u64, PageData>,
    capacity: usize,
    /// Fills whose range has not changed in the store since they began. Only these may be kept.
    fills: BTreeMap<u64, Range<u64>>,
    next_fill: u64,
}

impl Clean {
    pub fn new() -> Self {
        Self { pages: LruCache::unbounded(), capacity: 0, fills: BTreeMap::new(), next_fill: 0 }
    }

    pub fn set_capacity(&mut self, pages: u64) {
        self.capacity = pages as usize;
        while self.pages.len() > self.capacity {
            self.pages.pop_lru();
        }
    }

    pub fn contains(&self, page: u64) -> bool {
        self.pages.contains(&page)
    }

    pub fn get(&mut self, page: u64) -> Option<&[u8]> {
        self.pages.get(&page).map(|data| &data[..])
    }

    /// Announces a read of `range`, which starts on a page and ends on one or at the end of the disk.
    pub fn begin_fill(&mut self, range: &Range<u64>) -> Fill {
        self.next_fill += 1;
        self.fills.insert(self.next_fill, range.clone());
        Fill(self.next_fill)
    }

    /// Keeps what was read, unless it may be stale by now. A read that failed passes no data.
    pub fn end_fill(&mut self, fill: Fill, data: &[u8], priority: Priority) {
        let Some(range) = self.fills.remove(&fill.0) else { return };
        for (page, data) in blocks(&range, PAGE_BYTES).zip(data.chunks(PAGE_BYTES as usize)) {
            if priority == Priority::Spare && self.pages.len() >= self.capacity {
                break;
            }
            if !self.contains(page) {
                self.insert(page, data);
                if priority == Priority::Spare {
                    self.pages.demote(&page);
                }
            }
        }
    }

    fn insert(&mut self, page: u64, data: &[u8]) {
        let mut buffer = match self.pages.len() < self.capacity {
            true => vec![0; PAGE_BYTES as usize].into_boxed_slice(),
            false => match self.pages.pop_lru() {
                Some((_, evicted)) => evicted,
                None => return,
            },
        };
        let (filled, rest) = buffer.split_at_mut(data.len());
        filled.copy_from_slice(data);
        rest.fill(0);
        self.pages.put(page, buffer);
    }

    /// Follows a batch that has landed. With `adopt`, its whole pages are kept even if they were not here before.
    pub fn absorb(&mut self, batch: &Batch, slots: &Slots, adopt: bool) {
        self.fills.retain(|_, range| !batch.touches(range) || is_planted(Bug::StaleFill));
        for (number, page) in &batch.pages {
            let data = slots.data(&page.slot);
            if let Some(kept) = self.pages.peek_mut(number) {
                page.sectors.runs().for_each(|run| kept[run.clone()].copy_from_slice(&data[run]));
            } else if adopt && page.sectors == Sectors::ALL {
                self.insert(*number, data);
            }
        }
    }

    pub fn forget(&mut self, range: &Range<u64>) {
        self.fills.retain(|_, fill| overlap(fill, range).is_none());
        let stale = blocks(range, PAGE_BYTES);
        if stale.end - stale.start < self.pages.len() as u64 {
            stale.for_each(|page| drop(self.pages.pop(&page)));
        } else {
            self.pages.retain(|page, _| !stale.contains(page));
        }
    }
}
