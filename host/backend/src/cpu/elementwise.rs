//! The operations in which each element depends only on the same element of the inputs.

use super::math::sigmoid;
use super::pool::ThreadPool;
use super::scratch::take_scratch;
use super::view::{View, ViewMut};
use crate::adamw::AdamWCoefficients;
use crate::chunk_ranges;

/// A row is processed in pieces this short, so that prefetching later pieces overlaps the work on this one.
const PIECE: usize = 256;

/// Whether an operation reads what its outputs held before.
#[derive(Clone, Copy, PartialEq)]
enum Outputs {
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
fn map_pieces<const N: usize, const M: usize>(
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

pub fn swiglu(pool: ThreadPool, out: ViewMut, gate: View, up: View) {
    map_pieces(
        pool,
        [out],
        Outputs::Overwrite,
        [gate, up],
        #[inline(always)]
        |[out], [gate, up]| {
            for ((out, gate), up) in out.iter_mut().zip(gate).zip(up) {
                *out = gate * (sigmoid(*gate) * up);
            }
        },
    );
}

/// Replaces `gate` and `up` with their gradients, and `d_out` with the forward's output.
pub fn swiglu_backward(pool: ThreadPool, gate: ViewMut, up: ViewMut, d_out: ViewMut) {
    map_pieces(
        pool,
        [gate, up, d_out],
        Outputs::Update,
        [],
        #[inline(always)]
        |[gate, up, d_out], []| {
            for ((gate, up), d_out) in gate.iter_mut().zip(up).zip(d_out) {
                let s = sigmoid(*gate);
                let d_gate = *d_out * *up * s * (1.0 + *gate * (1.0 - s));
                let d_up = *d_out * *gate * s;
                *d_out = *gate * (s * *up);
                *gate = d_gate;
                *up = d_up;
            }
        },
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
