//! A batch of token rows: first on the host, where it is built, and then on a device.

use fthost_backend::{Buf, DType, Device, Dropout, Result};

/// The token that a position should predict, and the weight of its log-probability in the loss.
#[derive(Clone, Copy)]
pub struct Label {
    pub id: u32,
    pub weight: f32,
}

/// What identifies a row in a run. Its dropout masks are a function of this and of the position.
#[derive(Clone, Copy, Default)]
pub struct RowSeed {
    pub seed: u64,
    pub step: u64,
    pub row: u64,
}

/// What the model computes at each scored token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HeadOutput {
    /// The language-model head gives the log-probability of the next token's label.
    #[default]
    LogProbs,
    /// The value head gives a reward. Only the last token of each row is scored.
    Rewards,
}

/// The randomness that a pass adds. Only training has any, and it is a function of each row's [`RowSeed`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Noise {
    /// Whether LoRA and the value head apply their dropout.
    pub dropout: bool,
    /// NEFTune adds uniform noise within ±alpha / √(row length · hidden size) to the embeddings.
    pub neftune_alpha: Option<f32>,
}

impl Noise {
    pub const NONE: Self = Self { dropout: false, neftune_alpha: None };
    pub const DROPOUT: Self = Self { dropout: true, ..Self::NONE };
}

/// Rows laid end to end, with no padding: the input of one forward and backward pass.
/// [`Inputs`] describes the fields.
#[derive(Default)]
pub struct Batch {
    row_lens: Vec<usize>,
    ids: Vec<u32>,
    rope_positions: Vec<u32>,
    dropout_seeds: Vec<u32>,
    scored: Vec<u32>,
    targets: Vec<u32>,
    weights: Vec<f32>,
}

impl Batch {
    /// The most host memory that a batch takes for each of its tokens, counting the spare capacity of its vectors.
    pub const BYTES_PER_TOKEN: usize = 80;

    /// Adds a row. Label `i` is what position `i - 1` should predict, if anything, so the first label is ignored.
    pub fn push_row(&mut self, ids: &[u32], labels: impl Iterator<Item = Option<Label>>, row_seed: RowSeed) {
        let first_token = self.ids.len() as u32;
        for (token, next_label) in (first_token..).zip(labels.take(ids.len()).skip(1)) {
            if let Some(Label { id, weight }) = next_label {
                self.scored.push(token);
                self.targets.push(id);
                self.weights.push(weight);
            }
        }
        let RowSeed { seed, step, row } = row_seed;
        self.row_lens.push(ids.len());
        self.ids.extend(ids);
        self.rope_positions.extend(0..ids.len() as u32);
        self.dropout_seeds.extend((0..ids.len() as u64).map(|position| Dropout::seed(&[seed, step, row, position])));
    }

    /// Adds a row for [`HeadOutput::Rewards`], of which the last token is scored. The row may not be empty.
    pub fn push_rewarded_row(&mut self, ids: &[u32], row_seed: RowSeed) {
        self.push_row(ids, std::iter::empty(), row_seed);
        self.scored.push(self.ids.len() as u32 - 1);
        self.targets.push(0);
        self.weights.push(0.0);
    }

    /// Adds a row without labels, whose first token RoPE places at `first_position`.
    pub(crate) fn push_unscored(&mut self, ids: &[u32], first_position: u32) {
        let first_token = self.ids.len();
        self.push_row(ids, std::iter::empty(), RowSeed::default());
        for position in &mut self.rope_positions[first_token..] {
            *position += first_position;
        }
    }

    /// Marks the last row as packed from examples with these lengths. RoPE's positions start again in each example.
    /// With `isolate`, each example also becomes a row of its own, so that none sees another.
    pub fn split_last_row(&mut self, lens: &[usize], isolate: bool) {
        self.rope_positions.truncate(self.ids.len() - lens.iter().sum::<usize>());
        self.rope_positions.extend(positions_in_rows(lens));
        if isolate {
            self.row_lens.pop();
            self.row_lens.extend(lens);
        }
    }

