//! Keeps glibc's allocator from holding on to what a start or a relist has freed.

/// Left alone, glibc raises this after each large block, and then keeps such blocks for good.
#[cfg(target_env = "gnu")]
const OWN_MAPPING_FROM: libc::c_int = 128 << 10;

pub fn tune() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes plain numbers.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, OWN_MAPPING_FROM);
    }
}

pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes a plain number, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
