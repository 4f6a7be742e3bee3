//! Turns a chat into the tokens of each turn's prompt and reply.

pub mod defaults;
pub mod named;
mod named_jinja;
pub mod own;
mod rendering;
pub mod serving;
mod tools;

use fthost_types::Result;

/// The first tokens of a text, and how many it has in all.
pub struct TruncatedIds {
    pub ids: Vec<u32>,
    pub count: usize,
    keep: usize,
}

impl TruncatedIds {
    pub fn with_limit(keep: usize) -> Self {
        Self { ids: Vec::new(), count: 0, keep }
    }

    pub fn extend(&mut self, ids: &[u32]) -> Result<()> {
        self.count += ids.len();
        self.ids.extend(ids.iter().take(self.keep - self.ids.len()));
        Ok(())
    }

    pub fn append(&mut self, other: &Self) -> Result<()> {
        self.count += other.count - other.ids.len();
        self.extend(&other.ids)
    }
}

/// Which replies are trained, or are to be made. Reasoning templates treat the others' thoughts differently.
#[derive(Clone, Copy, PartialEq)]
pub enum RenderMode {
    AllReplies,
    LastReply,
    /// The last turn has no reply yet, and ends with the generation prompt.
    GenerationPrompt,
}
