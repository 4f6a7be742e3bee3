//! Stage `kto`, whose rows are single replies that are marked as desirable or not.
//!
//! Each row also has a mismatched sequence: its prompt with another row's reply. The KL divergence is estimated on
//! those of a whole step or a whole evaluation, so that no loss depends on micro-batches or on the number of devices.

use std::ops::Range;

use fthost_data::{Datasets, GroupKind};
use fthost_engine::{Engine, Kto, Metrics, TrainPass};
use fthost_files::Staging;
use fthost_types::{Policy, Result};

use super::{Evaluation, MetricNames, StageRunner, StepReport};
use crate::run::context::RunContext;
use crate::run::data_loader::TokenBatch;
use crate::run::group_batch::{GroupBatch, visit_batches};
use crate::run::reference::ReferenceScores;

const KL: &str = "kl";

pub fn metric_names() -> MetricNames {
    let mut evaluation = vec!["rewards/chosen", "rewards/rejected", "rewards/margins", KL];
    evaluation.extend(["logps/chosen", "logps/rejected", "logits/chosen", "logits/rejected"]);
    MetricNames { evaluation, plotted: vec!["rewards/chosen"] }
}

pub struct KtoStage<'a> {
    pub run: RunContext<'a>,
    pub data: &'a Datasets,
    pub reference: ReferenceScores<'a>,
}

/// One kind of sequence of a batch, with the reference's summed log-probability of each.
struct Scored<'a> {
    sequences: TokenBatch<'a>,
    reference: Vec<f64>,
}

struct KtoBatch<'a> {
    replies: Scored<'a>,
    mismatched: Scored<'a>,
    is_desirable: Vec<bool>,
}

/// The sums over all the rows of a step or an evaluation on which each row's loss depends.
#[derive(Default)]
struct SharedTerms {
    rows: u64,
    desirable_rows: u64,
    /// The log-probabilities of the mismatched sequences under the policy, minus those under the reference.
    log_ratio: f64,
}

impl SharedTerms {
    fn add(&mut self, engine: &mut Engine, batch: &KtoBatch) -> Result<()> {
        let policy = engine.summed_log_probs(&batch.mismatched.sequences, Policy::Current)?;
        for (policy, reference) in policy.into_iter().zip(&batch.mismatched.reference) {
            self.log_ratio += policy - reference;
        }
        self.rows += batch.is_desirable.len() as u64;
        self.desirable_rows += batch.is_desirable.iter().filter(|is_desirable| **is_desirable).count() as u64;
        Ok(())
    }

    fn kl(&self) -> f64 {
        Kto::estimate_kl(self.log_ratio, self.rows)
    }
}

impl KtoStage<'_> {
    fn with_reference<'b>(&mut self, engine: &mut Engine, batch: &GroupBatch<'b>) -> Result<KtoBatch<'b>> {
        let sequences = batch.sequences();
        let reference = self.reference.of(engine, &sequences)?;
        let every_second = |first| Scored {
            sequences: sequences.with_rows(sequences.rows.iter().copied().skip(first).step_by(2).collect()),
            reference: reference.iter().copied().skip(first).step_by(2).collect(),
        };
        let is_desirable = batch.groups.iter().map(|row| row.group_kind() == Some(GroupKind::Desirable)).collect();
        Ok(KtoBatch { replies: every_second(0), mismatched: every_second(1), is_desirable })
    }

    fn objective<'b>(&self, batch: &'b KtoBatch, shared: &SharedTerms) -> Kto<'b> {
        let preference = &self.run.settings.preference;
        Kto {
            beta: preference.dpo.beta,
            desirable_weight: preference.kto_chosen_weight,
            undesirable_weight: preference.kto_rejected_weight,
            sft_weight: Kto::sft_weight_of_row(preference.dpo.sft_weight, shared.rows, shared.desirable_rows),
            kl: shared.kl(),
            is_desirable: &batch.is_desirable,
            reference: &batch.replies.reference,
        }
    }
}

impl StageRunner for KtoStage<'_> {
    fn accumulate_gradient(&mut self, engine: &mut Engine, rows: &[u64], pass: TrainPass) -> Result<StepReport> {
        let batch = self.with_reference(engine, &GroupBatch::new(&self.data.train, rows)?)?;
        let mut shared = SharedTerms::default();
        shared.add(engine, &batch)?;
        let replies = &batch.replies.sequences;
        let totals =
            engine.forward_backward_groups(replies, &self.objective(&batch, &shared), rows.len() as f64, pass)?;
        let mut metrics = totals.metrics.all_reduce(&self.run.worker.group)?;
        metrics.add(KL, shared.kl());
        Ok(StepReport { tokens: replies.tokens(), has_loss: true, metrics })
    }

    /// A first pass reads the mismatched sequences, and a second one the replies.
    fn evaluate(&mut self, engine: &mut Engine, rows: Range<u64>) -> Result<Option<Evaluation>> {
        let mut shared = SharedTerms::default();
        let has_shared_terms = visit_batches(self.run, &self.data.eval, rows.clone(), |batch| {
            let batch = self.with_reference(engine, batch)?;
            shared.add(engine, &batch)
        })?;
        let mut own = Evaluation::default();
        let is_complete = has_shared_terms
            && visit_batches(self.run, &self.data.eval, rows, |batch| {
                let batch = self.with_reference(engine, batch)?;
                own.add(&engine.evaluate_groups(&batch.replies.sequences, &self.objective(&batch, &shared), 1.0)?);
                Ok(())
            })?;
        if !is_complete {
            return Ok(None);
        }
        let mut evaluation = own.all_reduce(&self.run.worker.group)?;
        evaluation.metrics.add(KL, shared.kl());
        Ok(Some(evaluation))
    }

    /// Each loss depends on the KL divergence, which is estimated over all the rows.
    fn couples_rows(&self) -> bool {
        true
    }

    fn derive_metrics(&self, means: &mut Metrics) {
        if let (Some(chosen), Some(rejected)) = (means.get("rewards/chosen"), means.get("rewards/rejected")) {
            means.insert("rewards/margins".to_owned(), chosen - rejected);
        }
    }

    fn save(&self, checkpoint: &Staging) -> Result<()> {
        self.reference.save(checkpoint)
    }
}
