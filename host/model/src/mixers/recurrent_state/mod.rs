//! The cache of a recurrent mixer while sampling: each sequence's state, and the last inputs of its convolution.

mod conv_cache;

use fthost_backend::{Buf, Conv, DType, Device, Result};

pub(super) use self::conv_cache::ConvCache;
use super::cache_batch::{CacheBatch, CacheSize, SlotMappings};

/// Every layer cuts a batch into the same runs, so all share one [`RunMapping`].
const RUN_MAPPING_KEY: usize = 0;

pub(super) struct RecurrentState {
    conv: ConvCache,
    states: Buf, // [sequences, state_len], f32
}

/// Which of a batch's tokens continue which state.
struct RunMapping {
    /// Each row's first token, the token after its last, and its sequence.
    runs: Buf, // [rows, 3], u32
    /// The sequences that start in this batch. Their state may still be that of an earlier sequence.
    new_sequences: Vec<usize>,
}

impl RunMapping {
    fn push(device: &mut Device, batch: &CacheBatch) -> Result<Self> {
        let prompts = batch.prefills.iter().map(|row| (row.sequence, row.ids.len()));
        let decoded = batch.decodes.iter().map(|row| (row.sequence, 1));
        let mut runs = Vec::new();
        let mut start = 0;
        for (sequence, len) in prompts.chain(decoded) {
            runs.extend([start as u32, (start + len) as u32, sequence as u32]);
            start += len;
        }
        let new_sequences = batch.prefills.iter().map(|row| row.sequence).collect();
        Ok(Self { runs: device.push_ids(&runs, 3)?, new_sequences })
    }
}

impl RecurrentState {
    /// Pushes room for each sequence's last inputs, which are of `dtype`, and for its state of `state_len` f32 values.
    pub fn push(
        device: &mut Device,
        size: CacheSize,
        channels: usize,
        conv_kernel: usize,
        state_len: usize,
        dtype: DType,
    ) -> Result<Self> {
        let conv = ConvCache::push(device, size, channels, conv_kernel, dtype)?;
        let states = device.push([size.sequences, state_len], DType::F32)?;
        Ok(Self { conv, states })
    }

    fn state_of(&self, sequence: usize) -> Buf {
        self.states.slice(sequence..sequence + 1)
    }

    pub fn push_slot_mapping(&self, device: &mut Device, batch: &CacheBatch, mappings: &mut SlotMappings) -> Result {
        self.conv.push_slot_mapping(device, batch, mappings)?;
        mappings.add(RUN_MAPPING_KEY, || RunMapping::push(device, batch))
    }

    /// Stores the batch's last inputs, and writes the convolution of its tokens to `out`.
    pub fn conv(&self, device: &mut Device, mappings: &SlotMappings, op: &Conv, out: Buf) -> Result {
        self.conv.conv(device, mappings, op, out)
    }

    /// Clears the states of the sequences that start in this batch. It returns the `runs` and the `states` that an
    /// operation such as `Backend::scan_cached` takes.
    pub fn runs_and_states(&self, device: &mut Device, mappings: &SlotMappings) -> Result<(Buf, Buf)> {
        let mapping: &RunMapping = mappings.get(RUN_MAPPING_KEY);
        for sequence in &mapping.new_sequences {
            device.zero(self.state_of(*sequence))?;
        }
        Ok((mapping.runs, self.states))
    }

    /// Copies all that is kept of one sequence to another.
    pub fn fork(&self, device: &mut Device, from: usize, to: usize) -> Result {
        self.conv.fork(device, from, to)?;
        device.copy(self.state_of(to), self.state_of(from))
    }
}
