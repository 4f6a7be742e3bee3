//! The backend that is the specification: each operation in a few lines of candle-core, and each backward from its
//! autograd. It allocates freely, so it keeps none of the promises about memory.

mod decoding;
mod delta;
mod dora;
mod experts;
mod mixer;
mod rope;

use candle_core::{D, Tensor, Var};

use crate::activation::{CLAMPED_SWIGLU_LIMIT, CLAMPED_SWIGLU_SLOPE, GELU_COEFFICIENTS};
use crate::buf::refuse_frozen;
use crate::{
    Activation, AdamW, Attention, Backend, Buf, CachedAttention, Conv, CrossEntropy, DType, Device, Direction, Dropout,
    Fill, Layout, OffloadSlot, Operand, QkNormRope, Qkv, Result, RopeAngles, SampleTokens, Scan, Sink,
    SoftCrossEntropy, TopLogProbs, UniformNoise,
};

type Computed<T = Tensor> = candle_core::Result<T>;

const HOST: &candle_core::Device = &candle_core::Device::Cpu;

/// The reference backend that the tuned ones are tested against.
pub struct Candle {
    memory: Vec<u8>,
    offload_store: Vec<u8>,
    frozen_is_sealed: bool,
}

impl Candle {
    pub fn device(layout: Layout) -> Device<Self> {
        // All ones is a NaN in every float type, so reading what was never written shows.
        let memory = vec![0xff; layout.total()];
        let offload_store = vec![0xff; layout.offload];
        Device::new(layout, Self { memory, offload_store, frozen_is_sealed: false })
    }

    /// Reads a buffer as a tensor. Every float type becomes f32.
    fn get(&self, buf: Buf) -> Computed {
        let stored = match buf.dtype {
            DType::F32 => candle_core::DType::F32,
            DType::Bf16 => candle_core::DType::BF16,
            DType::F16 => candle_core::DType::F16,
            DType::U32 => candle_core::DType::U32,
            DType::Quantized(kind) => {
                let mut values = vec![0.0; buf.elements()];
                for (row, values) in values.chunks_mut(buf.cols).enumerate() {
                    kind.decode(&self.memory[buf.bytes()], buf.stride, buf.skipped + row * buf.stride, values);
                }
                return Tensor::from_vec(values, &buf.shape(), HOST);
            }
        };
        let rows: Vec<_> = (0..buf.rows).map(|row| &self.memory[buf.slice(row..row + 1).bytes()]).collect();
        let tensor = Tensor::from_raw_buffer(&rows.concat(), stored, &buf.shape(), HOST)?;
        if buf.dtype == DType::U32 { Ok(tensor) } else { tensor.to_dtype(candle_core::DType::F32) }
    }

    /// Writes a tensor to a buffer, in the buffer's type.
    fn put(&mut self, buf: Buf, value: Computed) -> Result {
        refuse_frozen("store", &[buf])?;
        let values: Vec<f32> = value?.reshape(buf.elements())?.to_vec1()?;
        for (row, values) in values.chunks(buf.cols.max(1)).enumerate() {
            let stored = &mut self.memory[buf.slice(row..row + 1).bytes()];
            DType::F32.convert(bytemuck::cast_slice(values), buf.dtype, stored);
        }
        Ok(())
    }

    fn put_or_add(&mut self, buf: Buf, value: Computed, accumulate: bool) -> Result {
        self.put(buf, if accumulate { self.get(buf)? + value } else { value })
    }

    /// Reads attention's sinks, if there are any, as `[groups, heads / groups, 1]`.
    fn sinks(&self, sinks: Option<Buf>, groups: usize) -> Computed<Option<Tensor>> {
        sinks.map(|sinks| self.get(sinks)?.reshape((groups, (), 1))).transpose()
    }

    /// Returns the gradient of `Σ forward(inputs) · d_out` for each input.
    fn gradients<const N: usize>(
        &self,
        inputs: [Buf; N],
        d_out: &Tensor,
        forward: impl FnOnce(&[Var]) -> Computed,
    ) -> Computed<[Computed; N]> {
        let vars = inputs.iter().map(|buf| Var::from_tensor(&self.get(*buf)?)).collect::<Computed<Vec<_>>>()?;
        let grads = forward(&vars)?.mul(d_out)?.sum_all()?.backward()?;
        Ok(std::array::from_fn(|i| grads.get(&vars[i]).cloned().map_or_else(|| vars[i].zeros_like(), Ok)))
    }
}

