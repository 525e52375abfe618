//! What `rbd-mirror` reads of an image: its entry in the pool's list, and the state that goes with a mirror snapshot.

use std::ffi::{CStr, CString};
use std::time::Duration;

use bytes::{Buf, Bytes};

use super::codec::{Decode, Encoder, object_name};
use super::{Features, HEAD, Header, SnapshotKind};
use crate::rados::{ReadPolicy, WriteOp};
use crate::support::error::{Context, Kind, Result};

const MIRRORING: &CStr = c"rbd_mirroring";
/// The pool's mode in which every journaled image is mirrored.
const MODE_POOL: u32 = 2;
const IMAGE_UPDATED: u32 = 1;
const ANSWER_TIME_MAX: Duration = Duration::from_secs(5);
/// An image's state is cut into objects of this size.
const STATE_OBJECT_BYTES: usize = 4 << 20;
/// Their count, with which the first begins.
const STATE_HEADER_BYTES: usize = 10;

/// How far an image's mirroring has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MirrorState {
    /// Its records are being removed.
    Disabling = 0,
    /// It is mirrored.
    Enabled = 1,
    /// It has no entry.
    Disabled = 2,
}

/// An image's entry in the pool's list.
pub struct MirrorRecord {
    /// The same in every cluster.
    global_id: Bytes,
    /// Whether it is mirrored by its journal, or else by snapshots.
    pub by_journal: bool,
}

impl MirrorRecord {
    /// For an image that is to be mirrored by its journal.
    pub fn generate() -> Self {
        Self { global_id: uuid::Uuid::new_v4().to_string().into(), by_journal: true }
    }
}

impl Header {
    /// Whether every journaled image of its pool is mirrored.
    pub async fn is_pool_mirrored(&self) -> Result<bool> {
        let mode = self.pool.call(MIRRORING, [Encoder::new().rbd(c"mirror_mode_get")]).await.unless(Kind::NotFound)?;
        Ok(mode.map(|[mut mode]| mode.try_get_u32_le()).transpose()? == Some(MODE_POOL))
    }

    /// Its entry, if it has one.
    pub async fn mirror_record(&self) -> Result<Option<MirrorRecord>> {
        let output = self.pool.call(MIRRORING, [Encoder::new().bytes(&self.id).rbd(c"mirror_image_get")]).await;
        let Some([mut output]) = output.unless(Kind::NotFound)? else { return Ok(None) };
        let mut entry = output.take_versioned()?;
        let (global_id, _state) = (entry.take_bytes()?, entry.try_get_u8()?);
        Ok(Some(MirrorRecord { global_id, by_journal: entry.first().is_none_or(|mode| *mode == 0) }))
    }

    /// Changes the entry, and tells the `rbd-mirror` daemons.
    pub async fn set_mirror_state(&self, record: &MirrorRecord, state: MirrorState) -> Result<()> {
        let entry =
            Encoder::new().bytes(&record.global_id).u8(state as u8).u8((!record.by_journal).into()).versioned(2);
        let call = match state {
            MirrorState::Disabled => Encoder::new().bytes(&self.id).rbd(c"mirror_image_remove"),
            _ => Encoder::new().bytes(&self.id).raw(&entry.0).rbd(c"mirror_image_set"),
        };
        self.change_object(MIRRORING, &[WriteOp::Call(call)]).await.unless(Kind::NotFound)?;
        let message = Encoder::new().u32(IMAGE_UPDATED).u32(state as u32).bytes(&self.id).bytes(&record.global_id);
        self.pool.notify(MIRRORING, &message.versioned(1).0, ANSWER_TIME_MAX).await.map(drop)
    }

    fn state_object(&self, snapshot: u64, index: usize) -> Result<CString> {
        object_name(format!("rbd_mirror_snapshot.{}.{snapshot}.{index}", self.id))
    }

    /// The name, features, snapshots and metadata that the other cluster's copy is to get.
    async fn image_state(&self) -> Result<Vec<u8>> {
        let features = self.mutable_metadata(HEAD).await?.features.without(Features::IMPLICIT);
        let mut snapshots = self.snapshots().await?;
        snapshots.retain(|snapshot| snapshot.name.kind() == SnapshotKind::User);
        snapshots.reverse();
        let mut metadata = self.all_metadata().await?;
        metadata.retain(|(name, _)| !name.starts_with(b".rbd"));
        let state = Encoder::new().bytes(self.name().await?).u64(features.0).u64(self.snapshot_limit().await?);
        let state = state.list(&snapshots, |out, snapshot| {
            let entry = snapshot.name.encode_namespace(Encoder::new()).bytes(&snapshot.name.name);
            out.u64(snapshot.id).raw(&entry.u8(snapshot.protection as u8).versioned(1).0)
        });
        Ok(state.list(&metadata, |out, (name, value)| out.bytes(name).bytes(value)).versioned(1).0)
    }

    /// Stores the image's state beside a new mirror snapshot, and lets `rbd-mirror` have both.
    pub async fn complete_mirror_snapshot(&self, snapshot: u64) -> Result<()> {
        let state = self.image_state().await?;
        let count = (STATE_HEADER_BYTES + state.len()).div_ceil(STATE_OBJECT_BYTES);
        let all = Encoder::new().u32(count as u32).versioned(1).raw(&state).0;
        for (index, part) in all.chunks(STATE_OBJECT_BYTES).enumerate().rev() {
            let ops = [WriteOp::Write(0, part), WriteOp::Truncate(part.len() as u64)];
            self.change_object(&self.state_object(snapshot, index)?, &ops).await?;
        }
        self.change(Encoder::new().u64(snapshot).u8(1).u64(0).rbd(c"mirror_image_snapshot_set_copy_progress")).await
    }

    /// Removes that state, if the snapshot has any.
    pub async fn remove_mirror_state(&self, snapshot: u64) -> Result<()> {
        let first = self.state_object(snapshot, 0)?;
        let start = self.pool.read(&first, 0..STATE_HEADER_BYTES as u64, ReadPolicy::Primary).await;
        let Some(mut start) = start.unless(Kind::NotFound)? else { return Ok(()) };
        for index in (0..start.take_versioned()?.try_get_u32_le()? as usize).rev() {
            self.change_object(&self.state_object(snapshot, index)?, &[WriteOp::Remove])
                .await
                .unless(Kind::NotFound)?;
        }
        Ok(())
    }
}
