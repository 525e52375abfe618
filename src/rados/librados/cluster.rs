//! A client of a cluster: its options, its identity, and the limits and the errors that all its operations share.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use ceph::rados::*;
use nix::errno::Errno;
use tokio::sync::{Notify, OnceCell, Semaphore, SemaphorePermit};

use super::completion::Output;
use super::stalls::Stalls;
use super::{c_string, rados_getaddrs, text};
use crate::rados::{Options, ReadPolicy, ThrottleClass};
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::system::off_loop;

/// librados blocks the thread that submits its 1,025th operation or 101st MiB. Each lane stays within 256 operations
/// and 32 MiB, which leaves room for locks, maps and acknowledgements.
const LANE_BYTES: u64 = 32 << 20;
const OPERATION_BYTES_MIN: u64 = LANE_BYTES / 256;

/// A cluster handle.
pub struct Cluster {
    pub(super) handle: rados_t,
    pub(super) name: String,
    /// What it was made from.
    pub(super) options: Options,
    pub(super) read_policy: ReadPolicy,
    lanes: [Semaphore; 3],
    pub(super) stalls: Stalls,
    pub(super) is_suspended: AtomicBool,
    /// Set by the first sign that we have lost the image. A blocklist entry expires, but this does not.
    pub(super) fence: OnceLock<Error>,
    pub(super) fencing: Notify,
    /// The monitors' addresses when we last asked, with commas between them.
    pub(super) monitors: Mutex<String>,
    pub(super) second: OnceCell<&'static Self>,
}

// SAFETY: the handle is shared with blocking threads, and librados's cluster calls are thread-safe.
unsafe impl Send for Cluster {}
// SAFETY: as above.
unsafe impl Sync for Cluster {}

impl Drop for Cluster {
    fn drop(&mut self) {
        // SAFETY: contexts and operations need a reference that lasts for ever, so this handle has had none.
        unsafe { rados_shutdown(self.handle) }
    }
}

impl Cluster {
    /// A handle that has read no configuration.
    pub fn blank() -> Result<&'static Self> {
        Self::create(&Options::default()).map(|this| &*Box::leak(this))
    }

    pub(super) fn create(options: &Options) -> Result<Box<Self>> {
        let name = options.name.clone().unwrap_or_else(|| "client.admin".into());
        let (cluster, user) = (c_string(options.cluster.as_deref().unwrap_or("ceph"))?, c_string(&*name)?);
        let mut handle = ptr::null_mut();
        // SAFETY: the strings outlive the call, and `handle` is a place for the result.
        if unsafe { rados_create2(&mut handle, cluster.as_ptr(), user.as_ptr(), 0) } < 0 {
            bail!(Invalid, "{name:?} is not a Ceph user name such as client.admin");
        }
        let this = Box::new(Self {
            handle,
            name,
            options: options.clone(),
            read_policy: ReadPolicy::Primary,
            lanes: [(); 3].map(|()| Semaphore::new(LANE_BYTES as usize)),
            stalls: Stalls::default(),
            is_suspended: false.into(),
            fence: OnceLock::new(),
            fencing: Notify::new(),
            monitors: Mutex::default(),
            second: OnceCell::new(),
        });
        // librados quotes a key that it cannot parse.
        this.set("err_to_stderr", "false").map(|()| this)
    }

    /// Sets a Ceph option. That works after a fence too.
    pub fn set(&self, option: &str, value: &str) -> Result<()> {
        let (name, value) = (c_string(option)?, c_string(value)?);
        // SAFETY: the handle is live, and the strings outlive the call.
        match unsafe { rados_conf_set(self.handle, name.as_ptr(), value.as_ptr()) } {
            0.. => Ok(()),
            code => Err(Errno::from_raw(-code)).context(|| format!("cannot set the Ceph option {option}")),
        }
    }

    /// The value of a Ceph option. After `connect`, this includes what the monitors have set.
    pub fn setting(&self, option: &CStr) -> Result<String> {
        let mut value = vec![0; 64 << 10];
        // SAFETY: the handle is live, and librados writes no more than the length that it is given.
        let got = unsafe { rados_conf_get(self.handle, option.as_ptr(), value.as_mut_ptr().cast(), value.len()) };
        self.check(got).context(|| format!("cannot get the Ceph option {option:?}"))?;
        Ok(text(&value))
    }

    /// Where `rados_replica_read_policy` wants data to be read from. It is not applied by itself.
    pub fn read_policy(&self) -> ReadPolicy {
        self.read_policy
    }

    /// Bounds the first request to the OSDs, which would otherwise wait for ever if they are down.
    pub async fn first_contact<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let time = if self.options.waits_for_osds { Duration::MAX } else { self.options.connect_timeout };
        match tokio::time::timeout(time, request).await {
            Ok(Err(error)) if error.kind() == Kind::Denied => {
                bail!(Denied, "{} may not use this pool; it needs `profile rbd` there", self.name)
            }
            Ok(result) => result,
            Err(_) => bail!(
                TimedOut,
                "no answer from the OSDs within {time:?}; see `ceph status`, or raise --connect-timeout"
            ),
        }
    }

    /// The cluster's unique id.
    pub fn fsid(&self) -> Result<String> {
        let mut id = [0; 64];
        // SAFETY: the handle is connected, and librados writes no more than the length that it is given.
        self.check(unsafe { rados_cluster_fsid(self.handle, id.as_mut_ptr().cast(), id.len()) }).map(|()| text(&id))
    }

    /// Our global id: the N in `client.N`.
    pub fn instance(&self) -> u64 {
        // SAFETY: the handle is live.
        unsafe { rados_get_instance_id(self.handle) }
    }

    /// Our address, as blocklisting takes it.
    pub fn address(&self) -> Result<String> {
        let mut output = Output::new();
        // SAFETY: the handle is connected. On success librados has allocated a string, which `output` frees.
        unsafe {
            self.check(rados_getaddrs(self.handle, &mut output.data))
                .map(|()| text(CStr::from_ptr(output.data).to_bytes()))
        }
    }

    /// Waits for the right to have an operation of `bytes` in flight.
    pub async fn enter(&self, lane: ThrottleClass, bytes: u64) -> SemaphorePermit<'_> {
        let permits = bytes.clamp(OPERATION_BYTES_MIN, LANE_BYTES) as u32;
        self.lanes[lane as usize].acquire_many(permits).await.expect("lanes are never closed")
    }

    /// Waits for `work`, unless a fence comes first.
    pub(super) async fn unless_fenced<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let fenced = self.fencing.notified();
        self.check(0)?;
        tokio::select! {
            biased;
            value = work => Ok(value),
            () = fenced => Err(self.fence.get().expect("it was just set").clone()),
        }
    }

    /// Runs one of librados's calls that block.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.unless_fenced(off_loop(call)).await?
    }

    /// RangeLock librados's result into ours. After a fence, everything is an error.
    pub(super) fn check(&self, code: c_int) -> Result<()> {
        if code == -(Errno::ESHUTDOWN as c_int) {
            let text = "this client is blocklisted, so another may have taken the image; unmap it and map it again";
            self.fence(&Error::new(Kind::Fenced, text));
        }
        self.fence.get().cloned().map_or(Ok(()), Err)?;
        if code >= 0 {
            return Ok(());
        }
        match Error::from(Errno::from_raw(-code)) {
            error if error.kind() == Kind::Denied => {
                Err(error.advise(format_args!("{} needs `profile rbd` on the monitors and on this pool", self.name)))
            }
            error if error.is_eio() => Err(error.advise("see `ceph status`, and whether the pool has the `eio` flag")),
            error => Err(error),
        }
    }
}
