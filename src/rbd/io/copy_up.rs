//! Copy-up: before a clone's object is first changed, it gets the parent's data.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};

use super::{CopyScope, Image, Layout, Parent};
use crate::disk::{Change, Disk, Extent, IfAbsent, concat, relative, split, total_bytes};
use crate::rbd::format::ObjectState;
use crate::support::concurrent::finish_all;
use crate::support::error::Result;
use crate::support::limits::{KIB, MIB};

/// The most memory that objects being copied up take, unless a single one is larger.
const COPY_BYTES_MAX: u64 = 32 * MIB;
/// An object is read and sent in buffers of this size, which the heap reuses: see `rados::reused_bytes_max`.
const CHUNK_BYTES: u64 = MIB;
/// Runs of zeros this long and so aligned are left out of a copy.
const SPARSE_BYTES: u64 = 16 * KIB;

/// Why an object is copied up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CopyReason {
    /// It must exist, since a change follows.
    Change,
    /// It must read the same without the parent. One that would hold only zeros stays absent.
    Job,
}

/// The copy-ups in flight.
pub struct CopyUps {
    running: RefCell<BTreeMap<u64, Rc<OnceCell<Result<()>>>>>,
    room: Semaphore,
    /// Takes the number of copies that run or wait, and the size of a buffer.
    make_room: OnceCell<Box<dyn Fn(u64, u64)>>,
}

impl CopyUps {
    pub fn new(layout: Layout) -> Self {
        let at_once = (COPY_BYTES_MAX / layout.object_bytes()).clamp(1, 128);
        Self { running: RefCell::default(), room: Semaphore::new(at_once as usize), make_room: OnceCell::new() }
    }

    /// Changes that need an object copied at the same time share one copy.
    pub(super) async fn share(&self, object: u64, copy: impl Future<Output = Result<()>>) -> Result<()> {
        let shared = self.running.borrow_mut().entry(object).or_default().clone();
        let result = shared.get_or_init(|| copy).await.clone();
        let mut running = self.running.borrow_mut();
        if running.get(&object).is_some_and(|current| Rc::ptr_eq(current, &shared)) {
            running.remove(&object);
        }
        result
    }

    /// Waits for the memory that one copy takes, in buffers of up to `buffer_bytes`.
    pub(super) async fn take_room(&self, buffer_bytes: u64) -> SemaphorePermit<'_> {
        let room = self.room.acquire().await.expect("the semaphore is never closed");
        if let Some(make_room) = self.make_room.get() {
            make_room(self.running.borrow().len() as u64, buffer_bytes);
        }
        room
    }
}

impl Image {
    /// Copies up no more than `bytes_max` or one object at a time. `make_room` is told of the bytes before each copy,
    /// and of the size of its buffers.
    pub fn limit_copies(&self, bytes_max: u64, make_room: impl Fn(u64, u64) + 'static) {
        let (CopyUps { room, .. }, object_bytes) = (&self.copy_ups, self.layout.object_bytes());
        room.forget_permits(room.available_permits().saturating_sub((bytes_max / object_bytes).max(1) as usize));
        let at_once = room.available_permits() as u64;
        let count_bytes = move |copies: u64, buffer_bytes| make_room(copies.min(at_once) * object_bytes, buffer_bytes);
        let _ = self.copy_ups.make_room.set(Box::new(count_bytes));
    }

    /// The parent, if any of it shows through `object`.
    pub fn parent_behind(&self, object: u64) -> Option<Rc<Parent>> {
        self.parent.borrow().clone().filter(|parent| self.layout.bytes_below(object, parent.overlap) > 0)
    }

