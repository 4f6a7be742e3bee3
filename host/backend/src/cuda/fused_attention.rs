//! Launches the flash attention kernels in `fused_attention.cu`, but only on a GPU where they have agreed with tiled
//! attention in a self-test.

use super::gpu::{Launch, arguments, checked_cast};
use super::{Cuda, SCRATCH};
use crate::arena::Arena;
use crate::conformance::first_difference;
use crate::{Attention, Backend, Buf, DType, Dropout, Qkv, Result};

/// The tokens that a block owns. `fused_attention.cu` has the same constant.
const BLOCK: usize = 64;
/// The threads in a block. `fused_attention.cu` has the same constant.
const THREADS: usize = 128;

/// The head sizes that the kernels are compiled for.
const HEAD_DIMS: [usize; 2] = [64, 128];

#[derive(Clone, Copy)]
enum Stage {
    Forward,
    BackwardQueries,
    BackwardKeys,
}

impl Stage {
    fn kernel(self, head_dim: usize) -> &'static str {
        match (self, head_dim) {
            (Self::Forward, 64) => "attention_64",
            (Self::Forward, _) => "attention_128",
            (Self::BackwardQueries, 64) => "attention_dq_64",
            (Self::BackwardQueries, _) => "attention_dq_128",
            (Self::BackwardKeys, 64) => "attention_dkv_64",
            (Self::BackwardKeys, _) => "attention_dkv_128",
        }
    }
}

/// `fused_attention.cu` declares the same layout.
#[repr(C)]
struct Operands {
    q: u64,
    k: u64,
    v: u64,
    out: u64,
    d_out: u64,
    dq: u64,
    dk: u64,
    dv: u64,
    lse: u64,
    deltas: u64,
    positions: u64,
    tokens: u32,
    heads: u32,
    kv_heads: u32,
    window: u32,
    scale: f32,
}

impl Cuda {
    /// Tells whether the fused kernels can run `op`, given any `more` buffers that its backward touches. The first call
    /// for a head size runs the self-test, and so waits for the device.
    pub(super) fn can_fuse(&mut self, op: &Attention, more: &[Buf]) -> Result<bool> {
        let is_aligned_bf16 = |buf: &Buf| buf.dtype == DType::Bf16 && buf.offset.is_multiple_of(16);
        if ![op.heads.q, op.heads.k, op.heads.v, op.out].iter().chain(more).all(is_aligned_bf16) {
            return Ok(false);
        }
        let Some(index) = HEAD_DIMS.iter().position(|dim| *dim == op.head_dim) else { return Ok(false) };
        if self.fused_passed_self_test[index].is_none() {
            let passed = self.self_test(op.head_dim)?;
            if !passed {
                let dim = op.head_dim;
                self.notices.push(format!(
                    "fused attention for heads of {dim} failed its check on this card; the slower tiled one ran"
                ));
            }
            self.fused_passed_self_test[index] = Some(passed);
        }
        Ok(self.fused_passed_self_test[index] == Some(true))
    }

    fn launch_fused(&mut self, stage: Stage, op: &Attention, d_out: Buf, grads: Qkv, deltas: Buf) -> Result {
        let Qkv { q, k, v } = op.heads;
        let dim = op.head_dim;
        let tokens = q.rows;
        let heads = q.cols / dim;
        let kv_heads = k.cols / dim;
        let operands = Operands {
            q: self.gpu.address(q),
            k: self.gpu.address(k),
            v: self.gpu.address(v),
            out: self.gpu.address(op.out),
            d_out: self.gpu.address(d_out),
            dq: self.gpu.address(grads.q),
            dk: self.gpu.address(grads.k),
            dv: self.gpu.address(grads.v),
            lse: self.gpu.address(op.lse),
            deltas: self.gpu.address(deltas),
            positions: self.gpu.address(op.positions),
            tokens: checked_cast(tokens)?,
            heads: checked_cast(heads)?,
            kv_heads: checked_cast(kv_heads)?,
            window: checked_cast(op.effective_window())?,
            scale: op.scale(),
        };

        // These are the sizes of the kernels' `Tile`, and of a block's `Query` structs.
        let tile_bytes = BLOCK * (dim + 8) * 2;
        let queries_bytes = BLOCK * 12;
        let shared_bytes = match stage {
            Stage::Forward => 3 * tile_bytes,
            Stage::BackwardQueries => 4 * tile_bytes,
            Stage::BackwardKeys => 4 * tile_bytes + queries_bytes,
        };
        let grid_y = if matches!(stage, Stage::BackwardKeys) { kv_heads } else { heads };
        let launch = Launch { blocks: [tokens.div_ceil(BLOCK), grid_y], threads: THREADS, shared_bytes };
        self.gpu.launch(stage.kernel(dim), launch, arguments![operands])
    }

