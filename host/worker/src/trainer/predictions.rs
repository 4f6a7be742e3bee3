//! A trainer's `score-tokens` and `rewards`. A row that another rank scored stays empty in a reply.

use fthost_engine::{RowLogProbs, RowPredictions, ScoredRows};
use fthost_protocol::{MAX_IDS_PER_CALLED_TOKEN, Reply};
use fthost_types::{F32Bits, Policy, Result, ScoredRow, TokenScores};

use super::Trainer;

const _: () = assert!(MAX_IDS_PER_CALLED_TOKEN <= fthost_backend::MAX_IDS_PER_TOKEN);

fn bits(values: impl IntoIterator<Item = f32>) -> Vec<F32Bits> {
    values.into_iter().map(F32Bits::from).collect()
}

pub(super) fn scores_reply(by_row: Vec<RowLogProbs>) -> Reply {
    Reply::Scores(by_row.into_iter().map(|log_probs| bits(log_probs.unwrap_or_default())).collect())
}

impl Trainer<'_> {
    pub(super) fn score_tokens(
        &mut self,
        rows: &[ScoredRow],
        top_k: usize,
        temperature: f32,
        policy: Policy,
    ) -> Result<Reply> {
        let mut scores = Vec::new();
        for row in self.engine.predictions(&ScoredRows(rows), policy, temperature, top_k)? {
            let RowPredictions { log_probs, top_ids, top_log_probs } = row.unwrap_or_default();
            scores.push(TokenScores { log_probs: bits(log_probs), top_ids, top_log_probs: bits(top_log_probs) });
        }
        Ok(Reply::TokenScores(scores))
    }

    pub(super) fn rewards(&mut self, sequences: Vec<Vec<u32>>, policy: Policy) -> Result<Reply> {
        let rows: Vec<_> = sequences.into_iter().map(|tokens| ScoredRow { tokens, positions: Vec::new() }).collect();
        let rewards = self.engine.rewards_under(&ScoredRows(&rows), policy)?;
        Ok(Reply::Scores(rewards.into_iter().map(bits).collect()))
    }
}