    /// Changes an object that would hide the parent's data by coming to exist, and expose it by being removed.
    pub(super) async fn change_over_parent(&self, object: u64, change: Change) -> Result<()> {
        let length = self.layout.bytes_below(object, self.size.get());
        // With a map, a write that never arrives would leave the object marked and absent, and a flatten would drop the
        // parent's data. For a discard that is the very result.
        let unmapped = self.map().is_none();
        let (change, replaces_all) = match &change {
            Change::Remove => (Change::Truncate(0), true),
            Change::Provision(range) => (change.clone(), range.end - range.start == length),
            Change::Write(extents) => (change.clone(), unmapped && total_bytes(extents) == length),
            _ => (change, false),
        };
        // Snapshots share the object, so with any the parent's data must go in even if we then replace it all.
        if replaces_all && !self.objects.has_snapshots() {
            return self.apply(object, change, IfAbsent::Create).await.map(drop);
        }
        let mut absent = false;
        loop {
            self.wait_for_lease().await?;
            if absent || self.map().is_some_and(|map| map.may_lack(object)) {
                self.copy_up(object, CopyReason::Change).await?;
            }
            if self.apply(object, change.clone(), IfAbsent::Refuse).await? {
                return Ok(());
            }
            absent = true;
        }
    }

    /// Makes an object that a job holds independent of the parent, in the head and in every snapshot.
    pub async fn fill_from_parent(&self, object: u64) -> Result<()> {
        self.copy_from_source(object, CopyScope::SourceAndParent).await?;
        let Some(parent) = self.parent_behind(object).filter(|_| self.migration().is_none()) else { return Ok(()) };
        // A client that has died may have marked an object that it never created.
        if self.exists(object) != Some(false) && self.objects.exists(object).await? {
            return Ok(());
        }
        for unit in self.layout.units(object, self.layout.bytes_below(object, parent.overlap)) {
            if parent.has_data(&unit).await? {
                return self.copy_up(object, CopyReason::Job).await;
            }
        }
        Ok(())
    }

    async fn copy_up(&self, object: u64, reason: CopyReason) -> Result<()> {
        self.copy_ups.share(object, self.copy(object, reason)).await
    }

    async fn copy(&self, object: u64, reason: CopyReason) -> Result<()> {
        let _room = self.copy_ups.take_room(CHUNK_BYTES).await;
        self.check_readable()?;
        // If a flatten has overtaken us, the object exists or held only zeros, and either way the copy is harmless.
        let extents = match self.parent_behind(object) {
            Some(parent) => self.read_behind(object, &parent).await?,
            None => Vec::new(),
        };
        if reason == CopyReason::Job && extents.is_empty() {
            return Ok(());
        }
        self.wait_for_lease().await?;
        let state = match self.map().filter(|_| !extents.is_empty()) {
            Some(map) => map.mark_in_snapshots(object, &*self.objects).await?,
            None => ObjectState::Written,
        };
        // Meanwhile the head's map says that the object is pending. A shrink would leave one behind that the map calls
        // absent, and a flatten would skip one that it calls written.
        let map = self.map().filter(|map| map.may_lack(object));
        let mark = async |state: ObjectState| match &map {
            Some(map) => map.set(object, state).await,
            None => Ok(()),
        };
        mark(ObjectState::Pending).await?;
        self.commit(object, Change::CopyUp(extents), IfAbsent::Create).await?;
        mark(if reason == CopyReason::Job { state } else { ObjectState::Written }).await
    }

    /// The parent's data behind `object`, at the object's offsets, but for its zeros.
    async fn read_behind(&self, object: u64, parent: &Parent) -> Result<Vec<Extent>> {
        let length = self.layout.bytes_below(object, parent.overlap);
        let chunks = split(&(0..length), CHUNK_BYTES).map(async |(_, chunk)| {
            let reads = self.layout.ranges(object, &chunk).map(|range| parent.read(range));
            Ok(without_zeros(chunk.start, &concat(finish_all(reads).await?)))
        });
        Ok(finish_all(chunks).await?.concat())
    }
}

/// The parts of `data` that are worth storing, if it belongs at `offset`.
fn without_zeros(offset: u64, data: &Bytes) -> Vec<Extent> {
    static ZEROS: [u8; SPARSE_BYTES as usize] = [0; _];
    let mut runs: Vec<Range<u64>> = Vec::new();
    for (_, block) in split(&(0..data.len() as u64), SPARSE_BYTES) {
        match runs.last_mut() {
            _ if ZEROS.starts_with(&data[relative(&block, 0)]) => {}
            Some(last) if last.end == block.start => last.end = block.end,
            _ => runs.push(block),
        }
    }
    runs.iter().map(|run| Extent { offset: offset + run.start, data: data.slice(relative(run, 0)) }).collect()
}
