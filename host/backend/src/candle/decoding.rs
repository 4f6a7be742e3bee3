//! The operations of sampling.

use candle_core::Tensor;

use super::{Candle, Computed, HOST, log_sum_exp};
use crate::{Buf, CachedAttention, Result, SampleTokens, Scan, ScanShape};

impl Candle {
    pub(super) fn cached_attention(&self, op: &CachedAttention) -> Computed {
        let dim = op.head_dim;
        let kv_heads = op.keys.cols / op.head_dim;
        let of_sequence = |(sequence, spans): (usize, Vec<u32>)| {
            let slots =
                Tensor::from_iter(op.visible_slots(&spans).into_iter().flatten().map(|slot| slot as u32), HOST)?;
            // [key heads, slots, dim]
            let seen = |buf| {
                self.get(buf)?.index_select(&slots, 0)?.reshape(((), kv_heads, dim))?.transpose(0, 1)?.contiguous()
            };
            let q = self.get(op.q)?.get(sequence)?.reshape((kv_heads, (), dim))?;
            let scores = (q.matmul(&seen(op.keys)?.t()?)? / (dim as f64).sqrt())?;
            scores.broadcast_sub(&log_sum_exp(&scores)?)?.exp()?.matmul(&seen(op.values)?)
        };
        Tensor::stack(
            &self.get(op.spans)?.to_vec2()?.into_iter().enumerate().map(of_sequence).collect::<Computed<Vec<_>>>()?,
            0,
        )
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

fn choose(op: &SampleTokens, logits: &[f32], uniform: f32) -> usize {
    let mut falling = logits.to_vec();
    falling.sort_by(|a, b| b.total_cmp(a));
    if op.temperature == 0.0 {
        return logits.iter().position(|logit| *logit == falling[0]).unwrap_or_default();
    }
    // The running sums of the weights whose logits reach `least`.
    let running = |logits: &[f32], least: f32| {
        let weight =
            |logit: &f32| if *logit >= least { f64::from((logit - falling[0]) / op.temperature).exp() } else { 0.0 };
        let add = |sum: &mut f64, weight| {
            *sum += weight;
            Some(*sum)
        };
        logits.iter().map(weight).scan(0.0, add).collect::<Vec<_>>()
    };
    let last = logits.len() - 1;
    let sums = running(&falling, falling[op.effective_top_k().map_or(last, |most| most - 1)]);
    let sums = running(logits, falling[sums.partition_point(|sum| *sum < f64::from(op.top_p) * sums[last])]);
    sums.partition_point(|sum| *sum <= f64::from(uniform) * sums[last]).min(last)
}
