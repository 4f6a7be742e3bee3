//! The operations whose rows are independent. Each loads a row as f32, computes, and stores the result.
//!
//! In a task, `row` counts from the top of the whole matrix, and `band_row` from the top of the task's own band of
//! the outputs.

use super::math::dot;
use super::pool::ThreadPool;
use super::scratch::take_scratch;
use super::view::{View, ViewMut};
use crate::{Dropout, chunk_ranges};

/// Long rows are processed in pieces of this many values, which stay in the L1 cache.
pub const PIECE: usize = 1024;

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

#[inline(always)]
fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + eps).sqrt()
}

/// Replaces `x` with x / √(mean(x²) + eps) · weight.
#[inline(always)]
pub fn normalize(x: &mut [f32], weight: &[f32], eps: f32) {
    let r = inverse_rms(x, eps);
    for (x, w) in x.iter_mut().zip(weight) {
        *x = *x * r * w;
    }
}

/// Turns `grad` from dy into dx = r·g - x · r³ · mean(g·x), where g = dy·weight and r = 1/rms.
#[inline(always)]
pub fn normalize_backward(grad: &mut [f32], x: &[f32], weight: &[f32], eps: f32) {
    for (g, w) in grad.iter_mut().zip(weight) {
        *g *= w;
    }
    let r = inverse_rms(x, eps);
    let projection = r * r * r * dot(grad, x) / x.len() as f32;
    for (g, x) in grad.iter_mut().zip(x) {
        *g = r * *g - x * projection;
    }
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
                normalize(x, w, eps);
                out.store(band_row, 0, x);
            }
        },
    );
}

/// Adds `addend` to `sum`, and writes the norm of the result. `weight` has one row.
pub fn add_rms_norm(mut pool: ThreadPool, out: ViewMut, sum: ViewMut, addend: View, weight: View, eps: f32) {
    pool.run_rows(
        [out, sum],
        #[inline(always)]
        |rows, [mut out, mut sum], mut scratch| {
            let [x, w] = take_scratch(&mut scratch, out.cols());
            weight.load(0, 0, w);
            for (band_row, row) in rows.enumerate() {
                sum.view().load(band_row, 0, x);
                addend.add_to(row, 0, x);
                sum.store(band_row, 0, x);
                // The norm is that of the rounded sum, which is what the backward will read.
                sum.view().load(band_row, 0, x);
                normalize(x, w, eps);
                out.store(band_row, 0, x);
            }
        },
    );
}

/// Without `dy`, it works in place, and reads dy from `dx`.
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
                normalize_backward(g, x, w, eps);
                if accumulate {
                    dx.view().add_to(band_row, 0, g);
                }
                dx.store(band_row, 0, g);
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
