//! Builds a model's tokenizer from its files, as transformers 5 would: a model must be trained on the tokens that it
//! will be served with.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;

use fthost_files::{Folder, InputFile, read_text};
use fthost_types::{Error, Reason, Result};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::{AddedToken, PostProcessorWrapper};

use super::class::TokenizerClass;
use super::config::TokenizerConfig;
use super::files::{
    CHAT_TEMPLATE_FILE, MAX_VOCABULARY_FILE, MERGES, PROCESSOR_CHAT_TEMPLATE, SENTENCEPIECE, TOKENIZER_CONFIG,
    TOKENIZER_JSON, VOCAB,
};
use super::{NewToken, Tokenizer, sentencepiece};

/// By default a BPE model remembers the tokens of 10,000 words, and a word can be a whole short row.
const CACHED_WORDS: usize = 256;

/// These tokens take the ids after ChatGLM3's SentencePiece vocabulary. No text is ever split into them.
pub(super) const CHATGLM_SPECIAL_TOKENS: [&str; 9] =
    ["[MASK]", "[gMASK]", "[sMASK]", "sop", "eop", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"];

/// A pipeline as its vocabulary file gives it, before the config's tokens are added.
struct Pipeline {
    inner: tokenizers::Tokenizer,
    /// See [`Tokenizer::hidden_tokens`].
    hidden_tokens: Vec<(String, u32)>,
    /// The id that transformers puts before a plain text, if it puts any.
    id_before_text: Option<u32>,
}

impl Pipeline {
    fn new(inner: tokenizers::Tokenizer) -> Self {
        Self { inner, hidden_tokens: Vec::new(), id_before_text: None }
    }

    fn is_hidden(&self, text: &str) -> bool {
        self.hidden_tokens.iter().any(|(name, _)| name == text)
    }

    /// Adds the config's tokens. One that is in the vocabulary keeps its id. Any other takes the next free id, whatever
    /// id was declared for it.
    fn add_declared_tokens(&mut self, config: &TokenizerConfig) -> tokenizers::Result<()> {
        let mut tokens =
            config.declared_tokens(self.inner.get_added_vocabulary().get_vocab().keys().cloned().collect());
        tokens.retain(|token| !self.is_hidden(&token.content));
        self.inner.add_tokens(tokens)?;
        self.inner.set_encode_special_tokens(config.split_special_tokens);
        Ok(())
    }
}

pub(super) fn damaged(file: &str, cause: impl std::fmt::Display) -> Error {
    Error::invalid(Reason::BadModel, format!("{file}: {cause}"))
}

fn text_of(input: &InputFile) -> Result<String> {
    read_text(&input.file, &input.name, MAX_VOCABULARY_FILE)
}

impl Tokenizer {
    /// Loads the tokenizer in a model's folder. `model_type` is that of the model's `config.json`.
    pub fn load(folder: &Folder, model_type: &str) -> Result<Self> {
        Self::load_with(folder, model_type, &[])
    }

    /// Works like [`Self::load`], and then adds `new_tokens`, which have their ids from a [`super::VocabularyScan`].
    pub fn load_with(folder: &Folder, model_type: &str, new_tokens: &[NewToken]) -> Result<Self> {
        let mut config = TokenizerConfig::read(folder)?;
        let class = TokenizerClass::of(&config, model_type);
        let extra_tokens = config.extra_tokens.clone();
        let mut documents_begin_with_bos = config.add_bos_token.unwrap_or(class == TokenizerClass::CodeLlama);

        let mut pipeline = if let Some(input) = folder.open_if_present(TOKENIZER_JSON)? {
            // transformers reads `add_bos_token` only where there is no tokenizer.json.
            documents_begin_with_bos = class == TokenizerClass::CodeLlama;
            from_tokenizer_json(text_of(&input)?, &mut config, class).map_err(|cause| damaged(&input.name, cause))?
        } else if let Some(InputFile { file, name, .. }) = folder.open_if_present(SENTENCEPIECE)? {
            let mut bytes = Vec::new();
            file.take(MAX_VOCABULARY_FILE.0).read_to_end(&mut bytes).map_err(|cause| Error::io(&name, &cause))?;
            from_sentencepiece(&bytes, &mut config, class, new_tokens).map_err(|cause| damaged(&name, cause))?
        } else if let Some(vocab) = folder.open_if_present(VOCAB)? {
            from_vocab_and_merges(&vocab, &folder.open(MERGES)?, &mut config, class)?
        } else {
            let expected = format!("{TOKENIZER_JSON}, {SENTENCEPIECE}, or {VOCAB} with {MERGES}");
            return Err(Error::invalid(Reason::NotFound, format!("{folder}: has no tokenizer: expected {expected}")));
        };
        pipeline.add_declared_tokens(&config).map_err(|cause| damaged(&folder.to_string(), cause))?;
        let added = pipeline.inner.add_tokens(new_tokens.iter().map(NewToken::to_added));
        let has_new_tokens = added.map_err(|cause| damaged(&folder.to_string(), cause))? > 0;
        let mut hidden_declarations = config.added_tokens.clone();
        hidden_declarations.retain(|_, token| pipeline.is_hidden(&token.content));

        let roles =
            config.roles.iter().filter_map(|(role, token)| Some((role.clone(), token.as_ref()?.content.clone())));
        let mut tokenizer = Self {
            inner: pipeline.inner.into(),
            changed_added_tokens: None,
            has_new_tokens,
            hidden_tokens: pipeline.hidden_tokens,
            hidden_declarations,
            roles: roles.collect(),
            bos: None,
            eos: None,
            pad: None,
            extra_special_ids: Vec::new(),
            cleans_up_spaces: config.cleans_up_spaces,
            documents_begin_with_bos,
            bos_before_text: documents_begin_with_bos,
            chat_templates: std::mem::take(&mut config.chat_templates),
            notices: Vec::new(),
        };
        tokenizer.bos = tokenizer.id_of_role("bos_token");
        tokenizer.eos = tokenizer.id_of_role("eos_token");
        tokenizer.pad = tokenizer.id_of_role("pad_token");
        tokenizer.extra_special_ids = extra_tokens.iter().filter_map(|token| tokenizer.id(&token.content)).collect();
        tokenizer.bos_before_text |= tokenizer.bos.is_some() && pipeline.id_before_text == tokenizer.bos;
        tokenizer.notices = tokenizer.describe_ignored_declarations(folder, &config);
        tokenizer.check_new_tokens(new_tokens)?;
        Ok(tokenizer)
    }

    fn id_of_role(&self, role: &str) -> Option<u32> {
        self.id(self.roles.get(role)?)
    }

    /// Describes where the files say one thing, and the tokenizer of transformers does another.
    fn describe_ignored_declarations(&self, folder: &Folder, config: &TokenizerConfig) -> Vec<String> {
        let mut notices = Vec::new();
        if config.has_fast_tokenizer_files {
            notices.push(format!(
                "{folder}: fast_tokenizer_files in {TOKENIZER_CONFIG} is ignored; only {TOKENIZER_JSON} is read"
            ));
        }
        if self.chat_templates.is_empty() && matches!(folder.open_if_present(PROCESSOR_CHAT_TEMPLATE), Ok(Some(_))) {
            notices.push(format!(
                "{folder}: {PROCESSOR_CHAT_TEMPLATE} is not read, as it belongs to the model's processor; to train \
                 without `template`, save the template that it holds as {CHAT_TEMPLATE_FILE}"
            ));
        }
        let moved = config.added_tokens.iter().find_map(|(declared, token)| {
            let id = self.id(&token.content).filter(|id| id != declared)?;
            Some((&token.content, declared, id))
        });
        if let Some((text, declared, id)) = moved {
            notices.push(format!(
                "{folder}: the tokenizer declares {text:?} as token {declared}, but it gets the id {id}, as it does in \
                 transformers"
            ));
        }
        let added = self.inner.get_added_vocabulary().get_vocab();
        if let Some(text) = config
            .ignored_tokens
            .iter()
            .find(|text| !added.contains_key(*text) && !self.hidden_tokens.iter().any(|(name, _)| name == *text))
        {
            notices.push(format!(
                "{folder}: {text:?} is tokenized as plain text, as it is in transformers, although a file \
                 declares it; to make it a token, list it in the added_tokens_decoder of {TOKENIZER_CONFIG}"
            ));
        }
        notices
    }
}

fn from_tokenizer_json(
    text: String,
    config: &mut TokenizerConfig,
    class: TokenizerClass,
) -> tokenizers::Result<Pipeline> {
    let mut from_file: tokenizers::Tokenizer = text.parse()?;
    drop(text);
    from_file.with_padding(None).with_truncation(None)?;
    // A post-processor may refuse an empty text, and then it puts nothing before one.
    let id_before_text = from_file.encode_fast("", true).ok().and_then(|empty| empty.get_ids().first().copied());
    let file_tokens: BTreeMap<u32, AddedToken> = from_file.get_added_tokens_decoder().into_iter().collect();
    let mut model = from_file.get_model().clone();
    model.resize_cache(CACHED_WORDS);

    let inner = if class.supports(&model) {
        config.set_default_roles(class.default_roles());
        if config.has_added_tokens_decoder {
            config.ignored_tokens.extend(file_tokens.values().map(|token| token.content.clone()));
        }
        let mut inner = class.pipeline(model, config)?;
        if !class.is_byte_level() {
            inner.with_decoder(from_file.get_decoder().cloned());
        }
        inner
    } else {
        // A post-processor would only add tokens that we never ask for, and trim the offsets.
        from_file.with_model(model).with_post_processor(None::<PostProcessorWrapper>);
        from_file
    };
    if !config.has_added_tokens_decoder {
        config.added_tokens.extend(file_tokens);
    }
    Ok(Pipeline { id_before_text, ..Pipeline::new(inner) })
}

fn from_vocab_and_merges(
    vocab: &InputFile,
    merges: &InputFile,
    config: &mut TokenizerConfig,
    class: TokenizerClass,
) -> Result<Pipeline> {
    if !class.is_byte_level() {
        let remedy = format!("set tokenizer_class in {TOKENIZER_CONFIG} to GPT2Tokenizer or Qwen2Tokenizer");
        return Err(damaged(
            &vocab.name,
            format_args!("does not say how to split a text; {remedy}, or add {TOKENIZER_JSON}"),
        ));
    }
    let ids: Vocab = serde_json::from_str(&text_of(vocab)?).map_err(|cause| damaged(&vocab.name, cause))?;
    let mut pairs = Vec::new();
    for (number, line) in (1..).zip(text_of(merges)?.lines()) {
        if line.is_empty() || line.starts_with("#version") {
            continue;
        }
        let Some((left, right)) = line.split_once(' ') else {
            return Err(damaged(&merges.name, format_args!("line {number} is not two tokens with a space between")));
        };
        pairs.push((left.to_owned(), right.to_owned()));
    }
    config.set_default_roles(class.default_roles());
    let model = BPE::builder().vocab_and_merges(ids, pairs).cache_capacity(CACHED_WORDS).build();
    let inner = model.and_then(|model| class.pipeline(model.into(), config));
    inner.map(Pipeline::new).map_err(|cause| damaged(&merges.name, cause))
}

fn from_sentencepiece(
    bytes: &[u8],
    config: &mut TokenizerConfig,
    class: TokenizerClass,
    new_tokens: &[NewToken],
) -> tokenizers::Result<Pipeline> {
    let mut model = sentencepiece::Model::parse(bytes)?;
    let metaspace = class.metaspace(config);
    // A text that spells one of these control pieces gets its id. The others are hidden from every text.
    let mut spelled = HashSet::new();
    if class == TokenizerClass::ChatGlm {
        model.append_control_pieces(&CHATGLM_SPECIAL_TOKENS);
    } else {
        if metaspace.is_some() {
            config.extra_tokens.extend(model.control_pieces().map(|text| AddedToken::from(text, true)));
        } else if config.has_added_tokens_decoder {
            model.rename_pieces(config.added_tokens.iter().map(|(id, token)| (*id as usize, token.content.as_str())));
        }
        spelled.extend(config.added_tokens.values().cloned().chain(config.special_tokens()).map(|token| token.content));
        spelled.extend(new_tokens.iter().map(|token| token.text.clone()));
    }
    if let Some(bos) = model.bos_piece() {
        config.set_default_roles(&[("bos_token", bos)]);
    }
    if let Some(eos) = model.eos_piece() {
        config.set_default_roles(&[("eos_token", eos)]);
    }

    let normalizer = model.normalizer(metaspace.is_none())?;
    let decoder = model.decoder()?;
    let hidden_tokens = model.hide_control_pieces(|text| spelled.contains(text));
    let mut pre_tokenizers = model.pre_tokenizers()?;
    if let Some(metaspace) = metaspace {
        pre_tokenizers.insert(0, metaspace.into());
    }
    let mut vocabulary = model.into_model()?;
    vocabulary.resize_cache(CACHED_WORDS);
    let mut inner = tokenizers::Tokenizer::new(vocabulary);
    inner
        .with_normalizer(Some(normalizer))?
        .with_pre_tokenizer(Some(Sequence::new(pre_tokenizers)))
        .with_decoder(Some(decoder));
    Ok(Pipeline { hidden_tokens, ..Pipeline::new(inner) })
}
