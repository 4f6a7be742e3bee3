//! What a model declares about its tokenizer outside the vocabulary: special tokens, added tokens and chat templates.
//!
//! The precedence is that of transformers 5. If `tokenizer_config.json` has `added_tokens_decoder`, the two older
//! files, `special_tokens_map.json` and `added_tokens.json`, are not read. Otherwise they override it.

use std::collections::{BTreeMap, HashSet};

use fthost_files::{Folder, MAX_SETTINGS_FILE, read_text};
use fthost_types::{Error, Reason, Result};
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokenizers::AddedToken;

use super::files::{ADDED_TOKENS, CHAT_TEMPLATE_FILE, MORE_CHAT_TEMPLATES, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG};

/// The name of the chat template that is used unless another applies.
pub const DEFAULT_TEMPLATE: &str = "default";
/// The name of the chat template that is used for a chat with tools, if the model has one.
pub const TOOL_USE_TEMPLATE: &str = "tool_use";
const EXTRA_TOKENS: &str = "extra_special_tokens";
const MAX_CHAT_TEMPLATES: usize = 16;

/// The special tokens that every tokenizer has a key for, in the order in which missing ones get their ids.
const STANDARD_ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// A token as the files write it: its text alone, or with the rules for finding it in a text.
#[derive(Deserialize)]
#[serde(untagged)]
enum DeclaredToken {
    Text(String),
    Described {
        content: String,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        normalized: Option<bool>,
        #[serde(default)]
        special: bool,
    },
}

