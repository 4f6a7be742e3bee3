//! What a worker asks of its download process, and how it starts one.
//!
//! Downloads run in a child process, so that TLS and transfer buffers come and go with it and are no part of any plan.

use std::process::{Command, Stdio};

use fthost_data::HubDataset;
use fthost_protocol::{FromWorker, WORKER_COMMAND, frame};
use fthost_types::{Error, Reason, Result};
use serde::{Deserialize, Serialize};

use crate::Reporter;
use crate::repo::Repo;

#[derive(Serialize, Deserialize)]
pub struct DownloadRequest {
    pub repo: Repo,
    pub selection: FileSelection,
}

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

/// Whether `file` is a further chat template, or code that an export carries. Only a listing can name these.
pub fn is_listed_extra(file: &str) -> bool {
    match file.split_once('/') {
        Some((folder, name)) => {
            folder == "additional_chat_templates" && name.ends_with(".jinja") && !name.contains('/')
        }
        None => file.ends_with(".py"),
    }
}

pub struct DownloadError {
    pub error: Error,
    /// Whether the hub accepted no connection at all, as on a machine with no network.
    pub is_unreachable: bool,
}

impl DownloadRequest {
    /// Runs the download process to its end, and passes on its progress and its notices.
    pub fn run(&self, reporter: &dyn Reporter) -> Result<(), DownloadError> {
        self.run_child(reporter).map_err(|error| match error.reason {
            Reason::HubUnreachable => {
                DownloadError { error: Error::failed(Reason::Hub, error.message), is_unreachable: true }
            }
            _ => DownloadError { error, is_unreachable: false },
        })
    }

    fn run_child(&self, reporter: &dyn Reporter) -> Result<()> {
        let io_error = |cause| Error::io("the download process", &cause);
        let mut command = Command::new("/proc/self/exe");
        command.arg(WORKER_COMMAND).arg(serde_json::json!(self).to_string());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(io_error)?;
        let mut failure = None;
        while let Some(Ok(message)) = child.stdout.as_mut().map(frame::read) {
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
