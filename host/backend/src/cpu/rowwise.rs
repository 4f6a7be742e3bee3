//! The operations whose rows are independent. Each loads a row as f32, computes, and stores the result.
//!
//! In a task, `row` counts from the top of the whole matrix, and `band_row` from the top of the task's own band of
//! the outputs.

use super::math::{OnlineSoftmax, dot, exp, sigmoid};
use super::pool::ThreadPool;
use super::scratch::take_scratch;
use super::view::{View, ViewMut};
use crate::adamw::AdamWCoefficients;
use crate::{Dropout, RopeStyle, chunk_ranges};

/// Long rows are processed in pieces of this many values, which stay in the L1 cache.
pub const PIECE: usize = 1024;
/// Elementwise operations use pieces this short, so that prefetching later pieces overlaps the work on this one.
const SHORT_PIECE: usize = 256;

#[inline(always)]
fn copy_row(to: &mut ViewMut, to_row: usize, from: &View, from_row: usize, scratch: &mut [f32]) {
    for cols in chunk_ranges(0..to.cols(), PIECE) {
        from.load(from_row, cols.start, &mut scratch[..cols.len()]);
        to.store(to_row, cols.start, &scratch[..cols.len()]);
    }
}

/// Computes `out[i] = table[source_row(i)]`.
pub fn gather(mut pool: ThreadPool, out: ViewMut, table: View, source_row: impl Fn(usize) -> usize + Sync) {
    pool.run_rows(
        [out],
        #[inline(always)]
        |rows, [mut out], scratch| {
            for (band_row, row) in rows.enumerate() {
                copy_row(&mut out, band_row, &table, source_row(row), scratch);
            }
        },
    );
}

/// Computes `out[ids[i]] = rows[i]`. It uses one thread, so that not even repeated ids could make a race.
pub fn scatter(mut pool: ThreadPool, mut out: ViewMut, rows: View, ids: View) {
    pool.run_serial(
        #[inline(always)]
        |scratch| {
            for row in 0..ids.rows() {
                copy_row(&mut out, ids.id(row) as usize, &rows, row, scratch);
            }
        },
    );
}

/// Fills `values` from the single row of `from`, starting at `start`, and prefetches the piece after the next.
#[inline(always)]
fn load_piece(from: &View, start: usize, values: &mut [f32]) {
    from.prefetch(0, start + values.len() + SHORT_PIECE, SHORT_PIECE);
    from.load(0, start, values);
}

/// Loads the same piece of every target and of `input`, lets `update` rewrite the targets' values, and stores them.
fn update_elementwise<const N: usize>(
    mut pool: ThreadPool,
    targets: [ViewMut; N],
    input: View,
    update: impl Fn([&mut [f32]; N], &[f32]) + Sync,
) {
    let input = input.flat();
    pool.run_flat(
        targets,
        #[inline(always)]
        |elements, mut targets, scratch| {
            let input = input.part(0..1, elements);
            for piece in chunk_ranges(0..input.cols(), SHORT_PIECE) {
                let mut scratch = &mut *scratch;
                let mut values: [_; N] = take_scratch(&mut scratch, piece.len());
                let [input_values] = take_scratch(&mut scratch, piece.len());
                for (target, values) in targets.iter().zip(&mut values) {
                    load_piece(&target.view(), piece.start, values);
                }
                load_piece(&input, piece.start, input_values);
                update(values.each_mut().map(|values| &mut **values), input_values);
                for (target, values) in targets.iter_mut().zip(&values) {
                    target.store(0, piece.start, values);
                }
            }
        },
    );
}

#[inline(always)]
fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + eps).sqrt()
}

pub fn rms_norm(mut pool: ThreadPool, out: ViewMut, input: View, weight: View, eps: f32) {
    pool.run_rows(
        [out],
        #[inline(always)]
        |rows, [mut out], mut scratch| {
            let [x, w] = take_scratch(&mut scratch, out.cols());
            for (band_row, row) in rows.enumerate() {
                if band_row == 0 || weight.rows() > 1 {
                    weight.load(row % weight.rows(), 0, w);
                }
                input.load(row, 0, x);
                let r = inverse_rms(x, eps);
                for (x, w) in x.iter_mut().zip(&*w) {
                    *x = *x * r * w;
                }
                out.store(band_row, 0, x);
            }
        },
    );
}

