//! Everything that the store does not have yet, and the order in which it may get there.
//!
//! The disk is cut into spans, usually one for each object. A span has at most one *open* batch, which takes its
//! writes, and a few *sealed* ones, which are on their way to the store and never change. Two rules keep order:
//!
//! - A batch is not sealed while it shares a page with a sealed one. So versions of a page reach the store oldest first.
//! - A batch is not sealed while it has a page in a *held* range, which is being changed around the cache.
//!
//! If a batch's write fails, it stays sealed until a later attempt succeeds. But one whose writes have not been answered
//! is dropped, and they fail: sent again, it could overwrite what another client has written since.

mod batch;
mod mapped;
mod reader;
mod slots;
mod throttle;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use tokio::sync::oneshot;
use tokio::time::Instant;

pub use batch::{AnswerTime, Batch, BatchId, CommitResult};
pub use reader::DirtyFileReader;
#[cfg(any(test, feature = "internals"))]
pub use slots::SlotIndex;
pub use slots::Slots;
pub use throttle::DirtyThrottle;

use self::batch::Page;
use super::page::{PAGE_BYTES, Sectors};
use crate::disk::{Extent, blocks, overlap, relative, split};
use crate::support::error::{Error, Result};

/// Sealed batches of one span when somebody is waiting. Otherwise there is one, and later writes gather behind it.
const URGENT_SEALED_MAX: usize = 4;

#[derive(Default)]
struct Span {
    open: Option<Batch>,
    sealed: Vec<Batch>,
    /// Whether the open batch shares a page with a sealed one.
    collides: bool,
}

impl Span {
    /// Older versions of a page come first.
    fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.sealed.iter().chain(&self.open)
    }

    fn recheck_collision(&mut self) {
        let is_sealed = |page: &u64| self.sealed.iter().any(|batch| batch.pages().contains_key(page));
        self.collides = self.collides && self.open.iter().flat_map(|open| open.pages().keys()).any(is_sealed);
    }
}

/// Which open batches should go to the store.
pub struct Due {
    /// A flush is waiting for the batches numbered below this.
    pub flushed_before: u64,
    /// Batches opened at or before this time have waited long enough.
    pub opened_by: Option<Instant>,
    /// Writers are short of room, so any batch will do.
    pub is_nearly_full: bool,
}

pub struct Dirty {
    pub slots: Slots,
    pub span_bytes: u64,
    spans: BTreeMap<u64, Span>,
    next_number: u64,
    /// All batches, open or sealed, and when each was opened.
    uncommitted: BTreeMap<BatchId, Instant>,
    /// The open batches, oldest first.
    by_age: BTreeMap<BatchId, Instant>,
    /// The open batches, by their count of pages.
    by_size: BTreeSet<(usize, BatchId)>,
    /// The open batches that somebody waits for.
    awaited: BTreeSet<BatchId>,
    holds: Vec<Range<u64>>,
}

