//! Chat templates: LLaMA-Factory's `named` ones, which are data, and a model's `own`, which are Jinja.
//!
//! The encoder applies either kind, and gets the token ids of each turn's prompt and reply.

pub mod defaults;
pub mod gemma4_tools;
pub mod named;
pub mod own;
pub mod tools;

/// The first token ids of a text. The others are only counted, so that a long text takes little memory.
pub struct TruncatedIds {
    pub ids: Vec<u32>,
    /// The number of tokens in the whole text.
    pub full_len: usize,
    limit: usize,
}

impl TruncatedIds {
    pub fn with_limit(limit: usize) -> Self {
        Self { ids: Vec::new(), full_len: 0, limit }
    }

    pub fn extend(&mut self, ids: &[u32]) {
        self.full_len += ids.len();
        self.ids.extend(ids.iter().take(self.limit - self.ids.len()));
    }

    /// Appends another text, including the count of the ids that it has not kept.
    pub fn append(&mut self, other: &Self) {
        self.full_len += other.full_len - other.ids.len();
        self.extend(&other.ids);
    }
}

/// The token ids of one turn of a chat.
pub struct TurnIds {
    pub prompt: TruncatedIds,
    pub reply: TruncatedIds,
}

impl TurnIds {
    /// The limit applies to the prompt and to the reply separately.
    pub fn with_limit(limit: usize) -> Self {
        Self { prompt: TruncatedIds::with_limit(limit), reply: TruncatedIds::with_limit(limit) }
    }
}

/// Says which replies a chat is rendered for. A reasoning template leaves out the reasoning of the others.
#[derive(Clone, Copy, PartialEq)]
pub enum RenderMode {
    AllReplies,
    LastReply,
    /// The last turn has no reply yet, and ends with the generation prompt.
    GenerationPrompt,
}

/// The program that will serve the model, and whose tokenizer will read what a saved chat template writes.
#[derive(Clone, Copy, PartialEq)]
pub enum Runtime {
    Transformers,
    LlamaCpp,
}
