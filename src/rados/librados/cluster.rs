//! [`Cluster`] for a handle that has logged in.

use std::ffi::CStr;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use ceph::rados::*;

use super::completion::Output;
use super::ioctx::PoolHandle;
use super::{Librados, c_string, rados_blocklist_add, rados_get_min_compatible_osd, rados_getaddrs, text};
use crate::rados::{Cluster, InFlightLimit, IoCtx, ReadPolicy, View};
use crate::support::error::{Context, Error, Kind, Result, bail};

/// The first release whose replicas never give stale data.
const OCTOPUS: i8 = 15;

#[async_trait(?Send)]
impl Cluster for Librados {
    fn user(&self) -> &str {
        &self.name
    }

    fn instance(&self) -> u64 {
        // SAFETY: the handle is live.
        unsafe { rados_get_instance_id(self.handle) }
    }

    fn address(&self) -> Result<String> {
        let mut output = Output::new();
        // SAFETY: the handle is connected. On success librados has allocated a string, which `output` frees.
        unsafe {
            self.check(rados_getaddrs(self.handle, &mut output.data))
                .map(|()| text(CStr::from_ptr(output.data).to_bytes()))
        }
    }

    fn fsid(&self) -> Result<String> {
        let mut id = [0; 64];
        // SAFETY: the handle is connected, and librados writes no more than the length that it is given.
        self.check(unsafe { rados_cluster_fsid(self.handle, id.as_mut_ptr().cast(), id.len()) }).map(|()| text(&id))
    }

    fn setting(&self, option: &CStr) -> Result<String> {
        Librados::setting(self, option)
    }

    fn first_answer_timeout(&self) -> Duration {
        if self.options.waits_for_osds { Duration::MAX } else { self.options.connect_timeout }
    }

    fn read_policy(&self) -> ReadPolicy {
        self.read_policy
    }

    fn has_current_replicas(&self) -> bool {
        let mut release = 0;
        // SAFETY: the handle is connected, and `release` is a place for the result.
        unsafe { rados_get_min_compatible_osd(self.handle, &mut release) == 0 && release >= OCTOPUS }
    }

    fn in_flight_limit(&self) -> &InFlightLimit {
        &self.in_flight_limit
    }

    fn stall(&self) -> Option<String> {
        self.stalls.reason()
    }

    fn monitors(&self) -> Option<String> {
        Some(self.monitors.lock().expect("a panic aborts").clone()).filter(|monitors| !monitors.is_empty())
    }

    async fn pool_id(&'static self, name: &str) -> Result<i64> {
        let c_name = c_string(name)?;
        // SAFETY: the handle is connected, and the string outlives the call.
        match self.blocking(move || Ok(unsafe { rados_pool_lookup(self.handle, c_name.as_ptr()) })).await? {
            id @ 0.. => Ok(id),
            _ => bail!(NotFound, "the cluster has no pool named {name:?}; `ceph osd lspools` lists them"),
        }
    }

    async fn pool_name(&'static self, id: i64) -> Result<String> {
        let name = self.blocking(move || {
            let mut name = [0; 4096];
            // SAFETY: the handle is connected, and librados writes no more than the length that it is given.
            let code = unsafe { rados_pool_reverse_lookup(self.handle, id, name.as_mut_ptr().cast(), name.len()) };
            self.check(code).map(|()| text(&name))
        });
        name.await.context(|| format!("cannot find the pool with the id {id}"))
    }

    async fn pool_ids(&'static self) -> Result<Vec<i64>> {
        let names = self.blocking(move || {
            let mut names = Vec::<u8>::new();
            // SAFETY: the handle is connected.
            self.check(unsafe { rados_wait_for_latest_osdmap(self.handle) })?;
            loop {
                // SAFETY: as above, and librados writes no more than the length that it is given.
                let needed = unsafe { rados_pool_list(self.handle, names.as_mut_ptr().cast(), names.len()) };
                self.check(needed)?;
                if needed as usize <= names.len() {
                    return Ok(names);
                }
                names.resize(needed as usize, 0);
            }
        });
        let mut ids = Vec::new();
        for name in names.await?.split(|byte| *byte == 0).take_while(|name| !name.is_empty()) {
            ids.extend(self.pool_id(&String::from_utf8_lossy(name)).await.unless(Kind::NotFound)?);
        }
        Ok(ids)
    }

    fn open_pool(&'static self, id: i64, namespace: &str, view: View) -> Result<Rc<dyn IoCtx>> {
        Ok(Rc::new(PoolHandle::open(self, id, namespace, view)?))
    }

    async fn blocklist(&'static self, address: &str, seconds: u32) -> Result<()> {
        let c_address = c_string(address)?;
        // SAFETY: the handle is connected, and the string outlives the call.
        let add = move || self.check(unsafe { rados_blocklist_add(self.handle, c_address.as_ptr(), seconds) });
        self.blocking(add).await.context(|| format!("cannot blocklist {address}"))
    }

    async fn may_blocklist(&'static self) -> Result<bool> {
        self.try_blocklist().await
    }

    async fn is_blocklisted(&'static self, address: &str) -> Result<bool> {
        self.blocklist_has(address).await
    }

    async fn second_client(&'static self) -> Result<&'static dyn Cluster> {
        Ok(self.log_in_again().await?)
    }

    fn suspend(&self) -> Result<()> {
        self.stop_sending()
    }

    fn is_suspended(&self) -> bool {
        self.is_suspended.load(Ordering::Relaxed)
    }

    fn resume(&self) -> Result<()> {
        self.start_sending()
    }

    fn fence(&self, error: &Error) {
        self.fence_with(error);
    }
}
