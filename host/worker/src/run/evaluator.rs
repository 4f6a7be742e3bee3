//! Rank 0's evaluations and predictions: it has all ranks measure each dataset, and then names the metrics.

use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::ops::Range;
use std::time::Instant;

use fthost_data::EvalSet;
use fthost_engine::{MetricSums, Metrics};
use fthost_files::Staging;
use fthost_protocol::EvalEntry;
use fthost_types::Result;
use serde_json::{Value, json};

use super::context::{RunContext, diverged, predictions_file_error};
use super::ranks::{Measurement, RankDriver};
use super::stages::Evaluation;
use crate::metrics::PREDICTIONS_FILE;

/// One measurement of all the evaluation rows.
struct Measured {
    /// The metrics of all rows, such as `loss`, and those of each dataset, such as `NAME_loss`.
    metrics: Metrics,
    rows: u64,
    batches: u32,
    seconds: f64,
}

/// What the model predicted for all the evaluation rows.
pub struct Predictions {
    measured: Measured,
    /// An unlinked file with the lines of [`PREDICTIONS_FILE`].
    lines: File,
}

/// Puts `prefix` before each name, and leaves out any metric that is not finite, which JSON cannot hold.
pub fn finite_with_prefix(prefix: &str, metrics: &Metrics) -> Metrics {
    let finite = metrics.iter().filter(|(_, value)| value.is_finite());
    finite.map(|(name, value)| (format!("{prefix}{name}"), *value)).collect()
}

impl Predictions {
    /// The metrics without the timings.
    pub fn scores(&self) -> Metrics {
        finite_with_prefix("predict_", &self.measured.metrics)
    }

    /// The contents of `predict_results.json`.
    pub fn results(&self) -> Value {
        let Measured { rows, batches, seconds, .. } = self.measured;
        let mut results = json!(self.scores());
        results["predict_runtime"] = seconds.into();
        results["predict_samples_per_second"] = (rows as f64 / seconds).into();
        results["predict_steps_per_second"] = (f64::from(batches) / seconds).into();
        results
    }

    /// Stages [`PREDICTIONS_FILE`].
    pub fn write(&self, staging: &Staging) -> Result<()> {
        (&self.lines).rewind().map_err(predictions_file_error)?;
        staging.write(PREDICTIONS_FILE, |out| io::copy(&mut &self.lines, out).map(drop))
    }
}

/// Each method returns `None` if the run was asked to stop meanwhile.
pub struct Evaluator<'a> {
    run: RunContext<'a>,
    /// The replies of the latest evaluation, with its step. Predicting with the same adapter would only repeat them.
    latest_replies: Option<(u64, Predictions)>,
}

impl<'a> Evaluator<'a> {
    pub fn new(run: RunContext<'a>) -> Self {
        Self { run, latest_replies: None }
    }

    /// Evaluates the model as it is after `step`.
    pub fn evaluate(&mut self, driver: &mut RankDriver, step: u64, epoch: f64) -> Result<Option<EvalEntry>> {
        let Some(measured) = measure(driver, Measurement::Evaluate, &mut io::sink())? else { return Ok(None) };
        let Measured { mut metrics, rows, batches, mut seconds } = measured;
        let eval_loss = metrics.remove("loss").unwrap_or(f64::NAN);
        if !eval_loss.is_finite() {
            return Err(diverged(step, &format!("the evaluation loss is {eval_loss}")));
        }
        if self.run.settings.evaluation.generates_in_evaluations {
            let Some(replies) = predict_into_file(driver, Measurement::Generate)? else { return Ok(None) };
            metrics.extend(replies.measured.metrics.clone());
            seconds += replies.measured.seconds;
            self.latest_replies = Some((step, replies));
        }
        Ok(Some(EvalEntry {
            step,
            epoch,
            eval_loss,
            eval_runtime: seconds,
            eval_samples_per_second: rows as f64 / seconds,
            eval_steps_per_second: f64::from(batches) / seconds,
            metrics: finite_with_prefix("eval_", &metrics),
        }))
    }

    /// Does `do_predict`. Every rank must hold the adapter as it was after `step`.
    pub fn predict(&mut self, driver: &mut RankDriver, step: u64) -> Result<Option<Predictions>> {
        if let Some((_, replies)) = self.latest_replies.take_if(|(evaluated, _)| *evaluated == step) {
            return Ok(Some(replies));
        }
        let generates = self.run.settings.evaluation.generates;
        predict_into_file(driver, if generates { Measurement::Generate } else { Measurement::Predict })
    }
}

fn predict_into_file(driver: &mut RankDriver, measurement: Measurement) -> Result<Option<Predictions>> {
    let mut out = BufWriter::new(tempfile::tempfile().map_err(predictions_file_error)?);
    let Some(measured) = measure(driver, measurement, &mut out)? else { return Ok(None) };
    let lines = out.into_inner().map_err(|cause| predictions_file_error(cause.into_error()))?;
    Ok(Some(Predictions { measured, lines }))
}

/// Takes a measurement of every evaluation row. With several datasets, the whole is merged from their parts if the
/// stage allows that, and is otherwise measured too.
fn measure(driver: &mut RankDriver, measurement: Measurement, out: &mut dyn io::Write) -> Result<Option<Measured>> {
    let started = Instant::now();
    let (rows, sets) = driver.rows_to_measure(measurement)?;
    let named = |set: &EvalSet| (Some(set.name.clone()), set.rows.clone());
    let parts: Vec<(Option<String>, Range<u64>)> =
        if sets.is_empty() { vec![(None, 0..rows)] } else { sets.iter().map(named).collect() };
    let measures_whole_apart = parts.len() > 1 && driver.stage.couples_rows();

    let mut metrics = Metrics::new();
    let mut all_sums = MetricSums::default();
    let mut batches = 0;
    for (dataset, rows) in parts.into_iter().filter(|(_, rows)| !rows.is_empty()) {
        let Some(Evaluation { metrics: sums, micro_batches }) = driver.measure(measurement, rows, out)? else {
            return Ok(None);
        };
        if let Some(dataset) = dataset {
            metrics.extend(finite_with_prefix(&format!("{dataset}_"), &driver.means(&sums)));
        }
        all_sums.merge(&sums);
        batches += micro_batches;
    }
    if measures_whole_apart {
        let Some(whole) = driver.measure(measurement, 0..rows, &mut io::sink())? else { return Ok(None) };
        all_sums = whole.metrics;
        batches += whole.micro_batches;
    }
    metrics.extend(driver.means(&all_sums));
    Ok(Some(Measured { metrics, rows, batches, seconds: started.elapsed().as_secs_f64() }))
}
