//! The interface through which a terminal or a server's job follows what runs do.

use std::sync::Arc;

use fthost_protocol::Event;
use fthost_types::Bytes;

/// One sample of a worker's use of its device's memory.
#[derive(Clone, Copy)]
pub struct MemorySample {
    pub pid: u32,
    /// The size of the plan that the worker was granted.
    pub planned: Bytes,
    /// The most that the worker has used so far, as the system measured.
    pub peak: Bytes,
}

/// Receives what runs do, in order to show it. Runs are numbered from one.
pub trait Observer: Send + Sync {
    fn event(&self, run: u64, event: &Event);
    /// Receives a memory sample of each worker, several times a second once the workers have their memory.
    fn memory_sampled(&self, run: u64, workers: Vec<MemorySample>);
    /// Is called once the run's workers are reaped and its memory is back in the ledger.
    fn ended(&self, run: u64);
}

/// An [`Observer`] that is bound to the number of one run.
#[derive(Clone)]
pub(crate) struct RunObserver {
    observer: Arc<dyn Observer>,
    run: u64,
}

impl RunObserver {
    pub fn new(observer: Arc<dyn Observer>, run: u64) -> Self {
        Self { observer, run }
    }

    pub fn event(&self, event: &Event) {
        self.observer.event(self.run, event);
    }

    pub fn notice(&self, text: String) {
        self.event(&Event::Notice(text));
    }

    pub fn memory_sampled(&self, samples: Vec<MemorySample>) {
        self.observer.memory_sampled(self.run, samples);
    }

    pub fn ended(&self) {
        self.observer.ended(self.run);
    }
}
