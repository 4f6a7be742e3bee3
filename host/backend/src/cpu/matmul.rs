//! Shares a matmul among threads. Each task sums one block of the output in f32, over every term, and rounds it once.

use std::ops::Range;

use super::dots::{self, COLS};
use super::gemm::{Accumulator, BLOCK_COLS, Mode, PACKING_LEN, Term};
use super::pack::STRIP;
use super::pool::{ThreadPool, TileOrder};
use super::scratch::{SCRATCH_LEN, take_scratch};
use super::view::{View, ViewMut};
use crate::DType;

/// The most rows in a task's block.
const BLOCK_ROWS: usize = 168 * STRIP;
/// The most rows of output for which a transposed `b` makes the matmul flip.
const FEW_ROWS: usize = 64;
/// The number of multiply-adds below which another thread costs more than it saves.
const MIN_WORK_PER_THREAD: usize = 1 << 19;

/// A matrix that is added to the product.
#[derive(Clone, Copy)]
pub enum Addend<'a> {
    /// What the output held before.
    Output,
    /// A matrix of the output's shape, or one row that is added to every row.
    Input(View<'a>),
}

/// Computes `out = scale · Σ a·b + Σ addends`.
pub fn matmul<'a>(mut pool: ThreadPool, out: ViewMut, scale: f32, mut terms: Vec<Term<'a>>, addends: &[Addend]) {
    let (a, b) = terms[0];
    let kernels = pool.kernels;
    let gemm_kernels = kernels.gemm_kernels();
    let may_round = terms.iter().all(|(a, _)| a.view.dtype() == DType::Bf16);
    let isa_kernels = if may_round { gemm_kernels.rounding } else { gemm_kernels.exact };
    let as_dots = dots::applies_to(&terms);

    // A transposed operand is slow to pack, so where that is most of the work we flip the matmul, and compute outᵀ =
    // bᵀ·aᵀ. For a few tokens, the weight then streams through once as it is stored, while the tokens stay in the L1
    // cache. The output is then transposed instead, which pays only if it is the smaller.
    let inner: usize = terms.iter().map(|(a, _)| a.shape()[1]).sum();
    let has_few_rows = out.rows() <= FEW_ROWS.min(inner);
    let flipped = !as_dots && if out.rows() > out.cols() { a.transposed } else { b.transposed && has_few_rows };
    if flipped {
        for term in &mut terms {
            let (a, b) = *term;
            *term = (b.flipped(), a.flipped());
        }
    }
    // From here on, rows and columns are those of the GEMM, and so are the output's columns and rows if it is flipped.
    let [rows, cols] = if flipped { [out.cols(), out.rows()] } else { [out.rows(), out.cols()] };
    if rows == 0 || cols == 0 {
        return;
    }
    let threads = pool.threads().min((rows * cols.max(16) * inner).div_ceil(MIN_WORK_PER_THREAD));
    let [height, width] =
        block_shape([rows, cols], gemm_kernels.tile_width.max(if as_dots { COLS } else { 1 }), threads);
    let stride = width.min(cols.next_multiple_of(16));
    // Either way, consecutive tasks go down the GEMM's rows, and so share a block of `b`.
    let tiles = out.into_tiles(if flipped { [width, height] } else { [height, width] });
    let order = if flipped { TileOrder::RowMajor } else { TileOrder::ColumnMajor };

    pool.run_tiles(
        [tiles],
        order,
        #[inline(always)]
        |[down, across], [tile], mut scratch| {
            let top = if flipped { across } else { down } * height;
            let left = if flipped { down } else { across } * width;
            let rows = top..rows.min(top + height);
            let cols = left..cols.min(left + width);
            let [packing] = take_scratch(&mut scratch, PACKING_LEN);
            let [sums] = take_scratch(&mut scratch, height * stride);
            let part =
                |(a, b): &Term<'a>| (a.part(rows.clone(), 0..a.shape()[1]), b.part(0..a.shape()[1], cols.clone()));
            let terms: Vec<_> = terms.iter().map(part).collect();
            let origin = if flipped { [left, top] } else { [top, left] };
            let mut out = OutputTile { tile, origin, scale, addends };

            if flipped {
                isa_kernels.tiled(Accumulator { values: sums, stride }, &terms, Mode::Set, packing);
                let line = &mut packing[..rows.len()];
                for col in 0..cols.len() {
                    line.iter_mut().zip(sums[col..].iter().step_by(stride)).for_each(|(to, from)| *to = *from);
                    out.finish_row(col, line);
                }
                return;
            }
            let mut epilogue = |finished: Range<usize>, sums: &mut [f32]| {
                kernels.with_features(
                    #[inline(always)]
                    || {
                        for (row, line) in finished.zip(sums.chunks_exact_mut(stride)) {
                            out.finish_row(row, &mut line[..cols.len()]);
                        }
                    },
                );
            };
            if as_dots {
                sums.fill(0.0);
                isa_kernels.dots(Accumulator { values: sums, stride }, &terms, packing);
                epilogue(0..rows.len(), sums);
            } else {
                isa_kernels.tiled(Accumulator { values: sums, stride }, &terms, Mode::Epilogue(&mut epilogue), packing);
            }
        },
    );
}