/// Computes dx = r·g - x · r³ · mean(g·x), where g = dy·w and r = 1/rms. Without `dy`, it works in place, and reads
/// dy from `dx`.
pub fn rms_norm_backward(
    mut pool: ThreadPool,
    dx: ViewMut,
    dy: Option<View>,
    input: View,
    weight: View,
    eps: f32,
    accumulate: bool,
) {
    pool.run_rows(
        [dx],
        #[inline(always)]
        |rows, [mut dx], mut scratch| {
            let [x, w, g] = take_scratch(&mut scratch, dx.cols());
            for (band_row, row) in rows.enumerate() {
                if band_row == 0 || weight.rows() > 1 {
                    weight.load(row % weight.rows(), 0, w);
                }
                input.load(row, 0, x);
                match dy {
                    Some(dy) => dy.load(row, 0, g),
                    None => dx.view().load(band_row, 0, g),
                }
                for (g, w) in g.iter_mut().zip(&*w) {
                    *g *= w;
                }
                let r = inverse_rms(x, eps);
                let projection = r * r * r * dot(g, x) / x.len() as f32;
                for (g, x) in g.iter_mut().zip(&*x) {
                    *g = r * *g - x * projection;
                }
                if accumulate {
                    dx.view().add_to(band_row, 0, g);
                }
                dx.store(band_row, 0, g);
            }
        },
    );
}

pub fn rope_angles(mut pool: ThreadPool, out: ViewMut, positions: View, frequencies: View) {
    pool.run_rows([out], |rows, [mut out], scratch| {
        let values = &mut scratch[..out.cols()];
        for (band_row, row) in rows.enumerate() {
            let (cos, sin) = values.split_at_mut(frequencies.cols());
            for (i, (cos, sin)) in cos.iter_mut().zip(sin).enumerate() {
                (*sin, *cos) = (positions.id(row) as f32 * frequencies.get(0, i)).sin_cos();
            }
            out.store(band_row, 0, values);
        }
    });
}

pub fn rope(mut pool: ThreadPool, x: ViewMut, angles: View, rope_style: RopeStyle, head_dim: usize, inverse: bool) {
    let rotary_dim = angles.cols();
    let sign = if inverse { -1.0 } else { 1.0 };
    pool.run_rows(
        [x],
        #[inline(always)]
        |rows, [mut x], mut scratch| {
            let [cos_sin, head] = take_scratch(&mut scratch, rotary_dim);
            for (band_row, row) in rows.enumerate() {
                angles.load(row, 0, cos_sin);
                let (cos, sin) = cos_sin.split_at(rotary_dim / 2);
                for col in (0..x.cols()).step_by(head_dim) {
                    x.view().load(band_row, col, head);
                    let rotate = |((a, b), (cos, sin)): ((&mut f32, &mut f32), (&f32, &f32))| {
                        (*a, *b) = (*a * cos - *b * (sign * sin), *b * cos + *a * (sign * sin));
                    };
                    if rope_style == RopeStyle::RotateHalf {
                        let (first, second) = head.split_at_mut(rotary_dim / 2);
                        first.iter_mut().zip(second).zip(cos.iter().zip(sin)).for_each(rotate);
                    } else {
                        let pairs = head.as_chunks_mut().0.iter_mut().map(|[a, b]| (a, b));
                        pairs.zip(cos.iter().zip(sin)).for_each(rotate);
                    }
                    x.store(band_row, col, head);
                }
            }
        },
    );
}

pub fn swiglu(mut pool: ThreadPool, out: ViewMut, gate: View, up: View) {
    pool.run_flat(
        [out],
        #[inline(always)]
        |elements, [mut out], scratch| {
            let gate = gate.flat().part(0..1, elements.clone());
            let up = up.flat().part(0..1, elements);
            for piece in chunk_ranges(0..out.cols(), SHORT_PIECE) {
                let [values, up_values] = take_scratch(&mut &mut *scratch, piece.len());
                load_piece(&gate, piece.start, values);
                load_piece(&up, piece.start, up_values);
                for (value, up) in values.iter_mut().zip(up_values) {
                    *value *= sigmoid(*value) * *up;
                }
                out.store(0, piece.start, values);
            }
        },
    );
}

