//! Buffers and loops that both the compiler and the verifier can prove to be in bounds.

use core::arch::asm;

use bytemuck::Pod;

/// Copying two words at a time halves what a loop costs, both to run and to verify.
pub type WordPair = [u64; 2];

/// Hides a value from the optimiser, which would otherwise drop checks that the verifier needs.
#[inline(always)]
pub fn black_box(mut value: usize) -> usize {
    // An empty template would leave two line records on one instruction, which the kernel refuses.
    // SAFETY: the instruction moves a register to itself and touches no memory.
    unsafe { asm!("{0} = {0}", inout(reg) value, options(pure, nomem, nostack)) };
    value
}

/// A value in map memory, whose contents the verifier does not track between a store and a load.
///
/// The verifier walks each loop once for every distinct state that reaches it. Passing results
/// between stages through map memory makes those states equal, so the costs of the stages add up
/// instead of multiplying.
#[repr(transparent)]
pub struct Volatile<T>(T);

impl<T: Copy> Volatile<T> {
    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: the pointer comes from a reference, so it is valid and aligned.
        unsafe { (&raw const self.0).read_volatile() }
    }

    #[inline(always)]
    pub fn set(&mut self, value: T) {
        // SAFETY: the pointer comes from a reference, so it is valid and aligned.
        unsafe { (&raw mut self.0).write_volatile(value) }
    }
}

/// A buffer of `N` bytes, a power of two. Every offset is masked to `N`, because the verifier
/// accepts that as proof of memory safety. Callers must still check their lengths.
#[repr(C, align(8))]
pub struct Buffer<const N: usize> {
    bytes: [u8; N],
    /// Room for a pair of words that starts on the last byte.
    padding: [u8; 16],
}

impl<const N: usize> Buffer<N> {
    #[inline(always)]
    fn wrap(at: usize) -> usize {
        const { assert!(N.is_power_of_two()) };
        // A constant offset needs no check at run time.
        if core::intrinsics::is_val_statically_known(at) {
            at & (N - 1)
        } else {
            black_box(at) & (N - 1)
        }
    }

    #[inline(always)]
    fn address(&self, at: usize) -> *const u8 {
        (&raw const *self).cast::<u8>().wrapping_add(Self::wrap(at))
    }

    #[inline(always)]
    fn pointer(&mut self, at: usize) -> *mut u8 {
        (&raw mut *self).cast::<u8>().wrapping_add(Self::wrap(at))
    }

    #[inline(always)]
    pub fn get<T: Pod>(&self, at: usize) -> T {
        const { assert!(size_of::<T>() <= size_of::<u64>()) };
        // SAFETY: the mask and the padding keep the access inside `self`, and any bytes are a `T`.
        unsafe { load(self.address(at).cast()) }
    }

    #[inline(always)]
    pub fn set<T: Pod>(&mut self, at: usize, value: T) {
        const { assert!(size_of::<T>() <= size_of::<u64>()) };
        // SAFETY: the mask and the padding keep the access inside `self`.
        unsafe { store(self.pointer(at).cast(), value) }
    }

    #[inline(always)]
    pub fn pair(&self, at: usize) -> WordPair {
        let first = self.address(at).cast::<u64>();
        // SAFETY: the mask and the padding keep both words inside `self`.
        unsafe { [load(first), load(first.add(1))] }
    }

    /// Stores each word separately, because the compiler would copy the array a byte at a time.
    #[inline(always)]
    pub fn set_pair(&mut self, at: usize, [one, other]: WordPair) {
        let first = self.pointer(at).cast::<u64>();
        // SAFETY: the mask and the padding keep both words inside `self`.
        unsafe {
            store(first, one);
            store(first.add(1), other);
        }
    }

    #[inline(always)]
    pub fn be16(&self, at: usize) -> u16 {
        u16::from_be(self.get(at))
    }

    #[inline(always)]
    pub fn set_be16(&mut self, at: usize, value: u16) {
        self.set(at, value.to_be());
    }

    /// The `len` bytes at `at`, to pass to a helper. `None` unless `at` is at most `START` and
    /// `len` is from 1 to `MAX`.
    #[inline(always)]
    pub fn slice_mut<const START: usize, const MAX: usize>(
        &mut self,
        at: usize,
        len: usize,
    ) -> Option<&mut [u8]> {
        const { assert!(START + MAX <= N) };
        let at = black_box(at);
        let last = black_box(len.wrapping_sub(1));
        // SAFETY: the two bounds add up to no more than `N`.
        (at <= START && last < MAX).then(|| unsafe {
            core::slice::from_raw_parts_mut(self.bytes.as_mut_ptr().add(at), last + 1)
        })
    }

    /// Copies at least `len` bytes, up to `MAX`, and overruns by as many as fifteen.
    #[inline(always)]
    pub fn copy_from<const MAX: usize, const M: usize>(
        &mut self,
        to: usize,
        source: &Buffer<M>,
        from: usize,
        len: usize,
    ) {
        for at in bounded_range::<MAX>(len, size_of::<WordPair>()) {
            self.set_pair(to + at, source.pair(from + at));
        }
    }
}

/// The offset of each word that covers `len` bytes, up to `MAX`.
#[inline(always)]
pub fn word_offsets<const MAX: usize>(len: usize) -> impl Iterator<Item = usize> {
    bounded_range::<MAX>(len, 8)
}

/// Steps through `0..len`, and stops at `MAX` so that the verifier sees a bounded loop.
#[inline(always)]
pub fn bounded_range<const MAX: usize>(len: usize, step: usize) -> impl Iterator<Item = usize> {
    let mut next = 0;
    core::iter::from_fn(move || {
        let at = black_box(next);
        next = at + step;
        // `black_box` keeps the two comparisons apart. If the compiler merges them, the verifier of
        // Linux 6.1 loses the bound.
        (at < MAX && black_box(at) < len).then_some(at)
    })
}

/// Reads a `T` in one instruction.
///
/// # Safety
/// `from` must be readable. It need not be aligned: the build allows unaligned access, as the
/// verifier does on every architecture with a JIT that Reflex supports.
#[inline(always)]
pub unsafe fn load<T: Pod>(from: *const T) -> T {
    // SAFETY: the caller guarantees that the pointer is valid, and the access needs no alignment.
    unsafe { from.read_unaligned() }
}

/// Writes a `T` in one instruction.
///
/// # Safety
/// `to` must be writable. It need not be aligned.
#[inline(always)]
pub unsafe fn store<T: Pod>(to: *mut T, value: T) {
    // SAFETY: the caller guarantees that the pointer is valid, and the access needs no alignment.
    unsafe { to.write_unaligned(value) }
}