/// A task's tile of the output, with what is applied to the sums on their way there.
pub struct OutputTile<'a> {
    pub tile: ViewMut<'a>,
    /// The row and the column of the whole output at which the tile begins.
    pub origin: [usize; 2],
    pub scale: f32,
    pub addends: &'a [Addend<'a>],
}

impl OutputTile<'_> {
    /// Scales the sums for one row of the tile, adds the addends, and stores the result.
    #[inline(always)]
    pub fn finish_row(&mut self, row: usize, sums: &mut [f32]) {
        let [top, left] = self.origin;
        let scale = self.scale;
        if scale != 1.0 {
            sums.iter_mut().for_each(|sum| *sum *= scale);
        }
        for addend in self.addends {
            match addend {
                Addend::Output => self.tile.view().add_to(row, 0, sums),
                Addend::Input(view) => view.add_to(if view.rows() == 1 { 0 } else { top + row }, left, sums),
            }
        }
        self.tile.store(row, 0, sums);

        // The next strip will need the same columns, `STRIP` rows further down.
        for addend in self.addends {
            if let Addend::Input(view) = addend {
                view.prefetch(top + row + STRIP, left, sums.len());
            }
        }
        self.tile.prefetch(row + STRIP, 0, sums.len());
    }
}

/// Returns the height and width of the block that lets the busiest thread finish first. Smaller blocks share out more
/// evenly, but each packs its own copy of both operands.
fn block_shape([rows, cols]: [usize; 2], tile_width: usize, threads: usize) -> [usize; 2] {
    // Packing an element costs about as much as this many multiply-adds.
    const PACK_LEFT: usize = 4;
    const PACK_RIGHT: usize = 16;

    let fewest = rows.div_ceil(BLOCK_ROWS);
    let mut best_cost = usize::MAX;
    let mut best_shape = [STRIP, tile_width];
    for width in (tile_width..=BLOCK_COLS.min(cols.next_multiple_of(tile_width))).step_by(tile_width) {
        let across = cols.div_ceil(width);
        let rounds = (fewest * across).div_ceil(threads);
        for down in [fewest, rounds * threads / across, (rounds + 1) * threads / across] {
            let height = rows.div_ceil(down).next_multiple_of(STRIP);
            let block_cost = height * width + PACK_LEFT * height + PACK_RIGHT * width;
            let cost = (rows.div_ceil(height) * across).div_ceil(threads) * block_cost;
            // Among equal costs, the smaller block wins.
            if cost < best_cost || (cost == best_cost && [height, width] < best_shape) {
                best_cost = cost;
                best_shape = [height, width];
            }
        }
    }
    best_shape
}

const _: () = assert!(PACKING_LEN + BLOCK_ROWS * BLOCK_COLS <= SCRATCH_LEN);
