//! What the broker and a worker say to each other, and the vocabulary that both sides share:
//! sizes, errors, grants and reports.
//!
//! This crate knows nothing of tensors, Wasm or processes, and opens no file.

mod bytes;
mod call;
mod error;
pub mod frame;
mod grant;
mod message;
mod report;

pub use bytes::Bytes;
pub use call::*;
pub use error::{Error, ErrorCode, Result, Shortfall};
pub use grant::{Access, Grant, Grants};
pub use message::*;
pub use report::*;
