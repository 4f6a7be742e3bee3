//! The cache of a short convolution while sampling: each sequence's last inputs.

use fthost_backend::{Buf, Conv, DType, Device, Result};

use crate::mixers::cache_batch::{CacheBatch, CacheSize, SlotMappings};

pub(in crate::mixers) struct ConvCache {
    /// Each sequence has a ring buffer of its last `conv_kernel` inputs. Its zeros are the convolution's padding.
    conv_inputs: Buf, // [sequences · conv_kernel, channels]
    /// The width of the convolution. Only layers with the same width share a slot mapping.
    conv_kernel: usize,
}

/// Where one batch's tokens go in a [`ConvCache`], and what they need from it. Every buffer holds u32.
struct ConvSlotMapping {
    /// The tokens of the batch that later convolutions will need.
    stored_tokens: Buf,
    /// The row of `conv_inputs` for each of `stored_tokens`.
    stored_slots: Buf,
    /// The inputs of each decoded token's convolution. Those of a prompt's tokens are all in the batch.
    windows: ConvWindows,
    /// The sequences that start in this batch. Their ring may still hold the inputs of an earlier sequence.
    new_sequences: Vec<usize>,
}

/// A window of `conv_kernel` inputs for each decoded token, oldest first. Each is convolved like a short row.
struct ConvWindows {
    /// The row of `conv_inputs` that holds each input.
    slots: Buf, // [tokens · conv_kernel, 1]
    /// Each input's index in its window.
    positions: Buf, // [tokens · conv_kernel, 1]
    /// The index of each window's last input, at which the convolution gives the token's output.
    last_inputs: Buf, // [tokens, 1]
}

/// Pushes the rows of `table` that `ids` name.
fn push_gathered(device: &mut Device, table: Buf, ids: Buf) -> Result<Buf> {
    let rows = device.push([ids.rows(), table.cols()], table.dtype())?;
    device.gather(rows, table, ids)?;
    Ok(rows)
}

impl ConvCache {
    /// Pushes room for the sequences' inputs. A prefill clears the ring that it starts from.
    pub fn push(
        device: &mut Device,
        size: CacheSize,
        channels: usize,
        conv_kernel: usize,
        dtype: DType,
    ) -> Result<Self> {
        let conv_inputs = device.push([size.sequences * conv_kernel, channels], dtype)?;
        Ok(Self { conv_inputs, conv_kernel })
    }

    /// The row of `conv_inputs` for a sequence's token at `position`.
    fn ring_slot(&self, sequence: usize, position: usize) -> u32 {
        (sequence * self.conv_kernel + position % self.conv_kernel) as u32
    }

    fn ring_of(&self, sequence: usize) -> Buf {
        self.conv_inputs.slice(sequence * self.conv_kernel..(sequence + 1) * self.conv_kernel)
    }

    pub fn push_slot_mapping(&self, device: &mut Device, batch: &CacheBatch, mappings: &mut SlotMappings) -> Result {
        mappings.add(self.conv_kernel, || self.push_mapping(device, batch))
    }

    fn push_mapping(&self, device: &mut Device, batch: &CacheBatch) -> Result<ConvSlotMapping> {
        let mut stored_tokens = Vec::new();
        let mut stored_slots = Vec::new();
        let mut start = 0;
        for row in batch.prefills {
            let len = row.ids.len();
            for position in len.saturating_sub(self.conv_kernel)..len {
                stored_tokens.push((start + position) as u32);
                stored_slots.push(self.ring_slot(row.sequence, position));
            }
            start += len;
        }

        let mut window_slots = Vec::new();
        let mut window_positions = Vec::new();
        let mut last_inputs = Vec::new();
        for (token, row) in (start as u32..).zip(batch.decodes) {
            stored_tokens.push(token);
            stored_slots.push(self.ring_slot(row.sequence, row.position()));
            // In the ring, the oldest input follows the newest.
            for index in 0..self.conv_kernel {
                window_slots.push(self.ring_slot(row.sequence, row.position() + 1 + index));
                window_positions.push(index as u32);
            }
            last_inputs.push(window_slots.len() as u32 - 1);
        }
        Ok(ConvSlotMapping {
            stored_tokens: device.push_ids(&stored_tokens, 1)?,
            stored_slots: device.push_ids(&stored_slots, 1)?,
            windows: ConvWindows {
                slots: device.push_ids(&window_slots, 1)?,
                positions: device.push_ids(&window_positions, 1)?,
                last_inputs: device.push_ids(&last_inputs, 1)?,
            },
            new_sequences: batch.prefills.iter().map(|row| row.sequence).collect(),
        })
    }

    /// Stores the batch's last inputs, and writes the convolution of its tokens to `out`.
    pub fn conv(&self, device: &mut Device, mappings: &SlotMappings, op: &Conv, out: Buf) -> Result {
        let mapping: &ConvSlotMapping = mappings.get(self.conv_kernel);
        for sequence in &mapping.new_sequences {
            device.zero(self.ring_of(*sequence))?;
        }
        device.scope(|device| {
            let stored = push_gathered(device, op.x, mapping.stored_tokens)?;
            device.scatter(self.conv_inputs, stored, mapping.stored_slots)
        })?;

        let windows = &mapping.windows;
        let prompt_tokens = 0..out.rows() - windows.last_inputs.rows();
        let decoded_tokens = prompt_tokens.end..out.rows();
        if !prompt_tokens.is_empty() {
            let x = op.x.slice(prompt_tokens.clone());
            let positions = op.positions.slice(prompt_tokens.clone());
            device.conv(&Conv { x, positions, ..*op }, out.slice(prompt_tokens))?;
        }
        if !decoded_tokens.is_empty() {
            let inputs = push_gathered(device, self.conv_inputs, windows.slots)?;
            let convolved = device.push_like(inputs)?;
            device.conv(&Conv { x: inputs, positions: windows.positions, ..*op }, convolved)?;
            device.gather(out.slice(decoded_tokens), convolved, windows.last_inputs)?;
        }
        Ok(())
    }

    /// Copies one sequence's last inputs to another.
    pub fn fork(&self, device: &mut Device, from: usize, to: usize) -> Result {
        device.copy(self.ring_of(to), self.ring_of(from))
    }
}
