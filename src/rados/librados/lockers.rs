//! Finding the holder of an advisory lock.

use std::ffi::CStr;

use ceph::rados::rados_list_lockers;

use super::ioctx::PoolHandle;
use super::text;
use crate::rados::Locker;
use crate::support::error::Result;

/// The first holder of the lock `name` on `object`. This call blocks.
pub(super) fn first(pool: &PoolHandle, object: &CStr, name: &CStr) -> Result<Option<Locker>> {
    const BYTES: usize = 16 << 10;
    let (mut exclusive, mut lists, mut lengths) = (0, [(); 4].map(|()| vec![0u8; BYTES]), [BYTES; 4]);
    let [tag, clients, cookies, addresses] = lists.each_mut().map(|list| list.as_mut_ptr().cast());
    let [a, b, c, d] = &mut lengths;
    let (io, object, name) = (pool.handle(), object.as_ptr(), name.as_ptr());
    // SAFETY: the context is live, and each buffer is passed with its length.
    let count =
        unsafe { rados_list_lockers(io, object, name, &mut exclusive, tag, a, clients, b, cookies, c, addresses, d) };
    pool.client().check(count.min(0) as i32)?;
    let [tag, client, cookie, address] = lists.map(|list| text(&list));
    Ok((count > 0).then_some(Locker { exclusive: exclusive != 0, tag, client, cookie, address }))
}
