//! A run as its owner sees it, and the channel through which its supervisor reports.

use std::collections::VecDeque;

use fthost_protocol::{EvalEntry, LogEntry, TrainEntry};
use fthost_types::{Error, PlanReport, Reason, Result};
use tokio::sync::watch;

use crate::errors::unexpected_message;
use crate::report::Report;

/// The most training entries that wait for a reader. Past it the oldest are dropped. Evaluation entries never are.
const LOG_BACKLOG: usize = 4096;

/// What a run gives if it succeeds.
#[derive(Clone)]
pub(crate) enum RunOutput {
    Planned(PlanReport),
    Finished(Report),
}

/// What the supervisor has reported to the run's owner so far.
#[derive(Default)]
struct RunState {
    /// Whether the run has its memory, or waits in Slurm's queue.
    is_admitted: bool,
    /// Whether the owner will read no log entry, so that none need be kept.
    discards_log: bool,
    train_entries: VecDeque<TrainEntry>,
    eval_entries: VecDeque<EvalEntry>,
    /// How the run ended. It is set only once nothing of the run is left.
    result: Option<Result<RunOutput>>,
}

impl RunState {
    fn has_ended(&self) -> bool {
        self.result.is_some()
    }

    fn has_log_entry(&self) -> bool {
        !self.train_entries.is_empty() || !self.eval_entries.is_empty()
    }

    /// Takes the entry with the lowest step. A step's training entry comes before its evaluation.
    fn pop_oldest_entry(&mut self) -> Option<LogEntry> {
        let next_train_step = self.train_entries.front().map_or(u64::MAX, |entry| entry.step);
        if let Some(entry) = self.eval_entries.pop_front_if(|entry| entry.step < next_train_step) {
            return Some(LogEntry::Eval(entry));
        }
        self.train_entries.pop_front().map(LogEntry::Train)
    }
}

/// What a run is asked to do, from the mildest request to the strongest. A signal is never taken back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StopSignal {
    Continue,
    /// Save and end after the current step.
    Stop,
    /// End now.
    Cancel,
}

/// The owner's handle to a run. Dropping it cancels the run, and the run's supervisor still cleans up.
pub struct Run {
    state: watch::Sender<RunState>,
    signal: watch::Sender<StopSignal>,
}

impl Run {
    pub(crate) fn new() -> (Self, RunReporter) {
        let state = watch::Sender::default();
        let (sender, receiver) = watch::channel(StopSignal::Continue);
        let run = Self { state: state.clone(), signal: sender };
        (run, RunReporter { state, signal: receiver })
    }

    async fn wait_until(&self, condition: impl FnMut(&RunState) -> bool) {
        // The wait cannot fail while `self` holds a sender.
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    /// Returns once the run is admitted, or with the error that ended it before that.
    pub(crate) async fn admitted(&self) -> Result<()> {
        self.wait_until(|state| state.is_admitted || state.has_ended()).await;
        let is_admitted = self.state.borrow().is_admitted;
        if !is_admitted {
            self.output().await?;
        }
        Ok(())
    }

    /// Waits for the run to end, and returns how it did.
    pub(crate) async fn output(&self) -> Result<RunOutput> {
        self.wait_until(RunState::has_ended).await;
        self.state.borrow().result.clone().unwrap_or_else(|| Err(unexpected_message()))
    }

    /// Returns once there is a log entry to read, or the run has ended.
    pub async fn ready(&self) {
        self.wait_until(|state| state.has_log_entry() || state.has_ended()).await;
    }

    /// Waits for the next log entry. Returns `None` once the run has ended and every entry has been read.
    pub async fn next_log(&self) -> Option<LogEntry> {
        self.ready().await;
        let mut entry = None;
        self.state.send_modify(|state| entry = state.pop_oldest_entry());
        entry
    }

    /// Asks the run to save and end after its current step.
    pub fn stop(&self) {
        self.signal.send_modify(|signal| *signal = StopSignal::Stop.max(*signal));
    }

    /// Ends the run now, and returns when nothing of it is left.
    pub async fn cancel(&self) {
        self.signal.send_replace(StopSignal::Cancel);
        self.wait_until(RunState::has_ended).await;
    }

    /// Waits as [`wait`](Self::wait) does, but keeps no log entries, for an owner that wants only the report.
    pub(crate) async fn wait_without_log(self) -> Result<Report> {
        self.state.send_modify(|state| state.discards_log = true);
        self.wait().await
    }

    /// Returns the report when the run has ended and nothing of it is left.
    pub async fn wait(&self) -> Result<Report> {
        match self.output().await? {
            RunOutput::Finished(report) => Ok(report),
            RunOutput::Planned(_) => Err(unexpected_message()),
        }
    }
}

/// The supervisor's end of the channels to a [`Run`].
pub(crate) struct RunReporter {
    state: watch::Sender<RunState>,
    signal: watch::Receiver<StopSignal>,
}

impl RunReporter {
    /// Returns once the owner has sent `signal` or a stronger one. An owner that is gone counts as having cancelled.
    pub async fn signalled(&self, signal: StopSignal) {
        let _ = self.signal.clone().wait_for(|sent| *sent >= signal).await;
    }

    pub fn mark_admitted(&self) {
        self.state.send_modify(|state| state.is_admitted = true);
    }

    /// Keeps a log entry for the owner to read.
    pub fn log(&self, entry: LogEntry) {
        self.state.send_modify(|state| {
            if state.discards_log {
                return;
            }
            match entry {
                LogEntry::Eval(entry) => state.eval_entries.push_back(entry),
                LogEntry::Train(entry) => {
                    if state.train_entries.len() == LOG_BACKLOG {
                        state.train_entries.pop_front();
                    }
                    state.train_entries.push_back(entry);
                }
            }
        });
    }

    /// Tells the owner how the run ended. Only the first call counts.
    pub fn end(&self, result: Result<RunOutput>) {
        self.state.send_modify(|state| {
            state.result.get_or_insert(result);
        });
    }
}

impl Drop for RunReporter {
    /// Ends the run if the supervisor has not, so that its owner does not wait for ever after a panic.
    fn drop(&mut self) {
        self.end(Err(Error::failed(Reason::Internal, "the run's supervisor ended early")));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[tokio::test]
    async fn a_slow_reader_loses_only_the_oldest_entries_and_no_evaluation() {
        let (run, reporter) = Run::new();
        let train = |step: u64| -> LogEntry {
            from_value(json!({ "step": step, "epoch": 0, "loss": 0, "grad_norm": 0, "learning_rate": 0 })).unwrap()
        };
        let eval = |step: u64| -> LogEntry {
            let entry = json!({
                "step": step, "epoch": 0, "eval_loss": 0,
                "eval_runtime": 0, "eval_samples_per_second": 0, "eval_steps_per_second": 0,
            });
            from_value(entry).unwrap()
        };
        let rest = || (4..=LOG_BACKLOG as u64 + 2).map(train);
        for entry in [train(1), eval(1), train(2), train(3), eval(3)].into_iter().chain(rest()) {
            reporter.log(entry);
        }
        drop(reporter);
        for entry in [eval(1), train(3), eval(3)].into_iter().chain(rest()) {
            assert_eq!(run.next_log().await, Some(entry));
        }
        assert_eq!(run.next_log().await, None);
    }
}
