//! The header object, which holds all of an image's metadata.

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::{CStr, CString};
use std::rc::Rc;

use bytes::{Buf, Bytes};

use super::codec::{Decode, Encoder, object_name};
use super::format1::{self, Format1};
use super::metadata::{FLAG_FAST_DIFF_INVALID, FLAG_MAP_INVALID};
use super::migration::MigrationState;
use super::op_options::OpOptions;
use super::{Features, ImmutableMetadata, MutableMetadata, ParentSpec, SnapshotName};
use crate::disk::{ClientId, Identity};
use crate::rados::{Call, Cluster, IoCtx, View, WriteOp};
use crate::rbd::lease::Lease;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::spec::Spec;

/// The snapshot id that means the image itself.
pub const HEAD: u64 = u64::MAX - 1;

/// The bits of `op_features_get` that we know.
const KNOWN_OP_FEATURES: u64 = 0xf;

/// An image's header. The same object is watched and locked.
#[derive(Clone)]
pub struct Header {
    pub(super) pool: Rc<dyn IoCtx>,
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
    pub(super) op_options: Rc<Cell<OpOptions>>,
    /// Whether it was opened for a clone, or for the destination of a migration.
    pub is_parent: bool,
    /// An open image has one.
    lease: Option<Rc<Lease>>,
}

impl Header {
    pub(super) fn new(pool: Rc<dyn IoCtx>, pool_id: i64, namespace: String, id: String) -> Result<Self> {
        let object = object_name(format!("rbd_header.{id}"))?;
        Ok(Self { id, ..Self::of_format_1(pool, pool_id, namespace, object) })
    }

    pub(super) fn of_format_1(pool: Rc<dyn IoCtx>, pool_id: i64, namespace: String, object: CString) -> Self {
        let (object, (prefix, op_options)) = (Rc::new(object.into()), Default::default());
        Self { pool, pool_id, namespace, object, prefix, id: String::new(), op_options, is_parent: false, lease: None }
    }

