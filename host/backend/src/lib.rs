//! One arena of memory, and the coarse operations that models are written in.
//!
//! [`DryRun`] only counts, [`Cpu`] and [`Cuda`] are the tuned paths, and [`Candle`] is the specification
//! that they are held to. This crate knows nothing of models, configs or budgets.

mod adamw;
mod arena;
mod attention;
mod buf;
mod candle;
mod checked;
pub mod conformance;
mod cpu;
mod cuda;
mod decoding;
mod device;
mod dropout;
mod dry_run;
mod offload;
mod ops;
mod quantized;
mod scan;

use std::io;
use std::ops::Range;

pub use adamw::AdamW;
pub use arena::Layout;
pub use attention::{Attention, MAX_HEAD_DIM, Qkv, RopeStyle};
pub use buf::{Buf, DType, Operand, Region};
pub use candle::Candle;
pub use checked::Checked;
pub use cpu::{Cpu, Kernels};
pub use cuda::{Compiler, Cuda, Library, NcclUniqueId};
pub use decoding::{CachedAttention, MAX_SAMPLING_VOCAB, SampleTokens};
pub use device::Device;
pub use dropout::Dropout;
pub use dry_run::{Costs, DryRun};
pub use offload::{Direction, OffloadSlot};
pub use ops::{Backend, Fill, MAX_NORM_WIDTH, Sink};
pub use quantized::Quantization;
pub use scan::{Conv, MAX_SCAN_DIM, Scan, ScanShape};

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the system refused {bytes} bytes for the arena: {cause}")]
    Commit { bytes: usize, cause: io::Error },
    #[error("the system refused to pin {0} bytes of the host's memory for offloading")]
    Pin(usize),
    #[error("the file for offloading failed: {0}")]
    Spill(io::Error),
    #[error("the arena is full: the work went past its plan")]
    ArenaFull,
    #[error("{0}: the buffers' shapes or types do not agree")]
    Shape(&'static str),
    /// The named operation would have changed the base model's weights.
    #[error("{0}: the frozen weights are read-only")]
    FrozenWrite(&'static str),
    /// A library, a card or a source file is missing or unsuitable.
    #[error("{0}")]
    Unavailable(String),
    #[error("CUDA failed: {0}")]
    Cuda(String),
    /// The source or sink of a transfer failed.
    #[error(transparent)]
    Transfer(#[from] io::Error),
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

/// `range` in pieces of at most `len`.
#[inline(always)]
pub fn chunk_ranges(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(len).map(move |start| start..end.min(start + len))
}
