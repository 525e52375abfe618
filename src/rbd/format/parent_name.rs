//! The names of a clone's parent. The clone's header has only its ids.

use std::fmt;

use bytes::Buf;
use serde::Serialize;

use super::catalog::DIRECTORY;
use super::codec::{Decode, Encoder};
use super::{Header, ParentSpec};
use crate::support::error::{Context, Kind, Result};

/// The fields are named as in `rbd info --format json`.
#[derive(Serialize)]
pub struct ParentInfo {
    /// The pool's name.
    pub pool: String,
    /// Empty for the default one.
    pub pool_namespace: String,
    /// The image's name.
    pub image: String,
    /// The image's id.
    pub id: String,
    /// The snapshot's name.
    pub snapshot: String,
    /// Whether the image is in the trash.
    pub trash: bool,
    /// The parent shows through below this offset.
    pub overlap: u64,
}

impl fmt::Display for ParentInfo {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pool, pool_namespace, image, snapshot, .. } = self;
        write!(out, "{pool}/{pool_namespace}{}{image}@{snapshot}", if pool_namespace.is_empty() { "" } else { "/" })
    }
}

impl Header {
    /// Looks up the names of this clone's parent.
    pub async fn describe_parent(&self, spec: &ParentSpec, overlap: u64) -> Result<ParentInfo> {
        let parent = self.parent(spec)?;
        let by_id = |method| [Encoder::new().bytes(&spec.id).rbd(method)];
        let listed = parent.pool.call(DIRECTORY, by_id(c"dir_get_name")).await.unless(Kind::NotFound)?;
        let (image, trash) = match listed {
            Some([mut name]) => (name.take_string()?, false),
            None => {
                let [mut output] = parent.pool.call(c"rbd_trash", by_id(c"trash_get")).await?;
                let mut entry = output.take_versioned()?;
                let _who_moved_it = entry.try_get_u8()?;
                (entry.take_string()?, true)
            }
        };
        Ok(ParentInfo {
            pool: self.cluster().pool_name(spec.pool).await?,
            pool_namespace: spec.namespace.clone(),
            image,
            id: spec.id.clone(),
            snapshot: String::from_utf8_lossy(&parent.snapshot(spec.snapshot).await?.name.name).into(),
            trash,
            overlap,
        })
    }
}
