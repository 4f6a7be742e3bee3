//! Runs an operation's tasks on rayon's threads, and hands each task its scratch and its own part of the outputs.
//!
//! A task marked `#[inline(always)]` is compiled once for each instruction set, with everything that it inlines. That
//! is how plain loops become vector kernels.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

use super::dispatch::Kernels;
use super::scratch::SCRATCH_LEN;
use super::view::{Grid, ViewMut};

/// About how many elements make a task worth handing to another thread.
const TASK_ELEMENTS: usize = 1 << 14;

/// The order in which the tiles of a grid are started.
#[derive(Clone, Copy)]
pub enum TileOrder {
    RowMajor,
    ColumnMajor,
}

/// The threads that one operation may use, each with its scratch.
pub struct ThreadPool<'a> {
    pub kernels: Kernels,
    scratch: &'a mut [f32],
}

impl<'a> ThreadPool<'a> {
    /// Makes a pool of one thread for each `SCRATCH_LEN` values of `scratch`.
    pub fn new(kernels: Kernels, scratch: &'a mut [f32]) -> Self {
        Self { kernels, scratch }
    }

    pub fn threads(&self) -> usize {
        self.scratch.len() / SCRATCH_LEN
    }

    /// Runs `task(scratch)` on the calling thread.
    pub fn run_serial(&mut self, task: impl FnOnce(&mut [f32])) {
        let scratch = &mut self.scratch[..SCRATCH_LEN];
        self.kernels.with_features(
            #[inline(always)]
            || task(scratch),
        );
    }

    /// Runs `task(index, scratch)` exactly once for each index below `count`, lowest first. Unsafe code relies on
    /// there being no second call for an index.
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

    /// Runs `task([down, across], tiles, scratch)` for each position in `grids`, with every grid's tile at that
    /// position. The grids must have equally many tiles down and across.
    pub fn run_tiles<const N: usize>(
        &mut self,
        grids: [Grid; N],
        order: TileOrder,
        task: impl Fn([usize; 2], [ViewMut; N], &mut [f32]) + Sync,
    ) {
        let [down, across] = grids[0].shape();
        assert!(grids.iter().all(|grid| grid.shape() == [down, across]));
        self.run(
            down * across,
            #[inline(always)]
            |index, scratch| {
                let position = match order {
                    TileOrder::RowMajor => [index / across, index % across],
                    TileOrder::ColumnMajor => [index % down, index / down],
                };
                // SAFETY: we own the grids, `run` passes each index once, and each index is another position.
                let tiles = std::array::from_fn(|n| unsafe { grids[n].tile(position) });
                task(position, tiles, scratch);
            },
        );
    }

    /// Runs `task(rows, bands, scratch)` over ranges of rows. `bands` holds those rows of each output, so row 0 of a
    /// band is row `rows.start` of its output. The first output's width decides how many rows a task gets.
    pub fn run_rows<const N: usize>(
        &mut self,
        outputs: [ViewMut; N],
        task: impl Fn(Range<usize>, [ViewMut; N], &mut [f32]) + Sync,
    ) {
        let height = TASK_ELEMENTS.div_ceil(outputs[0].cols().max(1));
        let grids = outputs.map(|output| {
            let width = output.cols();
            output.into_tiles([height, width])
        });
        self.run_tiles(
            grids,
            TileOrder::RowMajor,
            #[inline(always)]
            |[down, _], bands, scratch| task(down * height..down * height + bands[0].rows(), bands, scratch),
        );
    }

    /// Runs `task(rows, cols, blocks, scratch)` over blocks of the outputs, which all have one shape. A block is some
    /// whole rows, or a part of one long row.
    pub fn run_blocks<const N: usize>(
        &mut self,
        outputs: [ViewMut; N],
        task: impl Fn(Range<usize>, Range<usize>, [ViewMut; N], &mut [f32]) + Sync,
    ) {
        let height = TASK_ELEMENTS.div_ceil(outputs[0].cols().max(1));
        self.run_tiles(
            outputs.map(|output| output.into_tiles([height, TASK_ELEMENTS])),
            TileOrder::RowMajor,
            #[inline(always)]
            |[down, across], blocks, scratch| {
                let top = down * height;
                let left = across * TASK_ELEMENTS;
                task(top..top + blocks[0].rows(), left..left + blocks[0].cols(), blocks, scratch);
            },
        );
    }
}
