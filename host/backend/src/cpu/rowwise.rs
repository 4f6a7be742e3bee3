//! Operations whose rows are independent. Each loads a row as f32, computes, and stores it.

use super::math::{OnlineSoftmax, dot, exp, sigmoid};
use super::pool::{ThreadPool, take_scratch};
use super::view::View;
use crate::ops::AdamWCoefficients;
use crate::{AdamW, Dropout, RopeStyle, chunk_ranges};

/// Long rows go in pieces of this many values, which stay in the first-level cache.
pub const PIECE: usize = 1024;
/// Short enough that fetching later pieces overlaps the work on this one.
const SHORT_PIECE: usize = 256;

/// Copies `count` rows, where `route(i)` is the row to write and the row to read.
pub fn copy_rows(
    mut pool: ThreadPool,
    to: View,
    from: View,
    count: usize,
    route: impl Fn(usize) -> (usize, usize) + Sync,
) {
    pool.run_rows(
        count,
        to.cols(),
        #[inline(always)]
        |rows, scratch| {
            for (to_row, from_row) in rows.map(&route) {
                for cols in chunk_ranges(0..to.cols(), PIECE) {
                    from.load(from_row, cols.start, &mut scratch[..cols.len()]);
                    to.store(to_row, cols.start, &scratch[..cols.len()]);
                }
            }
        },
    );
}

/// Loads the same piece of every input, lets `change` rewrite them, and stores each output from
/// the input in its position.
fn elementwise<const N: usize>(
    mut pool: ThreadPool,
    inputs: [View; N],
    outputs: &[View],
    change: impl Fn([&mut [f32]; N]) + Sync,
) {
    pool.run_rows(
        inputs[0].flat().cols(),
        1,
        #[inline(always)]
        |range, scratch| {
            for piece in chunk_ranges(range, SHORT_PIECE) {
                let mut values: [_; N] = take_scratch(&mut &mut *scratch, piece.len());
                for (input, values) in inputs.iter().zip(&mut values) {
                    input.flat().prefetch(0, piece.end + SHORT_PIECE, SHORT_PIECE);
                    input.flat().load(0, piece.start, values);
                }
                change(values.each_mut().map(|values| &mut **values));
                for (output, values) in outputs.iter().zip(&values) {
                    output.flat().store(0, piece.start, values);
                }
            }
        },
    );
}

#[inline(always)]
fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + eps).sqrt()
}

pub fn rms_norm(mut pool: ThreadPool, [out, input, weight]: [View; 3], eps: f32) {
    pool.run_rows(
        out.rows(),
        out.cols(),
        #[inline(always)]
        |rows, mut scratch| {
            let [x, w] = take_scratch(&mut scratch, out.cols());
            for row in rows.clone() {
                if row == rows.start || weight.rows() > 1 {
                    weight.load(row % weight.rows(), 0, w);
                }
                input.load(row, 0, x);
                let r = inverse_rms(x, eps);
                for (x, w) in x.iter_mut().zip(&*w) {
                    *x = *x * r * w;
                }
                out.store(row, 0, x);
            }
        },
    );
}

/// With g = dy·w and r = 1/rms: dx = r·g - x · r³ · mean(g·x).
pub fn rms_norm_backward(mut pool: ThreadPool, [dx, dy, input, weight]: [View; 4], eps: f32, accumulate: bool) {
    pool.run_rows(
        dx.rows(),
        dx.cols(),
        #[inline(always)]
        |rows, mut scratch| {
            let [x, w, g] = take_scratch(&mut scratch, dx.cols());
            for row in rows.clone() {
                if row == rows.start || weight.rows() > 1 {
                    weight.load(row % weight.rows(), 0, w);
                }
                input.load(row, 0, x);
                dy.load(row, 0, g);
                for (g, w) in g.iter_mut().zip(&*w) {
                    *g *= w;
                }
                let r = inverse_rms(x, eps);
                let along = r * r * r * dot(g, x) / x.len() as f32;
                for (g, x) in g.iter_mut().zip(&*x) {
                    *g = r * *g - x * along;
                }
                if accumulate {
                    dx.add_to(row, 0, g);
                }
                dx.store(row, 0, g);
            }
        },
    );
}

pub fn rope_angles(mut pool: ThreadPool, [out, positions, frequencies]: [View; 3]) {
    pool.run_rows(out.rows(), out.cols(), |rows, scratch| {
        for row in rows {
            let (cos, sin) = scratch[..out.cols()].split_at_mut(frequencies.cols());
            for (i, (cos, sin)) in cos.iter_mut().zip(sin).enumerate() {
                (*sin, *cos) = (positions.id(row) as f32 * frequencies.get(0, i)).sin_cos();
            }
            out.store(row, 0, &scratch[..out.cols()]);
        }
    });
}

