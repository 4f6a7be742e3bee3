//! The tokenizer classes of transformers 5 that take only the vocabulary from the files, and split text their own way.

use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{ModelWrapper, SplitDelimiterBehavior};

use super::config::TokenizerConfig;
use super::sentencepiece::SPACE;

pub(super) const QWEN2_PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const END_OF_TEXT: &str = "<|endoftext|>";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TokenizerClass {
    Gpt2,
    GptNeoX,
    Qwen2,
    Llama,
    CodeLlama,
    ChatGlm,
    /// Any other class, which takes its whole pipeline from the files.
    Generic,
}

impl TokenizerClass {
    /// Chooses as `AutoTokenizer` does: by the class that the files name, or else by the `model_type` of `config.json`.
    pub fn of(config: &TokenizerConfig, model_type: &str) -> Self {
        match (config.class.as_deref().map(|class| class.trim_end_matches("Fast")), model_type) {
            (_, "chatglm") => Self::ChatGlm,
            (Some("GPT2Tokenizer"), _) => Self::Gpt2,
            (Some("GPTNeoXTokenizer"), _) | (None, "mamba2") => Self::GptNeoX,
            (Some("Qwen2Tokenizer"), _) | (None, "qwen2" | "qwen3") => Self::Qwen2,
            (None, "qwen2_vl" | "qwen2_5_vl" | "qwen3_moe" | "qwen3_vl" | "qwen3_vl_moe") => Self::Qwen2,
            (Some("LlamaTokenizer"), _) => Self::Llama,
            (Some("CodeLlamaTokenizer"), _) => Self::CodeLlama,
            _ => Self::Generic,
        }
    }

    pub fn is_byte_level(self) -> bool {
        matches!(self, Self::Gpt2 | Self::GptNeoX | Self::Qwen2)
    }

    /// Whether the class can be built around `model`. Some byte-level models, such as DeepSeek's, name
    /// `LlamaTokenizer`, which would lose every space of their texts. Their `tokenizer.json` is followed instead.
    pub fn supports(self, model: &ModelWrapper) -> bool {
        matches!(model, ModelWrapper::BPE(bpe) if self.supports_bpe(bpe.byte_fallback))
    }

    pub fn supports_bpe(self, has_byte_fallback: bool) -> bool {
        self.is_byte_level() || (matches!(self, Self::Llama | Self::CodeLlama) && has_byte_fallback)
    }

    /// Returns the special tokens that the class has where the files name none.
    pub fn default_roles(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Gpt2 => &[("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT)],
            Self::GptNeoX => &[
                ("bos_token", END_OF_TEXT),
                ("eos_token", END_OF_TEXT),
                ("unk_token", END_OF_TEXT),
                ("pad_token", "<|padding|>"),
            ],
            Self::Qwen2 => &[("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)],
            Self::Llama | Self::CodeLlama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::ChatGlm | Self::Generic => &[],
        }
    }

    /// Returns the pre-tokenizer with which the Llama classes put a space in front of a text.
    pub fn metaspace(self, config: &TokenizerConfig) -> Option<Metaspace> {
        let scheme = match (config.add_prefix_space, config.legacy) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) if self == Self::Llama => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        matches!(self, Self::Llama | Self::CodeLlama).then(|| Metaspace::new(SPACE, scheme, false))
    }

    /// Builds the class's pipeline around a model that it [supports](Self::supports). It has no added tokens yet.
    pub fn pipeline(
        self,
        mut model: ModelWrapper,
        config: &TokenizerConfig,
    ) -> tokenizers::Result<tokenizers::Tokenizer> {
        if let ModelWrapper::BPE(bpe) = &mut model {
            bpe.ignore_merges = false;
            bpe.dropout = None;
        }
        let mut pipeline = tokenizers::Tokenizer::new(model);
        let add_prefix_space = config.add_prefix_space.unwrap_or(false);
        if let Some(metaspace) = self.metaspace(config) {
            pipeline.with_pre_tokenizer(Some(metaspace));
            return Ok(pipeline);
        }
        if self == Self::Qwen2 {
            let words =
                Split::new(SplitPattern::Regex(QWEN2_PATTERN.to_owned()), SplitDelimiterBehavior::Isolated, false)?;
            let bytes = ByteLevel::new(add_prefix_space, true, false);
            pipeline.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()])));
        } else {
            pipeline.with_pre_tokenizer(Some(ByteLevel::new(add_prefix_space, true, true)));
        }
        if self != Self::Gpt2 {
            pipeline.with_normalizer(Some(NFC))?;
        }
        pipeline.with_decoder(Some(ByteLevel::default()));
        Ok(pipeline)
    }
}
