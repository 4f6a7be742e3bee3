//! Turns datasets into token ids and labels exactly as LLaMA-Factory does, in memory that does
//! not depend on their size.
//!
//! This crate knows nothing of tensors, devices or models beyond their tokenizers.

mod catalog;
mod chat;
mod column_mapping;
mod disk_strings;
mod disk_vec;
mod document;
mod encoder;
mod epoch_order;
mod example;
mod formats;
mod guest_datasets;
mod holdout;
mod message;
mod omission;
mod packing;
mod record;
mod run_datasets;
mod selection;
mod source;
mod stats;
mod templates;
mod token_file;
mod tokenizer;

pub use catalog::{Hub, HubDataset};
pub use encoder::Encoder;
pub use epoch_order::EpochOrder;
pub use example::Example;
pub use formats::ReadingCost;
use fthost_types::{Bytes, Error, Reason};
pub use guest_datasets::Examples;
pub use packing::deal;
pub use run_datasets::{Datasets, Sources};
pub use templates::serving::Runtime;
pub use token_file::{Row, TokenFile, Totals};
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
