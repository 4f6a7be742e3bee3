//! The reference model's log-probabilities, for DPO and KTO. They never change, so each is computed once.
//!
//! Without `ref_model`, the reference is the policy with its adapter switched off, and a sequence is scored when a step
//! or an evaluation first needs it. A `ref_model` scores all that the run will need before the policy is loaded.
//!
//! Rank 0 alone keeps the scores, and tells the other ranks those of each batch.

mod ref_model;
mod store;

use fthost_data::{Datasets, RowEntry};
use fthost_engine::{Engine, Rows};
use fthost_files::Staging;
use fthost_types::{Error, Policy, Reason, Result};

pub use self::ref_model::RefModelScoring;
pub use self::store::SCORES_FILE;
use self::store::{ScoreStore, SequenceKey};
use super::context::RunContext;
use super::data_loader::TokenBatch;
use super::resumable::Resumable;

/// The ranks exchange the scores of no more sequences than this at a time.
const SEQUENCES_PER_EXCHANGE: usize = 2048;

pub struct ReferenceScores<'a> {
    run: RunContext<'a>,
    /// Only rank 0 of a run with a reference has a store.
    store: Option<ScoreStore>,
}

impl<'a> ReferenceScores<'a> {
    /// Starts with the scores of the checkpoint that the run resumes, if there is one.
    pub fn new(run: RunContext<'a>, data: &Datasets, resumed: Option<&Resumable>) -> Result<Self> {
        let RunContext { worker, settings, .. } = run;
        if !settings.preference.uses_reference || !worker.group.is_leader() {
            return Ok(Self { run, store: None });
        }
        let saved = resumed.and_then(|resumable| resumable.reference_scores.as_ref());
        if let (Some(resumable), None) = (resumed, saved) {
            let folder = &resumable.folder;
            run.notice(format!(
                "{folder}: has no {SCORES_FILE}, so rows are scored again, which may round differently"
            ));
        }
        let sequences = 2 * (data.train.rows() + data.eval.rows());
        Ok(Self { run, store: Some(ScoreStore::new(sequences, settings.model.precision, saved)?) })
    }

    /// Returns the summed log-probability of each of `sequences` under the reference. `engine` is the policy's.
    pub fn of(&mut self, engine: &mut Engine, sequences: &TokenBatch) -> Result<Vec<f64>> {
        let has_ref_model = self.run.settings.preference.ref_model.is_some();
        self.get_or_score(sequences, |unscored| {
            if has_ref_model {
                return Err(Error::failed(Reason::Internal, "a row was reached that ref_model has not scored"));
            }
            engine.summed_log_probs(unscored, Policy::Base)
        })
    }

    /// Returns the score of each of `sequences`, and calls `score` on every rank for those that have none yet.
    fn get_or_score(
        &mut self,
        sequences: &TokenBatch,
        mut score: impl FnMut(&TokenBatch) -> Result<Vec<f64>>,
    ) -> Result<Vec<f64>> {
        let mut scores = Vec::with_capacity(sequences.count());
        for entries in sequences.rows.chunks(SEQUENCES_PER_EXCHANGE) {
            let known = self.look_up(&sequences.with_rows(entries.to_vec()))?;
            let is_unscored = |(entry, known): (&RowEntry, &Option<f64>)| known.is_none().then_some(*entry);
            let unscored = sequences.with_rows(entries.iter().zip(&known).filter_map(is_unscored).collect());
            let fresh = if unscored.rows.is_empty() { Vec::new() } else { score(&unscored)? };
            if let Some(store) = &mut self.store {
                for (index, score) in fresh.iter().enumerate() {
                    store.insert(SequenceKey::of(&unscored.read(index)?), *score)?;
                }
            }
            let mut fresh = fresh.into_iter();
            scores.extend(known.into_iter().filter_map(|known| known.or_else(|| fresh.next())));
        }
        Ok(scores)
    }

    /// Returns on every rank what rank 0 has stored for each of `sequences`.
    fn look_up(&self, sequences: &TokenBatch) -> Result<Vec<Option<f64>>> {
        // JSON cannot carry a float that is not finite, so a score travels as its bits.
        let mut stored = Vec::new();
        if let Some(store) = &self.store {
            for index in 0..sequences.count() {
                stored.push(store.get(SequenceKey::of(&sequences.read(index)?))?.map(f64::to_bits));
            }
        }
        Ok(self.run.worker.group.broadcast(stored)?.into_iter().map(|bits| bits.map(f64::from_bits)).collect())
    }

    /// Adds the scores so far to a checkpoint, if the run has a reference.
    pub fn save(&self, checkpoint: &Staging) -> Result<()> {
        match &self.store {
            Some(store) => checkpoint.write(SCORES_FILE, |out| store.save(out)),
            None => Ok(()),
        }
    }
}
