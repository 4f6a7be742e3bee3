//! Turns datasets into token ids and labels exactly as LLaMA-Factory does, in memory that does not depend on their
//! size.
//!
//! A row passes through these modules:
//!
//! 1. `catalog` and `selection` find the files that a dataset's name stands for.
//! 2. `formats` streams each row of a file as a JSON object.
//! 3. `column_mapping` reads that object as a chat, a document, a preference pair, a reply with its feedback, or
//!    token ids.
//! 4. `encoder` applies the chat template, tokenizes, truncates to `cutoff_len`, and masks what is not trained.
//!
//! Two clients share steps 1 to 3, the notices about dropped rows (all in [`Sources`]), the order of mixed datasets
//! (`mixing`), and the choice of held-out rows (`holdout`). So both see the same rows in each split. They differ in
//! when they take step 4:
//!
//! - A run calls [`Sources::tokenize`], which encodes every row at once, packs the rows if the config says so, and
//!   keeps only tokens. Its held-out split is in LLaMA-Factory's shuffled order.
//! - A guest's trainer opens [`Examples`], which keeps each row's JSON and encodes it when the guest asks for it. Its
//!   rows stay in file order and are never packed.
//!
//! This crate knows nothing of tensors, devices or models beyond their tokenizers. It asks a config which kind of row
//! to read, and never which stage trains on it.

mod catalog;
mod chat;
mod column_mapping;
mod dataset_info;
mod disk_strings;
mod disk_vec;
mod encoder;
mod epoch_order;
mod example;
mod formats;
mod guest_datasets;
mod holdout;
mod media;
mod message;
mod mismatch;
mod mixing;
mod omission;
mod packing;
mod pretokenized;
mod record;
mod row_store;
mod run_datasets;
mod selection;
mod source;
mod sources;
mod stats;
mod tag_pair;
mod templates;
mod token_file;
mod tokenizer;
mod transcript;

pub use encoder::Encoder;
pub use epoch_order::EpochOrder;
pub use example::Example;
pub use formats::ReadingCost;
use fthost_types::{Bytes, Error, Reason};
pub use guest_datasets::Examples;
pub use run_datasets::{Datasets, EvalSet};
pub use selection::{Hub, HubDataset};
pub use sources::Sources;
pub use templates::Runtime;
pub use token_file::{GroupKind, RowEntry, TokenFile, Totals};
pub use tokenizer::{
    ADDED_TOKENS, CHAT_TEMPLATE_FILE, DEFAULT_TEMPLATE, NewToken, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG,
    TOKENIZER_FILES, TOKENIZER_JSON, TokenKind, Tokenizer, VOCABULARY_FILES, Vocabulary, VocabularyScan,
};

/// The most bytes that one row of a dataset may have in its file.
const MAX_ROW: Bytes = Bytes::mib(4);

/// The memory that reading and tokenizing the longest row takes, besides the tokenizer itself.
pub const ROW_ALLOWANCE: Bytes = Bytes::mib(24);

/// The memory that a model's own chat template adds to [`ROW_ALLOWANCE`]. The template is rendered on the whole row,
/// and again on variants of the row.
const OWN_TEMPLATE_ALLOWANCE: Bytes = Bytes::mib(24);

fn bad_dataset(message: String) -> Error {
    Error::invalid(Reason::BadDataset, message)
}

/// Describes a failure of one of the unlinked temporary files in which this crate keeps rows and their indexes.
fn scratch_error(cause: std::io::Error) -> Error {
    Error::io(format_args!("the token file in {} (set by TMPDIR)", std::env::temp_dir().display()), &cause)
}