    pub(super) fn fused_attention(&mut self, op: &Attention) -> Result {
        // The forward ignores the last three arguments, so any buffers will do.
        self.launch_fused(Stage::Forward, op, op.out, op.heads, op.lse)
    }

    /// Writes `grads`. `deltas` must hold δ = rowsum(dO·O).
    pub(super) fn fused_attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, deltas: Buf) -> Result {
        self.launch_fused(Stage::BackwardQueries, op, d_out, grads, deltas)?;
        self.launch_fused(Stage::BackwardKeys, op, d_out, grads, deltas)
    }

    /// Tells whether fused and tiled attention agree, forward and backward, on grouped heads and packed rows under a
    /// window.
    fn self_test(&mut self, head_dim: usize) -> Result<bool> {
        // The tiled path leaves the upper half of the scratch alone for so few heads.
        let mut arena = Arena::at(self.scratch + SCRATCH / 2, SCRATCH / 2);
        let row_lens = [37, 113];
        let token_positions: Vec<u32> = row_lens.iter().flat_map(|len| 0..*len as u32).collect();
        let tokens = token_positions.len();
        let positions = arena.push([token_positions.len(), 1], DType::U32)?;
        self.write(positions, bytemuck::cast_slice(&token_positions))?;

        let mut noise = |heads: usize| {
            let buf = arena.push([tokens, heads * head_dim], DType::Bf16)?;
            let random =
                |at| half::bf16::from_f32(Dropout::seed(&[buf.offset as u64, at]) as f32 / 1_073_741_824.0 - 2.0);
            let values: Vec<_> = (0..buf.elements() as u64).map(random).collect();
            self.write(buf, bytemuck::cast_slice(&values)).map(|()| buf)
        };
        let mut new_heads = || Ok::<_, crate::Error>((Qkv { q: noise(2)?, k: noise(1)?, v: noise(1)? }, noise(2)?));
        let (heads, d_out) = new_heads()?;
        let outputs = [new_heads()?, new_heads()?];

        let mut results = Vec::new();
        for (fused, (grads, out)) in [false, true].into_iter().zip(outputs) {
            let lse = arena.push([tokens, 2], DType::F32)?;
            let deltas = arena.push([tokens, 2], DType::F32)?;
            let op = &Attention { heads, out, lse, positions, head_dim, window: Some(90), row_lens: &row_lens };
            if fused { self.fused_attention(op) } else { self.tiled_attention(op) }?;
            self.row_dots(deltas, out, d_out, head_dim)?;
            let backward = if fused { Self::fused_attention_backward } else { Self::tiled_attention_backward };
            backward(self, op, d_out, grads, deltas)?;
            let mut values = Vec::new();
            for buf in [out, lse, grads.q, grads.k, grads.v] {
                values.push(self.read(buf)?);
            }
            results.push(values);
        }
        let tiled = &results[0];
        let fused = &results[1];
        Ok(fused.iter().zip(tiled).all(|(fused, tiled)| first_difference(fused, tiled, 2e-2).is_none()))
    }
}
