//! The header of a format 1 image: a fixed record in the object's data, with no features, parent or striping.

use std::ffi::{CStr, CString};
use std::rc::Rc;

use bytes::{Buf, Bytes};

use super::catalog::DIRECTORY;
use super::codec::{Decode, object_name};
use super::migration::MigrationState;
use super::{Features, HEAD, MutableMetadata};
use crate::rados::{IoCtx, ReadPolicy, SnapContext};
use crate::support::error::{Result, bail};

/// Enough for some ten thousand snapshots.
const BYTES_MAX: u64 = 1 << 20;
const DIRECTORY_BYTES_MAX: u64 = 4 << 20;
const BANNER: &[u8] = b"<<< Rados Block Device Image >>>\n";
const SOURCE_BANNER: &[u8] = b"<<< Migrating RBD Image      >>>\n";
const FIXED_BYTES: usize = 112;

struct Snapshot {
    id: u64,
    size: u64,
    name: Bytes,
}

/// A decoded header.
pub struct Format1 {
    /// What each data object's name begins with.
    pub prefix: String,
    order: u8,
    size: u64,
    sequence: u64,
    is_source: bool,
    /// Newest first.
    snapshots: Vec<Snapshot>,
}

pub fn header_name(image: &str) -> Result<CString> {
    object_name(format!("{image}.rbd"))
}

/// The pool's format 1 images. They are listed in the directory's data, and none at all reads as an empty list.
pub async fn names(pool: &Rc<dyn IoCtx>) -> Result<Vec<String>> {
    let mut data = pool.read(DIRECTORY, 0..DIRECTORY_BYTES_MAX, ReadPolicy::Primary).await?;
    data.take_bytes()?;
    data.take_list(|entry| Ok((entry.take_string()?, entry.take_bytes()?).0))
}

fn take_until_nul(data: &mut Bytes) -> Bytes {
    let text = data.split_to(data.iter().position(|byte| *byte == 0).unwrap_or(data.len()));
    data.advance(data.len().min(1));
    text
}

impl Format1 {
    /// Fetches it.
    pub async fn read(pool: &Rc<dyn IoCtx>, object: &CStr) -> Result<Self> {
        Self::decode(pool.read(object, 0..BYTES_MAX, ReadPolicy::Primary).await?)
    }

    /// Reads the header object's data.
    pub fn decode(mut data: Bytes) -> Result<Self> {
        let is_source = data.starts_with(SOURCE_BANNER);
        if data.len() < FIXED_BYTES || !(is_source || data.starts_with(BANNER)) {
            bail!(Unsupported, "the header of the format 1 image is damaged");
        }
        let mut fixed = data.split_to(FIXED_BYTES);
        let prefix = String::from_utf8_lossy(&take_until_nul(&mut fixed.slice(40..64))).into();
        let order = fixed[76];
        fixed.advance(80);
        let (size, sequence, count) = (fixed.get_u64_le(), fixed.get_u64_le(), fixed.get_u32_le());
        let records = (0..count).map(|_| Ok((data.try_get_u64_le()?, data.try_get_u64_le()?)));
        let records = records.collect::<Result<Vec<(u64, u64)>>>()?;
        let snapshots = records.into_iter().map(|(id, size)| Snapshot { id, size, name: take_until_nul(&mut data) });
        Ok(Self { prefix, order, size, sequence, is_source, snapshots: snapshots.collect() })
    }

    /// The head or a snapshot.
    pub fn mutable_metadata(&self, snapshot: u64) -> Result<MutableMetadata> {
        let size = match self.snapshots.iter().find(|known| known.id == snapshot) {
            Some(snapshot) => snapshot.size,
            None if snapshot == HEAD => self.size,
            None => bail!(NotFound, "no such snapshot"),
        };
        let snapshots =
            SnapContext { sequence: self.sequence, ids: self.snapshots.iter().map(|known| known.id).collect() };
        let (features, essential) = (Features::default(), Features::default());
        Ok(MutableMetadata {
            order: self.order,
            size,
            features,
            essential,
            map_invalid: false,
            fast_diff_invalid: false,
            snapshots,
            parent: None,
            migration: self.is_source.then_some(MigrationState::Source),
        })
    }

    /// The id of the snapshot called `name`.
    pub fn snapshot_id(&self, name: &str) -> Option<u64> {
        self.snapshots.iter().find(|snapshot| snapshot.name == name).map(|snapshot| snapshot.id)
    }
}
