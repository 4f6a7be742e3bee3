//! A trainer's calls and its worker's replies, one at a time. The broker has checked each call's
//! ids and lengths, and has cut large batches into parts.

use std::collections::BTreeMap;

use fthost_types::{
    AdamWConfig, Bytes, Completion, EncodedRow, F32Bits, Policy, RowCounts, SamplingOptions, Split, WeightedExample,
};
use serde::{Deserialize, Serialize};

/// The most tokens in a part of a batch, prompts' completions included, unless one sequence has more.
pub const PART_TOKENS: usize = 1 << 16;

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
