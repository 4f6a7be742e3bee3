use std::io;

use crate::{
    Buf, CachedAttention, Conv, DType, Direction, Error, NcclUniqueId, OffloadSlot, Operand, Result, SampleTokens, Scan,
};

/// The widest attention head that every backend takes.
pub const MAX_HEAD_DIM: usize = 256;
/// The widest row that every backend normalises.
pub const MAX_NORM_WIDTH: usize = 1 << 15;

/// Fills the next piece of an upload. Pieces come in order and hold whole elements.
pub type Fill<'a> = &'a mut dyn FnMut(&mut [u8]) -> io::Result<()>;
/// Takes the next piece of a download.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> io::Result<()>;

/// The operations of a device. They work on arena buffers and allocate none, may run
/// asynchronously in order, and give the same bits every time. Only `download` waits.
///
/// Arithmetic is f32 whatever the buffers hold, except where `matmul` says otherwise.
/// An output may share memory with an input only where that is stated. Ids must be in range.
pub trait Backend {
    fn upload(&mut self, buf: Buf, fill: Fill) -> Result;

    fn download(&mut self, buf: Buf, sink: Sink) -> Result;

    /// Copies to or from the store, after all earlier operations and beside the later ones. Until `wait_transfers`, those
    /// may only read a buffer that goes out, and may not touch one that comes in.
    fn transfer(&mut self, buf: Buf, slot: OffloadSlot, direction: Direction) -> Result;

    /// Puts all later operations after the transfers so far.
    fn wait_transfers(&mut self) -> Result;

    /// Joins other processes' devices through NCCL. It returns when all `world_size` of them have called it.
    fn init_nccl(&mut self, _unique_id: &NcclUniqueId, _rank: usize, _size: usize) -> Result {
        Err(Error::Unavailable("only cards use NCCL".to_owned()))
    }

    /// Replaces f32 values with their sums over all the joined devices.
    fn all_reduce(&mut self, _buf: Buf) -> Result {
        Err(Error::Unavailable("only cards use NCCL".to_owned()))
    }

    fn zero(&mut self, buf: Buf) -> Result;

    /// `out = x`, in the type of `out`.
    fn copy(&mut self, out: Buf, x: Buf) -> Result;

    /// `out[i] = table[ids[i]]`
    fn gather(&mut self, out: Buf, table: Buf, ids: Buf) -> Result;

    /// `out[ids[i]] = rows[i]`, for distinct ids.
    fn scatter(&mut self, out: Buf, rows: Buf, ids: Buf) -> Result;

    /// `out = scale · Σ a·b + Σ addends`, over `terms` of `(a, b)`.
    ///
    /// An addend may be `out` itself, or one row that is added to every row. Every `a` has the type
    /// of `out`, or is bf16. If it is bf16, `b` may be rounded to bf16 too. Sums are f32, and are rounded once.
    /// If any `b` is quantized, no `a` is transposed.
    fn matmul(&mut self, out: Buf, scale: f32, terms: &[(Operand, Operand)], addends: &[Buf]) -> Result;

    /// `out = x / √(mean(x²) + eps) · weight`, for each row. The rows of `weight` take turns.
    fn rms_norm(&mut self, out: Buf, x: Buf, weight: Buf, eps: f32) -> Result;

    /// Writes the gradient for `x` to `dx`, which may be `dy`, or adds it if `accumulate`.
    fn rms_norm_backward(&mut self, dx: Buf, dy: Buf, x: Buf, weight: Buf, eps: f32, accumulate: bool) -> Result;

    /// `out[t] = [cos a, sin a]`, where `a = positions[t] · frequencies`.
    fn rope_angles(&mut self, out: Buf, positions: Buf, frequencies: Buf) -> Result;

    /// Rotates pairs of every head, in place. The inverse rotation is also the backward.
    fn rope(&mut self, x: Buf, angles: Buf, rope_style: RopeStyle, inverse: bool) -> Result;

