//! The trait through which the run's loop trains, evaluates and predicts, whatever the stage.

use std::io::Write;
use std::ops::Range;

use fthost_engine::{Engine, GroupTotals, MetricSums, Metrics, ProcessGroup, TrainPass};
use fthost_files::Staging;
use fthost_types::{Error, Reason, Result};

/// What a stage says about the rows of one step, over all ranks. The loss itself comes from the optimizer step.
pub struct StepReport {
    /// The number of tokens in the rows, with a label or without.
    pub tokens: u64,
    /// Whether the rows had anything to train on.
    pub has_loss: bool,
    /// The stage's own metrics, such as `rewards/chosen`. The loop averages them over the logging interval.
    pub metrics: MetricSums,
}

/// What a stage measured on some evaluation rows, over all ranks.
#[derive(Default)]
pub struct Evaluation {
    /// `loss` and the stage's own metrics. The loop puts `eval_` or `predict_` before each name.
    pub metrics: MetricSums,
    pub micro_batches: u32,
}

impl Evaluation {
    /// Adds this rank's `totals` of one batch.
    pub fn add(&mut self, totals: &GroupTotals) {
        self.metrics.merge(&totals.metrics);
        self.micro_batches += totals.micro_batches;
    }

    /// Returns the sums over all ranks.
    pub fn all_reduce(&self, group: &ProcessGroup) -> Result<Self> {
        let micro_batches = group.all_gather(self.micro_batches)?.into_iter().sum();
        Ok(Self { metrics: self.metrics.all_reduce(group)?, micro_batches })
    }
}

/// The names of a stage's metrics, which are known from the config alone.
pub struct MetricNames {
    /// What an evaluation gives besides `loss`, without `eval_`. It includes the derived metrics.
    pub evaluation: Vec<&'static str>,
    /// The training metrics that `plot_loss` draws besides `loss`.
    pub plotted: Vec<&'static str>,
}

/// Every rank makes the same calls in the same order, so a method may use collectives. The exceptions say so.
pub trait StageRunner {
    /// Adds the loss and the gradient of the training rows with these indices to the engine's. The loop then takes the
    /// optimizer step.
    fn accumulate_gradient(&mut self, engine: &mut Engine, rows: &[u64], pass: TrainPass) -> Result<StepReport>;

    /// Evaluates a range of the evaluation rows. Every rank returns `None` if any of them was asked to stop meanwhile.
    fn evaluate(&mut self, engine: &mut Engine, rows: Range<u64>) -> Result<Option<Evaluation>>;

    /// Whether a row's loss depends on the rows that are evaluated with it. The evaluations of several ranges then do
    /// not add up to that of the whole.
    fn couples_rows(&self) -> bool {
        false
    }

    /// Adds the metrics that follow from the `means` of others, such as the perplexity from `loss`. The loop calls this
    /// for each log entry, on any rank, and the means of training steps need not have `loss`.
    fn derive_metrics(&self, _means: &mut Metrics) {}

    /// Does `do_predict` where that is not generation. It evaluates `rows`, and writes a line of
    /// `generated_predictions.jsonl` for each of them to `out`. Only the `out` of rank 0 is kept.
    fn predict(&mut self, _engine: &mut Engine, _rows: Range<u64>, _out: &mut dyn Write) -> Result<Option<Evaluation>> {
        Err(Error::failed(Reason::Internal, "this stage predicts only by generation"))
    }

    /// Adds the stage's own files to a checkpoint. Only rank 0 calls this.
    fn save(&self, _checkpoint: &Staging) -> Result<()> {
        Ok(())
    }
}
