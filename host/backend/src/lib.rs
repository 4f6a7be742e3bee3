//! One arena of device memory, and the coarse tensor operations that models are written in.
//!
//! [`Backend`] lists the operations. [`Cpu`] and [`Cuda`] are the tuned implementations, [`Candle`] is the
//! specification that they are tested against, and [`DryRun`] only counts memory and work. This crate knows nothing of
//! models, configs or budgets.

mod activation;
mod adamw;
mod arena;
mod attention;
mod buf;
mod candle;
mod checked;
mod collective;
pub mod conformance;
mod conv;
mod cpu;
mod cuda;
mod decoding;
mod delta;
mod device;
mod dora;
mod dropout;
mod dry_run;
mod experts;
mod loss;
mod offload;
mod ops;
mod quantized;
mod rope;
mod scan;

use std::io;
use std::ops::Range;

pub use activation::{Activation, CLAMPED_SWIGLU_LIMIT};
pub use adamw::AdamW;
pub use arena::Layout;
pub use attention::{Attention, MAX_HEAD_DIM, Qkv, usual_attention_scale};
pub use buf::{Buf, DType, Operand, Region};
pub use candle::Candle;
pub use checked::Checked;
pub use collective::NcclUniqueId;
pub use conv::Conv;
pub use cpu::{Cpu, Kernels};
pub use cuda::{Architecture, Communicator, Compiled, Compiler, Cuda, Library, PendingCommunicator};
pub use decoding::{CachedAttention, MAX_SAMPLING_VOCAB, NewestKv, SampleTokens};
pub use delta::{DeltaOps, DeltaRule, DeltaScan, DeltaShape, MAX_DELTA_DIM};
pub use device::Device;
pub use dora::{DoraCorrection, DoraOps, RowNorms, Unbiased};
pub use dropout::{Dropout, UniformNoise};
pub use dry_run::{Costs, DryRun};
pub use experts::{ExpertOps, ExpertOrder, GroupedMatmul, GroupedWeightGrad, MAX_EXPERTS, MAX_TOP_K, Routing};
pub use loss::*;
pub use offload::{Direction, OffloadSlot};
pub use ops::{Backend, Fill, MAX_NORM_WIDTH, Sink};
pub use quantized::{
    DYNAMIC_8BIT_LEVELS, MXFP4_BLOCK, NF4_BLOCK, NF4_BLOCKS_PER_GROUP, Quantization, Rounding, e4m3_level,
};
pub use rope::{HeadNorm, QkNormRope, QkNorms, QueryScale, RopeAngles, RopeStyle, Rotation};
pub use scan::{MAX_SCAN_DIM, Scan, ScanShape};

pub type Result<T = ()> = std::result::Result<T, Error>;

/// Why an operation, an allocation or the opening of a device failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The arena could not be allocated.
    #[error("the system refused {bytes} bytes for the arena: {cause}")]
    Commit { bytes: usize, cause: io::Error },
    /// The pinned host memory for a GPU's offload store could not be allocated.
    #[error(
        "the system refused to pin {0} bytes of the host's memory for offloading, even in pieces; WSL2 limits pinned \
         memory, so there use quantization_bit or a lower cutoff_len in place of offload"
    )]
    Pin(usize),
    /// The file behind the CPU's offload store could not be created, written or read.
    #[error("the file for offloading failed: {0}")]
    OffloadFile(io::Error),
    #[error("the arena is full: the work went past its plan")]
    ArenaFull,
    /// [`Checked`] refused the named operation for its buffers' shapes, types or overlaps.
    #[error("{0}: the buffers' shapes or types do not agree")]
    Shape(&'static str),
    /// The named operation would have changed the base model's weights.
    #[error("{0}: the frozen weights are read-only")]
    FrozenWrite(&'static str),
    /// A library, a GPU or a kernel's source file is missing or unsuitable.
    #[error("{0}")]
    Unavailable(String),
    #[error("CUDA failed: {0}")]
    Cuda(String),
    /// The [`Fill`] of an upload or the [`Sink`] of a download failed.
    #[error(transparent)]
    Transfer(#[from] io::Error),
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

/// Cuts `range` into consecutive pieces of at most `len`.
#[inline(always)]
pub fn chunk_ranges(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(len).map(move |start| start..end.min(start + len))
}