impl DeclaredToken {
    fn into_added(self, force_special: bool) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, force_special),
            Self::Described { content, single_word, lstrip, rstrip, normalized, special } => {
                let special = special || force_special;
                AddedToken { content, single_word, lstrip, rstrip, normalized: normalized.unwrap_or(!special), special }
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ExtraTokens {
    List(Vec<DeclaredToken>),
    ByRole(IndexMap<String, DeclaredToken>),
}

#[derive(Deserialize)]
struct TemplateEntry {
    name: String,
    template: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ChatTemplates {
    One(String),
    List(Vec<TemplateEntry>),
    ByName(BTreeMap<String, String>),
}

/// The keys of one JSON file, in their order. An absent file has none.
#[derive(Default)]
struct JsonFile {
    name: String,
    keys: IndexMap<String, Box<RawValue>>,
}

impl JsonFile {
    fn read(folder: &Folder, name: &str) -> Result<Self> {
        match folder.open_if_present(name)? {
            Some(file) => Ok(Self { keys: file.json(Reason::BadModel)?, name: file.name }),
            None => Ok(Self::default()),
        }
    }

    /// Reads `config.json` for its texts. Python writes numbers there that JSON lacks, as Mamba-2's `Infinity`.
    fn read_model_config(folder: &Folder) -> Result<Self> {
        let Some(input) = folder.open_if_present("config.json")? else { return Ok(Self::default()) };
        let text = read_text(&input.file, &input.name, MAX_SETTINGS_FILE)?.replace("Infinity", "0").replace("NaN", "0");
        let damaged = |cause| Error::invalid(Reason::BadModel, format!("{}: {cause}", input.name));
        Ok(Self { keys: serde_json::from_str(&text).map_err(damaged)?, name: input.name })
    }

    /// Parses the value of `key`, unless it is absent or null. `expected` describes a `T` for the error.
    fn get<T: DeserializeOwned>(&self, key: &str, expected: &str) -> Result<Option<T>> {
        let Some(value) = self.keys.get(key) else { return Ok(None) };
        serde_json::from_str(value.get())
            .map_err(|_| Error::invalid(Reason::BadModel, format!("{}: {key} is not {expected}", self.name)))
    }

    fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false")
    }
}

#[derive(Default)]
pub(super) struct TokenizerConfig {
    pub class: Option<String>,
    pub add_bos_token: Option<bool>,
    pub add_prefix_space: Option<bool>,
    pub legacy: Option<bool>,
    /// Whether the spelling of a special token in a text is tokenized as ordinary text.
    pub split_special_tokens: bool,
    pub cleans_up_spaces: bool,
    /// Whether `added_tokens` comes from `added_tokens_decoder`, which then outranks `tokenizer.json`.
    pub has_added_tokens_decoder: bool,
    /// The added tokens, by the ids that are declared for them.
    pub added_tokens: BTreeMap<u32, AddedToken>,
    /// The special tokens that have a role, such as `eos_token`. A null in the files takes a class's default away.
    pub roles: IndexMap<String, Option<AddedToken>>,
    /// The special tokens that have no role.
    pub extra_tokens: Vec<AddedToken>,
    /// The tokens of declarations that transformers does not read, because another outranks them.
    pub ignored_tokens: Vec<String>,
    /// Whether the config names other files to use in place of `tokenizer.json`, for some versions of transformers.
    pub has_fast_tokenizer_files: bool,
    pub chat_templates: BTreeMap<String, String>,
}

impl TokenizerConfig {
    pub fn read(folder: &Folder) -> Result<Self> {
        let file = JsonFile::read(folder, TOKENIZER_CONFIG)?;
        let class = match file.get("tokenizer_class", "text")? {
            Some(class) => Some(class),
            None => JsonFile::read_model_config(folder)?.get("tokenizer_class", "text")?,
        };
        let mut config = Self {
            class,
            add_bos_token: file.flag("add_bos_token")?,
            add_prefix_space: file.flag("add_prefix_space")?,
            legacy: file.flag("legacy")?,
            split_special_tokens: file.flag("split_special_tokens")?.unwrap_or(false),
            cleans_up_spaces: matches!(file.flag("clean_up_tokenization_spaces"), Ok(Some(true))),
            chat_templates: read_chat_templates(folder, &file)?,
            ..Self::default()
        };
        config.read_roles(&file)?;
        // transformers overwrites this key with the model's other special tokens, if it has any.
        if config.roles.keys().all(|role| STANDARD_ROLES.contains(&role.as_str())) {
            let tokens: Option<IndexMap<String, DeclaredToken>> =
                file.get("model_specific_special_tokens", "a map of tokens")?;
            for (role, token) in tokens.unwrap_or_default() {
                config.roles.insert(role, Some(token.into_added(true)));
            }
        }
        config.has_fast_tokenizer_files = file.keys.contains_key("fast_tokenizer_files");
        let has_extra_tokens = config.read_extra_tokens(&file, !file.keys.contains_key(EXTRA_TOKENS))?;

        match file.get::<BTreeMap<u32, DeclaredToken>>("added_tokens_decoder", "a map from ids to tokens")? {
            Some(decoder) => {
                config.has_added_tokens_decoder = true;
                let mut older = Self::default();
                // A fault in a file that is not used stops nothing.
                if older.read_older_files(folder, false).is_ok() {
                    let tokens = older.special_tokens().chain(older.added_tokens.values().cloned());
                    config.ignored_tokens.extend(tokens.map(|token| token.content));
                }
                config.added_tokens = decoder.into_iter().map(|(id, token)| (id, token.into_added(false))).collect();
            }
            None => config.read_older_files(folder, has_extra_tokens)?,
        }
        Ok(config)
    }

    /// Reads every key that ends in `_token` and holds one. That leaves out flags such as `add_bos_token`.
    fn read_roles(&mut self, file: &JsonFile) -> Result<()> {
        for role in file.keys.keys().filter(|key| key.ends_with("_token")) {
            match file.get::<DeclaredToken>(role, "a token") {
                Ok(token) => {
                    self.roles.insert(role.clone(), token.map(|token| token.into_added(true)));
                }
                Err(error) if STANDARD_ROLES.contains(&role.as_str()) => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Reads `extra_special_tokens`, and its older name only if `reads_older_key`. Returns whether it has read a list.
    fn read_extra_tokens(&mut self, file: &JsonFile, reads_older_key: bool) -> Result<bool> {
        let mut has_list = false;
        for key in [EXTRA_TOKENS, "additional_special_tokens"] {
            match file.get(key, "a list of tokens")? {
                Some(ExtraTokens::List(tokens)) => {
                    let tokens = tokens.into_iter().map(|token| token.into_added(true));
                    if key == EXTRA_TOKENS || (reads_older_key && !has_list) {
                        self.extra_tokens.extend(tokens);
                        has_list = true;
                    } else {
                        self.ignored_tokens.extend(tokens.map(|token| token.content));
                    }
                }
                Some(ExtraTokens::ByRole(tokens)) => {
                    self.roles.extend(tokens.into_iter().map(|(role, token)| (role, Some(token.into_added(true)))));
                }
                None => {}
            }
        }
        Ok(has_list)
    }

    /// Reads `special_tokens_map.json` and `added_tokens.json`.
    fn read_older_files(&mut self, folder: &Folder, has_extra_tokens: bool) -> Result<()> {
        let map = JsonFile::read(folder, SPECIAL_TOKENS_MAP)?;
        self.read_roles(&map)?;
        self.read_extra_tokens(&map, !has_extra_tokens)?;
        if let Some(file) = folder.open_if_present(ADDED_TOKENS)? {
            let special: HashSet<_> = self.special_tokens().map(|token| token.content).collect();
            for (text, id) in file.json::<BTreeMap<String, u32>>(Reason::BadModel)? {
                let is_special = special.contains(&text);
                self.added_tokens.insert(id, AddedToken::from(text, is_special));
            }
        }
        Ok(())
    }

    /// Gives each role its class's token, unless the files say something about it.
    pub fn set_default_roles(&mut self, defaults: &[(&str, &str)]) {
        for (role, text) in defaults {
            self.roles.entry((*role).to_owned()).or_insert_with(|| Some(AddedToken::from(*text, true)));
        }
    }

    /// Returns the special tokens in the order in which those that the vocabulary lacks get their ids.
    pub fn special_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let standard = STANDARD_ROLES.iter().filter_map(|role| self.roles.get(*role));
        let others = self.roles.iter().filter(|(role, _)| !STANDARD_ROLES.contains(&role.as_str()));
        standard.chain(others.map(|(_, token)| token)).flatten().chain(&self.extra_tokens).cloned()
    }

    /// Returns the tokens to add, in order, to a pipeline whose added tokens so far have the `known` texts.
    pub fn declared_tokens(&self, mut known: HashSet<String>) -> Vec<AddedToken> {
        let mut tokens: Vec<AddedToken> = self.added_tokens.values().cloned().collect();
        known.extend(tokens.iter().map(|token| token.content.clone()));
        tokens.extend(self.special_tokens().filter(|token| known.insert(token.content.clone())));

        let with_roles: HashSet<&str> = self.roles.values().flatten().map(|token| token.content.as_str()).collect();
        for token in &mut tokens {
            token.special |= with_roles.contains(token.content.as_str());
        }
        tokens
    }
}

/// Returns each chat template by its name. Templates in files of their own replace all those in
/// `tokenizer_config.json`.
fn read_chat_templates(folder: &Folder, config: &JsonFile) -> Result<BTreeMap<String, String>> {
    let mut files = Vec::new();
    if let Some(file) = folder.open_if_present(CHAT_TEMPLATE_FILE)? {
        files.push((DEFAULT_TEMPLATE.to_owned(), file));
    }
    let more = folder.join(MORE_CHAT_TEMPLATES);
    let listed = match more.list() {
        Err(error) if error.is_not_found() => Vec::new(),
        listed => listed?,
    };
    for file_name in listed {
        let Some(name) = file_name.strip_suffix(".jinja") else { continue };
        if files.len() == MAX_CHAT_TEMPLATES {
            let message = format!("{more}: has more than the limit of {MAX_CHAT_TEMPLATES} chat templates");
            return Err(Error::invalid(Reason::TooLarge, message));
        }
        files.push((name.to_owned(), more.open(&file_name)?));
    }

    let mut templates = BTreeMap::new();
    for (name, input) in files {
        templates.insert(name, read_text(input.file, &input.name, MAX_SETTINGS_FILE)?);
    }
    if templates.is_empty() {
        templates = match config.get("chat_template", "a template, or a list of named templates")? {
            Some(ChatTemplates::One(source)) => BTreeMap::from([(DEFAULT_TEMPLATE.to_owned(), source)]),
            Some(ChatTemplates::List(all)) => all.into_iter().map(|one| (one.name, one.template)).collect(),
            Some(ChatTemplates::ByName(all)) => all,
            None => BTreeMap::new(),
        };
    }
    // Jinja reads every line ending as a newline.
    Ok(templates.into_iter().map(|(name, source)| (name, source.replace("\r\n", "\n"))).collect())
}
