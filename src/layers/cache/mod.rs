//! The write-back cache: a [`Disk`] over a [`Disk`].
//!
//! A write is copied into `dirty` pages and answered. The `writeback` task later sends each object's pages to the disk
//! below as one batch. A batch that the disk has taken is *committed*. A read comes from `clean` pages or from the disk,
//! with the dirty pages laid over it. `policy` says how far the cache may go, given who else uses the image. Over a
//! disk with a log, `write_ahead` appends each write at once, and a flush waits for no batch.
//!
//! One thread owns all of it. `dirty` and `clean` are plain structures that never wait. `read`, `write`, `writeback` and
//! `events` do wait, and never hold the state across an `await`. This folder may use `disk` and `support`.

mod clean;
mod dirty;
mod events;
mod flush_pattern;
mod meminfo;
mod page;
mod policy;
mod read;
mod reclaim;
mod status;
#[cfg(test)]
mod tests;
mod write;
mod write_ahead;
mod writeback;
mod writeback_pacer;

use std::cell::{Cell, RefCell, RefMut};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::{Mutex, Notify, mpsc, oneshot};
use tokio::task::spawn_local;

#[cfg(any(test, feature = "internals"))]
pub use dirty::SlotIndex;
pub use dirty::{DirtyFileReader, Slots};
pub use policy::{Mode, Tuning};
pub use status::Status;

use self::clean::{Clean, ReadAhead, RegionPrefetch};
use self::dirty::{Dirty, DirtyThrottle};
use self::flush_pattern::FlushPattern;
use self::page::PAGE_BYTES;
use self::policy::Policy;
use self::reclaim::shared_pages;
use self::write_ahead::KeptLog;
use self::writeback::WritebackQueue;
use self::writeback_pacer::WritebackPacer;
use crate::disk::RangeLock;
use crate::disk::{Clear, Disk, Durability, EventReceiver, Extent, Geometry, RangeSet, Run, Sharing, overlap};
use crate::support::error::{Context, Error, Kind, Result};
use crate::support::limits::MIB;
use crate::support::log::RateLimitedLog;
use crate::support::spec::human_size;

/// The most that one batch holds.
const SPAN_BYTES_MAX: u64 = 4 * MIB;

/// A change of size. It is dropped once it has been acted on.
pub type ResizeAck = oneshot::Sender<()>;

/// The cache of one image, shared by all its connections.
pub struct Cache {
    disk: Rc<dyn Disk>,
    tuning: Tuning,
    /// The part of its size that it may use now, in bytes.
    limit: Cell<u64>,
    state: RefCell<CacheState>,
    /// A change holds its range until it is staged or committed.
    range_lock: RangeLock,
    /// Writes take room one at a time, in the order in which they ask for it.
    staging: Mutex<()>,
    /// Fires when something that a request may wait for has happened.
    progress: Notify,
    /// Fires when there may be something to write back.
    work: Notify,
    /// Fires when we are fenced.
    fencing: Notify,
    resizes: RefCell<Option<mpsc::UnboundedSender<ResizeAck>>>,
    warnings: RateLimitedLog,
}

struct CacheState {
    dirty: Dirty,
    clean: Clean,
    read_ahead: ReadAhead,
    region_prefetch: RegionPrefetch,
    throttle: DirtyThrottle,
    flush_pattern: FlushPattern,
    queue: WritebackQueue,
    pacer: WritebackPacer,
    policy: Policy,
    sharing: Sharing,
    /// Pages that dirty and clean data share.
    pages: u64,
    /// How many of them are left to large payloads, and the most that those have needed lately.
    reclaimed: u64,
    reclaimed_lately: u64,
    /// Large payloads have waited in vain for a batch numbered below this.
    stuck_before: u64,
    dirty_age_max: Duration,
    /// Whether changes are admitted.
    open: bool,
    /// Every write waits for the store, whatever the policy.
    is_writethrough_forced: bool,
    /// A drain is under way.
    draining: bool,
    /// Changes that were admitted, and are neither wholly staged nor committed yet.
    admitted: usize,
    /// Those among them that take data around the cache.
    direct_writes: usize,
    /// One of them is waiting for dirty pages to be stored.
    awaits_room: bool,
    /// Flushes have asked for all batches numbered below this.
    flushed_before: u64,
    /// The lowest that a request waits for. One that waits for anything else counts as 0, and none as `u64::MAX`.
    lowest_barrier: u64,
    kept: KeptLog,
    /// How many write-backs have failed, and the latest cause.
    failures: Option<(u64, Error)>,
    fenced: Option<Error>,
    closed: bool,
    /// Of reads.
    hits: u64,
    misses: u64,
    /// Writes and clears.
    changes: u64,
}

