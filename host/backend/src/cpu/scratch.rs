//! The scratch memory that each thread owns during an operation.

use super::view::{View, ViewMut};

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

/// An f32 matrix in a thread's scratch.
pub struct ScratchMatrix<'a> {
    pub values: &'a mut [f32],
    pub shape: [usize; 2],
    pub stride: usize,
}

impl<'a> ScratchMatrix<'a> {
    #[inline(always)]
    pub fn new(scratch: &mut &'a mut [f32], shape: [usize; 2]) -> Self {
        let stride = shape[1].next_multiple_of(16);
        let [values] = take_scratch(scratch, shape[0].next_multiple_of(2) * stride);
        values.fill(0.0);
        Self { values, shape, stride }
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.stride..][..self.shape[1]]
    }

    pub fn view(&self) -> View<'_> {
        View::of(self.values, self.shape, self.stride)
    }

    /// Copies the matrix into `to`, starting at the column `col`.
    #[inline(always)]
    pub fn store(&mut self, to: &mut ViewMut, col: usize) {
        (0..to.rows()).for_each(|row| to.store(row, col, self.row(row)));
    }
}
