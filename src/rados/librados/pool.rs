//! Reads, writes and class methods on the objects of one pool.

use std::ffi::CStr;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use bytes::Bytes;
use ceph::rados::*;

use super::cluster::Cluster;
use super::completion::{Output, submit};
use super::stalls::InFlight;
use super::{c_string, rados_set_pool_full_try, rados_write_op_set_alloc_hint2, rados_write_op_writesame};
use crate::rados::{Call, ReadPolicy, SnapContext, Step, View};
use crate::support::error::{Context, Kind, Result};

/// librados sends the operation although the pool is full, and the OSD refuses it if it needs space.
const FULL_TRY: i32 = 64;
/// The OSD queues the read as it does a write. Others may pass a write that waits for a scrub or a recovery.
const ORDER_READS_WRITES: i32 = 4;
const BALANCE_READS: i32 = 1;
const LOCALIZE_READS: i32 = 2;

/// An I/O context: a pool, a namespace and a view. It never changes, since librados reads those without a lock.
#[derive(Clone)]
pub struct Pool(Arc<IoContext>);

struct IoContext {
    handle: rados_ioctx_t,
    cluster: &'static Cluster,
    id: i64,
}

// SAFETY: completions and blocking threads hold contexts. One that is not modified may be used from any thread.
unsafe impl Send for IoContext {}
// SAFETY: as above.
unsafe impl Sync for IoContext {}

impl Drop for IoContext {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and every operation holds a reference until it completes.
        unsafe { rados_ioctx_destroy(self.handle) }
    }
}

impl Pool {
    /// A context on the pool with this id.
    pub fn open(cluster: &'static Cluster, id: i64, namespace: &str, view: View) -> Result<Self> {
        let namespace = c_string(namespace)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the cluster is connected, and `handle` is a place for the result.
        cluster.check(unsafe { rados_ioctx_create2(cluster.handle, id, &mut handle) })?;
        let pool = Self(Arc::new(IoContext { handle, cluster, id }));
        // SAFETY: nobody else has the new context yet. librados copies the namespace and the ids, and changes neither.
        unsafe {
            rados_ioctx_set_namespace(handle, namespace.as_ptr());
            match view {
                View::Plain => {}
                View::EvenIfFull => rados_set_pool_full_try(handle),
                View::Snapshot(id) => rados_ioctx_snap_set_read(handle, id),
                View::Preserving(SnapContext { sequence, ids }) => {
                    let (first, count) = (ids.as_ptr().cast_mut(), ids.len() as i32);
                    cluster.check(rados_ioctx_selfmanaged_snap_set_write_ctx(handle, *sequence, first, count))?;
                }
            }
        }
        Ok(pool)
    }

