//! Records a job's metrics, curves and checkpoints for the server, and passes each event on to the display.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fthost_broker::{MemorySample, Observer};
use fthost_protocol::{Event, LogEntry};
use fthost_server::api::{Activity, Stream};
use fthost_server::limits::MAX_CURVES_SIZE;
use fthost_types::Bytes;
use serde_json::{Value, json};

use crate::display::Display;

/// The file with a line for each checkpoint that the job has saved or resumed. Listing the job's folder would not do,
/// since that may hold uploaded checkpoints too.
const CHECKPOINTS: &str = "checkpoints";

/// Returns the path of the checkpoint that this job last saved or resumed, in this start or an earlier one.
pub fn last_checkpoint() -> Option<String> {
    BufReader::new(File::open(CHECKPOINTS).ok()?)
        .lines()
        .map_while(Result::ok)
        .filter_map(|line| serde_json::from_str(&line).ok())
        .last()
}

fn open_to_append(name: &str) -> io::Result<File> {
    File::options().create(true).append(true).open(name)
}

struct State {
    /// The file from which the server's page draws its curves, with a line of JSON for each point.
    curves: File,
    /// The size of that file, plus the points that were dropped once it reached its limit.
    curves_bytes: Bytes,
    /// The latest memory sample of each worker, by run.
    workers: HashMap<u64, Vec<MemorySample>>,
    activity: Activity,
}

/// The broker's observer in a job's process.
pub struct MetricsRecorder {
    display: Arc<Display>,
    state: Mutex<State>,
}

impl MetricsRecorder {
    pub fn new(display: Arc<Display>) -> io::Result<Self> {
        let curves = open_to_append(Stream::Curves.name())?;
        let state = State {
            curves_bytes: Bytes(curves.metadata()?.len()),
            curves,
            workers: HashMap::new(),
            activity: Activity::default(),
        };
        Ok(Self { display, state: Mutex::new(state) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the job's latest step and loss, and the most memory that its workers have held together.
    pub fn activity(&self) -> Activity {
        self.state().activity
    }

    pub fn worker_pids(&self) -> Vec<u32> {
        self.state().workers.values().flatten().map(|worker| worker.pid).collect()
    }

    fn append_curve_point(&self, state: &mut State, run: u64, step: u64, mut metrics: Value) {
        metrics["run"] = run.into();
        metrics["step"] = step.into();
        let line = format!("{metrics}\n");
        let before = state.curves_bytes;
        state.curves_bytes = before + Bytes::from(line.len());
        if state.curves_bytes <= MAX_CURVES_SIZE {
            // A point that cannot be written is no reason to lose a run.
            let _ = state.curves.write_all(line.as_bytes());
        } else if before <= MAX_CURVES_SIZE {
            self.display.print_line(&format!(
                "notice: the page's curves end here, at their limit of {MAX_CURVES_SIZE}; trainer_log.jsonl goes on"
            ));
        }
    }
}

impl Observer for MetricsRecorder {
    fn event(&self, run: u64, event: &Event) {
        self.display.event(run, event);
        let state = &mut *self.state();
        match event {
            Event::Progress(progress) => {
                state.activity.step = Some(progress.step);
                state.activity.total_steps = Some(progress.total_steps);
                state.activity.loss = progress.loss;
            }
            Event::Log(LogEntry::Train(entry)) => {
                self.append_curve_point(state, run, entry.step, json!(entry.scores()))
            }
            Event::Log(LogEntry::Eval(entry)) => self.append_curve_point(state, run, entry.step, json!(entry.scores())),
            Event::Metrics { step, metrics, .. } => {
                state.activity.step = Some(*step);
                state.activity.total_steps = None;
                state.activity.loss = metrics.get("loss").copied();
                self.append_curve_point(state, run, *step, json!(metrics));
            }
            Event::Checkpoint(path) => {
                // If this line cannot be written, a restart resumes from the checkpoint before.
                if let Ok(mut file) = open_to_append(CHECKPOINTS) {
                    let _ = writeln!(file, "{}", json!(path));
                }
            }
            _ => {}
        }
    }

    fn memory_sampled(&self, run: u64, samples: Vec<MemorySample>) {
        let State { workers, activity, .. } = &mut *self.state();
        workers.insert(run, samples);
        let planned_bytes = workers.values().flatten().map(|worker| worker.planned.0).sum();
        let peak_bytes = workers.values().flatten().map(|worker| worker.peak.0).sum();
        activity.planned_bytes = activity.planned_bytes.max(planned_bytes);
        activity.peak_bytes = activity.peak_bytes.max(peak_bytes);
    }

    fn ended(&self, run: u64) {
        self.display.ended(run);
        self.state().workers.remove(&run);
    }
}
