use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use fthost_protocol::{Event, FromWorker, Heartbeat, ToWorker, frame};
use fthost_types::{Bytes, Error, Reason, Result};

use crate::process;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// Measures the most that this process has had of its device.
pub type Gauge = Arc<dyn Fn() -> Bytes + Send + Sync>;

/// The sending half of the pipe.
#[derive(Clone)]
pub struct Outbox(Arc<Mutex<File>>);

impl Outbox {
    pub fn send(&self, message: &FromWorker) {
        let mut pipe = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // If the other end is gone, so is our input, and that ends the process.
        let _ = frame::encode(message).and_then(|frame| pipe.write_all(&frame));
    }

    pub fn event(&self, event: Event) {
        self.send(&FromWorker::Event(event));
    }

    pub fn heartbeat(&self, gauge: &Gauge) {
        let heartbeat = Heartbeat { allocated: process::allocated(), peak: gauge(), warned: process::was_warned() };
        self.send(&FromWorker::Heartbeat(heartbeat));
    }

    pub fn start_heartbeat(&self, gauge: Gauge) -> Result<()> {
        let outbox = self.clone();
        let beat = move || {
            loop {
                outbox.heartbeat(&gauge);
                std::thread::sleep(HEARTBEAT_INTERVAL);
            }
        };
        std::thread::Builder::new().spawn(beat).map(drop).map_err(|cause| Error::io("a thread", &cause))
    }

    /// Ends the process, whatever its other threads are doing.
    pub fn abort(&self, error: Error) -> ! {
        self.send(&FromWorker::Failed(error));
        std::process::exit(1);
    }

    pub fn notice(&self, text: String) {
        self.event(Event::Notice(text));
    }

    pub fn notices(&self, texts: impl IntoIterator<Item = String>) {
        texts.into_iter().for_each(|text| self.notice(text));
    }
}

#[derive(Default)]
struct Flags {
    stop: AtomicBool,
    /// Held while results are written.
    saving: Mutex<()>,
}

/// This process's pipe to its parent. The process exits when its input closes.
pub struct Link {
    pub outbox: Outbox,
    inbox: mpsc::Receiver<ToWorker>,
    flags: Arc<Flags>,
}

impl Link {
    pub fn open() -> io::Result<Self> {
        // Frames move off descriptor 1, where libraries print.
        let frames = File::from(rustix::io::fcntl_dupfd_cloexec(io::stdout(), 3)?);
        rustix::stdio::dup2_stdout(io::stderr())?;

        let (sender, inbox) = mpsc::channel();
        let flags = Arc::new(Flags::default());
        let shared = Arc::clone(&flags);
        std::thread::Builder::new().spawn(move || {
            while let Ok(message) = frame::read(&mut io::stdin().lock()) {
                match message {
                    ToWorker::Stop => shared.stop.store(true, Ordering::Relaxed),
                    other => _ = sender.send(other),
                }
            }
            let _no_staging_is_left = shared.saving.lock();
            std::process::exit(0);
        })?;
        Ok(Self { outbox: Outbox(Arc::new(Mutex::new(frames))), inbox, flags })
    }

    pub fn receive(&self) -> Result<ToWorker> {
        self.inbox.recv().map_err(|_| Error::failed(Reason::Internal, "the broker closed the pipe"))
    }

    pub fn stop_requested(&self) -> bool {
        self.flags.stop.load(Ordering::Relaxed)
    }

    /// Runs `save` to its end even if the parent dies meanwhile.
    pub fn uninterrupted<T>(&self, save: impl FnOnce() -> T) -> T {
        let _saving = self.flags.saving.lock();
        save()
    }
}

pub fn out_of_turn() -> Error {
    Error::failed(Reason::Internal, "the broker spoke out of turn")
}

impl fthost_hub::Reporter for Outbox {
    fn event(&self, event: Event) {
        Outbox::event(self, event);
    }
}
