//! The request that a worker makes of its download process, and the code that starts that process.
//!
//! Downloads run in a child process, so that the memory for TLS and transfer buffers ends with it, and no plan has to
//! include it.

use std::process::{Command, Stdio};

use fthost_data::HubDataset;
use fthost_protocol::{FromWorker, WORKER_COMMAND, frame};
use fthost_types::{Error, Reason, Result};
use serde::{Deserialize, Serialize};

use crate::repo::Repo;
use crate::reporter::Reporter;

/// The files to download from one repository. The download process gets this as JSON, in a command-line argument.
#[derive(Serialize, Deserialize)]
pub struct DownloadRequest {
    pub repo: Repo,
    pub selection: FileSelection,
}

/// Which files of a repository to download.
#[derive(Serialize, Deserialize)]
pub enum FileSelection {
    /// The small files of a model or an adapter: its `config`, which must exist, those of `optional` that exist, and
    /// its [listed extras](is_listed_extra). A revision that is already cached keeps its commit.
    ConfigFiles { revision: String, config: String, optional: Vec<String> },
    /// Those of `files` that the commit has.
    Files { commit: String, files: Vec<String> },
    /// The files of a dataset's split, at `commit` or else on the main branch.
    Split { commit: Option<String>, dataset: HubDataset },
}

/// Returns whether `file` is an additional chat template, or Python code that an export copies. Such files have no
/// fixed names, so only a listing of the repository finds them.
pub fn is_listed_extra(file: &str) -> bool {
    match file.split_once('/') {
        Some((folder, name)) => {
            folder == "additional_chat_templates" && name.ends_with(".jinja") && !name.contains('/')
        }
        None => file.ends_with(".py"),
    }
}

/// The failure of a download process.
pub struct DownloadError {
    pub error: Error,
    /// Whether the hub accepted no connection at all, as on a machine with no network.
    pub is_unreachable: bool,
}

impl DownloadRequest {
    /// Runs the download process to its end, and passes on its progress and its notices.
    pub fn run(&self, reporter: &dyn Reporter) -> Result<(), DownloadError> {
        let Err(error) = self.run_child(reporter) else { return Ok(()) };
        let is_unreachable = error.reason == Reason::HubUnreachable;
        // Users see the one reason `hub` for every failed download.
        let error = if is_unreachable { Error::failed(Reason::Hub, error.message) } else { error };
        Err(DownloadError { error, is_unreachable })
    }

    fn run_child(&self, reporter: &dyn Reporter) -> Result<()> {
        let io_error = |cause| Error::io("the download process", &cause);
        let mut command = Command::new("/proc/self/exe");
        command.arg(WORKER_COMMAND).arg(serde_json::json!(self).to_string());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(io_error)?;
        let mut failure = None;
        while let Some(output) = &mut child.stdout
            && let Ok(message) = frame::read(output)
        {
            match message {
                FromWorker::Failed(error) => failure = Some(error),
                FromWorker::Event(event) => reporter.event(event),
                _ => {}
            }
        }
        // `wait` would close the child's input first, which tells it to give up.
        let _input = child.stdin.take();
        let status = child.wait().map_err(io_error)?;
        if status.success() {
            return Ok(());
        }
        Err(failure
            .unwrap_or_else(|| Error::failed(Reason::Hub, format!("{}: the download ended with {status}", self.repo))))
    }
}