    /// The same header, whose data, map and size change only under this lease.
    pub fn with_lease(self, lease: Rc<Lease>) -> Self {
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
    pub fn with_client(&self, client: &'static dyn Cluster) -> Result<Self> {
        Ok(Self { pool: client.open_pool(self.pool_id, &self.namespace, View::Plain)?, ..self.clone() })
    }

    /// Its name in the pool.
    pub fn object(&self) -> CString {
        self.object.borrow().clone()
    }

    /// The header of a clone's parent.
    pub fn parent(&self, spec: &ParentSpec) -> Result<Self> {
        let pool = self.pool.cluster().open_pool(spec.pool, &spec.namespace, View::Plain)?;
        Self::new(pool, spec.pool, spec.namespace.clone(), spec.id.clone()).map(|parent| self.adopt(parent))
    }

    /// `other`, to be read as this image's parent.
    pub(super) fn adopt(&self, other: Self) -> Self {
        Self { op_options: self.op_options.clone(), is_parent: true, ..other }
    }

    /// The header of a clone's parent, with our lease: for a change that we make there.
    pub fn writable_parent(&self, spec: &ParentSpec) -> Result<Self> {
        Ok(Self { lease: self.lease.clone(), ..self.parent(spec)? })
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
    pub fn cluster(&self) -> &'static dyn Cluster {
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

    /// Which image or snapshot this is, whatever it is called.
    pub async fn identity(&self, snapshot: u64) -> Result<Identity> {
        let image = if self.is_format_1() { self.format_1().await?.prefix } else { self.id.clone() };
        Ok(Identity {
            cluster: self.cluster().fsid()?,
            pool: self.pool_id,
            namespace: self.namespace.clone(),
            image,
            snapshot,
        })
    }

    pub(super) async fn get(&self, call: Call) -> Result<Bytes> {
        self.pool.call(&self.object(), [call]).await.map(|[output]| output)
    }

    /// Another pool, or another view, in the image's namespace.
    pub(super) fn open_pool(&self, id: i64, view: View) -> Result<Rc<dyn IoCtx>> {
        self.pool.cluster().open_pool(id, &self.namespace, view)
    }

    /// Reads what never changes.
    pub async fn immutable_metadata(&self, features: Features) -> Result<ImmutableMetadata> {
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
    pub async fn mutable_metadata(&self, snapshot: u64) -> Result<MutableMetadata> {
        if self.is_format_1() {
            return self.format_1().await?.mutable_metadata(snapshot);
        }
        let calls = [
            Encoder::new().u64(snapshot).rbd(c"get_size"),
            Encoder::new().u64(HEAD).u8(1).rbd(c"get_features"),
            Encoder::new().u64(snapshot).rbd(c"get_flags"),
            Encoder::new().rbd(c"get_snapcontext"),
            Encoder::new().u64(snapshot).rbd(c"parent_overlap_get"),
            Encoder::new().rbd(c"parent_get"),
        ];
        let read = async || MutableMetadata::decode(self.pool.call(&self.object(), calls.clone()).await?);
        let metadata = read().await?;
        if metadata.migration.is_none() {
            return Ok(metadata);
        }
        // The method fails without the feature, which a commit may have taken away meanwhile.
        let record =
            self.get(Encoder::new().rbd(c"migration_get")).await.unless(Kind::NotFound).unless(Kind::Invalid)?;
        match record.flatten().map(MigrationState::decode).transpose()? {
            // A record that is newer than the rest does no harm: it only ever says that less is left to copy.
            Some(state) => Ok(MutableMetadata { migration: Some(state), ..metadata }),
            None => read().await,
        }
    }

    /// The id of the snapshot that `spec` names, or else [`HEAD`].
    pub async fn snapshot_id(&self, spec: &Spec) -> Result<u64> {
        match spec.snap_id {
            Some(id) if self.mutable_metadata(HEAD).await?.snapshots.ids.contains(&id) => Ok(id),
            Some(id) => bail!(NotFound, "the image has no snapshot with the id {id}; see `rbd snap ls --all`"),
            None if spec.snap.is_empty() => Ok(HEAD),
            None => self.named_snapshot_id(&spec.snap).await,
        }
    }

    /// The id of the user's snapshot with this name.
    pub async fn named_snapshot_id(&self, name: &str) -> Result<u64> {
        let found = match self.is_format_1() {
            true => self.format_1().await?.snapshot_id(name),
            false => self.find_snapshot(&SnapshotName::of_user(name.to_owned().into())).await?.map(|found| found.id),
        };
        found.map_or_else(|| bail!(NotFound, "the image has no snapshot named {name:?}; `rbd snap ls` lists them"), Ok)
    }

    /// Whether a snapshot is still there, and nobody has begun to remove it.
    pub async fn keeps_snapshot(&self, id: u64) -> Result<bool> {
        if self.is_format_1() {
            return Ok(self.mutable_metadata(id).await.unless(Kind::NotFound)?.is_some());
        }
        Ok(self.snapshot(id).await.unless(Kind::NotFound)?.is_some_and(|record| record.is_kept()))
    }

    /// When a client last changed, watched or unwatched it, in seconds since 1970 by that client's clock.
    pub async fn modified(&self) -> Result<i64> {
        self.pool.modified(&self.object()).await
    }

    /// A number that grows with each change of the header or its lock. Watches and notifications leave it alone.
    pub async fn version(&self) -> Result<u64> {
        self.pool.stat(&self.object()).await.map(|stat| stat.version)
    }

    /// Marks an object map as wrong, until `rbd object-map rebuild`.
    pub async fn invalidate_map(&self, snapshot: u64, features: Features) -> Result<()> {
        let flags = FLAG_MAP_INVALID | if features.has(Features::FAST_DIFF) { FLAG_FAST_DIFF_INVALID } else { 0 };
        self.modify(Encoder::new().u64(flags).u64(flags).u64(snapshot).rbd(c"set_flags")).await
    }

    /// Takes that mark away.
    pub async fn validate_map(&self, snapshot: u64) -> Result<()> {
        let flags = FLAG_MAP_INVALID | FLAG_FAST_DIFF_INVALID;
        self.change(Encoder::new().u64(0).u64(flags).u64(snapshot).rbd(c"set_flags")).await
    }

    /// Changes the head's size. A parent shows through no further than that from now on.
    pub async fn set_size(&self, size: u64) -> Result<()> {
        self.change(Encoder::new().u64(size).rbd(c"set_size")).await
    }

    /// Turns features on or off, and nothing else.
    pub async fn set_features(&self, features: Features, enable: bool) -> Result<()> {
        self.change(Encoder::new().u64(if enable { features.0 } else { 0 }).u64(features.0).rbd(c"set_features")).await
    }

    pub(super) async fn op_features(&self) -> Result<u64> {
        Ok(self.get(Encoder::new().rbd(c"op_features_get")).await?.try_get_u64_le()?)
    }

    /// Refuses an image that has records of a later release, which a job of ours would not keep up to date.
    pub async fn check_op_features(&self) -> Result<()> {
        if self.op_features().await? & !KNOWN_OP_FEATURES != 0 {
            bail!(Unsupported, "the image has operation features that this nbd does not know");
        }
        Ok(())
    }

    /// Calls a method that modifies the header, under the lease.
    pub(super) async fn change(&self, call: Call) -> Result<()> {
        self.leased(self.modify(call)).await
    }

    /// The same on another object of its pool.
    pub(super) async fn change_object(&self, object: &CStr, ops: &[WriteOp<'_>]) -> Result<()> {
        self.leased(self.pool.write_even_if_full(object, ops)).await
    }

    pub(super) async fn modify(&self, call: Call) -> Result<()> {
        self.pool.write_even_if_full(&self.object(), &[WriteOp::Call(call)]).await
    }

    /// What else in the cluster refers to the image and would be left dangling if it went, if anything.
    pub async fn dependant(&self) -> Result<Option<&'static str>> {
        if self.get(Encoder::new().rbd(c"image_group_get")).await?.take_versioned()?.try_get_i64_le()? >= 0 {
            return Ok(Some("belongs to a group"));
        }
        Ok(self.mirror_record().await?.map(|_| "is mirrored"))
    }
}
