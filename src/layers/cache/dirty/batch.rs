//! Dirty pages that travel to the store together.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use tokio::sync::oneshot;

use super::mapped::join;
use super::slots::Slot;
use crate::disk::{Extent, blocks, relative};
use crate::layers::cache::page::{PAGE_BYTES, Sectors};
use crate::support::error::Result;

/// Data that lies in one piece of this length, and of a sixteenth of its span, is lent to the store. Shorter pieces are
/// copied, to be joined.
const LENT_BYTES_MIN: u64 = 8 << 10;
/// No extent is longer, so that its copies can come from the heap: see `rados::reused_bytes_max`.
const EXTENT_BYTES_MAX: u64 = 1 << 20;

/// Names a batch. Batches are ordered by the time of their first write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId {
    pub number: u64,
    pub span: u64,
}

/// When a batch's writes are answered. The two kinds never share one, since they fare differently if it fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AnswerTime {
    /// Before they are stored. They must outlive this process, and are sent until they are committed.
    Early,
    /// With the result of the one attempt to store them.
    OnCommit,
}

/// Gives the result of that attempt.
pub type CommitResult = oneshot::Receiver<Result<()>>;

pub struct Page {
    pub slot: Slot,
    pub sectors: Sectors,
}

type Pages = BTreeMap<u64, Page>;

pub struct Batch {
    pub id: BatchId,
    pub answer: AnswerTime,
    /// The extents that are lent to the store share them. While any of those exists, no page can be changed or freed.
    pages: Arc<Pages>,
    /// With a write-ahead log, the position after its last write.
    pub log_end: u64,
    /// Its writes, unless they were answered early.
    pub waiters: Vec<oneshot::Sender<Result<()>>>,
}

/// The bytes of a range whose slots lie one behind the other.
fn contiguous<'a>(pages: &'a Pages, range: &Range<u64>) -> &'a [u8] {
    let regions = pages.range(blocks(range, PAGE_BYTES)).map(|(_, page)| &page.slot.region);
    &join(regions)[relative(range, range.start / PAGE_BYTES * PAGE_BYTES)]
}

struct LentRange(Arc<Pages>, Range<u64>);

impl AsRef<[u8]> for LentRange {
    fn as_ref(&self) -> &[u8] {
        contiguous(&self.0, &self.1)
    }
}

impl Batch {
    pub fn new(id: BatchId, answer: AnswerTime) -> Self {
        Self { id, answer, pages: Arc::default(), log_end: 0, waiters: Vec::new() }
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    /// The pages, for changing. It panics if the store has kept the data of a write that has ended.
    pub fn pages_mut(&mut self) -> &mut Pages {
        Arc::get_mut(&mut self.pages).expect("no page is lent")
    }

    /// Whether it has a page that `range` touches.
    pub fn touches(&self, range: &Range<u64>) -> bool {
        self.pages.range(blocks(range, PAGE_BYTES)).next().is_some()
    }

    pub fn tell_waiters(&mut self, result: &Result<()>) {
        for waiter in self.waiters.drain(..) {
            let _ = waiter.send(result.clone());
        }
    }

    /// The dirty runs in `pages`, in order, each with its offset.
    pub fn runs(&self, pages: Range<u64>) -> impl Iterator<Item = (u64, &[u8])> {
        self.pages.range(pages).flat_map(|(number, page)| {
            page.sectors.runs().map(move |run| (number * PAGE_BYTES + run.start as u64, &page.slot.data()[run]))
        })
    }

    /// The ranges of the disk that are dirty, joined where their slots are neighbours too.
    fn contiguous_ranges(&self) -> Vec<Range<u64>> {
        let (mut ranges, mut last_end): (Vec<Range<u64>>, _) = (Vec::new(), std::ptr::null());
        for (offset, data) in self.runs(0..u64::MAX) {
            let end = offset + data.len() as u64;
            match ranges.last_mut() {
                Some(last)
                    if last_end == data.as_ptr() && last.end == offset && end - last.start <= EXTENT_BYTES_MAX =>
                {
                    last.end = end
                }
                _ => ranges.push(offset..end),
            }
            last_end = data.as_ptr_range().end;
        }
        ranges
    }

    /// The content of a sealed batch, with neighbours joined, and how many bytes of it are copies.
    pub fn extents(&self, span_bytes: u64) -> (Vec<Extent>, usize) {
        let (ranges, length) = (self.contiguous_ranges(), |range: &Range<u64>| (range.end - range.start) as usize);
        let is_copied = |range: &Range<u64>| range.end - range.start < LENT_BYTES_MIN.max(span_bytes / 16);
        let copies: usize = ranges.iter().filter(|range| is_copied(range)).map(length).sum();
        let (mut buffer, mut uncopied) = (BytesMut::new(), copies);
        let (mut extents, mut ranges) = (Vec::new(), ranges.into_iter().peekable());
        while let Some(range) = ranges.next() {
            let offset = range.start;
            if !is_copied(&range) {
                extents.push(Extent { offset, data: Bytes::from_owner(LentRange(self.pages.clone(), range)) });
                continue;
            }
            if buffer.capacity() < length(&range) {
                buffer = BytesMut::with_capacity(uncopied.min(EXTENT_BYTES_MAX as usize));
            }
            buffer.extend_from_slice(contiguous(&self.pages, &range));
            while let Some(next) = ranges.next_if(|next| {
                next.start == offset + buffer.len() as u64
                    && is_copied(next)
                    && buffer.len() + length(next) <= buffer.capacity()
            }) {
                buffer.extend_from_slice(contiguous(&self.pages, &next));
            }
            uncopied -= buffer.len();
            extents.push(Extent { offset, data: buffer.split().freeze() });
        }
        (extents, copies)
    }
}
