//! The tokenizer's files as they are saved: those it was loaded from, with the new tokens, the EOS and the chat
//! templates that were trained.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use fthost_data::{
    ADDED_TOKENS, CHAT_TEMPLATE_FILE, DEFAULT_TEMPLATE, Encoder, Runtime, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG,
    TOKENIZER_FILES, TOKENIZER_JSON,
};
use fthost_files::{Folder, InputFile, OutputDir, Staging};
use fthost_types::{Bytes, Error, Reason, Result};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::model_files::TokenSource;

enum Contents {
    /// The file is opened at the start, so that nothing that happens to the model's folder can fail a save.
    Copy(InputFile),
    Text(String),
    /// A copy of a file that is too large to hold, with `text` in place of its bytes in `range`.
    Spliced {
        input: InputFile,
        range: Range<u64>,
        text: String,
    },
}

/// Returns `tokenizer.json` with another list of added tokens, for the programs that read that file alone.
fn with_added_tokens(input: InputFile, tokens: &[Value]) -> Result<Contents> {
    #[derive(Deserialize)]
    struct Definition<'a> {
        #[serde(borrow)]
        added_tokens: Option<&'a RawValue>,
    }
    let mut whole = String::new();
    let read = (&input.file).rewind().and_then(|()| (&input.file).take(input.len).read_to_string(&mut whole));
    read.map_err(|cause| Error::io(&input.name, &cause))?;
    let definition: Definition = serde_json::from_str(&whole).map_err(|cause| Error::io(&input.name, &cause.into()))?;
    let list = format!("{:#}", json!(tokens));
    let (start, len, text) = match definition.added_tokens {
        Some(old) => (old.get().as_ptr().addr() - whole.as_ptr().addr(), old.get().len(), list),
        None => (whole.find('{').map_or(0, |brace| brace + 1), 0, format!("\"added_tokens\": {list},")),
    };
    Ok(Contents::Spliced { input, range: start as u64..(start + len) as u64, text })
}

fn copy_range(input: &InputFile, range: Range<u64>, out: &mut dyn Write) -> io::Result<()> {
    let mut file = &input.file;
    file.seek(SeekFrom::Start(range.start))?;
    io::copy(&mut file.take(range.end - range.start), out).map(drop)
}

