//! The operations in which each element depends only on the same element of the inputs.

use super::math::tanh;
use super::pool::ThreadPool;
use super::scratch::take_scratch;
use super::view::{View, ViewMut};
use crate::adamw::AdamWCoefficients;
use crate::chunk_ranges;

/// A row is processed in pieces this short, so that prefetching later pieces overlaps the work on this one.
const PIECE: usize = 256;

/// Whether an operation reads what its outputs held before.
#[derive(Clone, Copy, PartialEq)]
pub enum Outputs {
    Update,
    Overwrite,
}

/// Fills `values` from a row of `from`, starting at `col`, and prefetches the piece after the next.
#[inline(always)]
fn load_piece(from: &View, row: usize, col: usize, values: &mut [f32]) {
    let ahead = col + 2 * PIECE;
    if ahead < from.cols() {
        from.prefetch(row, ahead, PIECE);
    } else {
        from.prefetch(row + 1, ahead - from.cols(), PIECE);
    }
    from.load(row, col, values);
}

/// Loads the same piece of every input, lets `compute` write that piece of every output, and stores those.
pub fn map_pieces<const N: usize, const M: usize>(
    mut pool: ThreadPool,
    outputs: [ViewMut; N],
    mode: Outputs,
    inputs: [View; M],
    compute: impl Fn([&mut [f32]; N], [&[f32]; M]) + Sync,
) {
    pool.run_blocks(
        outputs,
        #[inline(always)]
        |rows, cols, mut outputs, scratch| {
            let inputs = inputs.map(|input| input.part(rows.clone(), cols.clone()));
            for row in 0..rows.len() {
                for piece in chunk_ranges(0..cols.len(), PIECE) {
                    let mut scratch = &mut *scratch;
                    let mut output_values: [_; N] = take_scratch(&mut scratch, piece.len());
                    let mut input_values: [_; M] = take_scratch(&mut scratch, piece.len());
                    if mode == Outputs::Update {
                        for (output, values) in outputs.iter().zip(&mut output_values) {
                            load_piece(&output.view(), row, piece.start, values);
                        }
                    }
                    for (input, values) in inputs.iter().zip(&mut input_values) {
                        load_piece(input, row, piece.start, values);
                    }
                    compute(output_values.each_mut().map(|values| &mut **values), input_values.map(|values| &*values));
                    for (output, values) in outputs.iter_mut().zip(&output_values) {
                        output.store(row, piece.start, values);
                    }
                }
            }
        },
    );
}

/// Computes `out += x`.
pub fn add(pool: ThreadPool, out: ViewMut, x: View) {
    map_pieces(
        pool,
        [out],
        Outputs::Update,
        [x],
        #[inline(always)]
        |[out], [x]| {
            for (out, x) in out.iter_mut().zip(x) {
                *out += x;
            }
        },
    );
}

/// Replaces each value of `x` with a function of it.
fn map_in_place(pool: ThreadPool, x: ViewMut, function: impl Fn(f32) -> f32 + Sync) {
    map_pieces(
        pool,
        [x],
        Outputs::Update,
        [],
        #[inline(always)]
        |[x], []| {
            for value in x {
                *value = function(*value);
            }
        },
    );
}

pub fn scale(pool: ThreadPool, x: ViewMut, factor: f32) {
    map_in_place(
        pool,
        x,
        #[inline(always)]
        move |value| value * factor,
    );
}

pub fn soft_cap(pool: ThreadPool, x: ViewMut, cap: f32) {
    map_in_place(
        pool,
        x,
        #[inline(always)]
        move |value| cap * tanh(value / cap),
    );
}

/// Takes one optimizer step. The gradients are first multiplied by `clip`.
pub fn adamw(
    pool: ThreadPool,
    values: ViewMut,
    first_moments: ViewMut,
    second_moments: ViewMut,
    grads: View,
    coefficients: AdamWCoefficients,
    clip: f32,
) {
    let AdamWCoefficients { decay, step_size, sqrt_bias_correction, epsilon, .. } = coefficients;
    let [beta1, beta2] = coefficients.betas;
    let [one_minus_beta1, one_minus_beta2] = coefficients.one_minus_betas;
    map_pieces(
        pool,
        [values, first_moments, second_moments].map(ViewMut::flat),
        Outputs::Update,
        [grads.flat()],
        #[inline(always)]
        move |[values, first, second], [grads]| {
            for ((value, grad), (m, v)) in values.iter_mut().zip(grads).zip(first.iter_mut().zip(second)) {
                let grad = *grad * clip;
                *m = beta1 * *m + one_minus_beta1 * grad;
                *v = beta2 * *v + one_minus_beta2 * grad * grad;
                *value = *value * decay - step_size * *m / (v.sqrt() / sqrt_bias_correction + epsilon);
            }
        },
    );
}
