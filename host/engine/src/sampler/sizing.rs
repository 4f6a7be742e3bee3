//! Works out sampling's memory: what a plan must set aside, and how one request divides what is free.

use fthost_backend::{Device, Result};
use fthost_model::{CacheSize, DecodeRow, Generation, Model, ParamBindings, PrefillRow, SamplingParams};
use fthost_types::Strategy;

use super::scheduler::{Capacity, PromptGroup};

/// The most sequences in one step.
pub(crate) const MAX_WIDTH: usize = 256;

/// Working memory is measured for steps of these widths, so that a lean plan does not pay for the widest.
const MEASURED_WIDTHS: [usize; 3] = [64, 128, MAX_WIDTH];

/// The most that sampling pushes besides the layers' caches, for each of [`MEASURED_WIDTHS`].
#[derive(Clone, Copy, Debug)]
pub(super) struct WorkingMemory([usize; MEASURED_WIDTHS.len()]);

/// Returns the last value from `least` to `most` that `fits`, or `least` if none does. No value may fit after one that
/// does not.
fn largest_that_fits(mut least: usize, mut most: usize, fits: impl Fn(usize) -> bool) -> usize {
    while least < most {
        let middle = least + (most - least).div_ceil(2);
        if fits(middle) {
            least = middle;
        } else {
            most = middle - 1;
        }
    }
    least
}

impl WorkingMemory {
    /// Dry-runs the largest step of each width. It prefills `cutoff_len` tokens in as many prompts as can start at
    /// once, and decodes and samples for every sequence.
    pub fn measure(
        dry_run: &mut Device,
        model: &Model,
        bindings: &ParamBindings,
        strategy: &Strategy,
        cutoff_len: usize,
    ) -> Result<Self> {
        let stack_before = dry_run.used().stack;
        let ids = vec![0; cutoff_len];
        let mut working_bytes = [0; MEASURED_WIDTHS.len()];
        for (bytes, width) in working_bytes.iter_mut().zip(MEASURED_WIDTHS) {
            // A dry run stores nothing, so all the rows may have the same sequence and slots.
            let size = CacheSize { token_slots: cutoff_len + 1, sequences: width + 1 };
            let prompts = size.sequences.min(cutoff_len);
            let prefill = |n: usize| PrefillRow { sequence: 0, ids: &ids[..(cutoff_len + n) / prompts], first_slot: 0 };
            let prefills: Vec<_> = (0..prompts).map(prefill).collect();
            let decodes = vec![DecodeRow { sequence: 0, id: 0, prompt_slots: 0..1, generated_slots: 1..2 }; width];
            dry_run.scope(|device| {
                let generation = Generation::push(device, model, bindings, strategy, size)?;
                generation.forward(device, &prefills, &decodes, cutoff_len)?;
                let params = SamplingParams { vocab_size: 1, temperature: 1.0, top_k: None, top_p: 1.0 };
                generation.sample(device, &vec![0; width], &vec![0.0; width], params)
            })?;
            *bytes = dry_run.take_peak().stack - stack_before - Generation::cache_bytes(model, size)?;
        }
        Ok(Self(working_bytes))
    }

    /// Returns all the memory that sampling with this capacity takes.
    pub fn total_bytes(&self, model: &Model, capacity: Capacity) -> Result<usize> {
        let measured = MEASURED_WIDTHS.partition_point(|width| *width < capacity.width);
        Ok(self.0[measured] + Generation::cache_bytes(model, capacity.cache)?)
    }

    /// Divides `free_bytes` between sequences and token slots, to suit these prompts. A KV cache takes memory for each
    /// slot, a recurrent state for each sequence, and a hybrid model for both. A plan always has room for one sequence.
    pub fn capacity_for(&self, model: &Model, groups: &[PromptGroup], free_bytes: usize) -> Capacity {
        let mut prompts = 0;
        let mut all_slots = 0;
        let mut slots_of_largest = 0;
        for group in groups {
            prompts += group.prompts.len();
            all_slots += group.ids.len() + group.prompts.len() * group.max_fed_tokens;
            slots_of_largest = slots_of_largest.max(group.ids.len() + group.max_fed_tokens);
        }
        let most_width = prompts.min(MAX_WIDTH);
        let most_slots = all_slots.min(u32::MAX as usize);
        let capacity = |width, sequences, token_slots| Capacity { width, cache: CacheSize { token_slots, sequences } };
        let fits = |capacity| self.total_bytes(model, capacity).is_ok_and(|bytes| bytes <= free_bytes);

        // First it finds how many sequences fit if one is the largest, and the others are of the mean size.
        let slots_for = |width: usize| (slots_of_largest + ((width - 1) * all_slots).div_ceil(prompts)).min(most_slots);
        let width = largest_that_fits(1, most_width, |width| fits(capacity(width, width, slots_for(width))));
        // What is left goes to slots, then to sequences for when short ones come together, and then to a parked one.
        let slots = largest_that_fits(slots_for(width), most_slots, |slots| fits(capacity(width, width, slots)));
        let width = largest_that_fits(width, most_width, |width| fits(capacity(width, width, slots)));
        let sequences = largest_that_fits(width, width + 1, |sequences| fits(capacity(width, sequences, slots)));
        capacity(width, sequences, slots)
    }
}
