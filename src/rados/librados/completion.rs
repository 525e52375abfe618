//! Turns librados's callbacks into futures.
//!
//! librados writes an operation's results through pointers, at any time until its callback runs. So the *cells* that
//! they point to belong to the operation, not to the future: dropping the future frees nothing that librados can reach.

use std::ffi::{c_char, c_int, c_void};
use std::{ptr, slice};

use bytes::Bytes;
use ceph::rados::*;
use tokio::sync::oneshot;

use super::client::Librados;
use super::ioctx::PoolHandle;
use super::rados_aio_get_version;
use crate::support::error::Result;

struct Submission<C> {
    cells: C,
    /// A pending read does not keep its context alive by itself.
    _pool: PoolHandle,
    done: oneshot::Sender<(c_int, u64, C)>,
}

/// Submits an operation now.
///
/// # Safety
/// `start` gets the cells, which stay in place until then, and the completion. It must either fail or pass the
/// completion to librados, after which it must not touch the cells.
pub(super) unsafe fn submit<C: Send + 'static>(
    pool: &PoolHandle,
    cells: C,
    start: impl FnOnce(*mut C, rados_completion_t) -> c_int,
) -> Submitted<C> {
    let cluster = pool.client();
    let (done, completed) = oneshot::channel();
    let operation = Box::into_raw(Box::new(Submission { cells, _pool: pool.clone(), done }));
    let mut completion = ptr::null_mut();
    // SAFETY: `operation` is a live box that exactly one call of `finish` frees: the callback's if librados took the
    // completion, or else the one here. librados holds its own reference to a completion that it took.
    unsafe {
        let mut code = -nix::libc::ESHUTDOWN;
        if cluster.check(0).is_ok() {
            code = rados_aio_create_completion(operation.cast(), Some(on_complete::<C>), None, &mut completion);
        }
        if code >= 0 {
            code = start(&raw mut (*operation).cells, completion);
            rados_aio_release(completion);
        }
        if code < 0 {
            finish(operation, code, 0);
        }
    }
    Submitted { cluster, completed }
}

/// An operation in flight.
pub(super) struct Submitted<C> {
    cluster: &'static Librados,
    completed: oneshot::Receiver<(c_int, u64, C)>,
}

impl<C> Submitted<C> {
    /// Its result, and its cells. A fence does not wait for those.
    pub async fn outcome(self) -> Result<(Result<()>, C)> {
        self.versioned_outcome().await.map(|(result, cells)| (result.map(drop), cells))
    }

    /// The same, and a success gives the object's version.
    pub async fn versioned_outcome(self) -> Result<(Result<u64>, C)> {
        let (code, version, cells) =
            self.cluster.unless_fenced(self.completed).await?.expect("every operation finishes");
        Ok((self.cluster.check(code).map(|()| version), cells))
    }
}

extern "C" fn on_complete<C>(completion: rados_completion_t, operation: *mut c_void) {
    // SAFETY: librados calls this once, with a live completion and the box that `submit` gave it.
    unsafe { finish::<C>(operation.cast(), rados_aio_get_return_value(completion), rados_aio_get_version(completion)) }
}

/// # Safety
/// `operation` comes from `submit`, and librados is done with it.
unsafe fn finish<C>(operation: *mut Submission<C>, code: c_int, version: u64) {
    // SAFETY: the caller's promise.
    let Submission { cells, done, .. } = *unsafe { Box::from_raw(operation) };
    let _ = done.send((code, version, cells));
}

/// The place for a buffer that librados allocates.
pub(super) struct Output {
    pub data: *mut c_char,
    pub length: usize,
}

// SAFETY: the buffer is plain heap memory, owned by this value alone.
unsafe impl Send for Output {}

impl Output {
    pub fn new() -> Self {
        Self { data: ptr::null_mut(), length: 0 }
    }

    pub fn to_bytes(&self) -> Bytes {
        // SAFETY: librados has set both fields or neither.
        Bytes::copy_from_slice(unsafe { borrow(self.data.cast(), self.length) })
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // SAFETY: the pointer is librados's allocation or null, and it accepts both.
        unsafe { rados_buffer_free(self.data) }
    }
}

/// # Safety
/// `data` is null, or points to `length` bytes that stay as they are for `'a`.
pub(super) unsafe fn borrow<'a>(data: *const u8, length: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if data.is_null() { &[] } else { unsafe { slice::from_raw_parts(data, length) } }
}
