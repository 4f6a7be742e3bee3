//! Launches the flash attention kernels that `fused_attention.cuh` describes, but only on a GPU where they have agreed
//! with tiled attention in a self-test.

use super::gpu::{Launch, MAX_GRID_Y, Tensor, arguments, checked_cast};
use super::self_test::SelfTest;
use super::{Cuda, SCRATCH};
use crate::arena::Arena;
use crate::conformance::first_difference;
use crate::{Attention, Backend, Buf, DType, Error, Qkv, Result};

/// A kernel and the size of its blocks. The kernel's source asserts the same numbers.
#[derive(Clone, Copy)]
struct Kernel {
    name: &'static str,
    threads: usize,
    /// The queries or keys that a block owns.
    tokens: usize,
    shared_bytes: usize,
}

/// The kernels for one head size.
struct HeadSizeKernels {
    head_dim: usize,
    forward: Kernel,
    dq: Kernel,
    dkv: Kernel,
}

const KERNELS: [HeadSizeKernels; 4] = [
    HeadSizeKernels {
        head_dim: 64,
        forward: Kernel { name: "attention_64", threads: 128, tokens: 128, shared_bytes: 32_768 },
        dq: Kernel { name: "attention_dq_64", threads: 128, tokens: 128, shared_bytes: 40_960 },
        dkv: Kernel { name: "attention_dkv_64", threads: 128, tokens: 64, shared_bytes: 50_176 },
    },
    HeadSizeKernels {
        head_dim: 96,
        forward: Kernel { name: "attention_96", threads: 128, tokens: 128, shared_bytes: 36_864 },
        dq: Kernel { name: "attention_dq_96", threads: 256, tokens: 128, shared_bytes: 73_728 },
        dkv: Kernel { name: "attention_dkv_96", threads: 128, tokens: 64, shared_bytes: 37_120 },
    },
    HeadSizeKernels {
        head_dim: 128,
        forward: Kernel { name: "attention_128", threads: 128, tokens: 128, shared_bytes: 49_152 },
        dq: Kernel { name: "attention_dq_128", threads: 256, tokens: 128, shared_bytes: 98_304 },
        dkv: Kernel { name: "attention_dkv_128", threads: 128, tokens: 64, shared_bytes: 49_664 },
    },
    HeadSizeKernels {
        head_dim: 256,
        forward: Kernel { name: "attention_256", threads: 256, tokens: 128, shared_bytes: 98_304 },
        dq: Kernel { name: "attention_dq_256", threads: 256, tokens: 128, shared_bytes: 98_304 },
        dkv: Kernel { name: "attention_dkv_256", threads: 256, tokens: 64, shared_bytes: 98_560 },
    },
];

/// Returns the index in [`KERNELS`] of the kernels for `head_dim`.
fn kernels_index(head_dim: usize) -> Option<usize> {
    KERNELS.iter().position(|kernels| kernels.head_dim == head_dim)
}

fn kernels_for(op: &Attention) -> Result<&'static HeadSizeKernels> {
    kernels_index(op.head_dim).map(|index| &KERNELS[index]).ok_or(Error::Shape("attention"))
}

/// Tells whether the kernels can copy the rows of `buf`, which they do 16 bytes at a time.
fn is_aligned_bf16(buf: &Buf) -> bool {
    let row_bytes = buf.stride * buf.dtype.size();
    buf.dtype == DType::Bf16 && buf.offset.is_multiple_of(16) && row_bytes.is_multiple_of(16)
}

/// `fused_attention.cuh` declares the same layout.
#[repr(C)]
struct Operands {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    d_out: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    lse: u64,
    deltas: u64,
    positions: u64,
    tokens: u32,
    heads: u32,
    window: u32,
    group: u32,
    scale: f32,
}

impl Cuda {
    /// Tells whether the fused kernels can run `op`, given any `more` buffers that its backward touches. The first call
    /// for a head size runs the self-test, and so waits for the device.
    pub(super) fn can_fuse(&mut self, op: &Attention, more: &[Buf]) -> Result<bool> {
        if ![op.heads.q, op.heads.k, op.heads.v, op.out].iter().chain(more).all(is_aligned_bf16) {
            return Ok(false);
        }
        let Some(index) = kernels_index(op.head_dim) else { return Ok(false) };
        // The grid's second dimension runs over the tokens. The blocks that own keys are the smallest, so they are the
        // most numerous.
        if op.out.rows.div_ceil(KERNELS[index].dkv.tokens) > MAX_GRID_Y {
            return Ok(false);
        }
        self.passes(SelfTest::FusedAttention { head_dim: op.head_dim })
    }

