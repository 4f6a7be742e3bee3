//! Mamba-2's short causal convolution.

use super::math::sigmoid;
use super::pool::{ThreadPool, take_scratch};
use super::rowwise::PIECE;
use super::view::View;
use crate::chunk_ranges;

/// `sums += weight[tap] · from[row]`, from the column `col` on.
#[inline(always)]
fn add_tap(sums: &mut [f32], [from, weight]: [View; 2], [row, tap, col]: [usize; 3], mut scratch: &mut [f32]) {
    let [x, w] = take_scratch(&mut scratch, sums.len());
    from.load(row, col, x);
    weight.load(tap, col, w);
    sums.iter_mut().zip(x.iter().zip(&*w)).for_each(|(sum, (x, w))| *sum += x * w);
}

/// Stores to `out` what `finish(row, col, sums, scratch)` makes of the sums before their activation.
fn convolve(
    pool: &mut ThreadPool,
    out: View,
    [x, weight, bias, positions]: [View; 4],
    finish: impl Fn(usize, usize, &mut [f32], &mut [f32]) + Sync,
) {
    pool.run_rows(
        x.rows(),
        x.cols(),
        #[inline(always)]
        |rows, scratch| {
            let (sums, scratch) = scratch.split_at_mut(PIECE);
            for row in rows {
                for cols in chunk_ranges(0..x.cols(), PIECE) {
                    let sums = &mut sums[..cols.len()];
                    bias.load(0, cols.start, sums);
                    for back in 0..weight.rows().min(positions.id(row) as usize + 1) {
                        add_tap(sums, [x, weight], [row - back, weight.rows() - 1 - back, cols.start], scratch);
                    }
                    finish(row, cols.start, sums, scratch);
                    out.store(row, cols.start, sums);
                }
            }
        },
    );
}

pub fn forward(mut pool: ThreadPool, out: View, inputs: [View; 4]) {
    convolve(
        &mut pool,
        out,
        inputs,
        #[inline(always)]
        |_, _, sums, _| sums.iter_mut().for_each(|sum| *sum *= sigmoid(*sum)),
    );
}

pub fn backward(mut pool: ThreadPool, [dx, d_out]: [View; 2], inputs @ [_, weight, _, positions]: [View; 4]) {
    convolve(
        &mut pool,
        d_out,
        inputs,
        #[inline(always)]
        |row, col, sums, scratch| {
            d_out.load(row, col, &mut scratch[..sums.len()]);
            for (sum, d_out) in sums.iter_mut().zip(scratch) {
                let s = sigmoid(*sum);
                *sum = *d_out * s * (1.0 + *sum * (1.0 - s));
            }
        },
    );
    pool.run_rows(
        dx.rows(),
        dx.cols(),
        #[inline(always)]
        |rows, scratch| {
            let (sums, scratch) = scratch.split_at_mut(PIECE);
            for row in rows {
                for cols in chunk_ranges(0..dx.cols(), PIECE) {
                    let sums = &mut sums[..cols.len()];
                    sums.fill(0.0);
                    for ahead in 0..weight.rows().min(dx.rows() - row) {
                        if positions.id(row + ahead) as usize >= ahead {
                            let tap = weight.rows() - 1 - ahead;
                            add_tap(sums, [d_out, weight], [row + ahead, tap, cols.start], scratch);
                        }
                    }
                    dx.store(row, cols.start, sums);
                }
            }
        },
    );
}
