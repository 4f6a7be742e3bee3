//! Launches attention over a KV cache, which `cached_attention.cu` splits by keys.

use super::gpu::{Launch, MAX_GRID_Y, Tensor, arguments, checked_cast};
use super::{Cuda, SCRATCH};
use crate::{Buf, CachedAttention, DType, NewestKv, Result, chunk_ranges};

// `cached_attention.cu` has the same four constants.
const WARPS: usize = 4;
const THREADS: usize = 32 * WARPS;
/// A sequence has a split for each this many keys, up to [`MAX_SPLITS`]. Beyond that, its splits grow longer.
const MIN_SPLIT_KEYS: usize = 256;
const MAX_SPLITS: usize = 32;

/// The floats that a partial result has before its sums: the highest score, and the total weight.
const PARTIAL_HEADER: usize = 2;

/// `cached_attention.cu` declares the same layout.
#[repr(C)]
struct CachedAttentionArgs {
    q: Tensor,
    new_keys: Tensor,
    new_values: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    spans: u64,
    partials: u64,
    /// This is null if there are no sinks.
    sinks: u64,
    heads: u32,
    kv_heads: u32,
    dim: u32,
    window: u32,
    splits: u32,
    scale_log2: f32,
}

/// One of the kernels that attend over a split.
struct SplitKernel {
    name: &'static str,
    /// The most query heads that a block takes.
    heads: usize,
    /// The floats of shared memory that a block needs for each of those heads.
    floats_per_head: usize,
}

impl SplitKernel {
    fn for_operation(op: &CachedAttention) -> Self {
        let group = op.q.cols / op.keys.cols;
        let loads_are_aligned =
            op.head_dim.is_multiple_of(8) && [op.keys, op.values].iter().all(|cache| cache.offset.is_multiple_of(16));
        match op.keys.dtype {
            _ if op.head_dim > 256 => Self::in_f32("attend_cached_512", 2),
            DType::Bf16 if loads_are_aligned => match (op.head_dim, group) {
                (..=64, ..=8) => Self::on_tensor_cores("attend_cached_64", 64, 8),
                (..=128, ..=8) => Self::on_tensor_cores("attend_cached_128", 128, 8),
                (..=128, _) => Self::on_tensor_cores("attend_cached_128_large_group", 128, 16),
                _ => Self::on_tensor_cores("attend_cached_256", 256, 8),
            },
            DType::F32 if loads_are_aligned => Self::in_f32("attend_cached_f32", 1),
            _ => Self::in_f32("attend_cached_any", 1),
        }
    }

    /// Each warp has a partial result of `width` columns.
    fn on_tensor_cores(name: &'static str, width: usize, heads: usize) -> Self {
        Self { name, heads, floats_per_head: WARPS * (PARTIAL_HEADER + width) }
    }

    /// Each thread has `pieces` times 8 columns of a partial result. With the smallest heads, that is a whole one.
    fn in_f32(name: &'static str, pieces: usize) -> Self {
        Self { name, heads: 8 / pieces, floats_per_head: THREADS * (PARTIAL_HEADER + 8 * pieces) }
    }
}

impl Cuda {
    /// Takes one launch if no sequence sees more than [`MIN_SPLIT_KEYS`] keys, and otherwise two for as many sequences
    /// as the scratch has room for.
    pub(super) fn launch_attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result {
        let dim = op.head_dim;
        let heads = out.cols / dim;
        let kv_heads = op.keys.cols / dim;
        let window = op.window.unwrap_or(usize::MAX).min(op.longest);
        let splits = window.div_ceil(MIN_SPLIT_KEYS).min(MAX_SPLITS);
        let kernel = SplitKernel::for_operation(op);
        let blocks_per_sequence = splits * kv_heads * (heads / kv_heads).div_ceil(kernel.heads);
        let shared_bytes = kernel.heads * kernel.floats_per_head * size_of::<f32>();

        let partial_floats = splits * heads * (PARTIAL_HEADER + dim);
        let sequences_at_once = (SCRATCH / (partial_floats * size_of::<f32>())).clamp(1, MAX_GRID_Y);
        for sequences in chunk_ranges(0..out.rows, sequences_at_once) {
            let count = sequences.len();
            let partials = self.scratch().push([count, partial_floats], DType::F32)?;
            let newest = op.newest.map(|NewestKv { k, v }| [k, v].map(|buf| buf.slice(sequences.clone())));
            let [new_keys, new_values] = newest.map(|newest| self.tensors(newest)).unwrap_or_default();
            let [q, out] = self.tensors([op.q, out].map(|buf| buf.slice(sequences.clone())));
            let args = CachedAttentionArgs {
                q,
                new_keys,
                new_values,
                keys: self.gpu.tensor(op.keys),
                values: self.gpu.tensor(op.values),
                out,
                spans: self.gpu.address(op.spans.slice(sequences)),
                partials: self.gpu.address(partials),
                sinks: op.sinks.map_or(0, |sinks| self.gpu.address(sinks)),
                heads: checked_cast(heads)?,
                kv_heads: checked_cast(kv_heads)?,
                dim: checked_cast(dim)?,
                window: checked_cast(window)?,
                splits: checked_cast(splits)?,
                scale_log2: op.scale * std::f32::consts::LOG2_E,
            };
            let launch = Launch { blocks: [blocks_per_sequence, count], threads: THREADS, shared_bytes };
            self.gpu.launch(kernel.name, launch, arguments![args])?;
            if splits > 1 {
                let blocks = [(heads * dim).div_ceil(THREADS), count];
                self.gpu.launch(
                    "combine_splits",
                    Launch { blocks, threads: THREADS, shared_bytes: 0 },
                    arguments![args],
                )?;
            }
        }
        Ok(())
    }
}
