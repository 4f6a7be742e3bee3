//! The arguments and results of the engine's calls.

use serde::{Deserialize, Serialize};

/// Which weights a call scores or samples with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Policy {
    /// The base model with the adapter as it is now.
    #[default]
    Current,
    /// The base model with the adapter as it was when the trainer was opened.
    Initial,
    /// The base model with the adapter switched off.
    Base,
    /// The base model with the snapshot that has this index among the engine's snapshots.
    Snapshot(usize),
}

/// The hyperparameters of one AdamW optimizer step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AdamWConfig {
    /// The learning rate of this step, with any schedule already applied.
    pub learning_rate: f64,
    /// β₁ and β₂, the decay rates of the gradient's first and second moments.
    pub betas: [f64; 2],
    /// The term that is added to the denominator of the update, to keep it above zero.
    pub epsilon: f64,
    /// The coefficient of decoupled weight decay.
    pub weight_decay: f64,
    /// The global L2 norm that gradients are clipped to. `None` switches clipping off.
    pub max_grad_norm: Option<f64>,
}

/// The options of one call that samples completions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SamplingOptions {
    /// The most tokens in each completion.
    pub max_new_tokens: usize,
    /// The divisor of the logits. Zero selects greedy decoding.
    pub temperature: f32,
    /// The number of likeliest tokens to sample from. `None` allows all tokens.
    pub top_k: Option<usize>,
    /// The probability mass for nucleus sampling. A value of 1 allows all tokens.
    pub top_p: f32,
    /// The seed of this call's random streams. With `None`, they follow from the config's `seed` and the number of
    /// earlier calls without one.
    pub seed: Option<u64>,
    /// The weights to sample with.
    pub policy: Policy,
    /// The token ids that end a completion.
    pub stop_ids: Vec<u32>,
    /// The strings that end a completion.
    pub stop_texts: Vec<String>,
    /// Whether the text of the first completion is also sent piece by piece, as it is generated.
    pub streams: bool,
}

/// An `f32` that is serialized as its bit pattern, because JSON has no numbers for NaN and the infinities.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct F32Bits(u32);

impl From<f32> for F32Bits {
    fn from(value: f32) -> Self {
        Self(value.to_bits())
    }
}

impl From<F32Bits> for f32 {
    fn from(F32Bits(bits): F32Bits) -> Self {
        Self::from_bits(bits)
    }
}

/// An `f64` that is serialized as [`F32Bits`] is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct F64Bits(u64);

impl From<f64> for F64Bits {
    fn from(value: f64) -> Self {
        Self(value.to_bits())
    }
}

impl From<F64Bits> for f64 {
    fn from(F64Bits(bits): F64Bits) -> Self {
        Self::from_bits(bits)
    }
}

/// What was sampled for one prompt.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Completion {
    /// The ids of the new tokens, including the stop token if one ended the completion.
    pub tokens: Vec<u32>,
    /// The decoded text, without the stop token or stop text.
    pub text: String,
    /// The model's log-probability of each token, before temperature, `top_k` and `top_p` are applied.
    pub log_probs: Vec<F32Bits>,
    /// Whether a stop token or stop text ended the completion. If not, it reached the limit on its length.
    pub stopped: bool,
}
