//! Keeps glibc's allocator from holding on to what a start or a relist has freed.
#![allow(unsafe_code, reason = "glibc offers these settings only as C functions")]

/// A block of this size gets a mapping of its own, which is returned when it is freed. Unless it is
/// set, glibc raises this threshold after each large block, and then never returns such blocks.
#[cfg(target_env = "gnu")]
const OWN_MAPPING_FROM: libc::c_int = 128 << 10;

pub fn tune() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the function takes no pointers, and locks the heap itself.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_FROM);
    }
}

pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the function takes no pointers, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
