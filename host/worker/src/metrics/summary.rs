//! The final metrics of a run, in the files that transformers writes.

use std::io::Write;

use fthost_files::{OutputDir, Staging};
use fthost_protocol::EvalEntry;
use fthost_types::{Reason, Result};
use serde_json::{Map, Value, json};

use super::logger::is_plot_of_run;

const TRAIN_RESULTS: &str = "train_results.json";
const EVAL_RESULTS: &str = "eval_results.json";
const PREDICT_RESULTS: &str = "predict_results.json";
const ALL_RESULTS: &str = "all_results.json";
/// This file has a line for each row that `do_predict` predicted.
pub const PREDICTIONS_FILE: &str = "generated_predictions.jsonl";

/// The final metrics of one adapter. Each part is a JSON object, and has a file of its own.
#[derive(Default)]
pub struct Results {
    pub training: Option<Value>,
    pub evaluation: Option<Value>,
    pub prediction: Option<Value>,
}

impl Results {
    /// Returns the parts that are in `output`.
    pub fn read(output: &OutputDir) -> Self {
        let read = |name| output.folder.open(name).and_then(|file| file.json(Reason::BadFile)).ok();
        Self { training: read(TRAIN_RESULTS), evaluation: read(EVAL_RESULTS), prediction: read(PREDICT_RESULTS) }
    }

    pub fn set_evaluation(&mut self, entry: &EvalEntry) {
        let mut results = json!(entry);
        if let Some(results) = results.as_object_mut() {
            results.remove("step");
        }
        self.evaluation = Some(results);
    }

    /// Stages the file of each part that is present, and `all_results.json`, which holds them all.
    pub fn write(&self, staging: &Staging) -> Result<()> {
        let mut all_results = Map::new();
        // Training's values come last, so that they win where two parts have a key, such as `epoch`.
        let parts =
            [(PREDICT_RESULTS, &self.prediction), (EVAL_RESULTS, &self.evaluation), (TRAIN_RESULTS, &self.training)];
        for (name, results) in parts {
            let Some(results) = results else { continue };
            staging.write(name, |out| writeln!(out, "{results:#}"))?;
            all_results.extend(results.as_object().cloned().unwrap_or_default());
        }
        staging.write(ALL_RESULTS, |out| writeln!(out, "{:#}", Value::Object(all_results)))
    }

    /// Removes an earlier evaluation and prediction from `output`, where these results have none in their place.
    pub fn remove_others(&self, output: &OutputDir) {
        if self.evaluation.is_none() {
            output.remove_file(EVAL_RESULTS);
        }
        if self.prediction.is_none() {
            output.remove_file(PREDICT_RESULTS);
            output.remove_file(PREDICTIONS_FILE);
        }
    }
}

/// Removes an earlier run's plots from `output`, unless this run has just written files of those names.
pub fn remove_stale_plots(output: &OutputDir, written: &[String]) -> Result<()> {
    let is_stale = |name: &str| is_plot_of_run(name) && !written.iter().any(|plot| plot == name);
    for name in output.list(|name| is_stale(name).then(|| name.to_owned()))? {
        output.remove_file(&name);
    }
    Ok(())
}