impl CacheState {
    /// Drops all copies of what the store held in `range`, also those that are still on their way here.
    fn forget(&mut self, range: &Range<u64>) {
        self.clean.forget(range);
        self.read_ahead.forget(|chunk| overlap(chunk, range).is_some());
    }

    fn failure_count(&self) -> u64 {
        self.failures.as_ref().map_or(0, |(count, _)| *count)
    }

    fn check(&self) -> Result<()> {
        self.fenced.clone().map_or(Ok(()), Err)
    }
}

impl Cache {
    /// Puts a cache over `disk`. It admits writes once `events` tells it to resume.
    pub fn start(disk: Rc<dyn Disk>, events: EventReceiver, tuning: Tuning, slots: Slots) -> Rc<Self> {
        let Tuning { bytes, dirty_bytes_max, dirty_age_max, .. } = tuning;
        let geometry = disk.geometry();
        let read_ahead = ReadAhead::new(bytes);
        let pages = shared_pages(bytes, &read_ahead);
        let span_bytes = geometry.batch_bytes.clamp(PAGE_BYTES, SPAN_BYTES_MAX);
        let mut state = CacheState {
            throttle: DirtyThrottle::new(slots.ceiling().min(dirty_bytes_max / PAGE_BYTES).max(1)),
            dirty: Dirty::new(slots, span_bytes),
            clean: Clean::new(),
            flush_pattern: FlushPattern::default(),
            queue: WritebackQueue::default(),
            pacer: WritebackPacer::default(),
            policy: Policy::new(tuning, Sharing::Unlocked),
            sharing: Sharing::Unlocked,
            pages,
            reclaimed: 0,
            reclaimed_lately: 0,
            stuck_before: 0,
            read_ahead,
            region_prefetch: RegionPrefetch::new(pages, span_bytes),
            dirty_age_max,
            open: false,
            is_writethrough_forced: false,
            draining: false,
            admitted: 0,
            direct_writes: 0,
            awaits_room: false,
            flushed_before: 0,
            lowest_barrier: 0,
            kept: KeptLog::default(),
            failures: None,
            fenced: None,
            closed: false,
            hits: 0,
            misses: 0,
            changes: 0,
        };
        state.rebalance();
        let cache = Rc::new(Self {
            disk,
            tuning,
            limit: bytes.into(),
            state: RefCell::new(state),
            range_lock: RangeLock::default(),
            staging: Mutex::new(()),
            progress: Notify::new(),
            work: Notify::new(),
            fencing: Notify::new(),
            resizes: RefCell::new(None),
            warnings: RateLimitedLog::default(),
        });
        spawn_local(cache.clone().write_back());
        spawn_local(cache.clone().follow(events));
        cache
    }

    /// The changes of the disk's size from now on. There can be one follower.
    pub fn resizes(&self) -> mpsc::UnboundedReceiver<ResizeAck> {
        let (sender, resizes) = mpsc::unbounded_channel();
        self.resizes.replace(Some(sender));
        resizes
    }

    /// While this is on no write is answered before it is stored, so one flush leaves nothing to hand over.
    pub fn force_writethrough(&self, on: bool) {
        self.state().is_writethrough_forced = on;
    }

