//! An image as a [`Disk`]: striping, parents and the object map here, and in `steward` all that involves other clients.

mod bulk;
mod catalog;
mod create;
pub mod format;
mod identity;
mod inspection;
mod layout;
mod object_map;
mod open;
mod parent;
mod status;
mod steward;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::Notify;

pub use catalog::{Info, info, list, remove, remove_own};
pub use create::{CreateOptions, create, create_like};
pub use identity::{FoundImage, Identity, Lookup};
pub use inspection::Inspection;
pub use layout::Layout;
pub use open::{Access, Opened, open};

use self::layout::Piece;
use self::object_map::ObjectMap;
use self::parent::{Copies, Parent};
use self::status::Operations;
use crate::disk::RecoveryState;
use crate::disk::{Change, IfAbsent, Objects};
use crate::disk::{Clear, Disk, Durability, Extent, Geometry, Run, concat, relative};
use crate::rbd::format::ObjectState;
use crate::support::concurrent::{finish_all, for_each_bounded};
use crate::support::error::{Error, Result, bail};

/// How many objects one request clears at a time.
const CLEARS_IN_FLIGHT_MAX: usize = 64;
/// How many stripe units one answer about allocation covers, when the object map can give it and when not.
const MAPPED_UNITS_MAX: usize = 1 << 14;
const PROBED_UNITS_MAX: usize = 128;

/// The head or a snapshot of an image, in either store.
pub struct Image {
    objects: Rc<dyn Objects>,
    layout: Layout,
    read_only: bool,
    size: Cell<u64>,
    /// Present while we own the lock of an image that has one, and for a snapshot.
    map: RefCell<Option<Rc<ObjectMap>>>,
    parent: RefCell<Option<Rc<Parent>>>,
    copies: Copies,
    /// A parent shares its child's.
    operations: Rc<Operations>,
    /// Why the objects cannot be believed for now.
    unreadable: RefCell<Option<Error>>,
    /// Fires after the header has been read again.
    refreshed: Notify,
    /// Nobody else changes a parent or an image in the directory store, so those have none.
    steward: Option<steward::Handle>,
}

impl Image {
    fn new(
        objects: Rc<dyn Objects>,
        layout: Layout,
        size: u64,
        read_only: bool,
        steward: Option<steward::Handle>,
    ) -> Self {
        let ((map, parent, unreadable), copies) = (Default::default(), Copies::new(layout));
        Self {
            objects,
            layout,
            read_only,
            size: size.into(),
            map,
            parent,
            copies,
            operations: Rc::default(),
            unreadable,
            refreshed: Notify::new(),
            steward,
        }
    }

    /// Gives up the lock and the watch. Nothing may be dirty or in flight. It fails if we turn out to be fenced.
    pub async fn close(&self) -> Result<()> {
        match &self.steward {
            Some(steward) => steward.close().await,
            None => Ok(()),
        }
    }

    /// Takes the lock, and from now on lends it only for maintenance. The last server may have left it to us.
    pub async fn keep_lock(&self, recovery: RecoveryState) -> Result<()> {
        if let Some(steward) = &self.steward {
            steward.insist();
            steward.inherit(recovery).await?;
        }
        self.acquire_lock().await
    }

    /// Whether a server with our rights could cut us off if we died, as it must before it writes.
    pub async fn can_blocklist(&self) -> Result<bool> {
        match self.steward.as_ref().map(|steward| steward.header()) {
            Some(header) if header.blocklists() => header.cluster().may_blocklist().await,
            _ => Ok(true),
        }
    }

    /// Whether we hold the lock, and keep it from other writers.
    pub fn keeps_lock(&self) -> bool {
        self.steward.as_ref().is_some_and(|steward| steward.keeps_lock())
    }

    /// Its data objects. A change to them bypasses the object map.
    pub fn objects(&self) -> Rc<dyn Objects> {
        self.objects.clone()
    }

    /// Where its bytes are in them.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The parents whose data may show through, nearest first.
    pub fn ancestors(&self) -> Vec<Rc<dyn Disk>> {
        let parent = |image: &Self| image.parent.borrow().as_ref().map(|parent| parent.image.clone());
        std::iter::successors(parent(self), |image| parent(image)).map(|image| image as Rc<dyn Disk>).collect()
    }

    /// Ends when another client may have changed the header since the last call.
    pub async fn refreshed(&self) {
        self.refreshed.notified().await;
    }

