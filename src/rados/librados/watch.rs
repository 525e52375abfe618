//! Watching an object, and notifying its watchers.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_int, c_void};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use ceph::rados::*;
use nix::errno::Errno;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::completion::{Output, borrow, submit};
use super::pool::Pool;
use super::{rados_aio_notify, rados_watch3};
use crate::support::error::{Context, Kind, Result};

/// What a watch reports.
pub enum WatchEvent {
    /// Somebody waits for our acknowledgement.
    Notified(Notification),
    /// The watch is gone, and notifications may have been missed.
    Lost(Errno),
}

/// One notification.
pub struct Notification {
    id: u64,
    handle: u64,
    /// The sender's global id.
    pub sender: u64,
    /// What was sent.
    pub payload: Bytes,
}

type Sink = UnboundedSender<WatchEvent>;

/// A watch on one object, which can be registered again after it was lost.
#[derive(Clone)]
pub struct Watch {
    pool: Pool,
    /// The one that it was last registered on.
    object: Rc<RefCell<CString>>,
    /// Never freed, since a callback may still be queued after the watch has ended.
    sink: &'static Sink,
}

impl Watch {
    /// A watch that is not registered yet, and where its events will arrive.
    pub fn new(pool: Pool) -> (Self, UnboundedReceiver<WatchEvent>) {
        let (sink, events) = unbounded_channel();
        (Self { pool, object: Rc::default(), sink: Box::leak(Box::new(sink)) }, events)
    }

    /// Registers it with the OSD, which keeps it for `timeout` after it has last heard from us.
    pub async fn register(&self, object: &CStr, timeout: Duration) -> Result<Registration> {
        self.object.replace(object.into());
        let (sink, seconds) = (self.sink, timeout.as_secs() as u32);
        let registered = self.pool.blocking(object, move |pool, object| {
            let (mut handle, sink) = (0, std::ptr::from_ref(sink).cast_mut().cast());
            // SAFETY: the context is live, and the callbacks only read the sink, which lives for ever.
            let code = unsafe {
                rados_watch3(
                    pool.handle(),
                    object.as_ptr(),
                    &mut handle,
                    Some(on_notify),
                    Some(on_error),
                    seconds,
                    sink,
                )
            };
            pool.cluster().check(code).map(|()| Registration(handle))
        });
        registered.await.context(|| "cannot watch the image's header")
    }

    /// How long ago the OSD was last known to have a registration, or `None` if it is lost.
    pub fn age(&self, registration: &Registration) -> Option<Duration> {
        // SAFETY: the handle is an address inside librados, which stays valid until `unregister`.
        let milliseconds = unsafe { rados_watch_check(self.pool.handle(), registration.0) };
        milliseconds.try_into().ok().map(Duration::from_millis)
    }

    /// Ends a registration, working or lost. Only a client that is fenced gets an error.
    pub async fn unregister(&self, registration: Registration) -> Result<()> {
        let object = self.object.borrow().clone();
        let ended = self.pool.blocking(&object, move |pool, _| {
            // SAFETY: the handle is an address inside librados, and `Registration` is ended only once.
            pool.cluster().check(unsafe { rados_unwatch2(pool.handle(), registration.0) })
        });
        ended.await.or_else(|error| if error.kind() == Kind::Fenced { Err(error) } else { Ok(()) })
    }

    /// Answers a notification, without waiting. If that fails the sender times out, which it must expect anyway.
    pub fn acknowledge(&self, notification: &Notification, answer: &[u8]) {
        let name = self.object.borrow();
        let (io, object, length) = (self.pool.handle(), name.as_ptr(), answer.len() as c_int);
        // SAFETY: the context is live, the answer is copied, and the handle is only sent on, as a number.
        unsafe { rados_notify_ack(io, object, notification.id, notification.handle, answer.as_ptr().cast(), length) };
    }
}

/// Proof that a watch was registered and has not been ended.
pub struct Registration(u64);

impl Registration {
    /// The number by which other clients know the watch.
    pub fn handle(&self) -> u64 {
        self.0
    }
}

extern "C" fn on_notify(sink: *mut c_void, id: u64, handle: u64, sender: u64, data: *mut c_void, length: usize) {
    // SAFETY: `sink` is the one that `register` passed, and the payload is valid during this call.
    let (sink, payload) = unsafe { (&*sink.cast::<Sink>(), Bytes::copy_from_slice(borrow(data.cast(), length))) };
    let _ = sink.send(WatchEvent::Notified(Notification { id, handle, sender, payload }));
}

extern "C" fn on_error(sink: *mut c_void, _handle: u64, code: c_int) {
    // SAFETY: `sink` is the one that `register` passed.
    let _ = unsafe { &*sink.cast::<Sink>() }.send(WatchEvent::Lost(Errno::from_raw(-code)));
}

impl Pool {
    /// Sends a notification now. The future gives the encoded list of who answered what, and who did not in time.
    pub fn notify(&self, object: &CStr, message: &[u8], time: Duration) -> impl Future<Output = Result<Bytes>> + use<> {
        let (first, length, millis) = (message.as_ptr().cast(), message.len() as c_int, time.as_millis() as u64);
        // SAFETY: the name and the message are copied, and the reply goes to a cell.
        let submitted = unsafe {
            submit(self, Output::new(), |reply, completion| {
                let (data, data_length) = (&raw mut (*reply).data, &raw mut (*reply).length);
                rados_aio_notify(self.handle(), object.as_ptr(), completion, first, length, millis, data, data_length)
            })
        };
        async {
            match submitted.outcome().await? {
                (Err(error), reply) if error.kind() != Kind::TimedOut || reply.length == 0 => Err(error),
                (_, reply) => Ok(reply.to_bytes()),
            }
        }
    }
}
