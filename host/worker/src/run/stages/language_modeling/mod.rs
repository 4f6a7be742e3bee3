//! Stages `sft` and `pt`, whose loss is the cross-entropy of each row's labels.

mod accuracy;

use std::ops::Range;

use fthost_config::{Settings, Stage};
use fthost_data::{Datasets, TokenFile};
use fthost_engine::{BatchSize, Engine, EvalTotals, MetricSums, Metrics, Objective, TrainPass};
use fthost_types::Result;

use self::accuracy::evaluate_with_accuracy;
use super::{Evaluation, MetricNames, StageRunner, StepReport};
use crate::run::context::RunContext;
use crate::run::data_loader::{TokenBatch, eval_batches};

pub fn metric_names(settings: &Settings) -> MetricNames {
    let mut evaluation = Vec::new();
    if settings.data.stage == Stage::Pt {
        evaluation.push("perplexity");
    }
    if settings.evaluation.computes_accuracy {
        evaluation.push("accuracy");
    }
    MetricNames { evaluation, plotted: Vec::new() }
}

pub struct LanguageModeling<'a> {
    run: RunContext<'a>,
    data: &'a Datasets,
    objective: &'static dyn Objective,
}

impl<'a> LanguageModeling<'a> {
    pub fn new(run: RunContext<'a>, data: &'a Datasets, objective: &'static dyn Objective) -> Self {
        Self { run, data, objective }
    }
}

/// Counts the labels that are predicted, which are all but those in the first position of a row.
fn count_predicted_labels(file: &TokenFile, rows: Range<u64>) -> Result<u64> {
    let mut count = 0;
    for index in rows {
        count += file.read(file.row(index)?)?.labels.iter().skip(1).flatten().count() as u64;
    }
    Ok(count)
}

impl StageRunner for LanguageModeling<'_> {
    fn accumulate_gradient(&mut self, engine: &mut Engine, rows: &[u64], pass: TrainPass) -> Result<StepReport> {
        let batch = TokenBatch::new(self.run.settings, &self.data.train, rows.iter().copied())?;
        engine.forward_backward(&batch, self.objective, pass)?;
        Ok(StepReport {
            tokens: batch.tokens(),
            has_loss: batch.rows.iter().any(|row| row.labels > 0),
            metrics: MetricSums::default(),
        })
    }

    fn evaluate(&mut self, engine: &mut Engine, rows: Range<u64>) -> Result<Option<Evaluation>> {
        let file = &self.data.eval;
        if self.run.settings.evaluation.computes_accuracy {
            return evaluate_with_accuracy(self.run, engine, file, rows);
        }
        let batches = eval_batches(rows.clone()).map(|batch| TokenBatch::new(self.run.settings, file, batch));
        let totals = engine.evaluate(batches, self.objective, || self.run.worker.link.stop_requested())?;
        let Some(EvalTotals { loss_sum, micro_batches }) = totals else { return Ok(None) };
        let size = BatchSize { rows: rows.end - rows.start, labels: count_predicted_labels(file, rows)? };
        let mut metrics = MetricSums::default();
        metrics.add_many("loss", loss_sum, self.objective.denominator(size));
        Ok(Some(Evaluation { metrics, micro_batches }))
    }

    fn derive_metrics(&self, means: &mut Metrics) {
        if let Some(loss) = means.get("loss") {
            means.extend(self.objective.metrics(*loss));
        }
    }
}
