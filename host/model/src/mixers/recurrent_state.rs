//! The cache of a Mamba-2 layer while sampling: each sequence's recurrent state, and its convolution's last inputs.

use std::ops::Range;

use fthost_backend::{Buf, Conv, DType, Device, Result, Scan, ScanShape};

use super::cache_batch::{CacheBatch, CacheSize, DecodeRow, MAX_SEQUENCES, PrefillRow, SlotMappings};

pub(super) struct RecurrentState {
    /// Each sequence has a ring buffer of its last `conv_kernel` inputs. Its zeros are the convolution's padding.
    conv_inputs: Buf, // [sequences · conv_kernel, channels]
    ssm_states: Buf, // [sequences, heads · state · head_dim], f32
    /// The width of the convolution. Only layers with the same width share a slot mapping.
    conv_kernel: usize,
}

/// Where one batch's tokens go in a [`RecurrentState`], and what they need from it. Every buffer holds u32.
struct RecurrentSlotMapping {
    /// The tokens of the batch that later convolutions will need.
    stored_tokens: Buf,
    /// The row of `conv_inputs` for each of `stored_tokens`.
    stored_slots: Buf,
    /// The inputs of each token's convolution, when decoding. In a prefill, they are all in the batch.
    windows: Option<ConvWindows>,
    /// The `runs` of `Backend::scan_cached`: each row's first token, the token after its last, and its sequence.
    runs: Buf, // [rows, 3]
    /// The sequences of each prompt. A prefill computes the state of the first, and copies it to the others.
    forks: Vec<Range<usize>>,
}

/// A window of `conv_kernel` inputs for each token, oldest first. Each is convolved like a short row.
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

impl RecurrentState {
    /// Pushes the state of sequences that have no tokens yet, which is zero.
    pub fn push(
        device: &mut Device,
        size: CacheSize,
        shape: ScanShape,
        conv_kernel: usize,
        dtype: DType,
    ) -> Result<Self> {
        let conv_inputs = device.push_zeroed([size.sequences * conv_kernel, shape.channels()], dtype)?;
        let ssm_states = device.push_zeroed([size.sequences, shape.inner() * shape.state], DType::F32)?;
        Ok(Self { conv_inputs, ssm_states, conv_kernel })
    }

    /// The row of `conv_inputs` for a sequence's token at `position`.
    fn ring_slot(&self, sequence: usize, position: usize) -> u32 {
        (sequence * self.conv_kernel + position % self.conv_kernel) as u32
    }

    pub fn push_slot_mapping(&self, device: &mut Device, batch: &CacheBatch, mappings: &mut SlotMappings) -> Result {
        mappings.add(self.conv_kernel, || match batch {
            CacheBatch::Prefill(rows) => self.push_prefill_mapping(device, rows),
            CacheBatch::Decode(rows) => self.push_decode_mapping(device, rows),
        })
    }

    fn push_prefill_mapping(&self, device: &mut Device, rows: &[PrefillRow]) -> Result<RecurrentSlotMapping> {
        let mut stored_tokens = Vec::new();
        let mut stored_slots = Vec::new();
        let mut runs = Vec::new();
        let mut start = 0;
        for row in rows {
            let len = row.prompt_slots.len();
            runs.extend([start as u32, (start + len) as u32, row.sequences.start as u32]);
            for sequence in row.sequences.clone() {
                for position in len.saturating_sub(self.conv_kernel)..len {
                    stored_tokens.push((start + position) as u32);
                    stored_slots.push(self.ring_slot(sequence, position));
                }
            }
            start += len;
        }
        // The plan measures a prefill of one long prompt. Allocating for the most runs makes that the worst case.
        let runs_buf = device.push([MAX_SEQUENCES, 3], DType::U32)?.slice(0..rows.len());
        device.write(runs_buf, &runs)?;
        Ok(RecurrentSlotMapping {
            stored_tokens: device.push_ids(&stored_tokens, 1)?,
            stored_slots: device.push_ids(&stored_slots, 1)?,
            windows: None,
            runs: runs_buf,
            forks: rows.iter().map(|row| row.sequences.clone()).collect(),
        })
    }

    fn push_decode_mapping(&self, device: &mut Device, rows: &[DecodeRow]) -> Result<RecurrentSlotMapping> {
        let mut stored_tokens = Vec::new();
        let mut stored_slots = Vec::new();
        let mut window_slots = Vec::new();
        let mut window_positions = Vec::new();
        let mut last_inputs = Vec::new();
        let mut runs = Vec::new();
        for (token, row) in (0..).zip(rows) {
            stored_tokens.push(token);
            stored_slots.push(self.ring_slot(row.sequence, row.position()));
            // In the ring, the oldest input follows the newest.
            for index in 0..self.conv_kernel {
                window_slots.push(self.ring_slot(row.sequence, row.position() + 1 + index));
                window_positions.push(index as u32);
            }
            last_inputs.push(window_slots.len() as u32 - 1);
            runs.extend([token, token + 1, row.sequence as u32]);
        }
        Ok(RecurrentSlotMapping {
            stored_tokens: device.push_ids(&stored_tokens, 1)?,
            stored_slots: device.push_ids(&stored_slots, 1)?,
            windows: Some(ConvWindows {
                slots: device.push_ids(&window_slots, 1)?,
                positions: device.push_ids(&window_positions, 1)?,
                last_inputs: device.push_ids(&last_inputs, 1)?,
            }),
            runs: device.push_ids(&runs, 3)?,
            forks: Vec::new(),
        })
    }

    /// Stores the batch's last inputs, and writes the convolution of its tokens to `out`.
    pub fn conv(&self, device: &mut Device, mappings: &SlotMappings, op: &Conv, out: Buf) -> Result {
        let mapping: &RecurrentSlotMapping = mappings.get(self.conv_kernel);
        let stored = push_gathered(device, op.x, mapping.stored_tokens)?;
        device.scatter(self.conv_inputs, stored, mapping.stored_slots)?;
        let Some(windows) = &mapping.windows else { return device.conv(op, out) };
        let inputs = push_gathered(device, self.conv_inputs, windows.slots)?;
        let convolved = device.push_like(inputs)?;
        device.conv(&Conv { x: inputs, positions: windows.positions, ..*op }, convolved)?;
        device.gather(out, convolved, windows.last_inputs)
    }

    /// Advances each sequence's state over the batch's tokens, and writes their outputs to `out`.
    pub fn scan(&self, device: &mut Device, mappings: &SlotMappings, op: &Scan, out: Buf) -> Result {
        let mapping: &RecurrentSlotMapping = mappings.get(self.conv_kernel);
        device.scan_cached(op, mapping.runs, self.ssm_states, out)?;
        let state_of = |sequence: usize| self.ssm_states.slice(sequence..sequence + 1);
        for sequences in &mapping.forks {
            for other in sequences.start + 1..sequences.end {
                device.copy(state_of(other), state_of(sequences.start))?;
            }
        }
        Ok(())
    }
}
