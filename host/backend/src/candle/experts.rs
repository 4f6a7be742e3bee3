//! The operations of mixtures of experts.

use std::ops::Range;

use candle_core::Tensor;

use super::{Candle, Computed, HOST, log_sum_exp, sigmoid};
use crate::{Backend, Buf, ExpertOps, ExpertOrder, GroupedMatmul, GroupedWeightGrad, Result, Routing};

/// Returns the ids of the `top_k` highest logits, in the order that [`Routing::ids`] describes.
fn top_ids(logits: &[f32], top_k: usize) -> Vec<u32> {
    let mut ids: Vec<u32> = (0..logits.len() as u32).collect();
    ids.sort_by(|&first, &second| {
        let first = logits[first as usize];
        let second = logits[second as usize];
        second.partial_cmp(&first).unwrap_or_else(|| second.is_nan().cmp(&first.is_nan()))
    });
    ids.truncate(top_k);
    ids
}

impl Candle {
    fn ids(&self, buf: Buf) -> Computed<Vec<u32>> {
        self.get(buf)?.flatten_all()?.to_vec1()
    }

    fn put_ids(&mut self, buf: Buf, ids: impl IntoIterator<Item = u32>) -> Result {
        self.put(buf, Tensor::from_iter(ids.into_iter().map(|id| id as f32), HOST))
    }

    /// Returns each expert's range of the sorted rows.
    fn groups(&self, offsets: Buf) -> Computed<Vec<Range<usize>>> {
        Ok(self.ids(offsets)?.windows(2).map(|pair| pair[0] as usize..pair[1] as usize).collect())
    }

    fn routing_weights(&self, op: &Routing, logits: &Tensor) -> Computed {
        let ids = self.get(op.ids)?;
        let chosen = logits.gather(&ids, 1)?;
        let weights = chosen.broadcast_sub(&log_sum_exp(if op.renormalize { &chosen } else { logits })?)?.exp()?;
        match op.expert_scales {
            Some(scales) => weights * self.get(scales)?.repeat((ids.dim(0)?, 1))?.contiguous()?.gather(&ids, 1)?,
            None => Ok(weights),
        }
    }

    /// Returns each token's sorted rows, as `[tokens, top_k, width]`.
    fn by_token(&self, sorted: &Tensor, rows: Buf) -> Computed {
        sorted.index_select(&self.get(rows)?.flatten_all()?, 0)?.reshape((rows.rows, rows.cols, sorted.dim(1)?))
    }
}

impl ExpertOps for Candle {
    fn route(&mut self, op: &Routing, weights: Buf) -> Result {
        let logits = self.get(op.logits)?;
        self.put_ids(op.ids, logits.to_vec2()?.iter().flat_map(|logits| top_ids(logits, op.top_k())))?;
        self.put(weights, self.routing_weights(op, &logits))
    }

    fn route_backward(&mut self, op: &Routing, d_weights: Buf, d_logits: Buf) -> Result {
        let [grad] = self.gradients([op.logits], &self.get(d_weights)?, |x| self.routing_weights(op, &x[0]))?;
        self.put(d_logits, grad)
    }

    fn sort_by_expert(&mut self, ids: Buf, order: ExpertOrder) -> Result {
        let experts = self.ids(ids)?;
        let mut assignments: Vec<usize> = (0..experts.len()).collect();
        assignments.sort_by_key(|assignment| experts[*assignment]);
        let mut rows = vec![0; experts.len()];
        for (row, assignment) in assignments.iter().enumerate() {
            rows[*assignment] = row as u32;
        }
        let rows_before = |expert| assignments.partition_point(|assignment| experts[*assignment] < expert) as u32;
        self.put_ids(order.offsets, (0..order.offsets.rows as u32).map(rows_before))?;
        self.put_ids(order.tokens, assignments.iter().map(|assignment| (assignment / ids.cols) as u32))?;
        self.put_ids(order.rows, rows)
    }

    fn grouped_matmul(&mut self, op: &GroupedMatmul, out: Buf) -> Result {
        for (expert, rows) in self.groups(op.offsets)?.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let out = out.slice(rows.clone());
            let mut addends = Vec::from_iter(op.bias.map(|bias| bias.slice(expert..expert + 1)));
            addends.extend(op.accumulate.then_some(out));
            self.matmul(out, op.scale, &[(op.x.slice(rows).n(), op.weights_of(expert))], &addends)?;
        }
        Ok(())
    }

    fn grouped_weight_grad(&mut self, op: &GroupedWeightGrad, grad: Buf) -> Result {
        let mut products = Vec::new();
        for rows in self.groups(op.offsets)? {
            products.push(if rows.is_empty() {
                Tensor::zeros((op.dy.cols, op.x.cols), candle_core::DType::F32, HOST)?
            } else {
                self.get(op.dy.slice(rows.clone()))?.t()?.matmul(&self.get(op.x.slice(rows))?)?
            });
        }
        self.put_or_add(grad, Tensor::cat(&products, 0)? * f64::from(op.scale), op.accumulate)
    }

    fn combine(&mut self, out: Buf, sorted: Buf, rows: Buf, weights: Option<Buf>, accumulate: bool) -> Result {
        let mut terms = self.by_token(&self.get(sorted)?, rows)?;
        if let Some(weights) = weights {
            terms = terms.broadcast_mul(&self.get(weights)?.unsqueeze(2)?)?;
        }
        self.put_or_add(out, terms.sum(1), accumulate)
    }

    fn weigh_backward(&mut self, grad: Buf, sorted: Buf, rows: Buf, weights: Buf, d_weights: Buf) -> Result {
        let d_out = self.by_token(&self.get(grad)?, rows)?;
        let weigh = |x: &[candle_core::Var]| self.by_token(&x[0], rows)?.broadcast_mul(&x[1].unsqueeze(2)?);
        let [sorted_grad, weights_grad] = self.gradients([sorted, weights], &d_out, weigh)?;
        self.put(grad, sorted_grad)?;
        self.put(d_weights, weights_grad)
    }

    fn gate_rows(&mut self, out: Buf, x: Buf, gate: Buf, accumulate: bool) -> Result {
        self.put_or_add(out, self.get(x)?.broadcast_mul(&sigmoid(&self.get(gate)?)?), accumulate)
    }

    fn gate_rows_backward(&mut self, x: Buf, gate: Buf, d_out: Buf) -> Result {
        let [dx, d_gate] = self.gradients([x, gate], &self.get(d_out)?, |x| x[0].broadcast_mul(&sigmoid(&x[1])?))?;
        self.put(x, dx)?;
        self.put(gate, d_gate)
    }

    fn transpose(&mut self, out: Buf, x: Buf, accumulate: bool) -> Result {
        self.put_or_add(out, self.get(x)?.t(), accumulate)
    }
}
