//! The errors of calls to the host.

use std::{fmt, io};

use serde_json::{Value, json};

use crate::bindings::types;
use crate::parse_details;

/// The result of a call to the host.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// The reason why a call failed. No error ends the experiment, and the next call starts from a clean state.
///
/// `Debug` prints the same message as `Display`, so that the error reads well when `main` returns it.
#[derive(Clone)]
#[non_exhaustive]
pub enum Error {
    /// A config, dataset, model or argument is wrong.
    Invalid(Problem),
    /// The work does not fit in what is left of the budget.
    OverBudget(Shortfall),
    /// The experiment was not granted this path, model or device.
    Denied(Problem),
    /// The work was cancelled from outside. The details name the last checkpoint, if there is one.
    Cancelled(Problem),
    /// The call failed for any other reason, which [`Error::reason`] names.
    Failed(Problem),
}

/// The description of any error but [`Error::OverBudget`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Problem {
    /// A message that says where the fault is, what was found, and what to do.
    pub message: String,
    /// A JSON object with the error's `reason`. Later releases may add keys.
    pub details: Value,
}

/// The amount by which work exceeds the memory budget. The host finds it before reading any weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shortfall {
    /// The memory that the leanest plan needs on one device.
    pub needed_bytes: u64,
    /// The part of the experiment's budget that is still free on that device.
    pub available_bytes: u64,
    /// Changes to the config that would make the work fit.
    pub advice: String,
    /// The leanest plan and the advice, as JSON.
    pub details: Value,
}

impl Error {
    /// Builds an [`Error::Invalid`] for a fault that the SDK finds without asking the host.
    pub(crate) fn invalid(reason: &str, message: String) -> Self {
        Self::Invalid(Problem { message, details: json!({ "reason": reason }) })
    }

    /// Returns the error's details, a JSON object to which later releases may add keys.
    pub fn details(&self) -> &Value {
        match self {
            Self::OverBudget(shortfall) => &shortfall.details,
            Self::Invalid(problem) | Self::Denied(problem) | Self::Cancelled(problem) | Self::Failed(problem) => {
                &problem.details
            }
        }
    }

    /// Returns a stable word for the cause, such as `diverged`, `disk-full` or `worker-lost`.
    pub fn reason(&self) -> &str {
        self.details()["reason"].as_str().unwrap_or_default()
    }

    /// Returns the index of the item of a batch that was refused, if the error is about one item.
    pub fn index(&self) -> Option<usize> {
        self.details()["index"].as_u64().map(|index| index as usize)
    }
}

/// Returns an [`Error::Invalid`] with `message` unless `condition` holds.
pub(crate) fn require(condition: bool, message: &str) -> Result {
    if condition { Ok(()) } else { Err(Error::invalid("bad-argument", message.to_owned())) }
}

impl From<types::Error> for Error {
    fn from(error: types::Error) -> Self {
        let problem = |types::Problem { message, details }| Problem { message, details: parse_details(&details) };
        match error {
            types::Error::Invalid(found) => Self::Invalid(problem(found)),
            types::Error::Denied(found) => Self::Denied(problem(found)),
            types::Error::Cancelled(found) => Self::Cancelled(problem(found)),
            types::Error::Failed(found) => Self::Failed(problem(found)),
            types::Error::OverBudget(types::Shortfall { needed_bytes, available_bytes, advice, details }) => {
                Self::OverBudget(Shortfall { needed_bytes, available_bytes, advice, details: parse_details(&details) })
            }
        }
    }
}

/// This conversion lets an experiment use `?` on its own file operations too.
impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::Failed(Problem { message: cause.to_string(), details: json!({ "reason": "io" }) })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OverBudget(Shortfall { needed_bytes, available_bytes, advice, .. }) => {
                let needed = needed_bytes.div_ceil(1 << 20);
                let available = available_bytes >> 20;
                write!(f, "the leanest plan needs {needed} MiB, and {available} MiB is available. {advice}")
            }
            Self::Invalid(problem) | Self::Denied(problem) | Self::Cancelled(problem) | Self::Failed(problem) => {
                f.write_str(&problem.message)
            }
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
