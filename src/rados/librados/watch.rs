//! Watching an object, and notifying its watchers.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_int, c_void};
use std::rc::{Rc, Weak};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use ceph::rados::*;
use nix::errno::Errno;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::completion::{Output, borrow, submit};
use super::ioctx::PoolHandle;
use super::{rados_aio_notify, rados_watch3};
use crate::rados::{Notification, Registration, Watch, WatchEvent};
use crate::support::error::{Context, Kind, Result};

/// What the callbacks write to.
struct Sink {
    events: UnboundedSender<WatchEvent>,
    /// The handles whose error librados has reported. It keeps those watches until we end them.
    failed: Mutex<BTreeSet<u64>>,
}

impl Sink {
    fn failed(&self) -> MutexGuard<'_, BTreeSet<u64>> {
        self.failed.lock().expect("no holder panics")
    }
}

thread_local! {
    /// Whether each handle in use has been given to a later watch.
    static IS_REUSED: RefCell<BTreeMap<u64, Weak<Cell<bool>>>> = RefCell::default();
}

/// A watch's handle, which is an address inside librados.
///
/// librados frees a watch without a word when its pool gets the `eio` flag or is deleted. The next watch or notification
/// may then have the same address, and would be ended in place of the first.
struct Handle {
    value: u64,
    is_reused: Rc<Cell<bool>>,
}

impl Handle {
    fn new(value: u64) -> Self {
        let is_reused = Rc::default();
        let earlier = IS_REUSED.with_borrow_mut(|all| {
            all.retain(|_, it| it.strong_count() > 0);
            all.insert(value, Rc::downgrade(&is_reused))
        });
        earlier.and_then(|it| it.upgrade()).inspect(|it| it.set(true));
        Self { value, is_reused }
    }

    /// `None` once it names another watch.
    fn get(&self) -> Option<u64> {
        (!self.is_reused.get()).then_some(self.value)
    }
}

struct WatchHandle {
    pool: PoolHandle,
    /// The one that it was last registered on.
    object: RefCell<CString>,
    /// Never freed, since a callback may still be queued after the watch has ended.
    sink: &'static Sink,
}

pub(super) fn create(pool: PoolHandle) -> (Rc<dyn Watch>, UnboundedReceiver<WatchEvent>) {
    let (events, receiver) = unbounded_channel();
    let sink = Box::leak(Box::new(Sink { events, failed: Mutex::default() }));
    (Rc::new(WatchHandle { pool, object: RefCell::default(), sink }), receiver)
}

#[async_trait(?Send)]
impl Watch for WatchHandle {
    async fn register(&self, object: &CStr, timeout: Duration) -> Result<Box<dyn Registration>> {
        self.object.replace(object.into());
        let (sink, seconds) = (self.sink, timeout.as_secs() as u32);
        let registered = self.pool.blocking(object, move |pool, object| {
            let (io, mut handle, sink) = (pool.handle(), 0, std::ptr::from_ref(sink).cast_mut().cast());
            // SAFETY: the context is live, and the callbacks only share the sink, which lives for ever.
            let code = unsafe {
                rados_watch3(io, object.as_ptr(), &mut handle, Some(on_notify), Some(on_error), seconds, sink)
            };
            pool.client().check(code).map(|()| handle)
        });
        let handle = Handle::new(registered.await.context(|| "cannot watch the image's header")?);
        let is_disconnected = Cell::new(false);
        Ok(Box::new(Registered { pool: self.pool.clone(), object: object.into(), handle, sink, is_disconnected }))
    }

    fn acknowledge(&self, notification: &Notification, answer: &[u8]) {
        let name = self.object.borrow();
        let (io, object, length) = (self.pool.handle(), name.as_ptr(), answer.len() as c_int);
        // SAFETY: the context is live, the answer is copied, and the handle is only sent on, as a number.
        unsafe { rados_notify_ack(io, object, notification.id, notification.handle, answer.as_ptr().cast(), length) };
    }
}

struct Registered {
    pool: PoolHandle,
    object: CString,
    handle: Handle,
    sink: &'static Sink,
    /// librados has said so, which it also says of a watch that it has freed.
    is_disconnected: Cell<bool>,
}

#[async_trait(?Send)]
impl Registration for Registered {
    fn handle(&self) -> u64 {
        self.handle.value
    }

    fn age(&self) -> Option<Duration> {
        let handle = self.handle.get().filter(|_| !self.is_disconnected.get())?;
        // SAFETY: we have not ended the watch, since `unregister` consumes this value.
        let milliseconds = unsafe { rados_watch_check(self.pool.handle(), handle) };
        self.is_disconnected.set(milliseconds == -(Errno::ENOTCONN as c_int));
        milliseconds.try_into().ok().map(Duration::from_millis)
    }

    async fn unregister(self: Box<Self>) -> Result<()> {
        let has_failed = self.sink.failed().remove(&self.handle.value);
        let is_freed = self.is_disconnected.get() && !has_failed;
        let Some(handle) = self.handle.get().filter(|_| !is_freed) else { return Ok(()) };
        let ended = self.pool.blocking(&self.object, move |pool, _| {
            // SAFETY: we have not ended the watch, and this is the last use of its handle.
            pool.client().check(unsafe { rados_unwatch2(pool.handle(), handle) })
        });
        ended.await.or_else(|error| if error.kind() == Kind::Fenced { Err(error) } else { Ok(()) })
    }
}

extern "C" fn on_notify(sink: *mut c_void, id: u64, handle: u64, sender: u64, data: *mut c_void, length: usize) {
    // SAFETY: `sink` is the one that `register` passed, and the payload is valid during this call.
    let (sink, payload) = unsafe { (&*sink.cast::<Sink>(), Bytes::copy_from_slice(borrow(data.cast(), length))) };
    let _ = sink.events.send(WatchEvent::Notified(Notification { id, handle, sender, payload }));
}

extern "C" fn on_error(sink: *mut c_void, handle: u64, code: c_int) {
    // SAFETY: `sink` is the one that `register` passed.
    let sink = unsafe { &*sink.cast::<Sink>() };
    sink.failed().insert(handle);
    let _ = sink.events.send(WatchEvent::Lost(Errno::from_raw(-code)));
}

pub(super) fn notify(
    pool: &PoolHandle,
    object: &CStr,
    message: &[u8],
    time: Duration,
) -> impl Future<Output = Result<Bytes>> + use<> {
    let (first, length, millis) = (message.as_ptr().cast(), message.len() as c_int, time.as_millis() as u64);
    // SAFETY: the name and the message are copied, and the reply goes to a cell.
    let submitted = unsafe {
        submit(pool, Output::new(), |reply, completion| {
            let (data, data_length) = (&raw mut (*reply).data, &raw mut (*reply).length);
            rados_aio_notify(pool.handle(), object.as_ptr(), completion, first, length, millis, data, data_length)
        })
    };
    async {
        match submitted.outcome().await? {
            (Err(error), reply) if error.kind() != Kind::TimedOut || reply.length == 0 => Err(error),
            (_, reply) => Ok(reply.to_bytes()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Handle;

    #[test]
    fn a_handle_is_void_once_a_later_watch_has_its_address() {
        let [first, other, second] = [8, 16, 8].map(Handle::new);
        assert_eq!([first.get(), other.get(), second.get()], [None, Some(16), Some(8)]);
        drop(first);
        let third = Handle::new(8);
        assert_eq!([second.get(), third.get()], [None, Some(8)]);
    }
}