fn rms_norm(x: &Tensor, weight: &Tensor, eps: f32) -> Computed {
    let weight_per_row = weight.repeat((x.dim(0)?.div_ceil(weight.dim(0)?), 1))?.narrow(0, 0, x.dim(0)?)?;
    x.broadcast_div(&(x.sqr()?.mean_keepdim(1)? + f64::from(eps))?.sqrt()?)? * weight_per_row
}

fn sigmoid(x: &Tensor) -> Computed {
    (x * 0.5)?.tanh()?.affine(0.5, 0.5)
}

fn glu(gate: &Tensor, up: &Tensor, activation: Activation) -> Computed {
    match activation {
        Activation::Silu => gate.silu()? * up,
        Activation::GeluTanh => {
            // candle's own `gelu` has a backward with constants of only six digits.
            let [outer, cubic] = GELU_COEFFICIENTS.map(f64::from);
            let inner = (gate * gate.sqr()?.affine(outer * cubic, outer)?)?;
            gate * inner.tanh()?.affine(0.5, 0.5)? * up
        }
        Activation::Sigmoid => sigmoid(gate)? * up,
        Activation::Identity => gate * up,
        Activation::ClampedSwiglu => {
            // As in PyTorch, a value that is exactly at a limit keeps its whole gradient.
            let limit = Tensor::full(CLAMPED_SWIGLU_LIMIT, gate.shape(), HOST)?;
            let gate = gate.gt(&limit)?.where_cond(&limit, gate)?;
            let up = up.gt(&limit)?.where_cond(&limit, up)?;
            let up = up.lt(&limit.neg()?)?.where_cond(&limit.neg()?, &up)?;
            &gate * sigmoid(&(&gate * f64::from(CLAMPED_SWIGLU_SLOPE))?)? * (up + 1.0)?
        }
    }
}

fn soft_cap(x: &Tensor, cap: f32) -> Computed {
    (x / f64::from(cap))?.tanh()? * f64::from(cap)
}

fn log_sum_exp(x: &Tensor) -> Computed {
    let max = x.max_keepdim(D::Minus1)?.detach();
    x.broadcast_sub(&max)?.exp()?.sum_keepdim(D::Minus1)?.log()? + max
}

/// Returns log softmax(cap(logits) / temperature) at each row's `ids`.
fn log_probs_of(ids: &Tensor, logits: &Tensor, temperature: f32, cap: Option<f32>) -> Computed {
    let capped = cap.map_or_else(|| Ok(logits.clone()), |cap| soft_cap(logits, cap))?;
    // Subtracting the largest logit first keeps the precision of a log-probability near zero.
    let shifted = capped.broadcast_sub(&capped.max_keepdim(1)?.detach())?;
    let tempered = (shifted / f64::from(temperature))?;
    tempered.gather(ids, 1)?.broadcast_sub(&log_sum_exp(&tempered)?)
}

/// Returns the log of the denominator of each softmax over the last dimension of `scores`. `sinks` gives each one more
/// score, and is broadcast.
fn log_denominators(scores: &Tensor, sinks: Option<&Tensor>) -> Computed {
    let Some(sinks) = sinks else { return log_sum_exp(scores) };
    let column = sinks.broadcast_as(scores.narrow(D::Minus1, 0, 1)?.shape())?;
    log_sum_exp(&Tensor::cat(&[scores, &column], D::Minus1)?)
}

