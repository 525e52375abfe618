//! Clones: reading through to the parent, and copying an object up before its first change.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use tokio::sync::{OnceCell, Semaphore};

use super::object_map::ObjectMap;
use super::open::{check_supported, objects};
use super::status::Operations;
use super::{Image, Layout};
use crate::disk::{Change, IfAbsent};
use crate::disk::{Disk, Extent, concat, overlap, relative, split, total_bytes};
use crate::rbd::format::{Header, MutableMetadata, ObjectState, ParentSpec};
use crate::support::concurrent::finish_all;
use crate::support::error::{Context, Result};
use crate::support::limits::{KIB, MIB};

/// The most memory that objects being copied up take, unless a single one is larger.
const COPY_BYTES_MAX: u64 = 32 * MIB;
/// Runs of zeros this long and so aligned are left out of a copy.
const SPARSE_BYTES: u64 = 16 * KIB;

/// A clone's view of its parent. A new one replaces it whenever any of this changes.
pub struct Parent {
    spec: ParentSpec,
    pub(super) image: Rc<Image>,
    /// The parent shows through below this offset.
    overlap: u64,
}

impl Parent {
    /// The parent that `revision` names, with all of its ancestors. The one that `image` has is reused as far as it fits.
    pub async fn follow(image: &Image, child: &Header, revision: &MutableMetadata) -> Result<Option<Rc<Self>>> {
        let Some((spec, overlap)) = revision.parent.clone().filter(|(_, overlap)| *overlap > 0) else {
            return Ok(None);
        };
        let current = image.parent.borrow().clone();
        let image = match current.filter(|current| current.spec == spec) {
            Some(current) if current.overlap == overlap => return Ok(Some(current)),
            Some(current) => current.image.clone(),
            None => Box::pin(open(child, &spec, image.operations.clone()))
                .await
                .context(|| format!("cannot open its parent {spec}"))?,
        };
        Ok(Some(Rc::new(Self { spec, overlap: overlap.min(image.size.get()), image })))
    }

    /// The part of `range` that shows through.
    fn visible(&self, range: &Range<u64>) -> Option<Range<u64>> {
        overlap(range, &(0..self.overlap))
    }

    /// Exactly the bytes of `range`, with zeros past the overlap.
    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let data = match self.visible(&range) {
            Some(visible) if visible == range => return self.image.read(range).await,
            Some(visible) => self.image.read(visible).await?,
            None => Bytes::new(),
        };
        let mut data = Vec::from(data);
        data.resize((range.end - range.start) as usize, 0);
        Ok(data.into())
    }

    /// Whether anything but holes may show through in `range`.
    pub async fn has_data(&self, range: &Range<u64>) -> Result<bool> {
        let Some(visible) = self.visible(range) else { return Ok(false) };
        let runs = self.image.allocation(visible.clone()).await?;
        Ok(!matches!(runs[..], [run] if run.hole && run.length == visible.end - visible.start))
    }
}

/// A parent is found by ids, since it may have been renamed or trashed, and its snapshot deleted. It cannot change,
/// so it needs no watch.
async fn open(child: &Header, spec: &ParentSpec, operations: Rc<Operations>) -> Result<Rc<Image>> {
    let header = child.parent(spec)?;
    let revision = header.revision(spec.snapshot).await?;
    check_supported(&revision, true)?;
    let (layout, data) = objects(&header, spec.snapshot, &revision).await?;
    let image = Image { operations, ..Image::new(data, layout, revision.size, true, None) };
    image.map.replace(ObjectMap::of_snapshot(&header, spec.snapshot, &revision, layout).await?);
    image.parent.replace(Parent::follow(&image, &header, &revision).await?);
    Ok(image.into())
}

/// The copy-ups in flight.
pub struct Copies {
    running: RefCell<BTreeMap<u64, Rc<OnceCell<Result<()>>>>>,
    room: Semaphore,
    /// Takes the number of copies that run or wait.
    make_room: OnceCell<Box<dyn Fn(u64)>>,
}

