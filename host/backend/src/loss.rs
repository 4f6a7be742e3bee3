//! The arguments of the cross-entropy loss.

use crate::Buf;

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