pub fn swiglu_backward(pool: ThreadPool, gate: ViewMut, up: ViewMut, d_out: View) {
    update_elementwise(
        pool,
        [gate, up],
        d_out,
        #[inline(always)]
        |[gate, up], d_out| {
            for ((gate, up), d_out) in gate.iter_mut().zip(up).zip(d_out) {
                let s = sigmoid(*gate);
                let d_gate = *d_out * *up * s * (1.0 + *gate * (1.0 - s));
                let d_up = *d_out * *gate * s;
                *gate = d_gate;
                *up = d_up;
            }
        },
    );
}

pub fn dropout(mut pool: ThreadPool, out: ViewMut, x: View, seeds: View, mask: Dropout, accumulate: bool) {
    pool.run_rows(
        [out],
        #[inline(always)]
        |rows, [mut out], scratch| {
            for (band_row, row) in rows.enumerate() {
                for cols in chunk_ranges(0..x.cols(), PIECE) {
                    let values = &mut scratch[..cols.len()];
                    let seed = seeds.id(row);
                    // A local copy lets the compiler see that the loop below cannot change the mask.
                    let local_mask = mask;
                    x.load(row, cols.start, values);
                    for (i, value) in values.iter_mut().enumerate() {
                        *value *= local_mask.multiplier(seed, (cols.start + i) as u32);
                    }
                    if accumulate {
                        out.view().add_to(band_row, cols.start, values);
                    }
                    out.store(band_row, cols.start, values);
                }
            }
        },
    );
}

pub fn cross_entropy(
    mut pool: ThreadPool,
    logits: ViewMut,
    targets: View,
    weights: View,
    log_probs: ViewMut,
    inverse_temperature: f32,
) {
    pool.run_rows(
        [logits, log_probs],
        #[inline(always)]
        |rows, [mut logits, mut log_probs], scratch| {
            for (band_row, row) in rows.enumerate() {
                let mut softmax = OnlineSoftmax::EMPTY;
                for cols in chunk_ranges(0..logits.cols(), PIECE) {
                    logits.view().load(band_row, cols.start, &mut scratch[..cols.len()]);
                    softmax.update(&mut scratch[..cols.len()], inverse_temperature);
                }
                let target = targets.id(row) as usize;
                let weight = inverse_temperature * weights.get(row, 0);
                let target_logit = logits.view().get(band_row, target);
                let log_prob = inverse_temperature * target_logit - softmax.max - softmax.sum.ln();
                log_probs.store(band_row, 0, &[log_prob]);

                // The gradient is weight · (softmax - one_hot(target)).
                let scale = weight / softmax.sum;
                for cols in chunk_ranges(0..logits.cols(), PIECE) {
                    let values = &mut scratch[..cols.len()];
                    logits.view().load(band_row, cols.start, values);
                    for value in values.iter_mut() {
                        *value = scale * exp(*value * inverse_temperature - softmax.max);
                    }
                    logits.store(band_row, cols.start, values);
                }
                logits.store(band_row, target, &[weight * log_prob.exp_m1()]);
            }
        },
    );
}

/// Computes `total += Σ left · right` on one thread. The pieces' sums are added in f64.
pub fn add_dot(mut pool: ThreadPool, mut total: ViewMut, left: View, right: View) {
    let left = left.flat();
    let right = right.flat();
    pool.run_serial(
        #[inline(always)]
        |scratch| {
            let mut sum = f64::from(total.view().get(0, 0));
            for piece in chunk_ranges(0..left.cols(), PIECE) {
                let [a, b] = take_scratch(&mut &mut *scratch, piece.len());
                left.load(0, piece.start, a);
                right.load(0, piece.start, b);
                sum += f64::from(dot(a, b));
            }
            total.store(0, 0, &[sum as f32]);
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
    update_elementwise(
        pool,
        [values, first_moments, second_moments],
        grads,
        #[inline(always)]
        move |[values, first, second], grads| {
            for ((value, grad), (m, v)) in values.iter_mut().zip(grads).zip(first.iter_mut().zip(second)) {
                let grad = *grad * clip;
                *m = beta1 * *m + one_minus_beta1 * grad;
                *v = beta2 * *v + one_minus_beta2 * grad * grad;
                *value = *value * decay - step_size * *m / (v.sqrt() / sqrt_bias_correction + epsilon);
            }
        },
    );
}
