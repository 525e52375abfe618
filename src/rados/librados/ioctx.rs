//! [`IoCtx`]: reads, writes and class methods on the objects of one pool.

use std::ffi::CStr;
use std::ops::Range;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use ceph::rados::*;
use futures_util::future::LocalBoxFuture;
use tokio::sync::mpsc::UnboundedReceiver;

use super::client::Librados;
use super::completion::{Output, Submitted, submit, submit_polled};
use super::stalls::InFlight;
use super::write_group::WriteGroup;
use super::{c_string, lockers, rados_set_pool_full_try, snap_set, watch, write_op};
use crate::rados::{
    Call, Cluster, IoCtx, Locker, ObjectStat, ReadPolicy, Revisions, SnapContext, View, Watch, WatchEvent, WriteOp,
};
use crate::support::error::{Context, Kind, Result};

/// librados sends the operation although the pool is full, and the OSD refuses it if it needs space.
const FULL_TRY: i32 = 64;
/// The OSD queues the read as it does a write. Others may pass a write that waits for a scrub or a recovery.
const ORDER_READS_WRITES: i32 = 4;
const BALANCE_READS: i32 = 1;
const LOCALIZE_READS: i32 = 2;
/// The snapshot id that stands for all revisions.
const SNAP_DIR: u64 = u64::MAX;

/// An I/O context: a pool, a namespace and a view. It never changes, since librados reads those without a lock.
#[derive(Clone)]
pub struct PoolHandle(Arc<IoContext>);

struct IoContext {
    handle: rados_ioctx_t,
    cluster: &'static Librados,
    id: i64,
    write_group: WriteGroup,
}

// SAFETY: completions and blocking threads hold contexts. One that is not modified may be used from any thread,
// and so may the completions in its group.
unsafe impl Send for IoContext {}
// SAFETY: as above.
unsafe impl Sync for IoContext {}

impl Drop for IoContext {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and every operation holds a reference until it completes: ours, or for a
        // grouped write librados's own.
        unsafe { rados_ioctx_destroy(self.handle) }
    }
}

impl PoolHandle {
    /// A context on the pool with this id.
    pub fn open(cluster: &'static Librados, id: i64, namespace: &str, view: View) -> Result<Self> {
        let namespace = c_string(namespace)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the cluster is connected, and `handle` is a place for the result.
        cluster.check(unsafe { rados_ioctx_create2(cluster.handle, id, &mut handle) })?;
        let pool = Self(Arc::new(IoContext { handle, cluster, id, write_group: WriteGroup::default() }));
        // SAFETY: nobody else has the new context yet. librados copies the namespace and the ids, and changes neither.
        unsafe {
            rados_ioctx_set_namespace(handle, namespace.as_ptr());
            match view {
                View::Plain => {}
                View::EvenIfFull => rados_set_pool_full_try(handle),
                View::Snapshot(id) => rados_ioctx_snap_set_read(handle, id),
                View::Revisions => rados_ioctx_snap_set_read(handle, SNAP_DIR),
                View::Preserving(SnapContext { sequence, ids }) => {
                    let (first, count) = (ids.as_ptr().cast_mut(), ids.len() as i32);
                    cluster.check(rados_ioctx_selfmanaged_snap_set_write_ctx(handle, *sequence, first, count))?;
                }
            }
        }
        Ok(pool)
    }

