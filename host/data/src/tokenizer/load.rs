//! Builds a model's tokenizer from its files, as its class in transformers 5 would: we must train
//! on the tokens that it will be served with.

use std::collections::BTreeMap;
use std::io::Read;

use fthost_files::{Folder, InputFile, MAX_SETTINGS_FILE, read_text};
use fthost_protocol::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::{AddedToken, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper};

use super::sentencepiece::{self, SPACE};
use super::{
    ADDED_TOKENS, CHAT_TEMPLATE, CONFIG, DEFINITION, MAX_DEFINITION, SENTENCEPIECE, SPECIAL_TOKENS, Tokenizer,
};

const CACHED_WORDS: usize = 256;

/// They follow ChatGLM3's SentencePiece vocabulary. No text is ever split into them.
const CHATGLM_MARKERS: [&str; 9] =
    ["[MASK]", "[gMASK]", "[sMASK]", "sop", "eop", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"];

#[derive(Deserialize)]
#[serde(untagged)]
enum NamedToken {
    Text(String),
    Added { content: String },
}

impl NamedToken {
    fn text(&self) -> &str {
        let (Self::Text(text) | Self::Added { content: text }) = self;
        text
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ChatTemplates {
    One(String),
    Several(Vec<BTreeMap<String, String>>),
}

impl ChatTemplates {
    fn usual(self) -> Option<String> {
        match self {
            Self::One(source) => Some(source),
            Self::Several(all) => {
                all.into_iter().find(|one| one.get("name").is_some_and(|name| name == "default"))?.remove("template")
            }
        }
    }
}

/// What matters to us in `tokenizer_config.json` and `special_tokens_map.json`.
#[derive(Default, Deserialize)]
struct Config {
    tokenizer_class: Option<String>,
    bos_token: Option<NamedToken>,
    eos_token: Option<NamedToken>,
    pad_token: Option<NamedToken>,
    add_bos_token: Option<bool>,
    add_prefix_space: Option<bool>,
    legacy: Option<bool>,
    chat_template: Option<ChatTemplates>,
    added_tokens_decoder: Option<BTreeMap<usize, NamedToken>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Gpt2,
    Llama,
    CodeLlama,
    Qwen2,
    ChatGlm,
    /// The files have the last word.
    Other,
}

impl Config {
    fn class(&self, model_type: &str) -> Class {
        match self.tokenizer_class.as_deref().map(|class| class.trim_end_matches("Fast")) {
            _ if model_type == "chatglm" => Class::ChatGlm,
            Some("GPT2Tokenizer") => Class::Gpt2,
            Some("LlamaTokenizer") => Class::Llama,
            Some("CodeLlamaTokenizer") => Class::CodeLlama,
            Some("Qwen2Tokenizer") => Class::Qwen2,
            _ => Class::Other,
        }
    }

    /// How the Llama classes put a space in front of a text.
    fn metaspace(&self, class: Class) -> Option<Metaspace> {
        let scheme = match (self.add_prefix_space, self.legacy) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) if class == Class::Llama => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        matches!(class, Class::Llama | Class::CodeLlama).then(|| Metaspace::new(SPACE, scheme, false))
    }
}

/// A pipeline, with what its file or its class says where the config is silent.
struct Built {
    inner: tokenizers::Tokenizer,
    /// BOS and EOS.
    usual_ends: [Option<String>; 2],
    markers: Vec<(String, u32)>,
}

fn settings<T: DeserializeOwned + Default>(folder: &Folder, name: &str) -> Result<T> {
    folder.open_if_present(name)?.map_or_else(|| Ok(T::default()), |file| file.json("bad-model"))
}

impl Tokenizer {
    /// `model_type` is that of `config.json`.
    pub fn load(folder: &Folder, model_type: &str) -> Result<Self> {
        let (config, special): (Config, Config) = (settings(folder, CONFIG)?, settings(folder, SPECIAL_TOKENS)?);
        let (class, definition) = (config.class(model_type), folder.open_if_present(DEFINITION)?);
        // transformers reads this key only where there is no tokenizer.json.
        let adds_bos = config.add_bos_token.filter(|_| definition.is_none()).unwrap_or(class == Class::CodeLlama);
        let pieces = if definition.is_some() { None } else { folder.open_if_present(SENTENCEPIECE)? };
        let (built, name) = match (definition, pieces) {
            (Some(InputFile { file, name, .. }), _) => {
                (from_definition(&read_text(file, &name, MAX_DEFINITION)?, &config, class), name)
            }
            (None, Some(InputFile { file, name, .. })) => {
                let mut bytes = Vec::new();
                file.take(MAX_DEFINITION.0).read_to_end(&mut bytes).map_err(|cause| Error::io(&name, &cause))?;
                (from_sentencepiece(&bytes, &config, class, settings(folder, ADDED_TOKENS)?), name)
            }
            (None, None) => {
                let message = format!("{folder}: has no tokenizer: expected {DEFINITION} or {SENTENCEPIECE}");
                return Err(Error::invalid("not-found", message));
            }
        };
        let damaged = |cause| Error::invalid("bad-model", format!("{name}: {cause}"));
        let Built { mut inner, usual_ends: [usual_bos, usual_eos], markers } = built.map_err(damaged)?;
        // By default it remembers the tokens of 10,000 words, and a word can be a whole short row.
        let mut model = inner.get_model().clone();
        model.resize_cache(CACHED_WORDS);
        inner.with_model(model);

        let in_file =
            folder.open_if_present(CHAT_TEMPLATE)?.map(|input| read_text(input.file, &input.name, MAX_SETTINGS_FILE));
        let chat_template =
            in_file.transpose()?.or_else(|| config.chat_template?.usual()).map(|source| source.replace("\r\n", "\n"));
        let found = Self { inner, markers, bos: None, eos: None, pad: None, adds_bos, chat_template };
        let id = |named: Option<NamedToken>, usual: Option<String>| match named {
            None => Ok(usual.and_then(|token| found.id(&token))),
            Some(token) => {
                let unknown = || damaged(format!("lacks the token {:?}, which {CONFIG} names", token.text()).into());
                found.id(token.text()).ok_or_else(unknown).map(Some)
            }
        };
        Ok(Self {
            bos: id(config.bos_token.or(special.bos_token), usual_bos)?,
            eos: id(config.eos_token.or(special.eos_token), usual_eos)?,
            pad: config.pad_token.or(special.pad_token).and_then(|token| found.id(token.text())),
            ..found
        })
    }
}

/// Some classes take only the vocabulary from `tokenizer.json`, and split text in their own way.
fn from_definition(text: &str, config: &Config, class: Class) -> tokenizers::Result<Built> {
    let mut inner: tokenizers::Tokenizer = text.parse()?;
    // A post-processor would only add tokens that we never ask for, and trim the offsets.
    inner.with_post_processor(None::<PostProcessorWrapper>).with_padding(None).with_truncation(None)?;
    let is_sentencepiece = matches!(inner.get_model(), ModelWrapper::BPE(bpe) if bpe.byte_fallback);
    let (own_way, usual_ends): (Option<PreTokenizerWrapper>, _) = match (class, config.metaspace(class)) {
        (Class::Gpt2, _) => {
            let splitter = ByteLevel::new(config.add_prefix_space.unwrap_or(false), true, true);
            (Some(splitter.into()), [Some("<|endoftext|>"); 2])
        }
        (_, Some(metaspace)) if is_sentencepiece => (Some(metaspace.into()), [Some("<s>"), Some("</s>")]),
        (Class::Qwen2, _) => (None, [None, Some("<|endoftext|>")]),
        _ => (None, [None, None]),
    };
    if own_way.is_some() {
        inner.with_normalizer(None::<NormalizerWrapper>)?.with_pre_tokenizer(own_way);
    }
    Ok(Built { inner, usual_ends: usual_ends.map(|token| token.map(String::from)), markers: Vec::new() })
}

fn from_sentencepiece(
    bytes: &[u8],
    config: &Config,
    class: Class,
    listed: BTreeMap<String, usize>,
) -> tokenizers::Result<Built> {
    let (mut model, metaspace) = (sentencepiece::Model::parse(bytes)?, config.metaspace(class));
    // The tokens that stand for themselves in a text.
    let (mut markers, mut spelled) = (Vec::new(), Vec::new());
    if class == Class::ChatGlm {
        markers.extend(CHATGLM_MARKERS.map(String::from).into_iter().zip(model.len() as u32..));
    } else {
        let described = config.added_tokens_decoder.iter().flatten().map(|(id, token)| (token.text(), id));
        for (text, id) in listed.iter().map(|(text, id)| (text.as_str(), id)).chain(described) {
            model.add(*id, text)?;
            spelled.push(AddedToken::from(text, true));
        }
        spelled.extend(model.controls().filter(|_| metaspace.is_some()).map(|text| AddedToken::from(text, true)));
    }
    let (normalizer, decoder, usual_ends) = (model.normalizer(metaspace.is_none())?, model.decoder()?, model.ends());
    markers.extend(model.hide_controls(|text| spelled.iter().any(|token| token.content == text)));
    let splitters = metaspace.map(Into::into).into_iter().chain(model.splitters()?).collect();
    let mut inner = tokenizers::Tokenizer::new(model.into_vocabulary()?);
    inner
        .with_normalizer(Some(normalizer))?
        .with_pre_tokenizer(Some(Sequence::new(splitters)))
        .with_decoder(Some(decoder));
    inner.add_special_tokens(spelled)?;
    Ok(Built { inner, usual_ends, markers })
}
