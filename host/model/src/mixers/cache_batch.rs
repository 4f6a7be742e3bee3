//! What sampling tells each mixer's cache about the sequences and about one batch of their tokens.
//!
//! Sampling numbers the sequences, and gives every token a slot number. Sequences that continue the same prompt share
//! that prompt's slots. Each cache turns these numbers into indices of its own, which are its slot mapping.

use std::any::Any;
use std::ops::Range;

use fthost_backend::Result;

/// The most sequences that are sampled together.
pub(crate) const MAX_SEQUENCES: usize = 64;

/// How much a cache must hold.
#[derive(Clone, Copy)]
pub(crate) struct CacheSize {
    pub token_slots: usize,
    pub sequences: usize,
}

/// The rows of one batch, in order.
pub(crate) enum CacheBatch {
    /// Each row is a whole prompt.
    Prefill(Vec<PrefillRow>),
    /// Each row is the next token of one sequence.
    Decode(Vec<DecodeRow>),
}

pub(crate) struct PrefillRow {
    pub prompt_slots: Range<u32>,
    /// The sequences that continue this prompt.
    pub sequences: Range<usize>,
}

pub(crate) struct DecodeRow {
    pub sequence: usize,
    pub prompt_slots: Range<u32>,
    /// The slots of the tokens after the prompt. The last is that of this row's token.
    pub generated_slots: Range<u32>,
}

impl DecodeRow {
    /// The index of this row's token in its sequence.
    pub fn position(&self) -> usize {
        self.prompt_slots.len() + self.generated_slots.len() - 1
    }
}

/// The slot mappings of one batch. Layers whose caches are laid out alike share a mapping, so it is uploaded once.
///
/// A mapping is found by its type and by a `key`, which holds whatever else it depends on.
#[derive(Default)]
pub(crate) struct SlotMappings {
    entries: Vec<(usize, Box<dyn Any>)>,
}

impl SlotMappings {
    /// Calls `push` for a mapping, unless an earlier layer has added one of this type and key.
    pub fn add<T: Any>(&mut self, key: usize, push: impl FnOnce() -> Result<T>) -> Result {
        if self.find::<T>(key).is_none() {
            self.entries.push((key, Box::new(push()?)));
        }
        Ok(())
    }

    pub fn get<T: Any>(&self, key: usize) -> &T {
        self.find(key).expect("every cache adds its slot mapping before the forward")
    }

    fn find<T: Any>(&self, key: usize) -> Option<&T> {
        self.entries.iter().filter(|(own_key, _)| *own_key == key).find_map(|(_, mapping)| mapping.downcast_ref())
    }
}
