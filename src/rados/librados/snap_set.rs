//! Lists an object's revisions, which only librados's C++ interface can do.
//!
//! Its functions are looked up when they are first needed, so a librados without them still serves everything else. Their
//! names include the version of that interface and of libstdc++'s, which fixes the layout of the types below.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{MaybeUninit, transmute_copy};
use std::sync::LazyLock;
use std::{ptr, slice};

use ceph::rados::rados_ioctx_t;
use nix::libc::{RTLD_DEFAULT, dlsym};
use tokio::sync::Semaphore;

use super::ioctx::PoolHandle;
use crate::rados::revisions::{Revision, Revisions};
use crate::support::error::{Result, bail};

/// Each call blocks a thread, and logins and commit logs need some of those too.
pub(super) static THREADS: Semaphore = Semaphore::const_new(10);

/// The clone id of the head.
const SNAP_HEAD: u64 = u64::MAX - 1;

/// Room for a `librados::IoCtx`, which has two words.
type CxxIoCtx = MaybeUninit<[usize; 8]>;

/// A `std::string` that is only read.
#[repr(C)]
struct CxxString {
    first: *const c_char,
    length: usize,
    capacity: [usize; 2],
}

/// A `std::vector`.
#[repr(C)]
struct CxxVector<T> {
    first: *mut T,
    end: *mut T,
    end_of_room: *mut T,
}

/// A `librados::clone_info_t`.
#[repr(C)]
struct CloneInfo {
    id: u64,
    snapshots: CxxVector<u64>,
    /// Offsets and lengths.
    overlap: CxxVector<[u64; 2]>,
    size: u64,
}

/// A `librados::snap_set_t`.
#[repr(C)]
struct SnapSet {
    clones: CxxVector<CloneInfo>,
    sequence: u64,
}

struct CxxFunctions {
    construct: unsafe extern "C" fn(*mut CxxIoCtx),
    from_handle: unsafe extern "C" fn(rados_ioctx_t, *mut CxxIoCtx),
    list_snaps: unsafe extern "C" fn(*mut CxxIoCtx, *const CxxString, *mut SnapSet) -> c_int,
    destruct: unsafe extern "C" fn(*mut CxxIoCtx),
    delete: unsafe extern "C" fn(*mut c_void),
}

static FUNCTIONS: LazyLock<Option<CxxFunctions>> = LazyLock::new(|| {
    // SAFETY: each name spells out the signature that its field has.
    unsafe {
        Some(CxxFunctions {
            construct: find(c"_ZN8librados7v14_2_05IoCtxC1Ev")?,
            from_handle: find(c"_ZN8librados7v14_2_05IoCtx18from_rados_ioctx_tEPvRS1_")?,
            list_snaps: find(
                c"_ZN8librados7v14_2_05IoCtx10list_snapsERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEPNS_10snap_set_tE",
            )?,
            destruct: find(c"_ZN8librados7v14_2_05IoCtxD1Ev")?,
            delete: find(c"_ZdlPv")?,
        })
    }
});

/// # Safety
/// `F` is the type of a pointer to that function.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name outlives the call, and the caller's promise.
    unsafe { ptr::NonNull::new(dlsym(RTLD_DEFAULT, name.as_ptr())).map(|address| transmute_copy(&address)) }
}

impl<T> CxxVector<T> {
    /// Converts its items, and frees it.
    ///
    /// # Safety
    /// It is empty or librados has filled it, and it is not used again.
    unsafe fn take<U>(&self, functions: &CxxFunctions, convert: impl Fn(&T) -> U) -> Vec<U> {
        if self.first.is_null() {
            return Vec::new();
        }
        // SAFETY: the items lie between the two pointers, in memory from `operator new`.
        unsafe {
            let items = slice::from_raw_parts(self.first, self.end.offset_from_unsigned(self.first));
            let converted = items.iter().map(convert).collect();
            (functions.delete)(self.first.cast());
            converted
        }
    }
}

/// This call blocks.
pub(super) fn list(pool: &PoolHandle, object: &CStr) -> Result<Revisions> {
    let Some(functions) = &*FUNCTIONS else { bail!(Unsupported, "this librados lacks the C++ interface of Ceph 14") };
    let name = CxxString { first: object.as_ptr(), length: object.count_bytes(), capacity: [object.count_bytes(), 0] };
    let clones = CxxVector { first: ptr::null_mut(), end: ptr::null_mut(), end_of_room: ptr::null_mut() };
    let (mut context, mut set) = (CxxIoCtx::uninit(), SnapSet { clones, sequence: 0 });
    // SAFETY: the C++ context shares our live one until it is destroyed, and the name outlives the call. Each vector is
    // taken once, the inner ones first.
    let (code, list) = unsafe {
        (functions.construct)(&mut context);
        (functions.from_handle)(pool.handle(), &mut context);
        let code = (functions.list_snaps)(&mut context, &name, &mut set);
        (functions.destruct)(&mut context);
        let convert = |clone: &CloneInfo| Revision {
            snapshots: Some(clone.snapshots.take(functions, |id| *id)).filter(|_| clone.id != SNAP_HEAD),
            bytes: clone.size,
            shared_with_next: clone.overlap.take(functions, |&[offset, length]| offset..offset + length),
        };
        (code, set.clones.take(functions, convert))
    };
    pool.client().check(code).map(|()| Revisions { list, sequence: set.sequence })
}
