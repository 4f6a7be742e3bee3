//! The engine's calls that look at several ids for each predicted label: the likeliest ones, or weighted targets.

use fthost_model::{Noise, RowSeed};
use fthost_types::{Policy, Result, ScoredRow, SoftTargets};

use super::{Engine, NO_DROPOUT, TrainPass, with_inputs};
use crate::objectives::Sft;
use crate::rows::{Row, RowLogProbs, RowSize, Rows};

/// What the model predicted in the place of each predicted label of one row.
#[derive(Clone, Debug, Default)]
pub struct RowPredictions {
    /// The log-probability of each label.
    pub log_probs: Vec<f32>,
    /// The likeliest ids come first, and the lower id comes first among equals.
    pub top_ids: Vec<u32>, // [labels, k]
    pub top_log_probs: Vec<f32>, // [labels, k]
}

/// Rows whose labels are their own tokens, at the positions that they list.
pub struct ScoredRows<'a>(pub &'a [ScoredRow]);

impl Rows for ScoredRows<'_> {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn size(&self, index: usize) -> RowSize {
        RowSize { tokens: self.0[index].tokens.len(), labels: self.0[index].positions.len() }
    }

    fn read(&self, index: usize) -> Result<Row> {
        let ScoredRow { tokens, positions } = &self.0[index];
        let mut labels = vec![None; tokens.len()];
        for position in positions {
            labels[*position as usize] = Some(tokens[*position as usize]);
        }
        Ok(Row { ids: tokens.clone(), labels, ..Row::default() })
    }
}

/// How [`Engine::run_targets`] treats its rows.
struct TargetsPass {
    policy: Policy,
    temperature: f32,
    /// The seed of the first row's dropout and noise. Only a pass that adds a gradient has one.
    first_row: Option<RowSeed>,
}

impl Engine<'_> {
    /// Works like [`Self::log_probs`], and also finds the `top_k` likeliest ids in the place of each label.
    ///
    /// Every plan has room for a `top_k` of 1. That of a workload that samples has room for up to
    /// [`MAX_IDS_PER_TOKEN`](fthost_backend::MAX_IDS_PER_TOKEN).
    pub fn predictions(
        &mut self,
        rows: &dyn Rows,
        policy: Policy,
        temperature: f32,
        top_k: usize,
    ) -> Result<Vec<Option<RowPredictions>>> {
        let shard = self.shard(rows);
        let blank = shard.blank_log_probs().into_iter();
        let mut by_row: Vec<_> = blank.map(|own| own.map(|_| RowPredictions::default())).collect();
        self.state.with_policy(self.device, self.model, policy, |device, bindings| {
            for indices in &shard.micro_batches {
                // Log-probabilities do not depend on the objective, so any will do.
                let micro_batch = shard.read(indices, &Sft, 1.0, NO_DROPOUT)?;
                let (top, log_probs) = with_inputs(device, &micro_batch, temperature, |device, inputs| {
                    let top = self.model.forward_top_k(device, bindings, inputs, &self.strategy, top_k)?;
                    Ok((top, device.read(inputs.log_probs)?))
                })?;
                let mut start = 0;
                for (index, log_probs) in indices.iter().zip(micro_batch.split_by_row(log_probs)) {
                    let end = start + log_probs.len() * top_k;
                    let top_ids = top.ids[start..end].to_vec();
                    let top_log_probs = top.log_probs[start..end].to_vec();
                    by_row[*index] = Some(RowPredictions { log_probs, top_ids, top_log_probs });
                    start = end;
                }
            }
            Ok(())
        })?;
        Ok(by_row)
    }

    /// Returns the log-probabilities of the `targets` of this rank's rows, without dropout or gradients.
    ///
    /// `targets` has an entry for each row, in which every predicted label has the same number of targets, up to
    /// [`MAX_IDS_PER_TOKEN`](fthost_backend::MAX_IDS_PER_TOKEN). The plan must be that of a workload that samples.
    pub fn target_log_probs(
        &mut self,
        rows: &dyn Rows,
        targets: &[SoftTargets],
        policy: Policy,
        temperature: f32,
    ) -> Result<Vec<RowLogProbs>> {
        self.run_targets(rows, targets, TargetsPass { policy, temperature, first_row: None })
    }

    /// Works like [`Self::target_log_probs`], and adds the gradient of `-Σ weight · log p(target)` to the accumulated
    /// one. The loss that the next optimizer step reports does not include it.
    pub fn forward_backward_targets(
        &mut self,
        rows: &dyn Rows,
        targets: &[SoftTargets],
        pass: TrainPass,
    ) -> Result<Vec<RowLogProbs>> {
        let first_row = Some(RowSeed { seed: pass.seed, step: pass.step, row: self.pending_rows });
        self.pending_rows += rows.count() as u64;
        let pass = TargetsPass { policy: Policy::Current, temperature: pass.temperature, first_row };
        self.run_targets(rows, targets, pass)
    }

    fn run_targets(&mut self, rows: &dyn Rows, targets: &[SoftTargets], pass: TargetsPass) -> Result<Vec<RowLogProbs>> {
        let shard = self.shard(rows);
        let trains = pass.first_row.is_some();
        let mut by_row = shard.blank_log_probs();
        self.state.with_policy(self.device, self.model, pass.policy, |device, bindings| {
            for indices in &shard.micro_batches {
                // The labels only say which tokens are scored, so any objective will do.
                let micro_batch = shard.read(indices, &Sft, 1.0, pass.first_row.unwrap_or(NO_DROPOUT))?;
                let mut joined = SoftTargets::default();
                for index in indices {
                    joined.ids.extend(&targets[*index].ids);
                    joined.weights.extend(&targets[*index].weights);
                }
                let log_probs = with_inputs(device, &micro_batch, pass.temperature, |device, inputs| {
                    inputs.noise = if trains { self.noise } else { Noise::NONE };
                    self.model.score_targets(device, bindings, inputs, &self.strategy, &joined, trains)
                })?;
                let mut log_probs = log_probs.into_iter();
                for index in indices {
                    by_row[*index] = Some(log_probs.by_ref().take(targets[*index].ids.len()).collect());
                }
            }
            Ok(())
        })?;
        Ok(by_row)
    }
}
