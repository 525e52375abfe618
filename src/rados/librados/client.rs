//! The cluster handle: its options, and the errors that all its operations share.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, OnceLock};

use ceph::rados::*;
use nix::errno::Errno;
use tokio::sync::{Notify, OnceCell};

use super::stalls::Stalls;
use super::{c_string, text};
use crate::rados::{InFlightLimit, Options, ReadPolicy};
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::system::off_loop;

/// A cluster handle.
pub struct Librados {
    pub(super) handle: rados_t,
    pub(super) name: String,
    /// What it was made from.
    pub(super) options: Options,
    pub(super) read_policy: ReadPolicy,
    pub(super) in_flight_limit: InFlightLimit,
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
unsafe impl Send for Librados {}
// SAFETY: as above.
unsafe impl Sync for Librados {}

impl Drop for Librados {
    fn drop(&mut self) {
        // SAFETY: contexts and operations need a reference that lasts for ever, so this handle has had none.
        unsafe { rados_shutdown(self.handle) }
    }
}

impl Librados {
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
            in_flight_limit: InFlightLimit::default(),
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

    /// Fails every operation with `error`, also those in flight, which a suspended client would never end.
    pub(super) fn fence_with(&self, error: &Error) {
        self.fence.get_or_init(|| error.clone());
        self.fencing.notify_waiters();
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

    /// Turns librados's result into ours. After a fence, everything is an error.
    pub(super) fn check(&self, code: c_int) -> Result<()> {
        if code == -(Errno::ESHUTDOWN as c_int) {
            let text = "this client is blocklisted, so another may have taken the image; unmap it and map it again";
            self.fence_with(&Error::new(Kind::Fenced, text));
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