    fn operands(&self, op: &Attention, d_out: Buf, grads: Qkv, deltas: Buf) -> Result<Operands> {
        let Qkv { q, k, v } = op.heads;
        Ok(Operands {
            q: self.gpu.tensor(q),
            k: self.gpu.tensor(k),
            v: self.gpu.tensor(v),
            out: self.gpu.tensor(op.out),
            d_out: self.gpu.tensor(d_out),
            dq: self.gpu.tensor(grads.q),
            dk: self.gpu.tensor(grads.k),
            dv: self.gpu.tensor(grads.v),
            lse: self.gpu.address(op.lse),
            deltas: self.gpu.address(deltas),
            positions: self.gpu.address(op.positions),
            tokens: checked_cast(q.rows)?,
            heads: checked_cast(q.cols / op.head_dim)?,
            window: checked_cast(op.effective_window())?,
            group: checked_cast(q.cols / k.cols)?,
            scale: op.scale,
        })
    }

    /// Launches blocks that together own all heads and tokens of `owned`, which is the queries or the keys.
    fn launch_fused(&mut self, kernel: Kernel, owned: Buf, head_dim: usize, operands: &Operands) -> Result {
        let Kernel { name, threads, tokens, shared_bytes } = kernel;
        let blocks = [owned.cols / head_dim, owned.rows.div_ceil(tokens)];
        self.gpu.launch(name, Launch { blocks, threads, shared_bytes }, arguments![*operands])
    }

    pub(super) fn fused_attention(&mut self, op: &Attention) -> Result {
        // The forward ignores the last three arguments, so any buffers will do.
        let operands = self.operands(op, op.out, op.heads, op.lse)?;
        self.launch_fused(kernels_for(op)?.forward, op.heads.q, op.head_dim, &operands)
    }

    /// Writes `grads`. `deltas` must hold δ = rowsum(dO·O).
    pub(super) fn fused_attention_backward(&mut self, op: &Attention, d_out: Buf, grads: Qkv, deltas: Buf) -> Result {
        let kernels = kernels_for(op)?;
        let operands = self.operands(op, d_out, grads, deltas)?;
        self.launch_fused(kernels.dq, op.heads.q, op.head_dim, &operands)?;
        self.launch_fused(kernels.dkv, op.heads.k, op.head_dim, &operands)
    }

    /// Tells whether fused and tiled attention agree, forward and backward, on grouped and strided heads and on packed
    /// rows under a window.
    pub(super) fn fused_attention_agrees(&mut self, head_dim: usize) -> Result<bool> {
        // The tiled path leaves the upper half of the scratch alone for so few heads.
        let mut arena = Arena::at(self.scratch + SCRATCH / 2, SCRATCH / 2);
        // The second row and the window are long enough for every kernel to meet tiles that need no mask.
        let row_lens = [37, 230];
        let window = Some(160);
        let token_positions: Vec<u32> = row_lens.iter().flat_map(|len| 0..*len as u32).collect();
        let tokens = token_positions.len();
        let positions = self.push_column(&mut arena, &token_positions)?;

        let mut noise = |heads: usize| self.push_noise(&mut arena, [tokens, heads * head_dim], DType::Bf16);
        let [q, k, v] = noise(4)?.split_columns([2 * head_dim, head_dim, head_dim]);
        let heads = Qkv { q, k, v };
        let d_out = noise(2)?;
        let mut new_outputs = || Ok::<_, Error>((Qkv { q: noise(2)?, k: noise(1)?, v: noise(1)? }, noise(2)?));
        let outputs = [new_outputs()?, new_outputs()?];

        let mut results = Vec::new();
        for (fused, (grads, out)) in [false, true].into_iter().zip(outputs) {
            let lse = arena.push([tokens, 2], DType::F32)?;
            let deltas = arena.push([tokens, 2], DType::F32)?;
            let op = &Attention {
                heads,
                out,
                lse,
                positions,
                head_dim,
                scale: crate::usual_attention_scale(head_dim),
                sinks: None,
                window,
                row_lens: &row_lens,
            };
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
