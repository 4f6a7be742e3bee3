//! The arguments and results of the engine's calls.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    #[default]
    Current,
    /// The adapter as it was opened.
    Initial,
    /// No adapter.
    Base,
}

/// The settings of one step of AdamW.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AdamWConfig {
    pub learning_rate: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    pub max_grad_norm: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SamplingOptions {
    pub max_new_tokens: usize,
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
    pub seed: Option<u64>,
    pub policy: Policy,
    pub stop_ids: Vec<u32>,
    pub stop_texts: Vec<String>,
    /// Whether the first completion is also sent as it grows.
    pub streams: bool,
}

/// A float that JSON carries even if it is not finite.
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Completion {
    pub tokens: Vec<u32>,
    pub text: String,
    pub log_probs: Vec<F32Bits>,
    /// Whether a stop token or text ended it, and not its length.
    pub stopped: bool,
}
