//! Finds llama.cpp's name for the way in which a tokenizer splits text.
//!
//! A GGUF file does not describe its pre-tokenizer. It names one that is built into llama.cpp, and a name that is only
//! nearly right gives other tokens than those that were trained. So every step must match.

use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior};

use super::class::QWEN2_PATTERN;
use super::sentencepiece::SPACE;

const GPT2_PATTERN: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const EACH_DIGIT: &str = r"\p{N}";
const LLAMA3_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN_PATTERN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT_4O_PATTERN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK_CODER_SCRIPTS: &str = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
const DEEPSEEK_V3_SCRIPTS: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";
const DEEPSEEK_V3_PATTERN: &str = concat!(
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"##,
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// One of llama.cpp's byte-level pre-tokenizers.
struct BuiltIn {
    name: &'static str,
    /// The text is split at the matches of each pattern in turn.
    patterns: &'static [&'static str],
    /// Whether a word that is in the vocabulary becomes one token, whatever the merges would make of it.
    ignore_merges: bool,
}

const BUILT_IN: [BuiltIn; 11] = [
    BuiltIn { name: "gpt-2", patterns: &[GPT2_PATTERN], ignore_merges: false },
    BuiltIn { name: "smollm", patterns: &[EACH_DIGIT, GPT2_PATTERN], ignore_merges: false },
    BuiltIn { name: "llama-bpe", patterns: &[LLAMA3_PATTERN], ignore_merges: true },
    BuiltIn { name: "smaug-bpe", patterns: &[LLAMA3_PATTERN], ignore_merges: false },
    BuiltIn { name: "qwen2", patterns: &[QWEN2_PATTERN], ignore_merges: false },
    BuiltIn { name: "qwen35", patterns: &[QWEN35_PATTERN], ignore_merges: false },
    BuiltIn { name: "tekken", patterns: &[TEKKEN_PATTERN], ignore_merges: true },
    BuiltIn { name: "gpt-4o", patterns: &[GPT_4O_PATTERN], ignore_merges: false },
    // llama.cpp always merges here. That gives the same tokens, because the merges of this vocabulary reach them all.
    BuiltIn { name: "gpt-4o", patterns: &[GPT_4O_PATTERN], ignore_merges: true },
    BuiltIn {
        name: "deepseek-coder",
        patterns: &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CODER_SCRIPTS, EACH_DIGIT],
        ignore_merges: false,
    },
    BuiltIn {
        name: "deepseek-v3",
        patterns: &[r"\p{N}{1,3}", DEEPSEEK_V3_SCRIPTS, DEEPSEEK_V3_PATTERN],
        ignore_merges: false,
    },
];

fn pre_tokenizer_steps(step: &PreTokenizerWrapper) -> Vec<&PreTokenizerWrapper> {
    match step {
        PreTokenizerWrapper::Sequence(steps) => steps.as_ref().iter().flat_map(pre_tokenizer_steps).collect(),
        step => vec![step],
    }
}

fn normalizer_steps(step: &NormalizerWrapper) -> Vec<&NormalizerWrapper> {
    match step {
        NormalizerWrapper::Sequence(steps) => steps.as_ref().iter().flat_map(normalizer_steps).collect(),
        step => vec![step],
    }
}

/// Returns the patterns that a byte-level pre-tokenizer splits at, or none if it does anything else as well.
fn split_patterns(steps: &[&PreTokenizerWrapper]) -> Option<Vec<String>> {
    let (PreTokenizerWrapper::ByteLevel(last), splits) = steps.split_last()? else { return None };
    let mut patterns = Vec::new();
    for step in splits {
        patterns.push(match step {
            PreTokenizerWrapper::Digits(digits) if digits.individual_digits => EACH_DIGIT.to_owned(),
            PreTokenizerWrapper::Split(split) => {
                let SplitPattern::Regex(pattern) = &split.pattern else { return None };
                // The patterns that stand alone match every character, so keeping only their matches loses nothing.
                let keeps_matches =
                    split.behavior == SplitDelimiterBehavior::Removed && split.invert && splits.len() == 1;
                if split.behavior != SplitDelimiterBehavior::Isolated && !keeps_matches {
                    return None;
                }
                pattern.replace('\r', r"\r").replace('\n', r"\n")
            }
            _ => return None,
        });
    }
    if last.use_regex {
        patterns.push(GPT2_PATTERN.to_owned());
    }
    (!last.add_prefix_space).then_some(patterns)
}

/// Whether the steps only mark spaces, as llama.cpp's SentencePiece tokenizer does.
fn is_plain_sentencepiece(normalizers: &[&NormalizerWrapper], steps: &[&PreTokenizerWrapper], bpe: &BPE) -> bool {
    let marks_spaces = |step: &&NormalizerWrapper| match step {
        NormalizerWrapper::Prepend(prepend) => prepend.prepend == SPACE.to_string(),
        NormalizerWrapper::Replace(replace) => {
            let replace = serde_json::json!(replace);
            replace["pattern"]["String"] == " " && replace["content"] == SPACE.to_string()
        }
        _ => false,
    };
    let replaces_spaces = normalizers.iter().any(|step| matches!(step, NormalizerWrapper::Replace(_)));
    let keeps_tokens_whole = |step: &&PreTokenizerWrapper| match step {
        // Splitting before each space changes nothing if no token spans one.
        PreTokenizerWrapper::Metaspace(metaspace) => {
            let spans_a_space = |token: &String| token.chars().skip(1).any(|letter| letter == SPACE);
            metaspace.get_replacement() == SPACE && !(metaspace.split && bpe.get_vocab().keys().any(spans_a_space))
        }
        // Gemma splits at spaces, of which its normalizer has left none.
        PreTokenizerWrapper::Split(split) => {
            replaces_spaces && !split.invert && split.pattern == SplitPattern::String(" ".to_owned())
        }
        _ => false,
    };
    bpe.byte_fallback && normalizers.iter().all(marks_spaces) && steps.iter().all(keeps_tokens_whole)
}

/// Returns the name of a byte-level pre-tokenizer, or none for SentencePiece. The error says what llama.cpp lacks.
pub(super) fn find(pipeline: &tokenizers::Tokenizer, bpe: &BPE) -> Result<Option<&'static str>, &'static str> {
    let normalizers = pipeline.get_normalizer().map(normalizer_steps).unwrap_or_default();
    let steps = pipeline.get_pre_tokenizer().map(pre_tokenizer_steps).unwrap_or_default();
    if is_plain_sentencepiece(&normalizers, &steps, bpe) {
        return Ok(None);
    }
    // llama.cpp never normalizes. Nearly all text is in NFC already, so that one form is let through.
    let only_composes = normalizers.iter().all(|step| matches!(step, NormalizerWrapper::NFC(_)));
    let patterns = split_patterns(&steps).filter(|_| only_composes).unwrap_or_default();
    let matches = |known: &&BuiltIn| known.patterns == patterns && known.ignore_merges == bpe.ignore_merges;
    let known = BUILT_IN.iter().find(matches);
    known.map(|known| Some(known.name)).ok_or("normalizes or splits text in a way that fthost knows no GGUF name for")
}
