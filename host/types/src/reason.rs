use std::fmt;

use serde::{Deserialize, Serialize};

/// Why something failed. In JSON it is a word in kebab case, such as `bad-model`.
///
/// Users' programs match on these words, and a server's database stores them. Add cases, but rename none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    // The config or a call's argument is wrong.
    BadConfig,
    UnknownKey,
    MissingKey,
    BadValue,
    BadArgument,
    Unsupported,
    TooLarge,

    // An input file is wrong.
    NotFound,
    NotGranted,
    BadFile,
    BadModel,
    BadDataset,
    BadCheckpoint,
    BadGuest,

    // The output folder is in the way.
    /// The checkpoint belongs to a run with another model, other data or other settings.
    OtherRun,
    OutputExists,
    OutputInUse,

    // A resource ran out.
    OverBudget,
    OutOfMemory,
    GuestMemory,
    TmpfsMemory,
    /// A worker took more memory than its plan.
    PastPlan,
    DiskFull,
    TooManyRuns,
    TooManyTrainers,

    // The work was stopped.
    Cancelled,
    Interrupted,
    Timeout,
    /// Slurm warned of the end of the job's time.
    TimeLimit,

    // The work failed.
    Diverged,
    /// The backend failed. Only the end of the worker's process clears such a fault.
    Device,
    NoDevice,
    WorkerLost,
    /// A worker or NCCL did not answer in time.
    Deadline,
    Spawn,
    Slurm,
    /// A worker on another node is another build of fthost.
    OtherVersion,
    Hub,
    /// The hub accepted no connection. Only a download process reports this; users see [`Self::Hub`].
    HubUnreachable,
    Io,
    Trap,
    Internal,

    // The command line was wrong, or lost its peer.
    Usage,
    /// The client cannot reach the server, which may pass by itself.
    Unreachable,
    /// The pipe that took the output, such as one to `head`, has closed.
    Unread,

    // The server refused a request, or ended a job.
    BadToken,
    BadRequest,
    BadPath,
    BadUpload,
    Busy,
    QueueFull,
    Quota,
    LogLimit,
    NeverFits,
    JobActive,
    JobLost,
    /// A tenant of that name exists already.
    Exists,
    /// Another server is running on the state folder.
    StateInUse,
    Database,
    /// The server told the job's process to end, and words the ending itself.
    Ordered,

    /// A word that this release does not know. A client can get one from a newer server.
    #[serde(untagged)]
    Other(String),
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_is_its_word_even_if_the_word_is_unknown() {
        for (reason, word) in [(Reason::OutOfMemory, "out-of-memory"), (Reason::Other("new-word".into()), "new-word")] {
            assert_eq!(reason.to_string(), word);
            assert_eq!(serde_json::json!(reason), word);
            assert_eq!(serde_json::from_value::<Reason>(word.into()).unwrap(), reason);
        }
    }
}
