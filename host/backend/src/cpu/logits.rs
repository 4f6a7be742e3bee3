//! The operations on rows of logits: cross-entropy with one or several targets, and the likeliest tokens.
//!
//! In a task, `row` counts from the top of the whole matrix, and `band_row` from the top of the task's own band of
//! the outputs.

use super::math::{OnlineSoftmax, exp, tanh};
use super::pool::{ThreadPool, TileOrder};
use super::rowwise::PIECE;
use super::view::{Inputs, View, ViewMut};
use crate::{CrossEntropy, MAX_IDS_PER_TOKEN, SoftCrossEntropy, TopLogProbs, chunk_ranges};

/// Returns a logit under the soft cap, and its derivative for the logit.
#[inline(always)]
fn capped(logit: f32, cap: f32) -> (f32, f32) {
    let share = tanh(logit / cap);
    (cap * share, 1.0 - share * share)
}

/// softmax(cap(logits) / temperature) of one row.
struct RowSoftmax {
    denominator: OnlineSoftmax,
    inverse_temperature: f32,
    soft_cap: Option<f32>,
}

impl RowSoftmax {
    #[inline(always)]
    fn of(logits: View, row: usize, temperature: f32, soft_cap: Option<f32>, scratch: &mut [f32]) -> Self {
        let inverse_temperature = 1.0 / temperature;
        let mut denominator = OnlineSoftmax::EMPTY;
        for cols in chunk_ranges(0..logits.cols(), PIECE) {
            let values = &mut scratch[..cols.len()];
            logits.load(row, cols.start, values);
            if let Some(cap) = soft_cap {
                for value in values.iter_mut() {
                    (*value, _) = capped(*value, cap);
                }
            }
            denominator.update(values, inverse_temperature);
        }
        Self { denominator, inverse_temperature, soft_cap }
    }

    /// Returns the log-probability of one of the row's logits, and the slope of the cap there.
    #[inline(always)]
    fn score(&self, logit: f32) -> (f32, f32) {
        let (logit, slope) = self.soft_cap.map_or((logit, 1.0), |cap| capped(logit, cap));
        (self.inverse_temperature * logit - self.denominator.max - self.denominator.sum.ln(), slope)
    }

    /// Replaces each logit with weight · softmax, times the slope of the cap. That is the gradient for every id that
    /// is no target.
    #[inline(always)]
    fn store_weighted(&self, logits: &mut ViewMut, row: usize, weight: f32, scratch: &mut [f32]) {
        let Self { denominator: OnlineSoftmax { max, sum }, inverse_temperature, soft_cap } = *self;
        let scale = weight / sum;
        for cols in chunk_ranges(0..logits.cols(), PIECE) {
            let values = &mut scratch[..cols.len()];
            logits.view().load(row, cols.start, values);
            if let Some(cap) = soft_cap {
                for value in values.iter_mut() {
                    let (logit, slope) = capped(*value, cap);
                    *value = slope * scale * exp(logit * inverse_temperature - max);
                }
            } else {
                for value in values.iter_mut() {
                    *value = scale * exp(*value * inverse_temperature - max);
                }
            }
            logits.store(row, cols.start, values);
        }
    }
}

/// The gradient is weight · (softmax - one_hot(target)) / temperature, times the slope of the cap.
pub fn cross_entropy(mut pool: ThreadPool, inputs: &Inputs, op: &CrossEntropy, logits: ViewMut, log_probs: ViewMut) {
    let targets = inputs.view(op.targets);
    let weights = inputs.view(op.weights);
    pool.run_rows(
        [logits, log_probs],
        #[inline(always)]
        |rows, [mut logits, mut log_probs], scratch| {
            for (band_row, row) in rows.enumerate() {
                let softmax = RowSoftmax::of(logits.view(), band_row, op.temperature, op.soft_cap, scratch);
                let target = targets.id(row) as usize;
                let weight = softmax.inverse_temperature * weights.get(row, 0);
                let (log_prob, slope) = softmax.score(logits.view().get(band_row, target));
                log_probs.store(band_row, 0, &[log_prob]);
                softmax.store_weighted(&mut logits, band_row, weight, scratch);
                logits.store(band_row, target, &[slope * weight * log_prob.exp_m1()]);
            }
        },
    );
}

