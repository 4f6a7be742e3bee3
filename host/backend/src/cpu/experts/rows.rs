//! The operations of mixtures of experts that weigh, sum or move whole rows.

use crate::chunk_ranges;
use crate::cpu::math::{dot, scale, sigmoid};
use crate::cpu::pool::{ThreadPool, TileOrder};
use crate::cpu::rowwise::PIECE;
use crate::cpu::scratch::take_scratch;
use crate::cpu::view::{View, ViewMut};

/// Returns the dot product of a row of `left` and a row of `right`.
#[inline(always)]
fn row_dot(left: View, left_row: usize, right: View, right_row: usize, scratch: &mut [f32]) -> f32 {
    let mut sum = 0.0;
    for cols in chunk_ranges(0..left.cols(), PIECE) {
        let [a, b] = take_scratch(&mut &mut *scratch, cols.len());
        left.load(left_row, cols.start, a);
        right.load(right_row, cols.start, b);
        sum += dot(a, b);
    }
    sum
}

pub fn combine(mut pool: ThreadPool, out: ViewMut, sorted: View, rows: View, weights: Option<View>, accumulate: bool) {
    pool.run_blocks(
        [out],
        #[inline(always)]
        |tokens, cols, [mut out], mut scratch| {
            let [sums, values] = take_scratch(&mut scratch, cols.len());
            for (band_row, token) in tokens.enumerate() {
                sums.fill(0.0);
                for (slot, &row) in rows.row_slice::<u32>(token, 0, rows.cols()).iter().enumerate() {
                    let weight = weights.map_or(1.0, |weights| weights.get(token, slot));
                    sorted.load(row as usize, cols.start, values);
                    for (sum, value) in sums.iter_mut().zip(&*values) {
                        *sum += weight * value;
                    }
                }
                if accumulate {
                    out.view().add_to(band_row, 0, sums);
                }
                out.store(band_row, 0, sums);
            }
        },
    );
}

/// Computes `out[t, k] = left[r] · right[r]`, where r is `rows[t, k]`.
pub fn assignment_dots(mut pool: ThreadPool, out: ViewMut, left: View, right: View, rows: View) {
    const TOKENS_PER_TASK: usize = 8;
    let top_k = rows.cols();
    pool.run_tiles(
        [out.into_tiles([TOKENS_PER_TASK, top_k])],
        TileOrder::RowMajor,
        #[inline(always)]
        |[down, _], [mut out], scratch| {
            for band_row in 0..out.rows() {
                let token = down * TOKENS_PER_TASK + band_row;
                for (slot, &row) in rows.row_slice::<u32>(token, 0, top_k).iter().enumerate() {
                    out.store(band_row, slot, &[row_dot(left, row as usize, right, row as usize, scratch)]);
                }
            }
        },
    );
}

/// Multiplies row `rows[t, k]` of `sorted` by `weights[t, k]`. Each thread owns a band of the sorted rows, and looks
/// through all assignments for its own.
pub fn weigh(mut pool: ThreadPool, sorted: ViewMut, rows: View, weights: View) {
    let height = sorted.rows().div_ceil(pool.threads());
    let width = sorted.cols();
    let rows = rows.flat().row_slice::<u32>(0, 0, sorted.rows());
    let weights = weights.flat().row_slice::<f32>(0, 0, sorted.rows());
    pool.run_tiles(
        [sorted.into_tiles([height, width])],
        TileOrder::RowMajor,
        #[inline(always)]
        |[down, _], [mut band], scratch| {
            for (&row, &weight) in rows.iter().zip(weights).filter(|(row, _)| **row as usize / height == down) {
                let band_row = row as usize % height;
                for cols in chunk_ranges(0..width, PIECE) {
                    let values = &mut scratch[..cols.len()];
                    band.view().load(band_row, cols.start, values);
                    scale(values, weight);
                    band.store(band_row, cols.start, values);
                }
            }
        },
    );
}

pub fn gate_rows(mut pool: ThreadPool, out: ViewMut, x: View, gate: View, accumulate: bool) {
    pool.run_blocks(
        [out],
        #[inline(always)]
        |tokens, cols, [mut out], scratch| {
            let values = &mut scratch[..cols.len()];
            for (band_row, token) in tokens.enumerate() {
                x.load(token, cols.start, values);
                scale(values, sigmoid(gate.get(token, 0)));
                if accumulate {
                    out.view().add_to(band_row, 0, values);
                }
                out.store(band_row, 0, values);
            }
        },
    );
}

pub fn gate_rows_backward(mut pool: ThreadPool, x: ViewMut, gate: ViewMut, d_out: View) {
    pool.run_rows(
        [x, gate],
        #[inline(always)]
        |tokens, [mut x, mut gate], scratch| {
            for (band_row, token) in tokens.enumerate() {
                let share = sigmoid(gate.view().get(band_row, 0));
                let d_share = row_dot(x.view(), band_row, d_out, token, scratch);
                gate.store(band_row, 0, &[d_share * share * (1.0 - share)]);
                for cols in chunk_ranges(0..x.cols(), PIECE) {
                    let values = &mut scratch[..cols.len()];
                    d_out.load(token, cols.start, values);
                    scale(values, share);
                    x.store(band_row, cols.start, values);
                }
            }
        },
    );
}

/// Each task moves a square that fits in the L1 cache.
pub fn transpose(mut pool: ThreadPool, out: ViewMut, x: View, accumulate: bool) {
    const SIDE: usize = 64;
    pool.run_tiles(
        [out.into_tiles([SIDE, SIDE])],
        TileOrder::RowMajor,
        #[inline(always)]
        |[down, across], [mut out], mut scratch| {
            let [square] = take_scratch(&mut scratch, SIDE * SIDE);
            let [line] = take_scratch(&mut scratch, out.cols());
            for (col, values) in square.chunks_exact_mut(SIDE).take(out.cols()).enumerate() {
                x.load(across * SIDE + col, down * SIDE, &mut values[..out.rows()]);
            }
            for row in 0..out.rows() {
                for (value, stored_row) in line.iter_mut().zip(square.chunks_exact(SIDE)) {
                    *value = stored_row[row];
                }
                if accumulate {
                    out.view().add_to(row, 0, line);
                }
                out.store(row, 0, line);
            }
        },
    );
}
