//! The header object, which holds all of an image's metadata.

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::CString;
use std::fmt;
use std::rc::Rc;

use bytes::{Buf, Bytes};

use super::codec::{Decode, Encoder, object_name};
use super::format1::{self, Format1};
use super::policy::Policy;
use super::{Features, Lease};
use crate::disk::ClientId;
use crate::rados::{Call, Cluster, Pool, SnapContext, Step, View};
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::spec::Spec;

/// The snapshot id that means the image itself.
pub const HEAD: u64 = u64::MAX - 1;

const FLAG_MAP_INVALID: u64 = 1;
const FLAG_FAST_DIFF_INVALID: u64 = 2;
const USER_SNAPSHOT: u32 = 0;

/// An image's header. The same object is watched and locked.
#[derive(Clone)]
pub struct Header {
    pub(super) pool: Pool,
    /// The id of its pool.
    pub pool_id: i64,
    /// Its namespace there.
    pub namespace: String,
    /// A format 1 header moves when the image is renamed, and is then known by its objects' prefix.
    object: Rc<RefCell<CString>>,
    pub(super) prefix: Rc<OnceCell<String>>,
    /// The image's id, which stays the same when it is renamed. A format 1 image has none.
    pub id: String,
    /// A clone shares its own with its parents.
    pub(super) policy: Rc<Cell<Policy>>,
    pub(super) is_parent: bool,
    /// An open image has one.
    lease: Option<Rc<Lease>>,
}

/// What is fixed when an image is created.
pub struct ImmutableMetadata {
    /// What each data object's name begins with.
    pub prefix: String,
    /// How many hexadecimal digits follow it.
    pub digits: usize,
    /// The id of the pool that has the data.
    pub data_pool: i64,
    /// The stripe unit and count, unless they are the default.
    pub striping: Option<(u64, u64)>,
}

/// The snapshot that a clone was made from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParentSpec {
    pool: i64,
    namespace: String,
    id: String,
    /// The snapshot's id.
    pub snapshot: u64,
}

impl fmt::Display for ParentSpec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "(image id {} in pool {})", self.id, self.pool)
    }
}

/// The head or a snapshot, as of one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MutableMetadata {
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
    /// Its parent, and how many bytes from the start that shows through.
    pub parent: Option<(ParentSpec, u64)>,
}

impl MutableMetadata {
    /// Decodes the outputs of the methods that `Header::revision` calls.
    pub fn decode(
        [mut size, mut features, mut flags, mut snapshots, mut overlap, mut parent]: [Bytes; 6],
    ) -> Result<Self> {
        // After a flatten the header may still name a parent, for the sake of older snapshots.
        let parent = if overlap.try_get_u8()? == 0 {
            None
        } else {
            let mut spec = parent.take_versioned()?;
            let (pool, namespace, id) = (spec.try_get_i64_le()?, spec.take_string()?, spec.take_string()?);
            Some((ParentSpec { pool, namespace, id, snapshot: spec.try_get_u64_le()? }, overlap.try_get_u64_le()?))
        };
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
            parent,
        })
    }
}

impl Header {
    pub(super) fn new(pool: Pool, pool_id: i64, namespace: String, id: String) -> Result<Self> {
        let object = object_name(format!("rbd_header.{id}"))?;
        Ok(Self { id, ..Self::of_format_1(pool, pool_id, namespace, object) })
    }

    pub(super) fn of_format_1(pool: Pool, pool_id: i64, namespace: String, object: CString) -> Self {
        let (object, (prefix, policy)) = (Rc::new(object.into()), Default::default());
        Self { pool, pool_id, namespace, object, prefix, id: String::new(), policy, is_parent: false, lease: None }
    }

    /// The same header, whose data, map and size change only under this lease.
    pub fn under(self, lease: Rc<Lease>) -> Self {
        Self { lease: Some(lease), ..self }
    }

    /// Runs such a change.
    pub(super) async fn leased<T>(&self, change: impl Future<Output = Result<T>>) -> Result<T> {
        match &self.lease {
            Some(lease) => lease.send(change).await,
            None => change.await,
        }
    }

    /// The same header, as another client sees it.
    pub fn through(&self, client: &'static Cluster) -> Result<Self> {
        Ok(Self { pool: Pool::open(client, self.pool_id, &self.namespace, View::Plain)?, ..self.clone() })
    }

    /// Its name in the pool.
    pub fn object(&self) -> CString {
        self.object.borrow().clone()
    }

    /// The header of a clone's parent.
    pub fn parent(&self, spec: &ParentSpec) -> Result<Self> {
        let pool = Pool::open(self.pool.cluster(), spec.pool, &spec.namespace, View::Plain)?;
        let parent = Self::new(pool, spec.pool, spec.namespace.clone(), spec.id.clone())?;
        Ok(Self { policy: self.policy.clone(), is_parent: true, ..parent })
    }

    /// Whether the image has the format of Ceph's first releases.
    pub fn is_format_1(&self) -> bool {
        self.id.is_empty()
    }

    async fn format_1(&self) -> Result<Format1> {
        let is_ours = |found: &Format1| *self.prefix.get_or_init(|| found.prefix.clone()) == found.prefix;
        if let Some(found) = Format1::read(&self.pool, &self.object()).await.unless(Kind::NotFound)?.filter(is_ours) {
            return Ok(found);
        }
        for name in format1::names(&self.pool).await?.into_iter().filter(|_| self.prefix.get().is_some()) {
            let object = format1::header_name(&name)?;
            let found = Format1::read(&self.pool, &object).await.unless(Kind::NotFound).unless(Kind::Unsupported)?;
            if let Some(found) = found.flatten().filter(is_ours) {
                self.object.replace(object);
                return Ok(found);
            }
        }
        bail!(NotFound, "no such image; `nbd ls POOL` lists them")
    }

