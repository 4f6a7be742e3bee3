use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::{Bytes, PlanReport, Reason};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cases of the WIT `error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorCode {
    Invalid,
    OverBudget,
    Denied,
    Cancelled,
    Failed,
}

impl ErrorCode {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Failed | Self::Cancelled => 1,
            Self::Invalid | Self::Denied => 2,
            Self::OverBudget => 3,
        }
    }
}

/// Why work was refused before any weight was read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shortfall {
    pub needed_bytes: Bytes,
    pub available_bytes: Bytes,
    pub plan: PlanReport,
}

/// A failure as a user sees it. It also crosses the pipe and the WIT boundary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    pub code: ErrorCode,
    pub reason: Reason,
    /// Where, what was found, and what to do.
    pub message: String,
    /// The last checkpoint of the run that failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// Which item of a batch is wrong.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    #[serde(flatten)]
    pub shortfall: Option<Box<Shortfall>>,
}

impl Error {
    pub fn new(code: ErrorCode, reason: Reason, message: impl Into<String>) -> Self {
        Self { code, reason, message: elide_middle(message.into()), checkpoint: None, index: None, shortfall: None }
    }

    pub fn invalid(reason: Reason, message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Invalid, reason, message)
    }

    /// Input that is well formed, but asks for something that fthost does not do.
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::invalid(Reason::Unsupported, message)
    }

    pub fn failed(reason: Reason, message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Failed, reason, message)
    }

    /// A refusal of `plan`, whose advice says what would fit.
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

    /// A failure to read or write `place`.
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

    /// Names the last checkpoint, if there is one.
    pub fn after(self, checkpoint: Option<String>) -> Self {
        let Some(path) = &checkpoint else { return self };
        Self { message: format!("{self}. The last checkpoint is {path}"), checkpoint, ..self }
    }

    /// Puts `place` in front of the message.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.message = elide_middle(format!("{place}: {}", self.message));
        self
    }
}

/// Messages quote users' input, which can be huge. The ends hold the place and the remedy.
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
