//! Ways to sum a column of f32 over the devices of a run. Each gives every device the same bits.

use std::io::Write;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use fthost_backend::{Buf, Device, chunk_ranges};
use fthost_model::device_error;
use fthost_protocol::{FromWorker, ToWorker};
use fthost_types::{Error, Reason, Result};

use crate::link::{Link, out_of_turn};

/// The values in one frame.
const PIECE: usize = 1 << 16;
/// The frames that are on their way at once, so that a distant broker costs little.
const AHEAD: usize = 8;

/// For a call that every worker is known to have reached.
const NCCL_DEADLINE: Duration = Duration::from_secs(120);

pub trait Collective {
    fn sum(&self, link: &Link, device: &mut Device, column: Buf) -> Result<()>;
}

/// Through the broker.
pub struct Relayed;

impl Collective for Relayed {
    fn sum(&self, link: &Link, device: &mut Device, column: Buf) -> Result<()> {
        let all: Vec<_> = chunk_ranges(0..column.rows(), PIECE).map(|rows| column.slice(rows)).collect();
        for window in all.chunks(AHEAD) {
            for piece in window {
                let mut bytes = Vec::new();
                device.download(*piece, &mut |part| bytes.write_all(part)).map_err(device_error)?;
                link.outbox.send(&FromWorker::AllReduce(bytes));
            }
            for piece in window {
                let ToWorker::AllReduce(sums) = link.receive()? else { return Err(out_of_turn()) };
                device.write(*piece, &sums).map_err(device_error)?;
            }
        }
        Ok(())
    }
}

pub struct Nccl;

impl Nccl {
    /// Runs `work`, and ends the process if it takes too long, since NCCL itself waits for ever.
    pub fn watched<T>(link: &Link, work: impl FnOnce() -> T) -> T {
        let (working, done) = channel::<()>();
        let outbox = &link.outbox;
        std::thread::scope(|scope| {
            scope.spawn(move || {
                if done.recv_timeout(NCCL_DEADLINE) == Err(RecvTimeoutError::Timeout) {
                    let remedy = "run with NCCL_DEBUG=INFO to see why, or with FTHOST_NCCL=0 to do without";
                    let message = format!("NCCL did not answer in {} s; {remedy}", NCCL_DEADLINE.as_secs());
                    outbox.abort(Error::failed(Reason::Deadline, message));
                }
            });
            let _until_here = working;
            work()
        })
    }
}

impl Collective for Nccl {
    fn sum(&self, link: &Link, device: &mut Device, column: Buf) -> Result<()> {
        let wait = |device: &mut Device| device.read(column.slice(0..column.rows().min(1))).map(drop);
        Self::watched(link, || device.all_reduce(column).and_then(|()| wait(device))).map_err(device_error)
    }
}
