//! The two ways to all-reduce a flat buffer of f32: through the relay, or through NCCL. Each gives all ranks the same bits.

use std::io::Write;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use fthost_backend::{Buf, Device, chunk_ranges};
use fthost_model::device_error;
use fthost_types::{Error, Reason, Result};

use super::relay::Relay;

/// The number of values in one message to the relay.
const CHUNK_VALUES: usize = 1 << 16;
/// This many messages are under way at once, so that a distant relay's latency costs little.
const CHUNKS_IN_FLIGHT: usize = 8;

/// How long an NCCL call may take. It is short, because all ranks are known to have reached the call.
pub const NCCL_DEADLINE: Duration = Duration::from_secs(120);

pub fn through_relay(relay: &dyn Relay, device: &mut Device, flat: Buf) -> Result<()> {
    let chunks: Vec<_> = chunk_ranges(0..flat.rows(), CHUNK_VALUES).map(|range| flat.slice(range)).collect();
    for in_flight in chunks.chunks(CHUNKS_IN_FLIGHT) {
        for chunk in in_flight {
            let mut values = Vec::new();
            device.download(*chunk, &mut |bytes| values.write_all(bytes)).map_err(device_error)?;
            relay.start_all_reduce(values);
        }
        for chunk in in_flight {
            device.write(*chunk, &relay.finish_all_reduce()?).map_err(device_error)?;
        }
    }
    Ok(())
}

pub fn through_nccl(relay: &dyn Relay, device: &mut Device, flat: Buf) -> Result<()> {
    let reduced = with_nccl_deadline(relay, NCCL_DEADLINE, || {
        device.all_reduce(flat)?;
        // NCCL only queues the work. Reading one value waits for it, inside the deadline.
        device.read(flat.slice(0..flat.rows().min(1)))
    });
    reduced.map(drop).map_err(device_error)
}

/// Runs `work`, and aborts the rank if that takes longer than `deadline`. NCCL itself would wait for ever.
pub fn with_nccl_deadline<T>(relay: &dyn Relay, deadline: Duration, work: impl FnOnce() -> T) -> T {
    let abort = relay.abort_handle();
    // The watchdog wakes up early when the sender is dropped.
    let (working, finished) = channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            if finished.recv_timeout(deadline) == Err(RecvTimeoutError::Timeout) {
                let remedy = "run with NCCL_P2P_DISABLE=1 to avoid direct transfers between GPUs, with FTHOST_NCCL=0 \
                              to do without NCCL, or with NCCL_DEBUG=INFO to see why";
                let message = format!("NCCL did not answer in {} s; {remedy}", deadline.as_secs());
                abort(Error::failed(Reason::Deadline, message));
            }
        });
        let _working = working;
        work()
    })
}
