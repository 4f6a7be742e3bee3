//! The reasons for which a job ends other than by itself, and what each one means for the job.

use fthost_types::{Error, ErrorCode, Reason};

use crate::api::State;

#[derive(Clone, Debug)]
pub enum StopCause {
    Cancelled,
    TenantRemoved,
    ServerStopped,
    TimedOut {
        limit_seconds: f64,
    },
    /// The job's process could not be started, or died.
    Fault(Error),
}

impl StopCause {
    /// Whether the job gets time to save a checkpoint before it is terminated.
    pub fn allows_checkpoint(&self) -> bool {
        matches!(self, Self::ServerStopped | Self::TimedOut { .. })
    }

    /// Whether this cause replaces an `earlier` one. An immediate stop replaces a stop that waits for a checkpoint.
    pub fn overrides(&self, earlier: &Self) -> bool {
        earlier.allows_checkpoint() && !self.allows_checkpoint()
    }

    /// Returns the state in which this cause leaves a job that is not queued again.
    pub fn final_state(&self) -> State {
        match self {
            Self::Cancelled | Self::TenantRemoved => State::Cancelled,
            Self::ServerStopped => State::Interrupted,
            Self::TimedOut { .. } | Self::Fault(_) => State::Failed,
        }
    }

    /// Returns the error that the tenant sees.
    pub fn into_error(self) -> Error {
        let cancelled = |reason, message: &str| Error::new(ErrorCode::Cancelled, reason, message);
        match self {
            Self::Cancelled => cancelled(Reason::Cancelled, "the job was cancelled"),
            Self::TenantRemoved => cancelled(Reason::Cancelled, "the job's tenant was removed"),
            Self::ServerStopped => cancelled(
                Reason::Interrupted,
                "the server stopped under the job; with `--restart` it would have started again",
            ),
            Self::TimedOut { limit_seconds } => {
                cancelled(Reason::Timeout, &format!("the job passed its limit of {limit_seconds} seconds"))
            }
            Self::Fault(error) => error,
        }
    }
}
