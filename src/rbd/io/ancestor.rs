//! An image that is open as a clone's parent. It has no watch, so nobody tells it when it is flattened.
//!
//! It skips the objects that its snapshot's map calls absent, or that it has found missing before. If it is a clone
//! itself, such objects may have appeared since. But they hold only what its own parent has, so reading that is right
//! for as long as the parent's snapshot exists. Once that is removed, its objects are missing or fail. So an answer
//! that rests on a missing object counts only if the parent's snapshot is still there afterwards.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::object_set::ObjectSet;
use super::{Image, ObjectMap, Parent};
use crate::rbd::format::{DataObjects, Features, Header, MutableMetadata};
use crate::support::error::{Context, Kind, Result};

/// More are merely looked for again.
const UNCONFIRMED_MAX: usize = 256;

/// Where such an image came from, and what it has found missing.
pub struct Ancestor {
    header: Header,
    snapshot: u64,
    data: Rc<DataObjects>,
    /// How often it has found something missing. Each time, its snapshot may have been removed.
    missing_count: Cell<u64>,
    /// Those objects, until its child has seen that the snapshot is still there.
    unconfirmed: RefCell<Vec<u64>>,
    /// The same afterwards. It is dropped for good with the parent that stood in for them.
    absent: RefCell<Option<ObjectSet>>,
}

impl Ancestor {
    pub(super) fn new(header: &Header, snapshot: u64, data: &Rc<DataObjects>) -> Self {
        let (header, data, (missing_count, unconfirmed)) = (header.clone(), data.clone(), Default::default());
        Self { header, snapshot, data, missing_count, unconfirmed, absent: Some(ObjectSet::default()).into() }
    }

    /// Its snapshot's map. While a migration copies objects in, the map cannot tell what is to be read.
    pub(super) async fn load_map(&self, image: &Image, metadata: &MutableMetadata) -> Result<Option<Rc<ObjectMap>>> {
        if !metadata.features.has(Features::OBJECT_MAP) || metadata.migration_plan().is_some() {
            return Ok(None);
        }
        ObjectMap::load(&self.header, self.snapshot, metadata, image.layout).await
    }

    /// Whether its snapshot is still there. If so, the objects that were missing until now are absent from it.
    async fn confirm(&self) -> Result<bool> {
        let missing = self.unconfirmed.take();
        let is_kept = self.header.snapshot(self.snapshot).await.unless(Kind::NotFound)?.is_some_and(|it| it.is_kept());
        if let Some(absent) = self.absent.borrow_mut().as_mut().filter(|_| is_kept) {
            missing.into_iter().for_each(|object| absent.insert(object));
        }
        Ok(is_kept)
    }
}

impl Parent {
    /// It changes when the parent finds something missing.
    pub(super) fn missing_count(&self) -> u64 {
        self.image.as_ancestor.as_ref().map_or(0, |ancestor| ancestor.missing_count.get())
    }
}

impl Image {
    /// Whether an object need not be looked for.
    pub(super) fn is_known_absent(&self, object: u64) -> bool {
        let has_missed = |ancestor: &Ancestor| ancestor.absent.borrow().as_ref().is_some_and(|it| it.contains(object));
        self.exists(object) == Some(false) || self.as_ancestor.as_ref().is_some_and(has_missed)
    }

    /// Notes that an object was looked for in vain.
    pub(super) fn note_missing(&self, object: u64) {
        let Some(ancestor) = &self.as_ancestor else { return };
        ancestor.missing_count.update(|count| count + 1);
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
        own.missing_count.update(|count| count + 1);
        Ok(false)
    }
}
