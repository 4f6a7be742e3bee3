//! Shares a product among threads. Each task sums one block of the output in f32, over every
//! term, and rounds it once.

use std::ops::Range;

use super::dots::{self, COLS};
use super::gemm::{Accumulator, BLOCK_COLS, Mode, PACKING_LEN, Term};
use super::pack::STRIP;
use super::pool::{ThreadPool, take_scratch};
use super::view::View;
use crate::DType;

/// The most rows in a task's block.
const BLOCK_ROWS: usize = 168 * STRIP;
const FEW_ROWS: usize = 64;
/// Multiply-adds below which a second thread costs more than it saves.
const MIN_WORK_PER_THREAD: usize = 1 << 19;

pub fn matmul<'a>(mut pool: ThreadPool, out: View, scale: f32, mut terms: Vec<Term<'a>>, addends: &[View]) {
    let (a, b) = terms[0];
    let kernels = pool.kernels;
    let gemm_kernels = pool.kernels.gemm_kernels();
    let may_round = terms.iter().all(|(a, _)| a.view.dtype() == DType::Bf16);
    let isa_kernels = if may_round { gemm_kernels.rounding } else { gemm_kernels.exact };
    let as_dots = dots::applies_to(&terms);

    // A transposed factor is slow to pack, so where that is most of the work we compute outᵀ = bᵀ·aᵀ. The weight of
    // a few tokens then streams through once, as it is stored, while all of them stay in the first-level cache.
    let flipped =
        !as_dots && if out.rows() > out.cols() { a.transposed } else { b.transposed && out.rows() <= FEW_ROWS };
    if flipped {
        terms.iter_mut().for_each(|(a, b)| (*a, *b) = (b.flipped(), a.flipped()));
    }
    let [rows, cols] = if flipped { out.t() } else { out.n() }.shape();
    if rows == 0 || cols == 0 {
        return;
    }
    let inner: usize = terms.iter().map(|(a, _)| a.shape()[1]).sum();
    let threads = pool.threads().min((rows * cols.max(16) * inner).div_ceil(MIN_WORK_PER_THREAD));
    let [height, width] =
        block_shape([rows, cols], gemm_kernels.tile_width.max(if as_dots { COLS } else { 1 }), threads);
    let down = rows.div_ceil(height);
    let stride = width.min(cols.next_multiple_of(16));

    pool.run(
        down * cols.div_ceil(width),
        #[inline(always)]
        |task, mut scratch| {
            let top = task % down * height;
            let left = task / down * width;
            let rows = top..rows.min(top + height);
            let cols = left..cols.min(left + width);
            let [packing] = take_scratch(&mut scratch, PACKING_LEN);
            let [sums] = take_scratch(&mut scratch, height * stride);
            let part =
                |(a, b): &Term<'a>| (a.part(rows.clone(), 0..a.shape()[1]), b.part(0..a.shape()[1], cols.clone()));
            let terms: Vec<_> = terms.iter().map(part).collect();
            let finish_rows = |some: Range<usize>, sums: &mut [f32]| {
                kernels.with_features(
                    #[inline(always)]
                    || {
                        for (row, line) in some.zip(sums.chunks_exact_mut(stride)) {
                            finish(out, top + row, left, &mut line[..cols.len()], scale, addends);
                        }
                    },
                );
            };
            if as_dots {
                sums.fill(0.0);
                isa_kernels.dots(Accumulator { values: sums, stride }, &terms, packing);
                finish_rows(0..rows.len(), sums);
            } else if flipped {
                isa_kernels.tiled(Accumulator { values: sums, stride }, &terms, Mode::Set, packing);
                let line = &mut packing[..rows.len()];
                for (at, row) in cols.enumerate() {
                    line.iter_mut().zip(sums[at..].iter().step_by(stride)).for_each(|(to, from)| *to = *from);
                    finish(out, row, top, line, scale, addends);
                }
            } else {
                isa_kernels.tiled(Accumulator { values: sums, stride }, &terms, Mode::Epilogue(&finish_rows), packing);
            }
        },
    );
}

#[inline(always)]
fn finish(out: View, row: usize, col: usize, sums: &mut [f32], scale: f32, addends: &[View]) {
    if scale != 1.0 {
        sums.iter_mut().for_each(|sum| *sum *= scale);
    }
    for addend in addends {
        addend.add_to(if addend.rows() == 1 { 0 } else { row }, col, sums);
    }
    out.store(row, col, sums);
    // For the next strip.
    addends.iter().chain([&out]).for_each(|view| view.prefetch(row + STRIP, col, sums.len()));
}

/// The block that lets the busiest thread finish first. Smaller blocks share out more evenly,
/// but each packs its own copy of both factors.
fn block_shape([rows, cols]: [usize; 2], tile_width: usize, threads: usize) -> [usize; 2] {
    // Packing an element costs about as much as this many multiply-adds.
    const PACK_LEFT: usize = 4;
    const PACK_RIGHT: usize = 16;

    let fewest = rows.div_ceil(BLOCK_ROWS);
    let mut best = (usize::MAX, [STRIP, tile_width]);
    for width in (tile_width..=BLOCK_COLS.min(cols.next_multiple_of(tile_width))).step_by(tile_width) {
        let across = cols.div_ceil(width);
        let rounds = (fewest * across).div_ceil(threads);
        for down in [fewest, rounds * threads / across, (rounds + 1) * threads / across] {
            let height = rows.div_ceil(down).next_multiple_of(STRIP);
            let each = height * width + PACK_LEFT * height + PACK_RIGHT * width;
            best = best.min(((rows.div_ceil(height) * across).div_ceil(threads) * each, [height, width]));
        }
    }
    best.1
}

const _: () = assert!(PACKING_LEN + BLOCK_ROWS * BLOCK_COLS <= super::pool::SCRATCH_LEN);
