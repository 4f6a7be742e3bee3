//! Chooses each token's experts, and sorts the assignments by expert.

use crate::cpu::math::{exp, sum};
use crate::cpu::pool::ThreadPool;
use crate::cpu::scratch::take_scratch;
use crate::cpu::view::{Inputs, View, ViewMut};
use crate::{Buf, DType, MAX_EXPERTS, MAX_TOP_K, Routing};

/// Relabels a buffer of u32 as f32, which a view stores bit for bit. [`store_id`] writes to it.
pub fn as_words(ids: Buf) -> Buf {
    Buf { dtype: DType::F32, ..ids }
}

#[inline(always)]
fn store_id(words: &mut ViewMut, row: usize, col: usize, id: usize) {
    words.store(row, col, &[f32::from_bits(id as u32)]);
}

/// Maps a logit to an integer above zero that has the same order, with NaN as the highest.
#[inline(always)]
fn rank(logit: f32) -> u32 {
    // Adding zero turns -0 into +0.
    let bits = (logit + 0.0).to_bits();
    match logit {
        _ if logit.is_nan() => u32::MAX,
        ..0.0 => !bits,
        _ => bits | 1 << 31,
    }
}

/// Fills `ids` with the experts that have the highest logits, best first. `ranks` is scratch.
#[inline(always)]
fn choose(logits: &[f32], ranks: &mut [u32], ids: &mut [u32]) {
    for (rank_of_expert, logit) in ranks.iter_mut().zip(logits) {
        *rank_of_expert = rank(*logit);
    }
    for id in ids {
        let highest = ranks.iter().fold(0, |highest, rank| highest.max(*rank));
        let expert = ranks.iter().position(|rank| *rank == highest).unwrap_or(0);
        ranks[expert] = 0;
        *id = expert as u32;
    }
}

/// Replaces one token's logits with their softmax. With `renormalize`, the experts that were not chosen get zero.
#[inline(always)]
fn softmax(logits: &mut [f32], ids: &[u32], renormalize: bool) {
    let highest = logits[ids[0] as usize];
    for logit in logits.iter_mut() {
        *logit = exp(*logit - highest);
    }
    if renormalize {
        let mut chosen = [0.0; MAX_TOP_K];
        for (power, id) in chosen.iter_mut().zip(ids) {
            *power = logits[*id as usize];
        }
        logits.fill(0.0);
        for (power, id) in chosen.iter().zip(ids) {
            logits[*id as usize] = *power;
        }
    }
    let total = sum(logits);
    for power in logits {
        *power /= total;
    }
}

#[inline(always)]
fn scale_of(scales: Option<View>, expert: u32) -> f32 {
    scales.map_or(1.0, |scales| scales.get(0, expert as usize))
}

pub fn route(mut pool: ThreadPool, inputs: &Inputs, op: &Routing, ids: ViewMut, weights: ViewMut) {
    let logits = inputs.view(op.logits);
    let scales = op.expert_scales.map(|scales| inputs.view(scales));
    pool.run_rows(
        [ids, weights],
        #[inline(always)]
        |tokens, [mut ids, mut weights], mut scratch| {
            let [values, ranks] = take_scratch(&mut scratch, op.experts());
            let chosen = &mut [0; MAX_TOP_K][..op.top_k()];
            for (band_row, token) in tokens.enumerate() {
                logits.load(token, 0, values);
                choose(values, bytemuck::cast_slice_mut(ranks), chosen);
                softmax(values, chosen, op.renormalize);
                for (slot, &expert) in chosen.iter().enumerate() {
                    store_id(&mut ids, band_row, slot, expert as usize);
                    weights.store(band_row, slot, &[values[expert as usize] * scale_of(scales, expert)]);
                }
            }
        },
    );
}

/// Computes d_logits = p · (g - Σ p·g), where p is the softmax and g its gradient, which only chosen experts have.
pub fn route_backward(mut pool: ThreadPool, inputs: &Inputs, op: &Routing, d_weights: View, d_logits: ViewMut) {
    let logits = inputs.view(op.logits);
    let ids = inputs.view(op.ids);
    let scales = op.expert_scales.map(|scales| inputs.view(scales));
    pool.run_rows(
        [d_logits],
        #[inline(always)]
        |tokens, [mut d_logits], mut scratch| {
            let [probabilities, grads] = take_scratch(&mut scratch, op.experts());
            for (band_row, token) in tokens.enumerate() {
                let chosen = ids.row_slice::<u32>(token, 0, op.top_k());
                logits.load(token, 0, probabilities);
                softmax(probabilities, chosen, op.renormalize);
                grads.fill(0.0);
                let mut mean = 0.0;
                for (slot, &expert) in chosen.iter().enumerate() {
                    let grad = d_weights.get(token, slot) * scale_of(scales, expert);
                    grads[expert as usize] = grad;
                    mean += probabilities[expert as usize] * grad;
                }
                for (grad, probability) in grads.iter_mut().zip(&*probabilities) {
                    *grad = probability * (*grad - mean);
                }
                d_logits.store(band_row, 0, grads);
            }
        },
    );
}

/// Runs a counting sort on one thread. The outputs are [`as_words`].
pub fn sort_by_expert(ids: View, mut offsets: ViewMut, mut tokens: ViewMut, mut rows: ViewMut) {
    let top_k = ids.cols();
    let experts_of_assignments = ids.flat().row_slice::<u32>(0, 0, ids.rows() * top_k);
    let next_rows = &mut [0; MAX_EXPERTS + 1][..offsets.rows()];
    for &expert in experts_of_assignments {
        next_rows[expert as usize + 1] += 1;
    }
    let mut rows_so_far = 0;
    for (expert, next_row) in next_rows.iter_mut().enumerate() {
        rows_so_far += *next_row;
        *next_row = rows_so_far;
        store_id(&mut offsets, expert, 0, rows_so_far);
    }
    for (assignment, &expert) in experts_of_assignments.iter().enumerate() {
        let row = next_rows[expert as usize];
        next_rows[expert as usize] += 1;
        store_id(&mut tokens, row, 0, assignment / top_k);
        store_id(&mut rows, assignment / top_k, assignment % top_k, row);
    }
}
