//! The calls that a guest makes on a trainer, and the worker's replies.
//!
//! Only one call is in flight at a time. Before it sends a call, the broker has checked the token ids and the lengths,
//! and has cut a large batch into parts. `wit/train.wit` says what each call guarantees.

use std::collections::BTreeMap;

use fthost_types::{
    AdamWConfig, Bytes, ClipRange, Completion, DpoConfig, EncodedRow, F32Bits, F64Bits, Policy, Rollout, RowCounts,
    SamplingOptions, ScoredRow, SoftTargets, Split, TokenScores, WeightedExample, WeightedPair,
};
use serde::{Deserialize, Serialize};

/// The most tokens in one part of a batch, counting the completions that its prompts may get. A single sequence that is
/// longer is a part of its own.
pub const PART_TOKENS: usize = 1 << 16;

/// The most targets, or likeliest ids, that a call may have for each token.
pub const MAX_IDS_PER_CALLED_TOKEN: usize = 64;

/// The most targets, or likeliest ids, in one part of a batch. A sequence that has more is scored in several parts.
pub const PART_IDS: usize = 1 << 18;

/// How a loss is applied to one part of a guest's batch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LossPass {
    /// The gradient of the part's summed loss is divided by this, such as the number of pairs in the batch.
    pub denominator: f64,
    pub temperature: f32,
    /// Whether to compute the loss alone, without dropout or a gradient.
    pub forward_only: bool,
}

/// A text in a guest's log entry, or a list of texts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum LoggedText {
    One(String),
    List(Vec<String>),
}

impl LoggedText {
    pub fn as_slice(&self) -> &[String] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::List(texts) => texts,
        }
    }
}

/// What a guest logs in one call. No name is both a metric's and a text's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GuestLogEntry {
    pub metrics: BTreeMap<String, f64>,
    pub texts: BTreeMap<String, LoggedText>,
}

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
    /// Scores the predicted tokens of `rows`, and finds the `top_k` likeliest ids in the place of each. The reply is
    /// `TokenScores`.
    ScoreTokens { rows: Vec<ScoredRow>, top_k: usize, temperature: f32, policy: Policy },
    /// Scores the `targets` of each of `rows`, in which each predicted token has equally many. The reply is `Scores`.
    ScoreTargets { rows: Vec<ScoredRow>, targets: Vec<SoftTargets>, temperature: f32, policy: Policy },
    /// Works like `ScoreTargets`, and adds to the pending gradient.
    ForwardBackwardTargets { rows: Vec<ScoredRow>, targets: Vec<SoftTargets>, temperature: f32 },
    /// Runs the value head on each sequence's last token. The reply is `Scores`, with one number for each sequence.
    Rewards { sequences: Vec<Vec<u32>>, policy: Policy },
    /// Computes the DPO loss. `reference` has the log-probabilities of each pair's two replies. The reply is `Loss`.
    Dpo { pairs: Vec<WeightedPair>, reference: Vec<[f64; 2]>, config: DpoConfig, pass: LossPass },
    /// Computes the clipped policy gradient's loss. The reply is `Loss`.
    PolicyGradient { batch: Vec<Rollout>, clip: ClipRange, pass: LossPass },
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
    /// Copies the adapter to a file that no policy names yet. The reply is `Done`. A snapshot is taken in two calls, so
    /// that nothing changes unless every rank has its copy.
    StageSnapshot,
    /// Makes the staged copy the snapshot of this name. The reply is `Info`.
    KeepSnapshot(String),
    /// Frees the staged copy, if there is one. The reply is `Done`.
    DiscardSnapshot,
    /// Frees the snapshot with this index in [`TrainerInfo::snapshots`]. The reply is `Info`.
    DropSnapshot(usize),
    /// Records named metrics and texts in the log, the progress display and the plots. The reply is `Done`.
    Log(GuestLogEntry),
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
            | Self::ScoreTokens { .. }
            | Self::ScoreTargets { .. }
            | Self::ForwardBackwardTargets { .. }
            | Self::Rewards { .. }
            | Self::Dpo { .. }
            | Self::PolicyGradient { .. }
            | Self::StageSnapshot
            | Self::KeepSnapshot(_)
            | Self::DiscardSnapshot
            | Self::DropSnapshot(_)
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

    /// Returns whether the call runs the model's layers, so that a GPU has loaded their kernels afterwards.
    pub fn runs_the_model(&self) -> bool {
        matches!(
            self,
            Self::LogProbs { .. }
                | Self::ForwardBackward { .. }
                | Self::ScoreTokens { .. }
                | Self::ScoreTargets { .. }
                | Self::ForwardBackwardTargets { .. }
                | Self::Rewards { .. }
                | Self::Dpo { .. }
                | Self::PolicyGradient { .. }
                | Self::Sample { .. }
        )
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
    /// The rate of LoRA's dropout in a call that adds a gradient.
    pub dropout: f64,
    /// The strength of NEFTune's noise in such a call, if it has any.
    pub neftune_noise_alpha: Option<f32>,
    /// Whether the trainer has a value head, and so can compute rewards.
    pub reward_model: bool,
    /// The names of the snapshots. [`Policy::Snapshot`] holds an index into this list.
    pub snapshots: Vec<String>,
}

/// Sums over some of a batch's pairs or tokens, which ranks and parts add up before anything is divided.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LossSums {
    pub loss: F64Bits,
    pub metrics: BTreeMap<String, F64Bits>,
}

impl LossSums {
    pub fn add(&mut self, other: Self) {
        let add_to = |sum: &mut F64Bits, value: F64Bits| *sum = (f64::from(*sum) + f64::from(value)).into();
        add_to(&mut self.loss, other.loss);
        for (name, value) in other.metrics {
            add_to(self.metrics.entry(name).or_default(), value);
        }
    }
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
    /// The scores of each row's predicted tokens.
    TokenScores(Vec<TokenScores>),
    /// A loss before its [`LossPass::denominator`], with the `Scores` of the examples.
    Loss { sums: LossSums, scores: Vec<Vec<F32Bits>> },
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
            (Self::TokenScores(ours), Self::TokenScores(theirs)) => {
                take_non_empty(ours, theirs, |scores| scores.log_probs.is_empty())
            }
            (Self::Loss { sums, scores }, Self::Loss { sums: their_sums, scores: their_scores }) => {
                sums.add(their_sums);
                take_non_empty(scores, their_scores, Vec::is_empty);
            }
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
