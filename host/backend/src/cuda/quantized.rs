//! Launches the kernels that read quantized weights.

use super::Cuda;
use super::gpu::{Launch, Tensor, arguments, checked_cast};
use crate::{Buf, DType, Error, Operand, Quantization, Result, Rounding};

/// The threads in a block of `dequantize`.
const DEQUANTIZE_THREADS: usize = 256;
/// The runs of eight values that one of those threads takes. `dequantize.cu` has the same constant.
const RUNS_PER_THREAD: usize = 4;
/// The bytes of shared memory that hold the 16 levels of a 4-bit code.
const LEVELS_BYTES: usize = 16 * size_of::<f32>();

// `quantized_matmul.cu` has the same four constants.
const PRODUCT_WARPS: usize = 8;
/// The rows of the weight that a block takes.
const BLOCK_ROWS: usize = 32;
/// The neighbouring columns of the weight that a lane loads at once. They must share a scale.
const LANE_COLS: usize = 32;
/// The floats of shared memory that a warp has for each token.
const SUMS_STRIDE: usize = BLOCK_ROWS + 4;

/// The kernels of the direct product, each with the most tokens that it takes.
const PRODUCT_KERNELS: [(&str, usize); 3] =
    [("quantized_matmul_16", 16), ("quantized_matmul_32", 32), ("quantized_matmul_64", 64)];

/// `quantized.cuh` declares the same layout.
#[repr(C)]
pub(super) struct QuantizedMatrix {
    stored: u64,
    rows: u32,
    cols: u32,
    stride: u32,
    skipped: u32,
    group_bytes: u32,
    code_bytes: u32,
    block_log2: u32,
    rounding: u32,
    kind: u32,
}

/// `quantized_matmul.cu` declares the same layout.
#[repr(C)]
struct QuantizedMatmulArgs {
    out: Tensor,
    x: Tensor,
    weight: QuantizedMatrix,
    tokens: u32,
    add: u32,
    scale: f32,
}

/// Tells whether a kernel may load the columns of the quantized `weight` in runs of `run`, which is 8, 16 or 32. Each
/// run from a multiple of `run` must share a scale, and its codes must start on a boundary of their own size.
pub(super) fn has_aligned_runs(weight: Buf, run: usize) -> bool {
    let DType::Quantized(kind) = weight.dtype else { return false };
    // A row that is a group is padded, so it starts on a boundary whatever its length.
    let rows_are_aligned = kind.has_row_groups() || weight.stride.is_multiple_of(run);
    let shares_scale = kind == Quantization::Int8 || kind.block_values(weight.stride).is_multiple_of(run);
    rows_are_aligned && shares_scale && weight.skipped.is_multiple_of(run)
}

/// Tells whether a term is x·Wᵀ, with a bf16 x and a quantized W, in a layout that allows the kernel's wide loads.
fn suits_direct_product((x, weight): (Operand, Operand)) -> bool {
    let DType::Quantized(kind) = weight.buf.dtype else { return false };
    // The kernel rounds each weight straight to bf16, which can differ from rounding it to f16 first.
    let weight_suits = weight.transposed
        && kind.rounding() != Rounding::F16
        && has_aligned_runs(weight.buf, LANE_COLS)
        && weight.buf.cols.is_multiple_of(LANE_COLS);
    let x_suits = !x.transposed
        && x.buf.dtype == DType::Bf16
        && x.buf.offset.is_multiple_of(16)
        && x.buf.stride.is_multiple_of(8);
    weight_suits && x_suits
}

impl Cuda {
    /// Computes `out = scale · a·b` straight from the codes of a quantized `b`, and returns true. With `add`, it adds
    /// what `out` held before the one rounding. `out` and `a` may be strided, and the scratch is not used.
    ///
    /// It returns false, and does nothing, unless `a` has at most 64 rows and the term suits the kernel.
    pub(super) fn try_quantized_matmul(
        &mut self,
        out: Buf,
        scale: f32,
        term: (Operand, Operand),
        add: bool,
    ) -> Result<bool> {
        let kernel = PRODUCT_KERNELS.into_iter().find(|(_, max_tokens)| out.rows <= *max_tokens);
        let Some((name, max_tokens)) = kernel.filter(|_| suits_direct_product(term)) else {
            return Ok(false);
        };
        let (x, weight) = term;
        let args = QuantizedMatmulArgs {
            out: self.gpu.tensor(out),
            x: self.gpu.tensor(x.buf),
            weight: self.quantized_matrix(weight.buf)?,
            tokens: checked_cast(out.rows)?,
            add: add.into(),
            scale,
        };
        let launch = Launch {
            blocks: [out.cols.div_ceil(BLOCK_ROWS), 1],
            threads: 32 * PRODUCT_WARPS,
            shared_bytes: LEVELS_BYTES + PRODUCT_WARPS * max_tokens * SUMS_STRIDE * size_of::<f32>(),
        };
        self.gpu.launch(name, launch, arguments![args])?;
        Ok(true)
    }

    /// Dequantizes `part`, which may be any range of a quantized matrix's rows and columns. `out` is contiguous.
    pub(super) fn dequantize(&mut self, out: Buf, part: Buf) -> Result {
        let from = self.quantized_matrix(part)?;
        let runs_per_block = DEQUANTIZE_THREADS * RUNS_PER_THREAD;
        let blocks = (part.rows * part.cols.div_ceil(8)).div_ceil(runs_per_block);
        // The kernel numbers its runs in 32 bits.
        checked_cast::<u32>(blocks * runs_per_block)?;
        let launch = Launch { blocks: [blocks, 1], threads: DEQUANTIZE_THREADS, shared_bytes: LEVELS_BYTES };
        let has_words = u32::from(has_aligned_runs(part, 8));
        self.gpu.launch("dequantize", launch, arguments![self.gpu.tensor(out), from, has_words])
    }

    pub(super) fn quantized_matrix(&self, buf: Buf) -> Result<QuantizedMatrix> {
        let DType::Quantized(kind) = buf.dtype else {
            return Err(Error::Shape("dequantize"));
        };
        Ok(QuantizedMatrix {
            stored: self.gpu.address(buf),
            rows: checked_cast(buf.rows)?,
            cols: checked_cast(buf.cols)?,
            stride: checked_cast(buf.stride)?,
            skipped: checked_cast(buf.skipped)?,
            group_bytes: checked_cast(kind.group_bytes(buf.stride))?,
            code_bytes: checked_cast(kind.code_bytes(buf.stride))?,
            block_log2: kind.block_values(buf.stride).trailing_zeros(),
            rounding: kind.rounding() as u32,
            kind: kind.layout() as u32,
        })
    }
}
