//! The short causal depthwise convolution, and its backward.

use super::math::sigmoid;
use super::pool::ThreadPool;
use super::rowwise::PIECE;
use super::scratch::take_scratch;
use super::view::{Inputs, View, ViewMut};
use crate::{Conv, chunk_ranges};

/// Computes `sums += weight[tap] · from[row]`, for the columns from `col` on.
#[inline(always)]
fn add_tap(sums: &mut [f32], from: &View, row: usize, weight: &View, tap: usize, col: usize, mut scratch: &mut [f32]) {
    let [x, w] = take_scratch(&mut scratch, sums.len());
    from.load(row, col, x);
    weight.load(tap, col, w);
    sums.iter_mut().zip(x.iter().zip(&*w)).for_each(|(sum, (x, w))| *sum += x * w);
}

/// Computes the pre-activations a piece at a time, and stores what `finish(sums, old, scratch)` makes of them. `old`
/// is the piece of `out` that they are about to replace.
fn convolve(
    pool: &mut ThreadPool,
    inputs: &Inputs,
    op: &Conv,
    out: ViewMut,
    finish: impl Fn(&mut [f32], View, &mut [f32]) + Sync,
) {
    let x = inputs.view(op.x);
    let weight = inputs.view(op.weight);
    let bias = op.bias.map(|bias| inputs.view(bias));
    let positions = inputs.view(op.positions);
    pool.run_rows(
        [out],
        #[inline(always)]
        |rows, [mut out], scratch| {
            let (sums, scratch) = scratch.split_at_mut(PIECE);
            for (band_row, row) in rows.enumerate() {
                for cols in chunk_ranges(0..x.cols(), PIECE) {
                    let sums = &mut sums[..cols.len()];
                    match bias {
                        Some(bias) => bias.load(0, cols.start, sums),
                        None => sums.fill(0.0),
                    }
                    for back in 0..weight.rows().min(positions.id(row) as usize + 1) {
                        let tap = weight.rows() - 1 - back;
                        add_tap(sums, &x, row - back, &weight, tap, cols.start, scratch);
                    }
                    finish(sums, out.view().part(band_row..band_row + 1, cols.clone()), scratch);
                    out.store(band_row, cols.start, sums);
                }
            }
        },
    );
}

pub fn forward(mut pool: ThreadPool, inputs: &Inputs, op: &Conv, out: ViewMut) {
    convolve(
        &mut pool,
        inputs,
        op,
        out,
        #[inline(always)]
        |sums, _, _| {
            if op.silu {
                sums.iter_mut().for_each(|sum| *sum *= sigmoid(*sum));
            }
        },
    );
}

/// Turns `grad` from the gradient for SiLU's output into that for the pre-activations.
fn silu_backward(pool: &mut ThreadPool, inputs: &Inputs, op: &Conv, grad: ViewMut) {
    convolve(
        pool,
        inputs,
        op,
        grad,
        #[inline(always)]
        |sums, d_out, scratch| {
            d_out.load(0, 0, &mut scratch[..sums.len()]);
            for (sum, d_out) in sums.iter_mut().zip(scratch) {
                let s = sigmoid(*sum);
                *sum = *d_out * s * (1.0 + *sum * (1.0 - s));
            }
        },
    );
}

/// Turns `d_out` into the gradient for the pre-activations, in place, and then convolves that backwards into `dx`.
pub fn backward(mut pool: ThreadPool, inputs: &Inputs, op: &Conv, mut d_out: ViewMut, dx: ViewMut) {
    if op.silu {
        silu_backward(&mut pool, inputs, op, d_out.reborrow());
    }
    let d_sums = d_out.view();
    let weight = inputs.view(op.weight);
    let positions = inputs.view(op.positions);
    let tokens = dx.rows();
    pool.run_rows(
        [dx],
        #[inline(always)]
        |rows, [mut dx], scratch| {
            let (sums, scratch) = scratch.split_at_mut(PIECE);
            for (band_row, row) in rows.enumerate() {
                for cols in chunk_ranges(0..dx.cols(), PIECE) {
                    let sums = &mut sums[..cols.len()];
                    sums.fill(0.0);
                    for ahead in 0..weight.rows().min(tokens - row) {
                        if positions.id(row + ahead) as usize >= ahead {
                            let tap = weight.rows() - 1 - ahead;
                            add_tap(sums, &d_sums, row + ahead, &weight, tap, cols.start, scratch);
                        }
                    }
                    dx.store(band_row, cols.start, sums);
                }
            }
        },
    );
}
