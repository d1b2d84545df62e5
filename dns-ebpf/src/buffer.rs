//! Memory that both the compiler and the verifier can see is accessed in bounds.

use core::arch::asm;

use bytemuck::Pod;

/// Copying two words at a time halves what a loop costs, both to run and to verify.
pub type Pair = [u64; 2];

/// Hides a value from the optimiser, which would otherwise drop checks that the verifier needs.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // An empty template would leave two line records on one instruction, which the kernel refuses.
    // SAFETY: it moves a register to itself.
    unsafe { asm!("{0} = {0}", inout(reg) value, options(pure, nomem, nostack)) };
    value
}

/// A value that the verifier forgets between a store and a load.
///
/// It walks each loop once for every distinct state that reaches it. Handing results from stage to
/// stage through map memory makes those states equal, and keeps the cost a sum and not a product.
#[repr(transparent)]
pub struct Slot<T>(T);

impl<T: Copy> Slot<T> {
    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: a reference is valid and aligned.
        unsafe { (&raw const self.0).read_volatile() }
    }

    #[inline(always)]
    pub fn set(&mut self, value: T) {
        // SAFETY: a reference is valid and aligned.
        unsafe { (&raw mut self.0).write_volatile(value) }
    }
}

/// `N` bytes, a power of two, in which offsets wrap. Callers keep to lengths they have checked; the
/// wrap is the proof of memory safety that the verifier accepts.
#[repr(C, align(8))]
pub struct Buffer<const N: usize> {
    bytes: [u8; N],
    /// Room for a pair of words that starts on the last byte.
    slack: [u8; 16],
}

impl<const N: usize> Buffer<N> {
    #[inline(always)]
    fn wrap(at: usize) -> usize {
        const { assert!(N.is_power_of_two()) };
        // A constant offset needs no check at run time.
        if core::intrinsics::is_val_statically_known(at) {
            at & (N - 1)
        } else {
            opaque(at) & (N - 1)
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
        // SAFETY: the wrap and the slack keep the access inside `self`, and any bytes are a `T`.
        unsafe { load(self.address(at).cast()) }
    }

    #[inline(always)]
    pub fn set<T: Pod>(&mut self, at: usize, value: T) {
        const { assert!(size_of::<T>() <= size_of::<u64>()) };
        // SAFETY: the wrap and the slack keep the access inside `self`.
        unsafe { store(self.pointer(at).cast(), value) }
    }

    #[inline(always)]
    pub fn pair(&self, at: usize) -> Pair {
        let first = self.address(at).cast::<u64>();
        // SAFETY: the wrap and the slack keep both words inside `self`.
        unsafe { [load(first), load(first.add(1))] }
    }

    /// Word by word: given the array, the compiler moves it a byte at a time.
    #[inline(always)]
    pub fn set_pair(&mut self, at: usize, [one, other]: Pair) {
        let first = self.pointer(at).cast::<u64>();
        // SAFETY: the wrap and the slack keep both words inside `self`.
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

    /// `len` bytes for a helper to read or write, if they begin within `START` and number from 1
    /// to `MAX`.
    #[inline(always)]
    pub fn span<const START: usize, const MAX: usize>(
        &mut self,
        at: usize,
        len: usize,
    ) -> Option<&mut [u8]> {
        const { assert!(START + MAX <= N) };
        let (at, last) = (opaque(at), opaque(len.wrapping_sub(1)));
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
        for at in up_to::<MAX>(len, size_of::<Pair>()) {
            self.set_pair(to + at, source.pair(from + at));
        }
    }
}

/// The offset of each word that covers `len` bytes, up to `MAX`.
#[inline(always)]
pub fn word_offsets<const MAX: usize>(len: usize) -> impl Iterator<Item = usize> {
    up_to::<MAX>(len, 8)
}

/// `0..len` in steps, and never beyond the constant that bounds the loop for the verifier.
#[inline(always)]
pub fn up_to<const MAX: usize>(len: usize, step: usize) -> impl Iterator<Item = usize> {
    let mut next = 0;
    core::iter::from_fn(move || {
        let at = opaque(next);
        next = at + step;
        // Merged into one test against the lesser, the bound would be lost on Linux 6.1.
        (at < MAX && opaque(at) < len).then_some(at)
    })
}

/// Reads a `T` in one instruction.
///
/// # Safety
/// `from` must be readable. It need not be aligned: the build allows unaligned access, as the
/// verifier does on every architecture with a JIT that Reflex supports.
#[inline(always)]
pub unsafe fn load<T: Pod>(from: *const T) -> T {
    // SAFETY: the caller's promise.
    unsafe { from.read_unaligned() }
}

/// Writes a `T` in one instruction.
///
/// # Safety
/// `to` must be writable. It need not be aligned.
#[inline(always)]
pub unsafe fn store<T: Pod>(to: *mut T, value: T) {
    // SAFETY: the caller's promise.
    unsafe { to.write_unaligned(value) }
}
