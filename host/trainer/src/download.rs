//! Downloads into the hub's cache, in a child process: TLS and transfer buffers come and go with
//! it, and are no part of any plan.

use std::error::Error as _;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use fthost_data::HubDataset;
use fthost_protocol::{Bytes, Error, ErrorCode, Event, FromWorker, Result, WORKER_COMMAND, frame};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoType};

use crate::datasets::write_receipt;
use crate::link::Outbox;

/// Begins the name of a dataset, whose one "file" is the JSON of what is wanted of it.
pub const DATASETS: &str = "datasets/";
const REPORT_EVERY: Duration = Duration::from_millis(200);

pub fn is_offline() -> bool {
    let on = |value: String| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str());
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].iter().any(|name| std::env::var(name).is_ok_and(on))
}

/// Downloads those of `files` that the model has.
pub fn fetch<'a>(model: &str, revision: &str, files: impl IntoIterator<Item = &'a str>, outbox: &Outbox) -> Result<()> {
    if is_offline() {
        let message =
            format!("{model}: is not a folder, and not wholly in the hub's cache while HF_HUB_OFFLINE is set");
        return Err(Error::invalid("not-found", message));
    }
    let lost = |cause| Error::io("the download process", &cause);
    let mut command = Command::new("/proc/self/exe");
    command.args([WORKER_COMMAND, model, revision]).args(files).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().map_err(lost)?;
    let mut failure = None;
    while let Some(Ok(message)) = child.stdout.as_mut().map(frame::read) {
        match message {
            FromWorker::Failed(error) => failure = Some(error),
            other => outbox.send(&other),
        }
    }
    // `wait` would close its input first, which tells it to give up.
    let _input = child.stdin.take();
    match child.wait().map_err(lost)? {
        status if status.success() => Ok(()),
        status => {
            Err(failure.unwrap_or_else(|| Error::failed("hub", format!("{model}: the download ended with {status}"))))
        }
    }
}

/// The child's side of [`fetch`].
pub fn serve(model: &str, revision: &str, files: &[String], outbox: &Outbox) -> Result<()> {
    crate::process::lift_file_size_limit();
    let client = HFClient::builder().retry_max_attempts(3).build_sync().map_err(|cause| explain(model, &cause))?;
    let (owner, name) = hf_hub::split_id(model.strip_prefix(DATASETS).unwrap_or(model));
    let wanted = files.first().filter(|_| model.starts_with(DATASETS)).and_then(|json| serde_json::from_str(json).ok());
    let Some::<HubDataset>(wanted) = wanted else {
        return download(&client.model(owner, name), model, revision, files, outbox);
    };
    let repository = client.dataset(owner, name);
    let info = repository.info().revision(revision).send().map_err(|cause| explain(model, &cause))?;
    let paths = info.siblings.into_iter().flatten().map(|file| file.rfilename).filter(|path| !path.starts_with('/'));
    let (names, commit) =
        (wanted.select(&info.card_data.unwrap_or_default(), paths.collect())?, info.sha.unwrap_or_default());
    download(&repository, model, &commit, &names, outbox).and_then(|()| write_receipt(&wanted, &commit, &names))
}

fn download<T: RepoType>(
    repository: &HFRepositorySync<T>,
    model: &str,
    revision: &str,
    files: &[String],
    outbox: &Outbox,
) -> Result<()> {
    for file in files {
        loop {
            let reporter =
                Reporter { file: format!("{model}/{file}"), outbox: outbox.clone(), last: Mutex::new(Instant::now()) };
            reporter.send(0, 0);
            match repository.download_file().filename(file).revision(revision).progress(reporter).send() {
                // Another process is downloading the same file.
                Err(HFError::CacheLockTimeout { .. }) => {}
                Err(HFError::EntryNotFound { .. }) if file != "config.json" => break,
                Ok(_) => break,
                Err(cause) => return Err(explain(model, &cause)),
            }
        }
    }
    Ok(())
}

fn explain(model: &str, cause: &HFError) -> Error {
    match cause {
        HFError::RepoNotFound { .. } | HFError::EntryNotFound { .. } | HFError::RevisionNotFound { .. } => {
            Error::invalid(
                "not-found",
                format!("{model}: is not a folder, and the hub has no such model, dataset or revision"),
            )
        }
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => Error::new(
            ErrorCode::Invalid,
            "not-found",
            format!(
                "{model}: is not a folder, and the hub refused it; check the name, or set HF_TOKEN if it is gated or private"
            ),
        ),
        HFError::Io(cause) => Error::io(hf_hub::resolve_cache_dir().display(), cause),
        _ => {
            let root = std::iter::successors(cause.source(), |cause| (*cause).source()).last();
            let root = root.map(|root| format!(": {root}")).unwrap_or_default();
            Error::failed(
                "hub",
                format!("{model}: is not a folder, and the download from the hub failed: {cause}{root}"),
            )
        }
    }
}

struct Reporter {
    file: String,
    outbox: Outbox,
    last: Mutex<Instant>,
}

impl Reporter {
    fn send(&self, done: u64, total: u64) {
        self.outbox.event(Event::Download { file: self.file.clone(), done: Bytes(done), total: Bytes(total) });
    }
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                (*bytes_completed, *total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) if let [file] = &files[..] => {
                (file.bytes_completed, file.total_bytes)
            }
            _ => return,
        };
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if last.elapsed() >= REPORT_EVERY {
            *last = Instant::now();
            self.send(done, total);
        }
    }
}
