//! The plain values that all of fthost's crates share: sizes, errors, grants, plans and tokenized rows.
//!
//! This crate knows nothing of tensors, Wasm, processes or messages, and opens no file.

mod bytes;
mod error;
mod grant;
mod losses;
mod memory;
mod packing;
mod plan;
mod predictions;
mod preference;
mod rank;
mod reason;
mod rows;
mod training;

pub use bytes::Bytes;
pub use error::{Error, ErrorCode, Result, Shortfall};
pub use grant::{Access, Grant, Grants};
pub use losses::{ClipRange, LossReport, Rollout, WeightedPair};
pub use memory::{AvailableMemory, DeviceKind, Offer, PROCESS_ALLOWANCE, reserved_address_space};
pub use packing::pack;
pub use plan::{Advice, Offload, Part, PlanReport, Strategy};
pub use predictions::{ScoredRow, SoftExample, SoftTargets, TokenScores};
pub use preference::{DpoConfig, PreferenceLoss};
pub use rank::RankInfo;
pub use reason::Reason;
pub use rows::{EncodedRow, RowCounts, RowDetails, Split, WeightedExample};
pub use training::{AdamWConfig, Completion, F32Bits, F64Bits, Policy, SamplingOptions};
