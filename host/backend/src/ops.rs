//! The [`Backend`] trait, which lists every operation that a device offers.

use std::io;

use crate::{
    Activation, AdamW, Attention, Buf, CachedAttention, Communicator, Conv, CrossEntropy, DType, DeltaOps, Direction,
    DoraOps, Dropout, Error, ExpertOps, OffloadSlot, Operand, QkNormRope, Qkv, Result, RopeAngles, SampleTokens, Scan,
    SoftCrossEntropy, TopLogProbs, UniformNoise,
};

/// The widest row that every backend can normalize.
pub const MAX_NORM_WIDTH: usize = 1 << 15;

/// A callback that fills the next piece of an upload. Pieces come in order and hold whole elements.
pub type Fill<'a> = &'a mut dyn FnMut(&mut [u8]) -> io::Result<()>;
/// A callback that takes the next piece of a download.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> io::Result<()>;

/// The operations of a device. They work on arena buffers and allocate none. They may run asynchronously, but in order,
/// and give the same bits every time. Only `download` waits for the device.
///
/// Arithmetic is f32 whatever the buffers hold, except where `matmul` says otherwise. An output may share memory with
/// an input only where that is stated, and may not be a frozen buffer. A buffer may be [strided](Buf::columns) only
/// where that is stated. Ids must be in range.
pub trait Backend: DeltaOps + DoraOps + ExpertOps {
    /// Makes every later `upload` to the frozen region fail. Call [`Device::seal_frozen`](crate::Device::seal_frozen)
    /// instead, which also ends allocation there. A backend behind [`Checked`](crate::Checked) leaves this to it.
    fn refuse_frozen_uploads(&mut self) {}

    /// Copies bytes from the host into `buf`, as `fill` supplies them.
    fn upload(&mut self, buf: Buf, fill: Fill) -> Result;

    /// Waits for the device, and hands the bytes of `buf` to `sink`.
    fn download(&mut self, buf: Buf, sink: Sink) -> Result;

    /// Starts a copy to or from the offload store. It runs after all earlier operations, and overlaps the later ones.
    /// Until `wait_transfers`, those may only read a buffer that is being offloaded, and may not touch one that is
    /// being prefetched.
    fn transfer(&mut self, buf: Buf, slot: OffloadSlot, direction: Direction) -> Result;

    /// Makes all later operations wait for the transfers that have been started.
    fn wait_transfers(&mut self) -> Result;

    /// Gives the device the NCCL communicator through which it reaches the other ranks' devices.
    fn set_communicator(&mut self, _communicator: Communicator) -> Result {
        Err(Error::Unavailable("only GPUs use NCCL".to_owned()))
    }

    /// Runs an all-reduce in place: each f32 value becomes its sum over all ranks.
    fn all_reduce(&mut self, _buf: Buf) -> Result {
        Err(Error::Unavailable("only GPUs use NCCL".to_owned()))
    }

    fn zero(&mut self, buf: Buf) -> Result;

    /// `out = x`, in the type of `out`. Both may be strided.
    fn copy(&mut self, out: Buf, x: Buf) -> Result;

    /// Works like `copy` on each pair of `(out, x)`, in any order. A GPU does all of them in one launch.
    fn copy_many(&mut self, pairs: &[(Buf, Buf)]) -> Result {
        pairs.iter().try_for_each(|&(out, x)| self.copy(out, x))
    }

    /// `out += x`
    fn add(&mut self, out: Buf, x: Buf) -> Result;

    /// `x *= factor`
    fn scale(&mut self, x: Buf, factor: f32) -> Result;

    /// `x = cap · tanh(x / cap)`
    fn soft_cap(&mut self, x: Buf, cap: f32) -> Result;

    /// `out[i] = table[ids[i]]`. `out` and `table` may be strided.
    fn gather(&mut self, out: Buf, table: Buf, ids: Buf) -> Result;

    /// `out[ids[i]] = rows[i]`, for distinct ids. `out` and `rows` may be strided.
    fn scatter(&mut self, out: Buf, rows: Buf, ids: Buf) -> Result;

    /// A matrix multiplication (GEMM) with a fused epilogue: `out = scale · Σ a·b + Σ addends`, over `terms` of `(a,
    /// b)`.
    ///
    /// An addend may be `out` itself, or one row that is added to every row. Every `a` has the type of `out`, or is
    /// bf16. If it is bf16, `b` may be rounded to bf16 too. If any `b` is quantized, no `a` is transposed. Every buffer
    /// may be strided.
    ///
    /// Each product is summed in f32. A backend may round the running sum to the type of `out` after each term and each
    /// addend, but then it takes the terms from last to first. So list a small term after a large one.
    fn matmul(&mut self, out: Buf, scale: f32, terms: &[(Operand, Operand)], addends: &[Buf]) -> Result;

    /// `out = x / √(mean(x²) + eps) · weight`, for each row. Row `i` uses row `i % weight.rows` of `weight`.
    fn rms_norm(&mut self, out: Buf, x: Buf, weight: Buf, eps: f32) -> Result;

    /// Adds `addend` to `sum`, and writes the norm of `sum` to `out`, in one pass. It gives the same bits as `add`
    /// followed by `rms_norm`. `weight` has one row.
    fn add_rms_norm(&mut self, out: Buf, sum: Buf, addend: Buf, weight: Buf, eps: f32) -> Result;

