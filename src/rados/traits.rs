//! What the rest of the crate may ask of a cluster.

use std::ffi::CStr;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Call, InFlightLimit, Locker, Notification, ObjectStat, ReadPolicy, Revisions, View, WatchEvent, WriteOp};
use crate::support::error::{Error, Result};

/// The time at a client's machine.
pub trait Clock {
    /// Since the machine started. Unlike the timers of librados and Tokio, it goes on while the machine is suspended.
    fn now(&self) -> Duration;

    /// How much of that the machine has spent suspended.
    fn time_asleep(&self) -> Duration;

    /// Seconds since 1970.
    fn unix_seconds(&self) -> i64;
}

/// One client of a cluster. It lives until the process ends, because a shutdown can wait for its operations for ever.
#[async_trait(?Send)]
pub trait Cluster: Clock {
    /// The Ceph user, such as `client.admin`.
    fn user(&self) -> &str;

    /// Our global id: the N in `client.N`.
    fn instance(&self) -> u64;

    /// Our address, as blocklisting takes it.
    fn address(&self) -> Result<String>;

    /// The cluster's unique id.
    fn fsid(&self) -> Result<String>;

    /// The value of a Ceph option, which the monitors may have set.
    fn setting(&self, option: &CStr) -> Result<String>;

    /// How long the OSDs may take to answer for the first time.
    fn first_answer_timeout(&self) -> Duration;

    /// Where `rados_replica_read_policy` wants data to be read from. It is not applied by itself.
    fn read_policy(&self) -> ReadPolicy;

    /// Whether it is safe to read the head of an object from a replica.
    fn has_current_replicas(&self) -> bool;

    /// Every data operation must enter it first.
    fn in_flight_limit(&self) -> &InFlightLimit;

    /// Why operations have been waiting for seconds, if they have.
    fn stall(&self) -> Option<String>;

    /// The monitors' addresses when it last asked, as `mon_host` takes them.
    fn monitors(&self) -> Option<String> {
        None
    }

