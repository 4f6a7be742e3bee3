//! Launches `fused_attention.cu`, but only on a card where it has agreed with the tiled path.

use super::gpu::{Launch, arguments, checked_cast};
use super::{Cuda, SCRATCH};
use crate::arena::Arena;
use crate::{Attention, Backend, Buf, DType, Dropout, Qkv, Result};

/// As in `fused_attention.cu`.
const BLOCK: usize = 64;
const THREADS: usize = 128;

const HEAD_DIMS: [usize; 2] = [64, 128];
const KERNELS: [[&str; 3]; 2] = [
    ["attention_64", "attention_dq_64", "attention_dkv_64"],
    ["attention_128", "attention_dq_128", "attention_dkv_128"],
];

/// As in `fused_attention.cu`.
#[repr(C)]
struct Operands {
    /// q, k, v, out, d_out, dq, dk, dv, log_sums, deltas, positions
    addresses: [u64; 11],
    /// tokens, heads, key_heads, window
    sizes: [u32; 4],
    scale: f32,
}

impl Cuda {
    /// The first call for a head size runs the trial, and so waits for the device.
    pub(super) fn can_fuse(&mut self, op: &Attention, more: &[Buf]) -> Result<bool> {
        let suits = |buf: &Buf| buf.dtype == DType::Bf16 && buf.offset.is_multiple_of(16);
        let all_suit = [op.heads.q, op.heads.k, op.heads.v, op.out].iter().chain(more).all(suits);
        let Some(index) = HEAD_DIMS.iter().position(|dim| all_suit && *dim == op.head_dim) else { return Ok(false) };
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

    /// `stage` counts the forward, the queries' backward and the keys'.
    fn launch_fused(&mut self, stage: usize, op: &Attention, d_out: Buf, grads: Qkv, deltas: Buf) -> Result {
        let Qkv { q, k, v } = op.heads;
        let dim = op.head_dim;
        let tokens = q.rows;
        let heads = q.cols / dim;
        let kv_heads = k.cols / dim;
        let bufs = [q, k, v, op.out, d_out, grads.q, grads.k, grads.v, op.lse, deltas, op.positions];
        let sizes = [
            checked_cast(tokens)?,
            checked_cast(heads)?,
            checked_cast(kv_heads)?,
            checked_cast(op.effective_window())?,
        ];
        let operands = Operands { addresses: bufs.map(|buf| self.gpu.address(buf)), sizes, scale: op.scale() };

        let tile = BLOCK * (dim + 8) * 2;
        let queries = BLOCK * 12;
        let (down, shared_bytes) = [(heads, 3 * tile), (heads, 4 * tile), (kv_heads, 4 * tile + queries)][stage];
        let launch = Launch { blocks: [tokens.div_ceil(BLOCK), down], threads: THREADS, shared_bytes };
        self.gpu.launch(KERNELS[usize::from(dim == HEAD_DIMS[1])][stage], launch, arguments![operands])
    }

    pub(super) fn fused_attention(&mut self, op: &Attention) -> Result {
        // The forward reads none of the last three.
        self.launch_fused(0, op, op.out, op.heads, op.lse)
    }

    /// `deltas` holds δ.
    pub(super) fn fused_attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, deltas: Buf) -> Result {
        [1, 2].into_iter().try_for_each(|stage| self.launch_fused(stage, op, d_out, grads, deltas))
    }

    /// Whether both paths agree, forward and backward, on grouped heads and packed rows under a window.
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
            self.write(buf, bytemuck::cast_slice(&(0..buf.elements() as u64).map(random).collect::<Vec<_>>()))
                .map(|()| buf)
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
            results.push(
                [out, lse, grads.q, grads.k, grads.v]
                    .into_iter()
                    .map(|buf| self.read(buf))
                    .collect::<Result<Vec<_>>>()?,
            );
        }
        Ok(results[0]
            .iter()
            .zip(&results[1])
            .all(|(tiled, fused)| crate::conformance::first_difference(fused, tiled, 2e-2).is_none()))
    }
}
