//! `compute_accuracy`: an evaluation whose one forward pass gives both the loss and the most likely tokens.

use std::ops::Range;

use fthost_data::TokenFile;
use fthost_engine::{Engine, MetricSums, RowPredictions, Rows};
use fthost_types::{Policy, Result};

use crate::run::context::RunContext;
use crate::run::data_loader::TokenBatch;
use crate::run::stages::Evaluation;

/// `loss` is the mean over all labels. `accuracy` is the mean over rows of each row's share of labels that are the most
/// likely token, as in LLaMA-Factory.
pub fn evaluate_with_accuracy(
    run: RunContext,
    engine: &mut Engine,
    file: &TokenFile,
    mut rows: Range<u64>,
) -> Result<Option<Evaluation>> {
    let RunContext { worker, settings, plan, .. } = run;
    // A batch is about one micro-batch for each rank, so its predictions take little memory, and a stop comes soon.
    let batch_tokens = plan.strategy.micro_batch_tokens * worker.group.rank_info.world_size;
    let mut sums = MetricSums::default();
    let mut own_batches = 0;
    while !rows.is_empty() && !worker.link.stop_requested() {
        let batch = TokenBatch::new(settings, file, take_rows(file, &mut rows, batch_tokens)?)?;
        let predictions = engine.predictions(&batch, Policy::Current, 1.0, 1)?;
        own_batches += u32::from(predictions.iter().any(Option::is_some));
        for (index, predicted) in predictions.iter().enumerate() {
            if let Some(predicted) = predicted {
                add_row(&mut sums, &batch.read(index)?.labels, predicted);
            }
        }
    }

    let batches_of_ranks = worker.group.all_gather(rows.is_empty().then_some(own_batches))?;
    let Some(micro_batches) = batches_of_ranks.into_iter().sum() else { return Ok(None) };
    Ok(Some(Evaluation { metrics: sums.all_reduce(&worker.group)?, micro_batches }))
}

/// Takes rows from the front of `rows` while they fit in `max_tokens`, and at least one.
fn take_rows(file: &TokenFile, rows: &mut Range<u64>, max_tokens: usize) -> Result<Range<u64>> {
    let first = rows.start;
    let mut tokens = 0;
    while !rows.is_empty() {
        tokens += file.row(rows.start)?.tokens;
        if tokens > max_tokens && rows.start > first {
            break;
        }
        rows.start += 1;
    }
    Ok(first..rows.start)
}

/// A row without a predicted label has no accuracy, and is left out of the mean.
fn add_row(sums: &mut MetricSums, labels: &[Option<u32>], predicted: &RowPredictions) {
    let count = predicted.log_probs.len();
    if count == 0 {
        return;
    }
    let log_prob: f64 = predicted.log_probs.iter().copied().map(f64::from).sum();
    sums.add_many("loss", -log_prob, count as u64);
    // Nothing predicts a row's first token.
    let labels = labels.iter().skip(1).flatten();
    let correct = labels.zip(&predicted.top_ids).filter(|(label, likeliest)| label == likeliest).count();
    sums.add("accuracy", correct as f64 / count as f64);
}