    /// The cluster that it belongs to.
    pub fn client(&self) -> &'static Librados {
        self.0.cluster
    }

    pub(super) fn handle(&self) -> rados_ioctx_t {
        self.0.handle
    }

    pub(super) fn write_group(&self) -> &WriteGroup {
        &self.0.write_group
    }

    fn enter(&self, object: &CStr) -> InFlight<'static> {
        self.client().stalls.enter(self.0.id, object)
    }

    /// Runs a call on `object` that blocks.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        object: &CStr,
        call: impl FnOnce(&Self, &CStr) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (pool, name, _in_flight) = (self.clone(), object.to_owned(), self.enter(object));
        self.client().blocking(move || call(&pool, &name)).await
    }

    fn submit_write(&self, object: &CStr, ops: &[WriteOp], flags: i32) -> impl Future<Output = Result<()>> + use<> {
        // SAFETY: the context and the completion are live, and no step has a result to write.
        let submitted =
            unsafe { submit(self, (), |_, completion| write_op::start(self.handle(), object, ops, flags, completion)) };
        self.await_write(object, submitted)
    }

    fn await_write(&self, object: &CStr, submitted: Submitted<()>) -> impl Future<Output = Result<()>> + use<> {
        let in_flight = self.enter(object);
        async {
            let _in_flight = in_flight;
            submitted.outcome().await?.0
        }
    }

    /// The time is 0 unless it `is_dated`.
    async fn read_data(
        &self,
        object: &CStr,
        range: Range<u64>,
        from: ReadPolicy,
        is_dated: bool,
    ) -> Result<(Bytes, i64)> {
        let flags = match from {
            ReadPolicy::Primary => 0,
            ReadPolicy::Balance => BALANCE_READS,
            ReadPolicy::Localize => LOCALIZE_READS,
        };
        let length = (range.end - range.start) as usize;
        // To librados, no bytes means all of them.
        if length == 0 {
            return Ok((Bytes::new(), 0));
        }
        // SAFETY: the buffer has room for `length` bytes, and it, the count and the time are cells.
        let read = unsafe {
            self.query(object, flags, (Vec::<u8>::with_capacity(length), 0, 0), |op, cells| {
                let (buffer, count) = ((*cells).0.as_mut_ptr().cast(), &raw mut (*cells).1);
                rados_read_op_read(op, range.start, length, buffer, count, ptr::null_mut());
                if is_dated {
                    rados_read_op_stat(op, ptr::null_mut(), &raw mut (*cells).2, ptr::null_mut());
                }
            })
        };
        let (mut data, count, time) = read.await?;
        // SAFETY: this spares clearing the buffer first. librados has filled `count` bytes of it.
        unsafe { data.set_len(count.min(length)) };
        data.resize(length, 0);
        Ok((data.into(), time))
    }

    /// Runs a read operation.
    ///
    /// # Safety
    /// `build` adds its steps, whose results must point nowhere but into the cells.
    async unsafe fn query<C: Send + 'static>(
        &self,
        object: &CStr,
        flags: i32,
        cells: C,
        build: impl FnOnce(rados_read_op_t, *mut C),
    ) -> Result<C> {
        // SAFETY: the caller's promise.
        unsafe { self.versioned_query(object, flags, cells, build) }.await.map(|(cells, _)| cells)
    }

    /// The same, and it also gives the object's version.
    ///
    /// # Safety
    /// As above.
    async unsafe fn versioned_query<C: Send + 'static>(
        &self,
        object: &CStr,
        flags: i32,
        cells: C,
        build: impl FnOnce(rados_read_op_t, *mut C),
    ) -> Result<(C, u64)> {
        // SAFETY: the operation is released only after it was submitted, and the name outlives the call.
        let submitted = unsafe {
            submit(self, cells, |cells, completion| {
                let op = rados_create_read_op();
                build(op, cells);
                let code = rados_aio_read_op_operate(op, self.handle(), completion, object.as_ptr(), flags);
                rados_release_read_op(op);
                code
            })
        };
        let _in_flight = self.enter(object);
        let (result, cells) = submitted.versioned_outcome().await?;
        result.map(|version| (cells, version))
    }
}

