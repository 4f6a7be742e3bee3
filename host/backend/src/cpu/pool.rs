use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

use super::Kernels;

/// The f32 values of scratch that each thread has.
pub const SCRATCH_LEN: usize = 1 << 18;

/// About how many elements make a task worth handing to another thread.
const TASK_ELEMENTS: usize = 1 << 14;

/// The threads of one operation, each with its scratch.
pub struct ThreadPool<'a> {
    pub kernels: Kernels,
    scratch: &'a mut [f32],
}

impl<'a> ThreadPool<'a> {
    pub fn new(kernels: Kernels, scratch: &'a mut [f32]) -> Self {
        Self { kernels, scratch }
    }

    pub fn threads(&self) -> usize {
        self.scratch.len() / SCRATCH_LEN
    }

    pub fn alone(self) -> Self {
        Self { scratch: &mut self.scratch[..SCRATCH_LEN], ..self }
    }

    /// Runs `task(index, scratch)` for each index below `count`, lowest first.
    ///
    /// A task marked `#[inline(always)]` is compiled once for each instruction set, with
    /// everything that it inlines. That is how plain loops become vector kernels.
    pub fn run(&mut self, count: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
        let next = AtomicUsize::new(0);
        let kernels = self.kernels;
        let work = |scratch: &mut [f32]| {
            while let index = next.fetch_add(1, Ordering::Relaxed)
                && index < count
            {
                kernels.with_features(
                    #[inline(always)]
                    || task(index, scratch),
                );
            }
        };
        match count.min(self.threads()) {
            0 | 1 => work(&mut self.scratch[..SCRATCH_LEN]),
            threads => self.scratch[..threads * SCRATCH_LEN].par_chunks_mut(SCRATCH_LEN).with_max_len(1).for_each(work),
        }
    }

    /// Like `run`, over ranges of `rows` rows of `cols` elements.
    pub fn run_rows(&mut self, rows: usize, cols: usize, task: impl Fn(Range<usize>, &mut [f32]) + Sync) {
        let each = TASK_ELEMENTS.div_ceil(cols.max(1));
        self.run(
            rows.div_ceil(each),
            #[inline(always)]
            |index, scratch| task(index * each..rows.min((index + 1) * each), scratch),
        );
    }
}

/// Cuts `N` slices of `len` off the front of `scratch`.
#[inline(always)]
pub fn take_scratch<'a, const N: usize>(scratch: &mut &'a mut [f32], len: usize) -> [&'a mut [f32]; N] {
    std::array::from_fn(|_| {
        let (front, rest) = std::mem::take(scratch).split_at_mut(len.next_multiple_of(16));
        *scratch = rest;
        &mut front[..len]
    })
}
