//! What the engine needs from whoever connects its ranks.

use fthost_types::{Error, Result};
use serde_json::Value;

/// Carries collectives between the ranks. In a worker, the relay is the broker at the other end of the pipe.
pub trait Relay {
    /// Waits until every rank has given its value, and returns all the values in rank order.
    fn all_gather(&self, value: Value) -> Result<Vec<Value>>;

    /// Sends this rank's little-endian f32 values for an all-reduce, without waiting for the result.
    fn start_all_reduce(&self, values: Vec<u8>);

    /// Waits for the result of the oldest all-reduce that was started. The sums are added up in rank order.
    fn finish_all_reduce(&self) -> Result<Vec<u8>>;

    /// Returns a function with which another thread can end this rank, while the rank's own thread hangs in NCCL.
    fn abort_handle(&self) -> Box<dyn FnOnce(Error) + Send>;
}
