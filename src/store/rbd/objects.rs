//! An image's data objects in RADOS.

use std::cell::RefCell;
use std::ffi::CString;
use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;

use super::codec::object_name;
use super::header::Shape;
use super::{HEAD, Header};
use crate::error::{Context, Kind, Result};
use crate::store::rados::{Cluster, Lane, Pool, SnapContext, Step, View};
use crate::store::{Change, Objects};

/// The data of the head or of one snapshot.
pub struct DataObjects {
    header: Header,
    pool_id: i64,
    prefix: String,
    /// Replaced whenever the image's snapshots change.
    pool: RefCell<Pool>,
}

impl DataObjects {
    /// The objects of `snapshot`, or of the head, whose writes are to preserve `snapshots`.
    pub fn new(header: &Header, shape: Shape, snapshot: u64, snapshots: &SnapContext) -> Result<Self> {
        let view = if snapshot == HEAD { View::Preserving(snapshots) } else { View::Snapshot(snapshot) };
        let pool = header.open_pool(shape.data_pool, view).context(|| "cannot open the image's data pool")?;
        Ok(Self { header: header.clone(), pool_id: shape.data_pool, prefix: shape.prefix, pool: pool.into() })
    }

    /// Makes the head's writes from now on preserve `snapshots`.
    pub fn preserve(&self, snapshots: &SnapContext) -> Result<()> {
        self.pool.replace(self.header.open_pool(self.pool_id, View::Preserving(snapshots))?);
        Ok(())
    }

    fn name(&self, object: u64) -> Result<CString> {
        object_name(format!("{}.{object:016x}", self.prefix))
    }

    fn cluster(&self) -> &'static Cluster {
        self.header.pool.cluster()
    }

    fn pool(&self) -> Pool {
        self.pool.borrow().clone()
    }
}

#[async_trait(?Send)]
impl Objects for DataObjects {
    async fn read(&self, object: u64, range: Range<u64>) -> Result<Option<Bytes>> {
        let name = self.name(object)?;
        let _permit = self.cluster().enter(Lane::Read, range.end - range.start).await;
        self.pool().read(&name, range).await.unless(Kind::NotFound).context(|| format!("cannot read {name:?}"))
    }

    async fn change(&self, object: u64, change: Change) -> Result<()> {
        let name = self.name(object)?;
        let (lane, bytes, steps) = match &change {
            Change::Write(extents) => (
                Lane::Write,
                extents.iter().map(|extent| extent.data.len() as u64).sum(),
                extents.iter().map(|extent| Step::Write(extent.offset, &extent.data)).collect(),
            ),
            Change::Provision(range) => (Lane::Write, range.end - range.start, vec![Step::WriteZeros(range.clone())]),
            Change::Zero(range) => (Lane::Free, 0, vec![Step::Zero(range.clone())]),
            Change::Truncate(length) => (Lane::Free, 0, vec![Step::Truncate(*length)]),
            Change::Remove => (Lane::Free, 0, vec![Step::Remove]),
        };
        let _permit = self.cluster().enter(lane, bytes).await;
        let landed = self.pool().write(&name, &steps);
        // librados has made its own copy.
        drop(steps);
        drop(change);
        match (landed.await, lane) {
            (Err(error), Lane::Free) if error.kind() == Kind::NotFound => Ok(()),
            (result, _) => result.context(|| format!("cannot write {name:?}")),
        }
    }

    async fn exists(&self, object: u64) -> Result<bool> {
        let name = self.name(object)?;
        let _permit = self.cluster().enter(Lane::Read, 0).await;
        Ok(self.pool().probe(&name).await.unless(Kind::NotFound).context(|| format!("cannot find {name:?}"))?.is_some())
    }

    /// RADOS answers a write only once it is durable.
    async fn sync(&self) -> Result<()> {
        Ok(())
    }
}
