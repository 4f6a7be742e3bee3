//! The final metrics of a run, in the three files that transformers writes.

use std::io::Write;

use fthost_engine::Objective;
use fthost_files::{OutputDir, Staging};
use fthost_protocol::EvalEntry;
use fthost_types::{Reason, Result};
use serde_json::{Map, Value, json};

use super::logger::{RUN_PLOTS, plot_name};

const TRAIN_RESULTS: &str = "train_results.json";
const EVAL_RESULTS: &str = "eval_results.json";
const ALL_RESULTS: &str = "all_results.json";

/// Stages `train_results.json` and `eval_results.json` if there is anything to put in them, and `all_results.json`,
/// which holds both.
pub fn write_results(
    staging: &Staging,
    objective: &dyn Objective,
    train_results: Option<&Value>,
    evaluation: Option<EvalEntry>,
) -> Result<()> {
    let eval_results = evaluation.map(|entry| eval_results(entry, objective));
    let mut all_results = Map::new();
    // Training's values come second, so that they win where both have a key, such as `epoch`.
    for (name, results) in [(EVAL_RESULTS, eval_results.as_ref()), (TRAIN_RESULTS, train_results)] {
        let Some(results) = results else { continue };
        staging.write(name, |out| writeln!(out, "{results:#}"))?;
        all_results.extend(results.as_object().cloned().unwrap_or_default());
    }
    staging.write(ALL_RESULTS, |out| writeln!(out, "{:#}", Value::Object(all_results)))
}

fn eval_results(entry: EvalEntry, objective: &dyn Objective) -> Value {
    let mut results = json!(entry);
    if let Some(results) = results.as_object_mut() {
        results.remove("step");
    }
    for (name, value) in objective.metrics(entry.eval_loss) {
        results[format!("eval_{name}")] = value.into();
    }
    results
}

/// Returns the final metrics of the training whose result is in `output`, if there is one.
pub fn read_train_results(output: &OutputDir) -> Option<Value> {
    output.folder.open(TRAIN_RESULTS).and_then(|file| file.json(Reason::BadFile)).ok()
}

/// Removes an earlier run's plots and evaluation from `output`, unless this run has just written files of those names.
pub fn remove_stale_files(output: &OutputDir, written_plots: &[String], has_evaluation: bool) {
    for name in RUN_PLOTS.map(plot_name) {
        if !written_plots.contains(&name) {
            output.remove_file(&name);
        }
    }
    if !has_evaluation {
        output.remove_file(EVAL_RESULTS);
    }
}
