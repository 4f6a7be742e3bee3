//! The files that make up a tokenizer, and the memory that loading them takes.

use std::io::{BufReader, Read};

use fthost_files::{Folder, InputFile, MAX_SETTINGS_FILE};
use fthost_types::{Bytes, Error, Reason, Result};
use serde_json::{Map, Value};

use super::Tokenizer;

pub const TOKENIZER_JSON: &str = "tokenizer.json";
pub(super) const SENTENCEPIECE: &str = "tokenizer.model";
pub(super) const VOCAB: &str = "vocab.json";
pub(super) const MERGES: &str = "merges.txt";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub const CHAT_TEMPLATE_FILE: &str = "chat_template.jinja";
/// The chat template of a multimodal model's processor, which its tokenizer does not read.
pub(super) const PROCESSOR_CHAT_TEMPLATE: &str = "chat_template.json";
/// This folder holds one `NAME.jinja` for each chat template besides the default one.
pub(super) const MORE_CHAT_TEMPLATES: &str = "additional_chat_templates";

/// Every file that a tokenizer may be read from, besides its additional chat templates.
pub const TOKENIZER_FILES: [&str; 8] = [
    TOKENIZER_JSON,
    SENTENCEPIECE,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS_MAP,
    ADDED_TOKENS,
    CHAT_TEMPLATE_FILE,
    VOCAB,
    MERGES,
];

/// A tokenizer needs one of these files. The first that is present gives the vocabulary.
pub const VOCABULARY_FILES: [&str; 3] = [TOKENIZER_JSON, SENTENCEPIECE, VOCAB];

/// The size limit of a vocabulary file.
pub(super) const MAX_VOCABULARY_FILE: Bytes = Bytes::mib(128);

// These costs are fitted to BPE and Unigram vocabularies of 32,000 to 250,000 tokens, compact and indented,
// with room to spare for hash tables that have just doubled.
const PER_BYTE: u64 = 2;
const PER_STRING: u64 = 260;
const PER_LIST: u64 = 160;
const PER_UNIGRAM_SCORE: u64 = 2200;
const PER_SENTENCEPIECE_BYTE: u64 = 150;
const PER_ENTRY_IF_ABSENT: u64 = 2000;
/// An added token is also kept in the automaton that finds it in a text.
const ADDED_TOKEN_FACTOR: u64 = 2;

/// Sums the `cost` of each byte in the first `limit` bytes of a file. `cost` also sees the byte before.
fn sum_over_bytes(input: &InputFile, limit: Bytes, cost: impl Fn(u8, u8) -> u64) -> Result<u64> {
    let mut sum = 0;
    let mut previous = 0;
    for byte in BufReader::new((&input.file).take(limit.0)).bytes() {
        let byte = byte.map_err(|cause| Error::io(&input.name, &cause))?;
        sum += PER_BYTE + cost(previous, byte);
        previous = byte;
    }
    Ok(sum)
}

fn json_cost(previous: u8, byte: u8) -> u64 {
    match byte {
        b'"' => PER_STRING / 2,
        b'[' | b'{' => PER_LIST,
        b'.' if previous.is_ascii_digit() => PER_UNIGRAM_SCORE,
        _ => 0,
    }
}

/// Each line of `merges.txt` becomes a pair of strings.
fn merges_cost(_previous: u8, byte: u8) -> u64 {
    if byte == b'\n' { 2 * PER_STRING } else { 0 }
}

fn vocabulary_allowance(folder: &Folder, vocab_size: usize) -> Result<u64> {
    if let Some(definition) = folder.open_if_present(TOKENIZER_JSON)? {
        return sum_over_bytes(&definition, MAX_VOCABULARY_FILE, json_cost);
    }
    if let Some(model) = folder.open_if_present(SENTENCEPIECE)? {
        return Ok(model.len.min(MAX_VOCABULARY_FILE.0) * PER_SENTENCEPIECE_BYTE);
    }
    match (folder.open_if_present(VOCAB)?, folder.open_if_present(MERGES)?) {
        (Some(vocab), Some(merges)) => {
            let vocab_bytes = sum_over_bytes(&vocab, MAX_VOCABULARY_FILE, json_cost)?;
            let merges_bytes = sum_over_bytes(&merges, MAX_VOCABULARY_FILE, merges_cost)?;
            Ok(vocab_bytes + merges_bytes)
        }
        _ => Ok(vocab_size as u64 * PER_ENTRY_IF_ABSENT),
    }
}

fn have_same_bytes(a: &InputFile, b: &InputFile) -> bool {
    let bytes = |file| BufReader::new(file).bytes().map(Result::ok);
    a.len == b.len && bytes(&a.file).eq(bytes(&b.file))
}

/// Returns the keys of a JSON file, without the two that a run rewrites when it saves the file.
fn token_declarations(folder: &Folder, name: &str) -> Result<Map<String, Value>> {
    let mut keys: Map<String, Value> =
        folder.open_if_present(name)?.map(|file| file.json(Reason::BadModel)).transpose()?.unwrap_or_default();
    keys.retain(|key, _| key != "eos_token" && key != "chat_template");
    Ok(keys)
}

impl Tokenizer {
    /// Whether two folders hold the same tokenizer files, apart from their EOS and their chat templates.
    pub fn have_same_tokens(a: &Folder, b: &Folder) -> bool {
        let same_file = |name| match (a.open_unless_lfs_pointer(name), b.open_unless_lfs_pointer(name)) {
            (Ok(Some(a)), Ok(Some(b))) => have_same_bytes(&a, &b),
            (Ok(None), Ok(None)) => true,
            _ => false,
        };
        // The other vocabulary files are not read beside tokenizer.json, and a folder may have lost them.
        let has_tokenizer_json = matches!(a.open_if_present(TOKENIZER_JSON), Ok(Some(_)));
        let vocabularies: &[&str] =
            if has_tokenizer_json { &[TOKENIZER_JSON] } else { &[TOKENIZER_JSON, SENTENCEPIECE, VOCAB, MERGES] };
        let same_keys = |name| token_declarations(a, name) == token_declarations(b, name);
        vocabularies.iter().copied().all(same_file)
            && [TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS].into_iter().all(same_keys)
    }

    /// Returns the most memory that loading the tokenizer takes, without parsing it. If the folder has no
    /// vocabulary, the model's `vocab_size` stands in for it.
    pub fn allowance(folder: &Folder, vocab_size: usize) -> Result<Bytes> {
        let mut bytes = vocabulary_allowance(folder, vocab_size)?;
        for name in [TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS] {
            if let Some(declarations) = folder.open_if_present(name)? {
                bytes += ADDED_TOKEN_FACTOR * sum_over_bytes(&declarations, MAX_SETTINGS_FILE, json_cost)?;
            }
        }
        Ok(Bytes(bytes))
    }
}
