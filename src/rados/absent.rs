//! What stands in for librados in a build without it. No cluster can be had, so none of these values ever exists.

use std::convert::Infallible;
use std::ffi::CStr;
use std::future::Ready;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use nix::errno::Errno;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Call, Locker, Options, ReadPolicy, Step, ThrottleClass, View};
use crate::support::error::{Error, Result, bail};

/// Gives a type methods that can never be called.
macro_rules! never {
    ($name:ident { $($method:ident($($argument:ty),*) -> $output:ty;)* }) => {
        #[derive(Clone)]
        pub struct $name(Infallible);

        impl $name {
            $(pub fn $method(&self, $(_: $argument),*) -> $output {
                match self.0 {}
            })*
        }
    };
}

never!(Cluster {
    set(&str, &str) -> Result<()>;
    setting(&CStr) -> Result<String>;
    fsid() -> Result<String>;
    instance() -> u64;
    address() -> Result<String>;
    pool_id(&str) -> Ready<Result<i64>>;
    library() -> String;
    read_policy() -> ReadPolicy;
    has_current_replicas() -> bool;
    stall() -> Option<String>;
    second_client() -> Ready<Result<&'static Self>>;
    suspend() -> Result<()>;
    resume() -> Result<()>;
    fence(&Error) -> ();
    blocklist(&str, u32) -> Ready<Result<()>>;
    may_blocklist() -> Ready<Result<bool>>;
    is_blocklisted(&str) -> Ready<Result<bool>>;
    enter(ThrottleClass, u64) -> Ready<()>;
});

never!(Pool {
    cluster() -> &'static Cluster;
    write(&CStr, &[Step]) -> Ready<Result<()>>;
    write_even_if_full(&CStr, &[Step]) -> Ready<Result<()>>;
    modified(&CStr) -> Ready<Result<i64>>;
    read(&CStr, Range<u64>, ReadPolicy) -> Ready<Result<Bytes>>;
    try_snapshot() -> Ready<Result<()>>;
    attribute(&CStr, &CStr) -> Ready<Result<Option<Vec<u8>>>>;
    probe(&CStr) -> Ready<Result<()>>;
    probe_after_writes(&CStr) -> Ready<Result<()>>;
    locker(&CStr, &CStr) -> Ready<Result<Option<Locker>>>;
    notify(&CStr, &[u8], Duration) -> Ready<Result<Bytes>>;
});

never!(Watch {
    age(&Registration) -> Option<Duration>;
    register(&CStr, Duration) -> Ready<Result<Registration>>;
    unregister(Registration) -> Ready<Result<()>>;
    acknowledge(&Notification, &[u8]) -> ();
});

never!(Registration {
    handle() -> u64;
});

pub struct Notification {
    pub sender: u64,
    pub payload: Bytes,
}

pub enum WatchEvent {
    Notified(Notification),
    Lost(Errno),
}

impl Cluster {
    pub fn blank() -> Result<&'static Self> {
        bail!(Unsupported, "this nbd was built without Ceph; give --store DIR, or install it with the `rados` feature")
    }

    pub fn configure(_: &Options) -> Result<&'static Self> {
        Self::blank()
    }

    pub async fn connect(_: &Options) -> Result<&'static Self> {
        Self::blank()
    }

    pub async fn first_contact<T>(&self, _: impl Future<Output = Result<T>>) -> Result<T> {
        match self.0 {}
    }
}

impl Pool {
    pub fn open(cluster: &Cluster, _: i64, _: &str, _: View) -> Result<Self> {
        match cluster.0 {}
    }

    pub async fn call<const N: usize>(&self, _: &CStr, _: [Call; N]) -> Result<[Bytes; N]> {
        match self.0 {}
    }
}

impl Watch {
    pub fn new(pool: Pool) -> (Self, UnboundedReceiver<WatchEvent>) {
        match pool.0 {}
    }
}
