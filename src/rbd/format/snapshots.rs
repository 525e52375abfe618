//! An image's snapshots, as its header records them.

use std::fmt;
use std::rc::Rc;

use bytes::{Buf, Bytes};

use super::codec::{Decode, Encoder};
use super::{HEAD, Header};
use crate::rados::{IoCtx, View};
use crate::support::error::{Context, Kind, Result};

const SNAPSHOTS_PER_OPERATION: usize = 256;

/// Whose snapshot it is. Each kind has its own names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnapshotKind {
    /// One that `rbd snap ls` shows.
    User,
    /// One that was removed, and stays for its clones.
    Trash,
    /// One for `rbd-mirror`.
    Mirror,
    /// A group's, or one of a later release.
    Other(u32),
}

/// What a snapshot is called.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotName {
    /// The name itself.
    pub name: Bytes,
    /// Its kind and that kind's fields, still encoded, so that those of a later release are kept.
    namespace: Bytes,
}

impl SnapshotName {
    /// The name of a user's snapshot.
    pub fn of_user(name: Bytes) -> Self {
        Self { name, namespace: Encoder::new().u32(0).0.into() }
    }

    pub(super) fn in_namespace(name: Bytes, namespace: Bytes) -> Self {
        Self { name, namespace }
    }

    pub(super) fn decode(data: &mut Bytes) -> Result<Self> {
        Ok(Self { name: data.take_bytes()?, namespace: data.take_versioned()? })
    }

    pub(super) fn encode(&self, out: Encoder) -> Encoder {
        self.encode_namespace(out.bytes(&self.name))
    }

    pub(super) fn encode_namespace(&self, out: Encoder) -> Encoder {
        out.raw(&Encoder(self.namespace.to_vec()).versioned(1).0)
    }

    /// Its kind.
    pub fn kind(&self) -> SnapshotKind {
        match (&self.namespace[..]).try_get_u32_le().unwrap_or(u32::MAX) {
            0 => SnapshotKind::User,
            2 => SnapshotKind::Trash,
            3 => SnapshotKind::Mirror,
            other => SnapshotKind::Other(other),
        }
    }

    /// Whether `rbd-mirror` will copy it to another cluster.
    pub fn is_primary_mirror(&self) -> bool {
        self.kind() == SnapshotKind::Mirror && matches!(self.namespace.get(4), Some(0 | 1))
    }

    /// Whether both name the same snapshot. The other fields of a namespace change during a snapshot's life.
    pub fn is_same(&self, other: &Self) -> bool {
        self.kind() == other.kind() && self.name == other.name
    }
}

impl fmt::Display for SnapshotName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?}", String::from_utf8_lossy(&self.name))
    }
}

/// Whether clones of the first format may be made from a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// No, and it may be removed.
    Unprotected = 0,
    /// No, and somebody is looking for those that it has.
    Unprotecting = 1,
    /// Yes.
    Protected = 2,
}

/// One snapshot.
#[derive(Clone, Debug)]
pub struct SnapshotRecord {
    /// Its id.
    pub id: u64,
    /// Its name.
    pub name: SnapshotName,
    /// The image's size then.
    pub size: u64,
    /// When it was taken, in seconds since 1970 by an OSD's clock. Old releases have left that 0.
    pub created: i64,
    /// How many clones of the second format it has.
    pub children: u32,
    /// Its protection.
    pub protection: Protection,
    /// Whether the image's parent shows through in it.
    pub has_parent: bool,
}

impl SnapshotRecord {
    /// Whether nobody has begun to remove it. That starts by moving it to the trash, and waits for its last clone.
    pub fn is_kept(&self) -> bool {
        self.name.kind() != SnapshotKind::Trash || self.children > 0
    }

    /// Decodes the outputs of the methods that `Header::snapshots_by_id` calls.
    pub fn decode([mut info, mut protection, mut overlap]: [Bytes; 3]) -> Result<Self> {
        let mut info = info.take_versioned()?;
        let (id, namespace, name) = (info.try_get_u64_le()?, info.take_versioned()?, info.take_bytes()?);
        let (size, created, _nanoseconds) =
            (info.try_get_u64_le()?, info.try_get_u32_le()?.into(), info.try_get_u32_le()?);
        let children = info.try_get_u32_le()?;
        let protection = match protection.try_get_u8()? {
            0 => Protection::Unprotected,
            1 => Protection::Unprotecting,
            _ => Protection::Protected,
        };
        let (name, has_parent) = (SnapshotName { name, namespace }, overlap.try_get_u8()? != 0);
        Ok(Self { id, name, size, created, children, protection, has_parent })
    }
}

