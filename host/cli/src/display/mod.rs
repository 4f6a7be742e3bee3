//! Shows the progress and notices of runs on stderr: as bars on a terminal, and as plain lines anywhere else.

mod rows;
mod text;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fthost_broker::{MemorySample, Observer};
use fthost_protocol::{Event, LogEntry, Progress};
use fthost_types::{Bytes, Error};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

pub use self::text::{escape_control, json_to_stdout, report_error, table, to_stderr, to_stdout};
use crate::interrupt::Interrupt;

/// A guest's loop repeats its notices, so each is shown only once. The display remembers up to this many.
const REMEMBERED_NOTICES: usize = 256;

/// The least time between two plain progress lines of one run. The run's log file still has every entry.
const LINE_INTERVAL: Duration = Duration::from_secs(1);

/// A progress line has room for only these of a stage's training metrics.
const MAIN_TRAINING_METRICS: [&str; 4] = ["accuracy", "rewards/accuracies", "rewards/margins", "kl"];

const STEPS_TEMPLATE: &str = "{prefix}{bar:16} {pos}/{len}  {msg}  {eta} left";
const METRICS_TEMPLATE: &str = "{prefix}step {pos}  {wide_msg}";
const DOWNLOAD_TEMPLATE: &str = "{prefix}{bar:16} {bytes}/{total_bytes}  {wide_msg}";

/// What the display remembers between events. Each map's key is the number of a run.
#[derive(Default)]
struct State {
    bars: HashMap<u64, ProgressBar>,
    latest_progress: HashMap<u64, Progress>,
    /// The stage's own metrics in the latest training entry.
    latest_metrics: HashMap<u64, BTreeMap<String, f64>>,
    /// The runs whose `ref_model` has scored rows, which a checkpoint would keep.
    runs_with_scores: HashSet<u64>,
    last_line_at: HashMap<u64, Instant>,
    shown_notices: HashSet<String>,
    /// The last checkpoint of each run that is under way, or that ended after an interrupt.
    checkpoints: BTreeMap<u64, String>,
    interrupted: bool,
}

/// The broker's observer for a command, which shows each event to the user.
pub struct Display {
    bars: MultiProgress,
    /// Whether lines start with their run's number, which they do where there can be more than one run.
    numbered: bool,
    state: Mutex<State>,
}