#[async_trait(?Send)]
impl IoCtx for PoolHandle {
    fn cluster(&self) -> &'static dyn Cluster {
        self.client()
    }

    fn write(&self, object: &CStr, ops: &[WriteOp]) -> LocalBoxFuture<'static, Result<()>> {
        Box::pin(self.submit_write(object, ops, 0))
    }

    fn write_grouped(&self, object: &CStr, ops: &[WriteOp]) -> LocalBoxFuture<'static, Result<()>> {
        // SAFETY: the context and the completion are live.
        let (submitted, polled) = unsafe {
            submit_polled(self.client(), |completion| write_op::start(self.handle(), object, ops, 0, completion))
        };
        if let Some(write) = polled {
            self.write_group().add(self, write);
        }
        Box::pin(self.await_write(object, submitted))
    }

    async fn write_even_if_full(&self, object: &CStr, ops: &[WriteOp<'_>]) -> Result<()> {
        match self.submit_write(object, ops, FULL_TRY).await.unless(Kind::NoSpace)? {
            Some(()) => Ok(()),
            None => self.write(object, ops).await,
        }
    }

    async fn read(&self, object: &CStr, range: Range<u64>, from: ReadPolicy) -> Result<Bytes> {
        self.read_data(object, range, from, false).await.map(|(data, _)| data)
    }

    async fn read_dated(&self, object: &CStr, range: Range<u64>, from: ReadPolicy) -> Result<(Bytes, i64)> {
        self.read_data(object, range, from, true).await
    }

    async fn allocate_snapshot(&self) -> Result<u64> {
        let (pool, mut id) = (self.clone(), 0);
        let allocated = self.client().blocking(move || {
            // SAFETY: the context is live, and `id` is a place for the result.
            pool.client().check(unsafe { rados_ioctx_selfmanaged_snap_create(pool.handle(), &mut id) }).map(|()| id)
        });
        allocated.await
    }

    async fn release_snapshot(&self, id: u64) -> Result<()> {
        let pool = self.clone();
        let released = self.client().blocking(move || {
            // SAFETY: the context is live.
            pool.client().check(unsafe { rados_ioctx_selfmanaged_snap_remove(pool.handle(), id) })
        });
        released.await
    }

    async fn roll_back(&self, object: &CStr, snapshot: u64) -> Result<()> {
        let rolled_back = self.blocking(object, move |pool, object| {
            // SAFETY: the context is live, and the name outlives the call.
            pool.client()
                .check(unsafe { rados_ioctx_selfmanaged_snap_rollback(pool.handle(), object.as_ptr(), snapshot) })
        });
        rolled_back.await
    }

    async fn stat(&self, object: &CStr) -> Result<ObjectStat> {
        // SAFETY: the length is a cell, and the time is declined.
        let stat = unsafe {
            self.versioned_query(object, 0, 0, |op, bytes| {
                rados_read_op_stat(op, bytes, ptr::null_mut(), ptr::null_mut())
            })
        };
        stat.await.map(|(bytes, version)| ObjectStat { bytes, version })
    }

    async fn revisions(&self, object: &CStr) -> Result<Revisions> {
        let _thread = snap_set::THREADS.acquire().await;
        self.blocking(object, snap_set::list).await
    }

    async fn attribute(&self, object: &CStr, name: &'static CStr) -> Result<Option<Vec<u8>>> {
        let value = self.blocking(object, move |pool, object| {
            let mut value = vec![0; 4096];
            // SAFETY: the context is live, and the buffer is passed with its length.
            let length = unsafe {
                rados_getxattr(pool.handle(), object.as_ptr(), name.as_ptr(), value.as_mut_ptr().cast(), value.len())
            };
            if length == -nix::libc::ENODATA {
                return Ok(None);
            }
            pool.client().check(length)?;
            value.truncate(length as usize);
            Ok(Some(value))
        });
        value.await
    }

    async fn modified(&self, object: &CStr) -> Result<i64> {
        // SAFETY: the time is a cell, and the size is declined.
        unsafe { self.query(object, 0, 0, |op, time| rados_read_op_stat(op, ptr::null_mut(), time, ptr::null_mut())) }
            .await
    }

    async fn probe(&self, object: &CStr) -> Result<()> {
        // SAFETY: the step has no result to write.
        unsafe { self.query(object, 0, (), |op, _| rados_read_op_assert_exists(op)) }.await
    }

    async fn probe_after_writes(&self, object: &CStr) -> Result<()> {
        // SAFETY: the step has no result to write.
        unsafe { self.query(object, ORDER_READS_WRITES | FULL_TRY, (), |op, _| rados_read_op_assert_exists(op)) }.await
    }

    async fn call_all(&self, object: &CStr, calls: &[Call]) -> Result<Vec<Bytes>> {
        // SAFETY: the names and the inputs are copied, and the outputs are cells.
        let outputs = unsafe {
            self.query(object, 0, Vec::from_iter(calls.iter().map(|_| Output::new())), |op, outputs| {
                for (index, Call { class, method, input }) in calls.iter().enumerate() {
                    let output = (*outputs).as_mut_ptr().add(index);
                    let (data, length) = (&raw mut (*output).data, &raw mut (*output).length);
                    let (class, method, first) = (class.as_ptr(), method.as_ptr(), input.as_ptr().cast());
                    rados_read_op_exec(op, class, method, first, input.len(), data, length, ptr::null_mut());
                }
            })
        };
        Ok(outputs.await.context(|| object.to_string_lossy())?.iter().map(Output::to_bytes).collect())
    }

    async fn locker(&self, object: &CStr, name: &'static CStr) -> Result<Option<Locker>> {
        self.blocking(object, move |pool, object| lockers::first(pool, object, name)).await
    }

    fn watch(&self) -> (Rc<dyn Watch>, UnboundedReceiver<WatchEvent>) {
        watch::create(self.clone())
    }

    fn notify(&self, object: &CStr, message: &[u8], time: Duration) -> LocalBoxFuture<'static, Result<Bytes>> {
        Box::pin(watch::notify(self, object, message, time))
    }
}
