//! Turns datasets into token ids and labels exactly as LLaMA-Factory does, in memory that does
//! not depend on their size.
//!
//! This crate knows nothing of tensors, devices or models beyond their tokenizers.

mod catalog;
mod chat;
mod dataset;
mod document;
mod encoder;
mod example;
mod examples;
mod formats;
mod holdout;
mod message;
mod omission;
mod order;
mod packing;
mod record;
mod selection;
mod shape;
mod source;
mod spool;
mod store;
mod table;
mod tally;
mod templates;
mod tokenizer;

pub use catalog::{Hub, HubDataset};
pub use dataset::{Datasets, Sources};
pub use encoder::Encoder;
pub use example::Example;
pub use examples::Examples;
pub use formats::ReadingCost;
use fthost_types::{Bytes, Error, Reason};
pub use order::EpochOrder;
pub use packing::deal;
pub use store::{Row, TokenFile, Totals};
pub use templates::serving::Runtime;
pub use tokenizer::{
    CHAT_TEMPLATE_FILE, DEFAULT_TEMPLATE, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG, TOKENIZER_FILES, TokenKind, Tokenizer,
    VOCABULARY_FILES, Vocabulary,
};

/// The longest row of a dataset, as it stands in its file.
const MAX_ROW: Bytes = Bytes::mib(4);

/// What reading and tokenizing the longest row takes, besides the tokenizer itself.
pub const ROW_ALLOWANCE: Bytes = Bytes::mib(24);

/// What a model's own chat template adds to that. It is rendered on the whole row, and again on variants of the row.
const OWN_TEMPLATE_ALLOWANCE: Bytes = Bytes::mib(12);

fn bad_dataset(message: String) -> Error {
    Error::invalid(Reason::BadDataset, message)
}

/// A failure of one of the unlinked files that stand in for memory.
fn scratch_error(cause: std::io::Error) -> Error {
    Error::io(format_args!("the token file in {} (set by TMPDIR)", std::env::temp_dir().display()), &cause)
}