impl Copies {
    pub fn new(layout: Layout) -> Self {
        let at_once = (COPY_BYTES_MAX / layout.object_bytes()).clamp(1, 128);
        Self { running: RefCell::default(), room: Semaphore::new(at_once as usize), make_room: OnceCell::new() }
    }
}

impl Image {
    /// Copies up no more than `bytes_max` or one object at a time. `make_room` is told of the bytes before each copy.
    pub fn limit_copies(&self, bytes_max: u64, make_room: impl Fn(u64) + 'static) {
        let (Copies { room, .. }, object_bytes) = (&self.copies, self.layout.object_bytes());
        room.forget_permits(room.available_permits().saturating_sub((bytes_max / object_bytes).max(1) as usize));
        let at_once = room.available_permits() as u64;
        let _ = self.copies.make_room.set(Box::new(move |copies| make_room(copies.min(at_once) * object_bytes)));
    }

    /// The parent, if any of it shows through `object`.
    pub(super) fn parent_behind(&self, object: u64) -> Option<Rc<Parent>> {
        self.parent.borrow().clone().filter(|parent| self.layout.bytes_below(object, parent.overlap) > 0)
    }

    /// Changes an object that would hide the parent's data by coming to exist, and expose it by being removed.
    pub(super) async fn change_over_parent(&self, object: u64, change: Change) -> Result<()> {
        let length = self.layout.bytes_below(object, self.size.get());
        // With a map, a write that never lands would leave the object marked and absent, and a flatten would drop the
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
                self.copy_up(object).await?;
            }
            if self.apply(object, change.clone(), IfAbsent::Refuse).await? {
                return Ok(());
            }
            absent = true;
        }
    }

    /// Makes the object exist. Changes that need this at the same time share one copy.
    async fn copy_up(&self, object: u64) -> Result<()> {
        let shared = self.copies.running.borrow_mut().entry(object).or_default().clone();
        let result = shared.get_or_init(|| self.copy(object)).await.clone();
        let mut running = self.copies.running.borrow_mut();
        if running.get(&object).is_some_and(|current| Rc::ptr_eq(current, &shared)) {
            running.remove(&object);
        }
        result
    }

    async fn copy(&self, object: u64) -> Result<()> {
        let _room = self.copies.room.acquire().await;
        if let Some(make_room) = self.copies.make_room.get() {
            make_room(self.copies.running.borrow().len() as u64);
        }
        self.check_readable()?;
        // If a flatten has overtaken us, the object exists or held only zeros, and either way the copy is harmless.
        let extents = match self.parent_behind(object) {
            Some(parent) => self.read_behind(object, &parent).await?,
            None => Vec::new(),
        };
        self.wait_for_lease().await?;
        if let Some(map) = self.map().filter(|_| !extents.is_empty()) {
            map.mark_in_snapshots(object).await?;
        }
        // Meanwhile the head's map says that the object is pending. A shrink would leave one behind that the map calls
        // absent, and a flatten would skip one that it calls written.
        let map = self.map().filter(|map| map.may_lack(object));
        let mark = async |state: ObjectState| match &map {
            Some(map) => map.set(object, state).await,
            None => Ok(()),
        };
        mark(ObjectState::Pending).await?;
        self.commit(object, Change::CopyUp(extents), IfAbsent::Create).await?;
        mark(ObjectState::Written).await
    }

    /// The parent's data behind `object`, at the object's offsets, but for its zeros.
    async fn read_behind(&self, object: u64, parent: &Parent) -> Result<Vec<Extent>> {
        let units = self.layout.units(object, self.layout.bytes_below(object, parent.overlap));
        let data = concat(finish_all(units.map(|unit| parent.read(unit))).await?);
        let mut runs: Vec<Range<u64>> = Vec::new();
        for (_, block) in split(&(0..data.len() as u64), SPARSE_BYTES) {
            match runs.last_mut() {
                _ if data[relative(&block, 0)].iter().fold(0, |bits, byte| bits | byte) == 0 => {}
                Some(last) if last.end == block.start => last.end = block.end,
                _ => runs.push(block),
            }
        }
        Ok(runs.iter().map(|run| Extent { offset: run.start, data: data.slice(relative(run, 0)) }).collect())
    }
}