    /// Writes `op.out = softmax(q·kᵀ/√dim)·v` under a causal mask, and `op.lse`.
    fn attention(&mut self, op: &Attention) -> Result;

    /// Writes `grads` from `d_out` and the forward's buffers. `scratch` is like `op.lse`.
    fn attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, scratch: Buf) -> Result;

    fn conv(&mut self, op: &Conv, out: Buf) -> Result;

    /// Writes the gradient for `op.x`, and uses up `d_out`.
    fn conv_backward(&mut self, op: &Conv, d_out: Buf, dx: Buf) -> Result;

    /// Writes y, as `[tokens, inner]`.
    fn scan(&mut self, op: &Scan, out: Buf) -> Result;

    /// Writes the gradients for `op.xbc` and `op.dt`.
    fn scan_backward(&mut self, op: &Scan, d_out: Buf, d_xbc: Buf, d_dt: Buf) -> Result;

    /// The same recurrence, from and to states that last. Each row of `runs` (u32) names a first token, the token
    /// after the last, and a row of `states` (f32, each `[heads, state, head_dim]`); no two share a token or a state.
    /// It reads neither `op.positions` nor `op.scratch`.
    fn scan_cached(&mut self, op: &Scan, runs: Buf, states: Buf, out: Buf) -> Result;

    fn attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result;

    /// Writes each row's id, and its log-probability before temperature and cuts, as two f32.
    fn sample_tokens(&mut self, op: &SampleTokens, out: Buf) -> Result;

    /// `out = silu(gate) · up`
    fn swiglu(&mut self, out: Buf, gate: Buf, up: Buf) -> Result;

    /// Replaces `gate` and `up` with their gradients.
    fn swiglu_backward(&mut self, gate: Buf, up: Buf, d_out: Buf) -> Result;

    /// Writes `mask · x / (1 - rate)` to `out`, or adds it if `accumulate`. It is its own backward.
    fn dropout(&mut self, out: Buf, x: Buf, mask: Dropout, accumulate: bool) -> Result;

    /// Writes `log_probs[i] = log softmax(logits[i] / temperature)[targets[i]]`, and replaces `logits` with the
    /// gradient of `-Σ weights · log_probs`.
    fn cross_entropy(&mut self, logits: Buf, targets: Buf, weights: Buf, log_probs: Buf, temperature: f32) -> Result;

    /// `total += Σ a · b`, where `total` is one f32.
    fn add_dot(&mut self, total: Buf, a: Buf, b: Buf) -> Result;

    /// One step, as PyTorch takes it. It changes nothing if the gradient's norm is not finite.
    fn adamw(&mut self, op: &AdamW) -> Result;

    /// What the user should hear of the work so far.
    fn take_notices(&mut self) -> Vec<String> {
        Vec::new()
    }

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

/// Which two elements of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// `i` and `i + dim/2`.
    RotateHalf,
    /// `2i` and `2i + 1`, in the first half of the head only.
    Interleaved,
}

impl RopeStyle {
    pub(crate) fn head_dim(self, angles: Buf) -> usize {
        if self == Self::RotateHalf { angles.cols } else { 2 * angles.cols }
    }
}

/// Queries, keys and values, or their gradients.
#[derive(Clone, Copy, Debug)]
pub struct Qkv {
    pub q: Buf, // [tokens, heads · dim]
    pub k: Buf, // [tokens, kv_heads · dim]
    pub v: Buf, // [tokens, kv_heads · dim]
}

#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    pub heads: Qkv,
    pub out: Buf, // [tokens, heads · dim]
    pub lse: Buf, // [tokens, heads], f32: the log of each softmax's denominator
    pub head_dim: usize,
    /// A token sees at most this many, counting itself.
    pub window: Option<usize>,
    /// The lengths of the rows that lie end to end. No token sees another row.
    pub row_lens: &'a [usize],
    /// The same, for the device: each token's place in its row.
    pub positions: Buf, // [tokens, 1], u32
}