impl Display {
    pub fn new(numbered: bool) -> Arc<Self> {
        Arc::new(Self { bars: MultiProgress::new(), numbered, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes an interrupt, and returns whether runs should save a checkpoint before they end.
    ///
    /// They save if a step would otherwise be lost, after Ctrl-C, Slurm's warning, or a stop request that asks for it.
    pub fn on_interrupt(&self, interrupt: &Interrupt) -> bool {
        let mut state = self.state();
        state.interrupted = true;
        let would_lose_steps = state.latest_progress.values().any(|progress| progress.loss.is_some());
        if !would_lose_steps && state.runs_with_scores.is_empty() {
            return false;
        }
        let line = match interrupt {
            Interrupt::CtrlC => "saving after this step; press Ctrl-C again to cancel without saving",
            Interrupt::SlurmWarning | Interrupt::StopRequest { save: true, .. } => "saving after this step",
            Interrupt::Terminate | Interrupt::Timeout(_) | Interrupt::StopRequest { save: false, .. } => return false,
        };
        self.print_line(line);
        true
    }

    /// Returns the error for `interrupt`, with the newest run's last checkpoint. It prints those of the other runs.
    pub fn interrupt_error(&self, interrupt: Interrupt) -> Error {
        let mut checkpoints = std::mem::take(&mut self.state().checkpoints);
        let newest = checkpoints.pop_last().map(|(_, path)| path);
        for (run, path) in checkpoints {
            self.print_line(&format!("{}the last checkpoint is {path}", self.prefix(run)));
        }
        Error::from(interrupt).with_checkpoint(newest)
    }

    /// Prints a line to stderr, above any progress bars.
    pub fn print_line(&self, line: &str) {
        self.bars.suspend(|| to_stderr(line));
    }

    fn print_once(&self, state: &mut State, line: String) {
        if !state.shown_notices.contains(&line) {
            self.print_line(&line);
            if state.shown_notices.len() < REMEMBERED_NOTICES {
                state.shown_notices.insert(line);
            }
        }
    }

    /// Prints a progress line where there is no terminal for a bar, unless the run's last one was too recent.
    fn print_throttled(&self, state: &mut State, run: u64, line: &str) {
        if self.bars.is_hidden() && state.last_line_at.get(&run).is_none_or(|shown| shown.elapsed() >= LINE_INTERVAL) {
            state.last_line_at.insert(run, Instant::now());
            self.print_line(&format!("{}{line}", self.prefix(run)));
        }
    }

    fn prefix(&self, run: u64) -> String {
        if self.numbered { format!("run {run}: ") } else { String::new() }
    }

    /// Draws the run's progress bar, if there is a terminal.
    fn update_bar(&self, state: &mut State, run: u64, template: &str, done: u64, total: u64, message: String) {
        if self.bars.is_hidden() {
            return;
        }
        let bar = state
            .bars
            .entry(run)
            .or_insert_with(|| self.bars.add(ProgressBar::new(total).with_prefix(self.prefix(run))));
        if let Ok(style) = ProgressStyle::with_template(template) {
            bar.set_style(style);
        }
        if done == 0 {
            bar.reset();
        }
        bar.update(|bar| {
            bar.set_len(total);
            bar.set_pos(done);
        });
        bar.set_message(message);
    }
}

/// Formats each metric as its name and its value, on one line.
fn format_metrics(metrics: &BTreeMap<String, f64>) -> String {
    let shown: Vec<_> = metrics.iter().map(|(name, value)| format!("{} {value:.4}", name.escape_debug())).collect();
    shown.join("  ")
}

/// Formats the loss, the main ones of the stage's `metrics`, the speed, and the memory as peak/planned.
fn progress_summary(progress: &Progress, loss: Option<f64>, metrics: &BTreeMap<String, f64>) -> String {
    let mut scores = loss.map(|loss| format!("loss {loss:.4}  ")).unwrap_or_default();
    for name in MAIN_TRAINING_METRICS {
        if let Some(value) = metrics.get(name) {
            scores.push_str(&format!("{name} {value:.4}  "));
        }
    }
    let speed = progress.tokens_per_second.map(|speed| format!("{speed:.0} tokens/s  ")).unwrap_or_default();
    format!("{scores}{speed}{}/{} MiB", progress.peak_bytes.ceil_mib(), progress.planned_bytes.ceil_mib())
}

impl Observer for Display {
    fn event(&self, run: u64, event: &Event) {
        let state = &mut *self.state();
        match event {
            Event::Notice(text) => self.print_once(state, format!("notice: {text}")),
            Event::Download { file, done, total } => {
                if self.bars.is_hidden() && *total > Bytes::mib(1) {
                    self.print_once(state, format!("downloading {file} ({total})"));
                }
                self.update_bar(state, run, DOWNLOAD_TEMPLATE, done.0, total.0, escape_control(file));
            }
            Event::Progress(progress) => {
                state.latest_progress.insert(run, *progress);
                let summary = progress_summary(progress, progress.loss, state.latest_metrics.entry(run).or_default());
                self.update_bar(state, run, STEPS_TEMPLATE, progress.step, progress.total_steps, summary);
            }
            Event::ReplayedLog(_) => {}
            Event::Generated { done, total } => {
                self.print_throttled(state, run, &format!("generated {done}/{total} replies"));
                self.update_bar(state, run, STEPS_TEMPLATE, *done, *total, "replies generated".to_owned());
            }
            // An observer cannot fail, so a row that stdout does not take is dropped.
            Event::Row(row) => _ = to_stdout(&rows::format_row(row)),
            Event::LengthHistogram(lengths) => self.print_line(&rows::length_histogram(lengths)),
            Event::Text(piece) => {
                _ = write!(io::stdout(), "{}", escape_control(piece)).and_then(|()| io::stdout().flush())
            }
            Event::Checkpoint(path) => _ = state.checkpoints.insert(run, path.clone()),
            Event::Scored { done, total } => {
                state.runs_with_scores.insert(run);
                self.print_throttled(state, run, &format!("ref_model has scored {done}/{total} rows"));
                self.update_bar(state, run, STEPS_TEMPLATE, *done, *total, "rows scored by ref_model".to_owned());
            }
            Event::Log(LogEntry::Eval(entry)) => {
                let line = format!(
                    "step {}  eval_loss {:.4}  {}",
                    entry.step,
                    entry.eval_loss,
                    format_metrics(&entry.metrics)
                );
                self.print_line(&format!("{}{}", self.prefix(run), line.trim_end()));
            }
            Event::Log(LogEntry::Train(entry)) => {
                state.latest_metrics.insert(run, entry.metrics.clone());
                if let Some(progress) = state.latest_progress.get(&run).copied() {
                    let summary = progress_summary(&progress, Some(entry.loss), &entry.metrics);
                    self.print_throttled(
                        state,
                        run,
                        &format!("step {}/{}  {summary}", entry.step, progress.total_steps),
                    );
                }
            }
            Event::Metrics { step, metrics, excerpts } => {
                let numbers = metrics.iter().map(|(key, value)| format!("{} {value:.4}", key.escape_debug()));
                // The debug format quotes a text, and escapes its line breaks and control characters.
                let texts = excerpts.iter().map(|(key, text)| format!("{} {text:?}", key.escape_debug()));
                let shown = numbers.chain(texts).collect::<Vec<_>>().join("  ");
                self.print_throttled(state, run, &format!("step {step}  {shown}"));
                self.update_bar(state, run, METRICS_TEMPLATE, *step, *step, shown);
            }
        }
    }

    fn memory_sampled(&self, _run: u64, _workers: Vec<MemorySample>) {}

    fn ended(&self, run: u64) {
        let mut state = self.state();
        state.latest_progress.remove(&run);
        state.latest_metrics.remove(&run);
        state.runs_with_scores.remove(&run);
        state.last_line_at.remove(&run);
        if !state.interrupted {
            state.checkpoints.remove(&run);
        }
        if let Some(bar) = state.bars.remove(&run) {
            bar.finish_and_clear();
            self.bars.remove(&bar);
        }
    }
}
