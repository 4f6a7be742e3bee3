//! What sampling tells each mixer's cache about the sequences and about one batch of their tokens.
//!
//! Sampling numbers the sequences, and gives every token a slot number. Sequences that continue the same prompt share
//! that prompt's slots. Each cache turns these numbers into indices of its own, which are its slot mapping.

use std::any::Any;
use std::ops::Range;

use fthost_backend::Result;

/// How much a cache must hold.
#[derive(Clone, Copy, Debug)]
pub struct CacheSize {
    pub token_slots: usize,
    pub sequences: usize,
}

/// The rows of one batch. The prompts' tokens come first, and then the decoded ones.
pub(crate) struct CacheBatch<'a> {
    pub prefills: &'a [PrefillRow<'a>],
    pub decodes: &'a [DecodeRow],
}

/// A whole prompt, with which a sequence starts.
pub struct PrefillRow<'a> {
    pub sequence: usize,
    pub ids: &'a [u32],
    /// The slot of the first token. The others follow it.
    pub first_slot: u32,
}

impl PrefillRow<'_> {
    pub fn slots(&self) -> Range<u32> {
        self.first_slot..self.first_slot + self.ids.len() as u32
    }
}

/// The next token of one sequence.
#[derive(Clone)]
pub struct DecodeRow {
    pub sequence: usize,
    pub id: u32,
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
