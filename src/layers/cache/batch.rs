//! Dirty pages that travel to the store together.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::BytesMut;
use tokio::sync::oneshot;

use super::mapped::Credit;
use super::page::{PAGE_BYTES, Sectors};
use super::slots::{Slot, Slots};
use crate::disk::{Extent, blocks};
use crate::support::error::Result;

/// Data that lies in one piece of this length, and of a sixteenth of its span, is lent to the store. Shorter pieces are
/// copied, to be joined.
const LENT_BYTES_MIN: usize = 8 << 10;
/// No extent is longer, so that its copies can come from the heap: see `rados::fit_heap`.
const EXTENT_BYTES_MAX: usize = 1 << 20;

/// Names a batch. Batches are ordered by the time of their first write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId {
    pub number: u64,
    pub span: u64,
}

/// When a batch's writes are answered. The two kinds never share one, since they fare differently if it fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// Before they are stored. They must outlive this process, and are sent until they land.
    Early,
    /// With the result of the one attempt to store them.
    OnLanding,
}

/// Gives that result.
pub type Landing = oneshot::Receiver<Result<()>>;

pub struct Page {
    pub slot: Slot,
    pub sectors: Sectors,
}

pub struct Batch {
    pub id: BatchId,
    pub answer: Answer,
    pub pages: BTreeMap<u64, Page>,
    /// Its writes, unless they were answered early.
    pub waiters: Vec<oneshot::Sender<Result<()>>>,
    pub credit: Credit,
}

impl Batch {
    /// Whether it has a page that `range` touches.
    pub fn touches(&self, range: &Range<u64>) -> bool {
        self.pages.range(blocks(range, PAGE_BYTES)).next().is_some()
    }

    pub fn tell_waiters(&mut self, result: &Result<()>) {
        for waiter in self.waiters.drain(..) {
            let _ = waiter.send(result.clone());
        }
    }

    /// The dirty runs in `pages`, in order: each one's offset, and its place in the file.
    pub fn runs<'a>(&'a self, slots: &'a Slots, pages: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>)> {
        self.pages.range(pages).flat_map(|(number, page)| {
            let (offset, place) = (number * PAGE_BYTES, slots.place(&page.slot).start);
            page.sectors.runs().map(move |run| (offset + run.start as u64, place + run.start..place + run.end))
        })
    }

    /// The content of a sealed batch, with neighbours joined, and how many bytes of it are copies.
    pub fn extents(&self, slots: &Slots, span_bytes: u64) -> (Vec<Extent>, usize) {
        let mut pieces: Vec<(u64, Range<usize>)> = Vec::new();
        for (offset, place) in self.runs(slots, 0..u64::MAX) {
            match pieces.last_mut() {
                Some((start, last))
                    if last.end == place.start
                        && *start + last.len() as u64 == offset
                        && last.len() + place.len() <= EXTENT_BYTES_MAX =>
                {
                    last.end = place.end
                }
                _ => pieces.push((offset, place)),
            }
        }
        let is_copied = |place: &Range<usize>| place.len() < LENT_BYTES_MIN.max(span_bytes as usize / 16);
        let copies: usize = pieces.iter().filter(|(_, place)| is_copied(place)).map(|(_, place)| place.len()).sum();
        let (mut buffer, mut uncopied) = (BytesMut::new(), copies);
        let (mut extents, mut pieces) = (Vec::new(), pieces.into_iter().peekable());
        while let Some((offset, place)) = pieces.next() {
            if !is_copied(&place) {
                extents.push(Extent { offset, data: self.credit.lend(place) });
                continue;
            }
            if buffer.capacity() < place.len() {
                buffer = BytesMut::with_capacity(uncopied.min(EXTENT_BYTES_MAX));
            }
            buffer.extend_from_slice(slots.bytes(place));
            while let Some((_, place)) = pieces.next_if(|(next, place)| {
                *next == offset + buffer.len() as u64
                    && is_copied(place)
                    && buffer.len() + place.len() <= buffer.capacity()
            }) {
                buffer.extend_from_slice(slots.bytes(place));
            }
            uncopied -= buffer.len();
            extents.push(Extent { offset, data: buffer.split().freeze() });
        }
        (extents, copies)
    }
}