/// Returns attention's output and its log-sum-exp. `sinks` is `[heads, 1, 1]`.
fn attention(op: &Attention, sinks: Option<&Tensor>, q: &Tensor, k: &Tensor, v: &Tensor) -> Computed<(Tensor, Tensor)> {
    let heads = op.lse.cols;
    let dim = op.head_dim;
    let mut outs = Vec::new();
    let mut lse = Vec::new();
    let mut start = 0;
    for &len in op.row_lens {
        // This gives `[heads, len, dim]`, where neighbouring heads share a key and a value.
        let by_head = |x: &Tensor| {
            let own = x.dim(1)? / dim;
            let shared = x.narrow(0, start, len)?.reshape((len, own, 1, dim))?.repeat((1, 1, heads / own, 1))?;
            shared.reshape((len, heads, dim))?.transpose(0, 1)?.contiguous()
        };
        let visible = |i: usize, j: usize| j <= i && i - j < op.window.unwrap_or(len);
        let mask = (0..len * len).map(|n| if visible(n / len, n % len) { 0.0 } else { f32::NEG_INFINITY });
        let mask = Tensor::from_iter(mask, HOST)?.reshape((len, len))?;
        let scores = (by_head(q)?.matmul(&by_head(k)?.t()?)? * f64::from(op.scale))?.broadcast_add(&mask)?;
        let row_lse = log_denominators(&scores, sinks)?;
        let out = scores.broadcast_sub(&row_lse)?.exp()?.matmul(&by_head(v)?)?;
        outs.push(out.transpose(0, 1)?.reshape((len, heads * dim))?);
        lse.push(row_lse.squeeze(2)?.t()?);
        start += len;
    }
    Ok((Tensor::cat(&outs, 0)?, Tensor::cat(&lse, 0)?))
}

impl Backend for Candle {
    fn refuse_frozen_uploads(&mut self) {
        self.frozen_is_sealed = true;
    }

    fn upload(&mut self, buf: Buf, fill: Fill) -> Result {
        if self.frozen_is_sealed {
            refuse_frozen("upload", &[buf])?;
        }
        Ok(fill(&mut self.memory[buf.bytes()])?)
    }

    fn download(&mut self, buf: Buf, sink: Sink) -> Result {
        Ok(sink(&self.memory[buf.bytes()])?)
    }

    fn transfer(&mut self, buf: Buf, slot: OffloadSlot, direction: Direction) -> Result {
        let in_arena = &mut self.memory[buf.bytes()];
        let stored = &mut self.offload_store[slot.offset..][..slot.len];
        match direction {
            Direction::Offload => stored.copy_from_slice(in_arena),
            Direction::Prefetch => in_arena.copy_from_slice(stored),
        }
        Ok(())
    }

    fn wait_transfers(&mut self) -> Result {
        Ok(())
    }

    fn zero(&mut self, buf: Buf) -> Result {
        refuse_frozen("zero", &[buf])?;
        self.memory[buf.bytes()].fill(0);
        Ok(())
    }

    fn copy(&mut self, out: Buf, x: Buf) -> Result {
        self.put(out, self.get(x))
    }

    fn add(&mut self, out: Buf, x: Buf) -> Result {
        self.put_or_add(out, self.get(x), true)
    }

    fn scale(&mut self, x: Buf, factor: f32) -> Result {
        self.put(x, self.get(x)? * f64::from(factor))
    }

    fn soft_cap(&mut self, x: Buf, cap: f32) -> Result {
        self.put(x, soft_cap(&self.get(x)?, cap))
    }

    fn gather(&mut self, out: Buf, table: Buf, ids: Buf) -> Result {
        self.put(out, self.get(table)?.index_select(&self.get(ids)?.flatten_all()?, 0))
    }

    fn scatter(&mut self, out: Buf, rows: Buf, ids: Buf) -> Result {
        let ids = self.get(ids)?.repeat((1, out.cols))?.contiguous()?;
        self.put(out, self.get(out)?.scatter(&ids, &self.get(rows)?, 0))
    }

    fn matmul(&mut self, out: Buf, scale: f32, terms: &[(Operand, Operand)], addends: &[Buf]) -> Result {
        let operand = |of: &Operand| if of.transposed { self.get(of.buf)?.t() } else { self.get(of.buf) };
        let mut sum = Tensor::zeros(&out.shape(), candle_core::DType::F32, HOST)?;
        for (a, b) in terms {
            sum = (sum + (operand(a)?.matmul(&operand(b)?)? * f64::from(scale))?)?;
        }
        for addend in addends {
            sum = sum.broadcast_add(&self.get(*addend)?)?;
        }
        self.put(out, Ok(sum))
    }

