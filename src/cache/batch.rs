//! Dirty pages that travel to the store together.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::BytesMut;
use tokio::sync::oneshot;

use super::page::{PAGE_BYTES, Sectors};
use super::slots::{Slot, Slots};
use crate::disk::{Extent, blocks};
use crate::error::Result;

/// Names a batch. Batches are ordered by the time of their first write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId {
    pub number: u64,
    pub span: u64,
}

pub struct Page {
    pub slot: Slot,
    pub sectors: Sectors,
}

pub struct Batch {
    pub id: BatchId,
    pub pages: BTreeMap<u64, Page>,
    /// Writes that are answered when the batch lands, or when an attempt fails.
    pub waiters: Vec<oneshot::Sender<Result<()>>>,
}

impl Batch {
    /// Whether it has a page that `range` touches.
    pub fn touches(&self, range: &Range<u64>) -> bool {
        self.pages.range(blocks(range, PAGE_BYTES)).next().is_some()
    }

    pub fn answer(&mut self, result: &Result<()>) {
        for waiter in self.waiters.drain(..) {
            let _ = waiter.send(result.clone());
        }
    }

    /// The dirty runs in `pages`, each with its offset, in order.
    pub fn runs<'a>(&'a self, slots: &'a Slots, pages: Range<u64>) -> impl Iterator<Item = (u64, &'a [u8])> {
        self.pages.range(pages).flat_map(|(number, page)| {
            let (start, data) = (number * PAGE_BYTES, slots.data(&page.slot));
            page.sectors.runs().map(move |run| (start + run.start as u64, &data[run]))
        })
    }

    /// A copy of the content, with neighbours joined.
    pub fn extents(&self, slots: &Slots) -> Vec<Extent> {
        let mut buffer = BytesMut::with_capacity(self.pages.len() * PAGE_BYTES as usize);
        let mut extents = Vec::new();
        let mut runs = self.runs(slots, 0..u64::MAX).peekable();
        while let Some((offset, data)) = runs.next() {
            buffer.extend_from_slice(data);
            while let Some((_, data)) = runs.next_if(|(next, _)| *next == offset + buffer.len() as u64) {
                buffer.extend_from_slice(data);
            }
            extents.push(Extent { offset, data: buffer.split().freeze() });
        }
        extents
    }
}
