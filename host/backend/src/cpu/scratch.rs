//! The scratch memory that each thread owns during an operation.

/// The number of f32 values in each thread's scratch.
pub const SCRATCH_LEN: usize = 1 << 18;

/// Cuts `N` slices of `len` values off the front of `scratch`. Each takes a whole number of cache lines.
#[inline(always)]
pub fn take_scratch<'a, const N: usize>(scratch: &mut &'a mut [f32], len: usize) -> [&'a mut [f32]; N] {
    std::array::from_fn(|_| {
        let (front, rest) = std::mem::take(scratch).split_at_mut(len.next_multiple_of(16));
        *scratch = rest;
        &mut front[..len]
    })
}