    fn rms_norm(&mut self, out: Buf, x: Buf, weight: Buf, eps: f32) -> Result {
        self.put(out, rms_norm(&self.get(x)?, &self.get(weight)?, eps))
    }

    fn add_rms_norm(&mut self, out: Buf, sum: Buf, addend: Buf, weight: Buf, eps: f32) -> Result {
        self.add(sum, addend)?;
        self.rms_norm(out, sum, weight, eps)
    }

    fn rms_norm_backward(&mut self, dx: Buf, dy: Buf, x: Buf, weight: Buf, eps: f32, accumulate: bool) -> Result {
        let [grad] = self.gradients([x], &self.get(dy)?, |x| rms_norm(&x[0], &self.get(weight)?, eps))?;
        self.put_or_add(dx, grad, accumulate)
    }

    fn rope_angles(&mut self, op: &RopeAngles, out: Buf) -> Result {
        self.put(out, self.angles(op))
    }

    fn qk_norm_rope(&mut self, op: &QkNormRope, out: Buf) -> Result {
        self.put(out, self.norm_and_rotate(op, &self.get(op.qk)?))
    }

    fn qk_norm_rope_backward(&mut self, op: &QkNormRope, grad: Buf) -> Result {
        let [qk_grad] = self.gradients([op.qk], &self.get(grad)?, |x| self.norm_and_rotate(op, &x[0]))?;
        self.put(grad, qk_grad)
    }

    fn attention(&mut self, op: &Attention) -> Result {
        let Qkv { q, k, v } = op.heads;
        let sinks = self.sinks(op.sinks, op.lse.cols)?;
        let (out, lse) = attention(op, sinks.as_ref(), &self.get(q)?, &self.get(k)?, &self.get(v)?)?;
        self.put(op.out, Ok(out))?;
        self.put(op.lse, Ok(lse))
    }