impl Header {
    async fn snapshots_by_id(&self, ids: &[u64]) -> Result<Vec<SnapshotRecord>> {
        let mut records = Vec::new();
        for ids in ids.chunks(SNAPSHOTS_PER_OPERATION) {
            let methods = [c"snapshot_get", c"get_protection_status", c"parent_overlap_get"];
            let calls = ids.iter().flat_map(|id| methods.map(|method| Encoder::new().u64(*id).rbd(method)));
            for outputs in self.pool.call_all(&self.object(), &Vec::from_iter(calls)).await?.as_chunks().0 {
                records.push(SnapshotRecord::decode(outputs.clone())?);
            }
        }
        Ok(records)
    }

    /// The snapshot with this id.
    pub async fn snapshot(&self, id: u64) -> Result<SnapshotRecord> {
        self.snapshots_by_id(&[id]).await.map(|mut records| records.remove(0))
    }

    /// Those of `ids` that still exist, in that order.
    pub async fn snapshots_among(&self, ids: &[u64]) -> Result<Vec<SnapshotRecord>> {
        let mut ids = ids.to_vec();
        loop {
            if let Some(records) = self.snapshots_by_id(&ids).await.unless(Kind::NotFound)? {
                return Ok(records);
            }
            let left = self.mutable_metadata(HEAD).await?.snapshots.ids;
            ids.retain(|id| left.contains(id));
        }
    }

    /// All of them, newest first.
    pub async fn snapshots(&self) -> Result<Vec<SnapshotRecord>> {
        self.snapshots_among(&self.mutable_metadata(HEAD).await?.snapshots.ids).await
    }

    /// The one called `name`.
    pub async fn find_snapshot(&self, name: &SnapshotName) -> Result<Option<SnapshotRecord>> {
        Ok(self.snapshots().await?.into_iter().find(|record| record.name.is_same(name)))
    }

    /// The pool that gives out the ids.
    pub async fn snapshot_pool(&self) -> Result<Rc<dyn IoCtx>> {
        self.open_pool(self.immutable_metadata(Default::default()).await?.data_pool, View::Plain)
    }

    /// Records a snapshot. `ESTALE` means that a later id is in use.
    pub async fn add_snapshot(&self, id: u64, name: &SnapshotName) -> Result<()> {
        self.change(name.encode_namespace(Encoder::new().bytes(&name.name).u64(id)).rbd(c"snapshot_add")).await
    }

    /// Makes it one of the kind `Trash`, from which no clone can be made.
    pub async fn trash_snapshot(&self, id: u64) -> Result<()> {
        self.change(Encoder::new().u64(id).rbd(c"snapshot_trash_add")).await.unless(Kind::Exists).map(drop)
    }

    /// Removes its record.
    pub async fn remove_snapshot(&self, id: u64) -> Result<()> {
        self.change(Encoder::new().u64(id).rbd(c"snapshot_remove")).await.unless(Kind::NotFound).map(drop)
    }

    /// Renames it.
    pub async fn rename_snapshot(&self, id: u64, name: &[u8]) -> Result<()> {
        self.change(Encoder::new().u64(id).bytes(name).rbd(c"snapshot_rename")).await
    }

    /// Changes its protection.
    pub async fn set_protection(&self, id: u64, protection: Protection) -> Result<()> {
        self.change(Encoder::new().u64(id).u8(protection as u8).rbd(c"set_protection_status")).await
    }

    /// How many the image may have.
    pub async fn snapshot_limit(&self) -> Result<u64> {
        Ok(self.get(Encoder::new().rbd(c"snapshot_get_limit")).await?.try_get_u64_le()?)
    }

    /// Changes that.
    pub async fn set_snapshot_limit(&self, count: u64) -> Result<()> {
        self.change(Encoder::new().u64(count).rbd(c"snapshot_set_limit")).await
    }
}
