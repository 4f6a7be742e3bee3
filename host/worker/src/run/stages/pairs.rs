//! Stages `dpo` and `rm`, whose rows are pairs of a chosen and a rejected reply.

use std::io::Write;
use std::ops::Range;

use fthost_config::{Settings, Stage};
use fthost_data::Datasets;
use fthost_engine::{Dpo, Engine, GroupObjective, GroupTotals, RewardModel, TrainPass};
use fthost_files::Staging;
use fthost_types::{F32Bits, PreferenceLoss, Result};
use serde_json::json;

use super::{Evaluation, MetricNames, StageRunner, StepReport};
use crate::run::context::{RunContext, predictions_file_error};
use crate::run::data_loader::TokenBatch;
use crate::run::group_batch::{GroupBatch, visit_batches};
use crate::run::reference::ReferenceScores;

pub fn metric_names(settings: &Settings) -> MetricNames {
    if settings.data.stage == Stage::Rm {
        return MetricNames { evaluation: vec!["accuracy"], plotted: Vec::new() };
    }
    let mut evaluation = vec!["rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins"];
    evaluation.extend(["logps/chosen", "logps/rejected", "logits/chosen", "logits/rejected"]);
    if settings.preference.dpo.loss == PreferenceLoss::Orpo {
        evaluation.extend(["sft_loss", "odds_ratio_loss"]);
    }
    MetricNames { evaluation, plotted: vec!["rewards/accuracies"] }
}

pub struct PairStage<'a> {
    pub run: RunContext<'a>,
    pub data: &'a Datasets,
    pub reference: ReferenceScores<'a>,
}

impl PairStage<'_> {
    /// Calls `pass` with the stage's objective on these `pairs`.
    fn with_objective(
        &mut self,
        engine: &mut Engine,
        pairs: &TokenBatch,
        pass: impl FnOnce(&mut Engine, &dyn GroupObjective) -> Result<GroupTotals>,
    ) -> Result<GroupTotals> {
        let Settings { data, preference, .. } = self.run.settings;
        if data.stage == Stage::Rm {
            return pass(engine, &RewardModel);
        }
        let reference = if preference.uses_reference { self.reference.of(engine, pairs)? } else { Vec::new() };
        pass(engine, &Dpo { config: preference.dpo, reference: &reference, label_weights: None, logs_logits: true })
    }

    /// Evaluates `rows`, and gives `on_batch` this rank's totals of each batch.
    fn evaluate_with(
        &mut self,
        engine: &mut Engine,
        rows: Range<u64>,
        mut on_batch: impl FnMut(&GroupTotals) -> Result<()>,
    ) -> Result<Option<Evaluation>> {
        let mut own = Evaluation::default();
        let is_complete = visit_batches(self.run, &self.data.eval, rows, |batch| {
            let pairs = &batch.sequences();
            let totals =
                self.with_objective(engine, pairs, |engine, objective| engine.evaluate_groups(pairs, objective, 1.0))?;
            own.add(&totals);
            on_batch(&totals)
        })?;
        is_complete.then(|| own.all_reduce(&self.run.worker.group)).transpose()
    }
}

impl StageRunner for PairStage<'_> {
    fn accumulate_gradient(&mut self, engine: &mut Engine, rows: &[u64], pass: TrainPass) -> Result<StepReport> {
        let pairs = &GroupBatch::new(&self.data.train, rows)?.sequences();
        let totals = self.with_objective(engine, pairs, |engine, objective| {
            engine.forward_backward_groups(pairs, objective, rows.len() as f64, pass)
        })?;
        let metrics = totals.metrics.all_reduce(&self.run.worker.group)?;
        Ok(StepReport { tokens: pairs.tokens(), has_loss: true, metrics })
    }

    fn evaluate(&mut self, engine: &mut Engine, rows: Range<u64>) -> Result<Option<Evaluation>> {
        self.evaluate_with(engine, rows, |_| Ok(()))
    }

    /// Writes a reward model's two rewards of each pair, to two decimals as LLaMA-Factory does.
    fn predict(&mut self, engine: &mut Engine, rows: Range<u64>, out: &mut dyn Write) -> Result<Option<Evaluation>> {
        let group = &self.run.worker.group;
        self.evaluate_with(engine, rows, |totals| {
            let reward_of = |values: &Option<Vec<f32>>| Some(F32Bits::from(*values.as_ref()?.first()?));
            let by_rank: Vec<Vec<_>> = group.all_gather(totals.outputs.iter().map(reward_of).collect())?;
            let rounded = |sequence: usize| {
                let reward = by_rank.iter().find_map(|rewards| rewards[sequence])?;
                Some((f64::from(f32::from(reward)) * 100.0).round() / 100.0)
            };
            for chosen in (0..totals.outputs.len()).step_by(2) {
                let line = json!({ "chosen": rounded(chosen), "rejected": rounded(chosen + 1) });
                writeln!(out, "{line}").map_err(predictions_file_error)?;
            }
            Ok(())
        })
    }

    fn save(&self, checkpoint: &Staging) -> Result<()> {
        self.reference.save(checkpoint)
    }
}
