//! An image's data objects in RADOS.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::Bytes;
use nix::errno::Errno;
use tokio::time::Instant;

use super::codec::{Encoder, object_name};
use super::{HEAD, Header, ImmutableMetadata};
use crate::disk::{Change, IfAbsent, Objects};
use crate::disk::{Extent, is_grouped, total_bytes};
use crate::rados::{
    Cluster, Compression, IoCtx, ObjectStat, ReadPolicy, Revisions, SnapContext, ThrottleClass, View, WriteOp,
};
use crate::support::concurrent::finish_all;
use crate::support::error::{Context, Kind, Result, bail};

/// The unit in which an erasure-coded pool with `allow_ec_optimizations` assembles a write.
const OSD_PAGE_BYTES: u64 = 4096;

/// The data pool, with one view of its objects.
struct DataPool {
    snapshots: SnapContext,
    context: Rc<dyn IoCtx>,
    /// Grouped writes wait for all earlier ones of their context, so they have their own.
    grouped: Rc<dyn IoCtx>,
}

impl DataPool {
    fn open(header: &Header, id: i64, view: View, snapshots: &SnapContext) -> Result<Self> {
        let open = || header.open_pool(id, view);
        Ok(Self { snapshots: snapshots.clone(), context: open()?, grouped: open()? })
    }
}

/// The data of the head or of one snapshot.
pub struct DataObjects {
    header: Header,
    immutable: ImmutableMetadata,
    /// Replaced whenever the image's snapshots change.
    view: RefCell<DataPool>,
    /// Preserves no snapshot, so that what it creates is in all of them.
    plain: Rc<dyn IoCtx>,
    is_head: bool,
    /// Objects with changes that have timed out and may yet arrive, and when the last did.
    timed_out: RefCell<BTreeMap<u64, Instant>>,
    /// Once this is set, `late_reads` counts the reads of objects that were changed after it.
    unchanged_since: Cell<Option<i64>>,
    late_reads: Cell<u64>,
}

impl DataObjects {
    /// The objects of `snapshot`, or of the head, whose writes are to preserve `snapshots`.
    pub fn open(
        header: &Header,
        immutable: ImmutableMetadata,
        snapshot: u64,
        snapshots: &SnapContext,
    ) -> Result<Rc<Self>> {
        let (is_head, failure) = (snapshot == HEAD, || "cannot open the image's data pool");
        let view = if is_head { View::Preserving(snapshots) } else { View::Snapshot(snapshot) };
        let view = DataPool::open(header, immutable.data_pool, view, snapshots).context(failure)?.into();
        let plain = header.open_pool(immutable.data_pool, View::Plain).context(failure)?;
        let (header, (timed_out, unchanged_since, late_reads)) = (header.clone(), Default::default());
        Ok(Rc::new(Self { header, immutable, view, plain, is_head, timed_out, unchanged_since, late_reads }))
    }

    /// Makes the head's writes from now on preserve `snapshots`, unless newer ones are known already.
    pub fn preserve(&self, snapshots: &SnapContext) -> Result<()> {
        let mut view = self.view.borrow_mut();
        if snapshots.sequence >= view.snapshots.sequence && *snapshots != view.snapshots {
            *view = DataPool::open(&self.header, self.immutable.data_pool, View::Preserving(snapshots), snapshots)?;
        }
        Ok(())
    }

    /// From now on counts the reads of objects that were changed after this time, or after a later one given before.
    pub fn expect_unchanged_since(&self, unix_seconds: i64) {
        self.unchanged_since.update(|since| since.max(Some(unix_seconds)));
    }

    /// That count.
    pub fn late_reads(&self) -> u64 {
        self.late_reads.get()
    }

    /// Fails if the pool of the header or of the data was deleted, which makes all its objects seem absent.
    pub async fn check_pools(&self) -> Result<()> {
        for id in BTreeSet::from([self.header.pool_id, self.immutable.data_pool]) {
            if self.cluster().pool_name(id).await.unless(Kind::NotFound)?.is_none() {
                bail!(Io, "the pool with the id {id} has been deleted");
            }
        }
        Ok(())
    }

    fn name(&self, object: u64) -> Result<CString> {
        object_name(format!("{}.{object:01$x}", self.immutable.prefix, self.immutable.digits))
    }