/// The gradient for an id is (Σ weights · its probability - its own weight) / temperature, times the slope of the cap.
pub fn soft_cross_entropy(
    mut pool: ThreadPool,
    inputs: &Inputs,
    op: &SoftCrossEntropy,
    logits: ViewMut,
    log_probs: ViewMut,
) {
    let all_targets = inputs.view(op.targets);
    let all_weights = inputs.view(op.weights);
    let count = op.targets.cols;
    pool.run_rows(
        [logits, log_probs],
        #[inline(always)]
        |rows, [mut logits, mut log_probs], scratch| {
            for (band_row, row) in rows.enumerate() {
                let softmax = RowSoftmax::of(logits.view(), band_row, op.temperature, op.soft_cap, scratch);
                let targets: &[u32] = all_targets.row_slice(row, 0, count);
                let weights: &[f32] = all_weights.row_slice(row, 0, count);
                let total_weight = softmax.inverse_temperature * weights.iter().sum::<f32>();

                let mut target_grads = [0.0; MAX_IDS_PER_TOKEN];
                for (index, target) in targets.iter().enumerate() {
                    let (log_prob, slope) = softmax.score(logits.view().get(band_row, *target as usize));
                    log_probs.store(band_row, index, &[log_prob]);
                    let repeats = targets.iter().zip(weights).filter(|(other, _)| *other == target);
                    let own_weight = softmax.inverse_temperature * repeats.map(|(_, weight)| weight).sum::<f32>();
                    // This form keeps its precision when one target has all the weight and nearly all the probability.
                    let grad = own_weight * log_prob.exp_m1() + (total_weight - own_weight) * exp(log_prob);
                    target_grads[index] = slope * grad;
                }

                softmax.store_weighted(&mut logits, band_row, total_weight, scratch);
                for (target, grad) in targets.iter().zip(target_grads) {
                    logits.store(band_row, *target as usize, &[grad]);
                }
            }
        },
    );
}

/// Fills `top` with the largest logits of a row and their ids, the largest first.
#[inline(always)]
fn find_largest(logits: View, row: usize, top: &mut [(f32, u32)], scratch: &mut [f32]) {
    let mut found = 0;
    for cols in chunk_ranges(0..logits.cols(), PIECE) {
        let values = &mut scratch[..cols.len()];
        logits.load(row, cols.start, values);
        for (id, value) in cols.zip(values) {
            // Adding zero makes -0 equal to 0. Ids come in rising order, so a logit never displaces an equal one.
            let logit = *value + 0.0;
            if found == top.len() && logit.total_cmp(&top[found - 1].0).is_le() {
                continue;
            }
            let place = top[..found].partition_point(|(kept, _)| kept.total_cmp(&logit).is_ge());
            found = top.len().min(found + 1);
            top.copy_within(place..found - 1, place + 1);
            top[place] = (logit, id as u32);
        }
    }
}

pub fn top_log_probs(mut pool: ThreadPool, inputs: &Inputs, op: &TopLogProbs, ids: ViewMut, log_probs: ViewMut) {
    let logits = inputs.view(op.logits);
    let count = op.ids.cols;
    // The outputs are narrow, but each of their rows costs a whole row of logits, and so is a task.
    pool.run_tiles(
        [ids, log_probs].map(|output| output.into_tiles([1, count])),
        TileOrder::RowMajor,
        #[inline(always)]
        |[row, _], [mut ids, mut log_probs], scratch| {
            let softmax = RowSoftmax::of(logits, row, op.temperature, op.soft_cap, scratch);
            let top = &mut [(0.0, 0); MAX_IDS_PER_TOKEN][..count];
            find_largest(logits, row, top, scratch);
            for (index, (logit, id)) in top.iter().enumerate() {
                ids.store_id(0, index, *id);
                log_probs.store(0, index, &[softmax.score(*logit).0]);
            }
        },
    );
}