pub fn rope(mut pool: ThreadPool, [x, angles]: [View; 2], rope_style: RopeStyle, head_dim: usize, inverse: bool) {
    let turning = angles.cols();
    let sign = if inverse { -1.0 } else { 1.0 };
    pool.run_rows(
        x.rows(),
        x.cols(),
        #[inline(always)]
        |rows, mut scratch| {
            let [turn, head] = take_scratch(&mut scratch, turning);
            for row in rows {
                angles.load(row, 0, turn);
                let (cos, sin) = turn.split_at(turning / 2);
                for col in (0..x.cols()).step_by(head_dim) {
                    x.load(row, col, head);
                    let rotate = |((a, b), (cos, sin)): ((&mut f32, &mut f32), (&f32, &f32))| {
                        (*a, *b) = (*a * cos - *b * (sign * sin), *b * cos + *a * (sign * sin));
                    };
                    if rope_style == RopeStyle::RotateHalf {
                        let (first, second) = head.split_at_mut(turning / 2);
                        first.iter_mut().zip(second).zip(cos.iter().zip(sin)).for_each(rotate);
                    } else {
                        let pairs = head.as_chunks_mut().0.iter_mut().map(|[a, b]| (a, b));
                        pairs.zip(cos.iter().zip(sin)).for_each(rotate);
                    }
                    x.store(row, col, head);
                }
            }
        },
    );
}

pub fn swiglu(pool: ThreadPool, [out, gate, up]: [View; 3]) {
    elementwise(
        pool,
        [gate, up],
        &[out],
        #[inline(always)]
        |[gate, up]| {
            for (gate, up) in gate.iter_mut().zip(up) {
                *gate *= sigmoid(*gate) * *up;
            }
        },
    );
}

pub fn swiglu_backward(pool: ThreadPool, views @ [gate, up, _]: [View; 3]) {
    elementwise(
        pool,
        views,
        &[gate, up],
        #[inline(always)]
        |[gate, up, d_out]| {
            for ((gate, up), d_out) in gate.iter_mut().zip(up).zip(d_out) {
                let s = sigmoid(*gate);
                (*gate, *up) = (*d_out * *up * s * (1.0 + *gate * (1.0 - s)), *d_out * *gate * s);
            }
        },
    );
}

pub fn dropout(mut pool: ThreadPool, [out, x, seeds]: [View; 3], mask: Dropout, accumulate: bool) {
    pool.run_rows(
        x.rows(),
        x.cols(),
        #[inline(always)]
        |rows, scratch| {
            for row in rows {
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
                        out.add_to(row, cols.start, values);
                    }
                    out.store(row, cols.start, values);
                }
            }
        },
    );
}

pub fn cross_entropy(mut pool: ThreadPool, [logits, targets, weights, log_probs]: [View; 4], inverse_temperature: f32) {
    pool.run_rows(
        logits.rows(),
        logits.cols(),
        #[inline(always)]
        |rows, scratch| {
            for row in rows {
                let mut softmax = OnlineSoftmax::EMPTY;
                for cols in chunk_ranges(0..logits.cols(), PIECE) {
                    logits.load(row, cols.start, &mut scratch[..cols.len()]);
                    softmax.update(&mut scratch[..cols.len()], inverse_temperature);
                }
                let target = targets.id(row) as usize;
                let weight = inverse_temperature * weights.get(row, 0);
                let log_prob = inverse_temperature * logits.get(row, target) - softmax.max - softmax.sum.ln();
                log_probs.store(row, 0, &[log_prob]);

                let share = weight / softmax.sum;
                for cols in chunk_ranges(0..logits.cols(), PIECE) {
                    let values = &mut scratch[..cols.len()];
                    logits.load(row, cols.start, values);
                    for value in values.iter_mut() {
                        *value = share * exp(*value * inverse_temperature - softmax.max);
                    }
                    logits.store(row, cols.start, values);
                }
                logits.store(row, target, &[weight * log_prob.exp_m1()]);
            }
        },
    );
}

pub fn add_dot(mut pool: ThreadPool, [total, left, right]: [View; 3]) {
    pool.run(
        1,
        #[inline(always)]
        |_, scratch| {
            let mut sum = f64::from(total.get(0, 0));
            for piece in chunk_ranges(0..left.flat().cols(), PIECE) {
                let [a, b] = take_scratch(&mut &mut *scratch, piece.len());
                left.flat().load(0, piece.start, a);
                right.flat().load(0, piece.start, b);
                sum += f64::from(dot(a, b));
            }
            total.store(0, 0, &[sum as f32]);
        },
    );
}

pub fn adamw(pool: ThreadPool, [values, grads, first, second]: [View; 4], op: &AdamW, clip: f32) {
    let AdamWCoefficients {
        decay,
        step_size,
        sqrt_bias_correction: root2,
        epsilon,
        betas: [beta1, beta2],
        one_minus_betas: [rest1, rest2],
    } = op.coefficients();
    elementwise(
        pool,
        [values, first, second, grads],
        &[values, first, second],
        #[inline(always)]
        move |[values, first, second, grads]| {
            for ((value, grad), (m, v)) in values.iter_mut().zip(grads).zip(first.iter_mut().zip(second)) {
                let grad = *grad * clip;
                *m = beta1 * *m + rest1 * grad;
                *v = beta2 * *v + rest2 * grad * grad;
                *value = *value * decay - step_size * *m / (v.sqrt() / root2 + epsilon);
            }
        },
    );
}
