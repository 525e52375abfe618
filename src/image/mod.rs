//! An image as a [`Disk`]: striping and the object map here, and in `steward` everything that involves other clients.

mod catalog;
mod layout;
mod object_map;
mod open;
mod steward;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};

pub use catalog::{Info, create, info, list, remove};
pub use layout::Layout;
pub use open::{Opened, open};

use self::object_map::ObjectMap;
use crate::disk::{Clear, Disk, Durability, Extent, Geometry, Run, concat, finish_all, relative};
use crate::error::{Error, Result, bail};
use crate::store::rbd::ObjectState;
use crate::store::{Change, Objects};

/// How many objects one request clears at a time.
const CLEARS_IN_FLIGHT_MAX: usize = 64;
/// How many stripe units one answer about allocation covers, with an object map and without.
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
    /// Why the objects cannot be believed for now.
    unreadable: RefCell<Option<Error>>,
    /// The directory store has no other clients, and so no steward.
    steward: Option<steward::Handle>,
}

impl Image {
    fn new(
        objects: Rc<dyn Objects>,
        layout: Layout,
        size: u64,
        read_only: bool,
        steward: Option<steward::Handle>,
    ) -> Rc<Self> {
        let (map, unreadable) = Default::default();
        Rc::new(Self { objects, layout, read_only, size: size.into(), map, unreadable, steward })
    }

    /// Gives up the lock and the watch. Nothing may be dirty or in flight.
    pub async fn close(&self) -> Result<()> {
        match &self.steward {
            Some(steward) => steward.close().await,
            None => Ok(()),
        }
    }

    fn map(&self) -> Option<Rc<ObjectMap>> {
        self.map.borrow().clone()
    }

    /// What the object map says, if there is one to believe.
    fn exists(&self, object: u64) -> Option<bool> {
        self.map.borrow().as_ref()?.exists(object)
    }

    fn check_readable(&self) -> Result<()> {
        self.unreadable.borrow().clone().map_or(Ok(()), Err)
    }

    async fn read_object(&self, object: u64, part: Range<u64>) -> Result<Bytes> {
        let length = (part.end - part.start) as usize;
        let stored = if self.exists(object) == Some(false) { None } else { self.objects.read(object, part).await? };
        Ok(stored.unwrap_or_else(|| vec![0; length].into()))
    }

    /// The map is updated first, so that it never denies an object that exists, whenever we die.
    async fn change(&self, object: u64, change: Change) -> Result<()> {
        if self.read_only {
            bail!(ReadOnly, "the image is open read-only");
        }
        let Some(map) = self.map() else { return self.objects.change(object, change).await };
        let removes = matches!(change, Change::Remove);
        map.set(object, if removes { ObjectState::Removing } else { ObjectState::Written }).await?;
        self.objects.change(object, change).await?;
        if removes { map.set(object, ObjectState::Absent).await } else { Ok(()) }
    }

    async fn clear_object(&self, object: u64, part: Range<u64>, how: Clear) -> Result<()> {
        // An image that is mostly empty would otherwise keep the event loop to itself.
        tokio::task::coop::consume_budget().await;
        let reaches_end = part.end >= self.layout.bytes_below(object, self.size.get());
        let change = match how {
            Clear::Provision => Change::Provision(part),
            _ if self.exists(object) == Some(false) => return Ok(()),
            _ if !reaches_end => Change::Zero(part),
            _ if part.start > 0 => Change::Truncate(part.start),
            _ => Change::Remove,
        };
        self.change(object, change).await
    }

    async fn settle(&self, durability: Durability) -> Result<()> {
        match durability {
            Durability::Now => self.objects.sync().await,
            Durability::OnFlush => Ok(()),
        }
    }
}

#[async_trait(?Send)]
impl Disk for Image {
    fn geometry(&self) -> Geometry {
        Geometry { size: self.size.get(), read_only: self.read_only, batch_bytes: self.layout.object_bytes() }
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.check_readable()?;
        let reads = self
            .layout
            .objects(&range)
            .map(async |(object, part)| Ok((object, (part.start, self.read_object(object, part).await?))));
        let parts: BTreeMap<u64, (u64, Bytes)> = finish_all(reads).await?.into_iter().collect();
        let pieces = self.layout.pieces(&range).map(|piece| {
            let (start, data) = &parts[&piece.object];
            data.slice((piece.object_offset - start) as usize..).slice(relative(&piece.range, piece.range.start))
        });
        Ok(concat(pieces.collect()))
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
        let failure = RefCell::new(None);
        let objects = stream::iter(self.layout.objects(&range).take_while(|_| failure.borrow().is_none()));
        let clears = objects.for_each_concurrent(CLEARS_IN_FLIGHT_MAX, async |(object, part)| {
            if let Err(error) = self.clear_object(object, part, how).await {
                failure.replace(Some(error));
            }
        });
        clears.await;
        failure.take().map_or(Ok(()), Err)?;
        self.settle(durability).await
    }

    async fn flush(&self) -> Result<()> {
        self.objects.sync().await
    }

    /// librados cannot tell the holes inside an object, so one that exists counts as data.
    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        self.check_readable()?;
        let units = if self.exists(0).is_some() { MAPPED_UNITS_MAX } else { PROBED_UNITS_MAX };
        let described = self.layout.pieces(&range).take(units).map(async |piece| {
            let exists = match self.exists(piece.object) {
                Some(exists) => exists,
                None => self.objects.exists(piece.object).await?,
            };
            Ok(Run { length: piece.range.end - piece.range.start, hole: !exists })
        });
        let mut runs = Vec::new();
        finish_all(described).await?.into_iter().for_each(|run| run.append_to(&mut runs));
        Ok(runs)
    }

    async fn claim(&self) -> Result<()> {
        match &self.steward {
            _ if self.read_only => bail!(ReadOnly, "the image is open read-only"),
            Some(steward) => steward.claim().await,
            None => Ok(()),
        }
    }
}