    /// Writes the gradient for `x` to `dx`, which may be `dy`, or adds it if `accumulate`.
    fn rms_norm_backward(&mut self, dx: Buf, dy: Buf, x: Buf, weight: Buf, eps: f32, accumulate: bool) -> Result;

    /// Writes each token's cosines and then its sines to `out`.
    fn rope_angles(&mut self, op: &RopeAngles, out: Buf) -> Result;

    /// Writes scale(rope(norm(head))) for every head of `op.qk` to `out`, which may be `op.qk`, and may be strided.
    fn qk_norm_rope(&mut self, op: &QkNormRope, out: Buf) -> Result;

    /// Turns `grad`, which may be strided, from the gradient for the output into that for `op.qk`. It needs the values
    /// of `op.qk` only if there are norms.
    fn qk_norm_rope_backward(&mut self, op: &QkNormRope, grad: Buf) -> Result;

    /// Writes `op.out = softmax(scale · q·kᵀ)·v` under a causal mask, and `op.lse`. The tuned backends use flash
    /// attention, and never hold a whole matrix of scores.
    fn attention(&mut self, op: &Attention) -> Result;

    /// Writes `grads` from `d_out` and the forward's buffers. `scratch` has the shape and type of `op.lse`.
    fn attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, scratch: Buf) -> Result;

    /// Writes a short causal convolution, with its activation. `out` may be strided.
    fn conv(&mut self, op: &Conv, out: Buf) -> Result;

    /// Writes the gradient for `op.x`. It may overwrite `d_out` as scratch. Both may be strided. It needs the values of
    /// `op.x` only if there is an activation.
    fn conv_backward(&mut self, op: &Conv, d_out: Buf, dx: Buf) -> Result;

    /// Writes y of Mamba-2's selective scan, as `[tokens, inner]`.
    fn scan(&mut self, op: &Scan, out: Buf) -> Result;

    /// Writes the gradients for `op.xbc` and `op.dt`.
    fn scan_backward(&mut self, op: &Scan, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result;

    /// Runs the recurrence of `scan` for generation, from cached states that it updates. Each row of `runs` (u32) names
    /// a first token, the token after the last, and a row of `states` (f32, each `[heads, state, head_dim]`). No two
    /// runs may share a token or a state. It reads neither `op.positions` nor `op.scratch`.
    fn scan_cached(&mut self, op: &Scan, runs: Buf, states: Buf, out: Buf) -> Result;

    /// Stores `op.newest`, if there is any, in the KV cache. It then writes the attention of each sequence's newest
    /// token over the cache, in the shape of its query.
    fn attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result;

    /// Writes two f32 for each row: the sampled id, and its log-probability before temperature, top-k and top-p.
    fn sample_tokens(&mut self, op: &SampleTokens, out: Buf) -> Result;

    /// A gated linear unit, such as `out = silu(gate) · up`. Every buffer may be strided.
    fn glu(&mut self, out: Buf, gate: Buf, up: Buf, activation: Activation) -> Result;

    /// Replaces `gate` and `up` with their gradients, and `d_out` with the output of `glu`. Every buffer may be
    /// strided.
    fn glu_backward(&mut self, gate: Buf, up: Buf, d_out: Buf, activation: Activation) -> Result;

    /// `x += noise`
    fn add_noise(&mut self, x: Buf, noise: UniformNoise) -> Result;

    /// Writes `mask · x / (1 - rate)` to `out`, or adds it if `accumulate`. It is its own backward.
    fn dropout(&mut self, out: Buf, x: Buf, mask: Dropout, accumulate: bool) -> Result;

    /// Writes `op.log_probs`, and replaces `op.logits` with the gradient of the loss.
    fn cross_entropy(&mut self, op: &CrossEntropy) -> Result;

    /// Works like `cross_entropy`, with several weighted targets for each token.
    fn soft_cross_entropy(&mut self, op: &SoftCrossEntropy) -> Result;

    /// Writes `op.ids` and `op.log_probs`. Each row's ids are distinct and in range, even if a logit is a NaN.
    fn top_log_probs(&mut self, op: &TopLogProbs) -> Result;

    /// `total += Σ a · b`, where `total` is one f32.
    fn add_dot(&mut self, total: Buf, a: Buf, b: Buf) -> Result;

    /// Takes one optimizer step, as PyTorch's AdamW does. It changes nothing if the gradient's norm is not finite.
    fn adamw(&mut self, op: &AdamW) -> Result;

    /// Returns the notices for the user that have gathered since the last call.
    fn take_notices(&mut self) -> Vec<String> {
        Vec::new()
    }

    /// Uploads `bytes`, which must fill `buf` exactly.
    fn write(&mut self, buf: Buf, mut bytes: &[u8]) -> Result {
        if bytes.len() != buf.bytes().len() {
            return Err(Error::Shape("write"));
        }
        self.upload(buf, &mut |piece| io::Read::read_exact(&mut bytes, piece))
    }

    /// Waits for the device, and copies a small buffer back as f32.
    fn read(&mut self, buf: Buf) -> Result<Vec<f32>> {
        let mut bytes = Vec::new();
        self.download(buf, &mut |piece| io::Write::write_all(&mut bytes, piece))?;
        let mut values = vec![0.0; buf.elements()];
        buf.dtype().convert(&bytes, DType::F32, bytemuck::cast_slice_mut(&mut values));
        Ok(values)
    }
}