    /// Pushes the batch onto the device's stack.
    pub fn upload(&self, device: &mut Device) -> Result<Inputs> {
        let mut inputs = Inputs::push(device, self.row_lens.clone(), self.scored.len())?;
        inputs.sequence_lens = self.sequence_lens();
        let positions: Vec<_> = positions_in_rows(&self.row_lens).collect();
        let scored_dropout_seeds: Vec<_> =
            self.scored.iter().map(|token| self.dropout_seeds[*token as usize]).collect();
        device.write(inputs.ids, &self.ids)?;
        device.write(inputs.positions, &positions)?;
        device.write(inputs.rope_positions, &self.rope_positions)?;
        device.write(inputs.dropout_seeds, &self.dropout_seeds)?;
        device.write(inputs.scored, &self.scored)?;
        device.write(inputs.scored_dropout_seeds, &scored_dropout_seeds)?;
        device.write(inputs.targets, &self.targets)?;
        device.write(inputs.weights, &self.weights)?;
        Ok(inputs)
    }

    /// Computes [`Inputs::sequence_lens`].
    fn sequence_lens(&self) -> Vec<u32> {
        let mut positions = self.rope_positions.iter();
        let sequence_len = |tokens: &usize| positions.by_ref().take(*tokens).max().map_or(0, |last| last + 1);
        self.row_lens.iter().map(sequence_len).collect()
    }
}

/// Lists each token's index in its row, for rows of these lengths.
fn positions_in_rows(lens: &[usize]) -> impl Iterator<Item = u32> {
    lens.iter().flat_map(|len| 0..*len as u32)
}

/// A batch on a device. A token is "scored" if the token after it has a label.
pub struct Inputs {
    pub(crate) row_lens: Vec<usize>,
    /// One more than the highest of each row's `rope_positions`. longrope picks a row's factors by it, so that tokens
    /// that see each other have the same factors, whatever else is in the batch.
    pub(crate) sequence_lens: Vec<u32>,
    pub(crate) ids: Buf, // [tokens, 1]
    /// Each token's index in its row, which says where attention and the scan start anew.
    pub(crate) positions: Buf, // [tokens, 1]
    /// The positions that RoPE uses. They differ from `positions` in a packed row, and when decoding.
    pub(crate) rope_positions: Buf, // [tokens, 1]
    pub(crate) dropout_seeds: Buf, // [tokens, 1]
    /// The index in the batch of each scored token.
    pub(crate) scored: Buf, // [scored, 1]
    pub(crate) scored_dropout_seeds: Buf, // [scored, 1]
    /// The id that each scored token should predict.
    pub(crate) targets: Buf, // [scored, 1]
    /// The weight of each target's log-probability in the loss.
    pub weights: Buf, // [scored, 1]
    /// The log-probability of each target, which the forward pass writes. Under [`HeadOutput::Rewards`] it writes the
    /// rewards here instead, and `weights` weighs those.
    pub log_probs: Buf, // [scored, 1]
    /// If this is present, a pass without gradients writes each scored token's mean logit to it.
    pub mean_logits: Option<Buf>, // [scored, 1]
    pub output: HeadOutput,
    pub noise: Noise,
    /// The logits are divided by this temperature.
    pub temperature: f32,
}

impl Inputs {
    /// Pushes the buffers of a batch of this shape without filling them, which is all that a dry run needs.
    pub fn push(device: &mut Device, row_lens: Vec<usize>, scored: usize) -> Result<Self> {
        let per_token = [row_lens.iter().sum(), 1];
        let per_scored = [scored, 1];
        Ok(Self {
            sequence_lens: row_lens.iter().map(|len| *len as u32).collect(),
            row_lens,
            temperature: 1.0,
            output: HeadOutput::LogProbs,
            noise: Noise::NONE,
            mean_logits: None,
            ids: device.push(per_token, DType::U32)?,
            positions: device.push(per_token, DType::U32)?,
            rope_positions: device.push(per_token, DType::U32)?,
            dropout_seeds: device.push(per_token, DType::U32)?,
            scored: device.push(per_scored, DType::U32)?,
            scored_dropout_seeds: device.push(per_scored, DType::U32)?,
            targets: device.push(per_scored, DType::U32)?,
            weights: device.push(per_scored, DType::F32)?,
            log_probs: device.push(per_scored, DType::F32)?,
        })
    }

    /// The seeds of every token's dropout masks, if the pass has dropout.
    pub(crate) fn layer_dropout(&self) -> Option<Buf> {
        self.noise.dropout.then_some(self.dropout_seeds)
    }

    /// The seeds of the scored tokens' dropout masks, if the pass has dropout.
    pub(crate) fn head_dropout(&self) -> Option<Buf> {
        self.noise.dropout.then_some(self.scored_dropout_seeds)
    }
}