    /// The cluster that it belongs to.
    pub fn cluster(&self) -> &'static Cluster {
        self.0.cluster
    }

    pub(super) fn handle(&self) -> rados_ioctx_t {
        self.0.handle
    }

    fn enter(&self, object: &CStr) -> InFlight<'static> {
        self.cluster().stalls.enter(self.0.id, object)
    }

    /// Runs a call on `object` that blocks.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        object: &CStr,
        call: impl FnOnce(&Self, &CStr) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (pool, name, _in_flight) = (self.clone(), object.to_owned(), self.enter(object));
        self.cluster().blocking(move || call(&pool, &name)).await
    }

    /// Submits a write now. It has landed, and is durable, when the future ends. While the pool is full, it waits.
    pub fn write(&self, object: &CStr, steps: &[Step]) -> impl Future<Output = Result<()>> + use<> {
        self.submit_write(object, steps, 0)
    }

    /// The same, but in a full pool it waits only if it needs more space.
    pub async fn write_even_if_full(&self, object: &CStr, steps: &[Step<'_>]) -> Result<()> {
        match self.submit_write(object, steps, FULL_TRY).await.unless(Kind::NoSpace)? {
            Some(()) => Ok(()),
            None => self.write(object, steps).await,
        }
    }

    fn submit_write(&self, object: &CStr, steps: &[Step], flags: i32) -> impl Future<Output = Result<()>> + use<> {
        // SAFETY: each step's data is copied as it is added, the operation is released only after it was submitted,
        // and no step has a result to write.
        let submitted = unsafe {
            submit(self, (), |_, completion| {
                let op = rados_create_write_op();
                steps.iter().for_each(|step| add(op, step));
                let code =
                    rados_aio_write_op_operate(op, self.handle(), completion, object.as_ptr(), ptr::null_mut(), flags);
                rados_release_write_op(op);
                code
            })
        };
        let in_flight = self.enter(object);
        async {
            let _in_flight = in_flight;
            submitted.outcome().await?.0
        }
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
        let (result, cells) = submitted.outcome().await?;
        result.map(|()| cells)
    }

    /// Exactly the bytes of `range`, with zeros past the object's end.
    pub async fn read(&self, object: &CStr, range: Range<u64>, from: ReadPolicy) -> Result<Bytes> {
        let flags = match from {
            ReadPolicy::Primary => 0,
            ReadPolicy::Balance => BALANCE_READS,
            ReadPolicy::Localize => LOCALIZE_READS,
        };
        let length = (range.end - range.start) as usize;
        // To librados, no bytes means all of them.
        if length == 0 {
            return Ok(Bytes::new());
        }
        // SAFETY: the buffer has room for `length` bytes, and it and the count are cells.
        let read = unsafe {
            self.query(object, flags, (Vec::<u8>::with_capacity(length), 0), |op, cells| {
                let (buffer, count) = ((*cells).0.as_mut_ptr().cast(), &raw mut (*cells).1);
                rados_read_op_read(op, range.start, length, buffer, count, ptr::null_mut());
            })
        };
        let (mut data, count) = read.await?;
        // SAFETY: this spares clearing the buffer first. librados has filled `count` bytes of it.
        unsafe { data.set_len(count.min(length)) };
        data.resize(length, 0);
        Ok(data.into())
    }

    /// Makes and removes a snapshot of the kind that RBD uses, which fails in a pool that has the other kind.
    pub async fn try_snapshot(&self) -> Result<()> {
        let (pool, mut id) = (self.clone(), 0);
        // SAFETY: the context is live, and `id` is a place for the result.
        let made = self.cluster().blocking(move || unsafe {
            pool.cluster().check(rados_ioctx_selfmanaged_snap_create(pool.handle(), &mut id))?;
            pool.cluster().check(rados_ioctx_selfmanaged_snap_remove(pool.handle(), id))
        });
        made.await
    }

    /// The value of a small extended attribute, if the object has it.
    pub async fn attribute(&self, object: &CStr, name: &'static CStr) -> Result<Option<Vec<u8>>> {
        let value = self.blocking(object, move |pool, object| {
            let mut value = vec![0; 4096];
            // SAFETY: the context is live, and the buffer is passed with its length.
            let length = unsafe {
                rados_getxattr(pool.handle(), object.as_ptr(), name.as_ptr(), value.as_mut_ptr().cast(), value.len())
            };
            if length == -nix::libc::ENODATA {
                return Ok(None);
            }
            pool.cluster().check(length)?;
            value.truncate(length as usize);
            Ok(Some(value))
        });
        value.await
    }

    /// When it was last changed, watched or unwatched, in seconds of the clock of the client that did it.
    pub async fn modified(&self, object: &CStr) -> Result<i64> {
        // SAFETY: the time is a cell, and the size is declined.
        unsafe { self.query(object, 0, 0, |op, time| rados_read_op_stat(op, ptr::null_mut(), time, ptr::null_mut())) }
            .await
    }

    /// Fails with `NotFound` unless the object exists.
    pub async fn probe(&self, object: &CStr) -> Result<()> {
        // SAFETY: the step has no result to write.
        unsafe { self.query(object, 0, (), |op, _| rados_read_op_assert_exists(op)) }.await
    }

    /// The same, and it is answered only after every write of ours that has reached the object.
    pub async fn probe_after_writes(&self, object: &CStr) -> Result<()> {
        // SAFETY: the step has no result to write.
        unsafe { self.query(object, ORDER_READS_WRITES | FULL_TRY, (), |op, _| rados_read_op_assert_exists(op)) }.await
    }

    /// Calls methods that only read, all on the same version of the object, and gives their outputs.
    pub async fn call<const N: usize>(&self, object: &CStr, calls: [Call; N]) -> Result<[Bytes; N]> {
        // SAFETY: the names and the inputs are copied, and the outputs are cells.
        let outputs = unsafe {
            self.query(object, 0, [(); N].map(|()| Output::new()), |op, outputs| {
                for (index, Call { class, method, input }) in calls.iter().enumerate() {
                    let (data, length) = (&raw mut (*outputs)[index].data, &raw mut (*outputs)[index].length);
                    let (class, method, first) = (class.as_ptr(), method.as_ptr(), input.as_ptr().cast());
                    rados_read_op_exec(op, class, method, first, input.len(), data, length, ptr::null_mut());
                }
            })
        };
        Ok(outputs.await.context(|| object.to_string_lossy())?.map(|output| output.to_bytes()))
    }
}

/// # Safety
/// `op` is live.
unsafe fn add(op: rados_write_op_t, step: &Step) {
    static ZEROS: [u8; 4096] = [0; _];
    // SAFETY: the caller's promise, and librados copies what these pointers point to before it returns.
    unsafe {
        match step {
            Step::AssertExists => rados_write_op_assert_exists(op),
            Step::Hint(compression) => rados_write_op_set_alloc_hint2(op, 0, 0, *compression as u32),
            Step::CreateNew => rados_write_op_create(op, 1, ptr::null()),
            Step::Write(offset, data) => rados_write_op_write(op, data.as_ptr().cast(), data.len(), *offset),
            Step::WriteZeros(range) => {
                // The length of a repeated write must be a multiple of its pattern's.
                let length = (range.end - range.start) as usize;
                let rest = length % ZEROS.len();
                if rest > 0 {
                    rados_write_op_write(op, ZEROS.as_ptr().cast(), rest, range.end - rest as u64);
                }
                if length > rest {
                    rados_write_op_writesame(op, ZEROS.as_ptr().cast(), ZEROS.len(), length - rest, range.start);
                }
            }
            Step::Zero(range) => rados_write_op_zero(op, range.start, range.end - range.start),
            Step::Truncate(length) => rados_write_op_truncate(op, *length),
            Step::Remove => rados_write_op_remove(op),
            Step::SetAttribute(name, value) => {
                rados_write_op_setxattr(op, name.as_ptr(), value.as_ptr().cast(), value.len())
            }
            Step::RemoveAttribute(name) => rados_write_op_rmxattr(op, name.as_ptr()),
            Step::Call(Call { class, method, input }) => {
                let first = input.as_ptr().cast();
                rados_write_op_exec(op, class.as_ptr(), method.as_ptr(), first, input.len(), ptr::null_mut());
            }
        }
    }
}