impl Attention<'_> {
    /// The window, or the number of tokens if that is less.
    pub(crate) fn effective_window(&self) -> usize {
        self.window.unwrap_or(usize::MAX).min(self.out.rows)
    }

    pub(crate) fn scale(&self) -> f32 {
        1.0 / (self.head_dim as f32).sqrt()
    }
}

/// A mask that is a function of its arguments, so it can be made again instead of stored.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    pub rate: f32,
    pub seeds: Buf, // [tokens, 1], u32
    /// Tells apart the modules that share `seeds`.
    pub salt: u32,
}

impl Dropout {
    /// A key that depends on all of `parts` and their order.
    pub fn seed(parts: &[u64]) -> u32 {
        parts.iter().fold(1, |seed, &part| {
            murmur_mix(murmur_mix(seed ^ part as u32).wrapping_add((part >> 32) as u32) ^ GOLDEN_RATIO)
        })
    }

    /// What `feature` of the token with `seed` is multiplied by.
    #[inline(always)]
    pub(crate) fn multiplier(&self, seed: u32, feature: u32) -> f32 {
        let random =
            murmur_mix(murmur_mix(seed ^ murmur_mix(self.salt)).wrapping_add(feature.wrapping_mul(GOLDEN_RATIO)));
        if random >= self.threshold() { self.kept_scale() } else { 0.0 }
    }

    /// A value is dropped if its draw is below this.
    #[inline(always)]
    pub(crate) fn threshold(&self) -> u32 {
        (f64::from(self.rate) * 4_294_967_296.0) as u32
    }

    #[inline(always)]
    pub(crate) fn kept_scale(&self) -> f32 {
        1.0 / (1.0 - self.rate)
    }
}

const GOLDEN_RATIO: u32 = 0x9e37_79b9;

/// MurmurHash3's finaliser.
#[inline(always)]
fn murmur_mix(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub values: Buf,
    pub grads: Buf,
    pub first_moments: Buf,
    pub second_moments: Buf,
    /// One f32: the squared norm of all the gradients.
    pub squared_norm: Buf,
    pub max_norm: Option<f32>,
    /// Counted from one.
    pub step: u64,
    pub learning_rate: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
}

/// What the tuned kernels multiply by, worked out once in f64. As in `elementwise.cu`.
#[repr(C)]
pub(crate) struct AdamWCoefficients {
    pub decay: f32,
    pub step_size: f32,
    pub sqrt_bias_correction: f32,
    pub epsilon: f32,
    pub betas: [f32; 2],
    /// `1 - β`
    pub one_minus_betas: [f32; 2],
}

impl AdamW {
    pub(crate) fn coefficients(&self) -> AdamWCoefficients {
        let [first, second] = self.bias_corrections();
        AdamWCoefficients {
            decay: (1.0 - self.learning_rate * self.weight_decay) as f32,
            step_size: (self.learning_rate / first) as f32,
            sqrt_bias_correction: second.sqrt() as f32,
            epsilon: self.epsilon as f32,
            betas: self.betas.map(|beta| beta as f32),
            one_minus_betas: self.betas.map(|beta| (1.0 - beta) as f32),
        }
    }

    /// `1 - βᵗ` for each moment.
    pub(crate) fn bias_corrections(&self) -> [f64; 2] {
        self.betas.map(|beta| 1.0 - beta.powf(self.step as f64))
    }

    /// What the gradients are multiplied by, or none if their norm is not finite.
    pub(crate) fn clip_factor(&self, squared_norm: f32) -> Option<f32> {
        let multiplier = self.max_norm.map_or(1.0, |max| (max / (squared_norm.sqrt() + 1e-6)).min(1.0));
        squared_norm.is_finite().then_some(multiplier)
    }
}
