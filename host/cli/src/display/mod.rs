//! Progress and notices, on stderr: bars on a terminal, and plain lines anywhere else.

mod rows;
mod text;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fthost_broker::{Observer, Sighting};
use fthost_protocol::{Event, LogEntry, Progress};
use fthost_types::{Bytes, Error};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

pub use self::text::{escape_control, json_to_stdout, table, to_stderr, to_stdout};
use crate::interrupt::Interrupt;

/// A loop repeats its notices, so each is shown once. This many are remembered.
const REMEMBERED_NOTICES: usize = 256;

/// The least time between one run's plain lines. Its log file has every entry.
const LINE_INTERVAL: Duration = Duration::from_secs(1);

const STEPS_TEMPLATE: &str = "{prefix}{bar:16} {pos}/{len}  {msg}  {eta} left";
const METRICS_TEMPLATE: &str = "{prefix}step {pos}  {wide_msg}";
const DOWNLOAD_TEMPLATE: &str = "{prefix}{bar:16} {bytes}/{total_bytes}  {wide_msg}";

#[derive(Default)]
struct State {
    bars: HashMap<u64, ProgressBar>,
    latest: HashMap<u64, Progress>,
    last_line: HashMap<u64, Instant>,
    shown: HashSet<String>,
    /// The last one of each run that is under way, or that ended after an interrupt.
    checkpoints: BTreeMap<u64, String>,
    interrupted: bool,
}

pub struct Display {
    bars: MultiProgress,
    /// Whether there can be more than one run.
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

    /// Hears of an interrupt. Returns whether runs should save first: they do after Ctrl-C, if a step would be lost.
    pub fn on_interrupt(&self, interrupt: &Interrupt) -> bool {
        let mut state = self.state();
        state.interrupted = true;
        let would_lose = state.latest.values().any(|progress| progress.loss.is_some());
        let saves = would_lose
            && matches!(
                interrupt,
                Interrupt::CtrlC | Interrupt::SlurmWarning | Interrupt::StopRequest { save: true, .. }
            );
        if saves {
            let escape = if matches!(interrupt, Interrupt::CtrlC) {
                "; press Ctrl-C again to cancel without saving"
            } else {
                ""
            };
            self.print_line(&format!("saving after this step{escape}"));
        }
        saves
    }

    /// Adds the last checkpoints of the runs that `interrupt` ended.
    pub fn interrupt_error(&self, interrupt: Interrupt) -> Error {
        let mut checkpoints = std::mem::take(&mut self.state().checkpoints);
        let last = checkpoints.pop_last().map(|(_, path)| path);
        checkpoints
            .iter()
            .for_each(|(run, path)| self.print_line(&format!("{}the last checkpoint is {path}", self.prefix(*run))));
        Error::from(interrupt).after(last)
    }

    pub fn print_line(&self, line: &str) {
        self.bars.suspend(|| to_stderr(line));
    }

    fn print_once(&self, state: &mut State, line: String) {
        if !state.shown.contains(&line) {
            self.print_line(&line);
            if state.shown.len() < REMEMBERED_NOTICES {
                state.shown.insert(line);
            }
        }
    }

    /// In place of a bar, where there is no terminal.
    fn print_throttled(&self, state: &mut State, run: u64, line: &str) {
        if self.bars.is_hidden() && state.last_line.get(&run).is_none_or(|shown| shown.elapsed() >= LINE_INTERVAL) {
            state.last_line.insert(run, Instant::now());
            self.print_line(&format!("{}{line}", self.prefix(run)));
        }
    }

    fn prefix(&self, run: u64) -> String {
        if self.numbered { format!("run {run}: ") } else { String::new() }
    }

    fn update_bar(&self, state: &mut State, run: u64, template: &str, [done, total]: [u64; 2], message: String) {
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

fn progress_summary(progress: &Progress, loss: Option<f64>) -> String {
    let loss = loss.map(|loss| format!("loss {loss:.4}  ")).unwrap_or_default();
    let speed = progress.tokens_per_second.map(|speed| format!("{speed:.0} tokens/s  ")).unwrap_or_default();
    format!("{loss}{speed}{}/{}", progress.peak_bytes.ceil_mib(), progress.planned_bytes.ceil_mib()) + " MiB"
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
                self.update_bar(state, run, DOWNLOAD_TEMPLATE, [done.0, total.0], escape_control(file));
            }
            Event::Progress(progress) => {
                state.latest.insert(run, *progress);
                self.update_bar(
                    state,
                    run,
                    STEPS_TEMPLATE,
                    [progress.step, progress.total_steps],
                    progress_summary(progress, progress.loss),
                );
            }
            Event::Earlier(_) => {}
            // A reader that has gone wants no more.
            Event::Row(row) => _ = to_stdout(&rows::row(row)),
            Event::Lengths(lengths) => self.print_line(&rows::length_histogram(lengths)),
            Event::Text(piece) => {
                _ = write!(io::stdout(), "{}", escape_control(piece)).and_then(|()| io::stdout().flush())
            }
            Event::Checkpoint(path) => _ = state.checkpoints.insert(run, path.clone()),
            Event::Log(LogEntry::Eval(entry)) => {
                self.print_line(&format!("{}step {}  eval_loss {:.4}", self.prefix(run), entry.step, entry.eval_loss));
            }
            Event::Log(LogEntry::Train(entry)) => {
                if let Some(progress) = state.latest.get(&run).copied() {
                    let metrics = progress_summary(&progress, Some(entry.loss));
                    self.print_throttled(
                        state,
                        run,
                        &format!("step {}/{}  {metrics}", entry.step, progress.total_steps),
                    );
                }
            }
            Event::Metrics { step, metrics } => {
                let shown = metrics
                    .iter()
                    .map(|(key, value)| format!("{} {value:.4}", key.escape_debug()))
                    .collect::<Vec<_>>()
                    .join("  ");
                self.print_throttled(state, run, &format!("step {step}  {shown}"));
                self.update_bar(state, run, METRICS_TEMPLATE, [*step; 2], shown);
            }
        }
    }

    fn sighted(&self, _run: u64, _workers: Vec<Sighting>) {}

    fn ended(&self, run: u64) {
        let mut state = self.state();
        state.latest.remove(&run);
        state.last_line.remove(&run);
        if !state.interrupted {
            state.checkpoints.remove(&run);
        }
        if let Some(bar) = state.bars.remove(&run) {
            bar.finish_and_clear();
            self.bars.remove(&bar);
        }
    }
}
