use std::{fmt, io};

use serde_json::{Value, json};

use crate::bindings::types;
use crate::parse_details;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Why a call failed. None ends the experiment: the next call starts clean.
///
/// Its `Debug` is its message, so that it reads well when `main` returns it.
#[derive(Clone)]
#[non_exhaustive]
pub enum Error {
    /// A config, dataset, model or argument is wrong.
    Invalid(Problem),
    /// The work does not fit in what is left of the budget.
    OverBudget(Shortfall),
    /// The experiment was not granted this path, model or device.
    Denied(Problem),
    /// Ended from outside.
    Cancelled(Problem),
    /// Anything else.
    Failed(Problem),
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Problem {
    /// Where, what was found, and what to do.
    pub message: String,
    pub details: Value,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shortfall {
    pub needed_bytes: u64,
    pub available_bytes: u64,
    /// Changes that would make it fit.
    pub advice: String,
    /// The leanest plan.
    pub details: Value,
}

impl Error {
    pub(crate) fn invalid(reason: &str, message: String) -> Self {
        Self::Invalid(Problem { message, details: json!({ "reason": reason }) })
    }

    pub fn details(&self) -> &Value {
        match self {
            Self::OverBudget(shortfall) => &shortfall.details,
            Self::Invalid(problem) | Self::Denied(problem) | Self::Cancelled(problem) | Self::Failed(problem) => {
                &problem.details
            }
        }
    }

    /// A stable word, such as `diverged`, `disk-full` or `worker-lost`.
    pub fn reason(&self) -> &str {
        self.details()["reason"].as_str().unwrap_or_default()
    }

    /// Which item of a batch is wrong, if one is.
    pub fn index(&self) -> Option<usize> {
        self.details()["index"].as_u64().map(|index| index as usize)
    }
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

/// So that `?` works on the experiment's own files too.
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
