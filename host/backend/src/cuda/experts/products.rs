//! Launches the grouped products, which `expert_product.cuh` describes.

use crate::cuda::Cuda;
use crate::cuda::gpu::{Launch, Tensor, arguments, checked_cast};
use crate::cuda::quantized::{QuantizedMatrix, has_aligned_runs};
use crate::experts::expert_count;
use crate::{Buf, DType, GroupedMatmul, GroupedWeightGrad, Result};

/// The threads in a block. `expert_product.cuh` has the same constant.
const THREADS: usize = 256;
/// The neighbouring codes that a thread loads at once. `expert_tile.cuh` has the same constant.
const CODE_RUN: usize = 32;

/// A block's tile of the output, and its shared memory. The kernel's source has the same numbers.
#[derive(Clone, Copy)]
struct Tile {
    height: usize,
    width: usize,
    shared_bytes: usize,
}

/// The two kernels of `grouped_matmul` for one size of tile.
#[derive(Clone, Copy)]
pub struct MatmulKernels {
    transposed: &'static str,
    not_transposed: &'static str,
    tile: Tile,
}

/// A kernel of `grouped_weight_grad`.
#[derive(Clone, Copy)]
pub struct GradientKernel {
    name: &'static str,
    tile: Tile,
}

const PLAIN_TILE: Tile = Tile { height: 32, width: 64, shared_bytes: 12_288 };

pub const PLAIN: MatmulKernels =
    MatmulKernels { transposed: "grouped_matmul_plain_t", not_transposed: "grouped_matmul_plain_n", tile: PLAIN_TILE };
pub const LARGE_TILES: MatmulKernels = MatmulKernels {
    transposed: "grouped_matmul_mma_large_t",
    not_transposed: "grouped_matmul_mma_large_n",
    tile: Tile { height: 128, width: 128, shared_bytes: 69_632 },
};
pub const DEEP_TILES: MatmulKernels = MatmulKernels {
    transposed: "grouped_matmul_mma_deep_t",
    not_transposed: "grouped_matmul_mma_deep_n",
    tile: Tile { height: 16, width: 32, shared_bytes: 49_280 },
};

pub const PLAIN_GRADIENT: GradientKernel = GradientKernel { name: "grouped_weight_grad_plain", tile: PLAIN_TILE };
pub const TENSOR_CORE_GRADIENT: GradientKernel =
    GradientKernel { name: "grouped_weight_grad_mma", tile: Tile { height: 64, width: 64, shared_bytes: 32_896 } };

/// Chooses the small, deep tiles if the output is narrow, or if most experts' rows should fit in one of them.
pub fn tensor_core_kernels(op: &GroupedMatmul, out: Buf) -> MatmulKernels {
    let has_few_rows = out.rows <= expert_count(op.offsets) * DEEP_TILES.tile.height / 2;
    if has_few_rows || out.cols <= DEEP_TILES.tile.width { DEEP_TILES } else { LARGE_TILES }
}

/// `expert_product.cuh` declares the same layout.
#[repr(C)]
struct Source {
    dense: Tensor,
    quantized: QuantizedMatrix,
    is_quantized: u32,
    has_whole_runs: u32,
}

/// `expert_product.cuh` declares the same layout.
#[repr(C)]
struct GroupedMatmulArgs {
    out: Tensor,
    bias: Tensor,
    x: Source,
    weights: Source,
    offsets: u64,
    experts: u32,
    inner: u32,
    cols: u32,
    has_slot_per_row: u32,
    accumulate: u32,
    scale: f32,
}

/// `expert_product.cuh` declares the same layout.
#[repr(C)]
struct GroupedWeightGradArgs {
    grad: Tensor,
    dy: Source,
    x: Source,
    offsets: u64,
    outputs: u32,
    inputs: u32,
    accumulate: u32,
    scale: f32,
}

/// Tells whether the tensor cores' kernels can fetch `buf` in aligned loads of 16 bytes.
fn has_whole_runs(buf: Buf) -> bool {
    match buf.dtype {
        DType::Bf16 => buf.offset.is_multiple_of(16) && buf.stride.is_multiple_of(8) && buf.cols.is_multiple_of(8),
        DType::Quantized(_) => has_aligned_runs(buf, CODE_RUN) && buf.cols.is_multiple_of(CODE_RUN),
        DType::F32 | DType::F16 | DType::U32 => false,
    }
}

impl Cuda {
    fn source(&self, buf: Buf) -> Result<Source> {
        // The kernels number rows in 32 bits.
        checked_cast::<i32>(buf.rows)?;
        let is_quantized = buf.dtype.is_quantized();
        Ok(Source {
            dense: self.gpu.tensor(buf),
            // SAFETY: a `QuantizedMatrix` holds only integers, so zeros are a value of it. No kernel reads them.
            quantized: if is_quantized { self.quantized_matrix(buf)? } else { unsafe { std::mem::zeroed() } },
            is_quantized: is_quantized.into(),
            has_whole_runs: has_whole_runs(buf).into(),
        })
    }

    pub(super) fn launch_grouped_matmul(&mut self, kernels: MatmulKernels, op: &GroupedMatmul, out: Buf) -> Result {
        let Tile { height, width, shared_bytes } = kernels.tile;
        let experts = expert_count(op.offsets);
        // `first_slot` in `expert_product.cuh` explains the two ways to count slots.
        let slots = out.rows.min(out.rows / height + experts);
        let args = GroupedMatmulArgs {
            out: self.gpu.tensor(out),
            bias: self.tensor_or_null(op.bias),
            x: self.source(op.x)?,
            weights: self.source(op.weights.buf)?,
            offsets: self.gpu.address(op.offsets),
            experts: checked_cast(experts)?,
            inner: checked_cast(op.x.cols)?,
            cols: checked_cast(out.cols)?,
            has_slot_per_row: (slots == out.rows).into(),
            accumulate: op.accumulate.into(),
            scale: op.scale,
        };
        let name = if op.weights.transposed { kernels.transposed } else { kernels.not_transposed };
        let launch = Launch { blocks: [slots * out.cols.div_ceil(width), 1], threads: THREADS, shared_bytes };
        self.gpu.launch(name, launch, arguments![args])
    }

    pub(super) fn launch_grouped_weight_grad(
        &mut self,
        kernel: GradientKernel,
        op: &GroupedWeightGrad,
        grad: Buf,
    ) -> Result {
        let Tile { height, width, shared_bytes } = kernel.tile;
        checked_cast::<i32>(grad.rows)?;
        let args = GroupedWeightGradArgs {
            grad: self.gpu.tensor(grad),
            dy: self.source(op.dy)?,
            x: self.source(op.x)?,
            offsets: self.gpu.address(op.offsets),
            outputs: checked_cast(op.dy.cols)?,
            inputs: checked_cast(op.x.cols)?,
            accumulate: op.accumulate.into(),
            scale: op.scale,
        };
        let blocks = [op.dy.cols.div_ceil(height) * op.x.cols.div_ceil(width), expert_count(op.offsets)];
        self.gpu.launch(kernel.name, Launch { blocks, threads: THREADS, shared_bytes }, arguments![args])
    }
}
