//! The validating wrapper in front of the tuned backends, whose kernels trust their arguments.

mod delta;
mod dora;
mod experts;

use crate::attention::sinks_are_valid;
use crate::buf::refuse_frozen;
use crate::{
    Activation, AdamW, Attention, Backend, Buf, CachedAttention, Communicator, Conv, CrossEntropy, DType, Device,
    Direction, Dropout, Error, Fill, Layout, MAX_HEAD_DIM, MAX_NORM_WIDTH, OffloadSlot, Operand, QkNormRope, Qkv,
    Result, RopeAngles, SampleTokens, Scan, Sink, SoftCrossEntropy, TopLogProbs, UniformNoise,
};

/// A backend that lets an operation through to another only if
///
/// - its shapes and types agree, and its buffers are in the arena;
/// - it computes nothing into f16, which kernels can only read;
/// - nothing that it writes overlaps another of its buffers;
/// - it does not race with a transfer that has not been waited for;
/// - it writes no frozen weights, unless it is a transfer, or an upload before [`Device::seal_frozen`].
pub struct Checked<B> {
    inner: B,
    layout: Layout,
    /// The transfers since the last `wait_transfers`.
    in_transit: Vec<(Buf, Direction)>,
    frozen_is_sealed: bool,
}

impl<B: Backend> Checked<B> {
    pub(crate) fn device(layout: Layout, inner: B) -> Device<Self> {
        Device::new(layout, Self { inner, layout, in_transit: Vec::new(), frozen_is_sealed: false })
    }

    /// Checks a computation that takes nothing quantized or strided, and returns the backend to run it on. `valid` is
    /// the caller's verdict on the shapes, and `name` is what an error calls the operation.
    fn check(&mut self, name: &'static str, valid: bool, writes: &[Buf], reads: &[Buf]) -> Result<&mut B> {
        self.check_strided(name, valid && all_contiguous(writes) && all_contiguous(reads), writes, reads)
    }

    /// Works like [`Self::check`], but lets strided buffers through.
    fn check_strided(&mut self, name: &'static str, valid: bool, writes: &[Buf], reads: &[Buf]) -> Result<&mut B> {
        refuse_frozen(name, writes)?;
        let any_quantized = writes.iter().chain(reads).any(|buf| buf.dtype.is_quantized());
        let writes_f16 = writes.iter().any(|buf| buf.dtype == DType::F16);
        self.check_access(name, valid && !any_quantized && !writes_f16, writes, reads)
    }

    /// Checks where an operation's buffers lie, whatever their types and regions.
    fn check_access(&mut self, name: &'static str, valid: bool, writes: &[Buf], reads: &[Buf]) -> Result<&mut B> {
        let is_in_arena = |buf: &Buf| buf.bytes().end <= self.layout.total() && u32::try_from(buf.stride).is_ok();
        let in_arena = writes.iter().chain(reads).all(is_in_arena);
        let aliases = |(i, write): (usize, &Buf)| overlaps_any(*write, &writes[..i]) || overlaps_any(*write, reads);
        let races = |&(moving, direction): &(Buf, Direction)| {
            overlaps_any(moving, writes) || (direction == Direction::Prefetch && overlaps_any(moving, reads))
        };
        if !valid || !in_arena || writes.iter().enumerate().any(aliases) || self.in_transit.iter().any(races) {
            return Err(Error::Shape(name));
        }
        Ok(&mut self.inner)
    }
}

fn overlaps_any(buf: Buf, others: &[Buf]) -> bool {
    others.iter().any(|other| buf.overlaps(*other))
}

fn all_contiguous(bufs: &[Buf]) -> bool {
    bufs.iter().all(|buf| buf.is_contiguous())
}

fn is_column(buf: Buf, rows: usize, dtype: DType) -> bool {
    buf.is([rows, 1], dtype) && buf.is_contiguous()
}

fn same_shape(bufs: &[Buf]) -> bool {
    bufs.windows(2).all(|pair| pair[0].shape() == pair[1].shape())
}

fn norm_is_valid(x: Buf, weight: Buf) -> bool {
    weight.rows > 0 && weight.cols == x.cols && x.cols <= MAX_NORM_WIDTH
}

