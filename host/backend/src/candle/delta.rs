//! The specification of the gated delta rule: its recurrence, a token at a time, in f64.

use candle_core::{D, Tensor, Var};

use super::{Candle, Computed, HOST};
use crate::delta::{L2_NORM_EPS, SPAN};
use crate::{Buf, DeltaOps, DeltaRule, DeltaScan, DeltaShape, Result};

fn widened(x: &Tensor) -> Computed {
    x.to_dtype(candle_core::DType::F64)
}

fn narrowed(x: &Tensor) -> Computed {
    x.to_dtype(candle_core::DType::F32)
}

/// What one token's step starts from.
struct Step {
    qkv: Tensor,   // [1, channels]
    gates: Tensor, // [1, 2 · value_heads]
    state: Tensor, // [value_heads, key_dim, value_dim]
}

/// What one token's step gives.
struct Stepped {
    out: Tensor, // [value_heads, 1, value_dim]
    state: Tensor,
}

impl Candle {
    fn delta_step_at(&self, rule: &DeltaRule, token: usize, state: Tensor) -> Computed<Step> {
        let DeltaRule { qkv, gates, .. } = rule.slice(token..token + 1);
        Ok(Step { qkv: widened(&self.get(qkv)?)?, gates: widened(&self.get(gates)?)?, state })
    }

    fn delta_step(&self, rule: &DeltaRule, step: &Step) -> Computed<Stepped> {
        let shape @ DeltaShape { key_heads, value_heads, key_dim, value_dim } = rule.shape;
        // This gives `[value_heads, 1, key_dim]`, where neighbouring heads share a vector.
        let unit_heads = |first_col| {
            let x = step.qkv.narrow(1, first_col, shape.key_width())?.reshape((key_heads, 1, key_dim))?;
            let unit = x.broadcast_div(&(x.sqr()?.sum_keepdim(D::Minus1)? + f64::from(L2_NORM_EPS))?.sqrt()?)?;
            unit.repeat((1, shape.heads_per_key(), 1))?.reshape((value_heads, 1, key_dim))
        };
        let q = (unit_heads(0)? / (key_dim as f64).sqrt())?;
        let k = unit_heads(shape.key_width())?;
        let v = step.qkv.narrow(1, 2 * shape.key_width(), shape.value_width())?.reshape((value_heads, 1, value_dim))?;

        let per_head = |x: Tensor| widened(&x)?.reshape((value_heads, 1, 1));
        let b = per_head(step.gates.narrow(1, 0, value_heads)?)?;
        let a = per_head(step.gates.narrow(1, value_heads, value_heads)?)?;
        let beta = (b.neg()?.exp()? + 1.0)?.recip()?;
        let softplus = ((a + per_head(self.get(rule.dt_bias)?)?)?.exp()? + 1.0)?.log()?;
        let decay = (softplus * per_head(self.get(rule.a_log)?)?.exp()?)?.neg()?.exp()?;

        let decayed = step.state.broadcast_mul(&decay)?;
        let update = (v - k.matmul(&decayed)?)?.broadcast_mul(&beta)?;
        let state = (decayed + k.reshape((value_heads, key_dim, 1))?.matmul(&update)?)?;
        Ok(Stepped { out: q.matmul(&state)?, state })
    }

    /// Runs the recurrence over all rows, and returns what each token's step started from and gave.
    fn delta_steps(&self, op: &DeltaScan) -> Computed<Vec<(Step, Stepped)>> {
        let DeltaShape { value_heads, key_dim, value_dim, .. } = op.rule.shape;
        let mut steps: Vec<(Step, Stepped)> = Vec::new();
        for (token, position) in self.get(op.positions)?.flatten_all()?.to_vec1::<u32>()?.into_iter().enumerate() {
            let state = match steps.last() {
                Some((_, previous)) if position > 0 => previous.state.clone(),
                _ => Tensor::zeros((value_heads, key_dim, value_dim), candle_core::DType::F64, HOST)?,
            };
            let step = self.delta_step_at(&op.rule, token, state)?;
            let stepped = self.delta_step(&op.rule, &step)?;
            steps.push((step, stepped));
        }
        Ok(steps)
    }

    /// Returns the gradients for what one step started from, given those for what it gave.
    fn delta_step_backward(&self, rule: &DeltaRule, step: &Step, grads: &Stepped) -> Computed<Step> {
        let variable = |x: &Tensor| Var::from_tensor(x).map(Var::into_inner);
        let step = Step { qkv: variable(&step.qkv)?, gates: variable(&step.gates)?, state: variable(&step.state)? };
        let Stepped { out, state } = self.delta_step(rule, &step)?;
        let found = ((out * &grads.out)?.sum_all()? + (state * &grads.state)?.sum_all()?)?.backward()?;
        let grad = |x: &Tensor| found.get(x).map_or_else(|| x.zeros_like(), |grad| Ok(grad.detach()));
        Ok(Step { qkv: grad(&step.qkv)?, gates: grad(&step.gates)?, state: grad(&step.state)? })
    }
}

impl DeltaOps for Candle {
    fn delta_scan(&mut self, op: &DeltaScan, out: Buf) -> Result {
        for (token, (_, stepped)) in self.delta_steps(op)?.iter().enumerate() {
            self.put(out.slice(token..token + 1), narrowed(&stepped.out))?;
            if (token + 1).is_multiple_of(SPAN) || token + 1 == out.rows {
                let span = token / SPAN;
                self.put(op.checkpoints.slice(span..span + 1), narrowed(&stepped.state))?;
            }
        }
        Ok(())
    }

    /// Autograd takes one token at a time, since it would run out of stack on the graph of a long row.
    fn delta_scan_backward(&mut self, op: &DeltaScan, d_out: Buf, d_qkv: Buf, d_gates: Buf) -> Result {
        let positions = self.get(op.positions)?.flatten_all()?.to_vec1::<u32>()?;
        let mut d_state = None;
        for (token, (step, stepped)) in self.delta_steps(op)?.iter().enumerate().rev() {
            let row = token..token + 1;
            let out = widened(&self.get(d_out.slice(row.clone()))?)?.reshape(stepped.out.shape())?;
            let state = d_state.map_or_else(|| stepped.state.zeros_like(), Ok)?;
            let grads = self.delta_step_backward(&op.rule, step, &Stepped { out, state })?;
            self.put(d_qkv.slice(row.clone()), narrowed(&grads.qkv))?;
            self.put(d_gates.slice(row), narrowed(&grads.gates))?;
            d_state = (positions[token] > 0).then_some(grads.state);
        }
        Ok(())
    }

    fn delta_scan_cached(&mut self, rule: &DeltaRule, runs: Buf, states: Buf, out: Buf) -> Result {
        let DeltaShape { value_heads, key_dim, value_dim, .. } = rule.shape;
        for run in self.get(runs)?.to_vec2::<u32>()? {
            let slot = states.slice(run[2] as usize..run[2] as usize + 1);
            let mut state = widened(&self.get(slot)?)?.reshape((value_heads, key_dim, value_dim))?;
            for token in run[0] as usize..run[1] as usize {
                let stepped = self.delta_step(rule, &self.delta_step_at(rule, token, state)?)?;
                self.put(out.slice(token..token + 1), narrowed(&stepped.out))?;
                state = stepped.state;
            }
            self.put(slot, narrowed(&state))?;
        }
        Ok(())
    }
}