    fn cluster(&self) -> &'static dyn Cluster {
        self.plain.cluster()
    }

    fn pool(&self) -> Rc<dyn IoCtx> {
        self.view.borrow().context.clone()
    }

    fn read_policy(&self) -> ReadPolicy {
        match self.header.op_options.get() {
            options if self.is_head => options.head_reads,
            options if self.header.is_parent => options.parent_reads,
            options => options.snapshot_reads,
        }
    }

    /// The object as it is now, or as it was in a snapshot. `None` if it is absent there.
    pub async fn stat(&self, object: u64, snapshot: u64) -> Result<Option<ObjectStat>> {
        let pool = match snapshot {
            HEAD => self.plain.clone(),
            id => self.header.open_pool(self.immutable.data_pool, View::Snapshot(id))?,
        };
        self.stat_in(&*pool, object).await
    }

    /// The same in the revision that these are the objects of.
    pub async fn own_stat(&self, object: u64) -> Result<Option<ObjectStat>> {
        self.stat_in(&*self.pool(), object).await
    }

    async fn stat_in(&self, pool: &dyn IoCtx, object: u64) -> Result<Option<ObjectStat>> {
        let name = self.name(object)?;
        let _entered = self.cluster().in_flight_limit().enter(ThrottleClass::Read, 0).await;
        pool.stat(&name).await.unless(Kind::NotFound).context(|| format!("cannot find {name:?}"))
    }

    /// When it was last changed, in seconds since 1970 by its writer's clock. `None` if it is absent.
    pub async fn modified(&self, object: u64) -> Result<Option<i64>> {
        let name = self.name(object)?;
        self.pool().modified(&name).await.unless(Kind::NotFound).context(|| format!("cannot find {name:?}"))
    }

    /// What the OSD keeps of the object for the snapshots and the head.
    pub async fn revisions(&self, object: u64) -> Result<Revisions> {
        let (name, pool) = (self.name(object)?, self.header.open_pool(self.immutable.data_pool, View::Revisions)?);
        let listed = pool.revisions(&name).await.unless(Kind::NotFound);
        Ok(listed.context(|| format!("cannot list the snapshots of {name:?}"))?.unwrap_or_default())
    }

    /// Whether the object has been changed by a client that knew of `snapshot`, or with 0 by any. It may be absent now.
    pub async fn has_seen(&self, object: u64, snapshot: u64) -> Result<bool> {
        let (name, ops) = (self.name(object)?, [unless_seen(snapshot)]);
        let _entered = self.cluster().in_flight_limit().enter(ThrottleClass::Free, 0).await;
        match self.header.leased(self.plain.write_even_if_full(&name, &ops)).await {
            Err(error) if error.errno() == Errno::ERANGE => Ok(true),
            result => result.map(|()| false).context(|| format!("cannot find {name:?}")),
        }
    }

    /// Makes `changes` together, as a client would whose snapshots were `before`, unless the object has seen those.
    pub async fn take_step(&self, object: u64, before: &SnapContext, changes: Vec<Change>) -> Result<()> {
        let (name, compression) = (self.name(object)?, self.header.op_options.get().compression);
        let pool = self.header.open_pool(self.immutable.data_pool, View::Preserving(before))?;
        let bytes = changes.iter().map(|change| if let Change::Write(all) = change { total_bytes(all) } else { 0 });
        let _entered = self.cluster().in_flight_limit().enter(ThrottleClass::Write, bytes.sum()).await;
        // The hint creates the object, which a truncation alone does not.
        let removes = matches!(changes[..], [Change::Remove]);
        let mut all = vec![unless_seen(before.sequence)];
        all.extend((!removes).then_some(WriteOp::Hint(compression)));
        all.extend(changes.iter().flat_map(plain_ops));
        match self.send(object, async { pool.write(&name, &all).await }).await {
            Err(error) if error.errno() == Errno::ERANGE || (removes && error.kind() == Kind::NotFound) => Ok(()),
            result => result.context(|| format!("cannot write {name:?}")),
        }
    }

    /// Has the OSD free the object's runs of `run_bytes` zeros. An erasure-coded pool fails with `Unsupported`.
    pub async fn sparsify(&self, object: u64, run_bytes: u64, remove_empty: bool) -> Result<()> {
        let (name, call) = (self.name(object)?, Encoder::new().u64(run_bytes).u8(remove_empty.into()).rbd(c"sparsify"));
        let _entered = self.cluster().in_flight_limit().enter(ThrottleClass::Free, 0).await;
        let sparsify = async { self.pool().write_even_if_full(&name, &[WriteOp::Call(call)]).await };
        self.send(object, sparsify).await.unless(Kind::NotFound).map(drop)
    }

    /// Makes the object what it was in a snapshot.
    pub async fn roll_back(&self, object: u64, snapshot: u64) -> Result<()> {
        let name = self.name(object)?;
        self.send(object, async { self.pool().roll_back(&name, snapshot).await }).await.unless(Kind::NotFound).map(drop)
    }

    /// Runs a change of `object` under the lease, and keeps track of one that times out.
    async fn send(&self, object: u64, change: impl Future<Output = Result<()>>) -> Result<()> {
        let result = self.header.leased(change).await;
        if result.as_ref().is_err_and(|error| error.kind() == Kind::TimedOut) {
            self.timed_out.borrow_mut().insert(object, Instant::now());
        }
        result
    }

    /// Applies a change in one operation.
    async fn operate(&self, object: u64, change: Change, if_absent: IfAbsent) -> Result<bool> {
        let name = self.name(object)?;
        let (class, bytes) = match &change {
            Change::Write(extents) | Change::CopyUp(extents) => (ThrottleClass::Write, total_bytes(extents)),
            Change::Provision(range) => (ThrottleClass::Write, range.end - range.start),
            Change::Zero(_) | Change::Truncate(_) | Change::Remove => (ThrottleClass::Free, 0),
        };
        let _entered = self.cluster().in_flight_limit().enter(class, bytes).await;
        let send = async {
            // A parent's data was always there, so it belongs in the snapshots too. They can do without its zeros.
            let in_all_snapshots = matches!(&change, Change::CopyUp(extents) if !extents.is_empty());
            let pool = if in_all_snapshots { self.plain.clone() } else { self.pool() };
            let ops = ops(&change, if_absent, self.header.op_options.get().compression);
            if let ThrottleClass::Free = class {
                return pool.write_even_if_full(&name, &ops).await;
            }
            // A write that may be refused is followed by a copy-up, which should not start late.
            let committed = match (&change, if_absent) {
                (Change::Write(_), IfAbsent::Create) if is_grouped() => {
                    self.view.borrow().grouped.write_grouped(&name, &ops)
                }
                _ => pool.write(&name, &ops),
            };
            let is_copy_up = matches!(change, Change::CopyUp(_));
            // librados has made its own copy.
            drop(ops);
            drop(change);
            match committed.await {
                Err(error) if is_copy_up && error.errno() == Errno::EEXIST => Ok(()),
                result => result,
            }
        };
        let result = self.send(object, send).await;
        let applied = if if_absent == IfAbsent::Create { result.map(Some) } else { result.unless(Kind::NotFound) };
        Ok(applied.context(|| format!("cannot write {name:?}"))?.is_some())
    }
}