impl Dirty {
    pub fn new(slots: Slots, span_bytes: u64) -> Self {
        Self {
            slots,
            span_bytes,
            spans: BTreeMap::new(),
            next_number: 0,
            uncommitted: BTreeMap::new(),
            by_age: BTreeMap::new(),
            by_size: BTreeSet::new(),
            awaited: BTreeSet::new(),
            holds: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.uncommitted.is_empty()
    }

    /// Every write so far is in a batch numbered below this.
    pub fn barrier(&self) -> u64 {
        self.next_number
    }

    pub fn has_committed(&self, barrier: u64) -> bool {
        self.uncommitted.keys().next().is_none_or(|oldest| oldest.number >= barrier)
    }

    /// Whether a batch is still open or sealed.
    pub fn contains(&self, id: BatchId) -> bool {
        self.uncommitted.contains_key(&id)
    }

    /// Gives the batches that have a page in `range`, and makes them due.
    pub fn make_urgent(&mut self, range: &Range<u64>) -> Vec<BatchId> {
        let ids: Vec<_> = self.batches(range).filter(|batch| batch.touches(range)).map(|batch| batch.id).collect();
        self.awaited.extend(ids.iter().filter(|id| self.by_age.contains_key(id)));
        ids
    }

    /// When the oldest batch was opened.
    pub fn oldest(&self) -> Option<Instant> {
        self.uncommitted.values().next().copied()
    }

    /// When the oldest open batch was opened, and how many are open.
    pub fn open_batches(&self) -> Option<(Instant, usize)> {
        self.by_age.values().next().map(|opened| (*opened, self.by_age.len()))
    }

    /// When the oldest open batch that is younger than `time` was opened.
    pub fn next_opened_after(&self, time: Option<Instant>) -> Option<Instant> {
        self.by_age.values().copied().find(|opened| Some(*opened) > time)
    }

    /// Whether a write of this kind may join the open batches in `range`.
    pub fn accepts(&self, range: &Range<u64>, answer: AnswerTime) -> bool {
        let spans = self.spans.range(blocks(range, self.span_bytes));
        spans.flat_map(|(_, span)| &span.open).all(|open| open.answer == answer)
    }

    /// Takes a write of whole sectors that it `accepts`, and whose slots are reserved. Gives what to wait for.
    pub fn stage(&mut self, extent: &Extent, answer: AnswerTime) -> Vec<CommitResult> {
        let mut commits = Vec::new();
        for (number, range) in split(&extent.range(), self.span_bytes) {
            let span = self.spans.entry(number).or_default();
            let open = span.open.get_or_insert_with(|| {
                let id = BatchId { number: self.next_number, span: number };
                self.next_number += 1;
                let now = Instant::now();
                self.uncommitted.insert(id, now);
                self.by_age.insert(id, now);
                Batch::new(id, answer)
            });
            self.by_size.remove(&(open.pages().len(), open.id));
            for (page, part) in split(&range, PAGE_BYTES) {
                let (mut slot, within) = (self.slots.take(), relative(&part, page * PAGE_BYTES));
                let mut sectors = Sectors::touching(&within);
                slot.data_mut()[within].copy_from_slice(&extent.data[relative(&part, extent.offset)]);
                if let Some(older) = open.pages().get(&page) {
                    for run in older.sectors.without(sectors).runs() {
                        slot.data_mut()[run.clone()].copy_from_slice(&older.slot.data()[run]);
                    }
                    sectors = sectors.with(older.sectors);
                }
                // The kernel repeats what a dead worker has not answered, so the next need not recover that.
                if answer == AnswerTime::Early {
                    self.slots.publish(&slot, page, sectors);
                }
                if let Some(older) = open.pages_mut().insert(page, Page { slot, sectors }) {
                    self.slots.release(older.slot);
                }
                span.collides |= span.sealed.iter().any(|batch| batch.pages().contains_key(&page));
            }
            self.by_size.insert((open.pages().len(), open.id));
            if answer == AnswerTime::OnCommit {
                let (waiter, commit) = oneshot::channel();
                open.waiters.push(waiter);
                self.awaited.insert(open.id);
                commits.push(commit);
            }
        }
        commits
    }

    /// The write that has just been staged in `range` ends at this position of a write-ahead log.
    pub fn note_logged(&mut self, range: &Range<u64>, log_end: u64) {
        let spans = self.spans.range_mut(blocks(range, self.span_bytes));
        spans.flat_map(|(_, span)| &mut span.open).for_each(|open| open.log_end = log_end);
    }

    fn batches(&self, range: &Range<u64>) -> impl Iterator<Item = &Batch> {
        self.spans.range(blocks(range, self.span_bytes)).flat_map(|(_, span)| span.batches())
    }

    /// The dirty parts of `range`, each with its offset. Of two that overlap, the newer comes later.
    pub fn runs<'a>(&'a self, range: &'a Range<u64>) -> impl Iterator<Item = (u64, &'a [u8])> {
        let runs = self.batches(range).flat_map(|batch| batch.runs(blocks(range, PAGE_BYTES)));
        runs.filter_map(|(offset, data)| {
            let part = overlap(range, &(offset..offset + data.len() as u64))?;
            Some((part.start, &data[relative(&part, offset)]))
        })
    }

    /// Whether all of `part`, which lies within `page`, is dirty.
    pub fn covers(&self, page: u64, part: &Range<u64>) -> bool {
        let versions = self.batches(part).filter_map(|batch| batch.pages().get(&page));
        let wanted = Sectors::touching(&relative(part, page * PAGE_BYTES));
        versions.fold(wanted, |missing, version| missing.without(version.sectors)).is_empty()
    }

    /// The open batch to send next.
    pub fn pick(&self, due: &Due) -> Option<BatchId> {
        let full = (self.span_bytes / PAGE_BYTES) as usize;
        let flushed = self.by_age.keys().take_while(|id| id.number < due.flushed_before);
        let old = self.by_age.iter().take_while(|(_, opened)| Some(**opened) <= due.opened_by).map(|(id, _)| id);
        let large =
            self.by_size.iter().rev().take_while(|(pages, _)| due.is_nearly_full || *pages == full).map(|(_, id)| id);
        let urgent = self.awaited.iter().chain(flushed).find(|id| self.may_seal(id.span, URGENT_SEALED_MAX));
        urgent.or_else(|| old.chain(large).find(|id| self.may_seal(id.span, 1))).copied()
    }

    fn may_seal(&self, span: u64, sealed_max: usize) -> bool {
        let span = &self.spans[&span];
        let is_held = |open: &Batch| self.holds.iter().any(|hold| open.touches(hold));
        !span.collides && span.sealed.len() < sealed_max && !span.open.iter().any(is_held)
    }

    fn span_mut(&mut self, id: BatchId) -> &mut Span {
        self.spans.get_mut(&id.span).expect("a batch keeps its span")
    }