fn attention_is_valid(op: &Attention) -> bool {
    let Qkv { q, k, v } = op.heads;
    let tokens: usize = op.row_lens.iter().sum();
    (1..=MAX_HEAD_DIM).contains(&op.head_dim)
        && same_shape(&[q, op.out])
        && same_shape(&[k, v])
        && all_contiguous(&[op.out, op.lse])
        && k.cols.is_multiple_of(op.head_dim)
        && q.cols.is_multiple_of(k.cols)
        && op.lse.is([tokens, q.cols / op.head_dim], DType::F32)
        && q.rows == tokens
        && k.rows == tokens
        && is_column(op.positions, tokens, DType::U32)
        && [k, v, op.out].iter().all(|buf| buf.dtype == q.dtype)
        && op.window != Some(0)
        && op.scale > 0.0
        && sinks_are_valid(op.sinks, op.lse.cols)
}

fn matmul_is_valid(out: Buf, terms: &[(Operand, Operand)], addends: &[Buf]) -> bool {
    let term_is_valid = |(a, b): &(Operand, Operand)| {
        let [m, k] = a.shape();
        let [inner, n] = b.shape();
        let types_agree =
            matches!((a.buf.dtype, out.dtype), (DType::F32 | DType::Bf16, DType::F32) | (DType::Bf16, DType::Bf16));
        types_agree && k > 0 && k == inner && [m, n] == out.shape()
    };
    let addend_is_valid =
        |addend: &Buf| !addend.dtype.is_quantized() && addend.cols == out.cols && [1, out.rows].contains(&addend.rows);
    let any_b_quantized = terms.iter().any(|(_, b)| b.buf.dtype.is_quantized());
    let any_a_transposed = terms.iter().any(|(a, _)| a.transposed);
    if terms.is_empty() || (any_b_quantized && any_a_transposed) {
        return false;
    }
    terms.iter().all(term_is_valid) && addends.iter().all(addend_is_valid)
}

impl<B: Backend> Backend for Checked<B> {
    fn refuse_frozen_uploads(&mut self) {
        self.frozen_is_sealed = true;
    }

    fn upload(&mut self, buf: Buf, fill: Fill) -> Result {
        if self.frozen_is_sealed {
            refuse_frozen("upload", &[buf])?;
        }
        self.check_access("upload", buf.is_contiguous() && buf.skipped == 0, &[buf], &[])?.upload(buf, fill)
    }

    fn download(&mut self, buf: Buf, sink: Sink) -> Result {
        self.check_access("download", buf.is_contiguous() && buf.skipped == 0, &[], &[buf])?.download(buf, sink)
    }

    fn transfer(&mut self, buf: Buf, slot: OffloadSlot, direction: Direction) -> Result {
        let valid =
            buf.is_contiguous() && buf.bytes().len() == slot.len && slot.offset + slot.len <= self.layout.offload;
        self.check_access("transfer", valid, &[buf], &[])?.transfer(buf, slot, direction)?;
        self.in_transit.push((buf, direction));
        Ok(())
    }

    fn wait_transfers(&mut self) -> Result {
        if !self.in_transit.is_empty() {
            self.inner.wait_transfers()?;
            self.in_transit.clear();
        }
        Ok(())
    }

    fn set_communicator(&mut self, communicator: Communicator) -> Result {
        self.inner.set_communicator(communicator)
    }

    fn all_reduce(&mut self, buf: Buf) -> Result {
        self.check("all_reduce", buf.dtype == DType::F32, &[buf], &[])?.all_reduce(buf)
    }

    fn zero(&mut self, buf: Buf) -> Result {
        self.check("zero", true, &[buf], &[])?.zero(buf)
    }

    fn copy(&mut self, out: Buf, x: Buf) -> Result {
        self.check_strided("copy", same_shape(&[out, x]), &[out], &[x])?.copy(out, x)
    }

    fn copy_many(&mut self, pairs: &[(Buf, Buf)]) -> Result {
        for &(out, x) in pairs {
            self.check_strided("copy_many", same_shape(&[out, x]), &[out], &[x])?;
        }
        self.inner.copy_many(pairs)
    }

    fn add(&mut self, out: Buf, x: Buf) -> Result {
        self.check("add", same_shape(&[out, x]), &[out], &[x])?.add(out, x)
    }

    fn scale(&mut self, x: Buf, factor: f32) -> Result {
        self.check("scale", true, &[x], &[])?.scale(x, factor)
    }

    fn soft_cap(&mut self, x: Buf, cap: f32) -> Result {
        self.check("soft_cap", cap > 0.0, &[x], &[])?.soft_cap(x, cap)
    }

