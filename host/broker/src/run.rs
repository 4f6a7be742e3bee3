//! A run as its owner sees it, and the channel through which its supervisor reports.

use std::collections::VecDeque;

use fthost_protocol::{EvalEntry, LogEntry, TrainEntry};
use fthost_types::{Error, PlanReport, Reason, Result};
use tokio::sync::watch;

use crate::{Report, unexpected_message};

/// The most entries with a `loss` that wait for a reader. Past it the oldest go. Evaluations all wait.
const LOG_BACKLOG: usize = 4096;

#[derive(Clone)]
pub(crate) enum RunOutput {
    Planned(PlanReport),
    Trained(Report),
}

#[derive(Default)]
struct State {
    admitted: bool,
    /// Whether the owner will read no log entry, so that none need wait.
    discards_log: bool,
    backlog: VecDeque<TrainEntry>,
    evaluations: VecDeque<EvalEntry>,
    ending: Option<Result<RunOutput>>,
}

impl State {
    fn oldest_entry(&mut self) -> Option<LogEntry> {
        let next_step = self.backlog.front().map_or(u64::MAX, |entry| entry.step);
        let evaluation = self.evaluations.pop_front_if(|entry| entry.step < next_step);
        evaluation.map(LogEntry::Eval).or_else(|| self.backlog.pop_front().map(LogEntry::Train))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StopSignal {
    Continue,
    Stop,
    Cancel,
}

/// Dropping it cancels the run. Its supervisor still cleans up.
pub struct Run {
    state: watch::Sender<State>,
    signal: watch::Sender<StopSignal>,
}

impl Run {
    pub(crate) fn new() -> (Self, RunReporter) {
        let state = watch::Sender::default();
        let (signal, heard) = watch::channel(StopSignal::Continue);
        (Self { state: state.clone(), signal }, RunReporter { state, signal: heard })
    }

    async fn until(&self, reached: impl FnMut(&State) -> bool) {
        // It cannot fail while `self` holds a sender.
        let _ = self.state.subscribe().wait_for(reached).await;
    }

    pub(crate) async fn admitted(&self) -> Result<()> {
        self.until(|state| state.admitted || state.ending.is_some()).await;
        let admitted = self.state.borrow().admitted;
        if admitted { Ok(()) } else { self.ending().await.map(drop) }
    }

    pub(crate) async fn ending(&self) -> Result<RunOutput> {
        self.until(|state| state.ending.is_some()).await;
        self.state.borrow().ending.clone().unwrap_or_else(|| Err(unexpected_message()))
    }

    /// Returns once there is a log entry to read, or the run has ended.
    pub async fn ready(&self) {
        self.until(|state| !state.backlog.is_empty() || !state.evaluations.is_empty() || state.ending.is_some()).await;
    }

    /// None once the run has ended and every entry has been read.
    pub async fn next_log(&self) -> Option<LogEntry> {
        self.ready().await;
        let mut entry = None;
        self.state.send_modify(|state| entry = state.oldest_entry());
        entry
    }

    /// Asks the run to save and end after its current step.
    pub fn stop(&self) {
        self.signal.send_modify(|signal| *signal = StopSignal::Stop.max(*signal));
    }

    /// Ends the run now, and returns when nothing of it is left.
    pub async fn cancel(&self) {
        self.signal.send_replace(StopSignal::Cancel);
        self.until(|state| state.ending.is_some()).await;
    }

    /// Like [`wait`](Self::wait), for an owner that wants only the report.
    pub(crate) async fn wait_without_log(self) -> Result<Report> {
        self.state.send_modify(|state| state.discards_log = true);
        self.wait().await
    }

    /// Returns when the run has ended and nothing of it is left.
    pub async fn wait(&self) -> Result<Report> {
        match self.ending().await? {
            RunOutput::Trained(report) => Ok(report),
            RunOutput::Planned(_) => Err(unexpected_message()),
        }
    }
}

/// The supervisor's end.
pub(crate) struct RunReporter {
    state: watch::Sender<State>,
    signal: watch::Receiver<StopSignal>,
}

impl RunReporter {
    /// Returns once the owner wishes for `signal` or more. An owner that is gone wishes to cancel.
    pub async fn signalled(&self, signal: StopSignal) {
        let _ = self.signal.clone().wait_for(|heard| *heard >= signal).await;
    }

    pub fn admit(&self) {
        self.state.send_modify(|state| state.admitted = true);
    }

    pub fn log(&self, entry: LogEntry) {
        self.state.send_modify(|state| match entry {
            _ if state.discards_log => {}
            LogEntry::Eval(entry) => state.evaluations.push_back(entry),
            LogEntry::Train(entry) => {
                if state.backlog.len() == LOG_BACKLOG {
                    state.backlog.pop_front();
                }
                state.backlog.push_back(entry);
            }
        });
    }

    pub fn end(&self, ending: Result<RunOutput>) {
        self.state.send_modify(|state| _ = state.ending.get_or_insert(ending));
    }
}

impl Drop for RunReporter {
    /// Nobody waits for ever, even for a supervisor that panicked.
    fn drop(&mut self) {
        self.end(Err(Error::failed(Reason::Internal, "the run's supervisor ended early")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_slow_reader_loses_only_the_oldest_entries_and_no_evaluation() {
        let (run, reporter) = Run::new();
        let train =
            |step| LogEntry::Train(TrainEntry { step, epoch: 0.0, loss: 0.0, grad_norm: 0.0, learning_rate: 0.0 });
        let eval = |step| {
            let [epoch, eval_loss, eval_runtime, eval_samples_per_second, eval_steps_per_second] = [0.0; 5];
            LogEntry::Eval(EvalEntry {
                step,
                epoch,
                eval_loss,
                eval_runtime,
                eval_samples_per_second,
                eval_steps_per_second,
            })
        };
        let rest = || (4..=LOG_BACKLOG as u64 + 2).map(train);
        [train(1), eval(1), train(2), train(3), eval(3)]
            .into_iter()
            .chain(rest())
            .for_each(|entry| reporter.log(entry));
        drop(reporter);
        for entry in [eval(1), train(3), eval(3)].into_iter().chain(rest()) {
            assert_eq!(run.next_log().await, Some(entry));
        }
        assert_eq!(run.next_log().await, None);
    }
}