    fn take_open(&mut self, id: BatchId) -> Batch {
        let batch = self.span_mut(id).open.take().expect("the batch is open");
        self.by_age.remove(&id);
        self.by_size.remove(&(batch.pages().len(), id));
        self.awaited.remove(&id);
        batch
    }

    /// Closes a batch that `pick` gave to further writes.
    pub fn seal(&mut self, id: BatchId) {
        let batch = self.take_open(id);
        self.span_mut(id).sealed.push(batch);
    }

    pub fn sealed(&self, id: BatchId) -> &Batch {
        self.spans[&id.span].sealed.iter().find(|batch| batch.id == id).expect("the batch is sealed")
    }

    pub fn extents(&self, id: BatchId) -> (Vec<Extent>, usize) {
        self.sealed(id).extents(self.span_bytes)
    }

    fn take_sealed(&mut self, id: BatchId) -> Batch {
        let sealed = &mut self.span_mut(id).sealed;
        sealed.remove(sealed.iter().position(|batch| batch.id == id).expect("the batch is sealed"))
    }

    /// Forgets a sealed batch, which the store now has.
    pub fn commit(&mut self, id: BatchId) {
        let batch = self.take_sealed(id);
        self.retire(batch, &Ok(()));
    }

    /// Forgets a sealed batch whose writes have not been answered, and fails them.
    pub fn fail(&mut self, id: BatchId, error: &Error) {
        let batch = self.take_sealed(id);
        self.retire(batch, &Err(error.clone()));
    }

    /// The same for the span's open batch, if it is of that kind. It could wait for ever behind one that is refused.
    pub fn fail_open(&mut self, span: u64, error: &Error) {
        let open = self.spans.get(&span).and_then(|span| span.open.as_ref());
        if let Some(id) = open.filter(|open| open.answer == AnswerTime::OnCommit).map(|open| open.id) {
            let batch = self.take_open(id);
            self.retire(batch, &Err(error.clone()));
        }
    }

    fn retire(&mut self, mut batch: Batch, result: &Result<()>) {
        batch.tell_waiters(result);
        self.uncommitted.remove(&batch.id);
        for page in std::mem::take(batch.pages_mut()).into_values() {
            self.slots.release(page.slot);
        }
        let Some(span) = self.spans.get_mut(&batch.id.span) else { return };
        span.recheck_collision();
        if span.batches().next().is_none() {
            self.spans.remove(&batch.id.span);
        }
    }

    /// Fails every write that waits. Nothing may be sent afterwards.
    pub fn fail_all_waiters(&mut self, error: &Error) {
        for span in self.spans.values_mut() {
            span.sealed.iter_mut().chain(&mut span.open).for_each(|batch| batch.tell_waiters(&Err(error.clone())));
        }
    }

    pub fn hold(&mut self, range: &Range<u64>) {
        self.holds.push(range.clone());
    }

    pub fn release(&mut self, range: &Range<u64>) {
        self.holds.retain(|hold| hold != range);
    }

    pub fn is_sealed(&self, range: &Range<u64>) -> bool {
        let spans = self.spans.range(blocks(range, self.span_bytes));
        spans.flat_map(|(_, span)| &span.sealed).any(|batch| batch.touches(range))
    }

    /// The store now has newer content for `range`: `data`, or zeros. Drops or corrects what open batches hold of it.
    pub fn supersede(&mut self, range: &Range<u64>, data: Option<&[u8]>) {
        let mut emptied = Vec::new();
        for (_, span) in self.spans.range_mut(blocks(range, self.span_bytes)) {
            let Some(open) = &mut span.open else { continue };
            self.by_size.remove(&(open.pages().len(), open.id));
            let numbers: Vec<u64> = open.pages().range(blocks(range, PAGE_BYTES)).map(|(number, _)| *number).collect();
            for number in numbers {
                let mut page = open.pages_mut().remove(&number).expect("it was just listed");
                let start = number * PAGE_BYTES;
                let part = overlap(range, &(start..start + PAGE_BYTES)).expect("the range touches the page");
                let within = relative(&part, start);
                page.sectors = page.sectors.without(Sectors::inside(&within));
                if page.sectors.is_empty() {
                    self.slots.release(page.slot);
                    continue;
                }
                self.slots.narrow(&page.slot, page.sectors);
                if Sectors::touching(&within) != Sectors::inside(&within) {
                    self.slots.patch(&mut page.slot, |stale| match data {
                        Some(data) => stale[within].copy_from_slice(&data[relative(&part, range.start)]),
                        None => stale[within].fill(0),
                    });
                }
                open.pages_mut().insert(number, page);
            }
            self.by_size.insert((open.pages().len(), open.id));
            if open.pages().is_empty() {
                emptied.push(open.id);
            }
            span.recheck_collision();
        }
        for id in emptied {
            let batch = self.take_open(id);
            self.retire(batch, &Ok(()));
        }
    }
}