    fn gather(&mut self, out: Buf, table: Buf, ids: Buf) -> Result {
        let valid = out.cols == table.cols && is_column(ids, out.rows, DType::U32);
        self.check_strided("gather", valid, &[out], &[table, ids])?.gather(out, table, ids)
    }

    fn scatter(&mut self, out: Buf, rows: Buf, ids: Buf) -> Result {
        let valid = out.cols == rows.cols && is_column(ids, rows.rows, DType::U32);
        self.check_strided("scatter", valid, &[out], &[rows, ids])?.scatter(out, rows, ids)
    }

    fn matmul(&mut self, out: Buf, scale: f32, terms: &[(Operand, Operand)], addends: &[Buf]) -> Result {
        refuse_frozen("matmul", &[out])?;
        let mut reads: Vec<_> = terms.iter().flat_map(|(a, b)| [a.buf, b.buf]).collect();
        reads.extend(addends.iter().filter(|addend| **addend != out));
        let valid = matmul_is_valid(out, terms, addends);
        self.check_access("matmul", valid, &[out], &reads)?.matmul(out, scale, terms, addends)
    }

    fn rms_norm(&mut self, out: Buf, x: Buf, weight: Buf, eps: f32) -> Result {
        let valid = same_shape(&[out, x]) && norm_is_valid(x, weight);
        self.check("rms_norm", valid, &[out], &[x, weight])?.rms_norm(out, x, weight, eps)
    }

    fn add_rms_norm(&mut self, out: Buf, sum: Buf, addend: Buf, weight: Buf, eps: f32) -> Result {
        let valid = same_shape(&[out, sum, addend]) && norm_is_valid(sum, weight) && weight.rows == 1;
        self.check("add_rms_norm", valid, &[out, sum], &[addend, weight])?.add_rms_norm(out, sum, addend, weight, eps)
    }

    fn rms_norm_backward(&mut self, dx: Buf, dy: Buf, x: Buf, weight: Buf, eps: f32, accumulate: bool) -> Result {
        let reads: &[Buf] = if dx == dy { &[x, weight] } else { &[dy, x, weight] };
        let valid = same_shape(&[dx, dy, x]) && norm_is_valid(x, weight);
        self.check("rms_norm_backward", valid, &[dx], reads)?.rms_norm_backward(dx, dy, x, weight, eps, accumulate)
    }

    fn rope_angles(&mut self, op: &RopeAngles, out: Buf) -> Result {
        self.check("rope_angles", op.is_valid(out), &[out], &op.inputs())?.rope_angles(op, out)
    }

    fn qk_norm_rope(&mut self, op: &QkNormRope, out: Buf) -> Result {
        let mut reads = op.constants();
        if out != op.qk {
            reads.push(op.qk);
        }
        self.check_strided("qk_norm_rope", op.is_valid(out), &[out], &reads)?.qk_norm_rope(op, out)
    }

    fn qk_norm_rope_backward(&mut self, op: &QkNormRope, grad: Buf) -> Result {
        let mut reads = op.constants();
        reads.push(op.qk);
        self.check_strided("qk_norm_rope_backward", op.is_valid(grad), &[grad], &reads)?.qk_norm_rope_backward(op, grad)
    }

    fn attention(&mut self, op: &Attention) -> Result {
        self.check_strided("attention", attention_is_valid(op), &[op.out, op.lse], &op.inputs())?.attention(op)
    }

