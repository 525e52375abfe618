//! An image that is open as a clone's parent. It has no watch, so nobody tells it when it is flattened.
//!
//! It skips the objects that its snapshot's map calls absent, or that it has found missing before. If it is a clone
//! itself, such objects may have appeared since. But they hold only what its own parent has, so reading that is right
//! for as long as the parent's snapshot exists.
//!
//! Once that is removed, a read of it fails, finds no object, or gives what has been written to the head since. So an
//! answer that rests on a failure, a missing object or a recent one counts only if the snapshot is still there
//! afterwards. An object is recent if it is newer than the snapshot, and than an hour before the last such check.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::object_set::ObjectSet;
use super::{Image, ObjectMap, Parent};
use crate::rbd::format::{DataObjects, Features, Header, MutableMetadata, SnapshotRecord};
use crate::support::error::{Context, Kind, Result};

/// More are merely looked for again.
const UNCONFIRMED_MAX: usize = 256;
/// How far a writer's clock may be behind ours.
const CLOCK_SKEW_SECONDS_MAX: i64 = 3600;

/// Where such an image came from, and what it has found missing.
pub struct Ancestor {
    header: Header,
    snapshot: u64,
    data: Rc<DataObjects>,
    /// How many of its answers would be wrong if its snapshot had been removed.
    unconfirmed_count: Cell<u64>,
    /// The objects that it has found missing, until its child has seen that the snapshot is still there.
    unconfirmed: RefCell<Vec<u64>>,
    /// The same afterwards. It is dropped for good with the parent that stood in for them.
    absent: RefCell<Option<ObjectSet>>,
}

impl Ancestor {
    pub(super) fn new(header: &Header, snapshot: u64, data: &Rc<DataObjects>) -> Self {
        let (header, data, (unconfirmed_count, unconfirmed)) = (header.clone(), data.clone(), Default::default());
        Self { header, snapshot, data, unconfirmed_count, unconfirmed, absent: Some(ObjectSet::default()).into() }
    }

    /// Its snapshot's map. While a migration copies objects in, the map cannot tell what is to be read.
    pub(super) async fn load_map(&self, image: &Image, metadata: &MutableMetadata) -> Result<Option<Rc<ObjectMap>>> {
        if !metadata.features.has(Features::OBJECT_MAP) || metadata.migration_plan().is_some() {
            return Ok(None);
        }
        ObjectMap::load(&self.header, self.snapshot, metadata, image.layout).await
    }

    /// Whether its snapshot is still there. If so, the objects that were missing until now are absent from it.
    pub(super) async fn confirm(&self) -> Result<bool> {
        let (missing, began) = (self.unconfirmed.take(), self.header.cluster().unix_seconds());
        let record = self.header.snapshot(self.snapshot).await.unless(Kind::NotFound)?;
        self.data.check_pools().await?;
        let Some(record) = record.filter(SnapshotRecord::is_kept) else {
            // It may have been opened only now.
            self.data.expect_unchanged_since(0);
            return Ok(false);
        };
        self.data.expect_unchanged_since(record.created.max(began - CLOCK_SKEW_SECONDS_MAX));
        if let Some(absent) = self.absent.borrow_mut().as_mut() {
            missing.into_iter().for_each(|object| absent.insert(object));
        }
        Ok(true)
    }
}

impl Parent {
    /// It changes whenever an answer of the parent's must be confirmed.
    pub(super) fn unconfirmed_count(&self) -> u64 {
        self.image
            .as_ancestor
            .as_ref()
            .map_or(0, |ancestor| ancestor.unconfirmed_count.get() + ancestor.data.late_reads())
    }
}

impl Image {
    /// Whether an object need not be looked for.
    pub(super) fn is_known_absent(&self, object: u64) -> bool {
        let has_missed = |ancestor: &Ancestor| ancestor.absent.borrow().as_ref().is_some_and(|it| it.contains(object));
        self.exists(object) == Some(false) || self.as_ancestor.as_ref().is_some_and(has_missed)
    }

    /// Notes an answer that would be wrong if its snapshot had been removed, such as where an object ends.
    pub(super) fn note_unconfirmed(&self) {
        self.as_ancestor.iter().for_each(|ancestor| ancestor.unconfirmed_count.update(|count| count + 1));
    }

    /// Notes that an object was looked for in vain.
    pub(super) fn note_missing(&self, object: u64) {
        let Some(ancestor) = &self.as_ancestor else { return };
        self.note_unconfirmed();
        // What a migration has yet to copy comes from a source, which goes in its own way.
        if self.migration.borrow().is_none() && ancestor.unconfirmed.borrow().len() < UNCONFIRMED_MAX {
            ancestor.unconfirmed.borrow_mut().push(object);
        }
    }

    /// Whether `parent` has been there until now. If not, this image has another parent or none afterwards.
    pub(super) async fn confirm_parent(&self, parent: &Parent) -> Result<bool> {
        let (Some(own), Some(theirs)) = (&self.as_ancestor, &parent.image.as_ancestor) else { return Ok(true) };
        let is_kept = theirs.confirm().await;
        if let Ok(true) = is_kept {
            return Ok(true);
        }
        match own.header.mutable_metadata(own.snapshot).await.unless(Kind::NotFound)? {
            Some(mut metadata) => {
                if parent.is_named_in(&metadata) {
                    is_kept?;
                    // A flatten lets the parent go before it changes the header.
                    metadata.parent = None;
                }
                let map = own.load_map(self, &metadata).await?;
                self.follow_ancestors(&own.header, &own.data, own.snapshot, &metadata).await?;
                self.map.replace(map);
            }
            None => drop((self.parent.take(), self.map.take())),
        }
        own.absent.take();
        // Its own snapshot may be going too, so its child must check.
        own.unconfirmed_count.update(|count| count + 1);
        Ok(false)
    }
}
