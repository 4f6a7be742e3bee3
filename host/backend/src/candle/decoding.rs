//! The specification of generation's operations: attention over a KV cache, the cached scan, and token sampling.

use candle_core::Tensor;

use super::{Candle, Computed, HOST, log_denominators, log_sum_exp};
use crate::{Buf, CachedAttention, NewestKv, Result, SampleTokens, Scan, ScanShape};

impl Candle {
    pub(super) fn append_to_cache(&mut self, op: &CachedAttention) -> Result {
        let Some(NewestKv { k, v }) = op.newest else { return Ok(()) };
        for (sequence, spans) in self.get(op.spans)?.to_vec2::<u32>()?.iter().enumerate() {
            let slot = CachedAttention::newest_slot(spans);
            for (cache, newest) in [(op.keys, k), (op.values, v)] {
                self.put(cache.slice(slot..slot + 1), self.get(newest.slice(sequence..sequence + 1)))?;
            }
        }
        Ok(())
    }

    pub(super) fn cached_attention(&self, op: &CachedAttention) -> Computed {
        let dim = op.head_dim;
        let kv_heads = op.keys.cols / op.head_dim;
        let keys = self.get(op.keys)?;
        let values = self.get(op.values)?;
        let sinks = self.sinks(op.sinks, kv_heads)?;
        let mut outs = Vec::new();
        for (sequence, spans) in self.get(op.spans)?.to_vec2::<u32>()?.iter().enumerate() {
            let slots = Tensor::from_iter(op.visible_slots(spans).into_iter().flatten().map(|slot| slot as u32), HOST)?;
            // This gives `[kv_heads, slots, dim]`.
            let visible = |cache: &Tensor| {
                cache.index_select(&slots, 0)?.reshape(((), kv_heads, dim))?.transpose(0, 1)?.contiguous()
            };
            let q = self.get(op.q.slice(sequence..sequence + 1))?.reshape((kv_heads, (), dim))?;
            let scores = (q.matmul(&visible(&keys)?.t()?)? * f64::from(op.scale))?;
            let weights = scores.broadcast_sub(&log_denominators(&scores, sinks.as_ref())?)?.exp()?;
            outs.push(weights.matmul(&visible(&values)?)?);
        }
        Tensor::stack(&outs, 0)
    }

    pub(super) fn scan_token_by_token(&mut self, op: &Scan, runs: Buf, states: Buf, out: Buf) -> Result {
        let shape @ ScanShape { heads, head_dim, groups, state } = op.shape;
        let [low, high] = op.dt_limits;
        let per_head = |x: Tensor| x.reshape((heads, 1, 1));
        let bias = per_head(self.get(op.dt_bias)?)?;
        let rate = per_head(self.get(op.a_log)?)?.exp()?;
        let d = per_head(self.get(op.d)?)?;
        for run in self.get(runs)?.to_vec2::<u32>()? {
            let slot = states.slice(run[2] as usize..run[2] as usize + 1);
            let mut h = self.get(slot)?.reshape((heads, state, head_dim))?;
            for token in (run[0] as usize..run[1] as usize).map(|token| token..token + 1) {
                let xbc = self.get(op.xbc.slice(token.clone()))?;
                let shared = |first| {
                    xbc.narrow(1, first, groups * state)?.reshape((groups, 1, state))?.repeat((1, heads / groups, 1))
                };
                let [b, c] = shape.bc_cols(0).map(|cols| shared(cols.start)?.reshape((heads, state, 1)));
                let x = xbc.narrow(1, 0, shape.inner())?.reshape((heads, 1, head_dim))?;
                let delta = ((per_head(self.get(op.dt.slice(token.clone()))?)? + &bias)?.exp()? + 1.0)?
                    .log()?
                    .clamp(low, high)?;
                h = (h.broadcast_mul(&(&delta * &rate)?.neg()?.exp()?)?
                    + b?.broadcast_mul(&x.broadcast_mul(&delta)?)?)?;
                self.put(out.slice(token), h.broadcast_mul(&c?)?.sum_keepdim(1)? + x.broadcast_mul(&d)?)?;
            }
            self.put(slot, Ok(h))?;
        }
        Ok(())
    }

    pub(super) fn sampled_tokens(&self, op: &SampleTokens) -> Computed {
        let logits = self.get(op.logits)?;
        let log_probs = logits.broadcast_sub(&log_sum_exp(&logits)?)?.to_vec2::<f32>()?;
        let rows = logits.to_vec2::<f32>()?.into_iter().zip(self.get(op.uniforms)?.flatten_all()?.to_vec1::<f32>()?);
        let ids = rows.map(|(logits, uniform)| choose(op, &logits[..op.allowed], uniform));
        Tensor::from_iter(ids.zip(log_probs).flat_map(|(id, log_probs)| [id as f32, log_probs[id]]), HOST)
    }
}

/// Returns the id that `uniform` selects.
fn choose(op: &SampleTokens, logits: &[f32], uniform: f32) -> usize {
    let mut descending = logits.to_vec();
    descending.sort_by(|a, b| b.total_cmp(a));
    let max_logit = descending[0];
    if op.temperature == 0.0 {
        return logits.iter().position(|logit| *logit == max_logit).unwrap_or_default();
    }
    // This gives the cumulative weights, counting only the logits that reach `cutoff`.
    let cumulative = |logits: &[f32], cutoff: f32| {
        let mut total = 0.0;
        let mut sums = Vec::new();
        for logit in logits {
            if *logit >= cutoff {
                total += f64::from((logit - max_logit) / op.temperature).exp();
            }
            sums.push(total);
        }
        sums
    };
    let last = logits.len() - 1;
    let top_k_cutoff = descending[op.effective_top_k().map_or(last, |top_k| top_k - 1)];
    let sums = cumulative(&descending, top_k_cutoff);
    let top_p_cutoff = descending[sums.partition_point(|sum| *sum < f64::from(op.top_p) * sums[last])];
    let sums = cumulative(logits, top_p_cutoff);
    sums.partition_point(|sum| *sum <= f64::from(uniform) * sums[last]).min(last)
}
