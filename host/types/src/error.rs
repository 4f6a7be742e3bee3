//! The one error type that users see, on the command line, in a guest and through the server's API.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::{Bytes, PlanReport, Reason};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The broad class of an error. The variants are the cases of `error` in `wit/train.wit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorCode {
    /// A config, dataset, model or argument is wrong.
    Invalid,
    /// The work does not fit the memory budget.
    OverBudget,
    /// The experiment was not granted this path, model or device.
    Denied,
    /// The work was stopped from outside.
    Cancelled,
    /// The work failed for any other reason.
    Failed,
}

impl ErrorCode {
    /// Returns the exit status of an `fthost` command that ends with this class of error.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Failed | Self::Cancelled => 1,
            Self::Invalid | Self::Denied => 2,
            Self::OverBudget => 3,
        }
    }
}

/// The details of an over-budget error. Such work is refused before any weight is read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shortfall {
    /// The memory that the leanest plan needs on one device.
    pub needed_bytes: Bytes,
    /// The memory that is left of the budget on that device.
    pub available_bytes: Bytes,
    /// The leanest plan, with advice on what would make it fit.
    pub plan: PlanReport,
}

/// A failure as a user sees it. The same value crosses the worker's pipe and the WIT boundary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    /// The broad class of the failure, which decides the exit status and the WIT case.
    pub code: ErrorCode,
    /// The specific cause, as a stable word that programs can match on.
    pub reason: Reason,
    /// The text for people. It says where the failure is, what was found, and what to do.
    pub message: String,
    /// The path of the failed run's last checkpoint, if it saved one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// The index of the wrong item, if the error is about one item of a batch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    /// The memory that was needed and available, if a plan was refused as over budget.
    #[serde(flatten)]
    pub shortfall: Option<Box<Shortfall>>,
}

impl Error {
    /// Creates an error. A very long `message` loses its middle.
    pub fn new(code: ErrorCode, reason: Reason, message: impl Into<String>) -> Self {
        let message = elide_middle(message.into());
        Self { code, reason, message, checkpoint: None, index: None, shortfall: None }
    }

    /// Creates an error for a wrong config, dataset, model or argument.
    pub fn invalid(reason: Reason, message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Invalid, reason, message)
    }

    /// Creates an error for input that is well formed, but asks for something that fthost does not do.
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::invalid(Reason::Unsupported, message)
    }

    /// Creates an error for a failure that is not the fault of the user's input.
    pub fn failed(reason: Reason, message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Failed, reason, message)
    }

    /// Creates the error for a `plan` that does not fit. The message includes the plan's advice.
    pub fn over_budget(plan: PlanReport) -> Self {
        let needed_bytes = plan.leanest_bytes;
        let available_bytes = plan.available_bytes;
        let advice = plan.advice_text();
        let message = format!("the leanest plan needs {needed_bytes}, and {available_bytes} is available. {advice}");
        Self {
            shortfall: Some(Box::new(Shortfall { needed_bytes, available_bytes, plan })),
            ..Self::new(ErrorCode::OverBudget, Reason::OverBudget, message)
        }
    }

    /// Converts a failure to read or write `place`, which is usually a path. A cause that the user's input explains,
    /// such as a missing file, is `Invalid`, and any other is `Failed`.
    pub fn io(place: impl fmt::Display, cause: &io::Error) -> Self {
        use io::ErrorKind::*;
        match cause.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => {
                Self::failed(Reason::DiskFull, format!("{place}: no room on the disk: {cause}; free some space"))
            }
            NotFound => Self::invalid(Reason::NotFound, format!("{place}: no such file or folder")),
            NotADirectory | IsADirectory | AlreadyExists | InvalidInput | InvalidData | InvalidFilename
            | PermissionDenied | ReadOnlyFilesystem => Self::invalid(Reason::BadFile, format!("{place}: {cause}")),
            _ => Self::failed(Reason::Io, format!("{place}: {cause}")),
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.reason == Reason::NotFound
    }

    /// Attaches the path of the run's last checkpoint, if there is one, and names it in the message.
    pub fn with_checkpoint(self, checkpoint: Option<String>) -> Self {
        let Some(path) = &checkpoint else { return self };
        Self { message: format!("{self}. The last checkpoint is {path}"), checkpoint, ..self }
    }

    /// Prefixes the message with `place`, such as the file or config key that the error is about.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.message = elide_middle(format!("{place}: {}", self.message));
        self
    }
}

/// Cuts the middle out of a very long message.
///
/// Messages quote users' input, which can be huge. The start and the end stay, since they hold the place and the
/// remedy.
fn elide_middle(mut message: String) -> String {
    const KEPT_AT_EACH_END: usize = 1000;
    if message.len() > 3 * KEPT_AT_EACH_END {
        let start = message.floor_char_boundary(KEPT_AT_EACH_END);
        let end = message.floor_char_boundary(message.len() - KEPT_AT_EACH_END);
        message.replace_range(start..end, " … ");
    }
    message
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
