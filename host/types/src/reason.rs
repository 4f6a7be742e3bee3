//! The stable words that say why something failed.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The specific cause of an [`Error`](crate::Error). In JSON it is a word in kebab case, such as `bad-model`.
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
    /// The experiment was not granted the path or the hub model.
    NotGranted,
    BadFile,
    BadModel,
    BadDataset,
    BadCheckpoint,
    BadGuest,

    // The output folder is in the way.
    /// The checkpoint belongs to a run with another model, other data or other settings.
    OtherRun,
    /// The folder holds an earlier result that would be replaced.
    OutputExists,
    /// Another run holds the lock on the folder.
    OutputInUse,

    // A resource ran out.
    /// Even the leanest plan exceeds the memory budget.
    OverBudget,
    /// The machine or the GPU lacks the memory, whatever the budget allows.
    OutOfMemory,
    /// The Wasm guest passed the limit on its own memory.
    GuestMemory,
    /// Temporary files on a tmpfs took a server's job past the memory that it reserved.
    TmpfsMemory,
    /// A worker took more memory than its plan.
    PastPlan,
    DiskFull,
    TooManyRuns,
    TooManyTrainers,

    // The work was stopped.
    /// The run or the job was cancelled by its owner.
    Cancelled,
    /// Ctrl-C, SIGTERM or the server's shutdown ended the work.
    Interrupted,
    /// The work passed `--timeout`, or a server's limit on a job's time.
    Timeout,
    /// Slurm warned that the job's time is nearly up.
    TimeLimit,

    // The work failed.
    /// The loss or the gradient is no longer finite.
    Diverged,
    /// The backend failed. Only the end of the worker's process clears such a fault.
    Device,
    /// A device that was asked for does not exist, or cannot be used.
    NoDevice,
    /// A worker process died, or its pipe failed.
    WorkerLost,
    /// A worker or NCCL did not answer in time.
    Deadline,
    /// A worker process could not be started.
    Spawn,
    Slurm,
    /// A worker on another node is another build of fthost.
    OtherVersion,
    /// A download from the Hugging Face hub failed.
    Hub,
    /// The hub accepted no connection. Only a download process reports this; users see [`Self::Hub`].
    HubUnreachable,
    Io,
    /// The Wasm guest trapped.
    Trap,
    /// fthost itself has a bug.
    Internal,

    // The command line was wrong, or lost its peer.
    Usage,
    /// The client cannot reach the server. The failure may be temporary.
    Unreachable,
    /// The pipe that the output went to, such as one to `head`, has closed.
    Unread,

    // The server refused a request, or ended a job.
    BadToken,
    BadRequest,
    BadPath,
    BadUpload,
    /// The tenant has too many transfers under way.
    Busy,
    QueueFull,
    /// The tenant's files would pass the disk quota.
    Quota,
    /// The job wrote more log output than the server allows.
    LogLimit,
    /// The job cannot fit on this server, however long it waits in the queue.
    NeverFits,
    /// The job cannot be removed, because it has not ended.
    JobActive,
    /// The job's process died without recording how the job ended.
    JobLost,
    /// A tenant of that name exists already.
    Exists,
    /// Another server is running on the state folder.
    StateInUse,
    Database,
    /// The server told the job's process to end. The server then writes the job's error itself.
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
