//! The arguments of the operations on logits: the cross-entropy loss, and the search for the likeliest tokens.

use crate::{Buf, DType};

/// The most ids in a row of [`SoftCrossEntropy::targets`] or of [`TopLogProbs::ids`].
pub const MAX_IDS_PER_TOKEN: usize = 64;

/// `log_probs[i] = log softmax(cap(logits[i]) / temperature)[targets[i]]`, and `loss = -Σ weights · log_probs`.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy {
    /// The operation replaces the logits with the loss's gradient.
    pub logits: Buf, // [tokens, vocab]
    pub targets: Buf,   // [tokens, 1], u32
    pub weights: Buf,   // [tokens, 1]
    pub log_probs: Buf, // [tokens, 1]
    pub temperature: f32,
    /// With a soft cap of c, cap(x) = c · tanh(x / c). Without one, cap(x) = x.
    pub soft_cap: Option<f32>,
}

/// Works like [`CrossEntropy`], with several targets for each token. A row may name a target more than once.
#[derive(Clone, Copy, Debug)]
pub struct SoftCrossEntropy {
    /// The operation replaces the logits with the loss's gradient.
    pub logits: Buf, // [tokens, vocab]
    pub targets: Buf,   // [tokens, k], u32
    pub weights: Buf,   // [tokens, k], f32
    pub log_probs: Buf, // [tokens, k], f32
    pub temperature: f32,
    pub soft_cap: Option<f32>,
}

/// Finds the ids of each row's k largest logits, with their log-probabilities as [`CrossEntropy`] defines them.
///
/// The largest logit comes first, and the lower id comes first among equal logits. The order is that of the logits
/// before the soft cap, so the cap's rounding cannot change it.
#[derive(Clone, Copy, Debug)]
pub struct TopLogProbs {
    pub logits: Buf,    // [tokens, vocab]
    pub ids: Buf,       // [tokens, k], u32
    pub log_probs: Buf, // [tokens, k], f32
    pub temperature: f32,
    pub soft_cap: Option<f32>,
}

/// Whether `ids` and `log_probs` have equally many entries for each row of `logits`, within the limit.
fn ids_fit_logits(logits: Buf, ids: Buf, log_probs: Buf) -> bool {
    let shape = [logits.rows, ids.cols];
    (1..=MAX_IDS_PER_TOKEN).contains(&ids.cols) && ids.is(shape, DType::U32) && log_probs.is(shape, DType::F32)
}

impl SoftCrossEntropy {
    pub(crate) fn is_valid(&self) -> bool {
        ids_fit_logits(self.logits, self.targets, self.log_probs)
            && self.weights.is(self.targets.shape(), DType::F32)
            && self.soft_cap.is_none_or(|cap| cap > 0.0)
    }
}

impl TopLogProbs {
    pub(crate) fn is_valid(&self) -> bool {
        ids_fit_logits(self.logits, self.ids, self.log_probs)
            && self.ids.cols <= self.logits.cols
            && self.soft_cap.is_none_or(|cap| cap > 0.0)
    }
}
