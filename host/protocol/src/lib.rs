//! The messages between the broker and a worker, and the frames that carry them over a pipe.
//!
//! This crate knows nothing of tensors, Wasm or processes, and opens no file.

mod call;
pub mod frame;
mod message;
mod report;

pub use call::*;
pub use message::*;
pub use report::*;