pub struct TokenizerFiles(BTreeMap<&'static str, Contents>);

impl TokenizerFiles {
    /// `folder` is the one that the tokenizer was loaded from.
    pub fn new(folder: &Folder, TokenSource { tokenizer, encoder }: TokenSource) -> Result<Self> {
        let mut files = Self(BTreeMap::new());
        for name in TOKENIZER_FILES {
            // Loading the tokenizer refuses a Git LFS pointer that it needs, so any other is a spare file.
            if let Some(file) = folder.open_unless_lfs_pointer(name)? {
                files.0.insert(name, Contents::Copy(file));
            }
        }
        // A template may have changed how one of the tokens is found.
        let tokenizer = encoder.map_or(tokenizer, Encoder::tokenizer);
        if let Some(tokens) = tokenizer.extended_added_tokens() {
            files.declare_added_tokens(&tokens)?;
        }
        let changed_keys = tokenizer.changed_config_keys();
        let mut config_changes: Vec<_> = changed_keys.into_iter().map(|(key, value)| (key, Some(value))).collect();
        if let Some(encoder) = encoder {
            config_changes.extend(files.apply_template(encoder)?);
        }
        if !config_changes.is_empty() {
            files.edit(TOKENIZER_CONFIG, config_changes)?;
        }
        Ok(files)
    }

    /// Gives the files the EOS and the chat templates that were trained. Returns the changes that the config needs.
    fn apply_template(&mut self, encoder: &Encoder) -> Result<Vec<(&'static str, Option<Value>)>> {
        let mut config_changes = Vec::new();
        if let Some(eos) = encoder.eos_override().and_then(|id| encoder.tokenizer().id_to_token(id)) {
            let change = ("eos_token", Some(Value::from(eos)));
            if self.0.contains_key(SPECIAL_TOKENS_MAP) {
                self.edit(SPECIAL_TOKENS_MAP, vec![change.clone()])?;
            }
            config_changes.push(change);
        }
        let templates = encoder.served_chat_templates(Runtime::Transformers);
        let own = &encoder.tokenizer().chat_templates;
        if templates.keys().any(|name| name != DEFAULT_TEMPLATE) {
            // Several templates go into the config, so that the result needs no folder inside it.
            let named = templates.iter().map(|(name, source)| json!({ "name": name, "template": source }));
            config_changes.push(("chat_template", Some(named.collect())));
            self.0.remove(CHAT_TEMPLATE_FILE);
        } else if let Some(source) = templates.get(DEFAULT_TEMPLATE).filter(|_| templates != *own) {
            // The model's own template stays in the config if it was there, and has only gained defaults.
            let is_own = own.get(DEFAULT_TEMPLATE).is_some_and(|own| source.ends_with(own));
            if is_own && !self.0.contains_key(CHAT_TEMPLATE_FILE) {
                config_changes.push(("chat_template", Some(source.as_str().into())));
            } else {
                config_changes.push(("chat_template", None));
                self.0.insert(CHAT_TEMPLATE_FILE, Contents::Text(source.clone()));
            }
        }
        Ok(config_changes)
    }

    /// Declares `tokens` in the files besides the config that list added tokens, so that all of them agree.
    fn declare_added_tokens(&mut self, tokens: &[Value]) -> Result<()> {
        if let Some(Contents::Copy(input)) = self.0.remove(TOKENIZER_JSON) {
            self.0.insert(TOKENIZER_JSON, with_added_tokens(input, tokens)?);
        }
        if self.0.contains_key(ADDED_TOKENS) {
            let ids = tokens.iter().filter_map(|token| Some((token["content"].as_str()?, Some(token["id"].clone()))));
            self.edit(ADDED_TOKENS, ids.collect())?;
        }
        Ok(())
    }

    /// Sets or removes keys of a JSON file. The others keep their order, which decides the ids of some added tokens.
    fn edit(&mut self, name: &'static str, changes: Vec<(&str, Option<Value>)>) -> Result<()> {
        let mut keys: IndexMap<String, Box<RawValue>> = match self.0.get(name) {
            Some(Contents::Copy(file)) => file.json(Reason::BadModel)?,
            _ => IndexMap::new(),
        };
        for (key, value) in changes {
            match value.and_then(|value| to_raw_value(&value).ok()) {
                Some(value) => keys.insert(key.to_owned(), value),
                None => keys.shift_remove(key),
            };
        }
        let text = serde_json::to_string_pretty(&keys).map_err(|cause| Error::io(name, &cause.into()))?;
        self.0.insert(name, Contents::Text(text + "\n"));
        Ok(())
    }

    pub fn size(&self) -> Bytes {
        let size = |contents: &Contents| match contents {
            Contents::Copy(input) => Bytes(input.len),
            Contents::Text(text) => Bytes::from(text.len()),
            Contents::Spliced { input, text, .. } => Bytes(input.len) + Bytes::from(text.len()),
        };
        self.0.values().map(size).sum()
    }

    pub fn stage(&self, staging: &Staging) -> Result<()> {
        self.0.iter().try_for_each(|(name, contents)| {
            staging.write(name, |out| match contents {
                Contents::Copy(InputFile { file, .. }) => {
                    (&*file).rewind().and_then(|()| io::copy(&mut &*file, out)).map(drop)
                }
                Contents::Text(text) => out.write_all(text.as_bytes()),
                Contents::Spliced { input, range, text } => {
                    copy_range(input, 0..range.start, out)?;
                    out.write_all(text.as_bytes())?;
                    copy_range(input, range.end..input.len, out)
                }
            })
        })
    }

    /// Removes an earlier result's tokenizer files from `output`, unless these have replaced them.
    pub fn remove_others(&self, output: &OutputDir) {
        for name in TOKENIZER_FILES {
            if !self.0.contains_key(name) {
                output.remove_file(name);
            }
        }
    }
}