    /// Why all I/O fails for good, once it does.
    pub async fn fenced(&self) -> Error {
        loop {
            if let Some(error) = &self.state().fenced {
                return error.clone();
            }
            self.fencing.notified().await;
        }
    }

    /// Writes everything back and stops. No request may be running. An error means that answered writes are lost.
    pub async fn close(&self) -> Result<()> {
        let drained = self.drain().await;
        let mut state = self.state();
        state.closed = true;
        self.work.notify_one();
        match drained {
            Err(error) if error.kind() == Kind::Fenced && state.dirty.is_empty() => Ok(()),
            result if state.dirty.is_empty() => result,
            result => result.context(|| {
                let bytes: usize = state.dirty.runs(&(0..u64::MAX)).map(|(_, data)| data.len()).sum();
                format!("{} of writes did not reach the store", human_size(bytes as u64))
            }),
        }
    }

    fn state(&self) -> RefMut<'_, CacheState> {
        self.state.borrow_mut()
    }

    /// Waits until `done`. It gives up if a write-back fails meanwhile, since `done` may then never come.
    async fn wait(&self, done: impl Fn(&CacheState) -> bool) -> Result<()> {
        self.wait_after(0, done).await
    }

    /// The same, and until the batches numbered below `barrier` are committed.
    async fn wait_after(&self, barrier: u64, done: impl Fn(&CacheState) -> bool) -> Result<()> {
        let failures = self.state().failure_count();
        loop {
            {
                let mut state = self.state();
                state.check()?;
                match &state.failures {
                    _ if state.dirty.has_committed(barrier) && done(&state) => return Ok(()),
                    Some((count, error)) if *count != failures => return Err(error.clone()),
                    _ => state.lowest_barrier = state.lowest_barrier.min(barrier),
                }
            }
            self.progress.notified().await;
        }
    }

    /// Wakes the requests that wait, unless all of them need a batch that is still under way.
    fn note_progress(&self) {
        let mut state = self.state();
        if state.dirty.has_committed(state.lowest_barrier) {
            state.lowest_barrier = u64::MAX;
            self.progress.notify_waiters();
        }
    }

    /// Passes on a result from the disk below, and makes a fence last.
    fn check_fenced<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| match error.kind() {
            Kind::Fenced => self.fence(error),
            _ => self.warnings.warn(error),
        })
    }

    /// Fails all I/O from now on.
    pub fn fence(&self, error: &Error) {
        let mut state = self.state();
        if state.fenced.is_none() {
            tracing::error!("all I/O fails from now on: {error}");
            state.fenced = Some(error.clone());
            state.dirty.fail_all_waiters(error);
            self.fencing.notify_waiters();
            self.progress.notify_waiters();
        }
    }
}

#[async_trait(?Send)]
impl Disk for Cache {
    fn geometry(&self) -> Geometry {
        self.disk.geometry()
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.read_range(range).await
    }

    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()> {
        for extent in extents {
            self.write_extent(extent, durability).await?;
        }
        Ok(())
    }

    async fn clear(&self, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
        self.clear_below(&range, self.disk.clear(range.clone(), how, durability)).await
    }

    async fn flush(&self) -> Result<()> {
        self.state().flush_pattern.note_flush();
        match self.disk.write_ahead_log() {
            Some(log) => self.commit_logged(log).await,
            None => self.store_answered().await,
        }
    }

    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.allocation_with_dirty(range).await
    }

    /// Only a snapshot has any, and so nothing is dirty.
    async fn changes(&self, range: Range<u64>) -> Result<RangeSet> {
        self.state().check()?;
        self.check_fenced(self.disk.changes(range).await)
    }

    async fn prefetch(&self, range: Range<u64>) -> Result<()> {
        self.load(range).await
    }

    async fn wait_until_writable(&self) -> Result<()> {
        if self.state().open { Ok(()) } else { self.check_fenced(self.disk.wait_until_writable().await) }
    }
}
