//! The traits of `rados`, over librados's C interface. Only `snap_set` needs its C++ one.
//!
//! librados runs its own threads. Their callbacks only queue a result for the event loop, and its few calls that block
//! run off that loop. The `ceph` crate's safe layer is not used: its handles can outlive their owners, and it has no
//! way to set options before connecting. No other folder may call librados.

#![allow(unsafe_code)]

mod client;
mod clock;
mod cluster;
mod completion;
mod configure;
mod ioctx;
mod keys;
mod lockers;
mod login;
mod monitors;
mod muting;
mod snap_set;
mod sockets;
mod stalls;
mod suspend;
mod watch;
mod write_group;
mod write_op;

use std::ffi::{CString, c_char, c_int, c_void};

use ceph::rados::{rados_completion_t, rados_ioctx_t, rados_t, rados_watchcb2_t, rados_watcherrcb_t, rados_write_op_t};

pub use client::Librados;

use crate::support::error::{Error, Kind, Result};

// In librados since 16.2, and missing from the `ceph` crate.
unsafe extern "C" {
    fn rados_blocklist_add(cluster: rados_t, address: *const c_char, expire_seconds: u32) -> c_int;
    fn rados_getaddrs(cluster: rados_t, addresses: *mut *mut c_char) -> c_int;
    fn rados_write_op_writesame(op: rados_write_op_t, data: *const c_char, length: usize, total: usize, offset: u64);
    fn rados_write_op_set_alloc_hint2(op: rados_write_op_t, object_size: u64, write_size: u64, flags: u32);
    fn rados_get_min_compatible_osd(cluster: rados_t, release: *mut i8) -> c_int;
    fn rados_aio_get_version(completion: ceph::rados::rados_completion_t) -> u64;
    fn rados_set_pool_full_try(io: rados_ioctx_t);
    fn rados_watch3(
        io: rados_ioctx_t,
        object: *const c_char,
        handle: *mut u64,
        on_notify: rados_watchcb2_t,
        on_error: rados_watcherrcb_t,
        timeout_seconds: u32,
        argument: *mut c_void,
    ) -> c_int;
    fn rados_aio_notify(
        io: rados_ioctx_t,
        object: *const c_char,
        completion: rados_completion_t,
        message: *const c_char,
        length: c_int,
        timeout_ms: u64,
        reply: *mut *mut c_char,
        reply_length: *mut usize,
    ) -> c_int;
}

fn c_string(text: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(text).map_err(|_| Error::new(Kind::Invalid, "a name or value contains a NUL byte"))
}

/// The text at the start of a buffer that librados has filled.
fn text(buffer: &[u8]) -> String {
    String::from_utf8_lossy(buffer.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}
