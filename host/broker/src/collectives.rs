//! The broker's relay of the collectives of a data parallel run: all-reduce and all-gather.
//!
//! Each of the run's `world_size` ranks sends its contribution down its pipe and waits. When all have arrived, the
//! broker combines them here and sends the same result to every rank, and so it also sees which rank is late.
//! Workers that all-reduce their gradients through NCCL do not send those here.

use fthost_protocol::{FromWorker, ToWorker};
use fthost_types::Result;

use crate::errors::expect_messages;

/// Whether `message` is a rank's contribution to an all-reduce or an all-gather.
pub(crate) fn is_contribution(message: &FromWorker) -> bool {
    matches!(message, FromWorker::AllGather(_) | FromWorker::AllReduce(_))
}

/// Combines one contribution from each rank, in rank order, into the message that every rank gets back.
/// It fails if the ranks are not all in the same kind of collective.
pub(crate) fn combine(contributions: Vec<FromWorker>) -> Result<ToWorker> {
    if let Some(FromWorker::AllGather(_)) = contributions.first() {
        let values = expect_messages!(contributions, FromWorker::AllGather(value) => value)?;
        Ok(ToWorker::AllGathered(values))
    } else {
        let buffers = expect_messages!(contributions, FromWorker::AllReduce(bytes) => bytes)?;
        Ok(ToWorker::AllReduce(all_reduce_sum(buffers)))
    }
}

/// Sums buffers of little-endian f32, element by element. It adds in rank order, so every run gives the same bits.
fn all_reduce_sum(buffers: Vec<Vec<u8>>) -> Vec<u8> {
    let mut buffers = buffers.into_iter();
    let mut sums = buffers.next().unwrap_or_default();
    for buffer in buffers {
        for (sum, addend) in sums.as_chunks_mut().0.iter_mut().zip(buffer.as_chunks().0) {
            *sum = (f32::from_le_bytes(*sum) + f32::from_le_bytes(*addend)).to_le_bytes();
        }
    }
    sums
}