    fn map(&self) -> Option<Rc<ObjectMap>> {
        self.map.borrow().clone()
    }

    /// What the object map says, if there is one to believe.
    fn exists(&self, object: u64) -> Option<bool> {
        self.map.borrow().as_ref().filter(|_| self.has_lease())?.exists(object)
    }

    fn check_readable(&self) -> Result<()> {
        self.unreadable.borrow().clone().map_or(Ok(()), Err)
    }

    async fn read_through(&self, range: &Range<u64>, parent: Option<&Parent>) -> Result<Bytes> {
        let mut pieces = self.layout.pieces(range);
        if let (Some(Piece { object, object_offset, .. }), None) = (pieces.next(), pieces.next()) {
            return match self.read_object(object, object_offset..object_offset + (range.end - range.start)).await? {
                Some(data) => Ok(data),
                None => read_absent(range.clone(), parent).await,
            };
        }
        // Its state is large, and most reads do not need it.
        Box::pin(self.read_pieces(range, parent)).await
    }

    async fn read_object(&self, object: u64, part: Range<u64>) -> Result<Option<Bytes>> {
        if self.exists(object) == Some(false) {
            return Ok(None);
        }
        let running = self.operations.read.start();
        let result = self.objects.read(object, part).await;
        running.end(if let Ok(Some(data)) = &result { data.len() as u64 } else { 0 }, result)
    }

    async fn read_pieces(&self, range: &Range<u64>, parent: Option<&Parent>) -> Result<Bytes> {
        let reads = self
            .layout
            .objects(range)
            .map(async |(object, part)| Ok((object, (part.start, self.read_object(object, part).await?))));
        let parts: BTreeMap<u64, (u64, Option<Bytes>)> = finish_all(reads).await?.into_iter().collect();
        // Each run is the data of an object, or a range for which there is none.
        let mut runs: Vec<Result<Bytes, Range<u64>>> = Vec::new();
        for piece in self.layout.pieces(range) {
            match (&parts[&piece.object], runs.last_mut()) {
                ((start, Some(data)), _) => {
                    let data = data.slice((piece.object_offset - start) as usize..);
                    runs.push(Ok(data.slice(relative(&piece.range, piece.range.start))));
                }
                (_, Some(Err(absent))) => absent.end = piece.range.end,
                _ => runs.push(Err(piece.range)),
            }
        }
        drop(parts);
        let filled = runs.into_iter().map(async |run| match run {
            Ok(data) => Ok(data),
            Err(absent) => read_absent(absent, parent).await,
        });
        finish_all(filled).await.map(concat)
    }

    async fn change(&self, object: u64, change: Change) -> Result<()> {
        self.wait_for_lease().await?;
        match change {
            _ if self.parent_behind(object).is_some() => self.change_over_parent(object, change).await,
            // Not over a parent, where the first part alone would hide the rest of the parent's data.
            Change::Write(extents) if self.objects.prefers_parts() && bulk::is_bulk(&extents) => {
                let parts = bulk::cut(extents).map(|part| self.apply(object, Change::Write(part), IfAbsent::Create));
                finish_all(parts).await.map(drop)
            }
            Change::Write(_) | Change::Provision(_) => self.apply(object, change, IfAbsent::Create).await.map(drop),
            _ if self.exists(object) == Some(false) => Ok(()),
            _ => self.apply(object, change, IfAbsent::Skip).await.map(drop),
        }
    }

    /// The map is updated first, so that it never hides a change, whenever we die.
    async fn apply(&self, object: u64, change: Change, if_absent: IfAbsent) -> Result<bool> {
        let Some(map) = self.map() else { return self.commit(object, change, if_absent).await };
        let removes = matches!(change, Change::Remove);
        map.set(object, if removes { ObjectState::Pending } else { ObjectState::Written }).await?;
        self.wait_for_lease().await?;
        let applied = self.commit(object, change, if_absent).await?;
        if removes {
            map.set(object, ObjectState::Absent).await?;
        }
        Ok(applied)
    }

    async fn clear_object(&self, object: u64, part: Range<u64>, how: Clear) -> Result<()> {
        // An image that is mostly empty would otherwise keep the event loop to itself.
        tokio::task::coop::consume_budget().await;
        let change = match how {
            Clear::Provision => Change::Provision(part),
            _ if part.end < self.layout.bytes_below(object, self.size.get()) => Change::Zero(part),
            _ if part.start > 0 => Change::Truncate(part.start),
            _ => Change::Remove,
        };
        self.change(object, change).await
    }

