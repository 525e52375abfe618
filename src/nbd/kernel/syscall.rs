//! System calls for which nix has no safe wrapper.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::errno::Errno;
use nix::{NixPath, libc};

/// A handle on a process, which stays that process's if its pid is used again.
pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: u32) -> nix::Result<Self> {
        // SAFETY: the call takes no pointer.
        let opened = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid as libc::pid_t, 0) })?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(opened as RawFd) }))
    }

    /// A copy of one of the process's descriptors.
    pub fn copy_descriptor(&self, number: RawFd) -> nix::Result<OwnedFd> {
        // SAFETY: the call takes no pointer.
        let copy = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_getfd, self.0.as_raw_fd(), number, 0) })?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(copy as RawFd) })
    }
}

/// How much input is waiting in a socket.
pub fn unread_bytes(socket: &UnixStream) -> nix::Result<u64> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: FIONREAD writes one int, during the call.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::FIONREAD, &raw mut bytes) })?;
    Ok(bytes as u64)
}

/// Tells the kernel that write-back depends on this process.
pub fn set_io_flusher() -> nix::Result<()> {
    const PR_SET_IO_FLUSHER: libc::c_int = 57;
    let (on, unused): (libc::c_ulong, libc::c_ulong) = (1, 0);
    // SAFETY: this option takes no pointer.
    Errno::result(unsafe { libc::prctl(PR_SET_IO_FLUSHER, on, unused, unused, unused) }).map(drop)
}

/// The major and minor number of a block device, or of the device that any other file is on. No file server is asked.
pub fn device_number(file: &Path) -> nix::Result<(u32, u32)> {
    let mut status = MaybeUninit::<libc::statx>::zeroed();
    Errno::result(file.with_nix_path(|path| {
        // SAFETY: the path ends in a NUL, and the kernel writes one `statx`, during the call.
        unsafe {
            libc::statx(libc::AT_FDCWD, path.as_ptr(), libc::AT_STATX_DONT_SYNC, libc::STATX_TYPE, status.as_mut_ptr())
        }
    })?)?;
    // SAFETY: it has only integers, and every byte of it has been written.
    let status = unsafe { status.assume_init() };
    Ok(match libc::mode_t::from(status.stx_mode) & libc::S_IFMT {
        libc::S_IFBLK => (status.stx_rdev_major, status.stx_rdev_minor),
        _ => (status.stx_dev_major, status.stx_dev_minor),
    })
}