    /// The cluster that has it.
    pub fn cluster(&self) -> &'static Cluster {
        self.pool.cluster()
    }

    /// Our global id in the cluster.
    pub fn instance(&self) -> u64 {
        self.pool.cluster().instance()
    }

    /// Who we are to the cluster.
    pub fn client_id(&self) -> Result<ClientId> {
        Ok(ClientId { instance: self.instance(), address: self.cluster().address()? })
    }

    pub(super) async fn get(&self, call: Call) -> Result<Bytes> {
        self.pool.call(&self.object(), [call]).await.map(|[output]| output)
    }

    /// Another pool, or another view, in the image's namespace.
    pub(super) fn open_pool(&self, id: i64, view: View) -> Result<Pool> {
        Pool::open(self.pool.cluster(), id, &self.namespace, view)
    }

    /// Reads what never changes.
    pub async fn shape(&self, features: Features) -> Result<ImmutableMetadata> {
        if self.is_format_1() {
            return Ok(ImmutableMetadata {
                prefix: self.format_1().await?.prefix,
                digits: 12,
                data_pool: self.pool_id,
                striping: None,
            });
        }
        let calls = [c"get_object_prefix", c"get_data_pool"].map(|method| Encoder::new().rbd(method));
        let [mut prefix, mut data_pool] = self.pool.call(&self.object(), calls).await?;
        let mut striping = None;
        if features.has(Features::STRIPING) {
            let mut output = self.get(Encoder::new().rbd(c"get_stripe_unit_count")).await?;
            striping = Some((output.try_get_u64_le()?, output.try_get_u64_le()?));
        }
        let data_pool = Some(data_pool.try_get_i64_le()?).filter(|id| *id >= 0).unwrap_or(self.pool_id);
        Ok(ImmutableMetadata { prefix: prefix.take_string()?, digits: 16, data_pool, striping })
    }

    /// Reads what may change, in one operation so that it agrees with itself.
    pub async fn revision(&self, snapshot: u64) -> Result<MutableMetadata> {
        if self.is_format_1() {
            return self.format_1().await?.revision(snapshot);
        }
        let calls = [
            Encoder::new().u64(snapshot).rbd(c"get_size"),
            Encoder::new().u64(HEAD).u8(1).rbd(c"get_features"),
            Encoder::new().u64(snapshot).rbd(c"get_flags"),
            Encoder::new().rbd(c"get_snapcontext"),
            Encoder::new().u64(snapshot).rbd(c"parent_overlap_get"),
            Encoder::new().rbd(c"parent_get"),
        ];
        MutableMetadata::decode(self.pool.call(&self.object(), calls).await?)
    }

    /// The id of the snapshot that `spec` names, or else [`HEAD`].
    pub async fn snapshot_id(&self, spec: &Spec) -> Result<u64> {
        let name = &spec.snap;
        let found = match spec.snap_id {
            Some(id) => self.revision(HEAD).await?.snapshots.ids.contains(&id).then_some(id),
            None if name.is_empty() => Some(HEAD),
            None if self.is_format_1() => self.format_1().await?.snapshot_id(name),
            None => self.user_snapshot(name).await?,
        };
        match (found, spec.snap_id) {
            (Some(id), _) => Ok(id),
            (None, Some(id)) => bail!(NotFound, "the image has no snapshot with the id {id}; see `rbd snap ls --all`"),
            (None, None) => bail!(NotFound, "the image has no snapshot named {name:?}; `rbd snap ls` lists them"),
        }
    }

    async fn user_snapshot(&self, name: &str) -> Result<Option<u64>> {
        for id in self.revision(HEAD).await?.snapshots.ids {
            let Some(mut output) =
                self.get(Encoder::new().u64(id).rbd(c"snapshot_get")).await.unless(Kind::NotFound)?
            else {
                continue;
            };
            let mut snapshot = output.take_versioned()?;
            snapshot.try_get_u64_le()?;
            if snapshot.take_versioned()?.try_get_u32_le()? == USER_SNAPSHOT && snapshot.take_bytes()? == name {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    /// When a client last changed, watched or unwatched it, in seconds since 1970 by that client's clock.
    pub async fn modified(&self) -> Result<i64> {
        self.pool.modified(&self.object()).await
    }

    /// Marks an object map as wrong, until `rbd object-map rebuild`.
    pub async fn invalidate_map(&self, snapshot: u64, features: Features) -> Result<()> {
        let flags = FLAG_MAP_INVALID | if features.has(Features::FAST_DIFF) { FLAG_FAST_DIFF_INVALID } else { 0 };
        self.modify(Encoder::new().u64(flags).u64(flags).u64(snapshot).rbd(c"set_flags")).await
    }

    /// Changes the head's size, and nothing else.
    pub async fn set_size(&self, size: u64) -> Result<()> {
        self.leased(self.modify(Encoder::new().u64(size).rbd(c"set_size"))).await.context(|| "cannot grow the image")
    }

    pub(super) async fn modify(&self, call: Call) -> Result<()> {
        self.pool.write_even_if_full(&self.object(), &[Step::Call(call)]).await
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
