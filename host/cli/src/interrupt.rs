//! Signals, `--timeout` and a server's stop requests: everything that ends a command from outside.

use std::time::Duration;

use fthost_broker::Broker;
use fthost_types::{Error, ErrorCode, Reason, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::Instant;

/// Listens for every kind of [`Interrupt`].
pub struct Interrupts {
    ctrl_c: Signal,
    terminate: Signal,
    slurm_warning: Signal,
    /// Whether Slurm's warning has come. It can arrive by several routes, and a second must not cut the saving short.
    is_warned: bool,
    timeout: Option<Duration>,
    started: Instant,
    stop_requests: UnboundedReceiver<Interrupt>,
}

/// Why a command must end early.
pub enum Interrupt {
    CtrlC,
    Terminate,
    /// SIGUSR1, with which Slurm warns that the allocation's time is nearly up.
    SlurmWarning,
    Timeout(Duration),
    /// The server stops its job, or the job has passed one of the server's limits.
    StopRequest {
        /// Whether runs should save a checkpoint first.
        save: bool,
        error: Error,
    },
}

impl Interrupts {
    /// Installs the signal handlers, and starts the clock for `timeout`.
    pub fn new(timeout: Option<Duration>) -> Result<Self> {
        let listen = |kind| signal(kind).map_err(|cause| Error::io("listening for signals", &cause));
        let ctrl_c = listen(SignalKind::interrupt())?;
        let terminate = listen(SignalKind::terminate())?;
        let slurm_warning = listen(SignalKind::user_defined1())?;
        // Outside a job, nothing sends stop requests.
        let (_, stop_requests) = unbounded_channel();
        Ok(Self { ctrl_c, terminate, slurm_warning, is_warned: false, timeout, started: Instant::now(), stop_requests })
    }

    pub fn with_stop_requests(self, stop_requests: UnboundedReceiver<Interrupt>) -> Self {
        Self { stop_requests, ..self }
    }

    /// Waits for `work`, unless an interrupt comes first.
    pub async fn guard<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interrupt> {
        let timeout = self.timeout.unwrap_or(Duration::MAX);
        tokio::select! {
            done = work => Ok(done),
            Some(request) = self.stop_requests.recv() => Err(request),
            _ = self.ctrl_c.recv() => Err(Interrupt::CtrlC),
            _ = self.terminate.recv() => Err(Interrupt::Terminate),
            _ = self.slurm_warning.recv(), if !self.is_warned => {
                self.is_warned = true;
                Err(Interrupt::SlurmWarning)
            }
            () = tokio::time::sleep(timeout.saturating_sub(self.started.elapsed())) => Err(Interrupt::Timeout(timeout)),
        }
    }

    /// Waits for `work` as [`Self::guard`] does, and then closes `broker`, so that no worker is left however it ended.
    pub async fn guard_and_close<T>(&mut self, broker: &Broker, work: impl Future<Output = Result<T>>) -> Result<T> {
        let ended = self.guard(work).await;
        broker.close().await;
        ended?
    }
}

impl From<Interrupt> for Error {
    fn from(interrupt: Interrupt) -> Self {
        let (reason, message) = match interrupt {
            Interrupt::StopRequest { error, .. } => return error,
            Interrupt::CtrlC => (Reason::Interrupted, "cancelled by Ctrl-C".to_owned()),
            Interrupt::Terminate => (Reason::Interrupted, "cancelled by SIGTERM".to_owned()),
            Interrupt::SlurmWarning => (Reason::TimeLimit, "stopped by SIGUSR1, Slurm's warning signal".to_owned()),
            Interrupt::Timeout(after) => {
                (Reason::Timeout, format!("cancelled: timed out after --timeout {}", after.as_secs_f64()))
            }
        };
        Self::new(ErrorCode::Cancelled, reason, message)
    }
}
