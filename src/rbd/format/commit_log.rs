//! What the cluster records of a local commit log. Stock Ceph ignores both things.

use std::path::PathBuf;

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Header;
use super::codec::Encoder;
use crate::support::error::{Context, Kind, Result};

/// librbd does not copy a key that begins with `.rbd` to a clone or a mirror.
const MARKER_KEY: &str = ".rbd_nbd_commit_log";
const POSITION_MAGIC: &[u8] = b"NBDCMLOG";

/// A record's place in a log. It follows librbd's own fields in a journal's tag.
#[derive(Clone, Copy)]
pub struct LogPosition {
    /// The log's id.
    pub log: Uuid,
    /// The record's position.
    pub position: u64,
}

impl LogPosition {
    pub(super) fn encode(self, out: Encoder) -> Encoder {
        out.raw(POSITION_MAGIC).raw(self.log.as_bytes()).u64(self.position)
    }

    pub(super) fn decode(data: Bytes) -> Option<Self> {
        let mut fields = data.strip_prefix(POSITION_MAGIC)?;
        Some(Self { log: Uuid::from_u128(fields.try_get_u128().ok()?), position: fields.try_get_u64_le().ok()? })
    }
}

/// The image's metadata while a log may have commits that its journal lacks.
#[derive(Serialize, Deserialize)]
pub struct LogMarker {
    /// Where the log was made.
    pub host: String,
    /// Its path there.
    pub path: PathBuf,
    /// The id in its header.
    pub log: Uuid,
    /// The image in its header. A copy of the image may have got this metadata too.
    pub image: Uuid,
}

impl Header {
    /// The marker, if there is one.
    pub async fn log_marker(&self) -> Result<Option<LogMarker>> {
        let text = self.metadata(MARKER_KEY).await?;
        let marker = text.map(|text| serde_json::from_str(&text)).transpose();
        marker.context(|| format!("cannot read the image's metadata {MARKER_KEY}; `rbd image-meta remove` drops it"))
    }

    /// Sets it.
    pub async fn set_log_marker(&self, marker: &LogMarker) -> Result<()> {
        self.set_metadata(MARKER_KEY, &serde_json::to_string(marker)?).await
    }

    /// Removes it, if there is one.
    pub async fn remove_log_marker(&self) -> Result<()> {
        self.update_metadata(MARKER_KEY.as_bytes(), None).await.unless(Kind::NotFound).map(drop)
    }
}