    async fn clear_objects(&self, parts: impl Iterator<Item = (u64, Range<u64>)>, how: Clear) -> Result<()> {
        for_each_bounded(parts, CLEARS_IN_FLIGHT_MAX, async |(object, part)| self.clear_object(object, part, how).await)
            .await
    }

    async fn settle(&self, durability: Durability) -> Result<()> {
        match durability {
            Durability::Now => self.objects.sync().await,
            Durability::OnFlush => Ok(()),
        }
    }

    async fn allocation_through(&self, range: &Range<u64>, parent: Option<&Parent>) -> Result<Vec<Run>> {
        let units = if parent.is_none() && self.exists(0).is_some() { MAPPED_UNITS_MAX } else { PROBED_UNITS_MAX };
        let described = self.layout.pieces(range).take(units).map(async |piece| {
            let exists = match self.exists(piece.object) {
                Some(exists) => exists,
                None => self.objects.exists(piece.object).await?,
            };
            let hole = match parent {
                Some(parent) if !exists => !parent.has_data(&piece.range).await?,
                _ => !exists,
            };
            Ok(Run { length: piece.range.end - piece.range.start, hole })
        });
        let mut runs = Vec::new();
        finish_all(described).await?.into_iter().for_each(|run| run.append_to(&mut runs));
        Ok(runs)
    }

    /// Runs a query again if the parent was detached meanwhile: it may have been deleted, and then reads as zeros.
    async fn with_parent<T>(&self, query: impl AsyncFn(Option<&Parent>) -> Result<T>) -> Result<T> {
        loop {
            self.check_readable()?;
            let parent = self.parent.borrow().clone();
            let result = query(parent.as_deref()).await;
            if parent.as_ref().map(Rc::as_ptr) == self.parent.borrow().as_ref().map(Rc::as_ptr) {
                return result;
            }
        }
    }
}

/// What a range reads as where it has no object.
async fn read_absent(range: Range<u64>, parent: Option<&Parent>) -> Result<Bytes> {
    match parent {
        Some(parent) => parent.read(range).await,
        None => Ok(vec![0; (range.end - range.start) as usize].into()),
    }
}

#[async_trait(?Send)]
impl Disk for Image {
    fn geometry(&self) -> Geometry {
        Geometry { size: self.size.get(), read_only: self.read_only, batch_bytes: self.layout.object_bytes() }
    }

    fn has_lease(&self) -> bool {
        self.steward.as_ref().is_none_or(|steward| steward.lease().is_valid())
    }

    async fn wait_for_lease(&self) -> Result<()> {
        match &self.steward {
            _ if self.read_only => bail!(ReadOnly, "the image is open read-only"),
            Some(steward) => steward.lease().wait().await,
            None => Ok(()),
        }
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.with_parent(async |parent| self.read_through(&range, parent).await).await
    }

    async fn write(&self, extents: Vec<Extent>, durability: Durability) -> Result<()> {
        let mut by_object = BTreeMap::<u64, Vec<Extent>>::new();
        for extent in extents {
            // A write that a shrink has overtaken must not bring back objects past the end.
            let range = extent.offset..extent.range().end.min(self.size.get());
            for piece in self.layout.pieces(&range).filter(|_| !range.is_empty()) {
                let data = extent.data.slice(relative(&piece.range, extent.offset));
                by_object.entry(piece.object).or_default().push(Extent { offset: piece.object_offset, data });
            }
        }
        finish_all(by_object.into_iter().map(|(object, extents)| self.change(object, Change::Write(extents)))).await?;
        self.settle(durability).await
    }

    /// A discard is exact, like a zero: all of the range reads as zeros afterwards.
    async fn clear(&self, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
        self.clear_objects(self.layout.objects(&range), how).await?;
        self.settle(durability).await
    }

    async fn flush(&self) -> Result<()> {
        self.objects.sync().await
    }

    /// librados cannot tell the holes inside an object, so one that exists counts as data.
    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.with_parent(async |parent| self.allocation_through(&range, parent).await).await
    }

    async fn acquire_lock(&self) -> Result<()> {
        match &self.steward {
            Some(steward) if !self.read_only => steward.acquire_lock().await,
            _ => self.wait_for_lease().await,
        }
    }
}
