//! All the log entries of a run, from its first step on. They are kept on disk, so a long run's history costs no
//! memory.

use std::fs::File;
use std::io::{self, BufReader, Seek, Write};

use fthost_files::{InputFile, Staging};
use fthost_protocol::LogEntry;
use fthost_types::{Error, Reason, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::logger::MetricsRecord;

/// A checkpoint stores the history in this file, with a [`HistoryEntry`] on each line.
pub const HISTORY_FILE: &str = "history.jsonl";
const TRAINER_STATE_FILE: &str = "trainer_state.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct HistoryEntry {
    pub entry: LogEntry,
    /// The time since the run began.
    pub seconds: f64,
}

impl From<HistoryEntry> for MetricsRecord {
    fn from(HistoryEntry { entry, seconds }: HistoryEntry) -> Self {
        let (step, epoch, mut metrics) = match &entry {
            LogEntry::Train(entry) => (entry.step, entry.epoch, entry.scores()),
            LogEntry::Eval(entry) => (entry.step, entry.epoch, entry.scores()),
        };
        let others: &[(&str, f64)] = match entry {
            LogEntry::Train(entry) => {
                &[("grad_norm", entry.grad_norm), ("learning_rate", entry.learning_rate), ("epoch", epoch)]
            }
            LogEntry::Eval(entry) => &[("eval_runtime", entry.eval_runtime)],
        };
        metrics.extend(others.iter().map(|(name, value)| ((*name).to_owned(), *value)));
        Self { step, epoch: Some(epoch), seconds, metrics }
    }
}

/// An unlinked temporary file in the format of [`HISTORY_FILE`].
pub struct History(File);

fn temporary_file_error(cause: io::Error) -> Error {
    Error::io(format_args!("the run's log in {} (set by TMPDIR)", std::env::temp_dir().display()), &cause)
}

fn parse_entries(file: &File) -> impl Iterator<Item = serde_json::Result<HistoryEntry>> {
    serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter()
}

impl History {
    pub fn new() -> Result<Self> {
        tempfile::tempfile().map(Self).map_err(temporary_file_error)
    }

    pub fn push(&mut self, entry: &HistoryEntry) -> Result<()> {
        self.0.write_all(format!("{}\n", json!(entry)).as_bytes()).map_err(temporary_file_error)
    }

    /// Adds the entries of a checkpoint's history, and shows each to `on_entry`.
    pub fn restore(&mut self, saved: &InputFile, mut on_entry: impl FnMut(LogEntry)) -> Result<()> {
        for entry in parse_entries(&saved.file) {
            let entry =
                entry.map_err(|cause| Error::invalid(Reason::BadCheckpoint, format!("{}: {cause}", saved.name)))?;
            self.push(&entry)?;
            on_entry(entry.entry);
        }
        Ok(())
    }

    /// The caller must read all the entries, which leaves the file's position at its end for the next `push`.
    fn entries(&self) -> Result<impl Iterator<Item = io::Result<HistoryEntry>>> {
        (&self.0).rewind().map_err(temporary_file_error)?;
        Ok(parse_entries(&self.0).map(|entry| entry.map_err(io::Error::from)))
    }

    /// Returns the entries in the form that the logger takes. The caller must read all of them.
    pub fn records(&self) -> Result<impl Iterator<Item = io::Result<MetricsRecord>>> {
        Ok(self.entries()?.map(|entry| entry.map(MetricsRecord::from)))
    }

    /// Calls `visit` on each entry, in the form that the logger takes.
    pub fn replay(&self, mut visit: impl FnMut(&MetricsRecord) -> Result<()>) -> Result<()> {
        self.records()?.try_for_each(|record| visit(&record.map_err(temporary_file_error)?))
    }

    /// Stages [`HISTORY_FILE`].
    pub fn write(&self, staging: &Staging) -> Result<()> {
        let mut entries = self.entries()?;
        staging.write(HISTORY_FILE, |out| entries.try_for_each(|entry| writeln!(out, "{}", json!(entry?))))
    }

    /// Stages transformers' `trainer_state.json`. `state` has all its keys but `log_history`, which is streamed from
    /// the history, with a `summary` as its last entry if there is one.
    pub fn write_trainer_state(&self, staging: &Staging, state: &Value, summary: Option<&Value>) -> Result<()> {
        let entries = self.entries()?.map(|entry| entry.map(|entry| json!(entry.entry)));
        let log_history = entries.chain(summary.cloned().map(Ok));
        staging.write(TRAINER_STATE_FILE, |out| {
            let state = format!("{state:#}");
            let unclosed_state = state.trim_end_matches(['}', '\n']);
            write!(out, "{unclosed_state},\n  \"log_history\": [")?;
            for (index, entry) in log_history.enumerate() {
                let separator = if index == 0 { "" } else { "," };
                write!(out, "{separator}\n    {}", entry?)?;
            }
            writeln!(out, "\n  ]\n}}")
        })
    }
}
