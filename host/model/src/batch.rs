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

/// Rows laid end to end, with no padding: the input of one forward and backward pass.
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
    /// The most host memory that a batch takes for each of its tokens, growth included.
    pub const BYTES_PER_TOKEN: usize = 80;

    /// Adds a row that is not scored, and whose first token has the position `first`.
    pub(crate) fn push_unscored(&mut self, ids: &[u32], first: u32) {
        self.push_row(ids, std::iter::empty(), RowSeed::default());
        self.rope_positions.iter_mut().rev().take(ids.len()).for_each(|position| *position += first);
    }

    /// Adds a row. Label `i` is what position `i - 1` should predict, if anything.
    pub fn push_row(&mut self, ids: &[u32], labels: impl Iterator<Item = Option<Label>>, row_seed: RowSeed) {
        for (before, label) in (self.ids.len() as u32..).zip(labels.take(ids.len()).skip(1)) {
            if let Some(Label { id, weight }) = label {
                self.scored.push(before);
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

    /// Says that the last row is a pack of examples with these lengths. Each has positions of its own,
    /// and if `isolate`, none sees another.
    pub fn split_last_row(&mut self, lens: &[usize], isolate: bool) {
        self.rope_positions.truncate(self.ids.len() - lens.iter().sum::<usize>());
        self.rope_positions.extend(places(lens));
        if isolate {
            self.row_lens.pop();
            self.row_lens.extend(lens);
        }
    }

    pub fn upload(&self, device: &mut Device) -> Result<Inputs> {
        let inputs = Inputs::push(device, self.row_lens.clone(), self.scored.len())?;
        let scored_dropout_seeds: Vec<_> =
            self.scored.iter().map(|token| self.dropout_seeds[*token as usize]).collect();
        for (buf, values) in [
            (inputs.ids, &self.ids),
            (inputs.positions, &places(&self.row_lens).collect()),
            (inputs.rope_positions, &self.rope_positions),
            (inputs.dropout_seeds, &self.dropout_seeds),
            (inputs.scored, &self.scored),
            (inputs.scored_dropout_seeds, &scored_dropout_seeds),
            (inputs.targets, &self.targets),
        ] {
            device.write(buf, values)?;
        }
        device.write(inputs.weights, &self.weights)?;
        Ok(inputs)
    }
}

fn places(lens: &[usize]) -> impl Iterator<Item = u32> {
    lens.iter().flat_map(|len| 0..*len as u32)
}

/// A batch on a device. Every buffer is a column.
pub struct Inputs {
    pub(crate) row_lens: Vec<usize>,
    // One entry for each token:
    pub(crate) ids: Buf,
    pub(crate) positions: Buf,
    pub(crate) rope_positions: Buf,
    pub(crate) dropout_seeds: Buf,
    // One entry for each token whose prediction is scored:
    pub(crate) scored: Buf,
    pub(crate) scored_dropout_seeds: Buf,
    pub(crate) targets: Buf,
    pub weights: Buf,
    /// Written by the forward pass.
    pub log_probs: Buf,
    /// What the logits are divided by.
    pub temperature: f32,
}

impl Inputs {
    /// Room for a batch of this shape, which is all that a dry run needs.
    pub fn push(device: &mut Device, row_lens: Vec<usize>, scored: usize) -> Result<Self> {
        let each = [row_lens.iter().sum(), 1];
        let each_scored = [scored, 1];
        Ok(Self {
            row_lens,
            temperature: 1.0,
            ids: device.push(each, DType::U32)?,
            positions: device.push(each, DType::U32)?,
            rope_positions: device.push(each, DType::U32)?,
            dropout_seeds: device.push(each, DType::U32)?,
            scored: device.push(each_scored, DType::U32)?,
            scored_dropout_seeds: device.push(each_scored, DType::U32)?,
            targets: device.push(each_scored, DType::U32)?,
            weights: device.push(each_scored, DType::F32)?,
            log_probs: device.push(each_scored, DType::F32)?,
        })
    }
}
