//! What librados needs of the process that it lives in.

#![allow(unsafe_code)]

/// librados allocates a buffer for each operation. Left alone, glibc soon takes even the largest from its heap, and keeps
/// some 100 MiB of holes there. With this, those of the usual sizes are reused and the others go back to the system.
/// Fast bins would only be merged again at each such buffer.
pub fn tune_heap() {
    #[cfg(target_env = "gnu")]
    {
        // SAFETY: `mallopt` takes plain numbers, and we have started no thread yet.
        unsafe { nix::libc::mallopt(nix::libc::M_MXFAST, 0) };
    }
    fit_heap(u64::MAX, 0);
}

/// Buffers smaller than this come from the heap. Beside a small cache there is no room for the holes that those of a
/// mebibyte leave. The smallest caches have next to nothing to give up, and so no room for those of 64 KiB either.
pub fn reused_bytes_max(cache_bytes: u64) -> u64 {
    if cache_bytes < 2 << 20 { 64 << 10 } else { (cache_bytes / 16).clamp(256 << 10, 3 << 19) }
}

/// Sets what the heap keeps for reuse. It may keep more if the cache has `spared_bytes` for that.
pub fn fit_heap(cache_bytes: u64, spared_bytes: u64) {
    let reused_max = reused_bytes_max(cache_bytes) as i32;
    // Each of librados's threads has an arena, which keeps this much at its top.
    let kept_max = (cache_bytes / 8).clamp(512 << 10, 12 << 20).max(spared_bytes.min(64 << 20)) as i32;
    #[cfg(not(target_env = "gnu"))]
    let _ = (reused_max, kept_max);
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(nix::libc::M_MMAP_THRESHOLD, reused_max), (nix::libc::M_TRIM_THRESHOLD, kept_max)] {
        // SAFETY: each of these sets one word, and other threads may go by its old value or its new one.
        unsafe { nix::libc::mallopt(parameter, bytes) };
    }
}

/// Gives the heap's free pages back to the system.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    {
        // SAFETY: `malloc_trim` takes a plain number, and locks each arena while it works on it.
        unsafe { nix::libc::malloc_trim(0) };
    }
}

/// Ends the process. `exit` would destroy librados's global objects under its running threads.
pub fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { nix::libc::_exit(status) }
}