/// Deals extents into groups in which no page has a gap between two of them. Given such a page in one operation, an
/// OSD of Ceph 20.2 with `allow_ec_optimizations` stores zeros in place of the first.
fn group_without_gaps(mut extents: Vec<Extent>) -> Vec<Vec<Extent>> {
    extents.sort_by_key(|extent| extent.offset);
    let mut groups: Vec<Vec<Extent>> = Vec::new();
    for extent in extents {
        let may_follow = |last: &Extent| {
            last.range().end == extent.offset
                || (last.range().end - 1) / OSD_PAGE_BYTES < extent.offset / OSD_PAGE_BYTES
        };
        match groups.iter_mut().find(|group| group.last().is_some_and(may_follow)) {
            Some(group) => group.push(extent),
            None => groups.push(vec![extent]),
        }
    }
    groups
}

/// Fails the operation with `ERANGE` if the object or a clone of it exists, and its snapshots have reached `snapshot`.
fn unless_seen(snapshot: u64) -> WriteOp<'static> {
    WriteOp::Call(Encoder::new().u64(snapshot).u8(0).rbd(c"assert_snapc_seq"))
}

fn plain_ops(change: &Change) -> Vec<WriteOp<'_>> {
    match change {
        Change::Write(extents) | Change::CopyUp(extents) => {
            extents.iter().map(|extent| WriteOp::Write(extent.offset, &extent.data)).collect()
        }
        Change::Provision(range) => vec![WriteOp::WriteZeros(range.clone())],
        Change::Zero(range) => vec![WriteOp::Zero(range.clone())],
        Change::Truncate(length) => vec![WriteOp::Truncate(*length)],
        Change::Remove => vec![WriteOp::Remove],
    }
}

