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
    // SAFETY: `operation` is a live box that exactly one call of `finish` frees: the callback's if librados took the
    // completion, or else the one here.
    unsafe {
        let start = |completion| start(&raw mut (*operation).cells, completion);
        if let Err(code) = Completion::start(cluster, Some(on_complete::<C>), operation.cast(), start) {
            finish(operation, code, 0);
        }
    }
    Submitted { cluster, completed }
}

/// Submits an operation that has no cells and no callback. If that succeeds, it ends only through its [`Polled`].
///
/// # Safety
/// `start` must either fail or pass the completion to librados.
pub(super) unsafe fn submit_polled(
    cluster: &'static Librados,
    start: impl FnOnce(rados_completion_t) -> c_int,
) -> (Submitted<()>, Option<Polled>) {
    let (done, completed) = oneshot::channel();
    // SAFETY: the caller's promise, and there is no callback.
    let polled = match unsafe { Completion::start(cluster, None, ptr::null_mut(), start) } {
        Ok(completion) => Some(Polled { completion, done }),
        Err(code) => {
            let _ = done.send((code, 0, ()));
            None
        }
    };
    (Submitted { cluster, completed }, polled)
}

/// Our reference to a completion. librados holds its own until the operation has ended.
struct Completion(rados_completion_t);

impl Completion {
    /// Makes one for `start`, unless we are fenced. After an error, the callback never runs.
    ///
    /// # Safety
    /// `callback` can be called with `argument`, once and on any thread.
    unsafe fn start(
        cluster: &Librados,
        callback: rados_callback_t,
        argument: *mut c_void,
        start: impl FnOnce(rados_completion_t) -> c_int,
    ) -> Result<Self, c_int> {
        let checked = |code| if code < 0 { Err(code) } else { Ok(()) };
        cluster.check(0).map_err(|_| -nix::libc::ESHUTDOWN)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the caller's promise, and `handle` is a place for the result.
        checked(unsafe { rados_aio_create_completion(argument, callback, None, &mut handle) })?;
        let completion = Self(handle);
        checked(start(handle)).map(|()| completion)
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and is released once.
        unsafe { rados_aio_release(self.0) }
    }
}

/// An operation in flight that has no callback.
pub(super) struct Polled {
    completion: Completion,
    done: oneshot::Sender<(c_int, u64, ())>,
}

impl Polled {
    /// Passes on its result if it has ended. Gives it back if it has not, unless nobody waits for it any more.
    pub fn poll(self) -> Option<Self> {
        // SAFETY: the completion is live, and librados locks it for these calls.
        unsafe {
            if rados_aio_is_complete(self.completion.0) == 0 {
                return (!self.done.is_closed()).then_some(self);
            }
            let _ = self.done.send((rados_aio_get_return_value(self.completion.0), 0, ()));
        }
        None
    }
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
