//! Launches the kernels that read quantized weights.

use super::Cuda;
use super::gpu::{Launch, arguments, checked_cast};
use crate::{Buf, DType, Error, Result};

/// The threads in a block of `dequantize`.
const DEQUANTIZE_THREADS: usize = 256;
/// The runs of eight values that one of those threads takes. `dequantize.cu` has the same constant.
const RUNS_PER_THREAD: usize = 4;
/// The bytes of shared memory that hold the 16 levels of NF4.
const LEVELS_BYTES: usize = 16 * size_of::<f32>();

/// `quantized.cuh` declares the same layout.
#[repr(C)]
struct QuantizedMatrix {
    stored: u64,
    rows: u32,
    cols: u32,
    stride: u32,
    skipped: u32,
    group_bytes: u32,
    kind: u32,
}

impl Cuda {
    /// Dequantizes `part`, which may be any range of a quantized matrix's rows and columns. `out` is contiguous.
    pub(super) fn dequantize(&mut self, out: Buf, part: Buf) -> Result {
        let from = self.quantized_matrix(part)?;
        let runs_per_block = DEQUANTIZE_THREADS * RUNS_PER_THREAD;
        let blocks = (part.rows * part.cols.div_ceil(8)).div_ceil(runs_per_block);
        // The kernel numbers its runs in 32 bits.
        checked_cast::<u32>(blocks * runs_per_block)?;
        let launch = Launch { blocks: [blocks, 1], threads: DEQUANTIZE_THREADS, shared_bytes: LEVELS_BYTES };
        self.gpu.launch("dequantize", launch, arguments![self.gpu.tensor(out), from])
    }

    fn quantized_matrix(&self, buf: Buf) -> Result<QuantizedMatrix> {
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
            kind: kind as u32,
        })
    }
}