fn ops(change: &Change, if_absent: IfAbsent, compression: Compression) -> Vec<WriteOp<'_>> {
    // A zero past the stored end would change nothing, although the object map now says that the object has changed.
    // `rbd object-map check` would flag the map as invalid for that. A hint counts as a change.
    let hint = WriteOp::Hint(compression);
    let mut ops = match (if_absent, change) {
        (IfAbsent::Create, Change::Zero(_) | Change::Truncate(_)) => vec![hint],
        (_, Change::Zero(_) | Change::Truncate(_)) => vec![WriteOp::AssertExists, hint],
        (IfAbsent::Refuse, _) => vec![WriteOp::AssertExists],
        // The method `sparse_copyup` does the same, but takes all the data in one buffer, which costs two more copies.
        (_, Change::CopyUp(_)) => vec![WriteOp::CreateNew],
        _ => Vec::new(),
    };
    // It applies to what is written after it.
    if compression != Compression::Unknown
        && matches!(change, Change::Write(_) | Change::Provision(_) | Change::CopyUp(_))
    {
        ops.push(WriteOp::Hint(compression));
    }
    ops.extend(plain_ops(change));
    ops
}

#[async_trait(?Send)]
impl Objects for DataObjects {
    async fn read(&self, object: u64, range: Range<u64>) -> Result<Option<Bytes>> {
        let name = self.name(object)?;
        let _entered = self.cluster().in_flight_limit().enter(ThrottleClass::Read, range.end - range.start).await;
        let (pool, from) = (self.pool(), self.read_policy());
        let data = match self.unchanged_since.get() {
            Some(since) => pool.read_dated(&name, range, from).await.map(|(data, modified)| {
                self.late_reads.update(|count| count + u64::from(modified > since));
                data
            }),
            None => pool.read(&name, range, from).await,
        };
        data.unless(Kind::NotFound).context(|| format!("cannot read {name:?}"))
    }

    async fn change(&self, object: u64, change: Change, if_absent: IfAbsent) -> Result<bool> {
        let Change::Write(extents) = change else { return self.operate(object, change, if_absent).await };
        let operations =
            group_without_gaps(extents).into_iter().map(|group| self.operate(object, Change::Write(group), if_absent));
        Ok(finish_all(operations).await?.into_iter().all(|applied| applied))
    }

    fn has_snapshots(&self) -> bool {
        !self.view.borrow().snapshots.ids.is_empty()
    }

    fn stall(&self) -> Option<String> {
        self.cluster().stall()
    }

    async fn exists(&self, object: u64) -> Result<bool> {
        let name = self.name(object)?;
        let _entered = self.cluster().in_flight_limit().enter(ThrottleClass::Read, 0).await;
        Ok(self.pool().probe(&name).await.unless(Kind::NotFound).context(|| format!("cannot find {name:?}"))?.is_some())
    }

    async fn length(&self, object: u64) -> Result<Option<u64>> {
        Ok(self.own_stat(object).await?.map(|stat| stat.bytes))
    }

    async fn exists_in(&self, object: u64, snapshot: u64) -> Result<bool> {
        Ok(self.stat(object, snapshot).await?.is_some())
    }

    /// RADOS answers a write only once it is durable. But one that has timed out must not arrive after a snapshot or in
    /// another writer's turn.
    async fn sync(&self) -> Result<()> {
        let timed_out = self.timed_out.borrow().clone();
        for (object, since) in timed_out {
            let name = self.name(object)?;
            self.pool()
                .probe_after_writes(&name)
                .await
                .unless(Kind::NotFound)
                .context(|| format!("a write to {name:?} may still land"))?;
            self.timed_out.borrow_mut().retain(|other, latest| (*other, *latest) != (object, since));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_operation_has_a_gap_within_a_page() {
        let groups = |ranges: &[(u64, usize)]| -> Vec<Vec<u64>> {
            let extents = ranges.iter().map(|&(offset, length)| Extent { offset, data: vec![1; length].into() });
            group_without_gaps(extents.collect())
                .iter()
                .map(|group| group.iter().map(|extent| extent.offset).collect())
                .collect()
        };
        assert_eq!(groups(&[(32768, 512), (34304, 512)]), [[32768], [34304]]);
        assert_eq!(groups(&[(0, 512), (512, 3584), (8192, 1), (12288, 4096)]), [[0, 512, 8192, 12288]]);
        assert_eq!(groups(&[(0, 4097), (4098, 1), (8191, 2), (12288, 1)]), [&[0, 12288][..], &[4098], &[8191]]);
    }
}