    fn attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, scratch: Buf) -> Result {
        let Qkv { q, k, .. } = op.heads;
        let gradients_op = Attention { heads: grads, out: d_out, lse: scratch, ..*op };
        let valid = attention_is_valid(op)
            && attention_is_valid(&gradients_op)
            && same_shape(&[q, grads.q])
            && same_shape(&[k, grads.k])
            && d_out.dtype == q.dtype;
        let writes = [grads.q, grads.k, grads.v, scratch];
        let mut reads = op.inputs();
        reads.extend([op.out, op.lse, d_out]);
        self.check_strided("attention_backward", valid, &writes, &reads)?.attention_backward(op, d_out, grads, scratch)
    }

    fn conv(&mut self, op: &Conv, out: Buf) -> Result {
        self.check_strided("conv", op.is_valid(out), &[out], &op.inputs())?.conv(op, out)
    }

    fn conv_backward(&mut self, op: &Conv, d_out: Buf, dx: Buf) -> Result {
        self.check_strided("conv_backward", op.is_valid(d_out) && op.is_valid(dx), &[d_out, dx], &op.inputs())?
            .conv_backward(op, d_out, dx)
    }

    fn scan(&mut self, op: &Scan, out: Buf) -> Result {
        self.check("scan", op.is_valid(out), &[out, op.scratch], &op.inputs())?.scan(op, out)
    }

    fn scan_backward(&mut self, op: &Scan, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result {
        let valid = op.is_valid(d_out) && same_shape(&[op.xbc, d_xbc]) && same_shape(&[op.dt, d_dt]);
        self.check("scan_backward", valid, &[d_xbc, d_dt, op.scratch], &[&op.inputs()[..], &[d_out]].concat())?
            .scan_backward(op, d_out, d_xbc, d_dt)
    }

    fn scan_cached(&mut self, op: &Scan, runs: Buf, states: Buf, out: Buf) -> Result {
        let valid = op.shapes_are_valid(out)
            && runs.is([runs.rows, 3], DType::U32)
            && states.is([states.rows, op.shape.inner() * op.shape.state], DType::F32);
        self.check("scan_cached", valid, &[states, out], &[&op.inputs()[..], &[runs]].concat())?
            .scan_cached(op, runs, states, out)
    }

    fn attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result {
        let writes = [out, op.keys, op.values];
        self.check_strided("attend_cached", op.is_valid(out), &writes, &op.inputs())?.attend_cached(op, out)
    }

    fn sample_tokens(&mut self, op: &SampleTokens, out: Buf) -> Result {
        self.check("sample_tokens", op.is_valid(out), &[out], &[op.logits, op.uniforms])?.sample_tokens(op, out)
    }

    fn glu(&mut self, out: Buf, gate: Buf, up: Buf, activation: Activation) -> Result {
        self.check_strided("glu", same_shape(&[out, gate, up]), &[out], &[gate, up])?.glu(out, gate, up, activation)
    }

    fn glu_backward(&mut self, gate: Buf, up: Buf, d_out: Buf, activation: Activation) -> Result {
        self.check_strided("glu_backward", same_shape(&[gate, up, d_out]), &[gate, up, d_out], &[])?
            .glu_backward(gate, up, d_out, activation)
    }

    fn add_noise(&mut self, x: Buf, noise: UniformNoise) -> Result {
        let valid = x.is_contiguous() && is_column(noise.seeds, x.rows, DType::U32);
        self.check("add_noise", valid, &[x], &[noise.seeds])?.add_noise(x, noise)
    }

    fn dropout(&mut self, out: Buf, x: Buf, mask: Dropout, accumulate: bool) -> Result {
        let valid = same_shape(&[out, x]) && is_column(mask.seeds, x.rows, DType::U32);
        self.check("dropout", valid, &[out], &[x, mask.seeds])?.dropout(out, x, mask, accumulate)
    }

    fn cross_entropy(&mut self, op: &CrossEntropy) -> Result {
        let CrossEntropy { logits, targets, weights, log_probs, soft_cap, .. } = *op;
        let valid = is_column(targets, logits.rows, DType::U32)
            && same_shape(&[targets, weights, log_probs])
            && soft_cap.is_none_or(|cap| cap > 0.0);
        self.check("cross_entropy", valid, &[logits, log_probs], &[targets, weights])?.cross_entropy(op)
    }

    fn soft_cross_entropy(&mut self, op: &SoftCrossEntropy) -> Result {
        self.check("soft_cross_entropy", op.is_valid(), &[op.logits, op.log_probs], &[op.targets, op.weights])?
            .soft_cross_entropy(op)
    }

    fn top_log_probs(&mut self, op: &TopLogProbs) -> Result {
        self.check("top_log_probs", op.is_valid(), &[op.ids, op.log_probs], &[op.logits])?.top_log_probs(op)
    }

    fn add_dot(&mut self, total: Buf, a: Buf, b: Buf) -> Result {
        self.check("add_dot", is_column(total, 1, DType::F32) && same_shape(&[a, b]), &[total], &[a, b])?
            .add_dot(total, a, b)
    }

    fn adamw(&mut self, op: &AdamW) -> Result {
        let AdamW { values, grads, first_moments, second_moments, .. } = *op;
        let valid =
            same_shape(&[values, grads, first_moments, second_moments]) && is_column(op.squared_norm, 1, DType::F32);
        self.check("adamw", valid, &[values, first_moments, second_moments], &[grads, op.squared_norm])?.adamw(op)
    }

    fn take_notices(&mut self) -> Vec<String> {
        self.inner.take_notices()
    }
}
