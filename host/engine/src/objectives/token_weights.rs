//! A guest's own loss, which it gives as a weight for each token.

use fthost_types::{F32Bits, Result, WeightedExample};

use super::{BatchSize, LabelPosition, Objective};
use crate::rows::{Row, RowLogProbs, RowSize, Rows};

/// `loss = -Σ weight · log p(token)`. The examples are both the batch's rows and its objective: a token is a label
/// if its weight is not zero.
pub struct TokenWeights<'a>(pub &'a [WeightedExample]);

/// The length of an example up to its last weighted token. No later token can affect the loss.
fn needed_len(example: &WeightedExample) -> usize {
    example.weights.iter().rposition(|weight| *weight != 0.0).map_or(0, |last| last + 1)
}

impl TokenWeights<'_> {
    /// Spreads the labels' log-probabilities over all the tokens of each example, with zero for a token of no weight.
    /// An example that another rank scored stays empty.
    pub fn per_token(&self, log_probs: Vec<RowLogProbs>) -> Vec<Vec<F32Bits>> {
        let spread = |(example, log_probs): (&WeightedExample, RowLogProbs)| {
            let Some(log_probs) = log_probs else { return Vec::new() };
            let mut scores = vec![F32Bits::default(); example.tokens.len()];
            let labelled = (1..scores.len()).filter(|token| example.weights[*token] != 0.0);
            for (token, log_prob) in labelled.zip(log_probs) {
                scores[token] = log_prob.into();
            }
            scores
        };
        self.0.iter().zip(log_probs).map(spread).collect()
    }
}

impl Objective for TokenWeights<'_> {
    fn weight(&self, label: LabelPosition) -> f32 {
        self.0[label.row].weights[label.token]
    }

    fn denominator(&self, _: BatchSize) -> u64 {
        1
    }
}

impl Rows for TokenWeights<'_> {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn size(&self, index: usize) -> RowSize {
        let example = &self.0[index];
        RowSize { tokens: needed_len(example), labels: example.weights.iter().filter(|weight| **weight != 0.0).count() }
    }

    fn read(&self, index: usize) -> Result<Row> {
        let example = &self.0[index];
        let ids = example.tokens[..needed_len(example)].to_vec();
        let labels = ids.iter().zip(&example.weights).map(|(id, weight)| (*weight != 0.0).then_some(*id)).collect();
        Ok(Row { ids, labels, ..Row::default() })
    }
}