    /// Looks up a pool by name.
    async fn pool_id(&'static self, name: &str) -> Result<i64>;

    /// Looks up a pool by id.
    async fn pool_name(&'static self, id: i64) -> Result<String>;

    /// The ids of all pools, as of now.
    async fn pool_ids(&'static self) -> Result<Vec<i64>>;

    /// A context on the pool with this id.
    fn open_pool(&'static self, id: i64, namespace: &str, view: View) -> Result<Rc<dyn IoCtx>>;

    /// Cuts off the client at `address`, and waits until we have the map that says so. 0 seconds is the cluster's default.
    async fn blocklist(&'static self, address: &str, seconds: u32) -> Result<()>;

    /// Whether our user has the right to blocklist.
    async fn may_blocklist(&'static self) -> Result<bool>;

    /// Asks the monitors whether the client at `address` is cut off.
    async fn is_blocklisted(&'static self, address: &str) -> Result<bool>;

    /// Another client of the same user, which is made on first use. It waits for the monitors for minutes.
    async fn second_client(&'static self) -> Result<&'static dyn Cluster>;

    /// From now on nothing that this client has been given reaches the cluster.
    fn suspend(&self) -> Result<()>;

    /// Undoes `suspend`. The client connects again within seconds, and sends what it has kept.
    fn resume(&self) -> Result<()>;

    /// Whether it is between those two.
    fn is_suspended(&self) -> bool;

    /// Fails every operation with `error`, also those in flight, which a suspended client would never end.
    fn fence(&self, error: &Error);
}

/// An I/O context: a pool, a namespace and a [`View`].
///
/// An operation that has been submitted cannot be taken back. It may reach the object although its future has been
/// dropped or has timed out.
#[async_trait(?Send)]
pub trait IoCtx {
    /// The client that it belongs to.
    fn cluster(&self) -> &'static dyn Cluster;

    /// Submits a write now. It is durable when the future ends. While the pool is full, it waits.
    fn write(&self, object: &CStr, ops: &[WriteOp]) -> LocalBoxFuture<'static, Result<()>>;

    /// The same as `write`, for less CPU. Its future may end as late as those of this context's earlier writes, and of
    /// the ones that are submitted in the same turn of the event loop. A stuck one delays it only for a moment.
    fn write_grouped(&self, object: &CStr, ops: &[WriteOp]) -> LocalBoxFuture<'static, Result<()>> {
        self.write(object, ops)
    }

    /// The same as `write`, but in a full pool it waits only if it needs more space.
    async fn write_even_if_full(&self, object: &CStr, ops: &[WriteOp<'_>]) -> Result<()>;

    /// Exactly the bytes of `range`, with zeros past the object's end.
    async fn read(&self, object: &CStr, range: Range<u64>, from: ReadPolicy) -> Result<Bytes>;

    /// The same, and when what was read was last changed, as `modified` gives it.
    async fn read_dated(&self, object: &CStr, range: Range<u64>, from: ReadPolicy) -> Result<(Bytes, i64)>;

    /// Fails with `NotFound` unless the object exists.
    async fn probe(&self, object: &CStr) -> Result<()>;

    /// The same, and it is answered only after every write of ours that has reached the object.
    async fn probe_after_writes(&self, object: &CStr) -> Result<()>;

    /// Its length and its version.
    async fn stat(&self, object: &CStr) -> Result<ObjectStat>;

    /// Its revisions. The view must be [`View::Revisions`].
    async fn revisions(&self, object: &CStr) -> Result<Revisions>;

    /// The value of a small extended attribute, if the object has it.
    async fn attribute(&self, object: &CStr, name: &'static CStr) -> Result<Option<Vec<u8>>>;

    /// When it was last changed, watched or unwatched, in seconds since 1970 by the clock of the client that did it.
    async fn modified(&self, object: &CStr) -> Result<i64>;

    /// Calls methods that only read, all on the same version of the object, and gives one output for each.
    async fn call_all(&self, object: &CStr, calls: &[Call]) -> Result<Vec<Bytes>>;

    /// The first holder of the lock `name` on `object`.
    async fn locker(&self, object: &CStr, name: &'static CStr) -> Result<Option<Locker>>;

    /// Gets the id for a new snapshot from the monitors. It fails in a pool that has snapshots of its own.
    async fn allocate_snapshot(&self) -> Result<u64>;

    /// Lets the OSDs drop what only this snapshot has.
    async fn release_snapshot(&self, id: u64) -> Result<()>;

    /// Makes the object what it was in a snapshot.
    async fn roll_back(&self, object: &CStr, snapshot: u64) -> Result<()>;

    /// A watch that is not registered yet, and where its events will arrive.
    fn watch(&self) -> (Rc<dyn Watch>, UnboundedReceiver<WatchEvent>);

    /// Sends a notification now. The future gives the encoded list of who answered what, and who did not in `time`.
    fn notify(&self, object: &CStr, message: &[u8], time: Duration) -> LocalBoxFuture<'static, Result<Bytes>>;
}

impl dyn IoCtx {
    /// `call_all` for a fixed number of calls.
    pub async fn call<const N: usize>(&self, object: &CStr, calls: [Call; N]) -> Result<[Bytes; N]> {
        Ok(self.call_all(object, &calls).await?.try_into().expect("each call has an output"))
    }
}

/// A watch on one object, which can be registered again after it was lost.
#[async_trait(?Send)]
pub trait Watch {
    /// Registers it with the OSD, which keeps it for `timeout` after it has last heard from us.
    async fn register(&self, object: &CStr, timeout: Duration) -> Result<Box<dyn Registration>>;

    /// Answers a notification, without waiting. If that fails the sender times out, which it must expect anyway.
    fn acknowledge(&self, notification: &Notification, answer: &[u8]);
}

/// One registration of a watch, until it is ended.
#[async_trait(?Send)]
pub trait Registration {
    /// The number by which other clients know it.
    fn handle(&self) -> u64;

    /// How long ago the OSD was last known to have it, or `None` if it is lost.
    fn age(&self) -> Option<Duration>;

    /// Ends it, whether it works or is lost. Only a client that is fenced gets an error.
    async fn unregister(self: Box<Self>) -> Result<()>;
}
