//! A trainer's calls and its worker's replies, one at a time. The broker has checked each call's
//! ids and lengths, and has cut large batches into parts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::Bytes;

/// The most tokens in a part of a batch, prompts' completions included, unless one sequence has more.
pub const PART_TOKENS: usize = 1 << 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WeightedExample {
    pub tokens: Vec<u32>,
    pub weights: Vec<f32>,
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Split {
    Train,
    Eval,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    Reset(String),
    Encode(String),
    Decode(Vec<u32>),
    EncodeChat(String),
    /// The reply may hold fewer, but at least one if any is left.
    Examples {
        split: Split,
        start: u64,
        count: usize,
    },
    LogProbs {
        batch: Vec<WeightedExample>,
        temperature: f32,
        policy: Policy,
    },
    ForwardBackward {
        batch: Vec<WeightedExample>,
        temperature: f32,
    },
    OptimStep(AdamWConfig),
    DiscardGradient,
    /// `first` is the index of the first prompt in the guest's call.
    Sample {
        prompts: Vec<Vec<u32>>,
        first: usize,
        options: SamplingOptions,
    },
    Log(BTreeMap<String, f64>),
    Save(String),
    Load(String),
    /// The last call: bring the plots up to date.
    Close,
}

impl Call {
    /// Whether every worker of a trainer takes part. The first answers the others alone.
    pub fn is_shared(&self) -> bool {
        use Call::*;
        !matches!(self, Encode(_) | Decode(_) | EncodeChat(_) | Examples { .. } | Log(_) | Save(_) | Close)
    }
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

/// Field names are keys of `trainer.info`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TrainerInfo {
    pub step: u64,
    pub cutoff_len: usize,
    pub vocab_size: usize,
    pub bos_token_id: Option<u32>,
    pub stop_token_ids: Vec<u32>,
    pub rows: RowCounts,
    pub planned_bytes: Bytes,
    pub device: String,
    pub trainable: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RowCounts {
    pub train: u64,
    pub eval: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EncodedRow {
    pub example: WeightedExample,
    pub details: RowDetails,
}

impl EncodedRow {
    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        let tokens: usize =
            self.details.rejected.iter().chain([&self.example]).map(|example| example.tokens.len()).sum();
        size_of::<Self>() + 8 * tokens + self.details.columns.as_ref().map_or(0, |columns| columns.get().len())
    }
}

/// Field names are keys of a row's `details`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RowDetails {
    pub truncated: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Box<RawValue>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejected: Option<WeightedExample>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Completion {
    pub tokens: Vec<u32>,
    pub text: String,
    pub log_probs: Vec<F32Bits>,
    /// Whether a stop token or text ended it, and not its length.
    pub stopped: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// Once the trainer is open, and after `Reset` and `Load`.
    Info(TrainerInfo),
    Tokens(Vec<u32>),
    Text(String),
    Rows(Vec<EncodedRow>),
    Scores(Vec<Vec<F32Bits>>),
    Stepped {
        norm: F32Bits,
        step: u64,
    },
    Completions(Vec<Completion>),
}

impl Reply {
    /// Each worker leaves empty the items that were dealt to another.
    pub fn merge(mut self, other: Self) -> Self {
        fn fill<T>(ours: &mut [T], theirs: Vec<T>, is_empty: impl Fn(&T) -> bool) {
            ours.iter_mut().zip(theirs).filter(|(_, item)| !is_empty(item)).for_each(|(ours, item)| *ours = item);
        }
        match (&mut self, other) {
            (Self::Scores(ours), Self::Scores(theirs)) => fill(ours, theirs, Vec::is_empty),
            (Self::Completions(ours), Self::Completions(theirs)) => fill(ours, theirs, |item| item.tokens.is_empty()),
            _ => {}
        }
        self
    }
}
