//! `rbd object-map rebuild`.

use super::JobContext;
use super::context::OBJECTS_AT_ONCE;
use crate::rbd::format::{Features, HEAD, MapObject, ObjectState};
use crate::rbd::io::ObjectMap;
use crate::support::error::{Result, bail};

impl JobContext {
    pub(super) async fn rebuild_map(&self) -> Result<()> {
        if !self.metadata().features.has(Features::OBJECT_MAP) {
            bail!(Invalid, "the image has no object map");
        }
        self.correct_map().await?;
        self.with_header(self.validate_map()).await
    }

    /// Makes the map agree with each object in turn. Writes keep it so from then on.
    pub(super) async fn correct_map(&self) -> Result<()> {
        let blocked = self.block().await?;
        if self.image.map().is_none() {
            // Nobody must believe the empty one.
            self.header().invalidate_map(HEAD, self.metadata().features).await?;
            self.unblock_after(blocked, self.until_answered(async || self.reset_map(HEAD, self.metadata().size).await))
                .await?;
        } else {
            drop(blocked);
        }
        let correct = async |object: u64| {
            let Some(map) = self.image.map() else { bail!(Invalid, "the object map has been damaged meanwhile") };
            let state = self.actual_state(&map, object).await?;
            if map.state(object) != Some(state) {
                if state == ObjectState::Absent {
                    map.set(object, ObjectState::Pending).await?;
                }
                map.set(object, state).await?;
            }
            Ok(())
        };
        self.for_each_object(self.image.layout.object_count(self.metadata().size), OBJECTS_AT_ONCE, correct).await
    }

    pub(super) async fn validate_map(&self) -> Result<()> {
        let validate = self.until_answered(async || self.header().validate_map(HEAD).await);
        self.unblock_after(self.block().await?, validate).await
    }

    /// Replaces a map, or what is left of one, by an empty one for an image of `size` bytes.
    pub(super) async fn reset_map(&self, snapshot: u64, size: u64) -> Result<()> {
        let map = MapObject::new(self.header(), snapshot)?;
        map.remove().await?;
        map.resize(self.image.layout.object_count(size)).await
    }

    /// What the map should say of an object that we hold.
    pub(super) async fn actual_state(&self, map: &ObjectMap, object: u64) -> Result<ObjectState> {
        let data = &self.session.data;
        let Some(now) = data.stat(object, HEAD).await? else { return Ok(ObjectState::Absent) };
        // librados's C interface cannot list an object's snapshots, but it tells their versions.
        Ok(match map.diff_base() {
            Some(snapshot) if data.stat(object, snapshot).await? == Some(now) => ObjectState::Unchanged,
            _ => ObjectState::Written,
        })
    }
}
