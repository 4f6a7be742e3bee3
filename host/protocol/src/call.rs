//! The calls that a guest makes on a trainer, and the worker's replies.
//!
//! Only one call is in flight at a time. Before it sends a call, the broker has checked the token ids and the lengths,
//! and has cut a large batch into parts. `wit/train.wit` says what each call guarantees.

use std::collections::BTreeMap;

use fthost_types::{
    AdamWConfig, Bytes, Completion, EncodedRow, F32Bits, Policy, RowCounts, SamplingOptions, Split, WeightedExample,
};
use serde::{Deserialize, Serialize};

/// The most tokens in one part of a batch, counting the completions that its prompts may get. A single sequence that is
/// longer is a part of its own.
pub const PART_TOKENS: usize = 1 << 16;

/// A request to a trainer's worker. The worker answers each with one [`Reply`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// Starts again with this config text, and keeps the loaded model. The reply is `Info`.
    Reset(String),
    /// Tokenizes a text. The reply is `Tokens`.
    Encode(String),
    /// Turns token ids into text. The reply is `Text`.
    Decode(Vec<u32>),
    /// Applies the chat template to a JSON chat, and tokenizes it. The reply is `Rows`, with one row.
    EncodeChat(String),
    /// Reads up to `count` rows of a dataset split, from row `start` on. The reply is `Rows`. It may hold fewer than
    /// `count`, but holds at least one if any is left.
    Examples { split: Split, start: u64, count: usize },
    /// Runs the forward pass alone. The reply is `Scores`.
    LogProbs { batch: Vec<WeightedExample>, temperature: f32, policy: Policy },
    /// Runs the forward and backward passes, and adds to the pending gradient. The reply is `Scores`.
    ForwardBackward { batch: Vec<WeightedExample>, temperature: f32 },
    /// Takes one optimizer step with the pending gradient, and clears it. The reply is `Stepped`.
    OptimStep(AdamWConfig),
    /// Clears the pending gradient. The reply is `Done`.
    DiscardGradient,
    /// Queues one part of a guest's prompts. The reply is `Done` if the worker has room for more parts, to sample them
    /// together. Otherwise it samples all that are queued, and the reply is the `Completions` of the first of them.
    Sample {
        prompts: Vec<Vec<u32>>,
        /// The index that the first of these prompts has in the guest's whole call. A prompt's index selects its random
        /// stream.
        first: usize,
        /// Whether this is the last part of the guest's call.
        is_last: bool,
        options: SamplingOptions,
    },
    /// Fetches the next of the parts that were sampled together. The reply is `Completions`.
    NextCompletions,
    /// Records named metrics in the log, the progress display and the plots. The reply is `Done`.
    Log(BTreeMap<String, f64>),
    /// Writes the adapter and the optimizer state to the folder at this path. The reply is `Done`.
    Save(String),
    /// Restores the adapter and the optimizer state from the folder at this path. The reply is `Info`.
    Load(String),
    /// Brings the plots up to date. This is the last call, and the reply is `Done`.
    Close,
}

impl Call {
    /// Returns whether the call goes to every data parallel rank. Any other call goes to rank 0 alone.
    pub fn goes_to_all_ranks(&self) -> bool {
        match self {
            Self::Reset(_)
            | Self::LogProbs { .. }
            | Self::ForwardBackward { .. }
            | Self::OptimStep(_)
            | Self::DiscardGradient
            | Self::Sample { .. }
            | Self::NextCompletions
            | Self::Load(_) => true,
            Self::Encode(_)
            | Self::Decode(_)
            | Self::EncodeChat(_)
            | Self::Examples { .. }
            | Self::Log(_)
            | Self::Save(_)
            | Self::Close => false,
        }
    }
}

/// The state and the sizes of an open trainer. The field names are JSON keys of `trainer.info`, so rename none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TrainerInfo {
    /// The number of optimizer steps so far.
    pub step: u64,
    /// The most tokens that one sequence may have.
    pub cutoff_len: usize,
    /// The number of tokens in the vocabulary. Every token id is below it.
    pub vocab_size: usize,
    /// The id of the token that begins a sequence, if the tokenizer has one.
    pub bos_token_id: Option<u32>,
    /// The token ids that end a completion, unless a call names its own.
    pub stop_token_ids: Vec<u32>,
    /// The number of rows in each split of the config's dataset.
    pub rows: RowCounts,
    /// The device memory that is reserved for the trainer.
    pub planned_bytes: Bytes,
    /// The names of the trainer's devices.
    pub device: String,
    /// Whether memory is reserved for gradients. It is, unless the config says `do_train: false`.
    pub trainable: bool,
}

/// A worker's answer to a [`Call`] that succeeded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The call has no result.
    Done,
    /// The trainer's state. A worker sends this once the trainer is open, and after `Reset` and `Load`.
    Info(TrainerInfo),
    /// The token ids of an encoded text.
    Tokens(Vec<u32>),
    /// The text of decoded token ids.
    Text(String),
    /// Tokenized rows of a dataset, or one tokenized chat.
    Rows(Vec<EncodedRow>),
    /// The log-probability of each token, for each example of the batch.
    Scores(Vec<Vec<F32Bits>>),
    /// The result of an optimizer step.
    Stepped {
        /// The gradient's L2 norm before clipping.
        norm: F32Bits,
        /// The number of optimizer steps so far.
        step: u64,
    },
    /// One completion for each prompt.
    Completions(Vec<Completion>),
}

impl Reply {
    /// Combines the replies of two data parallel ranks to the same call.
    ///
    /// Every rank gets the whole batch, computes its own share, and leaves the items of the other ranks empty. For a
    /// reply that has no items, `self` is the result.
    pub fn merge(mut self, other: Self) -> Self {
        match (&mut self, other) {
            (Self::Scores(ours), Self::Scores(theirs)) => take_non_empty(ours, theirs, Vec::is_empty),
            (Self::Completions(ours), Self::Completions(theirs)) => {
                take_non_empty(ours, theirs, |completion| completion.tokens.is_empty())
            }
            _ => {}
        }
        self
    }
}

/// Moves each item of `source` that is not empty to the same index in `target`.
fn take_non_empty<T>(target: &mut [T], source: Vec<T>, is_empty: impl Fn(&T) -> bool) {
    for (slot, item) in target.iter_mut().zip(source) {
        if !is_empty(&item) {
            *slot = item;
        }
    }
}
