//! The messages between the broker and a worker, and the frames that carry them over a pipe.
//!
//! Start at `message.rs`, which gives the order of the messages. `call.rs` has the calls of a guest's trainer,
//! `report.rs` has the results that users see, and [`frame`] has the wire format.
//!
//! This crate knows nothing of tensors, Wasm or processes, and opens no file.

mod call;
pub mod frame;
mod message;
mod report;

pub use call::*;
pub use message::*;
pub use report::*;
