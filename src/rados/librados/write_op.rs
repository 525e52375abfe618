//! Turns our write steps into one of librados's operations.

use std::ffi::{CStr, c_int};
use std::ptr;

use ceph::rados::*;

use super::{rados_write_op_set_alloc_hint2, rados_write_op_writesame};
use crate::rados::{Call, WriteOp};

/// Submits the steps as one operation, or gives a negative error code.
///
/// # Safety
/// `context` and `completion` are live.
pub(super) unsafe fn start(
    context: rados_ioctx_t,
    object: &CStr,
    steps: &[WriteOp],
    flags: c_int,
    completion: rados_completion_t,
) -> c_int {
    // SAFETY: the caller's promise, and the operation is released only after it was submitted.
    unsafe {
        let op = rados_create_write_op();
        steps.iter().for_each(|step| add(op, step));
        let code = rados_aio_write_op_operate(op, context, completion, object.as_ptr(), ptr::null_mut(), flags);
        rados_release_write_op(op);
        code
    }
}

/// # Safety
/// `op` is live.
unsafe fn add(op: rados_write_op_t, step: &WriteOp) {
    static ZEROS: [u8; 4096] = [0; _];
    // SAFETY: the caller's promise, and librados copies what these pointers point to before it returns.
    unsafe {
        match step {
            WriteOp::AssertExists => rados_write_op_assert_exists(op),
            WriteOp::Hint(compression) => rados_write_op_set_alloc_hint2(op, 0, 0, *compression as u32),
            WriteOp::CreateNew => rados_write_op_create(op, 1, ptr::null()),
            WriteOp::Write(offset, data) => rados_write_op_write(op, data.as_ptr().cast(), data.len(), *offset),
            WriteOp::WriteZeros(range) => {
                // The length of a repeated write must be a multiple of its pattern's.
                let length = (range.end - range.start) as usize;
                let rest = length % ZEROS.len();
                if rest > 0 {
                    rados_write_op_write(op, ZEROS.as_ptr().cast(), rest, range.end - rest as u64);
                }
                if length > rest {
                    rados_write_op_writesame(op, ZEROS.as_ptr().cast(), ZEROS.len(), length - rest, range.start);
                }
            }
            WriteOp::Zero(range) => rados_write_op_zero(op, range.start, range.end - range.start),
            WriteOp::Truncate(length) => rados_write_op_truncate(op, *length),
            WriteOp::Remove => rados_write_op_remove(op),
            WriteOp::SetAttribute(name, value) => {
                rados_write_op_setxattr(op, name.as_ptr(), value.as_ptr().cast(), value.len())
            }
            WriteOp::RemoveAttribute(name) => rados_write_op_rmxattr(op, name.as_ptr()),
            WriteOp::Call(Call { class, method, input }) => {
                let first = input.as_ptr().cast();
                rados_write_op_exec(op, class.as_ptr(), method.as_ptr(), first, input.len(), ptr::null_mut());
            }
        }
    }
}