    fn attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, _: Buf) -> Result {
        let Qkv { q, k, v } = op.heads;
        let sinks = self.sinks(op.sinks, op.lse.cols)?;
        let forward = |x: &[Var]| Ok(attention(op, sinks.as_ref(), &x[0], &x[1], &x[2])?.0);
        let [dq, dk, dv] = self.gradients([q, k, v], &self.get(d_out)?, forward)?;
        self.put(grads.q, dq)?;
        self.put(grads.k, dk)?;
        self.put(grads.v, dv)
    }

    fn conv(&mut self, op: &Conv, out: Buf) -> Result {
        self.put(out, self.causal_conv(op, &self.get(op.x)?))
    }

    fn conv_backward(&mut self, op: &Conv, d_out: Buf, dx: Buf) -> Result {
        let [grad] = self.gradients([op.x], &self.get(d_out)?, |x| self.causal_conv(op, &x[0]))?;
        self.put(dx, grad)
    }

    fn scan(&mut self, op: &Scan, out: Buf) -> Result {
        self.put(out, self.selective_scan(op, &self.get(op.xbc)?, &self.get(op.dt)?))
    }

    fn scan_backward(&mut self, op: &Scan, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result {
        let found = self.gradients([op.xbc, op.dt], &self.get(d_out)?, |x| self.selective_scan(op, &x[0], &x[1]))?;
        let [xbc_grad, dt_grad] = found;
        self.put(d_xbc, xbc_grad)?;
        self.put(d_dt, dt_grad)
    }

    fn scan_cached(&mut self, op: &Scan, runs: Buf, states: Buf, out: Buf) -> Result {
        self.scan_token_by_token(op, runs, states, out)
    }

    fn attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result {
        self.append_to_cache(op)?;
        self.put(out, self.cached_attention(op))
    }

    fn sample_tokens(&mut self, op: &SampleTokens, out: Buf) -> Result {
        self.put(out, self.sampled_tokens(op))
    }

    fn glu(&mut self, out: Buf, gate: Buf, up: Buf, activation: Activation) -> Result {
        self.put(out, glu(&self.get(gate)?, &self.get(up)?, activation))
    }

    fn glu_backward(&mut self, gate: Buf, up: Buf, d_out: Buf, activation: Activation) -> Result {
        let [d_gate, d_up] = self.gradients([gate, up], &self.get(d_out)?, |x| glu(&x[0], &x[1], activation))?;
        self.glu(d_out, gate, up, activation)?;
        self.put(gate, d_gate)?;
        self.put(up, d_up)
    }

    fn add_noise(&mut self, x: Buf, noise: UniformNoise) -> Result {
        let seeds: Vec<u32> = self.get(noise.seeds)?.flatten_all()?.to_vec1()?;
        let values = seeds.iter().flat_map(|seed| (0..x.cols as u32).map(|feature| noise.value(*seed, feature)));
        self.put_or_add(x, Tensor::from_iter(values, HOST)?.reshape(&x.shape()), true)
    }

    fn dropout(&mut self, out: Buf, x: Buf, mask: Dropout, accumulate: bool) -> Result {
        let seeds: Vec<u32> = self.get(mask.seeds)?.flatten_all()?.to_vec1()?;
        let multipliers =
            seeds.iter().flat_map(|seed| (0..x.cols as u32).map(|feature| mask.multiplier(*seed, feature)));
        let multipliers = Tensor::from_iter(multipliers, HOST)?.reshape(&x.shape())?;
        self.put_or_add(out, self.get(x)? * multipliers, accumulate)
    }

    fn cross_entropy(&mut self, op: &CrossEntropy) -> Result {
        let CrossEntropy { logits, targets, weights, log_probs, temperature, soft_cap } = *op;
        self.soft_cross_entropy(&SoftCrossEntropy { logits, targets, weights, log_probs, temperature, soft_cap })
    }

    fn soft_cross_entropy(&mut self, op: &SoftCrossEntropy) -> Result {
        let targets = self.get(op.targets)?;
        let score = |logits: &Tensor| log_probs_of(&targets, logits, op.temperature, op.soft_cap);
        let [grad] = self.gradients([op.logits], &self.get(op.weights)?.neg()?, |x| score(&x[0]))?;
        self.put(op.log_probs, score(&self.get(op.logits)?))?;
        self.put(op.logits, grad)
    }

    fn top_log_probs(&mut self, op: &TopLogProbs) -> Result {
        let logits = self.get(op.logits)?;
        let mut top = Vec::new();
        for row in logits.to_vec2::<f32>()? {
            // The sort is stable, so equal logits keep the order of their ids. Adding zero makes -0 equal to 0.
            let logit = |id: &u32| row[*id as usize] + 0.0;
            let mut ids: Vec<u32> = (0..row.len() as u32).collect();
            ids.sort_by(|a, b| logit(b).total_cmp(&logit(a)));
            top.extend_from_slice(&ids[..op.ids.cols]);
        }
        let ids = Tensor::from_vec(top, &op.ids.shape(), HOST)?;
        self.put(op.log_probs, log_probs_of(&ids, &logits, op.temperature, op.soft_cap))?;
        self.put(op.ids, ids.to_dtype(candle_core::DType::F32))
    }

    fn add_dot(&mut self, total: Buf, a: Buf, b: Buf) -> Result {
        let products = (self.get(a)? * self.get(b)?)?.to_dtype(candle_core::DType::F64)?;
        self.put_or_add(total, products.sum_keepdim((0, 1))?.to_dtype(candle_core::DType::F32), true)
    }

    fn adamw(&mut self, op: &AdamW) -> Result {
        let Some(clip) = op.clip_factor(self.get(op.squared_norm)?.sum_all()?.to_scalar()?) else { return Ok(()) };
        let [beta1, beta2] = op.betas;
        let [correction1, correction2] = op.bias_corrections();
        let grads = (self.get(op.grads)? * f64::from(clip))?;
        let first = ((self.get(op.first_moments)? * beta1)? + (&grads * (1.0 - beta1))?)?;
        let second = ((self.get(op.second_moments)? * beta2)? + (grads.sqr()? * (1.0 - beta2))?)?;
        let update = ((&first / correction1)? / ((&second / correction2)?.sqrt()? + op.epsilon)?)?;
        let decayed = (self.get(op.values)? * (1.0 - op.learning_rate * op.weight_decay))?;
        self.put(op.values, decayed - (update * op.learning_rate)?)?;
        self.put(op.first_moments, Ok(first))?;
        self.put(op.second_moments, Ok(second))
    }
}
