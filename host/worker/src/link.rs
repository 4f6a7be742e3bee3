//! The worker's pipe to the broker.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use fthost_engine::Relay;
use fthost_hub::Reporter;
use fthost_protocol::{Event, FromWorker, Heartbeat, ToWorker, frame};
use fthost_types::{Bytes, Error, Reason, Result};
use serde_json::Value;

use crate::process;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// Measures the peak memory that this process has had on its device.
pub type PeakMemoryMeter = Arc<dyn Fn() -> Bytes + Send + Sync>;

/// The sending half of the pipe, which any thread may use.
#[derive(Clone)]
pub struct Outbox(Arc<dyn Fn(&FromWorker) + Send + Sync>);

impl Outbox {
    pub fn send(&self, message: &FromWorker) {
        self.0(message);
    }

    pub fn event(&self, event: Event) {
        self.send(&FromWorker::Event(event));
    }

    pub fn notice(&self, text: String) {
        self.event(Event::Notice(text));
    }

    pub fn notices(&self, texts: impl IntoIterator<Item = String>) {
        for text in texts {
            self.notice(text);
        }
    }

    pub fn send_heartbeat(&self, meter: &PeakMemoryMeter) {
        let heartbeat = Heartbeat { allocated: process::allocated(), peak: meter(), warned: process::was_warned() };
        self.send(&FromWorker::Heartbeat(heartbeat));
    }

    /// Starts a thread that sends a heartbeat every second, until the process ends.
    pub fn start_heartbeat(&self, meter: PeakMemoryMeter) -> Result<()> {
        let outbox = self.clone();
        let beat = move || {
            loop {
                outbox.send_heartbeat(&meter);
                std::thread::sleep(HEARTBEAT_INTERVAL);
            }
        };
        std::thread::Builder::new().spawn(beat).map(drop).map_err(|cause| Error::io("a thread", &cause))
    }

    /// Reports `error` and ends the process, whatever its other threads are doing.
    pub fn abort(&self, error: Error) -> ! {
        self.send(&FromWorker::Failed(error));
        process::exit_at_once(1);
    }
}

impl Reporter for Outbox {
    fn event(&self, event: Event) {
        Outbox::event(self, event);
    }
}

/// What the thread that reads the pipe shares with the main thread.
#[derive(Default)]
struct Shared {
    stop_requested: AtomicBool,
    /// The main thread holds this while it writes results.
    saving: Mutex<()>,
}

/// Both halves of the pipe. The process exits when its input closes.
pub struct Link {
    pub outbox: Outbox,
    inbox: mpsc::Receiver<ToWorker>,
    shared: Arc<Shared>,
}

impl Link {
    /// Takes over the process's standard input and output.
    pub fn open() -> io::Result<Self> {
        // Libraries print to descriptor 1, so frames move to another descriptor, and 1 becomes standard error.
        let pipe = Mutex::new(File::from(rustix::io::fcntl_dupfd_cloexec(io::stdout(), 3)?));
        rustix::stdio::dup2_stdout(io::stderr())?;
        let outbox = Outbox(Arc::new(move |message| {
            let mut pipe = pipe.lock().unwrap_or_else(PoisonError::into_inner);
            // A failure means that the broker is gone. Then the input closes too, and that ends the process.
            let _ = frame::encode(message).and_then(|frame| pipe.write_all(&frame));
        }));

        let (sender, inbox) = mpsc::channel();
        let shared = Arc::new(Shared::default());
        let link = Self { outbox, inbox, shared: Arc::clone(&shared) };
        std::thread::Builder::new().spawn(move || {
            while let Ok(message) = frame::read(&mut io::stdin().lock()) {
                match message {
                    ToWorker::Stop => shared.stop_requested.store(true, Ordering::Relaxed),
                    other => _ = sender.send(other),
                }
            }
            // Waiting for a save to finish means that no staging folder is left behind.
            let _saving = shared.saving.lock();
            process::exit_at_once(0);
        })?;
        Ok(link)
    }

    /// A link whose broker is a test in this process.
    #[cfg(test)]
    pub fn in_process(inbox: mpsc::Receiver<ToWorker>, sent: mpsc::Sender<FromWorker>) -> Self {
        let outbox = Outbox(Arc::new(move |message| _ = sent.send(message.clone())));
        Self { outbox, inbox, shared: Arc::default() }
    }

    pub fn receive(&self) -> Result<ToWorker> {
        self.inbox.recv().map_err(|_| Error::failed(Reason::Internal, "the broker closed the pipe"))
    }

    /// Whether the broker has asked the run to save and end after the current step.
    pub fn stop_requested(&self) -> bool {
        self.shared.stop_requested.load(Ordering::Relaxed)
    }

    /// Runs `save` to its end, even if the broker dies meanwhile.
    pub fn uninterrupted<T>(&self, save: impl FnOnce() -> T) -> T {
        let _saving = self.shared.saving.lock();
        save()
    }
}

/// The broker relays the collectives between the workers of a data parallel run.
impl Relay for Link {
    fn all_gather(&self, value: Value) -> Result<Vec<Value>> {
        self.outbox.send(&FromWorker::AllGather(value));
        let ToWorker::AllGathered(values) = self.receive()? else { return Err(unexpected_message()) };
        Ok(values)
    }

    fn start_all_reduce(&self, values: Vec<u8>) {
        self.outbox.send(&FromWorker::AllReduce(values));
    }

    fn finish_all_reduce(&self) -> Result<Vec<u8>> {
        let ToWorker::AllReduce(sums) = self.receive()? else { return Err(unexpected_message()) };
        Ok(sums)
    }

    fn abort_handle(&self) -> Box<dyn FnOnce(Error) + Send> {
        let outbox = self.outbox.clone();
        Box::new(move |error| outbox.abort(error))
    }
}

pub fn unexpected_message() -> Error {
    Error::failed(Reason::Internal, "the broker spoke out of turn")
}
