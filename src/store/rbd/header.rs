//! The header object, which holds all of an image's metadata.

use std::ffi::CString;

use bytes::{Buf, Bytes};

use super::Features;
use super::codec::{Decode, Encoder, object_name};
use crate::error::{Context, Kind, Result, bail};
use crate::store::rados::{Call, Pool, SnapContext, Step, View};

/// The snapshot id that means the image itself.
pub const HEAD: u64 = u64::MAX - 1;

const FLAG_MAP_INVALID: u64 = 1;
const FLAG_FAST_DIFF_INVALID: u64 = 2;
const USER_SNAPSHOT: u32 = 0;

/// An image's header. The same object is watched and locked.
#[derive(Clone)]
pub struct Header {
    pub(super) pool: Pool,
    pub(super) pool_id: i64,
    pub(super) namespace: String,
    pub(super) object: CString,
    /// The image's id, which stays the same when it is renamed.
    pub id: String,
}

/// What is fixed when an image is created.
pub struct Shape {
    /// What each data object's name begins with.
    pub prefix: String,
    /// The id of the pool that has the data.
    pub data_pool: i64,
    /// The stripe unit and count, unless they are the default.
    pub striping: Option<(u64, u64)>,
}

/// The head or a snapshot, as of one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Revision {
    /// Objects hold `1 << order` bytes.
    pub order: u8,
    /// In bytes.
    pub size: u64,
    /// All of the image's.
    pub features: Features,
    /// Those that a reader must understand.
    pub essential: Features,
    /// Whether the object map is known to be wrong.
    pub map_invalid: bool,
    /// The image's snapshots, of every kind.
    pub snapshots: SnapContext,
    /// How many bytes from the start a parent shows through, if there is one.
    pub overlap: Option<u64>,
}

impl Revision {
    /// Decodes the outputs of the methods that `Header::revision` calls.
    pub fn decode([mut size, mut features, mut flags, mut snapshots, mut overlap]: [Bytes; 5]) -> Result<Self> {
        Ok(Self {
            order: size.try_get_u8()?,
            size: size.try_get_u64_le()?,
            features: Features(features.try_get_u64_le()?),
            essential: Features(features.try_get_u64_le()?),
            map_invalid: flags.try_get_u64_le()? & FLAG_MAP_INVALID != 0,
            snapshots: SnapContext {
                sequence: snapshots.try_get_u64_le()?,
                ids: snapshots.take_list(|ids| Ok(ids.try_get_u64_le()?))?,
            },
            overlap: if overlap.try_get_u8()? == 0 { None } else { Some(overlap.try_get_u64_le()?) },
        })
    }
}

impl Header {
    pub(super) fn new(pool: Pool, pool_id: i64, namespace: String, id: String) -> Result<Self> {
        Ok(Self { pool, pool_id, namespace, object: object_name(format!("rbd_header.{id}"))?, id })
    }

    /// Our global id in the cluster.
    pub fn instance(&self) -> u64 {
        self.pool.cluster().instance()
    }

    pub(super) async fn get(&self, call: Call) -> Result<Bytes> {
        self.pool.call(&self.object, [call]).await.map(|[output]| output)
    }

    /// Another pool, or another view, in the image's namespace.
    pub(super) fn open_pool(&self, id: i64, view: View) -> Result<Pool> {
        Pool::open(self.pool.cluster(), id, &self.namespace, view)
    }

    /// Reads what never changes.
    pub async fn shape(&self, features: Features) -> Result<Shape> {
        let calls = [c"get_object_prefix", c"get_data_pool"].map(|method| Encoder::new().rbd(method));
        let [mut prefix, mut data_pool] = self.pool.call(&self.object, calls).await?;
        let mut striping = None;
        if features.has(Features::STRIPING) {
            let mut output = self.get(Encoder::new().rbd(c"get_stripe_unit_count")).await?;
            striping = Some((output.try_get_u64_le()?, output.try_get_u64_le()?));
        }
        let data_pool = Some(data_pool.try_get_i64_le()?).filter(|id| *id >= 0).unwrap_or(self.pool_id);
        Ok(Shape { prefix: prefix.take_string()?, data_pool, striping })
    }

    /// Reads what may change, in one operation so that it agrees with itself.
    pub async fn revision(&self, snapshot: u64) -> Result<Revision> {
        let calls = [
            Encoder::new().u64(snapshot).rbd(c"get_size"),
            Encoder::new().u64(HEAD).u8(1).rbd(c"get_features"),
            Encoder::new().u64(snapshot).rbd(c"get_flags"),
            Encoder::new().rbd(c"get_snapcontext"),
            Encoder::new().u64(snapshot).rbd(c"parent_overlap_get"),
        ];
        Revision::decode(self.pool.call(&self.object, calls).await?)
    }

    /// The id of the user's snapshot called `name`, or [`HEAD`] if that is empty.
    pub async fn snapshot_id(&self, name: &str) -> Result<u64> {
        if name.is_empty() {
            return Ok(HEAD);
        }
        for id in self.revision(HEAD).await?.snapshots.ids {
            let Some(mut output) =
                self.get(Encoder::new().u64(id).rbd(c"snapshot_get")).await.unless(Kind::NotFound)?
            else {
                continue;
            };
            let mut snapshot = output.take_versioned()?;
            snapshot.try_get_u64_le()?;
            if snapshot.take_versioned()?.try_get_u32_le()? == USER_SNAPSHOT && snapshot.take_bytes()? == name {
                return Ok(id);
            }
        }
        bail!(NotFound, "the image has no snapshot named {name:?}")
    }

    /// Marks the head's object map as wrong, until `rbd object-map rebuild`.
    pub async fn invalidate_map(&self, features: Features) -> Result<()> {
        let flags = FLAG_MAP_INVALID | if features.has(Features::FAST_DIFF) { FLAG_FAST_DIFF_INVALID } else { 0 };
        self.modify(Encoder::new().u64(flags).u64(flags).u64(HEAD).rbd(c"set_flags")).await
    }

    pub(super) async fn modify(&self, call: Call) -> Result<()> {
        self.pool.write(&self.object, &[Step::Call(call)]).await
    }

    /// What else in the cluster refers to the image and would be left dangling if it went, if anything.
    pub async fn dependant(&self) -> Result<Option<&'static str>> {
        if self.get(Encoder::new().rbd(c"image_group_get")).await?.take_versioned()?.try_get_i64_le()? >= 0 {
            return Ok(Some("belongs to a group"));
        }
        let mirrored = self.pool.call(c"rbd_mirroring", [Encoder::new().bytes(&self.id).rbd(c"mirror_image_get")]);
        Ok(mirrored.await.unless(Kind::NotFound)?.map(|_| "is mirrored"))
    }
}
