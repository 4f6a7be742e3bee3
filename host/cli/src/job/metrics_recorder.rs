//! Keeps a job's figures and curves for the server, while its display shows them as ever.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fthost_broker::{Observer, Sighting};
use fthost_protocol::{Event, LogEntry};
use fthost_server::api::{Activity, Stream};
use fthost_server::limits::CURVES;
use fthost_types::Bytes;
use serde_json::{Value, json};

use crate::display::Display;

/// A line for each checkpoint that the job has saved or resumed, since its folder may hold uploaded ones too.
const CHECKPOINTS: &str = "checkpoints";

pub fn last_checkpoint() -> Option<String> {
    BufReader::new(File::open(CHECKPOINTS).ok()?)
        .lines()
        .map_while(Result::ok)
        .filter_map(|line| serde_json::from_str(&line).ok())
        .last()
}

fn append(name: &str) -> io::Result<File> {
    File::options().create(true).append(true).open(name)
}

struct State {
    curves: File,
    curves_bytes: Bytes,
    workers: HashMap<u64, Vec<Sighting>>,
    activity: Activity,
}

pub struct MetricsRecorder {
    display: Arc<Display>,
    state: Mutex<State>,
}

impl MetricsRecorder {
    pub fn new(display: Arc<Display>) -> io::Result<Self> {
        let curves = append(Stream::Curves.name())?;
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

    pub fn activity(&self) -> Activity {
        self.state().activity
    }

    pub fn workers(&self) -> Vec<u32> {
        self.state().workers.values().flatten().map(|worker| worker.pid).collect()
    }

    fn append_curve_point(&self, state: &mut State, run: u64, step: u64, mut metrics: Value) {
        metrics["run"] = run.into();
        metrics["step"] = step.into();
        let line = format!("{metrics}\n");
        let before = state.curves_bytes;
        state.curves_bytes = before + Bytes::from(line.len());
        if state.curves_bytes <= CURVES {
            // A curve is no reason to lose a run.
            let _ = state.curves.write_all(line.as_bytes());
        } else if before <= CURVES {
            self.display.print_line(&format!(
                "notice: the page's curves end here, at their limit of {CURVES}; trainer_log.jsonl goes on"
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
                let step = Some(progress.step);
                let total_steps = Some(progress.total_steps);
                let loss = progress.loss;
                state.activity = Activity { step, total_steps, loss, ..state.activity };
            }
            Event::Log(LogEntry::Train(entry)) => {
                self.append_curve_point(state, run, entry.step, json!({ "loss": entry.loss }))
            }
            Event::Log(LogEntry::Eval(entry)) => {
                self.append_curve_point(state, run, entry.step, json!({ "eval_loss": entry.eval_loss }))
            }
            Event::Metrics { step, metrics } => {
                state.activity = Activity {
                    step: Some(*step),
                    total_steps: None,
                    loss: metrics.get("loss").copied(),
                    ..state.activity
                };
                self.append_curve_point(state, run, *step, json!(metrics));
            }
            // Without its line, a restart goes on from the one before.
            Event::Checkpoint(path) => _ = append(CHECKPOINTS).map(|mut file| writeln!(file, "{}", json!(path))),
            _ => {}
        }
    }

    fn sighted(&self, run: u64, samples: Vec<Sighting>) {
        let State { workers, activity, .. } = &mut *self.state();
        workers.insert(run, samples);
        activity.planned_bytes =
            activity.planned_bytes.max(workers.values().flatten().map(|worker| worker.planned.0).sum());
        activity.peak_bytes = activity.peak_bytes.max(workers.values().flatten().map(|worker| worker.peak.0).sum());
    }

    fn ended(&self, run: u64) {
        self.display.ended(run);
        self.state().workers.remove(&run);
    }
}
